//! Kafka, through librdkafka. It retries on its own, in order, for as long as a broker is away.

mod acquaintances;
mod properties;
mod receipts;

use std::rc::Rc;
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use self::acquaintances::Acquaintances;
pub use self::properties::check_property;
use self::receipts::Receipts;
use super::Fault;
use super::queue::broker::{Broker, KAFKA_TOPICS, Message, Outbox, Refusal, TopicNames};
use super::report::Report;
use super::settings::KafkaSettings;
use crate::runtime;

/// How long each attempt at a question may take. They block, so a stop is noticed between them.
const ATTEMPTS_MILLIS: [u64; 6] = [250, 500, 1000, 2000, 3000, 3000];
/// How long confirmations may stay out before that is reported.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(10);
/// How long to wait for the refusal that explains a fatal error.
const EXPLANATION_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Kafka {
    settings: KafkaSettings,
    report: Rc<Report>,
    producer: Option<BaseProducer<Receipts>>,
    acquaintances: Acquaintances,
    /// When a shipment was last confirmed, or sent with none before it.
    moved: Instant,
}

impl Kafka {
    pub fn new(settings: KafkaSettings, report: Rc<Report>) -> Self {
        Self {
            settings,
            report,
            producer: None,
            acquaintances: Acquaintances::default(),
            moved: Instant::now(),
        }
    }

    fn producer(&self) -> &BaseProducer<Receipts> {
        (self.producer.as_ref()).expect("the driver opens a sink before it uses it")
    }

    /// Takes in all reports. Each poll handles one.
    fn poll(&self) {
        let producer = self.producer();
        loop {
            let before = producer.context().tally().reports;
            producer.poll(Duration::ZERO);
            if producer.context().tally().reports == before {
                return;
            }
        }
    }

    async fn ship(
        &mut self,
        count: usize,
        messages: impl Iterator<Item = Message<'_>>,
    ) -> Result<(), Refusal> {
        if self.producer().context().tally().waiting.is_empty() {
            self.moved = Instant::now();
        }
        let number = (self.producer().context().tally()).expect(count);
        for message in messages {
            let topic = &message.topic.name;
            let mut record = BaseRecord::with_opaque_to(topic, number);
            (record.key, record.payload) = (message.key, message.value);
            record.partition = Some(message.partition as i32);
            while let Err((error, returned)) = self.producer().send(record) {
                self.unconfirmed()?;
                if error.rdkafka_error_code() != Some(Code::QueueFull) {
                    let own = receipts::refusal(&error, topic, message.len());
                    let cause = self.refusal().or(own);
                    return Err(cause.unwrap_or_else(|| Refusal::Other(error.to_string())));
                }
                runtime::sleep(PAUSE).await;
                record = returned;
            }
        }
        Ok(())
    }

    fn trouble(&self) -> String {
        let trouble = self.producer().context().tally().trouble.clone();
        let brokers = self.settings.brokers.join(",");
        trouble.unwrap_or_else(|| {
            format!("Kafka at {brokers} does not answer; check its brokers and in-sync replicas")
        })
    }

    fn refusal(&self) -> Option<Refusal> {
        let producer = self.producer();
        let fatal = producer.context().tally().fatal.clone();
        if fatal.is_some() {
            producer.poll(EXPLANATION_WAIT);
        }
        let refusal = producer.context().tally().refusal.clone();
        refusal.or(fatal.map(|cause| Refusal::Other(format!("Kafka's producer failed: {cause}"))))
    }
}

impl Broker for Kafka {
    const TOPICS: TopicNames = KAFKA_TOPICS;
    /// The default `socket.request.max.bytes`, less room for the request around the message.
    const MESSAGE_LEN_MAX: usize = (100 << 20) - 4096;
    const WRAPS_PARTITIONS: bool = false;
    const TAKES_TOMBSTONES: bool = true;

    async fn open(&mut self, packed_len: usize) -> Result<(), Fault> {
        self.close();
        let config = properties::client_config(&self.settings, packed_len);
        let producer = (config.create_with_context(Receipts::default())).map_err(|error| {
            let cause = properties::explain(&error);
            Fault::Stop(format!(
                "{cause}; mend the sink's `properties`, then restart the relay"
            ))
        })?;
        self.producer = Some(producer);
        for limit in ATTEMPTS_MILLIS.map(Duration::from_millis) {
            if self.producer().client().fetch_cluster_id(limit).is_some() {
                return Ok(());
            }
            self.poll();
            if self.producer().context().tally().is_cut_off {
                break;
            }
            runtime::yield_now().await;
        }
        Err(Fault::Away(self.trouble()))
    }

    async fn partitions(&mut self, topic: &str) -> Result<u32, Fault> {
        let mut objection = None;
        for limit in ATTEMPTS_MILLIS.map(Duration::from_millis) {
            let answer = self.producer().client().fetch_metadata(Some(topic), limit);
            let found = answer.ok().and_then(|metadata| {
                let found = metadata.topics().first()?;
                Some((found.error().map(Code::from), found.partitions().len()))
            });
            match found {
                Some((None, count @ 1..)) => return Ok(count as u32),
                // A broker that creates the topic says for a moment that it has none.
                Some((code, _)) if limit.as_secs() < 2 => {
                    objection = code;
                    runtime::sleep(limit / 2).await;
                }
                Some((code, _)) => {
                    objection = code;
                    break;
                }
                None => runtime::yield_now().await,
            }
        }
        self.poll();
        Err(Fault::Blocked(match objection {
            Some(code) => receipts::topic_trouble(code, topic),
            None => self.trouble(),
        }))
    }

    /// A broker takes any sequence number from a producer that is new to a partition. If it turned
    /// the first batch away, as a new leader may, and took the second, librdkafka would count both
    /// as stored. So a partition's first message is confirmed before another follows.
    async fn send(&mut self, outbox: &Outbox) -> Result<(), Refusal> {
        let firsts = self.acquaintances.introduce(outbox);
        let pick = |is_first: bool| {
            let (firsts, all) = (&firsts, outbox.messages().enumerate());
            all.filter(move |(index, _)| firsts.binary_search(index).is_ok() == is_first)
                .map(|(_, message)| message)
        };
        if !firsts.is_empty() {
            self.ship(firsts.len(), pick(true)).await?;
            while self.unconfirmed()? > 0 {
                runtime::sleep(PAUSE).await;
            }
        }
        self.ship(outbox.messages().len() - firsts.len(), pick(false))
            .await
    }

    fn unconfirmed(&mut self) -> Result<usize, Refusal> {
        self.poll();
        let mut tally = self.producer().context().tally();
        let confirmed = tally
            .waiting
            .iter()
            .take_while(|count| **count == 0)
            .count();
        tally.waiting.drain(..confirmed);
        tally.first += confirmed;
        let waiting = tally.waiting.len();
        if confirmed > 0 {
            // A refusal can wait until the cursor has passed these.
            tally.trouble = None;
            drop(tally);
            self.moved = Instant::now();
            return Ok(waiting);
        }
        drop(tally);
        if let Some(refusal) = self.refusal() {
            return Err(refusal);
        }
        if waiting > 0 && self.moved.elapsed() > PATIENCE {
            self.report.retrying(&self.trouble());
        }
        Ok(waiting)
    }

    fn close(&mut self) {
        self.producer = None;
        self.acquaintances = Acquaintances::default();
    }
}
