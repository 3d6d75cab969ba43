//! Collects the final state of each key that a series of changes touches. No I/O.

use std::rc::Rc;

use cdc::change::ResumeToken;
use foldhash::HashMap;

use super::journal::BatchExtent;
use super::lookup::RowOrigin;
use super::store::Destination;
use crate::database::dead_letters::RowInfo;

/// The approximate overhead of a cell or a row, in memory and in a request.
const OVERHEAD_LEN: usize = 48;

/// The new value of one column, encoded for the target.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CellValue {
    Value(Vec<u8>),
    Null,
    /// NULL, and known to have been NULL before, so there is nothing to delete.
    StillNull,
}

impl CellValue {
    /// For a target whose values are JSON.
    pub(crate) fn json(&self) -> &[u8] {
        match self {
            Self::Value(value) => value,
            Self::Null | Self::StillNull => b"null",
        }
    }
}

/// Values, with their column names in the target.
pub type Cells = Vec<(Rc<str>, CellValue)>;

/// What to do to the row with one key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RowEdit {
    Delete,
    /// Sets every column.
    Whole(Cells),
    /// Sets the columns of a partial row image. The others keep their values.
    Partial(Cells),
}

/// The net effect of a batch on one key.
pub struct KeyedRow {
    pub destination: Rc<Destination>,
    pub key: Rc<[u8]>,
    pub edit: RowEdit,
    /// Whether the row was deleted before `edit`, so that none of its old cells may remain.
    pub was_deleted: bool,
    /// The token of its last change.
    pub token: ResumeToken,
    /// The changes to report if the target refuses the row.
    pub infos: Vec<Rc<RowInfo>>,
    /// Set if its mapping has lookups.
    pub(crate) origin: Option<RowOrigin>,
    /// Whether a partial edit is left out if the target lacks the row.
    pub must_exist: bool,
}

/// The rows to write, with one entry for each key.
#[derive(Default)]
pub struct KeyedBatch {
    rows: Vec<KeyedRow>,
    indexes: HashMap<(Rc<Destination>, Rc<[u8]>), usize>,
    extent: Option<BatchExtent>,
    len: usize,
}

impl KeyedBatch {
    pub fn rows(&self) -> &[KeyedRow] {
        &self.rows
    }

    pub(super) fn rows_mut(&mut self) -> &mut [KeyedRow] {
        &mut self.rows
    }

    /// Extends it over the change at `token`, which adds `len` bytes.
    pub(super) fn cover(&mut self, token: ResumeToken, len: usize) {
        let BatchExtent { first, last } = self.extent.unwrap_or(BatchExtent {
            first: token,
            last: token,
        });
        self.extent = Some(BatchExtent {
            first: first.min(token),
            last: last.max(token),
        });
        self.len += len;
    }

    /// `None` if it covers no change.
    pub(super) fn extent(&self) -> Option<BatchExtent> {
        self.extent
    }

    /// The size in bytes, including edits that later changes replaced.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Applies `edit` to the key's row, and returns the row so that the caller can add its info.
    pub fn add(
        &mut self,
        token: ResumeToken,
        destination: &Rc<Destination>,
        key: Vec<u8>,
        edit: RowEdit,
        info_len: usize,
    ) -> &mut KeyedRow {
        self.cover(token, OVERHEAD_LEN + key.len() + info_len + edit.len());
        let (key, next) = (Rc::<[u8]>::from(key), self.rows.len());
        let entry = (self.indexes).entry((Rc::clone(destination), Rc::clone(&key)));
        let index = *entry.or_insert(next);
        if index == next {
            self.rows.push(KeyedRow {
                destination: Rc::clone(destination),
                key,
                edit: RowEdit::Partial(Cells::new()),
                was_deleted: false,
                token,
                infos: Vec::new(),
                origin: None,
                must_exist: false,
            });
        }
        let row = &mut self.rows[index];
        row.token = token;
        row.was_deleted |= edit == RowEdit::Delete;
        row.edit = std::mem::replace(&mut row.edit, RowEdit::Delete).then(edit);
        row
    }
}

