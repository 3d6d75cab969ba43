//! Turns row changes into statements on one connection. It does not commit.

use std::rc::Rc;

use binlog::rows::Operation;
use binlog::table::TableName;

use super::apply::PendingRow;
use super::binding::{NeedsEvent, RowChange, TableBinding};
use super::events::LoggedRow;
use super::fold::{self, StatementRow};
use super::postgres::cascade::{RESUME_FOREIGN_KEYS, suspend_foreign_keys};
use super::postgres::copy::can_copy;
use super::settings::OnConflict;
use super::target::{Target, TargetError, cell};
use super::text::Operand;
use super::{SqlContext, statements};
use crate::SinkError;

/// The start of MySQL's message for a duplicate key.
pub(super) const DUPLICATE_KEY: &str = "error 1062:";
/// MySQL's error for a row event whose row is missing.
const NO_SUCH_ROW: u16 = 1032;

/// A connection to the target, and the state of its transaction.
pub(super) struct RowWriter {
    pub target: Target,
    pub on_conflict: OnConflict,
    /// Whether a target transaction is open. It stays open between parts of a large source
    /// transaction.
    pub is_open: bool,
    pub context: Rc<SqlContext>,
    /// The drift marks to save before the position moves, with their causes.
    pub drifts: Vec<(TableName, String)>,
    /// The time zone that was last tried for a generated column.
    pub time_zone: String,
}

impl RowWriter {
    pub(super) fn new(target: Target, context: &Rc<SqlContext>) -> Self {
        Self {
            target,
            on_conflict: context.settings.on_conflict,
            is_open: false,
            context: Rc::clone(context),
            drifts: Vec::new(),
            time_zone: "DEFAULT".into(),
        }
    }

    pub(super) async fn begin(&mut self) -> Result<(), TargetError> {
        match std::mem::replace(&mut self.is_open, true) {
            true => Ok(()),
            false => self.target.run("BEGIN").await,
        }
    }

