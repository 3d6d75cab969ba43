//! A cursor as the relays of a cluster share it.

use std::sync::atomic::Ordering;

use binlog::position::LogOffset;
use cdc::change::ResumeToken;
use cdc::schema::SchemaHistory;
use serde::{Deserialize, Serialize};

use super::Cursor;
use super::stored::{SavedPosition, SeekOverride};
use crate::feed::{PendingSeek, SharedQueue};
use crate::store::lock;

/// This is a stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SharedCursor {
    pub token: Option<ResumeToken>,
    /// The start of an earlier file, which has prepared an XA transaction that is still open.
    pub first_needed: Option<LogOffset>,
    filter: Option<String>,
    pending_seek: Option<PendingSeek>,
    seek_override: Option<SeekOverride>,
    consumers: Option<u16>,
    pub queue: Option<SharedQueue>,
}

impl SharedCursor {
    /// Whether an operator has moved a sink's cursor, and its target has stored nothing since.
    pub(crate) fn is_overriding(&self) -> bool {
        self.seek_override.is_some()
    }

    pub(crate) fn visit_offsets(&mut self, visit: &mut dyn FnMut(&mut LogOffset)) {
        self.token.iter_mut().for_each(|it| visit(&mut it.at));
        self.first_needed.iter_mut().for_each(&mut *visit);
        if let Some(SeekOverride::Only(token)) = &mut self.seek_override {
            visit(&mut token.at);
        }
        self.queue.iter_mut().for_each(|it| it.visit_offsets(visit));
    }
}

impl Cursor {
    /// `written` is how far a sink's journal says that its target has got.
    pub(crate) fn to_shared(
        &self,
        written: Option<ResumeToken>,
        schemas: &SchemaHistory,
    ) -> SharedCursor {
        let state = lock(&self.state).clone();
        // After a seek, the journal is that of the old position.
        let written = written.filter(|_| state.seek_override.is_none());
        let token = state.token.map(|it| it.max(written.unwrap_or(it)));
        SharedCursor {
            token,
            first_needed: token.and_then(|it| self.earlier_prepare_file(it)),
            filter: state.filter,
            pending_seek: state.pending_seek.filter(|_| token.is_none()),
            seek_override: state.seek_override,
            consumers: state.consumers,
            queue: self.snapshots.to_shared(token.unwrap_or_default(), schemas),
        }
    }

    /// The start of the first file before the token's with an XA transaction that is still open.
    fn earlier_prepare_file(&self, token: ResumeToken) -> Option<LogOffset> {
        let before = &self.log.file(token.at.file)?.before.prepared;
        let mut first = before.values().map(|it| it.at.file).min()?;
        if let Ok(Some(position)) = SavedPosition::look_up(&self.log, token) {
            first = position.first_needed_file;
        }
        let file = self.log.file(first).filter(|_| first < token.at.file)?;
        Some(file.at(file.body_start()))
    }

    /// Moves it to where the leader's is. That counts as a seek, so that earlier readers cannot
    /// move it.
    pub(crate) fn follow(&self, shared: &SharedCursor) {
        let timeline = self.log.timeline_of(u64::MAX);
        let is_in_log = shared
            .token
            .is_some_and(|it| self.log.file(it.at.file).is_some());
        let mut state = lock(&self.state);
        // Saving would otherwise move it back to the saved position.
        state.saved.position.take_if(|_| !is_in_log);
        (state.token, state.blocked_txn) = (shared.token, None);
        state.filter.clone_from(&shared.filter);
        state.pending_seek = (shared.pending_seek.clone()).map(|it| PendingSeek { timeline, ..it });
        (state.seek_override, state.consumers) = (shared.seek_override, shared.consumers);
        self.seeks.fetch_add(1, Ordering::Release);
    }
}
