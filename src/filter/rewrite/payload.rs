//! Compressed transactions: sent whole, emptied, or filtered and compressed again.
//!
//! Sending the inner events plain would take a replica's count of bytes beyond the true position.

use std::io::{self, Write};

use super::{EventSink, Judge, Rewriter, Stop, Style};
use crate::binlog::Malformed;
use crate::binlog::batch::{Batch, Entry};
use crate::binlog::build::Stamp;
use crate::binlog::compressed::{self, Payload};
use crate::binlog::event::Kind;

/// MySQL's default, and then one that beats any source's if the result came out longer.
const LEVELS: [i32; 2] = [3, 19];

/// Writes events to `to` until that fails.
struct Writing<W> {
    to: io::Result<W>,
    len: u64,
    /// Whether any event is not the log's own.
    altered: bool,
}

impl<W: Write> Writing<W> {
    fn new(to: io::Result<W>) -> Self {
        Self {
            to,
            len: 0,
            altered: false,
        }
    }

    fn write(&mut self, event: &[u8]) {
        self.len += event.len() as u64;
        if let Ok(Err(error)) = self.to.as_mut().map(|to| to.write_all(event)) {
            self.to = Err(error);
        }
    }
}

impl<W: Write> EventSink for Writing<W> {
    fn original(&mut self, batch: &Batch, entry: &Entry) {
        self.write(batch.event(entry).bytes());
    }

    fn copy(&mut self, event: &[u8]) {
        self.altered = true;
        self.write(event);
    }
}

/// Told the length, zstd sizes its tables to fit; otherwise high levels clear tens of megabytes.
fn packer(level: i32, plain_len: u64) -> io::Result<zstd::Encoder<'static, Vec<u8>>> {
    let mut packer = zstd::Encoder::new(Vec::new(), level)?;
    packer.set_pledged_src_size(Some(plain_len))?;
    packer.include_contentsize(false)?;
    Ok(packer)
}

impl Rewriter {
    pub(super) fn payload(
        &mut self,
        batch: &Batch,
        entry: &Entry,
        judge: &mut Judge<'_>,
        sink: &mut impl EventSink,
    ) -> Result<(), Stop> {
        let event = batch.event(entry);
        let mut trial = Writing::new(Ok(io::sink()));
        let (inner, plain_len) = self.filter_inner(batch, entry, judge, &mut trial)?;
        self.prepared.extend(inner.prepared);
        if !inner.transaction.kept_any {
            return self.finish_empty(batch, entry, sink);
        }
        if trial.len == plain_len && !trial.altered {
            self.output.original(batch, entry, sink);
            return Ok(());
        }
        let mut rebuilt = Vec::new();
        for level in LEVELS {
            let mut packer = Writing::new(packer(level, trial.len));
            self.filter_inner(batch, entry, judge, &mut packer)?;
            let frame = packer
                .to
                .and_then(zstd::Encoder::finish)
                .map_err(compressed::failed)?;
            compressed::payload_event(Stamp::of(event), &mut rebuilt, &frame, packer.len);
            if rebuilt.len() <= event.len() {
                break;
            }
        }
        let owed = event.len().saturating_sub(rebuilt.len());
        self.output.made(sink, |out| *out = rebuilt);
        // No place in the transaction takes padding. Under the replica's own server id it is
        // counted and then discarded, so it can follow.
        if let Some(server_id) = self.style.pads_for {
            self.pad(
                Stamp {
                    server_id,
                    ..Stamp::of(event)
                },
                owed as u64,
                sink,
            );
        }
        Ok(())
    }

    /// Returns the rewriter that filtered the inner events, and their length before that.
    fn filter_inner(
        &self,
        batch: &Batch,
        entry: &Entry,
        judge: &mut Judge<'_>,
        sink: &mut impl EventSink,
    ) -> Result<(Self, u64), Stop> {
        let mut payload = Payload::open(batch.event(entry), batch.format())?;
        let mut inner = Self::new(Style {
            pads_for: None,
            ..self.style
        });
        let mut len = 0;
        while let Some(batch) = payload.next_batch()? {
            inner.begin_batch(&batch);
            for entry in batch.entries() {
                if entry.kind == Kind::TRANSACTION_PAYLOAD {
                    return Err(compressed::NESTED.into());
                }
                if inner.plain_event(&batch, entry, judge, sink)?.is_some() {
                    return Err(Malformed::Invalid("an XA COMMIT is compressed").into());
                }
            }
            len = batch.end();
        }
        Ok((inner, len))
    }
}
