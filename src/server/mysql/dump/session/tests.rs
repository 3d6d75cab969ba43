use binlog::build::EventHeader;
use binlog::compressed::payload_event;
use binlog::event::Event;
use binlog::event::EventType;
use binlog::gtid::GtidSet;
use binlog::scan::EventScanner;
use bytes::BytesMut;
use cdc::filter::TableRules;
use cdc::protocol::mysql::packet;
use cdc::sample::{SampleSource, UUID};

use super::*;
use crate::server::mysql::packets::{PacketBuffer, SendBuffers};

/// The sample file starts with this many DDL transactions.
const DDL_COUNT: usize = 6;
const PERIOD: Duration = Duration::from_secs(10);

const CLIENT: DumpClient = DumpClient {
    replica_id: None,
    is_mariadb: false,
    counts_bytes: false,
    by_gtid: false,
    stops_at_end: false,
    wants_extras: false,
    heartbeat_period: Some(PERIOD),
};
const REPLICA: DumpClient = DumpClient {
    replica_id: Some(7),
    counts_bytes: true,
    ..CLIENT
};
const GTID_REPLICA: DumpClient = DumpClient {
    by_gtid: true,
    ..REPLICA
};

/// The subscriptions of [`matcher`].
const ALL: usize = 0;
const SHOP: usize = 1;
const CRM: usize = 2;

fn matcher(patterns: &[&str]) -> Matcher {
    let rules = patterns.iter().map(|pattern| TableRules {
        include: Vec::from_iter((!pattern.is_empty()).then(|| pattern.to_string())),
        ..TableRules::default()
    });
    Matcher::new(Arc::new(
        TableFilter::compile(&Vec::from_iter(rules)).unwrap(),
    ))
}

fn filter(index: usize) -> DumpFilter {
    DumpFilter {
        index,
        rewrites: index != ALL,
        ..DumpFilter::default()
    }
}

fn sample(transactions: usize) -> SampleSource {
    let mut sample = SampleSource::new(1).unwrap();
    (0..transactions).for_each(|_| sample.add_transaction());
    sample
}

fn scan(sample: &SampleSource, events: &[u8]) -> Batch {
    let start = FIRST_EVENT + sample.format().event().len() as u64;
    let scanner = EventScanner::new(Arc::new(sample.format().clone()), start);
    (scanner.ignoring_log_pos().scan(&events.to_vec().into())).unwrap()
}

fn log(transactions: usize) -> Batch {
    let mut sample = sample(transactions);
    let events = sample.take();
    scan(&sample, &events)
}

fn file(log: &Batch, number: u64, timeline: u32) -> FileInfo {
    FileInfo {
        number,
        timeline,
        name: format!("binlog.{number:06}"),
        format: Arc::clone(log.format()),
    }
}

/// Where the transaction with this GTID number starts.
fn txn_start(log: &Batch, number: usize) -> u64 {
    let mut starts = (log.entries().iter()).filter(|it| it.txn_flags.starts_transaction());
    log.start_of(starts.nth(number - 1).unwrap())
}

fn stored(log: &Batch, from: u64, to: u64) -> Vec<Vec<u8>> {
    let entries = &log.entries()[log.index_from(from)..log.index_from(to)];
    Vec::from_iter(entries.iter().map(|it| log.event(it).bytes().to_vec()))
}

fn parse(event: &[u8]) -> Event<'_> {
    Event::whole(event, true).unwrap()
}

fn kinds(events: &[Vec<u8>]) -> Vec<EventType> {
    Vec::from_iter(events.iter().map(|it| parse(it).kind()))
}

/// The database of each table map.
fn databases(events: &[Vec<u8>]) -> Vec<&str> {
    let maps = (events.iter().map(|it| parse(it))).filter(|it| it.kind() == EventType::TABLE_MAP);
    let names = maps.map(|it| &it.body()[9..][..it.body()[8].into()]);
    Vec::from_iter(names.map(|name| str::from_utf8(name).unwrap()))
}

