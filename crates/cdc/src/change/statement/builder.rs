//! Builds the change for a logged statement.
//!
//! [`match_statement`] decides whether it passes the table filter. This module describes it in Canal's
//! terms, and stops the stream if its text would reveal or lose what the column rules or the format omit.

use std::sync::Arc;

use binlog::charset::Charset;
use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use binlog::query::QueryEvent;
use binlog::table::TableName;

use super::{AffectedTable, CanalEventType, StatementChange, StatementRole, needs_rows};
use crate::change::StreamConfig;
use crate::change::tables::{has_column_rules, may_be_view};
use crate::change::text::charset;
use crate::filter::MatchError;
use crate::filter::rows::{RowsConsumer, check_ddl};
use crate::filter::statement::{
    NameFilter, StatementMatch, match_statement, mixes_bare_names, rows_query_passes,
};
use crate::limits;
use crate::schema::Effect;
use crate::schema::baseline::quoted;
use crate::schema::table::TableSchema;
use crate::sql::{
    self, Action, DataVerb, Definition, Dialect, FirstClause, NameList, ObjectKind, ObjectName,
    ParsedStatement, Statement, credentials, generated,
};

/// Builds the [`StatementChange`] for the statement at `at`.
pub(crate) struct StatementBuilder<'a> {
    pub config: &'a mut StreamConfig,
    pub at: LogOffset,
}

/// Where a statement stands in its transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StatementContext {
    Standalone,
    /// After BEGIN, where anything but DDL changes data.
    InTransaction,
    RolledBack,
}

/// A statement's bytes and how to read them.
#[derive(Clone, Copy)]
struct StatementText<'a> {
    text: &'a [u8],
    dialect: Dialect,
}

impl StatementText<'_> {
    fn decode(&self, text: &[u8]) -> String {
        let client = Charset::from_collation(self.dialect.collation);
        let client = client.filter(|client| *client != Charset::Binary);
        charset::decode(text, client.unwrap_or(Charset::Utf8mb4))
    }
}

