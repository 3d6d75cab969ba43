//! The rules for logged statements: which tables decide whether one passes a filter, and what a
//! replica receives of one that names both included and excluded tables.
//!
//! The event rewriter and the change stream both start from [`match_statement`].

use super::rewrite::ColumnFilter;
use super::tables::is_shadow;
use super::{ConsumerKind, MatchError, Matcher};
use crate::sql::{self, Dialect, ObjectName, ParsedStatement, Statement};

/// A default database that no real one can be.
pub(crate) const UNQUALIFIED: &str = "\0";

/// Decides tables and databases by name, for one consumer.
pub(crate) trait NameFilter {
    fn passes(&mut self, database: &str, table: &str) -> Result<bool, MatchError>;

    /// Whether some table of the database, existing or not, could pass.
    fn database_may_pass(&mut self, database: &str) -> Result<bool, MatchError>;
}

/// For tables that the table filter has been asked about already.
pub(crate) struct AllTables;

impl NameFilter for AllTables {
    fn passes(&mut self, _: &str, _: &str) -> Result<bool, MatchError> {
        Ok(true)
    }

    fn database_may_pass(&mut self, _: &str) -> Result<bool, MatchError> {
        Ok(true)
    }
}

/// How a statement relates to a [`NameFilter`].
pub(crate) enum StatementMatch<'a> {
    /// It changes no table or database.
    NoTables,
    /// Its tables cannot be determined.
    UnknownTables,
    Excluded,
    /// It changes something that passes, and perhaps other tables too.
    Included {
        /// The first written table that passes. `None` if its database decided.
        table: Option<&'a ObjectName>,
        /// For a [`Statement::List`], whether each item has a name that passes.
        items: Vec<bool>,
    },
}

/// A statement follows the tables that it writes. One that names no table follows its database.
pub(crate) fn match_statement<'a>(
    statement: &'a Statement,
    filter: &mut impl NameFilter,
) -> Result<StatementMatch<'a>, MatchError> {
    let (mut table, mut items) = (None, Vec::new());
    let passes = match statement {
        Statement::Transaction | Statement::Instance => return Ok(StatementMatch::NoTables),
        Statement::Call | Statement::Unknown => return Ok(StatementMatch::UnknownTables),
        Statement::Database { name, .. } => filter.database_may_pass(name)?,
        Statement::DropTrigger { trigger, .. } => filter.database_may_pass(&trigger.database)?,
        Statement::List(list) => {
            for item in &list.items {
                let passing = first_where(true, item.names(), filter)?;
                items.push(passing.is_some());
                table = table.or(passing);
            }
            table.is_some()
        }
        Statement::System(_) | Statement::Definition(_) | Statement::Data { .. } => {
            table = first_where(true, statement.written(), filter)?;
            table.is_some()
        }
    };
    Ok(match passes {
        true => StatementMatch::Included { table, items },
        false => StatementMatch::Excluded,
    })
}

/// The first of `tables` whose verdict is `passes`.
fn first_where<'a>(
    passes: bool,
    tables: impl IntoIterator<Item = &'a ObjectName>,
    filter: &mut impl NameFilter,
) -> Result<Option<&'a ObjectName>, MatchError> {
    for table in tables {
        if filter.passes(&table.database, &table.name)? == passes {
            return Ok(Some(table));
        }
    }
    Ok(None)
}

/// Whether the SQL that a server logs beside rows may be delivered: its tables must be known, and all
/// must be `visible`, including those that it only reads.
pub(crate) fn rows_query_passes(
    text: &[u8],
    default_database: &str,
    dialect: Dialect,
    mut visible: impl FnMut(&ObjectName) -> Result<bool, MatchError>,
) -> Result<bool, MatchError> {
    let tables = sql::classify(text, default_database, dialect)
        .tables()
        .unwrap_or_default();
    (tables.iter()).try_fold(!tables.is_empty(), |all, table| Ok(all && visible(table)?))
}

/// Whether the text names tables both with and without a database. The log does not say which
/// database the bare names are in, unless the written table is among them.
pub(crate) fn mixes_bare_names(text: &[u8], dialect: Dialect) -> bool {
    let tables = sql::classify(text, UNQUALIFIED, dialect).tables();
    let is_bare = |it: &ObjectName| it.database == UNQUALIFIED;
    tables.is_some_and(|it| it.iter().any(is_bare) && !it.iter().all(is_bare))
}

/// One subscription's view of a [`Matcher`], as a replica sees it.
pub struct SubscriptionFilter<'a> {
    pub matcher: &'a mut Matcher,
    pub subscription: usize,
    pub columns: Option<&'a mut ColumnFilter>,
}

impl<'a> SubscriptionFilter<'a> {
    /// By table only.
    pub fn new(matcher: &'a mut Matcher, subscription: usize) -> Self {
        Self {
            matcher,
            subscription,
            columns: None,
        }
    }
}

impl NameFilter for SubscriptionFilter<'_> {
    fn passes(&mut self, database: &str, table: &str) -> Result<bool, MatchError> {
        (self.matcher).passes(self.subscription, ConsumerKind::Replica, database, table)
    }

    fn database_may_pass(&mut self, database: &str) -> Result<bool, MatchError> {
        self.matcher.database_may_pass(self.subscription, database)
    }
}

