//! The fuzz targets. No input may cause a panic, and each fast path must give the same result as the
//! general code that it bypasses.

mod debezium;

use std::cell::Cell;
use std::sync::{Arc, LazyLock};

use binlog::batch::{Batch, BatchEntry};
use binlog::event::{self, Event, EventType};
use binlog::format::FormatDescription;
use binlog::gtid::GtidSet;
use binlog::position::LogOffset;
use binlog::query::QueryEvent;
use binlog::scan::EventScanner;
use binlog::value::ColumnCodec;
use binlog::value::decimal::{Decimal, ShortDecimal};
use binlog::{DecodeError, MAGIC, build};
use bytes::{Bytes, BytesMut};
use jiff::tz::TimeZone;

use crate::change::format::debezium::options::{Converter, DebeziumOptions};
use crate::change::format::{self, ChangeEncoder, ChangeFormat, FormatOptions, MessageMeta};
use crate::change::rules::{ChangeRules, OnUnknownTable};
use crate::change::text::{Output, escape};
use crate::change::{ChangeStream, ResumeToken, StreamConfig, StreamError, StreamStep};
use crate::executed::{ExecutedState, TxnTracker};
use crate::filter::rewrite::{
    EventRewriter, EventSink, RewriteError, RewriteOptions, RewriteStep, SubscriptionFilter, repack,
};
use crate::filter::{Matcher, TableFilter, TableRules};
use crate::protocol::canal;
use crate::protocol::mysql::dump::{DumpDecoder, DumpRequest};
use crate::protocol::mysql::handshake::{Greeting, HandshakeResponse};
use crate::protocol::mysql::{packet, reply};
use crate::sample::SampleSource;
use crate::schema::SchemaHistory;
use crate::sql::Dialect;

/// The code that the seed corpus must reach, since a fuzzer is unlikely to find it unaided.
#[derive(Debug, Clone, Copy)]
pub(crate) enum FastPath {
    GroupedChecksums,
    BatchInsideTransaction,
    WholeTransaction,
    PlainRows,
    SkippedTransaction,
    PlainTransaction,
    VectorEscape,
    ShortDecimal,
}

thread_local! {
    /// How often this thread has taken each [`FastPath`].
    static REACHED: [Cell<usize>; 8] = const { [const { Cell::new(0) }; 8] };
}

pub(crate) fn reached(path: FastPath) {
    REACHED.with(|counts| counts[path as usize].update(|count| count + 1));
}

/// Passes about half of all names.
fn matcher() -> Matcher {
    static FILTER: LazyLock<Arc<TableFilter>> = LazyLock::new(|| {
        let rules = TableRules {
            exclude: vec![".*[a-m]".into()],
            ..TableRules::default()
        };
        Arc::new(TableFilter::compile(&[rules]).unwrap())
    });
    Matcher::new(Arc::clone(&FILTER))
}

/// A binlog file with recomputed checksums, since no mutation would get past the original ones.
struct FuzzedFile {
    format: Arc<FormatDescription>,
    /// What follows the format description. Offsets count from here.
    events: Bytes,
    /// Chooses options and batch sizes. It is the first event's timestamp, so seeds are plain binlogs.
    choice: usize,
}

impl FuzzedFile {
    fn new(data: &[u8]) -> Option<Self> {
        let mut rest = data.strip_prefix(&MAGIC)?;
        let format = FormatDescription::parse(rest.split_off(..event::stated_len(rest)?)?).ok()?;
        let choice = u32::from_le_bytes(*rest.first_chunk()?) as usize;
        let mut events = Vec::new();
        while let Ok(Some(event)) = Event::first(rest, format.has_checksums) {
            let mut sealed = event.without_checksum().to_vec();
            build::finish_event(&mut sealed, format.has_checksums);
            events.extend(sealed);
            rest = &rest[event.len()..];
        }
        Some(Self {
            format: Arc::new(format),
            events: events.into(),
            choice,
        })
    }

    fn scanner(&self, offset: u64) -> EventScanner {
        EventScanner::new(Arc::clone(&self.format), offset).ignoring_log_pos()
    }

