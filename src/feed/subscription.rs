//! A subscription's stored state and metrics, which all threads share.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use binlog::position::LogOffset;
use serde::{Deserialize, Serialize};

use super::blocked_txn::BlockedTransaction;
use super::drift::DriftMarks;
use super::filter_history::{FilterHistory, ReplicaRules, ResumePoint};
use super::lease::Role;
use super::start::StartPosition;
use crate::client::BinlogStatus;
use crate::runtime::BlockingPool;
use crate::status::MetricsGroup;
use crate::store::state_file::{self, StateFile};
use crate::store::{Log, StoreError, lock};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct SubscriptionFile {
    /// What `start = "latest"` means for this subscription.
    latest: Option<Latest>,
    filters: FilterHistory,
    /// Where the transactions start that the MySQL port empties under the current filter;
    /// ascending.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stepped: Vec<LogOffset>,
}

impl StateFile for SubscriptionFile {
    const KIND: &str = "subscription";
    const VERSION: u32 = 1;
}

/// The source's own end when the subscription was first loaded. The log may not reach there yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Latest {
    timeline: u32,
    end: BinlogStatus,
}

/// The pool on which cores call the methods of [`Subscription`] that write to disk.
pub(crate) static STATE_WRITES: BlockingPool = BlockingPool::new("disk-state", 4);

/// The state of a subscription that survives reloads. Its methods block, except for those on
/// metrics, the role and the blocked transaction.
pub(crate) struct Subscription {
    path: PathBuf,
    log: Arc<Log>,
    /// Never held during I/O.
    stored: Mutex<SubscriptionFile>,
    /// Held while the file is written.
    saving: Mutex<()>,
    metrics: Arc<MetricsGroup>,
    drift: DriftMarks,
    role: Mutex<Role>,
    /// Where the filter last stopped a client of the MySQL port, with its id if it is a replica.
    blocked_txn: Mutex<Option<(BlockedTransaction, Option<u32>)>>,
}

/// The subscriptions of a source whose `latest` position is not known yet.
#[derive(Default)]
pub(crate) struct PendingLatest(Mutex<Vec<Arc<Subscription>>>);

impl PendingLatest {
    pub(crate) fn add(&self, subscription: &Arc<Subscription>) {
        let mut waiting = lock(&self.0);
        let is_listed = waiting.iter().any(|it| Arc::ptr_eq(it, subscription));
        if !is_listed && lock(&subscription.stored).latest.is_none() {
            waiting.push(Arc::clone(subscription));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// Stores the source's current end as their `latest`. Blocks.
    pub(crate) fn resolve(&self, timeline: u32, end: &BinlogStatus) -> Result<(), StoreError> {
        let mut waiting = lock(&self.0);
        while let Some(subscription) = waiting.last() {
            let end = end.clone();
            subscription
                .update(|stored| _ = stored.latest.get_or_insert(Latest { timeline, end }))?;
            waiting.pop();
        }
        Ok(())
    }
}

/// One connection of a replica.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ReplicaSession {
    server_id: u32,
    number: u64,
}

impl Subscription {
    /// Loads what is stored in `directory`, and calls [`Subscription::set_rules`].
    pub(crate) fn open(
        directory: &Path,
        log: Arc<Log>,
        rules: &ReplicaRules,
    ) -> Result<Self, StoreError> {
        state_file::create_directory(directory)?;
        let path = directory.join("subscription.state");
        let stored = Mutex::new(state_file::load(&path)?.unwrap_or_default());
        let subscription = Self {
            path,
            log,
            stored,
            saving: Mutex::default(),
            metrics: Arc::default(),
            drift: DriftMarks::open(directory)?,
            role: Mutex::default(),
            blocked_txn: Mutex::default(),
        };
        subscription.set_rules(rules)?;
        Ok(subscription)
    }

    /// Records the position from which `rules` apply, if they are new. From now on no transaction
    /// beyond the log's end may be sent under the earlier ones.
    pub(crate) fn set_rules(&self, rules: &ReplicaRules) -> Result<(), StoreError> {
        let log_end = (self.log.end().map(|end| end.log_offset())).unwrap_or_default();
        self.update(|stored| {
            if stored.filters.set_rules(rules, log_end) {
                stored.stepped.clear();
                *lock(&self.blocked_txn) = None;
            }
        })
    }

    /// The metrics of its sink and clients.
    pub(crate) fn metrics(&self) -> &Arc<MetricsGroup> {
        &self.metrics
    }

