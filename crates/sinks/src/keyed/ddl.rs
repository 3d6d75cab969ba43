//! Handles DDL that changes rows without logging them, such as TRUNCATE. The sink applies the
//! effect, stops, or marks the table as drifted.

use std::sync::Arc;

use binlog::table::TableName;
use cdc::change::Change;
use cdc::change::statement::StatementChange;
use cdc::schema::table::{ColumnSchema, DataType, TableSchema, TypeKind};

use super::KeyedSink;
use super::store::{Destination, KeyedStore};
use crate::SinkError;
use crate::database::drift::{DRIFT_REMEDY, Drift, DriftKind, backfills_rows, offset_of};
use crate::database::mapping::{Mapping, TableSelector};
use crate::full_name;

/// The `on_truncate` setting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnTruncate {
    #[default]
    Stop,
    Delete,
    Keep,
}

/// How a statement invalidates a table's rows in the target.
#[derive(Debug, PartialEq, Eq)]
enum RowLoss {
    All,
    /// Deleting everything would not reproduce the effect. The text completes "a statement ...".
    Other(&'static str),
}

/// Whether every row keeps its key in the target.
fn has_same_key<S: KeyedStore>(
    mapping: &Mapping<S::Options>,
    before: &TableSchema,
    after: &TableSchema,
) -> bool {
    let (old, new) = (key_of(mapping, before), key_of(mapping, after));
    let is_text = old.len() > 1 || S::has_text_key(mapping);
    let is_same = |(old, new): (&&ColumnSchema, &&ColumnSchema)| {
        let (from, to) = (&old.data_type, &new.data_type);
        (old.name.eq_ignore_ascii_case(&new.name) || new.former_names.contains(&old.name))
            && spelling(from, is_text) == spelling(to, is_text)
    };
    old.len() == new.len() && old.iter().zip(&new).all(is_same)
}

fn key_of<'t, Options>(
    mapping: &Mapping<Options>,
    table: &'t TableSchema,
) -> Vec<&'t ColumnSchema> {
    let find = |name: &String| {
        let was_called = |it: &ColumnSchema| {
            it.former_names
                .iter()
                .any(|it| it.eq_ignore_ascii_case(name))
        };
        (table.position_of(name)).or_else(|| table.columns.iter().position(was_called))
    };
    let indexes = match mapping.key.is_empty() {
        true => table.primary_key.clone(),
        false => mapping.key.iter().filter_map(find).collect(),
    };
    indexes.iter().map(|&it| &table.columns[it]).collect()
}

/// Equal for two types whose values give the same key.
fn spelling(data_type: &DataType, is_text: bool) -> (TypeKind, Option<u32>) {
    use TypeKind::*;
    match data_type.kind {
        TinyInt | SmallInt | MediumInt | Int | BigInt if is_text => (Varchar, None),
        Char | Varchar | TinyText | Text | MediumText | LongText => (Varchar, None),
        kind @ Decimal => (kind, data_type.scale.filter(|it| *it > 0)),
        kind @ (Binary | Time | Datetime | Timestamp) => {
            (kind, data_type.length.filter(|it| *it > 0))
        }
        kind => (kind, None),
    }
}

impl<S: KeyedStore> KeyedSink<S> {
    pub(super) async fn take_statement(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
    ) -> Result<(), SinkError> {
        let seen = self
            .write_plans
            .values()
            .map(|write_plan| &write_plan.plan.source);
        let drifts = self.detector.of_statement(change, statement, seen);
        // This comes first, so that stopping at a key change leaves no drift mark.
        for affected in &statement.tables {
            if let Some((name, before)) = self.schema_before(change, &affected.name, &drifts) {
                Box::pin(self.take_alter(change, statement, (&name, &before), &affected.name))
                    .await?;
            }
        }
        for drift in &drifts {
            if !self.plans.settings.is_only_looked_up(&drift.table) {
                Box::pin(self.take_drift(change, statement, drift)).await?;
            }
            if self.plans.settings.has_lookups() {
                self.end_partial_retry(change.token).await?;
            }
            self.note_drift(change, drift, &[]);
        }
        Ok(())
    }

