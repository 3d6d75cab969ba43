//! Skips the transactions whose GTIDs a client already has.

use std::collections::BTreeMap;
use std::sync::Arc;

use binlog::gtid::{Gtid, GtidSet, MariaGtid};
use cdc::protocol::mysql::framing::PacketSummary;

/// Decides for each GTID, in log order, whether the client has it.
pub(super) struct GtidSkipper {
    client_gtids: Arc<GtidSet>,
    /// The client's MariaDB positions that the stream has not reached. A domain's sequence numbers
    /// need not increase, so a position marks a place in the log and is not an upper bound.
    unreached: BTreeMap<u32, MariaGtid>,
}

impl GtidSkipper {
    /// For a stream that starts after the transactions in `passed`.
    pub(super) fn new(client_gtids: GtidSet, passed: &GtidSet) -> Self {
        let unreached = (client_gtids.domains())
            .filter(|position| passed.domains().all(|last| last != *position))
            .map(|position| (position.domain, position))
            .collect();
        Self {
            client_gtids: Arc::new(client_gtids),
            unreached,
        }
    }

    /// The client's GTIDs, once it skips no other transactions than the MySQL ones among them.
    pub(super) fn remaining(&self) -> Option<&Arc<GtidSet>> {
        self.unreached.is_empty().then_some(&self.client_gtids)
    }

    /// Whether [`Self::skips`] would return false for all these transactions, and change nothing.
    #[inline]
    pub(super) fn lacks_all(&self, packets: &PacketSummary) -> bool {
        self.remaining().is_some_and(|it| packets.is_new_to(it))
    }

    pub(super) fn skips(&mut self, gtid: &Gtid) -> bool {
        let Gtid::Maria(gtid) = gtid else {
            return self.client_gtids.contains(gtid);
        };
        let Some(position) = self.unreached.get(&gtid.domain).copied() else {
            return false;
        };
        let same_server = gtid.server_id == position.server_id;
        if gtid.sequence > position.sequence || (same_server && gtid.sequence == position.sequence)
        {
            self.unreached.remove(&gtid.domain);
        }
        gtid.sequence <= position.sequence
    }
}
