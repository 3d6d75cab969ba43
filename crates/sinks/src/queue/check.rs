//! The part of `binrelay check` that the queues share: each table's topic, partitions and key.

use std::collections::BTreeMap;

use binlog::table::TableName;
use cdc::change::format::debezium::options::{heartbeat_topic, transaction_topic};
use cdc::diagnostic::{Diagnostic, abbreviate_list};

use super::broker::TopicNameRules;
use super::partition::{Partitioner, RoutedTable};
use super::routing::PartitionCount;
use crate::SourceTable;
use crate::settings::QueueSettings;

/// What a sink would send to one topic.
#[derive(Default)]
pub struct TopicUsage {
    /// The highest partition that the settings name.
    pub last_partition: u32,
    /// The tables or formats whose messages have no key, such as `shop.log`.
    pub keyless: Vec<String>,
}

/// The topics for the changes of `tables`, and for changes that belong to no table.
pub(crate) fn topics(
    queue: &QueueSettings,
    tables: &[SourceTable],
    names: &TopicNameRules,
    diagnostics: &mut Vec<Diagnostic>,
) -> BTreeMap<String, TopicUsage> {
    let (routing, is_debezium) = (&queue.routing, queue.format.is_debezium());
    let mut topics = BTreeMap::from([(routing.topic.clone(), TopicUsage::default())]);
    let others = [
        queue
            .debezium
            .transaction_metadata
            .then(|| transaction_topic(&routing.topic)),
        queue
            .heartbeat_interval
            .map(|_| heartbeat_topic(&routing.topic)),
    ];
    for topic in others
        .iter()
        .flatten()
        .filter(|_| is_debezium)
        .filter_map(|it| names.adjust(it).ok())
    {
        topics.entry(topic).or_default();
    }
    let mut unknown_columns = Vec::new();
    for source in tables {
        let TableName { database, table } = &source.name;
        let topic = match topic_of(queue, &source.name, names) {
            Ok(topic) => topic,
            Err(cause) => {
                diagnostics.push(Diagnostic::error(format!(
                    "{database}.{table} has no topic: {cause}; give it another, or exclude it"
                )));
                continue;
            }
        };
        let count = match routing.count_of(&topic) {
            Ok(PartitionCount::Given(count)) => count,
            _ => 1,
        };
        let usage = topics.entry(topic).or_default();
        let Some(schema) = &source.schema else {
            continue;
        };
        let is_delivered = |index: &usize| !source.hidden.contains(&schema.columns[*index].name);
        let key = &schema.primary_key;
        if is_debezium {
            let columns = Vec::from_iter(source.delivered().map(|it| &*it.name));
            match queue.debezium.key_of(&source.name, &columns) {
                Ok(chosen)
                    if chosen.is_empty() && (key.is_empty() || !key.iter().all(is_delivered)) =>
                {
                    usage.keyless.push(format!("{database}.{table}"));
                    if !key.is_empty() {
                        diagnostics.push(Diagnostic::warning(format!(
                            "the records of {database}.{table} have no key, since a column of its \
                             primary key is excluded; include it, or set `message_key_columns`"
                        )));
                    }
                }
                Ok(_) => {}
                Err(cause) => diagnostics.push(Diagnostic::error(cause)),
            }
            continue;
        }
        let columns = (0..schema.columns.len()).filter(is_delivered);
        let routed = RoutedTable {
            database,
            table,
            columns: (columns.map(|it| (&*schema.columns[it].name, key.contains(&it)))).collect(),
        };
        match Partitioner::new(routing, queue.format, &routed, count) {
            Ok((partitioner, unknown)) => {
                usage.last_partition = usage.last_partition.max(partitioner.last_partition());
                let shown = |name| format!("`{name}` of {database}.{table}");
                unknown_columns.extend(unknown.into_iter().map(shown));
            }
            Err(cause) => {
                diagnostics.push(Diagnostic::error(format!("{database}.{table}: {cause}")))
            }
        }
    }
    for usage in topics.values_mut().filter(|_| !is_debezium) {
        usage.last_partition = usage.last_partition.max(routing.fixed_partition());
        usage.keyless = vec!["Canal's formats".into()];
    }
    if !unknown_columns.is_empty() {
        diagnostics.push(Diagnostic::warning(format!(
            "`partition_hash` names columns that are missing, excluded or spelled differently: \
             {}; they count as empty, so rows are not spread by them",
            abbreviate_list(&unknown_columns)
        )));
    }
    topics
}

fn topic_of(
    queue: &QueueSettings,
    name: &TableName,
    names: &TopicNameRules,
) -> Result<String, String> {
    let (routing, TableName { database, table }) = (&queue.routing, name);
    if queue.format.is_debezium() {
        return names.adjust(&queue.debezium.route(&routing.topic, name)?.topic);
    }
    let topic = (routing.topic_of(database, table)).map_err(|error| error.to_string())?;
    names.check(&topic).map(|()| topic)
}
