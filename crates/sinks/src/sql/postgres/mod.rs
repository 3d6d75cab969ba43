//! The client for PostgreSQL targets.

pub(crate) mod cascade;
pub(super) mod copy;
pub(super) mod mirror;

use std::error::Error as _;
use std::fmt::Write;
use std::time::Duration;

use bytes::BytesMut;
use cdc::sql::definition::ReferentialAction;
use cdc::url::SslMode;
use foldhash::HashMap;
use futures_util::TryStreamExt;
use tokio::task::JoinHandle;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Config, Error, Statement, config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::settings::{QualifiedName, SqlDialect, TargetUrl};
use super::table::{ChildKey, Dependencies, TargetColumn, TargetTable};
use super::target::{TakeRow, TargetError, TextRow, cell, unique_keys};
use super::text::{Param, Sql};

/// Sequential scans are off, since a plan made while a table is small must still use its index
/// later. Keepalives make the server end an orphaned session after a minute, which releases its
/// lock.
const SESSION: &str = "SET TIME ZONE 'UTC'; SET datestyle='ISO,YMD'; SET extra_float_digits=3; \
    SET intervalstyle=postgres; SET enable_seqscan=off; SET jit=off; SET lock_timeout='60s'; \
    SET tcp_keepalives_idle=30; SET tcp_keepalives_interval=10; SET tcp_keepalives_count=3";
/// The setting that turns off a mirror's triggers.
const FOREIGN_KEY_CHECKS: &str = "binrelay.foreign_key_checks";
const PREPARED_MAX: usize = 512;
const PARAMS_MAX: usize = 0x7fff;

const TABLE: &str = "SELECT c.oid::text, n.nspname::text, c.relname::text,
  EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND conrelid IN (SELECT c.oid UNION
    SELECT relid FROM pg_partition_tree(c.oid)))::text,
  EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND confrelid IN (SELECT c.oid UNION
    SELECT relid FROM pg_partition_tree(c.oid)))::text,
  (c.relhasrules OR EXISTS (SELECT FROM pg_trigger WHERE NOT tgisinternal
    AND NOT starts_with(tgname::text, 'binrelay_cascade_') AND tgrelid IN
    (SELECT c.oid UNION SELECT relid FROM pg_partition_tree(c.oid))))::text
  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.oid = coalesce(to_regclass($1), to_regclass(lower($1)))";
const COLUMNS: &str = "SELECT a.attname::text,
  format_type(CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.oid END, -1),
  format_type(a.atttypid, a.atttypmod), (a.attgenerated <> '')::text, (NOT a.attnotnull)::text,
  (a.attnotnull AND NOT a.atthasdef AND a.attidentity = '' AND t.typdefault IS NULL)::text
  FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
  WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";
/// A partial index is treated like an expression index, since it does not cover every row.
const UNIQUE_KEYS: &str = "SELECT i.indexrelid::text, a.attname::text
  FROM pg_index i CROSS JOIN unnest(i.indkey::int2[]) WITH ORDINALITY k(number, place)
  LEFT JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.number AND i.indpred IS NULL
  WHERE i.indrelid = $1 AND i.indisunique AND i.indisvalid AND k.place <= i.indnkeyatts";
/// Returns one row for each column of each foreign key that refers to the table.
const CHILDREN: &str = "SELECT k.oid::text, n.nspname::text, c.relname::text, k.confdeltype::text,
  k.confupdtype::text, a.attname::text, p.attname::text,
  (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'))::text
  FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid
  JOIN pg_namespace n ON n.oid = c.relnamespace
  CROSS JOIN unnest(k.conkey, k.confkey) u(own, referenced)
  JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = u.own
  JOIN pg_attribute p ON p.attrelid = k.confrelid AND p.attnum = u.referenced
  WHERE k.contype = 'f' AND k.confrelid IN (SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid))
  ORDER BY k.conparentid, k.oid";

/// A connection to PostgreSQL.
pub(super) struct Postgres {
    client: Client,
    /// The task that owns the socket. The client reports its errors.
    connection: JoinHandle<Result<(), Error>>,
    prepared: HashMap<String, Statement>,
    /// The value of [`FOREIGN_KEY_CHECKS`]. `None` if a rollback may have changed it.
    pub checks_foreign_keys: Option<bool>,
    has_set_checks: bool,
}

impl Drop for Postgres {
    /// Closes the socket even if a statement is still running.
    fn drop(&mut self) {
        self.connection.abort();
    }
}

