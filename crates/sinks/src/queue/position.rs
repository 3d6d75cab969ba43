//! The position that a transactional broker commits together with the messages before it.

use std::rc::Rc;

use cdc::change::ResumeToken;

use super::broker::Broker;
use super::broker_writer::BrokerWriter;
use crate::host::{SinkCursor, SinkLog};
use crate::{SinkContext, SinkError};

pub(super) struct CommittedPosition {
    log: Rc<dyn SinkLog>,
    cursor: Rc<dyn SinkCursor>,
    /// The last one that this connection has committed.
    token: Option<ResumeToken>,
}

impl CommittedPosition {
    pub(super) fn new(context: &SinkContext) -> Self {
        Self {
            log: Rc::clone(&context.log),
            cursor: Rc::clone(&context.cursor),
            token: None,
        }
    }

    /// Where to resume, if the broker has a position.
    pub(super) async fn recover<B: Broker>(
        &mut self,
        writer: &mut BrokerWriter<B>,
    ) -> Result<Option<ResumeToken>, SinkError> {
        self.token = None;
        let Some(stored) = writer.broker.recover().await? else {
            return Ok(None);
        };
        let (token, is_overridden) = self.cursor.resume_from(stored).await?;
        if is_overridden {
            self.commit(writer, token).await?;
            self.cursor.end_override().await;
        }
        Ok(Some(token))
    }

    /// Without messages it commits only what the cursor may make the relay discard: an earlier file
    /// or a snapshot's entry.
    pub(super) async fn commit<B: Broker>(
        &mut self,
        writer: &mut BrokerWriter<B>,
        end: ResumeToken,
    ) -> Result<(), SinkError> {
        let is_in_same_file = self.token.is_some_and(|it| it.at.file == end.at.file);
        if is_in_same_file && end.snapshot_entry == 0 && !writer.broker.has_uncommitted() {
            return Ok(());
        }
        let checkpoint = self.log.checkpoint(end, true).await?;
        let committed = writer.broker.commit(&checkpoint).await;
        committed.map_err(|error| writer.handle_send_error(error))?;
        self.token = Some(end);
        Ok(())
    }
}
