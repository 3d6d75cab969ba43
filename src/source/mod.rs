//! Ingest: follows one server's binlog into its log, for as long as the relay runs.

mod appender;
mod failover;
mod follow;
mod lag_probe;
mod locate;
mod probe;
mod repair;
mod retry;
pub(crate) mod sample;
mod schema;
mod settings;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use appender::LogAppender;
use cdc::change::Checkpoint;
use cdc::protocol::mysql::ProtocolError;
use cdc::protocol::mysql::reply::ServerError;
use cdc::url::ServerUrl;
pub(crate) use locate::{ClusterStart, ReadClusterStart, SinkCheckpoints};
pub(crate) use probe::{ProbeError, SourceProbe, SourceState};
pub(crate) use repair::repair_next;
pub(crate) use schema::{SchemaFollower, SharedSchemas, read_schemas};
pub(crate) use settings::{LiveSettings, SourceSettings};

use self::retry::RetryPolicy;
use self::schema::SchemaConnection;
use crate::client::{BinlogStatus, ClientError, Connection};
use crate::feed::PendingLatest;
use crate::runtime;
use crate::status::State;
use crate::store::{ServerIdentity, StoreError};

/// What clients of the MySQL port ask about their source. Not every version has each.
const SERVED_VARIABLES: [&str; 12] = [
    "binlog_format",
    "binlog_row_image",
    "binlog_row_metadata",
    "binlog_row_value_options",
    "character_set_server",
    "collation_server",
    "gtid_domain_id",
    "gtid_mode",
    "lower_case_table_names",
    "system_time_zone",
    "time_zone",
    "version_comment",
];

pub(crate) const SEMI_SYNC_IS_OFF: &str = "`semi_sync` is set, but the server does not wait for \
    acknowledgements; install its semi-sync plugin before the relay connects, and set \
    rpl_semi_sync_source_enabled, or rpl_semi_sync_master_enabled";

#[derive(Debug, thiserror::Error)]
pub(crate) enum IngestError {
    #[error("{0}{remedy}", remedy = remedy(.0))]
    Client(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "the source was reset or replaced: {cause}. Nothing was appended; point `url` at the \
         original server, or move {} elsewhere to start a new log",
        directory.display()
    )]
    Diverged {
        cause: String,
        directory: PathBuf,
        is_other_server: bool,
    },
    /// Why a server cannot be failed over to, or a file cannot be fetched.
    #[error("{0}")]
    Unusable(String),
    #[error("cannot begin at `start`: {0}; choose another, such as \"earliest\"")]
    Start(String),
}

impl From<ProtocolError> for IngestError {
    fn from(error: ProtocolError) -> Self {
        Self::Client(error.into())
    }
}

impl IngestError {
    fn is_unreachable(&self) -> bool {
        matches!(
            self,
            Self::Client(ClientError::Io(_) | ClientError::Silent(_))
        )
    }

    /// Whether the source ended our dump because another client connected with the same server id.
    fn is_duplicate_server_id(&self) -> bool {
        let Self::Client(ClientError::Server(error)) = self else {
            return false;
        };
        error.code == ServerError::MARIADB_DUPLICATE_REPLICA
            || error
                .message
                .contains("with the same server_uuid/server_id")
    }
}

fn remedy(error: &ClientError) -> &'static str {
    match error.server_code() {
        Some(ServerError::ACCESS_DENIED | ServerError::MISSING_PRIVILEGE) => {
            "; check the credentials in `url`, and GRANT REPLICATION SLAVE, REPLICATION CLIENT ON \
             *.*"
        }
        // Another relay has refused the dump, and says what to do.
        Some(ServerError::CANNOT_READ_BINLOG)
            if error.to_string().contains("filtered subscription") =>
        {
            ""
        }
        Some(ServerError::CANNOT_READ_BINLOG) => {
            "; if the source's binlog was purged or reset, the stored log cannot continue: move \
             the source's directory out of the data directory to start a new one"
        }
        _ => "",
    }
}

pub(crate) struct Ingest {
    /// The settings of the current connection.
    pub settings: Arc<SourceSettings>,
    pub live_settings: LiveSettings,
    /// The relay's own server id.
    pub server_id: u32,
    pub appender: LogAppender,
    pub pending_latest: Arc<PendingLatest>,
    pub probe: Arc<SourceProbe>,
    /// Asked only while the log is empty.
    pub sink_checkpoints: Option<SinkCheckpoints>,
    /// Asked until the schema history is complete.
    pub cluster_start: Option<ReadClusterStart>,
}

