//! The Kafka producer, built on librdkafka, which retries in order while a broker is unreachable.

mod check;
mod delivery_reports;
mod known_partitions;
mod position;
mod producer;
mod properties;
mod transactions;

use std::rc::Rc;
use std::time::{Duration, Instant};

use cdc::change::Checkpoint;
use foldhash::HashMap;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, Producer as _};

pub(super) use self::check::check;
use self::delivery_reports::DeliveryReports;
use self::known_partitions::KnownPartitions;
pub(super) use self::position::read as read_checkpoint;
use self::producer::{BatchProducer, PartitionMessages};
pub use self::properties::{TRANSACTIONAL_ID, check_property};
use super::queue::broker::{Broker, BrokerRules, KAFKA_TOPICS, MessageBatch, SendError};
use super::reporter::Reporter;
use super::settings::KafkaSettings;
use super::{SinkError, TICK};

/// The timeout of each attempt at a metadata request. Attempts block, so a stop is noticed only
/// between them.
const METADATA_TIMEOUTS_MILLIS: [u64; 6] = [250, 500, 1000, 2000, 3000, 3000];
/// How long confirmations may be outstanding before the sink is reported as retrying.
const STALL_REPORT_DELAY: Duration = Duration::from_secs(3);
/// How long to wait for the delivery report that explains a fatal error.
const FATAL_CAUSE_WAIT: Duration = Duration::from_millis(100);

const NOT_OPEN: &str = "the driver opens a sink before it uses it";

/// The [`Broker`] for a Kafka cluster.
pub(super) struct Kafka {
    settings: KafkaSettings,
    reporter: Rc<Reporter>,
    producer: Option<BatchProducer>,
    known_partitions: KnownPartitions,
    /// When a batch was last confirmed, or was sent while none was pending.
    last_progress: Instant,
    is_transactional: bool,
    is_in_transaction: bool,
}

impl Kafka {
    pub(crate) fn new(
        settings: KafkaSettings,
        is_in_cluster: bool,
        reporter: Rc<Reporter>,
    ) -> Self {
        Self {
            is_transactional: settings.exactly_once.unwrap_or(is_in_cluster),
            is_in_transaction: false,
            settings,
            reporter,
            producer: None,
            known_partitions: KnownPartitions::default(),
            last_progress: Instant::now(),
        }
    }

    fn producer(&self) -> &BaseProducer<DeliveryReports> {
        self.producer.as_ref().expect(NOT_OPEN).client()
    }

    fn poll(&self) {
        self.producer.as_ref().expect(NOT_OPEN).poll();
    }

    async fn produce(
        &mut self,
        batch: &Rc<MessageBatch>,
        groups: &[PartitionMessages<'_>],
    ) -> Result<(), SendError> {
        if self.producer().context().state().pending.is_empty() {
            self.last_progress = Instant::now();
        }
        let count = groups.iter().map(|group| group.messages.len()).sum();
        if count > 0 {
            self.begin_transaction()?;
        }
        let number = self.producer().context().state().add_batch(count);
        for mut group in groups
            .iter()
            .copied()
            .filter(|group| !group.messages.is_empty())
        {
            while let Err((queued, code)) =
                (self.producer.as_mut().expect(NOT_OPEN)).queue(number, batch, group)
            {
                group.messages = &group.messages[queued..];
                self.unconfirmed()?;
                if code != Code::QueueFull {
                    let error = KafkaError::MessageProduction(code);
                    let own = delivery_reports::send_error(
                        &error,
                        group.topic,
                        batch.message(group.messages[0]).len(),
                    );
                    let cause = self.send_error().or(own);
                    return Err(cause.unwrap_or_else(|| SendError::Other(error.to_string())));
                }
                self.wait().await;
            }
        }
        Ok(())
    }

    fn connection_error(&self) -> String {
        let connection_error = self.producer().context().state().connection_error.clone();
        let brokers = self.settings.brokers.join(",");
        connection_error.unwrap_or_else(|| {
            format!("Kafka at {brokers} does not answer; check its brokers and in-sync replicas")
        })
    }

    fn send_error(&self) -> Option<SendError> {
        let producer = self.producer();
        let fatal = producer.context().state().fatal.clone();
        if fatal.is_some() {
            producer.poll(FATAL_CAUSE_WAIT);
        }
        let send_error = producer.context().state().send_error.clone();
        send_error
            .or(fatal.map(|cause| SendError::Other(format!("Kafka's producer failed: {cause}"))))
    }
}

impl Broker for Kafka {
    const RULES: BrokerRules = BrokerRules {
        topics: KAFKA_TOPICS,
        wraps_partitions: false,
        takes_tombstones: true,
    };
    /// The default `socket.request.max.bytes`, minus room for the request's framing.
    const MESSAGE_LEN_MAX: usize = (100 << 20) - 4096;

