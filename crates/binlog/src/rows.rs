//! Rows events, and how their rows are split into cells.

use std::io::Read;
use std::ops::Range;

use bytes::Bytes;

use super::DecodeError;
use super::compressed;
use super::event::{EVENT_LEN_MAX, Event, EventType};
use super::format::FormatDescription;
use super::limits::DecodeLimits;
use super::reader::ByteReader;
use super::value::{big_endian, json_diff, little_endian};

/// A block ends with the row that takes it past one of these, so that memory has a bound.
const BLOCK_CELLS_MAX: usize = 1 << 18;
const BLOCK_LEN_MAX: usize = 4 << 20;

/// Keeps offsets into a buffer, and into the values rebuilt after it, within 32 bits.
const BUFFER_LEN_MAX: usize = 64 << 20;

const PARTIAL_UPDATE: u8 = 39;
const HAS_JSON_EDITS: u64 = 1;
/// A flag of a rows event: the session had `foreign_key_checks=0`.
pub const NO_FOREIGN_KEY_CHECKS: u16 = 2;
/// Another: MySQL 9.6 has logged the cascades as rows.
const LOGS_CASCADES: u16 = 16;

/// What a rows event does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Operation {
    /// Each row has only an after image.
    #[default]
    Insert,
    /// Each row has a before and an after image.
    Update,
    /// Each row has only a before image.
    Delete,
}

impl Operation {
    /// The operation of an event whose type [is rows](EventType::is_rows).
    #[inline]
    pub fn of(event: Event<'_>) -> Self {
        match event.kind().0 {
            20 | 23 | 30 | 166 | 169 => Self::Insert,
            22 | 25 | 32 | 168 | 171 => Self::Delete,
            _ => Self::Update,
        }
    }
}

/// How to find the end of a column's value. Except in `Fixed`, the number is the size of the length
/// before the value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CellSize {
    /// Every value has this many bytes.
    Fixed(u8),
    /// A string.
    Prefixed(u8),
    /// A binary JSON document, or the edits of a partial update.
    Json(u8),
    /// A value in one of MariaDB's COMPRESSED columns.
    Compressed(u8),
}

/// What a row image says about one column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cell<'a> {
    /// The image does not include the column.
    Absent,
    /// A partial JSON update whose old document is not in the row, so that the new one cannot be
    /// rebuilt.
    JsonDiffOnly,
    /// SQL NULL.
    Null,
    /// A value for [`ColumnCodec::decode`](crate::value::ColumnCodec::decode), without its length.
    Bytes(&'a [u8]),
}

impl Cell<'_> {
    /// Whether it is NULL or a value.
    #[inline]
    pub fn is_known(self) -> bool {
        matches!(self, Self::Null | Self::Bytes(_))
    }
}

/// A [`Cell`] without a borrow. Offsets past the block's `data` point into the rebuilt values.
#[derive(Debug, Clone, Copy)]
struct CellSpan {
    start: u32,
    len: u32,
}

impl CellSpan {
    const ABSENT: u32 = u32::MAX;
    const JSON_DIFF_ONLY: u32 = u32::MAX - 1;
    const NULL: u32 = u32::MAX - 2;

    #[inline(always)]
    fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }

    fn marker(len: u32) -> Self {
        Self { start: 0, len }
    }
}

/// Splits a rows event into cells, one block of rows at a time. Nearly every event is one block.
/// Reuse it for many events, since it keeps its buffers.
#[derive(Debug, Default)]
pub struct RowBlock {
    /// The event's operation.
    pub operation: Operation,
    /// The index in the event of the block's first row.
    pub first_row: u32,
    /// The number of rows in the current block.
    pub row_count: usize,
    /// Whether any cell is a partial JSON update without its old document.
    pub has_json_diff_only: bool,
    /// Whether a server that applies the rows must check foreign keys and run their cascades.
    pub checks_foreign_keys: bool,
    kind: u8,
    flags: u16,
    /// A buffer that holds the event's rows. It is kept for the next event, which may be in it too.
    data: Bytes,
    /// Where those rows are.
    rows: Range<usize>,
    /// Where the block starts in `data`, and where each of its images ends.
    bounds: Vec<u32>,
    unread: usize,
    width: usize,
    is_partial: bool,
    /// Whether every image holds every column, with no JSON edits.
    is_full: bool,
    /// The columns that each image holds.
    present: [Vec<u8>; 2],
    /// The width for which both of those hold every column, or else zero.
    full_width: usize,
    /// The first `span_count` are those of the current block.
    spans: Vec<CellSpan>,
    span_count: usize,
    rebuilt: Vec<u8>,
    /// The edits of each partial JSON update that could not be applied. The cell's `start` indexes
    /// this.
    edits: Vec<CellSpan>,
    limits: DecodeLimits,
}

