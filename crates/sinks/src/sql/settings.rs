//! The validated settings of the `sql` sink.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use cdc::url::ServerUrl;
use percent_encoding::percent_decode_str;

use crate::database::DatabaseSettings;

const FORM: &str = "write it as mysql://user:password@host:3306/database or \
                    postgres://user:password@host:5432/database";
const POSTGRES_PORT: u16 = 5432;
/// The database for the position table if the URL names none.
pub const DEFAULT_POSITION_DATABASE: &str = "binrelay";

/// The settings of a `sql` sink.
#[derive(Debug, Clone)]
pub struct SqlSettings {
    pub url: TargetUrl,
    /// Whether it runs the source's DDL on a MySQL target.
    pub is_mirror: bool,
    pub is_postgres_mirror: bool,
    /// For a PostgreSQL mirror, column types by a source's type or `database.table.column`, in lower case.
    pub types: BTreeMap<String, String>,
    pub database: DatabaseSettings,
    pub position_table: QualifiedName,
    pub on_conflict: OnConflict,
    pub on_zero_date: OnZeroDate,
    /// How many connections write the rows of a snapshot.
    pub snapshot_threads: usize,
}

/// What to do if the target's rows differ from what a change expects.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnConflict {
    #[default]
    Refuse,
    Overwrite,
}

/// What to do with dates that PostgreSQL cannot store, such as `0000-00-00`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnZeroDate {
    #[default]
    Refuse,
    Null,
}

/// The SQL dialect of a target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SqlDialect {
    /// Includes MariaDB.
    MySql,
    Postgres,
}

/// The name of a target table.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct QualifiedName {
    /// A MySQL database or a PostgreSQL schema. `None` uses the search path.
    pub schema: Option<String>,
    pub table: String,
}

impl fmt::Display for QualifiedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.table),
            None => f.write_str(&self.table),
        }
    }
}

/// A parsed `mysql://` or `postgres://` URL.
#[derive(Debug, Clone)]
pub struct TargetUrl {
    pub flavor: SqlDialect,
    pub server: ServerUrl,
    pub database: Option<String>,
}

impl TargetUrl {
    /// The schema for an unqualified table name.
    pub fn default_schema(&self, otherwise: &str) -> Option<String> {
        let database = self.database.as_deref().unwrap_or(otherwise);
        (self.flavor == SqlDialect::MySql).then(|| database.to_owned())
    }
}

/// Errors never quote the URL, which may hold a password.
impl FromStr for TargetUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let flavor = match &*scheme.to_ascii_lowercase() {
            "mysql" | "mariadb" => SqlDialect::MySql,
            "postgres" | "postgresql" => SqlDialect::Postgres,
            _ => return Err(format!("the URL is not for MySQL or PostgreSQL; {FORM}")),
        };
        let (credentials, rest) =
            (rest.rsplit_once('@')).ok_or_else(|| format!("the URL names no user; {FORM}"))?;
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (address, database) = rest.split_once('/').unwrap_or((rest, ""));
        let options: Vec<_> = options.split('&').map(in_mysql_spelling).collect();
        let mut server: ServerUrl =
            format!("mysql://{credentials}@{address}?{}", options.join("&"))
                .parse()
                .map_err(|cause: String| match flavor {
                    SqlDialect::MySql => cause,
                    SqlDialect::Postgres => {
                        cause.replace("mysql:", "postgres:").replace("3306", "5432")
                    }
                })?;
        if flavor == SqlDialect::Postgres && (address.ends_with(']') || !address.contains(':')) {
            server.port = POSTGRES_PORT;
        }
        let database = (percent_decode_str(database).decode_utf8())
            .map_err(|_| "the URL's database has a %-escape that is not UTF-8".to_owned())?;
        Ok(Self {
            flavor,
            server,
            database: (!database.is_empty()).then(|| database.into_owned()),
        })
    }
}

/// Translates libpq's names for the TLS options.
fn in_mysql_spelling(option: &str) -> String {
    match option.split_once('=') {
        Some(("sslmode", "disable")) => "ssl-mode=disabled".into(),
        Some(("sslmode", "prefer")) => "ssl-mode=preferred".into(),
        Some(("sslmode", "require")) => "ssl-mode=required".into(),
        Some(("sslmode", "verify-ca")) => "ssl-mode=verify-ca".into(),
        Some(("sslmode", "verify-full")) => "ssl-mode=verify-identity".into(),
        Some(("sslrootcert", path)) => format!("ssl-ca={path}"),
        _ => option.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use cdc::url::SslMode;

    use super::*;

    #[test]
    fn a_url_gives_the_flavor_the_default_port_and_the_database() {
        let url: TargetUrl = "postgresql://u:p@/w@[::1]/my%20db?sslmode=verify-full"
            .parse()
            .unwrap();
        assert_eq!(url.server.to_string(), "u@[::1]:5432");
        assert_eq!(url.server.password.expose(), "p@/w");
        assert_eq!(url.server.ssl_mode, SslMode::VerifyIdentity);
        assert_eq!(url.database.as_deref(), Some("my db"));
        let url: TargetUrl = "mariadb://u@h".parse().unwrap();
        assert_eq!((url.flavor, url.server.port), (SqlDialect::MySql, 3306));
        for bad in ["oracle://u:hunter2@h", "postgres://u:hunter2", "hunter2"] {
            assert!(!bad.parse::<TargetUrl>().unwrap_err().contains("hunter2"));
        }
    }
}
