//! The MySQL, Canal and HTTP ports, and the sources and subscriptions that they serve.

pub(crate) mod canal;
mod core;
pub(crate) mod http;
pub(crate) mod mysql;
mod password;
mod snapshots;
mod spill;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cdc::change::rules::ChangeRules;
use cdc::filter::{TableFilter, TableRules};
use cdc::schema::SchemaHistory;
use cdc::snapshot::SnapshotMode;
use cdc::url::ServerUrl;
use jiff::tz::TimeZone;
use sinks::host::JournalRecord;

pub(crate) use self::core::Core;
pub(crate) use self::password::Password;
pub(crate) use self::snapshots::CursorSnapshots;
use crate::feed::{Cursors, PendingLatest, ReplicaRules, StartPosition, Subscriber, Subscription};
use crate::runtime::tls::Acceptor;
use crate::runtime::{self, Watch};
use crate::snapshot::{SnapshotConsumer, Snapshots};
use crate::source::{LiveSettings, SourceProbe};
use crate::status::{LastError, MetricsGroup};
use crate::store::state_file::{self, StateFile};
use crate::store::{Log, RelayIdentity, StoreError, lock};

/// The state that all cores share.
pub(crate) struct RelayState {
    pub identity: RelayIdentity,
    pub subscription_set: Mutex<Arc<SubscriptionSet>>,
    pub is_stopping: AtomicBool,
    /// Notified when a reload ends, a command changes a cursor, or the relay starts to stop.
    pub watch: Watch,
}

impl RelayState {
    /// On a core, use [`Core::subscription_set`].
    pub(crate) fn subscription_set(&self) -> Arc<SubscriptionSet> {
        Arc::clone(&lock(&self.subscription_set))
    }

    #[inline]
    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }
}

/// The sources and subscriptions being served. A reload replaces the whole set.
pub(crate) struct SubscriptionSet {
    /// In the order of the configuration.
    pub sources: Vec<Arc<ServedSource>>,
    pub tls: Acceptor,
    pub require_tls: bool,
    /// Whether the user has required TLS or given a certificate.
    pub needs_tls: bool,
    /// Also has the rules of retired subscriptions that a reader still uses.
    pub filter: Arc<TableFilter>,
    /// By name.
    pub subscriptions: HashMap<String, Arc<ServedSubscription>>,
}

impl SubscriptionSet {
    /// The source whose version the shared MySQL port announces.
    pub(crate) fn default_source(&self) -> &Arc<ServedSource> {
        let shares_port = |it: &&Arc<ServedSource>| it.settings.get().listen.is_none();
        (self.sources.iter().find(shares_port)).unwrap_or(&self.sources[0])
    }

    pub(crate) fn has_source(&self, source: &Arc<ServedSource>) -> bool {
        self.sources.iter().any(|it| Arc::ptr_eq(it, source))
    }
}

/// A source with its log. It stays the same across reloads, until one removes it.
pub(crate) struct ServedSource {
    pub name: String,
    pub settings: LiveSettings,
    /// Whether there is a real server to query, for example about a position beyond the log.
    pub has_server: bool,
    pub probe: Arc<SourceProbe>,
    pub log: Arc<Log>,
    /// Where a core or a sink gets its queue of batches.
    pub subscriber: Subscriber,
    pub pending_latest: Arc<PendingLatest>,
    pub schemas: SchemaHistory,
    pub cursors: Arc<Cursors>,
    pub snapshots: Snapshots,
    /// The metrics of ingest.
    pub metrics: Arc<MetricsGroup>,
    /// Set while syncing, saving or retention is failing.
    pub maintenance_error: Arc<Mutex<Option<LastError>>>,
}

impl ServedSource {
    /// The URL of the server that the log currently follows.
    pub(crate) fn url(&self) -> Option<ServerUrl> {
        let (_, server) = self.log.server().filter(|_| self.has_server)?;
        Some(self.settings.get().url_of(&server).clone())
    }
}

/// One version of a subscription. A reload that changes its settings makes a new version.
pub(crate) struct ServedSubscription {
    pub name: String,
    /// Its index in the table filter, which is not reused while this version exists.
    pub index: usize,
    pub source: Arc<ServedSource>,
    pub password: Option<Password>,
    pub allow_remote_without_password: bool,
    pub canal: canal::Destination,
    pub rules: TableRules,
    pub changes: Arc<ChangeRules>,
    pub time_zone: TimeZone,
    /// Where a new cursor begins.
    pub start: StartPosition,
    pub snapshot: SnapshotMode,
    pub snapshot_consumer: SnapshotConsumer,
    pub stored: Arc<Subscription>,
    /// A subscription with a sink accepts no clients.
    pub has_sink: bool,
    pub sink_kind: Option<String>,
    /// Shared by consecutive versions that accept the same credentials.
    pub credentials_id: Arc<()>,
    /// Of the settings that shape its changes. It reveals no password.
    pub settings_digest: String,
    pub is_retired: AtomicBool,
}

impl ServedSubscription {
    /// Makes its rules the current ones in the filter history. Blocks.
    pub(crate) fn record_rules(&self) -> Result<(), StoreError> {
        self.stored
            .set_rules(&ReplicaRules::new(&self.rules, &self.changes))
    }

    /// Whether a reload has changed or removed it. [`Core::latest_version`] tells which.
    #[inline]
    pub(crate) fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::SeqCst)
    }

    /// Stops the snapshot workers of its cursors. Blocks.
    pub(crate) fn stop_snapshots(&self) {
        let is_own = |label: &str| {
            label
                .split_once('/')
                .is_some_and(|(name, _)| name == self.name)
        };
        self.source.snapshots.stop(is_own);
    }

    /// The journal of its sink. Blocks.
    pub(crate) fn load_journal(&self) -> Result<Option<JournalRecord>, StoreError> {
        state_file::load(&self.journal_path())
    }

    pub(crate) fn save_journal(&self, record: &JournalRecord) -> Result<(), StoreError> {
        state_file::save(&self.journal_path(), record)
    }

    fn journal_path(&self) -> PathBuf {
        (self.source.log.directory()).join(format!("sink-{}.state", self.name))
    }
}

impl StateFile for JournalRecord {
    const KIND: &str = "sink";
    const VERSION: u32 = 1;
}

/// As [`runtime::timeout`], with no limit for `None`.
async fn timeout_if_some<T>(limit: Option<Duration>, work: impl Future<Output = T>) -> Option<T> {
    match limit {
        Some(limit) => runtime::timeout(limit, work).await,
        None => Some(work.await),
    }
}
