//! Runs each sink on its own thread, so that it cannot delay another sink or a core.

mod host;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::thread::JoinHandle;

use cdc::filter::TableFilter;
use cdc::reloadable::Reloadable;
use cdc::snapshot::SnapshotMode;
use sinks::host::SinkContext;
use sinks::settings::SinkSettings;
use tokio::sync::watch;

use self::host::Host;
use super::settings::{ConfigDigests, SubscriptionSettings};
use crate::feed::{BatchCache, Lease, LogUpdate, Role};
use crate::runtime::{self, Receiver, Sender};
use crate::server::{RelayState, ServedSubscription};

/// A single reader gains little from cached batches, so its cache gets only a small share.
const CACHE_SHARES: usize = 32;

/// The running sinks. Dropping it stops them all.
pub(super) struct Sinks {
    relay_state: Arc<RelayState>,
    reloads: watch::Sender<()>,
    /// The stop signal and the thread of each subscription's sink.
    threads: BTreeMap<String, (Sender<()>, JoinHandle<()>)>,
}

impl Sinks {
    pub(super) fn new(relay_state: Arc<RelayState>) -> Self {
        Self {
            relay_state,
            reloads: watch::Sender::new(()),
            threads: BTreeMap::new(),
        }
    }

    /// Starts the subscription's sink, if it has one that is not running, unless this relay is a
    /// standby for it.
    pub(super) fn start(&mut self, settings: &SubscriptionSettings) -> io::Result<()> {
        let name = &settings.name;
        let Some(sink) = (settings.sink.as_ref()).filter(|_| !self.threads.contains_key(name))
        else {
            return Ok(());
        };
        let subscription_set = self.relay_state.subscription_set();
        let subscription = Arc::clone(&subscription_set.subscriptions[name]);
        let role = subscription.stored.role();
        if !role.is_active() {
            return Ok(());
        }
        let updates = subscription.source.subscriber.subscribe();
        let (stop, stopped) = runtime::channel(1);
        let task = SinkTask {
            sink: sink.clone(),
            secrets: Secrets {
                reread: settings.reloadable_sink.clone(),
                written: settings.digests.clone().into(),
                changed: RefCell::default(),
            },
            subscription,
            role,
            filter: Arc::clone(&subscription_set.filter),
            reloads: self.reloads.subscribe(),
            updates,
            stopped,
        };
        let thread =
            runtime::spawn_thread(format!("sink-{name}"), move || sinks::block_on(task.run()))?;
        self.threads.insert(name.to_owned(), (stop, thread));
        Ok(())
    }

    /// Stops the chosen sinks, once each has finished its transaction and its batches are confirmed.
    pub(super) fn stop(&mut self, is_chosen: impl Fn(&str) -> bool) {
        let chosen = Vec::from_iter(self.threads.extract_if(.., |name, _| is_chosen(name)));
        (chosen.iter()).for_each(|(_, (stop, _))| stop.send_evicting(()));
        // A panic has been printed already.
        (chosen.into_iter()).for_each(|(_, (_stop, thread))| _ = thread.join());
    }

    pub(super) fn notify_reload(&self) {
        self.reloads.send_replace(());
    }
}

impl Drop for Sinks {
    fn drop(&mut self) {
        self.stop(|_| true);
    }
}

struct SinkTask {
    sink: SinkSettings,
    secrets: Secrets,
    subscription: Arc<ServedSubscription>,
    role: Role,
    filter: Arc<TableFilter>,
    reloads: watch::Receiver<()>,
    updates: Receiver<LogUpdate>,
    stopped: Receiver<()>,
}

/// Detects changes to the secret files that a sink's settings refer to.
struct Secrets {
    reread: Option<Reloadable<(Option<SinkSettings>, ConfigDigests)>>,
    /// The digests of the settings in use.
    written: RefCell<ConfigDigests>,
    /// The settings to use instead.
    changed: RefCell<Option<SinkSettings>>,
}

impl Secrets {
    fn have_changed(&self) -> Result<bool, String> {
        let Some((sink, written)) = self.reread.as_ref().map(Reloadable::get).transpose()? else {
            return Ok(false);
        };
        if self.written.replace(written) != *self.written.borrow() {
            self.changed.replace(sink);
        }
        Ok(self.changed.borrow().is_some())
    }
}

impl SinkTask {
    async fn run(self) {
        let (subscription, source) = (&self.subscription, &self.subscription.source);
        let batch_cache = BatchCache::new(Arc::clone(&source.log), self.updates, CACHE_SHARES);
        let following = async {
            batch_cache.follow(tokio::time::sleep).await;
            // The sink still drains the log after ingest has ended.
            std::future::pending().await
        };
        let (secrets, is_stopping) = (Rc::new(self.secrets), Cell::new(false));
        let delivering = async {
            let mut next = Some(self.sink);
            while let Some(sink) = next.filter(|_| !is_stopping.get()) {
                let host = Rc::new(Host::new(subscription, &batch_cache, self.role.clone()));
                let watched = Rc::clone(&secrets);
                let context = SinkContext {
                    name: subscription.name.clone(),
                    schemas: source.schemas.clone(),
                    filter: (Arc::clone(&self.filter), subscription.index),
                    rules: Arc::clone(&subscription.changes),
                    time_zone: subscription.time_zone.clone(),
                    epoch: self.role.lease().map(|it| it.epoch),
                    start: (subscription.snapshot == SnapshotMode::Never)
                        .then(|| subscription.start.to_string()),
                    log: host.clone(),
                    source: host.clone(),
                    cursor: host.clone(),
                    status: host,
                    reloads: self.reloads.clone(),
                    secrets_have_changed: Box::new(move || watched.have_changed()),
                };
                let stop = async {
                    self.stopped.recv().await;
                    is_stopping.set(true);
                };
                sinks::run(sink, context, Box::pin(stop)).await;
                next = secrets.changed.take();
            }
        };
        let working = runtime::select(following, delivering);
        match self.role.lease() {
            Some(lease) => runtime::select(lease_end(lease), working).await,
            None => working.await,
        }
    }
}

/// Checks the lease whenever the sink's task wakes, so that a sink which was frozen takes no
/// further step.
async fn lease_end(lease: &Lease) {
    let mut timer = pin!(tokio::time::sleep(lease.time_left()));
    poll_fn(|task| {
        while lease.is_held() {
            ready!(timer.as_mut().poll(task));
            timer.set(tokio::time::sleep(lease.time_left()));
        }
        Poll::Ready(())
    })
    .await;
}
