//! Compacts the start of a history, so that the log files before it can be deleted.

use std::fmt::Write;

use binlog::position::LogOffset;

use super::history::{SchemaVersions, TableState, TableVersions};
use super::lineage::Lineage;
use super::record::{FetchedSchema, SchemaEntry, SchemaRecord};
use super::table::{ColumnSchema, DataType, DefaultValue, Presence, TableSchema};
use crate::sql::definition::{ForeignKey, Index, IndexKind, PeriodEdge};

/// Consumes the records before `start`, and produces fewer that are equivalent for every later
/// event.
pub struct Baseline {
    start: LogOffset,
    history: SchemaVersions,
}

impl Baseline {
    pub fn new(start: LogOffset) -> Self {
        Self {
            start,
            history: SchemaVersions::default(),
        }
    }

    /// Whether the baseline replaces `record`.
    pub fn covers(&self, record: &SchemaRecord) -> bool {
        record.at < self.start
    }

    pub fn enter(&mut self, record: &SchemaRecord) {
        if self.covers(record) {
            self.history.enter(record);
            self.history.changes.clear();
        }
    }

    pub fn records(&self) -> impl Iterator<Item = SchemaRecord> {
        let history = &self.history;
        let databases = history.databases.values().flatten();
        let databases =
            databases
                .filter(|it| !it.is_dropped)
                .map(|database| SchemaEntry::Database {
                    name: database.name.clone(),
                    charset: database.charset.map(|charset| charset.name().to_owned()),
                    collation: database.collation.clone(),
                    is_listed: database.is_listed,
                    defined_at: database.defined_at,
                });
        let spellings = history.tables.values().flatten();
        (history.folds_case.map(SchemaEntry::FoldsCase).into_iter())
            .chain(databases)
            .chain(spellings.flat_map(|table_history| {
                entries_of(
                    table_history,
                    history.wanted.contains(&table_history.name.unpack()),
                )
            }))
            .chain(history.is_seeded.then_some(SchemaEntry::Seeded))
            .map(|fact| SchemaRecord {
                at: self.start,
                entry: fact,
            })
    }
}

fn entries_of(table_history: &TableVersions, is_wanted: bool) -> Vec<SchemaEntry> {
    let name = table_history.name.unpack();
    let fact = |finding, lineage: &Lineage| SchemaEntry::Table {
        name: name.clone(),
        schema: finding,
        lineage: lineage.clone(),
    };
    match table_history.versions.last().map(|version| &version.state) {
        None | Some(TableState::Absent) => Vec::new(),
        Some(TableState::Unknown { reason, lineage }) if is_wanted => {
            vec![fact(FetchedSchema::Wanted(reason.to_string()), lineage)]
        }
        Some(TableState::Unknown { reason, lineage }) => {
            vec![fact(FetchedSchema::Unreadable(reason.to_string()), lineage)]
        }
        Some(TableState::Defined(packed)) => {
            let table = packed.unpack(&name);
            let lineage = Lineage::of(&table);
            let mut entries = vec![fact(definition(&table), &lineage)];
            entries.extend(is_wanted.then(|| fact(FetchedSchema::Wanted(String::new()), &lineage)));
            entries
        }
    }
}

impl SchemaVersions {
    /// Entries that give another history the schemas that are known at `at`.
    pub(super) fn entries_at(&self, at: LogOffset) -> Vec<SchemaEntry> {
        let databases = self.databases.values().flatten();
        let databases = databases.filter(|it| !it.is_dropped && it.defined_at < Some(at));
        let databases = databases.map(|it| SchemaEntry::Database {
            name: it.name.clone(),
            charset: it.charset.map(|charset| charset.name().to_owned()),
            collation: it.collation.clone(),
            is_listed: false,
            defined_at: None,
        });
        let names = self.tables.values().flatten().map(|it| it.name.unpack());
        let tables = names.filter_map(|name| {
            let table = self.describe(at, &name).ok()?;
            Some(SchemaEntry::Table {
                name,
                schema: definition(&table),
                lineage: Lineage::of(&table),
            })
        });
        (self.folds_case.map(SchemaEntry::FoldsCase).into_iter())
            .chain(databases)
            .chain(tables)
            .collect()
    }
}

fn definition(table: &TableSchema) -> FetchedSchema {
    let spellings = table.columns.iter().map(|it| it.data_type.spelling.clone());
    let collations = table.columns.iter().map(|it| &it.collation);
    FetchedSchema::Definition {
        collations: [&table.collation]
            .into_iter()
            .chain(collations)
            .cloned()
            .collect(),
        text: create_table(table),
        mariadb: false,
        spellings: spellings.collect(),
    }
}

