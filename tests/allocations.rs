//! Scanning and filtering allocate for each batch, and never for an event.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use binrelay::measured::{ScanAndFilter, sample_file};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes unchanged to the system allocator. The default `realloc` calls `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Allocations, batches and events of one pass, after another has warmed the filter's cache.
fn measure(transactions: usize, batch_len: usize) -> (usize, usize, usize) {
    let file = sample_file(transactions).unwrap();
    let mut pass = ScanAndFilter::new(file, r"shop\..*", r"shop\.audit").unwrap();
    pass.run(batch_len).unwrap();
    let before = ALLOCATIONS.get();
    let counts = pass.run(batch_len).unwrap();
    assert!(counts.events_sent > transactions && counts.events_sent < counts.events);
    (ALLOCATIONS.get() - before, counts.batches, counts.events)
}

#[test]
fn ten_times_the_events_in_a_batch_allocate_no_more() {
    let (few, _, few_events) = measure(200, usize::MAX);
    let (many, batches, many_events) = measure(2000, usize::MAX);
    assert!(batches == 1 && many_events > 9 * few_events);
    assert_eq!(many, few);
}

#[test]
fn a_batch_allocates_a_few_times() {
    let (fixed, ..) = measure(200, usize::MAX);
    let (allocations, batches, events) = measure(50_000, 256 << 10);
    assert!(events > 1000 * batches);
    assert!(
        allocations <= fixed + 6 * batches,
        "{allocations} for {batches} batches"
    );
}
