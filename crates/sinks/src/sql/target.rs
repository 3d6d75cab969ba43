//! A connection to a MySQL or PostgreSQL target, with timeouts.

use std::time::Duration;

use binlog::format::ServerVersion;

use super::binding::TableBinding;
use super::mysql::MySql;
use super::postgres::Postgres;
use super::settings::{QualifiedName, SqlDialect, TargetUrl};
use super::table::TargetTable;
use super::text::{Operand, Param, Sql};
use crate::SinkError;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);
/// Generous, since a statement without a usable index scans the whole table.
const STATEMENT_TIME_MAX: Duration = Duration::from_secs(600);
/// DDL has no timeout. TCP keepalive detects a target that disappears while it runs.
const NO_LIMIT: Duration = Duration::MAX;

/// A result row, with each value as text.
pub(super) type TextRow = Vec<Option<String>>;

/// Takes one row of a result. `None` is NULL.
pub(super) type TakeRow<'a> = dyn FnMut(&mut dyn Iterator<Item = Option<&[u8]>>) + 'a;

/// The target's error message, classified by what can be done about it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TargetError {
    /// Another connection may succeed.
    Transient(String),
    /// The row's values are at fault.
    Refused(String),
    /// Anything else, such as a missing table or privilege. The code is MySQL's, or zero.
    Other(u16, String),
}

/// A connection to a target of either flavor.
pub(super) struct Target {
    client: TargetClient,
    /// For error messages.
    address: String,
    pub flavor: SqlDialect,
    /// The value last passed to `check_foreign_keys`.
    pub checks_foreign_keys: bool,
}

enum TargetClient {
    MySql(Box<MySql>),
    Postgres(Box<Postgres>),
}

/// Makes the same call on whichever client is in use.
macro_rules! either {
    ($client:expr, $it:ident => $call:expr) => {
        Box::pin(async {
            match $client {
                TargetClient::MySql($it) => $call.await,
                TargetClient::Postgres($it) => $call.await,
            }
        })
    };
}

impl Target {
    pub(super) async fn connect(url: &TargetUrl) -> Result<Self, TargetError> {
        let address = url.server.to_string();
        let client = Box::pin(async {
            let client = match url.flavor {
                SqlDialect::MySql => MySql::connect(url)
                    .await
                    .map(|it| TargetClient::MySql(it.into())),
                SqlDialect::Postgres => {
                    (Postgres::connect(url).await).map(|it| TargetClient::Postgres(it.into()))
                }
            };
            client.map_err(|error| TargetError::Transient(error.into_message()))
        });
        Ok(Self {
            client: within(CONNECT_TIME_MAX, &address, client).await?,
            address,
            flavor: url.flavor,
            checks_foreign_keys: true,
        })
    }

    /// Runs SQL without parameters.
    pub(super) async fn run(&mut self, text: &str) -> Result<(), TargetError> {
        let work = either!(&mut self.client, it => it.run(text));
        within(STATEMENT_TIME_MAX, &self.address, work).await
    }

    /// For SQL that may take as long as a table is large.
    pub(super) async fn run_without_limit(&mut self, text: &str) -> Result<(), TargetError> {
        let work = either!(&mut self.client, it => it.run(text));
        within(NO_LIMIT, &self.address, work).await
    }

    /// Returns the number of rows that the statement matched or inserted.
    pub(crate) async fn execute(&mut self, sql: &Sql<'_>) -> Result<u64, TargetError> {
        let work = either!(&mut self.client, it => it.execute(sql));
        within(STATEMENT_TIME_MAX, &self.address, work).await
    }

    /// For a statement that may take as long as a table is large.
    pub(super) async fn execute_without_limit(&mut self, sql: &Sql<'_>) -> Result<(), TargetError> {
        let work = either!(&mut self.client, it => it.execute(sql));
        within(NO_LIMIT, &self.address, work).await.map(drop)
    }