/// A CREATE TABLE that parses to the same schema. Expressions are written as `(0)`; the lineage has
/// their inputs.
fn create_table(table: &TableSchema) -> String {
    let declared = table
        .columns
        .iter()
        .filter(|column| column.presence != Presence::Period);
    let elements: Vec<_> = declared
        .map(column)
        // Foreign keys come first, so that the table's own index replaces the one that each
        // implies.
        .chain(table.foreign_keys.iter().map(foreign_key))
        .chain(table.indexes.iter().map(index))
        .collect();
    let mut text = format!(
        "CREATE TABLE {} ({})",
        quoted(&table.name.table),
        elements.join(", ")
    );
    if let Some(engine) = &table.engine {
        _ = write!(text, " ENGINE {}", quoted(engine));
    }
    if let Some(charset) = table.charset {
        _ = write!(text, " CHARSET {}", charset.name());
    }
    if let Some(comment) = &table.comment {
        _ = write!(text, " COMMENT {}", string(comment));
    }
    if table.columns.iter().any(|column| column.period.is_some()) {
        text += " WITH SYSTEM VERSIONING";
    }
    text
}

fn column(column: &ColumnSchema) -> String {
    let data_type = DataType {
        spelling: column.data_type.kind.name().to_owned(),
        ..column.data_type.clone()
    };
    let mut type_text = data_type.mysql_type().replace('\\', r"\\");
    for (_, bytes) in &data_type.raw_labels {
        let literal = format!("0x{}", hex::encode(bytes));
        type_text = type_text.replace(&format!("'{literal}'"), &literal);
    }
    let mut words = vec![quoted(&column.name), type_text];
    words.extend(
        data_type
            .charset
            .map(|charset| format!("CHARSET {}", charset.name())),
    );
    let flags = [
        (column.period == Some(PeriodEdge::Start), "AS ROW START"),
        (column.period == Some(PeriodEdge::End), "AS ROW END"),
        (column.generated && column.period.is_none(), "AS (0)"),
        (column.auto_increment, "AUTO_INCREMENT"),
        (column.presence == Presence::Invisible, "INVISIBLE"),
        (true, if column.nullable { "NULL" } else { "NOT NULL" }),
    ];
    words.extend(
        flags
            .iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, word)| word.to_string()),
    );
    words.extend(
        column
            .default
            .as_ref()
            .map(|value| format!("DEFAULT {}", default(value))),
    );
    words.extend(
        column
            .comment
            .as_ref()
            .map(|comment| format!("COMMENT {}", string(comment))),
    );
    words.join(" ")
}

fn default(value: &DefaultValue) -> String {
    match value {
        DefaultValue::Null => "NULL".into(),
        DefaultValue::Literal(text) => string(text),
        DefaultValue::Bytes(bytes) => format!("x'{}'", hex::encode(bytes)),
        DefaultValue::Now => "CURRENT_TIMESTAMP".into(),
        DefaultValue::Expression => "(0)".into(),
    }
}

fn index(index: &Index) -> String {
    let parts = index
        .parts
        .iter()
        .map(|part| match (&part.column, part.prefix) {
            (Some(column), Some(prefix)) => format!("{}({prefix})", quoted(column)),
            (Some(column), None) => quoted(column),
            (None, _) => format!(
                "(0{})",
                String::from_iter(part.inputs.iter().map(|it| format!("+{}", quoted(it))))
            ),
        });
    let kind = match index.kind {
        IndexKind::Primary => "PRIMARY KEY",
        IndexKind::Unique => "UNIQUE KEY",
        IndexKind::Plain => "KEY",
        IndexKind::Foreign => "FOREIGN KEY",
    };
    let using = if index.using_hash { " USING HASH" } else { "" };
    format!(
        "{kind} {} ({}){using}",
        quoted(&index.name),
        Vec::from_iter(parts).join(", ")
    )
}

fn foreign_key(key: &ForeignKey) -> String {
    let list = |names: &[String]| match names {
        [] => String::new(),
        _ => format!(
            "({})",
            Vec::from_iter(names.iter().map(|it| quoted(it))).join(", ")
        ),
    };
    let database = key.parent_database.as_ref().map(|it| quoted(it) + ".");
    format!(
        "CONSTRAINT {} FOREIGN KEY {} REFERENCES {}{} {} ON DELETE {} ON UPDATE {}",
        quoted(&key.name),
        list(&key.columns),
        database.unwrap_or_default(),
        quoted(&key.parent_table),
        list(&key.parent_columns),
        key.on_delete.sql(),
        key.on_update.sql()
    )
}

/// Quotes an identifier with backticks.
pub fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub(super) fn string(text: &str) -> String {
    format!("'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}
