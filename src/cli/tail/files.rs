//! Drives a change stream from binlog files.

use std::error::Error;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use binlog::batch::{Batch, BatchEntry};
use binlog::event::{self, EVENT_LEN_MAX, EventType, HEADER_LEN};
use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use binlog::query::{QueryEvent, TxnControl};
use binlog::scan::EventScanner;
use binlog::{FIRST_EVENT, MAGIC};
use bytes::Bytes;
use cdc::change::parallel::{ParallelStep, ParallelStream};
use cdc::change::{ChangeStream, ResumeToken, StreamStep};
use cdc::executed::ExecutedState;

use super::Job;
use super::file_progress::FileProgress;
use crate::feed::encoder_threads;

const READ_LEN: usize = 256 << 10;
const ENCRYPTED_MAGIC: &[u8] = b"\xfdbin";

pub(super) fn print(paths: &[PathBuf], job: &mut Job) -> Result<(), Box<dyn Error>> {
    let name = |path: &PathBuf| {
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into()
    };
    for end in job.printer.bounds().iter_mut().chain([&mut job.end]) {
        end.locate_among(paths.iter().map(name))?;
    }
    // A pipe has no length, and a file that cannot be read is reported when its turn comes.
    let lengths = paths
        .iter()
        .map(|path| path.metadata().map_or(0, |it| it.len()));
    let progress = FileProgress::start(lengths, job.shows_progress);
    let mut input = BinlogFile::open(paths, 0)?;
    let start = LogOffset {
        file: 0,
        offset: input.scanner.offset(),
    };
    let setup = job.selection.setup(None);
    let main = ChangeStream::new(setup, ResumeToken::before(start), ExecutedState::default());
    let (mut stream, mut last_read) = (ParallelStream::new(main), None);
    if let Some(encoders) = job.printer.encoder_factory() {
        stream.set_encoders(encoder_threads(), encoders, job.end.known_limit());
    }
    loop {
        let step = stream.advance();
        // What stops the stream beyond the end does not matter to this run.
        if job.end.is_passed(&stream) {
            return Ok(());
        }
        // Progress follows the output, since the input is read ahead of it.
        let delivered = stream.token().at;
        progress.reach(delivered.file as usize, delivered.offset);
        let from = match step? {
            ParallelStep::Pause => continue,
            ParallelStep::Encoded => {
                job.printer.print_encoded(&mut stream)?;
                continue;
            }
            ParallelStep::Stream(StreamStep::Change) => {
                job.printer.print(&stream)?;
                continue;
            }
            ParallelStep::Stream(StreamStep::Read) => None,
            ParallelStep::Stream(StreamStep::ReadFrom(at)) => Some(at),
            ParallelStep::Stream(StreamStep::Wait) => {
                return Err("no source can give the schema that is needed".into());
            }
        };
        match (last_read.take()).unwrap_or_else(|| read_next(paths, &mut input, from)) {
            Ok(Some(batch)) => {
                let (name, entries) = (Arc::clone(&input.name), 0..batch.entries().len());
                (stream.main()).supply(input.number, name, Arc::new(batch), entries);
            }
            // The changes before the end or the error come first.
            outcome if stream.drain() => last_read = Some(outcome),
            outcome => {
                outcome?;
                stream.check_rules();
                job.end.warn_if_short(&stream);
                return Ok(());
            }
        }
    }
}

/// The batch at `from`, or else the next one. `None` at the end of the last file.
fn read_next<'a>(
    paths: &'a [PathBuf],
    input: &mut BinlogFile<'a>,
    from: Option<LogOffset>,
) -> Result<Option<Batch>, String> {
    if let Some(at) = from {
        if at.file != input.number {
            *input = BinlogFile::open(paths, at.file)?;
        }
        input.seek(at.offset)?;
    }
    loop {
        match input.read()? {
            None if input.number + 1 < paths.len() as u64 => {
                *input = BinlogFile::open(paths, input.number + 1)?;
            }
            batch => return Ok(batch),
        }
    }
}

struct BinlogFile<'a> {
    path: &'a Path,
    name: Arc<str>,
    number: u64,
    file: File,
    format: Arc<FormatDescription>,
    scanner: EventScanner,
    /// Read, and not yet scanned.
    rest: Vec<u8>,
    /// Where the last batch ended.
    phase: Phase,
}

#[derive(Clone, Copy)]
enum Phase {
    BetweenTransactions,
    /// In a transaction that has logged no change yet.
    AfterBegin,
    AfterChanges,
}

