//! The state that the connections of one core share, and how they learn of a reload or a stop.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use cdc::filter::Matcher;
use cdc::filter::rewrite::RowIndexCache;
use tokio::sync::watch;

use super::{RelayState, ServedSource, ServedSubscription, SubscriptionSet, mysql};
use crate::feed::BatchCache;

/// The state of one thread that serves connections.
pub(crate) struct Core {
    pub relay_state: Arc<RelayState>,
    /// How many cores there are.
    count: usize,
    /// One for each source that a client has connected to.
    caches: RefCell<Vec<SourceCache>>,
    /// Covers every subscription from [`Core::subscription_set`] that is still in use.
    pub matcher: RefCell<Matcher>,
    pub send_buffers: mysql::SendBuffers,
    pub row_indexes: Rc<RefCell<RowIndexCache>>,
    /// Each [`StopDelay`] is one of its receivers.
    stop_delays: watch::Sender<()>,
}

struct SourceCache {
    source: Arc<ServedSource>,
    batch_cache: Rc<BatchCache>,
}

/// While one is held, a stopping relay waits briefly for this core.
pub(super) type StopDelay = watch::Receiver<()>;

impl Core {
    /// One of `count` cores.
    pub(crate) fn new(relay_state: Arc<RelayState>, count: usize) -> Rc<Self> {
        Rc::new(Self {
            matcher: RefCell::new(Matcher::new(Arc::clone(
                &relay_state.subscription_set().filter,
            ))),
            relay_state,
            count,
            caches: RefCell::default(),
            send_buffers: mysql::SendBuffers::new(count),
            row_indexes: Rc::default(),
            stop_delays: watch::Sender::new(()),
        })
    }

    /// The latest set. It takes a lock that all cores share, so do not call it for each event.
    pub(crate) fn subscription_set(&self) -> Arc<SubscriptionSet> {
        let subscription_set = self.relay_state.subscription_set();
        if !Arc::ptr_eq(self.matcher.borrow().filter(), &subscription_set.filter) {
            self.matcher
                .replace(Matcher::new(Arc::clone(&subscription_set.filter)));
        }
        subscription_set
    }

    /// The current version of `subscription`, or `None` if a reload has removed it or changed its
    /// credentials. Cancel safe.
    pub(crate) async fn latest_version(
        &self,
        subscription: &Arc<ServedSubscription>,
    ) -> Option<Arc<ServedSubscription>> {
        let mut latest = Arc::clone(subscription);
        loop {
            let version = self.relay_state.watch.version();
            if !latest.is_retired() {
                return Some(latest);
            }
            let subscription_set = self.subscription_set();
            let listed = subscription_set.subscriptions.get(&latest.name);
            let listed =
                listed.filter(|it| Arc::ptr_eq(&it.credentials_id, &latest.credentials_id))?;
            match Arc::ptr_eq(listed, &latest) {
                // The reload that retired it is still under way.
                true => self.relay_state.watch.changed_since(version).await,
                false => latest = Arc::clone(listed),
            }
        }
    }

    /// Whether a reader must pause at the end of its transaction, for a reload or a stop.
    #[inline]
    pub(crate) fn must_pause(&self, subscription: &ServedSubscription) -> bool {
        subscription.is_retired() || self.relay_state.is_stopping()
    }

    /// Makes every waiting reader check whether its subscription or its cursor has changed.
    pub(crate) fn wake_readers(&self) {
        let (subscription_set, mut caches) = (self.subscription_set(), self.caches.borrow_mut());
        caches.iter().for_each(|it| it.batch_cache.wake_readers());
        caches.retain(|it| subscription_set.has_source(&it.source));
    }

    /// This core's batches of `source`.
    pub(crate) fn batch_cache(&self, source: &Arc<ServedSource>) -> Rc<BatchCache> {
        let mut caches = self.caches.borrow_mut();
        if let Some(open) = caches.iter().find(|it| Arc::ptr_eq(&it.source, source)) {
            return Rc::clone(&open.batch_cache);
        }
        let updates = source.subscriber.subscribe();
        let shares = self.count * self.relay_state.subscription_set().sources.len();
        let batch_cache = BatchCache::open(Arc::clone(&source.log), updates, shares);
        caches.push(SourceCache {
            source: Arc::clone(source),
            batch_cache: Rc::clone(&batch_cache),
        });
        batch_cache
    }

    pub(crate) fn delay_stop(&self) -> StopDelay {
        self.stop_delays.subscribe()
    }

    pub(crate) async fn wait_for_stop_delays(&self) {
        self.stop_delays.closed().await;
    }
}
