//! The nodes by which Canal's cluster client finds a destination's leader.

use super::zookeeper::{Access, ZooKeeper, ZooKeeperResult};

const DESTINATIONS: &str = "/otter/canal/destinations";

/// The node below which Canal keeps a destination's servers and clients.
pub(crate) fn destination_path(destination: &str) -> String {
    format!("{DESTINATIONS}/{destination}")
}

/// Lists the relay at `address` among the destination's servers.
pub(super) fn add_server(
    zookeeper: &ZooKeeper,
    destination: &str,
    address: &str,
) -> ZooKeeperResult<()> {
    let path = destination_path(destination);
    zookeeper.create_path(DESTINATIONS, Access::ClientsRead)?;
    zookeeper.create_path(&path, Access::ClientsCreate)?;
    zookeeper.create_path(&format!("{path}/cluster"), Access::ClientsRead)?;
    let own = format!("{path}/cluster/{address}");
    (zookeeper.create_ephemeral(&own, &[], Access::ClientsRead)).map(drop)
}

pub(super) fn remove_server(
    zookeeper: &ZooKeeper,
    destination: &str,
    address: &str,
) -> ZooKeeperResult<()> {
    zookeeper.delete(&format!(
        "{}/cluster/{address}",
        destination_path(destination)
    ))
}

/// Sends the destination's clients to `address`. False if another server has them.
pub(super) fn set_running(
    zookeeper: &ZooKeeper,
    destination: &str,
    address: &str,
) -> ZooKeeperResult<bool> {
    let data = serde_json::json!({ "active": true, "address": address }).to_string();
    zookeeper.create_ephemeral(&running(destination), data.as_bytes(), Access::ClientsRead)
}

pub(super) fn clear_running(zookeeper: &ZooKeeper, destination: &str) -> ZooKeeperResult<()> {
    zookeeper.delete(&running(destination))
}

fn running(destination: &str) -> String {
    format!("{}/running", destination_path(destination))
}
