//! What each kind of statement does to the history.

use std::sync::Arc;

use super::history::{Database, History, Lookup, Origin, State, Version};
use super::lineage::{self, Lineage};
use super::table::Table;
use super::{Effect, TableChange, define};
use crate::binlog::progress::LogOffset;
use crate::binlog::session::Session;
use crate::binlog::table::TableName;
use crate::sql::ObjectName;
use crate::sql::charset::Charset;
use crate::sql::definition::{AlterTable, Body, CharsetChoice, Ddl, NotUnderstood, Understood};

/// One statement on its way into the history.
struct Step<'a> {
    history: &'a mut History,
    at: LogOffset,
    place: Arc<str>,
    /// The session's default.
    database: &'a str,
    session: &'a Session,
    changes: Vec<TableChange>,
}

impl History {
    pub(super) fn apply(
        &mut self,
        at: LogOffset,
        (file, database): (&str, &str),
        statements: Vec<Ddl>,
        session: &Session,
    ) {
        let place = format!("{file}:{}", at.offset).into();
        let mut step = Step {
            history: self,
            at,
            place,
            database,
            session,
            changes: Vec::new(),
        };
        statements.into_iter().for_each(|ddl| step.apply(ddl));
        if !step.changes.is_empty() {
            step.history.changes.insert(at, step.changes);
        }
    }
}

fn table_name(name: ObjectName) -> TableName {
    TableName {
        database: name.database,
        table: name.name,
    }
}