/// A driver that reads from one batch and writes to memory.
struct Dump<'a> {
    log: &'a Batch,
    session: DumpSession,
    stream: EventStream<'a>,
    matcher: Matcher,
    offset: u64,
    sequence: u8,
    started: Instant,
    /// The fake ROTATE and the format description.
    opening: Vec<Vec<u8>>,
}

impl<'a> Dump<'a> {
    fn new(
        (log, pool): &'a (Batch, SendBuffers),
        client: DumpClient,
        (first, start): (u64, DumpStart),
        skipper: Option<GtidSkipper>,
        filter: DumpFilter,
    ) -> Self {
        let mut stream = EventStream::new(PacketBuffer::new(pool, 0, false), 99, true);
        let (started, file) = (Instant::now(), (file(log, 1, 1), first));
        let mut session = DumpSession::start(client, file, start, skipper, &mut stream, started);
        session.set_filter(filter, session.first, &BTreeMap::new());
        let mut dump = Self {
            log,
            session,
            stream,
            matcher: matcher(&["", r"shop\..*", r"crm\..*"]),
            offset: match start {
                DumpStart::Offset(_) => first,
                DumpStart::Gtids { .. } => log.start(),
            },
            sequence: 0,
            started,
            opening: Vec::new(),
        };
        dump.opening = dump.flush();
        let expected = [EventType::ROTATE, EventType::FORMAT_DESCRIPTION];
        assert_eq!(kinds(&dump.opening), expected);
        dump
    }

    fn at(fixture: &'a (Batch, SendBuffers), client: DumpClient, at: u64, index: usize) -> Self {
        let start = (at, DumpStart::Offset(at));
        Self::new(fixture, client, start, None, filter(index))
    }

    /// Passes in the events up to `end` once.
    fn step(&mut self, end: u64) -> Result<Need, SessionError> {
        let log = self.log;
        let entries = &log.entries()[log.index_from(self.offset)..log.index_from(end)];
        let (count, need) =
            (self.session).handle_events(log, entries, &mut self.matcher, &mut self.stream);
        self.offset += entries[..count]
            .iter()
            .map(|it| it.len() as u64)
            .sum::<u64>();
        need
    }

    /// The events that the client is sent for the log up to `end`.
    fn run_to(&mut self, end: u64) -> Vec<Vec<u8>> {
        let mut events = Vec::new();
        while self.offset < end {
            match self.step(end).unwrap() {
                Need::MoreEvents => events.extend(self.flush()),
                Need::Jump(offset) => self.offset = offset,
                Need::XaLookup(_) | Need::FilteredPayload(_) | Need::Schema => {
                    panic!("an unexpected need")
                }
            }
        }
        events
    }

    /// Also checks the packets' sequence numbers.
    fn flush(&mut self) -> Vec<Vec<u8>> {
        let mut output = BytesMut::from(&self.stream.packets.take_output()[..]);
        let mut events = Vec::new();
        while let Some((_, sequence)) = packet::peek(&output) {
            assert_eq!(sequence, self.sequence);
            let payload = packet::take(&mut output, &mut self.sequence, usize::MAX);
            events.push(payload.unwrap().unwrap().split_off(1));
        }
        events
    }

    /// The position in the heartbeat that is sent `elapsed` after the start, if one is.
    fn heartbeat_after(&mut self, elapsed: Duration) -> Option<u64> {
        (self.session).handle_timeout(self.started + elapsed, self.offset, &mut self.stream);
        let event = self.flush().pop()?;
        assert_eq!(parse(&event).kind(), EventType::HEARTBEAT);
        Some(parse(&event).log_pos().into())
    }
}

fn fixture(log: Batch) -> (Batch, SendBuffers) {
    (log, SendBuffers::new(1))
}

