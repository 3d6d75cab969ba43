//! Reuses large output buffers, since page faults on new memory cost more than filling it.

use std::sync::{Mutex, PoisonError};

use bytes::Bytes;

const CAPACITY_MIN: usize = 128 << 10;
const TOTAL_CAPACITY_MAX: usize = 8 << 20;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// An empty buffer with room for at least `capacity` bytes, and at most twice that.
pub fn take(capacity: usize) -> Vec<u8> {
    if capacity < CAPACITY_MIN {
        return Vec::with_capacity(capacity);
    }
    let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
    let fits = |it: &Vec<u8>| (capacity..=2 * capacity).contains(&it.capacity());
    match spare.iter().rposition(fits) {
        Some(index) => spare.remove(index),
        // The margin lets it serve a slightly larger request later.
        None => Vec::with_capacity(capacity * 5 / 4),
    }
}

/// Keeps `buffer` for [`take`], in place of the oldest ones.
pub fn give_back(mut buffer: Vec<u8>) {
    if (CAPACITY_MIN..TOTAL_CAPACITY_MAX).contains(&buffer.capacity()) {
        buffer.clear();
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        spare.push(buffer);
        while spare.iter().map(Vec::capacity).sum::<usize>() > TOTAL_CAPACITY_MAX {
            spare.remove(0);
        }
    }
}

/// Shares `buffer`, and gives it back once the last reference is dropped.
pub fn freeze(buffer: Vec<u8>) -> Bytes {
    struct Owner(Vec<u8>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            give_back(std::mem::take(&mut self.0));
        }
    }
    Bytes::from_owner(Owner(buffer))
}
