//! The request for a binlog stream, and the stream itself.

use binlog::event::{self, EVENT_LEN_MAX, Event, EventType, flag};
use binlog::gtid::GtidSet;
use binlog::reader::ByteReader;
use bytes::{Buf, Bytes, BytesMut};

use super::packet::{self, EVENT_HEAD_LEN, PAYLOAD_LEN_MAX};
use super::reply::{self, ServerError};
use super::{ProtocolError, command};

/// The longest error, heartbeat, fake ROTATE or format description that is accepted.
const CONTROL_LEN_MAX: usize = 1 << 20;
/// Shorter events stay in the input buffer until they are complete, so reads need this much room.
pub const INPUT_ROOM_MIN: usize = 32 << 10;

const SEMI_SYNC_MAGIC: u8 = 0xef;
const SEMI_SYNC_HEADER_LEN: usize = 2;

/// COM_BINLOG_DUMP or COM_BINLOG_DUMP_GTID.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DumpRequest {
    pub flags: u16,
    pub server_id: u32,
    /// Empty for the oldest file.
    pub file: String,
    pub offset: u64,
    /// What a MySQL client already has, if it asks by GTID.
    pub gtids: Option<GtidSet>,
}

impl DumpRequest {
    pub(crate) const NON_BLOCKING: u16 = 1;
    /// To MariaDB: send ANNOTATE_ROWS. To MySQL 8: send the newer heartbeat.
    pub const ANNOTATE_OR_HEARTBEAT_V2: u16 = 2;

    /// Whether the stream ends at the log's end instead of waiting for more.
    pub fn stops_at_end(&self) -> bool {
        self.flags & Self::NON_BLOCKING != 0 || self.server_id == 0
    }

    pub fn parse(payload: &[u8]) -> Result<Self, ProtocolError> {
        let mut reader = ByteReader::new(payload);
        let name = |bytes| String::from_utf8_lossy(ByteReader::new(bytes).until_nul()).into_owned();
        if reader.u8()? == command::BINLOG_DUMP {
            let (offset, flags, server_id) = (reader.u32()?.into(), reader.u16()?, reader.u32()?);
            return Ok(Self {
                flags,
                server_id,
                file: name(reader.rest()),
                offset,
                gtids: None,
            });
        }
        let (flags, server_id, name_len) = (reader.u16()?, reader.u32()?, reader.u32()?);
        let (file, offset) = (name(reader.take(name_len as usize)?), reader.u64()?);
        // Replicas send the set whatever the flags say.
        let set_len = if reader.is_empty() { 0 } else { reader.u32()? };
        let gtids = Some(GtidSet::decode(reader.take(set_len as usize)?)?);
        Ok(Self {
            flags,
            server_id,
            file,
            offset,
            gtids,
        })
    }

    /// The request by file and offset, which every server understands.
    pub fn by_position(flags: u16, server_id: u32, file: &str, offset: u32) -> Vec<u8> {
        [
            &[command::BINLOG_DUMP][..],
            &offset.to_le_bytes(),
            &flags.to_le_bytes(),
            &server_id.to_le_bytes(),
            file.as_bytes(),
        ]
        .concat()
    }
}

/// One item of a binlog stream.
#[derive(Debug, PartialEq, Eq)]
pub enum DumpItem {
    /// Whole events, exactly as in the file.
    Events(Bytes),
    /// An artificial ROTATE: the stream continues in this file.
    File(String),
    /// A format description: the file's own at its start, or a copy when resuming.
    Format(Vec<u8>),
    Heartbeat,
    Error(ServerError),
    End,
}

/// Turns a dump's packets back into the file's bytes. An event is held once, however large.
#[derive(Default)]
pub struct DumpDecoder {
    large: Option<LargeEvent>,
    /// Whether semi-sync was requested, and the first packet has yet to show if the server has it.
    may_be_semi_sync: bool,
    /// The length of the semi-sync header before each event: none, or a magic byte and a flag.
    header_len: usize,
    wants_ack: bool,
}

/// The reply by which a semi-synchronous replica acknowledges everything before a position.
pub fn semi_sync_ack(file: &str, offset: u64) -> Vec<u8> {
    [
        &[SEMI_SYNC_MAGIC][..],
        &offset.to_le_bytes(),
        file.as_bytes(),
    ]
    .concat()
}

/// An event that is assembled outside the input buffer.
struct LargeEvent {
    bytes: Vec<u8>,
    left_in_event: usize,
    left_in_packet: usize,
    continues: bool,
}

enum NextPacket {
    Incomplete,
    Control,
    /// It holds or begins an event of the file, of this length.
    Event(usize),
}

impl DumpDecoder {
    pub fn new(requests_semi_sync: bool) -> Self {
        Self {
            may_be_semi_sync: requests_semi_sync,
            ..Self::default()
        }
    }

