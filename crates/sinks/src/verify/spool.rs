//! Keeps the records of a comparison in a temporary file, and reads them back a few keys at a time.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use super::value::hash;

/// Each key belongs to one bucket. A bucket must fit in memory.
const BUCKETS: usize = 1024;
const BLOCK_LEN: usize = 4 << 20;
/// About this much is read back at once.
const PART_LEN: usize = 16 << 20;
const HEADER_LEN: usize = 9;

/// What a [`Record`] says about its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RecordKind {
    /// The source has this row.
    Put,
    /// The source has changed the known columns.
    Patch,
    Delete,
    /// The target has this row.
    Found,
    /// The rest of the source's changes may or may not have reached the target. It has no key.
    Scanned,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Record<'a> {
    pub kind: RecordKind,
    pub key: &'a [u8],
    /// Eight bytes for each column.
    pub cells: &'a [u8],
}

/// Records, in blocks that are sorted by bucket. Several spools append to one file.
pub(super) struct Spool {
    file: Rc<File>,
    /// The offset of each block, and where each bucket starts in it.
    blocks: Vec<(u64, Vec<u32>)>,
    /// How many blocks come before [`RecordKind::Scanned`].
    scanned_at: Option<usize>,
    pending: Vec<u8>,
    /// The bucket and the extent of each record in `pending`.
    extents: Vec<(usize, Range<usize>)>,
    /// Writing is part of callbacks that cannot fail, so the first error waits here.
    error: Option<io::Error>,
}

impl Spool {
    pub(super) fn new(file: Rc<File>) -> Self {
        Self {
            file,
            blocks: Vec::new(),
            scanned_at: None,
            pending: Vec::new(),
            extents: Vec::new(),
            error: None,
        }
    }

    pub(super) fn push(&mut self, Record { kind, key, cells }: Record<'_>) {
        let start = self.pending.len();
        self.pending.push(kind as u8);
        self.pending.extend(
            [key.len(), cells.len()]
                .map(|it| (it as u32).to_le_bytes())
                .as_flattened(),
        );
        self.pending.extend_from_slice(key);
        self.pending.extend_from_slice(cells);
        self.extents
            .push((hash(key) as usize % BUCKETS, start..self.pending.len()));
        if self.pending.len() >= BLOCK_LEN {
            self.write_block();
        }
    }

    pub(super) fn mark_scanned(&mut self) {
        self.write_block();
        self.scanned_at = Some(self.blocks.len());
    }

    fn write_block(&mut self) {
        let (pending, mut extents) = (
            std::mem::take(&mut self.pending),
            std::mem::take(&mut self.extents),
        );
        extents.sort_by_key(|(bucket, _)| *bucket);
        let (mut block, mut starts) = (Vec::with_capacity(pending.len()), Vec::new());
        for (bucket, extent) in extents {
            starts.resize(bucket + 1, block.len() as u32);
            block.extend_from_slice(&pending[extent]);
        }
        starts.resize(BUCKETS + 1, block.len() as u32);
        match self
            .file
            .metadata()
            .and_then(|it| (&*self.file).write_all(&block).map(|()| it.len()))
        {
            Ok(offset) => self.blocks.push((offset, starts)),
            Err(error) => _ = self.error.get_or_insert(error),
        }
    }

    /// Calls `take` with all records of some keys, in their order, until it has had every key.
    pub(super) fn read(
        mut self,
        mut take: impl FnMut(&mut dyn Iterator<Item = Record<'_>>),
    ) -> io::Result<()> {
        self.write_block();
        self.error.take().map_or(Ok(()), Err)?;
        let len: usize = self
            .blocks
            .iter()
            .map(|(_, starts)| starts[BUCKETS] as usize)
            .sum();
        let step = (BUCKETS / len.div_ceil(PART_LEN).max(1)).max(1);
        for first in (0..BUCKETS).step_by(step) {
            let mut part = Vec::new();
            for (number, (offset, starts)) in self.blocks.iter().enumerate() {
                if self.scanned_at == Some(number) {
                    part.push(RecordKind::Scanned as u8);
                    part.extend([0; HEADER_LEN - 1]);
                }
                let (start, end, at) =
                    (starts[first], starts[BUCKETS.min(first + step)], part.len());
                part.resize(at + (end - start) as usize, 0);
                self.file
                    .read_exact_at(&mut part[at..], offset + u64::from(start))?;
            }
            let mut rest = &part[..];
            take(&mut std::iter::from_fn(|| next_record(&mut rest)));
        }
        Ok(())
    }
}

fn next_record<'a>(rest: &mut &'a [u8]) -> Option<Record<'a>> {
    use RecordKind::*;
    let header = rest.split_off(..HEADER_LEN)?;
    let mut field =
        |at: usize| rest.split_off(..u32::from_le_bytes(*header[at..].first_chunk()?) as usize);
    Some(Record {
        kind: *[Put, Patch, Delete, Found, Scanned].get(usize::from(header[0]))?,
        key: field(1)?,
        cells: field(5)?,
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn each_key_gets_its_records_in_order_and_in_one_part() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut spool = Spool::new(Rc::new(tempfile::tempfile().unwrap()));
        let (mut expected, mut found) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for number in 0..20_000_u32 {
            let (key, mut cells) = (
                random.u16(..3000).to_le_bytes(),
                number.to_le_bytes().to_vec(),
            );
            cells.resize(random.usize(4..4000), 0);
            if number == 15_000 {
                spool.mark_scanned();
            }
            spool.push(Record {
                kind: RecordKind::Put,
                key: &key,
                cells: &cells,
            });
            expected
                .entry(key.to_vec())
                .or_default()
                .push((number >= 15_000, cells[..4].to_vec()));
        }
        let mut parts = 0;
        let take = |records: &mut dyn Iterator<Item = Record<'_>>| {
            let (mut part, mut is_scanned) = (BTreeMap::<_, Vec<_>>::new(), false);
            for it in records {
                match it.kind {
                    RecordKind::Scanned => is_scanned = true,
                    _ => part
                        .entry(it.key.to_vec())
                        .or_default()
                        .push((is_scanned, it.cells[..4].to_vec())),
                }
            }
            found.append(&mut part);
            parts += 1;
        };
        spool.read(take).unwrap();
        assert!(parts > 1 && found == expected);
    }
}
