//! A table's definition.

use std::fmt::Write;

use crate::binlog::table::TableName;
use crate::sql::charset::Charset;

/// Definitions are shared and never changed, so `Arc::ptr_eq` tells that one is still the same.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    pub name: TableName,
    /// What the table was called before, for rules that must outlast a rename.
    pub former_names: Vec<TableName>,
    /// In the order of a row.
    pub columns: Vec<Column>,
    /// Indexes into `columns`, in key order; empty without a PRIMARY KEY.
    pub primary_key: Vec<usize>,
    pub unique_keys: Vec<UniqueKey>,
    /// The default for new columns, if known.
    pub charset: Option<Charset>,
    pub comment: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UniqueKey {
    pub name: String,
    /// Indexes into [`Table::columns`], in key order.
    pub columns: Vec<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    /// What the column was called before, for rules that must outlast a rename.
    pub former_names: Vec<String>,
    pub data_type: DataType,
    pub nullable: bool,
    pub default: Option<DefaultValue>,
    pub auto_increment: bool,
    /// Computed by the server, so a copy of the table refuses a value for it.
    pub generated: bool,
    pub comment: Option<String>,
    pub presence: Presence,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Visible,
    /// Left out of `SELECT *`.
    Invisible,
    /// `row_start` and `row_end`, which MariaDB adds to a system-versioned table. Invisible.
    Period,
    /// The hash behind a long unique key in MariaDB. It is in the rows, but no query can read it,
    /// so it is not for delivery.
    Internal,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DefaultValue {
    Null,
    /// A string without its quotes, or a number as written; TRUE is `1`.
    Literal(String),
    /// A hexadecimal or bit literal, big-endian.
    Bytes(Vec<u8>),
    /// CURRENT_TIMESTAMP or a synonym.
    Now,
    Expression,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DataType {
    pub kind: TypeKind,
    /// The type's name as its author wrote it: `INT`, `boolean`, `DOUBLE PRECISION`.
    pub spelling: String,
    /// The first number in brackets, if written: a width, a precision, a length in characters, or
    /// the digits of a fraction of a second.
    pub length: Option<u32>,
    pub scale: Option<u32>,
    pub unsigned: bool,
    pub zerofill: bool,
    /// Only on the kinds that [hold text](TypeKind::has_charset), where `None` means that neither
    /// the log nor the source has told it. It is `binary` on `CHAR(3) CHARACTER SET binary`, which
    /// keeps its kind.
    pub charset: Option<Charset>,
    /// An ENUM's or SET's members.
    pub labels: Vec<String>,
}

/// A type with its synonyms resolved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[rustfmt::skip]
pub enum TypeKind {
    TinyInt, SmallInt, MediumInt, Int, BigInt, Decimal, Float, Double, Bit,
    Date, Time, Datetime, Timestamp, Year,
    Char, Varchar, TinyText, Text, MediumText, LongText, Enum, Set,
    Binary, Varbinary, TinyBlob, Blob, MediumBlob, LongBlob,
    /// MySQL's. MariaDB's JSON is a `LongText` spelled `JSON`.
    Json,
    Geometry, Point, LineString, Polygon, MultiPoint, MultiLineString, MultiPolygon,
    GeometryCollection,
    Vector, Uuid, Inet4, Inet6,
}

impl TypeKind {
    /// As the server spells it.
    #[rustfmt::skip]
    pub fn name(self) -> &'static str {
        match self {
            Self::TinyInt => "tinyint", Self::SmallInt => "smallint",
            Self::MediumInt => "mediumint", Self::Int => "int", Self::BigInt => "bigint",
            Self::Decimal => "decimal", Self::Float => "float", Self::Double => "double",
            Self::Bit => "bit", Self::Date => "date", Self::Time => "time",
            Self::Datetime => "datetime", Self::Timestamp => "timestamp", Self::Year => "year",
            Self::Char => "char", Self::Varchar => "varchar", Self::TinyText => "tinytext",
            Self::Text => "text", Self::MediumText => "mediumtext", Self::LongText => "longtext",
            Self::Enum => "enum", Self::Set => "set", Self::Binary => "binary",
            Self::Varbinary => "varbinary", Self::TinyBlob => "tinyblob", Self::Blob => "blob",
            Self::MediumBlob => "mediumblob", Self::LongBlob => "longblob", Self::Json => "json",
            Self::Geometry => "geometry", Self::Point => "point", Self::LineString => "linestring",
            Self::Polygon => "polygon", Self::MultiPoint => "multipoint",
            Self::MultiLineString => "multilinestring", Self::MultiPolygon => "multipolygon",
            Self::GeometryCollection => "geometrycollection", Self::Vector => "vector",
            Self::Uuid => "uuid", Self::Inet4 => "inet4", Self::Inet6 => "inet6",
        }
    }

    pub fn has_charset(self) -> bool {
        use TypeKind::*;
        matches!(
            self,
            Char | Varchar | TinyText | Text | MediumText | LongText | Enum | Set
        )
    }
}

impl DataType {
    /// The type under the server's name for it, with nothing in brackets.
    pub fn plain(kind: TypeKind) -> Self {
        Self {
            kind,
            spelling: kind.name().to_owned(),
            length: None,
            scale: None,
            unsigned: false,
            zerofill: false,
            charset: None,
            labels: Vec::new(),
        }
    }

    /// Canal's `mysqlType`: `INT(6) unsigned zerofill`, `ENUM('new','it''s')`.
    pub fn mysql_type(&self) -> String {
        let mut text = self.spelling.clone();
        match (self.length, self.scale) {
            _ if !self.labels.is_empty() => {
                let quoted = self
                    .labels
                    .iter()
                    .map(|label| format!("'{}'", label.replace('\'', "''")));
                _ = write!(text, "({})", quoted.collect::<Vec<_>>().join(","));
            }
            (Some(length), Some(scale)) => _ = write!(text, "({length},{scale})"),
            (Some(length), None) => _ = write!(text, "({length})"),
            (None, _) => {}
        }
        if self.unsigned {
            text.push_str(" unsigned");
        }
        if self.zerofill {
            text.push_str(" zerofill");
        }
        text
    }
}

impl Column {
    /// A visible, nullable column with nothing else declared.
    pub fn new(name: String, data_type: DataType) -> Self {
        Self {
            name,
            former_names: Vec::new(),
            data_type,
            nullable: true,
            default: None,
            auto_increment: false,
            generated: false,
            comment: None,
            presence: Presence::Visible,
        }
    }
}
