//! DECIMAL: big-endian groups of nine digits on each side of the point.
//!
//! The outermost groups may be shorter. The first bit is set for a positive number, and all bits
//! of a negative one are inverted.

use super::big_endian;
use crate::DecodeError;

/// The number of digits in a full group.
pub const GROUP_DIGITS: u8 = 9;
const GROUP_LENS: [u8; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];
/// A column holds 65 digits; an expression's result inside JSON holds more.
const PRECISION_MAX: u8 = 81;
const GROUPS_MAX: usize = 10;
const WHOLE_LIMITS: [u64; 19] = {
    let (mut limits, mut digits) = ([1; 19], 1);
    while digits < limits.len() {
        limits[digits] = limits[digits - 1] * 10;
        digits += 1;
    }
    limits
};
const INVALID: DecodeError = DecodeError::Invalid("a DECIMAL value is not valid");

/// A DECIMAL of any size.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Decimal {
    /// Whether it has a minus sign.
    pub negative: bool,
    /// The number of digits after the point.
    pub scale: u8,
    whole_groups: u8,
    groups: [u32; GROUPS_MAX],
}

/// A DECIMAL of at most eight bytes and nine digits after the point. Most are, and it is faster to
/// decode than [`Decimal`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ShortDecimal {
    /// Whether it has a minus sign.
    pub negative: bool,
    /// The digits before the point, as a number.
    pub whole: u64,
    /// The digits after the point, as a number.
    pub fraction: u32,
}

impl ShortDecimal {
    /// Returns `None`, also for invalid bytes, to leave the value to [`Decimal::decode`].
    #[inline(always)]
    pub fn decode(bytes: &[u8], precision: u8, scale: u8) -> Option<Self> {
        const GROUP: u64 = super::POWERS_OF_TEN[GROUP_DIGITS as usize] as u64;
        let (1..=8, &fraction_len) = (bytes.len(), GROUP_LENS.get(usize::from(scale))?) else {
            return None;
        };
        let (stored, sign) = (big_endian(bytes), 1 << (8 * bytes.len() - 1));
        let negative = stored & sign == 0;
        let bits = if negative { !stored } else { stored } & (sign - 1);
        let groups = bits >> (8 * fraction_len);
        let fraction = (bits ^ groups << (8 * fraction_len)) as u32;
        let whole = (groups >> 32) * GROUP + (groups & 0xffff_ffff);
        let is_valid = fraction < super::POWERS_OF_TEN[usize::from(scale)]
            && groups & 0xffff_ffff < GROUP
            && whole < *WHOLE_LIMITS.get(usize::from(precision - scale))?;
        is_valid.then_some(Self {
            negative,
            whole,
            fraction,
        })
    }

    /// The value without its point, and how many bytes [`Decimal::unscaled`] would give for it.
    #[inline]
    pub fn unscaled_number(self, scale: u8) -> (i64, usize) {
        let unit = u64::from(super::POWERS_OF_TEN[usize::from(scale)]);
        let magnitude = (self.whole * unit + u64::from(self.fraction)) as i64;
        let number = if self.negative { -magnitude } else { magnitude };
        let sign_bits = (number ^ number >> 63).leading_zeros();
        (number, 8 - (sign_bits as usize - 1) / 8)
    }

    /// As [`Decimal::unscaled`].
    pub fn unscaled(self, scale: u8, buffer: &mut [u8; 8]) -> &[u8] {
        let (number, len) = self.unscaled_number(scale);
        *buffer = number.to_be_bytes();
        &buffer[8 - len..]
    }
}

impl Decimal {
    /// The bytes that a value of `DECIMAL(precision, scale)` takes. Fails if there is no such type.
    pub fn stored_len(precision: u8, scale: u8) -> Result<u8, DecodeError> {
        if scale > precision || !(1..=PRECISION_MAX).contains(&precision) {
            return Err(INVALID);
        }
        let side = |digits: u8| digits / 9 * 4 + GROUP_LENS[usize::from(digits % 9)];
        Ok(side(precision - scale) + side(scale))
    }

    /// Decodes a value. [`Decimal::stored_len`] must have accepted `precision` and `scale`.
    #[inline]
    pub fn decode(mut bytes: &[u8], precision: u8, scale: u8) -> Result<Self, DecodeError> {
        let negative = bytes.first().ok_or(INVALID)? & 0x80 == 0;
        let whole = precision - scale;
        let mut decimal = Self {
            negative,
            scale,
            whole_groups: whole.div_ceil(GROUP_DIGITS),
            groups: [0; GROUPS_MAX],
        };
        let count = decimal.whole_groups + scale.div_ceil(GROUP_DIGITS);
        for index in 0..count {
            let digits = match index.checked_sub(decimal.whole_groups) {
                Some(after_point) => (scale - after_point * GROUP_DIGITS).min(GROUP_DIGITS),
                None if index == 0 => (whole - 1) % GROUP_DIGITS + 1,
                None => GROUP_DIGITS,
            };
            let len = GROUP_LENS[usize::from(digits)];
            let (stored, rest) = bytes.split_at_checked(len.into()).ok_or(INVALID)?;
            bytes = rest;
            let mut group = big_endian(stored) as u32;
            if index == 0 {
                group ^= 1 << (len * 8 - 1);
            }
            if negative {
                group ^= u32::MAX >> (32 - len * 8);
            }
            if group >= super::POWERS_OF_TEN[usize::from(digits)] {
                return Err(INVALID);
            }
            decimal.groups[usize::from(index)] = group;
        }
        Ok(decimal)
    }

    /// The groups before the point, from the first that is not zero.
    #[inline]
    pub fn whole(&self) -> &[u32] {
        let groups = &self.groups[..self.whole_groups.into()];
        &groups[groups.iter().take_while(|&&group| group == 0).count()..]
    }

    /// The groups after the point, each with its number of digits.
    #[inline]
    pub fn fraction(&self) -> impl Iterator<Item = (u32, u8)> {
        let digits = (1..=self.scale).rev().step_by(GROUP_DIGITS.into());
        (self.groups[self.whole_groups.into()..].iter().copied())
            .zip(digits.map(|left| left.min(GROUP_DIGITS)))
    }

    /// The value without its point, as the shortest big-endian two's complement in `buffer`.
    pub fn unscaled<'a>(&self, buffer: &'a mut [u8; 40]) -> &'a [u8] {
        let mut limbs = [0u64; 5];
        let whole = self.whole().iter().map(|&group| (group, GROUP_DIGITS));
        for (group, digits) in whole.chain(self.fraction()) {
            let mut carry = u128::from(group);
            for limb in limbs.iter_mut().rev() {
                carry += u128::from(*limb) * u128::from(super::POWERS_OF_TEN[usize::from(digits)]);
                *limb = carry as u64;
                carry >>= 64;
            }
        }
        if self.negative {
            let mut carry = true;
            for limb in limbs.iter_mut().rev() {
                (*limb, carry) = (!*limb).overflowing_add(carry.into());
            }
        }
        for (bytes, limb) in buffer.chunks_exact_mut(8).zip(limbs) {
            bytes.copy_from_slice(&limb.to_be_bytes());
        }
        let repeats_sign = |pair: &&[u8]| pair[0] as i8 == pair[1] as i8 >> 7;
        &buffer[buffer.windows(2).take_while(repeats_sign).count()..]
    }
}
