//! Handles rows that a target refuses: they stop the sink or go to a dead-letter file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use binlog::rows::{Cell, Operation, RowImage};
use binlog::table::TableName;
use cdc::change::format::plain;
use cdc::change::layout::{LayoutColumn, TableLayout};
use cdc::change::{Change, Rows};
use jiff::tz::TimeZone;

use super::mapping::MappedColumn;
use crate::reporter::Reporter;
use crate::{SinkError, full_name};

/// How much of a key and of a target's message is logged. The dead-letter file has them in full.
const QUOTED_KEY_CHARS_MAX: usize = 200;
const QUOTED_MESSAGE_CHARS_MAX: usize = 1000;

/// The `on_refused_row` setting.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum OnRefusedRow {
    #[default]
    Stop,
    DeadLetter(PathBuf),
}

/// Describes a row in case it is refused. It outlives the change, since the target responds later.
#[derive(Debug, Clone)]
pub struct RowInfo {
    /// `database.table`.
    table: String,
    file: String,
    offset: u64,
    /// The row's index in its event.
    row: u32,
    /// A JSON object, or empty for a table without a key.
    key: Vec<u8>,
    /// The remaining fields of the row's dead letter. Empty if there is no dead-letter file.
    details: Vec<u8>,
}

impl RowInfo {
    /// For a change that has affected rows of `table` without naming them.
    pub(crate) fn of_change(change: &Change<'_>, table: &TableName) -> Self {
        Self {
            table: full_name(table),
            file: change.file.to_owned(),
            offset: change.event_info.offset,
            row: 0,
            key: Vec::new(),
            details: Vec::new(),
        }
    }

    /// Its size in memory, which counts towards the size of a batch.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.table.len() + self.file.len() + self.key.len() + self.details.len()
    }

    /// For example, `binlog.000007, offset 1234`.
    pub fn place(&self) -> String {
        format!("{}, offset {}", self.file, self.offset)
    }

    /// For example, `the row of shop.orders with the key {"id":7}`.
    pub fn subject(&self) -> String {
        let (table, key) = (&self.table, String::from_utf8_lossy(&self.key));
        match key.is_empty() {
            true => format!("row {} of an event of {table}", self.row + 1),
            false => format!("the row of {table} with the key {key:.QUOTED_KEY_CHARS_MAX$}"),
        }
    }

    fn line(&self, message: &str) -> Vec<u8> {
        let mut line = b"{\"table\":".to_vec();
        plain::put_string(&mut line, &self.table);
        line.extend_from_slice(b",\"key\":");
        line.extend_from_slice(if self.key.is_empty() {
            b"null"
        } else {
            &self.key
        });
        line.extend_from_slice(b",\"position\":");
        plain::put_string(&mut line, &format!("{}:{}", self.file, self.offset));
        _ = write!(line, ",\"row\":{},\"message\":", self.row);
        plain::put_string(&mut line, message);
        line.extend_from_slice(&self.details);
        line.extend_from_slice(b"}\n");
        line
    }
}

/// Applies [`OnRefusedRow`] to refused rows, and writes the dead-letter file.
pub struct DeadLetters {
    policy: OnRefusedRow,
    time_zone: TimeZone,
    reporter: Rc<Reporter>,
    /// The file is open only while it has unsynced lines, so that it can be rotated at any time.
    unsynced: Option<File>,
}

impl DeadLetters {
    pub(crate) fn new(policy: OnRefusedRow, time_zone: TimeZone, reporter: Rc<Reporter>) -> Self {
        Self {
            policy,
            time_zone,
            reporter,
            unsynced: None,
        }
    }

    /// Whether refused rows go to a file instead of stopping the sink.
    pub fn is_enabled(&self) -> bool {
        self.policy != OnRefusedRow::Stop
    }