    async fn open(&mut self, soft_len_max: usize) -> Result<(), SinkError> {
        self.close();
        let config =
            properties::producer_config(&self.settings, soft_len_max, self.is_transactional);
        let producer =
            (config.create_with_context(DeliveryReports::default())).map_err(|error| {
                let cause = properties::explain(&error);
                SinkError::Fatal(format!(
                    "{cause}; fix the sink's `properties`, then run `binrelay reload`"
                ))
            })?;
        self.producer = Some(BatchProducer::new(producer));
        for limit in METADATA_TIMEOUTS_MILLIS.map(Duration::from_millis) {
            if self.producer().client().fetch_cluster_id(limit).is_some() {
                return Ok(());
            }
            self.poll();
            if self.producer().context().state().is_unreachable {
                break;
            }
            tokio::task::yield_now().await;
        }
        Err(SinkError::Transient(self.connection_error()))
    }

    fn is_transactional(&self) -> bool {
        self.is_transactional
    }

    async fn recover(&mut self) -> Result<Option<Checkpoint>, SinkError> {
        self.init_transactions().await
    }

    fn has_uncommitted(&self) -> bool {
        self.is_in_transaction
    }

    async fn commit(&mut self, end: &Checkpoint) -> Result<(), SendError> {
        self.commit_transaction(end).await
    }

    async fn partitions(&mut self, topic: &str) -> Result<u32, SinkError> {
        let mut problem = None;
        for limit in METADATA_TIMEOUTS_MILLIS.map(Duration::from_millis) {
            let answer = self.producer().client().fetch_metadata(Some(topic), limit);
            let found = answer.ok().and_then(|metadata| {
                let found = metadata.topics().first()?;
                Some((found.error().map(Code::from), found.partitions().len()))
            });
            match found {
                Some((None, count @ 1..)) => return Ok(count as u32),
                // A broker that auto-creates the topic briefly reports it as missing.
                Some((code, _)) if limit.as_secs() < 2 => {
                    problem = code;
                    tokio::time::sleep(limit / 2).await;
                }
                Some((code, _)) => {
                    problem = code;
                    break;
                }
                None => tokio::task::yield_now().await,
            }
        }
        self.poll();
        Err(SinkError::Blocked(match problem {
            Some(code) => delivery_reports::topic_error(code, topic),
            None => self.connection_error(),
        }))
    }

    /// A broker accepts any sequence number from a producer that is new to a partition. If it
    /// rejected the first batch, as a new leader may, and accepted the second, librdkafka would
    /// report both as stored. So a partition's first message is confirmed before any other is sent.
    async fn send(&mut self, batch: &Rc<MessageBatch>) -> Result<(), SendError> {
        let mut by_partition = HashMap::<_, Vec<_>>::default();
        for (index, message) in batch.messages().enumerate() {
            let place = (&*message.topic.name, message.partition);
            by_partition.entry(place).or_default().push(index);
        }
        let (mut firsts, mut others) = (Vec::new(), Vec::new());
        for (&(topic, partition), messages) in &by_partition {
            let mut group = PartitionMessages {
                topic,
                partition,
                messages,
            };
            if self.known_partitions.insert(group) {
                firsts.push(PartitionMessages {
                    messages: &messages[..1],
                    ..group
                });
                group.messages = &messages[1..];
            }
            others.push(group);
        }
        if !firsts.is_empty() {
            self.produce(batch, &firsts).await?;
            while self.unconfirmed()? > 0 {
                self.wait().await;
            }
        }
        self.produce(batch, &others).await
    }

    fn unconfirmed(&mut self) -> Result<usize, SendError> {
        self.poll();
        let mut state = self.producer().context().state();
        let confirmed = state
            .pending
            .iter()
            .take_while(|count| **count == 0)
            .count();
        state.pending.drain(..confirmed);
        state.first += confirmed;
        let pending = state.pending.len();
        if confirmed > 0 {
            // A failure is returned by the next call, once the cursor has passed these batches.
            if state.send_error.is_some() || state.fatal.is_some() {
                self.producer().context().has_events.notify_one();
            }
            state.connection_error = None;
            drop(state);
            self.producer
                .iter_mut()
                .for_each(BatchProducer::release_delivered);
            self.last_progress = Instant::now();
            return Ok(pending);
        }
        drop(state);
        if let Some(send_error) = self.send_error() {
            return Err(send_error);
        }
        if pending > 0 && self.last_progress.elapsed() > STALL_REPORT_DELAY {
            self.reporter.retrying(&self.connection_error());
        }
        Ok(pending)
    }

    async fn wait(&self) {
        _ = tokio::time::timeout(TICK, self.producer().context().has_events.notified()).await;
    }

    fn close(&mut self) {
        (self.producer, self.is_in_transaction) = (None, false);
        self.known_partitions = KnownPartitions::default();
    }
}
