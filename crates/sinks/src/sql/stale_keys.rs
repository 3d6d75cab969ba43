//! Finds the target's rows that the source no longer has, while a snapshot copies a table again.
//!
//! When the copy begins, a helper table lists the keys that the target has. Each row that arrives
//! removes its key, in the same transaction. The rows that are still listed at the end are deleted.

use binlog::rows::Operation;

use super::SqlContext;
use super::binding::{RowChange, TableBinding};
use super::fold::StatementRow;
use super::own_rows::OwnRows;
use super::postgres::cascade::{RESUME_FOREIGN_KEYS, suspend_foreign_keys};
use super::settings::{QualifiedName, SqlDialect};
use super::statements;
use super::table::{Dependencies, TargetTable};
use super::target::{Target, TargetError};
use super::text::Sql;
use super::writer::RowWriter;

/// How much of a TEXT or BLOB key the helper table's index covers.
const PREFIX_LEN: usize = 64;

/// One table is copied at a time, so a sink needs only one.
pub(super) fn table_name(context: &SqlContext) -> QualifiedName {
    context.helper_table("stale_keys")
}

pub(super) async fn drop_table(
    target: &mut Target,
    context: &SqlContext,
) -> Result<(), TargetError> {
    let name = table_name(context);
    match target.describe(&name).await? {
        Some(_) => {
            target
                .run(&format!("DROP TABLE {}", target.flavor.quote_table(&name)))
                .await
        }
        None => Ok(()),
    }
}

/// Creates the helper table, with the keys of the `own` rows of `table`.
pub(super) async fn create_table(
    target: &mut Target,
    context: &SqlContext,
    (binding, table): (&TableBinding, &TargetTable),
    own: &OwnRows,
) -> Result<(), TargetError> {
    let (flavor, stale_keys) = (binding.flavor, binding_of(context, binding));
    let (mut columns, mut index) = (Vec::new(), Vec::new());
    for (key, own) in binding
        .lookup_columns
        .iter()
        .zip(&stale_keys.lookup_columns)
    {
        let column = table
            .columns
            .iter()
            .find(|it| flavor.quote(&it.name) == key.name);
        let column = column.expect("a binding's columns are the table's");
        let collation = column.collation.as_ref().map(|it| format!("COLLATE {it}"));
        let (name, ty) = (&own.name, &column.full_type);
        columns.push(format!(
            "{name} {ty} {} NULL",
            collation.unwrap_or_default()
        ));
        index.push(
            match column.kind.ends_with("text") || column.kind.ends_with("blob") {
                true if flavor == SqlDialect::MySql => format!("{name}({PREFIX_LEN})"),
                _ => name.clone(),
            },
        );
    }
    let (helper, columns, index) = (&stale_keys.table, columns.join(","), index.join(","));
    let creation = match flavor {
        SqlDialect::MySql => {
            format!("(id SERIAL PRIMARY KEY,{columns},KEY ({index})) ENGINE=InnoDB")
        }
        SqlDialect::Postgres => format!("({columns})"),
    };
    target
        .run(&format!("CREATE TABLE {helper} {creation}"))
        .await?;
    let (mut fill, [into, from]) = (Sql::new(flavor), [&stale_keys, binding].map(key_list));
    own.put_condition(fill.put(&format!(
        "INSERT INTO {helper} ({into}) SELECT {from} FROM {}",
        binding.table
    )));
    target.execute_without_limit(&fill).await?;
    match flavor {
        SqlDialect::MySql => Ok(()),
        SqlDialect::Postgres => {
            (target.run_without_limit(&format!(
                "CREATE INDEX ON {helper} ({index}); ANALYZE {helper}"
            )))
            .await
        }
    }
}

fn key_list(binding: &TableBinding) -> String {
    Vec::from_iter(binding.lookup_columns.iter().map(|it| it.name.as_str())).join(",")
}

