//! Checks Kafka's authentication and topics, for `binrelay check`.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use cdc::diagnostic::{Diagnostic, abbreviate_list};
use cdc::url::Secret;
use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigResource, OwnedResourceSpecifier, ResourceSpecifier,
};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::Producer;

use super::delivery_reports::{self, DeliveryReports};
use super::{Kafka, properties};
use crate::SinkError;
use crate::queue::broker::{Broker, missing_partition};
use crate::queue::check::TopicUsage;
use crate::reporter::Reporter;
use crate::settings::KafkaSettings;

const RESPONSE_TIME_MAX: Duration = Duration::from_secs(10);
const SOFT_LEN_MAX: usize = 1 << 16;
const CREATES_TOPICS: &str = "allow.auto.create.topics";

pub(crate) async fn check(
    settings: &KafkaSettings,
    topics: &BTreeMap<String, TopicUsage>,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    let mut settings = settings.clone();
    // Otherwise a metadata request would create the topic.
    (settings.properties).push((CREATES_TOPICS.into(), Secret::new("false")));
    // A transactional producer would fence a running relay's.
    settings.exactly_once = Some(false);
    let brokers = settings.brokers.join(",");
    let mut kafka = Kafka::new(
        settings.clone(),
        false,
        Rc::new(Reporter::detached("check")),
    );
    kafka.open(SOFT_LEN_MAX).await?;
    diagnostics.push(Diagnostic::ok(format!("connected to Kafka at {brokers}")));

    let (mut present, mut missing) = (Vec::new(), Vec::new());
    for (topic, usage) in topics {
        let answer = (kafka.producer().client()).fetch_metadata(Some(topic), RESPONSE_TIME_MAX);
        kafka.poll();
        let metadata = answer.map_err(|_| SinkError::Transient(kafka.connection_error()))?;
        let problem = (metadata.topics().first())
            .map_or(Some(Code::UnknownTopic), |it| it.error().map(Code::from));
        match problem {
            None => {
                let count = metadata.topics()[0].partitions().len() as u32;
                if count > 0 && usage.last_partition >= count {
                    let cause = missing_partition(topic, usage.last_partition, count);
                    diagnostics.push(Diagnostic::error(cause));
                }
                present.push(topic);
            }
            Some(Code::UnknownTopic | Code::UnknownTopicOrPartition) => missing.push(topic),
            Some(code) => {
                return Err(SinkError::Blocked(delivery_reports::topic_error(
                    code, topic,
                )));
            }
        }
    }
    if !present.is_empty() {
        diagnostics.push(Diagnostic::ok(format!(
            "topics: {}",
            abbreviate_list(&present)
        )));
    }
    if !missing.is_empty() {
        diagnostics.push(Diagnostic::warning(format!(
            "Kafka has no topic {}; create each, unless the broker has \
             auto.create.topics.enable=true",
            abbreviate_list(&missing)
        )));
    }
    present.retain(|topic| !topics[*topic].keyless.is_empty());
    for topic in compacted(&settings, &present).await {
        diagnostics.push(Diagnostic::error(format!(
            "topic {topic} is compacted, so it refuses the messages of {}, which have no key; set \
             its cleanup.policy to delete, or use debezium-json with a primary key that is not \
             excluded",
            abbreviate_list(&topics[topic].keyless)
        )));
    }
    Ok(())
}

/// The `topics` that are known to be compacted. A producer may not be allowed to read configs.
async fn compacted<'t>(settings: &KafkaSettings, topics: &[&'t String]) -> Vec<&'t String> {
    if topics.is_empty() {
        return Vec::new();
    }
    let config = properties::base_config(settings);
    let Ok(admin) = config.create_with_context::<_, AdminClient<_>>(DeliveryReports::default())
    else {
        return Vec::new();
    };
    let wanted = Vec::from_iter(topics.iter().map(|it| ResourceSpecifier::Topic(it)));
    let options = AdminOptions::new().request_timeout(Some(RESPONSE_TIME_MAX));
    let described = (admin.describe_configs(&wanted, &options).await).unwrap_or_default();
    let compacts = |config: &ConfigResource| {
        let policy = config.get("cleanup.policy");
        policy.is_some_and(|it| it.value.as_ref().is_some_and(|it| it.contains("compact")))
    };
    let found = Vec::from_iter(described.into_iter().flatten().filter(compacts));
    let is_found = |topic: &&String| {
        let name = OwnedResourceSpecifier::Topic((*topic).clone());
        found.iter().any(|it| it.specifier == name)
    };
    topics.iter().copied().filter(is_found).collect()
}
