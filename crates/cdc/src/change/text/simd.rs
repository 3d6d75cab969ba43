//! Copies text while it looks for bytes that JSON must escape, in AVX2, SSE2 or NEON.
//!
//! It uses only the standard library, so that its tests can be built alone for another processor.

use std::mem::MaybeUninit;

/// The class of a byte that some format escapes.
pub(crate) const ESCAPED: u8 = 1;
pub(crate) const BEYOND_ASCII: u8 = 2;

pub(crate) const BYTE_CLASSES: [u8; 256] = {
    let (mut classes, mut byte) = ([0; 256], 0);
    while byte < classes.len() {
        classes[byte] = match byte as u8 {
            ..0x20 | b'"' | b'\\' | 0x7f => ESCAPED,
            0x80.. => BEYOND_ASCII,
            _ => 0,
        };
        byte += 1;
    }
    classes
};

/// Initializes all of `copy`, which must be as long as `text`. Returns the classes of its bytes.
///
/// The two ends of the text are read as pieces that may overlap, so no length needs a loop over
/// bytes, or a call to `memcpy`.
#[inline(always)]
pub(crate) fn copy_and_classify(text: &[u8], copy: &mut [MaybeUninit<u8>]) -> u8 {
    assert_eq!(text.len(), copy.len());
    match text.len() {
        33.. => copy_long(text, copy),
        16.. => {
            let [first, last] = copy_ends::<16>(text, copy).map(Classes::of);
            first.with(last).found()
        }
        8.. => {
            let [first, last] = copy_ends::<8>(text, copy).map(u64::from_le_bytes);
            Classes::of_halves(first, last).found()
        }
        4.. => {
            let [first, last] = copy_ends::<4>(text, copy).map(u32::from_le_bytes);
            let both = u64::from(first) | u64::from(last) << 32;
            Classes::of_halves(both, both).found()
        }
        len @ 1.. => {
            let mut class_at = |at: usize| BYTE_CLASSES[usize::from(*copy[at].write(text[at]))];
            class_at(0) | class_at(len / 2) | class_at(len - 1)
        }
        0 => 0,
    }
}

#[inline(always)]
fn copy_ends<const N: usize>(text: &[u8], copy: &mut [MaybeUninit<u8>]) -> [[u8; N]; 2] {
    let (Some(&first), Some(&last)) = (text.first_chunk(), text.last_chunk()) else {
        unreachable!("the caller has checked the length");
    };
    copy[..N].write_copy_of_slice(&first);
    copy[text.len() - N..].write_copy_of_slice(&last);
    [first, last]
}

#[inline(always)]
fn copy_long(text: &[u8], copy: &mut [MaybeUninit<u8>]) -> u8 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2. See `cargo bench escape`.
        return unsafe { avx2::copy_long(text, copy) };
    }
    copy_long_by_16(text, copy)
}

