//! Brings one table of the mirror to its definition.

use std::hash::{BuildHasher, RandomState};

use super::definition::{MirrorColumn, MirrorIndex, MirrorTable, quote, quote_table};
use crate::sql::add_column::Backfill;
use crate::sql::settings::QualifiedName;
use crate::sql::table::{TargetColumn, TargetTable};
use crate::sql::target::{Target, TargetError, cell};
use crate::sql::text::{Param, Sql};

/// One row for each column of each index. An expression has no name.
const INDEXES: &str =
    "SELECT c.relname::text, i.indisprimary::text, i.indisunique::text, a.attname::text
  FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
  CROSS JOIN unnest(i.indkey::int2[]) WITH ORDINALITY k(number, place)
  LEFT JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.number";
/// A cast between these keeps a value or fails.
const NUMBERS: [&str; 4] = ["smallint", "integer", "bigint", "numeric"];

/// What a statement did to a table's columns. Names are the mirror's.
pub(super) struct ColumnChanges {
    pub old_names: Vec<String>,
    /// For each column of the source's new version, its old name and whether it kept its values.
    /// `None` for a new column.
    pub origins: Vec<Option<(String, bool)>>,
}

/// What [`alter`] has done.
#[derive(Default)]
pub(super) struct Altered {
    /// Whether rows may lack values that the source's have.
    pub is_outdated: bool,
    pub has_new_key: bool,
}

/// Creates the schema of `table`, unless it exists.
pub(super) async fn create_schema(
    target: &mut Target,
    table: &QualifiedName,
) -> Result<(), TargetError> {
    let schema = quote(table.schema.as_deref().unwrap_or_default());
    let name = Param::text(&schema);
    // IF NOT EXISTS would need the privilege even if it exists.
    let lookup = Sql::with(
        target.flavor,
        "SELECT '' WHERE to_regnamespace($1) IS NOT NULL",
        [&name],
    );
    if target.query(&lookup).await?.is_empty() {
        target.run(&format!("CREATE SCHEMA {schema}")).await?;
    }
    Ok(())
}

pub(super) async fn create(target: &mut Target, table: &MirrorTable) -> Result<(), TargetError> {
    create_schema(target, &table.name).await?;
    let columns = Vec::from_iter(table.columns.iter().map(declaration)).join(",");
    target
        .run(&format!(
            "CREATE TABLE {} ({columns})",
            quote_table(&table.name)
        ))
        .await?;
    alter_indexes(target, table, &table.indexes).await.map(drop)
}

/// Without `changes`, columns are matched by name, and other columns stay.
pub(super) async fn alter(
    target: &mut Target,
    (existing, table): (&TargetTable, &MirrorTable),
    changes: Option<&ColumnChanges>,
) -> Result<Altered, TargetError> {
    let find = |name: &str| existing.columns.iter().find(|it| it.name == name);
    // For each column: the existing one, and whether the values that it will have are right.
    let origin = |column: &MirrorColumn| match changes.zip(column.source) {
        None => (find(&column.name), find(&column.name).is_some()),
        Some((changes, index)) => match &changes.origins[index] {
            Some((old, keeps_values)) => (find(old), find(old).is_some() && *keeps_values),
            None => (None, column.default != Backfill::Unknown),
        },
    };
    let origins = Vec::from_iter(table.columns.iter().map(origin));
    let (mut altered, mut steps) = (Altered::default(), Vec::new());
    for old in &existing.columns {
        let is_kept = origins
            .iter()
            .any(|(it, _)| it.is_some_and(|it| it.name == old.name));
        let is_mirrored = changes.is_some_and(|it| it.old_names.contains(&old.name));
        if !is_kept && (is_mirrored || table.columns.iter().any(|it| it.name == old.name)) {
            steps.push(format!("DROP COLUMN {}", quote(&old.name)));
        }
    }
    // Through other names, since columns may swap theirs.
    let renames =
        (table.columns.iter().zip(&origins).enumerate()).filter_map(|(place, (new, (old, _)))| {
            Some((old.filter(|it| it.name != new.name)?, place, new))
        });
    steps.extend(
        (renames.clone())
            .map(|(old, place, _)| format!("RENAME {} TO binrelay_{place}", quote(&old.name))),
    );
    steps.extend(
        renames.map(|(_, place, new)| format!("RENAME binrelay_{place} TO {}", quote(&new.name))),
    );
    for (column, &(old, is_right)) in table.columns.iter().zip(&origins) {
        let (name, ty) = (quote(&column.name), &column.ty);
        altered.is_outdated |= !is_right;
        let Some(old) = old else {
            steps.push(format!("ADD COLUMN {}", declaration(column)));
            continue;
        };
        let is_retyped = !has_type(target, old, ty).await?;
        if is_retyped {
            let is_cast =
                NUMBERS.contains(&&*old.kind) && NUMBERS.iter().any(|it| ty.starts_with(it));
            let value = if is_cast {
                format!("{name}::{ty}")
            } else {
                "NULL".into()
            };
            steps.push(format!(
                "ALTER {name} DROP DEFAULT, ALTER {name} TYPE {ty} USING {value}"
            ));
            altered.is_outdated |= !is_cast || changes.is_none();
            altered.has_new_key |= existing.unique_keys.iter().any(|it| it.contains(&old.name));
        }
        // A partial row image omits the columns that get their defaults.
        match &column.default {
            _ if changes.is_none() && !is_retyped => {}
            Backfill::Value(value) => steps.push(format!("ALTER {name} SET DEFAULT {value}")),
            Backfill::Null | Backfill::Unknown => steps.push(format!("ALTER {name} DROP DEFAULT")),
        }
    }
    run_steps(target, table, &steps).await?;
    altered.has_new_key |= alter_indexes(target, table, &table.indexes).await?;
    // A dropped primary key leaves its columns NOT NULL.
    let is_key = |name| matches!(table.indexes.first(), Some(MirrorIndex::Primary(key)) if key.contains(name));
    let required = (table.columns.iter().zip(&origins))
        .filter(|(new, (old, _))| old.is_some_and(|it| !it.is_nullable) && !is_key(&new.name));
    let steps =
        Vec::from_iter(required.map(|(it, _)| format!("ALTER {} DROP NOT NULL", quote(&it.name))));
    run_steps(target, table, &steps).await?;
    Ok(altered)
}

