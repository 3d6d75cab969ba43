//! Asks a source and its standbys whether the relay can follow them.

use cdc::diagnostic::{Diagnostic, Severity};
use cdc::protocol::mysql::reply::ServerError;
use cdc::url::ServerUrl;

use super::tables::{self, Listing};
use crate::client::{ClientError, Connection};
use crate::feed::StartPosition;
use crate::relay::settings::{Settings, SourceSettings};
use crate::source::{self, IngestError};
use crate::store::{self, ServerIdentity, inspect};

const HOST_NOT_ALLOWED: u16 = 1130;
const PRIVILEGES: &str = "REPLICATION SLAVE, REPLICATION CLIENT, SELECT";

/// Gives the source's tables, if it answers.
pub(super) async fn check(
    settings: &Settings,
    index: usize,
    diagnostics: &mut Vec<Diagnostic>,
) -> Option<Listing> {
    let source = &settings.sources[index];
    let stored = inspect::log_end(&settings.data_dir, &source.name).unwrap_or_else(|error| {
        diagnostics.push(Diagnostic::error(error.to_string()));
        None
    });
    let own_id = inspect::identity(&settings.data_dir).ok().flatten();
    let needs = Requirements {
        source,
        server_id: source.server_id.or(own_id.map(|it| it.server_id)),
        rows: (settings.subscriptions.iter()).any(|it| it.source == index && it.sink.is_some()),
    };
    let current = (stored.as_ref()).map_or(&source.url, |(server, _)| source.url_of(server));
    let mut listing = None;
    let asking = async {
        let mut server = Server::open(current, diagnostics).await?;
        if server.check(&needs).await? {
            match &stored {
                Some((known, file)) => {
                    let directory = store::source_directory(&settings.data_dir, &source.name);
                    (server.check_stored_log(known, file, &directory, source)).await?;
                }
                None => server.check_start(source).await,
            }
        }
        if source.semi_sync && !server.connection.is_semi_sync_enabled().await? {
            server
                .diagnostics
                .push(Diagnostic::warning(crate::source::SEMI_SYNC_IS_OFF));
        }
        listing = Some(tables::list(&mut server.connection).await?);
        server.connection.close().await;
        Ok(())
    };
    if let Err(error) = Box::pin(asking).await {
        diagnostics.push(unusable(current, &error));
    }
    // Column rules follow renames and copies, which only the relay's history knows.
    if let (Some(listing), Some(_)) = (&listing, &stored) {
        match store::SchemaJournal::inspect(&store::source_directory(
            &settings.data_dir,
            &source.name,
        )) {
            Ok(history) => listing.schemas.adopt_lineage(&history),
            Err(error) => diagnostics.push(Diagnostic::error(error.to_string())),
        }
    }
    for url in source.urls().filter(|url| *url != current) {
        diagnostics.extend(Box::pin(check_standby(url, &needs)).await);
    }
    listing
}

/// The relay runs without its standbys, so their errors are warnings.
async fn check_standby(url: &ServerUrl, needs: &Requirements<'_>) -> Vec<Diagnostic> {
    let mut diagnostics = Vec::new();
    let asking = async {
        let mut server = Server::open(url, &mut diagnostics).await?;
        server.check(needs).await?;
        server.check_failover().await?;
        server.connection.close().await;
        Ok(())
    };
    if let Err(error) = asking.await {
        diagnostics.push(unusable(url, &error));
    }
    diagnostics.retain(|diagnostic| diagnostic.severity != Severity::Ok);
    for diagnostic in &mut diagnostics {
        diagnostic.severity = Severity::Warning;
        diagnostic.text = format!("standby {}: {}", url.address(), diagnostic.text);
    }
    if diagnostics.is_empty() {
        diagnostics.push(Diagnostic::ok(format!("standby {url} is ready")));
    }
    diagnostics
}

