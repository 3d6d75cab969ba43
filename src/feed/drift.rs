//! `drift.state`: the tables whose copy in a sink's target may differ from the source.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::status::{DriftedTable, LastError};
use crate::store::state_file::{self, StateFile};
use crate::store::{StoreError, lock};

/// Further tables share one mark, named [`OTHER_TABLES`].
const MARKS_MAX: usize = 1000;
const OTHER_TABLES: &str = "*";

#[derive(Default, Serialize, Deserialize)]
struct DriftFile {
    tables: Vec<DriftedTable>,
}

impl StateFile for DriftFile {
    const KIND: &str = "drift";
    const VERSION: u32 = 1;
}

/// A subscription's drift marks. A mark stays, also across restarts, until an operator clears it.
pub(crate) struct DriftMarks {
    /// Held while the file is written.
    path: Mutex<PathBuf>,
    /// Oldest first. Never held during I/O.
    marks: Mutex<Vec<DriftedTable>>,
}

impl DriftMarks {
    /// Blocks.
    pub(crate) fn open(subscription_directory: &Path) -> Result<Self, StoreError> {
        let path = subscription_directory.join("drift.state");
        let stored: DriftFile = state_file::load(&path)?.unwrap_or_default();
        Ok(Self {
            path: Mutex::new(path),
            marks: Mutex::new(stored.tables),
        })
    }

    pub(crate) fn list(&self) -> Vec<DriftedTable> {
        lock(&self.marks).clone()
    }

    /// Whether the mark is new; a table keeps its first cause. Blocks, unless it is marked already.
    pub(crate) fn mark(&self, table: &str, cause: &str) -> Result<bool, StoreError> {
        let path = lock(&self.path);
        let known = lock(&self.marks);
        if (known.iter()).any(|it| it.table == table || it.table == OTHER_TABLES) {
            return Ok(false);
        }
        let mut tables = known.clone();
        drop(known);
        let LastError { message, at, .. } = LastError::now(cause);
        let table = match tables.len() {
            ..MARKS_MAX => table,
            _ => OTHER_TABLES,
        };
        tables.push(DriftedTable {
            table: table.to_owned(),
            cause: message,
            at,
        });
        self.save(&path, tables).map(|()| true)
    }

    /// Clears the marks of the chosen tables, and gives their names. Blocks.
    pub(crate) fn clear(
        &self,
        is_chosen: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>, StoreError> {
        let path = lock(&self.path);
        let (cleared, kept): (Vec<_>, _) =
            (self.list().into_iter()).partition(|it| is_chosen(&it.table));
        if !cleared.is_empty() {
            self.save(&path, kept)?;
        }
        Ok(cleared.into_iter().map(|it| it.table).collect())
    }

    /// Takes the marks of the cluster's leader. Blocks, unless they are the same.
    pub(crate) fn replace(&self, tables: &[DriftedTable]) -> Result<(), StoreError> {
        let path = lock(&self.path);
        match self.list() == tables {
            true => Ok(()),
            false => self.save(&path, tables.to_vec()),
        }
    }

    fn save(&self, path: &Path, tables: Vec<DriftedTable>) -> Result<(), StoreError> {
        let stored = DriftFile { tables };
        state_file::save(path, &stored)?;
        *lock(&self.marks) = stored.tables;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_outlast_a_restart_until_they_are_cleared() {
        let directory = tempfile::tempdir().unwrap();
        let open = || DriftMarks::open(directory.path()).unwrap();
        let marks = open();
        let news = [("a.x", "first"), ("a.x", "second"), ("a.y", "third")]
            .map(|(table, cause)| marks.mark(table, cause).unwrap());
        assert_eq!(news, [true, false, true]);
        assert_eq!(open().clear(|table| table == "a.y").unwrap(), ["a.y"]);
        let left = Vec::from_iter(open().list().into_iter().map(|it| (it.table, it.cause)));
        assert_eq!(left, [("a.x".into(), "first".into())]);
    }
}
