//! The subset of the protobuf wire format that the encoders need. Field numbers are below 16.

use crate::change::text::{Output, Writer};

#[inline(always)]
fn varint_len(number: u64) -> usize {
    (number | 1).ilog2() as usize / 7 + 1
}

/// The bytes of a varint of `len` bytes, at most seven, with the first in the lowest.
#[inline(always)]
fn varint(number: u64, len: usize) -> u64 {
    let halves = (number & 0x0fff_ffff) | (number >> 28) << 32;
    let quarters = (halves & 0x3fff_0000_3fff) | (halves & 0x0fff_c000_0fff_c000) << 2;
    let groups = (quarters & 0x007f_007f_007f_007f) | (quarters & 0x3f80_3f80_3f80_3f80) << 1;
    groups | 0x8080_8080_8080 >> (8 * (7 - len))
}

#[inline(always)]
fn put_tagged(out: &mut Writer<'_>, tag: u8, mut number: u64) {
    if number < 0x80 {
        return out.put(&[tag, number as u8]);
    }
    if let len @ ..=7 = varint_len(number) {
        return out.put_first(
            &(varint(number, len) << 8 | u64::from(tag)).to_le_bytes(),
            1 + len,
        );
    }
    out.push(tag);
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline(always)]
pub fn put_number(out: &mut impl Output, field: u8, number: u64) {
    out.writing(
        #[inline(always)]
        |out| put_tagged(out, field << 3, number),
    );
}

pub(crate) fn put_str(out: &mut Vec<u8>, field: u8, text: &str) {
    out.writing(|out| put_tagged(out, field << 3 | 2, text.len() as u64));
    out.extend_from_slice(text.as_bytes());
}

/// A length-delimited field whose length is filled in afterwards.
#[must_use]
pub struct Nested {
    contents: usize,
    /// The bytes that are reserved for the length.
    width: usize,
}

impl Nested {
    /// The contents are moved if their length needs more or fewer bytes than `expected_len`.
    #[inline(always)]
    pub fn open(out: &mut impl Output, field: u8, expected_len: usize) -> Self {
        let width = 1 + usize::from(expected_len >= 1 << 7) + usize::from(expected_len >= 1 << 14);
        out.writing(
            #[inline(always)]
            |out| {
                out.put_first(&[field << 3 | 2, 0, 0, 0], 1 + width);
                let contents = out.len();
                Self { contents, width }
            },
        )
    }

    /// A field whose tag, and one byte for its length, were copied from a fragment. Its contents
    /// start at this offset.
    #[inline(always)]
    pub(super) fn at(contents: usize) -> Self {
        Self { contents, width: 1 }
    }

    /// Returns the length of the contents.
    #[inline(always)]
    pub fn close(self, out: &mut impl Output) -> usize {
        out.writing(
            #[inline(always)]
            |out| {
                let (len, at) = (out.len() - self.contents, self.contents - self.width);
                let more = |shift: u32| (len >> shift) as u8 | 0x80;
                match (self.width, len) {
                    (1, ..0x80) => out.written()[at] = len as u8,
                    (2, 0x80..0x4000) => {
                        out.written()[at..][..2].copy_from_slice(&[more(0), (len >> 7) as u8])
                    }
                    _ => out.with_vec(|out| resize_length(out, at, self.contents, len)),
                }
                len
            },
        )
    }
}

#[inline(never)]
fn resize_length(out: &mut Vec<u8>, at: usize, contents: usize, len: usize) {
    let width = varint_len(len as u64);
    if at + width != contents {
        out.resize(out.len().max(at + width + len), 0);
        out.copy_within(contents..contents + len, at + width);
        out.truncate(at + width + len);
    }
    for index in 0..width {
        out[at + index] = (len >> (7 * index)) as u8 & 0x7f | u8::from(index + 1 < width) << 7;
    }
}

#[cfg(test)]
mod tests {
    use prost::encoding::{bytes, uint64};

    use super::*;

    #[test]
    fn numbers_and_nested_fields_are_written_as_prost_writes_them() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..3000 {
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            let number = random.u64(..) >> random.u32(..64);
            put_number(&mut ours, 3, number);
            uint64::encode(3, &number, &mut theirs);
            let [len, expected_len] = [(); 2].map(|()| random.usize(..1 << 16) >> random.u32(..16));
            let (contents, nested) = (vec![7; len], Nested::open(&mut ours, 15, expected_len));
            ours.extend(&contents);
            assert_eq!(nested.close(&mut ours), len);
            bytes::encode(15, &contents, &mut theirs);
            assert!(ours == theirs, "{number} {len} {expected_len}");
        }
    }
}
