//! Collects the SQL of an undo, and prints it once the whole range is known to be reversible.

use std::error::Error;
use std::io::{self, Write};
use std::rc::Rc;

use binlog::table::{TableName, full_name};
use cdc::change::layout::LayoutCache;
use cdc::change::parallel::ParallelStream;
use cdc::change::statement::{CanalEventType, StatementChange, StatementRole};
use cdc::change::{Change, ChangeBody, Rows};
use jiff::Timestamp;
use sinks::sql::undo::{SESSION, UndoTable};

use super::hazards::Hazards;
use super::range::{Place, UndoRange};
use super::reversed::ReversedText;
use crate::cli::logging::printable;
use crate::cli::tail::{ChangeOutput, End, Fallible, WriteError};
use crate::cli::units;

pub(super) struct UndoScript {
    range: UndoRange,
    is_in_transaction: bool,
    tables: LayoutCache<Rc<UndoTable>>,
    text: ReversedText,
    /// `None` until the first change.
    hazards: Option<Hazards>,
    /// The setting for the newest row.
    checks_foreign_keys: Option<bool>,
    rows: u64,
    transactions: u64,
}

impl UndoScript {
    pub(super) fn new(range: UndoRange) -> Fallible<Self> {
        Ok(Self {
            range,
            is_in_transaction: false,
            tables: LayoutCache::default(),
            text: ReversedText::new().map_err(temporary_file_error)?,
            hazards: None,
            checks_foreign_keys: None,
            rows: 0,
            transactions: 0,
        })
    }

    fn add_rows(&mut self, change: &Change<'_>, rows: Rows<'_>, table: &UndoTable) -> Fallible {
        let (schema, checks) = (&rows.layout.table, rows.checks_foreign_keys());
        let refusal = |cause: &str| change.stop(format!("{} {cause}", full_name(&schema.name)));
        if schema.columns.first().is_some_and(|it| it.name == "@1") {
            let cause = "has no known column names; use the relay's log with -c, or start the \
                         list of files with the one that creates the table";
            return Err(refusal(cause).into());
        }
        if let Some(earlier) = (self.checks_foreign_keys.replace(checks)).filter(|it| *it != checks)
        {
            self.add_line(&foreign_key_checks(earlier))?;
        }
        for row in 0..rows.count() {
            if !table.is_complete(rows, row) {
                let cause = "was logged with a partial row image, so its old values are not known; \
                             an undo needs binlog_row_image=FULL at the time of the change";
                return Err(refusal(cause).into());
            }
            let piece = self.text.piece().map_err(temporary_file_error)?;
            (table.write(rows, row, piece)).map_err(|cause| refusal(&format!("has a {cause}")))?;
        }
        self.rows += rows.count() as u64;
        Ok(())
    }

    fn add_line(&mut self, line: &str) -> Fallible {
        let piece = self.text.piece().map_err(temporary_file_error)?;
        Ok(writeln!(piece, "{}", printable(line))?)
    }

    fn add_commit(&mut self, change: &Change<'_>) -> Fallible {
        self.transactions += 1;
        let time = Timestamp::from_second(change.event_info.timestamp.into())?;
        let gtid = (change.transaction.gtid).map_or(String::new(), |it| format!(" {it}"));
        let (file, end) = (change.file, change.token.at.offset);
        self.add_line(&format!(
            "-- The transaction{gtid} of {time}, which ends at {file}:{end}"
        ))
    }

    fn write(&mut self, warnings: &[String]) -> Fallible {
        let mut out = io::stdout().lock();
        let mut put = |text: &[u8]| out.write_all(text).map_err(WriteError);
        let (rows, transactions) = (
            units::counted(self.rows, "row change"),
            units::counted(self.transactions, "transaction"),
        );
        put(format!("-- Takes back {rows} of {transactions}. Triggers will fire.\n").as_bytes())?;
        for warning in warnings {
            tracing::warn!("{warning}");
            put(format!("-- Warning: {}\n", printable(warning)).as_bytes())?;
        }
        let checks = foreign_key_checks(self.checks_foreign_keys.unwrap_or(true));
        put(format!("{SESSION}{checks}\nSTART TRANSACTION;\n").as_bytes())?;
        for block in self.text.blocks().map_err(temporary_file_error)? {
            put(&block.map_err(temporary_file_error)?)?;
        }
        Ok(put(b"COMMIT;\n")?)
    }
}

