//! The columns that a mapping adds to the source's: `add_columns`, and the mark of a deleted row.
//!
//! They are appended to the table's layout and to each row, so a sink writes them like any other.

use binlog::charset::Charset;
use binlog::rows::{Cell, Operation, RowBlock};
use binlog::table::TableName;
use binlog::value::ColumnCodec;
use binlog::value::temporal::TemporalEncoding;
use cdc::change::layout::TableLayout;
use cdc::change::statement::CanalEventType;
use cdc::change::{Change, Rows};
use cdc::schema::table::{ColumnSchema, DataType, TypeKind};
use jiff::Timestamp;

use super::mapping::TargetName;

const COMMIT_TIME: &str = "{commit_time}";
const OPERATION: &str = "{operation}";

/// A column that the source does not have.
#[derive(Debug, Clone)]
pub struct AddedColumn {
    pub schema: ColumnSchema,
    pub(crate) value: AddedValue,
}

#[derive(Debug, Clone)]
pub(crate) enum AddedValue {
    /// The same for all rows of a source table.
    Constant(TargetName),
    Operation,
    CommitTime,
    /// 1 for a deleted row, and 0 for any other.
    IsDeleted,
}

impl AddedColumn {
    pub fn parse(name: &str, template: &str) -> Result<Self, String> {
        let value = match template {
            COMMIT_TIME => AddedValue::CommitTime,
            OPERATION => AddedValue::Operation,
            _ => AddedValue::Constant(TargetName::parse(template).map_err(|_| {
                format!(
                    "{template:?} is not a value; write \"{COMMIT_TIME}\", \"{OPERATION}\", or a \
                     text in which {{database}} and {{table}} may stand for the source's"
                )
            })?),
        };
        Ok(Self::new(name, value))
    }

    pub fn deletion_mark(name: &str) -> Self {
        Self::new(name, AddedValue::IsDeleted)
    }

    fn new(name: &str, value: AddedValue) -> Self {
        let data_type = match value {
            AddedValue::CommitTime => DataType::plain(TypeKind::Timestamp),
            AddedValue::IsDeleted => DataType::plain(TypeKind::TinyInt),
            AddedValue::Constant(_) | AddedValue::Operation => DataType {
                length: Some(255),
                charset: Some(Charset::Utf8mb4),
                ..DataType::plain(TypeKind::Varchar)
            },
        };
        let schema = ColumnSchema {
            nullable: false,
            ..ColumnSchema::new(name.to_owned(), data_type)
        };
        Self { schema, value }
    }

    pub fn is_constant(&self) -> bool {
        matches!(self.value, AddedValue::Constant(_))
    }

    pub(crate) fn is_deletion_mark(&self) -> bool {
        matches!(self.value, AddedValue::IsDeleted)
    }

    /// Whether it describes the last change, so that its old value is not known.
    pub(crate) fn is_volatile(&self) -> bool {
        matches!(self.value, AddedValue::Operation | AddedValue::CommitTime)
    }

    pub(crate) fn codec(&self) -> ColumnCodec {
        match self.value {
            AddedValue::CommitTime => ColumnCodec::Timestamp(TemporalEncoding::Old),
            AddedValue::IsDeleted => ColumnCodec::Int,
            AddedValue::Constant(_) | AddedValue::Operation => ColumnCodec::Text(Charset::Utf8mb4),
        }
    }

    /// Its value after `operation`, as [`AddedColumn::codec`] reads it.
    pub(crate) fn cell(
        &self,
        table: &TableName,
        operation: Operation,
        change: &Change<'_>,
    ) -> Vec<u8> {
        match &self.value {
            AddedValue::Constant(template) => template.of(table).into(),
            AddedValue::Operation => CanalEventType::from(operation).name().into(),
            AddedValue::CommitTime => change.commit_time.to_le_bytes().into(),
            AddedValue::IsDeleted => vec![u8::from(operation == Operation::Delete)],
        }
    }
}

/// The names and values of the constant columns, which tell a table's rows from other tables'.
pub(crate) fn constants<'a>(
    columns: &'a [AddedColumn],
    table: &'a TableName,
) -> impl Iterator<Item = (&'a str, String)> {
    columns.iter().filter_map(move |it| match &it.value {
        AddedValue::Constant(template) => Some((&*it.schema.name, template.of(table))),
        _ => None,
    })
}

/// Whether an added column has different values for the rows of two tables.
pub(crate) fn separate(
    (columns, table): (&[AddedColumn], &TableName),
    (other_columns, other): (&[AddedColumn], &TableName),
) -> bool {
    constants(columns, table).any(|(name, value)| {
        constants(other_columns, other).any(|it| it.0 == name && it.1 != value)
    })
}

pub(crate) fn extend_layout(layout: &TableLayout, columns: &[AddedColumn]) -> TableLayout {
    layout.extended(columns.iter().map(|it| (it.schema.clone(), it.codec())))
}

/// `rows` with the values of `columns`, for the `layout` that has them. If one is a deletion mark,
/// deletes become updates.
pub(crate) fn extend_rows<'a>(
    (layout, columns): (&'a TableLayout, &[AddedColumn]),
    (change, rows): (&Change<'_>, Rows<'a>),
    block: &'a mut RowBlock,
) -> Rows<'a> {
    let name = &layout.table.name;
    let cells =
        |operation| Vec::from_iter(columns.iter().map(|it| it.cell(name, operation, change)));
    let (old, new) = (cells(Operation::Insert), cells(rows.operation));
    let before =
        Vec::from_iter(columns.iter().zip(&old).map(
            |(column, bytes)| match column.is_volatile() {
                true => Cell::Absent,
                false => Cell::Bytes(bytes),
            },
        ));
    let after = Vec::from_iter(new.iter().map(|it| Cell::Bytes(it)));
    let keeps_deleted = columns.iter().any(AddedColumn::is_deletion_mark);
    rows.extended(layout, [&before, &after], keeps_deleted, block)
}

/// The commit time as the text of a date and time in `zone`.
pub(crate) fn commit_time_in(change: &Change<'_>, zone: &jiff::tz::TimeZone) -> String {
    let instant = Timestamp::UNIX_EPOCH + std::time::Duration::from_secs(change.commit_time.into());
    zone.to_datetime(instant).strftime("%F %T").to_string()
}