impl RowEdit {
    pub fn cells(&self) -> &[(Rc<str>, CellValue)] {
        match self {
            Self::Delete => &[],
            Self::Whole(cells) | Self::Partial(cells) => cells,
        }
    }

    fn len(&self) -> usize {
        let len = |(name, cell_value): &(Rc<str>, CellValue)| match cell_value {
            CellValue::Value(value) => OVERHEAD_LEN + name.len() + value.len(),
            CellValue::Null | CellValue::StillNull => OVERHEAD_LEN + name.len(),
        };
        self.cells().iter().map(len).sum()
    }

    /// Combines this edit and `next` into one with the same effect.
    pub fn then(self, mut next: Self) -> Self {
        if let Self::Whole(cells) | Self::Partial(cells) = &mut next {
            let is_removed =
                |name| (self.cells().iter()).any(|it| it.1 == CellValue::Null && it.0 == name);
            for (name, cell_value) in cells {
                if *cell_value == CellValue::StillNull && is_removed(Rc::clone(name)) {
                    *cell_value = CellValue::Null;
                }
            }
        }
        match (self, next) {
            (Self::Delete, Self::Partial(cells)) => Self::Whole(cells),
            (Self::Whole(old), Self::Partial(new)) => Self::Whole(overlaid(old, new)),
            (Self::Partial(old), Self::Partial(new)) => Self::Partial(overlaid(old, new)),
            (_, next) => next,
        }
    }
}

fn overlaid(mut cells: Cells, new: Cells) -> Cells {
    if cells.is_empty() {
        return new;
    }
    for (name, cell_value) in new {
        match cells.iter_mut().find(|(known, _)| *known == name) {
            Some((_, old)) => *old = cell_value,
            None => cells.push((name, cell_value)),
        }
    }
    cells
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Stored = BTreeMap<Rc<str>, Vec<u8>>;

    /// Models HBase, which deletes only the cells that it is told to.
    fn apply(stored: &mut Stored, edit: &RowEdit, was_deleted: bool) {
        if was_deleted {
            stored.clear();
        }
        for (name, cell_value) in edit.cells() {
            match cell_value {
                CellValue::Value(value) => _ = stored.insert(Rc::clone(name), value.clone()),
                CellValue::Null => _ = stored.remove(name),
                CellValue::StillNull => {}
            }
        }
    }

    fn random_edit(random: &mut fastrand::Rng, stored: &Stored) -> RowEdit {
        let kind = random.u8(..5);
        let mut cells = Cells::new();
        for name in ["a", "b", "c"].map(Rc::<str>::from) {
            let cell_value = match random.u8(..3) {
                0 if !stored.contains_key(&name) => CellValue::StillNull,
                0 | 1 => CellValue::Null,
                _ => CellValue::Value(vec![random.u8(..)]),
            };
            cells.extend((kind < 3 || random.bool()).then_some((name, cell_value)));
        }
        match kind {
            0 => RowEdit::Delete,
            1 | 2 => RowEdit::Whole(cells),
            _ => RowEdit::Partial(cells),
        }
    }

    #[test]
    fn a_batch_has_the_effect_of_its_changes_also_when_it_is_written_twice() {
        let mut random = fastrand::Rng::with_seed(1);
        let (name, families) = ("t".to_owned(), Vec::new());
        let destination = Rc::new(Destination { name, families });
        let (mut expected, mut written) = <([Stored; 3], [Stored; 3])>::default();
        for _ in 0..2000 {
            let mut batch = KeyedBatch::default();
            for _ in 0..random.u8(1..8) {
                let key = random.usize(..3);
                let edit = random_edit(&mut random, &expected[key]);
                apply(&mut expected[key], &edit, edit == RowEdit::Delete);
                batch.add(
                    ResumeToken::default(),
                    &destination,
                    vec![key as u8],
                    edit,
                    0,
                );
            }
            for _ in 0..random.u8(1..3) {
                for row in batch.rows() {
                    apply(
                        &mut written[usize::from(row.key[0])],
                        &row.edit,
                        row.was_deleted,
                    );
                }
                assert_eq!(written, expected);
            }
        }
    }
}