impl Postgres {
    pub(super) async fn connect(url: &TargetUrl) -> Result<Self, TargetError> {
        let server = &url.server;
        let mut config = Config::new();
        (config.host(&server.host).port(server.port))
            .user(&server.user)
            .password(server.password.expose())
            .dbname(url.database.as_ref().unwrap_or(&server.user))
            .application_name("binrelay")
            .keepalives_idle(Duration::from_secs(30))
            .keepalives_interval(Duration::from_secs(10))
            // Channel binding would fail behind a proxy that terminates TLS.
            .channel_binding(config::ChannelBinding::Disable)
            .ssl_mode(match server.ssl_mode {
                SslMode::Disabled => config::SslMode::Disable,
                SslMode::Preferred => config::SslMode::Prefer,
                _ => config::SslMode::Require,
            });
        let tls = crate::tls::client_config(server)
            .map_err(|it| TargetError::Transient(it.to_string()))?;
        let (client, connection) = config.connect(MakeRustlsConnect::new(tls)).await?;
        let mut target = Self {
            client,
            connection: tokio::spawn(connection),
            prepared: HashMap::default(),
            checks_foreign_keys: Some(true),
            has_set_checks: false,
        };
        target.run(SESSION).await?;
        Ok(target)
    }

    pub(super) async fn run(&mut self, text: &str) -> Result<(), TargetError> {
        self.checks_foreign_keys.take_if(|_| self.has_set_checks);
        Ok(self.client.batch_execute(text).await?)
    }

    pub(super) async fn check_foreign_keys(&mut self, checks: bool) -> Result<(), TargetError> {
        self.has_set_checks = true;
        let value = if checks { "on" } else { "off" };
        self.run(&format!("SET {FOREIGN_KEY_CHECKS}='{value}'"))
            .await?;
        self.checks_foreign_keys = Some(checks);
        Ok(())
    }

    pub(super) async fn scan(
        &mut self,
        text: &str,
        take: &mut TakeRow<'_>,
    ) -> Result<(), TargetError> {
        self.run("SET enable_seqscan=on; SET bytea_output=hex")
            .await?;
        let mut rows = std::pin::pin!(self.client.query_raw(text, [&Param::Null; 0]).await?);
        while let Some(row) = rows.try_next().await? {
            let cell = |at| {
                row.try_get::<_, Option<&str>>(at)
                    .unwrap_or_default()
                    .map(str::as_bytes)
            };
            take(&mut (0..row.len()).map(cell));
        }
        Ok(())
    }

    pub(crate) async fn execute(&mut self, sql: &Sql<'_>) -> Result<u64, TargetError> {
        if sql.params.len() > PARAMS_MAX {
            return Err(TargetError::Refused(format!(
                "it needs more than {PARAMS_MAX} parameters"
            )));
        }
        let statement = self.prepare(&sql.text).await?;
        Ok((self
            .client
            .execute_raw(&statement, sql.params.iter().copied()))
        .await?)
    }

    pub(super) async fn query(
        &mut self,
        text: &str,
        params: &[&Param],
    ) -> Result<Vec<TextRow>, TargetError> {
        let statement = self.prepare(text).await?;
        let params: Vec<_> = params.iter().map(|&it| it as &(dyn ToSql + Sync)).collect();
        let cells = |row: &tokio_postgres::Row| (0..row.len()).map(|at| row.try_get(at)).collect();
        let rows = self.client.query(&statement, &params).await?;
        Ok(rows.iter().map(cells).collect::<Result<_, Error>>()?)
    }

    async fn prepare(&mut self, text: &str) -> Result<Statement, TargetError> {
        if let Some(statement) = self.prepared.get(text) {
            return Ok(statement.clone());
        }
        if self.prepared.len() >= PREPARED_MAX {
            self.prepared.clear();
        }
        let statement = self.client.prepare(text).await?;
        self.prepared.insert(text.to_owned(), statement.clone());
        Ok(statement)
    }

