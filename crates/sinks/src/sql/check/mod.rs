//! Checks a SQL target for `binrelay check`. It uses EXPLAIN to test privileges without writing.

mod columns;

use std::collections::BTreeSet;

use binlog::format::ServerVersion;
use cdc::diagnostic::{Diagnostic, abbreviate_list};

use super::settings::{QualifiedName, SqlDialect, SqlSettings};
use super::table::TargetTable;
use super::target::{Target, TargetError, cell};
use super::text::{Param, Sql};
use crate::database::mapping;
use crate::database::mapping::check::CheckedMapping;
use crate::full_name;
use crate::{SinkError, SourceTable};

const TABLES_MAX: usize = 1000;
const MIRROR_PRIVILEGES: [&str; 9] = [
    "SELECT",
    "INSERT",
    "UPDATE",
    "DELETE",
    "CREATE",
    "DROP",
    "ALTER",
    "INDEX",
    "REFERENCES",
];

pub(crate) async fn check(
    settings: &SqlSettings,
    tables: &[SourceTable],
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    let mut target = Target::connect(&settings.url).await?;
    let query = match target.flavor {
        SqlDialect::MySql => "SELECT @@version, IF(@@read_only, 'on', 'off')",
        SqlDialect::Postgres => {
            "SELECT current_setting('server_version'), current_setting('transaction_read_only')"
        }
    };
    for row in target.query_text(query).await? {
        let (server, version) = (&settings.url.server, cell(&row, 0));
        diagnostics.push(Diagnostic::ok(format!(
            "logged in to the target {server}, version {version}"
        )));
        if cell(&row, 1) == "on" {
            diagnostics.push(Diagnostic::error(
                "the target is read-only; give the URL of its primary",
            ));
        }
    }
    check_positions(&mut target, &settings.position_table, diagnostics).await?;
    if settings.is_mirror {
        let lacking = missing_privileges(&mut target, &MIRROR_PRIVILEGES).await?;
        if !lacking.is_empty() {
            let lacking = lacking.join(", ");
            diagnostics.push(Diagnostic::error(format!(
                "a mirror runs DDL; grant the account {lacking} on the mirrored databases"
            )));
        }
        diagnostics.push(check_events(&mut target).await?);
    }
    if settings.is_postgres_mirror {
        return check_postgres_mirror(&mut target, settings, tables, diagnostics).await;
    }
    let wanted =
        (tables.iter()).filter(|it| !settings.is_ignored(&it.name.database, &it.name.table));
    let plans = mapping::check::plans(&settings.database, wanted, diagnostics);
    let name_of = |plan: &CheckedMapping<'_>| settings.target_of(plan.mapping, &plan.table.name);
    let (mut missing, mut lacking_sources) = (BTreeSet::new(), Vec::new());
    let (mut problems, mut keyed, mut count) = (Vec::new(), Vec::new(), 0);
    for plan in plans.iter().take(TABLES_MAX) {
        let name = name_of(plan);
        let inspected = inspect(&mut target, &name, true, settings.is_mirror).await?;
        let table = inspected.as_ref().and_then(|it| it.as_ref().ok());
        problems.extend(columns::check(settings, plan, table));
        problems.extend(columns::check_cascades(settings, plan, &plans, &mut target).await?);
        if (!plan.key.is_empty() || plan.table.schema.is_none()) && !plan.mapping.has_added_key() {
            keyed.push((
                table.map_or(&name, |it| &it.name).to_string(),
                &plan.table.name,
            ));
        }
        match inspected {
            None => {
                missing.insert(name.to_string());
                lacking_sources.push(full_name(&plan.table.name));
            }
            Some(Err(problem)) => problems.push(Diagnostic::error(problem)),
            Some(Ok(_)) => count += 1,
        }
    }
    if count > 0 {
        diagnostics.push(Diagnostic::ok(format!(
            "{count} of the target's tables can be written"
        )));
    }
    if plans.len() > TABLES_MAX {
        diagnostics.push(Diagnostic::ok(format!(
            "only the first {TABLES_MAX} tables were checked"
        )));
    }
    if !missing.is_empty() {
        let (missing, sources) = (
            abbreviate_list(&Vec::from_iter(missing)),
            abbreviate_list(&lacking_sources),
        );
        diagnostics.push(match settings.is_mirror {
            true => Diagnostic::warning(format!(
                "the target lacks {missing}; load them first, unless `start` lies before their CREATE TABLE"
            )),
            false => Diagnostic::error(format!(
                "the target lacks {missing}; create what is missing there, or exclude {sources}"
            )),
        });
    }
    mapping::check::warn_of_merged_targets(keyed, diagnostics);
    mapping::check::extend_abbreviated(diagnostics, problems);
    Ok(())
}

