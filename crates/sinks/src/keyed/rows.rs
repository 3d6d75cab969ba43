//! Converts the rows of a change into edits by key.

use std::rc::Rc;

use binlog::position::LogOffset;
use binlog::rows::{Cell, Operation, RowBlock, RowImage};
use binlog::table::TableName;
use cdc::change::layout::{LayoutColumn, TableLayout};
use cdc::change::{Change, CopyState, ResumeToken, Rows};
use cdc::schema::table::TableSchema;

use super::KeyedSink;
use super::batch::{CellValue, Cells, RowEdit};
use super::key::{split_routing, with_routing};
use super::lookup::{RowOrigin, origin};
use super::store::{Destination, EncodeError, KeyPart, KeyedStore, WritePlan};
use crate::SinkError;
use crate::database::dead_letters::RowInfo;
use crate::database::drift::Cascade;
use crate::database::drift::DRIFT_REMEDY;
use crate::database::mapping::MappedColumn;
use crate::database::mapping::check::merge_warning;
use crate::full_name;

const FIRST_TABLES_MAX: usize = 20_000;

/// The effect of one row change.
struct RowEffect {
    /// The key to delete, for a DELETE or an UPDATE that changes the key.
    old_key: Option<Vec<u8>>,
    new: Option<(Vec<u8>, RowEdit)>,
}

/// What is known of a row change besides its effect.
struct RowSource {
    info: Rc<RowInfo>,
    origin: Option<RowOrigin>,
}

impl<S: KeyedStore> KeyedSink<S> {
    pub(super) async fn take_rows(
        &mut self,
        change: &Change<'_>,
        rows: Rows<'_>,
    ) -> Result<(), SinkError> {
        let retried_until = self.partial_retry.as_ref().map(|it| it.token);
        self.note_changed_rows(change, rows, retried_until)?;
        for Cascade { drift, path } in self.detector.of_rows(change, rows) {
            self.note_drift(change, &drift, &path);
            if !self.plans.settings.is_only_looked_up(&drift.table) {
                self.reporter.drifted(&drift.table, &drift.cause(change))?;
            }
        }
        if self
            .plans
            .settings
            .is_only_looked_up(&rows.layout.table.name)
        {
            return self
                .end_partial_retry(rows.token_at(rows.count() - 1))
                .await;
        }
        let write_plan = match self.write_plans.get(rows.layout) {
            Some(write_plan) => Rc::clone(write_plan),
            None => Box::pin(self.new_write_plan(change, rows.layout)).await?,
        };
        let (own, mut block) = (rows.layout, RowBlock::default());
        let rows = write_plan.plan.rows(change, rows, &mut block);
        for row in 0..rows.count() {
            let token = rows.token_at(row);
            if self.replay.is_some_and(|it| token < it.first) {
                continue;
            }
            self.end_partial_retry(token).await?;
            self.replay = self.replay.filter(|it| token <= it.last);
            let info = Rc::new(
                self.dead_letters
                    .info(change, rows, row, &write_plan.plan.key),
            );
            let effect = match self.effect(&write_plan, rows, row) {
                Ok(effect) => effect,
                Err(EncodeError::Unreadable(cause)) => return Err(change.unwritable(cause).into()),
                Err(EncodeError::Refused(cause)) => {
                    self.dead_letters.refuse(&info, &cause)?;
                    continue;
                }
            };
            let origin = origin(&write_plan.plan, own, rows.images(row)).map_err(|cause| {
                change.stop(format_args!("{}: {cause}", full_name(&own.table.name)))
            })?;
            let source = RowSource { info, origin };
            match (effect.old_key, effect.new) {
                (Some(old_key), Some((key, edit @ RowEdit::Partial(_)))) => {
                    Box::pin(self.move_row(
                        &write_plan,
                        (token, rows.copy_state),
                        &source,
                        old_key,
                        (key, edit),
                    ))
                    .await?;
                }
                (old_key, new) => {
                    for (key, edit) in old_key
                        .map(|it| (it, RowEdit::Delete))
                        .into_iter()
                        .chain(new)
                    {
                        self.add(&write_plan, token, &source, key, edit);
                    }
                }
            }
        }
        Ok(())
    }

    /// Stops the sink if the stream has reached the row that the target has refused.
    pub(super) async fn end_partial_retry(&mut self, at: ResumeToken) -> Result<(), SinkError> {
        match self
            .partial_retry
            .as_ref()
            .filter(|it| it.token <= at)
            .map(|it| it.error.clone())
        {
            Some(error) => self.flush().await.and(Err(error)),
            None => Ok(()),
        }
    }