    /// The table's name and schema before the statement, if its rows keep their destination.
    fn schema_before(
        &mut self,
        change: &Change<'_>,
        name: &TableName,
        drifts: &[Drift],
    ) -> Option<(TableName, Arc<TableSchema>)> {
        let mut old = name;
        for drift in drifts.iter().filter(|it| it.table == *name) {
            match &drift.kind {
                DriftKind::RenamedFrom(from) if self.keeps_target(from, name) => old = from,
                DriftKind::RenamedFrom(_) | DriftKind::Dropped | DriftKind::Truncated => {
                    return None;
                }
                _ => {}
            }
        }
        let before = self.schemas.table_at(offset_of(change), old)?;
        (self.detector.passes(name) && !self.plans.settings.is_only_looked_up(name))
            .then(|| (old.clone(), before))
    }

    /// Handles schema changes that matter only to targets that store rows by key and column name.
    async fn take_alter(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
        (old_name, before): (&TableName, &TableSchema),
        name: &TableName,
    ) -> Result<(), SinkError> {
        let changes = self.schemas.changes_at(offset_of(change));
        let Some(after) =
            (changes.into_iter().rfind(|it| it.name == *name)).and_then(|it| it.table)
        else {
            return Ok(());
        };
        let mapping = self.mapping(change, name)?;
        if !has_same_key::<S>(mapping, before, &after) {
            return self
                .handle_row_loss(change, old_name, RowLoss::Other("changes the key of"))
                .await;
        }
        let name_and_type = |it: &ColumnSchema| (it.name.clone(), it.data_type.clone());
        if (before.columns.iter().map(name_and_type)).eq(after.columns.iter().map(name_and_type)) {
            return Ok(());
        }
        let table = full_name(name);
        let warning = change.stop(format!(
            "the columns of {table} have changed; each row in the target stays as it is until it \
             is next written"
        ));
        self.reporter.warn(&warning.to_string());
        let is_renamed = |column: &&ColumnSchema| {
            let was_called = |name: &String| before.position_of(name).is_some();
            !was_called(&column.name)
                && column.former_names.iter().any(was_called)
                && mapping.listed_name(column).is_none()
                && self.writes(statement, name, column)
        };
        if let Some(ColumnSchema { name: column, .. }) = after.columns.iter().find(is_renamed)
            && self.may_have_rows(name).await
        {
            let cause = change.stop(format!(
                "a column of {table} was renamed to `{column}`, and the target's rows have it \
                 under the old name; {DRIFT_REMEDY}"
            ));
            self.reporter.drifted(name, &cause.to_string())?;
        }
        Ok(())
    }

    async fn take_drift(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
        drift: &Drift,
    ) -> Result<(), SinkError> {
        let name = &drift.table;
        let is_drifted = match &drift.kind {
            DriftKind::Truncated | DriftKind::Dropped => {
                return self.handle_row_loss(change, name, RowLoss::All).await;
            }
            DriftKind::RenamedTo(new) if self.keeps_target(name, new) => false,
            DriftKind::RenamedTo(new) => {
                let loss = match self.detector.passes(new) {
                    true => RowLoss::Other("gives another target to"),
                    false => RowLoss::All,
                };
                return self.handle_row_loss(change, name, loss).await;
            }
            DriftKind::RenamedFrom(old) => !self.keeps_target(old, name),
            DriftKind::RowsMoved { may_gain } => {
                let loss = RowLoss::Other("adds or removes rows of");
                self.handle_row_loss(change, name, loss).await?;
                *may_gain
            }
            DriftKind::ColumnAdded(column) if !backfills_rows(column) => false,
            DriftKind::ColumnAdded(column) | DriftKind::ColumnConverted(column) => {
                self.writes(statement, name, column) && self.may_have_rows(name).await
            }
            DriftKind::Unknown | DriftKind::Cascaded(_) => self.may_have_rows(name).await,
        };
        match is_drifted {
            true => self.reporter.drifted(name, &drift.cause(change)),
            false => Ok(()),
        }
    }

    /// Whether a renamed table's new name maps to the destination that already has its rows.
    fn keeps_target(&mut self, old: &TableName, new: &TableName) -> bool {
        self.detector.passes(old)
            && self.detector.passes(new)
            && self.destination(old) == self.destination(new)
            && !self.plans.settings.separates(old, new)
    }

    /// Whether the sink writes this column of a table that `statement` has altered.
    fn writes(&self, statement: &StatementChange, name: &TableName, column: &ColumnSchema) -> bool {
        let affected = statement.tables.iter().rfind(|it| it.name == *name);
        let delivered = affected.and_then(|it| it.schema.as_ref());
        let mapping = self.plans.settings.mapping_of(name);
        delivered.is_none_or(|it| it.position_of(&column.name).is_some())
            && mapping.is_ok_and(|it| !it.only_listed_columns || it.listed_name(column).is_some())
    }

