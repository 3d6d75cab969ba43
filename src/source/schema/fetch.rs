//! Fetches schemas from the source without locks, and records its binlog position before and after.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use binlog::table::TableName;
use cdc::schema::SchemaHistory;
use cdc::schema::baseline::quoted;
use cdc::schema::collation;
use cdc::schema::record::{FetchedSchema, SchemaEntry, SchemaRecord};

use crate::client::{ClientError, Connection};

/// Their tables are never logged.
const UNLOGGED: [&str; 3] = ["information_schema", "performance_schema", "sys"];

/// Each is optional: not every version has it.
const SESSION_SETTINGS: [&str; 3] = [
    "sql_quote_show_create = 1",
    "lock_wait_timeout = 1",
    "show_gipk_in_create_table_and_information_schema = 1",
];

/// Fetched schemas stay in memory until the log reaches them, so one round takes at most this much
/// text.
const ANSWER_LEN_MAX: usize = 16 << 20;

const NO_SUCH_TABLE: [u16; 2] = [1049, 1146];
const DENIED: [u16; 5] = [1044, 1045, 1142, 1143, 1227];
/// Shutting down, a lock wait, a deadlock, a killed query, a timeout, concurrent DDL.
const TRANSIENT: [u16; 7] = [1053, 1205, 1213, 1317, 1684, 1969, 3024];

/// A position in the source's binlog: the number in its file's name, and the offset.
pub(super) type SourcePosition = (u64, u64);

pub(super) fn position(file: &str, offset: u64) -> SourcePosition {
    let number = file
        .rsplit_once('.')
        .and_then(|(_, number)| number.parse().ok());
    (number.unwrap_or(0), offset)
}

pub(super) fn is_denial(error: &ClientError) -> bool {
    error
        .server_code()
        .is_some_and(|code| DENIED.contains(&code))
}

/// Schemas that were valid at some time between two positions.
pub(super) struct FetchResult {
    pub before: SourcePosition,
    pub after: SourcePosition,
    pub facts: Vec<SchemaEntry>,
    /// Whether a table was locked, so that asking again at once would only wait again.
    pub hit_lock_timeout: bool,
}

/// Reads the schemas of `tables`, and with `lists` of all others too. Those that do not fit into
/// `time` or the answer are marked as wanted.
pub(super) async fn fetch(
    connection: &mut Connection,
    mut tables: Vec<TableName>,
    lists: bool,
    time: Duration,
) -> Result<FetchResult, ClientError> {
    prepare_session(connection).await?;
    let before = end(connection).await?;
    let mut facts = Vec::new();
    if lists {
        list(connection, &mut facts, &mut tables).await?;
    }
    let mut seen = HashSet::new();
    tables.retain(|name| seen.insert(name.clone()));
    let (deadline, mut met_a_lock) = (Instant::now() + time, false);
    drop(seen);
    let mut len = 0;
    facts.reserve_exact(tables.len() + 1);
    for name in tables {
        let mut finding = None;
        if Instant::now() < deadline && len < ANSWER_LEN_MAX {
            finding = show(connection, &name).await?;
            met_a_lock |= finding.is_none();
        }
        if let Some(FetchedSchema::Definition { text, .. }) = &finding {
            len += text.len();
        }
        let wanted =
            || FetchedSchema::Wanted("its schema has not been read from the source".into());
        facts.push(SchemaEntry::Table {
            name,
            schema: finding.unwrap_or_else(wanted),
            lineage: Default::default(),
        });
    }
    facts.extend(lists.then_some(SchemaEntry::Seeded));
    Ok(FetchResult {
        before,
        after: end(connection).await?,
        facts,
        hit_lock_timeout: met_a_lock,
    })
}

/// The schemas that `tables` have now, at [`cdc::schema::NOW`].
pub(crate) async fn read_schemas(
    connection: &mut Connection,
    tables: &[TableName],
) -> Result<SchemaHistory, ClientError> {
    prepare_session(connection).await?;
    let schemas = SchemaHistory::default();
    for name in tables {
        if let Some(finding) = show(connection, name).await? {
            let fact = SchemaEntry::Table {
                name: name.clone(),
                schema: finding,
                lineage: Default::default(),
            };
            let at = Default::default();
            schemas.enter(&SchemaRecord { at, entry: fact });
        }
    }
    Ok(schemas)
}

