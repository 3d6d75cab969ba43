//! Runs the source's foreign key actions in triggers, since the source does not log their rows.
//!
//! Real foreign keys would also check the rows, and refuse what the source's collations accept.

use std::collections::BTreeMap;

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::schema::table::TableSchema;
use cdc::snapshot::parents_of;
use cdc::sql::definition::{ForeignKey, ReferentialAction};
use foldhash::HashSet;

use super::definition::{MirrorTable, folded, is_collated, literal, quote, quote_table};
use super::outdated;
use crate::database::drift::positions;
use crate::sql::SqlContext;
use crate::sql::position::digest;
use crate::sql::postgres::FOREIGN_KEY_CHECKS;
use crate::sql::settings::QualifiedName;
use crate::sql::target::{Target, TargetError, cell};
use crate::sql::text::{Param, Sql};

const TABLES: &str = "SELECT schemaname::text, tablename::text FROM pg_tables";
/// The functions whose names start with the parameter, each with the table of its trigger.
const FUNCTIONS: &str = "SELECT p.oid::regprocedure::text, p.proname::text, n.nspname::text, c.relname::text
  FROM pg_proc p LEFT JOIN pg_trigger t ON t.tgfoid = p.oid LEFT JOIN pg_class c ON c.oid = t.tgrelid
  LEFT JOIN pg_namespace n ON n.oid = c.relnamespace WHERE starts_with(p.proname::text, $1)";

/// What the installed triggers cover.
#[derive(Default)]
pub(super) struct Triggers {
    /// The tables whose changes must keep their order.
    pub linked: HashSet<TableName>,
    /// Each parent with a child that its trigger changes.
    pub links: HashSet<(TableName, TableName)>,
    /// Whether one may mark a table as outdated.
    pub compare_text: bool,
}

/// Makes the triggers those of the foreign keys at `at`.
pub(super) async fn install(
    target: &mut Target,
    context: &SqlContext,
    at: LogOffset,
) -> Result<Triggers, TargetError> {
    let (mut triggers, mut bodies) = (
        Triggers::default(),
        BTreeMap::<_, (QualifiedName, String)>::new(),
    );
    let children = match context.settings.database.fallback.marks_deleted() {
        true => Vec::new(),
        false => context.schemas.tables_with_cascades_at(at),
    };
    let existing = match children.is_empty() {
        true => Vec::new(),
        false => target.query_text(TABLES).await?,
    };
    let existing = HashSet::from_iter(existing.iter().map(|it| (Some(cell(it, 0)), cell(it, 1))));
    let mirrored = |table: &TableSchema| {
        let found = MirrorTable::of(context, table, at);
        let exists = existing.contains(&(found.name.schema.as_deref(), &*found.name.table));
        (exists && context.passes(&table.name)).then_some(found)
    };
    for child in &children {
        for (name, key) in parents_of(&context.schemas, at, child) {
            let (Ok(parent), true) = (context.schemas.describe(at, &name), key.has_action()) else {
                continue;
            };
            if let Some((from, to)) = mirrored(&parent).zip(mirrored(child))
                && let Some(actions) = actions(context, key, (&parent, &from), (child, &to))
            {
                bodies
                    .entry(name.clone())
                    .or_insert((from.name, String::new()))
                    .1 += &actions;
                triggers.compare_text |= positions(child, &key.columns)
                    .iter()
                    .any(|&it| is_collated(&child.columns[it]));
                triggers.linked.extend([name.clone(), child.name.clone()]);
                triggers.links.insert((name, child.name.clone()));
            }
        }
    }
    let helper = context.helper_table("cascade");
    let named = |(table, body): (QualifiedName, String)| {
        let id = digest(format!("{table}\0{body}").as_bytes());
        (format!("{}_{id:x}", helper.table), (table, body))
    };
    let (mut missing, mut statements) = (
        BTreeMap::from_iter(bodies.into_values().map(named)),
        Vec::new(),
    );
    let prefix = Param::text(&helper.table);
    for row in target
        .query(&Sql::with(target.flavor, FUNCTIONS, [&prefix]))
        .await?
    {
        let is_on = |it: &QualifiedName| {
            it.schema.as_deref() == Some(cell(&row, 2)) && it.table == cell(&row, 3)
        };
        match missing
            .get(cell(&row, 1))
            .is_some_and(|(table, _)| is_on(table))
        {
            true => _ = missing.remove(cell(&row, 1)),
            false => statements.push(format!("DROP FUNCTION {} CASCADE", cell(&row, 0))),
        }
    }
    for (name, (table, body)) in missing {
        let function = quote_table(&QualifiedName {
            table: name,
            ..helper.clone()
        });
        statements.push(format!(
            "CREATE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS {};
             CREATE TRIGGER {} AFTER UPDATE OR DELETE ON {} FOR EACH ROW
             WHEN (current_setting('{FOREIGN_KEY_CHECKS}', true) IS DISTINCT FROM 'off')
             EXECUTE FUNCTION {function}()",
            literal(&format!("BEGIN {body} RETURN NULL; END")),
            helper.table,
            quote_table(&table)
        ));
    }
    if !statements.is_empty() {
        target.run(&statements.join(";")).await?;
    }
    Ok(triggers)
}

