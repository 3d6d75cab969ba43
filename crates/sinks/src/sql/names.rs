//! Maps source tables to target tables.

use std::sync::Arc;

use binlog::table::TableName;
use cdc::change::Change;
use cdc::filter::{ConsumerKind, Matcher};

use super::SqlContext;
use super::postgres::mirror;
use super::settings::{DEFAULT_POSITION_DATABASE, QualifiedName, SqlDialect, SqlSettings};
use super::target::{Target, cell};
use crate::SinkError;
use crate::database::mapping::Mapping;
use crate::full_name;

/// The system databases, and the position database of a source that is itself a mirror.
const OWN_DATABASES: [&str; 5] = [
    "mysql",
    "sys",
    "performance_schema",
    "information_schema",
    DEFAULT_POSITION_DATABASE,
];

impl SqlSettings {
    pub(super) fn target_of(&self, mapping: &Mapping, source: &TableName) -> QualifiedName {
        if self.is_postgres_mirror {
            return QualifiedName {
                schema: Some(mirror::schema_name(&source.database).into()),
                table: mirror::table_name(&source.table).into(),
            };
        }
        let default_schema = || self.url.default_schema(&source.database);
        let (schema, table) = match &mapping.target {
            None => (default_schema(), source.table.clone()),
            Some(name) => match name.split_once('.') {
                Some((schema, table)) => (Some(schema.of(source)), table.of(source)),
                None => (default_schema(), name.of(source)),
            },
        };
        let truncated = |name: String| self.url.flavor.truncated(&name).to_owned();
        QualifiedName {
            schema: schema.map(truncated),
            table: truncated(table),
        }
    }

    /// Whether the sink skips a source table, or a whole database if `table` is empty.
    pub(super) fn is_ignored(&self, database: &str, table: &str) -> bool {
        let name = TableName {
            database: database.to_owned(),
            table: table.to_owned(),
        };
        let is_mapped = |it: &Mapping| !std::ptr::eq(it, &self.database.fallback);
        let is_own = OWN_DATABASES
            .iter()
            .any(|it| it.eq_ignore_ascii_case(database));
        let positions = &self.position_table;
        (is_own && !self.database.mapping_of(&name).is_ok_and(is_mapped))
            || (positions.table == table && positions.schema.as_deref() == Some(database))
    }
}

impl SqlContext {
    /// Whether the target is the source itself. MariaDB has no UUID, so its address is compared.
    pub(super) async fn is_source(&self, target: &mut Target) -> Result<bool, SinkError> {
        let source = self
            .log
            .source_server()
            .filter(|_| target.flavor == SqlDialect::MySql);
        let Some(source) = source else {
            return Ok(false);
        };
        let rows = target
            .query_text("SHOW VARIABLES WHERE variable_name IN ('server_id', 'server_uuid')")
            .await?;
        let has = |value: &str| rows.iter().any(|row| cell(row, 1) == value);
        let is_there = source.address == self.settings.url.server.address();
        Ok(has(&source.server_id.to_string()) && source.uuid.as_deref().map_or(is_there, has))
    }

    /// Whether the subscription receives the changes of the source table with this name.
    pub(super) fn is_subscribed(&self, name: &QualifiedName) -> bool {
        let (database, (filter, index)) =
            (name.schema.as_deref().unwrap_or_default(), &self.filter);
        let passes = Matcher::new(Arc::clone(filter)).passes(
            *index,
            ConsumerKind::Changes,
            database,
            &name.table,
        );
        passes.unwrap_or(true)
    }

    /// Whether a PostgreSQL mirror has this source table.
    pub(super) fn passes(&self, name: &TableName) -> bool {
        let ((filter, index), TableName { database, table }) = (&self.filter, name);
        let passes =
            Matcher::new(Arc::clone(filter)).passes(*index, ConsumerKind::Replica, database, table);
        passes.unwrap_or(true) && !self.settings.is_ignored(database, table)
    }

    /// The target table for a TRUNCATE. Fails if other source tables share it.
    pub(super) fn truncate_target(
        &self,
        change: &Change<'_>,
        source: &TableName,
    ) -> Result<QualifiedName, SinkError> {
        let name = self.target_of(change, source)?;
        match self.other_source_of_target(change, source)? {
            None => Ok(name),
            Some(other) => Err(change
                .stop(format_args!(
                    "{} was truncated, but {name} holds the rows of {} too; delete the right ones \
                 there yourself, and match the statement with skip_ddl",
                    full_name(source),
                    full_name(&other)
                ))
                .into()),
        }
    }

    /// Another subscribed table whose rows in the target look like those of `source`, if any.
    pub(super) fn other_source_of_target(
        &self,
        change: &Change<'_>,
        source: &TableName,
    ) -> Result<Option<TableName>, SinkError> {
        let folded = |it: &TableName| (it.database.to_lowercase(), it.table.to_lowercase());
        let (name, (filter, index)) = (self.target_of(change, source)?, &self.filter);
        let mut matcher = Matcher::new(Arc::clone(filter));
        for other in self.schemas.names_at(change.token.at) {
            let passes =
                matcher.passes(*index, ConsumerKind::Changes, &other.database, &other.table);
            if passes.unwrap_or(true)
                && !self.settings.is_ignored(&other.database, &other.table)
                && self.target_of(change, &other)? == name
                && folded(&other) != folded(source)
                && !self.settings.database.separates(source, &other)
            {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }

    fn target_of(
        &self,
        change: &Change<'_>,
        source: &TableName,
    ) -> Result<QualifiedName, SinkError> {
        let mapping = self
            .settings
            .database
            .mapping_of(source)
            .map_err(|it| change.stop(it))?;
        Ok(self.settings.target_of(mapping, source))
    }
}
