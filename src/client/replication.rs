//! The replication commands: binlog status, file listings and the binlog dump.

use std::time::{Duration, Instant};

use binlog::gtid::GtidSet;
use cdc::protocol::mysql::ProtocolError;
use cdc::protocol::mysql::dump::{
    DumpDecoder, DumpItem, DumpRequest, INPUT_ROOM_MIN, semi_sync_ack,
};
use cdc::protocol::mysql::reply::{Row, ServerError};
use serde::{Deserialize, Serialize};

use super::buffer_pool::BufferPool;
use super::read_pacer::ReadPacer;
use super::wire::PacketStream;
use super::{ClientError, Connection, within};
use crate::runtime;

/// How long a stream may run before it yields to timers and stop requests.
const TURN_MAX: Duration = Duration::from_millis(20);

/// Where a server's binlog ended when it was asked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BinlogStatus {
    pub file: String,
    pub offset: u64,
    /// MariaDB answers this separately, so there it may be slightly later than the offset.
    pub gtids: GtidSet,
}

impl Connection {
    /// The names and lengths of the server's binlog files, oldest first.
    pub(crate) async fn binlog_files(&mut self) -> Result<Vec<(String, u64)>, ClientError> {
        self.query("SHOW BINARY LOGS")
            .await?
            .iter()
            .map(file_and_offset)
            .collect()
    }

    pub(crate) async fn binlog_end(&mut self) -> Result<BinlogStatus, ClientError> {
        // MySQL 8.4 dropped the old spelling, and MariaDB never had the new one.
        let rows = match self.query("SHOW MASTER STATUS").await {
            Err(error) if error.server_code() == Some(ServerError::SYNTAX) => {
                self.query("SHOW BINARY LOG STATUS").await?
            }
            outcome => outcome?,
        };
        let row = rows.first().ok_or_else(|| {
            ClientError::Unsupported("the server keeps no binlog; start it with --log-bin".into())
        })?;
        let (file, offset) = file_and_offset(row)?;
        Ok(BinlogStatus {
            file,
            offset,
            gtids: match row.get(4) {
                Some(Some(text)) if !self.version().is_mariadb() => parse_gtids(text)?,
                _ => self.executed_gtids().await?,
            },
        })
    }

    /// Empty on servers without GTIDs. Needs no privilege.
    pub(crate) async fn executed_gtids(&mut self) -> Result<GtidSet, ClientError> {
        let name = if self.version().is_mariadb() {
            "gtid_binlog_pos"
        } else {
            "gtid_executed"
        };
        parse_gtids(&self.variable(name).await?.unwrap_or_default())
    }

    /// Makes the next dump semi-synchronous, and returns whether the server waits for such dumps.
    pub(crate) async fn request_semi_sync(&mut self) -> Result<bool, ClientError> {
        // MySQL 9 knows only the second, and MariaDB only the first.
        (self.query("SET @rpl_semi_sync_slave = 1, @rpl_semi_sync_replica = 1")).await?;
        self.requests_semi_sync = true;
        self.is_semi_sync_enabled().await
    }

    pub(crate) async fn is_semi_sync_enabled(&mut self) -> Result<bool, ClientError> {
        let value = match self.variable("rpl_semi_sync_source_enabled").await? {
            None => self.variable("rpl_semi_sync_master_enabled").await?,
            found => found,
        };
        Ok(matches!(value.as_deref(), Some("1" | "ON")))
    }

    /// Starts a stream of the files' own bytes. With `server_id` 0 it ends at the binlog's end and
    /// disconnects no other replica.
    pub(crate) async fn dump(
        mut self,
        server_id: u32,
        (file, offset): (&str, u32),
        heartbeat: Duration,
    ) -> Result<BinlogStream, ClientError> {
        // Old servers take these for the plain user variables that they are. 'NONE' says that we
        // know of checksums; the file's events keep theirs.
        let period = heartbeat.as_nanos();
        self.query(&format!(
            "SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', \
             @master_heartbeat_period = {period}, @source_heartbeat_period = {period}, \
             @mariadb_slave_capability = 4"
        ))
        .await?;
        let version = self.version();
        let flags = if version.is_mariadb() {
            DumpRequest::ANNOTATE_OR_HEARTBEAT_V2
        } else {
            0
        };
        self.request(&DumpRequest::by_position(flags, server_id, file, offset))
            .await?;
        let silence_max = match version.number {
            // No heartbeats yet: TCP keep-alive has to do.
            ..50_500 => Duration::from_secs(3600),
            _ => heartbeat.saturating_mul(3).max(Duration::from_secs(3)),
        };
        Ok(BinlogStream {
            wire: self.wire,
            decoder: DumpDecoder::new(self.requests_semi_sync),
            silence_max,
            pace: ReadPacer::default(),
            chunks: BufferPool::default(),
            yielded_at: Instant::now(),
        })
    }
}

pub(crate) struct BinlogStream {
    wire: PacketStream,
    decoder: DumpDecoder,
    silence_max: Duration,
    pace: ReadPacer,
    chunks: BufferPool,
    yielded_at: Instant,
}

impl BinlogStream {
    /// Whether a commit among the events returned so far waits for [`BinlogStream::acknowledge`].
    pub(crate) fn take_ack_request(&mut self) -> bool {
        self.decoder.take_ack_request()
    }

    pub(crate) async fn acknowledge(&mut self, file: &str, offset: u64) -> Result<(), ClientError> {
        self.wire.start_exchange();
        let ack = semi_sync_ack(file, offset);
        within(self.silence_max, async { Ok(self.wire.send(&ack).await?) }).await
    }

    /// The next item, which is never [`DumpItem::Error`].
    pub(crate) async fn next(&mut self) -> Result<DumpItem, ClientError> {
        loop {
            match self.decoder.decode(&mut self.wire.input)? {
                Some(DumpItem::Error(error)) => return Err(error.into()),
                Some(item) => return Ok(item),
                None => self.chunks.make_room(&mut self.wire.input),
            }
            if let Some(pause) = self.pace.pause() {
                runtime::sleep(pause).await;
            }
            let before = self.wire.input.len();
            within(self.silence_max, async { Ok(self.wire.fill().await?) }).await?;
            let input = &self.wire.input;
            // Decrypting leaves some room even after a read that filled the buffer.
            let is_drained = input.capacity() - input.len() >= INPUT_ROOM_MIN;
            let now = Instant::now();
            self.pace.note(input.len() - before, is_drained, now);
            // On epoll, reads never wait while the server is faster.
            if now - self.yielded_at >= TURN_MAX {
                runtime::yield_now().await;
                self.yielded_at = now;
            }
        }
    }
}

fn file_and_offset(row: &Row) -> Result<(String, u64), ClientError> {
    if let [Some(file), Some(offset), ..] = &row[..]
        && let Ok(offset) = offset.parse()
    {
        return Ok((file.clone(), offset));
    }
    Err(ProtocolError("a binlog listing has no file and offset".into()).into())
}

fn parse_gtids(text: &str) -> Result<GtidSet, ClientError> {
    text.parse()
        .map_err(|error| ProtocolError(format!("{error}")).into())
}
