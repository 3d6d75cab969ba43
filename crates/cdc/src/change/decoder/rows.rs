//! Decodes and filters a rows event, block by block.

use binlog::rows::{Cell, Operation, RowBlock};
use binlog::table::{RowsHeader, full_name};

use super::{ChangeDecoder, CurrentEvent, PendingBody, PendingChange, StopCause};
use crate::change::layout::TableLayout;
use crate::change::statement::CanalEventType;
use crate::change::tables::LayoutStatus;
use crate::snapshot::chunk::FIRST_ROWS_EVENT;

impl ChangeDecoder {
    /// Decodes the event's next block. Returns false if it has to wait for a schema.
    #[inline]
    pub(super) fn rows(&mut self, current: CurrentEvent<'_>) -> Result<bool, StopCause> {
        let batch = &current.source.batch;
        let event = batch.event(current.entry);
        let header = RowsHeader::parse(event, batch.format().table_id_len())?;
        let Some(table) = self.tables.find(header.table_id) else {
            if header.is_placeholder() {
                return Ok(true);
            }
            return Err(
                "a rows event comes without its table map; start at the beginning of a transaction"
                    .into(),
            );
        };
        if !self.delivery.in_rows {
            if !self.tables.get(table).passes()
                || self.is_already_delivered()
                || self.is_rolled_back()
                || self.is_deferred(current, table)
            {
                return Ok(true);
            }
            // An update may turn out to be something else. Other events can be filtered undecoded.
            let operation = Operation::of(event);
            let may_differ = operation == Operation::Update && self.may_change_operations(current);
            if !may_differ && !self.takes_rows(current, table, operation)? {
                return Ok(true);
            }
            match (self.tables).resolve(
                table,
                current.at(),
                &self.config.schemas,
                &self.config.rules,
            )? {
                LayoutStatus::Ready => {}
                LayoutStatus::Pending => return Ok(false),
            }
        }
        let Some(layout) = self.tables.get(table).layout() else {
            return Ok(true);
        };
        let delivery = &mut self.delivery;
        if !delivery.in_rows {
            self.rewritten.restart();
            let block = match layout.row_rules {
                Some(_) => &mut self.rewritten.logged,
                None => &mut self.block,
            };
            block.open(
                batch.bytes(),
                event,
                batch.format(),
                layout.cell_sizes.len(),
            )?;
            let is_resumed = delivery.event == delivery.resume.event;
            let mut behind = if is_resumed {
                delivery.resume.row as usize
            } else {
                0
            };
            while behind > 0 && block.has_more() {
                block.advance(&layout.cell_sizes, behind)?;
                behind -= block.row_count;
            }
        }
        let (block, rows_max) = (
            &mut self.block,
            if layout.is_versioned() { 1 } else { usize::MAX },
        );
        let covered;
        (covered, delivery.in_rows) = match &layout.row_rules {
            None => {
                self.rewritten.numbers.clear();
                block.advance(&layout.cell_sizes, rows_max)?;
                (
                    block.first_row..block.first_row + block.row_count as u32,
                    block.has_more(),
                )
            }
            Some(rules) => {
                let covered = self
                    .rewritten
                    .advance(block, (rules, rows_max), batch.format());
                let about = |cause| format!("{}: {cause}", full_name(&layout.table.name));
                (covered.map_err(about)?, self.rewritten.has_more())
            }
        };
        let history =
            (self.config.needs.is_mirror && block.row_count > 0).then_some(block.operation);
        let Some(operation) = visible_operation(layout, block).or(history) else {
            return Ok(true);
        };
        if self.may_change_operations(current) && !self.takes_rows(current, table, operation)? {
            return Ok(true);
        }
        if self.block.has_json_diff_only && !self.config.needs.json_edits {
            self.report_json_diff_only(table)?;
        }
        let start = self.token(self.delivery.event, covered.start);
        let table_id = header.table_id;
        let marks = self.transaction.snapshot.map(|it| {
            let is_last = current.entry.txn_flags.ends_statement() && !self.delivery.in_rows;
            it.marks
                .limited((start.event, start.row) == (FIRST_ROWS_EVENT, 0), is_last)
        });
        let mut item = self.item(
            current,
            PendingBody::Rows {
                table,
                table_id,
                operation,
                start,
                marks: marks.unwrap_or_default(),
            },
        );
        if self.delivery.in_rows {
            item.token = self.token(start.event, covered.end);
        }
        self.deliver_rows(current, item)?;
        Ok(true)
    }

    /// MariaDB logs a delete from a system-versioned table as an update, and an update may cross a
    /// row condition.
    #[inline]
    fn may_change_operations(&self, current: CurrentEvent<'_>) -> bool {
        current.source.batch.format().version.is_mariadb() || self.rules().columns.has_conditions()
    }

    #[inline]
    fn deliver_rows(
        &mut self,
        current: CurrentEvent<'_>,
        rows: PendingChange,
    ) -> Result<(), StopCause> {
        if let Some(text) = self.delivery.text.take() {
            self.deliver_rows_query(current, text)?;
        }
        self.deliver(rows);
        Ok(())
    }

    #[inline(always)]
    fn takes_rows(
        &self,
        current: CurrentEvent<'_>,
        table: usize,
        operation: Operation,
    ) -> Result<bool, StopCause> {
        let event_type = CanalEventType::from(operation);
        let facts = || {
            let name = &self.tables.get(table).name;
            current.facts(
                current.source.event_info(current.entry),
                "ROWDATA",
                event_type,
                &name.database,
                &name.table,
            )
        };
        Ok(!event_type
            .skipped_by()
            .is_some_and(|skip| self.rules().skips(skip))
            && self.meets_conditions(current, facts)?)
    }

    #[cold]
    fn report_json_diff_only(&mut self, table: usize) -> Result<(), StopCause> {
        let known = self.tables.get(table);
        let Some(layout) = known.layout() else {
            return Ok(());
        };
        let is_lost = |index| {
            (0..self.block.row_count)
                .any(|row| self.block.row(row).1.cell(index) == Cell::JsonDiffOnly)
        };
        let Some(field) = layout.fields.iter().find(|field| is_lost(field.index)) else {
            return Ok(());
        };
        let cause = format!(
            "an update of `{}` was logged as JSON edits, without the document; \
             set binlog_row_image=FULL or binlog_row_value_options='' on the source",
            layout.column(field).name
        );
        if self.config.needs.whole_values {
            return Err(format!("{}.{}: {cause}", known.name.database, known.name.table).into());
        }
        self.tables
            .warn(table, format!("a column is left out, since {cause}"));
        Ok(())
    }
}

/// What the block does to the rows that SELECT shows. For a system-versioned table, MariaDB also
/// logs the history rows, and logs a delete as an update of the row's end time.
#[inline]
pub(crate) fn visible_operation(layout: &TableLayout, block: &RowBlock) -> Option<Operation> {
    if block.row_count == 0 {
        return None;
    }
    if !layout.is_versioned() {
        return Some(block.operation);
    }
    let (before, after) = block.row(0);
    match (
        block.operation,
        layout.is_history(before),
        layout.is_history(after),
    ) {
        (operation, false, false) => Some(operation),
        (Operation::Update, false, true) => Some(Operation::Delete),
        _ => None,
    }
}
