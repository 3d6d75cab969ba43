//! Checks a sink's target for `binrelay check`, without writing to it or creating anything.

use std::io;
use std::sync::Arc;

use binlog::table::TableName;
use cdc::diagnostic::Diagnostic;
use cdc::schema::table::TableSchema;

use super::host::LocalFuture;
use super::queue::broker::Broker;
use super::queue::check::topics;
use super::queue::registry;
use super::settings::SinkSettings;
use super::{block_on, elasticsearch, hbase, rocketmq, webhook};

/// A source table that a subscription receives.
pub struct SourceTable {
    pub name: TableName,
    /// `None` if the source does not show the table's schema.
    pub schema: Option<Arc<TableSchema>>,
    /// The columns that the subscription's rules exclude.
    pub hidden: Vec<String>,
}

/// `tables` are the source tables that the subscription receives, or empty if the source is
/// unreachable. Blocks.
pub fn check(
    settings: &SinkSettings,
    subscription: &str,
    tables: &[SourceTable],
) -> io::Result<Vec<Diagnostic>> {
    let mut diagnostics = Vec::new();
    let found = &mut diagnostics;
    let checking: LocalFuture<'_, _> = match settings {
        #[cfg(feature = "kafka")]
        SinkSettings::Kafka(settings, queue) => {
            let topics = topics(queue, tables, &crate::kafka::Kafka::RULES.topics, found);
            Box::pin(async move { crate::kafka::check(settings, &topics, found).await })
        }
        SinkSettings::RocketMq(settings, queue) => {
            let topics = topics(queue, tables, &rocketmq::RocketMq::RULES.topics, found);
            Box::pin(async move { rocketmq::check(settings, &topics, found).await })
        }
        #[cfg(feature = "rabbitmq")]
        SinkSettings::RabbitMq(settings, queue) => {
            topics(
                queue,
                tables,
                &crate::rabbitmq::RabbitMq::RULES.topics,
                found,
            );
            Box::pin(crate::rabbitmq::check(settings, found))
        }
        #[cfg(feature = "pulsar")]
        SinkSettings::Pulsar(settings, queue) => {
            topics(queue, tables, &crate::pulsar::Pulsar::RULES.topics, found);
            Box::pin(crate::pulsar::check(settings, found))
        }
        SinkSettings::Webhook(settings, queue) => {
            topics(queue, tables, &webhook::Webhook::RULES.topics, found);
            Box::pin(webhook::check(settings, found))
        }
        #[cfg(feature = "redis")]
        SinkSettings::Redis(settings) => Box::pin(crate::redis::check(settings, tables, found)),
        #[cfg(feature = "sql")]
        SinkSettings::Sql(settings) => Box::pin(crate::sql::check(settings, tables, found)),
        SinkSettings::Elasticsearch(settings) => {
            Box::pin(elasticsearch::check(settings, subscription, tables, found))
        }
        SinkSettings::Hbase(settings) => {
            Box::pin(hbase::check(settings, subscription, tables, found))
        }
    };
    if let Err(error) = block_on(checking)? {
        diagnostics.push(Diagnostic::error(error.to_string()));
    }
    if let Some(settings) = settings.queue().and_then(|it| it.registry.as_ref()) {
        diagnostics.push(block_on(registry::check(settings))?);
    }
    Ok(diagnostics)
}
