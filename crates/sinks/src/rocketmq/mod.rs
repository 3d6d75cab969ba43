//! The RocketMQ producer, which speaks the remoting protocol to name servers and brokers.
//!
//! A broker handles requests in any order, so each queue has at most one request in flight.

mod check;
mod connection;
mod frame;
mod response;
mod route;
mod route_cache;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use cdc::change::format::MessageMeta;
use foldhash::{HashMap, HashSet};
use tokio::sync::watch;

pub(super) use self::check::check;
use self::connection::RemotingConnection;
use self::frame::{FRAME_LEN_MAX, Frame, RemotingRequest};
use self::response::{Durability, SUCCESS, send_result};
use self::route::MessageQueue;
use self::route_cache::{DEFAULT_TOPIC, NEW_TOPIC_QUEUES, RouteCache};
use super::SinkError;
use super::queue::broker::{
    Broker, BrokerRules, Message, MessageBatch, ROCKETMQ_TOPICS, SendError,
};
use super::reporter::Reporter;
use super::settings::{OnUnreplicated, RocketMqSettings};

const SEND_MESSAGE: i32 = 310;
const SEND_BATCH: i32 = 320;

/// A broker rejects requests that wait in its queue for too long.
const PIPELINED_REQUESTS_MAX: usize = 16;
/// A broker closes a connection after two idle minutes.
const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// The delay before resending unreplicated messages. It is long, since each attempt stores a copy.
const RESEND_PAUSE_MIN: Duration = Duration::from_secs(10);
const RESEND_PAUSE_MAX: Duration = Duration::from_secs(600);

/// The [`Broker`] for a RocketMQ cluster.
pub(super) struct RocketMq {
    settings: RocketMqSettings,
    route_cache: RouteCache,
    /// Keyed by topic name, without the namespace.
    queues: HashMap<String, Rc<[MessageQueue]>>,
    /// The topics that have taken a single message. Only those get batches, since a compacted topic
    /// rejects a message without a key, but accepts a batch of them and never delivers it.
    tested_topics: HashSet<String>,
    /// Keyed by broker name. Each has the time of its last use.
    connections: HashMap<Rc<str>, (RemotingConnection, Instant)>,
    /// The encoded properties, which are the same for every message.
    properties: String,
    soft_len_max: usize,
    reporter: Rc<Reporter>,
    reloads: watch::Receiver<()>,
    /// For each broker, how many consecutive requests were not flushed or replicated.
    unreplicated: HashMap<Rc<str>, u32>,
    /// How long the next `open` waits, unless a reload comes first.
    resend_pause: Option<Duration>,
}

/// A batch's message bodies for one broker, by topic and queue.
type QueueBodies<'a> = BTreeMap<(&'a str, u32), Vec<&'a [u8]>>;

impl RocketMq {
    pub(crate) fn new(
        settings: RocketMqSettings,
        reporter: Rc<Reporter>,
        reloads: watch::Receiver<()>,
    ) -> Self {
        let tag = settings
            .tag
            .as_ref()
            .map(|tag| format!("TAGS\x01{tag}\x02"));
        Self {
            settings,
            route_cache: RouteCache::default(),
            queues: HashMap::default(),
            tested_topics: HashSet::default(),
            connections: HashMap::default(),
            properties: tag.unwrap_or_default(),
            soft_len_max: 0,
            reporter,
            reloads,
            unreplicated: HashMap::default(),
            resend_pause: None,
        }
    }

    fn in_namespace(&self, name: &str) -> String {
        match &self.settings.namespace {
            Some(namespace) => format!("{namespace}%{name}"),
            None => name.to_owned(),
        }
    }

