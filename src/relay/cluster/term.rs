//! One relay's time as the leader of one subscription.

use std::sync::{Arc, Mutex, Weak};

use super::session::Session;
use super::state::SharedState;
use super::zookeeper::{Access, ZooKeeper, ZooKeeperError};
use super::{ClusterError, nodes};
use crate::feed::Lease;
use crate::server::RelayState;
use crate::store::lock;

/// Writes a subscription's state for as long as no other relay has.
pub(super) struct StateWriter {
    zookeeper: ZooKeeper,
    subscription: String,
    /// Weak, since it holds this writer through the subscription's lease.
    relay_state: Weak<RelayState>,
    /// What the node holds, and its version. Held during a write.
    written: Mutex<(SharedState, i32)>,
}

impl StateWriter {
    /// Raises the epoch in the subscription's node, which fails every later write of an earlier
    /// leader. Returns the state that it found.
    pub(super) fn fence(
        zookeeper: &ZooKeeper,
        subscription: &str,
        last_seen: Option<SharedState>,
        relay_state: &Arc<RelayState>,
    ) -> Result<(Self, Option<SharedState>), ClusterError> {
        let path = nodes::child(nodes::SUBSCRIPTIONS, subscription);
        zookeeper.create_path(&path, Access::Relays)?;
        let (found, version) = nodes::read(zookeeper, &path)?.ok_or(ZooKeeperError::NoNode)?;
        // Someone may have deleted the node.
        let found: Option<SharedState> = found.or(last_seen);
        let mut state = found.clone().unwrap_or_default();
        state.epoch = state.epoch.next(jiff::Timestamp::now());
        // A first leader's own cursors must not be replaced by an empty state.
        let data = match found {
            Some(_) => nodes::encode(&path, &state)?,
            None => Vec::new(),
        };
        let version = zookeeper.set(&path, &data, Some(version))?;
        let writer = Self {
            zookeeper: zookeeper.clone(),
            subscription: subscription.to_owned(),
            relay_state: Arc::downgrade(relay_state),
            written: Mutex::new((state, version)),
        };
        Ok((writer, found))
    }

    pub(super) fn state(&self) -> SharedState {
        lock(&self.written).0.clone()
    }

    /// Starts to write the relay's own state, which is now `translated`.
    pub(super) fn adopt(&self, mut translated: SharedState) {
        let mut written = lock(&self.written);
        translated.epoch = written.0.epoch;
        // So that the first write is not skipped.
        translated.settings_digest.clear();
        written.0 = translated;
    }

    pub(super) fn lease(self: &Arc<Self>, session: &Session) -> Lease {
        let (written, writer) = (lock(&self.written), Arc::clone(self));
        let share = move || {
            writer
                .write()
                .map_err(|it| format!("cannot share the state: {it}"))
        };
        Lease::new(
            written.0.epoch,
            Arc::clone(&session.deadline),
            Box::new(share),
        )
    }

    /// Does nothing if nothing has changed. Blocks.
    pub(super) fn write(&self) -> Result<(), ClusterError> {
        self.write_edits(None)
    }

    /// The same, but the cursors that are still as in `unedited` stay as they were last written.
    pub(super) fn write_edits(&self, unedited: Option<&SharedState>) -> Result<(), ClusterError> {
        let mut written = lock(&self.written);
        let set = self.relay_state.upgrade().map(|it| it.subscription_set());
        let subscription = set
            .as_ref()
            .and_then(|it| it.subscriptions.get(&self.subscription));
        let Some(subscription) = subscription else {
            return Ok(());
        };
        let mut state = SharedState::of(subscription, &written.0)?;
        if let Some(unedited) = unedited {
            state.restore_cursors(&written.0, unedited);
        }
        if state != written.0 {
            let path = nodes::child(nodes::SUBSCRIPTIONS, &self.subscription);
            let data = nodes::encode(&path, &state)?;
            *written = (state, self.zookeeper.set(&path, &data, Some(written.1))?);
        }
        written.0.release_snapshot_entries(subscription);
        Ok(())
    }
}
