//! Writes a [`PacketBuffer`] to a socket, and reads its deferred events on the way.

use std::fs::File;
use std::io;
use std::sync::Arc;

use cdc::protocol::mysql::packet::{self, EVENT_HEAD_LEN};

use super::{DEFERRED_LEN_MIN, DeferredPart, LARGE_WRITE_LEN, PacketBuffer, SMALL_WRITE_LEN};
use crate::feed::BatchCache;
use crate::runtime::{self, Socket};
use crate::server::mysql::dump::DumpError;
use crate::store::packet_file::{PacketFile, STEP_LEN};
use crate::store::{LogFile, StoreError};

const UNPOOLED_CAPACITY: usize = SMALL_WRITE_LEN + DEFERRED_LEN_MIN;

/// The sending half of a dump's connection.
pub(crate) struct PacketWriter<'a> {
    pub socket: Socket,
    pub batch_cache: &'a BatchCache,
    /// The binlog file that deferred events are read from. Flush them before changing it.
    pub file: Option<Arc<LogFile>>,
}

type OpenLogFile = (Arc<LogFile>, Arc<File>);

impl PacketWriter<'_> {
    pub(crate) async fn flush(&mut self, packets: &mut PacketBuffer<'_>) -> Result<(), DumpError> {
        let Some(spill) = packets.deferred.iter().find_map(|part| part.spill.clone()) else {
            return self.write_all(packets).await;
        };
        let too_slow = async { Err(spill.too_slow().await.into()) };
        Box::pin(runtime::select(self.write_all(packets), too_slow)).await
    }

    /// Everything before it must be flushed.
    pub(crate) async fn write_packet_file(&mut self, file: &Arc<PacketFile>) -> io::Result<()> {
        let mut offset = 0;
        while let len @ 1.. = STEP_LEN.min(file.len - offset) {
            if let Some(cached) = file.cached(offset, len) {
                let sent = self.socket.offer_file(cached, offset as u64, len)?;
                offset += sent;
                if sent < len {
                    self.socket.writable().await?;
                }
            } else {
                let (file, len) = (Arc::clone(file), len.min(UNPOOLED_CAPACITY));
                let mut piece = runtime::spawn_blocking(move || file.read(offset, len)).await?;
                self.socket.write(&mut piece).await?;
                offset += len;
            }
        }
        Ok(())
    }

    async fn write_all(&mut self, packets: &mut PacketBuffer<'_>) -> Result<(), DumpError> {
        packets.savepoint = None;
        (packets.borrowed).try_send(&mut packets.bytes, |pieces| self.socket.offer(pieces));
        if let Some(first) = packets.deferred.first().map(|part| part.at) {
            let file = self.open_file(packets).await.inspect_err(|_| {
                // Ends the output before the first deferred event, so that an error can follow.
                let header = first - EVENT_HEAD_LEN;
                packets.sequence = packets.bytes[header + packet::SEQUENCE_AT];
                packets.bytes.truncate(header);
                packets.deferred.clear();
            })?;
            packets.take_pooled_buffer();
            let (rest, mut copied) = (packets.bytes.split_off(first), 0);
            for part in std::mem::take(&mut packets.deferred) {
                (packets.bytes).extend_from_slice(&rest[copied..part.at - first]);
                copied = part.at - first;
                // Half an event has been sent, so no error packet can follow.
                let written = self.write_deferred(part, file.as_ref(), packets).await;
                written.map_err(io::Error::other)?;
            }
            packets.bytes.extend_from_slice(&rest[copied..]);
        }
        self.socket.write(&mut packets.bytes).await?;
        if !packets.is_pooled {
            packets.bytes.shrink_to(UNPOOLED_CAPACITY);
        }
        Ok(())
    }

    /// Opens the binlog file if an event of it is deferred, so that retention cannot remove the
    /// rest of an event that is partly sent.
    async fn open_file(
        &self,
        packets: &PacketBuffer<'_>,
    ) -> Result<Option<OpenLogFile>, StoreError> {
        let is_needed = packets.deferred.iter().any(|part| part.spill.is_none());
        let Some(file) = self.file.as_ref().filter(|_| is_needed) else {
            return Ok(None);
        };
        let handle = match file.open_cached() {
            Some(handle) => handle,
            None => {
                let file = Arc::clone(file);
                runtime::spawn_blocking(move || file.open()).await?
            }
        };
        Ok(Some((Arc::clone(file), Arc::new(handle))))
    }

    async fn write_deferred(
        &mut self,
        mut part: DeferredPart,
        file: Option<&OpenLogFile>,
        packets: &mut PacketBuffer<'_>,
    ) -> Result<(), DumpError> {
        let write_len = if packets.is_pooled {
            LARGE_WRITE_LEN
        } else {
            UNPOOLED_CAPACITY
        };
        while part.len > 0 {
            if packets.bytes.len() >= write_len {
                self.socket.write(&mut packets.bytes).await?;
            }
            let len = part.len.min(write_len - packets.bytes.len());
            let piece = match &part.spill {
                Some(spill) => spill.read(len).await?.into(),
                None => {
                    let (file, handle) = file.expect("the file is set before its events are added");
                    (self.batch_cache.bytes((file, handle), part.offset, len)).await?
                }
            };
            packets.bytes.extend_from_slice(&piece);
            (part.offset, part.len) = (part.offset + piece.len() as u64, part.len - piece.len());
        }
        Ok(())
    }
}