    /// Whether the server has asked to acknowledge an event that was returned since the last call.
    pub fn take_ack_request(&mut self) -> bool {
        self.large.is_none() && std::mem::take(&mut self.wants_ack)
    }

    /// Consumes from `input` up to the next item; `None` if more input is needed. Events share
    /// its memory.
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Option<DumpItem>, ProtocolError> {
        if self.may_be_semi_sync {
            // The first event is a fake ROTATE, whose timestamp is zero.
            let Some(start) = input.get(packet::HEADER_LEN..EVENT_HEAD_LEN + 1) else {
                return Ok(None);
            };
            self.header_len = usize::from(start == [0, SEMI_SYNC_MAGIC]) * SEMI_SYNC_HEADER_LEN;
            self.may_be_semi_sync = false;
        }
        let header_len = self.header_len;
        while self.large.is_none() {
            if let Some(events) = self.strip_headers_in_place(input) {
                return Ok(Some(DumpItem::Events(events)));
            }
            match next_packet(input, header_len)? {
                NextPacket::Incomplete | NextPacket::Event(..INPUT_ROOM_MIN) => return Ok(None),
                NextPacket::Control => {
                    let Some(payload) = packet::take(input, &mut 0, CONTROL_LEN_MAX)? else {
                        return Ok(None);
                    };
                    if let Some(item) = control_item(&payload, header_len)? {
                        return Ok(Some(item));
                    }
                }
                NextPacket::Event(len) => {
                    self.wants_ack |= header_len > 0 && input[EVENT_HEAD_LEN + 1] == 1;
                    input.advance(EVENT_HEAD_LEN + header_len);
                    self.large = Some(LargeEvent {
                        bytes: Vec::with_capacity(len),
                        left_in_event: len,
                        left_in_packet: len.min(PAYLOAD_LEN_MAX - 1 - header_len),
                        continues: len + 1 + header_len >= PAYLOAD_LEN_MAX,
                    });
                }
            }
        }
        let is_whole = self.large.as_mut().map_or(Ok(false), |it| it.fill(input))?;
        let whole = self.large.take_if(|_| is_whole);
        Ok(whole.map(|event| DumpItem::Events(event.bytes.into())))
    }

    /// Compacts the complete events at the start of `input` by overwriting their packet headers. It
    /// stops before an invalid packet, which is reported after these events have been returned.
    fn strip_headers_in_place(&mut self, input: &mut BytesMut) -> Option<Bytes> {
        let header_len = self.header_len;
        let (bytes, mut consumed, mut unpacked) = (&mut input[..], 0, 0);
        while let Ok(NextPacket::Event(len)) = next_packet(&bytes[consumed..], header_len)
            && len + 1 + header_len < PAYLOAD_LEN_MAX
            && consumed + EVENT_HEAD_LEN + header_len + len <= bytes.len()
        {
            let start = consumed + EVENT_HEAD_LEN + header_len;
            self.wants_ack |= header_len > 0 && bytes[start - 1] == 1;
            consumed = start + len;
            bytes.copy_within(start..consumed, unpacked);
            unpacked += len;
        }
        (unpacked > 0).then(|| {
            let mut events = input.split_to(consumed);
            events.truncate(unpacked);
            events.freeze()
        })
    }
}

#[inline(always)]
fn next_packet(input: &[u8], header_len: usize) -> Result<NextPacket, ProtocolError> {
    let Some((len, _)) = packet::peek(input) else {
        return Ok(NextPacket::Incomplete);
    };
    if len <= event::HEADER_LEN + header_len {
        return Ok(NextPacket::Control);
    }
    let Some((head, event)) = input.split_at_checked(EVENT_HEAD_LEN + header_len) else {
        return Ok(NextPacket::Incomplete);
    };
    let status = head[packet::HEADER_LEN];
    let Some(event_len) = event::stated_len(event) else {
        return Ok(NextPacket::Incomplete);
    };
    if status != 0 || is_control(event) {
        return Ok(NextPacket::Control);
    }
    if event_len > EVENT_LEN_MAX || (event_len + 1 + header_len).min(PAYLOAD_LEN_MAX) != len {
        return Err(wrong_length());
    }
    Ok(NextPacket::Event(event_len))
}

impl LargeEvent {
    /// Returns true once the event is complete.
    fn fill(&mut self, input: &mut BytesMut) -> Result<bool, ProtocolError> {
        loop {
            let len = self.left_in_packet.min(input.len());
            self.bytes.extend_from_slice(&input[..len]);
            input.advance(len);
            self.left_in_packet -= len;
            self.left_in_event -= len;
            if self.left_in_packet > 0 || !self.continues {
                return Ok(self.left_in_packet == 0);
            }
            let Some((len, _)) = packet::peek(input) else {
                return Ok(false);
            };
            if len != self.left_in_event.min(PAYLOAD_LEN_MAX) {
                return Err(wrong_length());
            }
            input.advance(packet::HEADER_LEN);
            (self.left_in_packet, self.continues) = (len, len == PAYLOAD_LEN_MAX);
        }
    }
}