#[test]
fn an_unfiltered_dump_is_the_log_from_the_requested_offset() {
    let fixture @ (log, _) = &fixture(log(20));
    let start = txn_start(log, 10);
    let mut dump = Dump::at(fixture, CLIENT, start, ALL);
    let target = parse(&dump.opening[0]).rotate_target().unwrap();
    assert_eq!(target, (start, &b"binlog.000001"[..]));
    assert_eq!(dump.run_to(log.end()), stored(log, start, log.end()));
    assert_eq!(dump.session.sent_until().offset, log.end());
}

#[test]
fn a_client_that_resumes_inside_a_transaction_gets_the_rest_of_it() {
    let fixture @ (log, _) = &fixture(log(4));
    let first = txn_start(log, DDL_COUNT + 2);
    let inside = log.start_of(&log.entries()[log.index_from(first) + 3]);
    for client in [CLIENT, REPLICA] {
        let start = (first, DumpStart::Offset(inside));
        let mut dump = Dump::new(fixture, client, start, None, filter(ALL));
        assert_eq!(dump.session.resume, ResumePoint::Inside);
        assert_eq!(dump.run_to(log.end()), stored(log, inside, log.end()));
    }

    let start = (first, DumpStart::Offset(inside + 1));
    let mut dump = Dump::new(fixture, REPLICA, start, None, filter(ALL));
    let error = dump.step(log.end()).err().unwrap();
    assert!(error.message.contains("where no event"), "{error:?}");
    assert!(error.blocked_txn.is_none() && dump.flush().is_empty());
}

#[test]
fn a_gtid_dump_jumps_to_the_first_missing_transaction_and_reports_each_gap() {
    let fixture @ (log, _) = &fixture(log(10));
    let gtids = |ranges| format!("{UUID}:{ranges}").parse::<GtidSet>().unwrap();
    let skipper = GtidSkipper::new(gtids("1-8:10-11:16"), &gtids("1-8"));
    let has_part_of_file = true;
    let start = (txn_start(log, 9), DumpStart::Gtids { has_part_of_file });
    let mut dump = Dump::new(fixture, GTID_REPLICA, start, Some(skipper), filter(ALL));
    let mut events = dump.run_to(log.end());
    dump.session.handle_log_end(log.end(), &mut dump.stream);
    events.extend(dump.flush());

    let is_heartbeat = |it: &mut Vec<u8>| parse(it).kind() == EventType::HEARTBEAT;
    let heartbeats = events.extract_if(.., is_heartbeat);
    assert_eq!(
        Vec::from_iter(heartbeats.map(|it| u64::from(parse(&it).log_pos()))),
        [txn_start(log, 9), txn_start(log, 12), log.end()]
    );
    let expected = [
        stored(log, log.start(), txn_start(log, 1)),
        stored(log, txn_start(log, 9), txn_start(log, 10)),
        stored(log, txn_start(log, 12), txn_start(log, 16)),
    ];
    assert_eq!(events, expected.concat());
}

#[test]
fn a_filter_keeps_every_gtid_and_pads_only_for_a_replica_that_reads_by_position() {
    let fixture @ (log, _) = &fixture(log(8));
    let start = txn_start(log, DDL_COUNT + 1);
    for (client, is_padded) in [(CLIENT, false), (GTID_REPLICA, false), (REPLICA, true)] {
        let events = Dump::at(fixture, client, start, CRM).run_to(log.end());
        assert_eq!(databases(&events), ["crm"; 4]);
        let gtids = kinds(&events).into_iter().filter(|it| it.is_gtid());
        assert_eq!(gtids.count(), 8);
        assert_eq!(start + events.concat().len() as u64 == log.end(), is_padded);
    }
}

