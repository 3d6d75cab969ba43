//! Gathers entries into one batch, within the memory that a core has for them.

use std::cell::Cell;
use std::rc::Rc;

use crate::binlog::Malformed;
use crate::change::format::canal_protobuf::CanalProtobuf;
use crate::change::format::protobuf::Nested;
use crate::change::{Body, Change, Stopped};
use crate::protocol::canal::{BATCH_HEAD_LEN, ENTRY_FIELD};

/// A batch ends with the entry that takes it over this, whatever the client asks for.
const BATCH_LEN_MAX: usize = 16 << 20;
/// Clients read a packet's length as a signed number.
const PACKET_LEN_MAX: usize = i32::MAX as usize;
const BUDGET_BYTES: usize = 64 << 20;
/// Batches draw on the budget in these steps, and the first is free.
const STEP_LEN: usize = 32 << 10;

/// One core's share of the memory for batches that are being gathered or sent. When stalled clients
/// hold it all, the others get smaller batches; nobody waits.
#[derive(Clone)]
pub struct BatchBudget(Rc<Cell<usize>>);

impl BatchBudget {
    pub fn new(cores: usize) -> Self {
        Self(Rc::new(Cell::new(BUDGET_BYTES / cores)))
    }
}

/// A part of the budget, until it is dropped.
pub struct Lease {
    budget: BatchBudget,
    len: usize,
}

impl Lease {
    /// Grows to cover a batch of `len` bytes, as far as the budget allows.
    fn covers(&mut self, len: usize) -> bool {
        let missing = (len / STEP_LEN * STEP_LEN).saturating_sub(self.len);
        let granted = missing.min(self.budget.0.get());
        self.budget.0.update(|left| left - granted);
        self.len += granted;
        granted == missing
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.0.update(|left| left + self.len);
    }
}

pub struct Gathering {
    /// Starts with room for the packet's head.
    buffer: Vec<u8>,
    lease: Lease,
    /// Of the entries alone, as Canal counts.
    len: usize,
    len_wanted: usize,
    pub is_full: bool,
}

impl Gathering {
    pub fn new(kibibytes: i64, budget: &BatchBudget) -> Self {
        let wanted = usize::try_from(kibibytes).unwrap_or(0).saturating_mul(1024);
        Self {
            buffer: vec![0; BATCH_HEAD_LEN],
            lease: Lease {
                budget: budget.clone(),
                len: 0,
            },
            len: 0,
            len_wanted: wanted.min(BATCH_LEN_MAX),
            is_full: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds the whole change, or nothing.
    #[inline]
    pub fn add(&mut self, encoder: &mut CanalProtobuf, change: &Change<'_>) -> Result<(), Stopped> {
        let (out, rows) = match change.body {
            Body::Rows(rows) => (&mut self.buffer, rows.count()),
            _ => (&mut self.buffer, 0),
        };
        let start = out.len();
        let entry = Nested::<2>::open(out, ENTRY_FIELD);
        let contents = out.len();
        let mut written = encoder.write(change, 0..rows, out);
        if out.len() > PACKET_LEN_MAX {
            written = Err(Malformed::Invalid("its entry is larger than 2 GiB"));
        }
        if let Err(cause) = written {
            out.truncate(start);
            return Err(change.unwritable(cause));
        }
        self.len += out.len() - contents;
        entry.close(out);
        self.is_full = !self.lease.covers(self.len) || self.len > self.len_wanted;
        Ok(())
    }

    /// Keep the lease until the buffer is sent.
    pub fn finish(self) -> (Vec<u8>, Lease) {
        (self.buffer, self.lease)
    }
}
