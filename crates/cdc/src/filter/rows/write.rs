//! Writes the rows that pass as a new rows event.

use binlog::DecodeError;
use binlog::build::EventHeader;
use binlog::event::{EventType, HEADER_LEN};
use binlog::reader::put_packed;
use binlog::rows::{
    Cell, CellSize, NO_FOREIGN_KEY_CHECKS, Operation, RowBlock, RowImage, RowsEventParts,
};
use binlog::table::STATEMENT_END;

use super::mask::CellMask;
use super::{RowError, RowRules, latest};

/// An event ends with the row that takes it past this length, since masks can make rows longer.
const EVENT_LEN_MAX: usize = 4 << 20;
const PARTIAL_UPDATE_ROWS: EventType = EventType(39);
const HAS_JSON_EDITS: u8 = 1;

/// What a new event takes from its place in the stream.
#[derive(Clone, Copy)]
pub(crate) struct EventShape<'a> {
    pub header: EventHeader,
    /// As logged.
    pub table_id: &'a [u8],
    /// Whether it ends its statement if no row of the block follows it, and if one does.
    pub ends_statement: (bool, bool),
}

impl RowRules {
    /// Writes `first`, a result of [`RowRules::find_passing`], and the passing rows after it that
    /// have the same operation. It tells `written` each row's index, and returns the next such result.
    pub(crate) fn write_event(
        &self,
        out: &mut Vec<u8>,
        (block, first): (&RowBlock, (usize, Operation)),
        shape: EventShape<'_>,
        mut written: impl FnMut(usize),
    ) -> Result<Option<(usize, Operation)>, RowError> {
        let (logged, operation) = (block.parts(), first.1);
        let has_edits = block.has_json_diff_only && operation == Operation::Update;
        let kind = match (logged.kind.is_rows_v2(), operation as u8) {
            _ if has_edits => PARTIAL_UPDATE_ROWS,
            (true, offset) => EventType(EventType::WRITE_ROWS.0 + offset),
            (false, offset) => EventType(EventType::WRITE_ROWS_V1.0 + offset),
        };
        let mut flags = logged.flags & !STATEMENT_END;
        // The row has neither come nor gone on the source, so nothing cascades from it.
        if operation != logged.operation {
            flags |= NO_FOREIGN_KEY_CHECKS;
        }
        let mut write_body = |body: &mut Vec<u8>| {
            body.extend_from_slice(shape.table_id);
            body.extend_from_slice(&[0, 0]);
            if kind.is_rows_v2() {
                body.extend_from_slice(&[2, 0]);
            }
            put_packed(body, logged.width as u64);
            self.put_bitmaps(body, &logged, operation)?;
            let mut next = Some(first);
            if self.copies_every_row(block) {
                let end = self.copy_rows(body, (block, &logged), first.0)?;
                (first.0..end).for_each(&mut written);
                next = (end < block.row_count).then_some((end, operation));
            }
            while let Some((row, _)) =
                next.filter(|it| it.1 == operation && body.len() < EVENT_LEN_MAX)
            {
                self.put_row(body, (block, &logged), (row, operation), has_edits)?;
                written(row);
                next = self.find_passing(block, row + 1)?;
            }
            let ends = if next.is_none() {
                shape.ends_statement.0
            } else {
                shape.ends_statement.1
            };
            let flags = flags | if ends { STATEMENT_END } else { 0 };
            body[HEADER_LEN + shape.table_id.len()..][..2].copy_from_slice(&flags.to_le_bytes());
            Ok(next)
        };
        let mut outcome = Ok(None);
        shape
            .header
            .event(out, kind, 0, |body| outcome = write_body(body));
        outcome.inspect_err(|_| out.clear())
    }