    pub(super) async fn try_in_transaction<'r>(
        &mut self,
        rows: impl Iterator<Item = &'r PendingRow> + Clone,
    ) -> Result<bool, SinkError> {
        self.begin().await?;
        self.try_folded(rows).await
    }

    /// Applies the rows with folded statements. Returns false on any unexpected result, and the
    /// caller must then roll back.
    pub(super) async fn try_folded<'r>(
        &mut self,
        rows: impl Iterator<Item = &'r PendingRow> + Clone,
    ) -> Result<bool, SinkError> {
        let can_apply = |row: &PendingRow| {
            (row.change.as_ref())
                .is_ok_and(|it| it.needs_event.is_none() || row.binding.event_of(it).is_some())
        };
        if !rows.clone().all(can_apply) {
            return Ok(false);
        }
        let changes = rows.filter_map(|row| Some((&*row.binding, row.change.as_ref().ok()?)));
        for step in fold::steps(changes, self.on_conflict == OnConflict::Overwrite) {
            self.target
                .check_foreign_keys(step.checks_foreign_keys)
                .await?;
            let mut rest = &step.items[..];
            let values = || step.items.iter().map(|it| it.values.iter().copied());
            // Rows with a key may be there already while their table is being copied.
            let is_new = !(step.binding.is_idempotent() && step.binding.has_key);
            if step.operation == Operation::Insert && is_new && suits_copy(step.binding, values()) {
                match self.copy(step.binding, values()).await {
                    Ok(()) => continue,
                    Err(TargetError::Transient(cause)) => return Err(SinkError::Transient(cause)),
                    Err(_) => return Ok(false),
                }
            }
            while !rest.is_empty() {
                let items;
                (items, rest) =
                    rest.split_at(statements::next_count(step.binding, step.operation, rest));
                match self.execute(step.binding, step.operation, items).await {
                    Ok(true) => {}
                    Err(TargetError::Transient(cause)) => return Err(SinkError::Transient(cause)),
                    failed => {
                        tracing::debug!(
                            "{}: applying in smaller parts after {failed:?}",
                            step.binding.table
                        );
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    /// Runs one statement, and returns whether every row was found.
    async fn execute(
        &mut self,
        binding: &TableBinding,
        operation: Operation,
        items: &[StatementRow<'_>],
    ) -> Result<bool, TargetError> {
        match binding.is_idempotent() {
            true => Box::pin(self.execute_idempotently(binding, operation, items)).await,
            false => self.execute_once(binding, operation, items, false).await,
        }
    }

    /// With `replaces`, an insert replaces the rows that have its keys.
    pub(super) async fn execute_once(
        &mut self,
        binding: &TableBinding,
        operation: Operation,
        items: &[StatementRow<'_>],
        replaces: bool,
    ) -> Result<bool, TargetError> {
        let _waiting = self.context.waiting_on(&binding.name);
        if items[0].logged.is_some() {
            let rows: Vec<_> = items.iter().filter_map(|it| it.logged).collect();
            return self
                .run_events(binding, &rows, items[0].time_zone)
                .await
                .map(|()| true);
        }
        if let Some(purge) = statements::purge_marked(binding, operation, items) {
            self.target.execute(&purge).await?;
        }
        let Some(mut sql) = statements::of(binding, operation, items) else {
            return Ok(true);
        };
        if replaces {
            statements::replace_existing(&mut sql, binding);
        }
        if sql.upserts.is_some() && binding.has_other_unique_keys {
            let counts = self
                .target
                .query(&statements::count(binding, items))
                .await?;
            if !counts
                .iter()
                .any(|row| cell(row, 0).parse() == Ok(items.len()))
            {
                return Ok(false);
            }
        }
        let is_suspended = !binding.children.is_empty()
            && !self.target.checks_foreign_keys
            && operation != Operation::Insert
            && Box::pin(suspend_foreign_keys(
                &mut self.target,
                (&binding.table, &binding.children),
                operation == Operation::Delete,
                |sql| statements::conditions(sql.put(" WHERE "), binding, items[0].key),
            ))
            .await?;
        let preserved = Box::pin(self.read_preserved(binding, operation, &items[0])).await?;
        let count = self.target.execute(&sql).await?;
        if is_suspended {
            self.target.run(RESUME_FOREIGN_KEYS).await?;
        }
        // PostgreSQL does not count an insert that a trigger redirects.
        let has_found = operation == Operation::Insert || count >= items.len() as u64;
        if has_found && operation != Operation::Delete && binding.checks_generated.get() {
            Box::pin(self.recompute(binding, items, preserved)).await?;
        }
        Ok(has_found)
    }

    /// The rows must pass [`suits_copy`].
    pub(super) async fn copy<'v>(
        &mut self,
        binding: &TableBinding,
        rows: impl Iterator<Item = impl Iterator<Item = &'v Operand>>,
    ) -> Result<(), TargetError> {
        let _waiting = self.context.waiting_on(&binding.name);
        self.target.copy(binding, rows).await
    }

    /// Inserts a snapshot's rows, whose parents may not be copied yet.
    pub(super) async fn insert_events(
        &mut self,
        binding: &TableBinding,
        rows: &[LoggedRow],
    ) -> Result<(), TargetError> {
        let _waiting = self.context.waiting_on(&binding.name);
        self.target.check_foreign_keys(false).await?;
        let mut rest = &Vec::from_iter(rows)[..];
        while !rest.is_empty() {
            let some;
            (some, rest) = rest.split_at(statements::event_count(binding, rest.iter().copied()));
            self.run_events(binding, some, None).await?;
        }
        Ok(())
    }

    async fn run_events(
        &mut self,
        binding: &TableBinding,
        rows: &[&LoggedRow],
        time_zone: Option<&str>,
    ) -> Result<(), TargetError> {
        let Some(table) = &binding.events else {
            return Err(TargetError::Refused(
                "the table cannot receive binlog events".into(),
            ));
        };
        let events = table.statement(rows, self.target.checks_foreign_keys);
        self.target
            .run_events(&events, time_zone.unwrap_or("DEFAULT"))
            .await
    }

    /// Applies the row as a binlog event. Returns false if it has none or the target refuses it, so
    /// that SQL can be tried and give a better error.
    async fn apply_logged(
        &mut self,
        binding: &TableBinding,
        change: &RowChange,
    ) -> Result<bool, TargetError> {
        let Some(row) = change
            .logged
            .as_ref()
            .filter(|_| !binding.refuses_events.get())
        else {
            return Ok(false);
        };
        if self.is_open {
            self.target.run("SAVEPOINT event").await?;
        }
        match self
            .run_events(binding, &[row], change.time_zone.as_deref())
            .await
        {
            Ok(()) => return Ok(true),
            Err(transient @ TargetError::Transient(_)) => return Err(transient),
            Err(TargetError::Other(code, message)) if code != NO_SUCH_ROW => {
                binding.refuses_events.set(true);
                self.context.reporter.warn(&format!(
                    "the rows of {} are written as SQL, since the target refused a binlog event: \
                     {message}",
                    binding.name
                ));
            }
            Err(_) => {}
        }
        // This fails if the server has rolled back more than the event.
        if self.is_open {
            let outcome = self.target.run("ROLLBACK TO event").await;
            outcome.map_err(|it| TargetError::Transient(it.into_message()))?;
        }
        Ok(false)
    }

    /// Tries each method that stores exactly the source's values, until the target accepts one.
    pub(super) async fn apply_exactly(
        &mut self,
        binding: &TableBinding,
        change: &RowChange,
    ) -> Result<(), TargetError> {
        if change.prefers_event && self.apply_logged(binding, change).await? {
            return Ok(());
        }
        match &change.needs_event {
            // The row is not copied yet.
            Some(_)
                if binding.is_idempotent()
                    && change.operation != Operation::Insert
                    && !change.moves =>
            {
                return Ok(());
            }
            Some(NeedsEvent::Value(cause)) => return Err(TargetError::Refused(cause.to_string())),
            // A table that gets its rows as SQL maintains its own history.
            Some(NeedsEvent::History) => return Ok(()),
            None => {}
        }
        match self
            .execute(binding, change.operation, &[StatementRow::of(change)])
            .await
        {
            Err(TargetError::Refused(cause))
                if binding.is_mirror && !cause.starts_with(DUPLICATE_KEY) =>
            {
                let is_applied = (!change.prefers_event
                    && self.apply_logged(binding, change).await?)
                    || Box::pin(self.apply_leniently(binding, change)).await?;
                is_applied.then_some(()).ok_or(TargetError::Refused(cause))
            }
            outcome => found(binding, outcome?),
        }
    }

    /// Forces the result of a refused change, whatever the target has under its key.
    pub(super) async fn overwrite(
        &mut self,
        binding: &TableBinding,
        change: &RowChange,
    ) -> Result<(), TargetError> {
        use Operation::{Delete, Insert, Update};
        let item = [StatementRow::of(change)];
        let knows_key = binding.has_key && !change.key.iter().any(|it| it.is_absent());
        let is_self_contained = match change.operation {
            Delete => return self.execute(binding, Delete, &item).await.map(drop),
            Insert => knows_key,
            Update => knows_key && item[0].is_whole() && !item[0].has_edits(),
        };
        if !is_self_contained {
            return found(
                binding,
                self.execute(binding, change.operation, &item).await?,
            );
        }
        let key = statements::new_key(binding, &item[0]);
        let existing = StatementRow {
            key: &key,
            // Set the key too if there is nothing else to set, or no statement would be generated.
            moves: binding.writes_only_key(),
            ..item[0].clone()
        };
        if !self.execute(binding, Update, &[existing]).await? {
            self.execute(binding, Insert, &item).await?;
        } else if key != change.key {
            self.execute(binding, Delete, &item).await?;
        }
        Ok(())
    }
}

/// Whether these inserts can go into one COPY, and are worth it.
pub(super) fn suits_copy<'v>(
    binding: &TableBinding,
    mut rows: impl ExactSizeIterator<Item = impl Iterator<Item = &'v Operand>>,
) -> bool {
    const ROWS_MIN: usize = 64;
    binding.is_postgres_mirror
        && !binding.dependencies.has_triggers
        && (binding.deletion_mark.is_none() || !binding.has_key || binding.is_idempotent())
        && rows.len() >= ROWS_MIN
        && rows.all(can_copy)
}

fn found(binding: &TableBinding, has_found: bool) -> Result<(), TargetError> {
    has_found.then_some(()).ok_or_else(|| {
        TargetError::Refused(format!(
            "{} has no such row; load the existing rows first with `binrelay snapshot`, or set on_conflict = \"overwrite\"",
            binding.table
        ))
    })
}
