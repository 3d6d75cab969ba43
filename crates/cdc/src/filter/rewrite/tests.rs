//! Tests the rewriter without a replica.

use std::sync::Arc;

use binlog::event::Event;
use binlog::format::FormatDescription;
use binlog::scan::EventScanner;
use bytes::Bytes;

use super::*;
use crate::filter::columns::ColumnRules;
use crate::filter::{Matcher, TableFilter, TableRules};
use crate::fuzzing::tests::{files, times_reached};
use crate::fuzzing::{FastPath, rewritten};

#[test]
fn the_fast_paths_send_the_same_bytes_under_any_filter() {
    let mut random = fastrand::Rng::with_seed(1);
    let recorded = files("tests/corpus", "binlog.000001")
        .into_iter()
        .map(Bytes::from);
    for file in recorded.chain([crate::sample::sample_file(40).unwrap()]) {
        let head = Event::first(&file[4..], false).unwrap().unwrap();
        let format = Arc::new(FormatDescription::parse(head.bytes()).unwrap());
        let scan = || {
            EventScanner::new(Arc::clone(&format), 4)
                .scan(&file.slice(4..))
                .unwrap()
        };
        let batch = scan();
        for _ in 0..4 {
            let excluded = batch.tables().iter().filter(|_| random.u8(..4) == 0);
            let exclude = excluded.map(|it| {
                regex_syntax::escape(&format!("{}.{}", it.database, it.table)).replace(',', "[,]")
            });
            let rules = TableRules {
                exclude: exclude.collect(),
                ..TableRules::default()
            };
            let matcher = &mut Matcher::new(Arc::new(TableFilter::compile(&[rules]).unwrap()));
            let options = RewriteOptions {
                pads_for: random.bool().then_some(7),
                annotations: random.bool(),
            };
            assert!(
                rewritten([scan()], matcher, options, true)
                    == rewritten([scan()], matcher, options, false)
            );
        }
    }
    assert!(times_reached(FastPath::WholeTransaction) > 100);
    assert!(times_reached(FastPath::PlainRows) > 100);
}

#[test]
fn an_incident_does_not_release_the_start_of_a_dropped_transaction() {
    let (header, mut event, mut log) = (
        EventHeader::without_position(1, true),
        Vec::new(),
        Vec::new(),
    );
    for text in ["XA START 'a'", "XA END 'a'"] {
        header.query(&mut event, b"", text.as_bytes());
        log.extend(&event);
    }
    for kind in [EventType::XA_PREPARE, EventType::INCIDENT] {
        header.event(&mut event, kind, 0, |body| body.extend([0; 13]));
        log.extend(&event);
    }
    let format = Arc::new(
        crate::sample::SampleSource::new(1)
            .unwrap()
            .format()
            .clone(),
    );
    let batch = EventScanner::new(format, 0).scan(&log.into()).unwrap();
    let matcher = &mut Matcher::new(Arc::new(
        TableFilter::compile(&[TableRules::default()]).unwrap(),
    ));
    let sent = rewritten([batch], matcher, RewriteOptions::default(), false).bytes;
    assert!(sent.ends_with(&event));
    assert_eq!(memchr::memmem::find(&sent, b"XA START"), None);
}

impl EventSink for Vec<u8> {
    fn original(&mut self, batch: &Batch, entry: &BatchEntry) {
        self.copy(batch.event(entry).bytes());
    }

    fn copy(&mut self, event: &[u8]) {
        self.extend_from_slice(event);
    }
}

#[test]
fn a_view_change_follows_its_begin_under_row_conditions() {
    let header = EventHeader::without_position(1, true);
    let mut events = [const { Vec::new() }; 3];
    header.query(&mut events[0], b"", b"BEGIN");
    header.event(&mut events[1], EventType::VIEW_CHANGE, 0, |body| {
        body.extend([0; 52])
    });
    header.query(&mut events[2], b"", b"COMMIT");
    let format = crate::sample::SampleSource::new(1)
        .unwrap()
        .format()
        .clone();
    let log = Bytes::from(events.concat());
    let batch = EventScanner::new(format.into(), 0).scan(&log).unwrap();

    let mut rules = ColumnRules::default();
    rules.add_condition("d.t", "id = 1").unwrap();
    let rules = ReplicaColumnRules::new(rules, &Default::default(), &Default::default());
    let tables = TableFilter::compile(&[TableRules::default()]).unwrap();
    let mut filter = SubscriptionFilter {
        matcher: &mut Matcher::new(Arc::new(tables)),
        subscription: 0,
        columns: Some(&mut ColumnFilter::new(rules.unwrap(), None)),
    };
    let (mut rewriter, mut sent) = (EventRewriter::default(), Vec::new());
    rewriter.begin_batch(&batch);
    for entry in batch.entries() {
        (rewriter.event(&batch, entry, &mut filter, &mut sent)).unwrap();
    }
    assert_eq!(sent, log);
}