/// The binding that deletes `binding`'s keys from the helper table. Its columns have fixed names, so
/// that DDL on the table does not affect it.
pub(super) fn binding_of(context: &SqlContext, binding: &TableBinding) -> TableBinding {
    let mut columns = binding.lookup_columns.clone();
    for (index, column) in columns.iter_mut().enumerate() {
        column.name = format!("key{index}");
    }
    let name = table_name(context);
    TableBinding {
        table: binding.flavor.quote_table(&name),
        name,
        lookup_columns: columns.clone(),
        columns,
        is_key_unique: true,
        dependencies: Dependencies::default(),
        has_counter: false,
        checks_generated: false.into(),
        events: None,
        children: Vec::new(),
        stale_keys: None,
        deletion_mark: None,
        ..binding.clone()
    }
}

/// The change of the helper table that keeps the row of `change`. `None` for a delete.
pub(super) fn keep(binding: &TableBinding, change: &RowChange) -> Option<RowChange> {
    (change.operation != Operation::Delete && !change.key.is_empty()).then(|| RowChange {
        operation: Operation::Delete,
        key: statements::new_key(binding, &StatementRow::of(change)),
        values: Vec::new(),
        moves: false,
        checks_foreign_keys: change.checks_foreign_keys,
        skips_check_constraints: false,
        time_zone: None,
        logged: None,
        prefers_event: false,
        needs_event: None,
    })
}

fn join_condition(binding: &TableBinding, stale_keys: &TableBinding) -> String {
    let (table, helper) = (&binding.table, &stale_keys.table);
    let pairs = binding
        .lookup_columns
        .iter()
        .zip(&stale_keys.lookup_columns);
    Vec::from_iter(pairs.map(|(a, b)| format!("{table}.{}={helper}.{}", a.name, b.name)))
        .join(" AND ")
}

impl RowWriter {
    /// Marks the listed rows as deleted.
    pub(super) async fn mark_stale_rows(
        &mut self,
        binding: &TableBinding,
        stale_keys: &TableBinding,
        own: &OwnRows,
    ) -> Result<(), TargetError> {
        let (mut sql, matches) = (
            Sql::new(binding.flavor),
            join_condition(binding, stale_keys),
        );
        own.put_removal(&mut sql);
        own.put_condition(&mut sql);
        sql.put(&format!(
            " AND EXISTS (SELECT 1 FROM {} WHERE {matches})",
            stale_keys.table
        ));
        self.target.execute_without_limit(&sql).await
    }

    /// Deletes the listed rows. With `conflicting`, only those that have one of its unique values.
    /// Nothing cascades, since each child table has its own copy.
    pub(super) async fn delete_stale_rows(
        &mut self,
        binding: &TableBinding,
        stale_keys: &TableBinding,
        conflicting: Option<&RowChange>,
    ) -> Result<(), TargetError> {
        let (target, table, helper) = (&mut self.target, &binding.table, &stale_keys.table);
        let matches = join_condition(binding, stale_keys);
        let put_condition =
            |sql: &mut _| put_condition(sql, binding, (helper, &matches), conflicting);
        target.check_foreign_keys(false).await?;
        let is_postgres = binding.flavor == SqlDialect::Postgres;
        let is_suspended = is_postgres
            && suspend_foreign_keys(target, (table, &binding.children), true, put_condition)
                .await?;
        let mut sql = Sql::new(binding.flavor);
        put_condition(sql.put("DELETE FROM ").put(table));
        match conflicting {
            Some(_) => _ = target.execute(&sql).await?,
            None if is_postgres => target.run_without_limit(&sql.text).await?,
            // MySQL 5.7 would scan the whole table for a subquery.
            None => {
                let join = format!("DELETE {table} FROM {helper} JOIN {table} ON {matches}");
                target.run_without_limit(&join).await?;
            }
        }
        match is_suspended {
            true => target.run(RESUME_FOREIGN_KEYS).await,
            false => Ok(()),
        }
    }
}

fn put_condition<'r>(
    sql: &mut Sql<'r>,
    binding: &TableBinding,
    (helper, matches): (&str, &str),
    conflicting: Option<&'r RowChange>,
) {
    sql.put(&format!(
        " WHERE EXISTS (SELECT 1 FROM {helper} WHERE {matches})"
    ));
    if let Some(change) = conflicting {
        statements::conflicts(sql.put(" AND "), binding, &Vec::from_iter(&change.values));
    }
}
