//! Kafka transactions, for a sink with `exactly_once`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cdc::change::Checkpoint;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::producer::{BaseProducer, Producer as _};

use super::delivery_reports::DeliveryReports;
use super::{Kafka, position};
use crate::SinkError;
use crate::queue::broker::{Broker, Message, MessageBatch, SendError, Topic};

/// Calls block, so a stop or a lost lease is noticed only between them.
const CALL_TIME_MAX: Duration = Duration::from_secs(1);
const CALLS_MAX: usize = 30;

impl Kafka {
    /// Aborts the open transaction of any earlier producer with this id and fences that producer,
    /// so the position that is then read is final.
    pub(super) async fn init_transactions(&mut self) -> Result<Option<Checkpoint>, SinkError> {
        let initialized = self.retry(|it| it.init_transactions(CALL_TIME_MAX)).await;
        initialized.map_err(|error| {
            SinkError::Transient(format!(
                "cannot begin Kafka transactions: {error}; grant the user Write and Describe on the \
                 transactional id, and check the brokers' transaction.state.log.replication.factor, \
                 or set exactly_once = false"
            ))
        })?;
        let stored = position::read(&self.settings).await?;
        if stored.is_none() {
            position::create_topic(&self.settings).await?;
        }
        Ok(stored)
    }

    pub(super) fn begin_transaction(&mut self) -> Result<(), SendError> {
        if self.is_transactional && !std::mem::replace(&mut self.is_in_transaction, true) {
            self.producer().begin_transaction().map_err(failure)?;
        }
        Ok(())
    }

    pub(super) async fn commit_transaction(&mut self, end: &Checkpoint) -> Result<(), SendError> {
        let json = serde_json::to_vec(end).map_err(|it| SendError::Other(it.to_string()))?;
        let mut batch = MessageBatch::default();
        batch.push(Message {
            topic: &Arc::new(Topic {
                name: self.settings.position_topic.clone(),
                partitions: 1,
            }),
            partition: 0,
            key: Some(position::KEY),
            value: Some(&json),
            headers: Default::default(),
        });
        self.send(&Rc::new(batch)).await?;
        while self.unconfirmed()? > 0 {
            self.wait().await;
        }
        self.is_in_transaction = false;
        (self.retry(|it| it.commit_transaction(CALL_TIME_MAX)).await).map_err(failure)
    }

    async fn retry(
        &self,
        call: impl Fn(&BaseProducer<DeliveryReports>) -> KafkaResult<()>,
    ) -> KafkaResult<()> {
        for _ in 1..CALLS_MAX {
            tokio::task::yield_now().await;
            match call(self.producer()) {
                Err(KafkaError::Transaction(error)) if error.is_retriable() => self.poll(),
                outcome => return outcome,
            }
        }
        call(self.producer())
    }
}

fn failure(error: KafkaError) -> SendError {
    SendError::Other(format!("the Kafka transaction has failed: {error}"))
}