    /// Batches of about `len` bytes and at least one event, from `offset` to the first invalid event.
    fn batches(&self, offset: u64, len: usize) -> impl Iterator<Item = Batch> {
        let mut scanner = self.scanner(offset);
        std::iter::from_fn(move || {
            let rest = self.events.slice(scanner.offset() as usize..);
            let len = event::stated_len(&rest)?.max(len).min(rest.len());
            let batch = scanner.scan(&rest.slice(..len)).ok()?;
            if batch.open_transaction().is_some() && len < rest.len() {
                reached(FastPath::BatchInsideTransaction);
            }
            Some(batch).filter(|it| !it.entries().is_empty())
        })
    }

    /// The batch sizes to try: the whole file, and one that cuts transactions at arbitrary events.
    fn batch_lens(&self) -> [usize; 2] {
        [usize::MAX, 100 + self.choice % 1900]
    }
}

/// A binlog file through the scanner, the transaction tracker and the event rewriter.
pub fn events(data: &[u8]) {
    let Some(file) = FuzzedFile::new(data) else {
        return;
    };
    let Some(whole) = file.batches(0, usize::MAX).next() else {
        return;
    };
    flipped_bit_is_found(&file, &whole);
    let mut tracker = TxnTracker::default();
    for entry in whole.entries() {
        _ = tracker.observe(1, &whole, entry);
    }
    let options = RewriteOptions {
        pads_for: (file.choice & 1 == 0).then_some(1),
        annotations: file.choice & 2 == 0,
    };
    let expected = rewritten([whole], &mut matcher(), options, false);
    for len in file.batch_lens() {
        assert!(rewritten(file.batches(0, len), &mut matcher(), options, true) == expected);
    }
}

/// The scanner checks many events with one CRC, and must still stop exactly at a damaged one.
fn flipped_bit_is_found(file: &FuzzedFile, whole: &Batch) {
    let entry = &whole.entries()[file.choice % whole.entries().len()];
    if !file.format.has_checksums || entry.kind == EventType::FORMAT_DESCRIPTION {
        return;
    }
    let (start, mut damaged) = (whole.start_of(entry), whole.bytes().to_vec());
    let in_event = event::HEADER_LEN + file.choice % (entry.len() - event::HEADER_LEN);
    damaged[start as usize + in_event] ^= 1 << (file.choice % 8);
    let (damaged, mut scanner) = (Bytes::from(damaged), file.scanner(0));
    if start > 0 {
        assert_eq!(scanner.scan(&damaged).unwrap().end(), start);
        reached(FastPath::GroupedChecksums);
    }
    let error = scanner.scan(&damaged.slice(start as usize..)).unwrap_err();
    assert!(
        matches!(error.cause, DecodeError::Checksum { .. }),
        "{error}"
    );
}

/// What a replica is sent, with the places where the rewriter asked for something or failed.
#[derive(Default, PartialEq)]
pub(crate) struct Sent {
    has_checksums: bool,
    pub bytes: Vec<u8>,
    steps: Vec<(usize, Result<RewriteStep, RewriteError>)>,
}

impl EventSink for Sent {
    fn original(&mut self, batch: &Batch, entry: &BatchEntry) {
        self.bytes.extend(batch.event(entry).bytes());
    }

    fn copy(&mut self, event: &[u8]) {
        let parsed = Event::whole(event, self.has_checksums).unwrap();
        parsed.verify_checksum().unwrap();
        self.bytes.extend(event);
    }
}

/// Runs `batches` through a rewriter. After an error it resumes at the next transaction.
pub(crate) fn rewritten(
    batches: impl IntoIterator<Item = Batch>,
    matcher: &mut Matcher,
    options: RewriteOptions,
    takes_fast_paths: bool,
) -> Sent {
    let (mut rewriter, mut sent, mut has_failed) =
        (EventRewriter::new(options), Sent::default(), false);
    let filter = &mut SubscriptionFilter::new(matcher, 0);
    for batch in batches {
        sent.has_checksums = batch.format().has_checksums;
        rewriter.begin_batch(&batch);
        let mut rest = batch.entries();
        while let Some(entry) = rest.first() {
            has_failed &= !entry.txn_flags.starts_transaction();
            let (count, path) = match entry.txn_flags.starts_transaction() {
                _ if has_failed => (1, None),
                _ if !takes_fast_paths => (0, None),
                true => (
                    rewriter.whole_transaction(&batch, rest, &mut sent),
                    Some(FastPath::WholeTransaction),
                ),
                false => (
                    rewriter.plain_rows(&batch, rest, &mut sent),
                    Some(FastPath::PlainRows),
                ),
            };
            rest = &rest[count.max(1)..];
            if count > 0 {
                path.into_iter().for_each(reached);
                continue;
            }
            let step = loop {
                match rewriter.event(&batch, entry, filter, &mut sent) {
                    Ok(RewriteStep::RecallXa(xid)) => rewriter.recall_xa(xid, false),
                    Ok(RewriteStep::Repack) => match repack(&batch, entry, filter, options) {
                        Ok(payload) => rewriter.supply(payload),
                        Err(error) => break Err(error),
                    },
                    step => break step,
                }
            };
            has_failed = step.is_err();
            if step != Ok(RewriteStep::Continue) {
                sent.steps.push((sent.bytes.len(), step));
            }
        }
    }
    sent
}