impl Step<'_> {
    fn apply(&mut self, ddl: Ddl) {
        match ddl {
            Ddl::CreateDatabase {
                name,
                if_not_exists,
                charset,
            } => self.create_database(name, if_not_exists, charset),
            Ddl::AlterDatabase { name, charset } => self.alter_database(name, charset),
            Ddl::DropDatabase { name } => self.drop_database(name),
            Ddl::CreateTable {
                name,
                temporary: true,
                ..
            } => {
                self.history
                    .temporary
                    .insert((self.session.thread_id, table_name(name)));
            }
            Ddl::CreateTable {
                name,
                if_not_exists,
                body,
                ..
            } => self.create(table_name(name), if_not_exists, body),
            Ddl::AlterTable(statement) => self.alter(self.resolved(statement)),
            Ddl::Rename { pairs, if_exists } => {
                for (from, to) in pairs {
                    self.rename(table_name(from), table_name(to), if_exists);
                }
            }
            Ddl::Drop {
                names,
                temporary,
                if_exists,
            } => {
                for name in names.into_iter().map(table_name) {
                    // Servers log the drop of a temporary table with that word, however it was typed.
                    if temporary {
                        self.history
                            .temporary
                            .remove(&(self.session.thread_id, name));
                    } else {
                        self.drop_table(
                            &name,
                            if if_exists {
                                Lookup::Exact
                            } else {
                                Lookup::Existing
                            },
                        );
                    }
                }
            }
        }
    }

    fn create_database(
        &mut self,
        name: String,
        if_not_exists: bool,
        charset: Option<CharsetChoice>,
    ) {
        let known = self.history.database(&name, Lookup::Exact);
        let is_new = known.map_or(self.history.is_seeded, |it| it.is_dropped);
        if !if_not_exists || self.session.has_xid || is_new {
            let charset = self.database_charset(charset.unwrap_or(CharsetChoice::Inherited));
            self.history.set_database(Database {
                name,
                charset,
                is_listed: true,
                is_dropped: false,
                defined_at: Some(self.at),
            });
        }
    }

    fn alter_database(&mut self, name: String, choice: CharsetChoice) {
        let known = self.history.database(&name, Lookup::Existing);
        let database = Database {
            is_listed: known.is_some_and(|it| it.is_listed),
            name: known.map_or(name, |it| it.name.clone()),
            charset: self.database_charset(choice),
            is_dropped: false,
            defined_at: Some(self.at),
        };
        self.history.set_database(database);
    }

    fn database_charset(&self, choice: CharsetChoice) -> Option<Charset> {
        match choice {
            CharsetChoice::Named(charset) => Some(charset),
            CharsetChoice::Inherited => Charset::from_collation(self.session.server_collation),
        }
    }

    fn drop_database(&mut self, name: String) {
        for table in self.history.tables_in(&name) {
            self.set(&table, State::Absent);
        }
        self.history.set_database(Database {
            name,
            charset: None,
            is_listed: false,
            is_dropped: true,
            defined_at: Some(self.at),
        });
    }

    fn create(&mut self, name: TableName, if_not_exists: bool, body: Understood<Body>) {
        // A CREATE OR REPLACE that fails has dropped the old table.
        if self.session.has_failed {
            return self.drop_table(&name, Lookup::Exact);
        }
        let (name, latest) = self.history.latest(&name, Lookup::Exact);
        let logs_no_ops = !self.session.mariadb || self.session.server_version < 100_200;
        if if_not_exists && logs_no_ops && !self.session.has_xid {
            let database = self.history.database(&name.database, Lookup::Existing);
            match latest.map(|version| version.state) {
                Some(State::Absent) => {}
                Some(_) => return,
                None if database.is_some_and(|it| it.is_listed) => {}
                None => return self.doubt(&name),
            }
        }
        let state = match body {
            Ok(Body::Like(model)) => self.copy(&table_name(model), &name),
            Ok(Body::Clauses(clauses)) => {
                let charset = self.history.database_charset(&name.database);
                let empty = Table {
                    charset,
                    ..Table::new(name.clone())
                };
                match define::altered(&empty, &clauses, charset, self.session) {
                    Ok(table) => State::Defined(table.into()),
                    Err(cause) => self.not_understood(&cause, Lineage::default()),
                }
            }
            Err(cause) => self.not_understood(&cause, Lineage::default()),
        };
        self.report(&name, None, Effect::Created, &state);
        self.set(&name, state);
    }

    /// MySQL logs CREATE TABLE IF NOT EXISTS even when the table exists, in some other shape.
    fn doubt(&mut self, name: &TableName) {
        let reason = format!(
            "the CREATE TABLE IF NOT EXISTS at {} may have found it there already",
            self.place
        );
        let state = State::Unknown {
            reason: reason.into(),
            lineage: Lineage::default(),
        };
        self.history.push(
            name,
            Version {
                from: self.after(),
                state,
                origin: Origin::Doubt,
            },
        );
    }

    fn copy(&self, model: &TableName, name: &TableName) -> State {
        let (_, latest) = self.history.latest(model, Lookup::Existing);
        let state = latest.map_or(State::Absent, |version| version.state);
        // A character set that is not known is that of the model's database.
        let is_portable =
            |table: &&Arc<Table>| table.charset.is_some() || model.database == name.database;
        match state
            .table()
            .filter(is_portable)
            .filter(|_| !self.is_temporary(model))
        {
            Some(table) => State::Defined(Arc::new(Table {
                name: name.clone(),
                ..Table::clone(table)
            })),
            None => self.unknown("copied it from a table that was not known", state.lineage()),
        }
    }

    /// Settles what depends on the session. Until MariaDB 10.9, and in MySQL, the DEFAULT in CONVERT
    /// TO is that of the session's database and not the table's.
    fn resolved(&self, mut statement: AlterTable) -> AlterTable {
        let means_session = !self.session.mariadb || self.session.server_version < 100_900;
        if self.session.has_failed {
            statement.clauses = Err(NotUnderstood::Failed);
        } else if let Ok(clauses) = &mut statement.clauses
            && clauses.convert_to == Some(CharsetChoice::Inherited)
            && means_session
        {
            let charset = match self.database {
                "" => Charset::from_collation(self.session.server_collation),
                name => self.history.database_charset(name),
            };
            match charset {
                Some(charset) => clauses.convert_to = Some(CharsetChoice::Named(charset)),
                None => statement.clauses = Err(NotUnderstood::NoCharset),
            }
        }
        statement
    }

    fn alter(&mut self, statement: AlterTable) {
        let written = table_name(statement.name);
        let renamed_to = statement.renamed_to.map(table_name);
        if self.is_temporary(&written) {
            return self.rename_temporary(written, renamed_to);
        }
        let (name, latest) = self.history.latest(&written, Lookup::Existing);
        let old = latest.map_or(State::Absent, |version| version.state);
        let altered = |table: &Arc<Table>| {
            let clauses = statement.clauses.as_ref().map_err(Clone::clone)?;
            let charset = self.history.database_charset(&name.database);
            let new = define::altered(table, clauses, charset, self.session)?;
            Ok(if new == **table {
                table.clone()
            } else {
                new.into()
            })
        };
        let lineage = || {
            let mut lineage = old.lineage();
            statement
                .clauses
                .iter()
                .for_each(|clauses| lineage.follow(clauses));
            lineage
        };
        let state = match &old {
            State::Defined(table) => altered(table).map_or_else(
                |cause| self.not_understood(&cause, lineage()),
                State::Defined,
            ),
            State::Unknown { reason, .. } => State::Unknown {
                reason: reason.clone(),
                lineage: lineage(),
            },
            State::Absent => self.unknown("altered it before its definition was known", lineage()),
        };
        match renamed_to {
            Some(to) => self.relocate(name, &to, state),
            None => {
                if !statement.is_index_statement {
                    self.report(&name, None, Effect::Altered, &state);
                }
                self.set(&name, state);
            }
        }
        if let Ok(clauses) = statement.clauses {
            if let Some(partition) = clauses.split_off {
                self.create(
                    table_name(partition),
                    false,
                    Ok(Body::Like(ObjectName {
                        database: written.database,
                        name: written.table,
                    })),
                );
            }
            if let Some(partition) = clauses.absorbed {
                self.drop_table(&table_name(partition), Lookup::Existing);
            }
        }
    }

    fn rename(&mut self, from: TableName, to: TableName, if_exists: bool) {
        if self.is_temporary(&from) {
            return self.rename_temporary(from, Some(to));
        }
        let (from, latest) = self.history.latest(&from, Lookup::Existing);
        match latest.map_or(State::Absent, |version| version.state) {
            State::Absent
                if if_exists
                    && self
                        .history
                        .latest(&to, Lookup::Exact)
                        .1
                        .is_some_and(|it| it.state.table().is_some()) => {}
            State::Absent => {
                let state = self.unknown(
                    "renamed it before its definition was known",
                    Lineage::default(),
                );
                self.relocate(from, &to, state);
            }
            state => self.relocate(from, &to, state),
        }
    }

    fn relocate(&mut self, from: TableName, to: &TableName, mut state: State) {
        let (to, _) = self.history.latest(to, Lookup::Exact);
        match &mut state {
            State::Defined(table) => {
                let table = Arc::make_mut(table);
                table.name = to.clone();
                lineage::remember(&mut table.former_names, from.clone());
            }
            State::Unknown { lineage, .. } => lineage::remember(&mut lineage.tables, from.clone()),
            State::Absent => {}
        }
        self.set(&from, State::Absent);
        self.report(&to, Some(from), Effect::Altered, &state);
        self.set(&to, state);
    }

    fn drop_table(&mut self, name: &TableName, lookup: Lookup) {
        let (name, _) = self.history.latest(name, lookup);
        self.report(&name, None, Effect::Dropped, &State::Absent);
        self.set(&name, State::Absent);
    }

    /// Thread ids start again after a crash, which logs no drops; so the event's flag must agree.
    fn is_temporary(&self, name: &TableName) -> bool {
        self.session.uses_temporary_table
            && self
                .history
                .temporary
                .contains(&(self.session.thread_id, name.clone()))
    }

    fn rename_temporary(&mut self, from: TableName, to: Option<TableName>) {
        if let Some(to) = to {
            self.history
                .temporary
                .remove(&(self.session.thread_id, from));
            self.history.temporary.insert((self.session.thread_id, to));
        }
    }

    fn not_understood(&self, cause: &NotUnderstood, lineage: Lineage) -> State {
        self.unknown(&format!("could not be followed, since {cause}"), lineage)
    }

    fn unknown(&self, what: &str, lineage: Lineage) -> State {
        State::Unknown {
            reason: format!("the statement at {} {what}", self.place).into(),
            lineage,
        }
    }

    fn after(&self) -> LogOffset {
        LogOffset {
            offset: self.at.offset + 1,
            ..self.at
        }
    }

    fn set(&mut self, name: &TableName, state: State) {
        let origin = Origin::Statement(self.place.clone());
        self.history.push(
            name,
            Version {
                from: self.after(),
                state,
                origin,
            },
        );
    }

    fn report(
        &mut self,
        name: &TableName,
        renamed_from: Option<TableName>,
        effect: Effect,
        state: &State,
    ) {
        self.changes.push(TableChange {
            name: name.clone(),
            renamed_from,
            effect,
            table: state.table().cloned(),
        });
    }
}
