//! The comparison of one target table with the source tables that are written to it. No network I/O.

use std::collections::BTreeSet;
use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::rc::Rc;

use binlog::position::LogOffset;
use binlog::rows::Operation;
use binlog::table::TableName;
use foldhash::HashSet;
use foldhash::quality::FixedState;

use super::report::{Difference, DifferenceKind, TargetReport};
use super::spool::{Record, RecordKind, Spool};
use super::tally::{KeyTally, cells, tally};
use super::value::{ComparedRow, UNKNOWN, hash};

/// Bounds each set of hashes. Rows beyond it are not checked a second time.
const HASHES_MAX: usize = 2_000_000;
/// How much of a row without a key is shown.
const SHOWN_LEN_MAX: usize = 200;

/// Where a [`Comparison`] stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// The snapshot has not finished all its tables.
    Reading,
    /// The target has been read, and cannot have had changes beyond this position.
    Scanned(LogOffset),
}

pub(super) struct Comparison {
    pub report: TargetReport,
    pub phase: Phase,
    /// Its tables that the snapshot has not begun, and those that it has not ended.
    pub unbegun: BTreeSet<TableName>,
    pub unended: BTreeSet<TableName>,
    pub has_key: bool,
    /// Whether a foreign key may have changed rows without logging them.
    pub has_cascaded: bool,
    /// The differences of the attempt before, if that had a cascade.
    pub suspects: Option<HashSet<u64>>,
    /// Those of this attempt.
    pub found: HashSet<u64>,
    file: Rc<File>,
    spool: Spool,
    /// In the second round, the hashes of the keys that are checked again.
    rechecked: Option<HashSet<u64>>,
    buffers: (Vec<u8>, Vec<u8>),
}

impl Comparison {
    pub(super) fn new(target: String, file: &Rc<File>) -> Self {
        Self {
            report: TargetReport {
                target,
                ..TargetReport::default()
            },
            phase: Phase::Reading,
            unbegun: BTreeSet::new(),
            unended: BTreeSet::new(),
            has_key: true,
            has_cascaded: false,
            suspects: None,
            found: HashSet::default(),
            file: Rc::clone(file),
            spool: Spool::new(Rc::clone(file)),
            rechecked: None,
            buffers: Default::default(),
        }
    }

    /// The images are those that the operation has.
    pub(super) fn add_change(&mut self, operation: Operation, [before, after]: &[ComparedRow; 2]) {
        let keeps_key = operation == Operation::Update && self.has_key && before.key == after.key;
        if operation != Operation::Insert && !keeps_key {
            self.add(RecordKind::Delete, before);
        }
        if operation != Operation::Delete {
            self.add(
                if keeps_key {
                    RecordKind::Patch
                } else {
                    RecordKind::Put
                },
                after,
            );
        }
    }

    pub(super) fn add(&mut self, kind: RecordKind, row: &ComparedRow) {
        let (key, cells) = &mut self.buffers;
        cells.clear();
        cells.extend(row.cells.iter().flat_map(|it| it.to_le_bytes()));
        key.clone_from(&row.key);
        if !self.has_key {
            key.truncate(SHOWN_LEN_MAX);
            key.extend(hash(cells).to_le_bytes());
        }
        if self
            .rechecked
            .as_ref()
            .is_none_or(|it| it.contains(&hash(key)))
        {
            self.spool.push(Record { kind, key, cells });
        }
    }

    pub(super) fn mark_scanned(&mut self, until: LogOffset) {
        self.spool.mark_scanned();
        self.phase = Phase::Scanned(until);
    }

    /// Counts the rows that are decided. Returns false if the others need a second scan.
    pub(super) fn evaluate(&mut self, columns: &[String], listed_max: usize) -> io::Result<bool> {
        let spool = std::mem::replace(&mut self.spool, Spool::new(Rc::clone(&self.file)));
        let (is_first, mut again) = (self.rechecked.is_none(), HashSet::default());
        spool.read(|records| {
            for (key, tally) in tally(records, self.has_key) {
                let is_in_flight = tally.had_matched && !tally.matches();
                if is_in_flight && is_first && again.len() < HASHES_MAX {
                    again.insert(hash(key));
                    let (kind, (cells, count)) = (RecordKind::Put, &tally.source);
                    (0..*count).for_each(|_| self.spool.push(Record { kind, key, cells }));
                } else {
                    self.count(key, &tally, (columns, listed_max));
                }
            }
        })?;
        self.report.rechecked += again.len() as u64;
        Ok(self.rechecked.insert(again).is_empty())
    }

    fn count(
        &mut self,
        key: &[u8],
        tally: &KeyTally<'_>,
        (columns, listed_max): (&[String], usize),
    ) {
        let kind = match tally.source.1.cmp(&tally.target.1) {
            std::cmp::Ordering::Greater => DifferenceKind::Missing,
            std::cmp::Ordering::Less => DifferenceKind::Extra,
            std::cmp::Ordering::Equal => DifferenceKind::Changed,
        };
        // A row that a cascade has changed differs in only one attempt.
        let fingerprint = FixedState::default().hash_one((key, kind, tally.target));
        let is_suspect = |it: &HashSet<u64>| it.contains(&fingerprint) || it.len() >= HASHES_MAX;
        let differs =
            !tally.had_matched && !tally.matches() && self.suspects.as_ref().is_none_or(is_suspect);
        let digest = |(row, count): (&[u8], u64)| {
            let known = cells(row).zip(cells(&tally.source.0).chain(std::iter::repeat(1)));
            let seed = hash(key);
            let sum = known
                .filter(|(_, own)| *own != UNKNOWN)
                .fold(seed, |sum, (it, _)| {
                    FixedState::default().hash_one((sum, it))
                });
            sum.wrapping_mul(count)
        };
        let source = if differs {
            (&*tally.source.0, tally.source.1)
        } else {
            tally.target
        };
        let report = &mut self.report;
        report.source_rows += source.1;
        report.target_rows += tally.target.1;
        report.source_digest = report.source_digest.wrapping_add(digest(source));
        report.target_digest = report.target_digest.wrapping_add(digest(tally.target));
        if !differs {
            return;
        }
        if self.found.len() < HASHES_MAX {
            self.found.insert(fingerprint);
        }
        *match kind {
            DifferenceKind::Changed => &mut report.changed,
            DifferenceKind::Missing => &mut report.missing,
            DifferenceKind::Extra => &mut report.extra,
        } += tally.source.1.abs_diff(tally.target.1).max(1);
        if report.differences.len() < listed_max {
            let shown = if self.has_key {
                key
            } else {
                &key[..key.len() - size_of::<u64>()]
            };
            let differing = tally
                .differing_columns()
                .filter(|_| kind == DifferenceKind::Changed);
            report.differences.push(Difference {
                kind,
                key: String::from_utf8_lossy(shown).into(),
                columns: differing
                    .filter_map(|it| columns.get(it).cloned())
                    .collect(),
            });
        }
    }
}