/// A binlog file through the change stream and every format.
pub fn rows(data: &[u8]) {
    let Some(file) = FuzzedFile::new(data) else {
        return;
    };
    // With one event in each batch, the stream never sees a whole transaction at once.
    let (expected, error) = changes(&file, 0);
    for len in file.batch_lens() {
        let (found, found_error) = changes(&file, len);
        match error {
            // The fast path does not decode what it skips, so it may get past an invalid event.
            Some(_) => assert!(found.starts_with(&expected)),
            None => assert!(
                found == expected && found_error.is_none(),
                "{found_error:?}"
            ),
        }
    }
}

/// A change's resume token, and its output in all formats.
type EncodedChange = (ResumeToken, Vec<u8>);

fn changes(file: &FuzzedFile, batch_len: usize) -> (Vec<EncodedChange>, Option<StreamError>) {
    let options = FormatOptions {
        time_zone: TimeZone::UTC,
        canal_gtids: true,
        name: "n".into(),
        debezium: DebeziumOptions {
            value_converter: if file.choice & 2 == 0 {
                Converter::JsonWithSchema
            } else {
                Converter::Json
            },
            column_defaults: true,
            ..DebeziumOptions::default()
        },
    };
    let formats = <ChangeFormat as clap::ValueEnum>::value_variants().iter();
    let mut encoders = Vec::from_iter(formats.map(|it| ChangeEncoder::new(*it, options.clone())));
    let mut with_options = [Converter::Json, Converter::Avro]
        .map(|it| debezium::encoder(options.clone(), it, file.choice));
    let filter = (file.choice & 1 == 0).then(|| (matcher(), 0));
    let config = StreamConfig {
        tables: filter.into_iter().collect(),
        rules: Arc::new(ChangeRules {
            on_unknown_table: OnUnknownTable::Number,
            ..Default::default()
        }),
        needs: ChangeFormat::CanalProtobuf.needs(),
        schemas: SchemaHistory::default(),
        advances_schemas: true,
    };
    let mut stream = ChangeStream::new(config, ResumeToken::default(), ExecutedState::default());
    let (mut batches, mut changes) = (file.batches(0, batch_len), Vec::new());
    loop {
        match stream.advance() {
            Ok(StreamStep::Change) => {
                let mut out = Vec::new();
                for encoder in &mut encoders {
                    _ = encoder.write(&stream.change(), MessageMeta::default(), &mut out);
                }
                for encoder in &mut with_options {
                    _ = encoder.write(
                        &stream.change(),
                        MessageMeta::default(),
                        &mut debezium::Concatenated(&mut out),
                    );
                }
                changes.push((stream.token(), out));
                continue;
            }
            Ok(StreamStep::Read) => {}
            Ok(StreamStep::ReadFrom(at)) => batches = file.batches(at.offset, batch_len),
            Ok(StreamStep::Wait) => unreachable!("the history has no source to wait for"),
            Err(error) => return (changes, Some(error)),
        }
        let Some(batch) = batches.next() else {
            return (changes, None);
        };
        let entries = 0..batch.entries().len();
        stream.supply(0, "f".into(), Arc::new(batch), entries);
    }
}

