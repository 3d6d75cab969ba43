//! The Pulsar producer. It has one of the client's producers for each partition.

use std::collections::hash_map;
use std::path::PathBuf;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cdc::diagnostic::Diagnostic;
use cdc::url::Secret;
use foldhash::HashMap;
use pulsar::{Authentication, ConnectionRetryOptions, Producer, ProducerOptions, TokioExecutor};
use tokio::time::timeout;

use crate::SinkError;
use crate::queue::broker::{Broker, BrokerRules, KAFKA_TOPICS, Message, MessageBatch, SendError};

const RESPONSE_TIME_MAX: Duration = Duration::from_secs(20);
const PRODUCERS_MAX: usize = 10_000;

type Client = pulsar::Pulsar<TokioExecutor>;

/// The settings of a `pulsar` sink.
#[derive(Debug, Clone)]
pub struct PulsarSettings {
    pub url: String,
    /// `tenant/namespace`.
    pub namespace: String,
    pub token: Option<Secret>,
    pub ca_file: Option<PathBuf>,
}

pub(crate) struct Pulsar {
    settings: PulsarSettings,
    client: Option<Client>,
    /// Zero for a topic without partitions.
    partition_counts: HashMap<String, u32>,
    /// By full name, each with the length of its unsent batch.
    producers: HashMap<String, (Producer<TokioExecutor>, usize)>,
    soft_len_max: usize,
}

/// Gives a request a time limit, and its error the server's address. The client's futures are so
/// large that their copies would overflow the stack unless they are boxed.
async fn request<T>(
    url: &str,
    work: Pin<Box<impl Future<Output = Result<T, pulsar::Error>>>>,
) -> Result<T, String> {
    match timeout(RESPONSE_TIME_MAX, work).await {
        Ok(outcome) => outcome.map_err(|it| {
            format!("Pulsar at {url}: {it}; check the broker, the topic and the sink's `token`")
        }),
        Err(_) => Err(format!(
            "Pulsar at {url} does not answer; check the broker, and that `max_message_size` is within its limit"
        )),
    }
}

impl Pulsar {
    pub(crate) fn new(settings: PulsarSettings) -> Self {
        Self {
            settings,
            client: None,
            partition_counts: HashMap::default(),
            producers: HashMap::default(),
            soft_len_max: 0,
        }
    }

    fn client(&self) -> &Client {
        self.client
            .as_ref()
            .expect("the driver opens a sink before it uses it")
    }

    fn full_name(&self, topic: &str) -> String {
        format!("persistent://{}/{topic}", self.settings.namespace)
    }

    async fn publish(&mut self, batch: &MessageBatch) -> Result<(), String> {
        let (client, url, mut receipts) =
            (self.client().clone(), self.settings.url.clone(), Vec::new());
        if self.producers.len() > PRODUCERS_MAX {
            self.producers.clear();
        }
        for message in batch.messages() {
            let (mut name, mut partition) = (self.full_name(&message.topic.name), 0);
            if let Some(count @ 1..) = self.partition_counts.get(&message.topic.name) {
                partition = message.partition % count;
                name += &format!("-partition-{partition}");
            }
            let (producer, unsent_len) = match self.producers.entry(name) {
                hash_map::Entry::Occupied(known) => known.into_mut(),
                hash_map::Entry::Vacant(place) => {
                    let options = ProducerOptions {
                        batch_size: Some(1000),
                        block_queue_if_full: true,
                        ..Default::default()
                    };
                    let building = client
                        .producer()
                        .with_topic(place.key())
                        .with_options(options)
                        .build();
                    place.insert((request(&url, Box::pin(building)).await?, 0))
                }
            };
            if *unsent_len > 0 && *unsent_len + message.len() > self.soft_len_max {
                request(&url, Box::pin(producer.send_batch())).await?;
                *unsent_len = 0;
            }
            *unsent_len += message.len();
            receipts.push(
                request(
                    &url,
                    Box::pin(producer.send_non_blocking(convert(message, partition))),
                )
                .await?,
            );
        }
        for (producer, unsent_len) in self.producers.values_mut().filter(|it| it.1 > 0) {
            *unsent_len = 0;
            request(&url, Box::pin(producer.send_batch())).await?;
        }
        for receipt in receipts {
            request(&url, Box::pin(receipt)).await?;
        }
        Ok(())
    }
}

/// A tombstone is empty, which deletes its key from a compacted topic.
fn convert(message: Message<'_>, partition: u32) -> pulsar::producer::Message {
    let headers = (message.headers).filter_map(|(name, value)| {
        Some((
            name.to_owned(),
            String::from_utf8_lossy(value?).into_owned(),
        ))
    });
    // Avro starts with a zero byte, which JSON never has.
    let is_binary = message.key.map(|it| it.first() == Some(&0));
    pulsar::producer::Message {
        payload: message.value.unwrap_or_default().to_vec(),
        properties: headers
            .chain([("partitionNum".to_owned(), partition.to_string())])
            .collect(),
        partition_key: message.key.map(|key| match is_binary {
            Some(true) => STANDARD.encode(key),
            _ => String::from_utf8_lossy(key).into_owned(),
        }),
        partition_key_b64_encoded: is_binary,
        ..Default::default()
    }
}

impl Broker for Pulsar {
    const RULES: BrokerRules = BrokerRules {
        topics: KAFKA_TOPICS,
        wraps_partitions: true,
        takes_tombstones: true,
    };
    /// The default `maxMessageSize`.
    const MESSAGE_LEN_MAX: usize = 5 << 20;

    async fn open(&mut self, soft_len_max: usize) -> Result<(), SinkError> {
        let PulsarSettings {
            url,
            token,
            ca_file,
            ..
        } = &self.settings;
        let retries = ConnectionRetryOptions {
            max_retries: 0,
            ..Default::default()
        };
        let mut builder =
            Client::builder(url, TokioExecutor).with_connection_retry_options(retries);
        if let Some(token) = token {
            builder = builder.with_auth(Authentication {
                name: "token".into(),
                data: token.expose().into(),
            });
        }
        if let Some(path) = ca_file {
            builder = (builder.with_certificate_chain_file(path)).map_err(|it| {
                SinkError::Blocked(format!("cannot read {}: {it}", path.display()))
            })?;
        }
        self.client = Some(
            request(url, Box::pin(builder.build()))
                .await
                .map_err(SinkError::Transient)?,
        );
        self.soft_len_max = soft_len_max;
        Ok(())
    }

    async fn partitions(&mut self, topic: &str) -> Result<u32, SinkError> {
        let counting = self
            .client()
            .lookup_partitioned_topic_number(self.full_name(topic));
        let count = request(&self.settings.url, Box::pin(counting))
            .await
            .map_err(SinkError::Blocked)?;
        self.partition_counts.insert(topic.to_owned(), count);
        Ok(count.max(1))
    }

    async fn send(&mut self, batch: &Rc<MessageBatch>) -> Result<(), SendError> {
        self.publish(batch).await.map_err(SendError::Other)
    }

    fn unconfirmed(&mut self) -> Result<usize, SendError> {
        Ok(0)
    }

    fn close(&mut self) {
        self.producers.clear();
        self.partition_counts.clear();
        self.client = None;
    }
}

/// It looks up no topic, since that could create it.
pub(crate) async fn check(
    settings: &PulsarSettings,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    Pulsar::new(settings.clone()).open(0).await?;
    diagnostics.push(Diagnostic::ok(format!(
        "connected to Pulsar at {}",
        settings.url
    )));
    Ok(())
}
