//! Starts and stops the parts of a relay.

mod accept;
mod core;
mod keeper;
pub mod settings;
#[cfg(test)]
mod simulation;
mod sinks;
mod solo;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;

use jiff::tz::TimeZone;

use crate::feed::{Cursors, Publisher, Subscription};
use crate::filter::{PatternError, TableFilter};
use crate::runtime::{self, Postbox, tls};
use crate::serve::canal::Destination;
use crate::serve::{Catalog, ServedSource, ServedSubscription};
use crate::source::{Ingest, Intake, SchemaFollower};
use crate::store::{DataDir, LogWriter, StoreError};
use accept::Port;
use keeper::Keeper;
use settings::Settings;
pub use solo::Solo;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Pattern(#[from] PatternError),
    #[error("cannot listen on {0}: {1}; stop what uses it, or set another address")]
    Listen(SocketAddr, io::Error),
    #[error("cannot use the TLS certificate: {0}; check `certificate` and `key` in [tls]")]
    Tls(String),
    #[error("cannot start the relay's threads: {0}")]
    System(#[from] io::Error),
}

/// A running relay. Dropping it stops ingest, syncs the logs and closes every connection.
pub struct Relay {
    catalog: Arc<Catalog>,
    mysql_address: SocketAddr,
    // The parts stop in the order of these fields.
    _acceptors: Vec<accept::Acceptor>,
    ingests: Vec<Worker>,
    cores: Vec<Worker>,
    sinks: sinks::Sinks,
    // After all that moves a cursor.
    _keepers: Vec<Keeper>,
    _data_dir: DataDir,
}

impl Relay {
    pub fn start(settings: &Settings) -> Result<Self, StartError> {
        Self::start_with(settings, true, Ingest::run)
    }

    /// Starts a relay whose logs `fill` writes, each on its own thread. Unless `asks_sources`, the
    /// sources' URLs are never used.
    pub fn start_with<F: Future<Output = ()>>(
        settings: &Settings,
        asks_sources: bool,
        fill: impl FnOnce(Ingest) -> F + Clone + Send + 'static,
    ) -> Result<Self, StartError> {
        settings.limits.install();
        raise_descriptor_limit();
        let rules: Vec<_> = settings
            .subscriptions
            .iter()
            .map(|it| it.rules.clone())
            .collect();
        let filter = Arc::new(TableFilter::compile(&rules)?);
        let data_dir = DataDir::open(&settings.data_dir)?;
        let listeners = listen(settings)?;
        let mysql_address = listeners[0].0.local_addr()?;
        let writers = (settings.sources.iter())
            .map(|source| LogWriter::open(&data_dir.source_folder(&source.name)))
            .collect::<Result<Vec<_>, _>>()?;
        let followers = (writers.iter())
            .map(|writer| SchemaFollower::open(writer.log()))
            .collect::<Result<Vec<_>, _>>()?;
        let sources = (0..writers.len())
            .map(|index| {
                served(
                    settings,
                    index,
                    &writers[index],
                    &followers[index],
                    asks_sources,
                )
            })
            .collect::<Result<_, _>>()?;
        let catalog = Arc::new(catalog(settings, &data_dir, sources)?);

        let core_count = (settings.threads)
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, Into::into));
        match runtime::io_uring_refusal() {
            None => tracing::info!("{core_count} threads on the io_uring driver"),
            Some(reason) => tracing::warn!("{core_count} threads on the epoll driver: {reason}"),
        }
        let mut publishers: Vec<_> = writers.iter().map(|_| Publisher::default()).collect();
        let (cores, doors): (Vec<_>, Vec<_>) = (0..core_count)
            .map(|number| core::start(number, core_count, &catalog, &filter, &mut publishers))
            .collect::<io::Result<_>>()?;
        let sinks = sinks::Sinks::start(settings, &catalog, &filter, &mut publishers)?;

        let (mut ingests, mut keepers) = (Vec::new(), Vec::new());
        let parts = writers.into_iter().zip(publishers).zip(followers);
        for (index, ((writer, publisher), schema)) in parts.enumerate() {
            let source = &settings.sources[index];
            let keeper = Keeper::start(
                source,
                Arc::clone(writer.log()),
                Arc::clone(schema.journal()),
                Arc::clone(&catalog.sources[index].cursors),
            )?;
            let ingest = Ingest {
                settings: source.clone(),
                server_id: catalog.identity.server_id,
                intake: Intake::new(writer, publisher, schema, keeper.reminder()),
                subscriptions: (catalog.subscriptions.values())
                    .filter(|subscription| subscription.source == index)
                    .map(|subscription| Arc::clone(&subscription.stored))
                    .collect(),
            };
            let fill = fill.clone();
            ingests.push(Worker::start(format!("source-{index}"), move || {
                fill(ingest)
            })?);
            keepers.push(keeper);
        }
        let acceptors = (listeners.into_iter())
            .map(|(listener, port)| accept::Acceptor::start(listener, port, doors.clone()))
            .collect::<io::Result<_>>()?;
        Ok(Self {
            catalog,
            mysql_address,
            _acceptors: acceptors,
            ingests,
            _keepers: keepers,
            cores,
            sinks,
            _data_dir: data_dir,
        })
    }

    pub fn mysql_address(&self) -> SocketAddr {
        self.mysql_address
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Whether a thread has ended that should not have, so that the process is of no more use.
    pub fn has_failed(&self) -> bool {
        self.ingests
            .iter()
            .chain(&self.cores)
            .any(Worker::has_ended)
            || self.sinks.has_failed()
    }
}

