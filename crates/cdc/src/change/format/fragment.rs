//! Output that is built once and copied many times.

use crate::change::text::{Output, Writer};

/// Prebuilt output. Most fragments fit `SHORT_LEN`, and a fixed-size copy needs no call to
/// `memcpy`.
#[derive(Debug, Clone)]
pub(super) struct Fragment<const SHORT_LEN: usize = 32> {
    short: [u8; SHORT_LEN],
    whole: Vec<u8>,
}

impl<const SHORT_LEN: usize> Default for Fragment<SHORT_LEN> {
    fn default() -> Self {
        Self {
            short: [0; SHORT_LEN],
            whole: Vec::new(),
        }
    }
}

impl<const SHORT_LEN: usize> Fragment<SHORT_LEN> {
    pub(super) fn build(write: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut fragment = Self::default();
        fragment.rebuild(write);
        fragment.whole.shrink_to_fit();
        fragment
    }

    /// Replaces its contents, and keeps its memory.
    #[inline]
    pub(super) fn rebuild(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.whole.clear();
        write(&mut self.whole);
        let len = self.whole.len().min(SHORT_LEN);
        self.short[..len].copy_from_slice(&self.whole[..len]);
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.whole.len()
    }

    #[inline(always)]
    pub(super) fn put(&self, out: &mut impl Output) {
        out.writing(
            #[inline(always)]
            |out| match self.len() <= SHORT_LEN {
                true => out.put_first(&self.short, self.len()),
                false => out.put(&self.whole),
            },
        );
    }
}

/// A fragment that depends on a `K`, which seldom changes.
pub(super) struct KeyedFragment<K, const SHORT_LEN: usize = 32>(Option<K>, Fragment<SHORT_LEN>);

impl<K, const SHORT_LEN: usize> Default for KeyedFragment<K, SHORT_LEN> {
    fn default() -> Self {
        Self(None, Fragment::default())
    }
}

impl<K: PartialEq, const SHORT_LEN: usize> KeyedFragment<K, SHORT_LEN> {
    /// Calls `write` only if `key` is not the last one.
    #[inline(always)]
    pub(super) fn get(&mut self, key: K, write: impl FnOnce(&mut Vec<u8>)) -> &Fragment<SHORT_LEN> {
        if self.0.as_ref() != Some(&key) {
            self.change(key, write);
        }
        &self.1
    }

    #[cold]
    fn change(&mut self, key: K, write: impl FnOnce(&mut Vec<u8>)) {
        self.1.rebuild(write);
        self.0 = Some(key);
    }
}

/// Ends a JSON object or array whose every member was followed by a comma.
#[inline(always)]
pub(super) fn close(out: &mut impl Output, bracket: u8) {
    out.writing(
        #[inline(always)]
        |out: &mut Writer<'_>| match out.written().last_mut() {
            Some(last @ b',') => *last = bracket,
            _ => out.push(bracket),
        },
    );
}
