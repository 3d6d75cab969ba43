//! Cursors: how far each consumer of a subscription has confirmed its changes.

mod set;
mod shared;
mod stored;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use binlog::gtid::GtidSet;
use cdc::change::{Checkpoint, ResumeToken};
pub(crate) use set::Cursors;
pub(crate) use shared::SharedCursor;
use stored::{CursorRecord, SeekOverride};

use super::start::StartPosition;
use super::{BlockedTransaction, PendingSeek, SnapshotQueue, Subscription, read_log};
use crate::runtime::{self, Watch};
use crate::store::{Log, StoreError, lock};

/// The name of a sink's cursor.
pub(crate) const SINK_CURSOR: &str = "sink";

/// The name of a Canal client's cursor.
pub(crate) fn canal_cursor(client_id: impl std::fmt::Display) -> String {
    format!("canal-{client_id}")
}

#[derive(Debug, thiserror::Error)]
pub enum CursorError {
    #[error(
        "retention has removed changes that cursor {cursor} had not confirmed, from {position} on; \
         copy the rows that its consumer missed with snapshot = \"when_needed\", move it with \
         `binrelay seek`, or remove it with `binrelay drop-cursor`, and raise `retain_size`"
    )]
    Expired { cursor: String, position: String },
    #[error(
        "cursor {cursor} cannot begin at its `start`, since the log does not have {missing}; set \
         the subscription's `start` to \"earliest\" or to a later point, or use `binrelay seek`"
    )]
    StartRemoved { cursor: String, missing: String },
    #[error("the log has not reached the position that `seek` chose")]
    SeekNotReached,
    #[error(
        "the target's position, {0}, is not in the log. Unless the relay is still fetching it, it \
         was removed or is of another source: copy the source's rows to the target again with \
         snapshot = \"when_needed\", or choose where to resume with `binrelay seek`"
    )]
    CheckpointNotInLog(String),
    #[error("the target has part of a snapshot that this data directory does not know")]
    SnapshotLost,
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// One consumer's confirmed position. Any thread may move it without waiting for the disk:
/// [`Cursors::save`] stores it later.
pub(crate) struct Cursor {
    /// `subscription/name`, for messages.
    label: String,
    log: Arc<Log>,
    /// How many times an operator has moved it. Incremented under the lock.
    seeks: AtomicU64,
    state: Mutex<CursorState>,
    /// Notified when `state.saved` changes.
    saved: Watch,
    snapshots: Arc<SnapshotQueue>,
}

#[derive(Clone, Default)]
struct CursorState {
    /// `None` until the start is found.
    token: Option<ResumeToken>,
    filter: Option<String>,
    /// In place of the subscription's `start`.
    pending_seek: Option<PendingSeek>,
    seek_override: Option<SeekOverride>,
    consumers: Option<u16>,
    /// Where the consumer is stopped. Everything before that is confirmed.
    blocked_txn: Option<BlockedTransaction>,
    /// What a restart would find.
    saved: CursorRecord,
}

impl Cursor {
    /// After all that is confirmed. `None` until [`Cursor::resume`] has found the start.
    pub(crate) fn token(&self) -> Option<ResumeToken> {
        lock(&self.state).token
    }

    /// Whether nothing has given it a position yet.
    pub(crate) fn is_new(&self) -> bool {
        let state = lock(&self.state);
        state.token.is_none() && state.pending_seek.is_none()
    }

    pub(crate) fn snapshots(&self) -> &Arc<SnapshotQueue> {
        &self.snapshots
    }

    /// What was executed before the position that a restart would find.
    pub(crate) fn saved_gtids(&self) -> Option<GtidSet> {
        Some(
            lock(&self.state)
                .saved
                .position
                .as_ref()?
                .checkpoint
                .gtids
                .clone(),
        )
    }

    /// Whether a restart would find it where it is now.
    pub(crate) fn is_saved(&self) -> bool {
        let state = lock(&self.state);
        state.saved.position.as_ref().map(|it| it.token) == state.token
    }

