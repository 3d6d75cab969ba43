//! Reads a transaction to its end to learn how much of it was committed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use binlog::event::{Event, EventType, flag};
use binlog::gtid::Gtid;
use binlog::query::{QueryEvent, TxnControl};
use binlog::reader::ByteReader;
use binlog::{DecodeError, gtid_event};
use foldhash::HashMap;

use super::splitter::TxnSlice;
use crate::executed::{commits_in_one_phase, xid_key};
use crate::limits;

/// A transaction that keeps more memory alive than this is read twice instead.
const HELD_BYTES_MAX: usize = 4 << 20;
const SAVEPOINTS_MAX: usize = 1 << 20;

/// How a transaction ends.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) enum TxnOutcome {
    #[default]
    Committed,
    RolledBack,
    Prepared,
    /// The transaction is the XA COMMIT of this id.
    CommitsXa(String),
}

/// Collects a transaction's outcome and rolled-back parts before any of it is delivered.
#[derive(Debug, Default)]
pub(super) struct TxnPrescan {
    pub outcome: TxnOutcome,
    pub gtid: Option<Gtid>,
    /// The ranges of events that a ROLLBACK TO has undone, in order.
    pub rolled_back: Vec<Range<u64>>,
    /// The whole transaction, or nothing if it is too large.
    pub held: VecDeque<TxnSlice>,
    /// Whether it has statements, is compressed, or is an XA transaction.
    pub is_special: bool,
    held_bytes: usize,
    events: u64,
    savepoints: HashMap<String, u64>,
}

impl TxnPrescan {
    /// Forgets the transaction and keeps the buffers.
    pub(super) fn reset(&mut self) {
        (self.outcome, self.gtid, self.is_special) = (TxnOutcome::Committed, None, false);
        (self.held_bytes, self.events) = (0, 0);
        self.rolled_back.clear();
        self.held.clear();
        if !self.savepoints.is_empty() {
            self.savepoints = HashMap::default();
        }
    }

    pub(super) fn hold(&mut self, slice: TxnSlice) {
        // The first batch is in memory anyway, so it does not count.
        let last = self.held.back();
        if last.is_some_and(|last| !Arc::ptr_eq(&last.source.batch, &slice.source.batch)) {
            self.held_bytes += slice.source.batch.memory_size();
        }
        if self.held_bytes > HELD_BYTES_MAX {
            self.held.clear();
        } else {
            self.held.push_back(slice);
        }
    }

    /// Replaces [`TxnPrescan::observe`] for an event that cannot affect the outcome.
    #[inline]
    pub(super) fn count(&mut self) {
        self.events += 1;
    }

    /// Processes the next event. An error is the reason why the stream must stop there.
    #[inline]
    pub(super) fn observe(&mut self, event: Event<'_>) -> Result<(), String> {
        self.events += 1;
        let bad = |cause: DecodeError| cause.to_string();
        match event.kind() {
            EventType::QUERY | EventType::COMPRESSED_QUERY => {
                self.statement(QueryEvent::parse(event).map_err(bad)?)?
            }
            EventType::XA_PREPARE if !commits_in_one_phase(event) => {
                self.outcome = TxnOutcome::Prepared
            }
            EventType::TRANSACTION_PAYLOAD | EventType::EXECUTE_LOAD_QUERY => {
                self.is_special = true
            }
            EventType::INCIDENT => return Err(incident(event)),
            // A server marks the event when it has decrypted what follows.
            EventType::START_ENCRYPTION if event.flags() & flag::IGNORABLE == 0 => {
                return Err("the file is encrypted; read it from its server instead".into());
            }
            kind if kind.is_gtid() => self.gtid = gtid_event::gtid_of(event).map_err(bad)?,
            EventType(1..=5 | 7 | 9 | 11 | 13..=19 | 23..=42 | 160..=171) => {}
            _ if event.flags() & flag::IGNORABLE != 0 => {}
            EventType(code) => {
                return Err(format!(
                    "an event of the unknown type {code} may hold changes; start after it to continue without them"
                ));
            }
        }
        Ok(())
    }

    fn statement(&mut self, query: QueryEvent<'_>) -> Result<(), String> {
        let control = query.control();
        self.is_special |= !matches!(control, Some(TxnControl::Begin | TxnControl::Commit));
        match control {
            Some(TxnControl::Rollback | TxnControl::XaRollback(_)) => {
                self.outcome = TxnOutcome::RolledBack
            }
            Some(TxnControl::XaCommit(xid)) => self.outcome = TxnOutcome::CommitsXa(xid_key(xid)),
            Some(_) => {}
            None => {
                let text = query
                    .text(limits::get())
                    .map_err(|cause| cause.to_string())?;
                if let Some(name) = savepoint_name(&text, b"SAVEPOINT ") {
                    // A savepoint that is not recorded matters only if the transaction rolls back
                    // to it.
                    if self.savepoints.len() < SAVEPOINTS_MAX || self.savepoints.contains_key(&name)
                    {
                        self.savepoints.insert(name, self.events);
                    }
                } else if let Some(name) = savepoint_name(&text, b"ROLLBACK TO ") {
                    self.roll_back_to(&name)?;
                }
            }
        }
        Ok(())
    }

    fn roll_back_to(&mut self, name: &str) -> Result<(), String> {
        let start = self.savepoints.get(name).copied();
        if self.rolled_back.len() == SAVEPOINTS_MAX
            || (start.is_none() && self.savepoints.len() == SAVEPOINTS_MAX)
        {
            return Err(format!(
                "a transaction has more than {SAVEPOINTS_MAX} savepoints, so what it rolled back \
                 cannot be determined; start after it to continue without it"
            ));
        }
        // A savepoint from before the first change is not logged.
        let start = start.unwrap_or(0);
        while self
            .rolled_back
            .pop_if(|inner| inner.start >= start)
            .is_some()
        {}
        self.rolled_back.push(start..self.events);
        Ok(())
    }
}

/// Servers since 5.1.46 write these statements themselves, with the name quoted or not.
fn savepoint_name(text: &[u8], verb: &[u8]) -> Option<String> {
    let (head, name) = text.split_at_checked(verb.len())?;
    head.eq_ignore_ascii_case(verb).then(|| {
        let name = String::from_utf8_lossy(name.trim_ascii()).to_lowercase();
        name.trim_start_matches("savepoint ")
            .replace(['`', '"'], "")
    })
}

fn incident(event: Event<'_>) -> String {
    let mut body = ByteReader::new(event.body());
    let message = body
        .u16()
        .and_then(|_| body.short_bytes())
        .unwrap_or_default();
    format!(
        "the source logged an incident, so changes are missing here ({}); \
         reload the affected tables, then start after this event",
        String::from_utf8_lossy(if message.is_empty() {
            b"no reason given"
        } else {
            message
        })
    )
}
