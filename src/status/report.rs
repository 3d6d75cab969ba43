//! A relay at one moment, as plain data. Its JSON is what `status --json` prints.
//!
//! Times are seconds since 1970. Totals count from the start of the process, and never fall. Text
//! holds no password, but may quote any name from a database or a peer.

pub(crate) use cdc::counter::Counts;
use serde::{Deserialize, Serialize};

use super::SnapshotStatus;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StatusReport {
    /// The version of binrelay.
    pub version: String,
    pub started_at: f64,
    pub taken_at: f64,
    /// For `/healthz`: every source is responding, and no sink or reader is stuck.
    pub health: HealthCheck,
    /// For `/readyz`: every source is followed and nearly caught up, so clients get fresh changes.
    pub readiness: HealthCheck,
    /// Why the last reload changed nothing, until one succeeds.
    pub reload_error: Option<LastError>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterStatus>,
    /// In the order of the configuration.
    pub sources: Vec<SourceStatus>,
    /// By name.
    pub subscriptions: Vec<SubscriptionStatus>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HealthCheck {
    pub ok: bool,
    /// One line for each thing that is wrong.
    pub reasons: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClusterStatus {
    /// This relay's address.
    pub relay: String,
    /// By address. Empty while this relay is cut off from ZooKeeper.
    pub relays: Vec<RelayStatus>,
    pub error: Option<LastError>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RelayStatus {
    /// That of its Canal port.
    pub address: String,
    /// The URL of its status page.
    pub page: String,
    pub is_healthy: bool,
    /// Subscriptions, by name.
    pub leads: Vec<String>,
    /// Those that it could take over now.
    pub stands_by_for: Vec<String>,
}

/// A subscription on the relay that leads it, about a second ago.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LeaderStatus {
    pub relay: String,
    #[serde(flatten)]
    pub flow: FlowStatus,
}

/// From best to worst.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    /// A subscription or cursor that nobody is reading.
    Idle,
    /// Another relay of the cluster delivers it, or is about to.
    Standby,
    /// Connecting for the first time, or waiting for the log to reach its start.
    #[default]
    Starting,
    Streaming,
    /// Moving, and more than ten seconds behind.
    CatchingUp,
    /// Has work and no error, yet has not moved for a minute.
    Stalled,
    /// Has failed, and tries again by itself.
    Retrying,
    /// Needs an operator.
    Stopped,
}

impl State {
    /// As in JSON.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Standby => "standby",
            Self::Starting => "starting",
            Self::Streaming => "streaming",
            Self::CatchingUp => "catching_up",
            Self::Stalled => "stalled",
            Self::Retrying => "retrying",
            Self::Stopped => "stopped",
        }
    }
}

/// What sources, subscriptions, sinks and clients have in common. In JSON its fields are theirs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FlowStatus {
    pub state: State,
    /// `file:offset`: how far it has been stored, sent or confirmed.
    pub position: Option<String>,
    pub lag: Lag,
    pub totals: Counts<u64>,
    /// For each second, over the last five.
    pub rates: Counts<f64>,
    /// When it last moved. For a source, a heartbeat counts.
    pub last_progress_at: Option<f64>,
    /// It stays after the fault has passed.
    pub last_error: Option<LastError>,
    /// Only once the wait has lasted a second.
    #[serde(default)]
    pub waiting: Option<Waiting>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Waiting {
    /// Follows the words "waiting for".
    pub reason: String,
    pub since: f64,
}

/// A source's lag is behind its server, and any other is behind the log. `None`: not known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lag {
    pub bytes: Option<u64>,
    /// The age of the oldest event that is still to come, or zero if there is none.
    pub seconds: Option<u64>,
}

impl Lag {
    pub(crate) const NONE: Self = Self {
        bytes: Some(0),
        seconds: Some(0),
    };
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastError {
    pub message: String,
    pub at: f64,
    /// Whether it no longer holds.
    #[serde(default)]
    pub resolved: bool,
}

/// A table whose copy in a sink's target may differ from the source. It is also a stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct DriftedTable {
    /// The source's `database.table`.
    pub table: String,
    pub cause: String,
    pub at: f64,
}

/// In seconds, with one sample for each batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Latency {
    /// Of all samples so far.
    pub count: u64,
    pub sum: f64,
    /// Of the last 30 to 60 seconds. `None` if they had no sample.
    pub recent: Option<Quantiles>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Quantiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SourceStatus {
    pub name: String,
    /// `host:port` of the server that the log follows.
    pub address: String,
    pub server_version: Option<String>,
    #[serde(flatten)]
    pub flow: FlowStatus,
    /// Executed at the log's end.
    pub gtids: String,
    /// From a batch's arrival until it is written and published.
    pub latency: Latency,
    pub log: LogStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogStatus {
    pub bytes: u64,
    pub files: u64,
    /// `retain_size`.
    pub bytes_max: u64,
    pub first_file: Option<String>,
    /// Why syncing, saving cursors or retention fails, for as long as it does.
    pub error: Option<LastError>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SubscriptionStatus {
    pub name: String,
    pub source: String,
    /// The worst state, position and lag of its sink, clients and cursors, and the sum of their
    /// counts, with those of clients that have left.
    #[serde(flatten)]
    pub flow: FlowStatus,
    /// From a batch's arrival in the log until it is written to a client or confirmed by the sink.
    /// A reader that is catching up gives no samples.
    pub latency: Latency,
    /// In a cluster, whether this relay leaves its sink and Canal clients to another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_standby: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader: Option<LeaderStatus>,
    pub sink: Option<SinkStatus>,
    pub cursors: Vec<CursorStatus>,
    /// Those that are reading, oldest first.
    pub clients: Vec<ClientStatus>,
    /// The current or latest snapshot of each cursor that has had one in this process.
    #[serde(default)]
    pub snapshots: Vec<SnapshotStatus>,
    /// For example, about a column rule that matches no column.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SinkStatus {
    /// Its `type`.
    pub kind: String,
    #[serde(flatten)]
    pub flow: FlowStatus,
    pub skipped_rows: u64,
    /// Those of the skipped rows that were kept as dead letters.
    pub dead_lettered_rows: u64,
    #[serde(default)]
    pub drifted_tables: Vec<DriftedTable>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CursorStatus {
    /// `sink`, or `canal-` and the client id.
    pub name: String,
    /// `Stopped` if retention has overtaken it or its reader cannot continue, or else its reader's.
    pub state: State,
    pub position: Option<String>,
    /// Executed before the position at which it was last saved: what `seek` takes on another relay.
    pub gtids: Option<String>,
    pub lag: Lag,
    /// Why it is stopped.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClientStatus {
    /// Unique within the process.
    pub id: u64,
    pub kind: ClientKind,
    /// A replica's server id, a Canal client's id, or another client's program name, if any.
    pub name: String,
    pub address: String,
    pub connected_at: f64,
    #[serde(flatten)]
    pub flow: FlowStatus,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ClientKind {
    Replica,
    /// Any other client of the MySQL port.
    #[default]
    Binlog,
    Canal,
}
