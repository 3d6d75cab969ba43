//! The portable position in a change stream.

use std::fmt;

use binlog::format::FormatDescription;
use binlog::gtid::GtidSet;
use serde::{Deserialize, Serialize};

use super::is_default;

/// A [`ResumeToken`](super::ResumeToken) in the source's own terms, so that it stays valid without
/// the data directory and on another relay. Its serialized form is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub file: String,
    /// Where the transaction starts.
    pub offset: u64,
    /// How many events of the transaction are already delivered, and how many rows of the next.
    pub event: u64,
    pub row: u32,
    /// See [`file_id`].
    pub file_id: String,
    /// The GTIDs executed before the transaction. Empty if the source logs none.
    pub gtids: GtidSet,
    /// The transaction's own GTID, if part of it is delivered. After a failover that has lost it,
    /// another transaction follows `gtids`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partial_gtid: GtidSet,
    /// As in a token. It means something only with this relay's snapshot queue.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot_entry: u64,
    /// Whether a snapshot is unfinished here, so that the log alone cannot complete the target.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_copying: bool,
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

/// Identifies a file by its server id and creation time, since file names get reused.
pub fn file_id(format: &FormatDescription) -> String {
    let event = format.event();
    format!("{}-{}", event.server_id(), event.timestamp())
}
