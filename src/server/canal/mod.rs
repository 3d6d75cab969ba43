//! The Canal port: each subscription is a destination, and each client id has a cursor of its own.

mod acks;
mod auth;
mod batch;
mod cache;
mod client;
mod encoder;
mod entries;
mod filter;
mod positions;
mod reader;
mod reply;
mod socket;

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use auth::Credentials;
use cdc::protocol::canal::{
    self, ClientAuth, ErrorAck, NO_BATCH, Request, RequestFields, RequestType,
};
pub(crate) use client::{Destination, DestinationSettings, parse_client_id};
use reader::CanalReader;
use reply::Reply;
use socket::{CanalSocket, CloseReason};

use super::{Core, ServedSubscription};
use crate::feed::Lease;
use crate::limits;
use crate::runtime::{self, Socket};

const AUTH_ATTEMPTS_MAX: usize = 8;
/// Not counting a filter.
const REQUEST_LEN_MAX: usize = 768 << 10;
/// For reads and writes, unless the client sends its own when it authenticates.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);
/// A client that neither sends nor reads for this long keeps no part of the log in memory.
const STALL_TIME: Duration = Duration::from_secs(5);
/// How many pairs of destination and client id one connection may use.
const READERS_MAX: usize = 64;

/// An authenticated connection to the Canal port.
struct CanalConnection {
    core: Rc<Core>,
    credentials: Credentials,
    read_timeout: Duration,
    write_timeout: Duration,
    readers: Vec<CanalReader>,
    /// In a cluster, those under which the readers were opened.
    leases: Rc<RefCell<Vec<Arc<Lease>>>>,
}

pub(crate) async fn serve(core: Rc<Core>, socket: Socket, peer: SocketAddr) {
    let (mut socket, receiving) = CanalSocket::new(socket);
    let serving = async {
        let authenticating = authenticate(&core, &mut socket, peer);
        let connection = runtime::timeout(limits::get().login_time, authenticating).await;
        let connection = connection.ok_or(CloseReason::TimedOut)??;
        // Only an error makes Canal's cluster client look for the new leader.
        let lease_end = lease_end(&core, Rc::clone(&connection.leases));
        runtime::select(lease_end, connection.serve(&mut socket)).await
    };
    let Err(reason) = runtime::select(serving, receiving).await;
    if let CloseReason::BadPacket(error) = &reason {
        tracing::warn!("closed the Canal connection from {peer}: {error}");
        _ = runtime::timeout(STALL_TIME, socket.send(ErrorAck::new(error).frame())).await;
    }
    tracing::debug!("{peer}: {reason}");
}

/// Checks the leases whenever the connection's task wakes, so that a relay which was frozen sends
/// nothing more.
async fn lease_end(
    core: &Core,
    leases: Rc<RefCell<Vec<Arc<Lease>>>>,
) -> Result<Infallible, CloseReason> {
    let mut wakeups = pin!(core.relay_state.watch.until(|| false));
    poll_fn(|task| match leases.borrow().iter().all(|it| it.is_held()) {
        true => wakeups.as_mut().poll(task),
        false => Poll::Ready(()),
    })
    .await;
    Err(CloseReason::NoLongerLeader)
}

/// As in Canal, a refused client may try again.
async fn authenticate(
    core: &Rc<Core>,
    socket: &mut CanalSocket,
    peer: SocketAddr,
) -> Result<CanalConnection, CloseReason> {
    let mut seed = canal::Seed::default();
    getrandom::fill(&mut seed).map_err(std::io::Error::from)?;
    socket.send(canal::handshake(&seed)).await?;
    for _ in 0..AUTH_ATTEMPTS_MAX {
        let outcome = match socket.receive(limits::get().login_packet_size).await? {
            Request::Auth(auth) => CanalConnection::open(core, peer, seed, auth).await,
            _ => Err(ErrorAck::new("authenticate before any other request")),
        };
        match outcome {
            Ok(connection) => return socket.send(canal::success()).await.map(|()| connection),
            Err(error) => socket.send(error.frame()).await?,
        }
    }
    Err(CloseReason::AuthFailed)
}

