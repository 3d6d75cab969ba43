//! A connection to a MySQL or MariaDB server.

mod buffer_pool;
mod login;
mod read_pacer;
mod replication;
mod rows;
pub(crate) mod wire;

use std::io;
use std::time::Duration;

use binlog::format::ServerVersion;
use cdc::protocol::mysql::reply::{self, Row, ServerError};
use cdc::protocol::mysql::{ProtocolError, command};
use cdc::url::{ServerUrl, SslMode};
pub(crate) use replication::{BinlogStatus, BinlogStream};
use wire::PacketStream;

use crate::runtime::{self, Socket};

/// For connecting and logging in, and for each packet of an answer.
const REPLY_TIME_MAX: Duration = Duration::from_secs(10);
/// For a query that may sort a table, or wait for DDL on it.
const SLOW_REPLY_TIME_MAX: Duration = Duration::from_secs(3600);
const PACKET_LEN_MAX: usize = 64 << 20;
/// For the rows that [`Connection::query`] collects.
const RESULT_LEN_MAX: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ClientError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the server answered with {0}")]
    Server(#[from] ServerError),
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    #[error(
        "TLS failed: {0}; the server must offer TLS 1.2 or later with ECDHE, and a certificate that \
         suits `ssl-mode` and `ssl-ca`"
    )]
    Tls(io::Error),
    #[error("the server was silent for {0:?}")]
    Silent(Duration),
    /// The cause and the remedy.
    #[error("{0}")]
    Unsupported(String),
}

impl ClientError {
    /// The number of the server's own error, if this is one.
    pub(crate) fn server_code(&self) -> Option<u16> {
        match self {
            Self::Server(error) => Some(error.code),
            _ => None,
        }
    }
}

pub(crate) struct Connection {
    wire: PacketStream,
    /// As the greeting gave it.
    version_text: String,
    reply_time_max: Duration,
    requests_semi_sync: bool,
}

impl Connection {
    pub(crate) async fn open(url: &ServerUrl) -> Result<Self, ClientError> {
        Self::open_as(url, "binrelay").await
    }

    /// `program` is what the server sees as `program_name`.
    pub(crate) async fn open_as(url: &ServerUrl, program: &str) -> Result<Self, ClientError> {
        let mut url = url.clone();
        if let Some(reread) = url.reread.take() {
            let current = runtime::spawn_blocking(move || reread.get()).await;
            ServerUrl {
                user: url.user,
                password: url.password,
                ..
            } = current.map_err(ClientError::Unsupported)?;
        }
        let url = &url;
        match Self::open_with(url, url.ssl_mode, program).await {
            // Old servers offer only protocols and ciphers that are no longer safe.
            Err(error @ ClientError::Tls(_)) if url.ssl_mode == SslMode::Preferred => {
                tracing::warn!("{url}: continuing without encryption, since {error}");
                Self::open_with(url, SslMode::Disabled, program).await
            }
            outcome => outcome,
        }
    }

    async fn open_with(
        url: &ServerUrl,
        ssl_mode: SslMode,
        program: &str,
    ) -> Result<Self, ClientError> {
        // Boxed, since a TLS session is large and each future around this one would hold two
        // copies.
        let login = Box::pin(async {
            let mut wire = PacketStream::new(Socket::connect(&url.host, url.port).await?);
            let version_text = login::log_in(&mut wire, url, ssl_mode, program).await?;
            Ok(Self {
                wire,
                version_text,
                reply_time_max: REPLY_TIME_MAX,
                requests_semi_sync: false,
            })
        });
        within(REPLY_TIME_MAX, login).await
    }

    pub(crate) fn version_text(&self) -> &str {
        &self.version_text
    }

    pub(crate) fn version(&self) -> ServerVersion {
        ServerVersion::parse(&self.version_text)
    }

    /// Runs one statement and returns its rows as text.
    pub(crate) async fn query(&mut self, statement: &str) -> Result<Vec<Row>, ClientError> {
        let mut result = self.query_rows(statement).await?;
        let (mut rows, mut total_len) = (Vec::new(), 0);
        while let Some(payload) = result.next().await? {
            total_len += payload.len() + size_of::<Row>();
            if total_len > RESULT_LEN_MAX {
                return Err(ProtocolError("an answer is over the limit of 256 MiB".into()).into());
            }
            rows.push(reply::parse_row(payload)?);
        }
        Ok(rows)
    }

    pub(crate) fn allow_slow_queries(&mut self) {
        self.reply_time_max = SLOW_REPLY_TIME_MAX;
    }

    /// A global variable, or `None` if this version has no such variable.
    pub(crate) async fn variable(
        &mut self,
        name: &'static str,
    ) -> Result<Option<String>, ClientError> {
        match self.query(&format!("SELECT @@GLOBAL.{name}")).await {
            Ok(rows) => Ok(rows.into_iter().flatten().next().flatten()),
            Err(error) if error.server_code() == Some(ServerError::UNKNOWN_VARIABLE) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Sends COM_QUIT, so that the server does not count an aborted connection.
    pub(crate) async fn close(mut self) {
        _ = self.request(&[command::QUIT]).await;
    }

    async fn request(&mut self, payload: &[u8]) -> Result<(), ClientError> {
        self.wire.start_exchange();
        within(REPLY_TIME_MAX, async { Ok(self.wire.send(payload).await?) }).await
    }

    async fn read_reply(&mut self) -> Result<Vec<u8>, ClientError> {
        within(self.reply_time_max, read_reply(&mut self.wire)).await
    }
}

/// The next packet, unless it is an error.
async fn read_reply(wire: &mut PacketStream) -> Result<Vec<u8>, ClientError> {
    let payload = wire.receive(PACKET_LEN_MAX).await?;
    ServerError::parse(&payload).map_or(Ok(payload), |error| Err(error.into()))
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, ClientError> {
    runtime::timeout(limit, work)
        .await
        .unwrap_or(Err(ClientError::Silent(limit)))
}
