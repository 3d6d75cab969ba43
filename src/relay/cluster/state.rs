//! A subscription's state as its leader shares it, and its translation to another relay's log.

use std::collections::BTreeMap;

use binlog::gtid::GtidSet;
use binlog::position::LogOffset;
use cdc::change::{Checkpoint, ResumeToken};
use cdc::epoch::Epoch;
use cdc::filter::TableRules;
use serde::{Deserialize, Serialize};
use sinks::host::JournalRecord;

use crate::feed::{SINK_CURSOR, SharedCursor, StartPosition, is_boundary, precedes};
use crate::server::ServedSubscription;
use crate::status::DriftedTable;
use crate::store::state_file::StateFile;
use crate::store::{Log, StoreError};

/// No log has a file with this number.
const MISSING_FILE: u64 = 0;

/// The data of a subscription's node. This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SharedState {
    pub epoch: Epoch,
    /// Tells a standby whether it is configured like the leader.
    pub settings_digest: String,
    cursors: BTreeMap<String, SharedCursor>,
    journal: Option<JournalRecord>,
    /// What `start = "latest"` means.
    latest: Option<LogOffset>,
    /// The filter under which the MySQL port empties `skipped_txns`.
    rules: TableRules,
    skipped_txns: Vec<LogOffset>,
    drifted_tables: Vec<DriftedTable>,
    /// The offsets above are in the writer's log. Each has a checkpoint here, unless that log had
    /// lost it.
    checkpoints: Vec<(LogOffset, Checkpoint)>,
}

impl StateFile for SharedState {
    const KIND: &str = "cluster-subscription";
    const VERSION: u32 = 1;
}

/// Where a checkpoint is, for one log.
pub(super) enum Located {
    At(LogOffset),
    Ahead,
    /// Before the log's start.
    Missing,
}

pub(super) fn locate(log: &Log, checkpoint: &Checkpoint) -> Result<Located, StoreError> {
    // The end is read first, since the log may reach the checkpoint during the search.
    let (end, first) = (log.end(), log.first_file());
    if let Some(token) = log.find_checkpoint(checkpoint)? {
        return Ok(Located::At(token.at));
    }
    // The log has the transactions before the partly delivered one, which may still arrive.
    let has_gtids = !checkpoint.gtids.is_empty() && !checkpoint.partial_gtid.is_empty();
    if has_gtids && log.seek_gtids(&checkpoint.gtids)?.is_some() {
        return Ok(Located::Ahead);
    }
    let is_missing = match checkpoint.gtids.is_empty() {
        true => first.is_some_and(|it| precedes(&checkpoint.file, &it.name)),
        false => end.is_some_and(|it| it.executed.gtids.contains_all(&checkpoint.gtids)),
    };
    Ok(if is_missing {
        Located::Missing
    } else {
        Located::Ahead
    })
}

impl SharedState {
    /// The state now. Checkpoints that `last` has are not looked up again. Blocks.
    pub(super) fn of(subscription: &ServedSubscription, last: &Self) -> Result<Self, StoreError> {
        let (stored, source) = (&subscription.stored, &subscription.source);
        let journal = match subscription.has_sink {
            true => subscription.load_journal()?,
            false => None,
        };
        let cursors = source
            .cursors
            .of(&subscription.name)
            .into_iter()
            .map(|(name, cursor)| {
                let written = journal
                    .filter(|_| name == SINK_CURSOR)
                    .and_then(|it| it.written());
                (name, cursor.to_shared(written, &source.schemas))
            });
        let mut state = Self {
            epoch: last.epoch,
            settings_digest: subscription.settings_digest.clone(),
            cursors: cursors.collect(),
            journal,
            latest: (last.latest).or_else(|| stored.find(&StartPosition::Latest).ok().flatten()),
            rules: subscription.rules.clone(),
            skipped_txns: stored.skipped_txns(),
            drifted_tables: stored.drift().list(),
            checkpoints: Vec::new(),
        };
        let mut offsets = std::collections::BTreeSet::new();
        state.visit_offsets(&mut |it| _ = offsets.insert(*it));
        let known = BTreeMap::from_iter(last.checkpoints.iter().map(|(at, it)| (*at, it)));
        for at in offsets {
            let checkpoint = match known.get(&at) {
                Some(&known) => Some(known.clone()),
                None => source.log.checkpoint_before(at)?,
            };
            let Some(mut checkpoint) = checkpoint else {
                continue;
            };
            match state.token_inside(at) {
                Some(_) if !checkpoint.partial_gtid.is_empty() => {}
                Some(token) => checkpoint.partial_gtid = source.log.partial_gtid(token)?,
                None => checkpoint.partial_gtid = GtidSet::default(),
            }
            state.checkpoints.push((at, checkpoint));
        }
        Ok(state)
    }

