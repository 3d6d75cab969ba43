//! Writes changes to standard output in large pieces.

use std::error::Error;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use cdc::change::format::{BatchIds, ChangeEncoder, ChangeFormat, FormatOptions, MessageMeta};
use cdc::change::parallel::{EncoderFactory, ParallelStream, SegmentEncoder};
use cdc::change::{Change, StreamError};

/// Small enough to stay in a core's cache.
const FLUSH_LEN: usize = 128 << 10;

pub(super) struct Printer {
    format: (ChangeFormat, FormatOptions),
    buffer: OutputBuffer,
    /// Standard output without its line buffer, which would search every write for a newline.
    output: File,
    has_lost_reader: bool,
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
            has_lost_reader: false,
        })
    }

    #[inline]
    pub(super) fn print(&mut self, change: &Change<'_>) -> Result<(), Box<dyn Error>> {
        if self.buffer.bytes.is_empty() {
            self.buffer.meta = self.buffer.ids.next();
        }
        self.buffer.add(change)?;
        if self.buffer.bytes.len() >= FLUSH_LEN {
            self.flush()?;
        }
        Ok(())
    }

    pub(super) fn encoder_factory(&self) -> EncoderFactory {
        let (format, ids) = (self.format.clone(), Arc::clone(&self.buffer.ids));
        Box::new(move || Box::new(OutputBuffer::new(format.clone(), Arc::clone(&ids))))
    }

    /// Prints what an encoder from [`Printer::encoder_factory`] has written.
    pub(super) fn print_encoded(&mut self, stream: &mut ParallelStream) -> Result<(), String> {
        self.flush()?;
        let encoded: &mut OutputBuffer = stream.encoded();
        self.buffer.encoder.continue_after(&mut encoded.encoder);
        let written = self.output.write_all(&encoded.bytes);
        self.check(written)
    }

    pub(super) fn flush(&mut self) -> Result<(), String> {
        let written = self.output.write_all(&self.buffer.bytes);
        self.buffer.clear();
        self.check(written)
    }

    fn check(&mut self, written: io::Result<()>) -> Result<(), String> {
        written.map_err(|error| {
            self.has_lost_reader |= error.kind() == io::ErrorKind::BrokenPipe;
            format!("cannot write the output: {error}")
        })
    }

    /// Whether the output was closed, as by `head`. That is no failure.
    pub(super) fn has_lost_reader(&self) -> bool {
        self.has_lost_reader
    }
}
