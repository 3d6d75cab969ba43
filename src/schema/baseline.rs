//! Sums up the start of a history, so that the log files behind it can go.

use std::fmt::Write;

use super::history::{History, State};
use super::record::{Fact, Finding, Record};
use super::table::{Column, DataType, DefaultValue, Presence, Table};
use crate::binlog::progress::LogOffset;
use crate::sql::definition::{Index, IndexKind, PeriodEdge};

/// Records that say the same as `records` about every event from `start` on.
pub fn compacted(mut records: Vec<Record>, start: LogOffset) -> Vec<Record> {
    let later = records.split_off(records.partition_point(|record| record.at < start));
    let mut history = History::default();
    records
        .into_iter()
        .for_each(|record| history.enter(&record));
    let baseline = history
        .facts()
        .into_iter()
        .map(|fact| Record { at: start, fact });
    baseline.chain(later).collect()
}

impl History {
    fn facts(&self) -> Vec<Fact> {
        let mut facts = Vec::from_iter(self.folds_case.map(Fact::FoldsCase));
        let databases = self
            .databases
            .values()
            .flatten()
            .filter(|it| !it.is_dropped);
        facts.extend(databases.map(|database| Fact::Database {
            name: database.name.clone(),
            charset: database.charset.map(|charset| charset.name().to_owned()),
            is_listed: database.is_listed,
            defined_at: database.defined_at,
        }));
        for line in self.tables.values().flatten() {
            let Some(state) = line.versions.last().map(|version| &version.state) else {
                continue;
            };
            let is_wanted = self.wanted.contains(&line.name);
            let mut add = |finding| {
                facts.push(Fact::Table {
                    name: line.name.clone(),
                    finding,
                    lineage: state.lineage(),
                })
            };
            match state {
                State::Absent => {}
                State::Unknown { reason, .. } if is_wanted => {
                    add(Finding::Wanted(reason.to_string()))
                }
                State::Unknown { reason, .. } => add(Finding::Unreadable(reason.to_string())),
                State::Defined(table) => {
                    let spellings = table.columns.iter().map(|it| it.data_type.spelling.clone());
                    add(Finding::Definition {
                        text: create_table(table),
                        mariadb: false,
                        spellings: spellings.collect(),
                    });
                    if is_wanted {
                        add(Finding::Wanted(String::new()));
                    }
                }
            }
        }
        facts.extend(self.is_seeded.then_some(Fact::Seeded));
        facts
    }
}

/// Text that reads back as the same definition. Expressions are not kept, and stand as `(0)`.
fn create_table(table: &Table) -> String {
    let declared = table
        .columns
        .iter()
        .filter(|column| column.presence != Presence::Period);
    let elements: Vec<_> = declared
        .map(column)
        .chain(table.indexes.iter().map(index))
        .collect();
    let mut text = format!(
        "CREATE TABLE {} ({})",
        quoted(&table.name.table),
        elements.join(", ")
    );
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

fn column(column: &Column) -> String {
    let data_type = DataType {
        spelling: column.data_type.kind.name().to_owned(),
        ..column.data_type.clone()
    };
    let mut words = vec![
        quoted(&column.name),
        data_type.mysql_type().replace('\\', r"\\"),
    ];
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
        DefaultValue::Bytes(bytes) => format!(
            "x'{}'",
            String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")))
        ),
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
            (None, _) => "(0)".into(),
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

/// A name as it is written in a statement.
pub fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub(super) fn string(text: &str) -> String {
    format!("'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}