/// The parts of a rows event, from which another can be built. The rows are decompressed.
#[derive(Debug, Clone, Copy)]
pub struct RowsEventParts<'a> {
    /// The event's type.
    pub kind: EventType,
    /// The event's operation.
    pub operation: Operation,
    /// The flags in the event's post-header.
    pub flags: u16,
    /// The number of columns.
    pub width: usize,
    /// For each image of a row, a bit for each column that it holds.
    pub present: &'a [Vec<u8>],
    /// Whether every image holds every column, with no JSON edits.
    pub is_full: bool,
    /// A buffer that holds the row images.
    pub data: &'a Bytes,
    /// The length of all the event's row images, in this block and in others.
    pub event_len: usize,
    /// Where the first image starts in `data`, and where each ends.
    pub bounds: &'a [u32],
}

impl<'a> RowsEventParts<'a> {
    /// The part of `data` that holds the block's rows.
    pub fn rows(&self) -> &'a [u8] {
        let [start, end] = [self.bounds.first(), self.bounds.last()]
            .map(|bound| bound.map_or(0, |&it| it as usize));
        &self.data[start..end]
    }
}

/// A row before or after a change.
#[derive(Debug, Clone, Copy)]
pub struct RowImage<'a> {
    spans: &'a [CellSpan],
    /// A copy of the block's `data`, which saves an indirection for most cells.
    data: &'a [u8],
    block: &'a RowBlock,
}

impl<'a> RowImage<'a> {
    /// An image in which every column is absent.
    pub fn emptied(self) -> Self {
        Self { spans: &[], ..self }
    }

    /// The cell of the column with this index.
    #[inline(always)]
    pub fn cell(&self, column: usize) -> Cell<'a> {
        let Some(&span) = self.spans.get(column) else {
            return Cell::Absent;
        };
        match self.data.get(span.range()) {
            Some(bytes) => Cell::Bytes(bytes),
            None if span.len == CellSpan::NULL => Cell::Null,
            None => self.block.cell(span),
        }
    }

    /// The logged edits of a partial JSON update that could not be applied. [`json_diff::edits`]
    /// reads them.
    pub fn json_edits(&self, column: usize) -> Option<&'a [u8]> {
        let lost = self
            .spans
            .get(column)
            .filter(|it| it.len == CellSpan::JSON_DIFF_ONLY)?;
        let CellSpan { start, len } = *self.block.edits.get(lost.start as usize)?;
        self.block.data.get(start as usize..)?.get(..len as usize)
    }
}

impl RowBlock {
    /// An empty block that decodes within `limits`.
    pub fn new(limits: &DecodeLimits) -> Self {
        Self {
            limits: *limits,
            ..Self::default()
        }
    }

    /// Starts on `event`, which must lie inside `buffer`. `width` is the number of columns in its
    /// table map.
    #[inline]
    pub fn open(
        &mut self,
        buffer: &Bytes,
        event: Event<'_>,
        format: &FormatDescription,
        width: usize,
    ) -> Result<(), DecodeError> {
        let kind = event.kind();
        let mut body = ByteReader::new(event.body());
        body.take(format.table_id_len())?;
        let cascades = if format.version.is_mariadb() {
            0
        } else {
            LOGS_CASCADES
        };
        (self.kind, self.flags) = (kind.0, body.u16()?);
        self.checks_foreign_keys = self.flags & (NO_FOREIGN_KEY_CHECKS | cascades) == 0;
        if kind.is_rows_v2() {
            let extra_len = usize::from(body.u16()?).checked_sub(2);
            body.take(extra_len.ok_or(DecodeError::Truncated)?)?;
        }
        if body.packed()? != width as u64 {
            return Err(DecodeError::Invalid(
                "a rows event and its table map differ in their number of columns",
            ));
        }
        self.operation = Operation::of(event);
        let present = body.take(self.images() * width.div_ceil(8))?;
        // Servers set the spare bits.
        let has_all = present.iter().all(|&byte| byte == 0xff);
        self.is_partial = kind.0 == PARTIAL_UPDATE;
        self.is_full = !self.is_partial;
        if !has_all || self.full_width != width || width == 0 {
            self.set_present(present, width);
        }
        let rows = body.rest();
        if let 166..=171 = kind.0 {
            self.data = compressed::inflate_mariadb(rows, &self.limits)?.into();
            self.rows = 0..self.data.len();
        } else {
            if !std::ptr::eq(&self.data[..], &buffer[..]) {
                self.data = buffer.slice(..buffer.len().min(BUFFER_LEN_MAX));
            }
            let start = rows.as_ptr().addr().wrapping_sub(buffer.as_ptr().addr());
            self.rows = start..start.wrapping_add(rows.len());
            if self.data.get(self.rows.clone()).is_none() {
                (self.data, self.rows) = (buffer.slice_ref(rows), 0..rows.len());
            }
        }
        (self.width, self.unread, self.first_row, self.row_count) = (width, self.rows.start, 0, 0);
        Ok(())
    }

