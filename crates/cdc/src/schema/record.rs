//! The history as it is stored: statement text, from the log or from the source.
//!
//! These types are a file format. Fields and variants may be added, never changed.

use binlog::charset::Charset;
use binlog::position::LogOffset;
use binlog::session::SessionVars;
use binlog::table::TableName;
use serde::{Deserialize, Serialize};

use super::history::{
    DatabaseSchema, NOW, NameLookup, SchemaVersions, TableState, TableVersions, VersionOrigin,
};
use super::lineage::Lineage;
use super::table::{ColumnSchema, TableSchema, TypeKind};
use super::{define, fit};
use crate::sql::definition::TableBody;
use crate::sql::{self, generated};

/// One entry of the stored history, at its log position.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchemaRecord {
    pub at: LogOffset,
    #[serde(rename = "fact")]
    pub entry: SchemaEntry,
}

/// What a [`SchemaRecord`] says: a logged statement, or something fetched from the source.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SchemaEntry {
    /// DDL from the log.
    Statement {
        file: String,
        database: String,
        text: StatementBytes,
        session: SessionVars,
    },
    FoldsCase(bool),
    Database {
        name: String,
        charset: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        collation: Option<String>,
        /// Whether the entries for its tables are complete.
        is_listed: bool,
        defined_at: Option<LogOffset>,
    },
    Table {
        name: TableName,
        #[serde(rename = "finding")]
        schema: FetchedSchema,
        #[serde(default, skip_serializing_if = "Lineage::is_empty")]
        lineage: Lineage,
    },
    /// Every database and table that the source shows has been recorded.
    Seeded,
}

/// The result of asking the source for a table's schema.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FetchedSchema {
    Definition {
        /// A CREATE TABLE in the default SQL mode.
        text: String,
        mariadb: bool,
        /// The name of each column's type as its author wrote it, where `text` does not keep it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        spellings: Vec<String>,
        /// Beside `spellings`: the table's collation, and then each column's.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        collations: Vec<Option<String>>,
    },
    Absent,
    /// The schema must still be fetched, for this reason.
    Wanted(String),
    /// Fetching the schema failed, for this reason.
    Unreadable(String),
    /// The log continues at this position from a server that may lack the table's latest DDL.
    Forked(String),
}

/// A statement is in its client's character set, which need not be UTF-8.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StatementBytes {
    Utf8(String),
    Other(Vec<u8>),
}

impl StatementBytes {
    pub fn new(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Other(error.into_bytes()), Self::Utf8)
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Utf8(text) => text.as_bytes(),
            Self::Other(bytes) => bytes,
        }
    }
}

impl SchemaVersions {
    pub(super) fn enter(&mut self, record: &SchemaRecord) {
        match &record.entry {
            SchemaEntry::Statement {
                file,
                database,
                text,
                session,
            } => {
                let (text, mut session) = (text.bytes(), *session);
                session.precedes_rows |= generated::is_create_for_select(text, session.dialect());
                // The server writes that statement in UTF-8, under the client's character set.
                if session.precedes_rows && str::from_utf8(text).is_ok() {
                    session.client_collation = 0;
                }
                if let Some(parsed) = sql::parse_schema_change(text, database, session.dialect()) {
                    self.apply(record.at, (file, database), &parsed, &session);
                }
            }
            SchemaEntry::FoldsCase(folds) => self.folds_case = Some(*folds),
            SchemaEntry::Database {
                name,
                charset,
                collation,
                is_listed,
                defined_at,
            } => {
                let known = self
                    .database(name, NameLookup::Exact)
                    .and_then(|it| it.defined_at);
                self.set_database(DatabaseSchema {
                    name: name.clone(),
                    charset: charset.as_deref().and_then(Charset::from_name),
                    collation: collation.clone(),
                    is_listed: *is_listed,
                    is_dropped: false,
                    defined_at: defined_at.or(known),
                });
            }
            SchemaEntry::Table {
                name,
                schema: finding,
                lineage,
            } => self.enter_table(record.at, name, finding, lineage),
            SchemaEntry::Seeded => self.is_seeded = true,
        }
    }

    /// Whether the entry is known already, or a statement at `since` or later has outdated it.
    pub(super) fn is_stale(&self, fact: &SchemaEntry, since: LogOffset) -> bool {
        let changed = |name| {
            self.database(name, NameLookup::Exact)
                .filter(|it| it.defined_at >= Some(since))
        };
        match fact {
            SchemaEntry::Database { name, .. } => changed(name).is_some(),
            SchemaEntry::Table {
                name,
                schema: FetchedSchema::Wanted(_),
                ..
            } if self.wanted.contains(name) => true,
            SchemaEntry::Table { name, .. } => match self.versions_of(name, NOW, NameLookup::Exact)
            {
                Some(table_history) => {
                    let newer = &table_history.versions[table_history.begun_by(since)..];
                    newer
                        .iter()
                        .any(|version| !matches!(version.origin, VersionOrigin::Source))
                }
                // DROP DATABASE leaves no mark on a table that was not yet known.
                None => changed(&name.database).is_some_and(|it| it.is_dropped || it.is_listed),
            },
            _ => false,
        }
    }

