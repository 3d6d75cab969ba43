//! Runs the change stream on recorded and synthetic binlogs.

mod segments;

use std::sync::Arc;

use binlog::batch::Batch;
use binlog::build::{self, EventHeader};
use binlog::event::{self, EventType};
use binlog::scan::EventScanner;
use bytes::Bytes;

use super::format::debezium::options::{Converter, DebeziumOptions};
use super::format::{ChangeEncoder, ChangeFormat, FormatOptions, MessageMeta};
use super::rules::{ChangeRules, ConsumerNeeds, OnUnknownTable, Skip};
use super::*;
use crate::executed::{ExecutedState, TxnTracker};
use crate::schema::SchemaHistory;

const HEADER: EventHeader = EventHeader {
    timestamp: 1,
    server_id: 1,
    log_pos: 0,
    has_checksum: true,
};

/// Files in memory, read in batches of about `batch_len` bytes.
struct MemoryLog {
    files: Vec<Bytes>,
    batch_len: usize,
    schemas: SchemaHistory,
    needs: ConsumerNeeds,
}

/// A marker, a statement or one row, with the token that resumes after it.
type Line = (String, ResumeToken);

#[derive(Default)]
struct StreamRun {
    lines: Vec<Line>,
    stopped: Option<StreamError>,
    rereads: usize,
    most_batches_alive: usize,
}

impl MemoryLog {
    fn recorded(directory: &str) -> Self {
        let path = |number| {
            format!(
                "{}/tests/corpus/{directory}/binlog.00000{number}",
                concat!(env!("CARGO_MANIFEST_DIR"), "/../..")
            )
        };
        let files: Vec<_> = (1..3)
            .filter_map(|number| std::fs::read(path(number)).ok())
            .map(Bytes::from)
            .collect();
        assert!(!files.is_empty());
        Self {
            files,
            batch_len: 1 << 20,
            schemas: SchemaHistory::default(),
            needs: ChangeFormat::CanalProtobuf.needs(),
        }
    }

    /// One file with `CREATE TABLE d.t (n INT)` and then `events`.
    fn made_of(events: &[Vec<u8>]) -> Self {
        let mut log = Self::recorded("types/canal-mysql-8.4");
        let head = &log.files[0][..log.start(0).offset as usize];
        log.files = vec![
            [head, &query("CREATE TABLE d.t (n INT)"), &events.concat()]
                .concat()
                .into(),
        ];
        log
    }

    fn start(&self, file: u64) -> LogOffset {
        let offset = 4 + event::stated_len(&self.files[file as usize][4..]).unwrap() as u64;
        LogOffset { file, offset }
    }

    fn scanner(&self, at: LogOffset) -> EventScanner {
        let head = &self.files[at.file as usize][4..self.start(at.file).offset as usize];
        let format = binlog::format::FormatDescription::parse(head).unwrap();
        EventScanner::new(Arc::new(format), at.offset).ignoring_log_pos()
    }

    fn read(&self, file: &mut u64, scanner: &mut EventScanner) -> Option<Batch> {
        let rest = self.files[*file as usize].slice(scanner.offset() as usize..);
        let Some(first_len) = event::stated_len(&rest) else {
            *file += 1;
            self.files.get(*file as usize)?;
            *scanner = self.scanner(self.start(*file));
            return self.read(file, scanner);
        };
        scanner
            .scan(&rest.slice(..first_len.max(self.batch_len).min(rest.len())))
            .ok()
    }

    fn executed_at(&self, at: LogOffset) -> ExecutedState {
        let (mut tracker, mut file, mut scanner) =
            (TxnTracker::default(), 0, self.scanner(self.start(0)));
        while let Some(batch) = self.read(&mut file, &mut scanner) {
            for entry in batch.entries() {
                if (file, batch.start_of(entry)) >= (at.file, at.offset) {
                    return tracker.executed().clone();
                }
                tracker.observe(file, &batch, entry).unwrap();
            }
        }
        tracker.executed().clone()
    }

    fn all(&self) -> StreamRun {
        self.run(
            ResumeToken::before(self.start(0)),
            ChangeRules::default(),
            |_| {},
        )
    }

    fn stream(&self, start: ResumeToken, rules: ChangeRules) -> ChangeStream {
        let config = StreamConfig {
            tables: [].into_iter().collect(),
            rules: Arc::new(rules),
            needs: self.needs,
            schemas: self.schemas.clone(),
            advances_schemas: true,
        };
        ChangeStream::new(config, start, self.executed_at(start.at))
    }