#[inline(never)]
fn copy_long_by_16(text: &[u8], copy: &mut [MaybeUninit<u8>]) -> u8 {
    let [_, last] = copy_ends::<16>(text, copy);
    let pieces = text.as_chunks().0.iter().zip(copy.as_chunks_mut::<16>().0);
    let classes = pieces.fold(Classes::of(last), |all, (&piece, copy)| {
        copy.write_copy_of_slice(&piece);
        all.with(Classes::of(piece))
    });
    classes.found()
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::mem::{MaybeUninit, transmute};

    use super::{BEYOND_ASCII, ESCAPED, copy_ends};

    /// `text` must have 32 bytes or more.
    #[target_feature(enable = "avx2")]
    pub(crate) fn copy_long(text: &[u8], copy: &mut [MaybeUninit<u8>]) -> u8 {
        let (mut all, mut escaped) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        let mut add = |piece: [u8; 32]| {
            // SAFETY: any 32 bytes are a valid vector.
            let bytes = unsafe { transmute::<[u8; 32], __m256i>(piece) };
            let equal = |byte: u8| _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(byte as i8));
            let control = _mm256_cmpeq_epi8(bytes, _mm256_min_epu8(bytes, _mm256_set1_epi8(0x1f)));
            let found = [equal(b'"'), equal(b'\\'), equal(0x7f), control];
            escaped = found
                .into_iter()
                .fold(escaped, |a, b| _mm256_or_si256(a, b));
            all = _mm256_or_si256(all, bytes);
        };
        let [first, last] = copy_ends::<32>(text, copy);
        add(first);
        add(last);
        let middle = 32..(text.len() - 1).max(32);
        let pieces = text[middle.clone()].as_chunks().0.iter();
        for (&piece, copy) in pieces.zip(copy[middle].as_chunks_mut::<32>().0) {
            copy.write_copy_of_slice(&piece);
            add(piece);
        }
        (u8::from(_mm256_movemask_epi8(escaped) != 0) * ESCAPED)
            | (u8::from(_mm256_movemask_epi8(all) != 0) * BEYOND_ASCII)
    }
}

/// The classes of the bytes in pieces of 16. Every x86-64 processor has SSE2.
#[cfg(target_arch = "x86_64")]
mod vector {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{BEYOND_ASCII, ESCAPED};

    #[derive(Clone, Copy)]
    pub(crate) struct Classes {
        escaped: __m128i,
        all: __m128i,
    }

    impl Classes {
        #[inline(always)]
        pub(crate) fn of(piece: [u8; 16]) -> Self {
            // SAFETY: any 16 bytes are a valid vector.
            Self::of_vector(unsafe { transmute::<[u8; 16], __m128i>(piece) })
        }

        #[inline(always)]
        pub(crate) fn of_halves(first: u64, second: u64) -> Self {
            // SAFETY: this needs only SSE2.
            Self::of_vector(unsafe { _mm_set_epi64x(second as i64, first as i64) })
        }

        #[inline(always)]
        fn of_vector(all: __m128i) -> Self {
            // SAFETY: these need only SSE2.
            let escaped = unsafe {
                let equal = |byte: u8| _mm_cmpeq_epi8(all, _mm_set1_epi8(byte as i8));
                let control = _mm_cmpeq_epi8(all, _mm_min_epu8(all, _mm_set1_epi8(0x1f)));
                let marks = _mm_or_si128(equal(b'"'), equal(b'\\'));
                _mm_or_si128(marks, _mm_or_si128(equal(0x7f), control))
            };
            Self { escaped, all }
        }

        #[inline(always)]
        pub(crate) fn with(self, other: Self) -> Self {
            // SAFETY: this needs only SSE2.
            let or = |a, b| unsafe { _mm_or_si128(a, b) };
            Self {
                escaped: or(self.escaped, other.escaped),
                all: or(self.all, other.all),
            }
        }

        #[inline(always)]
        pub(crate) fn found(self) -> u8 {
            // SAFETY: these need only SSE2.
            let any = |a, b| unsafe { _mm_movemask_epi8(_mm_or_si128(a, b)) != 0 };
            let (escaped, all) = (self.escaped, self.all);
            if !any(escaped, all) {
                return 0;
            }
            (u8::from(any(escaped, escaped)) * ESCAPED) | (u8::from(any(all, all)) * BEYOND_ASCII)
        }
    }
}

/// The classes of the bytes in pieces of 16. Every AArch64 processor that runs Linux has NEON.
#[cfg(target_arch = "aarch64")]
mod vector {
    use std::arch::aarch64::*;

    use super::{BEYOND_ASCII, ESCAPED};

    #[derive(Clone, Copy)]
    pub(crate) struct Classes(uint8x16_t);

