//! Relays that stand by for each other. ZooKeeper elects a leader for each subscription, and holds
//! the state that its successor needs. `docs/cluster.md` describes the protocol.

mod canal_nodes;
mod candidate;
mod commands;
mod coordinator;
mod members;
mod nodes;
mod schemas;
mod session;
mod state;
mod term;
mod view;
mod zookeeper;

use std::io;
use std::sync::Arc;

use crossbeam::channel;

pub(crate) use self::canal_nodes::destination_path;
pub(super) use self::commands::LeaderCommand;
use self::coordinator::Coordinator;
pub(super) use self::schemas::start_reader;
pub(super) use self::view::ClusterView;
pub(crate) use self::zookeeper::{ZooKeeper, ZooKeeperError, ZooKeeperSettings, ZooKeeperTls};
use super::admin::AdminHandle;
use crate::runtime::Worker;
use crate::server::RelayState;
use crate::store::StoreError;

/// `[cluster]`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ClusterSettings {
    pub zookeeper: ZooKeeperSettings,
    /// `host:port` of the Canal port, as clients reach it. It is also the relay's name.
    pub address: String,
    /// The URL of the status page.
    pub page: String,
}

#[derive(Debug, thiserror::Error)]
enum ClusterError {
    #[error(transparent)]
    ZooKeeper(#[from] ZooKeeperError),
    /// The cause and the remedy.
    #[error("{0}")]
    Other(String),
}

impl From<String> for ClusterError {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

impl From<StoreError> for ClusterError {
    fn from(error: StoreError) -> Self {
        Self::Other(error.to_string())
    }
}

impl ClusterError {
    fn explain(&self, settings: &ZooKeeperSettings) -> String {
        match self {
            Self::ZooKeeper(error) => settings.explain(error),
            Self::Other(cause) => cause.clone(),
        }
    }
}

/// Dropping the result hands this relay's subscriptions over. Their readers must have stopped.
pub(super) fn join(
    view: Arc<ClusterView>,
    relay_state: Arc<RelayState>,
    admin: Arc<AdminHandle>,
) -> io::Result<Worker> {
    let coordinator = Coordinator::new(view.settings().clone(), relay_state, admin, view);
    let (stop, stopped) = channel::bounded::<()>(0);
    Worker::spawn(
        "cluster",
        || drop(stop),
        move || {
            coordinator.run(&stopped);
            Ok(())
        },
    )
}

/// Connects and reads, for `binrelay check`. Returns the relays that are running.
pub(crate) fn list_relays(settings: &ZooKeeperSettings) -> Result<Vec<String>, String> {
    (ZooKeeper::connect(settings).and_then(|it| it.children(nodes::RELAYS)))
        .map_err(|error| settings.explain(&error))
}
