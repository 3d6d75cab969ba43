//! Prepares the target for a snapshot's rows, and removes those that the snapshot has not brought.

use std::rc::Rc;

use cdc::change::statement::StatementChange;
use cdc::change::{Change, CopyState, SnapshotEvent, SnapshotTable};
use cdc::schema::table::Presence;
use cdc::snapshot::{Definition, DefinitionKind, SnapshotReason};

use super::SqlSession;
use crate::sql::apply::PendingRow;
use crate::sql::drift::has_rows;
use crate::sql::mirror::MirrorDdl;
use crate::sql::own_rows::OwnRows;
use crate::sql::settings::{QualifiedName, SqlDialect};
use crate::sql::stale_keys;
use crate::sql::target::TargetError;
use crate::sql::text::Sql;
use crate::{SinkError, full_name};

impl SqlSession {
    /// Each event commits with its position, since it changes how the rows after it are applied.
    pub(super) async fn take_snapshot_event(
        &mut self,
        change: &Change<'_>,
        event: SnapshotEvent<'_>,
    ) -> Result<(), SinkError> {
        self.commit_complete().await?;
        self.save_unsaved().await?;
        self.routes.clear();
        self.parallel = Default::default();
        self.mirror_snapshot_event(change, event).await?;
        match event {
            SnapshotEvent::Define(definition, statement) if self.context.settings.is_mirror => {
                self.create(change, definition, statement).await?;
            }
            SnapshotEvent::BeginTable(table) => self.begin_table(change, table).await?,
            SnapshotEvent::EndTable(table) if table.replaces_rows => {
                self.end_table(change, table).await?;
                self.save(change.token).await?;
                stale_keys::drop_table(&mut self.applier.writer.target, &self.context).await?;
                return self.request_copies(change.token).await;
            }
            _ => {}
        }
        self.save(change.token).await?;
        self.request_copies(change.token).await
    }

    /// Writes the buffered rows of a chunk on several connections, if it can. Others stay buffered.
    pub(super) async fn write_copied_rows(&mut self) -> Result<(), SinkError> {
        let earlier = self.txn_ends.last().map_or(0, |(count, _)| *count);
        let Some(binding) = self.parallel.table_of(&self.context, &self.rows[earlier..]) else {
            return Ok(());
        };
        // They may change the same rows, and the chunk has the later state.
        self.commit_complete().await?;
        let is_copied = |row: &PendingRow| Rc::ptr_eq(&row.binding, &binding);
        let rows = Vec::from_iter(self.rows.iter().filter(|it| is_copied(it)));
        let (main, format) = (&mut self.applier.writer, self.event_format.as_ref());
        if self.parallel.try_write(main, format, &rows).await {
            self.rows.retain(|it| !is_copied(it));
            self.open_len = self.rows.iter().map(PendingRow::size).sum();
            self.buffered_len = self.open_len;
        }
        Ok(())
    }

