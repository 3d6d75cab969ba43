//! Counts the rows and transactions that a consumer receives, and finds transaction boundaries.

use std::ops::{AddAssign, Sub};

use binlog::position::LogOffset;
use serde::{Deserialize, Serialize};

use crate::change::{Change, ChangeBody, ResumeToken};

/// Totals or rates of delivered data. The field names appear in the status JSON.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts<T> {
    pub bytes: T,
    pub transactions: T,
    /// Zero for sources and the MySQL port, which decode no row.
    pub rows: T,
}

impl<T: AddAssign> AddAssign for Counts<T> {
    fn add_assign(&mut self, more: Self) {
        self.bytes += more.bytes;
        self.transactions += more.transactions;
        self.rows += more.rows;
    }
}

impl Sub for Counts<u64> {
    type Output = Self;

    fn sub(self, part: Self) -> Self {
        Self {
            bytes: self.bytes - part.bytes,
            transactions: self.transactions - part.transactions,
            rows: self.rows - part.rows,
        }
    }
}

/// Whether `token` lies between transactions.
#[inline]
pub fn is_boundary(token: ResumeToken) -> bool {
    token.event == 0 && token.row == 0
}

/// The transaction boundary between `previous` and `token`, if `token` is inside a later
/// transaction. A stream without COMMIT entries yields no token for that boundary.
pub fn boundary_passed(previous: ResumeToken, token: ResumeToken) -> Option<ResumeToken> {
    (token.at > previous.at && !is_boundary(token)).then(|| ResumeToken::before(token.at))
}

/// An offset inside the transaction of the change that `token` follows.
pub fn offset_in_transaction(token: ResumeToken) -> LogOffset {
    let offset = token.at.offset - u64::from(is_boundary(token));
    LogOffset { offset, ..token.at }
}

/// Counts rows, and the transactions that have rows or DDL.
#[derive(Default)]
pub struct ChangeCounter {
    counts: Counts<u64>,
    last_transaction: (LogOffset, u64),
}

impl ChangeCounter {
    /// `token` resumes after `change`.
    #[inline]
    pub fn add(&mut self, change: &Change<'_>, token: ResumeToken) {
        match change.body {
            ChangeBody::Rows(rows) => {
                self.counts.rows += rows.count() as u64;
                let transaction = (rows.start.at, rows.start.snapshot_entry);
                self.counts.transactions += u64::from(self.last_transaction != transaction);
                self.last_transaction = transaction;
            }
            ChangeBody::Statement(_) => self.counts.transactions += u64::from(is_boundary(token)),
            ChangeBody::Begin | ChangeBody::Commit(_) | ChangeBody::Snapshot(_) => {}
        }
    }

    /// Moves in the counts of the changes that follow this counter's.
    pub fn append(&mut self, later: &mut Self) {
        self.counts += std::mem::take(&mut later.counts);
        self.last_transaction = later.last_transaction;
    }

    /// Returns and resets the counts. `len` is the encoded size of the counted changes.
    pub fn take(&mut self, len: usize) -> Counts<u64> {
        Counts {
            bytes: len as u64,
            ..std::mem::take(&mut self.counts)
        }
    }
}
