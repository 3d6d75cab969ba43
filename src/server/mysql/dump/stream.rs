//! The event stream as one client sees it: artificial events, and the client's own position.

use std::sync::Arc;

use binlog::FIRST_EVENT;
use binlog::batch::{Batch, BatchEntry};
use binlog::build::EventHeader;
use binlog::event::{Event, EventType, flag};
use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use binlog::reader::put_packed;
use cdc::filter::rewrite::EventSink;

use crate::server::mysql::packets::PacketBuffer;
use crate::server::spill::SpillReader;

/// Bounds the look-ahead for events that may not fit the buffer anyway.
const LEADING_ROWS_MAX: usize = 64;
/// Keeps an overrun position within 32 bits. Each realignment costs the replica a relay log file.
const OVERRUN_MAX: u64 = 256 << 20;

/// What a dump needs to know about a binlog file.
pub(super) struct FileInfo {
    pub number: u64,
    pub timeline: u32,
    pub name: String,
    pub format: Arc<FormatDescription>,
}

impl FileInfo {
    #[inline]
    pub(super) fn at(&self, offset: u64) -> LogOffset {
        let file = self.number;
        LogOffset { file, offset }
    }
}

/// What a client that resumes inside a transaction already has of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Received {
    Nothing,
    /// A MySQL replica has this many bytes of the filtered transaction.
    Bytes(u64),
    /// Any other client has the events that end at or before this offset.
    UpTo(u64),
    /// The replica's count ends inside an event, so it counted a different stream.
    Mismatch,
}

/// Adds events to a [`PacketBuffer`], except for those that the client has already received.
pub(super) struct EventStream<'a> {
    pub packets: PacketBuffer<'a>,
    pub received: Received,
    /// Whether the file's ROTATE has been sent, and the next file has not begun.
    pub has_rotated: bool,
    server_id: u32,
    /// Whether the client expects a checksum on the next event.
    has_checksums: bool,
    /// The offset that the client was last told, and the count of event bytes at that time.
    announced: (u64, u64),
    /// Set once a replica may have been sent more bytes than the log has. It says whether that is
    /// a MariaDB replica, which also moves up to each event's own position.
    overrun: Option<bool>,
    scratch: Vec<u8>,
}

impl<'a> EventStream<'a> {
    pub(super) fn new(packets: PacketBuffer<'a>, server_id: u32, has_checksums: bool) -> Self {
        Self {
            packets,
            received: Received::Nothing,
            has_rotated: false,
            server_id,
            has_checksums,
            announced: (0, 0),
            overrun: None,
            scratch: Vec::new(),
        }
    }

    fn artificial(&mut self, write: impl FnOnce(EventHeader, &mut Vec<u8>)) {
        let header = EventHeader::without_position(self.server_id, self.has_checksums);
        write(header, &mut self.scratch);
        self.packets.push_event(&self.scratch);
    }

    /// Starts `file` at its first event. `is_resumed` if the client may have some of its
    /// transactions.
    pub(super) fn begin_file(&mut self, file: &FileInfo, is_resumed: bool) {
        let format = file.format.event().bytes();
        match is_resumed {
            true => self.rotate_to(file, FIRST_EVENT, &file.format.resumed_event(true)),
            false => self.rotate_to(file, FIRST_EVENT, format),
        }
        self.announced.0 += format.len() as u64;
    }

    /// Tells the client that the next event is at `offset` of `file`.
    pub(super) fn continue_file(&mut self, file: &FileInfo, offset: u64) {
        self.rotate_to(file, offset, &file.format.resumed_event(false));
    }

    fn rotate_to(&mut self, file: &FileInfo, offset: u64, format_event: &[u8]) {
        self.artificial(|header, out| header.fake_rotate(out, &file.name, offset));
        self.packets.push_event(format_event);
        (self.has_checksums, self.has_rotated) = (file.format.has_checksums, false);
        self.announced = (offset, self.packets.event_bytes);
    }

    /// The position of a replica that adds up event lengths.
    pub(super) fn counted_offset(&self) -> u64 {
        self.announced.0 + (self.packets.event_bytes - self.announced.1)
    }

    /// From now on, heartbeats follow the replica's own position if that is ahead. Only a replica
    /// that resumes by GTID can take that.
    pub(super) fn allow_overrun(&mut self, is_mariadb: bool) {
        self.overrun = Some(is_mariadb);
    }

    /// Whether a replica that has got more bytes than the log has up to `offset` must be told so.
    pub(super) fn needs_realignment(&self, offset: u64) -> bool {
        self.overrun.is_none() || self.counted_offset() > offset + OVERRUN_MAX
    }

