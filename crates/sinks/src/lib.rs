//! Sinks deliver a subscription's changes to message queues and databases.
//!
//! The relay gives each sink a thread, implements the traits in [`host`], and calls [`run`] inside
//! [`block_on`]. One driver handles batching, the cursor and retries for all sinks.
//!
//! This crate is internal to binrelay, and its interface may change in any release.

// Some shared code is used only by the optional sinks.
#![cfg_attr(
    not(all(feature = "kafka", feature = "redis", feature = "sql")),
    allow(dead_code)
)]

mod check;
pub mod database;
mod driver;
pub mod elasticsearch;
pub mod hbase;
pub mod host;
pub mod http;
mod in_flight;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod keyed;
#[cfg(feature = "pulsar")]
pub mod pulsar;
pub mod queue;
#[cfg(feature = "rabbitmq")]
pub mod rabbitmq;
#[cfg(feature = "redis")]
pub mod redis;
mod reporter;
mod rocketmq;
mod runtime;
pub mod settings;
#[cfg(feature = "sql")]
pub mod sql;
pub mod tls;
pub mod verify;
pub mod webhook;

use std::rc::Rc;
use std::time::Duration;

use binlog::table::full_name;
use cdc::change::parallel::{EncoderFactory, ParallelStream};
use cdc::change::rules::ConsumerNeeds;
use cdc::change::{Change, Checkpoint, ResumeToken, StreamError};
use cdc::counter::ChangeCounter;

pub use self::check::{SourceTable, check};
use self::host::{LocalFuture, SinkContext};
use self::queue::QueueSink;
use self::reporter::Reporter;
pub use self::runtime::block_on;
use self::settings::SinkSettings;

/// During shutdown, a reader is abandoned after this long without progress.
pub const DRAIN_STALL_MAX: Duration = Duration::from_secs(3);
/// During shutdown, a reader is abandoned after this long in total.
pub const DRAIN_TIME_MAX: Duration = Duration::from_secs(20);
/// How often an idle sink gets to check its timeouts and keep its connection alive.
const TICK: Duration = Duration::from_secs(1);

/// Why a sink cannot continue. The message gives the cause and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SinkError {
    /// Unconfirmed batches may be lost. The driver reconnects and sends them again.
    #[error("{0}")]
    Transient(String),
    /// The current change cannot be delivered until someone fixes the target. The driver delivers
    /// the changes before it, and keeps retrying.
    #[error("{0}")]
    Blocked(String),
    /// Like `Blocked`, but retrying cannot help, so the sink stops.
    #[error("{0}")]
    Fatal(String),
}

impl From<StreamError> for SinkError {
    fn from(error: StreamError) -> Self {
        Self::Fatal(error.to_string())
    }
}

/// Writes changes to one target. It has its own thread, so it may block for a few seconds.
///
/// The driver calls `open`, then `take` for each change and `send` at the end of each batch. It
/// calls `close` after an error.
trait Sink {
    /// The number of bytes in one unit of the lengths that `take` returns.
    const LEN_UNIT: usize = 1;
    /// How many copies of an unconfirmed batch are in memory.
    const COPIES: usize = 1;
    /// Whether the target records where to resume if the data directory is lost.
    const KEEPS_POSITION: bool = true;

    /// If `markers` is set, a batch never ends between a BEGIN and its COMMIT.
    fn needs(&self) -> ConsumerNeeds;

    /// Connects, and returns the position in the target if the driver should resume there.
    async fn open(&mut self) -> Result<Option<ResumeToken>, SinkError>;

