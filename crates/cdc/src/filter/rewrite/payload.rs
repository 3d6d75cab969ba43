//! Compressed transactions: sent whole, emptied, or filtered and compressed again.
//!
//! Sending the inner events uncompressed would take a replica's byte count beyond the true
//! position.

use std::collections::HashMap;
use std::io::{self, Write};

use binlog::DecodeError;
use binlog::batch::{Batch, BatchEntry};
use binlog::build::EventHeader;
use binlog::compressed::{self, TransactionPayload};
use binlog::event::EventType;
use bytes::Bytes;

use super::{EventRewriter, EventSink, RewriteError, RewriteOptions, SubscriptionFilter};
use crate::limits;

/// The zstd levels to try: MySQL's default, then slower ones while the result is longer than the
/// original. The last beats any source's.
const LEVELS: [i32; 3] = [3, 9, 19];
/// A payload that decompresses to more is left to the driver, and so is one that needs a slower
/// level.
const QUICK_LEN_MAX: u64 = 256 << 10;

/// The result of filtering a payload. It depends only on the filter and on
/// [`RewriteOptions::annotations`].
#[derive(Clone)]
pub struct FilteredPayload {
    verdict: PayloadVerdict,
    prepared: HashMap<String, bool>,
}

#[derive(Clone)]
enum PayloadVerdict {
    Emptied,
    Whole,
    Rebuilt(Bytes),
    /// It was rebuilt to this length, and the driver sends it.
    SentByDriver(usize),
}

impl FilteredPayload {
    /// What replaces the payload, if it was compressed again.
    pub fn event(&self) -> Option<&[u8]> {
        match &self.verdict {
            PayloadVerdict::Rebuilt(event) => Some(event),
            _ => None,
        }
    }

    /// Frees that event. The driver must send it just before it passes the payload again.
    pub fn leave_event_to_driver(&mut self) {
        if let PayloadVerdict::Rebuilt(event) = &self.verdict {
            self.verdict = PayloadVerdict::SentByDriver(event.len());
        }
    }
}

/// Writes events to `to` until that fails.
struct EventWriter<W> {
    to: io::Result<W>,
    len: u64,
    /// Whether any event differs from the log's.
    altered: bool,
}

impl<W: Write> EventWriter<W> {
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

impl<W: Write> EventSink for EventWriter<W> {
    fn original(&mut self, batch: &Batch, entry: &BatchEntry) {
        self.write(batch.event(entry).bytes());
    }

    fn copy(&mut self, event: &[u8]) {
        self.altered = true;
        self.write(event);
    }
}

/// Given the length, zstd sizes its tables to fit. Otherwise high levels clear tens of megabytes.
fn compressor(level: i32, plain_len: u64) -> io::Result<zstd::Encoder<'static, Vec<u8>>> {
    let mut writer = zstd::Encoder::new(Vec::new(), level)?;
    writer.set_pledged_src_size(Some(plain_len))?;
    writer.include_contentsize(false)?;
    Ok(writer)
}

/// Filters a payload, however long that takes.
pub fn repack(
    batch: &Batch,
    entry: &BatchEntry,
    filter: &mut SubscriptionFilter<'_>,
    options: RewriteOptions,
) -> Result<FilteredPayload, RewriteError> {
    repack_at(&LEVELS, batch, entry, filter, options)
}

fn repack_at(
    levels: &[i32],
    batch: &Batch,
    entry: &BatchEntry,
    filter: &mut SubscriptionFilter<'_>,
    options: RewriteOptions,
) -> Result<FilteredPayload, RewriteError> {
    let event = batch.event(entry);
    let mut trial = EventWriter::new(Ok(io::sink()));
    let (inner, plain_len) = filter_inner(batch, entry, filter, options, &mut trial)?;
    let verdict = if !inner.transaction.kept_any {
        PayloadVerdict::Emptied
    } else if trial.len == plain_len && !trial.altered {
        PayloadVerdict::Whole
    } else {
        let mut rebuilt = Vec::new();
        for &level in levels {
            drop(rebuilt);
            let mut writer = EventWriter::new(compressor(level, trial.len));
            filter_inner(batch, entry, filter, options, &mut writer)?;
            let frame = (writer.to.and_then(zstd::Encoder::finish))
                .map_err(|error| DecodeError::Compression(error.to_string()))?;
            rebuilt = compressed::payload_event(EventHeader::of(event), frame, writer.len);
            // Masked rows need not fit, since their replicas do not resume by position.
            if rebuilt.len() <= event.len() || filter.columns.is_some() {
                break;
            }
        }
        PayloadVerdict::Rebuilt(rebuilt.into())
    };
    Ok(FilteredPayload {
        verdict,
        prepared: inner.prepared,
    })
}

