//! Collects librdkafka's delivery reports, errors and log lines.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientContext, Message as _};
use tokio::sync::Notify;

use crate::queue::broker::{Message, SendError};

/// The producer's context, whose callbacks run while the producer is polled.
#[derive(Default)]
pub(super) struct DeliveryReports {
    state: Mutex<DeliveryState>,
    /// Notified when there are events to poll.
    pub has_events: Notify,
}

/// What librdkafka has reported so far.
#[derive(Default)]
pub(super) struct DeliveryState {
    /// The number of unconfirmed messages in each batch, starting with the oldest unconfirmed
    /// batch.
    pub pending: VecDeque<usize>,
    /// The ID of the first batch in `pending`.
    pub first: usize,
    pub send_error: Option<SendError>,
    /// Set once the producer is unusable. A `send_error` with the cause may follow.
    pub fatal: Option<String>,
    /// The latest connection failure, which librdkafka retries.
    pub connection_error: Option<String>,
    /// Whether all brokers are down, or authentication has failed.
    pub is_unreachable: bool,
}

impl DeliveryReports {
    pub(super) fn state(&self) -> MutexGuard<'_, DeliveryState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl DeliveryState {
    /// Registers a batch of `count` messages, and returns its ID.
    pub(crate) fn add_batch(&mut self, count: usize) -> usize {
        self.pending.push_back(count);
        self.first + self.pending.len() - 1
    }
}

impl ClientContext for DeliveryReports {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        match level {
            // These appear only if the `debug` property is set.
            RDKafkaLogLevel::Debug => tracing::info!("librdkafka: {message}"),
            // The sink sets this property itself, so the warning would appear at every start.
            _ if message.contains("enable.gapless.guarantee is experimental") => {}
            // The position's consumer gets the same properties as the producer.
            _ if message.contains("ignored by this consumer instance") => {}
            _ if facility == "CONFWARN" => tracing::warn!("librdkafka: {message}"),
            _ => tracing::debug!("librdkafka: {message}"),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let mut state = self.state();
        // The suffix differs each time, which would make the same cause be logged repeatedly.
        let reason = reason.split(" (after ").next().unwrap_or(reason);
        match error.rdkafka_error_code() {
            Some(Code::Fatal) => state.fatal = Some(reason.to_owned()),
            Some(Code::AllBrokersDown) => state.is_unreachable = true,
            Some(Code::Authentication | Code::SaslAuthenticationFailed) => {
                state.is_unreachable = true;
                state.connection_error = Some(format!(
                    "Kafka refused the credentials: {reason}; check the `sasl.` properties"
                ));
            }
            _ => {
                state.connection_error = Some(format!(
                    "Kafka cannot be reached: {reason}; check the broker, `brokers` and \
                     `security.protocol`"
                ));
            }
        }
    }
}

impl ProducerContext for DeliveryReports {
    /// The batch's ID.
    type DeliveryOpaque = usize;

    #[inline]
    fn delivery(&self, result: &DeliveryResult<'_>, batch_id: usize) {
        let state = &mut *self.state();
        let Err((error, message)) = result else {
            if let Some(count) = state.pending.get_mut(batch_id.wrapping_sub(state.first)) {
                *count -= 1;
            }
            return;
        };
        let len = message.key_len() + message.payload_len() + Message::OVERHEAD;
        match (
            send_error(error, message.topic(), len),
            &mut state.send_error,
        ) {
            // The broker rejected a record batch, and each of its messages is reported separately.
            (Some(SendError::TooLarge(len)), Some(SendError::TooLarge(sum))) => *sum += len,
            (Some(new), first @ None) => *first = Some(new),
            (Some(_), Some(_)) => {}
            (None, _) => _ = state.fatal.get_or_insert_with(|| error.to_string()),
        }
    }
}

/// Returns `None` if the message failed only because another one did.
pub(crate) fn send_error(error: &KafkaError, topic: &str, len: usize) -> Option<SendError> {
    Some(match error.rdkafka_error_code() {
        Some(Code::PurgeQueue | Code::PurgeInflight | Code::Fatal) => return None,
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => SendError::TooLarge(len),
        Some(code) => SendError::Other(topic_error(code, topic)),
        None => SendError::Other(format!(
            "Kafka did not accept a message for {topic}: {error}"
        )),
    })
}

pub(crate) fn topic_error(code: Code, topic: &str) -> String {
    match code {
        Code::UnknownTopic | Code::UnknownTopicOrPartition => {
            format!("Kafka has no topic {topic}; create it, or let the broker create topics")
        }
        Code::TopicAuthorizationFailed => format!(
            "Kafka refused access to topic {topic}; grant the user Write and Describe on it"
        ),
        Code::InvalidRecord => format!(
            "Kafka refused a message for topic {topic} as invalid; a compacted topic needs keys, \
             which only Debezium's formats give, and only for tables with a primary key"
        ),
        code => {
            format!(
                "Kafka did not accept messages for topic {topic}: {code}; see the broker's \
                     log"
            )
        }
    }
}