/// What to send a replica in place of a statement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StatementVerdict {
    Keep,
    Drop,
    /// Send this text. It is never longer than the original, except that a DROP TRIGGER grows by
    /// the ten bytes of ` IF EXISTS`.
    Rewrite(Vec<u8>),
    /// The cause and the remedy. It names no excluded table and quotes nothing.
    Stop(String),
}

const MANUAL_REMEDY: &str = "make the change on the replica by hand and skip this transaction";

impl SubscriptionFilter<'_> {
    /// Decides what a replica receives of the text of a QUERY event.
    pub(crate) fn statement_verdict(
        &mut self,
        text: &[u8],
        default_database: &str,
        dialect: Dialect,
    ) -> StatementVerdict {
        if self.matcher.filter().is_unfiltered(self.subscription) && self.columns.is_none() {
            return StatementVerdict::Keep;
        }
        let parsed = sql::parse(text, default_database, dialect);
        let verdict = self.verdict(&parsed.statement, text, dialect);
        (verdict.and_then(|it| self.under_column_rules(it, &parsed)))
            .unwrap_or_else(|error| StatementVerdict::Stop(error.to_string()))
    }

    fn under_column_rules(
        &mut self,
        verdict: StatementVerdict,
        parsed: &ParsedStatement<'_>,
    ) -> Result<StatementVerdict, MatchError> {
        if self.columns.is_none()
            || matches!(verdict, StatementVerdict::Drop | StatementVerdict::Stop(_))
        {
            return Ok(verdict);
        }
        let mut written = Vec::new();
        for name in parsed.statement.written() {
            written.extend(first_where(true, [name], self)?.map(Into::into));
        }
        Ok(
            match self
                .columns
                .as_ref()
                .map(|it| it.check_statement(parsed, &written))
            {
                Some(Err(_)) if parsed.statement.is_rds_housekeeping() => StatementVerdict::Drop,
                Some(Err(cause)) => StatementVerdict::Stop(cause),
                _ => verdict,
            },
        )
    }

    fn verdict(
        &mut self,
        statement: &Statement,
        text: &[u8],
        dialect: Dialect,
    ) -> Result<StatementVerdict, MatchError> {
        use StatementMatch::*;
        use StatementVerdict::*;
        Ok(match (match_statement(statement, self)?, statement) {
            (NoTables, _) => Keep,
            (Excluded, _) => Drop,
            (UnknownTables, Statement::Call) => Stop(format!(
                "a stored function call was logged as a statement, so the filter cannot tell which tables it changed; \
                 set binlog_format=ROW on the source, then {MANUAL_REMEDY}"
            )),
            (UnknownTables, _) => Stop(format!(
                "the filter cannot tell which tables a statement touches; \
                 read past it with an unfiltered subscription, or {MANUAL_REMEDY}"
            )),
            // The replica has the trigger exactly if its table passes, so it can tell what we cannot.
            (
                _,
                &Statement::DropTrigger {
                    if_exists_at: Some(at),
                    ..
                },
            ) => Rewrite([&text[..at], b" IF EXISTS", &text[at..]].concat()),
            (Included { table: None, .. }, _) => Keep,
            (Included { items, .. }, Statement::List(list)) => {
                for item in &list.items {
                    if let Some(passing) = first_where(true, item.names(), self)?
                        && let Some(excluded) = first_where(false, item.names(), self)?
                    {
                        return Ok(crossing_rename(passing, &[excluded]));
                    }
                }
                match items.contains(&false) {
                    true => Rewrite(list.retain_items(text, dialect, &items)),
                    false => Keep,
                }
            }
            (
                Included {
                    table: Some(table), ..
                },
                _,
            ) => self.indivisible(statement, table)?,
        })
    }

    /// The verdict on a statement that cannot be split, and that writes the included `table`.
    fn indivisible(
        &mut self,
        statement: &Statement,
        table: &ObjectName,
    ) -> Result<StatementVerdict, MatchError> {
        let mut excluded = Vec::new();
        for name in statement.written().into_iter().chain(statement.read()) {
            excluded.extend(first_where(false, [name], self)?);
        }
        Ok(match statement {
            _ if excluded.is_empty() => StatementVerdict::Keep,
            _ if statement.is_rds_housekeeping() => StatementVerdict::Drop,
            Statement::Definition(it) if it.renamed_to.is_some() => {
                crossing_rename(table, &excluded)
            }
            Statement::Data { .. } => StatementVerdict::Stop(format!(
                "a change to {table} was logged as a statement that also uses an excluded table; \
                 set binlog_format=ROW on the source, then {MANUAL_REMEDY}"
            )),
            _ => StatementVerdict::Stop(format!(
                "a statement on {table} needs a table that the filter excludes; \
                 include that table and copy it to the replica, or {MANUAL_REMEDY}"
            )),
        })
    }
}

fn crossing_rename(passing: &ObjectName, excluded: &[&ObjectName]) -> StatementVerdict {
    let remedy = if excluded.iter().any(|table| is_shadow(&table.name)) {
        "a replica needs the shadow tables of an online schema change, so do not exclude them; this time,"
    } else {
        "change the filter so that both names pass, or"
    };
    StatementVerdict::Stop(format!(
        "{passing} is renamed to or from a name that the filter excludes; {remedy} {MANUAL_REMEDY}"
    ))
}

#[cfg(test)]
mod tests;