    /// `bitmaps` has one for each image of the event.
    #[inline(never)]
    fn set_present(&mut self, bitmaps: &[u8], width: usize) {
        let len = width.div_ceil(8);
        let both = [&bitmaps[..len], &bitmaps[bitmaps.len() - len..]];
        for (present, bitmap) in self.present.iter_mut().zip(both) {
            bitmap.clone_into(present);
            if let Some(last) = present.last_mut() {
                *last &= 0xff >> (width.next_multiple_of(8) - width);
            }
        }
        let has_all = self.present.iter().all(|present| count(present) == width);
        self.full_width = if has_all { width } else { 0 };
        self.is_full &= has_all;
    }

    /// Leaves only these rows of the event that was just opened. Each range comes from the `bounds`
    /// of an earlier pass over the same event and buffer.
    pub fn keep_rows(&mut self, rows: &[Range<u32>]) {
        let range = |it: &Range<u32>| it.start as usize..it.end as usize;
        self.rows = match rows {
            [] => 0..0,
            [only] => range(only),
            _ => {
                let mut kept = Vec::with_capacity(rows.iter().map(|it| it.len()).sum());
                rows.iter()
                    .for_each(|it| kept.extend_from_slice(&self.data[range(it)]));
                self.data = kept.into();
                0..self.data.len()
            }
        };
        self.unread = self.rows.start;
    }

    /// Releases the event's buffer.
    pub fn close(&mut self) {
        (self.data, self.rows, self.unread, self.row_count) = (Bytes::new(), 0..0, 0, 0);
        self.rebuilt.clear();
        self.rebuilt.shrink_to(BLOCK_LEN_MAX);
    }

