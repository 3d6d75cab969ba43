//! Decides which column changes in an ALTER TABLE also change stored values.

use std::sync::Arc;

use binlog::charset::Charset;
use cdc::schema::table::{ColumnSchema, DataType, Presence, TableSchema, TypeKind};
use cdc::sql::definition::{Clauses, ColumnEdit, IndexKind};
use cdc::sql::{self, Dialect};

use super::DriftKind;

/// In strict mode an ALTER fails if a value does not fit. Otherwise it truncates the value.
pub(crate) fn is_strict(dialect: Dialect) -> bool {
    const STRICT_TRANS_OR_ALL_TABLES: u64 = 0b11 << 21;
    dialect.sql_mode & STRICT_TRANS_OR_ALL_TABLES != 0
}

/// The clauses of an ALTER TABLE, if the parser understands them.
pub(super) fn clauses(text: &[u8], database: &str, dialect: Dialect) -> Option<Clauses> {
    sql::parse_schema_change(text, database, dialect)?
        .alter_clauses()
        .ok()
}

/// `tables` has the schemas before and after the ALTER, if both are known.
pub(crate) fn of_alter(
    clauses: Option<Clauses>,
    tables: Option<(Arc<TableSchema>, Arc<TableSchema>)>,
    is_strict: bool,
) -> Vec<DriftKind> {
    let Some(clauses) = clauses else {
        return vec![DriftKind::Unknown];
    };
    let Some((old, new)) = tables else {
        let adds_key = (clauses.indexes.iter()).any(|it| it.index.kind == IndexKind::Primary);
        let touches_values =
            !clauses.columns.is_empty() || clauses.convert_to.is_some() || (adds_key && !is_strict);
        return Vec::from_iter(touches_values.then_some(DriftKind::Unknown));
    };
    let classify_column = |column: &ColumnSchema| {
        let Some((index, keeps_values)) = origin(&clauses, &old, column, is_strict) else {
            return Some(DriftKind::ColumnAdded(column.clone().into()));
        };
        // The target still has the values of the column that previously had this name.
        let takes_a_name = old.position_of(&column.name).is_some_and(|it| it != index);
        (takes_a_name || !keeps_values).then(|| DriftKind::ColumnConverted(column.clone().into()))
    };
    data_columns(&new).filter_map(classify_column).collect()
}

/// The index that `column` had in `old`, and whether it keeps its values. `None` for a new column.
pub(super) fn origin(
    clauses: &Clauses,
    old: &TableSchema,
    column: &ColumnSchema,
    is_strict: bool,
) -> Option<(usize, bool)> {
    let is_it = |name: &String| name.to_lowercase() == column.name.to_lowercase();
    let clause = clauses.columns.iter().find(|it| is_it(&it.name));
    let renamed = (clauses.edited_columns.iter())
        .find(|(_, touch)| matches!(touch, ColumnEdit::Rename(name) if is_it(name)));
    let was = match (clause, renamed) {
        (Some(clause), _) if clause.replaces.is_none() && !clause.if_not_exists => return None,
        (Some(clause), _) => clause.replaces.as_ref().map_or(&column.name, |it| &it.name),
        (None, Some((target, _))) => &target.name,
        (None, None) => &column.name,
    };
    let index = old.position_of(was)?;
    let is_recomputed = column.generated && clause.is_some_and(|it| it.replaces.is_some());
    Some((
        index,
        !is_recomputed && has_same_values(&old.columns[index], column, is_strict),
    ))
}

/// Compares a table with its replacement from an online schema change. Those tools copy with INSERT
/// IGNORE, which is not strict.
pub(crate) fn of_swap(old: &TableSchema, new: &TableSchema) -> Vec<DriftKind> {
    let classify_column = |column: &ColumnSchema| {
        let mut names = [&column.name].into_iter().chain(column.former_names.last());
        match names.find_map(|name| old.position_of(name)) {
            None => Some(DriftKind::ColumnAdded(column.clone().into())),
            Some(index) if has_same_values(&old.columns[index], column, false) => None,
            Some(_) => Some(DriftKind::ColumnConverted(column.clone().into())),
        }
    };
    data_columns(new).filter_map(classify_column).collect()
}

fn data_columns(table: &TableSchema) -> impl Iterator<Item = &ColumnSchema> {
    (table.columns.iter())
        .filter(|it| matches!(it.presence, Presence::Visible | Presence::Invisible))
}

