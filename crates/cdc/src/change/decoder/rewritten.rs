//! Turns the rows of a table with masks or conditions into the blocks that are delivered.
//!
//! Each block is split from a new event, so nothing that reads it can reach a hidden value.

use std::ops::Range;

use binlog::build::EventHeader;
use binlog::event::Event;
use binlog::format::FormatDescription;
use binlog::rows::RowBlock;
use bytes::Bytes;

use crate::filter::rows::{EventShape, RowError, RowRules};
use crate::limits;

pub(crate) struct RewrittenRows {
    /// The rows as they are logged.
    pub logged: RowBlock,
    /// How many rows of `logged` are done.
    done: usize,
    /// The index in the logged event of each row of the last delivered block.
    pub numbers: Vec<u32>,
}

impl RewrittenRows {
    pub(crate) fn new() -> Self {
        Self {
            logged: RowBlock::new(limits::get()),
            done: usize::MAX,
            numbers: Vec::new(),
        }
    }

    pub(crate) fn close(&mut self) {
        self.logged.close();
        self.numbers.clear();
    }

    /// Call it when `logged` has been opened.
    pub(crate) fn restart(&mut self) {
        self.done = usize::MAX;
    }

    pub(crate) fn has_more(&self) -> bool {
        self.done < self.logged.row_count || self.logged.has_more()
    }

    /// Fills `block` with the next rows that pass and have one operation, if there are any. Returns
    /// the logged rows that this covers.
    pub(crate) fn advance(
        &mut self,
        block: &mut RowBlock,
        (rules, rows_max): (&RowRules, usize),
        format: &FormatDescription,
    ) -> Result<Range<u32>, RowError> {
        if self.done >= self.logged.row_count {
            self.logged.advance(&rules.sizes, rows_max)?;
            self.done = 0;
        }
        let (logged, start) = (&self.logged, self.done);
        self.done = logged.row_count;
        self.numbers.clear();
        block.close();
        if let Some(first) = rules.find_passing(logged, start)? {
            let shape = EventShape {
                header: EventHeader::without_position(0, false),
                table_id: &[0; 6][..format.table_id_len()],
                ends_statement: (false, false),
            };
            let (mut event, note) = (Vec::new(), |row| {
                self.numbers.push(logged.first_row + row as u32)
            });
            let next = rules.write_event(&mut event, (logged, first), shape, note)?;
            let event = Bytes::from(event);
            block.open(
                &event,
                Event::whole(&event, false)?,
                format,
                rules.sizes.len(),
            )?;
            block.advance(&rules.sizes, usize::MAX)?;
            // Masks may have made them more than a block holds.
            let unsplit =
                (self.numbers.get(block.row_count)).map(|it| (it - logged.first_row) as usize);
            self.done = unsplit.or(next.map(|it| it.0)).unwrap_or(self.done);
        }
        Ok(logged.first_row + start as u32..logged.first_row + self.done as u32)
    }
}
