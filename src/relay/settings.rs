//! Everything that a relay is told, already checked.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::client::url::{Secret, ServerUrl};
use crate::filter::TableRules;
use crate::source::start::Start;

#[derive(Debug, Clone)]
pub struct Settings {
    pub data_dir: PathBuf,
    /// `None`: one for each core.
    pub threads: Option<usize>,
    pub listen: Listen,
    /// `None`: a self-signed certificate, made on first start.
    pub tls: Option<TlsFiles>,
    /// At least one, in the order of the file.
    pub sources: Vec<SourceSettings>,
    pub subscriptions: Vec<SubscriptionSettings>,
}

#[derive(Debug, Clone)]
pub struct Listen {
    pub mysql: SocketAddr,
    pub canal: SocketAddr,
    pub http: SocketAddr,
}

impl Default for Listen {
    fn default() -> Self {
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        Self { mysql: loopback(3307), canal: loopback(11111), http: loopback(11112) }
    }
}

/// The PEM files of `[tls]`.
#[derive(Debug, Clone)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Clone)]
pub struct SourceSettings {
    pub name: String,
    pub url: ServerUrl,
    /// Used only while the log is empty.
    pub start: Start,
    /// In bytes.
    pub retain_size: u64,
    pub retain_age: Duration,
    /// How often an idle source is to show that it is alive. Three silent periods, and at least
    /// three seconds, end the connection.
    pub heartbeat: Duration,
    /// A MySQL port for this source alone.
    pub listen: Option<SocketAddr>,
}

impl SourceSettings {
    /// A source with every default.
    pub fn new(name: impl Into<String>, url: ServerUrl) -> Self {
        Self {
            name: name.into(),
            url,
            start: Start::Latest,
            retain_size: 100 << 30,
            retain_age: Duration::from_secs(7 * 24 * 3600),
            heartbeat: Duration::from_secs(5),
            listen: None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct SubscriptionSettings {
    pub name: String,
    /// An index into [`Settings::sources`].
    pub source: usize,
    /// `None`: any password is accepted, from loopback only.
    pub password: Option<Secret>,
    pub canal_user: Option<String>,
    pub rules: TableRules,
    pub start: Start,
}
