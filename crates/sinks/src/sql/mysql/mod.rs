//! The client for MySQL and MariaDB targets.

mod describe;

use std::time::Duration;

use binlog::format::ServerVersion;
use cdc::url::{ServerUrl, SslMode};
use foldhash::HashMap;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Error, OptsBuilder, Params, SslOpts, Value};

use super::settings::TargetUrl;
use super::table::{ChildKey, Dependencies};
use super::target::{TakeRow, TargetError, TextRow, cell};
use super::text::{PIECE_LEN, Param, Sql};

/// Stores a zero in an AUTO_INCREMENT column, and any date that the source had, unchanged.
const LENIENT_MODE: &str = "NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES";
/// `wait_timeout` makes the server end an orphaned session, which releases its lock.
const SESSION: &str = "SET NAMES utf8mb4; SET time_zone='+00:00', autocommit=1, completion_type=0, \
    foreign_key_checks=1, unique_checks=1, sql_safe_updates=0, sql_auto_is_null=0, \
    wait_timeout=60, lock_wait_timeout=60";
/// For `verify-ca`, mysql_async ignores a name mismatch only if the error contains `ANY_NAME`, but
/// rustls now words it as `WRONG_NAME`. The error quotes the requested host, so using `ANY_NAME` as
/// the host makes it match.
const WRONG_NAME: &str = "certificate not valid for name";
const ANY_NAME: &str = "NotValidForName";
const PREPARED_MAX: usize = 512;
/// Longer statements use too much server memory to stay prepared.
const PREPARED_LEN_MAX: usize = 64 << 10;
const PARAMS_MAX: usize = 0xffff;

pub(crate) const NO_SUCH_DATABASE: u16 = 1049;
pub(super) const NO_SUCH_TABLE: u16 = 1146;
const SYNTAX_ERROR: u16 = 1149;
/// Too many connections, shutdown, lock waits, read-only, killed, and a cluster that is not ready.
const TRANSIENT_ERRORS: &[u16] = &[
    1040, 1053, 1205, 1213, 1290, 1317, 1836, 1927, 1969, 3024, 3100, 3101, 4031,
];
/// Errors caused by a row's values, although their SQLSTATE does not say so: row size, character
/// set, missing default, missing partition, spatial reference, check constraint, JSON index and
/// vector.
const ROW_ERRORS: &[u16] = &[
    1118, 1267, 1270, 1300, 1364, 1366, 1411, 1525, 1526, 3643, 3751, 3752, 3819, 3854, 3903, 3904,
    3905, 3906, 3907, 3988, 6136, 6138,
];

/// Keyed by database and table, in lower case.
type DependenciesByTable = HashMap<(String, String), (Dependencies, Vec<ChildKey>)>;

/// A table's storage engine.
pub(super) struct StorageEngine {
    pub name: String,
    pub rolls_back: bool,
    is_sequence: bool,
}

/// A connection to MySQL or MariaDB.
pub(super) struct MySql {
    connection: Conn,
    pub version: ServerVersion,
    pub checks_foreign_keys: bool,
    value_len_max: usize,
    /// All foreign key relations, cached because the query is slow.
    related: Option<DependenciesByTable>,
}

impl MySql {
    pub(super) async fn connect(url: &TargetUrl) -> Result<Self, TargetError> {
        let server = &url.server;
        let options = OptsBuilder::default()
            .ip_or_hostname(&server.host)
            .tcp_port(server.port)
            .user(Some(&server.user))
            .pass(Some(server.password.expose()))
            .db_name(url.database.as_ref())
            .prefer_socket(false)
            .client_found_rows(true)
            .stmt_cache_size(PREPARED_MAX)
            .tcp_keepalive(Some(Duration::from_secs(30)))
            .connect_attribute("program_name", "binrelay");
        let connection = match Conn::new(options.clone().ssl_opts(tls(server))).await {
            Err(error) if server.ssl_mode == SslMode::Preferred && is_tls_failure(&error) => {
                let connection = Conn::new(options).await?;
                if !matches!(error, Error::Driver(_)) {
                    tracing::warn!(
                        "{server}: continuing without encryption, since TLS failed: {error}"
                    );
                }
                connection
            }
            Err(error)
                if server.ssl_mode == SslMode::VerifyCa
                    && error.to_string().contains(WRONG_NAME) =>
            {
                let tls =
                    tls(server).map(|it| it.with_danger_tls_hostname_override(Some(ANY_NAME)));
                Conn::new(options.ssl_opts(tls)).await?
            }
            outcome => outcome?,
        };
        let mut target = Self {
            connection,
            version: ServerVersion::parse(""),
            checks_foreign_keys: true,
            value_len_max: 0,
            related: None,
        };
        target.reset_session().await?;
        for row in target
            .query("SELECT @@version, @@max_allowed_packet", &[])
            .await?
        {
            target.version = ServerVersion::parse(cell(&row, 0));
            target.value_len_max = cell(&row, 1).parse().unwrap_or(usize::MAX);
        }
        Ok(target)
    }

