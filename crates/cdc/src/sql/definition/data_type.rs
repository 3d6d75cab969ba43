//! A column's type and default.

use std::fmt::Write;

use binlog::charset::Charset;
use serde::{Deserialize, Serialize};

/// A column's DEFAULT.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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

/// A column's type as declared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Set only for kinds that [hold text](TypeKind::has_charset), where `None` means unknown. It
    /// is `binary` for `CHAR(3) CHARACTER SET binary`, which keeps its kind.
    pub charset: Option<Charset>,
    /// An ENUM's or SET's members.
    pub labels: Vec<String>,
    /// The members that were written as bytes, with their indexes. They are decoded once `charset`
    /// is known.
    pub raw_labels: Vec<(usize, Vec<u8>)>,
}

/// A type with its synonyms resolved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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
    pub(crate) const TEXTS: [Self; 4] =
        [Self::TinyText, Self::Text, Self::MediumText, Self::LongText];
    pub const BLOBS: [Self; 4] = [Self::TinyBlob, Self::Blob, Self::MediumBlob, Self::LongBlob];
    /// In the order of their numbers in WKB.
    pub const GEOMETRIES: [Self; 8] = [
        Self::Geometry,
        Self::Point,
        Self::LineString,
        Self::Polygon,
        Self::MultiPoint,
        Self::MultiLineString,
        Self::MultiPolygon,
        Self::GeometryCollection,
    ];

    /// Whether it is the lower-case [`TypeKind::name`] of a type.
    pub fn is_name(name: &str) -> bool {
        use TypeKind::*;
        let others = [
            TinyInt, SmallInt, MediumInt, Int, BigInt, Decimal, Float, Double, Bit, Date, Time,
            Datetime, Timestamp, Year, Char, Varchar, Enum, Set, Binary, Varbinary, Json, Vector,
            Uuid, Inet4, Inet6,
        ];
        let mut all = (others.into_iter().chain(Self::TEXTS))
            .chain(Self::BLOBS)
            .chain(Self::GEOMETRIES);
        all.any(|it| it.name() == name)
    }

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

    /// The size of the length that precedes a TEXT or BLOB value.
    pub fn length_bytes(self) -> Option<u8> {
        let rank = |kinds: [Self; 4]| kinds.iter().position(|kind| *kind == self);
        rank(Self::TEXTS)
            .or(rank(Self::BLOBS))
            .map(|rank| rank as u8 + 1)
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
            raw_labels: Vec::new(),
        }
    }

    pub(crate) fn is_spelled_boolean(&self) -> bool {
        (["bool", "boolean"].iter()).any(|name| self.spelling.eq_ignore_ascii_case(name))
    }

    /// Changes the kind, and with it the spelling.
    pub fn convert_to(&mut self, kind: TypeKind) {
        if kind != self.kind {
            self.kind = kind;
            self.spelling = kind.name().to_owned();
        }
    }

    /// Canal's `mysqlType`: `INT(6) unsigned zerofill`, `ENUM('new','it''s')`.
    pub(crate) fn mysql_type(&self) -> String {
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
