//! GTIDs and sets of them, MySQL's and MariaDB's, as text and on the wire.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::DecodeError;
use super::reader::ByteReader;

/// A MySQL server's `server_uuid`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    /// Reads 32 hexadecimal digits, with or without dashes.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.replace('-', "");
        (digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
            .then(|| u128::from_str_radix(&digits, 16).ok())?
            .map(|value| Self(value.to_be_bytes()))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, byte) in self.0.iter().enumerate() {
            let dash = if matches!(index, 4 | 6 | 8 | 10) {
                "-"
            } else {
                ""
            };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

/// The name that MySQL 8.3 and later allow between UUID and number, padded with zeros.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag([u8; 32]);

impl Tag {
    /// The tag of an untagged GTID.
    pub const NONE: Self = Self([0; 32]);

    fn new(text: &[u8]) -> Option<Self> {
        let valid = !text.first().is_some_and(u8::is_ascii_digit)
            && text.iter().all(|c| c.is_ascii_alphanumeric() || *c == b'_');
        let mut tag = Self::NONE;
        tag.0
            .get_mut(..text.len())
            .filter(|_| valid)?
            .copy_from_slice(text);
        tag.0.make_ascii_lowercase();
        Some(tag)
    }

    pub(super) fn from_event(text: &[u8]) -> Result<Self, DecodeError> {
        Self::new(text).ok_or(DecodeError::Invalid("a GTID's tag is not a valid name"))
    }

    fn as_str(&self) -> &str {
        str::from_utf8(ByteReader::new(&self.0).until_nul()).unwrap_or_default()
    }
}

/// What issues MySQL's transaction numbers: a server's UUID, and perhaps a tag.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GtidSource {
    /// The server where the transaction originated.
    pub uuid: Uuid,
    /// [`Tag::NONE`] unless the session chose one.
    pub tag: Tag,
}

/// A MariaDB GTID, written `domain-server_id-sequence`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MariaGtid {
    /// The replication domain.
    pub domain: u32,
    /// The server where the transaction originated.
    pub server_id: u32,
    /// The transaction's number in its domain.
    pub sequence: u64,
}

/// The global id of one transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gtid {
    /// A source and a transaction number.
    MySql(GtidSource, u64),
    /// A MariaDB GTID.
    Maria(MariaGtid),
}

/// A set of executed transactions: ranges by source for MySQL, or the latest GTID of each domain
/// for MariaDB. It parses from, and displays as, the servers' text form.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GtidSet {
    /// The ranges are sorted, not empty and not adjacent.
    ranges: BTreeMap<GtidSource, Vec<Range<u64>>>,
    domains: BTreeMap<u32, MariaGtid>,
}