    /// Also true if the request fails, since the account may not be allowed to make it.
    async fn may_have_rows(&mut self, name: &TableName) -> bool {
        let Some(destination) = self.destination(name) else {
            return false;
        };
        (self.batch.rows().iter()).any(|row| *row.destination == destination)
            || self.store.has_rows(&destination).await.unwrap_or(true)
    }

    pub(super) fn mapping(
        &self,
        change: &Change<'_>,
        name: &TableName,
    ) -> Result<&Mapping<S::Options>, SinkError> {
        Ok((self.plans.settings.mapping_of(name)).map_err(|cause| change.stop(cause))?)
    }

    /// `None` if the target has no rows for it, since it is only looked up or its name is invalid.
    pub(super) fn destination(&self, name: &TableName) -> Option<Destination> {
        let settings = Some(&self.plans.settings).filter(|it| !it.is_only_looked_up(name))?;
        S::destination(settings.mapping_of(name).ok()?, name).ok()
    }

    async fn handle_row_loss(
        &mut self,
        change: &Change<'_>,
        name: &TableName,
        loss: RowLoss,
    ) -> Result<(), SinkError> {
        let Some(destination) = self.destination(name) else {
            return Ok(());
        };
        self.flush().await?;
        self.replay = None;
        // A replay must not restore rows that the sink or an operator is about to delete.
        let version = self.journal.begin_between()?;
        if !self.store.has_rows(&destination).await? {
            return Ok(());
        }
        let (table, target) = (full_name(name), &destination.name);
        let verb = match loss {
            RowLoss::Other(verb) => verb,
            _ => "removes all rows of",
        };
        let what = format!("a statement {verb} {table}");
        let is_shared = self.is_shared(change, name, &destination)?;
        let remedy = match self.on_truncate {
            OnTruncate::Keep => {
                let warning = change.stop(format!("{what}; they stay in {target} as they are"));
                self.reporter.warn(&warning.to_string());
                return self
                    .reporter
                    .drifted(name, &format!("{warning}; {DRIFT_REMEDY}"));
            }
            _ if loss != RowLoss::All => "",
            _ if is_shared => ", and other tables may share it",
            OnTruncate::Stop => " unless on_truncate = \"delete\"",
            OnTruncate::Delete => {
                let _waiting =
                    (self.reporter).waiting_for(format!("the deletion of every row of {target}"));
                self.positions.reserve(&mut self.store, version).await;
                let left = match self.needs_scan(name) {
                    true => {
                        self.remove_own_rows(change, (name, &destination), (u64::MAX, version))
                            .await?
                    }
                    false => self.store.empty(&destination, version).await?,
                };
                let Some(reason) = left else {
                    return Ok(());
                };
                let cause =
                    format!("{what}, and some may be left in {target}: {reason}; {DRIFT_REMEDY}");
                return self.reporter.drifted(name, &change.stop(cause).to_string());
            }
        };
        Err((change.stop(format!(
            "{what}, and the sink does not apply that to {target}{remedy}; empty it, or fix it \
             and skip the statement with `skip_ddl` or on_truncate = \"keep\", then run `binrelay \
             reload`"
        )))
        .into())
    }

    /// Whether another subscribed table can have rows in the destination that look like this one's.
    pub(super) fn is_shared(
        &mut self,
        change: &Change<'_>,
        name: &TableName,
        destination: &Destination,
    ) -> Result<bool, SinkError> {
        let is_same =
            |other: Option<Destination>| other.is_some_and(|it| it.name == destination.name);
        let mut others = self.schemas.names_at(change.token.at);
        others.retain(|other| other != name && is_same(self.destination(other)));
        others.retain(|other| !self.plans.settings.separates(name, other));
        if others.iter().any(|other| self.detector.passes(other)) {
            return Ok(true);
        }
        // A pattern may also match tables that the schema history does not know.
        let mapping = self.mapping(change, name)?;
        let sibling = TableName {
            table: format!("{}_", name.table),
            ..name.clone()
        };
        // One that has an added column in its key has said how the tables differ.
        Ok(matches!(mapping.tables, TableSelector::Matching(_))
            && !mapping.has_added_key()
            && is_same(S::destination(mapping, &sibling).ok()))
    }
}
