//! The cluster as the `cluster` thread last saw it, for the status report and for commands.

use std::sync::Mutex;

use super::ClusterSettings;
use super::commands::{self, LeaderCommand};
use super::members::Members;
use super::zookeeper::ZooKeeper;
use crate::relay::CommandOutput;
use crate::status::{ClusterStatus, LastError, LeaderStatus, RelayStatus, StatusReport};
use crate::store::lock;

pub(in crate::relay) struct ClusterView {
    settings: ClusterSettings,
    zookeeper: Mutex<Option<ZooKeeper>>,
    /// With the error that keeps it from being current.
    members: Mutex<(Members, Option<LastError>)>,
}

impl ClusterView {
    pub(in crate::relay) fn new(settings: ClusterSettings) -> Self {
        let error = LastError::now("ZooKeeper has not answered yet");
        Self {
            settings,
            zookeeper: Mutex::default(),
            members: Mutex::new((Members::new(), Some(error))),
        }
    }

    pub(super) fn settings(&self) -> &ClusterSettings {
        &self.settings
    }

    pub(super) fn set_zookeeper(&self, zookeeper: Option<ZooKeeper>) {
        *lock(&self.zookeeper) = zookeeper;
    }

    /// Logs each new error once.
    pub(super) fn update(&self, members: Members, error: Option<String>) {
        let mut known = lock(&self.members);
        let error = error.map(|message| {
            (known.1.take().filter(|it| it.message == message)).unwrap_or_else(|| {
                tracing::error!("cluster: {message} (will keep trying)");
                LastError::now(&message)
            })
        });
        *known = (members, error);
    }

    /// Has the subscription's leader run `command`, and waits for its reply.
    pub(in crate::relay) fn ask_leader(
        &self,
        subscription: &str,
        command: LeaderCommand,
    ) -> Result<CommandOutput, String> {
        let zookeeper = lock(&self.zookeeper).clone();
        let zookeeper =
            zookeeper.ok_or("this relay is cut off from ZooKeeper; use another, or wait")?;
        (commands::send(&zookeeper, subscription, command))
            .map_err(|it| it.explain(&self.settings.zookeeper))?
    }

    /// Adds the relays, and each subscription's leader.
    pub(in crate::relay) fn add_to(&self, report: &mut StatusReport) {
        let (members, error) = &*lock(&self.members);
        for status in &mut report.subscriptions {
            let mut leaders = (members.iter())
                .filter_map(|(address, it)| Some((address, it.leads.get(&status.name)?)));
            // Around a takeover, two relays' nodes may list it.
            let Some((address, led)) =
                leaders.find(|it| (*it.0 != self.settings.address) == status.is_standby)
            else {
                continue;
            };
            status.leader = Some(LeaderStatus {
                relay: address.clone(),
                flow: led.flow.clone(),
            });
            if status.is_standby {
                status.snapshots.clone_from(&led.snapshots);
                if let Some(sink) = &mut status.sink {
                    (sink.flow.position, sink.flow.lag) = (led.flow.position.clone(), led.flow.lag);
                }
            }
        }
        let relays = members.iter().map(|(address, it)| RelayStatus {
            address: address.clone(),
            page: it.page.clone(),
            is_healthy: it.is_healthy,
            leads: it.leads.keys().cloned().collect(),
            stands_by_for: (it
                .can_lead
                .iter()
                .filter(|name| !it.leads.contains_key(*name)))
            .cloned()
            .collect(),
        });
        report.cluster = Some(ClusterStatus {
            relay: self.settings.address.clone(),
            relays: relays.collect(),
            error: error.clone(),
        });
    }
}
