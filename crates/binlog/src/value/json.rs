//! A view of MySQL's binary JSON.
//!
//! A container is a count, a size, a table of keys (objects only), a table of values, and then the
//! keys and values themselves. Its numbers are two bytes wide, or four in the large form.

use super::{little_endian, sign_extended};
use crate::DecodeError;
use crate::limits::DecodeLimits;
use crate::reader::ByteReader;

pub(super) const INVALID: DecodeError = DecodeError::Invalid("a JSON value is not valid");

/// The type of a value, which precedes it or stands in its container's table.
#[expect(missing_docs, reason = "the names are the server's")]
pub mod tag {
    pub const SMALL_OBJECT: u8 = 0;
    pub const LARGE_OBJECT: u8 = 1;
    pub const SMALL_ARRAY: u8 = 2;
    pub const LARGE_ARRAY: u8 = 3;
    pub const LITERAL: u8 = 4;
    pub const I16: u8 = 5;
    pub const U16: u8 = 6;
    pub const I32: u8 = 7;
    pub const U32: u8 = 8;
    pub const I64: u8 = 9;
    pub const U64: u8 = 10;
    pub const DOUBLE: u8 = 11;
    pub const STRING: u8 = 12;
    pub const OPAQUE: u8 = 15;
}

/// One value of a binary JSON document.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Json<'a> {
    /// `null`.
    Null,
    /// `true` or `false`.
    Bool(bool),
    /// An integer that fits `i64`.
    Int(i64),
    /// A larger integer.
    UInt(u64),
    /// Any other number.
    Double(f64),
    /// A string in UTF-8, not validated.
    String(&'a [u8]),
    /// An SQL value: its column type and its bytes.
    Opaque(u8, &'a [u8]),
    /// An object or an array.
    Container(Container<'a>),
}

/// A JSON object or array, whose members are read on demand.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Container<'a> {
    /// False for an array.
    pub is_object: bool,
    /// The number of members.
    pub count: usize,
    pub(super) width: usize,
    pub(super) bytes: &'a [u8],
}

/// Limits a traversal to the document's size. Crafted offsets can share their targets, which would
/// otherwise make a small document expand exponentially.
pub struct TraversalBudget(usize);

impl TraversalBudget {
    /// Enough to visit each part of `document` once.
    #[inline]
    pub fn of(document: &[u8]) -> Self {
        Self(document.len() + 1)
    }

    pub(super) fn plus(self, len: usize) -> Self {
        Self(self.0 + len)
    }

    /// Accounts for one key or value that has `len` bytes of its own. Fails if the budget is used
    /// up.
    #[inline]
    pub fn spend(&mut self, len: usize) -> Result<(), DecodeError> {
        self.0 = self.0.checked_sub(len + 1).ok_or(INVALID)?;
        Ok(())
    }
}

impl<'a> Json<'a> {
    /// Reads a JSON column's value. That is empty if a lenient SQL mode let a NOT NULL column go
    /// without one.
    #[inline]
    pub fn document(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        match bytes.split_first() {
            Some((&tag, rest)) => Self::parse(tag, rest),
            None => Ok(Self::Null),
        }
    }

    #[inline(always)]
    fn parse(tag: u8, bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = ByteReader::new(bytes);
        Ok(match tag {
            tag::SMALL_OBJECT..=tag::LARGE_ARRAY => {
                let width = if tag & 1 == 0 { 2 } else { 4 };
                let (count, size) = match width {
                    2 => (reader.u16()?.into(), reader.u16()?.into()),
                    _ => (reader.u32()?, reader.u32()?),
                };
                Self::Container(Container {
                    is_object: tag <= tag::LARGE_OBJECT,
                    count: count as usize,
                    width,
                    bytes: bytes.get(..size as usize).ok_or(INVALID)?,
                })
            }
            tag::LITERAL => match reader.u8()? {
                0 => Self::Null,
                1 => Self::Bool(true),
                2 => Self::Bool(false),
                _ => return Err(INVALID),
            },
            tag::I16 => Self::Int(sign_extended(reader.take(2)?)),
            tag::U16 => Self::Int(reader.u16()?.into()),
            tag::I32 => Self::Int(sign_extended(reader.take(4)?)),
            tag::U32 => Self::Int(reader.u32()?.into()),
            tag::I64 => Self::Int(reader.u64()? as i64),
            tag::U64 => {
                let number = reader.u64()?;
                i64::try_from(number).map_or(Self::UInt(number), Self::Int)
            }
            tag::DOUBLE => Self::Double(f64::from_bits(reader.u64()?)),
            tag::STRING => Self::String(counted(reader)?),
            tag::OPAQUE => Self::Opaque(reader.u8()?, counted(reader)?),
            _ => return Err(INVALID),
        })
    }

    /// A lower bound on the bytes that a scalar takes outside its container's tables.
    #[inline]
    pub fn own_len(&self) -> usize {
        match self {
            Self::String(bytes) | Self::Opaque(_, bytes) => bytes.len(),
            _ => 0,
        }
    }
}

#[inline(always)]
fn counted(mut reader: ByteReader<'_>) -> Result<&[u8], DecodeError> {
    let mut len = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = reader.u8()?;
        len |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return reader.take(len);
        }
    }
    Err(INVALID)
}

