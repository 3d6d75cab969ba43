//! Gives a PostgreSQL mirror the transactions in which it changes its tables.

use cdc::change::layout::TableLayout;
use cdc::change::statement::{CanalEventType, StatementChange, StatementRole};
use cdc::change::{Change, CopyState, ResumeToken, SnapshotEvent};
use cdc::snapshot::{DefinitionKind, SnapshotReason};

use super::SqlSession;
use crate::SinkError;

impl SqlSession {
    /// DDL commits with its position.
    pub(super) async fn mirror_statement(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
    ) -> Result<(), SinkError> {
        if statement.role == StatementRole::Other
            && statement.event_type != CanalEventType::Truncate
        {
            return Ok(());
        }
        self.commit_complete().await?;
        // After CREATE TABLE ... SELECT, the position moves with the rows.
        self.applier.apply(&std::mem::take(&mut self.rows)).await?;
        (self.buffered_len, self.open_len) = (0, 0);
        let seen = (self.routes.values().flatten()).map(|(plan, _)| &plan.source);
        let drifts = self.drifts.detector.of_statement(change, statement, seen);
        self.routes.clear();
        self.applier.writer.begin().await?;
        if let Some(mirror) = &mut self.postgres_mirror {
            let reason = format!(
                "the target to follow `{:.200}`, which may wait for a lock",
                statement.bare_sql()
            );
            let _waiting = self.context.reporter.waiting_for(reason);
            (mirror.apply(
                &mut self.applier.writer.target,
                change,
                (statement, &drifts),
            ))
            .await?;
        }
        match self.is_in_transaction {
            true => Ok(()),
            false => self.save(change.token).await,
        }
    }

    /// The caller commits.
    pub(super) async fn mirror_snapshot_event(
        &mut self,
        change: &Change<'_>,
        event: SnapshotEvent<'_>,
    ) -> Result<(), SinkError> {
        let (Some(mirror), writer) = (&mut self.postgres_mirror, &mut self.applier.writer) else {
            return Ok(());
        };
        match event {
            SnapshotEvent::Define(it, _)
                if it.kind == DefinitionKind::Table && self.context.passes(&it.name) =>
            {
                let is_new = matches!(it.reason, SnapshotReason::Initial | SnapshotReason::Added);
                writer.begin().await?;
                mirror
                    .define(&mut writer.target, change, (&it.name, is_new))
                    .await
            }
            SnapshotEvent::BeginTable(table) if table.replaces_rows => {
                writer.begin().await?;
                let (schema, target) = (&table.layout.table, &mut writer.target);
                if self.context.passes(&schema.name) {
                    mirror.define(target, change, (&schema.name, false)).await?;
                }
                mirror.unmark(target, &schema.name).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Creates or alters the table before it is bound.
    pub(super) async fn prepare_mirrored(
        &mut self,
        change: &Change<'_>,
        layout: &TableLayout,
        copy_state: CopyState,
    ) -> Result<(), SinkError> {
        let (Some(mirror), writer) = (&mut self.postgres_mirror, &mut self.applier.writer) else {
            return Ok(());
        };
        let was_open = writer.is_open;
        writer.begin().await?;
        (mirror.prepare(&mut writer.target, change, (&layout.table, copy_state))).await?;
        if !was_open {
            writer.is_open = false;
            writer.target.run("COMMIT").await?;
        }
        Ok(())
    }

    /// Has the outdated tables copied, unless that is under way.
    pub(super) async fn request_copies(&mut self, at: ResumeToken) -> Result<(), SinkError> {
        match self.postgres_mirror.as_ref().map(|it| it.outdated()) {
            Some(tables) if !tables.is_empty() => {
                self.context.cursor.request_copy(tables, at).await
            }
            _ => Ok(()),
        }
    }
}
