//! Publishes to a RabbitMQ exchange with confirms, and waits at a message that no queue takes.

use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use cdc::diagnostic::Diagnostic;
use cdc::url::Secret;
use foldhash::HashSet;
use lapin::options::{BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, ExchangeKind,
};
use tokio::time::timeout;

use crate::SinkError;
use crate::queue::broker::{ANY_TOPICS, Broker, BrokerRules, Message, MessageBatch, SendError};
use crate::settings::QueueFormat;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);
const CONFIRM_TIME_MAX: Duration = Duration::from_secs(60);
/// How long a full queue may take nothing before that is reported.
const FULL_TIME_MAX: Duration = Duration::from_secs(5);
const FULL_PAUSE: Duration = Duration::from_millis(100);
const PERSISTENT: u8 = 2;

/// The settings of a `rabbitmq` sink.
#[derive(Debug, Clone)]
pub struct RabbitMqSettings {
    /// The next is used after a failure.
    pub urls: Vec<Secret>,
    pub ca_file: Option<PathBuf>,
    pub exchange: String,
    /// Set if the sink declares the exchange.
    pub exchange_type: Option<String>,
    /// A queue to declare, and its binding key.
    pub queue: Option<(String, String)>,
}

pub(crate) struct RabbitMq {
    settings: RabbitMqSettings,
    format: QueueFormat,
    current: usize,
    connection: Option<(Connection, Channel)>,
    /// A message that no queue took. Only it is sent until one does, since each repeat of its batch
    /// would add duplicates to the other queues.
    refused: Option<(Rc<MessageBatch>, usize)>,
}

/// Why a message was not queued.
enum Refusal {
    Unroutable(String),
    Rejected,
}

/// The error does not quote the URL, which may hold a password.
pub fn parse_url(url: &str) -> Result<AMQPUri, String> {
    url.parse().or(Err(
        "give a URL such as \"amqp://user:password@host:5672/%2f\"".into(),
    ))
}

impl RabbitMq {
    pub(crate) fn new(settings: RabbitMqSettings, format: QueueFormat) -> Self {
        Self {
            settings,
            format,
            current: 0,
            connection: None,
            refused: None,
        }
    }

    fn describe(&self, cause: impl std::fmt::Display) -> String {
        let place = parse_url(self.settings.urls[self.current].expose())
            .unwrap_or_default()
            .authority;
        format!("RabbitMQ at {}:{}: {cause}", place.host, place.port)
    }

