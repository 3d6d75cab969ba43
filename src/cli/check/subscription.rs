//! Checks a subscription's rules against the source's tables. No I/O.

use std::error::Error;
use std::sync::Arc;

use binlog::table::TableName;
use cdc::diagnostic::Diagnostic;
use cdc::filter::rows::RowsConsumer;
use cdc::filter::{ConsumerKind, Matcher, RuleKind, TableFilter, TableRules};
use cdc::schema::{FutureSchema, NOW};
use sinks::SourceTable;

use super::counted;
use super::tables::Listing;
use crate::relay::settings::SubscriptionSettings;

const LINE_LEN: usize = 100;

/// Gives the tables that pass.
pub(super) fn check(
    subscription: &SubscriptionSettings,
    listing: Option<&Listing>,
    diagnostics: &mut Vec<Diagnostic>,
) -> Vec<SourceTable> {
    evaluate(subscription, listing, diagnostics).unwrap_or_else(|error| {
        diagnostics.push(Diagnostic::error(error.to_string()));
        Vec::new()
    })
}

fn evaluate(
    subscription: &SubscriptionSettings,
    listing: Option<&Listing>,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Vec<SourceTable>, Box<dyn Error>> {
    let mut matcher = compile(std::slice::from_ref(&subscription.rules))?;
    let Some(listing) = listing else {
        diagnostics.push(Diagnostic::ok(
            "its filter is valid; its tables are unknown until the source answers",
        ));
        return Ok(Vec::new());
    };
    let consumer_kind = match subscription.sink {
        Some(_) => ConsumerKind::Changes,
        None => ConsumerKind::Replica,
    };
    let mut passes =
        |name: &TableName| matcher.passes(0, consumer_kind, &name.database, &name.table);
    let mut tables = Vec::new();
    for name in &listing.tables {
        tables.extend(passes(name)?.then(|| name.clone()));
    }
    diagnostics.push(listed(&tables, &listing.tables));
    diagnostics.extend(unmatched(&subscription.rules, &listing.tables)?);
    let (rules, later) = (&subscription.changes, FutureSchema::default());
    let unmatched_columns = rules.columns.unmatched(&listing.schemas, NOW);
    let has_unmatched = !unmatched_columns.is_empty();
    diagnostics.extend(unmatched_columns.into_iter().map(Diagnostic::error));
    let is_delivered = |name: &TableName| tables.binary_search(name).is_ok();
    for table in rules.columns.undelivered(&listing.tables, is_delivered) {
        diagnostics.push(Diagnostic::warning(format!(
            "there is a list of columns, a mask or a row condition for {}, which is not among its tables; check the name",
            qualified(table)
        )));
    }
    for key in &listing.foreign_keys {
        let (name, child, parent) = (&key.name, qualified(&key.child), qualified(&key.parent));
        let (has_child, has_parent) = (passes(&key.child)?, passes(&key.parent)?);
        if has_child && !has_parent {
            diagnostics.push(Diagnostic::warning(format!(
                "foreign key {name} of {child} points at {parent}, which is filtered out, so a \
                 replica or a copy with that key rejects the rows; include {parent}"
            )));
        } else if has_parent && !has_child {
            diagnostics.push(Diagnostic::warning(format!(
                "foreign key {name} of {child}, which is filtered out, points at {parent}; \
                 include {child} if consumers need the rows that refer to it"
            )));
        }
        if has_child && !key.actions.is_empty() && !listing.logs_cascades {
            diagnostics.push(Diagnostic::warning(format!(
                "foreign key {name} of {child} has {}, and this server leaves cascades out of \
                 its binlog, so only a replica that also has {parent} sees them; change those \
                 rows with statements of their own, or use MySQL 9.6 without \
                 innodb_native_foreign_keys",
                key.actions.join(" and ")
            )));
        }
    }
    let described = |name: TableName| {
        let schema = listing.schemas.table_at(NOW, &name);
        let mut hidden = Vec::new();
        if let Some(table) = &schema {
            let columns = rules.columns.of(table, &later);
            let about = |text| format!("{}: {text}", qualified(&name));
            diagnostics.extend(
                columns
                    .unlisted_exclusions()
                    .map(about)
                    .map(Diagnostic::warning),
            );
            // A name that no table has is an error already.
            let stop = columns
                .misspelling(&listing.schemas, NOW)
                .filter(|_| !has_unmatched);
            diagnostics.extend(stop.map(about).map(Diagnostic::error));
            let problem = (columns.check(RowsConsumer::Changes))
                .and(columns.check_foreign_keys(&listing.schemas, NOW));
            // The subscription may be meant for Canal clients.
            let for_replicas = columns
                .check(RowsConsumer::Replica)
                .err()
                .filter(|_| subscription.sink.is_none());
            match problem {
                Err(cause) => diagnostics.push(Diagnostic::error(about(cause))),
                Ok(()) => diagnostics.extend(
                    for_replicas
                        .map(|it| Diagnostic::warning(about(format!("on the MySQL port, {it}")))),
                ),
            }
            let all = table.columns.iter().enumerate();
            let left_out =
                all.filter(|&(index, it)| !columns.passes(it) || rules.hides_secret(table, index));
            hidden.extend(left_out.map(|(_, column)| column.name.clone()));
        }
        SourceTable {
            hidden,
            name,
            schema,
        }
    };
    Ok(tables.into_iter().map(described).collect())
}

fn compile(rules: &[TableRules]) -> Result<Matcher, Box<dyn Error>> {
    Ok(Matcher::new(Arc::new(TableFilter::compile(rules)?)))
}

fn qualified(name: &TableName) -> String {
    format!("{}.{}", name.database, name.table)
}

fn listed(tables: &[TableName], all: &[TableName]) -> Diagnostic {
    if tables.is_empty() {
        return Diagnostic::warning(
            "gets none of the tables that the source has now; `binrelay match` says why a name \
             does not pass",
        );
    }
    let is_system = |name: &&TableName| name.database == "mysql";
    let system_count = tables.iter().filter(is_system).count();
    let folds = system_count > 1 && system_count == all.iter().filter(is_system).count();
    let shown = tables.iter().filter(|name| !(folds && is_system(name)));
    let folded = folds.then(|| format!("and the server's own {system_count} in mysql"));
    let mut diagnostic = Diagnostic::ok(format!("gets {}:", counted(tables.len(), "table")));
    for name in shown.map(qualified).chain(folded) {
        match diagnostic.details.last_mut() {
            Some(line) if line.len() + name.len() < LINE_LEN => *line += &format!("  {name}"),
            _ => diagnostic.details.push(name),
        }
    }
    diagnostic
}

/// A warning for each pattern or name that matches no table.
fn unmatched(rules: &TableRules, tables: &[TableName]) -> Result<Vec<Diagnostic>, Box<dyn Error>> {
    let (mut entries, mut alone) = (Vec::new(), Vec::new());
    for (kind, lists) in [
        (RuleKind::Include, &rules.include),
        (RuleKind::Tables, &rules.tables),
        (RuleKind::Exclude, &rules.exclude),
    ] {
        for entry in lists.iter().flat_map(|list| kind.split(list)) {
            let mut rules = TableRules::default();
            match kind {
                RuleKind::Tables => rules.tables.push(entry.into()),
                _ => rules.include.push(entry.into()),
            }
            entries.push((alone.len(), kind, entry));
            alone.push(rules);
        }
    }
    if !entries.is_empty() {
        let mut matcher = compile(&alone)?;
        for name in tables {
            entries.retain(|&(index, ..)| {
                matcher.passes(index, ConsumerKind::Changes, &name.database, &name.table)
                    == Ok(false)
            });
        }
    }
    let warning = |(_, kind, entry)| {
        Diagnostic::warning(format!(
            "{kind} '{entry}' matches no table that the source has now; it must match the whole \
             of database.table"
        ))
    };
    Ok(entries.into_iter().map(warning).collect())
}
