//! How one source is reached and how much of its binlog is kept.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use binlog::table::TableName;
use cdc::schema::Lineage;
use cdc::url::ServerUrl;
use tokio::sync::watch;

use crate::feed::StartPosition;
use crate::store::ServerIdentity;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct SourceSettings {
    pub name: String,
    pub url: ServerUrl,
    /// Servers to fail over to, in order of preference.
    pub standby: Vec<ServerUrl>,
    /// How long the log's server must have been unreachable before a failover.
    pub failover_after: Duration,
    /// The UUID, or for MariaDB the server id, of a standby to follow even if it is missing
    /// transactions that the log has.
    pub accept_loss_on: Option<String>,
    /// The server id to use with this source. `None`: the relay's own id.
    pub server_id: Option<u32>,
    /// Used only while the log is empty.
    pub start: StartPosition,
    /// In bytes.
    pub retain_size: u64,
    pub retain_age: Duration,
    /// How often an idle source sends a heartbeat. Three silent periods, and at least three
    /// seconds, end the connection.
    pub heartbeat: Duration,
    /// Whether to acknowledge each commit once it is synced.
    pub semi_sync: bool,
    /// A MySQL port for this source alone.
    pub listen: Option<SocketAddr>,
    /// A replica that snapshots read from. `None`: the server that the log follows.
    pub snapshot_url: Option<ServerUrl>,
    /// How many connections read one table at once.
    pub snapshot_threads: usize,
    /// The most rows a second that all snapshots of this source read together.
    pub snapshot_rate: Option<u32>,
    /// For a temporary log: the renames and copies that the running relay has seen.
    pub lineages: Vec<(TableName, Lineage)>,
}

impl SourceSettings {
    /// For a log beside the running relay's. It must neither take that relay's server id, nor
    /// acknowledge commits.
    pub(crate) fn for_temporary_log(&self) -> Self {
        Self {
            server_id: None,
            semi_sync: false,
            listen: None,
            ..self.clone()
        }
    }

    /// A source with every default.
    pub(crate) fn new(name: impl Into<String>, url: ServerUrl) -> Self {
        Self {
            name: name.into(),
            url,
            standby: Vec::new(),
            failover_after: Duration::from_secs(5),
            accept_loss_on: None,
            server_id: None,
            start: StartPosition::Latest,
            retain_size: 100 << 30,
            retain_age: Duration::from_secs(7 * 24 * 3600),
            heartbeat: Duration::from_secs(2),
            semi_sync: false,
            listen: None,
            snapshot_url: None,
            snapshot_threads: 2,
            lineages: Vec::new(),
            snapshot_rate: None,
        }
    }

    pub(crate) fn urls(&self) -> impl Iterator<Item = &ServerUrl> {
        std::iter::once(&self.url).chain(&self.standby)
    }

    /// The URL at which `server` last answered, or else the first.
    pub(crate) fn url_of(&self, server: &ServerIdentity) -> &ServerUrl {
        self.urls()
            .find(|url| url.address() == server.address)
            .unwrap_or(&self.url)
    }
}

/// A source's settings as a reload last left them.
#[derive(Clone)]
pub(crate) struct LiveSettings(watch::Sender<Arc<SourceSettings>>);

impl LiveSettings {
    pub(crate) fn new(settings: SourceSettings) -> Self {
        Self(watch::Sender::new(Arc::new(settings)))
    }

    pub(crate) fn get(&self) -> Arc<SourceSettings> {
        Arc::clone(&self.0.borrow())
    }

    /// False if they are the same as before.
    pub(crate) fn set(&self, settings: SourceSettings) -> bool {
        let previous = self.0.send_replace(Arc::new(settings));
        previous != self.get()
    }

    /// Completes once a reload has changed a setting that a connection made with `used` depends on.
    /// Cancel safe.
    pub(super) async fn wait_for_change(&self, used: &SourceSettings) {
        let still_holds = |now: &SourceSettings| {
            now.urls().eq(used.urls())
                && (now.server_id, now.heartbeat) == (used.server_id, used.heartbeat)
                && now.semi_sync == used.semi_sync
        };
        _ = self.0.subscribe().wait_for(|now| !still_holds(now)).await;
    }
}