fn unusable(url: &ServerUrl, error: &ClientError) -> Diagnostic {
    let text = format!("cannot use {url}: {error}");
    match (error, error.server_code()) {
        (_, Some(ServerError::ACCESS_DENIED | HOST_NOT_ALLOWED)) => {
            let account = account(&url.user, "%");
            Diagnostic::error(format!(
                "{text}; check the credentials in the URL, or create the \
                 account:"
            ))
            .with(format!("CREATE USER {account} IDENTIFIED BY '...';"))
            .with(format!("GRANT {PRIVILEGES} ON *.* TO {account};"))
        }
        (ClientError::Io(_) | ClientError::Silent(_), _) => Diagnostic::error(format!(
            "{text}; check the host and the port, the server's bind_address, and any firewall"
        )),
        _ => Diagnostic::error(text),
    }
}

fn account(user: &str, host: &str) -> String {
    let quoted = |text: &str| text.replace('\\', r"\\").replace('\'', "''");
    format!("'{}'@'{}'", quoted(user), quoted(host))
}

struct Requirements<'a> {
    source: &'a SourceSettings,
    /// The relay's server id. `None`: it will be chosen at random.
    server_id: Option<u32>,
    /// Whether a sink needs row events.
    rows: bool,
}

struct Server<'a> {
    url: &'a ServerUrl,
    connection: Connection,
    /// As GRANT names it.
    account: String,
    diagnostics: &'a mut Vec<Diagnostic>,
}

impl<'a> Server<'a> {
    async fn open(
        url: &'a ServerUrl,
        diagnostics: &'a mut Vec<Diagnostic>,
    ) -> Result<Self, ClientError> {
        let mut connection = Connection::open(url).await?;
        let rows = connection.query("SELECT CURRENT_USER()").await?;
        let current = rows.into_iter().flatten().next().flatten();
        let (user, host) = (current.as_deref())
            .and_then(|it| it.rsplit_once('@'))
            .unwrap_or((&url.user, "%"));
        let version = connection.version_text();
        let version = version.strip_prefix("5.5.5-").unwrap_or(version);
        diagnostics.push(Diagnostic::ok(format!(
            "logged in as {url}, version {version}"
        )));
        Ok(Self {
            url,
            account: account(user, host),
            connection,
            diagnostics,
        })
    }

    /// Says whether the binlog can be read.
    async fn check(&mut self, needs: &Requirements<'_>) -> Result<bool, ClientError> {
        let has_binlog = self.is_on("log_bin").await?;
        if has_binlog {
            self.check_format(needs.rows).await?;
        } else {
            let text = "log_bin is OFF; add this to [mysqld] in my.cnf, and restart the server:";
            let diagnostic = Diagnostic::error(text).with("log_bin = binlog");
            self.diagnostics
                .push(diagnostic.with("binlog_format = ROW"));
        }
        self.check_server_id(needs.server_id).await?;
        Ok(has_binlog && self.check_privileges(needs.source).await?)
    }

    async fn is_on(&mut self, name: &'static str) -> Result<bool, ClientError> {
        let value = self.connection.variable(name).await?;
        Ok(matches!(value.as_deref(), Some("1" | "ON")))
    }

    fn setting(&self, diagnostic: Diagnostic, name: &str, value: &str) -> Diagnostic {
        let version = self.connection.version();
        diagnostic.with(match !version.is_mariadb() && version.number >= 80_000 {
            true => format!("SET PERSIST {name} = {value};"),
            false => format!("SET GLOBAL {name} = {value};  -- and the same in my.cnf"),
        })
    }