    /// Confirms everything before `token`. It never moves back.
    pub(crate) fn confirm(&self, token: ResumeToken) {
        let mut state = lock(&self.state);
        state.token = state.token.max(Some(token));
    }

    /// Moves it forwards or backwards, unless an operator has done so since [`Cursor::seeks`] gave
    /// `seeks`.
    pub(crate) fn move_to(&self, token: ResumeToken, seeks: u64) {
        let mut state = lock(&self.state);
        if self.seeks() == seeks {
            state.token = Some(token);
            state.blocked_txn.take_if(|it| it.at < token.at);
        }
    }

    #[inline]
    pub(crate) fn seeks(&self) -> u64 {
        self.seeks.load(Ordering::Acquire)
    }

    /// An operator's move: to a token, or else to a position that the log has not reached yet. A
    /// sink must not be running.
    pub(crate) fn seek(&self, to: Result<ResumeToken, PendingSeek>, is_of_sink: bool) {
        let mut state = lock(&self.state);
        (state.token, state.pending_seek) = (to.as_ref().ok().copied(), to.err());
        (state.seek_override, state.blocked_txn) = (is_of_sink.then_some(SeekOverride::Any), None);
        self.seeks.fetch_add(1, Ordering::Release);
    }

    /// Whether an operator has moved it, and the sink's target has stored nothing since. It is then
    /// no error if the target's checkpoint is not in the log.
    pub(crate) fn is_overriding(&self) -> bool {
        lock(&self.state).seek_override.is_some()
    }

    /// Whether an operator has moved a sink's cursor, and the sink has not connected since.
    pub(crate) fn was_moved(&self) -> bool {
        lock(&self.state).seek_override == Some(SeekOverride::Any)
    }

    /// Whether this cursor overrides `own`, which a sink has found in its target. If so, call
    /// [`Cursor::end_overruling`] once the target has stored another. Cancel safe.
    pub(crate) async fn overrides(&self, own: Option<ResumeToken>) -> bool {
        let overruling = {
            let mut state = lock(&self.state);
            state.seek_override = match (state.seek_override, own) {
                (None, _) => return false,
                (Some(SeekOverride::Any), None) => Some(SeekOverride::Unplaced),
                (known, None) => known,
                (Some(SeekOverride::Only(seen)), Some(own)) if seen != own => None,
                (Some(_), Some(own)) => Some(SeekOverride::Only(own)),
            };
            state.seek_override
        };
        // Otherwise, after a crash, the checkpoint of the next batch would be overridden, and the
        // batch sent twice.
        self.wait_until_override_is_saved().await;
        overruling.is_some()
    }

    /// Cancel safe.
    pub(crate) async fn end_override(&self) {
        lock(&self.state).seek_override = None;
        self.wait_until_override_is_saved().await;
    }

    async fn wait_until_override_is_saved(&self) {
        let is_saved = |state: &CursorState| state.saved.overruling == state.seek_override;
        self.saved.until(|| is_saved(&lock(&self.state))).await;
    }

    /// Ends once a restart would find the cursor where it is then. Cancel safe.
    pub(crate) async fn wait_until_saved(&self) {
        self.saved.until(|| self.is_saved()).await;
    }

    pub(crate) fn blocked_txn(&self) -> Option<BlockedTransaction> {
        lock(&self.state).blocked_txn.clone()
    }

    /// As with [`Cursor::move_to`], it is ignored after an operator's seek.
    pub(crate) fn set_blocked_txn(&self, blocked_txn: Option<BlockedTransaction>, seeks: u64) {
        let mut state = lock(&self.state);
        if self.seeks() == seeks {
            state.blocked_txn = blocked_txn;
        }
    }

    /// The filter that a Canal client has subscribed with, if any.
    pub(crate) fn filter(&self) -> Option<String> {
        lock(&self.state).filter.clone()
    }

