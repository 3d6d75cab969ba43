//! Builds SQL with bound parameters. Values from the source are never part of the text.

use std::fmt::Write;

use bytes::Bytes;

use super::settings::{QualifiedName, SqlDialect};

/// MySQL gets a [`Param::Shared`] in parameters of this length. The client keeps buffers as long as
/// the longest that it has sent.
pub(super) const PIECE_LEN: usize = 64 << 10;

/// The value of a bound parameter.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Param {
    Null,
    Int(i64),
    UInt(u64),
    /// The bits of an `f64`.
    Double(u64),
    /// In microseconds, since MySQL 8 would read a string such as `76:02:03.000000` as a date.
    Time(i64),
    Bytes(Vec<u8>),
    /// A large value, which is still part of its event.
    Shared(Bytes),
}

/// `part` of `data` without a copy, if it is so large that keeping all of `data` costs little more.
pub(super) fn share(data: &Bytes, part: &[u8]) -> Option<Bytes> {
    const LEN_MIN: usize = 4 << 20;
    (part.len() >= LEN_MIN && data.as_ptr_range().contains(&part.as_ptr()))
        .then(|| data.slice_ref(part))
}

/// One column of a row image, converted for the target.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Operand {
    Absent,
    Plain(Param),
    /// An expression that builds a JSON document.
    Built(Vec<SqlPart>),
    /// An expression that edits the column's JSON document.
    Edited(Vec<SqlPart>),
    /// The empty value that MySQL stores for an invalid ENUM label, and refuses in strict mode.
    InvalidEnum(Param),
}

/// A fragment of an expression.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum SqlPart {
    Text(String),
    Param(Param),
}

/// The SQL text before and after a value.
#[derive(Debug, Clone, Default)]
pub(super) struct Affixes(pub String, pub String);

/// A statement under construction, and its parameters.
pub(super) struct Sql<'p> {
    flavor: SqlDialect,
    pub text: String,
    pub params: Vec<&'p Param>,
    /// How many values are [`Operand::InvalidEnum`].
    pub invalid_enums: u16,
    /// For an upsert, the number of rows that it is expected to update.
    pub upserts: Option<u64>,
}

impl Param {
    pub(super) fn text(text: impl Into<String>) -> Self {
        Self::Bytes(text.into().into_bytes())
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Shared(bytes) => bytes.len(),
            _ => 0,
        }
    }
}

impl Operand {
    /// Its size on the heap.
    pub(super) fn size(&self) -> usize {
        let part_size = |part: &SqlPart| match part {
            SqlPart::Text(text) => size_of::<SqlPart>() + text.len(),
            SqlPart::Param(param) => size_of::<SqlPart>() + param.size(),
        };
        match self {
            Self::Absent => 0,
            Self::Plain(param) | Self::InvalidEnum(param) => param.size(),
            Self::Built(parts) | Self::Edited(parts) => parts.iter().map(part_size).sum(),
        }
    }

    pub(crate) fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    /// Whether its row can share a statement with others.
    pub(crate) fn is_simple(&self) -> bool {
        matches!(self, Self::Absent | Self::Plain(_))
    }
}

impl Affixes {
    pub(super) fn new(before: impl Into<String>, after: impl Into<String>) -> Self {
        Self(before.into(), after.into())
    }
}

impl SqlDialect {
    pub fn quote(self, name: &str) -> String {
        match self {
            Self::MySql => format!("`{}`", name.replace('`', "``")),
            Self::Postgres => format!("\"{}\"", name.replace('"', "\"\"")),
        }
    }

    /// Truncates a name as the target does. PostgreSQL keeps 63 bytes.
    pub fn truncated(self, name: &str) -> &str {
        const POSTGRES_NAME_LEN_MAX: usize = 63;
        match self {
            Self::MySql => name,
            Self::Postgres => &name[..name.floor_char_boundary(POSTGRES_NAME_LEN_MAX)],
        }
    }

    pub(crate) fn quote_table(self, name: &QualifiedName) -> String {
        match &name.schema {
            Some(schema) => format!("{}.{}", self.quote(schema), self.quote(&name.table)),
            None => self.quote(&name.table),
        }
    }
}

impl<'p> Sql<'p> {
    pub(super) fn new(flavor: SqlDialect) -> Self {
        Self {
            flavor,
            text: String::new(),
            params: Vec::new(),
            invalid_enums: 0,
            upserts: None,
        }
    }

    /// For a text that has its placeholders.
    pub(super) fn with(
        flavor: SqlDialect,
        text: &str,
        params: impl IntoIterator<Item = &'p Param>,
    ) -> Self {
        Self {
            text: text.to_owned(),
            params: params.into_iter().collect(),
            ..Self::new(flavor)
        }
    }

    pub(super) fn put(&mut self, text: &str) -> &mut Self {
        self.text.push_str(text);
        self
    }

    pub(super) fn bind(&mut self, param: &'p Param) -> &mut Self {
        self.params.push(param);
        match (self.flavor, param) {
            (SqlDialect::MySql, Param::Shared(bytes)) => {
                let pieces = vec!["?"; bytes.len().div_ceil(PIECE_LEN)];
                _ = write!(self.text, "CONCAT({})", pieces.join(","));
            }
            (SqlDialect::MySql, _) => self.text.push('?'),
            (SqlDialect::Postgres, _) => _ = write!(self.text, "${}", self.params.len()),
        }
        self
    }

    pub(crate) fn operand(&mut self, affixes: &Affixes, operand: &'p Operand) -> &mut Self {
        self.put(&affixes.0);
        match operand {
            Operand::Absent => _ = self.put("DEFAULT"),
            Operand::Plain(param) | Operand::InvalidEnum(param) => _ = self.bind(param),
            Operand::Built(parts) | Operand::Edited(parts) => {
                for part in parts {
                    match part {
                        SqlPart::Text(text) => self.put(text),
                        SqlPart::Param(param) => self.bind(param),
                    };
                }
            }
        }
        self.put(&affixes.1)
    }

    pub(super) fn list<T>(
        &mut self,
        separator: &str,
        items: impl IntoIterator<Item = T>,
        mut put: impl FnMut(&mut Self, T),
    ) -> &mut Self {
        for (index, item) in items.into_iter().enumerate() {
            if index > 0 {
                self.put(separator);
            }
            put(self, item);
        }
        self
    }
}