impl GtidSet {
    /// Whether the set has no transactions.
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty() && self.domains.is_empty()
    }

    /// Adds a transaction. A MariaDB GTID replaces the one of its domain.
    #[inline]
    pub fn add(&mut self, gtid: &Gtid) {
        // Nearly every GTID follows the last one of one of a few servers.
        if let Gtid::MySql(source, number) = gtid
            && self.ranges.len() <= 4
            && let Some((_, ranges)) = self.ranges.iter_mut().find(|(it, _)| *it == source)
            && let Some(last) = ranges.last_mut().filter(|it| it.end == *number)
        {
            last.end = number.saturating_add(1);
        } else {
            self.insert(gtid);
        }
    }

    fn insert(&mut self, gtid: &Gtid) {
        match *gtid {
            Gtid::MySql(source, number) => self.add_range(source, number..number.saturating_add(1)),
            Gtid::Maria(gtid) => _ = self.domains.insert(gtid.domain, gtid),
        }
    }

    fn add_range(&mut self, source: GtidSource, new: Range<u64>) {
        if new.is_empty() {
            return;
        }
        let ranges = self.ranges.entry(source).or_default();
        if let Some(last) = ranges.last_mut().filter(|last| last.end == new.start) {
            last.end = new.end;
            return;
        }
        let first = ranges.partition_point(|range| range.end < new.start);
        let after = ranges.partition_point(|range| range.start <= new.end);
        let merged = (ranges[first..after].iter()).fold(new, |all, range| {
            all.start.min(range.start)..all.end.max(range.end)
        });
        ranges.splice(first..after, [merged]);
    }

    /// Adds all of `other`. Of two MariaDB GTIDs in one domain, the higher sequence number wins.
    pub fn add_all(&mut self, other: &Self) {
        for (source, ranges) in &other.ranges {
            ranges
                .iter()
                .for_each(|range| self.add_range(*source, range.clone()));
        }
        for gtid in other.domains().map(Gtid::Maria) {
            if !self.contains(&gtid) {
                self.add(&gtid);
            }
        }
    }

    /// Whether both sets have one of the same MySQL GTIDs.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.ranges.iter().any(|(source, ours)| {
            let theirs = other.ranges.get(source).map_or(&[][..], Vec::as_slice);
            ours.iter().any(|range| {
                let next = theirs.get(theirs.partition_point(|it| it.end <= range.start));
                next.is_some_and(|it| it.start < range.end)
            })
        })
    }

    /// Whether the transaction is in the set, or for MariaDB not after its domain's latest.
    pub fn contains(&self, gtid: &Gtid) -> bool {
        match gtid {
            Gtid::MySql(source, number) => {
                self.covers(source, &(*number..number.saturating_add(1)))
            }
            Gtid::Maria(gtid) => self
                .domains
                .get(&gtid.domain)
                .is_some_and(|last| last.sequence >= gtid.sequence),
        }
    }

    fn covers(&self, source: &GtidSource, wanted: &Range<u64>) -> bool {
        self.ranges.get(source).is_some_and(|ranges| {
            let candidate = ranges.get(ranges.partition_point(|range| range.end < wanted.end));
            candidate.is_some_and(|range| range.start <= wanted.start)
        })
    }

    /// Whether `other` is a subset.
    pub fn contains_all(&self, other: &Self) -> bool {
        (other.ranges.iter()).all(|(source, all)| all.iter().all(|one| self.covers(source, one)))
            && other
                .domains()
                .all(|gtid| self.contains(&Gtid::Maria(gtid)))
    }

    /// MySQL's `GTID_SUBTRACT`. MariaDB's GTIDs are kept.
    pub fn subtract(mut self, other: &Self) -> Self {
        for (source, ranges) in std::mem::take(&mut self.ranges) {
            let holes = other.ranges.get(&source).map_or(&[][..], Vec::as_slice);
            for mut range in ranges {
                let first = holes.partition_point(|hole| hole.end <= range.start);
                for hole in holes[first..]
                    .iter()
                    .take_while(|hole| hole.start < range.end)
                {
                    self.add_range(source, range.start..hole.start);
                    range.start = hole.end;
                }
                self.add_range(source, range);
            }
        }
        self
    }

    /// The latest GTID of each MariaDB domain.
    pub fn domains(&self) -> impl Iterator<Item = MariaGtid> + '_ {
        self.domains.values().copied()
    }

    /// The part that one server is authoritative for: the GTIDs with its UUID, and those of the
    /// MariaDB domains in its `executed` set.
    pub fn originating_at(&self, uuid: Option<Uuid>, executed: &Self) -> Self {
        let mut part = self.clone();
        part.ranges.retain(|source, _| Some(source.uuid) == uuid);
        part.domains
            .retain(|domain, _| executed.domains.contains_key(domain));
        part
    }

    /// Reads MySQL's binary form, with or without tags.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut set = Self::default();
        if bytes.is_empty() {
            return Ok(set);
        }
        let mut reader = ByteReader::new(bytes);
        let first = reader.u64()?;
        let tagged = first >> 56 == 1;
        let count = if tagged {
            first >> 8 & 0xffff_ffff_ffff
        } else {
            first
        };
        for _ in 0..count {
            let uuid = Uuid(reader.array()?);
            let tag_len = if tagged { reader.u8()? / 2 } else { 0 };
            let source = GtidSource {
                uuid,
                tag: Tag::from_event(reader.take(tag_len.into())?)?,
            };
            for _ in 0..reader.u64()? {
                set.add_range(source, reader.u64()?..reader.u64()?);
            }
        }
        Ok(set)
    }

    /// Appends MySQL's binary form, with tags only if the set has any.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let tagged = self.ranges.keys().any(|source| source.tag != Tag::NONE);
        let count = self.ranges.len() as u64;
        out.extend(
            (if tagged {
                1 << 56 | count << 8 | 1
            } else {
                count
            })
            .to_le_bytes(),
        );
        for (source, ranges) in &self.ranges {
            out.extend(source.uuid.0);
            if tagged {
                out.push(2 * source.tag.as_str().len() as u8);
                out.extend(source.tag.as_str().bytes());
            }
            out.extend((ranges.len() as u64).to_le_bytes());
            out.extend(
                ranges
                    .iter()
                    .flat_map(|r| [r.start, r.end])
                    .flat_map(u64::to_le_bytes),
            );
        }
    }

    fn add_text(&mut self, part: &str) -> Option<()> {
        let Some((uuid, items)) = part.split_once(':') else {
            let (domain, rest) = part.split_once('-')?;
            let (server_id, sequence) = rest.split_once('-')?;
            self.add(&Gtid::Maria(MariaGtid {
                domain: domain.parse().ok()?,
                server_id: server_id.parse().ok()?,
                sequence: sequence.parse().ok()?,
            }));
            return Some(());
        };
        let mut source = GtidSource {
            uuid: Uuid::parse(uuid.trim())?,
            tag: Tag::NONE,
        };
        for item in items.split(':').map(str::trim) {
            if !item.bytes().next()?.is_ascii_digit() {
                source.tag = Tag::new(item.as_bytes())?;
                continue;
            }
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last) = (first.parse::<u64>().ok()?, last.parse::<u64>().ok()?);
            self.add_range(
                source,
                first..last.checked_add(1).filter(|_| first <= last)?,
            );
        }
        Some(())
    }
}