impl Phase {
    fn after(batch: &Batch, last: &BatchEntry) -> Self {
        let is_begin = |query: QueryEvent<'_>| query.control() == Some(TxnControl::Begin);
        match last.kind {
            _ if batch.open_transaction().is_none() => Self::BetweenTransactions,
            EventType::QUERY if QueryEvent::parse(batch.event(last)).is_ok_and(is_begin) => {
                Self::AfterBegin
            }
            _ => Self::AfterChanges,
        }
    }
}

impl<'a> BinlogFile<'a> {
    /// Reads up to the end of the format description.
    fn open(paths: &'a [PathBuf], number: u64) -> Result<Self, String> {
        let path = &paths[number as usize];
        let mut file = File::open(path).map_err(|error| unreadable(path, error))?;
        let mut head = Vec::new();
        fill(&mut file, path, &mut head, MAGIC.len() + HEADER_LEN)?;
        if head.starts_with(ENCRYPTED_MAGIC) {
            return Err(damaged(
                path,
                0,
                "the file is encrypted; read it from its server instead",
            ));
        }
        if !head.starts_with(&MAGIC) {
            return Err(damaged(path, 0, "this is not a binlog file"));
        }
        head.drain(..MAGIC.len());
        let len = event::stated_len(&head).unwrap_or(0).min(READ_LEN);
        fill(&mut file, path, &mut head, len)?;
        let format =
            FormatDescription::parse(&head).map_err(|cause| damaged(path, FIRST_EVENT, cause))?;
        let format = Arc::new(format);
        Ok(Self {
            path,
            name: path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            number,
            file,
            scanner: scanner(&format, FIRST_EVENT + head.len() as u64),
            format,
            rest: Vec::new(),
            phase: Phase::BetweenTransactions,
        })
    }

    fn seek(&mut self, offset: u64) -> Result<(), String> {
        let moved = self.file.seek(SeekFrom::Start(offset));
        let again = |error| format!("a large or XA transaction must be read twice: {error}");
        moved.map_err(|error| unreadable(self.path, again(error)))?;
        self.scanner = scanner(&self.format, offset);
        self.rest.clear();
        self.phase = Phase::BetweenTransactions;
        Ok(())
    }

    /// At least one event, or `None` at a proper end of the file.
    fn read(&mut self) -> Result<Option<Batch>, String> {
        let mut bytes = Vec::with_capacity(READ_LEN.max(self.rest.len()));
        bytes.append(&mut self.rest);
        fill(&mut self.file, self.path, &mut bytes, READ_LEN)?;
        let first_len = event::stated_len(&bytes).filter(|&len| len <= EVENT_LEN_MAX);
        fill(
            &mut self.file,
            self.path,
            &mut bytes,
            first_len.unwrap_or(0),
        )?;
        let (bytes, offset) = (Bytes::from(bytes), self.scanner.offset());
        let batch =
            (self.scanner.scan(&bytes)).map_err(|bad| damaged(self.path, bad.offset, bad.cause))?;
        self.rest.extend_from_slice(&bytes[batch.bytes().len()..]);
        if let Some(last) = batch.entries().last() {
            self.phase = Phase::after(&batch, last);
            return Ok(Some(batch));
        }
        let inside = match (bytes.is_empty(), self.phase) {
            (true, Phase::BetweenTransactions) => return Ok(None),
            (true, Phase::AfterBegin) => {
                let cause = "the file ends with a BEGIN; it may be truncated";
                tracing::warn!("{}", damaged(self.path, offset, cause));
                return Ok(None);
            }
            (true, Phase::AfterChanges) => "a transaction",
            (false, _) => "an event",
        };
        let cause =
            format!("the file ends inside {inside}; it is truncated, or still being written");
        Err(damaged(self.path, offset, cause))
    }
}

/// With checksums the stated offsets add nothing, and a copy of a filtered stream has others.
fn scanner(format: &Arc<FormatDescription>, offset: u64) -> EventScanner {
    let scanner = EventScanner::new(Arc::clone(format), offset);
    match format.has_checksums {
        true => scanner.ignoring_log_pos(),
        false => scanner,
    }
}

/// Reads until `bytes` has `len` of them or the file ends.
fn fill(file: &mut File, path: &Path, bytes: &mut Vec<u8>, len: usize) -> Result<(), String> {
    let missing = len.saturating_sub(bytes.len()) as u64;
    let read = file.take(missing).read_to_end(bytes);
    read.map(drop).map_err(|error| unreadable(path, error))
}

fn unreadable(path: &Path, cause: impl Display) -> String {
    format!("cannot read {}: {cause}", path.display())
}

fn damaged(path: &Path, offset: u64, cause: impl Display) -> String {
    format!("{}, offset {offset}: {cause}", path.display())
}
