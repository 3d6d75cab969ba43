//! A TCP connection that can switch to TLS.
//!
//! Dropping an unfinished read or write loses bytes, so the connection must end with it.

use std::fs::File;
use std::io::{self, IoSlice};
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
use super::tls::{Handshake, RecordLayer};

/// An address that drops packets must leave time for the next. One lost SYN takes a second.
const ADDRESS_TIME_MAX: Duration = Duration::from_millis(1500);
const READ_LEN_MIN: usize = 4 << 10;
const DIRECT_LEN_MIN: usize = 32 << 10;
/// How much is encrypted before it is sent.
const TLS_STEP_LEN: usize = 64 << 10;

pub(crate) struct Socket {
    reader: Option<TcpOwnedReadHalf>,
    writer: Writer,
    tls: Option<Box<RecordLayer>>,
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

/// The sending side of a [`Socket`], for a thread that must not wait.
pub(crate) struct LentSocket {
    output: Output,
    tls: Option<Box<RecordLayer>>,
    has_failed: bool,
    _open: Arc<OwnedFd>,
}

impl LentSocket {
    /// Takes all of `bytes`. Returns false if some are left for the socket's owner to send, or if
    /// the connection has failed.
    pub(crate) fn send(&mut self, bytes: &[u8]) -> bool {
        let output = &mut self.output;
        match &mut self.tls {
            Some(tls) => {
                self.has_failed |= tls.encrypt(bytes, &mut output.unsent).is_err();
                let sent = output.send_now(&[IoSlice::new(&output.unsent)]);
                output.unsent.drain(..sent);
            }
            None if output.unsent.is_empty() => {
                let sent = output.send_now(&[IoSlice::new(bytes)]);
                output.unsent.extend_from_slice(&bytes[sent..]);
            }
            None => output.unsent.extend_from_slice(bytes),
        }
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
        (self.tls.as_ref()).map(|tls| if tls.is_tls13 { "TLSv1.3" } else { "TLSv1.2" })
    }

    /// Performs the TLS handshake. `received` is the part of it that was already read.
    pub(crate) async fn start_tls(
        &mut self,
        mut handshake: Handshake,
        mut received: BytesMut,
    ) -> io::Result<()> {
        loop {
            let is_done = handshake.advance(&mut received, &mut self.writer.output.unsent)?;
            self.writer.flush().await?;
            if is_done {
                self.tls = Some(Box::new(handshake.finish(&received)?));
                return Ok(());
            }
            if read_plain(&mut self.reader, &mut received).await? == 0 {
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
        let start = buffer.len();
        while buffer.len() == start && !tls.is_closed {
            let has_record = tls.take_pending(buffer)?;
            if !has_record && read_plain(&mut self.reader, buffer).await? == 0 {
                buffer.truncate(start);
                break;
            }
            tls.decrypt(buffer, start)?;
        }
        Ok(buffer.len() - start)
    }

    /// Sends all of `buffer` and leaves it empty, with its capacity.
    pub(crate) async fn write(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        self.writer.flush().await?;
        match &mut self.tls {
            Some(tls) => self.writer.write_encrypted(tls, buffer).await?,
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
                Some(tls) => self.writer.write_encrypted(tls, &piece).await?,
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
    async fn write_encrypted(&mut self, tls: &mut RecordLayer, plain: &[u8]) -> io::Result<()> {
        for step in plain.chunks(TLS_STEP_LEN) {
            let output = &mut self.output;
            tls.encrypt(step, &mut output.unsent)?;
            let sent = output.send_now(&[IoSlice::new(&output.unsent)]);
            write_from(&mut self.half, &mut output.unsent, sent).await?;
            output.unsent.clear();
        }
        Ok(())
    }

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