    /// The token of a cursor that is inside the transaction or snapshot entry at `at`.
    fn token_inside(&self, at: LogOffset) -> Option<ResumeToken> {
        let tokens = self.cursors.values().filter_map(|it| it.token);
        tokens.filter(|it| it.at == at && !is_boundary(*it)).max()
    }

    /// Takes from `last` the cursors that are still as in `unedited`.
    pub(super) fn restore_cursors(&mut self, last: &Self, unedited: &Self) {
        for (name, cursor) in &last.cursors {
            if self.cursors.get(name) == unedited.cursors.get(name) {
                self.cursors.insert(name.clone(), cursor.clone());
            }
        }
        let all = std::mem::take(&mut self.checkpoints).into_iter();
        let all = BTreeMap::from_iter(all.chain(last.checkpoints.iter().cloned()));
        for (at, mut checkpoint) in all {
            if self.token_inside(at).is_none() {
                checkpoint.partial_gtid = GtidSet::default();
            }
            self.checkpoints.push((at, checkpoint));
        }
    }

    /// The same state with offsets in `log`, or a checkpoint that `log` must reach first. With
    /// `is_forced`, those count as missing. Blocks.
    pub(super) fn translate(
        &self,
        log: &Log,
        is_forced: bool,
    ) -> Result<Result<Self, Checkpoint>, StoreError> {
        let (mut state, mut own_offsets) = (self.clone(), BTreeMap::new());
        let missing = |offset| LogOffset {
            file: MISSING_FILE,
            offset,
        };
        let awaited = state.awaited_offsets();
        for (number, (at, checkpoint)) in (1..).zip(&mut state.checkpoints) {
            let located = locate(log, checkpoint)?;
            if let Located::Ahead = located {
                if !is_forced && awaited.contains(at) {
                    return Ok(Err(checkpoint.clone()));
                }
                // It may be of a source that has been replaced.
                state.latest.take_if(|it| it == at);
            }
            let own = match located {
                Located::At(own) => own,
                // It keeps its checkpoint, for a relay that has it.
                Located::Ahead | Located::Missing => missing(number),
            };
            own_offsets.insert(std::mem::replace(at, own), own);
        }
        state.visit_offsets(&mut |it| *it = own_offsets.get(it).copied().unwrap_or(missing(0)));
        Ok(Ok(state))
    }

    /// The offsets that a log must have reached before its relay may lead.
    fn awaited_offsets(&mut self) -> Vec<LogOffset> {
        let mut awaited = self.needed_offsets();
        awaited.extend(&self.skipped_txns);
        // After a seek, the journal is that of the old position.
        if !self.cursors.values().any(SharedCursor::is_overriding) {
            let journal = self.journal.iter_mut();
            awaited.extend(journal.flat_map(JournalRecord::offsets_mut).map(|it| *it));
        }
        awaited
    }

