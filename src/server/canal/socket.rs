//! A client's socket. It is read continuously, so that a waiting get notices when it closes.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use cdc::protocol::canal::{BadPacket, Request};

use crate::runtime::{LocalNotify, Socket};

/// How much is read beyond the request that is awaited.
const READ_AHEAD_LEN: usize = 16 << 10;

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub(super) enum CloseReason {
    #[error("the client closed the connection")]
    Closed,
    #[error("the client took too long")]
    TimedOut,
    #[error("the client failed to authenticate")]
    AuthFailed,
    #[error("this relay is no longer the leader of its destination")]
    NoLongerLeader,
    #[error(transparent)]
    BadPacket(#[from] BadPacket),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Receives requests and sends replies.
pub(super) struct CanalSocket {
    socket: Socket,
    shared: Rc<ReadBuffer>,
}

#[derive(Default)]
struct ReadBuffer {
    input: RefCell<BytesMut>,
    /// Whether `input` holds only the start of the awaited request.
    needs_more: Cell<bool>,
    is_closed: Cell<bool>,
    changed: LocalNotify,
}

impl CanalSocket {
    /// Also returns the future that does the reading, which never completes.
    pub(super) fn new<T>(mut socket: Socket) -> (Self, impl Future<Output = T>) {
        let (mut receiver, shared) = (socket.receiver(), Rc::new(ReadBuffer::default()));
        let socket = Self {
            socket,
            shared: Rc::clone(&shared),
        };
        let receiving = async move {
            let mut buffer = BytesMut::new();
            while let Ok(1..) = receiver.read(&mut buffer).await {
                shared.input.borrow_mut().extend_from_slice(&buffer);
                buffer.clear();
                shared.needs_more.set(false);
                shared.changed.notify();
                while !shared.needs_more.get() && shared.input.borrow().len() > READ_AHEAD_LEN {
                    shared.changed.wait().await;
                }
            }
            shared.is_closed.set(true);
            shared.changed.notify();
            std::future::pending().await
        };
        (socket, receiving)
    }

    /// Still returns the requests that arrived before the client closed. Cancel safe.
    pub(super) async fn receive(&self, len_max: usize) -> Result<Request, CloseReason> {
        let shared = &self.shared;
        loop {
            if let Some(request) = Request::take(&mut shared.input.borrow_mut(), len_max)? {
                return Ok(request);
            }
            if shared.is_closed.get() {
                return Err(CloseReason::Closed);
            }
            shared.needs_more.set(true);
            shared.changed.notify();
            shared.changed.wait().await;
        }
    }

    /// Cancel safe.
    pub(super) async fn closed(&self) {
        while !self.shared.is_closed.get() {
            self.shared.changed.wait().await;
        }
    }

    pub(super) async fn send(&mut self, mut packet: Vec<u8>) -> Result<(), CloseReason> {
        Ok(self.socket.write(&mut packet).await?)
    }

    pub(super) async fn send_pieces(&mut self, pieces: Vec<Bytes>) -> Result<(), CloseReason> {
        Ok(self.socket.write_pieces(pieces).await?)
    }
}
