//! How one source is reached and how much of its binlog is kept.

use std::net::SocketAddr;
use std::time::Duration;

use crate::client::url::ServerUrl;
use crate::feed::Start;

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
