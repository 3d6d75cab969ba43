//! Readers, the batch cache and cursors on a real log of the sample source.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use binlog::gtid::{Gtid, GtidSet};
use binlog::gtid_event::gtid_of;
use binlog::position::LogOffset;
use cdc::change::{Checkpoint, ResumeToken};
use cdc::sample::SampleSource;
use cdc::snapshot::{Chunk, EntryBody};
use tempfile::TempDir;

use super::*;
use crate::runtime;
use crate::source::{LogAppender, SchemaFollower, sample};
use crate::store::{Log, LogWriter, Retention, TimelineSwitch};

/// The sample source begins with so many DDL statements.
const SETUP: u64 = 6;

struct TestLog {
    log: Arc<Log>,
    appender: LogAppender,
    subscriber: Subscriber,
    source: SampleSource,
    _directory: TempDir,
}

impl TestLog {
    /// Files that were begun at another `time` are other files, with the same GTIDs.
    fn new(time: u32) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let writer = LogWriter::open(directory.path()).unwrap();
        let (log, publisher) = (Arc::clone(writer.log()), Publisher::default());
        let (subscriber, schema) = (publisher.subscriber(), SchemaFollower::open(&log).unwrap());
        let mut this = Self {
            log,
            appender: LogAppender::new(writer, publisher, schema, || {}),
            subscriber,
            source: SampleSource::new(time).unwrap(),
            _directory: directory,
        };
        sample::begin_log(&this.source, &mut this.appender).unwrap();
        this.append(0);
        this
    }

    /// Appends so many transactions as one batch, and gives the log's new end.
    fn append(&mut self, count: usize) -> LogOffset {
        (0..count).for_each(|_| self.source.add_transaction());
        self.appender.append(self.source.take()).unwrap();
        self.end()
    }

    fn rotate(&mut self, name: &str) {
        let (events, gtids) = self.source.rotate(name);
        self.appender.append(events).unwrap();
        let format = self.source.format().clone();
        (self.appender.begin_file(name, format, &gtids, None)).unwrap();
        self.append(0);
    }

    fn end(&self) -> LogOffset {
        self.log.end().unwrap().log_offset()
    }

    fn cache(&self) -> Rc<BatchCache> {
        BatchCache::open(Arc::clone(&self.log), self.subscriber.subscribe(), 1)
    }

    fn reader(&self, cache: &Rc<BatchCache>, at: LogOffset) -> LogReader {
        LogReader::new(Rc::clone(cache), self.log.file(at.file).unwrap(), at.offset)
    }

    fn cursors(&self) -> Cursors {
        Cursors::open(Arc::clone(&self.log), &["s"]).unwrap()
    }

    /// The files that retention leaves.
    fn retain(&self, cursors: &Cursors, size: u64) -> Vec<u64> {
        let limits = Retention {
            size,
            age: Duration::MAX,
            first_wanted: cursors.first_needed_file(size),
        };
        self.log.retain(limits).unwrap();
        self.log.files().iter().map(|it| it.number).collect()
    }
}

/// The GTID numbers of what the reader yields before the log's end.
async fn read_to_end(reader: &mut LogReader) -> Vec<u64> {
    runtime::yield_now().await;
    let mut numbers = Vec::new();
    loop {
        match reader.next().await.unwrap() {
            LogStep::AtEnd => return numbers,
            LogStep::NextFile => {}
            LogStep::Events(range) => {
                for entry in range.entries() {
                    if let Some(Gtid::MySql(_, number)) = gtid_of(range.batch.event(entry)).unwrap()
                    {
                        numbers.push(number);
                    }
                }
                let count = range.entries().len();
                reader.consume(range, count);
            }
        }
    }
}

fn run(test: impl Future<Output = ()>) {
    runtime::block_on(Box::pin(test)).unwrap();
}

#[test]
fn a_reader_gets_every_transaction_once_when_its_queue_overflows() {
    run(async {
        let mut log = TestLog::new(1);
        let mut reader = log.reader(&log.cache(), log.end());
        for number in 0..300 {
            log.append(1);
            if number == 100 {
                log.rotate("sample.000002");
            }
        }
        assert_eq!(
            read_to_end(&mut reader).await,
            Vec::from_iter(SETUP + 1..=SETUP + 300)
        );
    });
}

