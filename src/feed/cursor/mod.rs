//! Cursors: how far each reader of a subscription's changes has confirmed them.

mod set;
mod stored;

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use set::Cursors;
use stored::{Record, StoredPosition};

use super::Subscription;
use super::start::Start;
use crate::change::Token;
use crate::runtime;
use crate::store::{Log, StoreError, lock};

/// How often to look whether the log has reached a start.
const START_POLL: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum CursorError {
    #[error(
        "retention has removed changes that cursor {cursor} had not confirmed, from {position} on; \
         reload what its reader missed, then read on under a new client id or subscription name, \
         and raise `retain_size`"
    )]
    Overtaken { cursor: String, position: String },
    #[error(
        "cursor {cursor} cannot begin at its `start`, since the log lacks {missing}; set the \
         subscription's `start` to \"earliest\" or to a later point"
    )]
    StartRemoved { cursor: String, missing: String },
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Any thread may move it, and none waits for the disk: [`Cursors::save`] does that.
pub struct Cursor {
    /// `subscription/name`, for messages.
    label: String,
    log: Arc<Log>,
    state: Mutex<CursorState>,
}

#[derive(Clone, Default)]
struct CursorState {
    /// `None` until the start is found.
    token: Option<Token>,
    filter: Option<String>,
    /// What a restart would find.
    saved: Record,
}

impl Cursor {
    /// After all that is confirmed. `None` until [`Cursor::resume`] has found the start.
    pub fn token(&self) -> Option<Token> {
        lock(&self.state).token
    }

    /// Confirms everything before `token`. It never moves back.
    pub fn confirm(&self, token: Token) {
        let mut state = lock(&self.state);
        state.token = state.token.max(Some(token));
    }

    /// Moves it either way.
    pub fn move_to(&self, token: Token) {
        lock(&self.state).token = Some(token);
    }

    /// The patterns by which the reader narrows its subscription, if it has said so.
    pub fn filter(&self) -> Option<String> {
        lock(&self.state).filter.clone()
    }

    pub fn set_filter(&self, filter: Option<String>) {
        lock(&self.state).filter = filter;
    }

    /// Where to open the change feed: the cursor's token, or for a new cursor `start`, once the
    /// log has got there. Safe to drop.
    pub async fn resume(
        &self,
        subscription: &Arc<Subscription>,
        start: &Start,
    ) -> Result<Token, CursorError> {
        loop {
            if let Some(token) = self.try_resume(subscription, start).await? {
                return Ok(token);
            }
            runtime::sleep(START_POLL).await;
        }
    }

    /// As [`Cursor::resume`], but `None` instead of waiting for the log.
    pub async fn try_resume(
        &self,
        subscription: &Arc<Subscription>,
        start: &Start,
    ) -> Result<Option<Token>, CursorError> {
        if self.token().is_none() {
            let (subscription, start) = (Arc::clone(subscription), start.clone());
            let found = match runtime::offload(move || subscription.find(&start)).await {
                Err(StoreError::Removed(missing)) => {
                    let cursor = self.label.clone();
                    return Err(CursorError::StartRemoved { cursor, missing });
                }
                found => found?,
            };
            let mut state = lock(&self.state);
            state.token = state.token.or(found.map(Token::before));
        }
        self.check_retained()?;
        Ok(self.token())
    }

    /// Fails if retention has overtaken the cursor.
    pub fn check_retained(&self) -> Result<(), CursorError> {
        let state = lock(&self.state).clone();
        let (Some(token), Some(needed)) = (state.token, state.first_needed_file()) else {
            return Ok(());
        };
        if self.log.file(needed).is_some() {
            return Ok(());
        }
        Err(CursorError::Overtaken {
            cursor: self.label.clone(),
            position: (state.saved.position.as_ref()).map_or_else(
                || format!("offset {} of the log's file {needed}", token.at.offset),
                StoredPosition::to_string,
            ),
        })
    }
}

impl CursorState {
    /// By the token in memory. XA prepares are known only for the saved one.
    fn first_needed_file(&self) -> Option<u64> {
        let token = self.token?;
        let saved = self.saved.position.as_ref().filter(|it| it.token == token);
        Some(saved.map_or(token.at.file, |saved| saved.first_needed_file))
    }
}
