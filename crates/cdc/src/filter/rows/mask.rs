//! Masks: how they are written, which columns they suit, and what they make of a value.

use std::fmt;
use std::str::FromStr;

use binlog::charset::Charset;
use binlog::rows::CellSize;
use binlog::value::{ColumnCodec, little_endian, sign_extended};
use ring::hmac;

use super::constant;
use crate::change::text::charset;
use crate::schema::table::{TableSchema, TypeKind};
use crate::sql::definition::IndexKind;

/// The hexadecimal digits of a hash by default, at most, and at least in a unique index.
const DIGITS: usize = 32;
const DIGITS_MAX: usize = 64;
const UNIQUE_DIGITS_MIN: usize = 16;
/// An integer keeps its sign, and the first of these numbers of bits that holds its magnitude. So
/// it fits every type that the original fits.
const INTEGER_BITS: [u32; 10] = [7, 8, 15, 16, 23, 24, 31, 32, 63, 64];
const FEISTEL_ROUNDS: u8 = 8;

/// A mask as a user writes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Mask {
    Null,
    Constant(String),
    First(usize),
    Last(usize),
    /// With its number of digits.
    Hash(Option<usize>),
}

/// The secret of `hash`.
#[derive(Debug, Clone)]
pub struct MaskKey(hmac::Key);

/// A mask for one version of a column. NULL stays NULL under each.
#[derive(Debug, Clone)]
pub(super) enum CellMask {
    Null,
    Constant(Vec<u8>),
    First(usize, StringColumn),
    Last(usize, StringColumn),
    HashString(MaskKey, usize, StringColumn),
    HashInteger(MaskKey, ColumnCodec),
}

/// How a text or binary column's values are logged.
#[derive(Debug, Clone, Copy)]
pub(super) struct StringColumn {
    charset: Charset,
    /// Of a BINARY, whose trailing zeros are not logged.
    padded_len: usize,
    /// Whether it is a CHAR, whose trailing spaces are not logged.
    is_char: bool,
}

impl FromStr for Mask {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, argument) = text
            .split_once(':')
            .map_or((text, None), |(kind, rest)| (kind, Some(rest)));
        let count = argument.and_then(|it| it.trim().parse().ok());
        Ok(match (&*kind.trim().to_lowercase(), argument, count) {
            ("null", None, _) => Self::Null,
            ("text", Some(text), _) => Self::Constant(text.into()),
            ("first", _, Some(count)) => Self::First(count),
            ("last", _, Some(count)) => Self::Last(count),
            ("hash", None, _) | ("hash", _, Some(1..=DIGITS_MAX)) => Self::Hash(count),
            _ => {
                return Err(format!(
                    "{text:?} is not a mask; write null, text:VALUE, first:N, last:N, hash, or hash:N for up to {DIGITS_MAX} digits"
                ));
            }
        })
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Constant(text) => write!(f, "text:{text}"),
            Self::First(count) => write!(f, "first:{count}"),
            Self::Last(count) => write!(f, "last:{count}"),
            Self::Hash(None) => f.write_str("hash"),
            Self::Hash(Some(digits)) => write!(f, "hash:{digits}"),
        }
    }
}

impl Mask {
    /// The mask as it acts on the column: `hash` gets its number of digits if that is a string.
    pub(super) fn resolved(&self, table: &TableSchema, index: usize) -> Self {
        match (self, constant::capacity(&table.columns[index].data_type)) {
            (Self::Hash(None), Some(capacity)) => Self::Hash(Some(capacity.min(DIGITS))),
            _ => self.clone(),
        }
    }
}