    /// Inserts rows into PostgreSQL.
    pub(super) async fn copy<'v>(
        &mut self,
        binding: &TableBinding,
        rows: impl Iterator<Item = impl Iterator<Item = &'v Operand>>,
    ) -> Result<(), TargetError> {
        let TargetClient::Postgres(client) = &mut self.client else {
            return Err(TargetError::Other(0, "only PostgreSQL has COPY".into()));
        };
        within(
            STATEMENT_TIME_MAX,
            &self.address,
            Box::pin(client.copy(binding, rows)),
        )
        .await
    }

    /// Passes each row of a result of any size to `take`. In PostgreSQL, every column must be text.
    pub(super) async fn scan(
        &mut self,
        text: &str,
        take: &mut TakeRow<'_>,
    ) -> Result<(), TargetError> {
        let work = either!(&mut self.client, it => it.scan(text, take));
        within(NO_LIMIT, &self.address, work).await
    }

    /// In PostgreSQL, every result column must be text.
    pub(super) async fn query(&mut self, sql: &Sql<'_>) -> Result<Vec<TextRow>, TargetError> {
        let work = either!(&mut self.client, it => it.query(&sql.text, &sql.params));
        within(STATEMENT_TIME_MAX, &self.address, work).await
    }

    pub(crate) async fn query_text(&mut self, text: &str) -> Result<Vec<TextRow>, TargetError> {
        self.query(Sql::new(self.flavor).put(text)).await
    }

    /// `None` if there is no such table.
    pub(super) async fn describe(
        &mut self,
        name: &QualifiedName,
    ) -> Result<Option<TargetTable>, TargetError> {
        let work = either!(&mut self.client, it => it.describe(name));
        within(STATEMENT_TIME_MAX, &self.address, work).await
    }

    /// Takes an advisory lock for the rest of the session. Returns false after waiting for a
    /// second.
    pub(super) async fn lock(&mut self, number: i64) -> Result<bool, TargetError> {
        let work = either!(&mut self.client, it => it.lock(number));
        within(STATEMENT_TIME_MAX, &self.address, work).await
    }

    /// PostgreSQL always checks its own, and only a mirror's triggers follow this. See
    /// `postgres::cascade`.
    pub(crate) async fn check_foreign_keys(&mut self, checks: bool) -> Result<(), TargetError> {
        self.checks_foreign_keys = checks;
        match &mut self.client {
            TargetClient::MySql(client) if client.checks_foreign_keys != checks => {
                let work = Box::pin(client.check_foreign_keys(checks));
                within(STATEMENT_TIME_MAX, &self.address, work).await
            }
            TargetClient::Postgres(client) if client.checks_foreign_keys != Some(checks) => {
                let work = Box::pin(client.check_foreign_keys(checks));
                within(STATEMENT_TIME_MAX, &self.address, work).await
            }
            _ => Ok(()),
        }
    }

    /// Makes the next `describe` query the foreign keys again.
    pub(crate) fn clear_foreign_keys(&mut self) {
        if let TargetClient::MySql(client) = &mut self.client {
            client.clear_foreign_keys();
        }
    }

    /// The version of a MySQL target, if the account may run BINLOG statements.
    pub(crate) async fn version_for_events(
        &mut self,
    ) -> Result<Option<ServerVersion>, TargetError> {
        match self.flavor {
            SqlDialect::Postgres => Ok(None),
            SqlDialect::MySql => {
                self.with_mysql(async |it| Ok(it.takes_events().await?.then_some(it.version)))
                    .await
            }
        }
    }

    /// Runs a BINLOG statement. Generated columns that its events omit are computed in `time_zone`.
    pub(crate) async fn run_events(
        &mut self,
        statement: &[u8],
        time_zone: &str,
    ) -> Result<(), TargetError> {
        let TargetClient::MySql(client) = &mut self.client else {
            return Err(TargetError::Other(
                0,
                "only MySQL accepts binlog events".into(),
            ));
        };
        let work = Box::pin(client.run_events(statement, time_zone));
        within(STATEMENT_TIME_MAX, &self.address, work).await
    }

    /// Runs `work` on a MySQL target, without a timeout.
    pub(crate) async fn with_mysql<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut MySql) -> Result<T, TargetError>,
    ) -> Result<T, TargetError> {
        match &mut self.client {
            TargetClient::MySql(client) => {
                within(NO_LIMIT, &self.address, Box::pin(work(client))).await
            }
            TargetClient::Postgres(_) => {
                Err(TargetError::Other(0, "only MySQL can be a mirror".into()))
            }
        }
    }
}

/// Runs `work` with a time limit. After a timeout the connection must be dropped.
async fn within<T>(
    limit: Duration,
    address: &str,
    work: impl Future<Output = Result<T, TargetError>>,
) -> Result<T, TargetError> {
    let cause = match tokio::time::timeout(limit, work).await {
        Ok(Err(TargetError::Transient(cause))) => cause,
        Ok(outcome) => return outcome,
        Err(_) => format!("there was no answer in {limit:?}"),
    };
    Err(TargetError::Transient(format!(
        "the target {address}: {cause}"
    )))
}

impl TargetError {
    pub(crate) fn into_message(self) -> String {
        let (Self::Transient(message) | Self::Refused(message) | Self::Other(_, message)) = self;
        message
    }

    /// Converts to `Blocked` with `doing` as context, unless the error is transient.
    pub(crate) fn into_blocked(self, doing: impl std::fmt::Display) -> SinkError {
        match self {
            Self::Transient(cause) => SinkError::Transient(cause),
            other => SinkError::Blocked(format!("{doing}: {}", other.into_message())),
        }
    }
}

impl From<TargetError> for SinkError {
    fn from(error: TargetError) -> Self {
        error.into_blocked("the target answered")
    }
}

/// A row's value, or the empty string if it is NULL or missing.
pub(super) fn cell(row: &TextRow, index: usize) -> &str {
    row.get(index)
        .and_then(Option::as_deref)
        .unwrap_or_default()
}

/// Groups pairs of an index name and a column into each index's columns.
pub(crate) fn unique_keys<'r>(parts: impl Iterator<Item = (&'r str, &'r str)>) -> Vec<Vec<String>> {
    let mut keys = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (index, column) in parts {
        keys.entry(index).or_default().push(column.to_owned());
    }
    keys.into_values().collect()
}

/// The schema and table name as query parameters.
pub(crate) fn name_params(name: &QualifiedName) -> [Param; 2] {
    let schema = name.schema.as_deref().unwrap_or_default();
    [Param::text(schema), Param::text(&name.table)]
}