    /// Builds a request from as many leading `bodies` as fit, and removes them from the slice.
    fn request(
        &self,
        broker: &str,
        topic: &str,
        queue: u32,
        bodies: &mut &[&[u8]],
    ) -> RemotingRequest {
        let mut body = Vec::new();
        let mut count = 0;
        let room = (self.soft_len_max).saturating_sub(Message::OVERHEAD + self.properties.len());
        let takes_batches = self.tested_topics.contains(topic);
        while bodies
            .get(count)
            .is_some_and(|next| takes_batches && body.len() + next.len() <= room)
        {
            frame::put_batched(&mut body, bodies[count], &self.properties);
            count += 1;
        }
        let is_batch = count > 1;
        let mut properties = "WAIT\x01true\x02".to_owned();
        if !is_batch {
            bodies[0].clone_into(&mut body);
            properties += &self.properties;
        }
        *bodies = &bodies[count.max(1)..];
        let millis = MessageMeta::now(0).nanos / 1_000_000;
        // The protocol's short names for: producer group, topic, default topic, its queue count,
        // queue, system flag, time, flag, properties, whether the body is a batch, and the broker.
        // A proxy reads the broker from `n` for one message, and from `bname` for a batch.
        let fields = [
            ("a", self.in_namespace(&self.settings.producer_group)),
            ("b", self.in_namespace(topic)),
            ("c", DEFAULT_TOPIC.to_owned()),
            ("d", NEW_TOPIC_QUEUES.to_string()),
            ("e", queue.to_string()),
            ("f", "0".to_owned()),
            ("g", millis.to_string()),
            ("h", "0".to_owned()),
            ("i", properties),
            ("m", is_batch.to_string()),
            ("n", broker.to_owned()),
            ("bname", broker.to_owned()),
        ];
        let request = RemotingRequest {
            code: if is_batch { SEND_BATCH } else { SEND_MESSAGE },
            fields: fields.into(),
            body,
        };
        signed(request, &self.settings)
    }

    async fn send_to(
        &mut self,
        broker: &Rc<str>,
        by_queue: &QueueBodies<'_>,
    ) -> Result<(), SendError> {
        let mut by_queue: Vec<_> = by_queue
            .iter()
            .map(|(queue, all)| (*queue, &all[..]))
            .collect();
        while !by_queue.is_empty() {
            let round = by_queue.iter_mut().take(PIPELINED_REQUESTS_MAX);
            let requests: Vec<_> = round
                .map(|((topic, queue), bodies)| self.request(broker, topic, *queue, bodies))
                .collect();
            let responses = self.exchange(broker, &requests).await.map_err(|error| {
                let address = self.route_cache.master(broker).unwrap_or_default();
                SendError::Other(format!(
                    "RocketMQ's broker {broker} at {address} cannot be reached: {error}; check it"
                ))
            })?;
            for ((response, request), ((topic, _), _)) in
                responses.iter().zip(&requests).zip(&by_queue)
            {
                match send_result(response, topic, request.body.len())? {
                    Durability::Durable => _ = self.unreplicated.remove(broker),
                    Durability::MasterOnly(cause) => self.on_unreplicated(broker, &cause)?,
                }
                if !self.tested_topics.contains(*topic) {
                    self.tested_topics.insert((*topic).to_owned());
                }
            }
            by_queue.retain(|(_, bodies)| !bodies.is_empty());
        }
        Ok(())
    }

    fn on_unreplicated(&mut self, broker: &Rc<str>, cause: &str) -> Result<(), SendError> {
        let count = self.unreplicated.entry(Rc::clone(broker)).or_default();
        let earlier = std::mem::replace(count, count.saturating_add(1));
        if self.settings.on_unreplicated == OnUnreplicated::Accept {
            if earlier == 0 {
                (self.reporter).warn(&format!(
                    "{cause}; they will be lost if {broker}'s master \
                                               is lost"
                ));
            }
            return Ok(());
        }
        let pause = RESEND_PAUSE_MIN.saturating_mul(2_u32.saturating_pow(earlier));
        self.reloads.mark_unchanged();
        self.resend_pause = Some(pause.min(RESEND_PAUSE_MAX));
        Err(SendError::Other(format!(
            "{cause}, and each new attempt stores them again; check the disk and the replicas of \
             {broker}, then run `binrelay reload`, or set on_unreplicated = \"accept\""
        )))
    }