    /// Appends the columns that each image holds.
    #[inline(always)]
    fn put_bitmaps(
        &self,
        out: &mut Vec<u8>,
        logged: &RowsEventParts<'_>,
        operation: Operation,
    ) -> Result<(), RowError> {
        let (first, last) = (
            &logged.present[0],
            &logged.present[logged.present.len() - 1],
        );
        let images = match operation {
            Operation::Insert => &[[first, last]][..],
            Operation::Update => &[[first, first], [last, last]],
            Operation::Delete => &[[first, first]],
        };
        for [one, other] in images {
            let start = out.len();
            out.extend(one.iter().zip(*other).map(|(one, other)| one | other));
            if self.can_copy {
                continue;
            }
            for (index, _) in self
                .columns
                .iter()
                .enumerate()
                .filter(|(_, it)| it.is_omitted)
            {
                out[start + index / 8] &= !(1 << (index % 8));
            }
            if out[start..].iter().all(|&it| it == 0) {
                return Err(RowError::Empty);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn put_row(
        &self,
        out: &mut Vec<u8>,
        (block, logged): (&RowBlock, &RowsEventParts<'_>),
        (row, operation): (usize, Operation),
        has_edits: bool,
    ) -> Result<(), RowError> {
        let ((before, after), images) = (block.row(row), logged.present.len());
        if self.can_copy && logged.is_full {
            let mut copy = |index: usize, image| {
                let [start, end] = [index, index + 1].map(|it| logged.bounds[it] as usize);
                let done = self.copy_image(out, (logged.data, start), (image, start))?;
                out.extend_from_slice(&logged.data[done..end]);
                Ok::<_, RowError>(())
            };
            if operation != Operation::Insert {
                copy(row * images, before)?;
            }
            if operation != Operation::Delete {
                copy((row + 1) * images - 1, after)?;
            }
            return Ok(());
        }
        match operation {
            Operation::Insert if logged.operation == Operation::Update => {
                let is_lost =
                    |&index: &usize| match (latest(before, after, index), &self.columns[index]) {
                        (Cell::Absent, column) => column.is_required,
                        (Cell::JsonDiffOnly, column) => column.mask.is_none() && !column.is_omitted,
                        _ => false,
                    };
                match (0..self.columns.len()).find(is_lost) {
                    Some(column) => Err(self.missing(column)),
                    None => self.put_image(out, before, after),
                }
            }
            Operation::Insert => self.put_image(out, before, after),
            Operation::Delete => self.put_image(out, before, before.emptied()),
            Operation::Update => {
                self.put_image(out, before, before.emptied())?;
                if has_edits {
                    self.put_edited_columns(out, after);
                }
                self.put_image(out, after.emptied(), after)
            }
        }
    }

    /// The fast path for full images that all pass. Returns the row after the last that it wrote.
    #[inline(always)]
    fn copy_rows(
        &self,
        out: &mut Vec<u8>,
        (block, logged): (&RowBlock, &RowsEventParts<'_>),
        mut row: usize,
    ) -> Result<usize, RowError> {
        let (data, images) = (&logged.data[..], logged.present.len());
        let start_of = |image: usize| logged.bounds[image] as usize;
        let mut done = start_of(row * images);
        while row < block.row_count && out.len() < EVENT_LEN_MAX {
            let (before, after) = block.row(row);
            if logged.operation != Operation::Insert {
                done = self.copy_image(out, (data, done), (before, start_of(row * images)))?;
            }
            row += 1;
            if logged.operation != Operation::Delete {
                done = self.copy_image(out, (data, done), (after, start_of(row * images - 1)))?;
            }
        }
        out.extend_from_slice(&data[done..start_of(row * images)]);
        Ok(row)
    }

    /// Copies `data` from `done` up to the last masked value of the full image at `start`, with
    /// those values replaced. Returns where the copy ends in `data`.
    #[inline(always)]
    fn copy_image(
        &self,
        out: &mut Vec<u8>,
        (data, mut done): (&[u8], usize),
        (image, start): (RowImage<'_>, usize),
    ) -> Result<usize, RowError> {
        let null_bits = out.len() + start - done;
        for &index in &self.masked {
            if let Cell::Bytes(value) = image.cell(index) {
                let at = value.as_ptr().addr() - data.as_ptr().addr();
                out.extend_from_slice(&data[done..at - prefix_len(self.sizes[index])]);
                done = at + value.len();
                match self.columns[index].mask {
                    Some(CellMask::Null) => out[null_bits + index / 8] |= 1 << (index % 8),
                    _ => self.put_cell(out, index, value)?,
                }
            }
        }
        Ok(done)
    }

    /// Writes the cells of `after`, and those that only `before` has.
    fn put_image(
        &self,
        out: &mut Vec<u8>,
        before: RowImage<'_>,
        after: RowImage<'_>,
    ) -> Result<(), RowError> {
        let sent = || {
            let kept = self
                .columns
                .iter()
                .enumerate()
                .filter(|(_, it)| !it.is_omitted);
            kept.map(|(index, _)| (index, latest(before, after, index)))
                .filter(|it| it.1 != Cell::Absent)
        };
        let start = out.len();
        out.resize(start + sent().count().div_ceil(8), 0);
        for (place, (index, cell)) in sent().enumerate() {
            match (cell, &self.columns[index].mask) {
                (Cell::Null, _) | (_, Some(CellMask::Null)) => {
                    out[start + place / 8] |= 1 << (place % 8)
                }
                (Cell::Bytes(value), _) => self.put_cell(out, index, value)?,
                _ => self.put_cell(out, index, after.json_edits(index).unwrap_or_default())?,
            }
        }
        Ok(())
    }

    /// A partial update has a bit for every JSON column, which says whether its cell holds edits.
    fn put_edited_columns(&self, out: &mut Vec<u8>, after: RowImage<'_>) {
        let documents = Vec::from_iter(
            (0..self.sizes.len()).filter(|&it| matches!(self.sizes[it], CellSize::Json(_))),
        );
        let has_edits = |index: usize| {
            let column = &self.columns[index];
            after.cell(index) == Cell::JsonDiffOnly && column.mask.is_none() && !column.is_omitted
        };
        out.push(HAS_JSON_EDITS);
        out.extend(documents.chunks(8).map(|group| {
            group
                .iter()
                .rev()
                .fold(0, |bits, &it| bits << 1 | u8::from(has_edits(it)))
        }));
    }

    /// Writes a value with its length, through the column's mask.
    #[inline(always)]
    fn put_cell(&self, out: &mut Vec<u8>, index: usize, value: &[u8]) -> Result<(), RowError> {
        let (size, start) = (self.sizes[index], out.len());
        let prefix_len = prefix_len(size);
        // A COMPRESSED column's first byte says that the value is stored as it is.
        let head_len = prefix_len + usize::from(matches!(size, CellSize::Compressed(_)));
        // Unlike `resize`, this calls no `memset`.
        out.extend_from_slice(&[0; 8]);
        out.truncate(start + head_len);
        match &self.columns[index].mask {
            Some(mask) => mask.put(out, value),
            None => out.extend_from_slice(value),
        }
        let len = (out.len() - start - prefix_len) as u64;
        if prefix_len > 0 && len >> (8 * prefix_len) != 0 {
            return Err(DecodeError::Invalid("a value is too long for its column").into());
        }
        (out[start..start + prefix_len]
            .iter_mut()
            .zip(len.to_le_bytes()))
        .for_each(|(byte, part)| *byte = part);
        Ok(())
    }
}

#[inline(always)]
fn prefix_len(size: CellSize) -> usize {
    match size {
        CellSize::Fixed(_) => 0,
        CellSize::Prefixed(len) | CellSize::Json(len) | CellSize::Compressed(len) => len.into(),
    }
}