    /// Sets the session variables for applying rows. Called after connecting and after DDL.
    pub(crate) async fn reset_session(&mut self) -> Result<(), TargetError> {
        (self.checks_foreign_keys, self.related) = (true, None);
        self.run(&format!(
            "{SESSION}, sql_mode='STRICT_ALL_TABLES,{LENIENT_MODE}'"
        ))
        .await
    }

    pub(super) async fn run(&mut self, text: &str) -> Result<(), TargetError> {
        self.run_bytes(text.as_bytes()).await
    }

    pub(crate) async fn run_bytes(&mut self, text: &[u8]) -> Result<(), TargetError> {
        Ok(self.connection.query_drop(text).await?)
    }

    pub(crate) async fn check_foreign_keys(&mut self, checks: bool) -> Result<(), TargetError> {
        self.run(&format!("SET foreign_key_checks={}", u8::from(checks)))
            .await?;
        self.checks_foreign_keys = checks;
        Ok(())
    }

    pub(crate) fn clear_foreign_keys(&mut self) {
        self.related = None;
    }

    /// Whether the account may run BINLOG statements. The server checks the privilege before
    /// parsing.
    pub(crate) async fn takes_events(&mut self) -> Result<bool, TargetError> {
        let mut outcome = self.run("BINLOG ''").await;
        if matches!(outcome, Ok(()) | Err(TargetError::Other(SYNTAX_ERROR, _))) {
            outcome = self.choose_gtids().await;
        }
        match outcome {
            Err(transient @ TargetError::Transient(_)) => Err(transient),
            outcome => Ok(outcome.is_ok()),
        }
    }

    /// Sends the format description. MySQL accepts it only between transactions, and then expects
    /// GTIDs too unless `gtid_next` is reset.
    pub(crate) async fn describe_events(&mut self, description: &[u8]) -> Result<(), TargetError> {
        let outcome = self.run_bytes(description).await;
        self.choose_gtids().await.and(outcome)
    }

    async fn choose_gtids(&mut self) -> Result<(), TargetError> {
        match self.version.is_mariadb() {
            true => Ok(()),
            false => self.run("SET gtid_next='AUTOMATIC'").await,
        }
    }

    pub(crate) async fn run_events(
        &mut self,
        statement: &[u8],
        time_zone: &str,
    ) -> Result<(), TargetError> {
        let enter = format!("SET time_zone={time_zone}, sql_mode='{LENIENT_MODE}';");
        // BINLOG must come last, since MariaDB's reply does not announce further results.
        let text = [enter.as_bytes(), statement].concat();
        self.check_len(text.len() + 16)?;
        let outcome = self.run_bytes(&text).await;
        if !matches!(outcome, Err(TargetError::Transient(_))) {
            let modes = format!("STRICT_ALL_TABLES,{LENIENT_MODE}");
            self.run(&format!(
                "SET time_zone='+00:00', timestamp=DEFAULT, sql_mode='{modes}'"
            ))
            .await?;
        }
        outcome
    }

    /// Refuses an oversized packet, which would make the server disconnect at every retry.
    fn check_len(&self, len: usize) -> Result<(), TargetError> {
        let limit = self.value_len_max;
        match len > limit {
            true => Err(TargetError::Refused(format!(
                "its {len} bytes are more than the target's max_allowed_packet of {limit}"
            ))),
            false => Ok(()),
        }
    }