#[test]
fn an_unfinished_transaction_is_hidden_and_may_be_replaced() {
    run(async {
        let mut log = TestLog::new(1);
        let mut reader = log.reader(&log.cache(), log.end());
        assert_eq!(read_to_end(&mut reader).await, [0; 0]);
        log.source.add_transaction();
        let whole = log.source.take();
        let first_event = binlog::event::stated_len(&whole).unwrap();
        log.appender.append(whole.slice(..first_event)).unwrap();
        assert_eq!(read_to_end(&mut reader).await, [0; 0]);
        log.appender.cut_unfinished().unwrap();
        log.appender.append(whole).unwrap();
        reader.wait().await;
        assert_eq!(read_to_end(&mut reader).await, [SETUP + 1]);
    });
}

#[test]
fn live_readers_share_the_batch_that_ingest_made() {
    run(async {
        let mut log = TestLog::new(1);
        let (cache, start) = (log.cache(), log.end());
        let mut readers = [(); 2].map(|()| log.reader(&cache, start));
        assert_eq!(read_to_end(&mut readers[0]).await, [0; 0]);
        log.append(3);
        readers[0].wait().await;
        std::fs::remove_file(readers[0].file().path()).unwrap();
        for reader in &mut readers {
            assert_eq!(read_to_end(reader).await.len(), 3);
        }
    });
}

#[test]
fn after_a_failover_readers_skip_what_the_standby_repeats() {
    run(async {
        let mut log = TestLog::new(1);
        let start = log.end();
        log.append(3);
        let switch = TimelineSwitch {
            server: sample::identity(),
            held: log.log.end().unwrap().executed.gtids,
            loss: None,
        };
        log.source = SampleSource::new(2).unwrap();
        let (format, before) = (log.source.format().clone(), GtidSet::default());
        (log.appender
            .begin_file("sample.000001", format, &before, Some(switch)))
        .unwrap();
        log.append(5);
        let numbers = read_to_end(&mut log.reader(&log.cache(), start)).await;
        assert_eq!(numbers, Vec::from_iter(SETUP + 1..=SETUP + 5));
    });
}

#[test]
fn a_checkpoint_means_the_same_in_another_relays_log() {
    let (mut ours, mut theirs) = (TestLog::new(1), TestLog::new(2));
    let inside = |at| ResumeToken {
        at,
        snapshot_entry: 0,
        event: 3,
        row: 1,
    };
    let token = inside(ours.append(4));
    ours.append(1);
    let checkpoint = ours.log.checkpoint(token, true).unwrap();
    assert_eq!(ours.log.find_checkpoint(&checkpoint).unwrap(), Some(token));

    theirs.append(2);
    assert_eq!(theirs.log.find_checkpoint(&checkpoint).unwrap(), None);
    theirs.rotate("sample.000002");
    let same_place = inside(theirs.append(2));
    assert_eq!(theirs.log.find_checkpoint(&checkpoint).unwrap(), None);
    theirs.append(2);
    assert_eq!(
        theirs.log.find_checkpoint(&checkpoint).unwrap(),
        Some(same_place)
    );
}

#[test]
fn a_cursor_is_saved_as_the_checkpoint_that_a_target_would_hold() {
    let mut log = TestLog::new(1);
    let (token, cursors) = (ResumeToken::before(log.append(2)), log.cursors());
    let cursor = cursors.cursor("s", "c");
    cursor.confirm(token);
    cursor.confirm(ResumeToken::default());
    assert!(!cursor.is_saved());
    cursors.save().unwrap();
    assert!(cursor.is_saved());
    assert_eq!(log.cursors().cursor("s", "c").token(), Some(token));

    let text = std::fs::read_to_string(log.log.directory().join("cursors.state")).unwrap();
    let json: serde_json::Value = serde_json::from_str(text.lines().nth(1).unwrap()).unwrap();
    let saved: Checkpoint =
        serde_json::from_value(json["subscriptions"]["s"]["c"]["position"].clone()).unwrap();
    assert_eq!(saved, log.log.checkpoint(token, true).unwrap());
}

