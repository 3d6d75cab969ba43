//! Converts between a log's own positions and portable checkpoints.

use std::sync::Arc;

use binlog::format::ServerVersion;
use binlog::gtid::GtidSet;
use binlog::gtid_event::gtid_of;
use binlog::position::LogOffset;
use cdc::change::{Checkpoint, ResumeToken, file_id};
use cdc::counter::is_boundary;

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
            partial_gtid: GtidSet::default(),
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
        if !has_gtids || !self.logs_gtids() {
            return Ok(file.checkpoint(token, GtidSet::default()));
        }
        let gtids = self.seek_offset(&file, token.at.offset)?.0.executed.gtids;
        Ok(Checkpoint {
            partial_gtid: self.partial_gtid(token)?,
            ..file.checkpoint(token, gtids)
        })
    }

    /// See [`Checkpoint::partial_gtid`]. Blocks.
    pub(crate) fn partial_gtid(&self, token: ResumeToken) -> Result<GtidSet, StoreError> {
        match token.snapshot_entry == 0 && !is_boundary(token) {
            true => self.gtid_at(token.at),
            false => Ok(GtidSet::default()),
        }
    }

    /// The GTID of the transaction that starts at `at`. Empty if the log has none there.
    fn gtid_at(&self, at: LogOffset) -> Result<GtidSet, StoreError> {
        let mut found = GtidSet::default();
        if let Some(file) = self.file(at.file)
            && let limit = self.readable_len(&file)
            && at.offset < limit
        {
            let batch = file.read_batch(&mut file.scanner(at.offset), limit)?;
            let gtid = gtid_of(batch.event(&batch.entries()[0]));
            let gtid = gtid.map_err(|cause| file.damaged(cause.at(at.offset)))?;
            gtid.iter().for_each(|it| found.add(it));
        }
        Ok(found)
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
        let Some(found) = self.seek_gtids(&checkpoint.gtids)? else {
            return Ok(None);
        };
        // Applied to another transaction, `event` and `row` would skip its first rows.
        let is_same = checkpoint.partial_gtid.is_empty()
            || self.gtid_at(found.log_offset())? == checkpoint.partial_gtid;
        Ok(is_same.then(|| token(found.log_offset())))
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