/// Whether changing the column from `old` to `new` is guaranteed to preserve every value.
pub(crate) fn has_same_values(old: &ColumnSchema, new: &ColumnSchema, is_strict: bool) -> bool {
    // Even in strict mode, TIMESTAMP replaces NULL, and AUTO_INCREMENT replaces NULL and zero.
    let fills_nulls = !is_strict || new.data_type.kind == TypeKind::Timestamp;
    (!old.nullable || new.nullable || !fills_nulls)
        && (old.auto_increment || !new.auto_increment)
        && holds_all(&old.data_type, &new.data_type, is_strict)
}

fn holds_all(old: &DataType, new: &DataType, is_strict: bool) -> bool {
    use TypeKind::*;
    let keeps_sign = old.unsigned || !new.unsigned || is_strict;
    let (length, scale) = (
        |it: &DataType| it.length.unwrap_or(0),
        |it: &DataType| it.scale.unwrap_or(0),
    );
    let whole_digits = |it: &DataType| it.length.unwrap_or(10).saturating_sub(scale(it));
    if let Some((from, to)) = integer_bits(old).zip(integer_bits(new)) {
        return is_strict || (keeps_sign && to >= from);
    }
    if let Some((from, to)) = capacity(old).zip(capacity(new)) {
        let is_binary =
            |it: &DataType| !it.kind.has_charset() || it.charset == Some(Charset::Binary);
        let is_padded = |it: &DataType| matches!(it.kind, Char | Binary);
        // BINARY pads with zeros, and CHAR drops trailing spaces.
        let keeps_padding = !is_padded(new) || (is_padded(old) && (!is_binary(new) || from == to));
        return is_binary(old) == is_binary(new)
            && keeps_padding
            && (is_strict || (to >= from && holds_characters(old, new)));
    }
    match (old.kind, new.kind) {
        (Decimal, Decimal) => {
            scale(new) >= scale(old)
                && (is_strict || (keeps_sign && whole_digits(new) >= whole_digits(old)))
        }
        (_, Decimal) if integer_bits(old).is_some() => {
            is_strict || (keeps_sign && whole_digits(new) >= 20)
        }
        (Float, Float) | (Double, Double) => {
            keeps_sign
                && (new.scale.is_none() || (old.length, old.scale) == (new.length, new.scale))
        }
        (Time, Time) | (Datetime, Datetime) | (Timestamp, Timestamp) => length(new) >= length(old),
        (Bit, Bit) => is_strict || length(new).max(1) >= length(old),
        (Enum, Enum) => is_strict || old.labels.iter().all(|it| new.labels.contains(it)),
        // A SET value lists its members in declaration order.
        (Set, Set) => {
            let mut rest = new.labels.iter();
            let kept = old
                .labels
                .iter()
                .filter(|it| !is_strict || new.labels.contains(it));
            kept.into_iter().all(|label| rest.any(|it| it == label))
        }
        (Enum | Set, Varchar | TinyText | Text | MediumText | LongText) => is_strict,
        (from, Geometry) => TypeKind::GEOMETRIES.contains(&from),
        (from, to) => from == to,
    }
}

/// The number of value bits, excluding the sign bit.
fn integer_bits(data_type: &DataType) -> Option<u32> {
    let bits = match data_type.kind {
        TypeKind::TinyInt => 8,
        TypeKind::SmallInt => 16,
        TypeKind::MediumInt => 24,
        TypeKind::Int => 32,
        TypeKind::BigInt => 64,
        _ => return None,
    };
    Some(bits - u32::from(!data_type.unsigned))
}

/// How many characters of maximum width a string type can hold.
fn capacity(data_type: &DataType) -> Option<u64> {
    use TypeKind::{Binary, Char, Varbinary, Varchar};
    match (data_type.kind, data_type.kind.length_bytes()) {
        (Char | Varchar | Binary | Varbinary, _) => Some(data_type.length.unwrap_or(1).into()),
        (_, Some(bytes)) => {
            Some(((1 << (8 * bytes)) - 1) / data_type.charset.map_or(1, Charset::width))
        }
        _ => None,
    }
}

fn holds_characters(old: &DataType, new: &DataType) -> bool {
    let is_unknown = old.charset.is_none() || new.charset.is_none();
    is_unknown || old.charset == new.charset || new.charset == Some(Charset::Utf8mb4)
}