/// Bytes as text through the escapers, and as numbers through the specialized writers.
pub fn values(data: &[u8]) {
    // Each length up to 32 is cut into vectors in another way.
    for text in (0..=32).filter_map(|len| data.get(..len)).chain([data]) {
        // The escapers also repair surrogates, which start with this byte.
        let has_reference = !text.contains(&0xED) || str::from_utf8(text).is_ok();
        for escapes in [
            &escape::VERBATIM,
            &escape::CANAL,
            &escape::DEBEZIUM,
            &escape::CANAL_DOCUMENT_QUOTED,
        ] {
            let (mut found, mut expected) = (Vec::new(), Vec::new());
            escapes.put(&mut found, text);
            (String::from_utf8_lossy(text).chars())
                .for_each(|it| escapes.put_char(&mut expected, it));
            assert!(found == expected || (!has_reference && str::from_utf8(&found).is_ok()));
            if text.len() >= 16 && found != text {
                reached(FastPath::VectorEscape);
            }
        }
    }
    let written = |codec: ColumnCodec, cell: &[u8]| {
        let (mut found, mut expected, zone) = (Vec::new(), Vec::new(), &TimeZone::UTC);
        let outcome = found.writing(|out| format::canal::put_cell::<true>(out, &codec, cell, zone));
        let general = codec
            .decode(cell)
            .and_then(|it| format::canal::put_value::<true>(&mut expected, it, zone));
        assert_eq!((outcome, &found), (general, &expected));
        found
    };
    if let Some(&cell) = data.first_chunk() {
        assert_eq!(
            written(ColumnCodec::Int, &cell),
            i64::from_le_bytes(cell).to_string().as_bytes()
        );
        assert_eq!(
            written(ColumnCodec::UInt, &cell),
            u64::from_le_bytes(cell).to_string().as_bytes()
        );
    }
    if let &[precision, scale, ref rest @ ..] = data
        && let Ok(len) = Decimal::stored_len(precision, scale)
        && let Some(cell) = rest.get(..len.into())
    {
        written(ColumnCodec::Decimal { precision, scale }, cell);
        if let Some(short) = ShortDecimal::decode(cell, precision, scale) {
            let long = Decimal::decode(cell, precision, scale).unwrap();
            assert_eq!(
                short.unscaled(scale, &mut [0; 8]),
                long.unscaled(&mut [0; 40])
            );
            reached(FastPath::ShortDecimal);
        }
    }
}

/// Statements, separated by semicolons, through the filter and the table schemas.
pub fn statements(data: &[u8]) {
    static FORMAT: LazyLock<FormatDescription> =
        LazyLock::new(|| SampleSource::new(1).unwrap().format().clone());
    let Some((&choice, script)) = data.split_first() else {
        return;
    };
    let dialect = Dialect {
        sql_mode: [0, 1 << 2, 1 << 10, 1 << 20][usize::from(choice & 3)],
        collation: [45, 28, 13, 8][usize::from(choice >> 2 & 3)],
        server_version: 80_036,
        mariadb: choice & 16 != 0,
    };
    let (mut matcher, schemas, mut event) = (matcher(), SchemaHistory::default(), Vec::new());
    for (text, offset) in script.split(|&byte| byte == b';').zip(1..) {
        SubscriptionFilter::new(&mut matcher, 0).statement_verdict(text, "shop", dialect);
        build::EventHeader::without_position(1, true).query(&mut event, b"shop", text);
        let event = Event::whole(&event, true).unwrap();
        assert_eq!(event.kind(), EventType::QUERY);
        _ = schemas.apply(
            LogOffset { file: 1, offset },
            "f",
            &QueryEvent::parse(event).unwrap(),
            &FORMAT,
            binlog::batch::TxnFlags::COMMON_BEGIN,
        );
    }
}

/// What either end of a MySQL connection may receive.
pub fn mysql(data: &[u8]) {
    let (mut input, mut decoder) = (BytesMut::from(data), DumpDecoder::default());
    while let Ok(Some(_)) = decoder.decode(&mut input) {}
    let mut input = BytesMut::from(data);
    while let Ok(Some(payload)) = packet::take(&mut input, &mut 0, 1 << 16) {
        _ = (
            Greeting::parse(&payload),
            HandshakeResponse::parse(&payload, u32::MAX),
        );
        _ = (
            reply::parse_row(&payload),
            reply::ServerError::parse(&payload),
        );
        let from_text = String::from_utf8_lossy(&payload).parse::<GtidSet>().ok();
        let requested = DumpRequest::parse(&payload)
            .ok()
            .and_then(|request| request.gtids);
        for set in from_text.into_iter().chain(requested) {
            assert_eq!(set.to_string().parse(), Ok(set));
        }
    }
}

/// What the Canal port may receive.
pub fn canal(data: &[u8]) {
    let mut input = BytesMut::from(data);
    while let Ok(Some(_)) = canal::Request::take(&mut input, 1 << 16) {}
}

#[cfg(test)]
pub(crate) mod tests;
