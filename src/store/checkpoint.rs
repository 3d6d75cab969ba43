//! Converts between a log's own positions and portable checkpoints.

use std::sync::Arc;

use binlog::format::ServerVersion;
use binlog::gtid::GtidSet;
use binlog::position::LogOffset;
use cdc::change::{Checkpoint, ResumeToken, file_id};

use super::{Log, LogFile, LogPosition, StoreError};

impl LogFile {
    /// The checkpoint for a token in this file, before whose transaction `gtids` were executed.
    pub(crate) fn checkpoint(&self, token: ResumeToken, gtids: GtidSet) -> Checkpoint {
        Checkpoint {
            file: self.name.clone(),
            offset: token.at.offset,
            event: token.event,
            row: token.row,
            file_id: file_id(&self.format),
            gtids,
            snapshot_entry: token.snapshot_entry,
            is_copying: false,
        }
    }
}

impl Log {
    /// `has_gtids` is false if the latest transaction had no GTID, since the executed set then
    /// identifies no position. Blocks.
    pub(crate) fn checkpoint(
        &self,
        token: ResumeToken,
        has_gtids: bool,
    ) -> Result<Checkpoint, StoreError> {
        let removed = || StoreError::Removed("the file of the sink's position".into());
        let file = self.file(token.at.file).ok_or_else(removed)?;
        let gtids = match has_gtids && self.logs_gtids() {
            true => self.seek_offset(&file, token.at.offset)?.0.executed.gtids,
            false => GtidSet::default(),
        };
        Ok(file.checkpoint(token, gtids))
    }

    /// The checkpoint of the last transaction boundary at or before `at`. `None` if its file is not
    /// in the log. Blocks.
    pub(crate) fn checkpoint_before(
        &self,
        at: LogOffset,
    ) -> Result<Option<Checkpoint>, StoreError> {
        let Some(file) = self.file(at.file) else {
            return Ok(None);
        };
        let (found, _) = self.seek_offset(&file, at.offset)?;
        let token = ResumeToken::before(found.log_offset());
        let gtids = Some(found.executed.gtids).filter(|_| self.logs_gtids());
        Ok(Some(file.checkpoint(token, gtids.unwrap_or_default())))
    }

    /// The checkpoint's position in this relay's log. `None` if the log does not have it, or not
    /// yet.
    pub(crate) fn find_checkpoint(
        &self,
        checkpoint: &Checkpoint,
    ) -> Result<Option<ResumeToken>, StoreError> {
        let token = |at| ResumeToken {
            at,
            snapshot_entry: checkpoint.snapshot_entry,
            event: checkpoint.event,
            row: checkpoint.row,
        };
        let is_same = |file: &Arc<LogFile>| {
            file.name == checkpoint.file && file_id(&file.format) == checkpoint.file_id
        };
        if let Some(file) = self.files().into_iter().rfind(is_same) {
            let (found, _) = self.seek_offset(&file, checkpoint.offset)?;
            // After a failover, readers of a file skip what this log has from the server before.
            let is_in_step =
                !file.may_repeat() || checkpoint.gtids.contains_all(&found.executed.gtids);
            if found.offset == checkpoint.offset && (is_in_step || checkpoint.gtids.is_empty()) {
                return Ok(Some(token(found.log_offset())));
            }
        }
        let has_got_there = |end: LogPosition| end.executed.gtids.contains_all(&checkpoint.gtids);
        if checkpoint.gtids.is_empty()
            || !self.logs_gtids()
            || !self.end().is_some_and(has_got_there)
        {
            return Ok(None);
        }
        Ok(self
            .seek_gtids(&checkpoint.gtids)?
            .map(|it| token(it.log_offset())))
    }

    fn logs_gtids(&self) -> bool {
        self.server().is_some_and(|(_, server)| {
            ServerVersion::parse(&server.version).is_mariadb()
                || server
                    .variables
                    .get("gtid_mode")
                    .is_some_and(|mode| mode == "ON")
        })
    }
}
