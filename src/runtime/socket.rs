//! A TCP connection that can switch to TLS.
//!
//! Dropping an unfinished read or write loses bytes, so the connection must end with it.

use std::io::{self, BufRead, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use bytes::BytesMut;
use monoio::buf::IoBufMut;
use monoio::io::{AsyncReadRent, AsyncWriteRentExt, Splitable};
use monoio::net::TcpStream;
use monoio::net::tcp::{TcpOwnedReadHalf, TcpOwnedWriteHalf};

const READ_LEN_MIN: usize = 4 << 10;
/// How much is encrypted before it is sent.
const TLS_STEP_LEN: usize = 64 << 10;

pub struct Socket {
    reader: Option<TcpOwnedReadHalf>,
    writer: TcpOwnedWriteHalf,
    tls: Option<Box<Tls>>,
}

struct Tls {
    session: rustls::Connection,
    received: BytesMut,
    to_send: Vec<u8>,
}

impl Socket {
    /// Tries each address of `host` in turn.
    pub async fn connect(host: &str, port: u16) -> io::Result<Self> {
        let target = (host.to_owned(), port);
        let addresses: Vec<SocketAddr> =
            super::offload(move || target.to_socket_addrs().map(Iterator::collect)).await?;
        let mut failure = io::Error::other("the host has no address");
        for address in addresses {
            match TcpStream::connect_addr(address).await {
                Ok(stream) => return Self::new(stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Takes over a connection that another thread accepted.
    pub fn adopt(stream: std::net::TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(monoio::utils::is_legacy())?;
        Self::new(TcpStream::from_std(stream)?)
    }

    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let seconds = |count| Some(Duration::from_secs(count));
        stream.set_tcp_keepalive(seconds(60), seconds(10), Some(6))?;
        let (reader, writer) = stream.into_split();
        Ok(Self {
            reader: Some(reader),
            writer,
            tls: None,
        })
    }

    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// As MySQL and Java spell it.
    pub fn tls_version(&self) -> Option<&'static str> {
        match self.tls.as_ref()?.session.protocol_version()? {
            rustls::ProtocolVersion::TLSv1_2 => Some("TLSv1.2"),
            _ => Some("TLSv1.3"),
        }
    }

    /// Shakes hands. `received` is what was already read of the peer's part.
    pub async fn start_tls(
        &mut self,
        mut session: rustls::Connection,
        received: BytesMut,
    ) -> io::Result<()> {
        session.set_buffer_limit(None);
        let tls = self.tls.insert(Box::new(Tls {
            session,
            received,
            to_send: Vec::new(),
        }));
        loop {
            tls.send(&mut self.writer).await?;
            if !tls.session.is_handshaking() {
                return Ok(());
            }
            if !tls.receive(&mut self.reader, READ_LEN_MIN).await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Appends to `buffer`, up to about its capacity. Returns zero when the peer has closed.
    pub async fn read(&mut self, buffer: &mut BytesMut) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            return read_plain(&mut self.reader, buffer).await;
        };
        let start = buffer.len();
        let room = buffer.capacity() - start;
        loop {
            let mut plain = tls.session.reader();
            match plain.fill_buf() {
                Ok([]) => return Ok(buffer.len() - start),
                Ok(chunk) => {
                    let len = chunk.len();
                    buffer.extend_from_slice(chunk);
                    plain.consume(len);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let would_wait = tls.received.is_empty() && buffer.len() > start;
                    if would_wait || !tls.receive(&mut self.reader, room).await? {
                        return Ok(buffer.len() - start);
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Sends all of `buffer` and leaves it empty, with its capacity.
    pub async fn write(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        match &mut self.tls {
            Some(tls) => tls.encrypt_and_send(&mut self.writer, buffer).await?,
            None => write_plain(&mut self.writer, buffer).await?,
        }
        buffer.clear();
        Ok(())
    }

    /// Gives up reading. The future discards what the peer sends and ends when it closes.
    pub fn closed(&mut self) -> impl Future<Output = ()> + use<> {
        let mut receiver = self.receiver();
        async move {
            let mut discarded = BytesMut::new();
            while matches!(receiver.read(&mut discarded).await, Ok(1..)) {
                discarded.clear();
                super::yield_now().await;
            }
        }
    }

    /// Hands reading over, so that it can go on during writes. It does not decrypt.
    pub fn receiver(&mut self) -> Receiver {
        Receiver(self.reader.take())
    }
}

pub struct Receiver(Option<TcpOwnedReadHalf>);

impl Receiver {
    /// As [`Socket::read`].
    pub async fn read(&mut self, buffer: &mut BytesMut) -> io::Result<usize> {
        read_plain(&mut self.0, buffer).await
    }
}

impl Tls {
    /// Gives the session more of the peer's bytes; false if there will be none.
    async fn receive(
        &mut self,
        reader: &mut Option<TcpOwnedReadHalf>,
        read_len: usize,
    ) -> io::Result<bool> {
        if self.received.is_empty() {
            self.received.reserve(read_len);
            if read_plain(reader, &mut self.received).await? == 0 {
                return Ok(false);
            }
        }
        let used = self.session.read_tls(&mut &self.received[..])?;
        bytes::Buf::advance(&mut self.received, used);
        self.session
            .process_new_packets()
            .map_err(io::Error::other)?;
        Ok(used > 0)
    }

    async fn encrypt_and_send(
        &mut self,
        writer: &mut TcpOwnedWriteHalf,
        plain: &[u8],
    ) -> io::Result<()> {
        for step in plain.chunks(TLS_STEP_LEN) {
            self.session.writer().write_all(step)?;
            self.send(writer).await?;
        }
        Ok(())
    }

    async fn send(&mut self, writer: &mut TcpOwnedWriteHalf) -> io::Result<()> {
        self.to_send.clear();
        while self.session.wants_write() {
            self.session.write_tls(&mut self.to_send)?;
        }
        write_plain(writer, &mut self.to_send).await
    }
}

async fn read_plain(
    reader: &mut Option<TcpOwnedReadHalf>,
    buffer: &mut BytesMut,
) -> io::Result<usize> {
    let reader = reader.as_mut().ok_or(io::ErrorKind::NotConnected)?;
    buffer.reserve(READ_LEN_MIN);
    // monoio fills a buffer from its start, so lend it only the free part.
    let (len, capacity) = (buffer.len(), buffer.capacity());
    let (result, lent) = reader
        .read(std::mem::take(buffer).slice_mut(len..capacity))
        .await;
    *buffer = lent.into_inner();
    result
}

async fn write_plain(writer: &mut TcpOwnedWriteHalf, buffer: &mut Vec<u8>) -> io::Result<()> {
    let (result, lent) = writer.write_all(std::mem::take(buffer)).await;
    *buffer = lent;
    result.map(drop)
}
