//! Appends to a `Vec` through a pointer that the compiler can keep in a register.
//!
//! `Vec`'s own methods store its length and load it again for each small write, and an encoder makes
//! dozens of those for a row. See `cargo bench rows`.

use std::mem::MaybeUninit;

use super::simd;

/// Something that text can be appended to: a `Vec<u8>`, or a [`Writer`] on one.
pub trait Output {
    fn writing<T>(&mut self, write: impl FnOnce(&mut Writer<'_>) -> T) -> T;
}

/// The end of a `Vec`. Pass it only to functions that are inlined, and give any other the `Vec` with
/// [`Writer::with_vec`].
pub struct Writer<'a> {
    vec: &'a mut Vec<u8>,
    /// All three point into the buffer of `vec`, which is initialized up to `at`, and ends at `end`.
    start: *mut u8,
    at: *mut u8,
    end: *mut u8,
}

impl Output for Vec<u8> {
    #[inline(always)]
    fn writing<T>(&mut self, write: impl FnOnce(&mut Writer<'_>) -> T) -> T {
        let (start, at, end) = pointers(self);
        let mut writer = Writer {
            vec: self,
            start,
            at,
            end,
        };
        let outcome = write(&mut writer);
        writer.store_len();
        outcome
    }
}

impl Output for Writer<'_> {
    #[inline(always)]
    fn writing<T>(&mut self, write: impl FnOnce(&mut Writer<'_>) -> T) -> T {
        write(self)
    }
}

#[inline(always)]
fn pointers(vec: &mut Vec<u8>) -> (*mut u8, *mut u8, *mut u8) {
    let start = vec.as_mut_ptr();
    (
        start,
        start.wrapping_add(vec.len()),
        start.wrapping_add(vec.capacity()),
    )
}

#[cold]
#[inline(never)]
fn grow(vec: &mut Vec<u8>, len: usize) {
    vec.reserve(len);
}

impl Writer<'_> {
    /// The length of the `Vec`, including what was there before.
    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "it is a position")]
    pub fn len(&self) -> usize {
        self.at.addr() - self.start.addr()
    }

    #[inline(always)]
    fn store_len(&mut self) {
        let len = self.len();
        // SAFETY: the buffer is initialized up to `at`.
        unsafe { self.vec.set_len(len) };
    }

    #[inline(always)]
    pub fn with_vec<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        self.store_len();
        let outcome = write(self.vec);
        (self.start, self.at, self.end) = pointers(self.vec);
        outcome
    }

    /// The `len` bytes at `at`.
    #[inline(always)]
    fn spare(&mut self, len: usize) -> &mut [MaybeUninit<u8>] {
        if self.end.addr() - self.at.addr() < len {
            self.with_vec(|vec| grow(vec, len));
        }
        // SAFETY: they lie in the buffer, to which `self` has the only reference.
        unsafe { std::slice::from_raw_parts_mut(self.at.cast(), len) }
    }

    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        self.spare(bytes.len()).write_copy_of_slice(bytes);
        self.at = self.at.wrapping_add(bytes.len());
    }

    #[inline(always)]
    pub fn push(&mut self, byte: u8) {
        self.put(&[byte]);
    }

    /// Appends up to `len` of `bytes`. A copy of a fixed size needs no call to `memcpy`.
    #[inline(always)]
    pub fn put_first<const N: usize>(&mut self, bytes: &[u8; N], len: usize) {
        self.spare(N).write_copy_of_slice(bytes);
        self.at = self.at.wrapping_add(len.min(N));
    }

    /// Appends `text`, and returns the classes of its bytes.
    #[inline(always)]
    pub(super) fn put_and_classify(&mut self, text: &[u8]) -> u8 {
        let classes = simd::copy_and_classify(text, self.spare(text.len()));
        self.at = self.at.wrapping_add(text.len());
        classes
    }

    /// Removes up to `len` bytes from the end.
    #[inline(always)]
    pub fn remove(&mut self, len: usize) {
        self.at = self.at.wrapping_sub(len.min(self.len()));
    }

    /// The contents of the `Vec`.
    #[inline(always)]
    pub fn written(&mut self) -> &mut [u8] {
        // SAFETY: they are initialized, and `self` has the only reference to the buffer.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_has_the_same_effect_as_the_methods_of_a_vec() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let mut expected = vec![7; random.usize(..3)];
            let mut written = expected.clone();
            written.writing(|out| {
                for _ in 0..random.usize(..30) {
                    let (bytes, len) = ([(); 40].map(|()| random.u8(..)), random.usize(..=40));
                    match random.u8(..5) {
                        0 => out.put(&bytes[..len]),
                        1 => out.put_first(&bytes, len),
                        2 => _ = out.put_and_classify(&bytes[..len]),
                        3 => out.with_vec(|it| it.extend(&bytes[..len])),
                        _ => {
                            out.remove(len);
                            expected.truncate(expected.len().saturating_sub(len));
                            continue;
                        }
                    }
                    expected.extend(&bytes[..len]);
                    assert_eq!(out.written(), expected);
                }
            });
            assert_eq!(written, expected);
        }
    }
}
