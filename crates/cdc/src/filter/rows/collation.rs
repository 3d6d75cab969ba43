//! Compares strings, and matches LIKE patterns, as a server's collation does.
//!
//! The tables in `weights/` are what WEIGHT_STRING gives for each character.
//! `tests/harness/collations.py` writes them, and describes their format.

use std::cmp::Ordering;
use std::io::Read;
use std::sync::OnceLock;

use binlog::charset::Charset;

use crate::schema::collation;

/// A collation without contractions that has one level of weights.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Collation {
    pub charset: Charset,
    /// `None` compares the characters' codes.
    table: Option<&'static WeightTable>,
    /// Whether trailing spaces are ignored.
    pads: bool,
    is_uca: bool,
}

/// One element of a LIKE pattern.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum PatternPart {
    AnyText,
    AnyCharacter,
    Character(u32),
}

#[derive(Debug)]
struct WeightTable {
    runs: Vec<Run>,
    /// The index in `runs` of each ASCII character.
    ascii: Vec<usize>,
}

/// Characters whose weights differ only in the last, by `step` from one to the next.
#[derive(Debug)]
struct Run {
    first: u32,
    step: u32,
    weights: Box<[u16]>,
}

/// Each table is loaded once.
impl PartialEq for WeightTable {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl WeightTable {
    fn of(name: &str) -> Option<&'static Self> {
        macro_rules! table {
            ($name:literal) => {{
                static TABLE: OnceLock<WeightTable> = OnceLock::new();
                let file = include_bytes!(concat!("weights/", $name, ".txt.gz"));
                TABLE.get_or_init(|| Self::parse(file).expect("the table is ours"))
            }};
        }
        Some(match name.split_once('_')?.1 {
            "swedish_ci" => table!("latin1_swedish_ci"),
            "general_ci" => table!("utf8mb4_general_ci"),
            "unicode_ci" => table!("utf8mb4_unicode_ci"),
            "unicode_520_ci" => table!("utf8mb4_unicode_520_ci"),
            "0900_ai_ci" => table!("utf8mb4_0900_ai_ci"),
            _ => return None,
        })
    }

    fn parse(file: &[u8]) -> Option<Self> {
        let mut text = String::new();
        flate2::read::GzDecoder::new(file)
            .read_to_string(&mut text)
            .ok()?;
        let run = |line: &str| {
            let [first, _, step, weights] = Vec::from_iter(line.split(' ')).try_into().ok()?;
            let weights = hex::decode(weights).ok()?;
            Some(Run {
                first: u32::from_str_radix(first, 16).ok()?,
                step: step.parse().ok()?,
                weights: weights
                    .as_chunks()
                    .0
                    .iter()
                    .copied()
                    .map(u16::from_be_bytes)
                    .collect(),
            })
        };
        let runs: Vec<_> = text.lines().map(run).collect::<Option<_>>()?;
        let ascii = (0..128).map(|code| index_of(&runs, code)).collect();
        Some(Self { runs, ascii })
    }

    #[inline]
    fn run(&self, code: u32) -> &Run {
        let known = self.ascii.get(code as usize).copied();
        &self.runs[known.unwrap_or_else(|| index_of(&self.runs, code))]
    }
}

fn index_of(runs: &[Run], code: u32) -> usize {
    runs.partition_point(|it| it.first <= code) - 1
}

impl Collation {
    pub(super) fn named(name: &str) -> Option<Self> {
        let charset = collation::charset_of(name).filter(|_| collation::is_supported(name))?;
        Some(Self {
            charset,
            table: WeightTable::of(name),
            pads: charset != Charset::Binary && !name.contains("_0900_"),
            is_uca: name.contains("_unicode_") || name.contains("_0900_ai"),
        })
    }