impl StatementBuilder<'_> {
    /// The change for a QUERY event, if it has one. A rollback undoes only DML.
    pub(crate) fn statement(
        &mut self,
        query: &QueryEvent<'_>,
        format: &FormatDescription,
        context: StatementContext,
    ) -> Result<Option<StatementChange>, String> {
        let text = query
            .text(limits::get())
            .map_err(|cause| cause.to_string())?;
        let logged = StatementText {
            text: &text,
            dialect: query.dialect(format),
        };
        let mut entry = StatementChange::new(
            StatementRole::Other,
            CanalEventType::Query,
            logged.decode(&text),
        );
        entry.default_database = String::from_utf8_lossy(query.database).into_owned();
        entry.dialect = Dialect {
            collation: 0,
            ..logged.dialect
        };
        if let Some(table) = self.emptied_memory_table(query, logged) {
            return self.memory_table_change(&table, entry);
        }
        let database = entry.default_database.clone();
        let parsed = sql::parse(&text, &database, logged.dialect);
        let passes = match &parsed.statement {
            Statement::Transaction => false,
            Statement::Data { .. } | Statement::Call | Statement::Unknown
                if context == StatementContext::RolledBack =>
            {
                false
            }
            // No consumer needs it, so it is dropped wherever it would stop the stream.
            statement if statement.is_rds_housekeeping() => {
                !self.config.needs.rows_only
                    && self.describe(&parsed, logged, context, &mut entry) == Ok(true)
            }
            _ => self.describe(&parsed, logged, context, &mut entry)?,
        };
        if !passes {
            return Ok(None);
        }
        if self.is_on_temporary_tables(&parsed, query) {
            // A mirror stops at the CREATE, since later statements would reach the real table.
            let needs = self.config.needs;
            if needs.rows_only && !(needs.is_mirror && entry.event_type == CanalEventType::Create) {
                return Ok(None);
            }
            (entry.role, entry.event_type) = (StatementRole::Other, CanalEventType::Query);
            entry.table.clear();
            entry.tables.clear();
        }
        let rules = &self.config.rules;
        if !rules.include_credentials
            && !entry.is_skipped(rules)
            && let Some(redacted) =
                credentials::redact(&entry.sql, &parsed.statement, logged.dialect)
        {
            (entry.sql, entry.is_redacted) = (redacted, true);
        }
        if entry.role == StatementRole::Data && entry.sql.contains(char::REPLACEMENT_CHARACTER) {
            let offset = self.at.offset;
            tracing::warn!(
                "the statement at offset {offset} holds bytes that are not text, and they are lost; set binlog_format=ROW on the source"
            );
        }
        Ok(Some(entry))
    }

    /// Fills in `entry`, or returns false if the statement is excluded.
    fn describe(
        &mut self,
        parsed: &ParsedStatement<'_>,
        logged: StatementText<'_>,
        context: StatementContext,
        entry: &mut StatementChange,
    ) -> Result<bool, String> {
        let statement = &parsed.statement;
        let (table, items) = match match_statement(statement, &mut self.config.tables)
            .map_err(|it| it.to_string())?
        {
            StatementMatch::Included { table, items } => (table, items),
            StatementMatch::Excluded => return Ok(false),
            StatementMatch::NoTables => return Ok(self.config.tables.takes_all()),
            StatementMatch::UnknownTables
                if *statement == Statement::Unknown && context == StatementContext::Standalone =>
            {
                return self.unknown(entry);
            }
            StatementMatch::UnknownTables => {
                entry.role = StatementRole::Data;
                let cause = || needs_rows(entry, "the filter cannot tell its tables");
                return self.hides_nothing().then_some(true).ok_or_else(cause);
            }
        };
        match (statement, table) {
            (Statement::Database { name, .. }, _) => {
                (entry.role, entry.database) = (StatementRole::Database, name.clone())
            }
            (Statement::DropTrigger { trigger, .. }, _) => {
                entry.database.clone_from(&trigger.database)
            }
            (Statement::Definition(definition), _) => self.definition(parsed, definition, entry)?,
            (Statement::List(list), _) => self.list(list, &items, logged, entry),
            (Statement::Data { verb, .. }, Some(table)) => {
                attribute_to(entry, table);
                entry.role = StatementRole::Data;
                entry.event_type = match verb {
                    DataVerb::Insert => CanalEventType::Insert,
                    DataVerb::Update => CanalEventType::Update,
                    DataVerb::Delete => CanalEventType::Delete,
                };
                self.check_data(statement, entry)?;
            }
            _ => {}
        }
        if matches!(entry.role, StatementRole::Table | StatementRole::Index) {
            let (rules, place) = (&self.config.rules.columns, (&self.config.schemas, self.at));
            for name in statement
                .written()
                .into_iter()
                .filter(|_| !rules.is_empty())
            {
                if self
                    .config
                    .tables
                    .passes(&name.database, &name.name)
                    .map_err(|it| it.to_string())?
                {
                    check_ddl(rules, place, &name.into(), RowsConsumer::Changes)?;
                }
            }
        }
        Ok(true)
    }

    /// Whether the SQL beside rows names only tables that pass with all their columns.
    pub(crate) fn text_passes(
        &mut self,
        text: &[u8],
        database: &str,
        dialect: Dialect,
    ) -> Result<bool, MatchError> {
        if !self.config.rules.columns.is_empty() && mixes_bare_names(text, dialect) {
            return Ok(false);
        }
        let hides_nothing = self.hides_nothing();
        let is_visible = |it: &ObjectName| Ok(self.is_fully_visible(it)? && !self.may_be_view(it));
        Ok(hides_nothing || rows_query_passes(text, database, dialect, is_visible)?)
    }

    fn may_be_view(&self, name: &ObjectName) -> bool {
        may_be_view(
            &self.config.rules,
            &self.config.schemas,
            self.at,
            &name.into(),
        )
    }

    pub(crate) fn has_all_columns(&self, name: &TableName) -> bool {
        !has_column_rules(&self.config.rules, &self.config.schemas, self.at, name)
    }

    /// The MEMORY table that the server has emptied at a restart. It logs that as a statement
    /// whatever `binlog_format` is, and MySQL gives it no thread id.
    fn emptied_memory_table(
        &self,
        query: &QueryEvent<'_>,
        logged: StatementText<'_>,
    ) -> Option<ObjectName> {
        let name = generated::deletes_all_rows(logged.text, logged.dialect)?;
        let is_in_memory = || {
            let table = self
                .config
                .schemas
                .describe(self.at, &TableName::from(&name));
            table.is_ok_and(|it| matches!(it.engine.as_deref(), Some("memory" | "heap")))
        };
        (query.thread_id == 0 || is_in_memory()).then_some(name)
    }

    /// A rows-only consumer receives it as the TRUNCATE that newer servers log.
    fn memory_table_change(
        &mut self,
        table: &ObjectName,
        mut entry: StatementChange,
    ) -> Result<Option<StatementChange>, String> {
        attribute_to(&mut entry, table);
        if self.config.needs.rows_only {
            let (database, name) = (quoted(&table.database), quoted(&table.name));
            entry.sql = format!("TRUNCATE TABLE {database}.{name}");
            entry.event_type = CanalEventType::Truncate;
        } else {
            (entry.role, entry.event_type) = (StatementRole::Data, CanalEventType::Delete);
        }
        let passes = self.config.tables.passes(&table.database, &table.name);
        Ok(passes.map_err(|it| it.to_string())?.then_some(entry))
    }

    /// Whether it is DDL on tables that only its session sees, which may be named like real ones.
    fn is_on_temporary_tables(&self, parsed: &ParsedStatement<'_>, query: &QueryEvent<'_>) -> bool {
        let (action, kind, name) = match &parsed.statement {
            Statement::Definition(it) => (it.action, it.kind, &it.name),
            Statement::List(it) if it.items.len() == 1 || it.action == Action::Drop => {
                (it.action, it.kind, &it.items[0].name)
            }
            _ => return false,
        };
        match (action, kind) {
            (Action::Create | Action::Drop, ObjectKind::Table | ObjectKind::Sequence) => {
                parsed.modifiers.is_temporary
            }
            (_, ObjectKind::Table | ObjectKind::Index) => {
                query.is_thread_specific
                    && (self.config.schemas).is_temporary(
                        self.at,
                        query.thread_id,
                        &TableName::from(name),
                    )
            }
            _ => false,
        }
    }

    fn unknown(&self, entry: &StatementChange) -> Result<bool, String> {
        if entry.is_skipped(&self.config.rules) {
            return Ok(false);
        }
        if !self.hides_nothing() {
            let cause = "the filter cannot tell which tables a statement touches";
            return Err(format!(
                "{cause}; match it with skip_ddl, or start after it"
            ));
        }
        if self.config.needs.rows_only {
            let offset = self.at.offset;
            tracing::warn!(
                "the statement at offset {offset} is not understood, so it changes no table here"
            );
        }
        Ok(true)
    }

    fn definition(
        &mut self,
        parsed: &ParsedStatement<'_>,
        definition: &Definition,
        entry: &mut StatementChange,
    ) -> Result<(), String> {
        let mut name = &definition.name;
        (entry.role, entry.event_type) = match (definition.kind, definition.action) {
            (ObjectKind::Index, Action::Drop) => (StatementRole::Index, CanalEventType::DropIndex),
            (ObjectKind::Index, _) => (StatementRole::Index, CanalEventType::CreateIndex),
            (ObjectKind::Table, Action::Truncate) => {
                (StatementRole::Other, CanalEventType::Truncate)
            }
            (ObjectKind::Table, Action::Create) => (StatementRole::Table, CanalEventType::Create),
            (ObjectKind::Table, _) => match parsed.first_clause() {
                FirstClause::AddIndex => (StatementRole::Table, CanalEventType::CreateIndex),
                FirstClause::DropIndex => (StatementRole::Table, CanalEventType::DropIndex),
                FirstClause::Rename => {
                    name = definition.renamed_to.as_ref().unwrap_or(name);
                    (StatementRole::Table, CanalEventType::Rename)
                }
                FirstClause::Other => (StatementRole::Table, CanalEventType::Alter),
            },
            _ => (StatementRole::Other, CanalEventType::Query),
        };
        attribute_to(entry, name);
        if entry.event_type == CanalEventType::Create && parsed.has_select() {
            return self.check_data(&parsed.statement, entry);
        }
        if entry.role == StatementRole::Table {
            let last_name = definition.renamed_to.as_ref().unwrap_or(name);
            let effect = match definition.action {
                Action::Create => Effect::Created,
                _ => Effect::Altered,
            };
            entry
                .tables
                .push(self.affected_table(last_name, effect, None, 0));
        }
        Ok(())
    }

    fn list(
        &self,
        list: &NameList,
        keep: &[bool],
        logged: StatementText<'_>,
        entry: &mut StatementChange,
    ) {
        let last_name = |index: usize| {
            let item = &list.items[index];
            item.renamed_to.as_ref().unwrap_or(&item.name)
        };
        attribute_to(
            entry,
            last_name(keep.iter().take_while(|&&keep| !keep).count()),
        );
        let cut =
            |keep: &[bool]| logged.decode(&list.retain_items(logged.text, logged.dialect, keep));
        if keep.contains(&false) {
            entry.sql = cut(keep);
        }
        let effect;
        (entry.role, entry.event_type, effect) = match (list.kind, list.action) {
            (ObjectKind::Table, Action::Drop) => {
                (StatementRole::Table, CanalEventType::Erase, Effect::Dropped)
            }
            (ObjectKind::Table, Action::Rename) => (
                StatementRole::Table,
                CanalEventType::Rename,
                Effect::Altered,
            ),
            _ => return,
        };
        // The server writes a DROP itself, so its first backtick or quote opens the first name.
        let verb = entry
            .sql
            .split(['`', '"'])
            .next()
            .filter(|verb| verb.len() < entry.sql.len());
        let verb = verb.unwrap_or("DROP TABLE ").to_owned();
        for index in (0..keep.len()).filter(|&index| keep[index]) {
            let name = last_name(index);
            let sql = match effect {
                Effect::Dropped => {
                    format!("{verb}{}.{}", quoted(&name.database), quoted(&name.name))
                }
                _ => cut(&(0..keep.len()).map(|it| it == index).collect::<Vec<_>>()),
            };
            let earlier = (0..index).filter(|&it| last_name(it) == name).count();
            entry
                .tables
                .push(self.affected_table(name, effect, Some(sql), earlier));
        }
    }

    /// Fails if a statement that changes rows cannot be delivered, since it can be neither trimmed
    /// nor dropped.
    fn check_data(&mut self, parsed: &Statement, entry: &StatementChange) -> Result<(), String> {
        if entry.is_skipped(&self.config.rules) {
            return Ok(());
        }
        for table in parsed.written().into_iter().chain(parsed.read()) {
            if !self.is_fully_visible(table).map_err(|it| it.to_string())? {
                return Err(needs_rows(
                    entry,
                    "its text uses excluded tables or columns, or tables with masks or row conditions",
                ));
            }
        }
        if parsed.existing().any(|it| self.may_be_view(it)) {
            let cause =
                "it uses a view or an unknown table, which may hold masked or filtered rows";
            return Err(needs_rows(entry, cause));
        }
        if self.config.needs.rows_only && entry.is_ddl() {
            return Err(needs_rows(entry, "this format holds only rows"));
        }
        Ok(())
    }

    /// The statement's effect on `name`. `earlier` counts the previous items that resulted in the
    /// same name.
    fn affected_table(
        &self,
        name: &ObjectName,
        effect: Effect,
        sql: Option<String>,
        earlier: usize,
    ) -> AffectedTable {
        let name = TableName::from(name);
        let folded = |it: &TableName| (it.database.to_lowercase(), it.table.to_lowercase());
        let changes = self.config.schemas.changes_at(self.at);
        let change = (changes.into_iter())
            .filter(|it| {
                folded(&it.name) == folded(&name)
                    && (it.effect == Effect::Dropped) == (effect == Effect::Dropped)
            })
            .nth(earlier);
        let (name, definition) = match change {
            Some(change) => (change.name, change.table),
            None if effect == Effect::Dropped => (name, None),
            None => {
                let unchanged = self.config.schemas.table_at(self.at, &name);
                (name, unchanged)
            }
        };
        AffectedTable {
            name,
            effect,
            sql,
            schema: definition.map(|table| self.without_excluded_columns(table)),
        }
    }

    pub(crate) fn without_excluded_columns(&self, table: Arc<TableSchema>) -> Arc<TableSchema> {
        if self.config.rules.columns.is_empty() {
            return table;
        }
        // Just after the statement, which may have given the table this name.
        let after = self.at.just_after();
        let later = self.config.schemas.future_of(after, &table.name);
        let rules = self.config.rules.columns.of(&table, &later);
        if rules.is_empty() {
            return table;
        }
        let kept: Vec<_> = (0..table.columns.len())
            .filter(|&it| rules.passes(&table.columns[it]))
            .collect();
        let key: Option<_> = table
            .primary_key
            .iter()
            .map(|it| kept.binary_search(it).ok())
            .collect();
        Arc::new(TableSchema {
            columns: kept
                .iter()
                .map(|&index| table.columns[index].clone())
                .collect(),
            primary_key: key.unwrap_or_default(),
            charset: table.charset,
            ..TableSchema::new(table.name.clone())
        })
    }

    fn hides_nothing(&self) -> bool {
        self.config.tables.takes_all() && self.config.rules.columns.is_empty()
    }

    /// Whether the table passes with all its columns.
    fn is_fully_visible(&mut self, table: &ObjectName) -> Result<bool, MatchError> {
        Ok(self.config.tables.passes(&table.database, &table.name)?
            && self.has_all_columns(&table.into()))
    }
}

fn attribute_to(entry: &mut StatementChange, name: &ObjectName) {
    entry.database.clone_from(&name.database);
    entry.table.clone_from(&name.name);
}
