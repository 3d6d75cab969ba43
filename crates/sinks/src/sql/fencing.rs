//! The advisory locks that let only one relay write, and how a new leader takes them over.
//!
//! A frozen leader keeps its sessions, and with them its row locks. So each session that writes
//! holds an advisory lock, by which its successor finds and ends it.

use super::position::digest;
use super::settings::{QualifiedName, SqlDialect};
use super::target::{Target, TargetError, cell};

/// As many as `snapshot_threads` allows.
const WRITERS_MAX: i64 = 64;

/// The locks of one sink in its target.
#[derive(Clone, Copy)]
pub(super) struct SinkLocks(i64);

impl SinkLocks {
    pub(super) fn new(position_table: &QualifiedName, subscription: &str) -> Self {
        Self(digest(
            format!("{position_table}\0{subscription}").as_bytes(),
        ))
    }

    /// Held by the session that may use the position row.
    pub(super) fn main(self) -> i64 {
        self.0
    }

    /// Held by an additional session that writes a snapshot's rows.
    pub(super) fn writer(self, index: usize) -> i64 {
        self.0 ^ (index as i64 + 1)
    }

    /// Ends the sessions that hold any of them, which rolls their transactions back.
    pub(super) async fn end_holders(self, target: &mut Target) -> Result<(), TargetError> {
        let numbers = (0..=WRITERS_MAX).map(|it| self.0 ^ it);
        if target.flavor == SqlDialect::Postgres {
            let numbers = Vec::from_iter(numbers.map(|it| it.to_string())).join(",");
            let text = format!(
                "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype='advisory' AND \
                 granted AND objsubid=1 AND (classid::int8<<32|objid::int8) IN ({numbers}) AND \
                 database=(SELECT oid FROM pg_database WHERE datname=current_database())"
            );
            return target.run(&text).await;
        }
        let lookups = numbers.map(|it| format!("IS_USED_LOCK('{}')", mysql_lock_name(it)));
        let text = format!("SELECT {}", Vec::from_iter(lookups).join(","));
        for row in target.query_text(&text).await? {
            for id in (0..row.len()).filter_map(|it| cell(&row, it).parse::<u64>().ok()) {
                match target.run(&format!("KILL {id}")).await {
                    Err(TargetError::Other(NO_SUCH_THREAD, _)) => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }
}

const NO_SUCH_THREAD: u16 = 1094;

pub(super) fn mysql_lock_name(number: i64) -> String {
    format!("binrelay-{number:x}")
}