#[cold]
fn wrong_length() -> ProtocolError {
    ProtocolError("an event's length is not that of its packets".into())
}

/// Whether the event whose header starts `bytes` is about the stream, not from the file's body.
#[inline]
fn is_control(bytes: &[u8]) -> bool {
    let artificial = u16::from(bytes[17]) & flag::ARTIFICIAL != 0;
    match EventType(bytes[4]) {
        EventType::FORMAT_DESCRIPTION | EventType::HEARTBEAT | EventType::HEARTBEAT_V2 => true,
        // Before 5.5 only the missing timestamp marks it.
        EventType::ROTATE => artificial || bytes[..4] == [0; 4],
        EventType::MARIADB_GTID_LIST => artificial,
        // A dump that starts in the middle of a file gets a copy, with a `log_pos` of zero.
        EventType::START_ENCRYPTION => bytes[13..17] == [0; 4],
        _ => false,
    }
}

/// Returns `None` for a packet that can be ignored.
fn control_item(payload: &[u8], header_len: usize) -> Result<Option<DumpItem>, ProtocolError> {
    if let Some(error) = ServerError::parse(payload) {
        return Ok(Some(DumpItem::Error(error)));
    }
    if reply::is_eof(payload) {
        return Ok(Some(DumpItem::End));
    }
    let Some(([0, ..], bytes)) = payload.split_at_checked(1 + header_len) else {
        return Err(ProtocolError(
            "a packet of the binlog stream is not an event".into(),
        ));
    };
    let plain = Event::whole(bytes, false)?;
    Ok(Some(match plain.kind() {
        EventType::START_ENCRYPTION => return Ok(None),
        EventType::FORMAT_DESCRIPTION => DumpItem::Format(bytes.to_vec()),
        EventType::ROTATE => {
            // Servers differ on when it has a checksum, so see whether its end is one.
            let checked = Event::whole(bytes, true)
                .ok()
                .filter(|it| it.verify_checksum().is_ok());
            let (_, name) = checked.unwrap_or(plain).rotate_target()?;
            DumpItem::File(String::from_utf8_lossy(name).into_owned())
        }
        _ => DumpItem::Heartbeat,
    }))
}

#[cfg(test)]
mod tests {
    use binlog::build::EventHeader;

    use super::*;

    #[test]
    fn any_split_of_the_stream_gives_the_same_bytes() {
        check_splits(&[0], false);
        // A server without the plugin sends no header.
        check_splits(&[0], true);
        check_splits(&[0, SEMI_SYNC_MAGIC, 0], true);
        check_splits(&[0, SEMI_SYNC_MAGIC, 1], true);
    }

    fn check_splits(prefix: &[u8], requests_semi_sync: bool) {
        let mut random = fastrand::Rng::with_seed(4);
        let header = EventHeader::without_position(1, true);
        let (mut wire, mut file, mut event, mut sequence) = (vec![], vec![], vec![], 0);
        let mut send =
            |event: &[u8]| packet::put(&mut wire, &mut sequence, &[prefix, event].concat());
        header.fake_rotate(&mut event, "binlog.000007", 4);
        send(&event);
        for len in (0..300).map(|_| random.usize(23..3000)).chain([
            INPUT_ROOM_MIN - 1,
            INPUT_ROOM_MIN,
            100_000,
            PAYLOAD_LEN_MAX - prefix.len(),
            23,
        ]) {
            header.padding(&mut event, len);
            send(&event);
            file.extend_from_slice(&event);
            if len % 7 == 0 {
                header.heartbeat(&mut event, "binlog.000007");
                send(&event);
            }
        }
        for piece_max in [9, 5000, 1 << 20] {
            let (mut decoder, mut input) = (DumpDecoder::new(requests_semi_sync), BytesMut::new());
            let (mut received, mut names, mut rest) = (Vec::new(), Vec::new(), &wire[..]);
            while !rest.is_empty() {
                let in_large_event = (100..PAYLOAD_LEN_MAX - 100).contains(&rest.len());
                let len = if in_large_event {
                    rest.len() - 99
                } else {
                    random.usize(1..piece_max)
                };
                input.extend_from_slice(rest.split_off(..len.min(rest.len())).unwrap());
                while let Some(item) = decoder.decode(&mut input).unwrap() {
                    match item {
                        DumpItem::Events(bytes) => {
                            assert_eq!(decoder.take_ack_request(), prefix.ends_with(&[1]));
                            received.extend_from_slice(&bytes);
                        }
                        DumpItem::File(name) => names.push(name),
                        other => assert_eq!(other, DumpItem::Heartbeat),
                    }
                }
            }
            assert!(received == file);
            assert_eq!(names, ["binlog.000007"]);
        }
    }
}
