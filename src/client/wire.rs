//! MySQL packets over a socket, for either end.

use std::io;

use bytes::BytesMut;
use cdc::protocol::mysql::packet;

use crate::runtime::Socket;
use crate::runtime::tls::Handshake;

pub(crate) struct PacketStream {
    pub socket: Socket,
    /// Received and not yet taken.
    pub input: BytesMut,
    /// The number of the next packet to send.
    pub sequence: u8,
    output: Vec<u8>,
}

impl PacketStream {
    pub(crate) fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: BytesMut::new(),
            sequence: 0,
            output: Vec::new(),
        }
    }

    pub(crate) fn start_exchange(&mut self) {
        self.sequence = 0;
    }

    pub(crate) async fn receive(&mut self, len_max: usize) -> io::Result<Vec<u8>> {
        loop {
            let taken = packet::take(&mut self.input, &mut self.sequence, len_max);
            match taken.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))? {
                Some(payload) => return Ok(payload),
                None => self.fill().await?,
            }
        }
    }

    /// Reads more into [`PacketStream::input`].
    pub(crate) async fn fill(&mut self) -> io::Result<()> {
        match self.socket.read(&mut self.input).await? {
            0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the connection was closed",
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn queue(&mut self, payload: &[u8]) {
        packet::put(&mut self.output, &mut self.sequence, payload);
    }

    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        self.socket.write(&mut self.output).await
    }

    pub(crate) async fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        self.queue(payload);
        self.flush().await
    }

    pub(crate) async fn start_tls(&mut self, handshake: Handshake) -> io::Result<()> {
        // A client's first TLS record can arrive in the same read as its request for TLS.
        self.socket.start_tls(handshake, self.input.split()).await
    }
}