    /// Entries that invalidate every table that a statement has changed after `since`.
    pub(super) fn invalidations(&self, since: LogOffset, place: &str) -> Vec<SchemaEntry> {
        let is_changed = |table_history: &&TableVersions| {
            let newer = &table_history.versions[table_history.begun_by(since)..];
            newer
                .iter()
                .any(|it| !matches!(it.origin, VersionOrigin::Source))
        };
        let doubt = |table_history: &TableVersions| SchemaEntry::Table {
            name: table_history.name.unpack(),
            schema: FetchedSchema::Forked(place.to_owned()),
            lineage: (table_history
                .version_at(since)
                .map(|it| it.state.lineage(&table_history.name.unpack())))
            .unwrap_or_default(),
        };
        self.tables
            .values()
            .flatten()
            .filter(is_changed)
            .map(doubt)
            .collect()
    }

    fn enter_table(
        &mut self,
        from: LogOffset,
        name: &TableName,
        finding: &FetchedSchema,
        lineage: &Lineage,
    ) {
        // It may have been wanted under another spelling.
        self.wanted.remove(name);
        let (name, latest) = self.latest(name, NameLookup::Exact);
        let known = latest.map_or(TableState::Absent, |version| version.state);
        let lineage = if lineage.is_empty() {
            known.lineage(&name)
        } else {
            lineage.clone()
        };
        let unknown = |reason: &str| TableState::Unknown {
            reason: reason.into(),
            lineage: lineage.clone().into(),
        };
        let mut lacks_inputs = false;
        let state = match finding {
            FetchedSchema::Definition {
                text,
                mariadb,
                spellings,
                collations,
            } => match read(&name, text, *mariadb) {
                Ok(mut table) => {
                    // Only a baseline has spellings, and its text has no expressions or collations.
                    let mut collations = collations.iter().cloned();
                    if !spellings.is_empty() {
                        table.collation = collations.next().flatten();
                    }
                    for (column, spelling) in table.columns.iter_mut().zip(spellings) {
                        column.collation = collations.next().flatten();
                        column.data_type.spelling.clone_from(spelling);
                        if column.has_expression() {
                            column.inputs = None;
                        }
                    }
                    lineage.apply_to(&mut table);
                    lacks_inputs = table.lacks_inputs();
                    // The log's schema has the author's spelling.
                    match known.table(&name) {
                        Some(mut logged) if has_same_rows(&logged, &table) => {
                            logged.collation = table.collation.or(logged.collation);
                            for (logged, shown) in logged.columns.iter_mut().zip(table.columns) {
                                logged.collation = shown.collation.or(logged.collation.take());
                                logged.inputs = shown.inputs;
                            }
                            TableState::defined(&logged)
                        }
                        logged => {
                            logged.inspect(|logged| table.suspect_renames(logged));
                            TableState::defined(&table)
                        }
                    }
                }
                Err(cause) => unknown(&format!(
                    "the source's CREATE TABLE could not be followed, since {cause}"
                )),
            },
            FetchedSchema::Absent => TableState::Absent,
            FetchedSchema::Wanted(_) if !matches!(known, TableState::Absent) => {
                self.wanted.insert(name);
                return;
            }
            FetchedSchema::Wanted(reason) => {
                return self.push(&name, from, unknown(reason), VersionOrigin::Unconfirmed);
            }
            FetchedSchema::Unreadable(reason) => unknown(reason),
            FetchedSchema::Forked(place) => {
                let state =
                    unknown("the source failed over to a server that may lack its latest DDL");
                let origin = VersionOrigin::Statement(place.as_str().into());
                return self.push(&name, from, state, origin);
            }
        };
        // A failure to read the source's schema must not discard a known one.
        let state = if matches!(state, TableState::Unknown { .. }) && known.packed().is_some() {
            known
        } else {
            state
        };
        self.push(&name, from, state, VersionOrigin::Source);
        if lacks_inputs {
            self.wanted.insert(name);
        }
    }
}

fn read(name: &TableName, text: &str, mariadb: bool) -> Result<TableSchema, String> {
    let session = SessionVars {
        mariadb,
        ..SessionVars::default()
    };
    let parsed = sql::parse_schema_change(text.as_bytes(), &name.database, session.dialect());
    let clauses = match parsed.map(|it| it.table_body()) {
        Some(Ok(TableBody::Clauses(clauses))) => clauses,
        Some(Err(cause)) => return Err(cause.to_string()),
        _ => return Err("it defines no columns".into()),
    };
    define::altered(
        &TableSchema::new(name.clone()),
        &clauses,
        (None, None),
        &session,
    )
    .map_err(|it| it.to_string())
}

/// Whether rows decode the same under the log's schema and the source's.
fn has_same_rows(logged: &TableSchema, shown: &TableSchema) -> bool {
    // Servers print a character beyond three bytes as a question mark.
    let printed = |label: &String| label.replace(|character| character > '\u{ffff}', "?");
    let is_alike = |(logged, shown): (&ColumnSchema, &ColumnSchema)| {
        let (left, right) = (&logged.data_type, &shown.data_type);
        let text = |charset: Option<Charset>, kind: TypeKind| {
            charset.or((!kind.has_charset()).then_some(Charset::Binary))
        };
        logged.name == shown.name
            && fit::storage_of(left) == fit::storage_of(right)
            && (left.kind == right.kind || left.charset == Some(Charset::Binary))
            && left.unsigned == right.unsigned
            && text(left.charset, left.kind) == text(right.charset, right.kind)
            && left
                .labels
                .iter()
                .map(printed)
                .eq(right.labels.iter().map(printed))
    };
    logged.columns.len() == shown.columns.len()
        && logged.columns.iter().zip(&shown.columns).all(is_alike)
        && logged.primary_key == shown.primary_key
        && logged.indexes.len() == shown.indexes.len()
        && logged.foreign_keys.len() == shown.foreign_keys.len()
        && (logged.charset == shown.charset || shown.charset.is_none())
}
