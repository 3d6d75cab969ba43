//! Writes the MySQL statement that takes back one row change, for `binrelay undo`. No I/O.
//!
//! Values are literals, since the statements are printed. They need [`SESSION`].

use std::io::Write;

use binlog::charset::Charset;
use binlog::rows::{Cell, Operation, RowImage};
use binlog::value::Value;
use cdc::change::Rows;
use cdc::change::format::plain;
use cdc::change::layout::{LayoutColumn, TableLayout};
use cdc::schema::table::ColumnSchema;
use jiff::tz::TimeZone;

use super::json;
use super::settings::SqlDialect;
use super::text::{Operand, Param, SqlPart};

/// Without strict mode, the server accepts every value that it may have stored, such as zero dates.
pub const SESSION: &str = "SET NAMES utf8mb4;\n\
    SET time_zone='+00:00', sql_mode='NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES', sql_auto_is_null=0;\n";

/// The parts of the statements for one version of a table.
pub struct UndoTable {
    table: String,
    /// The columns that the server does not compute, with their quoted names.
    columns: Vec<(LayoutColumn, String)>,
    /// Empty if the table has no key.
    key: Vec<(LayoutColumn, String)>,
}

impl UndoTable {
    pub fn new(layout: &TableLayout) -> Self {
        let (schema, quote) = (&layout.table, |name: &str| SqlDialect::MySql.quote(name));
        let named = |field: &LayoutColumn| (*field, quote(&layout.column(field).name));
        let data = || (layout.fields.iter()).filter(|it| layout.column(it).holds_data());
        let key = match schema.primary_key.is_empty() {
            true => schema.unique_key().unwrap_or_default(),
            false => schema.primary_key.clone(),
        };
        let written = data().filter(|it| !layout.column(it).generated);
        Self {
            table: format!(
                "{}.{}",
                quote(&schema.name.database),
                quote(&schema.name.table)
            ),
            columns: written.map(named).collect(),
            key: (data().filter(|it| key.contains(&it.index)).map(named)).collect(),
        }
    }

    /// The columns that identify a row: the key, or all if there is none.
    pub fn lookup_columns(&self) -> impl Iterator<Item = &LayoutColumn> {
        self.lookup().iter().map(|(field, _)| field)
    }

    fn lookup(&self) -> &[(LayoutColumn, String)] {
        match self.key.is_empty() {
            true => &self.columns,
            false => &self.key,
        }
    }

    /// Whether the row's images have every column.
    pub fn is_complete(&self, rows: Rows<'_>, row: usize) -> bool {
        let (before, after) = rows.images(row);
        let has_all = |image: RowImage<'_>| {
            (self.columns.iter().chain(&self.key)).all(|(it, _)| image.cell(it.index).is_known())
        };
        (rows.operation == Operation::Insert || has_all(before))
            && (rows.operation == Operation::Delete || has_all(after))
    }

    /// Appends one line. The row must be complete.
    pub fn write(&self, rows: Rows<'_>, row: usize, out: &mut Vec<u8>) -> Result<(), String> {
        let ((before, after), table, layout) = (rows.images(row), &self.table, rows.layout);
        match rows.operation {
            Operation::Insert => _ = write!(out, "DELETE FROM {table}"),
            Operation::Update => _ = write!(out, "UPDATE {table} SET "),
            Operation::Delete => _ = write!(out, "INSERT INTO {table} SET "),
        }
        if rows.operation != Operation::Insert {
            // Unchanged columns too, since ON UPDATE CURRENT_TIMESTAMP would change an omitted one.
            for (place, (field, name)) in self.columns.iter().enumerate() {
                _ = write!(out, "{}{name}=", if place > 0 { ", " } else { "" });
                put_cell(out, layout, field, before.cell(field.index))?;
            }
        }
        if rows.operation != Operation::Delete {
            for (place, (field, name)) in self.lookup().iter().enumerate() {
                out.extend(if place > 0 { &b" AND "[..] } else { b" WHERE " });
                self.put_condition(out, layout, (field, name), after.cell(field.index))?;
            }
            if self.key.is_empty() {
                out.extend(b" LIMIT 1");
            }
        }
        out.extend(b";\n");
        Ok(())
    }

    /// Without a key, values that are equal only under their collation must not match.
    fn put_condition(
        &self,
        out: &mut Vec<u8>,
        layout: &TableLayout,
        (field, name): (&LayoutColumn, &str),
        cell: Cell<'_>,
    ) -> Result<(), String> {
        let Cell::Bytes(bytes) = cell else {
            _ = write!(out, "{name} IS NULL");
            return Ok(());
        };
        let mut end = "";
        _ = match field.codec.decode(bytes).map_err(|it| it.to_string())? {
            Value::Text(..) | Value::Bytes(..) if self.key.is_empty() => {
                write!(out, "CAST({name} AS BINARY)=")
            }
            Value::Json(_) => {
                end = " AS JSON) AS BINARY)";
                write!(out, "CAST({name} AS BINARY)=CAST(CAST(")
            }
            // A SET is compared as a signed number.
            Value::Set(bits) if bits >> 63 == 1 => write!(out, "CAST({name} AS UNSIGNED)="),
            // MySQL assumes that no row has a value beyond a column's declared digits.
            Value::Float(_) | Value::Double(_)
                if layout.column(field).data_type.scale.is_some() =>
            {
                write!(out, "{name}+0e0=")
            }
            _ => write!(out, "{name}="),
        };
        put_cell(out, layout, field, cell)?;
        out.extend(end.as_bytes());
        Ok(())
    }
}