    pub(crate) fn drift(&self) -> &DriftMarks {
        &self.drift
    }

    pub(crate) fn role(&self) -> Role {
        lock(&self.role).clone()
    }

    pub(crate) fn set_role(&self, role: Role) {
        *lock(&self.role) = role;
    }

    /// Makes `start = "latest"` mean `at`, if the log has that.
    pub(crate) fn set_latest(&self, at: LogOffset) -> Result<(), StoreError> {
        let Some(file) = self.log.file(at.file) else {
            return Ok(());
        };
        let is_same = |it: &Latest| {
            (it.timeline, &it.end.file, it.end.offset) == (file.timeline, &file.name, at.offset)
        };
        if lock(&self.stored).latest.as_ref().is_some_and(is_same) {
            return Ok(());
        }
        let end = BinlogStatus {
            file: file.name.clone(),
            offset: at.offset,
            gtids: self.log.seek_offset(&file, at.offset)?.0.executed.gtids,
        };
        let timeline = file.timeline;
        self.update(|stored| stored.latest = Some(Latest { timeline, end }))
    }

    pub(crate) fn blocked_txn(&self) -> Option<(BlockedTransaction, Option<u32>)> {
        lock(&self.blocked_txn).clone()
    }

    /// A client that is not a replica does not overwrite what a replica is blocked at.
    pub(crate) fn set_blocked_txn(&self, blocked_txn: BlockedTransaction, replica: Option<u32>) {
        let mut known = lock(&self.blocked_txn);
        if replica.is_some() || !matches!(*known, Some((_, Some(_)))) {
            *known = Some((blocked_txn, replica));
        }
    }

    /// Makes the MySQL port send the transaction that starts at `at` as an empty one.
    pub(crate) fn skip_transaction(&self, at: LogOffset) -> Result<(), StoreError> {
        self.update(|stored| {
            stored
                .stepped
                .retain(|it| self.log.file(it.file).is_some() && *it != at);
            stored.stepped.push(at);
            stored.stepped.sort();
        })?;
        *lock(&self.blocked_txn) = None;
        Ok(())
    }

    pub(crate) fn skipped_txns(&self) -> Vec<LogOffset> {
        lock(&self.stored).stepped.clone()
    }

    /// Where `start` lies in the log; `None` until `latest` is known and the log has reached the
    /// start.
    pub(crate) fn find(&self, start: &StartPosition) -> Result<Option<LogOffset>, StoreError> {
        let latest = lock(&self.stored).latest.clone();
        latest.map_or(Ok(None), |latest| {
            start.find(&self.log, (latest.timeline, &latest.end))
        })
    }

    /// Must return before the replica is sent anything from `first` on.
    pub(crate) fn begin_session(
        &self,
        server_id: u32,
        first: LogOffset,
        resume: ResumePoint,
    ) -> Result<ReplicaSession, StoreError> {
        let number =
            self.update(|stored| stored.filters.begin_session(server_id, first, resume))?;
        lock(&self.blocked_txn)
            .take_if(|(it, replica)| *replica == Some(server_id) && it.at < first);
        Ok(ReplicaSession { server_id, number })
    }

    pub(crate) fn end_session(
        &self,
        session: ReplicaSession,
        sent_until: LogOffset,
    ) -> Result<(), StoreError> {
        self.update(|stored| {
            stored
                .filters
                .end_session(session.server_id, session.number, sent_until)
        })
    }

    /// Where the replica's last connection began.
    pub(crate) fn last_start(&self, server_id: u32) -> Option<LogOffset> {
        lock(&self.stored).filters.last_start(server_id)
    }

    /// The rules under which the replica gets the transaction at `at`, unless they are current.
    pub(crate) fn earlier_rules(
        &self,
        session: ReplicaSession,
        at: LogOffset,
    ) -> Option<ReplicaRules> {
        lock(&self.stored)
            .filters
            .earlier_rules(session.server_id, at)
            .cloned()
    }

    /// The change takes effect only once it is saved.
    fn update<T>(&self, change: impl FnOnce(&mut SubscriptionFile) -> T) -> Result<T, StoreError> {
        let _saving = lock(&self.saving);
        let mut changed = lock(&self.stored).clone();
        let outcome = change(&mut changed);
        if changed != *lock(&self.stored) {
            self.log.sync()?;
            state_file::save(&self.path, &changed)?;
            *lock(&self.stored) = changed;
            self.log.watch().notify();
        }
        Ok(outcome)
    }
}
