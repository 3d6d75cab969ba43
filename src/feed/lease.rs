//! Whether this relay may move a subscription's cursors.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cdc::epoch::Epoch;

use super::STATE_WRITES;
use crate::store::lock;

const SAVE_RETRY_DELAY: Duration = Duration::from_millis(100);

/// What this relay is for one subscription.
#[derive(Clone, Default)]
pub(crate) enum Role {
    /// There is no cluster.
    #[default]
    Alone,
    Standby,
    Leader(Arc<Lease>),
}

impl Role {
    pub(crate) fn lease(&self) -> Option<&Arc<Lease>> {
        match self {
            Self::Leader(lease) => Some(lease),
            Self::Alone | Self::Standby => None,
        }
    }

    /// Whether it may deliver changes now.
    pub(crate) fn is_active(&self) -> bool {
        match self {
            Self::Alone => true,
            Self::Standby => false,
            Self::Leader(lease) => lease.is_held(),
        }
    }

    /// Writes the subscription's state to ZooKeeper, in a cluster. Blocks.
    pub(crate) fn share_state(&self) -> Result<(), String> {
        match self {
            Self::Alone => Ok(()),
            Self::Standby => Err(LOST.into()),
            Self::Leader(lease) => lease.share_state(),
        }
    }

    /// As [`Role::share_state`], with retries while the lease is held. Cancel safe.
    pub(crate) async fn wait_until_shared(&self) -> Result<(), String> {
        let Some(lease) = self.lease().cloned() else {
            return self.share_state();
        };
        let share = move || loop {
            match lease.share_state() {
                Err(_) if lease.is_held() => std::thread::sleep(SAVE_RETRY_DELAY),
                outcome => return outcome,
            }
        };
        STATE_WRITES.run(share).await
    }
}

const LOST: &str = "this relay is no longer the subscription's leader";

/// The time until which a ZooKeeper session is certain to exist, on this machine's monotonic clock.
pub(crate) struct SessionDeadline(Mutex<Instant>);

impl SessionDeadline {
    pub(crate) fn new(at: Instant) -> Self {
        Self(Mutex::new(at))
    }

    pub(crate) fn time_left(&self) -> Duration {
        lock(&self.0).saturating_duration_since(Instant::now())
    }

    /// A deadline that has passed stays so, since the work that depended on it has been stopped.
    pub(crate) fn move_to(&self, at: Instant) {
        let mut deadline = lock(&self.0);
        if Instant::now() < *deadline {
            *deadline = at;
        }
    }
}

type ShareState = Box<dyn Fn() -> Result<(), String> + Send + Sync>;

/// The right to lead one subscription, for one epoch.
pub(crate) struct Lease {
    pub epoch: Epoch,
    deadline: Arc<SessionDeadline>,
    is_revoked: AtomicBool,
    share_state: ShareState,
}

impl Lease {
    pub(crate) fn new(
        epoch: Epoch,
        deadline: Arc<SessionDeadline>,
        share_state: ShareState,
    ) -> Self {
        Self {
            epoch,
            deadline,
            is_revoked: AtomicBool::new(false),
            share_state,
        }
    }

    /// How long it is held at least, unless it is revoked.
    pub(crate) fn time_left(&self) -> Duration {
        match self.is_revoked.load(Ordering::SeqCst) {
            true => Duration::ZERO,
            false => self.deadline.time_left(),
        }
    }

    /// Once false, it stays false.
    pub(crate) fn is_held(&self) -> bool {
        !self.time_left().is_zero()
    }

    pub(crate) fn revoke(&self) {
        self.is_revoked.store(true, Ordering::SeqCst);
    }

    fn share_state(&self) -> Result<(), String> {
        match self.is_held() {
            true => (self.share_state)(),
            false => Err(LOST.into()),
        }
    }
}
