//! The format description event, which opens each file and says how to read the rest.

use super::DecodeError;
use super::build;
use super::event::{CHECKSUM_LEN, Event, EventType, FLAGS_AT, HEADER_LEN, LOG_POS_AT, flag};
use super::reader::ByteReader;

const VERSION_LEN: usize = 50;
const CREATED_AT: usize = HEADER_LEN + 2 + VERSION_LEN;

/// The two families of servers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    /// MySQL and its close forks, such as Percona Server.
    MySql,
    /// MariaDB.
    MariaDb,
}

/// A server's version, as far as behaviour depends on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServerVersion {
    /// The server's family.
    pub flavor: Flavor,
    /// `8.0.33` is 80033.
    pub number: u32,
}

impl ServerVersion {
    /// Reads a version such as `8.0.33-log`. Missing numbers are zero.
    pub fn parse(text: &str) -> Self {
        let flavor = if text.contains("MariaDB") {
            Flavor::MariaDb
        } else {
            Flavor::MySql
        };
        let text = match flavor {
            // MariaDB 10 puts this prefix in its handshake for old replicas.
            Flavor::MariaDb => text.strip_prefix("5.5.5-").unwrap_or(text),
            Flavor::MySql => text,
        };
        let mut parts = text.split(|c: char| !c.is_ascii_digit());
        let mut next = || u32::from(parts.next().and_then(|n| n.parse::<u8>().ok()).unwrap_or(0));
        Self {
            flavor,
            number: next() * 10_000 + next().min(99) * 100 + next().min(99),
        }
    }

    /// Whether the flavor is MariaDB.
    #[inline]
    pub fn is_mariadb(self) -> bool {
        self.flavor == Flavor::MariaDb
    }

    fn knows_checksums(self) -> bool {
        self.number >= if self.is_mariadb() { 50_300 } else { 50_601 }
    }
}

/// A parsed FORMAT_DESCRIPTION event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FormatDescription {
    /// The version of the server that wrote the file.
    pub version: ServerVersion,
    /// Whether the file's events end with a CRC32.
    pub has_checksums: bool,
    /// The event as a source sends it: with the in-use flag cleared.
    event: Vec<u8>,
    post_header_lens: Vec<u8>,
}

impl FormatDescription {
    /// Reads a whole format description event and verifies its checksum.
    pub fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        let view = Event::whole(bytes, false)?;
        if view.kind() != EventType::FORMAT_DESCRIPTION {
            return Err(DecodeError::Invalid(
                "the file does not start with a format description",
            ));
        }
        let mut body = ByteReader::new(view.body());
        if body.u16()? != 4 {
            return Err(DecodeError::Invalid("only binlog version 4 is supported"));
        }
        let version = ByteReader::new(body.take(VERSION_LEN)?).until_nul();
        let version = ServerVersion::parse(&String::from_utf8_lossy(version));
        let _created = body.u32()?;
        if usize::from(body.u8()?) != HEADER_LEN {
            return Err(DecodeError::Invalid(
                "the format description has an unknown header length",
            ));
        }
        let mut post_header_lens = body.rest();
        let mut has_checksums = false;
        if version.knows_checksums() {
            let (lens, [algorithm, ..]) = post_header_lens
                .split_last_chunk::<{ 1 + CHECKSUM_LEN }>()
                .ok_or(DecodeError::Truncated)?;
            post_header_lens = lens;
            has_checksums = match algorithm {
                0 | 255 => false,
                1 => true,
                _ => return Err(DecodeError::Invalid("the checksum algorithm is unknown")),
            };
        }
        let mut event = bytes.to_vec();
        event[FLAGS_AT] &= !(flag::IN_USE as u8);
        Event::whole(&event, has_checksums)?.verify_checksum()?;
        Ok(Self {
            version,
            has_checksums,
            event,
            post_header_lens: post_header_lens.to_vec(),
        })
    }

    /// The event itself, with the in-use flag cleared.
    pub fn event(&self) -> Event<'_> {
        Event::scanned(&self.event, self.has_checksums)
    }

    /// The length of the fixed part at the start of the body of events of this type.
    #[inline]
    pub fn post_header_len(&self, kind: EventType) -> usize {
        let index = usize::from(kind.0).wrapping_sub(1);
        self.post_header_lens
            .get(index)
            .copied()
            .unwrap_or(0)
            .into()
    }

    /// The size of a table id: six bytes, or four in the first 5.1 releases.
    #[inline]
    pub fn table_id_len(&self) -> usize {
        if self.post_header_len(EventType::TABLE_MAP) == 6 {
            4
        } else {
            6
        }
    }

    /// The event as sent to a replica that resumes inside the file. A creation time would tell the
    /// replica that the server has restarted, and it would discard its open transaction.
    pub fn resumed_event(&self, keep_log_pos: bool) -> Vec<u8> {
        let mut event = self.event.clone();
        event[CREATED_AT..CREATED_AT + 4].fill(0);
        if !keep_log_pos {
            event[LOG_POS_AT..LOG_POS_AT + 4].fill(0);
        }
        // This event has a checksum even when the others have none.
        if self.version.knows_checksums() {
            event.truncate(event.len() - CHECKSUM_LEN);
            build::finish_event(&mut event, true);
        }
        event
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_with_their_suffixes() {
        for (text, number, mariadb) in [
            ("8.0.33", 80_033, false),
            ("5.7.20-log", 50_720, false),
            ("5.5.5-10.11.19-MariaDB-0+deb12u1", 101_119, true),
            ("5.5.5-m3", 50_505, false),
            ("", 0, false),
        ] {
            let version = ServerVersion::parse(text);
            assert_eq!(
                (version.number, version.is_mariadb()),
                (number, mariadb),
                "{text}"
            );
        }
    }
}
