//! Passes an operator's command from a standby to the subscription's leader, through a node.

use std::time::{Duration, Instant};

use cdc::change::Checkpoint;
use serde::{Deserialize, Serialize};

use super::zookeeper::{Access, ZooKeeper};
use super::{ClusterError, nodes};
use crate::relay::{CommandOutput, CursorCommand};
use crate::store::state_file::StateFile;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Longer than an election.
const ACCEPT_TIME_MAX: Duration = Duration::from_secs(15);
/// Shorter than the control socket's client waits.
const REPLY_TIME_MAX: Duration = Duration::from_secs(100);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::relay) enum LeaderCommand {
    Cursor(CursorCommand),
    /// Makes the MySQL port of every relay empty the transaction there.
    SkipTransaction(Checkpoint),
}

type Reply = Result<CommandOutput, String>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum CommandNode {
    Waiting(Box<LeaderCommand>),
    /// So that the next leader does not run it again.
    Running,
    Done(Reply),
}

impl StateFile for CommandNode {
    const KIND: &str = "cluster-command";
    const VERSION: u32 = 1;
}

/// Waits for the leader's reply.
pub(super) fn send(
    zookeeper: &ZooKeeper,
    subscription: &str,
    command: LeaderCommand,
) -> Result<Reply, ClusterError> {
    let id = getrandom::u64().map_err(|it| it.to_string())?;
    let path = nodes::child(nodes::COMMANDS, &format!("{subscription}@{id:x}"));
    let data = nodes::encode(&path, &CommandNode::Waiting(command.into()))?;
    zookeeper.create_ephemeral(&path, &data, Access::Relays)?;
    let since = Instant::now();
    let reply = loop {
        std::thread::sleep(POLL_INTERVAL);
        match nodes::value(zookeeper, &path)? {
            Some(CommandNode::Done(reply)) => break reply,
            Some(CommandNode::Waiting(_)) if since.elapsed() < ACCEPT_TIME_MAX => {}
            Some(CommandNode::Running) if since.elapsed() < REPLY_TIME_MAX => {}
            _ => {
                break Err(format!(
                    "the leader of {subscription} has not answered; see `binrelay status` for \
                     whether the command took effect"
                ));
            }
        }
    };
    zookeeper.delete(&path)?;
    Ok(reply)
}

/// Runs the waiting commands of the subscriptions that this relay leads.
pub(super) fn serve(
    zookeeper: &ZooKeeper,
    leads: impl Fn(&str) -> bool,
    mut run: impl FnMut(&str, LeaderCommand) -> Reply,
) -> Result<(), ClusterError> {
    for name in zookeeper.children(nodes::COMMANDS)? {
        let (path, subscription) = (nodes::child(nodes::COMMANDS, &name), name.rsplit_once('@'));
        if let Some((subscription, _)) = subscription.filter(|it| leads(it.0))
            && let Some((Some(CommandNode::Waiting(command)), version)) = nodes::read(zookeeper, &path)?
            && let running = nodes::encode(&path, &CommandNode::Running)?
            // The sender may have given up.
            && zookeeper.set(&path, &running, Some(version)).is_ok()
        {
            let done = nodes::encode(&path, &CommandNode::Done(run(subscription, *command)))?;
            _ = zookeeper.set(&path, &done, None);
        }
    }
    Ok(())
}