    pub(crate) fn set_filter(&self, filter: Option<String>) {
        lock(&self.state).filter = filter;
    }

    /// How many consumers need what follows it.
    pub(crate) fn consumers(&self) -> usize {
        lock(&self.state).consumers.unwrap_or(1).into()
    }

    pub(crate) fn set_consumers(&self, count: usize) {
        lock(&self.state).consumers = (count > 1).then(|| count.try_into().unwrap_or(u16::MAX));
    }

    pub(crate) fn label(&self) -> &str {
        &self.label
    }

    /// Where to open the change reader: the cursor's token, or for a new cursor `start`, once the
    /// log has reached it. Cancel safe.
    pub(crate) async fn resume(
        &self,
        subscription: &Arc<Subscription>,
        start: &StartPosition,
    ) -> Result<ResumeToken, CursorError> {
        loop {
            let version = self.log.watch().version();
            if let Some(token) = self.try_resume(subscription, start).await? {
                return Ok(token);
            }
            self.log.watch().changed_since(version).await;
        }
    }

    /// As [`Cursor::resume`], but `None` instead of waiting for the log.
    pub(crate) async fn try_resume(
        &self,
        subscription: &Arc<Subscription>,
        start: &StartPosition,
    ) -> Result<Option<ResumeToken>, CursorError> {
        let seeks = self.seeks();
        if self.token().is_none() {
            let (subscription, start) = (Arc::clone(subscription), start.clone());
            let (goal, log) = (
                lock(&self.state).pending_seek.clone(),
                Arc::clone(&self.log),
            );
            let find = move || goal.map_or_else(|| subscription.find(&start), |it| it.find(&log));
            let found = match runtime::spawn_blocking(find).await {
                Err(StoreError::Removed(missing)) => {
                    let cursor = self.label.clone();
                    return Err(CursorError::StartRemoved { cursor, missing });
                }
                found => found?,
            };
            let mut state = lock(&self.state);
            if self.seeks() == seeks {
                state.token = state.token.or(found.map(ResumeToken::before));
            }
        }
        self.check_retained()?;
        Ok(self.token().filter(|token| self.log.reaches(token.at)))
    }

    /// Where to resume, and whether that is because `seek` or `step` has overridden the checkpoint.
    pub(crate) async fn resume_from(
        &self,
        checkpoint: Checkpoint,
    ) -> Result<(ResumeToken, bool), CursorError> {
        let place = checkpoint.to_string();
        let found = read_log(&self.log, move |log| log.find_checkpoint(&checkpoint)).await?;
        let is_overruled = match found {
            Some(_) => self.overrides(found).await,
            None => self.is_overriding(),
        };
        match is_overruled {
            true => Ok((self.token().ok_or(CursorError::SeekNotReached)?, true)),
            false => Ok((found.ok_or(CursorError::CheckpointNotInLog(place))?, false)),
        }
    }

    /// Fails if retention has removed a file that the cursor needs.
    pub(crate) fn check_retained(&self) -> Result<(), CursorError> {
        let state = lock(&self.state);
        let (Some(token), Some(needed)) = (state.token, state.first_needed_file()) else {
            return Ok(());
        };
        if self.log.file(needed).is_some() {
            return Ok(());
        }
        Err(CursorError::Expired {
            cursor: self.label.clone(),
            position: (state.saved.position.as_ref()).map_or_else(
                || match needed {
                    0 => "the position that the cluster shares".to_owned(),
                    _ => format!("offset {} of the log's file {needed}", token.at.offset),
                },
                |saved| saved.checkpoint.to_string(),
            ),
        })
    }
}

impl CursorState {
    /// Judged by the token in memory. Prepared XA transactions are known only for the saved token.
    fn first_needed_file(&self) -> Option<u64> {
        let token = self.token?;
        let saved = self.saved.position.as_ref().filter(|it| it.token == token);
        Some(saved.map_or(token.at.file, |saved| saved.first_needed_file))
    }
}