    async fn connect(&self) -> Result<(Connection, Channel), String> {
        let uri = parse_url(self.settings.urls[self.current].expose())?;
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path)
                .map_err(|it| format!("cannot read {}: {it}", path.display()))
        };
        let tls = OwnedTLSConfig {
            identity: None,
            cert_chain: self.settings.ca_file.as_ref().map(read).transpose()?,
        };
        let connecting = async {
            let properties =
                ConnectionProperties::default().with_connection_name("binrelay".into());
            let connection = Connection::connect_uri_with_config(
                uri,
                properties,
                tls,
                lapin::runtime::default_runtime()?,
            )
            .await?;
            let channel = connection.create_channel().await?;
            Ok::<_, lapin::Error>((connection, channel))
        };
        let connected = timeout(CONNECT_TIME_MAX, connecting)
            .await
            .or(Err("it does not answer"))?;
        connected.map_err(|it| match it.to_string() {
            cause if cause.contains("certificate") => {
                format!("{cause}; check the sink's `ca_file`, and the host name in its `url`")
            }
            cause => format!("{cause}; check the sink's `url`"),
        })
    }

    /// With `is_passive` it only tests that the exchange exists.
    async fn declare(&self, channel: &Channel, is_passive: bool) -> lapin::Result<()> {
        let RabbitMqSettings {
            exchange,
            exchange_type,
            queue,
            ..
        } = &self.settings;
        let options = ExchangeDeclareOptions {
            passive: is_passive || exchange_type.is_none(),
            durable: true,
            ..Default::default()
        };
        // The default exchange, whose name is empty, always exists and takes no bindings.
        if !exchange.is_empty() {
            let kind = exchange_type
                .clone()
                .map_or(ExchangeKind::Direct, ExchangeKind::Custom);
            (channel.exchange_declare((**exchange).into(), kind, options, FieldTable::default()))
                .await?;
        }
        if let Some((queue, key)) = queue.as_ref().filter(|_| !is_passive) {
            (channel.queue_declare(
                (**queue).into(),
                QueueDeclareOptions::durable(),
                FieldTable::default(),
            ))
            .await?;
            if !exchange.is_empty() {
                let (queue, exchange, key) =
                    ((**queue).into(), (**exchange).into(), (**key).into());
                (channel.queue_bind(
                    queue,
                    exchange,
                    key,
                    Default::default(),
                    FieldTable::default(),
                ))
                .await?;
            }
        }
        Ok(())
    }

    fn properties(&self, message: Message<'_>) -> BasicProperties {
        let properties = BasicProperties::default()
            .with_delivery_mode(PERSISTENT)
            .with_content_type(match self.format {
                QueueFormat::CanalJson | QueueFormat::DebeziumJson => "application/json".into(),
                QueueFormat::CanalProtobuf | QueueFormat::DebeziumAvro => {
                    "application/octet-stream".into()
                }
            });
        let mut headers = FieldTable::default();
        for (name, value) in message.headers {
            headers.insert(
                name.into(),
                value.map_or(AMQPValue::Void, |it| AMQPValue::LongString(it.into())),
            );
        }
        match headers.inner().is_empty() {
            true => properties,
            false => properties.with_headers(headers),
        }
    }

    /// Returns the first of the messages in `range` that was not queued.
    async fn publish(
        &self,
        batch: &MessageBatch,
        range: Range<usize>,
    ) -> lapin::Result<Option<(usize, Refusal)>> {
        let (_, channel) =
            (self.connection.as_ref()).expect("the driver opens a sink before it uses it");
        let (exchange, mut confirms) = (&*self.settings.exchange, Vec::new());
        let options = BasicPublishOptions {
            mandatory: true,
            ..Default::default()
        };
        let mut failure = Ok(None);
        let messages = || {
            batch
                .messages()
                .enumerate()
                .take(range.end)
                .skip(range.start)
        };
        for (_, message) in messages() {
            let (key, body) = (
                (*message.topic.name).into(),
                message.value.unwrap_or_default(),
            );
            match (channel.basic_publish(
                exchange.into(),
                key,
                options,
                body,
                self.properties(message),
            ))
            .await
            {
                Ok(confirm) => confirms.push(confirm),
                // An earlier message's confirm may say why the channel has closed.
                Err(error) => {
                    failure = Err(error);
                    break;
                }
            }
        }
        let (mut rejected, mut returned_keys) = (None, HashSet::default());
        for (index, confirm) in (range.start..).zip(confirms) {
            let confirmation = confirm.await?;
            rejected = rejected.or((!confirmation.is_ack()).then_some(index));
            // The client gives a returned message to any confirm, not always to its own.
            if let Confirmation::Ack(Some(it)) | Confirmation::Nack(Some(it)) = confirmation {
                returned_keys.insert(it.delivery.routing_key.to_string());
            }
        }
        let refused = messages().find_map(|(index, message)| match &message.topic.name {
            key if returned_keys.contains(key) => Some((index, Refusal::Unroutable(key.clone()))),
            _ => (rejected == Some(index)).then_some((index, Refusal::Rejected)),
        });
        failure.map(|_: Option<()>| refused)
    }

    /// Continues from a rejected message while a full queue is being read, since the whole batch
    /// may never fit.
    async fn deliver(
        &mut self,
        batch: &Rc<MessageBatch>,
        mut range: Range<usize>,
    ) -> Result<(), SendError> {
        let mut advanced_at = Instant::now();
        let cause = loop {
            let (index, refusal) = match timeout(
                CONFIRM_TIME_MAX,
                self.publish(batch, range.clone()),
            )
            .await
            {
                Ok(Ok(None)) => {
                    self.refused = None;
                    return Ok(());
                }
                Ok(Ok(Some(refused))) => refused,
                Ok(Err(error)) if error.to_string().contains("is larger than") => {
                    self.refused = None;
                    let len = batch.messages().map(|it| it.len()).max();
                    return Err(SendError::TooLarge(len.unwrap_or(0)));
                }
                Ok(Err(error)) => break error.to_string(),
                Err(_) => {
                    break "it does not confirm messages; see whether it has a memory or disk alarm"
                        .into();
                }
            };
            self.refused = Some((Rc::clone(batch), index));
            if index > range.start {
                (range.start, advanced_at) = (index, Instant::now());
            }
            match (refusal, &*self.settings.exchange) {
                (Refusal::Unroutable(key), "") => {
                    break format!("there is no queue {key:?}; declare it, or set `exchange`");
                }
                (Refusal::Unroutable(key), exchange) => {
                    break format!(
                        "no queue is bound to the exchange {exchange:?} for the routing key {key:?}; bind one, or \
                         give the exchange an alternate exchange"
                    );
                }
                _ if advanced_at.elapsed() < FULL_TIME_MAX => tokio::time::sleep(FULL_PAUSE).await,
                _ => break "a queue rejects messages; see whether it is full".into(),
            }
        };
        Err(SendError::Other(self.describe(cause)))
    }
}