fn put_cell(
    out: &mut Vec<u8>,
    layout: &TableLayout,
    field: &LayoutColumn,
    cell: Cell<'_>,
) -> Result<(), String> {
    let Cell::Bytes(bytes) = cell else {
        out.extend(b"NULL");
        return Ok(());
    };
    let column = layout.column(field);
    let value = field.codec.decode(bytes).map_err(|it| it.to_string());
    (value.and_then(|value| put_value(out, value, column)))
        .map_err(|cause| format!("column `{}`: {cause}", column.name))
}

fn put_value(out: &mut Vec<u8>, value: Value<'_>, column: &ColumnSchema) -> Result<(), String> {
    use Charset::{Latin1, Utf8mb3, Utf8mb4};
    let mut put_text = |quote: &[u8]| {
        out.extend(quote);
        let written = plain::put_text(out, value, &column.data_type, &TimeZone::UTC);
        out.extend(quote);
        written.map_err(|it| it.to_string())
    };
    match value {
        Value::Int(_) | Value::UInt(_) | Value::Bit(_) | Value::Decimal(_) => put_text(b"")?,
        Value::Date(_) | Value::Datetime(..) | Value::Timestamp(_) => put_text(b"'")?,
        Value::Uuid(_) | Value::Inet4(_) | Value::Inet6(_) => put_text(b"'")?,
        Value::Year(number) | Value::Enum(number) => put_param(out, &Param::UInt(number.into())),
        Value::Set(bits) => put_param(out, &Param::UInt(bits)),
        Value::Float(number) => put_param(out, &Param::Double(f64::from(number).to_bits())),
        Value::Double(number) => put_param(out, &Param::Double(number.to_bits())),
        Value::Time(time) => put_param(out, &Param::Time(time.total_micros())),
        Value::Text(text, set)
            if is_printable(text)
                && (matches!(set, Utf8mb3 | Utf8mb4) || (set == Latin1 && text.is_ascii())) =>
        {
            put_string(out, text);
        }
        Value::Text(bytes, _) => put_hex(out, bytes, 0),
        Value::Bytes(bytes, zeros) => put_hex(out, bytes, zeros),
        Value::Json(document) => match json::document(document, false)? {
            Operand::Plain(param) => put_param(out, &param),
            Operand::Built(parts) => parts.iter().for_each(|part| match part {
                SqlPart::Text(text) => out.extend(text.as_bytes()),
                SqlPart::Param(param) => put_param(out, param),
            }),
            _ => unreachable!("a document is a value or an expression"),
        },
    }
    Ok(())
}

/// Bytes must be UTF-8.
fn put_param(out: &mut Vec<u8>, param: &Param) {
    match param {
        Param::Null => out.extend(b"NULL"),
        Param::Int(number) => _ = write!(out, "{number}"),
        Param::UInt(number) => _ = write!(out, "{number}"),
        Param::Double(bits) => _ = write!(out, "{:e}", f64::from_bits(*bits)),
        // MySQL would read some times as dates, if they were strings.
        Param::Time(micros) => {
            let (sign, size) = (if *micros < 0 { "-" } else { "" }, micros.unsigned_abs());
            let (seconds, rest) = (size / 1_000_000, size % 1_000_000);
            _ = write!(out, "SEC_TO_TIME({sign}{seconds}.{rest:06})");
        }
        Param::Bytes(text) => put_string(out, text),
        Param::Shared(text) => put_string(out, text),
    }
}

/// Whether it means the same in any `sql_mode`, and is safe to show on a terminal.
fn is_printable(text: &[u8]) -> bool {
    str::from_utf8(text).is_ok_and(|it| !it.contains(|it: char| it == '\\' || it.is_control()))
}

fn put_string(out: &mut Vec<u8>, text: &[u8]) {
    if !is_printable(text) {
        out.extend(b"_utf8mb4 ");
        return put_hex(out, text, 0);
    }
    out.push(b'\'');
    for piece in text.split_inclusive(|it| *it == b'\'') {
        out.extend(piece);
        out.extend(piece.last().filter(|it| **it == b'\''));
    }
    out.push(b'\'');
}

fn put_hex(out: &mut Vec<u8>, bytes: &[u8], zeros: u8) {
    out.extend(b"X'");
    plain::put_hex(out, bytes);
    plain::put_hex(out, &[0; 255][..zeros.into()]);
    out.push(b'\'');
}
