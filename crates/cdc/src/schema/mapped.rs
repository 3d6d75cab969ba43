//! Makes a schema out of a table map alone.

use binlog::charset::Charset;
use binlog::columns::{ColumnType, MappedColumn, MappedColumns};
use binlog::table::TableName;

use super::table::{ColumnSchema, DataType, Presence, TableSchema, TypeKind};
use super::{collation, fit};

/// Columns that the map does not name are called `@1`, `@2`.
pub(crate) fn table_of(name: &TableName, map: &MappedColumns) -> TableSchema {
    let columns = map.columns.iter().enumerate().map(|(index, mapped)| {
        let name = mapped
            .name
            .clone()
            .unwrap_or_else(|| format!("@{}", index + 1));
        let is_hash = map.mariadb
            && name.starts_with("DB_ROW_HASH_")
            && mapped.column_type == ColumnType::Integer { bytes: 8 };
        ColumnSchema {
            nullable: mapped.nullable,
            collation: mapped.collation.map(collation::name_of),
            presence: match mapped.visible {
                _ if is_hash => Presence::Internal,
                Some(false) => Presence::Invisible,
                _ => Presence::Visible,
            },
            ..ColumnSchema::new(name, data_type(mapped))
        }
    });
    TableSchema {
        columns: columns.collect(),
        primary_key: map.primary_key.clone(),
        ..TableSchema::new(name.clone())
    }
}

/// Whether full metadata leaves open how a column is to be read. MariaDB logs UUID and INET as
/// BINARY, and no precision for its oldest temporal encodings.
pub(crate) fn is_ambiguous(map: &MappedColumns) -> bool {
    let is_open = |column: &MappedColumn| match column.column_type {
        ColumnType::Char { max_bytes: 4 | 16 } => column.charset() == Some(Charset::Binary),
        storage => matches!(
            storage,
            ColumnType::OldTime | ColumnType::OldDatetime | ColumnType::OldTimestamp
        ),
    };
    map.mariadb && map.columns.iter().any(is_open)
}

fn data_type(column: &MappedColumn) -> DataType {
    use TypeKind::*;
    let charset = column.charset();
    let is_binary = charset == Some(Charset::Binary);
    let characters = |bytes: u16| Some(u32::from(bytes) / charset.map_or(1, Charset::width) as u32);
    let fraction = |digits: u8| Some(u32::from(digits)).filter(|&digits| digits > 0);
    let mut scale = None;
    let (kind, length) = match fit::uncompressed(column.column_type) {
        ColumnType::Integer { bytes: 1 } => (TinyInt, None),
        ColumnType::Integer { bytes: 2 } => (SmallInt, None),
        ColumnType::Integer { bytes: 3 } => (MediumInt, None),
        ColumnType::Integer { bytes: 4 } => (Int, None),
        ColumnType::Integer { .. } => (BigInt, None),
        ColumnType::Float => (Float, None),
        ColumnType::Double => (Double, None),
        ColumnType::Decimal {
            precision,
            scale: digits,
        } => {
            scale = Some(digits.into());
            (Decimal, Some(precision.into()))
        }
        ColumnType::Bit { bits } => (Bit, Some(bits.into())),
        ColumnType::Year => (Year, None),
        ColumnType::Date => (Date, None),
        ColumnType::OldTime => (Time, None),
        ColumnType::OldDatetime => (Datetime, None),
        ColumnType::OldTimestamp => (Timestamp, None),
        ColumnType::Time { digits } => (Time, fraction(digits)),
        ColumnType::Datetime { digits } => (Datetime, fraction(digits)),
        ColumnType::Timestamp { digits } => (Timestamp, fraction(digits)),
        ColumnType::Char { max_bytes } => {
            (if is_binary { Binary } else { Char }, characters(max_bytes))
        }
        ColumnType::Varchar { max_bytes } | ColumnType::CompressedVarchar { max_bytes } => (
            if is_binary { Varbinary } else { Varchar },
            characters(max_bytes),
        ),
        ColumnType::Blob { length_bytes } | ColumnType::CompressedBlob { length_bytes } => {
            let kinds = if is_binary || charset.is_none() {
                TypeKind::BLOBS
            } else {
                TypeKind::TEXTS
            };
            (kinds[usize::from(length_bytes) - 1], None)
        }
        ColumnType::Json { .. } => (Json, None),
        ColumnType::Geometry { .. } => {
            let kind = TypeKind::GEOMETRIES.get(usize::from(column.geometry.unwrap_or(0)));
            (kind.copied().unwrap_or(Geometry), None)
        }
        ColumnType::Vector { .. } => (Vector, column.dimensions),
        ColumnType::Enum { .. } => (Enum, None),
        ColumnType::Set { .. } => (Set, None),
    };
    DataType {
        length,
        scale,
        unsigned: column.unsigned == Some(true) && kind != Year,
        charset: charset.filter(|_| kind.has_charset()),
        labels: labels(column).unwrap_or_default(),
        ..DataType::plain(kind)
    }
}

/// An ENUM's or SET's members, if they are logged and can be decoded.
pub(super) fn labels(column: &MappedColumn) -> Option<Vec<String>> {
    let charset = column.charset()?;
    column
        .labels
        .as_ref()?
        .iter()
        .map(|label| decode(charset, label))
        .collect()
}

fn decode(charset: Charset, bytes: &[u8]) -> Option<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit))
            .map(Result::ok)
            .collect()
    };
    match charset {
        Charset::Ucs2 | Charset::Utf16 => utf16(u16::from_be_bytes),
        Charset::Utf16le => utf16(u16::from_le_bytes),
        Charset::Utf32 => bytes
            .as_chunks()
            .0
            .iter()
            .map(|unit| char::from_u32(u32::from_be_bytes(*unit)))
            .collect(),
        _ => charset.decode_name(bytes).map(String::from),
    }
}