    /// The first character's code, and the bytes after it.
    #[inline]
    fn split_first(self, bytes: &[u8]) -> Option<(u32, &[u8])> {
        let (&lead, rest) = bytes.split_first()?;
        if lead < 0xC0 || !matches!(self.charset, Charset::Utf8mb3 | Charset::Utf8mb4) {
            return Some((lead.into(), rest));
        }
        let len = lead.leading_ones().min(4);
        let (trail, rest) = rest.split_at(rest.len().min(len as usize - 1));
        let add = |code, byte: &u8| code << 6 | u32::from(byte & 0x3F);
        Some((trail.iter().fold(u32::from(lead) & 0x7F >> len, add), rest))
    }

    fn codes(self, mut bytes: &[u8]) -> impl Iterator<Item = u32> {
        std::iter::from_fn(move || {
            let code;
            (code, bytes) = self.split_first(bytes)?;
            Some(code)
        })
    }

    #[inline]
    fn weights_of(self, code: u32) -> impl Iterator<Item = u32> {
        let (leading, last) = match self.table.map(|it| it.run(code)) {
            None => (&[][..], Some(code)),
            Some(run) => match run.weights.split_last() {
                Some((&last, leading)) => (
                    leading,
                    Some(u32::from(last) + (code - run.first) * run.step),
                ),
                None => (&[][..], None),
            },
        };
        leading.iter().map(|&it| it.into()).chain(last)
    }

    pub(super) fn weights(self, bytes: &[u8]) -> impl Iterator<Item = u32> {
        self.codes(bytes).flat_map(move |it| self.weights_of(it))
    }

    /// `other` comes from [`Collation::weights`].
    pub(super) fn compare(self, bytes: &[u8], other: &[u32]) -> Ordering {
        let (mut left, mut right) = (self.weights(bytes).fuse(), other.iter().copied());
        let padding = self.weights_of(b' '.into()).next().filter(|_| self.pads);
        loop {
            match (left.next(), right.next()) {
                (None, None) => return Ordering::Equal,
                (left, right) if left.or(padding) == right.or(padding) => {}
                (left, right) => return left.or(padding).cmp(&right.or(padding)),
            }
        }
    }

    /// `bytes` are in the collation's character set.
    pub(super) fn pattern(self, bytes: &[u8], escape: char) -> Vec<PatternPart> {
        let (mut codes, mut parts) = (self.codes(bytes), Vec::new());
        while let Some(code) = codes.next() {
            parts.push(match char::from_u32(code) {
                Some('%') => PatternPart::AnyText,
                Some('_') => PatternPart::AnyCharacter,
                Some(it) if it == escape => PatternPart::Character(codes.next().unwrap_or(code)),
                _ => PatternPart::Character(code),
            });
        }
        parts
    }

    /// LIKE compares one character at a time, and never pads.
    pub(super) fn matches(self, mut bytes: &[u8], mut pattern: &[PatternPart]) -> bool {
        // Where to try again: one character further on, after the last `%`.
        let mut retry = None;
        loop {
            (bytes, pattern) = match (self.split_first(bytes), pattern) {
                (_, [PatternPart::AnyText, rest @ ..]) => *retry.insert((bytes, rest)),
                (None, rest) => return rest.is_empty(),
                (Some((_, after)), [PatternPart::AnyCharacter, rest @ ..]) => (after, rest),
                (Some((code, after)), [PatternPart::Character(other), rest @ ..])
                    if self.is_same(code, *other) =>
                {
                    (after, rest)
                }
                _ => match retry.and_then(|(from, rest)| Some((self.split_first(from)?.1, rest))) {
                    Some(next) => *retry.insert(next),
                    None => return false,
                },
            };
        }
    }

    fn is_same(self, left: u32, right: u32) -> bool {
        // A server computes the weights of ideographs, Hangul syllables and whatever its table does
        // not reach. In LIKE, such a character equals only itself.
        let is_computed = |code| {
            matches!(code, 0x3400..=0x4CFF | 0x4E00..=0x9FFF | 0xAC00..=0xD6FF | 0x20000..=0x2EBFF)
                || (code > 0xFFFF && self.weights_of(code).eq([0xFFFD]))
        };
        left == right
            || (self.weights_of(left).eq(self.weights_of(right))
                && !(self.is_uca && (is_computed(left) || is_computed(right))))
    }
}
