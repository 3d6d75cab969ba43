//! Snapshots: the rows that a table already has, as part of the change stream.
//!
//! The relay reads tables in chunks and queues a [`SnapshotEntry`] for each. An entry has a position
//! in the log, and its rows are exactly as they were at that position. A change stream delivers it
//! there, between two transactions. This module has the parts that do no I/O.

pub(crate) mod cell;
pub mod chunk;
pub(crate) mod json;
pub mod key;
pub mod patch;
mod plan;
pub mod select;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use binlog::position::LogOffset;
use binlog::table::TableName;
use serde::{Deserialize, Serialize};

use self::key::Key;
pub use self::plan::{Deferral, PlannedTable, SnapshotPlan, name_after, parents_of};
use crate::change::ResumeToken;
use crate::filter::TableRules;
use crate::schema::record::StatementBytes;
use crate::sql::Dialect;

/// The `snapshot` setting of a subscription.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotMode {
    #[default]
    Never,
    Initial,
    WhenNeeded,
}

/// Why tables are copied.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotReason {
    /// The cursor is new.
    Initial,
    /// A reload has added the tables to the filter.
    Added,
    /// An operator has asked for it.
    Requested,
    /// The log no longer has the cursor's position.
    Recovery,
}

impl SnapshotReason {
    /// Whether it copies every table, and the cursor skips to where it starts.
    pub fn is_full(self) -> bool {
        matches!(self, Self::Initial | Self::Recovery)
    }

    /// Whether the consumer may hold rows that the source no longer has.
    pub fn replaces_rows(self) -> bool {
        matches!(self, Self::Requested | Self::Recovery)
    }
}

/// One item of a cursor's snapshot queue. It is a stored format, with everything that it holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SnapshotEntry {
    /// Above zero, and higher than that of every earlier entry.
    pub number: u64,
    /// The transaction boundary at which it is delivered.
    pub at: LogOffset,
    /// When it was made, in seconds since 1970.
    pub timestamp: u32,
    pub body: EntryBody,
}

impl SnapshotEntry {
    /// The token that resumes at this entry.
    pub fn start(&self) -> ResumeToken {
        ResumeToken {
            snapshot_entry: self.number,
            ..ResumeToken::before(self.at)
        }
    }

    /// As [`SnapshotPlan::visit_offsets`].
    pub fn visit_offsets(&mut self, visit: &mut dyn FnMut(&mut LogOffset)) {
        visit(&mut self.at);
        if let EntryBody::BeginTable { progress, .. } | EntryBody::Rows(Chunk { progress, .. }) =
            &mut self.body
        {
            progress.iter_mut().for_each(|it| it.visit_offsets(visit));
        }
    }

    /// The token that resumes after it.
    pub fn end(&self) -> ResumeToken {
        ResumeToken {
            snapshot_entry: self.number + 1,
            ..ResumeToken::before(self.at)
        }
    }
}

/// What a [`SnapshotEntry`] holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryBody {
    Start(SnapshotStart),
    Define(Definition),
    BeginTable {
        table: TableName,
        /// Whether the consumer should delete the rows that it does not receive before the end.
        replaces_rows: bool,
        progress: Option<CopyProgress>,
    },
    Rows(Chunk),
    EndTable {
        table: TableName,
        /// False if the table was dropped, or the filter no longer passes it.
        is_complete: bool,
    },
}

/// Adds tables to the plan.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SnapshotStart {
    pub reason: SnapshotReason,
    /// In the order in which they are copied.
    pub tables: Vec<(TableName, Deferral)>,
    /// See [`SnapshotPlan::rules`].
    pub rules: Option<TableRules>,
    /// The source's `collation_server`.
    pub server_collation: String,
}

/// The statement that creates a database, table, view or routine as the source has it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub reason: SnapshotReason,
    pub kind: DefinitionKind,
    /// For a database, `table` is empty.
    pub name: TableName,
    pub text: StatementBytes,
    /// The session variables that it needs, with their values as SQL.
    pub variables: Vec<(String, String)>,
}

impl Definition {
    /// The bits of its `sql_mode` that decide how its text is read.
    pub(crate) fn quoting_modes(&self) -> u64 {
        let modes = self.variables.iter().filter(|(name, _)| name == "sql_mode");
        let bit = |mode| match mode {
            "ANSI_QUOTES" => Dialect::ANSI_QUOTES,
            "MSSQL" => Dialect::MSSQL,
            "NO_BACKSLASH_ESCAPES" => Dialect::NO_BACKSLASH_ESCAPES,
            _ => 0,
        };
        modes
            .flat_map(|(_, it)| it.split([',', '\'']))
            .map(bit)
            .sum()
    }
}

/// What a [`Definition`] creates.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DefinitionKind {
    Database,
    Table,
    Function,
    Procedure,
    View,
}

impl DefinitionKind {
    /// The keyword that follows CREATE.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Database => "DATABASE",
            Self::Table => "TABLE",
            Self::Function => "FUNCTION",
            Self::Procedure => "PROCEDURE",
            Self::View => "VIEW",
        }
    }
}

/// Some rows of one table, stored as one transaction of binlog events.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub table: TableName,
    pub row_count: u64,
    pub events: Extent,
    /// `None` for logged changes, which bring a table without a key up to the entry's position.
    pub marks: Option<ChunkMarks>,
    /// `None` for a table without a key, which is copied all at once.
    pub progress: Option<CopyProgress>,
}

/// Where a chunk's events are in the file that holds its entry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    pub checksum: u32,
}

/// Whether a chunk has the first or the last row of its table, and of the whole snapshot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkMarks {
    pub starts_table: bool,
    pub ends_table: bool,
    pub starts_snapshot: bool,
    pub ends_snapshot: bool,
}

impl ChunkMarks {
    /// The marks of a part, which may lack the first and the last row.
    pub fn limited(self, has_first: bool, has_last: bool) -> Self {
        Self {
            starts_table: self.starts_table && has_first,
            starts_snapshot: self.starts_snapshot && has_first,
            ends_table: self.ends_table && has_last,
            ends_snapshot: self.ends_snapshot && has_last,
        }
    }
}

/// Where the copy of a table with a key continues.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CopyProgress {
    /// The table's name at `followed_to`.
    pub table: TableName,
    pub key_columns: Vec<String>,
    /// Their types, collations and directions. If these change, so does the order of the rows.
    pub key_definition: String,
    pub stage: CopyStage,
    /// Rows that must be read by key: a partial image has moved them, or their patch was uncertain.
    pub pending: BTreeSet<Key>,
    /// Up to here, the log has been searched for changed keys.
    pub followed_to: LogOffset,
    /// The table's changes before this are known to be visible to SELECT.
    pub visible_to: LogOffset,
}

impl CopyProgress {
    fn visit_offsets(&mut self, visit: &mut dyn FnMut(&mut LogOffset)) {
        if let CopyStage::Starting(at) = &mut self.stage {
            visit(at);
        }
        visit(&mut self.followed_to);
        visit(&mut self.visible_to);
    }
}

/// How far the key range of a table has been read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyStage {
    /// Rows that were logged before this position may not be visible yet.
    Starting(LogOffset),
    /// With the last key that was read.
    Scanning(Option<Key>),
    Scanned,
}
