//! The journal, `sink-NAME.state`, which records the extent and version of the last batch sent.

use std::rc::Rc;
use std::time::{SystemTime, UNIX_EPOCH};

use binlog::position::LogOffset;
use cdc::change::ResumeToken;
use serde::{Deserialize, Serialize};

use crate::host::SinkCursor;
use crate::{SinkContext, SinkError};

/// A batch may use its own version and the next one.
const VERSIONS_PER_BATCH: u64 = 2;

/// The tokens that resume at a batch's first and last rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BatchExtent {
    pub first: ResumeToken,
    pub last: ResumeToken,
}

/// The contents of the state file. This is a stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct JournalRecord {
    extent: Option<BatchExtent>,
    version: u64,
    /// The version at which a snapshot last began to replace a table's rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    copy_version: Option<u64>,
}

impl JournalRecord {
    /// Everything before this is in the target.
    pub fn written(&self) -> Option<ResumeToken> {
        self.extent.map(|it| ResumeToken { row: 0, ..it.first })
    }

    /// The positions in it, for translating them to another relay's log.
    pub fn offsets_mut(&mut self) -> impl Iterator<Item = &mut LogOffset> {
        (self.extent.iter_mut()).flat_map(|it| [&mut it.first.at, &mut it.last.at])
    }
}

/// Assigns increasing versions to batches, and saves each batch's extent before it is sent.
pub(crate) struct Journal {
    cursor: Rc<dyn SinkCursor>,
    /// Whether the file may belong to a cursor that has been dropped.
    is_stale: bool,
    /// Whether there is no file, because the sink has never connected from this data directory.
    is_new: bool,
    record: JournalRecord,
    /// Above every version of an earlier leader.
    version_min: u64,
}

impl Journal {
    /// Call it before the cursor has found its start.
    pub(crate) fn of(context: &SinkContext, has_epoch_in_version: bool) -> Self {
        let epoch = context.epoch.filter(|_| has_epoch_in_version);
        let mut journal = Self {
            cursor: Rc::clone(&context.cursor),
            is_stale: context.cursor.token().is_none(),
            is_new: false,
            record: JournalRecord::default(),
            version_min: epoch.map_or(0, |it| it.first_count()),
        };
        // Read it now, since the new cursor is soon saved and then looks like the old one. `load`
        // reports any failure.
        if journal.is_stale {
            _ = journal.read();
        }
        journal
    }

    /// Returns the last extent. Everything before it is written, and any part of it may be.
    pub(crate) async fn load(&mut self) -> Result<Option<BatchExtent>, SinkError> {
        self.read()?;
        // After a crash, a cursor that was never saved would be mistaken for a new one.
        if self.cursor.token().is_some() && !self.cursor.has_been_saved() {
            self.cursor.wait_until_saved().await;
        }
        Ok(self.record.extent)
    }

    fn read(&mut self) -> Result<(), SinkError> {
        let stored = self.cursor.load_journal()?;
        (self.is_new, self.record) = (stored.is_none(), stored.unwrap_or_default());
        // An operator who seeks back wants everything written again.
        let is_ahead =
            |it: BatchExtent| self.cursor.was_moved() && self.cursor.token() < Some(it.first);
        if self
            .record
            .extent
            .is_some_and(|it| self.is_stale || is_ahead(it))
        {
            self.save(None)?;
        }
        self.is_stale = false;
        Ok(())
    }

    pub(crate) fn is_new(&self) -> bool {
        self.is_new
    }

    /// The last version that was assigned.
    pub(crate) fn version(&self) -> u64 {
        self.record.version
    }

    /// Creates the file in a new data directory. Everything before `written` is in the target, with
    /// versions below `version`.
    pub(crate) fn create(
        &mut self,
        written: Option<ResumeToken>,
        version: u64,
    ) -> Result<Option<BatchExtent>, SinkError> {
        self.record.version = version;
        self.save(written.map(|first| BatchExtent { first, last: first }))?;
        Ok(self.record.extent)
    }

    /// Must return before any of the batch is sent. Returns the batch's version: the time in
    /// milliseconds, but above every earlier version even if the clock is set back.
    pub(crate) fn begin(&mut self, extent: BatchExtent) -> Result<u64, SinkError> {
        self.save(Some(extent))
    }

    /// Like `begin`, for an operation that follows the last batch and has no rows.
    pub(crate) fn begin_between(&mut self) -> Result<u64, SinkError> {
        let after = |BatchExtent { mut last, .. }| {
            last.row += 1;
            BatchExtent { first: last, last }
        };
        self.save(self.record.extent.map(after))
    }

    /// Notes that a table's copy begins with the change before `token`. No replay goes back beyond
    /// that, so the end of an earlier table never meets this version.
    pub(crate) fn begin_copy(&mut self, token: ResumeToken) -> Result<(), SinkError> {
        let version = self.next_version();
        self.store(JournalRecord {
            extent: Some(BatchExtent {
                first: token,
                last: token,
            }),
            version,
            copy_version: Some(version),
        })
    }

    /// Rows with a lower version were written before the current copy began.
    pub(crate) fn copy_version(&self) -> Option<u64> {
        self.record.copy_version
    }

    fn next_version(&self) -> u64 {
        (now_millis().max(self.version_min)).max(self.record.version + VERSIONS_PER_BATCH)
    }

    fn save(&mut self, extent: Option<BatchExtent>) -> Result<u64, SinkError> {
        let version = self.next_version();
        let record = JournalRecord {
            extent,
            version,
            ..self.record
        };
        self.store(record).map(|()| version)
    }

    fn store(&mut self, record: JournalRecord) -> Result<(), SinkError> {
        self.cursor.save_journal(&record)?;
        (self.record, self.is_new) = (record, false);
        Ok(())
    }
}

pub(crate) fn now_millis() -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.map_or(0, |now| now.as_millis() as u64)
}