#[test]
fn a_seek_prevails_over_a_reader_that_has_not_seen_it() {
    let mut log = TestLog::new(1);
    let [first, second] = [1, 1].map(|count| ResumeToken::before(log.append(count)));
    let cursor = log.cursors().cursor("s", "c");
    let seeks = cursor.seeks();
    cursor.seek(Ok(first), false);
    cursor.move_to(second, seeks);
    assert_eq!(cursor.token(), Some(first));
    cursor.move_to(second, cursor.seeks());
    assert_eq!(cursor.token(), Some(second));
}

#[test]
fn an_idle_cursor_leaves_a_finished_file_and_one_that_is_overtaken_says_so() {
    let mut log = TestLog::new(1);
    let cursors = log.cursors();
    let [behind, idle] = ["behind", "idle"].map(|name| cursors.cursor("s", name));
    behind.confirm(ResumeToken::before(log.end()));
    idle.confirm(ResumeToken::before(log.append(1)));
    log.rotate("sample.000002");
    cursors.save().unwrap();
    assert_eq!(cursors.first_needed_file(u64::MAX), Some(1));

    assert_eq!(log.retain(&cursors, 1), [2]);
    assert!(idle.check_retained().is_ok());
    assert!(matches!(
        behind.check_retained(),
        Err(CursorError::Expired { .. })
    ));
}

/// Queues a chunk with these bytes at the log's end, and returns the token after it.
fn queue_chunk(queue: &Arc<SnapshotQueue>, bytes: &[u8]) -> ResumeToken {
    let mut spool = queue.spool().unwrap();
    spool.put(bytes).unwrap();
    let chunk = EntryBody::Rows(Chunk {
        table: Default::default(),
        row_count: 1,
        events: spool.end_extent().unwrap(),
        marks: None,
        progress: None,
    });
    let (hold, plan) = (queue.hold(), (&mut Default::default(), &Default::default()));
    queue
        .publish((hold, spool), vec![chunk], plan, None)
        .unwrap();
    chunks_of(queue).pop().unwrap().0
}

/// The end and the bytes of each chunk, or the error of reading them.
fn chunks_of(queue: &SnapshotQueue) -> Vec<(ResumeToken, String)> {
    let (mut chunks, mut token) = (Vec::new(), ResumeToken::default());
    while let (snapshot_queue::Upcoming::Entry(queued), _) = queue.upcoming(token, token.at) {
        let read = queue.read_events(&queued);
        token = queued.entry.end();
        let text = read.map_or_else(|it| it.to_string(), |it| it.escape_ascii().to_string());
        chunks.push((token, text));
    }
    chunks
}

#[test]
fn a_snapshot_queue_keeps_what_is_unconfirmed_and_reports_damage() {
    let mut test = TestLog::new(1);
    let directory = test.log.directory().join("queue");
    let open = |test: &TestLog| {
        let queue = SnapshotQueue::new(directory.clone(), Arc::clone(&test.log));
        queue.load().map(|()| Arc::new(queue))
    };
    let queue = open(&test).unwrap();
    let first = queue_chunk(&queue, b"first");
    test.append(1);
    let second = queue_chunk(&queue, b"second");
    // A crash leaves an unfinished file.
    queue.spool().unwrap().put(&[0; 1 << 20]).unwrap();
    let both = [(first, "first".into()), (second, "second".into())];
    assert_eq!(chunks_of(&open(&test).unwrap()), both);

    queue.confirm(first);
    queue.remove_confirmed(&Default::default()).unwrap();
    assert_eq!(chunks_of(&open(&test).unwrap()), both[1..]);

    let path = directory.join(format!("{}.entries", second.snapshot_entry - 1));
    let bytes = std::fs::read(&path).unwrap();
    for index in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[index] ^= 0x10;
        std::fs::write(&path, damaged).unwrap();
        let error = open(&test).map_or_else(|it| it.to_string(), |it| chunks_of(&it).remove(0).1);
        assert!(error.contains(path.to_str().unwrap()), "{index}: {error}");
    }
}
