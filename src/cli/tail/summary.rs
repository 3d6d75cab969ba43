//! `tail --summary`: one line for each transaction.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Stdout, Write};

use binlog::rows::Operation;
use binlog::table::{TableName, full_name};
use cdc::change::parallel::ParallelStream;
use cdc::change::statement::StatementRole;
use cdc::change::{Change, ChangeBody};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::output::{ChangeOutput, Fallible, WriteError};
use crate::cli::logging::printable;

const OPERATIONS: [(Operation, &str); 3] = [
    (Operation::Insert, "inserted"),
    (Operation::Update, "updated"),
    (Operation::Delete, "deleted"),
];

pub(super) struct Summary {
    zone: TimeZone,
    output: BufWriter<Stdout>,
    /// The offset of the current transaction's BEGIN, in the file of its commit.
    start: Option<u64>,
    /// The rows of each table, in the order of [`OPERATIONS`].
    counts: BTreeMap<TableName, [usize; 3]>,
    /// The start of its first statement.
    statement: Option<String>,
}

impl Summary {
    pub(super) fn new(zone: TimeZone) -> Self {
        Self {
            zone,
            output: BufWriter::new(io::stdout()),
            start: None,
            counts: BTreeMap::new(),
            statement: None,
        }
    }

    fn write_line(&mut self, last: &Change<'_>) -> Fallible {
        let time = Timestamp::from_second(last.event_info.timestamp.into())?;
        let time = self.zone.to_datetime(time).strftime("%F %T");
        let start = self.start.take().unwrap_or(last.event_info.offset);
        let gtid = last.transaction.gtid.map(|it| format!("  {it}"));
        let of_table = |(table, counts): (TableName, [usize; 3])| {
            let counted = OPERATIONS
                .iter()
                .zip(counts)
                .filter(|(_, count)| *count > 0);
            let counted =
                Vec::from_iter(counted.map(|((_, verb), count)| format!("{count} {verb}")));
            format!("{}: {}", full_name(&table), counted.join(", "))
        };
        let tables = std::mem::take(&mut self.counts).into_iter().map(of_table);
        let parts = Vec::from_iter(self.statement.take().into_iter().chain(tables));
        let line = format!(
            "{time}  {}:{start} to {}{}  {}",
            last.file,
            last.token.at.offset,
            gtid.unwrap_or_default(),
            parts.join("; ")
        );
        Ok(writeln!(self.output, "{}", printable(&line)).map_err(WriteError)?)
    }
}

impl ChangeOutput for Summary {
    fn print(&mut self, stream: &ParallelStream) -> Fallible {
        let change = stream.change();
        match change.body {
            ChangeBody::Begin => self.start = Some(change.token.at.offset),
            ChangeBody::Rows(rows) => {
                let counts = self
                    .counts
                    .entry(rows.layout.table.name.clone())
                    .or_default();
                for ((operation, _), count) in OPERATIONS.iter().zip(counts) {
                    *count += if *operation == rows.operation {
                        rows.count()
                    } else {
                        0
                    };
                }
            }
            ChangeBody::Statement(it) if it.is_ddl() || it.role == StatementRole::Data => {
                let words = Vec::from_iter(it.bare_sql().split_whitespace().take(50)).join(" ");
                (self.statement).get_or_insert_with(|| format!("{words:.100}"));
                if self.start.is_none() {
                    self.write_line(&change)?;
                }
            }
            ChangeBody::Commit(_) => self.write_line(&change)?,
            ChangeBody::Statement(_) | ChangeBody::Snapshot(_) => {}
        }
        Ok(())
    }

    fn flush(&mut self) -> Fallible {
        Ok(self.output.flush().map_err(WriteError)?)
    }

    fn finish(&mut self, read: Fallible) -> Fallible {
        read.and(self.flush())
    }
}