    pub(super) async fn lock(&mut self, number: i64) -> Result<bool, TargetError> {
        let text = format!(
            "BEGIN; SET LOCAL lock_timeout='1s'; SELECT pg_advisory_lock({number}); COMMIT"
        );
        match self.client.batch_execute(&text).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// Tries the exact name first, and then its lower-case form.
    pub(super) async fn describe(
        &mut self,
        name: &QualifiedName,
    ) -> Result<Option<TargetTable>, TargetError> {
        let quoted = Param::text(SqlDialect::Postgres.quote_table(name));
        let Some(table) = self.query(TABLE, &[&quoted]).await?.pop() else {
            return Ok(None);
        };
        let id = Param::text(cell(&table, 0));
        let column = |row: &TextRow| TargetColumn {
            name: cell(row, 0).to_owned(),
            kind: cell(row, 1).to_owned(),
            full_type: cell(row, 2).to_owned(),
            is_generated: cell(row, 3) == "true",
            is_nullable: cell(row, 4) == "true",
            lacks_default: cell(row, 5) == "true",
            ..TargetColumn::default()
        };
        let keys = self.query(UNIQUE_KEYS, &[&id]).await?;
        let children = self.query(CHILDREN, &[&id]).await?;
        let children = children.chunk_by(|a, b| cell(a, 0) == cell(b, 0));
        Ok(Some(TargetTable {
            name: QualifiedName {
                schema: Some(cell(&table, 1).to_owned()),
                table: cell(&table, 2).to_owned(),
            },
            columns: self
                .query(COLUMNS, &[&id])
                .await?
                .iter()
                .map(column)
                .collect(),
            unique_keys: unique_keys(keys.iter().map(|row| (cell(row, 0), cell(row, 1)))),
            dependencies: Dependencies {
                is_child: cell(&table, 3) == "true",
                is_parent: cell(&table, 4) == "true",
                may_cascade: true,
                has_triggers: cell(&table, 5) == "true",
            },
            nontransactional_engine: None,
            is_sequence: false,
            children: children.map(child_key).collect(),
            flavor: SqlDialect::Postgres,
        }))
    }
}

/// Parses the rows that [`CHILDREN`] returns for one key.
fn child_key(rows: &[TextRow]) -> ChildKey {
    let action = |at| match cell(&rows[0], at) {
        "c" => ReferentialAction::Cascade,
        "n" | "d" => ReferentialAction::SetNull,
        _ => ReferentialAction::Restrict,
    };
    let names = |at| rows.iter().map(|row| cell(row, at).to_owned()).collect();
    ChildKey {
        table: QualifiedName {
            schema: Some(cell(&rows[0], 1).to_owned()),
            table: cell(&rows[0], 2).to_owned(),
        },
        on_delete: action(3),
        on_update: action(4),
        columns: names(5),
        parent_columns: names(6),
        is_readable: cell(&rows[0], 7) == "true",
    }
}

fn put_text(out: &mut BytesMut, param: &Param) {
    match param {
        Param::Null => {}
        Param::Int(number) => _ = write!(out, "{number}"),
        Param::UInt(number) => _ = write!(out, "{number}"),
        Param::Double(bits) => _ = write!(out, "{:e}", f64::from_bits(*bits)),
        Param::Time(micros) => _ = write!(out, "{micros} microseconds"),
        Param::Bytes(bytes) => out.extend_from_slice(bytes),
        Param::Shared(bytes) => out.extend_from_slice(bytes),
    }
}

/// Parameters are sent as text, which the server parses according to the column's type.
impl ToSql for Param {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        put_text(out, self);
        Ok(if *self == Self::Null {
            IsNull::Yes
        } else {
            IsNull::No
        })
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

impl From<Error> for TargetError {
    fn from(error: Error) -> Self {
        let Some(db_error) = error.as_db_error() else {
            let cause = error.source().map(|it| format!(": {it}"));
            return Self::Transient(format!("{error}{}", cause.unwrap_or_default()));
        };
        let (code, detail) = (
            db_error.code().code(),
            db_error.detail().map(|it| format!(" ({it})")),
        );
        let message = format!(
            "error {code}: {}{}",
            db_error.message(),
            detail.unwrap_or_default()
        );
        let is_fatal = db_error.parsed_severity() != Some(Severity::Error);
        match (code.get(..2).unwrap_or_default(), code) {
            _ if is_fatal => Self::Transient(message),
            // Connection errors, deadlocks, resource limits, operator intervention, locks and
            // read-only mode.
            ("08" | "40" | "53" | "57" | "58", _) | (_, "55P03" | "25006") => {
                Self::Transient(message)
            }
            (_, "22021") if message.ends_with("0x00") => Self::Refused(format!(
                "{message} (text with a NUL character needs a bytea column, which a mirror gets from `types`)"
            )),
            // Invalid values, constraints, view checks, size limits and a trigger's RAISE.
            ("22" | "23" | "44" | "54", _) | (_, "P0001") => Self::Refused(message),
            _ => Self::Other(0, message),
        }
    }
}