impl ChangeOutput for UndoScript {
    fn print(&mut self, stream: &ParallelStream) -> Fallible {
        let change = stream.change();
        if !self.is_in_transaction {
            self.range.enter(stream);
        }
        let hazards =
            (self.hazards).get_or_insert_with(|| Hazards::new(stream.current().schemas()));
        match (change.body, self.range.place) {
            (ChangeBody::Begin, _) => self.is_in_transaction = true,
            (ChangeBody::Commit(_), place) => {
                self.is_in_transaction = false;
                if place == Place::Inside {
                    self.add_commit(&change)?;
                }
            }
            (_, Place::Before) | (ChangeBody::Snapshot(_), _) => {}
            (ChangeBody::Rows(rows), place) => {
                let new = || Rc::new(UndoTable::new(rows.layout));
                let (table, schema) = (
                    self.tables.get_or_insert_with(rows.layout, new),
                    &rows.layout.table,
                );
                if place == Place::Later {
                    hazards.add_later(&change, rows, table);
                } else if schema.is_sequence() {
                    let cause =
                        format_args!("the sequence {} is not set back", full_name(&schema.name));
                    hazards.warn("sequence", &schema.name, &change, cause);
                } else {
                    let table = Rc::clone(table);
                    hazards.add_undone(&change, rows, &table);
                    self.add_rows(&change, rows, &table)?;
                }
            }
            (ChangeBody::Statement(it), _) if !it.is_ddl() && it.role != StatementRole::Data => {}
            (ChangeBody::Statement(it), Place::Later) => hazards.add_later_statement(&change, it),
            (ChangeBody::Statement(it), Place::Inside) => {
                check_reversible(it).map_err(|cause| change.stop(cause))?;
                let cause = format_args!(
                    "statements such as `{:.100}` are not taken back",
                    it.bare_sql()
                );
                hazards.warn("other", &TableName::default(), &change, cause);
            }
        }
        Ok(())
    }

    fn bounds(&mut self) -> &mut [End] {
        &mut self.range.bounds
    }

    fn finish(&mut self, read: Fallible) -> Fallible {
        let mut warnings = Vec::from_iter(self.hazards.iter().flat_map(Hazards::warnings));
        match read {
            Err(error) if self.range.has_ended() => {
                warnings.push(format!("not all later changes could be checked: {error}"));
            }
            read => read?,
        }
        if self.rows == 0 {
            let remedy = "`binrelay tail --summary` lists the transactions";
            return Err(
                format!("no row of the chosen tables was changed in that range; {remedy}").into(),
            );
        }
        warnings.extend(self.range.missing_gtids().map(|gtids| {
            format!("the transactions {gtids:.200} are not in the input, or changed none of the chosen tables")
        }));
        self.write(&warnings)
    }
}

/// Fails for a statement that changes tables.
fn check_reversible(statement: &StatementChange) -> Result<(), String> {
    let what = match statement.role {
        StatementRole::Data => "a change that was logged as a statement",
        StatementRole::Other if statement.event_type != CanalEventType::Truncate => return Ok(()),
        _ => "DDL",
    };
    Err(format!(
        "the range has {what}, which logs no rows and so cannot be taken back: `{:.200}`; choose a \
         range without it, or leave out its tables with --include or --exclude",
        statement.bare_sql()
    ))
}

fn foreign_key_checks(checks: bool) -> String {
    format!("SET foreign_key_checks={};", u8::from(checks))
}

fn temporary_file_error(error: io::Error) -> Box<dyn Error> {
    format!("cannot use a temporary file: {error}; point TMPDIR at a directory with room").into()
}