/// The mirror makes its tables itself, so it needs only the right to, and types that exist.
async fn check_postgres_mirror(
    target: &mut Target,
    settings: &SqlSettings,
    tables: &[SourceTable],
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    const MAY_CREATE: &str = "SELECT '' WHERE coalesce(has_schema_privilege(to_regnamespace($1), 'CREATE'), \
        has_database_privilege(current_database(), 'CREATE'))";
    let wanted =
        (tables.iter()).filter(|it| !settings.is_ignored(&it.name.database, &it.name.table));
    let schemas = wanted.filter_map(|it| {
        settings
            .target_of(&settings.database.fallback, &it.name)
            .schema
    });
    for schema in BTreeSet::from_iter(schemas) {
        let name = Param::text(target.flavor.quote(&schema));
        diagnostics.push(match target.query(&Sql::with(target.flavor, MAY_CREATE, [&name])).await?.is_empty() {
            true => Diagnostic::error(format!(
                "the account cannot create tables in the schema {schema}; grant it CREATE on the database, or on that schema if it exists"
            )),
            false => Diagnostic::ok(format!("the account can create tables in the schema {schema}")),
        });
    }
    for (key, ty) in &settings.types {
        let name = Param::text(ty);
        let lookup = Sql::with(
            target.flavor,
            "SELECT '' WHERE to_regtype($1) IS NOT NULL",
            [&name],
        );
        if !target.query(&lookup).await.is_ok_and(|it| !it.is_empty()) {
            diagnostics.push(Diagnostic::error(format!(
                "`types` gives {key} the type {ty}, which the target does not have"
            )));
        }
    }
    Ok(())
}

/// Reports whether a mirror can receive binlog events, and if not, the GRANT that allows it.
async fn check_events(target: &mut Target) -> Result<Diagnostic, SinkError> {
    if target.version_for_events().await?.is_some() {
        return Ok(Diagnostic::ok(
            "the account may run BINLOG statements, so rows that SQL could store differently are \
             applied as the source logged them, unless the target is older or of another kind \
             than the source",
        ));
    }
    let rows = target
        .query_text("SELECT @@version, CURRENT_USER()")
        .await?;
    let row = rows.into_iter().next().unwrap_or_default();
    let version = ServerVersion::parse(cell(&row, 0));
    let privilege = match (version.is_mariadb(), version.number) {
        (true, 100_502..) => "BINLOG REPLAY",
        (false, 80_018..) => "REPLICATION_APPLIER",
        (false, 80_000..) => "BINLOG_ADMIN, SYSTEM_VARIABLES_ADMIN",
        _ => "SUPER",
    };
    let (user, host) = cell(&row, 1).rsplit_once('@').unwrap_or_default();
    let [user, host] = [user, host].map(|it| SqlDialect::MySql.quote(it));
    Ok(Diagnostic::warning(
        "the account may not run BINLOG statements, so all rows are written as SQL, and the \
         mirror stops or marks a table where that cannot store the source's values; to have them \
         applied as on a replica, run on the target:",
    )
    .with(format!("GRANT {privilege} ON *.* TO {user}@{host};")))
}

