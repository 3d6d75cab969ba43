//! Follows one binlog dump: verifies that it continues the log, and then appends its events.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use binlog::event::Event;
use binlog::format::FormatDescription;
use binlog::gtid::GtidSet;
use binlog::{FIRST_EVENT, gtid_event};
use bytes::{Buf, Bytes};
use cdc::protocol::mysql::ProtocolError;
use cdc::protocol::mysql::dump::DumpItem;

use super::{Ingest, IngestError, SchemaConnection};
use crate::client::BinlogStream;
use crate::status::{self, State};

/// The minimum time between two reads of the source's variables.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// The head of a file, as far as it has arrived.
pub(super) struct FileHead {
    pub name: String,
    pub format: FormatDescription,
    pub gtids: GtidSet,
    /// The events that came with it.
    pub events: Bytes,
}

impl FileHead {
    /// Continues after the fake ROTATE that named the file.
    pub(super) async fn read(stream: &mut BinlogStream, name: String) -> Result<Self, IngestError> {
        let (name, format) = read_format(stream, name).await?;
        let mut head = Self {
            name,
            format,
            gtids: GtidSet::default(),
            events: Bytes::new(),
        };
        // From 5.6 on, the server writes the GTIDs before a file along with its description.
        let mut expected = if head.format.version.number >= 50_605 {
            2
        } else {
            0
        };
        while expected > 0
            && let DumpItem::Events(more) = stream.next().await?
        {
            let mut rest = &more[..];
            while expected > 0
                && let Ok(Some(event)) = Event::first(rest, head.format.has_checksums)
            {
                rest = &rest[event.len()..];
                let gtids = event
                    .verify_checksum()
                    .and_then(|()| gtid_event::previous_gtids(event));
                let gtids = gtids.map_err(ProtocolError::from)?;
                // Only MariaDB's notice of encryption can come between them.
                let is_notice = event.kind() == binlog::event::EventType::START_ENCRYPTION;
                expected = if is_notice { expected - 1 } else { 0 };
                head.gtids = gtids.unwrap_or_default();
            }
            head.events = [&head.events[..], &more[..]].concat().into();
        }
        Ok(head)
    }
}

async fn read_format(
    stream: &mut BinlogStream,
    mut name: String,
) -> Result<(String, FormatDescription), IngestError> {
    loop {
        match stream.next().await? {
            DumpItem::Format(event) => {
                return Ok((
                    name,
                    FormatDescription::parse(&event).map_err(ProtocolError::from)?,
                ));
            }
            DumpItem::File(next) => name = next,
            DumpItem::Heartbeat => {}
            _ => return Err(ProtocolError("a file has no format description".into()).into()),
        }
    }
}

impl Ingest {
    /// Follows a stream that was asked for from `offset` of the last file, or of the first to be.
    pub(super) async fn follow(
        &mut self,
        mut stream: BinlogStream,
        offset: u64,
        mut session: SchemaConnection,
        followed: &mut bool,
    ) -> Result<Infallible, IngestError> {
        if self.appender.writer().last_transaction().is_some() {
            let new_events = self.verify(&mut stream, offset).await?;
            self.appender.append(new_events)?;
            // After an error, only an event or a heartbeat shows that the source works again.
            self.appender.meter().update(|values| {
                if values.state == State::Starting {
                    values.state = State::Streaming;
                    values.last_progress_at = Some(status::now());
                }
            });
        }
        let resumed_at = self.appender.writer().committed();
        let (mut refreshed, mut refresh_due) = (Instant::now(), false);
        loop {
            // One sync covers all the commits that arrived during the last.
            if stream.take_ack_request()
                && let Some((file, offset)) = self.appender.writer().log().sync_events()?
            {
                stream.acknowledge(&file.name, offset).await?;
            }
            match self.next_item(&mut stream, &mut session).await? {
                DumpItem::Events(events) => self.appender.append(events)?,
                DumpItem::File(name) => {
                    let head = FileHead::read(&mut stream, name).await?;
                    // A change of `gtid_mode` starts a new file.
                    refresh_due = *followed && !head.format.version.is_mariadb();
                    self.appender
                        .begin_file(&head.name, head.format, &head.gtids, None)?;
                    self.appender.append(head.events)?;
                }
                DumpItem::Heartbeat => {
                    self.appender.note_heartbeat()?;
                    if !*followed {
                        self.announce(followed);
                    }
                }
                _ => return Err(ProtocolError("the binlog stream ended".into()).into()),
            }
            if !*followed && self.appender.writer().committed() > resumed_at {
                self.announce(followed);
            }
            if refresh_due && refreshed.elapsed() >= REFRESH_INTERVAL {
                (refreshed, refresh_due) = (Instant::now(), false);
                session.needs_variables = true;
            }
        }
    }

    fn announce(&self, followed: &mut bool) {
        *followed = true;
        if let Some(end) = self.appender.writer().log().end() {
            tracing::info!(
                "source {}: following {} at {end}",
                self.settings.name,
                self.url()
            );
        }
    }

    /// Compares the stream with the log from `offset` to its end, and returns the events beyond.
    async fn verify(&self, stream: &mut BinlogStream, offset: u64) -> Result<Bytes, IngestError> {
        let writer = self.appender.writer();
        let (name, format) = read_format(stream, String::new()).await?;
        let Some((file, _)) = writer.last_transaction() else {
            return Ok(Bytes::new());
        };
        let (theirs, ours) = (format.event(), file.format.event());
        if name != file.name
            || (theirs.timestamp(), theirs.server_id()) != (ours.timestamp(), ours.server_id())
        {
            return Err(self.diverged(format!("its {} is another file of that name", file.name)));
        }
        let end = writer.committed().offset;
        let mut at = if offset == FIRST_EVENT {
            file.body_start()
        } else {
            offset
        };
        let mut events = Bytes::new();
        while at < end {
            let DumpItem::Events(more) = stream.next().await? else {
                let cause = format!("its {} ends at {at}, and ours at {end}", file.name);
                return Err(self.diverged(cause));
            };
            events = more;
            let len = (end - at).min(events.len() as u64) as usize;
            if !writer.holds(at, &events[..len])? {
                let cause = format!("its {} differs from ours after offset {at}", file.name);
                return Err(self.diverged(cause));
            }
            events.advance(len);
            at += len as u64;
        }
        Ok(events)
    }
}
