//! Creates a mirror's tables in PostgreSQL, and follows the source's DDL.
//!
//! It does not translate statements. It brings each affected table to the schema that the history has
//! after the statement, and has the table copied again if that leaves its rows unknown.

mod alter;
mod definition;
mod outdated;
mod statement;
mod triggers;

use std::collections::BTreeSet;
use std::rc::Rc;

use binlog::position::LogOffset;
use binlog::rows::{Cell, Operation};
use binlog::table::TableName;
use cdc::change::layout::LayoutColumn;
use cdc::change::{Change, CopyState, Rows};
use cdc::schema::table::TableSchema;

use self::alter::ColumnChanges;
use self::definition::MirrorTable;
pub(in crate::sql) use self::definition::{column_name, schema_name, table_name};
use self::triggers::Triggers;
use crate::database::drift::{Cascade, CascadeLink};
use crate::sql::add_column::Backfill;
use crate::sql::drift::has_rows;
use crate::sql::table::TargetTable;
use crate::sql::target::{Target, TargetError};
use crate::sql::{SqlContext, stale_keys};
use crate::{SinkError, full_name};

/// What one session knows about its mirror. Its methods commit nothing.
pub(in crate::sql) struct PostgresMirror {
    context: Rc<SqlContext>,
    outdated: BTreeSet<TableName>,
    /// `None` after DDL.
    triggers: Option<Triggers>,
}

impl PostgresMirror {
    pub(in crate::sql) async fn open(
        target: &mut Target,
        context: &Rc<SqlContext>,
    ) -> Result<Self, SinkError> {
        outdated::create_list(target, context).await?;
        Ok(Self {
            context: Rc::clone(context),
            outdated: outdated::list(target, context).await?,
            triggers: None,
        })
    }

    pub(in crate::sql) fn outdated(&self) -> Vec<TableName> {
        self.outdated.iter().cloned().collect()
    }

    /// How to apply `rows`. The stream learns of a requested copy only at its next batch.
    pub(in crate::sql) fn copy_state(&self, rows: Rows<'_>) -> CopyState {
        match rows.copy_state {
            CopyState::Complete if self.outdated.contains(&rows.layout.table.name) => {
                CopyState::Outdated
            }
            state => state,
        }
    }

    /// Reads the marks that triggers may have set. Returns whether there is a new one.
    pub(in crate::sql) async fn find_new_marks(
        &mut self,
        target: &mut Target,
    ) -> Result<bool, SinkError> {
        if !self.triggers.as_ref().is_some_and(|it| it.compare_text) {
            return Ok(false);
        }
        let known = self.outdated.len();
        self.outdated = outdated::list(target, &self.context).await?;
        Ok(self.outdated.len() > known)
    }

    /// `cause` completes "since ...".
    async fn mark(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        name: &TableName,
        cause: &str,
    ) -> Result<(), SinkError> {
        if self.outdated.insert(name.clone()) {
            let note = change.stop(format_args!(
                "copying {} again, since {cause}",
                full_name(name)
            ));
            tracing::info!("sink {}: {note}", self.context.name);
            target
                .run(&outdated::insertion(&self.context, name))
                .await?;
            (self
                .context
                .cursor
                .request_copy(vec![name.clone()], change.token))
            .await?;
        }
        Ok(())
    }

    /// Returns whether it was marked.
    pub(in crate::sql) async fn unmark(
        &mut self,
        target: &mut Target,
        name: &TableName,
    ) -> Result<bool, SinkError> {
        let is_marked = self.outdated.remove(name);
        if is_marked {
            target.run(&outdated::deletion(&self.context, name)).await?;
        }
        Ok(is_marked)
    }

    /// Unlike the sink's other lookups, it does not try the name in lower case.
    async fn describe(
        &self,
        target: &mut Target,
        name: &TableName,
    ) -> Result<Option<TargetTable>, SinkError> {
        let settings = &self.context.settings;
        let name = settings.target_of(&settings.database.fallback, name);
        Ok(target.describe(&name).await?.filter(|it| it.name == name))
    }

    /// Call it in a transaction, before rows of this version of a table are bound.
    pub(in crate::sql) async fn prepare(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        (table, copy_state): (&TableSchema, CopyState),
    ) -> Result<(), SinkError> {
        let at = change.token.at;
        if self.sync(target, change, (table, at), None).await? && copy_state == CopyState::Complete
        {
            self.mark(target, change, &table.name, "the mirror did not have it")
                .await?;
        }
        if self.triggers.is_none() {
            let installed = triggers::install(target, &self.context, at).await;
            let doing = || change.stop("cannot create the triggers for the source's foreign keys");
            self.triggers = Some(installed.map_err(|it| it.into_blocked(doing()))?);
        }
        Ok(())
    }

    /// Whether a trigger changes the table's rows, or the table has one.
    pub(in crate::sql) fn is_linked(&self, name: &TableName) -> bool {
        self.triggers
            .as_ref()
            .is_some_and(|it| it.linked.contains(name))
    }