    /// Runs without strict mode, so the caller must verify what was stored.
    pub(crate) async fn execute_leniently(
        &mut self,
        sql: &Sql<'_>,
        skips_checks: bool,
    ) -> Result<u64, TargetError> {
        let [off, on] = match skips_checks && self.version.is_mariadb() {
            true => [", check_constraint_checks=0", ", check_constraint_checks=1"],
            false => ["", ""],
        };
        let enter = format!("SET sql_mode='{LENIENT_MODE}'{off}");
        let leave = format!("SET sql_mode='STRICT_ALL_TABLES,{LENIENT_MODE}'{on}");
        Ok(self.execute_between(&enter, sql, &leave).await?.0)
    }

    /// Runs in another time zone, with cascades off. `zone` is a value for `time_zone`.
    pub(crate) async fn execute_in_zone(
        &mut self,
        sql: &Sql<'_>,
        zone: &str,
    ) -> Result<u64, TargetError> {
        let enter =
            format!("SET time_zone={zone}, sql_mode='{LENIENT_MODE}', foreign_key_checks=0");
        let leave = format!(
            "SET time_zone='+00:00', sql_mode='STRICT_ALL_TABLES,{LENIENT_MODE}', foreign_key_checks={}",
            u8::from(self.checks_foreign_keys)
        );
        Ok(self.execute_between(&enter, sql, &leave).await?.0)
    }

    async fn execute_between(
        &mut self,
        enter: &str,
        sql: &Sql<'_>,
        leave: &str,
    ) -> Result<(u64, u16), TargetError> {
        self.run(enter).await?;
        let outcome = self.execute_prepared(sql).await;
        self.run(leave).await?;
        outcome
    }

    pub(crate) async fn execute(&mut self, sql: &Sql<'_>) -> Result<u64, TargetError> {
        if sql.invalid_enums == 0 {
            return self.execute_prepared(sql).await.map(|(count, _)| count);
        }
        // Strict mode refuses an invalid ENUM, so turn it off and check that no other warning
        // appears.
        let enter = format!("SAVEPOINT lenient; SET sql_mode='{LENIENT_MODE}'");
        let leave = format!("SET sql_mode='STRICT_ALL_TABLES,{LENIENT_MODE}'");
        match self.execute_between(&enter, sql, &leave).await? {
            (count, warnings) if warnings <= sql.invalid_enums => Ok(count),
            _ => {
                self.run("ROLLBACK TO lenient").await?;
                Err(TargetError::Refused(
                    "a value does not fit its column".into(),
                ))
            }
        }
    }

    /// Returns the number of matched rows and the number of warnings.
    async fn execute_prepared(&mut self, sql: &Sql<'_>) -> Result<(u64, u16), TargetError> {
        self.check_len(sql.params.iter().map(|it| it.size() + 16).sum::<usize>() + 16)?;
        if sql.params.len() > PARAMS_MAX {
            return Err(TargetError::Refused(format!(
                "it needs more than {PARAMS_MAX} parameters"
            )));
        }
        let connection = &mut self.connection;
        let statement = connection.prep(sql.text.as_str()).await?;
        connection
            .exec_drop(&statement, values(&sql.params))
            .await?;
        let (affected, warnings) = (connection.affected_rows(), connection.get_warnings());
        // A changed row counts twice. An unchanged row appears only in the duplicate count, which
        // is the second number in the reply's info text.
        let count = match sql.upserts {
            Some(rows) if affected == 2 * rows => rows,
            Some(_) => (connection.info().split(|it: char| !it.is_ascii_digit()))
                .filter_map(|number| number.parse().ok())
                .nth(1)
                .unwrap_or(0),
            None => affected,
        };
        if sql.text.len() > PREPARED_LEN_MAX {
            connection.close(statement).await?;
        }
        Ok((count, warnings))
    }

    pub(super) async fn scan(
        &mut self,
        text: &str,
        take: &mut TakeRow<'_>,
    ) -> Result<(), TargetError> {
        let mut rows = self.connection.query_iter(text).await?;
        while let Some(row) = rows.next().await? {
            take(&mut (0..row.len()).map(|at| match row.as_ref(at) {
                Some(Value::Bytes(bytes)) => Some(&bytes[..]),
                _ => None,
            }));
        }
        Ok(())
    }

