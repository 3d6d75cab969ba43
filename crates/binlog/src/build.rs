//! Writes events, such as the artificial ones that a server adds to a dump.

use super::event::{CHECKSUM_LEN, Event, EventType, HEADER_LEN, LENGTH_AT, flag};
use super::table::STATEMENT_END;

/// The header fields that all new events share. Each writing method replaces the contents of `out`.
#[derive(Debug, Clone, Copy)]
pub struct EventHeader {
    /// Seconds since 1970.
    pub timestamp: u32,
    /// The id of the server that the event claims to come from.
    pub server_id: u32,
    /// The offset at which the event ends, or zero.
    pub log_pos: u32,
    /// Whether to append a CRC32.
    pub has_checksum: bool,
}

impl EventHeader {
    /// The header for an event that replaces `event`.
    #[inline]
    pub fn of(event: Event<'_>) -> Self {
        Self {
            timestamp: event.timestamp(),
            server_id: event.server_id(),
            log_pos: event.log_pos(),
            has_checksum: event.has_checksum(),
        }
    }

    /// The header for an event that has no position in a file.
    pub fn without_position(server_id: u32, has_checksum: bool) -> Self {
        Self {
            timestamp: 0,
            server_id,
            log_pos: 0,
            has_checksum,
        }
    }

    /// The same header for an event that ends at `offset`.
    pub fn ending_at(self, offset: u64) -> Self {
        Self {
            log_pos: offset as u32,
            ..self
        }
    }

    /// The length of an event with an empty body.
    pub fn overhead(self) -> usize {
        HEADER_LEN + if self.has_checksum { CHECKSUM_LEN } else { 0 }
    }

    /// Writes an event whose body `write_body` appends.
    pub fn event(
        self,
        out: &mut Vec<u8>,
        kind: EventType,
        flags: u16,
        write_body: impl FnOnce(&mut Vec<u8>),
    ) {
        let mut header = [0; HEADER_LEN];
        header[..4].copy_from_slice(&self.timestamp.to_le_bytes());
        header[4] = kind.0;
        header[5..9].copy_from_slice(&self.server_id.to_le_bytes());
        header[13..17].copy_from_slice(&self.log_pos.to_le_bytes());
        header[17..].copy_from_slice(&flags.to_le_bytes());
        out.clear();
        out.extend_from_slice(&header);
        write_body(out);
        finish_event(out, self.has_checksum);
    }

    /// Writes an artificial ROTATE, which only tells the reader the stream's position.
    pub fn fake_rotate(self, out: &mut Vec<u8>, file: &str, offset: u64) {
        self.event(out, EventType::ROTATE, flag::ARTIFICIAL, |body| {
            body.extend_from_slice(&offset.to_le_bytes());
            body.extend_from_slice(file.as_bytes());
        });
    }

    /// Writes a heartbeat that names `file`.
    pub fn heartbeat(self, out: &mut Vec<u8>, file: &str) {
        self.event(out, EventType::HEARTBEAT, 0, |body| {
            body.extend_from_slice(file.as_bytes())
        });
    }

    /// Writes a QUERY event without status variables. A replica does not switch to `database`.
    pub fn query(self, out: &mut Vec<u8>, database: &[u8], text: &[u8]) {
        self.event(out, EventType::QUERY, flag::SUPPRESS_USE, |body| {
            body.extend_from_slice(&[0; 8]); // thread id, execution time
            body.push(database.len() as u8);
            body.extend_from_slice(&[0; 4]); // error code, length of status variables
            body.extend_from_slice(database);
            body.push(0);
            body.extend_from_slice(text);
        });
    }

    /// The length of what [`query`](Self::query) writes for an empty database name.
    pub fn query_len(self, text: &[u8]) -> usize {
        self.overhead() + 14 + text.len()
    }

    /// Writes the XID event that commits a transaction.
    pub fn xid(self, out: &mut Vec<u8>, xid: u64) {
        self.event(out, EventType::XID, 0, |body| {
            body.extend_from_slice(&xid.to_le_bytes())
        });
    }

    /// Writes an ignorable event of `len` bytes, or of [`overhead`](Self::overhead) bytes if that
    /// is more.
    pub fn padding(self, out: &mut Vec<u8>, len: usize) {
        let body_len = len.saturating_sub(self.overhead());
        self.event(out, EventType::IGNORABLE, flag::IGNORABLE, |body| {
            body.resize(HEADER_LEN + body_len, 0);
        });
    }

    /// Writes the placeholder rows event with which servers end a statement that has no rows left.
    pub fn statement_end(self, out: &mut Vec<u8>, like: EventType, table_id_len: usize) {
        let kind = if like.is_rows_v2() {
            EventType::WRITE_ROWS
        } else {
            EventType::WRITE_ROWS_V1
        };
        self.event(out, kind, 0, |body| {
            body.extend_from_slice(&[0xff; 6][..table_id_len]);
            body.extend_from_slice(&STATEMENT_END.to_le_bytes());
            if like.is_rows_v2() {
                body.extend_from_slice(&2u16.to_le_bytes());
            }
            body.extend_from_slice(&[1, 1]); // MySQL refuses zero columns
        });
    }
}

/// Completes an event that has its header and body: sets the length and appends the checksum.
pub fn finish_event(event: &mut Vec<u8>, has_checksum: bool) {
    let len = event.len() + if has_checksum { CHECKSUM_LEN } else { 0 };
    event[LENGTH_AT..LENGTH_AT + 4].copy_from_slice(&(len as u32).to_le_bytes());
    if has_checksum {
        let checksum = crc32fast::hash(event);
        event.extend_from_slice(&checksum.to_le_bytes());
    }
}