/// The error from parsing a [`GtidSet`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not part of a GTID set; write `UUID:1-42` for MySQL or `0-1-42` for MariaDB")]
pub struct InvalidGtidSet(String);

impl FromStr for GtidSet {
    type Err = InvalidGtidSet;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut set = Self::default();
        for part in text
            .split(',')
            .map(str::trim)
            .filter(|part| !part.is_empty())
        {
            set.add_text(part)
                .ok_or_else(|| InvalidGtidSet(part.to_owned()))?;
        }
        Ok(set)
    }
}

impl fmt::Display for GtidSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tag {
            Tag::NONE => write!(f, "{}", self.uuid),
            tag => write!(f, "{}:{}", self.uuid, tag.as_str()),
        }
    }
}

impl fmt::Display for Gtid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MySql(source, number) => write!(f, "{source}:{number}"),
            Self::Maria(it) => write!(f, "{}-{}-{}", it.domain, it.server_id, it.sequence),
        }
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        let mut previous_uuid = None;
        for (source, ranges) in &self.ranges {
            if previous_uuid.replace(source.uuid) != Some(source.uuid) {
                write!(f, "{separator}{}", source.uuid)?;
                separator = ",";
            }
            if source.tag != Tag::NONE {
                write!(f, ":{}", source.tag.as_str())?;
            }
            for range in ranges {
                match range.end - 1 {
                    last if last == range.start => write!(f, ":{last}")?,
                    last => write!(f, ":{}-{last}", range.start)?,
                }
            }
        }
        for gtid in self.domains().map(Gtid::Maria) {
            write!(f, "{separator}{gtid}")?;
            separator = ",";
        }
        Ok(())
    }
}

impl TryFrom<String> for GtidSet {
    type Error = InvalidGtidSet;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const UUID: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    #[test]
    fn text_is_normalised() {
        let set: GtidSet = format!("{UUID}:7:1-3:4,\n {UUID}:Blue:2, 0-1-9")
            .parse()
            .unwrap();
        assert_eq!(set.to_string(), format!("{UUID}:1-4:7:blue:2,0-1-9"));
        for bad in [
            "nonsense",
            "0-1",
            &format!("{UUID}:5-2"),
            &format!("{UUID}:"),
            "ab:1",
        ] {
            assert!(bad.parse::<GtidSet>().is_err(), "{bad}");
        }
    }

    #[test]
    fn sets_agree_with_a_plain_model_and_round_trip() {
        let mut random = fastrand::Rng::with_seed(2);
        let sources = [&b""[..], b"blue"].map(|tag| GtidSource {
            uuid: Uuid::parse(UUID).unwrap(),
            tag: Tag::new(tag).unwrap(),
        });
        for _ in 0..300 {
            let (mut set, mut model) = (GtidSet::default(), BTreeSet::new());
            let mut earlier = GtidSet::default();
            for _ in 0..random.usize(0..40) {
                let (which, number) = (random.usize(0..2), random.u64(1..30));
                earlier = set.clone();
                set.add(&Gtid::MySql(sources[which], number));
                model.insert((which, number));
            }
            for (which, number) in (0..2).flat_map(|which| (0..32).map(move |n| (which, n))) {
                let held = set.contains(&Gtid::MySql(sources[which], number));
                assert_eq!(held, model.contains(&(which, number)));
            }
            assert!(set.contains_all(&earlier));
            assert_eq!(earlier.contains_all(&set), earlier == set);
            assert_eq!(set.to_string().parse(), Ok(set.clone()));
            let mut bytes = Vec::new();
            set.encode(&mut bytes);
            assert_eq!(GtidSet::decode(&bytes), Ok(set));
        }
    }
}
