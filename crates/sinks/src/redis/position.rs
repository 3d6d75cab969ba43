//! The checkpoint that each Redis server holds beside the keys.
//!
//! A server that restarts from its files, or a replica that takes over, may lack the latest
//! commands. It then lacks the latest checkpoints too, so the one that it has says where to resume.

use cdc::change::Checkpoint;
use cdc::epoch::Epoch;
use serde::{Deserialize, Serialize};

use super::servers::{Server, Servers};

/// A stored format.
#[derive(Serialize, Deserialize)]
struct StoredPosition {
    checkpoint: Checkpoint,
    run_id: String,
}

pub(super) const KEY_PREFIX: &str = "binrelay:position:";

fn key(subscription: &str, server: &Server) -> String {
    format!("{KEY_PREFIX}{subscription}{}", server.tag)
}

/// Each server's checkpoint, and whether the server may have lost what followed it.
pub(super) fn read(
    servers: &mut Servers,
    subscription: &str,
) -> Result<Vec<(Checkpoint, bool)>, String> {
    let mut found = Vec::new();
    for server in &mut servers.all {
        let key = key(subscription, server);
        if let Some(json) = server.query::<Option<Vec<u8>>>("GET", &key)? {
            let stored: StoredPosition = serde_json::from_slice(&json).map_err(|it| {
                server.describe(format_args!("the key {key} is damaged ({it}); delete it"))
            })?;
            found.push((stored.checkpoint, stored.run_id != server.run_id));
        }
    }
    Ok(found)
}

/// It names the start of the checkpoint's transaction, since a snapshot's entries do not last.
pub(super) fn write(
    servers: &mut Servers,
    subscription: &str,
    checkpoint: &Checkpoint,
) -> Result<(), String> {
    let checkpoint = Checkpoint {
        event: 0,
        row: 0,
        partial_gtid: Default::default(),
        snapshot_entry: 0,
        ..checkpoint.clone()
    };
    for server in &mut servers.all {
        let stored = StoredPosition {
            checkpoint: checkpoint.clone(),
            run_id: server.run_id.clone(),
        };
        let json = serde_json::to_vec(&stored).map_err(|it| it.to_string())?;
        server.query::<()>("SET", (key(subscription, server), json))?;
    }
    Ok(())
}

/// Closes the connections of earlier leaders, whose commands could otherwise arrive after ours.
pub(super) fn fence(servers: &mut Servers, subscription: &str, epoch: Epoch) -> Result<(), String> {
    let prefix = format!("binrelay:{}:", hex::encode(subscription));
    for server in &mut servers.all {
        server.query::<()>(
            "CLIENT",
            ("SETNAME", format!("{prefix}{}", epoch.first_count())),
        )?;
        for client in server
            .query::<String>("CLIENT", ("LIST", "TYPE", "normal"))?
            .lines()
        {
            let field = |name: &str| client.split(' ').find_map(|it| it.strip_prefix(name));
            let count = field("name=").and_then(|it| it.strip_prefix(&prefix)?.parse::<u64>().ok());
            if let Some(id) =
                field("id=").filter(|_| count.is_some_and(|it| it < epoch.first_count()))
            {
                server.query::<()>("CLIENT", ("KILL", "ID", id))?;
            }
        }
    }
    Ok(())
}
