//! A subscription as every core sees it, and what is stored for it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::history::{FilterHistory, Resume};
use super::start::Start;
use crate::binlog::progress::LogOffset;
use crate::client::ServerEnd;
use crate::filter::TableRules;
use crate::store::control::{self, State};
use crate::store::{Log, StoreError, lock};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    /// What `start = "latest"` means for this subscription.
    latest: Option<Latest>,
    filters: FilterHistory,
}

impl State for Stored {
    const KIND: &str = "subscription";
    const VERSION: u32 = 1;
}

/// The source's own end when the subscription first met it. The log may not reach there yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Latest {
    timeline: u32,
    end: ServerEnd,
}

/// Every method blocks.
pub struct Subscription {
    path: PathBuf,
    log: Arc<Log>,
    stored: Mutex<Stored>,
}

/// One connection of a replica.
#[derive(Debug, Clone, Copy)]
pub struct ReplicaVisit {
    server_id: u32,
    number: u64,
}

impl Subscription {
    /// Loads what is stored in `folder`, and notes where `rules` take over if they are new.
    pub fn open(folder: &Path, log: Arc<Log>, rules: &TableRules) -> Result<Self, StoreError> {
        control::create_folder(folder)?;
        let path = folder.join("subscription.state");
        let stored = Mutex::new(control::load(&path)?.unwrap_or_default());
        let log_end = log.end().map(|end| end.log_offset()).unwrap_or_default();
        let subscription = Self { path, log, stored };
        subscription.update(|stored| stored.filters.take_over(rules, log_end))?;
        Ok(subscription)
    }

    pub fn knows_latest(&self) -> bool {
        lock(&self.stored).latest.is_some()
    }

    /// Only the first call counts.
    pub fn set_latest(&self, timeline: u32, end: &ServerEnd) -> Result<(), StoreError> {
        let latest = Latest {
            timeline,
            end: end.clone(),
        };
        self.update(|stored| _ = stored.latest.get_or_insert(latest))
    }

    /// Where `start` lies in the log; `None` until the source is met and the log has got there.
    pub fn find(&self, start: &Start) -> Result<Option<LogOffset>, StoreError> {
        let latest = lock(&self.stored).latest.clone();
        latest.map_or(Ok(None), |latest| {
            start.find(&self.log, (latest.timeline, &latest.end))
        })
    }

    /// Must return before the replica is sent anything from `first` on.
    pub fn begin_visit(
        &self,
        server_id: u32,
        first: LogOffset,
        resume: Resume,
    ) -> Result<ReplicaVisit, StoreError> {
        let number = self.update(|stored| stored.filters.begin_visit(server_id, first, resume))?;
        Ok(ReplicaVisit { server_id, number })
    }

    pub fn end_visit(&self, visit: ReplicaVisit, sent_until: LogOffset) -> Result<(), StoreError> {
        self.update(|stored| {
            stored
                .filters
                .end_visit(visit.server_id, visit.number, sent_until)
        })
    }

    /// Where the replica's last connection began.
    pub fn last_start(&self, server_id: u32) -> Option<LogOffset> {
        lock(&self.stored).filters.last_start(server_id)
    }

    /// The rules under which the replica gets the transaction at `at`, unless they are current.
    pub fn earlier_rules(&self, visit: ReplicaVisit, at: LogOffset) -> Option<TableRules> {
        lock(&self.stored)
            .filters
            .earlier_rules(visit.server_id, at)
            .cloned()
    }

    /// The change takes effect only once it is saved.
    fn update<T>(&self, change: impl FnOnce(&mut Stored) -> T) -> Result<T, StoreError> {
        let mut stored = lock(&self.stored);
        let mut changed = stored.clone();
        let outcome = change(&mut changed);
        if changed != *stored {
            self.log.sync()?;
            control::save(&self.path, &changed)?;
            *stored = changed;
        }
        Ok(outcome)
    }
}
