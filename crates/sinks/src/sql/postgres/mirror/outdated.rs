//! The tables that must be copied again, until that copy begins.
//!
//! They are listed in the target, so that a mark commits with the statement that causes it.

use std::collections::BTreeSet;

use binlog::table::TableName;

use super::definition::{literal, quote_table};
use crate::sql::SqlContext;
use crate::sql::target::{Target, TargetError, cell};

fn helper(context: &SqlContext) -> String {
    quote_table(&context.helper_table("outdated"))
}

pub(super) async fn create_list(
    target: &mut Target,
    context: &SqlContext,
) -> Result<(), TargetError> {
    let columns =
        "source_database text, source_table text, PRIMARY KEY (source_database, source_table)";
    match target.describe(&context.helper_table("outdated")).await? {
        Some(_) => Ok(()),
        None => {
            target
                .run(&format!("CREATE TABLE {} ({columns})", helper(context)))
                .await
        }
    }
}

pub(super) async fn list(
    target: &mut Target,
    context: &SqlContext,
) -> Result<BTreeSet<TableName>, TargetError> {
    let rows = (target.query_text(&format!(
        "SELECT source_database, source_table FROM {}",
        helper(context)
    )))
    .await?;
    let name = |row| TableName {
        database: cell(row, 0).into(),
        table: cell(row, 1).into(),
    };
    Ok(rows.iter().map(name).collect())
}

pub(super) fn insertion(context: &SqlContext, name: &TableName) -> String {
    format!(
        "INSERT INTO {} VALUES {} ON CONFLICT DO NOTHING",
        helper(context),
        values(name)
    )
}

pub(super) fn deletion(context: &SqlContext, name: &TableName) -> String {
    format!(
        "DELETE FROM {} WHERE (source_database, source_table) = {}",
        helper(context),
        values(name)
    )
}

fn values(name: &TableName) -> String {
    format!("({}, {})", literal(&name.database), literal(&name.table))
}
