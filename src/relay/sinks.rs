//! One thread for each sink, so that none delays another or a core.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::settings::Settings;
use crate::feed::{Publisher, Update, Window};
use crate::filter::TableFilter;
use crate::runtime::{self, Mailbox, Postbox};
use crate::serve::{Catalog, ServedSubscription};
use crate::sink::settings::SinkSettings;
use crate::sink::{self, Origin};

/// The name of a sink's cursor. A Canal client's is a number.
const CURSOR: &str = "sink";
/// A lone reader gains little from batches that stay in memory, so it takes this small a share.
const WINDOW_SHARES: usize = 32;

/// Dropping it lets each sink have its last batches confirmed.
#[derive(Default)]
pub struct Sinks(Vec<(Postbox<()>, JoinHandle<()>)>);

impl Sinks {
    pub fn start(
        settings: &Settings,
        catalog: &Arc<Catalog>,
        filter: &Arc<TableFilter>,
        publishers: &mut [Publisher],
    ) -> io::Result<Self> {
        let mut sinks = Self::default();
        for subscription in &settings.subscriptions {
            let Some(sink) = subscription.sink.clone() else {
                continue;
            };
            let (stop, stopped) = runtime::mailbox(1)?;
            let job = Job {
                sink,
                subscription: Arc::clone(&catalog.subscriptions[&subscription.name]),
                catalog: Arc::clone(catalog),
                filter: Arc::clone(filter),
                updates: publishers[subscription.source].add_core()?,
                stopped,
            };
            let name = format!("sink-{}", subscription.name);
            let thread = std::thread::Builder::new().name(name.clone());
            let thread = thread.spawn(move || {
                if let Err(error) = runtime::block_on(job.run()).flatten() {
                    tracing::error!("thread {name} cannot run: {error}");
                }
            })?;
            sinks.0.push((stop, thread));
        }
        Ok(sinks)
    }

    /// A sink that has stopped on an error keeps its thread.
    pub fn has_failed(&self) -> bool {
        self.0.iter().any(|(_, thread)| thread.is_finished())
    }
}

impl Drop for Sinks {
    fn drop(&mut self) {
        self.0.iter().for_each(|(stop, _)| stop.post_evicting(()));
        // A panic has been printed already.
        self.0.drain(..).for_each(|(_, thread)| _ = thread.join());
    }
}

struct Job {
    sink: SinkSettings,
    subscription: Arc<ServedSubscription>,
    catalog: Arc<Catalog>,
    filter: Arc<TableFilter>,
    updates: Mailbox<Update>,
    stopped: Mailbox<()>,
}

impl Job {
    async fn run(self) -> io::Result<()> {
        let subscription = &self.subscription;
        let source = &self.catalog.sources[subscription.source];
        let origin = Origin {
            name: subscription.name.clone(),
            window: Window::open(Arc::clone(&source.log), self.updates, WINDOW_SHARES)?,
            schemas: source.schemas.clone(),
            filter: (self.filter, subscription.index),
            rules: Arc::clone(&subscription.changes),
            time_zone: subscription.time_zone.clone(),
            stored: Arc::clone(&subscription.stored),
            start: subscription.start.clone(),
            cursor: source.cursors.cursor(&subscription.name, CURSOR),
        };
        let mut stopped = self.stopped.open()?;
        sink::run(self.sink, origin, async { _ = stopped.receive().await }).await;
        Ok(())
    }
}
