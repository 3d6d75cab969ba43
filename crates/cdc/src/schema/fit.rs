//! Checks a schema against a table map.

use binlog::charset::Charset;
use binlog::columns::{ColumnType, MappedColumn, MappedColumns};

use super::table::{ColumnSchema, DataType, Presence, TableSchema, TypeKind};
use super::{collation, define, indexes};

/// The schema with what the map adds to it. An error says how the two differ.
pub(crate) fn fitted(
    table: &TableSchema,
    map: &MappedColumns,
    default_charset: Option<Charset>,
) -> Result<TableSchema, String> {
    let mut table = table.clone();
    let (defined, logged) = (table.columns.len(), map.columns.len());
    let hashes_max = if map.mariadb {
        indexes::hash_columns_max(&table)
    } else {
        0
    };
    if !(defined..=defined + hashes_max).contains(&logged) {
        return Err(format!(
            "its rows have {logged} columns and its schema has {defined}"
        ));
    }
    table
        .columns
        .extend((1..=logged - defined).map(hash_column));
    for (index, (column, mapped)) in table.columns.iter_mut().zip(&map.columns).enumerate() {
        if !fit_column(column, mapped, default_charset) {
            return Err(format!(
                "column {} of its rows does not fit `{}` {}",
                index + 1,
                column.name,
                column.data_type.mysql_type()
            ));
        }
    }
    Ok(table)
}

fn hash_column(number: usize) -> ColumnSchema {
    ColumnSchema {
        generated: true,
        presence: Presence::Internal,
        ..ColumnSchema::new(
            format!("DB_ROW_HASH_{number}"),
            DataType::plain(TypeKind::BigInt),
        )
    }
}

fn fit_column(
    column: &mut ColumnSchema,
    mapped: &MappedColumn,
    default_charset: Option<Charset>,
) -> bool {
    column.nullable = mapped.nullable;
    if column.presence == Presence::Internal {
        return mapped.column_type == ColumnType::Integer { bytes: 8 };
    }
    let data_type = &mut column.data_type;
    if data_type.kind.has_charset() {
        let logged = mapped.charset();
        // The size of TEXT(n), and of a converted TEXT, depends on the character set.
        if data_type.charset.is_none()
            && data_type.kind.length_bytes().is_some()
            && let ColumnType::Blob { length_bytes } | ColumnType::CompressedBlob { length_bytes } =
                mapped.column_type
        {
            data_type.kind = TypeKind::TEXTS[usize::from(length_bytes) - 1];
        }
        data_type.charset = logged.or(data_type.charset).or(default_charset);
        define::decode_raw_labels(data_type);
        column.collation = (mapped.collation.map(collation::name_of)).or(column.collation.take());
    } else if mapped
        .collation
        .is_some_and(|id| Charset::from_collation(id) != Some(Charset::Binary))
    {
        return false;
    }
    let is_signed_alike = data_type.kind == TypeKind::Year
        || mapped.unsigned.is_none_or(|it| it == data_type.unsigned);
    is_signed_alike && is_stored_as(data_type, mapped.column_type)
}

fn is_stored_as(data_type: &DataType, storage: ColumnType) -> bool {
    let Some(expected) = storage_of(data_type) else {
        // Without its character set, only the length in characters is known.
        let length = u64::from(data_type.length.unwrap_or(1));
        let holds = |bytes: u16| (1..=4).any(|width| length * width == u64::from(bytes));
        return match (data_type.kind, uncompressed(storage)) {
            (TypeKind::Char, ColumnType::Char { max_bytes })
            | (TypeKind::Varchar, ColumnType::Varchar { max_bytes }) => holds(max_bytes),
            _ => false,
        };
    };
    match (expected, uncompressed(storage)) {
        (ColumnType::Time { .. }, ColumnType::OldTime)
        | (ColumnType::Datetime { .. }, ColumnType::OldDatetime)
        | (ColumnType::Timestamp { .. }, ColumnType::OldTimestamp)
        | (ColumnType::Json { .. }, ColumnType::Json { .. })
        | (ColumnType::Geometry { .. }, ColumnType::Geometry { .. })
        | (ColumnType::Vector { .. }, ColumnType::Vector { .. }) => true,
        // MariaDB keeps a vector as a string of floats.
        (ColumnType::Vector { .. }, ColumnType::Varchar { max_bytes }) => {
            data_type.length == Some(u32::from(max_bytes) / 4)
        }
        (expected, actual) => expected == actual,
    }
}

pub(crate) fn uncompressed(storage: ColumnType) -> ColumnType {
    match storage {
        ColumnType::CompressedVarchar { max_bytes } => ColumnType::Varchar {
            max_bytes: max_bytes.saturating_sub(1),
        },
        ColumnType::CompressedBlob { length_bytes } => ColumnType::Blob { length_bytes },
        other => other,
    }
}

/// How a current server stores the type, unless that depends on an unknown character set.
pub(crate) fn storage_of(data_type: &DataType) -> Option<ColumnType> {
    use TypeKind::*;
    let length = |default| u8::try_from(data_type.length.unwrap_or(default)).ok();
    let max_bytes = || {
        let width = if data_type.kind.has_charset() {
            data_type.charset?.width()
        } else {
            1
        };
        u16::try_from(u64::from(data_type.length.unwrap_or(1)) * width).ok()
    };
    let labels = data_type.labels.len();
    Some(match data_type.kind {
        TinyInt => ColumnType::Integer { bytes: 1 },
        SmallInt => ColumnType::Integer { bytes: 2 },
        MediumInt => ColumnType::Integer { bytes: 3 },
        Int => ColumnType::Integer { bytes: 4 },
        BigInt => ColumnType::Integer { bytes: 8 },
        Float => ColumnType::Float,
        Double => ColumnType::Double,
        Decimal => ColumnType::Decimal {
            precision: length(0).map(|digits| if digits == 0 { 10 } else { digits })?,
            scale: data_type.scale.unwrap_or(0).try_into().ok()?,
        },
        Bit => ColumnType::Bit {
            bits: length(1)?.max(1),
        },
        Year => ColumnType::Year,
        Date => ColumnType::Date,
        Time => ColumnType::Time { digits: length(0)? },
        Datetime => ColumnType::Datetime { digits: length(0)? },
        Timestamp => ColumnType::Timestamp { digits: length(0)? },
        Char | Binary => ColumnType::Char {
            max_bytes: max_bytes()?,
        },
        Varchar | Varbinary => ColumnType::Varchar {
            max_bytes: max_bytes()?,
        },
        Uuid | Inet6 => ColumnType::Char { max_bytes: 16 },
        Inet4 => ColumnType::Char { max_bytes: 4 },
        Enum => ColumnType::Enum {
            bytes: if labels < 256 { 1 } else { 2 },
        },
        Set => ColumnType::Set {
            bytes: if labels > 32 {
                8
            } else {
                labels.div_ceil(8) as u8
            },
        },
        Json => ColumnType::Json { length_bytes: 4 },
        Vector => ColumnType::Vector { length_bytes: 4 },
        kind => match kind.length_bytes() {
            Some(length_bytes) => ColumnType::Blob { length_bytes },
            None => ColumnType::Geometry { length_bytes: 4 },
        },
    })
}