    /// Creates a snapshot's table. One that exists loses its rows if `is_replaced`.
    pub(in crate::sql) async fn define(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        (name, is_replaced): (&TableName, bool),
    ) -> Result<(), SinkError> {
        let at = change.token.at;
        // Copying it reports why it has no schema.
        let Some(table) = self
            .context
            .schemas
            .describe(at, name)
            .ok()
            .filter(|it| !it.is_sequence())
        else {
            return Ok(());
        };
        if is_replaced {
            self.replace_existing(target, name).await?;
        }
        self.sync(target, change, (&table, at), None)
            .await
            .map(drop)
    }

    async fn replace_existing(
        &mut self,
        target: &mut Target,
        name: &TableName,
    ) -> Result<(), SinkError> {
        if let Some(existing) = self.describe(target, name).await?
            && has_rows(target, Some(&existing)).await?
        {
            self.context.may_overwrite(&existing.name)?;
            target
                .run(&format!(
                    "TRUNCATE {}",
                    definition::quote_table(&existing.name)
                ))
                .await?;
        }
        Ok(())
    }

    /// Brings a table to `source`, as that is at `at`. Returns whether it had to create it.
    async fn sync(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        (source, at): (&TableSchema, LogOffset),
        changes: Option<&ColumnChanges>,
    ) -> Result<bool, SinkError> {
        let (name, table) = (&source.name, MirrorTable::of(&self.context, source, at));
        let _waiting = self.context.waiting_on(&table.name);
        let refused = |error: TargetError| {
            error.into_blocked(change.stop(format_args!("cannot create or alter {}", table.name)))
        };
        let Some(existing) = self.describe(target, name).await? else {
            self.triggers = None;
            return alter::create(target, &table)
                .await
                .map(|()| true)
                .map_err(refused);
        };
        let had_rows = has_rows(target, Some(&existing)).await?;
        target.run("SAVEPOINT altering").await?;
        let altered = match alter::alter(target, (&existing, &table), changes).await {
            // The rows that it has do not fit the new columns or keys.
            Err(TargetError::Refused(_)) => {
                target.run("ROLLBACK TO altering").await?;
                alter::clear(target, (&existing, &table))
                    .await
                    .map_err(refused)?;
                alter::alter(target, (&existing, &table), changes)
                    .await
                    .map_err(refused)?;
                alter::Altered {
                    is_outdated: true,
                    has_new_key: true,
                }
            }
            altered => altered.map_err(refused)?,
        };
        target.run("RELEASE altering").await?;
        let loses_stale_keys = altered.has_new_key
            && self.context.cursor.planned_copy(name, change.token) == Some(true);
        if loses_stale_keys {
            stale_keys::drop_table(target, &self.context).await?;
        }
        if had_rows && (altered.is_outdated || loses_stale_keys) {
            self.mark(
                target,
                change,
                name,
                "the new values of its rows are not logged",
            )
            .await?;
        }
        Ok(false)
    }

    /// Whether [`PostgresMirror::check_rows`] has anything to do.
    pub(in crate::sql) fn may_miss_values(&self, rows: Rows<'_>, cascades: &[Cascade]) -> bool {
        !cascades.is_empty() || (rows.operation == Operation::Insert && !rows.logged().is_full)
    }

    /// Marks the tables in which `rows` change something that the mirror cannot reproduce.
    pub(in crate::sql) async fn check_rows(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        (rows, cascades): (Rows<'_>, &[Cascade]),
    ) -> Result<(), SinkError> {
        let (layout, context) = (rows.layout, Rc::clone(&self.context));
        let lacks_default = |field: &LayoutColumn| {
            let column = layout.column(field);
            rows.images(0).1.cell(field.index) == Cell::Absent
                && column.holds_data()
                && definition::default_of(&context.settings, &layout.table, column)
                    == Backfill::Unknown
        };
        if rows.operation == Operation::Insert && layout.fields.iter().any(lacks_default) {
            let cause = "a partial row image omits a column whose default PostgreSQL does not have";
            self.mark(target, change, &layout.table.name, cause).await?;
        }
        for Cascade { drift, path } in cascades
            .iter()
            .filter(|it| !self.outdated.contains(&it.drift.table))
            .collect::<Vec<_>>()
        {
            let has_trigger = |link: &CascadeLink| {
                let key = (link.parent.clone(), link.child.clone());
                self.triggers
                    .as_ref()
                    .is_some_and(|it| it.links.contains(&key))
            };
            // A trigger cannot fire for a row that is not copied yet.
            let may_lack_rows = |name| {
                self.outdated.contains(name)
                    || context.cursor.planned_copy(name, change.token).is_some()
            };
            let is_reproduced = path
                .iter()
                .all(|it| has_trigger(it) && !may_lack_rows(&it.parent));
            if !is_reproduced
                && !context
                    .settings
                    .is_ignored(&drift.table.database, &drift.table.table)
            {
                let existing = self.describe(target, &drift.table).await?;
                if context.cursor.planned_copy(&drift.table, change.token) != Some(false)
                    || has_rows(target, existing.as_ref()).await?
                {
                    self.mark(
                        target,
                        change,
                        &drift.table,
                        "a foreign key has cascaded to it",
                    )
                    .await?;
                }
            }
        }
        Ok(())
    }
}
