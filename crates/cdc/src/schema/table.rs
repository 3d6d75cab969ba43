//! A table's schema.

use binlog::charset::Charset;
use binlog::table::TableName;
use serde::{Deserialize, Serialize};

pub use crate::sql::definition::data_type::{DataType, DefaultValue, TypeKind};
use crate::sql::definition::{ForeignKey, Index, IndexKind, IndexPart, PeriodEdge};

/// One version of a table's columns, keys and options.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSchema {
    /// Not serialized, so that tables which differ only in name share their packed form.
    #[serde(skip)]
    pub name: TableName,
    /// What the table was called before, and the tables that it was copied from or has swapped rows
    /// with. Their column rules apply to it.
    pub former_names: Vec<TableName>,
    /// Whether CREATE TABLE ... SELECT filled it, from tables that the log does not name.
    pub is_from_query: bool,
    /// In the order of a row.
    pub columns: Vec<ColumnSchema>,
    /// Indexes into `columns`, in key order; empty without a PRIMARY KEY.
    pub primary_key: Vec<usize>,
    /// Every index, since the name that a server gives a new one depends on the others.
    pub indexes: Vec<Index>,
    pub foreign_keys: Vec<ForeignKey>,
    /// In lower case, if a statement has named it.
    pub engine: Option<String>,
    /// The default for new columns, if known.
    pub charset: Option<Charset>,
    pub collation: Option<String>,
    pub comment: Option<String>,
}

/// One column of a [`TableSchema`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnSchema {
    pub name: String,
    /// What the column was called before, for rules that must outlast a rename.
    pub former_names: Vec<String>,
    pub data_type: DataType,
    /// Of a column that holds text, if it is known.
    pub collation: Option<String>,
    pub nullable: bool,
    pub default: Option<DefaultValue>,
    pub auto_increment: bool,
    /// Computed by the server, so a copy of the table rejects a value for it.
    pub generated: bool,
    /// The columns that its values are or were computed from, by its expression or its default.
    /// `None` if an older binrelay has stored the schema without them.
    pub inputs: Option<Vec<String>>,
    /// Whether it is the declared start or end of a system-versioned row's life.
    pub period: Option<PeriodEdge>,
    pub comment: Option<String>,
    pub presence: Presence,
}

/// Where a column can be seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Visible,
    /// Omitted from `SELECT *`.
    Invisible,
    /// `row_start` and `row_end`, which MariaDB adds to a system-versioned table. Invisible.
    Period,
    /// The hash behind a long unique key in MariaDB. It is in the rows, but no query can read it,
    /// so it is not for delivery.
    Internal,
}

impl ColumnSchema {
    /// False for the columns that a server maintains for its own use.
    pub fn holds_data(&self) -> bool {
        matches!(self.presence, Presence::Visible | Presence::Invisible) && self.period.is_none()
    }

    /// A visible, nullable column with nothing else declared.
    pub fn new(name: String, data_type: DataType) -> Self {
        Self {
            name,
            former_names: Vec::new(),
            data_type,
            collation: None,
            nullable: true,
            default: None,
            auto_increment: false,
            generated: false,
            inputs: Some(Vec::new()),
            period: None,
            comment: None,
            presence: Presence::Visible,
        }
    }
}

impl TableSchema {
    /// A table with no columns yet.
    pub fn new(name: TableName) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }

    /// Column names ignore case.
    pub fn position_of(&self, column: &str) -> Option<usize> {
        self.columns
            .iter()
            .position(|it| same_name(&it.name, column))
    }

    /// The key that a server uses in place of a missing primary key: a unique index on NOT NULL
    /// columns. `None` if there are several, since a partial image could hold any of them.
    pub fn unique_key(&self) -> Option<Vec<usize>> {
        let required = |part: &IndexPart| {
            let position = self.position_of(part.column.as_ref()?)?;
            (!self.columns[position].nullable).then_some(position)
        };
        let unique = self
            .indexes
            .iter()
            .filter(|it| it.kind == IndexKind::Unique);
        let mut keys = unique.filter_map(|it| it.parts.iter().map(required).collect());
        let key: Vec<_> = keys.next().filter(|_| keys.next().is_none())?;
        (!key.iter().any(|&it| self.columns[it].generated)).then_some(key)
    }

    /// Whether it is a MariaDB sequence, which logs an insert each time that it moves.
    pub fn is_sequence(&self) -> bool {
        self.columns.len() == 8 && self.columns[0].name == "next_not_cached_value"
    }

    /// Whether a column holds text in a character set that is not known.
    pub(crate) fn lacks_a_charset(&self) -> bool {
        (self.columns.iter())
            .any(|it| it.data_type.kind.has_charset() && it.data_type.charset.is_none())
    }
}

pub(super) fn same_name(left: &str, right: &str) -> bool {
    if left.is_ascii() && right.is_ascii() {
        return left.eq_ignore_ascii_case(right);
    }
    folded(left) == folded(right)
}

/// Converts to lower case as the server does: one character at a time, without context.
pub(super) fn folded(name: &str) -> String {
    name.chars()
        .filter_map(|it| it.to_lowercase().next())
        .collect()
}