    pub(super) async fn query(
        &mut self,
        text: &str,
        params: &[&Param],
    ) -> Result<Vec<TextRow>, TargetError> {
        let rows: Vec<mysql_async::Row> = match params {
            [] => self.connection.query(text).await?,
            _ => self.connection.exec(text, values(params)).await?,
        };
        let as_text = |value: Option<Value>| match value? {
            Value::NULL => None,
            Value::Bytes(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
            other => Some(other.as_sql(false)),
        };
        let cells = |row: mysql_async::Row| row.unwrap_raw().into_iter().map(as_text).collect();
        Ok(rows.into_iter().map(cells).collect())
    }

    pub(super) async fn lock(&mut self, number: i64) -> Result<bool, TargetError> {
        let text = format!(
            "SELECT GET_LOCK('{}', 1)",
            super::fencing::mysql_lock_name(number)
        );
        Ok((self.query(&text, &[]).await?.iter()).any(|row| cell(row, 0) == "1"))
    }
}

fn values(params: &[&Param]) -> Params {
    let mut values = Vec::with_capacity(params.len());
    for param in params {
        let value = match param {
            Param::Null => Value::NULL,
            Param::Int(number) => Value::Int(*number),
            Param::UInt(number) => Value::UInt(*number),
            Param::Double(bits) => Value::Double(f64::from_bits(*bits)),
            Param::Time(micros) => {
                let (seconds, rest) = (
                    micros.unsigned_abs() / 1_000_000,
                    micros.unsigned_abs() % 1_000_000,
                );
                let [hours, minutes, second] =
                    [seconds / 3600 % 24, seconds / 60 % 60, seconds % 60].map(|it| it as u8);
                Value::Time(
                    *micros < 0,
                    (seconds / 86_400) as u32,
                    hours,
                    minutes,
                    second,
                    rest as u32,
                )
            }
            Param::Bytes(bytes) => Value::Bytes(bytes.clone()),
            Param::Shared(bytes) => {
                values.extend(bytes.chunks(PIECE_LEN).map(Value::from));
                continue;
            }
        };
        values.push(value);
    }
    values.into()
}

fn tls(server: &ServerUrl) -> Option<SslOpts> {
    let authorities = || match &server.ssl_ca {
        Some(path) => vec![path.clone().into()],
        None => (crate::tls::certificates(None).iter().flatten())
            .map(|certificate| certificate.to_vec().into())
            .collect(),
    };
    match server.ssl_mode {
        SslMode::Disabled => None,
        SslMode::Preferred | SslMode::Required => {
            Some(SslOpts::default().with_danger_accept_invalid_certs(true))
        }
        SslMode::VerifyCa | SslMode::VerifyIdentity => Some(
            (SslOpts::default().with_disable_built_in_roots(true))
                .with_root_certs(authorities())
                .with_danger_skip_domain_validation(server.ssl_mode == SslMode::VerifyCa),
        ),
    }
}

fn is_tls_failure(error: &Error) -> bool {
    match error {
        Error::Driver(DriverError::NoClientSslFlagFromServer) => true,
        Error::Io(mysql_async::IoError::Io(error)) => {
            use std::io::ErrorKind::{InvalidData, UnexpectedEof};
            matches!(error.kind(), InvalidData | UnexpectedEof)
        }
        Error::Io(mysql_async::IoError::Tls(_)) => true,
        _ => false,
    }
}

impl From<Error> for TargetError {
    fn from(error: Error) -> Self {
        let error = match error {
            Error::Server(error) => error,
            Error::Io(mysql_async::IoError::Io(error)) => {
                return Self::Transient(error.to_string());
            }
            Error::Driver(DriverError::NoClientSslFlagFromServer) => {
                let remedy = "give it a certificate, or remove ssl-mode from the URL";
                return Self::Transient(format!("the server does not offer TLS; {remedy}"));
            }
            other => return Self::Transient(other.to_string()),
        };
        let (code, class) = (error.code, error.state.get(..2).unwrap_or_default());
        let message = format!("error {code}: {}", error.message);
        if TRANSIENT_ERRORS.contains(&code) || matches!(class, "08" | "40") {
            Self::Transient(message)
        } else if ROW_ERRORS.contains(&code) || matches!(class, "01" | "22" | "23" | "45") {
            Self::Refused(message)
        } else {
            Self::Other(code, message)
        }
    }
}
