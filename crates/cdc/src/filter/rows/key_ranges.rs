//! Reduces a condition to ranges of one column's index keys, outside which no row passes.

use std::hash::{BuildHasher, Hasher};
use std::ops::RangeInclusive;

use binlog::DecodeError;
use binlog::rows::{Cell, RowImage};
use binlog::value::ColumnCodec;

use super::collation::Collation;
use super::predicate::{Predicate, integer_of};
use crate::sql::condition::Condition;

/// A column, and how its values become keys.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct IndexColumn {
    pub(super) column: usize,
    pub(super) codec: ColumnCodec,
    /// With one, a key is a hash. Otherwise keys sort like the values.
    pub(super) collation: Option<Collation>,
}

/// Rows with a key in these ranges may pass.
#[derive(Debug, PartialEq)]
pub(crate) struct KeyRanges {
    pub column: IndexColumn,
    pub ranges: Vec<RangeInclusive<i64>>,
}

impl IndexColumn {
    /// `None` for NULL, with which no comparison holds, and for an absent image.
    #[inline]
    pub(crate) fn key(&self, image: RowImage<'_>) -> Result<Option<i64>, DecodeError> {
        let Cell::Bytes(bytes) = image.cell(self.column) else {
            return Ok(None);
        };
        Ok(Some(match self.collation {
            Some(collation) => text_key(collation, collation.weights(bytes)),
            None => integer_key(integer_of(self.codec.decode(bytes)?)),
        }))
    }
}

pub(super) fn integer_key(number: i128) -> i64 {
    number.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// It leaves out spaces and zeros, since either may be padding.
pub(super) fn text_key(collation: Collation, weights: impl Iterator<Item = u32>) -> i64 {
    let space = collation.weights(b" ").next();
    let mut hasher = foldhash::fast::FixedState::default().build_hasher();
    (weights.filter(|&it| it != 0 && Some(it) != space)).for_each(|it| hasher.write_u32(it));
    hasher.finish().cast_signed()
}

impl KeyRanges {
    pub(super) fn of(condition: &Condition<Predicate>) -> Option<Self> {
        match condition {
            Condition::Test(test) => test.key_ranges(),
            Condition::Not(_) => None,
            Condition::All(parts) => parts.iter().filter_map(Self::of).reduce(Self::and),
            Condition::Any(parts) => parts.iter().map(Self::of).reduce(|a, b| a?.or(b?))?,
        }
    }

    fn and(mut self, other: Self) -> Self {
        match &other.ranges[..] {
            [bounds] if self.column == other.column => {
                for it in &mut self.ranges {
                    *it = *it.start().max(bounds.start())..=*it.end().min(bounds.end());
                }
                self
            }
            _ if other.key_count() < self.key_count() => other,
            _ => self,
        }
    }

    fn or(mut self, other: Self) -> Option<Self> {
        self.ranges.extend(other.ranges);
        (self.column == other.column).then_some(self)
    }

    fn key_count(&self) -> u128 {
        let len = |it: &RangeInclusive<i64>| u128::from(it.end().abs_diff(*it.start())) + 1;
        self.ranges
            .iter()
            .filter(|it| !it.is_empty())
            .map(len)
            .sum()
    }
}