#[test]
fn a_heartbeat_is_due_one_period_after_the_last_write() {
    let fixture @ (log, _) = &fixture(log(2));
    let mut dump = Dump::at(fixture, CLIENT, log.start(), ALL);
    dump.run_to(log.end());
    dump.session.handle_flush(dump.started + PERIOD / 2);
    let delay = dump.session.heartbeat_delay(dump.started + PERIOD);
    assert_eq!(delay, Some(PERIOD / 2));
    assert_eq!(dump.heartbeat_after(PERIOD), None);
    assert_eq!(dump.heartbeat_after(2 * PERIOD), Some(log.end()));
    assert_eq!(dump.heartbeat_after(2 * PERIOD), None);

    dump.session.client.heartbeat_period = None;
    assert_eq!(dump.heartbeat_after(100 * PERIOD), None);
}

#[test]
fn a_heartbeat_inside_a_transaction_repeats_the_count_of_a_mysql_replica() {
    let fixture @ (log, _) = &fixture(log(2));
    let start = txn_start(log, DDL_COUNT + 2);
    let commit = log.start_of(log.entries().last().unwrap());
    let mut dump = Dump::at(fixture, GTID_REPLICA, start, CRM);
    let counted = start + dump.run_to(commit).concat().len() as u64;
    assert!(counted < commit);
    assert_eq!(dump.heartbeat_after(PERIOD), Some(counted));
    dump.run_to(log.end());
    assert_eq!(dump.heartbeat_after(2 * PERIOD), Some(log.end()));
}

#[test]
fn no_heartbeat_comes_between_a_rotate_and_the_next_file() {
    let mut sample = sample(1);
    let (events, _) = sample.rotate("binlog.000002");
    let fixture @ (log, _) = &fixture(scan(&sample, &events));
    let mut dump = Dump::at(fixture, REPLICA, log.start(), ALL);
    dump.run_to(log.end());
    assert_eq!(dump.heartbeat_after(PERIOD), None);
    (dump
        .session
        .handle_next_file(file(log, 2, 1), &mut dump.stream))
    .unwrap();
    dump.offset = log.start();
    assert_eq!(dump.heartbeat_after(2 * PERIOD), Some(log.start()));
}

#[test]
fn only_a_gtid_client_continues_after_a_failover() {
    let fixture @ (log, _) = &fixture(log(0));
    for client in [REPLICA, GTID_REPLICA] {
        let mut dump = Dump::at(fixture, client, log.start(), ALL);
        let outcome = (dump.session).handle_next_file(file(log, 2, 2), &mut dump.stream);
        assert_eq!(outcome.is_ok(), client.by_gtid);
    }
}

#[test]
fn it_pauses_when_the_output_is_full_and_then_sends_the_same_events() {
    let fixture @ (log, _) = &fixture(log(3000));
    for index in [ALL, SHOP] {
        let mut dump = Dump::at(fixture, CLIENT, log.start(), index);
        assert!(matches!(dump.step(log.end()), Ok(Need::MoreEvents)));
        assert!(dump.offset < log.end() && dump.stream.packets.needs_flush());
        let mut events = dump.flush();
        assert!(events.concat().len() < 320 << 10);
        events.extend(dump.run_to(log.end()));

        let mut one_by_one = Dump::at(fixture, CLIENT, log.start(), index);
        let expected = (log.entries().iter()).flat_map(|it| one_by_one.run_to(log.end_of(it)));
        assert!(events == Vec::from_iter(expected));
    }
}

#[test]
fn a_new_filter_applies_from_the_next_transaction() {
    let fixture @ (log, _) = &fixture(log(8));
    let (start, middle) = (txn_start(log, DDL_COUNT + 1), txn_start(log, DDL_COUNT + 5));
    let mut dump = Dump::at(fixture, CLIENT, start, CRM);
    let commit = log.start_of(&log.entries()[log.index_from(middle) - 1]);
    assert_eq!(databases(&dump.run_to(commit)), ["crm"; 2]);
    assert!(!dump.session.is_between_transactions());
    dump.run_to(middle);

    let (at, resume) = dump.session.filter_start(dump.session.file.at(middle));
    assert_eq!((at.offset, resume), (middle, ResumePoint::AtStart));
    dump.session.set_filter(filter(SHOP), at, &BTreeMap::new());
    assert_eq!(databases(&dump.run_to(log.end())), ["shop"; 5]);
}