    /// Creates an object on a mirror, unless the mirror has it.
    async fn create(
        &mut self,
        change: &Change<'_>,
        definition: &Definition,
        statement: &StatementChange,
    ) -> Result<(), SinkError> {
        let context = Rc::clone(&self.context);
        let Some(ddl) = MirrorDdl::of(&context, change, statement)? else {
            return Ok(());
        };
        let (kind, name) = (definition.kind.keyword(), &definition.name);
        let qualified = QualifiedName {
            schema: Some(name.database.clone()),
            table: name.table.clone(),
        };
        let quoted = match definition.kind {
            DefinitionKind::Database => SqlDialect::MySql.quote(&name.database),
            _ => SqlDialect::MySql.quote_table(&qualified),
        };
        let _waiting = ddl.waiting(&context);
        let target = &mut self.applier.writer.target;
        let exists = match target
            .query_text(&format!("SHOW CREATE {kind} {quoted}"))
            .await
        {
            Err(TargetError::Transient(cause)) => return Err(SinkError::Transient(cause)),
            shown => shown.is_ok(),
        };
        if exists {
            let is_replaced = match definition.kind {
                DefinitionKind::Database => false,
                DefinitionKind::Table => {
                    self.replaces_table(definition.reason, &qualified, statement)
                        .await?
                }
                _ => definition.reason == SnapshotReason::Recovery,
            };
            if !is_replaced {
                return Ok(());
            }
            self.applier.writer.target.check_foreign_keys(false).await?;
            self.applier
                .writer
                .target
                .run(&format!("DROP {kind} {quoted}"))
                .await?;
        }
        self.applier.writer.target.clear_foreign_keys();
        match ddl.apply(&mut self.applier, &context, change).await {
            // It may read tables that the filter excludes.
            Err(SinkError::Blocked(cause) | SinkError::Fatal(cause))
                if definition.kind == DefinitionKind::View =>
            {
                let cause = cause
                    .split_once("; fix the target")
                    .map_or(&*cause, |it| it.0);
                context
                    .reporter
                    .warn(&format!("the view {qualified} is not created: {cause}"));
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Whether a mirror's existing table is to be dropped and created again.
    async fn replaces_table(
        &mut self,
        reason: SnapshotReason,
        name: &QualifiedName,
        statement: &StatementChange,
    ) -> Result<bool, SinkError> {
        let target = &mut self.applier.writer.target;
        let Some(table) = target.describe(name).await?.filter(|it| !it.is_sequence) else {
            return Ok(false);
        };
        match reason {
            SnapshotReason::Requested => Ok(false),
            // The mirror may have missed DDL.
            SnapshotReason::Recovery => {
                let schemas = statement.tables.iter().flat_map(|it| &it.schema);
                let declared = schemas
                    .flat_map(|it| &it.columns)
                    .filter(|it| it.presence != Presence::Period);
                Ok(!declared
                    .map(|it| &it.name)
                    .eq(table.columns.iter().map(|it| &it.name)))
            }
            _ if !has_rows(target, Some(&table)).await? => Ok(false),
            _ => self.context.may_overwrite(name).map(|()| true),
        }
    }

    async fn begin_table(
        &mut self,
        change: &Change<'_>,
        copied: SnapshotTable<'_>,
    ) -> Result<(), SinkError> {
        let (context, source) = (Rc::clone(&self.context), &copied.layout.table.name);
        if copied.replaces_rows {
            stale_keys::drop_table(&mut self.applier.writer.target, &context).await?;
        }
        // A missing table is reported at its first row, so an empty one need not exist.
        let Ok((_, binding, table)) = self
            .bind(change, copied.layout, CopyState::Incomplete)
            .await?
        else {
            return Ok(());
        };
        let name = &table.name;
        if copied.has_key && !binding.has_key {
            let cause = format!(
                "the unique key of {} is not written to {name}, so its rows cannot be copied while \
                 they change; give its mapping a `key`",
                full_name(source)
            );
            return Err(change.stop(cause).into());
        }
        let _waiting = context.waiting_on(name);
        if table.is_sequence || (binding.has_key && !copied.replaces_rows) {
            return Ok(());
        }
        let (own, mut any) = (
            OwnRows::of(&context, change, source, &table)?,
            Sql::new(table.flavor),
        );
        own.put_condition(any.put("SELECT '' FROM ").put(&binding.table));
        if !self
            .applier
            .writer
            .target
            .query(any.put(" LIMIT 1"))
            .await?
            .is_empty()
        {
            if let Some(other) = context.other_source_of_target(change, source)? {
                let (source, other) = (full_name(source), full_name(&other));
                if copied.replaces_rows && !binding.has_key {
                    let cause = format!(
                        "{source} has no key and shares {name} with {other}, so a second copy would \
                         repeat its rows; run `binrelay snapshot --cancel`"
                    );
                    return Err(SinkError::Blocked(cause));
                }
                if copied.replaces_rows {
                    context.reporter.warn(&format!(
                        "{name} also holds the rows of {other}, so those that {source} no longer has stay there"
                    ));
                }
                return Ok(());
            }
            let refused = |error: TargetError| {
                error.into_blocked(format_args!("cannot prepare {name} for its copy"))
            };
            if binding.has_key {
                (stale_keys::create_table(
                    &mut self.applier.writer.target,
                    &context,
                    (&binding, &table),
                    &own,
                )
                .await)
                    .map_err(refused)?;
            } else {
                if !copied.replaces_rows {
                    self.context.may_overwrite(name)?;
                }
                self.empty(table.clone(), &own).await.map_err(refused)?;
            }
        }
        match copied.replaces_rows {
            true => context.reporter.clear_drift(source),
            false => Ok(()),
        }
    }

    async fn end_table(
        &mut self,
        change: &Change<'_>,
        copied: SnapshotTable<'_>,
    ) -> Result<(), SinkError> {
        let Ok((plan, binding, table)) = self
            .bind(change, copied.layout, CopyState::Replacing)
            .await?
        else {
            return Ok(());
        };
        let Some(stale_keys) = &binding.stale_keys else {
            return Ok(());
        };
        let _waiting = self.context.waiting_on(&table.name);
        let (own, writer) = (
            OwnRows::of(&self.context, change, &plan.source, &table)?,
            &mut self.applier.writer,
        );
        writer.begin().await?;
        let removed = match own.are_marked() {
            true => writer.mark_stale_rows(&binding, stale_keys, &own).await,
            false => writer.delete_stale_rows(&binding, stale_keys, None).await,
        };
        match removed {
            Ok(()) => Ok(()),
            Err(TargetError::Transient(cause)) => Err(SinkError::Transient(cause)),
            Err(refused) => {
                self.applier.writer.target.run("ROLLBACK; BEGIN").await?;
                let cause = format!(
                    "{} keeps rows that the source no longer has, since the target refused to delete \
                     them: {}; copy the tables that refer to it, and then this one again",
                    table.name,
                    refused.into_message()
                );
                self.context.reporter.drifted(&plan.source, &cause)
            }
        }
    }
}
