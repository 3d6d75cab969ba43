//! The keys to set and to delete, in the order of the log. No I/O.

use std::ops::Range;

/// What Redis and the protocol add to a command.
const OVERHEAD_LEN: usize = 48;

#[derive(Default)]
pub(super) struct KeyBatch {
    /// Keys and values are appended here, and then [added](KeyBatch::add).
    pub bytes: Vec<u8>,
    commands: Vec<(Range<usize>, Option<Range<usize>>)>,
}

impl KeyBatch {
    /// Without a value, the key is deleted.
    pub(super) fn add(&mut self, key: Range<usize>, value: Option<Range<usize>>) {
        self.commands.push((key, value));
    }

    pub(super) fn count(&self) -> usize {
        self.commands.len()
    }

    /// Keeps the first `count` commands.
    pub(super) fn truncate(&mut self, count: usize) {
        self.commands.truncate(count);
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len() + self.commands.len() * OVERHEAD_LEN
    }

    pub(super) fn commands(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        (self.commands.iter()).map(|(key, value)| {
            (
                &self.bytes[key.clone()],
                value.clone().map(|it| &self.bytes[it]),
            )
        })
    }
}
