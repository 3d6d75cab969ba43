//! Ingest: follows one server's binlog into its log, for as long as the relay runs.

mod follow;
mod intake;
mod locate;
pub mod sample;
mod schema;
mod settings;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use intake::Intake;
pub use schema::SchemaFollower;
pub use settings::SourceSettings;

use crate::client::{ClientError, Connection, ServerEnd};
use crate::feed::Subscription;
use crate::protocol::mysql::ProtocolError;
use crate::protocol::mysql::reply::ServerError;
use crate::runtime;
use crate::store::{ServerIdentity, StoreError};

const RETRY_DELAY_MIN: Duration = Duration::from_millis(100);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(5);

/// What clients of the MySQL port ask about their source. Not every version has each.
const SERVED_VARIABLES: [&str; 7] = [
    "binlog_format",
    "binlog_row_image",
    "binlog_row_metadata",
    "gtid_domain_id",
    "gtid_mode",
    "lower_case_table_names",
    "version_comment",
];

#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    #[error("{0}{remedy}", remedy = remedy(.0))]
    Client(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "the source was reset or replaced: {cause}. Nothing was appended; point `url` at the \
         original server, or move {} away to start a new log",
        folder.display()
    )]
    Diverged { cause: String, folder: PathBuf },
    #[error("cannot begin at `start`: {0}; choose another, such as \"earliest\"")]
    Start(String),
}

impl From<ProtocolError> for IngestError {
    fn from(error: ProtocolError) -> Self {
        Self::Client(error.into())
    }
}

fn remedy(error: &ClientError) -> &'static str {
    match error.server_code() {
        Some(ServerError::ACCESS_DENIED | ServerError::MISSING_PRIVILEGE) => {
            "; check the login in `url`, and GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.*"
        }
        Some(ServerError::CANNOT_READ_BINLOG) => {
            "; if the source's binlog was purged or reset, the stored log cannot go on: move the \
             source's folder out of the data directory to start a new one"
        }
        _ => "",
    }
}

pub struct Ingest {
    pub settings: SourceSettings,
    /// The relay's own.
    pub server_id: u32,
    pub intake: Intake,
    pub subscriptions: Vec<Arc<Subscription>>,
}

impl Ingest {
    /// Never ends: every fault is reported once and tried again, while the log is still served.
    pub async fn run(mut self) {
        let (mut delay, mut reported) = (RETRY_DELAY_MIN, String::new());
        loop {
            let mut followed = false;
            let Err(error) = self.connect_and_follow(&mut followed).await;
            if followed {
                (delay, reported) = (RETRY_DELAY_MIN, String::new());
            }
            let message = error.to_string();
            if message != reported {
                let SourceSettings { name, url, .. } = &self.settings;
                tracing::error!("source {name} ({url}): {message} (will keep trying)");
                reported = message;
            }
            runtime::sleep(delay).await;
            delay = RETRY_DELAY_MAX.min(delay * 2);
        }
    }

    async fn connect_and_follow(
        &mut self,
        followed: &mut bool,
    ) -> Result<std::convert::Infallible, IngestError> {
        self.intake.cut_unfinished()?;
        let mut connection = self.connect().await?;
        let (file, offset) = match self.intake.writer().last_transaction() {
            // A request holds 32 bits of offset, so beyond 4 GiB the whole file comes again.
            Some((file, offset)) => (file.name.clone(), u32::try_from(offset).unwrap_or(4)),
            None => (
                locate::first_file(&mut connection, &self.settings).await?,
                4,
            ),
        };
        if let Some((timeline, _)) = self.intake.writer().log().server()
            && !self
                .subscriptions
                .iter()
                .all(|subscription| subscription.knows_latest())
        {
            let end = connection.binlog_end().await?;
            self.subscriptions
                .iter()
                .try_for_each(|it| it.set_latest(timeline, &end))?;
        }
        self.complete_schemas().await;
        let stream = connection.dump(self.server_id, (&file, offset), self.settings.heartbeat);
        self.follow(stream.await?, offset.into(), followed).await
    }

    /// Logs in, makes sure that this is the log's own server, and records what it says of itself.
    async fn connect(&mut self) -> Result<Connection, IngestError> {
        let mut connection = Connection::open(&self.settings.url).await?;
        let server = identify(&mut connection).await?;
        let log = self.intake.writer().log();
        if let (Some((_, known)), Some(_)) = (log.server(), log.end())
            && !known.is_same_server(&server)
        {
            return Err(self.diverged(format!("the log is of {known}, and {server} answered")));
        }
        self.intake.describe_server(server)?;
        Ok(connection)
    }

    fn diverged(&self, cause: String) -> IngestError {
        IngestError::Diverged {
            cause,
            folder: self.intake.writer().log().folder().to_owned(),
        }
    }
}

/// Makes sure that the source can be followed from its `start`, and says where its binlog ends.
pub async fn try_out(settings: &SourceSettings) -> Result<ServerEnd, IngestError> {
    let mut connection = Connection::open(&settings.url).await?;
    let end = connection.binlog_end().await?;
    let file = locate::first_file(&mut connection, settings).await?;
    let mut stream = connection.dump(0, (&file, 4), settings.heartbeat).await?;
    follow::FileHead::read(&mut stream, file).await?;
    Ok(end)
}

async fn identify(connection: &mut Connection) -> Result<ServerIdentity, ClientError> {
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
        variables,
    })
}