    async fn check_format(&mut self, needs_rows: bool) -> Result<(), ClientError> {
        let format = self.connection.variable("binlog_format").await?;
        let image = self.connection.variable("binlog_row_image").await?;
        let (format, image) = (
            format.filter(|it| it != "ROW"),
            image.filter(|it| it != "FULL"),
        );
        if let Some(format) = &format {
            let text = format!(
                "binlog_format is {format}, so sinks and Canal clients get no rows for most \
                 changes, and a filtered replica may stop; sessions opened after this log rows:"
            );
            let diagnostic = match needs_rows {
                true => Diagnostic::error(text),
                false => Diagnostic::warning(text),
            };
            (self.diagnostics).push(self.setting(diagnostic, "binlog_format", "'ROW'"));
        }
        if let Some(image) = &image {
            let diagnostic = Diagnostic::warning(format!(
                "binlog_row_image is {image}, so changes are missing some columns; to have them \
                 all:"
            ));
            (self.diagnostics).push(self.setting(diagnostic, "binlog_row_image", "'FULL'"));
        }
        if format.is_none() && image.is_none() {
            let text = "log_bin is ON, binlog_format is ROW, and binlog_row_image is FULL";
            self.diagnostics.push(Diagnostic::ok(text));
        }
        Ok(())
    }

    async fn check_server_id(&mut self, ours: Option<u32>) -> Result<(), ClientError> {
        let theirs = self.connection.variable("server_id").await?;
        let ours = ours.map(|id| id.to_string());
        let listing = ["SHOW REPLICAS", "SHOW SLAVE HOSTS"];
        // The relay does not register, so it is not among these itself.
        let replicas = self.first_answer(listing).await?;
        let is_taken = ours.is_some() && replicas.iter().any(|row| row.first() == Some(&ours));
        let remedy = "set another `server_id` for this source";
        let diagnostic = match (theirs.as_deref().unwrap_or("0"), ours.as_deref()) {
            ("0", _) => {
                let text = "the server's server_id is 0, so it refuses replicas; give it one:";
                self.setting(Diagnostic::error(text), "server_id", "1")
            }
            (theirs, Some(ours)) if theirs == ours => Diagnostic::error(format!(
                "the relay's server id, {ours}, is the server's own; {remedy}"
            )),
            (_, Some(ours)) if is_taken => Diagnostic::error(format!(
                "a replica has the relay's server id, {ours}, so each would disconnect the other; \
                 {remedy}"
            )),
            (theirs, ours) => Diagnostic::ok(format!(
                "its server id is {theirs}, and the relay's {}",
                ours.map_or("will be chosen at random".into(), |id| format!("is {id}"))
            )),
        };
        self.diagnostics.push(diagnostic);
        Ok(())
    }

    /// The rows of whichever spelling this version takes. None if the account may not ask.
    async fn first_answer(
        &mut self,
        spellings: [&str; 2],
    ) -> Result<Vec<Vec<Option<String>>>, ClientError> {
        for statement in spellings {
            match self.connection.query(statement).await {
                Err(ClientError::Server(_)) => {}
                outcome => return outcome,
            }
        }
        Ok(Vec::new())
    }

    /// Tries what each privilege is for, since roles and proxies hide grants.
    async fn check_privileges(&mut self, source: &SourceSettings) -> Result<bool, ClientError> {
        let count = self.diagnostics.len();
        let end = match self.connection.binlog_end().await {
            Ok(end) => Some(end),
            Err(error) => self.denied("REPLICATION CLIENT", error).map(|()| None)?,
        };
        // With the server id 0, which disconnects no replica. An empty name means the oldest file.
        let file = end.as_ref().map_or("", |end| &end.file);
        let connection = Connection::open(self.url).await?;
        let mut stream = connection.dump(0, (file, 4), source.heartbeat).await?;
        if let Err(error) = stream.next().await {
            self.denied("REPLICATION SLAVE", error)?;
        }
        let can_read = self.diagnostics.len() == count;
        if let Some(end) = end.filter(|_| can_read) {
            let text = format!(
                "can read the binlog, which ends at {}:{}",
                end.file, end.offset
            );
            self.diagnostics.push(Diagnostic::ok(text));
        }
        if self
            .connection
            .query("SHOW DATABASES LIKE 'mysql'")
            .await?
            .is_empty()
        {
            let text = "the account does not have SELECT on *.*, so the relay cannot name the \
                 columns of tables that it does not see, and they are not listed here; to mend \
                 that:";
            let grant = format!("GRANT SELECT ON *.* TO {};", self.account);
            self.diagnostics.push(Diagnostic::warning(text).with(grant));
        }
        self.check_unlogged_databases().await?;
        Ok(can_read)
    }

