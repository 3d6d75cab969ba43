//! Writes a schema as SHOW CREATE TABLE does, with everything that a reader of rows needs.

use std::fmt::Write;

use super::baseline::{quoted, string};
use super::table::{ColumnSchema, DataType, DefaultValue, Presence, TableSchema, TypeKind};
use crate::sql::definition::{Index, IndexKind};

impl TableSchema {
    /// Omits expressions, collations, references and options.
    pub fn create_statement(&self) -> String {
        let columns = (self.columns.iter())
            .filter(|column| matches!(column.presence, Presence::Visible | Presence::Invisible));
        let elements: Vec<_> = (columns.map(column))
            .chain(self.indexes.iter().filter_map(index))
            .collect();
        let name = quoted(&self.name.table);
        let mut text = format!("CREATE TABLE {name} (\n  {}\n)", elements.join(",\n  "));
        if let Some(charset) = self.charset {
            _ = write!(text, " DEFAULT CHARSET={}", charset.name());
        }
        if let Some(comment) = &self.comment {
            _ = write!(text, " COMMENT={}", string(comment));
        }
        text
    }
}

impl DataType {
    /// As the server spells it, whatever its author wrote.
    pub fn server_type(&self) -> String {
        let Self { kind, scale, .. } = *self;
        // The length in TEXT(100) and FLOAT(30) only chooses the kind.
        let is_spent = kind.length_bytes().is_some()
            || (matches!(kind, TypeKind::Float | TypeKind::Double) && scale.is_none());
        let (spelling, length) = (kind.name().to_owned(), self.length.filter(|_| !is_spent));
        Self {
            spelling,
            length,
            ..self.clone()
        }
        .mysql_type()
    }
}

fn column(column: &ColumnSchema) -> String {
    let data_type = &column.data_type;
    let type_text = data_type.server_type().replace('\\', r"\\");
    let mut text = format!("{} {type_text}", quoted(&column.name));
    if let Some(charset) = data_type.charset {
        _ = write!(text, " CHARACTER SET {}", charset.name());
    }
    text += if column.nullable {
        " NULL"
    } else {
        " NOT NULL"
    };
    if let Some(value) = (column.default.as_ref()).and_then(|value| default(value, data_type)) {
        _ = write!(text, " DEFAULT {value}");
    }
    if column.auto_increment {
        text += " AUTO_INCREMENT";
    }
    if column.presence == Presence::Invisible {
        text += " /*!80023 INVISIBLE */";
    }
    if let Some(comment) = &column.comment {
        _ = write!(text, " COMMENT {}", string(comment));
    }
    text
}

fn default(value: &DefaultValue, data_type: &DataType) -> Option<String> {
    let number = |bytes: &[u8]| (bytes.iter()).fold(0, |all, &byte| all << 8 | u64::from(byte));
    Some(match (value, data_type.kind) {
        (DefaultValue::Null, _) => "NULL".into(),
        (DefaultValue::Literal(text), TypeKind::Bit) => {
            format!("b'{:b}'", text.parse::<u64>().ok()?)
        }
        (DefaultValue::Literal(text), _) => string(text),
        (DefaultValue::Bytes(bytes), TypeKind::Bit) => format!("b'{:b}'", number(bytes)),
        (DefaultValue::Bytes(bytes), TypeKind::Binary | TypeKind::Varbinary) => {
            string(str::from_utf8(bytes).ok()?)
        }
        (DefaultValue::Now, _) => match data_type.length {
            Some(digits @ 1..) => format!("CURRENT_TIMESTAMP({digits})"),
            _ => "CURRENT_TIMESTAMP".into(),
        },
        (DefaultValue::Bytes(_) | DefaultValue::Expression, _) => return None,
    })
}

/// Only the indexes that can identify a row.
fn index(index: &Index) -> Option<String> {
    let parts = index.parts.iter().map(|part| {
        let prefix = part.prefix.map(|len| format!("({len})"));
        Some(quoted(part.column.as_ref()?) + &prefix.unwrap_or_default())
    });
    let parts = parts.collect::<Option<Vec<_>>>()?.join(",");
    match index.kind {
        IndexKind::Primary => Some(format!("PRIMARY KEY ({parts})")),
        IndexKind::Unique => Some(format!("UNIQUE KEY {} ({parts})", quoted(&index.name))),
        IndexKind::Plain | IndexKind::Foreign => None,
    }
}