impl CanalConnection {
    async fn open(
        core: &Rc<Core>,
        peer: SocketAddr,
        seed: canal::Seed,
        auth: ClientAuth,
    ) -> Result<Self, ErrorAck> {
        let timeout = |millis: i32| match u64::try_from(millis) {
            Ok(millis @ 1..) => Duration::from_millis(millis),
            _ => DEFAULT_TIMEOUT,
        };
        let credentials = Credentials {
            peer,
            seed,
            user: auth.user,
            password: auth.password,
        };
        credentials.check_any(&core.subscription_set())?;
        let mut connection = Self {
            core: Rc::clone(core),
            credentials,
            read_timeout: timeout(auth.read_timeout_ms),
            write_timeout: timeout(auth.write_timeout_ms),
            readers: Vec::new(),
            leases: Rc::default(),
        };
        if !auth.destination.is_empty() && !auth.client_id.is_empty() {
            (connection.subscribe(&auth.destination, &auth.client_id, auth.filter)).await?;
        }
        Ok(connection)
    }

    async fn serve(mut self, socket: &mut CanalSocket) -> Result<Infallible, CloseReason> {
        loop {
            let request = socket.receive(REQUEST_LEN_MAX + limits::get().client_filter_size);
            let reply = match self.wait_for_client(self.read_timeout, request).await? {
                Request::Command(kind, fields) => {
                    // A get may wait forever, so it must notice when the client disconnects.
                    let disconnected = async {
                        socket.closed().await;
                        match kind {
                            RequestType::Get => Err(CloseReason::Closed),
                            _ => std::future::pending().await,
                        }
                    };
                    let handling = async { Ok(self.handle_request(kind, fields).await) };
                    runtime::select(handling, disconnected).await?
                }
                Request::Auth(_) => Err(ErrorAck::new("this connection is already authenticated")),
                Request::Other(kind) => Err(ErrorAck::new(format_args!(
                    "packets of type {kind} are not supported"
                ))),
            };
            if let Some(reply) = reply.unwrap_or_else(|error| Some(Reply::Packet(error.frame()))) {
                (self.wait_for_client(self.write_timeout, reply.send(socket))).await?;
            }
            runtime::yield_now().await;
        }
    }

    /// Runs `work` within `limit`, and releases the log's batches if the client stalls.
    async fn wait_for_client<T>(
        &mut self,
        limit: Duration,
        work: impl Future<Output = Result<T, CloseReason>>,
    ) -> Result<T, CloseReason> {
        let stall = async {
            runtime::sleep(STALL_TIME.min(limit)).await;
            self.readers
                .iter_mut()
                .for_each(CanalReader::release_log_batches);
            runtime::sleep(limit.saturating_sub(STALL_TIME)).await;
            Err(CloseReason::TimedOut)
        };
        runtime::select(work, stall).await
    }

