//! Where new events enter: each is written to the log, and then published to the cores.

use bytes::{Buf, Bytes};

use super::SchemaFollower;
use crate::binlog::format::Format;
use crate::binlog::gtid::GtidSet;
use crate::feed::Publisher;
use crate::store::{LogWriter, ServerIdentity, StoreError, Succession};

/// Its methods block on the disk, so each source has a thread of its own.
pub struct Intake {
    writer: LogWriter,
    publisher: Publisher,
    schema: SchemaFollower,
    /// Called when a file has been sealed.
    on_rotation: Box<dyn Fn() + Send>,
}

impl Intake {
    pub fn new(
        writer: LogWriter,
        publisher: Publisher,
        schema: SchemaFollower,
        on_rotation: impl Fn() + Send + 'static,
    ) -> Self {
        Self {
            writer,
            publisher,
            schema,
            on_rotation: Box::new(on_rotation),
        }
    }

    pub fn writer(&self) -> &LogWriter {
        &self.writer
    }

    pub fn schema(&mut self) -> &mut SchemaFollower {
        &mut self.schema
    }

    pub fn describe_server(&mut self, server: ServerIdentity) -> Result<(), StoreError> {
        self.writer.describe_server(server)
    }

    pub fn cut_unfinished(&mut self) -> Result<(), StoreError> {
        self.publisher.void_unfinished();
        self.publisher.publish(self.writer.committed(), None);
        self.writer.cut_unfinished()
    }

    pub fn begin_file(
        &mut self,
        name: &str,
        format: Format,
        gtids: &GtidSet,
        succession: Option<Succession>,
    ) -> Result<(), StoreError> {
        let changes_server = succession.is_some();
        self.writer.begin_file(name, format, gtids, succession)?;
        if changes_server {
            self.schema.forget_questions();
        }
        if let Some((file, _)) = self.writer.last_transaction() {
            self.schema.begin_file(file);
        }
        self.publisher.publish(self.writer.committed(), None);
        (self.on_rotation)();
        Ok(())
    }

    /// `events` must all be whole.
    pub fn append(&mut self, mut events: Bytes) -> Result<(), StoreError> {
        while !events.is_empty() {
            let batch = self
                .writer
                .append(&events, |file, batch| self.schema.observe(file, batch))?;
            events.advance(batch.bytes().len());
            self.publisher.publish(self.writer.committed(), Some(batch));
        }
        Ok(())
    }
}
