//! A source's schema history on disk: a journal that grows at its end and is compacted at its start.
//!
//! The first line is `binrelay schema VERSION`. Each further line is `CRC32 JSON`, and says through
//! which position the history is complete. A torn last line is dropped, since what it held is still
//! in the log.

use std::fs;
use std::io;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::disk::{self, DiskFile};
use super::{At, Log, StoreError, control, lock};
use crate::binlog::progress::LogOffset;
use crate::schema::record::{Fact, Record};
use crate::schema::{Schemas, baseline};

const FILE_NAME: &str = "schema.history";
const HEADER: &str = "binrelay schema ";
const VERSION: u32 = 1;
/// How much log without DDL a restart may have to read again.
const UNMARKED_LEN_MAX: u64 = 64 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
struct Frame {
    through: LogOffset,
    records: Vec<Record>,
}

pub struct SchemaJournal {
    path: PathBuf,
    schemas: Schemas,
    /// Never held during I/O.
    unsaved: Mutex<Unsaved>,
    saved: Mutex<Saved>,
}

#[derive(Default)]
struct Unsaved {
    /// Between transactions: how far the history in memory is complete.
    through: LogOffset,
    records: Vec<Record>,
    /// Files to remove once the records are saved.
    requests: Vec<PathBuf>,
}

#[derive(Default)]
struct Saved {
    through: LogOffset,
    len: u64,
    /// The length after the last compaction.
    compact_len: u64,
    /// The first file at that time.
    compact_from: u64,
}

impl SchemaJournal {
    /// Loads the history. The caller must then show it the log from [`SchemaJournal::through`] on.
    pub fn open(log: &Log) -> Result<Self, StoreError> {
        let path = log.folder().join(FILE_NAME);
        let (mut stored, mut len) = read(&path)?;
        let first_file = log.files().first().map(|file| file.number);
        if len > 0 && first_file.is_none_or(|first| stored.through.file < first) {
            tracing::warn!(
                "{} ends before the log begins; starting it again",
                path.display()
            );
            (stored, len) = (Frame::default(), 0);
        }
        let schemas = Schemas::default();
        stored
            .records
            .iter()
            .for_each(|record| schemas.enter(record));
        let through = stored.through;
        Ok(Self {
            path,
            schemas,
            unsaved: Mutex::new(Unsaved {
                through,
                ..Unsaved::default()
            }),
            saved: Mutex::new(Saved {
                through,
                len,
                ..Saved::default()
            }),
        })
    }

    /// The saved history of the source in `folder`. Changes nothing, so a relay may be running.
    pub fn inspect(folder: &Path) -> Result<Schemas, StoreError> {
        let (stored, _) = read(&folder.join(FILE_NAME))?;
        let schemas = Schemas::default();
        stored
            .records
            .iter()
            .for_each(|record| schemas.enter(record));
        Ok(schemas)
    }

    /// The number of the newest log file of that name, likewise.
    pub fn file_number(folder: &Path, name: &str) -> Result<Option<u64>, StoreError> {
        let files = Log::load(folder)?.files();
        Ok(files
            .iter()
            .rfind(|file| file.name == name)
            .map(|file| file.number))
    }

    pub fn schemas(&self) -> &Schemas {
        &self.schemas
    }

    pub fn through(&self) -> LogOffset {
        lock(&self.unsaved).through
    }

    /// Queues `records`, which the history in memory has taken in and which complete it to `through`.
    pub fn advance(&self, through: LogOffset, records: &mut Vec<Record>) {
        let mut unsaved = lock(&self.unsaved);
        unsaved.through = through;
        unsaved.records.append(records);
    }

    pub fn remove_when_saved(&self, requests: &mut Vec<PathBuf>) {
        lock(&self.unsaved).requests.append(requests);
    }

    /// Saves what lies before `synced`, the log's durable end.
    pub fn save(&self, synced: LogOffset) -> Result<(), StoreError> {
        let mut saved = lock(&self.saved);
        let unsaved = lock(&self.unsaved);
        let through = unsaved.through.min(synced).max(saved.through);
        // The source's answers hold from a position; a statement lies behind its position.
        let is_durable = |record: &&Record| {
            record.at < through
                || (record.at == through && !matches!(record.fact, Fact::Statement { .. }))
        };
        let records: Vec<_> = unsaved
            .records
            .iter()
            .take_while(is_durable)
            .cloned()
            .collect();
        let answered = if records.len() == unsaved.records.len() {
            unsaved.requests.len()
        } else {
            0
        };
        drop(unsaved);

        let count = records.len();
        let is_far = through.file > saved.through.file
            || through.offset - saved.through.offset > UNMARKED_LEN_MAX;
        if count > 0 || is_far {
            self.append(&mut saved, &Frame { through, records })?;
        }
        let mut unsaved = lock(&self.unsaved);
        unsaved.records.drain(..count);
        let requests: Vec<_> = unsaved.requests.drain(..answered).collect();
        drop(unsaved);
        requests
            .iter()
            .for_each(|request| _ = fs::remove_file(request));
        Ok(())
    }