    /// Returns the reply. An ack or a rollback that succeeds has none.
    async fn handle_request(
        &mut self,
        kind: RequestType,
        fields: RequestFields,
    ) -> Result<Option<Reply>, ErrorAck> {
        let (destination, client_id) = (&fields.destination, &fields.client_id);
        if destination.is_empty() || client_id.is_empty() {
            return Err(ErrorAck {
                code: ErrorAck::NO_DESTINATION,
                message: "the request has no destination or no client id".into(),
            });
        }
        self.drop_revoked_readers().await;
        match (kind, fields.number) {
            (RequestType::Ack, NO_BATCH) => return Ok(None),
            (RequestType::Ack, 0) => {
                return Err(ErrorAck {
                    code: ErrorAck::NO_BATCH_ID,
                    message: "the ack has no batch id".into(),
                });
            }
            (RequestType::Subscribe, _) => {
                self.subscribe(destination, client_id, fields.filter)
                    .await?;
                return Ok(Some(Reply::Packet(canal::success())));
            }
            _ => {}
        }
        match (kind, self.subscribed_reader(destination, client_id).await?) {
            (RequestType::Get, Some(reader)) => {
                reader.get(fields.number, fields.timeout()).await.map(Some)
            }
            (RequestType::Ack, Some(reader)) => reader.ack(fields.number).map(|()| None),
            (RequestType::Rollback, Some(reader)) => reader.roll_back(fields.number).map(|()| None),
            // Clients roll back before they subscribe, and expect no reply.
            (RequestType::Rollback, None) => Ok(None),
            (RequestType::Unsubscribe, reader) => {
                reader.map(CanalReader::unsubscribe);
                Ok(Some(Reply::Packet(canal::success())))
            }
            _ => Err(ErrorAck::new(format_args!(
                "client {client_id} of destination {destination} should subscribe first"
            ))),
        }
    }

    /// Drops the readers whose access a reload has revoked, so the credentials are checked again.
    async fn drop_revoked_readers(&mut self) {
        for index in (0..self.readers.len()).rev() {
            if !self.readers[index].is_authorized().await {
                self.readers.remove(index);
            }
        }
    }

    async fn subscribe(
        &mut self,
        destination: &str,
        client_id: &str,
        filter: String,
    ) -> Result<(), ErrorAck> {
        let id = parse_client_id(client_id).map_err(ErrorAck::new)?;
        self.credentials
            .check(&self.core.subscription_set(), destination)?;
        let filter = filter::compile(filter).await?;
        // A reload may have happened meanwhile.
        let subscription = self
            .credentials
            .check(&self.core.subscription_set(), destination)?;
        let index = match self.reader_index(destination, id) {
            Some(index) => index,
            None => self.add_reader(subscription, id)?,
        };
        self.readers[index].subscribe(filter).await;
        Ok(())
    }

    /// The reader for a client that has subscribed, on this connection or an earlier one.
    async fn subscribed_reader(
        &mut self,
        destination: &str,
        client_id: &str,
    ) -> Result<Option<&mut CanalReader>, ErrorAck> {
        let id = parse_client_id(client_id).map_err(ErrorAck::new)?;
        if self.reader_index(destination, id).is_none() {
            let subscription = self
                .credentials
                .check(&self.core.subscription_set(), destination)?;
            if let Some(filter) = client::stored_filter(&subscription, id) {
                self.subscribe(destination, client_id, filter).await?;
            }
        }
        let reader = (self.reader_index(destination, id)).map(|index| &mut self.readers[index]);
        Ok(reader.filter(|reader| reader.is_subscribed()))
    }

    fn reader_index(&self, destination: &str, id: i16) -> Option<usize> {
        self.readers
            .iter()
            .position(|it| it.is_for(destination, id))
    }

    fn add_reader(
        &mut self,
        subscription: Arc<ServedSubscription>,
        id: i16,
    ) -> Result<usize, ErrorAck> {
        if self.readers.len() == READERS_MAX {
            return Err(ErrorAck::new(format_args!(
                "a connection may use {READERS_MAX} destinations or client ids; open another"
            )));
        }
        let role = subscription.stored.role();
        if !role.is_active() {
            return Err(ErrorAck::new(format_args!(
                "this relay is a standby for destination {}; connect to its leader, which ZooKeeper \
                 and `binrelay status` name",
                subscription.name
            )));
        }
        let (core, peer) = (Rc::clone(&self.core), self.credentials.peer);
        let epoch = role.lease().map(|it| it.epoch);
        (self.readers).push(CanalReader::new(core, subscription, id, peer, epoch)?);
        let mut leases = self.leases.borrow_mut();
        let new = role
            .lease()
            .filter(|new| !leases.iter().any(|it| Arc::ptr_eq(it, new)));
        leases.extend(new.cloned());
        Ok(self.readers.len() - 1)
    }
}