/// Returns the rewriter that filtered the inner events, and their length before that.
fn filter_inner(
    batch: &Batch,
    entry: &BatchEntry,
    filter: &mut SubscriptionFilter<'_>,
    options: RewriteOptions,
    sink: &mut impl EventSink,
) -> Result<(EventRewriter, u64), RewriteError> {
    let mut payload = TransactionPayload::open(batch.event(entry), batch.format(), limits::get())?;
    let mut inner = EventRewriter::new(RewriteOptions {
        pads_for: None,
        ..options
    });
    inner.is_in_payload = true;
    let mut len = 0;
    while let Some(batch) = payload.next_batch()? {
        inner.begin_batch(&batch);
        for entry in batch.entries() {
            if inner.plain_event(&batch, entry, filter, sink)?.is_some() {
                return Err(DecodeError::Invalid("an XA COMMIT is compressed").into());
            }
        }
        len = batch.end();
    }
    Ok((inner, len))
}

impl EventRewriter {
    /// Passes an event only to learn about XA transactions, for [`EventRewriter::has_sent_xa`].
    pub fn rehearse(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
    ) -> Result<(), RewriteError> {
        let mut sink = EventWriter::new(Ok(io::sink()));
        if entry.kind != EventType::TRANSACTION_PAYLOAD {
            return self.event(batch, entry, filter, &mut sink).map(drop);
        }
        filter
            .columns
            .iter_mut()
            .for_each(|it| it.at.offset = batch.start_of(entry));
        let (inner, _) = filter_inner(batch, entry, filter, self.options, &mut sink)?;
        self.prepared.extend(inner.prepared);
        Ok(())
    }

    /// Answers [`super::RewriteStep::Repack`].
    pub fn supply(&mut self, repacked: FilteredPayload) {
        self.repacked = Some(repacked);
    }

    /// `None` if it would take too long.
    fn repack_quickly(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
    ) -> Result<Option<FilteredPayload>, RewriteError> {
        let event = batch.event(entry);
        let Some(len @ ..=QUICK_LEN_MAX) = compressed::uncompressed_size(event) else {
            return Ok(None);
        };
        self.decompressed_len += len;
        let repacked = repack_at(&LEVELS[..1], batch, entry, filter, self.options)?;
        let fits =
            filter.columns.is_some() || repacked.event().is_none_or(|it| it.len() <= event.len());
        Ok(fits.then_some(repacked))
    }

    /// Returns false if the driver must [`repack`] it first.
    pub(super) fn payload(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> Result<bool, RewriteError> {
        if self.repacked.is_none() {
            self.repacked = self.repack_quickly(batch, entry, filter)?;
        }
        let Some(FilteredPayload { verdict, prepared }) = self.repacked.take() else {
            return Ok(false);
        };
        self.prepared.extend(prepared);
        let len = match verdict {
            PayloadVerdict::Emptied => return self.finish_empty(batch, entry, sink).map(|()| true),
            PayloadVerdict::Whole => {
                self.output.original(batch, entry, sink);
                return Ok(true);
            }
            PayloadVerdict::Rebuilt(rebuilt) => {
                sink.copy(&rebuilt);
                rebuilt.len()
            }
            PayloadVerdict::SentByDriver(len) => len,
        };
        self.output.sent += len as u64;
        // Padding cannot go inside the payload. It can follow under the replica's own server id,
        // since the replica counts such an event and then discards it.
        if let Some(server_id) = self.options.pads_for {
            let event = batch.event(entry);
            let header = EventHeader {
                server_id,
                ..EventHeader::of(event)
            };
            self.pad(header, event.len().saturating_sub(len) as u64, sink);
        }
        Ok(true)
    }
}