    /// A reload ends the wait early.
    async fn wait_before_resending(&mut self) {
        let Some(pause) = self.resend_pause.take() else {
            return;
        };
        let _waiting = self.reporter.waiting_for(format!(
            "RocketMQ to flush and replicate again; the next attempt comes after {} s, or at a \
             reload",
            pause.as_secs()
        ));
        _ = tokio::time::timeout(pause, self.reloads.changed()).await;
    }

    async fn exchange(
        &mut self,
        broker: &Rc<str>,
        requests: &[RemotingRequest],
    ) -> std::io::Result<Vec<Frame>> {
        let mut connection = match self.connections.remove(broker) {
            Some((connection, used)) if used.elapsed() < IDLE_LIMIT => connection,
            _ => {
                RemotingConnection::open(self.route_cache.master(broker).unwrap_or_default())
                    .await?
            }
        };
        let responses = connection.exchange(requests).await?;
        (self.connections).insert(Rc::clone(broker), (connection, Instant::now()));
        Ok(responses)
    }
}

fn signed(mut request: RemotingRequest, settings: &RocketMqSettings) -> RemotingRequest {
    if let Some((access_key, secret_key)) = &settings.credentials {
        request.sign(access_key, secret_key);
    }
    request
}

impl Broker for RocketMq {
    const RULES: BrokerRules = BrokerRules {
        topics: ROCKETMQ_TOPICS,
        wraps_partitions: true,
        takes_tombstones: false,
    };
    const MESSAGE_LEN_MAX: usize = FRAME_LEN_MAX - 4096;

    async fn open(&mut self, soft_len_max: usize) -> Result<(), SinkError> {
        self.soft_len_max = soft_len_max;
        self.wait_before_resending().await;
        // Keep the routes when reopening after an oversized message, since their topics are still
        // in use.
        if self.queues.is_empty() {
            (self.route_cache.reset(&self.settings).await).map_err(SinkError::Transient)?;
        }
        Ok(())
    }

    async fn partitions(&mut self, topic: &str) -> Result<u32, SinkError> {
        let full_name = self.in_namespace(topic);
        // Check it here, since the broker reports a long name like a large message.
        ROCKETMQ_TOPICS
            .check(&full_name.replace('%', "_"))
            .map_err(|cause| {
                SinkError::Fatal(format!(
                    "{cause}; shorten `namespace` or the topic, then run `binrelay reload`"
                ))
            })?;
        let found = self.route_cache.look_up(&self.settings, &full_name).await;
        let queues = found.map_err(SinkError::Blocked)?;
        self.queues.insert(topic.to_owned(), Rc::clone(&queues));
        Ok(queues.len() as u32)
    }

    fn refresh_partitions(&mut self) {
        self.route_cache.refresh();
    }

    async fn send(&mut self, batch: &Rc<MessageBatch>) -> Result<(), SendError> {
        let mut brokers: BTreeMap<Rc<str>, QueueBodies<'_>> = BTreeMap::new();
        for message in batch.messages() {
            let (topic, queues) = (&*message.topic.name, &self.queues[&message.topic.name]);
            let queue = &queues[message.partition as usize % queues.len()];
            let by_queue = brokers.entry(Rc::clone(&queue.broker)).or_default();
            (by_queue.entry((topic, queue.id)).or_default()).extend(message.value);
        }
        for (broker, by_queue) in &brokers {
            self.send_to(broker, by_queue).await?;
        }
        Ok(())
    }

    fn unconfirmed(&mut self) -> Result<usize, SendError> {
        Ok(0)
    }

    fn close(&mut self) {
        self.connections.clear();
        self.queues.clear();
        self.tested_topics.clear();
    }
}
