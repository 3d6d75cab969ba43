//! A relay's membership in the cluster, which lasts as long as its ZooKeeper session.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use crossbeam::channel::{self, RecvTimeoutError};

use super::zookeeper::{Access, ZooKeeper};
use super::{ClusterError, ClusterSettings, nodes};
use crate::feed::SessionDeadline;
use crate::runtime::Worker;
use crate::server::RelayState;
use crate::store::lock;

const RENEWALS_PER_TIMEOUT: u32 = 10;

/// Dropping it ends every lease that depends on it.
pub(super) struct Session {
    pub zookeeper: ZooKeeper,
    pub deadline: Arc<SessionDeadline>,
    /// What the next renewal writes to the relay's node.
    data: Arc<Mutex<Vec<u8>>>,
    _renewer: Worker,
}

impl Session {
    pub(super) fn open(
        settings: &ClusterSettings,
        relay_state: &Arc<RelayState>,
    ) -> Result<Self, ClusterError> {
        use nodes::{COMMANDS, LEADERS, RELAYS, ROOT, SCHEMAS, SUBSCRIPTIONS};
        let zookeeper = ZooKeeper::connect(&settings.zookeeper)?;
        zookeeper.create_chroot()?;
        for path in [RELAYS, LEADERS, SUBSCRIPTIONS, SCHEMAS, COMMANDS] {
            zookeeper.create_path(path, Access::Relays)?;
            zookeeper.restrict(path)?;
        }
        zookeeper.restrict(ROOT)?;
        for parent in [SUBSCRIPTIONS, SCHEMAS] {
            for name in zookeeper.children(parent)? {
                zookeeper.restrict(&nodes::child(parent, &name))?;
            }
        }
        let (path, sent_at) = (nodes::child(RELAYS, &settings.address), Instant::now());
        if !zookeeper.create_ephemeral(&path, &[], Access::Relays)? {
            return Err(ClusterError::Other(format!(
                "ZooKeeper already lists a relay at {}; if that is not this one's last session, \
                 which soon expires, give each relay its own `advertise`",
                settings.address
            )));
        }
        let timeout = zookeeper.session_timeout();
        // The rest of the timeout is for stopping, and for clocks that run at different rates.
        let lease_time = timeout * 2 / 3;
        let deadline = Arc::new(SessionDeadline::new(sent_at + lease_time));
        let (data, (stop, stopped)) = (Arc::<Mutex<Vec<u8>>>::default(), channel::bounded::<()>(0));
        let renewing = (zookeeper.clone(), Arc::clone(&deadline), Arc::clone(&data));
        let relay_state = Arc::clone(relay_state);
        let renew = move || {
            let (zookeeper, deadline, data) = renewing;
            let pause = || deadline.time_left().min(timeout / RENEWALS_PER_TIMEOUT);
            while stopped.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout)
                && !deadline.time_left().is_zero()
            {
                // Unlike a read, a write shows that the quorum still has the session.
                let (sent_at, data) = (Instant::now(), lock(&data).clone());
                if zookeeper.set(&path, &data, None).is_ok() {
                    deadline.move_to(sent_at + lease_time);
                }
            }
            relay_state.watch.notify();
            Ok(())
        };
        Ok(Self {
            _renewer: Worker::spawn("cluster-lease", || drop(stop), renew)
                .map_err(|error| format!("cannot start a thread: {error}"))?,
            zookeeper,
            deadline,
            data,
        })
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.deadline.time_left().is_zero()
    }

    pub(super) fn set_data(&self, data: Vec<u8>) {
        *lock(&self.data) = data;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.deadline.move_to(Instant::now());
    }
}
