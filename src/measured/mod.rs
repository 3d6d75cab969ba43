//! What the benchmarks and the allocation test drive. Not part of the library's interface.

mod stages;

use std::error::Error;
use std::sync::Arc;

use binlog::batch::{Batch, BatchEntry};
use binlog::event::Event;
use binlog::format::FormatDescription;
use binlog::scan::EventScanner;
use binlog::{DecodeError, MAGIC};
use bytes::Bytes;
use cdc::filter::rewrite::{EventRewriter, EventSink, SubscriptionFilter};
use cdc::filter::{Matcher, TableFilter, TableRules};
pub use cdc::sample::sample_file;

pub use self::stages::{Batches, Patterns, escape, unpack};

type Outcome<T> = Result<T, Box<dyn Error>>;

fn format_of(file: &[u8]) -> Outcome<Arc<FormatDescription>> {
    let events = file
        .strip_prefix(&MAGIC)
        .ok_or("this is not a binlog file")?;
    let first = Event::first(events, false)?.ok_or(DecodeError::Truncated)?;
    Ok(Arc::new(FormatDescription::parse(first.bytes())?))
}

/// Scans a file in memory, as ingest and catching-up readers do, and filters it for a replica.
pub struct ScanAndFilter {
    file: Bytes,
    format: Arc<FormatDescription>,
    matcher: Matcher,
    rewriter: EventRewriter,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Counts {
    pub batches: usize,
    pub events: usize,
    pub events_sent: usize,
}

impl EventSink for Counts {
    fn original(&mut self, _: &Batch, _: &BatchEntry) {
        self.events_sent += 1;
    }

    fn copy(&mut self, _: &[u8]) {
        self.events_sent += 1;
    }
}

impl ScanAndFilter {
    pub fn new(file: Bytes, include: &str, exclude: &str) -> Outcome<Self> {
        let format = format_of(&file)?;

        let rules = TableRules {
            include: vec![include.into()],
            exclude: vec![exclude.into()],
            tables: vec![],
        };
        let matcher = Matcher::new(Arc::new(TableFilter::compile(&[rules])?));
        Ok(Self {
            file,
            format,
            matcher,
            rewriter: EventRewriter::default(),
        })
    }

    /// Goes through the whole file in batches of about `batch_len` bytes.
    pub fn run(&mut self, batch_len: usize) -> Outcome<Counts> {
        let mut scanner = EventScanner::new(Arc::clone(&self.format), MAGIC.len() as u64);
        let mut judge = SubscriptionFilter::new(&mut self.matcher, 0);
        let mut counts = Counts::default();
        while let rest @ [_, ..] = &self.file[scanner.offset() as usize..] {
            let first = Event::first(rest, false)?.ok_or(DecodeError::Truncated)?;
            let len = batch_len.max(first.len()).min(rest.len());
            let batch = scanner.scan(&self.file.slice_ref(&rest[..len]))?;
            self.rewriter.begin_batch(&batch);
            let mut rest = batch.entries();
            while let [entry, after @ ..] = rest {
                if let count @ 1.. = self.rewriter.whole_transaction(&batch, rest, &mut counts) {
                    rest = &rest[count..];
                    continue;
                }
                self.rewriter
                    .event(&batch, entry, &mut judge, &mut counts)?;
                rest = &after[self.rewriter.plain_rows(&batch, after, &mut counts)..];
            }
            counts.batches += 1;
            counts.events += batch.entries().len();
        }
        Ok(counts)
    }
}
