//! Runs a change stream over a feed.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Feed, Step, Window};
use crate::binlog::progress::LogOffset;
use crate::change::{self, Change, Setup, Stopped, Stream, Token};
use crate::runtime;
use crate::schema::Schemas;
use crate::store::{LogFile, StoreError};

/// How often to ask for a definition that is being read from the source.
const DEFINITION_POLL: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Advance {
    /// [`ChangeFeed::change`] has the next change.
    Change,
    /// A batch is used up: the moment to send what has gathered, and to yield.
    Pause,
    /// Nothing more until [`ChangeFeed::wait`] ends.
    Idle,
}

/// A subscription's changes from a token on. To go back, or to let go of the batches that a stalled
/// reader holds, drop it and open another.
pub struct ChangeFeed {
    window: Rc<Window>,
    feed: Feed,
    file_name: Arc<str>,
    stream: Stream,
    has_paused: bool,
    awaits_definition: bool,
    /// Until the rules have been checked against it.
    unchecked: Option<Schemas>,
}

impl ChangeFeed {
    pub async fn open(window: Rc<Window>, setup: Setup, start: Token) -> Result<Self, StoreError> {
        let file = file_of(&window, start.at)?;
        let (position, _) = super::read_log(window.log(), move |log| {
            log.seek_offset(&file, start.at.offset)
        })
        .await?;
        if position.offset != start.at.offset {
            let (name, offset) = (&position.file.name, start.at.offset);
            let cause = format!("no transaction of the log starts at {name}:{offset}");
            return Err(StoreError::Refused(cause));
        }
        Ok(Self {
            file_name: position.file.name.as_str().into(),
            feed: Feed::new(Rc::clone(&window), position.file, position.offset),
            unchecked: Some(setup.schemas.clone()),
            stream: Stream::new(setup, start, position.progress),
            window,
            has_paused: true,
            awaits_definition: false,
        })
    }

    /// Never waits for the source, though it may for the disk. Safe to drop.
    pub async fn advance(&mut self) -> Result<Advance, ChangeError> {
        loop {
            let step = self.stream.advance()?;
            self.awaits_definition = step == change::Step::Wait;
            match step {
                change::Step::Change => return Ok(Advance::Change),
                change::Step::Wait => return Ok(Advance::Idle),
                _ if !std::mem::replace(&mut self.has_paused, true) => return Ok(Advance::Pause),
                change::Step::ReadFrom(at) if at != self.feed.position() => {
                    let file = file_of(&self.window, at)?;
                    self.file_name = file.name.as_str().into();
                    self.feed = Feed::new(Rc::clone(&self.window), file, at.offset);
                }
                change::Step::ReadFrom(_) | change::Step::Read => {}
            }
            if !self.read().await? {
                if self
                    .unchecked
                    .take_if(|schemas| schemas.is_seeded())
                    .is_some()
                {
                    self.stream.check_rules();
                }
                return Ok(Advance::Idle);
            }
        }
    }

    /// Gives the stream the feed's next events, if there are any.
    async fn read(&mut self) -> Result<bool, StoreError> {
        loop {
            match self.feed.next().await? {
                Step::AtEnd => return Ok(false),
                Step::NextFile => self.file_name = self.feed.file().name.as_str().into(),
                Step::Events(run) => {
                    let (file, name) = (self.feed.file().number, Arc::clone(&self.file_name));
                    self.stream
                        .supply(file, name, Arc::clone(&run.batch), run.range.clone());
                    let count = run.range.len();
                    self.feed.consume(run, count);
                    self.has_paused = false;
                    return Ok(true);
                }
            }
        }
    }

    /// The change that the last [`Advance::Change`] announced.
    pub fn change(&self) -> Change<'_> {
        self.stream.change()
    }

    /// Resumes after the last change, and after whatever has been left out since.
    pub fn token(&self) -> Token {
        self.stream.token()
    }

    /// Ends when [`ChangeFeed::advance`] may have more. Safe to drop.
    pub async fn wait(&self) {
        match self.awaits_definition {
            true => runtime::sleep(DEFINITION_POLL).await,
            false => self.feed.wait().await,
        }
    }
}

fn file_of(window: &Window, at: LogOffset) -> Result<Arc<LogFile>, StoreError> {
    let removed = || StoreError::Removed("a file that the change stream still needs".into());
    window.log().file(at.file).ok_or_else(removed)
}
