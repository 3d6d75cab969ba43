//! Applies a table's masks and row conditions to its rows events. Replicas and the change stream
//! both get their rows from here.

mod collation;
mod compile;
pub(crate) mod constant;
mod key_ranges;
mod mask;
mod predicate;
mod write;

use std::sync::Arc;

use binlog::DecodeError;
use binlog::rows::{Cell, CellSize, Operation, RowBlock, RowImage};

pub use self::compile::{RowsConsumer, check_ddl};
pub(crate) use self::key_ranges::{IndexColumn, KeyRanges};
use self::mask::CellMask;
pub use self::mask::{Mask, MaskKey};
use self::predicate::Predicate;
pub(crate) use self::write::EventShape;
use crate::sql::condition::Condition;

const NEEDS_FULL_IMAGES: &str = "set binlog_row_image=FULL on the source";

/// The rules of one version of a table.
#[derive(Debug)]
pub(crate) struct RowRules {
    /// How to split the rows that it is given.
    pub sizes: Vec<CellSize>,
    condition: Option<Condition<Predicate>>,
    pub key_ranges: Option<Arc<KeyRanges>>,
    /// The columns that the condition reads.
    pub tested: Vec<usize>,
    columns: Vec<ColumnAction>,
    /// The columns with a mask, ascending.
    pub masked: Vec<usize>,
    /// Whether a full image can be copied as it is, apart from its masked values.
    can_copy: bool,
}

/// What happens to one column.
#[derive(Debug)]
struct ColumnAction {
    name: String,
    mask: Option<CellMask>,
    is_omitted: bool,
    /// Whether an update that becomes an insert must have its value.
    is_required: bool,
}

/// Why a row cannot be filtered. It quotes no value.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RowError {
    #[error("a row was logged without `{0}`, which `rows` needs; {NEEDS_FULL_IMAGES}")]
    Missing(String),
    #[error("a row was logged with only excluded columns; {NEEDS_FULL_IMAGES}, and include one")]
    Empty,
    #[error(transparent)]
    Malformed(#[from] DecodeError),
}

impl RowRules {
    /// The first row from `from` on that passes, and what it becomes.
    #[inline(always)]
    pub(crate) fn find_passing(
        &self,
        block: &RowBlock,
        from: usize,
    ) -> Result<Option<(usize, Operation)>, RowError> {
        match self.copies_every_row(block) {
            true => Ok((from < block.row_count).then_some((from, block.operation))),
            false => self.test_rows(block, from),
        }
    }

    /// Whether all rows pass, and stay as they are apart from their masked values.
    #[inline(always)]
    fn copies_every_row(&self, block: &RowBlock) -> bool {
        self.condition.is_none() && self.can_copy && block.parts().is_full
    }

    fn test_rows(
        &self,
        block: &RowBlock,
        from: usize,
    ) -> Result<Option<(usize, Operation)>, RowError> {
        for row in from..block.row_count {
            if let Some(operation) = self.operation_of(block, row)? {
                return Ok(Some((row, operation)));
            }
        }
        Ok(None)
    }

    /// An update that crosses the condition becomes an insert or a delete.
    #[inline(always)]
    fn operation_of(&self, block: &RowBlock, row: usize) -> Result<Option<Operation>, RowError> {
        let (before, after) = block.row(row);
        let operation = match (&self.condition, block.operation) {
            (None, operation) => operation,
            (Some(condition), Operation::Update) => {
                match (
                    self.passes(condition, before, before.emptied())?,
                    self.passes(condition, before, after)?,
                ) {
                    (true, true) => Operation::Update,
                    (true, false) => Operation::Delete,
                    (false, true) => Operation::Insert,
                    (false, false) => return Ok(None),
                }
            }
            (Some(condition), operation) if self.passes(condition, before, after)? => operation,
            _ => return Ok(None),
        };
        // A partial image may have changed only columns that are omitted.
        let is_sent = |(index, it): (usize, &ColumnAction)| {
            !it.is_omitted && after.cell(index) != Cell::Absent
        };
        let has_values =
            operation != Operation::Update || self.columns.iter().enumerate().any(is_sent);
        Ok(has_values.then_some(operation))
    }

    #[inline(always)]
    fn passes(
        &self,
        condition: &Condition<Predicate>,
        before: RowImage<'_>,
        after: RowImage<'_>,
    ) -> Result<bool, RowError> {
        let test = |it: &Predicate| match latest(before, after, it.column) {
            Cell::Absent => Err(self.missing(it.column)),
            cell => Ok(it.test(cell)?),
        };
        // Most conditions are one comparison, which this inlines.
        if let Condition::Test(only) = condition {
            return Ok(test(only)? == Some(true));
        }
        // Checked first, so that whether it stops does not depend on the values.
        match self
            .tested
            .iter()
            .find(|&&it| latest(before, after, it) == Cell::Absent)
        {
            Some(&column) => Err(self.missing(column)),
            None => Ok(condition.evaluate(&test)? == Some(true)),
        }
    }

    #[cold]
    fn missing(&self, column: usize) -> RowError {
        RowError::Missing(self.columns[column].name.clone())
    }
}

/// A partial image omits the values that an update keeps.
#[inline(always)]
fn latest<'a>(before: RowImage<'a>, after: RowImage<'a>, column: usize) -> Cell<'a> {
    match after.cell(column) {
        Cell::Absent => before.cell(column),
        cell => cell,
    }
}
