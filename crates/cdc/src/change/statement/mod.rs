//! Changes that are SQL text.

mod builder;
mod replay;
mod variable;

use std::sync::Arc;

use binlog::rows::Operation;
use binlog::table::TableName;

pub(super) use self::builder::{StatementBuilder, StatementContext};
pub use self::replay::ReplayContext;
pub(super) use self::variable::variable;
use super::rules::{ChangeRules, Skip};
use crate::schema::Effect;
use crate::schema::table::TableSchema;
use crate::sql::Dialect;

/// A change that is SQL text.
#[derive(Debug, Clone)]
pub struct StatementChange {
    pub role: StatementRole,
    pub event_type: CanalEventType,
    /// In UTF-8, and without the tables of a list that the filter excludes.
    pub sql: String,
    /// With `table`, the name that Canal reports: the first table, by its new name. Either may be
    /// empty.
    pub database: String,
    pub table: String,
    pub default_database: String,
    /// How `sql` must be read.
    pub dialect: Dialect,
    /// What it does to each table that passes.
    pub tables: Vec<AffectedTable>,
    /// Whether passwords have been removed from `sql`.
    pub is_redacted: bool,
    /// Only for a mirror.
    pub replay: Option<ReplayContext>,
}

/// What a [`StatementChange`] is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StatementRole {
    /// Creates, alters, renames or drops a table.
    Table,
    Index,
    Database,
    /// Other DDL: TRUNCATE, views, triggers, routines, accounts, maintenance.
    Other,
    /// DML that was logged as a statement.
    Data,
    /// The SQL of the rows that follow, or a variable of the statement that follows.
    Comment,
    /// Follows the COMMIT of an XA transaction that had two phases.
    XaCommit,
}

/// What a DDL statement does to one table.
#[derive(Debug, Clone)]
pub struct AffectedTable {
    /// The name after the statement.
    pub name: TableName,
    pub effect: Effect,
    /// For a RENAME or DROP of a list of tables, a statement that covers this table alone.
    pub sql: Option<String>,
    /// The schema after the statement, without excluded columns. `None` if the table is dropped or
    /// unknown.
    pub schema: Option<Arc<TableSchema>>,
}

/// Canal's kinds of change, with their numbers in its protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CanalEventType {
    Insert = 1,
    Update = 2,
    Delete = 3,
    Create = 4,
    Alter = 5,
    Erase = 6,
    Query = 7,
    Truncate = 8,
    Rename = 9,
    CreateIndex = 10,
    DropIndex = 11,
    XaCommit = 13,
}

impl CanalEventType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "INSERT",
            Self::Update => "UPDATE",
            Self::Delete => "DELETE",
            Self::Create => "CREATE",
            Self::Alter => "ALTER",
            Self::Erase => "ERASE",
            Self::Query => "QUERY",
            Self::Truncate => "TRUNCATE",
            Self::Rename => "RENAME",
            Self::CreateIndex => "CINDEX",
            Self::DropIndex => "DINDEX",
            Self::XaCommit => "XACOMMIT",
        }
    }

    #[inline]
    pub(super) fn skipped_by(self) -> Option<Skip> {
        match self {
            Self::Insert => Some(Skip::Insert),
            Self::Update => Some(Skip::Update),
            Self::Delete => Some(Skip::Delete),
            Self::XaCommit => Some(Skip::Transaction),
            _ => None,
        }
    }
}

impl From<Operation> for CanalEventType {
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::Insert => Self::Insert,
            Operation::Update => Self::Update,
            Operation::Delete => Self::Delete,
        }
    }
}

impl StatementChange {
    /// Its `database` and `table`, in the statement's own letter case.
    pub fn table_name(&self) -> TableName {
        TableName {
            database: self.database.clone(),
            table: self.table.clone(),
        }
    }

    pub(super) fn new(role: StatementRole, event_type: CanalEventType, sql: String) -> Self {
        Self {
            role,
            event_type,
            sql,
            database: String::new(),
            table: String::new(),
            default_database: String::new(),
            dialect: Dialect::default(),
            tables: Vec::new(),
            is_redacted: false,
            replay: None,
        }
    }

    pub fn is_ddl(&self) -> bool {
        matches!(
            self.role,
            StatementRole::Table
                | StatementRole::Index
                | StatementRole::Database
                | StatementRole::Other
        )
    }

    /// The text without leading comments, except versioned ones.
    pub fn bare_sql(&self) -> &str {
        let mut rest = self.sql.trim();
        loop {
            let end = match rest.as_bytes() {
                [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] => return rest,
                [b'/', b'*', ..] => "*/",
                [b'#', ..] | [b'-', b'-', ..] => "\n",
                _ => return rest,
            };
            rest = rest[1..]
                .split_once(end)
                .map_or("", |(_, after)| after.trim_start());
        }
    }

    pub(super) fn is_skipped(&self, rules: &ChangeRules) -> bool {
        if self.is_ddl() {
            rules.skips(Skip::Ddl) || rules.skip_ddl.iter().any(|it| it.matches(self.bare_sql()))
        } else {
            self.event_type
                .skipped_by()
                .is_some_and(|skip| rules.skips(skip))
        }
    }
}

/// The error for statement-format DML that stops a stream. It quotes none of the text.
pub(super) fn needs_rows(statement: &StatementChange, obstacle: &str) -> String {
    let subject = match &*statement.table {
        "" => String::new(),
        table => format!(" to {}.{table}", statement.database),
    };
    format!(
        "a change{subject} was logged as a statement, and {obstacle}; \
         set binlog_format=ROW on the source, then start after this transaction"
    )
}
