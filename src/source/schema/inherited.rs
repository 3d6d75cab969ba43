//! The schemas that a new relay gets from its cluster, until its log has reached their position.

use binlog::batch::{Batch, BatchEntry};
use binlog::gtid::GtidSet;
use binlog::gtid_event::gtid_of;
use binlog::table::TableName;
use cdc::change::{Checkpoint, file_id};
use cdc::schema::Lineage;
use cdc::schema::record::SchemaEntry;
use serde::{Deserialize, Serialize};

use crate::store::LogFile;

/// Every schema at one position. This is a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct SharedSchemas {
    pub checkpoint: Checkpoint,
    pub entries: Vec<SchemaEntry>,
    /// As of the writer's log's end, for a log that cannot begin at `checkpoint`.
    pub lineages: Vec<(TableName, Lineage)>,
}

pub(super) struct InheritedSchemas {
    pub shared: SharedSchemas,
    /// What the log has executed. After a failover, only this identifies the position.
    pub executed: GtidSet,
}

impl InheritedSchemas {
    pub(super) fn observe(&mut self, batch: &Batch, entry: &BatchEntry) {
        if entry.txn_flags.starts_transaction()
            && let Ok(Some(gtid)) = gtid_of(batch.event(entry))
        {
            self.executed.add(&gtid);
        }
    }

    /// Whether the log has begun after the position, so that DDL in between may be missing.
    pub(super) fn precedes(&self, file: &LogFile) -> bool {
        let (own, before) = (&self.shared.checkpoint.gtids, &file.before.gtids);
        !own.is_empty() && before.contains_all(own) && !own.contains_all(before)
    }

    /// `offset` is the boundary after the last observed transaction.
    pub(super) fn is_reached(&mut self, file: &LogFile, offset: u64) -> bool {
        let checkpoint = &self.shared.checkpoint;
        if file.name == checkpoint.file && file_id(&file.format) == checkpoint.file_id {
            return offset >= checkpoint.offset;
        }
        self.executed.add_all(&file.before.gtids);
        !checkpoint.gtids.is_empty() && self.executed.contains_all(&checkpoint.gtids)
    }
}
