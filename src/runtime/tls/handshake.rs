//! The TLS handshake, which rustls performs. It does no I/O.

use std::io;

use bytes::{Buf, BytesMut};
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};

use super::records::{self, KeySchedule, RecordLayer};

pub(crate) struct Handshake {
    side: Side,
    /// How much of the input rustls may see. It gets one record at a time, so that it leaves those
    /// after the handshake alone.
    offered_len: usize,
}

enum Side {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

enum Progress {
    Continues,
    NeedsInput,
    MayWrite,
}

impl From<UnbufferedClientConnection> for Handshake {
    fn from(client: UnbufferedClientConnection) -> Self {
        Self {
            side: Side::Client(client),
            offered_len: 0,
        }
    }
}

impl From<UnbufferedServerConnection> for Handshake {
    fn from(server: UnbufferedServerConnection) -> Self {
        Self {
            side: Side::Server(server),
            offered_len: 0,
        }
    }
}

impl Handshake {
    /// Consumes `input` and appends to `output`. Returns false if it needs more input.
    pub(in crate::runtime) fn advance(
        &mut self,
        input: &mut BytesMut,
        output: &mut Vec<u8>,
    ) -> io::Result<bool> {
        loop {
            let offered = &mut input[..self.offered_len];
            let ((used, progress), is_handshaking) = match &mut self.side {
                Side::Client(it) => (
                    handle(it.process_tls_records(offered), output)?,
                    it.is_handshaking(),
                ),
                Side::Server(it) => (
                    handle(it.process_tls_records(offered), output)?,
                    it.is_handshaking(),
                ),
            };
            input.advance(used);
            self.offered_len -= used;
            match progress {
                Progress::Continues => {}
                Progress::MayWrite if !is_handshaking => return Ok(true),
                _ => match records::complete_len(&input[self.offered_len..])? {
                    Some(len) => self.offered_len += len,
                    None => return Ok(false),
                },
            }
        }
    }

    /// `received` is what followed the handshake.
    pub(in crate::runtime) fn finish(self, received: &[u8]) -> io::Result<RecordLayer> {
        let extracted = match self.side {
            Side::Client(it) => (it.dangerous_into_kernel_connection())
                .map(|(secrets, keys)| (secrets, Box::new(keys) as Box<dyn KeySchedule>)),
            Side::Server(it) => (it.dangerous_into_kernel_connection())
                .map(|(secrets, keys)| (secrets, Box::new(keys) as Box<dyn KeySchedule>)),
        };
        let (secrets, schedule) = extracted.map_err(io::Error::other)?;
        RecordLayer::new(secrets, schedule, received)
    }
}

/// Returns how much input was used.
fn handle<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    output: &mut Vec<u8>,
) -> io::Result<(usize, Progress)> {
    let progress = match status.state.map_err(io::Error::other)? {
        ConnectionState::EncodeTlsData(mut data) => {
            let start = output.len();
            if let Err(EncodeError::InsufficientSize(size)) = data.encode(&mut []) {
                output.resize(start + size.required_size, 0);
            }
            (data.encode(&mut output[start..])).map_err(io::Error::other)?;
            Progress::Continues
        }
        ConnectionState::TransmitTlsData(data) => {
            data.done();
            Progress::Continues
        }
        ConnectionState::BlockedHandshake => Progress::NeedsInput,
        ConnectionState::WriteTraffic(_) => Progress::MayWrite,
        _ => return Err(io::Error::other("the peer ended the TLS handshake")),
    };
    Ok((status.discard, progress))
}