impl MaskKey {
    pub fn new(secret: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()))
    }

    /// Tells two keys apart, and reveals no more than one hashed value does.
    pub fn fingerprint(&self) -> impl AsRef<[u8]> {
        hmac::sign(&self.0, b"mask_key")
    }

    /// A keyed permutation that keeps zero, and keeps any other number within its [`INTEGER_BITS`].
    fn permute(&self, mut number: u64) -> u64 {
        let class = INTEGER_BITS.partition_point(|&bits| number.unbounded_shr(bits) != 0);
        let (bits, least) = (
            INTEGER_BITS[class],
            class.checked_sub(1).map_or(1, |it| 1 << INTEGER_BITS[it]),
        );
        let (low, all) = ((1 << (bits / 2)) - 1, u64::MAX >> (64 - bits));
        if number == 0 {
            return 0;
        }
        // A Feistel network over `bits` bits, repeated until the result is in the class again.
        loop {
            for round in 0..FEISTEL_ROUNDS {
                let kept = if round % 2 == 0 { low } else { all ^ low };
                let mut input = [round, bits as u8, 0, 0, 0, 0, 0, 0, 0, 0];
                input[2..].copy_from_slice(&(number & kept).to_le_bytes());
                number ^= little_endian(&hmac::sign(&self.0, &input).as_ref()[..8]) & all & !kept;
            }
            if number >= least {
                return number;
            }
        }
    }
}

impl CellMask {
    /// The error says why the mask does not suit the column, and what would.
    pub(super) fn new(
        mask: &Mask,
        (table, index): (&TableSchema, usize),
        encoding: (CellSize, ColumnCodec),
        key: Option<&MaskKey>,
    ) -> Result<Self, String> {
        let column = &table.columns[index];
        let (ty, key) = (&column.data_type, || key.cloned().ok_or("set `mask_key`"));
        let capacity = constant::capacity(ty);
        let string = |remedy: &'static str| {
            let (charset, padded_len) = match encoding.1 {
                ColumnCodec::Text(charset) => (charset, 0),
                ColumnCodec::Bytes { padded_len } if capacity.is_some() => {
                    (Charset::Binary, padded_len.into())
                }
                ColumnCodec::TextOrBytes => {
                    return Err("its character set is not known; run `binrelay schema reload`");
                }
                _ => return Err(remedy),
            };
            let is_char = ty.kind == TypeKind::Char;
            Ok(StringColumn {
                charset,
                padded_len,
                is_char,
            })
        };
        let compiled = match mask.resolved(table, index) {
            Mask::Null if !column.nullable => return Err("it is NOT NULL; use text:VALUE".into()),
            Mask::Null => Self::Null,
            Mask::Constant(text) => Self::Constant(
                constant::cell(&text, ty, encoding).ok_or("it cannot hold that value")?,
            ),
            Mask::First(count) => {
                Self::First(count, string("it is not a string; use null or text:VALUE")?)
            }
            Mask::Last(count) => {
                Self::Last(count, string("it is not a string; use null or text:VALUE")?)
            }
            Mask::Hash(None) if matches!(encoding.1, ColumnCodec::Int | ColumnCodec::UInt) => {
                Self::HashInteger(key()?, encoding.1)
            }
            Mask::Hash(digits) => {
                let string = string("hash needs a string or an integer, and hash:N a string")?;
                let digits = digits
                    .filter(|it| Some(*it) <= capacity)
                    .ok_or("it is shorter than that")?;
                Self::HashString(key()?, digits, string)
            }
        };
        compiled.check_unique(table, index).map(|()| compiled)
    }

    /// Distinct values must stay distinct in each unique index.
    fn check_unique(&self, table: &TableSchema, index: usize) -> Result<(), String> {
        let unique = table
            .indexes
            .iter()
            .filter(|it| matches!(it.kind, IndexKind::Primary | IndexKind::Unique));
        let parts = unique.flat_map(|it| &it.parts);
        let is_it = |name: &str| table.position_of(name) == Some(index);
        // A copy may compute a generated column again, from the masked value.
        let is_computed_from_it = |name: &str| {
            let column = table.position_of(name).map(|it| &table.columns[it]);
            (column.and_then(|it| table.inputs_of(it)))
                .is_some_and(|it| it.iter().any(|it| is_it(it)))
        };
        let own = parts.filter(|it| it.columns().any(|it| is_it(it) || is_computed_from_it(it)));
        let prefixes = own
            .map(|it| it.prefix)
            .chain(table.primary_key.contains(&index).then_some(None));
        match (
            self,
            prefixes
                .map(|it| it.map_or(usize::MAX, |len| len as usize))
                .min(),
        ) {
            (Self::Null | Self::HashInteger(..), _) | (_, None) => Ok(()),
            (Self::HashString(_, digits, _), Some(prefix))
                if prefix.min(*digits) >= UNIQUE_DIGITS_MIN =>
            {
                Ok(())
            }
            (Self::HashString(..), _) => Err(format!(
                "a unique index would hold fewer than {UNIQUE_DIGITS_MIN} digits of the hash, so values could collide; use null, or widen it"
            )),
            _ => Err(
                "it is in a unique index, where masked values would collide; use hash or null"
                    .into(),
            ),
        }
    }

    /// Appends what stands for `value`. For [`CellMask::Null`] that is nothing.
    #[inline]
    pub(super) fn put(&self, out: &mut Vec<u8>, value: &[u8]) {
        match self {
            Self::Null => {}
            Self::Constant(bytes) => out.extend_from_slice(bytes),
            Self::First(count, string) => {
                string.put(out, charset::first_chars(value, string.charset, *count))
            }
            Self::Last(count, string) => {
                let count = count.saturating_sub(string.padded_len.saturating_sub(value.len()));
                string.put(out, charset::last_chars(value, string.charset, count));
            }
            Self::HashString(key, digits, string) => {
                let (mut text, len) = ([0; DIGITS_MAX], digits.div_ceil(2));
                let tag = string.sign(key, value);
                _ = hex::encode_to_slice(&tag.as_ref()[..len], &mut text[..2 * len]);
                charset::put_ascii(out, &text[..*digits], string.charset);
            }
            Self::HashInteger(key, codec) => {
                let number = match sign_extended(value) {
                    signed @ ..0 if *codec == ColumnCodec::Int => !key.permute(!signed as u64),
                    _ => key.permute(little_endian(value)),
                };
                out.extend_from_slice(&number.to_le_bytes()[..value.len()]);
            }
        }
    }
}

