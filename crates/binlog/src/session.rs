//! The session variables that a QUERY event logs.

use serde::{Deserialize, Serialize};

use super::DecodeError;
use super::format::FormatDescription;
use super::query::QueryEvent;
use super::reader::ByteReader;
use crate::dialect::Dialect;

/// MariaDB's `explicit_defaults_for_timestamp`, among the session's option bits.
const EXPLICIT_TIMESTAMPS: u32 = 1 << 24;
/// MariaDB's `binlog_alter_two_phase` logs an ALTER when it starts, and again at its end.
const ALTER_STARTS: u8 = 2;
const ALTER_ROLLS_BACK: u8 = 8;

/// The session state that affects what a DDL statement does.
///
/// Its serialized form is stable: fields may be added, but never changed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionVars {
    /// 80033 for 8.0.33.
    pub server_version: u32,
    /// Whether the server is MariaDB.
    pub mariadb: bool,
    /// The bits of `sql_mode`.
    pub sql_mode: u64,
    /// The collation id of `character_set_client`.
    pub client_collation: u16,
    /// The id of `collation_server`.
    pub server_collation: u16,
    /// The id of `default_collation_for_utf8mb4`, or zero if it is not logged.
    pub utf8mb4_collation: u16,
    /// Whether a TIMESTAMP is NOT NULL unless declared otherwise.
    pub implicit_timestamps: bool,
    /// The session's connection id.
    pub thread_id: u32,
    /// Whether the event is flagged as depending on its session.
    pub uses_temporary_table: bool,
    /// Whether the statement committed a change to the data dictionary, and so was not a no-op.
    pub has_xid: bool,
    /// Whether the statement ended with an error.
    pub has_failed: bool,
    /// Whether its transaction continues, as with the rows of CREATE TABLE ... SELECT. The caller
    /// sets this.
    pub precedes_rows: bool,
    /// Whether the statement only announces a two-phase ALTER, or rolls one back.
    #[serde(skip)]
    pub is_tentative: bool,
}

impl SessionVars {
    /// Reads the status variables of `query`.
    pub fn of(query: &QueryEvent<'_>, format: &FormatDescription) -> Self {
        let mut session = Self {
            server_version: format.version.number,
            mariadb: format.version.is_mariadb(),
            implicit_timestamps: format.version.number < 80_002,
            thread_id: query.thread_id,
            uses_temporary_table: query.is_thread_specific,
            has_failed: query.error_code != 0,
            ..Self::default()
        };
        // Like a replica, stop at the first variable of unknown length.
        let mut status = ByteReader::new(query.status);
        while session.read_variable(&mut status) == Ok(true) {}
        session
    }

    /// The status variables as logged, each with its code.
    pub fn variables(query: &QueryEvent<'_>) -> Vec<(u8, Vec<u8>)> {
        let (mut status, mut found) = (ByteReader::new(query.status), Vec::new());
        while let [code, rest @ ..] = status.rest()
            && Self::default().read_variable(&mut status) == Ok(true)
        {
            found.push((*code, rest[..rest.len() - status.rest().len()].to_vec()));
        }
        found
    }

    /// The name of the session's time zone, which is logged only if it was used.
    pub fn time_zone<'a>(query: &QueryEvent<'a>) -> Option<&'a [u8]> {
        let mut status = ByteReader::new(query.status);
        while status.rest().first()? != &5 {
            Self::default()
                .read_variable(&mut status)
                .ok()
                .filter(|is_known| *is_known)?;
        }
        status.u8().and_then(|_| status.short_bytes()).ok()
    }

    /// How the statement's text must be read.
    pub fn dialect(&self) -> Dialect {
        Dialect {
            sql_mode: self.sql_mode,
            collation: self.client_collation,
            server_version: self.server_version,
            mariadb: self.mariadb,
        }
    }

    fn read_variable(&mut self, status: &mut ByteReader<'_>) -> Result<bool, DecodeError> {
        match status.u8()? {
            0 if self.mariadb => {
                self.implicit_timestamps = status.u32()? & EXPLICIT_TIMESTAMPS == 0
            }
            1 => self.sql_mode = status.u64()?,
            4 => {
                self.client_collation = status.u16()?;
                let _connection_collation = status.u16()?;
                self.server_collation = status.u16()?;
            }
            16 => self.implicit_timestamps = status.u8()? == 0,
            17 | 129 => self.has_xid = status.u64()? != 0,
            130 => {
                self.is_tentative = status.u8()? & (ALTER_STARTS | ALTER_ROLLS_BACK) != 0;
                return Ok(false);
            }
            19 | 20 => _ = status.take(1)?,
            18 => self.utf8mb4_collation = status.u16()?,
            7 | 8 => _ = status.take(2)?,
            13 | 128 => _ = status.take(3)?,
            0 | 3 | 10 => _ = status.take(4)?,
            9 => _ = status.take(8)?,
            5 | 6 => _ = status.short_bytes()?,
            11 => _ = (status.short_bytes()?, status.short_bytes()?),
            12 => match status.u8()? {
                254 => {}
                databases => (0..databases).for_each(|_| _ = status.until_nul()),
            },
            131 => {
                let pairs = status.u8()?;
                status.take(usize::from(pairs) * 4)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}