impl Ingest {
    /// Never ends: the log is served whatever happens to its source.
    pub(crate) async fn run(mut self) {
        (self.appender.schema()).inherit_lineages(self.settings.lineages.clone());
        let log = Arc::clone(self.appender.writer().log());
        let (meter, pending_latest) = (
            Arc::clone(self.appender.meter()),
            Arc::clone(&self.pending_latest),
        );
        let lag = lag_probe::run(
            self.settings.name.clone(),
            Arc::clone(&self.probe),
            Arc::clone(&log),
            meter,
            pending_latest,
        );
        let repairs = repair::run(self.live_settings.clone(), log);
        let aside = runtime::select(Box::pin(repairs), Box::pin(lag));
        runtime::select(Box::pin(self.follow_with_retries()), aside).await;
    }

    /// Connects and follows the source in a loop, and logs each new error once.
    async fn follow_with_retries(mut self) {
        let (mut retry, mut reported) = (RetryPolicy::new(Instant::now()), String::new());
        loop {
            let mut followed = false;
            let (live, used) = (self.live_settings.clone(), self.live_settings.get());
            self.settings = Arc::clone(&used);
            let attempt = async {
                Some(match self.connect().await {
                    Ok(connection) => {
                        let Err(error) = self.resume(connection, &mut followed).await;
                        (error, true)
                    }
                    Err(error) => (error, false),
                })
            };
            let reload = async {
                live.wait_for_change(&used).await;
                None
            };
            let Some((error, has_logged_in)) = runtime::select(Box::pin(attempt), reload).await
            else {
                (retry, reported) = (RetryPolicy::new(Instant::now()), String::new());
                continue;
            };
            self.settings = live.get();
            let (name, url) = (self.settings.name.clone(), self.url().clone());
            if error.is_duplicate_server_id() {
                // Reconnecting would disconnect the other client, which would do the same to us.
                let cause = format!(
                    "another client has connected with our server id, {}; set another \
                     `server_id` for this source and reload",
                    self.server_id()
                );
                tracing::error!("source {name} ({url}): stopped, since {cause}");
                self.appender.meter().fail(State::Stopped, &cause);
                live.wait_for_change(&used).await;
                continue;
            }
            if followed {
                retry.reset_delay();
                reported.clear();
            }
            let mut message = error.to_string();
            self.appender.meter().fail(State::Retrying, &message);
            if retry.should_fail_over(&self.settings, &error, has_logged_in, Instant::now()) {
                match self.fail_over().await {
                    Ok(()) => {
                        message.clone_from(&reported);
                        retry.note_failover(Instant::now());
                    }
                    Err(reasons) => {
                        message = format!("{message}; {reasons}");
                        self.appender.meter().fail(State::Retrying, &message);
                    }
                }
            }
            if message != reported {
                tracing::error!("source {name} ({url}): {message} (will keep trying)");
                reported = message;
            }
            runtime::sleep(retry.next_delay(&self.settings)).await;
        }
    }

    /// Where the log's server last answered.
    fn url(&self) -> &ServerUrl {
        let server = self.appender.writer().log().server();
        server.map_or(&self.settings.url, |(_, server)| {
            self.settings.url_of(&server)
        })
    }

    fn server_id(&self) -> u32 {
        self.settings.server_id.unwrap_or(self.server_id)
    }

    async fn resume(
        &mut self,
        mut connection: Connection,
        followed: &mut bool,
    ) -> Result<std::convert::Infallible, IngestError> {
        self.appender.cut_unfinished()?;
        let (file, offset) = match self.appender.writer().last_transaction() {
            // A request holds 32 bits of offset, so beyond 4 GiB the whole file comes again.
            Some((file, offset)) => (file.name.clone(), u32::try_from(offset).unwrap_or(4)),
            None => (
                locate::first_file(&mut connection, &self.settings).await?,
                4,
            ),
        };
        if let Some((timeline, _)) = self.appender.writer().log().server()
            && !self.pending_latest.is_empty()
        {
            self.pending_latest
                .resolve(timeline, &connection.binlog_end().await?)?;
        }
        let mut checkpoints = self.read_cluster_start().await;
        let file = match (
            self.appender.writer().last_transaction(),
            &self.sink_checkpoints,
        ) {
            (None, Some(read)) => {
                let _waiting = (self.appender.meter())
                    .waiting_for("the positions in its sinks' targets".into());
                checkpoints.extend(read().await);
                locate::oldest_needed_file(&mut connection, &self.settings, file, checkpoints)
                    .await?
            }
            _ => file,
        };
        let mut session = SchemaConnection::default();
        self.complete_schemas(&mut session).await;
        if self.settings.semi_sync {
            self.begin_semi_sync(&mut connection).await?;
        }
        let stream = connection.dump(self.server_id(), (&file, offset), self.settings.heartbeat);
        self.follow(stream.await?, offset.into(), session, followed)
            .await
    }

