//! Canal's message-queue settings, as a sink.

use super::Section;
use super::file::File;
use super::instance::escaped_for_url;

/// The producer properties that mean the same to Java's client and to librdkafka.
const KAFKA_PROPERTIES: [&str; 7] = [
    "batch.size",
    "client.id",
    "compression.type",
    "linger.ms",
    "request.timeout.ms",
    "sasl.mechanism",
    "security.protocol",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    Kafka,
    RocketMq,
    RabbitMq,
    Pulsar,
}

impl Queue {
    /// `None` if clients connect to the Canal port.
    pub(super) fn of(global: &File<'_>) -> Option<Self> {
        match global.text("canal.serverMode")?.to_lowercase().as_str() {
            "tcp" => None,
            "kafka" => Some(Self::Kafka),
            "rocketmq" => Some(Self::RocketMq),
            "rabbitmq" => Some(Self::RabbitMq),
            "pulsarmq" => Some(Self::Pulsar),
            other => {
                global.warn(format!(
                    "canal.serverMode is not carried over, since binrelay has no sink for {other:?}; \
                     its instances become subscriptions on the Canal port"
                ));
                None
            }
        }
    }

    pub(super) fn sink(self, file: &File<'_>, has_gtids: bool) -> Section {
        let mut sink = match self {
            Self::Kafka => kafka(file),
            Self::RocketMq => rocketmq(file),
            Self::RabbitMq => rabbitmq(file),
            Self::Pulsar => pulsar(file),
        };
        let is_flat = file.flag("canal.mq.flatMessage").unwrap_or(true);
        sink.set(
            "format",
            if is_flat {
                "canal-json"
            } else {
                "canal-protobuf"
            },
        );
        required(&mut sink, "topic", file, &["canal.mq.topic"]);
        sink.maybe("dynamic_topic", file.text("canal.mq.dynamicTopic"));
        sink.maybe("canal_gtids", has_gtids.then_some(true));
        if self == Self::RabbitMq {
            return sink;
        }
        sink.maybe("partition", file.number::<u32>("canal.mq.partition"));
        sink.maybe("partition_hash", file.text("canal.mq.partitionHash"));
        // Canal's Kafka producer ignores this switch.
        if self == Self::RocketMq && file.is_on("canal.mq.enableDynamicQueuePartition") {
            sink.set("partitions", "auto");
        } else {
            let count = file.number::<u32>("canal.mq.partitionsNum");
            sink.maybe("partitions", count.filter(|count| *count > 0));
        }
        sink.maybe(
            "topic_partitions",
            file.text("canal.mq.dynamicTopicPartitionNum"),
        );
        sink.maybe("database_hash", file.flag("canal.mq.database.hash"));
        sink
    }
}

/// `keys` are the setting's names, newest first.
pub(super) fn required(sink: &mut Section, ours: &'static str, file: &File<'_>, keys: &[&str]) {
    let value = keys.iter().find_map(|key| file.text(key));
    if value.is_none() {
        file.warn(format!(
            "{} is missing; the relay will not start without `{ours}`",
            keys[0]
        ));
    }
    sink.maybe(ours, value);
}

fn kafka(file: &File<'_>) -> Section {
    let mut sink = Section::default();
    sink.set("type", "kafka");
    required(
        &mut sink,
        "brokers",
        file,
        &["kafka.bootstrap.servers", "canal.mq.servers"],
    );
    let size = file.number::<u64>("kafka.max.request.size");
    sink.maybe("max_message_size", size.map(|bytes| format!("{bytes} B")));
    sink.maybe("properties", kafka_properties(file, "kafka."));
    sink
}

/// From the settings of a Java producer, whose names start with `prefix`.
pub(super) fn kafka_properties(file: &File<'_>, prefix: &str) -> Option<toml::Table> {
    let mut properties = toml::Table::new();
    for name in KAFKA_PROPERTIES {
        if let Some(value) = file.text(&format!("{prefix}{name}")) {
            properties.insert(name.into(), value.into());
        }
    }
    if let Some(login) = file.text(&format!("{prefix}sasl.jaas.config")) {
        for name in ["username", "password"] {
            match jaas_option(&login, name) {
                Some(value) => _ = properties.insert(format!("sasl.{name}"), value.into()),
                None => file.warn(format!(
                    "{prefix}sasl.jaas.config has no {name} in quotes; add the credentials to \
                     `properties`"
                )),
            }
        }
    }
    Some(properties).filter(|it| !it.is_empty())
}

fn jaas_option<'a>(login: &'a str, name: &str) -> Option<&'a str> {
    let rest = login.split_once(&format!(" {name}="))?.1;
    let quote = rest.chars().next().filter(|c| matches!(c, '"' | '\''))?;
    Some(rest[1..].split_once(quote)?.0)
}

fn rocketmq(file: &File<'_>) -> Section {
    let mut sink = Section::default();
    sink.set("type", "rocketmq");
    required(
        &mut sink,
        "name_servers",
        file,
        &["rocketmq.namesrv.addr", "canal.mq.servers"],
    );
    for (ours, key) in [
        ("producer_group", "rocketmq.producer.group"),
        ("namespace", "rocketmq.namespace"),
        ("tag", "rocketmq.tag"),
        ("access_key", "canal.aliyun.accessKey"),
        ("secret_key", "canal.aliyun.secretKey"),
    ] {
        sink.maybe(ours, file.text(key));
    }
    sink
}

fn rabbitmq(file: &File<'_>) -> Section {
    let mut sink = Section::default();
    sink.set("type", "rabbitmq");
    let [user, password, virtual_host] = [
        ("username", "guest"),
        ("password", "guest"),
        ("virtual.host", "/"),
    ]
    .map(|(key, default)| {
        escaped_for_url(
            &file
                .text(&format!("rabbitmq.{key}"))
                .unwrap_or(default.into()),
        )
    });
    let url = |host: &str| match host.contains("://") {
        true => host.to_owned(),
        false => format!("amqp://{user}:{password}@{}/{virtual_host}", host.trim()),
    };
    required(&mut sink, "url", file, &["rabbitmq.host"]);
    let hosts = sink.take("url");
    sink.list(
        "url",
        hosts
            .iter()
            .filter_map(|it| it.as_str())
            .flat_map(|it| it.split(','))
            .map(url)
            .collect(),
    );
    sink.maybe("exchange", file.text("rabbitmq.exchange"));
    // Canal takes this for the exchange's type, though many files hold a number there.
    sink.maybe(
        "exchange_type",
        file.text("rabbitmq.deliveryMode")
            .filter(|it| it.parse::<u8>().is_err()),
    );
    sink.maybe("queue", file.text("rabbitmq.queue"));
    sink.maybe("binding_key", file.text("rabbitmq.routingKey"));
    sink
}

fn pulsar(file: &File<'_>) -> Section {
    let mut sink = Section::default();
    sink.set("type", "pulsar");
    required(&mut sink, "url", file, &["pulsarmq.serverUrl"]);
    sink.maybe(
        "namespace",
        file.text("pulsarmq.topicTenantPrefix")
            .map(|it| it.trim_matches('/').to_owned()),
    );
    sink.maybe("token", file.text("pulsarmq.roleToken"));
    if !cfg!(feature = "pulsar") {
        file.warn("this build has no Pulsar sink; build binrelay with `--features pulsar`");
    }
    sink
}