    /// Describes one row of `change`, whose plan has `key`. If dead letters are enabled, this
    /// copies the whole row.
    pub fn info(
        &self,
        change: &Change<'_>,
        rows: Rows<'_>,
        row: usize,
        key: &[MappedColumn],
    ) -> RowInfo {
        let (layout, (before, after)) = (rows.layout, rows.images(row));
        let mut info = RowInfo {
            row: rows.token_at(row).row,
            ..RowInfo::of_change(change, &layout.table.name)
        };
        if !key.is_empty() {
            let cells = (key.iter()).map(|it| (&it.field, it.field.latest(before, after)));
            self.put_object(&mut info.key, layout, cells);
        }
        if self.is_enabled() {
            let out = &mut info.details;
            if let Some(gtid) = &change.transaction.gtid {
                out.extend_from_slice(b",\"gtid\":");
                plain::put_string(out, &gtid.to_string());
            }
            _ = write!(out, ",\"type\":\"{}\"", rows.event_type().name());
            let mut put_image = |name: &str, image: RowImage<'_>| {
                _ = write!(out, ",\"{name}\":");
                let cells = layout.fields.iter().map(|it| (it, image.cell(it.index)));
                self.put_object(out, layout, cells);
            };
            if rows.operation != Operation::Insert {
                put_image("before", before);
            }
            if rows.operation != Operation::Delete {
                put_image("after", after);
            }
        }
        info
    }

    fn put_object<'a>(
        &self,
        out: &mut Vec<u8>,
        layout: &TableLayout,
        cells: impl Iterator<Item = (&'a LayoutColumn, Cell<'a>)>,
    ) {
        out.push(b'{');
        for (index, (field, cell)) in cells.filter(|it| it.1.is_known()).enumerate() {
            let column = layout.column(field);
            if index > 0 {
                out.push(b',');
            }
            plain::put_string(out, &column.name);
            out.push(b':');
            let Cell::Bytes(bytes) = cell else {
                out.extend_from_slice(b"null");
                continue;
            };
            let start = out.len();
            let written = (field.codec.decode(bytes))
                .and_then(|it| plain::put_json(out, it, &column.data_type, &self.time_zone));
            if written.is_err() {
                out.truncate(start);
                out.extend_from_slice(b"{\"unreadable\":\"");
                plain::put_base64(out, bytes);
                out.extend_from_slice(b"\"}");
            }
        }
        out.push(b'}');
    }

    /// Handles a row that the target refused with `message`. `Ok` means that the row is in the
    /// dead-letter file and counted, and that the sink continues without it.
    pub(crate) fn refuse(&mut self, info: &RowInfo, message: &str) -> Result<(), SinkError> {
        let (place, subject) = (info.place(), info.subject());
        let quoted = format!("{message:.QUOTED_MESSAGE_CHARS_MAX$}");
        let OnRefusedRow::DeadLetter(path) = &self.policy else {
            return Err(SinkError::Fatal(format!(
                "{place}: {subject} was refused: {quoted}; fix the target or the mapping, or set \
                 on_refused_row = \"dead-letter\", then run `binrelay reload`"
            )));
        };
        let file = self.unsynced.take().map_or_else(|| open(path), Ok);
        let mut file = file.map_err(|error| unwritable(path, &error))?;
        (file.write_all(&info.line(message))).map_err(|error| unwritable(path, &error))?;
        self.unsynced = Some(file);
        let path = path.display();
        let what = format!("{subject} at {place}, which is now in {path}: {quoted}");
        self.reporter.dead_lettered(&what);
        Ok(())
    }

    /// Makes the dead letters durable. Call it before the cursor can pass their rows: before a
    /// batch is reported as confirmed, or before its position is committed. It is free if there are
    /// none.
    pub(crate) fn sync(&mut self) -> Result<(), SinkError> {
        let (Some(file), OnRefusedRow::DeadLetter(path)) = (self.unsynced.take(), &self.policy)
        else {
            return Ok(());
        };
        let directory = path.parent().filter(|it| !it.as_os_str().is_empty());
        (file.sync_data())
            .and_then(|()| File::open(directory.unwrap_or(Path::new(".")))?.sync_all())
            .map_err(|error| unwritable(path, &error))
    }
}

/// Opens the file for appending. Ends any line that a crash left incomplete.
fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    let mut file = (options.read(true).append(true).create(true).mode(0o600)).open(path)?;
    let mut last = [b'\n'];
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    if last != [b'\n'] {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

/// The error is transient, so that the batch is sent again and the dead letter is not lost.
fn unwritable(path: &Path, error: &io::Error) -> SinkError {
    SinkError::Transient(format!(
        "cannot write the dead-letter file {}: {error}; check its directory, permissions and \
         disk",
        path.display()
    ))
}