async fn check_positions(
    target: &mut Target,
    name: &QualifiedName,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    let remedy = "or choose another `position_table`";
    diagnostics.push(match inspect(target, name, false, false).await? {
        Some(Ok(_)) => Diagnostic::ok(format!("the position is kept in {name}")),
        Some(Err(problem)) => Diagnostic::error(format!("{problem}, {remedy}")),
        None if may_create(target, name).await? => {
            Diagnostic::ok(format!("{name} will be created for the position"))
        }
        None => Diagnostic::error(format!(
            "the account cannot create {name}; grant it CREATE, {remedy}"
        )),
    });
    Ok(())
}

/// Checks that a table can be written. `None` if it does not exist.
async fn inspect(
    target: &mut Target,
    name: &QualifiedName,
    deletes: bool,
    takes_any_engine: bool,
) -> Result<Option<Result<TargetTable, String>>, SinkError> {
    let outcome = match target.describe(name).await {
        Ok(None) => return Ok(None),
        Ok(Some(TargetTable {
            nontransactional_engine: Some(engine),
            ..
        })) if !takes_any_engine => {
            return Ok(Some(Err(format!(
                "{name} uses the engine {engine}, which cannot roll back; change it to InnoDB"
            ))));
        }
        Ok(Some(table)) => explain_writes(target, &table, deletes)
            .await
            .map(|()| table),
        Err(error) => Err(error),
    };
    match outcome {
        Ok(table) => Ok(Some(Ok(table))),
        Err(TargetError::Transient(cause)) => Err(SinkError::Transient(cause)),
        Err(other) => Ok(Some(Err(format!(
            "cannot write to {name}: {}; grant SELECT, INSERT, UPDATE and DELETE on it",
            other.into_message()
        )))),
    }
}

async fn explain_writes(
    target: &mut Target,
    table: &TargetTable,
    deletes: bool,
) -> Result<(), TargetError> {
    let (flavor, name) = (target.flavor, target.flavor.quote_table(&table.name));
    let Some(column) = table.columns.iter().find(|it| !it.is_generated) else {
        return Ok(());
    };
    let column = flavor.quote(&column.name);
    let overriding = if flavor == SqlDialect::Postgres {
        "OVERRIDING SYSTEM VALUE"
    } else {
        ""
    };
    let statements = [
        format!("INSERT INTO {name} ({column}) {overriding} SELECT {column} FROM {name}"),
        format!("UPDATE {name} SET {column}=DEFAULT"),
        format!("DELETE FROM {name}"),
    ];
    for statement in &statements[..2 + usize::from(deletes)] {
        match target.run(&format!("EXPLAIN {statement} WHERE 1=0")).await {
            // MariaDB also checks values after privileges, and complains about the omitted columns.
            Ok(()) | Err(TargetError::Refused(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

async fn may_create(target: &mut Target, name: &QualifiedName) -> Result<bool, TargetError> {
    if target.flavor == SqlDialect::MySql {
        return Ok(missing_privileges(target, &["CREATE"]).await?.is_empty());
    }
    let schema = name.schema.as_ref().map_or(Param::Null, Param::text);
    let mut sql = Sql::new(target.flavor);
    sql.put(
        "SELECT has_schema_privilege(oid,'CREATE')::text FROM pg_namespace WHERE nspname=coalesce(",
    );
    let rows = target
        .query(sql.bind(&schema).put(",current_schema())"))
        .await?;
    Ok(rows.iter().any(|row| cell(row, 0) == "true"))
}

/// The `privileges` that a MySQL account does not have on any object.
async fn missing_privileges(
    target: &mut Target,
    privileges: &[&'static str],
) -> Result<Vec<&'static str>, TargetError> {
    let grants = target.query_text("SHOW GRANTS").await?;
    let lists = grants
        .iter()
        .filter_map(|row| cell(row, 0).strip_prefix("GRANT ")?.split_once(" ON "));
    let held: Vec<_> = lists.flat_map(|(list, _)| list.split(", ")).collect();
    let lacks = |privilege: &&str| !held.contains(privilege) && !held.contains(&"ALL PRIVILEGES");
    Ok(privileges.iter().copied().filter(lacks).collect())
}