    fn denied(&mut self, privilege: &str, error: ClientError) -> Result<(), ClientError> {
        let Some(ServerError::ACCESS_DENIED | ServerError::MISSING_PRIVILEGE) = error.server_code()
        else {
            return Err(error);
        };
        let diagnostic = Diagnostic::error(format!(
            "the account does not have {privilege}: \
             {error}"
        ));
        let grant = format!("GRANT {privilege} ON *.* TO {};", self.account);
        self.diagnostics.push(diagnostic.with(grant));
        Ok(())
    }

    async fn check_unlogged_databases(&mut self) -> Result<(), ClientError> {
        let status = ["SHOW BINARY LOG STATUS", "SHOW MASTER STATUS"];
        let columns = self.first_answer(status).await?.into_iter().flatten();
        for (option, databases) in ["binlog_do_db", "binlog_ignore_db"]
            .iter()
            .zip(columns.skip(2))
        {
            if let Some(databases) = databases.filter(|it| !it.is_empty()) {
                self.diagnostics.push(Diagnostic::warning(format!(
                    "{option} is {databases}, so some databases are not logged; remove it from \
                     my.cnf if a subscription needs them"
                )));
            }
        }
        Ok(())
    }

    async fn check_failover(&mut self) -> Result<(), ClientError> {
        if !self.connection.version().is_mariadb() && !self.is_on("gtid_mode").await? {
            let text = "failing over needs GTIDs; set gtid_mode = ON on all servers";
            self.diagnostics.push(Diagnostic::warning(text));
        }
        if !self.is_on("log_replica_updates").await? && !self.is_on("log_slave_updates").await? {
            self.diagnostics.push(Diagnostic::warning(
                "it does not log the transactions that it replicates; start it with \
                 log_replica_updates (log_slave_updates)",
            ));
        }
        Ok(())
    }

    /// Whether this is the stored log's server, and still has the file in which that log ends.
    async fn check_stored_log(
        &mut self,
        known: &ServerIdentity,
        file: &str,
        directory: &std::path::Path,
        source: &SourceSettings,
    ) -> Result<(), ClientError> {
        let server_id = self.connection.variable("server_id").await?;
        let server = ServerIdentity {
            server_id: server_id.and_then(|id| id.parse().ok()).unwrap_or(0),
            uuid: self.connection.variable("server_uuid").await?,
            ..known.clone()
        };
        let files = self.connection.binlog_files().await?;
        let anew = format!("move {} elsewhere to start a new log", directory.display());
        self.diagnostics.push(if !known.is_same_server(&server) {
            let cause = format!("the stored log comes from {known}, but {server} answered");
            match source.standby.is_empty() {
                true => Diagnostic::error(format!(
                    "{cause}; point `url` at the original server, or {anew}"
                )),
                false => Diagnostic::warning(format!("{cause}; the relay will try to fail over")),
            }
        } else if files.iter().any(|(name, _)| name == file) {
            Diagnostic::ok(format!("it still has {file}, where the stored log ends"))
        } else {
            Diagnostic::error(format!(
                "the stored log ends in {file}, which the server has purged; {anew}, and seed \
                 its consumers again"
            ))
        });
        Ok(())
    }

    async fn check_start(&mut self, source: &SourceSettings) {
        if source.start != StartPosition::Latest {
            let tried: Result<_, IngestError> = Box::pin(source::verify_start(source)).await;
            self.diagnostics.push(match tried {
                Ok(_) => Diagnostic::ok(format!("can begin at {}", source.start)),
                Err(error) => Diagnostic::error(error.to_string()),
            });
        }
    }
}