/// Appends a string's or an opaque value's length and bytes.
pub fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    let mut len = bytes.len();
    while len >= 0x80 {
        out.push(len as u8 | 0x80);
        len >>= 7;
    }
    out.push(len as u8);
    out.extend_from_slice(bytes);
}

impl<'a> Container<'a> {
    /// Calls `visit` with a copy whose offset width is a constant, so that the compiler specializes
    /// it.
    #[inline(always)]
    pub fn specialized<T>(self, mut visit: impl FnMut(Self) -> T) -> T {
        match self.width {
            2 => visit(Self { width: 2, ..self }),
            _ => visit(Self { width: 4, ..self }),
        }
    }

    /// The key of an object's member. `index` must be below `count`.
    #[inline(always)]
    pub fn key(&self, index: usize) -> Result<&'a [u8], DecodeError> {
        let entry = self.slice(2 * self.width + index * (self.width + 2), self.width + 2)?;
        let (offset, len) = entry.split_at(self.width);
        self.slice(little_endian(offset) as usize, little_endian(len) as usize)
    }

    /// The value of a member. `index` must be below `count`.
    #[inline(always)]
    pub fn value(&self, index: usize) -> Result<Json<'a>, DecodeError> {
        let keys_len = usize::from(self.is_object) * self.count * (self.width + 2);
        let at = 2 * self.width + keys_len + index * (self.width + 1);
        let entry = self.slice(at, self.width + 1)?;
        let (tag, field) = (entry[0], &entry[1..]);
        let bytes = match tag {
            tag::LITERAL | tag::I16 | tag::U16 => field,
            tag::I32 | tag::U32 if self.width == 4 => field,
            _ => (self.bytes.get(little_endian(field) as usize..)).ok_or(INVALID)?,
        };
        Json::parse(tag, bytes)
    }

    #[inline]
    fn slice(&self, at: usize, len: usize) -> Result<&'a [u8], DecodeError> {
        self.bytes.get(at..at + len).ok_or(INVALID)
    }
}

/// Whether two documents are equal. An in-place update leaves gaps, so equal documents may differ
/// in their bytes.
pub fn same_document(left: &[u8], right: &[u8], limits: &DecodeLimits) -> bool {
    let compare = || {
        let mut budget = TraversalBudget::of(left);
        same(
            Json::document(left)?,
            Json::document(right)?,
            limits.json_depth,
            &mut budget,
        )
    };
    left == right || compare() == Ok(true)
}

fn same(
    left: Json,
    right: Json,
    depth_left: usize,
    budget: &mut TraversalBudget,
) -> Result<bool, DecodeError> {
    budget.spend(left.own_len())?;
    let (left, right) = match (left, right) {
        (Json::Container(left), Json::Container(right)) => (left, right),
        (Json::Double(left), Json::Double(right)) => return Ok(left.to_bits() == right.to_bits()),
        _ => return Ok(left == right),
    };
    if (left.is_object, left.count) != (right.is_object, right.count) || depth_left == 0 {
        return Ok(false);
    }
    for index in 0..left.count {
        if left.is_object {
            let key = left.key(index)?;
            budget.spend(key.len())?;
            if key != right.key(index)? {
                return Ok(false);
            }
        }
        if !same(
            left.value(index)?,
            right.value(index)?,
            depth_left - 1,
            budget,
        )? {
            return Ok(false);
        }
    }
    Ok(true)
}