    fn add(
        &mut self,
        write_plan: &WritePlan<S>,
        at: ResumeToken,
        RowSource { info, origin }: &RowSource,
        key: Vec<u8>,
        edit: RowEdit,
    ) {
        if let Some(partial_retry) = &self.partial_retry
            && !partial_retry
                .keys
                .contains(&(Rc::clone(&write_plan.destination), key.clone()))
        {
            return;
        }
        let row = (self.batch).add(at, &write_plan.destination, key, edit, info.size());
        // The dead-letter file needs every lost change, but a stop reports only the last one.
        if !self.dead_letters.is_enabled() {
            row.infos.clear();
        }
        row.infos.push(Rc::clone(info));
        row.origin.clone_from(origin);
        if origin.is_some() {
            self.lookups.require_visible(at);
        }
    }

    /// Handles a partial image that changes the key, so that the other columns must be read from
    /// the target. The row gets its own batch and the old key is deleted last, so a replay finds
    /// either the old row or the finished move. The position is saved before and after, so that no
    /// replay spans it.
    async fn move_row(
        &mut self,
        write_plan: &WritePlan<S>,
        (at, copy_state): (ResumeToken, CopyState),
        source: &RowSource,
        old_key: Vec<u8>,
        (key, edit): (Vec<u8>, RowEdit),
    ) -> Result<(), SinkError> {
        self.flush().await?;
        self.replay = None;
        self.positions.save_at(&mut self.store, at).await;
        let stored = self.store.read(&write_plan.destination, &old_key).await?;
        // A snapshot that has not finished reads the row by its new key.
        if stored.is_empty()
            && copy_state == CopyState::Complete
            && self
                .store
                .read(&write_plan.destination, &key)
                .await?
                .is_empty()
        {
            let (place, subject) = (source.info.place(), source.info.subject());
            let cause = format!(
                "{place}: a partial row image gave {subject} that key, and {} did not have its \
                 other columns; {DRIFT_REMEDY}",
                write_plan.destination.name
            );
            self.reporter.drifted(&write_plan.plan.source, &cause)?;
        }
        let edit = match stored.is_empty() {
            true => edit,
            false => RowEdit::Whole(stored).then(edit),
        };
        // Both routings may lead to one shard, where a later deletion would remove the new row.
        let keeps_id =
            !write_plan.routing.is_empty() && split_routing(&old_key).0 == split_routing(&key).0;
        self.add(write_plan, at, source, key, edit);
        if !keeps_id {
            self.flush().await?;
        }
        self.add(write_plan, at, source, old_key, RowEdit::Delete);
        self.flush().await?;
        let row = at.row + 1;
        (self
            .positions
            .save_at(&mut self.store, ResumeToken { row, ..at }))
        .await;
        Ok(())
    }

    fn warn_of_merge(&mut self, destination: &Destination, table: &TableSchema, at: LogOffset) {
        if self.first_tables.len() >= FIRST_TABLES_MAX {
            self.first_tables.clear();
        }
        let was_renamed =
            |it: &_| table.former_names.contains(it) && !self.schemas.exists_at(at, it);
        let is_other = |it: &mut TableName| *it != table.name && !was_renamed(it);
        for part in destination.parts() {
            let first = self.first_tables.entry(part.clone());
            if let Some(first) = first.or_insert(Some(table.name.clone())).take_if(is_other) {
                (self.reporter).warn(&merge_warning(
                    &part,
                    &[full_name(&first), full_name(&table.name)],
                ));
            }
        }
    }

    async fn new_write_plan(
        &mut self,
        change: &Change<'_>,
        layout: &TableLayout,
    ) -> Result<Rc<WritePlan<S>>, SinkError> {
        let plan = self.plans.of(change, layout)?;
        let (database, table) = (&plan.source.database, &plan.source.table);
        let stop = |cause| change.stop(format_args!("{database}.{table}: {cause}"));
        let write_plan = Rc::new(WritePlan::new(&plan, layout).map_err(stop)?);
        if !plan.key.is_empty() {
            self.positions.record_destination(&write_plan.destination);
            if !plan.mapping.has_added_key() {
                self.warn_of_merge(&write_plan.destination, &layout.table, change.token.at);
            }
            for parent in self.detector.excluded_parents(&layout.table) {
                self.reporter
                    .warn(&Cascade::excluded_parent_warning(&plan.source, &parent));
            }
            self.store.prepare(&write_plan, plan.layout(layout)).await?;
        }
        self.write_plans.insert(layout, Rc::clone(&write_plan));
        Ok(write_plan)
    }

