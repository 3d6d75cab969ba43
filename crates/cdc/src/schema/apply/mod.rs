//! What each kind of statement does to the history.

mod alter;
mod database;

use std::sync::Arc;

use binlog::position::LogOffset;
use binlog::session::SessionVars;
use binlog::table::TableName;

use super::history::{NOW, NameLookup, PackedChange, SchemaVersions, TableState, VersionOrigin};
use super::lineage::{self, Lineage};
use super::packed::PackedName;
use super::table::TableSchema;
use super::{Effect, define};
use crate::filter::base_tables;
use crate::sql::definition::{CharsetChoice, DdlError, DdlResult, TableBody};
use crate::sql::{Action, Modifiers, ObjectKind, ParsedStatement, Statement};

/// Applies one statement to the history.
struct DdlApplier<'a> {
    history: &'a mut SchemaVersions,
    at: LogOffset,
    place: Arc<str>,
    /// The session's default.
    database: &'a str,
    session: &'a SessionVars,
    changes: Vec<PackedChange>,
}

impl SchemaVersions {
    pub(super) fn apply(
        &mut self,
        at: LogOffset,
        (file, database): (&str, &str),
        parsed: &ParsedStatement<'_>,
        session: &SessionVars,
    ) {
        let place = format!("{file}:{}", at.offset).into();
        let mut applier = DdlApplier {
            history: self,
            at,
            place,
            database,
            session,
            changes: Vec::new(),
        };
        applier.apply(parsed);
        if !applier.changes.is_empty() {
            applier.changes.shrink_to_fit();
            applier.history.changes.insert(at, applier.changes);
        }
    }
}