impl StringColumn {
    #[inline]
    fn put(self, out: &mut Vec<u8>, mut bytes: &[u8]) {
        while let (true, [rest @ .., b' ']) =
            (self.is_char && !charset::is_wide(self.charset), bytes)
        {
            bytes = rest;
        }
        out.extend_from_slice(bytes);
    }

    /// Text is signed in UTF-8, so that its hash is the same in every character set.
    #[inline]
    fn sign(self, key: &MaskKey, value: &[u8]) -> hmac::Tag {
        match self.charset {
            Charset::Binary if value.len() < self.padded_len => hmac::sign(
                &key.0,
                &[value, &vec![0; self.padded_len - value.len()]].concat(),
            ),
            Charset::Binary | Charset::Utf8mb3 | Charset::Utf8mb4 => hmac::sign(&key.0, value),
            other => hmac::sign(&key.0, charset::decode(value, other).as_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn integers_stay_distinct_and_fit_every_type_that_the_original_fits() {
        let key = MaskKey::new("key");
        let small = BTreeSet::from_iter((0..256).map(|it| key.permute(it)));
        assert!(small.into_iter().eq(0..256));
        assert!((1..256).filter(|&it| key.permute(it) == it).count() < 10);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let number = random.u64(..) >> random.u32(..64);
            let class = |it: u64| INTEGER_BITS.map(|bits| it.unbounded_shr(bits) == 0);
            assert_eq!(class(key.permute(number)), class(number), "{number}");
        }
    }

    #[test]
    fn a_mask_is_read_as_users_type_it_and_written_back() {
        for (typed, plain) in [
            ("NULL", "null"),
            (" Last: 4 ", "last:4"),
            ("text:A: b ", "text:A: b "),
            ("hash:20", "hash:20"),
        ] {
            assert_eq!(typed.parse::<Mask>().unwrap().to_string(), plain);
        }
        for bad in [
            "", "text", "last", "last:x", "hash:0", "hash:65", "null:1", "md5",
        ] {
            assert!(bad.parse::<Mask>().is_err(), "{bad}");
        }
    }
}