#[test]
fn a_transaction_that_an_earlier_filter_began_ends_under_that_filter() {
    let fixture @ (log, _) = &fixture(log(4));
    // This one writes to both databases.
    let first = txn_start(log, DDL_COUNT + 1);
    let filter = DumpFilter {
        first_txn: Some(EarlierFilter {
            matcher: matcher(&[r"crm\..*"]),
            columns: None,
        }),
        ..filter(SHOP)
    };
    let start = (first, DumpStart::Offset(first));
    let mut dump = Dump::new(fixture, GTID_REPLICA, start, None, filter);
    assert!(dump.session.sent_until().offset > first);
    let events = dump.run_to(log.end());
    assert_eq!(databases(&events), ["crm", "shop", "shop", "shop", "shop"]);
}

#[test]
fn a_skipped_transaction_keeps_only_its_gtid() {
    let fixture @ (log, _) = &fixture(log(1));
    let first = txn_start(log, DDL_COUNT + 1);
    let mut dump = Dump::at(fixture, CLIENT, first, SHOP);
    dump.session.filter.skipped_txns = vec![dump.session.first];
    let empty = [EventType::GTID, EventType::QUERY, EventType::XID];
    assert_eq!(kinds(&dump.run_to(log.end())), empty);
}

#[test]
fn an_xa_commit_is_sent_only_if_its_prepare_was() {
    let mut sample = sample(0);
    sample.add_statement("XA COMMIT X'01',X'',1");
    let events = sample.take();
    let fixture @ (log, _) = &fixture(scan(&sample, &events));
    let first = txn_start(log, DDL_COUNT + 1);
    for was_sent in [true, false] {
        let mut dump = Dump::at(fixture, CLIENT, first, SHOP);
        let Ok(Need::XaLookup(xid)) = dump.step(log.end()) else {
            panic!("it did not ask");
        };
        dump.session.handle_xa_lookup(xid, was_sent);
        let events = dump.run_to(log.end());
        assert_eq!(events == stored(log, first, log.end()), was_sent);
    }
}

#[test]
fn a_payload_that_cannot_be_filtered_blocks_its_transaction_and_none_of_it_is_sent() {
    // The next transaction's GTID event, followed by a payload that claims to be large.
    let mut sample = sample(1);
    let mut events = sample.take().to_vec();
    sample.add_transaction();
    events.extend(Event::first(&sample.take(), true).unwrap().unwrap().bytes());
    events.extend(payload_event(
        EventHeader::without_position(1, true),
        vec![0; 9],
        1 << 30,
    ));
    let fixture @ (log, _) = &fixture(scan(&sample, &events));
    let (first, blocked) = (txn_start(log, DDL_COUNT + 1), txn_start(log, DDL_COUNT + 2));
    let (mut dump, entry) = (
        Dump::at(fixture, CLIENT, first, SHOP),
        log.entries().last().unwrap(),
    );
    let Ok(Need::FilteredPayload(request)) = dump.step(log.end()) else {
        panic!("it did not ask");
    };
    assert_eq!(
        (request.at.offset, request.index),
        (log.start_of(entry), SHOP)
    );

    let failure = Err(RewriteError::Undecidable("no luck".into()));
    let error = (dump
        .session
        .handle_payload(failure, log, entry, &mut dump.stream))
    .unwrap_err();
    assert_eq!(error.blocked_txn, Some(dump.session.file.at(blocked)));
    assert_eq!(dump.session.sent_until().offset, blocked);
    let expected = Dump::at(fixture, CLIENT, first, SHOP).run_to(blocked);
    assert_eq!(dump.flush(), expected);
}