    impl Classes {
        #[inline(always)]
        pub(crate) fn of(piece: [u8; 16]) -> Self {
            // SAFETY: these need only NEON, and the load reads the 16 bytes of `piece`.
            Self(unsafe {
                let bytes = vld1q_u8(piece.as_ptr());
                let equal = |byte| vceqq_u8(bytes, vdupq_n_u8(byte));
                let control = vcltq_u8(bytes, vdupq_n_u8(0x20));
                let marks = vorrq_u8(equal(b'"'), equal(b'\\'));
                let escaped = vorrq_u8(marks, vorrq_u8(equal(0x7f), control));
                // The top bit of each lane stays the byte's own, and the others say if it is escaped.
                vbslq_u8(vdupq_n_u8(0x80), bytes, escaped)
            })
        }

        #[inline(always)]
        pub(crate) fn of_halves(first: u64, second: u64) -> Self {
            Self::of((u128::from(first) | u128::from(second) << 64).to_le_bytes())
        }

        #[inline(always)]
        pub(crate) fn with(self, other: Self) -> Self {
            // SAFETY: this needs only NEON.
            Self(unsafe { vorrq_u8(self.0, other.0) })
        }

        #[inline(always)]
        pub(crate) fn found(self) -> u8 {
            // SAFETY: these need only NEON.
            let any = |bit| unsafe { vmaxvq_u8(vandq_u8(self.0, vdupq_n_u8(bit))) != 0 };
            (u8::from(any(1)) * ESCAPED) | (u8::from(any(0x80)) * BEYOND_ASCII)
        }
    }
}

/// For other processors, and as the reference in the tests.
#[cfg(any(test, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod scalar {
    pub(crate) fn classes_of(text: &[u8]) -> u8 {
        (text.iter()).fold(0, |all, &byte| all | super::BYTE_CLASSES[usize::from(byte)])
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod vector {
    #[derive(Clone, Copy)]
    pub(crate) struct Classes(u8);

    impl Classes {
        pub(crate) fn of(piece: [u8; 16]) -> Self {
            Self(super::scalar::classes_of(&piece))
        }

        pub(crate) fn of_halves(first: u64, second: u64) -> Self {
            Self::of((u128::from(first) | u128::from(second) << 64).to_le_bytes())
        }

        pub(crate) fn with(self, other: Self) -> Self {
            Self(self.0 | other.0)
        }

        pub(crate) fn found(self) -> u8 {
            self.0
        }
    }
}

use vector::Classes;

#[cfg(test)]
mod tests {
    use super::*;

    type Form = fn(&[u8], &mut [MaybeUninit<u8>]) -> u8;

    fn check(text: &[u8]) {
        let long: &[Form] = if text.len() >= 16 {
            &[copy_long_by_16]
        } else {
            &[]
        };
        for form in [copy_and_classify as Form].iter().chain(long) {
            // No test byte is zero twice in a row, so a piece that is not copied shows.
            let mut copy = vec![MaybeUninit::new(0); text.len()];
            assert_eq!(form(text, &mut copy), scalar::classes_of(text), "{text:?}");
            // SAFETY: every element was initialized above.
            assert_eq!(unsafe { copy.assume_init_ref() }, text);
        }
    }

    #[test]
    fn each_vector_form_agrees_with_the_scalar_one() {
        let mut state = 0x9e37_79b9_7f4a_7c15_u64;
        let mut random = |bound: usize| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            (state >> 33) as usize % bound
        };
        check(b"");
        for len in 1..=130 {
            let plain = Vec::from_iter((0..len).map(|_| b'#' + random(50) as u8));
            check(&plain);
            for at in 0..len {
                for byte in [
                    0,
                    0x1f,
                    b' ',
                    b'"',
                    b'\\',
                    0x7e,
                    0x7f,
                    0x80,
                    0xff,
                    random(256) as u8,
                ] {
                    let mut text = plain.clone();
                    text[at] = byte;
                    check(&text);
                    text[random(len)] = 1 + random(255) as u8;
                    check(&text);
                }
            }
        }
    }
}