    fn effect(
        &self,
        write_plan: &WritePlan<S>,
        rows: Rows<'_>,
        row: usize,
    ) -> Result<RowEffect, EncodeError> {
        let (layout, (before, after)) = (rows.layout, rows.images(row));
        let old_key = match rows.operation {
            Operation::Insert => None,
            _ => Some(key(write_plan, layout, |field| before.cell(field.index))?),
        };
        if rows.operation == Operation::Delete {
            return Ok(RowEffect { old_key, new: None });
        }
        let key = key(write_plan, layout, |field| field.latest(before, after))?;
        let is_new = old_key.as_ref() != Some(&key);
        let mut cells = self.cells(write_plan, layout, (before, after), is_new)?;
        let is_whole = old_key.is_none() || cells.len() == write_plan.columns.len();
        let parent = key_of(write_plan, (layout, &write_plan.parent), |field| {
            field.latest(before, after)
        })?;
        cells.extend(S::relation(&write_plan.plan.mapping, parent.as_deref()));
        let edit = match is_whole {
            true => RowEdit::Whole(cells),
            false => RowEdit::Partial(cells),
        };
        Ok(RowEffect {
            old_key: old_key.filter(|_| is_new),
            new: Some((key, edit)),
        })
    }

    fn cells(
        &self,
        write_plan: &WritePlan<S>,
        layout: &TableLayout,
        (before, after): (RowImage<'_>, RowImage<'_>),
        is_new: bool,
    ) -> Result<Cells, EncodeError> {
        // A dead-lettered change may have left a stale value in the target.
        let trusts_target = !self.dead_letters.is_enabled();
        let mut cells = Cells::with_capacity(write_plan.columns.len());
        for (column, (name, encoding)) in write_plan.plan.columns.iter().zip(&write_plan.columns) {
            let field = &column.field;
            let was_null = trusts_target && before.cell(field.index) == Cell::Null;
            let cell_value = match field.latest(before, after) {
                Cell::Absent | Cell::JsonDiffOnly => continue,
                Cell::Null if is_new || was_null => CellValue::StillNull,
                Cell::Null => CellValue::Null,
                Cell::Bytes(bytes) => {
                    let (value, source) = (field.codec.decode(bytes)?, layout.column(field));
                    match self.store.value(encoding, value, &source.data_type) {
                        Ok(value) => value.map_or(CellValue::Null, CellValue::Value),
                        Err(EncodeError::Refused(cause)) => {
                            return Err(EncodeError::Refused(format!("`{}` {cause}", source.name)));
                        }
                        Err(other) => return Err(other),
                    }
                }
            };
            cells.push((Rc::clone(name), cell_value));
        }
        Ok(cells)
    }
}

pub(super) fn key<'a, S: KeyedStore>(
    write_plan: &'a WritePlan<S>,
    layout: &'a TableLayout,
    cell: impl Fn(&LayoutColumn) -> Cell<'a>,
) -> Result<Vec<u8>, EncodeError> {
    let id = key_of(write_plan, (layout, &write_plan.plan.key), &cell)?.ok_or_else(|| {
        EncodeError::Refused(
            "the table has no primary key, or a part of it is excluded; give it a mapping with a \
             `key`, or exclude it"
                .into(),
        )
    })?;
    Ok(with_routing(
        id,
        key_of(write_plan, (layout, &write_plan.routing), cell)?.as_deref(),
    ))
}

/// `None` if there are no `columns`.
fn key_of<'a, S: KeyedStore>(
    write_plan: &WritePlan<S>,
    (layout, columns): (&'a TableLayout, &'a [MappedColumn]),
    cell: impl Fn(&LayoutColumn) -> Cell<'a>,
) -> Result<Option<Vec<u8>>, EncodeError> {
    let mut parts = Vec::with_capacity(columns.len());
    for column in columns {
        let (field, source) = (&column.field, layout.column(&column.field));
        let missing_part =
            |how| EncodeError::Refused(format!("`{}`, a part of its key, {how}", source.name));
        let value = match cell(field) {
            Cell::Bytes(bytes) => field.codec.decode(bytes)?,
            Cell::Null => return Err(missing_part("is NULL")),
            Cell::Absent | Cell::JsonDiffOnly => {
                return Err(missing_part(
                    "is not in the row image; set binlog_row_image=FULL",
                ));
            }
        };
        parts.push(KeyPart {
            column,
            data_type: &source.data_type,
            value,
        });
    }
    (!parts.is_empty())
        .then(|| S::key(&write_plan.plan, layout, &parts))
        .transpose()
}