impl Broker for RabbitMq {
    const RULES: BrokerRules = BrokerRules {
        topics: ANY_TOPICS,
        wraps_partitions: true,
        takes_tombstones: false,
    };
    /// The highest `max_message_size` that RabbitMQ allows.
    const MESSAGE_LEN_MAX: usize = 512 << 20;

    async fn open(&mut self, _: usize) -> Result<(), SinkError> {
        let (connection, channel) =
            (self.connect().await).map_err(|it| SinkError::Transient(self.describe(it)))?;
        let preparing = async {
            self.declare(&channel, false).await?;
            channel.confirm_select(Default::default()).await
        };
        match timeout(CONFIRM_TIME_MAX, preparing).await {
            Ok(Ok(())) => self.connection = Some((connection, channel)),
            Ok(Err(error)) => {
                return Err(SinkError::Blocked(self.describe(format!(
                    "{error}; check `exchange`, `exchange_type` and `queue`"
                ))));
            }
            Err(_) => return Err(SinkError::Transient(self.describe("it does not answer"))),
        }
        if let Some((batch, index)) = self.refused.clone()
            && let Err(SendError::Other(cause)) = self.deliver(&batch, index..index + 1).await
        {
            return Err(SinkError::Transient(cause));
        }
        Ok(())
    }

    async fn partitions(&mut self, _: &str) -> Result<u32, SinkError> {
        Ok(1)
    }

    async fn send(&mut self, batch: &Rc<MessageBatch>) -> Result<(), SendError> {
        self.deliver(batch, 0..batch.messages().count()).await
    }

    /// It also notices a broker that has gone while there was nothing to send.
    fn unconfirmed(&mut self) -> Result<usize, SendError> {
        match &self.connection {
            Some((_, channel)) if !channel.status().connected() => {
                Err(SendError::Other(self.describe("the connection has closed")))
            }
            _ => Ok(0),
        }
    }

    fn close(&mut self) {
        self.connection = None;
        self.current = (self.current + 1) % self.settings.urls.len();
    }
}

pub(crate) async fn check(
    settings: &RabbitMqSettings,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    let mut broker = RabbitMq::new(settings.clone(), QueueFormat::default());
    for _ in &settings.urls {
        let (_connection, channel) =
            (broker.connect().await).map_err(|it| SinkError::Transient(broker.describe(it)))?;
        diagnostics.push(
            match timeout(CONNECT_TIME_MAX, broker.declare(&channel, true)).await {
                Ok(Ok(())) => Diagnostic::ok(
                    broker.describe(format!("the exchange {:?} exists", settings.exchange)),
                ),
                _ if settings.exchange_type.is_some() => {
                    Diagnostic::ok(broker.describe("the exchange will be declared"))
                }
                _ => Diagnostic::error(broker.describe(format!(
                    "there is no exchange {:?}; declare it, or set `exchange_type`",
                    settings.exchange
                ))),
            },
        );
        broker.close();
    }
    Ok(())
}
