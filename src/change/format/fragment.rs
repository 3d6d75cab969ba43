//! Output that is built once and copied many times.

use foldhash::HashMap;

use crate::change::layout::Layout;

const SHORT_LEN: usize = 32;
/// Beyond this many columns in all, a cache starts again.
const CACHED_FIELDS_MAX: usize = 1 << 17;

/// Most are short enough for a copy of a fixed size, which needs no call to `memcpy`.
#[derive(Debug, Clone, Default)]
pub struct Fragment {
    short: [u8; SHORT_LEN],
    whole: Box<[u8]>,
}

impl Fragment {
    pub fn build(write: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut whole = Vec::new();
        write(&mut whole);
        Self {
            short: std::array::from_fn(|at| whole.get(at).copied().unwrap_or(0)),
            whole: whole.into(),
        }
    }

    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>) {
        if self.whole.len() <= SHORT_LEN {
            let end = out.len() + self.whole.len();
            out.extend_from_slice(&self.short);
            out.truncate(end);
        } else {
            out.extend_from_slice(&self.whole);
        }
    }
}

/// What a format has built for each layout.
pub struct PerLayout<T> {
    built: HashMap<u64, T>,
    fields: usize,
}

impl<T> Default for PerLayout<T> {
    fn default() -> Self {
        Self {
            built: HashMap::default(),
            fields: 0,
        }
    }
}

impl<T> PerLayout<T> {
    #[inline]
    pub fn get(&mut self, layout: &Layout, build: impl FnOnce() -> T) -> &mut T {
        if self.fields > CACHED_FIELDS_MAX {
            *self = Self::default();
        }
        self.built.entry(layout.id).or_insert_with(|| {
            self.fields += layout.fields.len() + 8;
            build()
        })
    }
}

/// Ends a JSON object or array whose every member was followed by a comma.
#[inline]
pub fn close(out: &mut Vec<u8>, bracket: u8) {
    match out.last_mut() {
        Some(last @ b',') => *last = bracket,
        _ => out.push(bracket),
    }
}