    /// Whether the event has rows after the current block.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.unread < self.rows.end
    }

    /// Splits the next block, of at most `rows_max` rows. `sizes` has an item for each column.
    #[inline]
    pub fn advance(&mut self, sizes: &[CellSize], rows_max: usize) -> Result<(), DecodeError> {
        self.first_row += self.row_count as u32;
        (self.row_count, self.has_json_diff_only) = (0, false);
        self.span_count = 0;
        self.edits.clear();
        self.rebuilt.clear();
        let start = self.unread;
        self.bounds.clear();
        self.bounds.push(start as u32);
        while self.has_more()
            && self.row_count < rows_max
            && self.span_count < BLOCK_CELLS_MAX
            && self.unread - start + self.rebuilt.len() < BLOCK_LEN_MAX
        {
            let row_start = self.unread;
            for image in 0..self.images() {
                let span_count = self.span_count + sizes.len();
                if self.spans.len() < span_count {
                    self.spans
                        .resize(span_count, CellSpan::marker(CellSpan::ABSENT));
                }
                if !(self.is_full && self.split_full_image(sizes)) {
                    self.split_image(sizes, image)?;
                }
                self.span_count = span_count;
                self.bounds.push(self.unread as u32);
            }
            if self.unread == row_start {
                return Err(DecodeError::Invalid("a rows event has data and no columns"));
            }
            self.row_count += 1;
        }
        Ok(())
    }

    /// The row's images before and after the change. In an image that the operation lacks, all
    /// cells are absent.
    #[inline(always)]
    pub fn row(&self, index: usize) -> (RowImage<'_>, RowImage<'_>) {
        let row_len = self.width * self.images();
        let before_len = match self.operation {
            Operation::Insert => 0,
            _ => self.width,
        };
        let (before, after) =
            self.spans[..self.span_count][index * row_len..][..row_len].split_at(before_len);
        let image = |spans| RowImage {
            spans,
            data: &self.data,
            block: self,
        };
        (image(before), image(after))
    }

    /// Becomes a copy of `other`'s current block as `operation`, with `added` after the cells of each
    /// before and after image. With `repeats_before`, the before image is the after image too.
    /// [`RowBlock::parts`] still describes the original event.
    pub fn extend_from(
        &mut self,
        other: &Self,
        (operation, repeats_before): (Operation, bool),
        added: [&[Cell<'_>]; 2],
    ) {
        let (mut spans, mut rebuilt) = (std::mem::take(&mut self.spans), other.rebuilt.clone());
        let added = added.map(|cells| {
            Vec::from_iter(cells.iter().map(|cell| match cell {
                Cell::Absent | Cell::JsonDiffOnly => CellSpan::marker(CellSpan::ABSENT),
                Cell::Null => CellSpan::marker(CellSpan::NULL),
                Cell::Bytes(bytes) => {
                    let start = (other.data.len() + rebuilt.len()) as u32;
                    rebuilt.extend_from_slice(bytes);
                    CellSpan {
                        start,
                        len: bytes.len() as u32,
                    }
                }
            }))
        });
        spans.clear();
        for (before, after) in (0..other.row_count).map(|row| other.row(row)) {
            let images = [before, if repeats_before { before } else { after }];
            let has_image = [
                operation != Operation::Insert,
                operation != Operation::Delete,
            ];
            for side in (0..2).filter(|&side| has_image[side]) {
                spans.extend(images[side].spans.iter().chain(&added[side]));
            }
        }
        *self = Self {
            operation,
            width: other.width + added[0].len(),
            span_count: spans.len(),
            spans,
            rebuilt,
            data: other.data.clone(),
            rows: other.rows.clone(),
            bounds: other.bounds.clone(),
            present: other.present.clone(),
            edits: other.edits.clone(),
            ..*other
        };
    }

    /// The current block as it is logged.
    pub fn parts(&self) -> RowsEventParts<'_> {
        RowsEventParts {
            kind: EventType(self.kind),
            operation: self.operation,
            flags: self.flags,
            width: self.width,
            present: &self.present[..self.images()],
            is_full: self.is_full,
            data: &self.data,
            event_len: self.rows.len(),
            bounds: &self.bounds,
        }
    }

    #[inline]
    fn images(&self) -> usize {
        1 + usize::from(self.operation == Operation::Update)
    }

    #[cold]
    fn cell(&self, span: CellSpan) -> Cell<'_> {
        let (start, len) = (span.start as usize, span.len as usize);
        if let Some(bytes) = self.data.get(span.range()) {
            return Cell::Bytes(bytes);
        }
        match span.len {
            CellSpan::NULL => Cell::Null,
            CellSpan::ABSENT => Cell::Absent,
            CellSpan::JSON_DIFF_ONLY => Cell::JsonDiffOnly,
            _ => Cell::Bytes(&self.rebuilt[start - self.data.len()..][..len]),
        }
    }

    /// The fast path. Returns false, also for invalid data, to leave the image to
    /// [`RowBlock::split_image`].
    #[inline(always)]
    fn split_full_image(&mut self, sizes: &[CellSize]) -> bool {
        let data = &self.data[..self.rows.end];
        let mut at = self.unread + sizes.len().div_ceil(8);
        let Some(null_bytes) = data.get(self.unread..at) else {
            return false;
        };
        let spans = &mut self.spans[self.span_count..][..sizes.len()];
        let mut nulls = 0;
        for (column, (size, span)) in sizes.iter().zip(spans).enumerate() {
            nulls = match column % 8 {
                0 => null_bytes[column / 8],
                _ => nulls >> 1,
            };
            if nulls & 1 != 0 {
                *span = CellSpan::marker(CellSpan::NULL);
                continue;
            }
            let len = match *size {
                CellSize::Fixed(len) => len.into(),
                CellSize::Prefixed(width) | CellSize::Json(width) => {
                    let Some(len) = data.get(at..at + usize::from(width)) else {
                        return false;
                    };
                    at += len.len();
                    match *len {
                        [low] => low.into(),
                        [low, high] => u16::from_le_bytes([low, high]).into(),
                        _ => little_endian(len) as u32,
                    }
                }
                CellSize::Compressed(_) => return false,
            };
            *span = CellSpan {
                start: at as u32,
                len,
            };
            at += len as usize;
        }
        if at <= data.len() {
            self.unread = at;
        }
        at <= data.len()
    }

    #[inline(never)]
    fn split_image(&mut self, sizes: &[CellSize], image: usize) -> Result<(), DecodeError> {
        let (data, present) = (&self.data[..], &self.present[image][..]);
        let mut reader = ByteReader::new(&data[self.unread..self.rows.end]);
        let mut edited: &[u8] = &[];
        if self.is_partial && image == 1 && reader.packed()? & HAS_JSON_EDITS != 0 {
            let documents = sizes.iter().filter(|it| matches!(it, CellSize::Json(_)));
            edited = reader.take(documents.count().div_ceil(8))?;
        }
        let nulls = reader.take(count(present).div_ceil(8))?;
        let (mut seen, mut documents) = (0, 0);
        for (column, &size) in sizes.iter().enumerate() {
            let index = self.span_count + column;
            documents += usize::from(matches!(size, CellSize::Json(_)));
            if !bit(present, column) {
                self.spans[index] = CellSpan::marker(CellSpan::ABSENT);
                continue;
            }
            seen += 1;
            if bit(nulls, seen - 1) {
                self.spans[index] = CellSpan::marker(CellSpan::NULL);
                continue;
            }
            let len = match size {
                CellSize::Fixed(len) => len.into(),
                CellSize::Prefixed(width) | CellSize::Json(width) | CellSize::Compressed(width) => {
                    little_endian(reader.take(width.into())?) as usize
                }
            };
            let start = (self.rows.end - reader.rest().len()) as u32;
            let stored = reader.take(len)?;
            let rebuilt_start = self.rebuilt.len();
            match size {
                CellSize::Compressed(_) => inflate(stored, &mut self.rebuilt, &self.limits)?,
                CellSize::Json(_) if bit(edited, documents - 1) => {
                    let Cell::Bytes(old) = self.cell(self.spans[index - self.width]) else {
                        self.has_json_diff_only = true;
                        self.spans[index] = CellSpan {
                            start: self.edits.len() as u32,
                            len: CellSpan::JSON_DIFF_ONLY,
                        };
                        self.edits.push(CellSpan {
                            start,
                            len: len as u32,
                        });
                        continue;
                    };
                    let mut document = Vec::new();
                    json_diff::apply(old, stored, &mut document, &self.limits)?;
                    self.rebuilt.append(&mut document);
                }
                _ => {
                    let len = len as u32;
                    self.spans[index] = CellSpan { start, len };
                    continue;
                }
            }
            if self.rebuilt.len() > 2 * EVENT_LEN_MAX {
                return Err(DecodeError::Invalid("a row unpacks to more than 2 GiB"));
            }
            self.spans[index] = CellSpan {
                start: (data.len() + rebuilt_start) as u32,
                len: (self.rebuilt.len() - rebuilt_start) as u32,
            };
        }
        self.unread = self.rows.end - reader.rest().len();
        Ok(())
    }
}

