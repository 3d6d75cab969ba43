//! Table definitions through time. Nothing here does I/O.
//!
//! [`Schemas`] keeps every version of every table by log position, so a reader holds no catalog of
//! its own and may start, rewind or jump anywhere. A relay has one per source, which ingest
//! advances before it publishes a batch. A reader of bare files makes its own with
//! [`Schemas::default`] and calls [`Schemas::apply`] on each statement.

pub mod table;

use std::sync::Arc;

use self::table::Table;
use crate::binlog::Malformed;
use crate::binlog::columns::MappedColumns;
use crate::binlog::format::Format;
use crate::binlog::progress::LogOffset;
use crate::binlog::query::Query;
use crate::binlog::table::TableName;

/// A shared handle on a source's schema history. `at` is always where an event starts in its file;
/// for an event inside a compressed transaction, where the payload event starts.
#[derive(Debug, Clone, Default)]
pub struct Schemas {}

/// A table map with its columns labelled.
#[derive(Debug, Clone)]
pub struct Labelled {
    /// Has one column for each of the map's, in the same order, of a type that fits its storage.
    pub table: Arc<Table>,
}

/// Why a table map's columns cannot be labelled. The caller adds the table and its position.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unlabelled {
    /// Not a failure: ask again shortly.
    #[error("its definition is still being read from the source")]
    Pending,
    /// The cause and the remedy.
    #[error("{0}")]
    Unknown(String),
}

/// What a statement did to one table.
#[derive(Debug, Clone)]
pub struct TableChange {
    /// The name after the statement.
    pub name: TableName,
    pub renamed_from: Option<TableName>,
    pub effect: Effect,
    /// The definition after the statement; `None` if the table is gone or not known.
    pub table: Option<Arc<Table>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Created,
    Altered,
    Dropped,
}

impl Schemas {
    /// Takes in a statement that lies in the binlog file called `file`. Cheap for statements that
    /// change no definition, and does nothing for a position that the history has already passed.
    pub fn apply(
        &self,
        at: LogOffset,
        file: &str,
        query: &Query<'_>,
        format: &Format,
    ) -> Result<(), Malformed> {
        todo!()
    }

    /// Labels the columns of the table map at `at`. Takes a lock and allocates: keep the result
    /// under the map's bytes, and ask [`Schemas::still_holds`] at each later map.
    pub fn label(
        &self,
        at: LogOffset,
        name: &TableName,
        map: &MappedColumns,
    ) -> Result<Labelled, Unlabelled> {
        todo!()
    }

    /// Whether `labelled` is also right for an identical table map at `at`. One atomic load unless
    /// the history has changed since the last call.
    pub fn still_holds(&self, labelled: &mut Labelled, at: LogOffset) -> bool {
        todo!()
    }

    /// What the statement at `at` did, in the order of its clauses: one change for each pair of a
    /// RENAME and each table of a DROP.
    pub fn changes_at(&self, at: LogOffset) -> Vec<TableChange> {
        todo!()
    }

    /// The definition just before the event at `at`, unchecked.
    pub fn table_at(&self, at: LogOffset, name: &TableName) -> Option<Arc<Table>> {
        todo!()
    }
}

/// A definition from the map alone, with columns called `@1`, `@2`.
pub fn numbered(name: &TableName, map: &MappedColumns) -> Arc<Table> {
    todo!()
}