/// The PL/pgSQL for one key. `None` if the mirror lacks one of its columns.
fn actions(
    context: &SqlContext,
    key: &ForeignKey,
    (parent, from): (&TableSchema, &MirrorTable),
    (child, to): (&TableSchema, &MirrorTable),
) -> Option<String> {
    let name = |table: &MirrorTable, index| {
        Some(quote(
            &table
                .columns
                .iter()
                .find(|it| it.source == Some(index))?
                .name,
        ))
    };
    let pair = |(own, other): (usize, usize)| {
        Some((
            name(to, own)?,
            name(from, other)?,
            is_collated(&child.columns[own]),
        ))
    };
    let pairs = positions(child, &key.columns)
        .into_iter()
        .zip(positions(parent, &key.parent_columns));
    let pairs: Vec<_> = pairs
        .map(pair)
        .collect::<Option<_>>()
        .filter(|it: &Vec<_>| it.len() == key.columns.len())?;
    let each = |separator: &str, text: &dyn Fn(&str, &str, bool) -> String| {
        Vec::from_iter(
            pairs
                .iter()
                .map(|(own, other, is_text)| text(own, other, *is_text)),
        )
        .join(separator)
    };
    let similar = each(" AND ", &|own, other, is_text| match is_text {
        true => format!(
            "{}={}",
            folded(&format!("c.{own}")),
            folded(&format!("OLD.{other}"))
        ),
        false => format!("c.{own}=OLD.{other}"),
    });
    let equals = |row: &str| each(" AND ", &|own, other, _| format!("c.{own}={row}.{other}"));
    let (table, found) = (
        quote_table(&to.name),
        format!("WHERE {similar} AND {}", equals("OLD")),
    );
    let is_changed = each(" OR ", &|_, other, _| {
        format!("NEW.{other} IS DISTINCT FROM OLD.{other}")
    });
    let mut text = String::new();
    for (action, is_delete) in [(key.on_delete, true), (key.on_update, false)] {
        let values = match action {
            ReferentialAction::Cascade => each(",", &|own, other, _| format!("{own}=NEW.{other}")),
            ReferentialAction::SetNull => each(",", &|own, _, _| format!("{own}=NULL")),
            ReferentialAction::Restrict => continue,
        };
        text += &match (is_delete, action) {
            (true, ReferentialAction::Cascade) => {
                format!("IF TG_OP='DELETE' THEN DELETE FROM {table} c {found};")
            }
            (true, _) => format!("IF TG_OP='DELETE' THEN UPDATE {table} c SET {values} {found};"),
            (false, _) => format!(
                "IF TG_OP='UPDATE' AND ({is_changed}) THEN UPDATE {table} c SET {values} {found};"
            ),
        };
        // Only the source knows whether its collation takes such a row for a child.
        if pairs.iter().any(|(_, _, is_text)| *is_text) {
            let (mark, is_new) = (outdated::insertion(context, &child.name), equals("NEW"));
            text += &format!(
                "IF EXISTS (SELECT FROM {table} c WHERE {similar} AND ({is_new}) IS NOT TRUE) THEN {mark}; END IF;"
            );
        }
        text += "END IF;";
    }
    Some(text)
}