    /// Takes the cluster's schemas, and returns the positions that a new log must have.
    async fn read_cluster_start(&mut self) -> Vec<(String, Checkpoint)> {
        let is_seeded = self.appender.schema().journal().schemas().is_seeded();
        let Some(read) = self.cluster_start.clone().filter(|_| !is_seeded) else {
            return Vec::new();
        };
        let waiting = (self.appender.meter()).waiting_for("the cluster's positions".into());
        let (start, end) = (read().await, self.appender.writer().log().end());
        drop(waiting);
        if let Some(schemas) = start.schemas {
            self.appender.schema().inherit(schemas, end);
        }
        start.checkpoints
    }

    async fn begin_semi_sync(&self, connection: &mut Connection) -> Result<(), IngestError> {
        // The request for a dump acknowledges everything before its position.
        self.appender.writer().log().sync()?;
        if !connection.request_semi_sync().await? {
            tracing::warn!("source {}: {SEMI_SYNC_IS_OFF}", self.settings.name);
        }
        Ok(())
    }

    /// Logs in, makes sure that this is the log's own server, and records its identity.
    async fn connect(&mut self) -> Result<Connection, IngestError> {
        let limit = match self.settings.standby.is_empty() {
            true => Duration::from_secs(60),
            false => failover::LOGIN_TIME_MAX,
        };
        let login = runtime::timeout(limit, Connection::open(self.url())).await;
        let mut connection = login.ok_or(ClientError::Silent(limit))??;
        let server = identify(&mut connection, self.url()).await?;
        self.accept_server(server).map(|()| connection)
    }

    fn accept_server(&mut self, server: ServerIdentity) -> Result<(), IngestError> {
        let log = self.appender.writer().log();
        if let (Some((_, known)), Some(_)) = (log.server(), log.end())
            && !known.is_same_server(&server)
        {
            return Err(IngestError::Diverged {
                cause: format!("the log comes from {known}, but {server} answered"),
                directory: log.directory().to_owned(),
                is_other_server: true,
            });
        }
        Ok(self.appender.set_server(server)?)
    }

    fn diverged(&self, cause: String) -> IngestError {
        IngestError::Diverged {
            cause,
            directory: self.appender.writer().log().directory().to_owned(),
            is_other_server: false,
        }
    }
}

/// Makes sure that the source can be followed from its `start`, and says where its binlog ends.
pub(crate) async fn verify_start(settings: &SourceSettings) -> Result<BinlogStatus, IngestError> {
    let mut connection = Connection::open(&settings.url).await?;
    let end = connection.binlog_end().await?;
    let file = locate::first_file(&mut connection, settings).await?;
    let mut stream = connection.dump(0, (&file, 4), settings.heartbeat).await?;
    follow::FileHead::read(&mut stream, file).await?;
    Ok(end)
}

pub(crate) async fn log_in(url: &ServerUrl) -> Result<(Connection, ServerIdentity), ClientError> {
    let mut connection = Connection::open(url).await?;
    let server = identify(&mut connection, url).await?;
    Ok((connection, server))
}

async fn identify(
    connection: &mut Connection,
    url: &ServerUrl,
) -> Result<ServerIdentity, ClientError> {
    let server_id = connection
        .variable("server_id")
        .await?
        .and_then(|id| id.parse().ok());
    let mut variables = BTreeMap::new();
    for name in SERVED_VARIABLES {
        variables.extend(
            connection
                .variable(name)
                .await?
                .map(|value| (name.to_owned(), value)),
        );
    }
    Ok(ServerIdentity {
        server_id: server_id.unwrap_or(0),
        uuid: connection.variable("server_uuid").await?,
        version: connection.version_text().to_owned(),
        address: url.address(),
        variables,
    })
}