/// The usual soft limit of 1,024 is too low for a thousand subscribers.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

/// The shared MySQL port comes first.
fn listen(settings: &Settings) -> Result<Vec<(TcpListener, Port)>, StartError> {
    let sources = &settings.sources;
    let greets_as = sources.iter().position(|it| it.listen.is_none());
    let shared = [
        (settings.listen.mysql, Port::MySql(greets_as.unwrap_or(0))),
        (settings.listen.canal, Port::Canal),
    ];
    let own = sources
        .iter()
        .enumerate()
        .filter_map(|(index, it)| Some((it.listen?, Port::MySql(index))));
    let bind = |(address, port)| match accept::bind(address) {
        Ok(listener) => Ok((listener, port)),
        Err(error) => Err(StartError::Listen(address, error)),
    };
    shared.into_iter().chain(own).map(bind).collect()
}

fn served(
    settings: &Settings,
    index: usize,
    writer: &LogWriter,
    schema: &SchemaFollower,
    is_asked: bool,
) -> Result<ServedSource, StoreError> {
    let source = &settings.sources[index];
    let subscriptions: Vec<_> = (settings.subscriptions.iter())
        .filter(|subscription| subscription.source == index)
        .map(|subscription| subscription.name.as_str())
        .collect();
    Ok(ServedSource {
        name: source.name.clone(),
        settings: is_asked.then(|| source.clone()),
        log: Arc::clone(writer.log()),
        schemas: schema.journal().schemas().clone(),
        cursors: Arc::new(Cursors::open(Arc::clone(writer.log()), &subscriptions)?),
    })
}

fn catalog(
    settings: &Settings,
    data_dir: &DataDir,
    sources: Vec<ServedSource>,
) -> Result<Catalog, StartError> {
    let mut subscriptions = std::collections::HashMap::new();
    for (index, subscription) in settings.subscriptions.iter().enumerate() {
        let (name, source) = (&subscription.name, &sources[subscription.source]);
        let folder = data_dir.subscription_folder(&source.name, name);
        let stored = Subscription::open(&folder, Arc::clone(&source.log), &subscription.rules)?;
        let served = ServedSubscription {
            name: name.clone(),
            index,
            source: subscription.source,
            password: subscription.password.clone(),
            allow_remote_without_password: subscription.allow_remote_without_password,
            canal: Destination::new(subscription.canal.clone()),
            rules: subscription.rules.clone(),
            changes: Arc::clone(&subscription.changes),
            time_zone: subscription.time_zone.clone().unwrap_or(TimeZone::UTC),
            start: subscription.start.clone(),
            stored: Arc::new(stored),
            has_sink: subscription.sink.is_some(),
        };
        subscriptions.insert(name.clone(), Arc::new(served));
    }
    let (certificate, key) = match &settings.tls {
        Some(files) => {
            let read = |path: &std::path::Path| {
                let unreadable = |error| StartError::Tls(format!("{}: {error}", path.display()));
                std::fs::read(path).map_err(unreadable)
            };
            (read(&files.certificate)?, read(&files.key)?)
        }
        None => data_dir.certificate(|| tls::self_signed().map_err(io::Error::other))?,
    };
    let tls = tls::Acceptor::from_pem(&certificate, &key).map_err(StartError::Tls)?;
    Ok(Catalog {
        identity: data_dir.identity().clone(),
        tls,
        require_tls: settings.listen.require_tls,
        needs_tls: settings.listen.require_tls || settings.tls.is_some(),
        sources,
        subscriptions,
    })
}

/// A thread with a runtime of its own, which runs until this is dropped.
struct Worker {
    stop: Postbox<()>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    fn start<F: Future<Output = ()>>(
        name: String,
        work: impl FnOnce() -> F + Send + 'static,
    ) -> io::Result<Self> {
        let (stop, stopped) = runtime::mailbox(1)?;
        let thread = std::thread::Builder::new()
            .name(name.clone())
            .spawn(move || {
                let outcome = runtime::block_on(async {
                    let mut stopped = stopped.open()?;
                    runtime::race(async { _ = stopped.receive().await }, Box::pin(work())).await;
                    Ok(())
                });
                if let Err(error) = outcome.flatten() {
                    tracing::error!("thread {name} cannot run: {error}");
                }
            })?;
        Ok(Self {
            stop,
            thread: Some(thread),
        })
    }

    fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop.post_evicting(());
        // A panic has been printed already.
        _ = self.thread.take().map(JoinHandle::join);
    }
}
