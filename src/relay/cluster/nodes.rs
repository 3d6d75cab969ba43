//! The paths of the cluster's nodes, and the encoding of their data.

use std::io::Read;
use std::path::Path;

use super::ClusterError;
use super::zookeeper::{DATA_LEN_MAX, ZooKeeper};
use crate::store::state_file::{self, StateFile};

pub(super) const ROOT: &str = "/binrelay";
/// Ephemeral, one for each relay.
pub(super) const RELAYS: &str = "/binrelay/relays";
/// Ephemeral, one for each subscription that has a leader.
pub(super) const LEADERS: &str = "/binrelay/leaders";
/// Each subscription's shared state.
pub(super) const SUBSCRIPTIONS: &str = "/binrelay/subscriptions";
/// Each source's schemas, for relays that join.
pub(super) const SCHEMAS: &str = "/binrelay/schemas";
/// Ephemeral, one for each command that waits for a leader.
pub(super) const COMMANDS: &str = "/binrelay/commands";

const DECODED_LEN_MAX: u64 = 256 << 20;

pub(super) fn child(parent: &str, name: &str) -> String {
    format!("{parent}/{name}")
}

/// A state file, compressed with zstd.
pub(super) fn encode<T: StateFile>(path: &str, value: &T) -> Result<Vec<u8>, ClusterError> {
    let file = state_file::encode(Path::new(path), value)?;
    let data = zstd::encode_all(&file[..], 1).map_err(|it| format!("{path}: {it}"))?;
    match data.len() {
        ..=DATA_LEN_MAX => Ok(data),
        len => Err(ClusterError::Other(format!(
            "{path} would have {len} bytes, more than a ZooKeeper node holds; spread the tables \
             over more subscriptions"
        ))),
    }
}

/// The node's value and version. The value is `None` if the node is empty.
pub(super) fn read<T: StateFile>(
    zookeeper: &ZooKeeper,
    path: &str,
) -> Result<Option<(Option<T>, i32)>, ClusterError> {
    let Some((data, version)) = zookeeper.get(path)? else {
        return Ok(None);
    };
    if data.is_empty() {
        return Ok(Some((None, version)));
    }
    let mut file = Vec::new();
    zstd::Decoder::new(&data[..])
        .and_then(|it| it.take(DECODED_LEN_MAX).read_to_end(&mut file))
        .map_err(|error| format!("the ZooKeeper node {path} is damaged ({error}); delete it"))?;
    let value = state_file::decode(Path::new(path), &file)?;
    Ok(Some((Some(value), version)))
}

/// `None` if the node is missing or empty.
pub(super) fn value<T: StateFile>(
    zookeeper: &ZooKeeper,
    path: &str,
) -> Result<Option<T>, ClusterError> {
    Ok(read(zookeeper, path)?.and_then(|(value, _)| value))
}
