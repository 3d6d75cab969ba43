//! Transaction metadata: each row's place in its transaction, and the records around the rows.

use std::collections::BTreeMap;
use std::io::Write;

use binlog::position::LogOffset;

use super::records::{FixedTopic, Records};
use super::source::commit_micros;
use crate::change::format::fragment::close;
use crate::change::text::escape::DEBEZIUM;
use crate::change::{Change, ResumeToken};

/// The records of the transaction whose rows were written last.
#[derive(Default)]
pub(super) struct TransactionCounts {
    at: Option<LogOffset>,
    pub id: String,
    total: u64,
    tables: BTreeMap<String, u64>,
    /// Where the last rows began, and how many records they gave. They may be written again.
    last: (ResumeToken, u64),
}

/// The `transaction` block of a record.
#[derive(Clone, Copy)]
pub(super) struct RecordOrder<'a> {
    pub id: &'a str,
    pub in_transaction: u64,
    pub in_table: u64,
}

impl TransactionCounts {
    /// Counts the `count` records of the rows at `start`, and returns the order before the first.
    pub(super) fn add(
        &mut self,
        change: &Change<'_>,
        (start, table): (ResumeToken, &str),
        count: u64,
    ) -> (u64, u64) {
        if !self.is_of(change) {
            let id = match &change.transaction.gtid {
                Some(gtid) => gtid.to_string(),
                None => format!("file={},pos={}", change.file, start.at.offset),
            };
            *self = Self {
                at: Some(start.at),
                id,
                ..Self::default()
            };
        }
        let (last_start, last_count) = std::mem::replace(&mut self.last, (start, count));
        let repeated = if last_start == start { last_count } else { 0 };
        let in_table = self.tables.entry(table.to_owned()).or_default();
        let before = (self.total - repeated, *in_table - repeated);
        (self.total, *in_table) = (before.0 + count, before.1 + count);
        before
    }

    fn is_of(&self, change: &Change<'_>) -> bool {
        self.at == Some(change.token.at)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.at.is_none()
    }

    /// Writes BEGIN, or else END with the counts.
    pub(super) fn write(
        &self,
        change: &Change<'_>,
        is_end: bool,
        topic: &FixedTopic,
        records: &mut impl Records,
    ) {
        let key = |out: &mut Vec<u8>| {
            out.extend_from_slice(br#"{"id":"#);
            DEBEZIUM.put_quoted(out, &self.id);
            out.push(b'}');
        };
        let value = |out: &mut Vec<u8>| {
            _ = write!(
                out,
                r#"{{"status":"{}","id":"#,
                if is_end { "END" } else { "BEGIN" }
            );
            DEBEZIUM.put_quoted(out, &self.id);
            if is_end {
                _ = write!(out, r#","event_count":{},"data_collections":["#, self.total);
                for (table, count) in &self.tables {
                    out.extend_from_slice(br#"{"data_collection":"#);
                    DEBEZIUM.put_quoted(out, table);
                    _ = write!(out, r#","event_count":{count}}},"#);
                }
                close(out, b']');
            } else {
                out.extend_from_slice(br#","event_count":null,"data_collections":null"#);
            }
            _ = write!(out, r#","ts_ms":{}}}"#, commit_micros(change) / 1000);
        };
        topic.write(records, &[], key, value);
    }
}
