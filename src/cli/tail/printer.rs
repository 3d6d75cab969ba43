//! Writes changes to standard output in large pieces.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use cdc::change::format::{BatchIds, ChangeEncoder, ChangeFormat, FormatOptions, MessageMeta};
use cdc::change::parallel::{EncoderFactory, ParallelStream, SegmentEncoder};
use cdc::change::{Change, StreamError};

use super::output::{ChangeOutput, Fallible, WriteError};

/// Small enough to stay in a core's cache.
const FLUSH_LEN: usize = 128 << 10;

pub(super) struct Printer {
    format: (ChangeFormat, FormatOptions),
    buffer: OutputBuffer,
    /// Standard output without its line buffer, which would search every write for a newline.
    output: File,
}

/// Encoded changes that have one batch id.
struct OutputBuffer {
    encoder: ChangeEncoder,
    ids: Arc<BatchIds>,
    meta: MessageMeta,
    bytes: Vec<u8>,
}

impl OutputBuffer {
    fn new((format, options): (ChangeFormat, FormatOptions), ids: Arc<BatchIds>) -> Self {
        Self {
            encoder: ChangeEncoder::new(format, options),
            ids,
            meta: MessageMeta::default(),
            bytes: Vec::new(),
        }
    }

    #[inline]
    fn add(&mut self, change: &Change<'_>) -> Result<(), StreamError> {
        self.encoder.write(change, self.meta, &mut self.bytes)
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(16 * FLUSH_LEN);
    }
}

impl SegmentEncoder for OutputBuffer {
    fn begin(&mut self) {
        self.clear();
        self.meta = self.ids.issue();
    }

    fn encode(&mut self, change: &Change<'_>) -> bool {
        self.add(change).is_ok()
    }

    fn announce(&mut self) {
        self.ids.deliver(self.meta);
    }

    fn output_len(&self) -> usize {
        self.bytes.len()
    }
}

impl Printer {
    pub(super) fn new(format: ChangeFormat, options: FormatOptions) -> io::Result<Self> {
        Ok(Self {
            buffer: OutputBuffer::new((format, options.clone()), Arc::default()),
            format: (format, options),
            output: io::stdout().as_fd().try_clone_to_owned()?.into(),
        })
    }
}

impl ChangeOutput for Printer {
    fn print(&mut self, stream: &ParallelStream) -> Fallible {
        if self.buffer.bytes.is_empty() {
            self.buffer.meta = self.buffer.ids.next();
        }
        self.buffer.add(&stream.change())?;
        if self.buffer.bytes.len() >= FLUSH_LEN {
            self.flush()?;
        }
        Ok(())
    }

    fn encoder_factory(&self) -> Option<EncoderFactory> {
        let (format, ids) = (self.format.clone(), Arc::clone(&self.buffer.ids));
        Some(Box::new(move || {
            Box::new(OutputBuffer::new(format.clone(), Arc::clone(&ids)))
        }))
    }

    fn print_encoded(&mut self, stream: &mut ParallelStream) -> Fallible {
        self.flush()?;
        let encoded: &mut OutputBuffer = stream.encoded();
        self.buffer.encoder.continue_after(&mut encoded.encoder);
        Ok(self.output.write_all(&encoded.bytes).map_err(WriteError)?)
    }

    fn flush(&mut self) -> Fallible {
        let written = self.output.write_all(&self.buffer.bytes);
        self.buffer.clear();
        Ok(written.map_err(WriteError)?)
    }

    /// What came before an error is still printed.
    fn finish(&mut self, read: Fallible) -> Fallible {
        read.and(self.flush())
    }
}