    /// Keeps [`EventStream::counted_offset`] from falling behind a MariaDB replica's position.
    #[inline]
    fn count_from(&mut self, end: impl FnOnce() -> u32) {
        if self.overrun == Some(true) {
            self.announced = (
                self.counted_offset().max(end().into()),
                self.packets.event_bytes,
            );
        }
    }

    /// `offset` must not be behind the replica's own position, or the replica stops.
    pub(super) fn heartbeat(&mut self, file: &FileInfo, offset: u64, supports_v2: bool) {
        let offset = self
            .overrun
            .map_or(offset, |_| offset.max(self.counted_offset()));
        // A 5.7 replica stops at a heartbeat between a ROTATE and the next file.
        if self.has_rotated {
            return;
        }
        let v2_body = |body: &mut Vec<u8>| {
            body.push(1);
            put_packed(body, file.name.len() as u64);
            body.extend(file.name.bytes());
            body.extend([2, 9, 0xfe]);
            body.extend(offset.to_le_bytes());
            body.push(0);
        };
        self.artificial(|header, out| {
            let header = header.ending_at(offset);
            match supports_v2 && offset > u32::MAX.into() {
                true => header.event(out, EventType::HEARTBEAT_V2, 0, v2_body),
                false => header.heartbeat(out, &file.name),
            }
        });
        self.announced = (offset, self.packets.event_bytes);
    }

    /// Makes a replica's applier stop and roll back its open transaction.
    pub(super) fn incident(&mut self, message: &str) {
        const LOST_EVENTS: u16 = 1;
        self.artificial(|header, out| {
            header.event(out, EventType::INCIDENT, 0, |body| {
                body.extend(LOST_EVENTS.to_le_bytes());
                body.push(message.len() as u8);
                body.extend(message.bytes());
            });
        });
    }

    /// Tells a MariaDB client that the transactions up to `offset` were skipped.
    pub(super) fn fake_gtid_list(&mut self, offset: u64) {
        // A count of zero, and the padding that servers add.
        let empty_list = |body: &mut Vec<u8>| body.extend([0; 6]);
        let kind = EventType::MARIADB_GTID_LIST;
        self.artificial(|header, out| {
            (header.ending_at(offset)).event(out, kind, flag::ARTIFICIAL, empty_list);
        });
    }

    /// Adds as many of the leading table maps and rows events as fit, unless they start or end a
    /// transaction. Returns their number.
    #[inline]
    pub(super) fn leading_rows(&mut self, batch: &Batch, entries: &[BatchEntry]) -> usize {
        let is_inside = |it: &&BatchEntry| {
            it.table().is_some()
                && !it.txn_flags.starts_transaction()
                && !it.txn_flags.ends_transaction()
        };
        let leading = entries.iter().take(LEADING_ROWS_MAX).take_while(is_inside);
        match leading.count() {
            count @ 1.. if self.received == Received::Nothing => {
                self.packets.push_plain(batch, &entries[..count])
            }
            _ => 0,
        }
    }

    /// Adds an event from a spill file, in place of the one that ends at `end`.
    pub(super) fn spilled(&mut self, event: SpillReader, end: u64) {
        if self.is_new(event.remaining(), end as u32) {
            self.count_from(|| end as u32);
            self.packets.push_spilled(event);
        }
    }

    /// Whether the client has yet to receive an event of `len` bytes that ends at `end`, modulo
    /// 4 GiB. If not, counts the event against [`EventStream::received`].
    #[cold]
    fn is_new(&mut self, len: usize, end: u32) -> bool {
        match self.received {
            Received::Nothing => return true,
            Received::Bytes(count) => {
                self.received = match count.checked_sub(len as u64) {
                    Some(0) => Received::Nothing,
                    Some(left) => Received::Bytes(left),
                    None => Received::Mismatch,
                };
            }
            Received::UpTo(offset) => return end.wrapping_sub(offset as u32).cast_signed() > 0,
            Received::Mismatch => {}
        }
        false
    }
}

impl EventSink for EventStream<'_> {
    #[inline]
    fn original(&mut self, batch: &Batch, entry: &BatchEntry) {
        if self.received == Received::Nothing
            || self.is_new(entry.len(), batch.end_of(entry) as u32)
        {
            self.packets.push_stored(batch, entry);
        }
    }

    #[inline]
    fn originals(&mut self, batch: &Batch, entries: &[BatchEntry]) {
        match self.received {
            Received::Nothing => self.packets.push_small(batch, entries),
            _ => entries.iter().for_each(|entry| self.original(batch, entry)),
        }
    }

    #[inline]
    fn copy(&mut self, event: &[u8]) {
        let end = || Event::whole(event, false).map_or(0, |event| event.log_pos());
        if self.received == Received::Nothing || self.is_new(event.len(), end()) {
            self.count_from(end);
            self.packets.push_event(event);
        }
    }
}