async fn prepare_session(connection: &mut Connection) -> Result<(), ClientError> {
    connection.query("SET SESSION sql_mode = ''").await?;
    for setting in SESSION_SETTINGS {
        match connection.query(&format!("SET SESSION {setting}")).await {
            Err(error) if error.server_code().is_none() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

async fn end(connection: &mut Connection) -> Result<SourcePosition, ClientError> {
    let end = connection.binlog_end().await?;
    Ok(position(&end.file, end.offset))
}

async fn list(
    connection: &mut Connection,
    facts: &mut Vec<SchemaEntry>,
    tables: &mut Vec<TableName>,
) -> Result<(), ClientError> {
    let databases = "SELECT schema_name, default_collation_name FROM information_schema.schemata";
    let databases = pairs(connection, databases).await?;
    // An account with grants on single tables sees a database without seeing all that is in it.
    let sees_all = databases.iter().any(|(name, _)| name == "mysql");
    if !sees_all {
        tracing::warn!(
            "the account does not have the SELECT privilege on *.*, so the schemas of tables that \
             it cannot see are known only if the log holds their CREATE TABLE"
        );
    }
    facts.extend(
        databases
            .into_iter()
            .map(|(name, collation)| SchemaEntry::Database {
                name,
                charset: collation::charset_of(&collation).map(|it| it.name().to_owned()),
                collation: Some(collation::normalized(&collation)),
                is_listed: sees_all,
                defined_at: None,
            }),
    );
    // One database at a time, since old servers are slow to list them all.
    let names = facts.iter().filter_map(|fact| match fact {
        SchemaEntry::Database { name, .. } if !UNLOGGED.contains(&name.as_str()) => Some(name),
        _ => None,
    });
    for database in names {
        let listed = match pairs(
            connection,
            &format!("SHOW FULL TABLES FROM {}", quoted(database)),
        )
        .await
        {
            Err(error) if is_denial(&error) || is_absence(&error) => continue,
            outcome => outcome?,
        };
        let listed = listed
            .into_iter()
            .filter(|(_, kind)| !kind.ends_with("VIEW"));
        tables.extend(listed.map(|(table, _)| TableName {
            database: database.clone(),
            table,
        }));
    }
    Ok(())
}

async fn pairs(
    connection: &mut Connection,
    query: &str,
) -> Result<Vec<(String, String)>, ClientError> {
    let rows = connection
        .query(query)
        .await?
        .into_iter()
        .map(IntoIterator::into_iter);
    Ok(rows
        .filter_map(|mut row| row.next()?.zip(row.next()?))
        .collect())
}

fn is_absence(error: &ClientError) -> bool {
    error
        .server_code()
        .is_some_and(|code| NO_SUCH_TABLE.contains(&code))
}

/// `None` if the source cannot tell just now.
async fn show(
    connection: &mut Connection,
    name: &TableName,
) -> Result<Option<FetchedSchema>, ClientError> {
    let table = format!("{}.{}", quoted(&name.database), quoted(&name.table));
    let mariadb = connection.version().is_mariadb();
    Ok(Some(
        match connection
            .query(&format!("SHOW CREATE TABLE {table}"))
            .await
        {
            Ok(rows) => match rows.first().map(Vec::as_slice) {
                Some([_, Some(text)]) => FetchedSchema::Definition {
                    collations: Vec::new(),
                    text: text.clone(),
                    mariadb,
                    spellings: Vec::new(),
                },
                // A view's answer has four columns.
                _ => FetchedSchema::Absent,
            },
            Err(error) if is_absence(&error) => FetchedSchema::Absent,
            Err(error) if is_denial(&error) => FetchedSchema::Unreadable(format!(
                "the relay's account may not read its schema; grant it the SELECT privilege on \
                 {table}"
            )),
            Err(error) => match error.server_code() {
                Some(code) if TRANSIENT.contains(&code) => return Ok(None),
                Some(_) => FetchedSchema::Unreadable(format!("SHOW CREATE TABLE failed: {error}")),
                None => return Err(error),
            },
        },
    ))
}
