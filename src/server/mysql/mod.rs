//! The MySQL port: acts as a source to replicas and binlog clients.

mod dump;
mod handshake;
mod metadata;
mod packets;
mod query;
mod select;
mod variables;

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cdc::protocol::mysql::command;
use cdc::protocol::mysql::dump::DumpRequest;
use cdc::protocol::mysql::reply::{self, ServerError};
pub(crate) use packets::SendBuffers;
use query::UserVariables;

use super::{Core, ServedSource, ServedSubscription};
use crate::client::wire::PacketStream;
use crate::feed::BatchCache;
use crate::runtime::{self, Socket};

/// MySQL's default `wait_timeout`. Some clients keep an idle second connection for queries.
const IDLE_TIME_MAX: Duration = Duration::from_secs(8 * 3600);
/// Room for a GTID set with a quarter of a million gaps.
const REQUEST_LEN_MAX: usize = 4 << 20;

/// An authenticated connection to the MySQL port.
struct MySqlConnection {
    core: Rc<Core>,
    subscription: Arc<ServedSubscription>,
    batch_cache: Rc<BatchCache>,
    peer: SocketAddr,
    /// The client's `program_name`.
    program: String,
    variables: UserVariables,
    /// The default database.
    database: Option<String>,
    tls_version: Option<&'static str>,
    view: Option<metadata::MetadataView>,
    /// A replica asks for the time and registers; libraries do one of the two at most.
    has_asked_time: bool,
    is_registered: bool,
}

/// Serves one connection. The greeting announces the version of `greeting_source`.
pub(crate) async fn serve(
    core: Rc<Core>,
    socket: Socket,
    peer: SocketAddr,
    greeting_source: Arc<ServedSource>,
) {
    let mut wire = PacketStream::new(socket);
    let time = crate::limits::get().login_time;
    let accepting = handshake::accept(core, &mut wire, peer, &greeting_source);
    let outcome = match runtime::timeout(time, accepting).await {
        Some(Ok(Some(connection))) => connection.serve(wire).await,
        Some(outcome) => outcome.map(drop),
        None => return tracing::warn!("{peer} did not log in within `login_time`, {time:?}"),
    };
    if let Err(error) = outcome {
        tracing::debug!("{peer}: {error}");
    }
}

impl MySqlConnection {
    fn source(&self) -> &ServedSource {
        &self.subscription.source
    }

    fn is_replica(&self) -> bool {
        self.program == "mysqld" || (self.has_asked_time && self.is_registered)
    }

    /// As [`Core::latest_version`], but also `None` if this port can no longer serve it.
    async fn latest_version(
        &self,
        of: &Arc<ServedSubscription>,
    ) -> Option<Arc<ServedSubscription>> {
        let latest = self.core.latest_version(of).await;
        let latest = latest.filter(|it| it.changes.first_stream_filter().is_none());
        if latest.is_none() {
            tracing::info!("{self}: closing, since a reload has revoked this client's access");
        }
        latest
    }

    async fn serve(mut self, mut wire: PacketStream) -> io::Result<()> {
        loop {
            let request = runtime::timeout(IDLE_TIME_MAX, wire.receive(REQUEST_LEN_MAX)).await;
            let request = request.ok_or(io::ErrorKind::TimedOut)??;
            let Some(subscription) = self.latest_version(&self.subscription).await else {
                return Ok(());
            };
            self.subscription = subscription;
            match request.split_first() {
                None | Some((&command::QUIT, _)) => return Ok(()),
                Some((&command::QUERY, text)) => self.handle_query(text, &mut wire).await?,
                Some((&command::INIT_DB, name)) => {
                    self.database = Some(String::from_utf8_lossy(name).into_owned());
                    wire.queue(&reply::OK);
                }
                Some((&(command::PING | command::RESET_CONNECTION), _)) => {
                    wire.queue(&reply::OK);
                }
                Some((&command::REGISTER_REPLICA, _)) => {
                    self.is_registered = true;
                    wire.queue(&reply::OK);
                }
                Some((&(command::BINLOG_DUMP | command::BINLOG_DUMP_GTID), _)) => {
                    return dump::serve(&self, wire, DumpRequest::parse(&request)).await;
                }
                Some((code, _)) => {
                    let message = format!("binrelay does not know command {code:#04x}");
                    wire.queue(&ServerError::new(ServerError::UNKNOWN_COMMAND, message).encode());
                }
            }
            wire.flush().await?;
            runtime::yield_now().await;
        }
    }
}

impl std::fmt::Display for MySqlConnection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "subscription {} ({})", self.subscription.name, self.peer)
    }
}
