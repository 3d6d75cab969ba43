//! Publishes to a RabbitMQ exchange with confirms, and stops at a message that no queue takes.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use cdc::diagnostic::Diagnostic;
use cdc::url::Secret;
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
        connected.map_err(|it| format!("{it}; check the sink's `url`"))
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

    /// The inner error says why a message was not queued.
    async fn publish(
        &self,
        channel: &Channel,
        batch: &MessageBatch,
    ) -> lapin::Result<Result<(), String>> {
        let (exchange, mut confirms) = (&*self.settings.exchange, Vec::new());
        let options = BasicPublishOptions {
            mandatory: true,
            ..Default::default()
        };
        let mut failure = Ok(Ok(()));
        for message in batch.messages() {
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
        for confirm in confirms {
            match confirm.await? {
                Confirmation::Ack(None) => {}
                Confirmation::Ack(Some(returned)) => {
                    return Ok(Err(format!(
                        "no queue is bound to the exchange {exchange:?} for the routing key {:?}; bind one, or give the \
                         exchange an alternate exchange",
                        returned.delivery.routing_key.as_str()
                    )));
                }
                _ => {
                    return Ok(Err(
                        "a queue has rejected a message; see whether it is full".into(),
                    ));
                }
            }
        }
        failure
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
        Ok(())
    }

    async fn partitions(&mut self, _: &str) -> Result<u32, SinkError> {
        Ok(1)
    }

    async fn send(&mut self, batch: &Rc<MessageBatch>) -> Result<(), SendError> {
        let (_, channel) = self
            .connection
            .as_ref()
            .expect("the driver opens a sink before it uses it");
        let cause = match timeout(CONFIRM_TIME_MAX, self.publish(channel, batch)).await {
            Ok(Ok(Ok(()))) => return Ok(()),
            Ok(Ok(Err(cause))) => cause,
            Ok(Err(error)) if error.to_string().contains("is larger than") => {
                return Err(SendError::TooLarge(
                    batch.messages().map(|it| it.len()).max().unwrap_or(0),
                ));
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => {
                "it does not confirm messages; see whether it has a memory or disk alarm".into()
            }
        };
        Err(SendError::Other(self.describe(cause)))
    }

    fn unconfirmed(&mut self) -> Result<usize, SendError> {
        Ok(0)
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