    fn needed_offsets(&mut self) -> Vec<LogOffset> {
        let mut needed = Vec::from_iter(self.latest.filter(|_| self.cursors.is_empty()));
        (self.cursors.values_mut()).for_each(|it| it.visit_offsets(&mut |at| needed.push(*at)));
        needed
    }

    /// Whether the log of this translated state begins after an open XA transaction's prepare.
    pub(super) fn lacks_prepare(&self) -> bool {
        let mut needed = self.cursors.values().filter_map(|it| it.first_needed);
        needed.any(|it| it.file == MISSING_FILE)
    }

    fn visit_offsets(&mut self, visit: &mut dyn FnMut(&mut LogOffset)) {
        (self.cursors.values_mut()).for_each(|it| it.visit_offsets(visit));
        (self.journal.iter_mut().flat_map(JournalRecord::offsets_mut))
            .chain(&mut self.latest)
            .chain(&mut self.skipped_txns)
            .for_each(visit);
    }

    /// The positions from which a leader must be able to read.
    pub(super) fn needed_checkpoints(mut self) -> Vec<Checkpoint> {
        let needed = self.needed_offsets();
        let checkpoints = self.checkpoints.into_iter();
        (checkpoints
            .filter(|(at, _)| needed.contains(at))
            .map(|it| it.1))
        .collect()
    }

    /// Where the slowest consumer is, or where the first will start.
    pub(super) fn oldest_position(&self) -> Option<LogOffset> {
        let cursors = self.cursors.values();
        let positions = cursors.filter_map(|it| it.first_needed.or(it.token.map(|it| it.at)));
        positions.min().or(self.latest)
    }

    /// Call it once the state is in ZooKeeper.
    pub(super) fn release_snapshot_entries(&self, subscription: &ServedSubscription) {
        for (name, shared) in &self.cursors {
            let cursor = (subscription.source.cursors).existing(&subscription.name, name);
            if let Some((cursor, queue)) = cursor.zip(shared.queue.as_ref()) {
                cursor.snapshots().mark_shared(queue.next_number);
            }
        }
    }

    /// Makes a standby's own state follow this translated one. Blocks.
    pub(super) fn apply_to_standby(
        &self,
        subscription: &ServedSubscription,
    ) -> Result<(), StoreError> {
        let (name, stored) = (&subscription.name, &subscription.stored);
        let (cursors, log) = (&subscription.source.cursors, &subscription.source.log);
        for dropped in cursors.names(name) {
            if !self.cursors.contains_key(&dropped) {
                cursors.remove(name, &dropped)?;
            }
        }
        for (cursor, shared) in &self.cursors {
            cursors.cursor(name, cursor).follow(shared);
        }
        self.latest.map_or(Ok(()), |at| stored.set_latest(at))?;
        let known = stored.skipped_txns();
        for at in self
            .skipped_txns
            .iter()
            .filter(|_| self.rules == subscription.rules)
        {
            if !known.contains(at) && log.file(at.file).is_some() {
                stored.skip_transaction(*at)?;
            }
        }
        stored.drift().replace(&self.drifted_tables)
    }

    /// Replaces the state of a relay that is about to lead with this translated one. Blocks.
    pub(super) fn apply_to_leader(
        &self,
        subscription: &ServedSubscription,
    ) -> Result<(), StoreError> {
        let (cursors, snapshots) = (&subscription.source.cursors, &subscription.source.snapshots);
        // Adopt the snapshot queues before moving the cursors. While a queue is empty, a concurrent
        // save advances its cursor to the next file, past any entries at the end of this one.
        for (name, shared) in &self.cursors {
            let cursor = cursors.cursor(&subscription.name, name);
            let adopt = || cursor.snapshots().adopt(shared.queue.clone());
            snapshots.while_stopped(cursor.label(), adopt)?;
        }
        self.apply_to_standby(subscription)?;
        (self.journal).map_or(Ok(()), |it| subscription.save_journal(&it))?;
        cursors.save()
    }
}
