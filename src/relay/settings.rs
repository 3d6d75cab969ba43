//! A relay's settings, already validated.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use cdc::change::rules::ChangeRules;
use cdc::filter::TableRules;
use cdc::reloadable::Reloadable;
use cdc::snapshot::SnapshotMode;
use cdc::url::Secret;
use jiff::tz::TimeZone;
use sinks::settings::SinkSettings;

use super::cluster::ClusterSettings;
use crate::feed::StartPosition;
use crate::limits::Limits;
use crate::server::Password;
use crate::server::canal::DestinationSettings;
pub(crate) use crate::source::SourceSettings;

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub data_dir: PathBuf,
    /// `None`: one for each core.
    pub threads: Option<usize>,
    pub listen: Listen,
    pub limits: Limits,
    /// `None`: a self-signed certificate, made on first start.
    pub tls: Option<TlsFiles>,
    pub cluster: Option<ClusterSettings>,
    /// At least one, in the order of the file.
    pub sources: Vec<SourceSettings>,
    pub subscriptions: Vec<SubscriptionSettings>,
}

impl Settings {
    /// The error lists the names that there are.
    pub(crate) fn subscription(&self, name: &str) -> Result<&SubscriptionSettings, String> {
        self.subscriptions
            .iter()
            .find(|it| it.name == name)
            .ok_or_else(|| {
                let known =
                    Vec::from_iter(self.subscriptions.iter().map(|it| &*it.name)).join(", ");
                format!("there is no subscription {name}; choose among {known}")
            })
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Listen {
    pub mysql: SocketAddr,
    pub canal: SocketAddr,
    pub http: SocketAddr,
    /// Whether `http` was set. If the default address is taken, the relay runs without that port.
    pub needs_http: bool,
    /// Whether the MySQL ports refuse logins without TLS.
    pub require_tls: bool,
    pub http_tls: bool,
    pub http_login: Option<(String, Secret)>,
}

impl Default for Listen {
    fn default() -> Self {
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        Self {
            mysql: loopback(3307),
            canal: loopback(11111),
            http: loopback(11112),
            needs_http: false,
            require_tls: false,
            http_tls: false,
            http_login: None,
        }
    }
}

/// The PEM files of `[tls]`.
#[derive(Debug, Clone)]
pub(crate) struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct SubscriptionSettings {
    pub name: String,
    /// An index into [`Settings::sources`].
    pub source: usize,
    /// `None`: any password is accepted, from loopback only.
    pub password: Option<Password>,
    /// Accepts clients from other hosts too, without a password.
    pub allow_remote_without_password: bool,
    pub canal: DestinationSettings,
    pub rules: TableRules,
    pub changes: Arc<ChangeRules>,
    /// For TIMESTAMP values in changes. `None`: UTC.
    pub time_zone: Option<TimeZone>,
    pub start: StartPosition,
    pub snapshot: SnapshotMode,
    pub sink: Option<SinkSettings>,
    /// If the subscription names files of secrets.
    pub reloadable_sink: Option<Reloadable<(Option<SinkSettings>, ConfigDigests)>>,
    /// Its `type`.
    pub sink_kind: Option<String>,
    pub digests: ConfigDigests,
}

/// A digest of each key's value, by which a reload tells what has changed.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct ConfigDigests(pub BTreeMap<String, Vec<u8>>);

/// Only the keys, since a digest could reveal a weak password.
impl fmt::Debug for ConfigDigests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
