//! A TCP connection that can switch to TLS.
//!
//! Dropping an unfinished read or write loses bytes, so the connection must end with it.

use std::fs::File;
use std::io::{self, BufRead, IoSlice, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use monoio::buf::{IoBuf, IoBufMut};
use monoio::io::{AsyncReadRent, AsyncWriteRentExt, Splitable};
use monoio::net::TcpStream;
use monoio::net::tcp::{TcpOwnedReadHalf, TcpOwnedWriteHalf};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::BlockingPool;

/// An address that drops packets must leave time for the next. One lost SYN takes a second.
const ADDRESS_TIME_MAX: Duration = Duration::from_millis(1500);
const READ_LEN_MIN: usize = 4 << 10;
const DIRECT_LEN_MIN: usize = 32 << 10;
/// How much is encrypted before it is sent.
const TLS_STEP_LEN: usize = 64 << 10;

pub(crate) struct Socket {
    reader: Option<TcpOwnedReadHalf>,
    writer: Writer,
    tls: Option<Box<Tls>>,
}

struct Writer {
    half: TcpOwnedWriteHalf,
    /// A duplicate, which another thread can keep. `None` until the socket is first lent.
    shared: Option<Arc<OwnedFd>>,
    output: Output,
    /// It stays set if the borrower has failed.
    is_lent: bool,
}

/// Writes without waiting, and keeps what the kernel does not take.
struct Output {
    /// Its owner keeps it open.
    descriptor: RawFd,
    /// It must be sent before anything else.
    unsent: Vec<u8>,
}

struct Tls {
    session: rustls::Connection,
    received: BytesMut,
}

/// The sending side of a [`Socket`], for a thread that must not wait.
pub(crate) struct LentSocket {
    output: Output,
    tls: Option<Box<Tls>>,
    has_failed: bool,
    _open: Arc<OwnedFd>,
}

impl LentSocket {
    /// Takes all of `bytes`. Returns false if some are left for the socket's owner to send, or if
    /// the connection has failed.
    pub(crate) fn send(&mut self, bytes: &[u8]) -> bool {
        let taken = match &mut self.tls {
            Some(tls) => tls.encrypt(bytes, &mut self.output),
            None => self.output.write_all(bytes),
        };
        self.has_failed |= taken.is_err();
        !self.has_failed && self.output.unsent.is_empty()
    }
}

impl Socket {
    /// Tries each address of `host` in turn. The caller limits the time of the last.
    pub(crate) async fn connect(host: &str, port: u16) -> io::Result<Self> {
        static RESOLVERS: BlockingPool = BlockingPool::new("dns", 16);
        let addresses: Vec<SocketAddr> = match host.parse() {
            Ok(address) => vec![SocketAddr::new(address, port)],
            Err(_) => {
                let target = (host.to_owned(), port);
                (RESOLVERS.run(move || target.to_socket_addrs().map(Iterator::collect))).await?
            }
        };
        let (last, others) =
            (addresses.split_last()).ok_or_else(|| io::Error::other("the host has no address"))?;
        for address in others {
            let attempt = super::timeout(ADDRESS_TIME_MAX, TcpStream::connect_addr(*address));
            if let Some(Ok(stream)) = attempt.await {
                return Self::new(stream);
            }
        }
        Self::new(TcpStream::connect_addr(*last).await?)
    }

    /// Takes over a connection that another thread accepted.
    pub(crate) fn adopt(stream: std::net::TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(monoio::utils::is_legacy())?;
        Self::new(TcpStream::from_std(stream)?)
    }

    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let seconds = |count| Some(Duration::from_secs(count));
        stream.set_tcp_keepalive(seconds(60), seconds(10), Some(6))?;
        let descriptor = stream.as_raw_fd();
        let (reader, half) = stream.into_split();
        Ok(Self {
            reader: Some(reader),
            writer: Writer {
                half,
                shared: None,
                output: Output {
                    descriptor,
                    unsent: Vec::new(),
                },
                is_lent: false,
            },
            tls: None,
        })
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// As MySQL and Java spell it.
    pub(crate) fn tls_version(&self) -> Option<&'static str> {
        match self.tls.as_ref()?.session.protocol_version()? {
            rustls::ProtocolVersion::TLSv1_2 => Some("TLSv1.2"),
            _ => Some("TLSv1.3"),
        }
    }

    /// Performs the TLS handshake. `received` is the part of it that was already read.
    pub(crate) async fn start_tls(
        &mut self,
        mut session: rustls::Connection,
        received: BytesMut,
    ) -> io::Result<()> {
        session.set_buffer_limit(None);
        let tls = self.tls.insert(Box::new(Tls { session, received }));
        loop {
            tls.encrypt(&[], &mut self.writer.output)?;
            self.writer.flush().await?;
            if !tls.session.is_handshaking() {
                return Ok(());
            }
            if !tls.receive(&mut self.reader, READ_LEN_MIN).await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Appends to `buffer`, and grows it only if it is nearly full. Returns zero when the peer has
    /// closed.
    pub(crate) async fn read(&mut self, buffer: &mut BytesMut) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            return read_plain(&mut self.reader, buffer).await;
        };
        buffer.reserve(READ_LEN_MIN);
        let start = buffer.len();
        let room = buffer.capacity() - start;
        loop {
            let mut plain = tls.session.reader();
            match plain.fill_buf() {
                Ok([]) => return Ok(buffer.len() - start),
                Ok(chunk) => {
                    let len = chunk.len().min(buffer.capacity() - buffer.len());
                    buffer.extend_from_slice(&chunk[..len]);
                    plain.consume(len);
                    if buffer.len() == buffer.capacity() {
                        return Ok(room);
                    }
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
    pub(crate) async fn write(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        self.writer.flush().await?;
        match &mut self.tls {
            Some(tls) => tls.encrypt_and_send(&mut self.writer, buffer).await?,
            None => write_plain(&mut self.writer, buffer).await?,
        }
        buffer.clear();
        Ok(())
    }

    /// Sends as much of `pieces` as the kernel takes without waiting, and returns that length. With
    /// TLS it sends nothing.
    pub(crate) fn offer(&self, pieces: &[IoSlice<'_>]) -> usize {
        match self.tls.is_some() || self.has_unsent() {
            false => self.writer.output.send_now(pieces),
            true => 0,
        }
    }

    /// As [`Socket::offer`], for `len` bytes of `file` that are in the page cache. The kernel does
    /// not copy them. Everything before must be written, and there must be no TLS.
    pub(crate) fn offer_file(&self, file: &File, mut offset: u64, len: usize) -> io::Result<usize> {
        assert!(self.tls.is_none() && !self.has_unsent());
        let socket = self.writer.output.descriptor();
        // `sendfile` has no flag for not waiting, and io_uring's sockets are blocking ones.
        rustix::io::ioctl_fionbio(socket, true)?;
        let sent = rustix::fs::sendfile(socket, file, Some(&mut offset), len);
        rustix::io::ioctl_fionbio(socket, monoio::utils::is_legacy())?;
        match sent {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            sent => Ok(sent?),
        }
    }

    /// Completes when the kernel has room for more.
    pub(crate) async fn writable(&mut self) -> io::Result<()> {
        // SAFETY: monoio's halves do not offer this call. They share the stream in the same way, and
        // a wait for room does not touch what a read uses.
        unsafe { &*self.writer.half.0.get() }.writable(false).await
    }

    /// Until [`Socket::take_back`], writes fail. `None` if the process has no descriptor left.
    pub(crate) fn lend(&mut self) -> Option<LentSocket> {
        let writer = &mut self.writer;
        let open = match &writer.shared {
            Some(open) => open,
            None => writer.shared.insert(Arc::new(
                writer.output.descriptor().try_clone_to_owned().ok()?,
            )),
        };
        writer.is_lent = true;
        Some(LentSocket {
            output: Output {
                descriptor: open.as_raw_fd(),
                unsent: std::mem::take(&mut writer.output.unsent),
            },
            tls: self.tls.take(),
            has_failed: false,
            _open: Arc::clone(open),
        })
    }

    /// The next write first sends what `lent` has not.
    pub(crate) fn take_back(&mut self, lent: LentSocket) {
        (self.tls, self.writer.output.unsent) = (lent.tls, lent.output.unsent);
        self.writer.is_lent = lent.has_failed;
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.writer.output.unsent.is_empty() || self.writer.is_lent
    }

    /// Sends them all, in order, without copying them together.
    pub(crate) async fn write_pieces(&mut self, pieces: Vec<Bytes>) -> io::Result<()> {
        self.writer.flush().await?;
        let mut sent = self.offer(&Vec::from_iter(
            pieces.iter().map(|piece| IoSlice::new(piece)),
        ));

        for mut piece in pieces {
            let done = sent.min(piece.len());
            bytes::Buf::advance(&mut piece, done);
            sent -= done;
            match &mut self.tls {
                _ if piece.is_empty() => {}
                Some(tls) => tls.encrypt_and_send(&mut self.writer, &piece).await?,
                None => _ = self.writer.half.write_all(piece).await.0?,
            }
        }
        Ok(())
    }

    /// Gives up reading. The future discards what the peer sends and ends when it closes.
    pub(crate) fn closed(&mut self) -> impl Future<Output = ()> + use<> {
        let mut receiver = self.receiver();
        async move {
            let mut discarded = BytesMut::new();
            while matches!(receiver.read(&mut discarded).await, Ok(1..)) {
                discarded.clear();
                super::yield_now().await;
            }
        }
    }

    /// Splits off the read half, so that reads can continue during writes. It does not decrypt.
    pub(crate) fn receiver(&mut self) -> ReadHalf {
        ReadHalf(self.reader.take())
    }
}

pub(crate) struct ReadHalf(Option<TcpOwnedReadHalf>);

impl ReadHalf {
    /// As [`Socket::read`].
    pub(crate) async fn read(&mut self, buffer: &mut BytesMut) -> io::Result<usize> {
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

    async fn encrypt_and_send(&mut self, writer: &mut Writer, plain: &[u8]) -> io::Result<()> {
        for step in plain.chunks(TLS_STEP_LEN) {
            self.encrypt(step, &mut writer.output)?;
            writer.flush().await?;
        }
        Ok(())
    }

    /// The kernel reads the records from the buffers in which they were encrypted.
    fn encrypt(&mut self, plain: &[u8], output: &mut Output) -> io::Result<()> {
        self.session.writer().write_all(plain)?;
        while self.session.wants_write() {
            self.session.write_tls(output)?;
        }
        Ok(())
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

/// io_uring submits only after every task of the core has run. By then a large buffer has left the
/// CPU cache, so a large one is first sent with a direct system call.
async fn write_plain(writer: &mut Writer, buffer: &mut Vec<u8>) -> io::Result<()> {
    let sent = match buffer.len() {
        DIRECT_LEN_MIN.. => writer.output.send_now(&[IoSlice::new(buffer)]),
        _ => 0,
    };
    write_from(&mut writer.half, buffer, sent).await
}

async fn write_from(
    half: &mut TcpOwnedWriteHalf,
    buffer: &mut Vec<u8>,
    start: usize,
) -> io::Result<()> {
    if start == buffer.len() {
        return Ok(());
    }
    let (result, lent) = half.write_all(std::mem::take(buffer).slice(start..)).await;
    *buffer = lent.into_inner();
    result.map(drop)
}

impl Writer {
    /// Sends what the output has kept.
    async fn flush(&mut self) -> io::Result<()> {
        if self.is_lent {
            return Err(io::ErrorKind::NotConnected.into());
        }
        write_from(&mut self.half, &mut self.output.unsent, 0).await?;
        self.output.unsent.clear();
        Ok(())
    }
}

impl Output {
    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the owner of `self` keeps the descriptor open. monoio's halves do not lend it.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }

    /// How much the socket took without waiting. The next write reports any error again.
    fn send_now(&self, pieces: &[IoSlice<'_>]) -> usize {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        rustix::net::sendmsg(self.descriptor(), pieces, &mut Default::default(), flags).unwrap_or(0)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut sent = if self.unsent.is_empty() {
            self.send_now(pieces)
        } else {
            0
        };
        for piece in pieces {
            self.unsent
                .extend_from_slice(&piece[sent.min(piece.len())..]);
            sent = sent.saturating_sub(piece.len());
        }
        Ok(pieces.iter().map(|it| it.len()).sum())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