/// Removes the rows and the mirror's indexes, after which any column can change.
pub(super) async fn clear(
    target: &mut Target,
    (existing, table): (&TargetTable, &MirrorTable),
) -> Result<(), TargetError> {
    target
        .run(&format!("TRUNCATE {}", quote_table(&existing.name)))
        .await?;
    alter_indexes(target, table, &[]).await.map(drop)
}

async fn run_steps(
    target: &mut Target,
    table: &MirrorTable,
    steps: &[String],
) -> Result<(), TargetError> {
    let name = quote_table(&table.name);
    match String::from_iter(steps.iter().map(|it| format!("ALTER TABLE {name} {it};"))) {
        text if text.is_empty() => Ok(()),
        text => target.run_without_limit(&text).await,
    }
}

fn declaration(column: &MirrorColumn) -> String {
    let (name, ty) = (quote(&column.name), &column.ty);
    match &column.default {
        Backfill::Value(value) => format!("{name} {ty} DEFAULT {value}"),
        Backfill::Null | Backfill::Unknown => format!("{name} {ty}"),
    }
}

/// `ty` may be a synonym.
async fn has_type(
    target: &mut Target,
    column: &TargetColumn,
    ty: &str,
) -> Result<bool, TargetError> {
    if column.full_type == ty {
        return Ok(true);
    }
    let sizes = |ty: &str| {
        let numbers = ty
            .split_once('(')
            .map_or("", |it| it.1)
            .split(|it: char| !it.is_ascii_digit());
        Vec::from_iter(
            numbers
                .filter_map(|it| it.parse::<u32>().ok())
                .filter(|it| *it > 0),
        )
    };
    let types = [Param::text(ty), Param::text(&column.full_type)];
    let same = Sql::with(
        target.flavor,
        "SELECT '' WHERE to_regtype($1) = to_regtype($2)",
        &types,
    );
    Ok(sizes(ty) == sizes(&column.full_type) && !target.query(&same).await?.is_empty())
}

/// Leaves other people's indexes alone. Returns whether it has dropped a unique one.
async fn alter_indexes(
    target: &mut Target,
    table: &MirrorTable,
    wanted: &[MirrorIndex],
) -> Result<bool, TargetError> {
    let (name, mut missing) = (quote_table(&table.name), Vec::from_iter(wanted));
    let (param, text) = (
        Param::text(&name),
        format!("{INDEXES} WHERE i.indrelid = to_regclass($1) ORDER BY 1, k.place"),
    );
    let rows = target
        .query(&Sql::with(target.flavor, &text, [&param]))
        .await?;
    let (mut statements, mut has_dropped_key) = (Vec::new(), false);
    for parts in rows.chunk_by(|a, b| cell(a, 0) == cell(b, 0)) {
        let (index, columns) = (
            cell(&parts[0], 0),
            Vec::from_iter(parts.iter().map(|it| cell(it, 3))),
        );
        let (is_primary, is_unique) = (cell(&parts[0], 1) == "true", cell(&parts[0], 2) == "true");
        let is_it = |wanted: &&MirrorIndex| match wanted {
            MirrorIndex::Primary(key) => is_primary && *key == columns,
            MirrorIndex::Unique(key) => is_unique && !is_primary && *key == columns,
            MirrorIndex::Referring(_) => index.starts_with(&wanted.name_prefix()),
        };
        if let Some(place) = missing.iter().position(is_it) {
            missing.remove(place);
        } else if is_primary {
            statements.push(format!(
                "ALTER TABLE {name} DROP CONSTRAINT {}",
                quote(index)
            ));
            has_dropped_key = true;
        } else if index.starts_with(MirrorIndex::PREFIX) {
            let schema = quote(table.name.schema.as_deref().unwrap_or_default());
            statements.push(format!("DROP INDEX {schema}.{}", quote(index)));
            has_dropped_key |= is_unique;
        }
    }
    statements.extend(
        missing
            .iter()
            .map(|it| it.creation(&name, RandomState::new().hash_one(0))),
    );
    if !statements.is_empty() {
        target.run_without_limit(&statements.join(";")).await?;
    }
    Ok(has_dropped_key)
}
