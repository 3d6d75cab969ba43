//! Parses the clauses of DDL statements, down to each column.
//!
//! The server has accepted the text, so anything that cannot change a schema is skipped, not
//! checked. Clauses that are not understood give a [`DdlError`], and the statement's tables are
//! still known.

mod alter;
mod body;
mod column;
pub mod data_type;
mod foreign_key;
mod literal;
mod table;
mod type_name;

use binlog::charset::Charset;
pub use foreign_key::{ForeignKey, ReferentialAction};
use serde::{Deserialize, Serialize};

use self::data_type::{DataType, DefaultValue};
use super::ObjectName;

/// The result of parsing or applying clauses.
pub type DdlResult<T> = Result<T, DdlError>;

/// Why a statement's effect on its table is unknown. The message completes a sentence about the
/// statement.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DdlError {
    #[error("its syntax near byte {0} is not known")]
    Syntax(usize),
    #[error("it takes its columns from a query")]
    Query,
    #[error("it failed part of the way through")]
    Failed,
    #[error("it converts to a default character set that is not known")]
    NoCharset,
    #[error("it names the column `{0}`, which the table was not known to have")]
    NoColumn(String),
    #[error("it adds the column `{0}`, which the table was known to have")]
    DuplicateColumn(String),
}

/// What follows the name in CREATE TABLE.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TableBody {
    Like(ObjectName),
    /// The clauses that turn an empty table into this one.
    Clauses(Box<Clauses>),
}

/// A statement's clauses by kind, as the server sorts them before it applies any.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Clauses {
    /// Added and redefined columns, in the order written.
    pub columns: Vec<ColumnClause>,
    pub dropped_columns: Vec<ColumnRef>,
    pub edited_columns: Vec<(ColumnRef, ColumnEdit)>,
    pub indexes: Vec<IndexClause>,
    pub dropped_indexes: Vec<String>,
    pub renamed_indexes: Vec<(String, String)>,
    pub foreign_keys: Vec<ForeignKey>,
    pub dropped_foreign_keys: Vec<String>,
    /// In lower case.
    pub engine: Option<String>,
    pub charset: Option<CharsetChoice>,
    pub collation: Option<String>,
    pub convert_to: Option<CharsetChoice>,
    pub convert_to_collation: Option<String>,
    pub comment: Option<String>,
    /// Whether system versioning is added or dropped.
    pub versioning: Option<bool>,
    /// The table that MariaDB makes out of a partition.
    pub split_off: Option<ObjectName>,
    /// The table that MariaDB turns into a partition.
    pub absorbed: Option<ObjectName>,
    /// The table that swaps its rows with a partition.
    pub exchanged: Option<ObjectName>,
    /// Each column that is given an expression, with the words in it that may name columns.
    pub inputs: Vec<(String, Vec<String>)>,
}

/// The value of a CHARACTER SET option.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CharsetChoice {
    Named(Charset),
    /// The database's for a table, and the server's for a database.
    Inherited,
}

impl CharsetChoice {
    fn of_collation(name: &Option<String>) -> Option<Self> {
        crate::schema::collation::charset_of(name.as_ref()?).map(Self::Named)
    }
}

/// An existing column.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ColumnRef {
    pub name: String,
    pub if_exists: bool,
}

/// A change that leaves the rest of a column's definition alone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ColumnEdit {
    Rename(String),
    Default(Option<DefaultValue>),
    Invisible(bool),
}

/// A column that a statement adds or redefines.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ColumnClause {
    /// What CHANGE or MODIFY redefines.
    pub replaces: Option<ColumnRef>,
    pub if_not_exists: bool,
    pub name: String,
    pub data_type: DataType,
    pub collation: Option<String>,
    /// The attribute BINARY, which chooses the character set's `_bin` collation.
    pub is_binary: bool,
    /// `None` if the statement does not say.
    pub nullable: Option<bool>,
    pub default: Option<DefaultValue>,
    pub auto_increment: bool,
    pub generated: bool,
    pub period: Option<PeriodEdge>,
    pub invisible: bool,
    pub comment: Option<String>,
    pub position: Option<ColumnPosition>,
}

/// The start or end column of a system-versioned table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeriodEdge {
    Start,
    End,
}

/// FIRST or AFTER.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ColumnPosition {
    First,
    After(String),
}

/// An index that a statement adds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IndexClause {
    /// Its name is empty if the server is to choose one.
    pub index: Index,
    pub if_not_exists: bool,
}

/// An index or key of a table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub kind: IndexKind,
    pub parts: Vec<IndexPart>,
    pub using_hash: bool,
}

/// What an index guarantees, or why it exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum IndexKind {
    Primary,
    Unique,
    Plain,
    /// Created for a foreign key, and dropped once another index can serve that.
    Foreign,
}

/// A column or expression in an index.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexPart {
    /// `None` for an expression.
    pub column: Option<String>,
    pub prefix: Option<u32>,
    /// The names in an expression.
    pub inputs: Vec<String>,
}

impl IndexPart {
    /// Its column, or those that its expression may read.
    pub fn columns(&self) -> impl Iterator<Item = &String> {
        self.column.iter().chain(&self.inputs)
    }
}

/// Parses clauses. Its methods are spread over this directory, and return `None` on failure.
struct ClauseParser<'a> {
    cursor: super::cursor::TokenCursor<'a>,
    dialect: super::Dialect,
    clauses: Clauses,
    /// MariaDB's periods, each with its two columns.
    periods: Vec<(String, Vec<IndexPart>)>,
    /// Set by a type that makes Canal report all the table's types in the server's spelling.
    respell: bool,
}