    /// Replaces what precedes the log's first file with a baseline. It waits for the journal to
    /// double, which keeps the total work linear.
    pub fn compact(&self, first_file: u64) -> Result<(), StoreError> {
        let mut saved = lock(&self.saved);
        let start = LogOffset {
            file: first_file,
            offset: 0,
        };
        if first_file <= saved.compact_from.max(1)
            || start > saved.through
            || saved.len < 2 * saved.compact_len
        {
            return Ok(());
        }
        let (stored, _) = read(&self.path)?;
        self.rewrite(
            &mut saved,
            &Frame {
                records: baseline::compacted(stored.records, start),
                ..stored
            },
        )?;
        (saved.compact_len, saved.compact_from) = (saved.len, first_file);
        self.schemas.forget_before(start);
        Ok(())
    }

    fn append(&self, saved: &mut Saved, frame: &Frame) -> Result<(), StoreError> {
        if saved.len == 0 {
            return self.rewrite(saved, frame);
        }
        let line = line(frame).at(&self.path)?;
        let file = DiskFile::open(&self.path)?;
        file.set_len(saved.len)?;
        file.write_at(line.as_bytes(), saved.len)?;
        file.sync()?;
        // A rewrite may have put the file in place and then failed to make that durable.
        disk::sync_parent(&self.path)?;
        (saved.through, saved.len) = (frame.through, saved.len + line.len() as u64);
        Ok(())
    }

    fn rewrite(&self, saved: &mut Saved, frame: &Frame) -> Result<(), StoreError> {
        let text = format!("{HEADER}{VERSION}\n{}", line(frame).at(&self.path)?);
        let outcome = control::replace(&self.path, text.as_bytes());
        // It can fail after the new file is in place, and then the old length must not be used.
        if outcome.is_ok() || fs::read(&self.path).is_ok_and(|found| found == text.as_bytes()) {
            (saved.through, saved.len) = (frame.through, text.len() as u64);
            return Ok(());
        }
        outcome
    }
}

fn line(frame: &Frame) -> io::Result<String> {
    let json = serde_json::to_string(frame)?;
    Ok(format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes())))
}

/// All frames as one, and the length that they take.
fn read(path: &Path) -> Result<(Frame, u64), StoreError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((Frame::default(), 0)),
        outcome => outcome.at(path)?,
    };
    let damaged = |cause: String| StoreError::DamagedHistory {
        path: path.to_owned(),
        cause,
    };
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n').peekable();
    let header = lines.next().unwrap_or_default();
    let version = str::from_utf8(header)
        .ok()
        .and_then(|text| text.strip_prefix(HEADER)?.trim().parse().ok());
    match version {
        None => return Err(damaged("it does not start as a schema history does".into())),
        Some(found) if found > VERSION => {
            return Err(StoreError::NewerFormat {
                path: path.to_owned(),
                found,
                known: VERSION,
            });
        }
        Some(_) => {}
    }
    let (mut all, mut len) = (Frame::default(), header.len());
    while let Some(line) = lines.next() {
        let Some(json) = verified(line) else {
            // The first frame is never appended, so it is never torn.
            if lines.peek().is_none() && len > header.len() {
                break;
            }
            return Err(damaged(format!(
                "the checksum at byte {len} does not match"
            )));
        };
        let frame: Frame =
            serde_json::from_slice(json).map_err(|error| damaged(error.to_string()))?;
        all.through = frame.through;
        all.records.extend(frame.records);
        len += line.len();
    }
    Ok((all, len as u64))
}

fn verified(line: &[u8]) -> Option<&[u8]> {
    let (checksum, json) = line.strip_suffix(b"\n")?.split_at_checked(9)?;
    (checksum == format!("{:08x} ", crc32fast::hash(json)).as_bytes()).then_some(json)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::binlog::session::Session;
    use crate::schema::record::Text;

    fn at(offset: u64) -> LogOffset {
        LogOffset { file: 1, offset }
    }

    fn create(offset: u64) -> Record {
        let text = Text::Utf8(format!("create table t{offset} (a int)"));
        let fact = Fact::Statement {
            file: "f.1".into(),
            database: "d".into(),
            text,
            session: Session::default(),
        };
        Record {
            at: at(offset),
            fact,
        }
    }

    #[test]
    fn nothing_is_saved_beyond_the_synced_end_and_only_a_last_line_may_be_torn() {
        let folder = tempfile::tempdir().unwrap();
        let journal = SchemaJournal::open(&Log::load(folder.path()).unwrap()).unwrap();
        let stored = || -> Result<(u64, usize), StoreError> {
            let tables = SchemaJournal::inspect(folder.path())?.names_at(at(99));
            Ok((read(&journal.path)?.0.through.offset, tables.len()))
        };
        journal.advance(at(30), &mut vec![create(10), create(20)]);
        journal.save(at(20)).unwrap();
        assert_eq!(stored().unwrap(), (20, 1));
        let first_len = fs::read(&journal.path).unwrap().len();
        journal.save(at(40)).unwrap();
        assert_eq!(stored().unwrap(), (30, 2));

        let mut bytes = fs::read(&journal.path).unwrap();
        for len in first_len..bytes.len() {
            fs::write(&journal.path, &bytes[..len]).unwrap();
            assert_eq!(stored().unwrap(), (20, 1));
        }
        bytes[first_len - 5] ^= 1;
        fs::write(&journal.path, &bytes).unwrap();
        assert!(stored().unwrap_err().to_string().contains("checksum"));
    }
}
