//! Text that is printed in the reverse order of its pieces, and waits in a temporary file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

const BLOCK_LEN: usize = 1 << 20;

pub(super) struct ReversedText {
    /// Blocks in order. The pieces in each are reversed already.
    file: File,
    block_lens: Vec<usize>,
    /// The pieces of the next block, in order, and where each starts.
    pieces: Vec<u8>,
    starts: Vec<usize>,
}

impl ReversedText {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            file: tempfile::tempfile()?,
            block_lens: Vec::new(),
            pieces: Vec::new(),
            starts: Vec::new(),
        })
    }

    /// Starts a piece, to which the caller appends.
    pub(super) fn piece(&mut self) -> io::Result<&mut Vec<u8>> {
        if self.pieces.len() >= BLOCK_LEN {
            self.write_block()?;
        }
        self.starts.push(self.pieces.len());
        Ok(&mut self.pieces)
    }

    fn write_block(&mut self) -> io::Result<()> {
        let mut block = Vec::with_capacity(self.pieces.len());
        while let Some(start) = self.starts.pop() {
            block.extend(self.pieces.drain(start..));
        }
        self.block_lens.push(block.len());
        self.file.write_all(&block)
    }

    /// The text, in blocks.
    pub(super) fn blocks(&mut self) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
        self.write_block()?;
        let (mut offset, file) = (self.block_lens.iter().sum::<usize>(), &self.file);
        Ok(self.block_lens.iter().rev().map(move |&len| {
            let mut block = vec![0; len];
            offset -= len;
            (file.read_exact_at(&mut block, offset as u64)).map(|()| block)
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_come_back_last_first() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut piece = |_| vec![random.u8(..); random.usize(..BLOCK_LEN / 8)];
        let mut pieces = Vec::from_iter((0..100).map(&mut piece));
        let mut text = ReversedText::new().unwrap();
        (pieces.iter()).for_each(|it| text.piece().unwrap().extend(it));
        pieces.reverse();
        let blocks: io::Result<Vec<_>> = text.blocks().unwrap().collect();
        assert!(blocks.unwrap().concat() == pieces.concat());
    }
}
