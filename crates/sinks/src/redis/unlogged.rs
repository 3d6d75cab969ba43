//! Changes whose rows are not logged, such as TRUNCATE, so that their keys are not known.

use binlog::table::TableName;
use cdc::change::statement::StatementChange;
use cdc::change::{Change, SnapshotEvent};

use super::{RedisSink, position};
use crate::database::drift::{Drift, DriftKind, backfills_rows};
use crate::keyed::OnTruncate;
use crate::{SinkError, full_name};

const REMEDY: &str = "delete its keys, and run `binrelay clear-drift`";

impl RedisSink {
    pub(super) async fn take_statement(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
    ) -> Result<(), SinkError> {
        let seen = self.tables.values().map(|(name, _)| name);
        for drift in self.detector.of_statement(change, statement, seen) {
            let removes_rows = match &drift.kind {
                DriftKind::ColumnAdded(column) if !backfills_rows(column) => continue,
                DriftKind::Truncated
                | DriftKind::Dropped
                | DriftKind::RenamedTo(_)
                | DriftKind::RowsMoved { .. } => true,
                _ => false,
            };
            if !self.has_stale_keys(change, &drift.table).await? {
                continue;
            }
            if removes_rows && self.settings.on_truncate == OnTruncate::Stop {
                let cause = format!(
                    "a statement removes rows of {} without logging them, and Redis has keys that may be theirs; delete those, \
                     or set on_truncate to \"delete\" or \"keep\", then run `binrelay reload`",
                    full_name(&drift.table)
                );
                return Err(change.stop(cause).into());
            }
            self.mark_drift(change, &drift)?;
        }
        Ok(())
    }

    /// A repeated snapshot does not name the rows that the source no longer has.
    pub(super) async fn take_snapshot_event(
        &mut self,
        change: &Change<'_>,
        event: SnapshotEvent<'_>,
    ) -> Result<(), SinkError> {
        let SnapshotEvent::BeginTable(table) = event else {
            return Ok(());
        };
        let name = &table.layout.table.name;
        if table.replaces_rows && self.has_stale_keys(change, name).await? {
            self.reporter.warn(&format!("the keys of rows that {} no longer has stay in Redis, unless on_truncate = \"delete\"", full_name(name)));
        } else if table.replaces_rows {
            self.reporter.clear_drift(name)?;
        }
        Ok(())
    }

    pub(super) fn mark_drift(
        &self,
        change: &Change<'_>,
        Drift { table, kind }: &Drift,
    ) -> Result<(), SinkError> {
        match self.settings.rules_of(table).is_ok_and(|it| it.is_empty()) {
            true => Ok(()),
            false => (self.reporter).drifted(
                table,
                &change
                    .stop(format_args!("{} {kind}; {REMEDY}", full_name(table)))
                    .to_string(),
            ),
        }
    }

    /// Whether any key matches a template of the table, after `on_truncate = "delete"` has deleted them.
    async fn has_stale_keys(
        &mut self,
        change: &Change<'_>,
        table: &TableName,
    ) -> Result<bool, SinkError> {
        let rules = self
            .settings
            .rules_of(table)
            .map_err(|cause| change.stop(cause))?;
        let patterns = Vec::from_iter(rules.iter().map(|it| it.template.pattern(table)));
        let deletes = self.settings.on_truncate == OnTruncate::Delete;
        let _waiting = self
            .reporter
            .waiting_for(format!("a scan for the keys of {}", full_name(table)));
        self.start_batch().await?;
        self.with_servers(move |servers, _| {
            let mut has_keys = false;
            for server in &mut servers.all {
                for pattern in &patterns {
                    server.scan(pattern, |server, mut keys| {
                        keys.retain(|it| !it.starts_with(position::KEY_PREFIX.as_bytes()));
                        has_keys |= !deletes && !keys.is_empty();
                        server
                            .delete(if deletes { &keys } else { &[] })
                            .map(|()| !has_keys)
                    })?;
                }
            }
            Ok(has_keys)
        })
        .await
    }
}
