//! The hot stages besides the scan, each on its own and in memory.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use binlog::MAGIC;
use binlog::batch::Batch;
use binlog::position::LogOffset;
use binlog::scan::EventScanner;
use bytes::{Bytes, BytesMut};
use cdc::change::format::{ChangeEncoder, ChangeFormat, FormatOptions, MessageMeta};
use cdc::change::rules::{ChangeRules, OnUnknownTable};
use cdc::change::{ChangeBody, ChangeStream, ResumeToken, StreamConfig, StreamStep};
use cdc::executed::ExecutedState;
use cdc::filter::{ConsumerKind, Matcher, TableFilter, TableRules};
use cdc::protocol::mysql::dump::{DumpDecoder, DumpItem};
use cdc::protocol::mysql::packet;
use cdc::schema::SchemaHistory;
use jiff::tz::TimeZone;

use super::{Outcome, format_of};
use crate::runtime;

const BATCH_LEN: usize = 256 << 10;

/// A file that has been scanned.
pub struct Batches(Vec<Arc<Batch>>);

impl Batches {
    pub fn of(file: &Bytes) -> Outcome<Self> {
        let format = format_of(file)?;
        let start = MAGIC.len() + format.event().bytes().len();
        let (mut scanner, mut batches) = (EventScanner::new(format, start as u64), Vec::new());
        while let rest @ [_, ..] = &file[scanner.offset() as usize..] {
            let batch = scanner.scan(&file.slice_ref(&rest[..rest.len().min(BATCH_LEN)]))?;
            if batch.entries().is_empty() {
                return Err("the file is cut off, or has an event of over 256 KiB".into());
            }
            batches.push(Arc::new(batch));
        }
        Ok(Self(batches))
    }

    /// The events as a server sends them.
    pub fn packets(&self) -> Vec<u8> {
        let (mut packets, mut sequence) = (Vec::new(), 0);
        for batch in &self.0 {
            for entry in batch.entries() {
                let payload = [&[0], batch.event(entry).bytes()].concat();
                packet::put(&mut packets, &mut sequence, &payload);
            }
        }
        packets
    }

    /// Goes through the change stream, in the format of that name or in none, and counts the rows.
    pub fn changes(&self, format: Option<&str>) -> Outcome<u64> {
        let format: Option<ChangeFormat> = format
            .map(|name| clap::ValueEnum::from_str(name, false))
            .transpose()?;
        let options = FormatOptions {
            time_zone: TimeZone::UTC,
            canal_gtids: false,
            name: "main".into(),
            debezium: Default::default(),
        };
        let mut encoder = format.map(|format| ChangeEncoder::new(format, options));
        let setup = StreamConfig {
            tables: [].into_iter().collect(),
            rules: Arc::new(ChangeRules {
                on_unknown_table: OnUnknownTable::Number,
                ..ChangeRules::default()
            }),
            needs: format.unwrap_or(ChangeFormat::CanalJson).needs(),
            schemas: SchemaHistory::default(),
            advances_schemas: true,
        };
        let offset = self.0.first().map_or(0, |first| first.start());
        let mut stream = ChangeStream::new(
            setup,
            ResumeToken::before(LogOffset { file: 0, offset }),
            ExecutedState::default(),
        );
        let (name, mut batches) = (Arc::<str>::from("binlog.000001"), self.0.iter());
        let (mut out, mut rows) = (Vec::new(), 0);
        loop {
            match stream.advance()? {
                StreamStep::Change => {
                    let change = stream.change();
                    if let ChangeBody::Rows(some) = change.body {
                        rows += some.count() as u64;
                    }
                    if let Some(encoder) = &mut encoder {
                        out.clear();
                        encoder.write(&change, MessageMeta::default(), &mut out)?;
                    }
                }
                StreamStep::Read => match batches.next() {
                    Some(it) => {
                        stream.supply(0, Arc::clone(&name), Arc::clone(it), 0..it.entries().len())
                    }
                    None => return Ok(rows),
                },
                _ => return Err("the file has a transaction that must be read twice".into()),
            }
        }
    }

    /// Sends batches to so many threads that wait in their runtimes, each once all have received
    /// the one before. Counts the arrivals.
    pub fn fan_out(&self, cores: usize) -> Outcome<usize> {
        let (confirm, confirmations) = mpsc::sync_channel(cores);
        thread::scope(|scope| {
            let queues = Vec::from_iter((0..cores).map(|_| {
                let ((sender, receiver), confirm) = (runtime::channel(1), confirm.clone());
                scope.spawn(move || {
                    runtime::block_on(async {
                        while receiver.recv().await.is_some() && confirm.send(()).is_ok() {}
                    })
                });
                sender
            }));
            let mut arrivals = 0;
            for batch in self.0.iter().cycle().take(2000) {
                (queues.iter()).for_each(|it| it.send_evicting(Arc::clone(batch)));
                for _ in 0..cores {
                    confirmations.recv_timeout(Duration::from_secs(10))?;
                    arrivals += 1;
                }
            }
            Ok(arrivals)
        })
    }
}

/// Takes the events out of a server's packets, as ingest does, and counts their bytes.
pub fn unpack(packets: &[u8]) -> Outcome<usize> {
    let (mut decoder, mut input, mut len) = (DumpDecoder::default(), BytesMut::new(), 0);
    for read in packets.chunks(BATCH_LEN) {
        input.extend_from_slice(read);
        while let Some(item) = decoder.decode(&mut input)? {
            if let DumpItem::Events(events) = item {
                len += events.len();
            }
        }
    }
    Ok(len)
}

/// Appends text as the contents of a JSON string.
pub fn escape(text: &[u8], out: &mut Vec<u8>) {
    cdc::change::text::escape::CANAL.put(out, text);
}

/// One subscription's patterns, compiled.
pub struct Patterns(Arc<TableFilter>);

impl Patterns {
    pub fn compile(include: Vec<String>) -> Outcome<Self> {
        let rules = TableRules {
            include,
            ..TableRules::default()
        };
        Ok(Self(Arc::new(TableFilter::compile(&[rules])?)))
    }

    /// How many of the tables pass, with nothing cached at first and so many looks at each.
    pub fn passing(&self, tables: &[(String, String)], looks: usize) -> Outcome<usize> {
        let (mut matcher, mut count) = (Matcher::new(Arc::clone(&self.0)), 0);
        for (database, table) in tables.iter().cycle().take(tables.len() * looks) {
            count += usize::from(matcher.passes(0, ConsumerKind::Changes, database, table)?);
        }
        Ok(count / looks)
    }
}