impl DdlApplier<'_> {
    fn apply(&mut self, parsed: &ParsedStatement<'_>) {
        let Modifiers {
            is_temporary,
            or_replace,
            is_conditional,
            ..
        } = parsed.modifiers;
        match &parsed.statement {
            Statement::Database { action, name } => {
                if *action == Action::Drop || or_replace {
                    self.drop_database(name.clone());
                }
                let charset = parsed.database_charset();
                let defaults = self.database_defaults(
                    charset.unwrap_or(CharsetChoice::Inherited),
                    parsed.database_collation(),
                );
                match action {
                    Action::Create => self.create_database(name.clone(), is_conditional, defaults),
                    Action::Alter if charset.is_some() => {
                        self.alter_database(name.clone(), defaults)
                    }
                    _ => {}
                }
            }
            Statement::Definition(it)
                if it.action == Action::Alter || it.kind == ObjectKind::Index =>
            {
                self.alter(it, self.resolved(parsed.alter_clauses()))
            }
            Statement::Definition(it) if is_temporary => self.create_temporary((&it.name).into()),
            Statement::Definition(it) => {
                self.create((&it.name).into(), is_conditional, parsed.table_body())
            }
            Statement::List(list) => {
                for item in &list.items {
                    let name = TableName::from(&item.name);
                    match &item.renamed_to {
                        Some(to) => self.rename(name, to.into(), is_conditional),
                        // Servers log the drop of a temporary table with that word, however it was typed.
                        None if is_temporary => self.drop_temporary(name),
                        None if is_conditional => self.drop_table(&name, NameLookup::Exact),
                        None => self.drop_table(&name, NameLookup::Existing),
                    }
                }
            }
            _ => {}
        }
    }

    fn create(&mut self, name: TableName, if_not_exists: bool, body: DdlResult<TableBody>) {
        // A CREATE OR REPLACE that fails has dropped the old table.
        if self.session.has_failed {
            return self.drop_table(&name, NameLookup::Exact);
        }
        let (name, latest) = self.history.latest(&name, NameLookup::Exact);
        let inherited = self.inherited(&name, &body);
        // MySQL logs CREATE TABLE IF NOT EXISTS even when the table exists, in some other shape.
        let logs_no_ops = !self.session.mariadb || self.session.server_version < 100_200;
        if if_not_exists && logs_no_ops && !self.session.has_xid {
            let database = self.history.database(&name.database, NameLookup::Existing);
            match latest.map(|version| version.state) {
                Some(TableState::Absent) => {}
                Some(_) => return,
                None if database.is_some_and(|it| it.is_listed) => {}
                None => {
                    let cause = "may have found it there already";
                    let reason =
                        format!("the CREATE TABLE IF NOT EXISTS at {} {cause}", self.place);
                    let (reason, lineage) = (reason.into(), inherited.into());
                    return self.set_unconfirmed(&name, TableState::Unknown { reason, lineage });
                }
            }
        }
        let state = match body {
            Ok(TableBody::Like(model)) => self.copy(&(&model).into(), &name),
            Ok(TableBody::Clauses(clauses)) => {
                let defaults = self.history.database_defaults(&name.database);
                let empty = TableSchema {
                    charset: defaults.0,
                    collation: defaults.1.clone(),
                    ..TableSchema::new(name.clone())
                };
                match define::altered(&empty, &clauses, defaults, self.session) {
                    Ok(table) => TableState::defined(&table),
                    Err(cause) => self.not_understood(&cause, Lineage::default()),
                }
            }
            Err(cause) => self.not_understood(&cause, Lineage::default()),
        };
        let state = state.with_lineage(&name, &inherited);
        self.report(&name, Effect::Created, &state);
        self.set(&name, state);
    }

    /// What a new table inherits from its LIKE model, and from the table that it is a shadow of.
    fn inherited(&self, name: &TableName, body: &DdlResult<TableBody>) -> Lineage {
        let mut lineage = match body {
            Ok(TableBody::Like(model)) => self.lineage_from(&model.into()),
            _ => Lineage::default(),
        };
        lineage.is_from_query |= self.session.precedes_rows || *body == Err(DdlError::Query);
        for base in base_tables(&name.table) {
            lineage.merge(&self.lineage_from(&TableName {
                database: name.database.clone(),
                table: base.to_owned(),
            }));
        }
        lineage
    }

    /// The lineage of a table that gets rows or columns from `source`.
    fn lineage_from(&self, source: &TableName) -> Lineage {
        let (name, latest) = self.history.latest(source, NameLookup::Existing);
        let mut lineage = latest.map(|it| it.state.lineage(&name)).unwrap_or_default();
        lineage::remember(&mut lineage.tables, name);
        lineage
    }

    /// Adds a version for a statement that is not known to have changed the table's columns.
    fn set_unconfirmed(&mut self, name: &TableName, state: TableState) {
        self.history
            .push(name, self.after(), state, VersionOrigin::Unconfirmed);
    }

    fn copy(&self, model: &TableName, name: &TableName) -> TableState {
        let (_, latest) = self.history.latest(model, NameLookup::Existing);
        let state = latest.map_or(TableState::Absent, |version| version.state);
        // A character set that is not known is that of the model's database.
        let is_portable =
            |table: &TableSchema| table.charset.is_some() || model.database == name.database;
        match state
            .table(name)
            .filter(is_portable)
            .filter(|_| !self.is_temporary(model))
        {
            Some(table) if table.foreign_keys.is_empty() => state,
            Some(table) => TableState::defined(&TableSchema {
                foreign_keys: Vec::new(),
                ..table
            }),
            None => self.unknown(
                "copied it from a table that was not known",
                state.lineage(name),
            ),
        }
    }

    fn drop_table(&mut self, name: &TableName, lookup: NameLookup) {
        let (name, _) = self.history.latest(name, lookup);
        self.report(&name, Effect::Dropped, &TableState::Absent);
        self.set(&name, TableState::Absent);
    }

    /// Thread ids are reused after a crash, which logs no drops, so the event's flag must agree.
    fn is_temporary(&self, name: &TableName) -> bool {
        self.session.uses_temporary_table
            && (self.history).is_temporary(self.after(), self.session.thread_id, name)
    }

    fn create_temporary(&mut self, name: TableName) {
        let spans = self.history.temporary.entry((self.session.thread_id, name));
        let spans = spans.or_default();
        if spans.last().is_none_or(|span| span.end != NOW) {
            spans.push(self.at..NOW);
        }
    }

    fn drop_temporary(&mut self, name: TableName) {
        let (end, key) = (self.after(), (self.session.thread_id, name));
        if let Some(span) = (self.history.temporary.get_mut(&key)).and_then(|it| it.last_mut()) {
            span.end = span.end.min(end);
        }
    }

    fn not_understood(&self, cause: &DdlError, lineage: Lineage) -> TableState {
        self.unknown(&format!("could not be followed, since {cause}"), lineage)
    }

    fn unknown(&self, what: &str, lineage: Lineage) -> TableState {
        TableState::Unknown {
            reason: format!("the statement at {} {what}", self.place).into(),
            lineage: lineage.into(),
        }
    }

    fn after(&self) -> LogOffset {
        self.at.just_after()
    }

    fn set(&mut self, name: &TableName, state: TableState) {
        let origin = VersionOrigin::Statement(self.place.clone());
        self.history.push(name, self.after(), state, origin);
    }

    fn report(&mut self, name: &TableName, effect: Effect, state: &TableState) {
        self.changes.push(PackedChange {
            name: PackedName::new(name),
            effect,
            table: state.packed().cloned(),
            renamed_from: None,
        });
    }
}