#[inline]
fn count(bits: &[u8]) -> usize {
    bits.iter().map(|byte| byte.count_ones() as usize).sum()
}

#[inline]
fn bit(bits: &[u8], index: usize) -> bool {
    (bits.get(index / 8)).is_some_and(|byte| byte >> (index % 8) & 1 != 0)
}

/// A header byte of zero, and the value; or a method, a flag and a width, the length, and zlib.
fn inflate(stored: &[u8], out: &mut Vec<u8>, limits: &DecodeLimits) -> Result<(), DecodeError> {
    const ZLIB: u8 = 8;
    const WITHOUT_WRAPPER: u8 = 8;
    let (&header, rest) = stored.split_first().unwrap_or((&0, &[]));
    if header == 0 {
        out.extend_from_slice(rest);
        return Ok(());
    }
    let mut reader = ByteReader::new(rest);
    let len = big_endian(reader.take(usize::from(header & 7))?);
    limits.check_decompressed_size(len)?;
    if header >> 4 != ZLIB {
        return Err(DecodeError::Invalid("a compressed column has a bad header"));
    }
    let packed = reader.rest();
    let read = match header & WITHOUT_WRAPPER {
        0 => (flate2::bufread::ZlibDecoder::new(packed).take(len + 1)).read_to_end(out),
        _ => (flate2::bufread::DeflateDecoder::new(packed).take(len + 1)).read_to_end(out),
    };
    if read.map_err(compressed::decompression_error)? as u64 != len {
        return Err(DecodeError::Invalid(
            "a compressed column has a wrong length",
        ));
    }
    Ok(())
}