    /// The first file, with a random byte in each of three events, and valid checksums.
    fn damaged(&self, random: &mut fastrand::Rng) -> Self {
        let batch = self.read(&mut 0, &mut self.scanner(self.start(0))).unwrap();
        let mut file = self.files[0].to_vec();
        for _ in 0..3 {
            let entry = &batch.entries()[random.usize(..batch.entries().len())];
            let mut event = batch.event(entry).without_checksum().to_vec();
            let at = random.usize(event::HEADER_LEN..event.len());
            event[at] = random.u8(..);
            build::finish_event(&mut event, true);
            file[batch.start_of(entry) as usize..][..event.len()].copy_from_slice(&event);
        }
        Self {
            files: vec![file.into()],
            schemas: SchemaHistory::default(),
            ..*self
        }
    }

    fn run(
        &self,
        start: ResumeToken,
        rules: ChangeRules,
        mut inspect: impl FnMut(&Change<'_>),
    ) -> StreamRun {
        let mut stream = self.stream(start, rules);
        let (mut file, mut scanner) = (start.at.file, self.scanner(start.at));
        let (mut run, mut alive) = (StreamRun::default(), Vec::new());
        loop {
            match stream.advance() {
                Ok(StreamStep::Change) => {
                    inspect(&stream.change());
                    run.lines.extend(lines(&stream.change(), stream.token()));
                    continue;
                }
                Ok(StreamStep::ReadFrom(at)) => {
                    (file, scanner) = (at.file, self.scanner(at));
                    run.rereads += 1;
                }
                Ok(step) => assert_eq!(step, StreamStep::Read),
                Err(stopped) => {
                    return StreamRun {
                        stopped: Some(stopped),
                        ..run
                    };
                }
            }
            let Some(batch) = self.read(&mut file, &mut scanner).map(Arc::new) else {
                return run;
            };
            alive.push(Arc::downgrade(&batch));
            alive.retain(|batch| batch.strong_count() > 0);
            run.most_batches_alive = run.most_batches_alive.max(alive.len());
            let entries = 0..batch.entries().len();
            stream.supply(file, file.to_string().into(), batch, entries);
        }
    }
}

impl StreamRun {
    fn texts(&self) -> Vec<&str> {
        self.lines.iter().map(|(text, _)| &**text).collect()
    }
}

fn lines(change: &Change<'_>, token: ResumeToken) -> Vec<Line> {
    let text = match change.body {
        ChangeBody::Begin => "BEGIN",
        ChangeBody::Commit(_) => "COMMIT",
        ChangeBody::Snapshot(_) => "SNAPSHOT",
        ChangeBody::Statement(statement) => &statement.sql,
        ChangeBody::Rows(rows) => {
            let line = |row| {
                let (before, after) = rows.images(row);
                let first = rows.layout.fields[0].latest(before, after);
                let next = if row + 1 < rows.count() {
                    rows.token_at(row + 1)
                } else {
                    token
                };
                (format!("{:?} {first:?}", rows.operation), next)
            };
            return (0..rows.count()).map(line).collect();
        }
    };
    vec![(text.to_owned(), token)]
}

fn made(kind: EventType, body: &[u8]) -> Vec<u8> {
    let mut event = Vec::new();
    HEADER.event(&mut event, kind, 0, |out| out.extend(body));
    event
}

fn query(text: &str) -> Vec<u8> {
    let mut event = Vec::new();
    HEADER.query(&mut event, b"", text.as_bytes());
    event
}

/// A statement that inserts `count` rows of `number`.
fn insert(number: u8, count: usize) -> Vec<u8> {
    let map = made(
        EventType::TABLE_MAP,
        b"\x01\0\0\0\0\0\0\0\x01d\0\x01t\0\x01\x03\0\x01",
    );
    let rows = [
        &b"\x01\0\0\0\0\0\x01\0\x02\0\x01\x01"[..],
        &[0, number, 0, 0, 0].repeat(count),
    ];
    [map, made(EventType::WRITE_ROWS, &rows.concat())].concat()
}

fn row(number: u8) -> String {
    format!("Insert Bytes([{number}, 0, 0, 0])")
}

#[test]
fn every_token_resumes_exactly_whatever_the_batches() {
    for directory in [
        "transactions/canal-mysql-8.4",
        "transactions/canal-mariadb-10.11",
        "hazards/debezium-mysql-5.7-savepoint",
        "hazards/canal-mysql-8.4",
    ] {
        let mut log = MemoryLog::recorded(directory);
        let whole = log.all();
        assert!(whole.stopped.is_none() && whole.lines.len() > 30);
        // The long recording is there for its compressed transaction and its statements.
        let first = whole.lines.len().saturating_sub(110);
        for (index, (text, token)) in whole.lines.iter().enumerate().skip(first) {
            log.batch_len = [1, 300, 1 << 20][index % 3];
            let rest = log.run(*token, ChangeRules::default(), |_| {});
            assert_eq!(
                rest.lines,
                whole.lines[index + 1..],
                "{directory}, after {text}"
            );
        }
    }
}

#[test]
fn a_token_means_the_same_under_another_filter() {
    let log = MemoryLog::recorded("transactions/canal-mysql-8.4");
    let whole = log.all().lines;
    let rules = ChangeRules {
        skip: vec![Skip::Update, Skip::Ddl],
        ..ChangeRules::default()
    };
    let narrow = log
        .run(ResumeToken::before(log.start(0)), rules, |_| {})
        .lines;
    assert!(narrow.len() > 20 && narrow.len() < whole.len());
    for line in narrow {
        let index = whole.iter().position(|it| *it == line).unwrap();
        assert_eq!(
            log.run(line.1, ChangeRules::default(), |_| {}).lines,
            whole[index + 1..]
        );
    }
}

#[test]
fn rolled_back_and_unfinished_work_is_skipped() {
    let gtid = made(EventType::ANONYMOUS_GTID, &[0; 42]);
    let log = MemoryLog::made_of(&[
        [query("BEGIN"), insert(1, 1), query("ROLLBACK")].concat(),
        [
            query("BEGIN"),
            insert(2, 1),
            query("ROLLBACK TO `unlogged`"),
            insert(3, 1),
        ]
        .concat(),
        [
            query("SAVEPOINT `a`"),
            insert(4, 1),
            query("SAVEPOINT `b`"),
            insert(5, 1),
        ]
        .concat(),
        [
            query("ROLLBACK TO `b`"),
            insert(6, 1),
            query("ROLLBACK TO `A`"),
            insert(7, 1),
        ]
        .concat(),
        [
            query("SAVEPOINT `a`"),
            insert(8, 1),
            query("ROLLBACK TO `a`"),
            query("COMMIT"),
        ]
        .concat(),
        [query("BEGIN"), insert(9, 1)].concat(),
        [gtid, query("BEGIN"), insert(10, 1), query("COMMIT")].concat(),
        [query("BEGIN"), insert(11, 1)].concat(),
    ]);
    assert_eq!(
        log.all().texts()[1..],
        [
            "BEGIN",
            &row(3),
            &row(7),
            "COMMIT",
            "BEGIN",
            &row(10),
            "COMMIT"
        ]
    );
}

#[test]
fn a_large_transaction_is_read_again_instead_of_held() {
    let text = made(EventType::ROWS_QUERY, &[b' '; 1 << 16]);
    let half = |number| [text.clone(), insert(number, 1)].concat().repeat(200);
    let events = [
        query("BEGIN"),
        half(1),
        query("SAVEPOINT a"),
        half(2),
        query("ROLLBACK TO a"),
        query("COMMIT"),
    ];
    let mut log = MemoryLog::made_of(&[
        events.concat(),
        query("BEGIN"),
        insert(3, 1),
        query("COMMIT"),
    ]);
    log.batch_len = 256 << 10;
    let rules = ChangeRules {
        skip: vec![Skip::StatementText, Skip::Transaction],
        ..ChangeRules::default()
    };
    let run = log.run(ResumeToken::before(log.start(0)), rules, |_| {});
    assert_eq!(run.texts()[1..], [vec![row(1); 200], vec![row(3)]].concat());
    assert!(
        run.rereads == 1 && run.most_batches_alive < 30,
        "{}",
        run.most_batches_alive
    );
}

#[test]
fn a_huge_event_comes_in_blocks() {
    let log = MemoryLog::made_of(&[query("BEGIN"), insert(1, 300_000), query("COMMIT")]);
    let mut counts = Vec::new();
    log.run(
        ResumeToken::before(log.start(0)),
        ChangeRules::default(),
        |change| {
            if let ChangeBody::Rows(rows) = change.body {
                counts.push((rows.start.row, rows.count()));
            }
        },
    );
    assert_eq!(counts, [(0, 1 << 18), (1 << 18, 300_000 - (1 << 18))]);
}

#[test]
fn xa_rows_come_at_their_commit() {
    let prepare = |id: &str, number| {
        let (start, end) = (
            query(&format!("XA START {id}")),
            query(&format!("XA END {id}")),
        );
        [
            start,
            insert(number, 1),
            end,
            made(EventType::XA_PREPARE, &[0; 13]),
        ]
        .concat()
    };
    let plain = [query("BEGIN"), insert(3, 1), query("COMMIT")].concat();
    let ends = [
        query("XA ROLLBACK b"),
        query("XA COMMIT a"),
        query("XA COMMIT c"),
    ]
    .concat();
    let mut log = MemoryLog::made_of(&[prepare("a", 1), prepare("b", 2), plain, ends]);
    for batch_len in [1, 1 << 20] {
        log.batch_len = batch_len;
        let run = log.all();
        assert_eq!(
            run.texts()[1..],
            [
                "BEGIN",
                &row(3),
                "COMMIT",
                "BEGIN",
                &row(1),
                "COMMIT",
                "XA COMMIT a"
            ]
        );
        assert!(run.stopped.unwrap().cause.contains("XA PREPARE"));
    }
}

#[test]
fn a_reader_that_copies_rows_gets_markers_and_no_partial_values() {
    let map = made(
        EventType::TABLE_MAP,
        b"\x02\0\0\0\0\0\0\0\x01d\0\x01j\0\x02\x03\xf5\x01\x04\x03",
    );
    // The key before, and after it one edit of the document: remove `$.a`.
    let edit = b"\x02\0\0\0\0\0\x01\0\x02\0\x02\x01\x02\0\x07\0\0\0\x01\x01\0\x05\0\0\0\x02\x03$.a";
    let create = query("CREATE TABLE d.j (id INT PRIMARY KEY, doc JSON)");
    let plain = [query("BEGIN"), insert(1, 1), query("COMMIT")].concat();
    let mut log = MemoryLog::made_of(&[
        create,
        plain,
        query("BEGIN"),
        map,
        made(EventType(39), edit),
        query("COMMIT"),
    ]);
    let rules = ChangeRules {
        skip: vec![Skip::Ddl, Skip::Transaction],
        ..ChangeRules::default()
    };
    let start = ResumeToken::before(log.start(0));
    assert_eq!(
        log.run(start, rules.clone(), |_| {}).texts(),
        [&row(1), "Update Bytes([7, 0, 0, 0])"]
    );
    log.needs = ConsumerNeeds {
        rows_only: true,
        whole_values: true,
        markers: true,
        ..ConsumerNeeds::default()
    };
    let run = log.run(start, rules, |_| {});
    assert_eq!(run.texts(), ["BEGIN", &row(1), "COMMIT"]);
    assert!(run.stopped.unwrap().cause.contains("binlog_row_image=FULL"));
}

#[test]
fn an_incident_or_an_unknown_event_stops_the_stream() {
    for (event, cause) in [
        (made(EventType::INCIDENT, b"\x01\0\x04lost"), "(lost)"),
        (made(EventType(99), b""), "type 99"),
    ] {
        let run = MemoryLog::made_of(&[event, query("BEGIN"), insert(1, 1), query("COMMIT")]).all();
        assert_eq!(run.lines.len(), 1);
        assert!(run.stopped.unwrap().cause.contains(cause));
    }
}

#[test]
fn only_a_server_that_has_decrypted_its_events_gets_past_start_encryption() {
    for (flags, lines) in [(0, 1), (event::flag::IGNORABLE, 4)] {
        let mut start = Vec::new();
        HEADER.event(&mut start, EventType::START_ENCRYPTION, flags, |out| {
            out.extend([1; 17])
        });
        let run = MemoryLog::made_of(&[start, query("BEGIN"), insert(1, 1), query("COMMIT")]).all();
        assert_eq!(
            (run.lines.len(), run.stopped.is_some()),
            (lines, flags == 0)
        );
    }
}

#[test]
fn damaged_events_never_cause_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let options = FormatOptions {
        time_zone: jiff::tz::TimeZone::UTC,
        canal_gtids: true,
        name: "n".into(),
        debezium: DebeziumOptions {
            key_converter: Converter::JsonWithSchema,
            value_converter: Converter::JsonWithSchema,
            column_defaults: true,
            ..DebeziumOptions::default()
        },
    };
    let mut stops = 0;
    for directory in [
        "types/canal-mysql-8.4",
        "types/canal-mariadb-10.11",
        "transactions/canal-mysql-8.4",
    ] {
        let intact = MemoryLog::recorded(directory);
        for _ in 0..150 {
            let log = intact.damaged(&mut random);
            let formats = [
                ChangeFormat::Text,
                ChangeFormat::CanalJson,
                ChangeFormat::CanalProtobuf,
                ChangeFormat::DebeziumJson,
            ];
            let mut encoder = ChangeEncoder::new(random.choice(formats).unwrap(), options.clone());
            let rules = ChangeRules {
                on_unknown_table: OnUnknownTable::Number,
                ..ChangeRules::default()
            };
            let run = log.run(ResumeToken::before(log.start(0)), rules, |change| {
                _ = encoder.write(change, MessageMeta::default(), &mut Vec::new());
            });
            stops += usize::from(run.stopped.is_some());
        }
    }
    assert!((20..430).contains(&stops), "{stops}");
}
