//! Builds librdkafka's configuration from the sink's defaults and the user's properties.

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

use crate::settings::KafkaSettings;

pub const TRANSACTIONAL_ID: &str = "transactional.id";
const NEEDS_OPENSSL: &str = "TLS and SCRAM need OpenSSL, which this build lacks; install its headers, \
                             and build binrelay with its default features, or `--features kafka-tls`";

/// Rejects properties that librdkafka does not accept, or that would break the sink's guarantees.
/// The error never quotes the value.
pub fn check_property(name: &str, value: &str) -> Result<(), String> {
    let lowercase = value.trim().to_lowercase();
    // librdkafka also accepts topic properties with this prefix.
    let problem = match name.strip_prefix("topic.").unwrap_or(name) {
        "bootstrap.servers" | "metadata.broker.list" => "give the brokers in `brokers` instead",
        "acks" | "request.required.acks" if !matches!(&*lowercase, "all" | "-1") => {
            "the cursor may move only past what all replicas hold; remove it"
        }
        "delivery.report.only.error" => "the sink needs a confirmation of each message; remove it",
        "message.max.bytes" => "set the sink's `max_message_size` instead",
        "sasl.mechanism" | "sasl.mechanisms"
            if lowercase.starts_with("scram") && !cfg!(feature = "kafka-tls") =>
        {
            NEEDS_OPENSSL
        }
        _ => {
            let tried = ClientConfig::new().set(name, value).create_native_config();
            return tried.map(drop).map_err(|error| match explain(&error) {
                cause if cause.contains("OpenSSL not available") => NEEDS_OPENSSL.to_owned(),
                cause => format!("{cause}; see librdkafka's CONFIGURATION.md"),
            });
        }
    };
    Err(problem.to_owned())
}

/// Describes `error` without the property's value, which may be a password.
pub(super) fn explain(error: &KafkaError) -> String {
    match error {
        KafkaError::ClientConfig(_, cause, _, value) => cause.replace(&format!(" \"{value}\""), ""),
        other => other.to_string(),
    }
}

fn given<'s>(settings: &'s KafkaSettings, aliases: &[&str]) -> Option<&'s str> {
    let mut properties = settings.properties.iter();
    let found = properties.find(|(name, _)| aliases.contains(&name.as_str()));
    found.map(|(_, value)| value.expose().trim())
}

/// The user's properties, for any kind of client.
pub(super) fn base_config(settings: &KafkaSettings) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("client.id", "binrelay");
    config.set("reconnect.backoff.max.ms", "5000");
    for (name, value) in &settings.properties {
        config.set(name, value.expose());
    }
    config.remove(TRANSACTIONAL_ID);
    config.set("bootstrap.servers", settings.brokers.join(","));
    config.set_log_level(match given(settings, &["debug"]) {
        Some(_) => RDKafkaLogLevel::Debug,
        None => RDKafkaLogLevel::Warning,
    });
    config
}

/// For reading the position topic.
pub(super) fn consumer_config(settings: &KafkaSettings) -> ClientConfig {
    let mut config = base_config(settings);
    config
        .set("group.id", &settings.position_topic)
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("isolation.level", "read_committed")
        .set("allow.auto.create.topics", "false")
        .set("fetch.wait.max.ms", "10");
    config
}

pub(super) fn producer_config(
    settings: &KafkaSettings,
    soft_len_max: usize,
    is_transactional: bool,
) -> ClientConfig {
    let given = |aliases: &[&str]| given(settings, aliases);
    let mut config = base_config(settings);
    if is_transactional {
        let id = given(&[TRANSACTIONAL_ID]).unwrap_or(&settings.position_topic);
        config.set(TRANSACTIONAL_ID, id);
    }
    let mut set_default = |aliases: &[&str], value: &str| {
        if given(aliases).is_none() {
            config.set(aliases[0], value);
        }
    };
    // No limit, since the driver bounds what is queued.
    set_default(&["queue.buffering.max.messages"], "0");
    let is_off = |value: &str| matches!(&*value.to_lowercase(), "false" | "f" | "0");
    if is_transactional {
        // A transaction's first request must be repeated until the last one's markers are written.
        set_default(&["retry.backoff.ms"], "20");
    } else {
        // No timeout, since only the producer that first sent a message can retry it without a
        // duplicate.
        set_default(&["message.timeout.ms", "delivery.timeout.ms"], "0");
        if given(&["enable.idempotence"]).is_some_and(is_off) {
            set_default(
                &["max.in.flight", "max.in.flight.requests.per.connection"],
                "1",
            );
        } else {
            set_default(&["enable.idempotence"], "true");
            // No message may overtake one that the broker has rejected.
            set_default(&["enable.gapless.guarantee"], "true");
        }
    }
    let wanted_len = given(&["batch.size"]).and_then(|len| len.parse().ok());
    let batch_len = soft_len_max.min(wanted_len.unwrap_or(soft_len_max));
    config.set("batch.size", batch_len.to_string());
    config.set("acks", "all");
    // Use the maximum, so that only the broker limits the size.
    config.set("message.max.bytes", "1000000000");
    config
}