    /// Adds a change to the batch, and returns how much the batch has grown.
    async fn take(&mut self, change: &Change<'_>) -> Result<usize, SinkError>;

    /// If [`ConsumerNeeds::counts_transactions`] is set and the sink resumes inside a transaction,
    /// it is first shown that transaction's changes again. Only their rows before `until` count.
    fn recount(&mut self, _: &Change<'_>, _until: ResumeToken) {}

    /// Adds a heartbeat to the batch if one is due, and returns how much the batch has grown.
    async fn take_heartbeat(&mut self) -> Result<usize, SinkError> {
        Ok(0)
    }

    /// Lets other threads encode a backlog for [`Sink::take_encoded`].
    fn encoder_factory(&self) -> Option<EncoderFactory> {
        None
    }

    /// As [`Sink::take`], for the changes that the stream has announced as encoded. `None` has them
    /// come again one at a time.
    fn take_encoded(&mut self, _: &mut ParallelStream, _: &mut ChangeCounter) -> Option<usize> {
        None
    }

    /// Sends the batch, which may be empty. `end` resumes after it.
    async fn send(&mut self, end: ResumeToken) -> Result<(), SinkError>;

    /// Returns how many of the latest batches are unconfirmed, without waiting for them.
    async fn unconfirmed(&mut self) -> Result<usize, SinkError>;

    /// Completes when `unconfirmed` should be called again, after [`TICK`] at most. Cancel safe.
    async fn wait(&self) {
        tokio::time::sleep(TICK).await;
    }

    /// Whether the target keeps confirmed batches only after [`Sink::commit`].
    fn is_transactional(&self) -> bool {
        false
    }

    /// Commits the batches that were sent, which are all confirmed, with the position `end`.
    async fn commit(&mut self, _end: ResumeToken) -> Result<(), SinkError> {
        Ok(())
    }

    /// Drops the connection and all unconfirmed batches.
    async fn close(&mut self);
}

/// Delivers changes until `stop` completes, then waits briefly for the last confirmations.
///
/// The future is boxed so that its code is compiled in this crate and not in the caller's.
pub fn run<'a>(
    settings: SinkSettings,
    context: SinkContext,
    stop: LocalFuture<'a, ()>,
) -> LocalFuture<'a, ()> {
    Box::pin(async move {
        let reporter = Rc::new(Reporter::new(&context));
        let (shared, zone) = (|| Rc::clone(&reporter), context.time_zone.clone());
        match settings {
            #[cfg(feature = "kafka")]
            SinkSettings::Kafka(settings, queue) => {
                let broker = kafka::Kafka::new(settings, context.epoch.is_some(), shared());
                let sink = QueueSink::new(broker, queue, &context, shared());
                driver::run(sink, context, &reporter, stop).await;
            }
            SinkSettings::RocketMq(settings, queue) => {
                let broker = rocketmq::RocketMq::new(settings, shared(), context.reloads.clone());
                let sink = QueueSink::new(broker, queue, &context, shared());
                driver::run(sink, context, &reporter, stop).await;
            }
            #[cfg(feature = "rabbitmq")]
            SinkSettings::RabbitMq(settings, queue) => {
                let broker = rabbitmq::RabbitMq::new(settings, queue.format);
                let sink = QueueSink::new(broker, queue, &context, shared());
                driver::run(sink, context, &reporter, stop).await;
            }
            #[cfg(feature = "pulsar")]
            SinkSettings::Pulsar(settings, queue) => {
                let sink = QueueSink::new(pulsar::Pulsar::new(settings), queue, &context, shared());
                driver::run(sink, context, &reporter, stop).await;
            }
            SinkSettings::Webhook(settings, queue) => {
                let broker = webhook::Webhook::new(settings, queue.format, shared());
                let sink = QueueSink::new(broker, queue, &context, shared());
                driver::run(sink, context, &reporter, stop).await;
            }
            #[cfg(feature = "redis")]
            SinkSettings::Redis(settings) => {
                let sink = redis::RedisSink::new(settings, &context, shared());
                driver::run(sink, context, &reporter, stop).await;
            }
            #[cfg(feature = "sql")]
            SinkSettings::Sql(settings) => {
                let sink = sql::SqlSink::new(*settings, &context, shared());
                driver::run(sink, context, &reporter, stop).await;
            }
            SinkSettings::Elasticsearch(settings) => {
                let store = || elasticsearch::Elasticsearch::new(&settings, zone.clone(), shared());
                keyed::run(store, &settings.keyed, context, &reporter, stop).await;
            }
            SinkSettings::Hbase(settings) => {
                let store = || hbase::Hbase::new(&settings, zone.clone(), shared());
                keyed::run(store, &settings.keyed, context, &reporter, stop).await;
            }
        }
    })
}

/// Reads the position that the sink's target holds, if any, without changing the target. Blocks
/// for at most `time_limit`.
pub fn read_checkpoint(
    settings: &SinkSettings,
    subscription: &str,
    time_limit: Duration,
) -> Result<Option<Checkpoint>, String> {
    let reading: LocalFuture<'_, _> = match settings {
        #[cfg(feature = "kafka")]
        SinkSettings::Kafka(settings, _) if settings.exactly_once == Some(true) => {
            Box::pin(kafka::read_checkpoint(settings))
        }
        #[cfg(feature = "sql")]
        SinkSettings::Sql(settings) => Box::pin(sql::read_checkpoint(settings, subscription)),
        #[cfg(feature = "redis")]
        SinkSettings::Redis(settings) => Box::pin(redis::read_checkpoint(settings, subscription)),
        SinkSettings::Elasticsearch(settings) => {
            Box::pin(elasticsearch::read_checkpoint(settings, subscription))
        }
        SinkSettings::Hbase(settings) => Box::pin(hbase::read_checkpoint(settings, subscription)),
        _ => return Ok(None),
    };
    match block_on(async { tokio::time::timeout(time_limit, reading).await }) {
        Ok(Ok(found)) => found.map_err(|error| error.to_string()),
        Ok(Err(_)) => Err("the target does not answer".into()),
        Err(error) => Err(error.to_string()),
    }
}
