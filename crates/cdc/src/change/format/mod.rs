//! Writes changes straight into an output buffer, from fragments built once for each table.

pub mod canal;
pub mod canal_json;
pub mod canal_protobuf;
pub mod debezium;
mod fragment;
pub mod plain;
pub mod protobuf;
mod readable;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use binlog::DecodeError;
use jiff::tz::TimeZone;

use self::canal_json::CanalJson;
use self::canal_protobuf::CanalProtobuf;
use self::debezium::options::DebeziumOptions;
use self::debezium::{Debezium, Lines};
use super::rules::ConsumerNeeds;
use super::{Change, ChangeBody, StreamError};

/// The output formats of a change stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ChangeFormat {
    /// For people to read; the layout may change
    Text,
    /// One Canal flat message per line
    CanalJson,
    /// A 4-byte big-endian length, then one Canal entry
    CanalProtobuf,
    /// One {"topic","key","value"} object per line
    DebeziumJson,
}

/// The settings of all formats. Each ignores those of the others.
#[derive(Debug, Clone)]
pub struct FormatOptions {
    /// For TIMESTAMP, except in Debezium's format, which gives UTC.
    pub time_zone: TimeZone,
    /// Fills Canal's `gtid` fields, as its GTID mode does.
    pub canal_gtids: bool,
    /// Debezium's topic prefix.
    pub name: String,
    pub debezium: DebeziumOptions,
}

/// The batch id and time that a message is stamped with.
#[derive(Debug, Clone, Copy, Default)]
pub struct MessageMeta {
    /// Canal's batch id.
    pub batch: u64,
    /// Nanoseconds since 1970.
    pub nanos: u64,
}

impl MessageMeta {
    /// At the present time.
    pub fn now(batch: u64) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let nanos = now.map_or(0, |now| now.as_nanos() as u64);
        Self { batch, nanos }
    }
}

/// Numbers one consumer's batches, so that the numbers never fall although segments get theirs
/// ahead of time. Only the consumer's thread uses it.
#[derive(Debug, Default)]
pub struct BatchIds {
    issued: AtomicU64,
    delivered: AtomicU64,
}

impl BatchIds {
    /// For changes that are delivered now. They share the last id if a segment has the next.
    pub fn next(&self) -> MessageMeta {
        if self.delivered.load(Relaxed) == self.issued.load(Relaxed) {
            self.deliver(self.issue());
        }
        MessageMeta::now(self.delivered.load(Relaxed))
    }

    /// For a segment. Pass it to [`BatchIds::deliver`] when its turn has come.
    pub fn issue(&self) -> MessageMeta {
        MessageMeta::now(self.issued.fetch_add(1, Relaxed) + 1)
    }

    pub fn deliver(&self, meta: MessageMeta) {
        self.delivered.store(meta.batch, Relaxed);
    }

    /// Call it when the undelivered segments are dropped.
    pub fn skip_issued(&self) {
        self.delivered.store(self.issued.load(Relaxed), Relaxed);
    }
}

impl ChangeFormat {
    pub fn needs(self) -> ConsumerNeeds {
        ConsumerNeeds {
            rows_only: self == Self::DebeziumJson,
            snapshot_events: self == Self::DebeziumJson,
            ..ConsumerNeeds::default()
        }
    }
}

/// An encoder for any format, with the framing that a byte stream needs.
pub enum ChangeEncoder {
    Text(TimeZone),
    CanalJson(CanalJson),
    CanalProtobuf(CanalProtobuf),
    Debezium(Box<Debezium>),
}

impl ChangeEncoder {
    pub fn new(format: ChangeFormat, options: FormatOptions) -> Self {
        match format {
            ChangeFormat::Text => Self::Text(options.time_zone),
            ChangeFormat::CanalJson => Self::CanalJson(CanalJson::new(options)),
            ChangeFormat::CanalProtobuf => Self::CanalProtobuf(CanalProtobuf::new(options)),
            ChangeFormat::DebeziumJson => Self::Debezium(Box::new(Debezium::new(options))),
        }
    }

    /// Continues as if it had written the changes that `other` has written since the last call.
    pub fn continue_after(&mut self, other: &mut Self) {
        if let (Self::Debezium(own), Self::Debezium(other)) = (self, other) {
            own.continue_after(other);
        }
    }

    /// Appends the whole change, or nothing.
    pub fn write(
        &mut self,
        change: &Change<'_>,
        now: MessageMeta,
        out: &mut Vec<u8>,
    ) -> Result<(), StreamError> {
        let start = out.len();
        let rows = match change.body {
            ChangeBody::Rows(rows) => 0..rows.count(),
            _ => 0..0,
        };
        let written = match self {
            Self::Text(zone) => readable::write(change, zone, out),
            Self::CanalJson(encoder) => encoder.write(change, rows, now, out).map(|()| {
                if out.len() > start {
                    out.push(b'\n');
                }
            }),
            Self::CanalProtobuf(encoder) => {
                out.extend_from_slice(&[0; 4]);
                encoder.write(change, rows, out).and_then(|()| {
                    let len = u32::try_from(out.len() - start - 4)
                        .map_err(|_| DecodeError::Invalid("its entry is larger than 4 GiB"))?;
                    out[start..start + 4].copy_from_slice(&len.to_be_bytes());
                    Ok(())
                })
            }
            Self::Debezium(encoder) => {
                return (encoder.write(change, now, &mut Lines(out)))
                    .inspect_err(|_| out.truncate(start));
            }
        };
        written.map_err(|cause| {
            out.truncate(start);
            change.unwritable(cause)
        })
    }
}

impl Change<'_> {
    /// The error for a change that an encoder could not write.
    #[cold]
    pub fn unwritable(&self, cause: DecodeError) -> StreamError {
        match self.body {
            ChangeBody::Rows(rows) => {
                let name = &rows.layout.table.name;
                self.stop(format_args!(
                    "a row of {}.{} cannot be read: {cause}",
                    name.database, name.table
                ))
            }
            _ => self.stop(cause),
        }
    }
}
