//! Starts and stops the parts of a relay.

mod accept;
mod admin;
pub(crate) mod cluster;
pub(crate) mod control;
mod core;
mod cursor_admin;
mod embedded;
mod maintenance;
pub(crate) mod settings;
#[cfg(test)]
mod simulation;
mod sinks;
mod snapshot_admin;
mod sources;
mod status_collector;
mod stop;
mod subscription_set;
mod supervisor;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use accept::Port;
use admin::AdminHandle;
use cdc::filter::PatternError;
pub(crate) use cursor_admin::{CursorAction, CursorCommand, run_cursor_command_offline};
pub(crate) use embedded::EmbeddedRelay;
use settings::Settings;
pub(crate) use snapshot_admin::SnapshotAction;
use sources::{OpenSource, RunningSource};
use status_collector::StatusCollector;
use supervisor::Supervisor;
pub(crate) use supervisor::{CommandOutput, ConfigLoader};

use crate::runtime::{self, Worker};
use crate::server::RelayState;
use crate::server::http::{HttpAccess, HttpPort};
use crate::source::Ingest;
use crate::status::StatusHandle;
use crate::store::{DataDir, StoreError, lock};

#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Pattern(#[from] PatternError),
    #[error("cannot listen on {0}: {1}; stop what uses it, or set another address")]
    Listen(SocketAddr, io::Error),
    #[error("cannot use the TLS certificate: {0}; check `certificate` and `key` in [tls]")]
    Tls(String),
    #[error("cannot make the control socket in {}: {}", .0.display(), .1)]
    Control(std::path::PathBuf, io::Error),
    #[error("cannot start the relay's threads: {0}")]
    System(#[from] io::Error),
}

/// A running relay. Dropping it finishes the transactions in flight, saves the cursors, syncs the
/// logs and closes every connection.
pub(crate) struct Relay {
    relay_state: Arc<RelayState>,
    mysql_address: SocketAddr,
    admin: Arc<AdminHandle>,
    // The parts stop in the order of these fields.
    acceptors: Vec<Worker>,
    cores: Vec<Worker>,
    _cluster: Option<Worker>,
    /// The supervisor owns them until the relay stops. They stop after everything that can move a
    /// cursor.
    sources: Vec<RunningSource>,
    _control: control::Server,
    _sampler: Worker,
    http: Option<HttpPort>,
    _data_dir: Arc<DataDir>,
}

impl Relay {
    /// A reload calls `loader`.
    pub(crate) fn start(
        settings: &Settings,
        loader: Option<ConfigLoader>,
    ) -> Result<Self, StartError> {
        Self::assemble(settings, loader, true, Ingest::run)
    }

    /// Starts a relay whose logs `fill` writes, each on its own thread. Unless `has_servers`, the
    /// sources' URLs are never used.
    pub(crate) fn start_with<F: Future<Output = ()>>(
        settings: &Settings,
        has_servers: bool,
        fill: impl FnOnce(Ingest) -> F + Clone + Send + 'static,
    ) -> Result<Self, StartError> {
        Self::assemble(settings, None, has_servers, fill)
    }

    fn assemble<F: Future<Output = ()>>(
        settings: &Settings,
        loader: Option<ConfigLoader>,
        has_servers: bool,
        fill: impl FnOnce(Ingest) -> F + Clone + Send + 'static,
    ) -> Result<Self, StartError> {
        settings.limits.install();
        raise_descriptor_limit();
        let data_dir = Arc::new(DataDir::open(&settings.data_dir)?);
        let listeners = [
            (accept::listen(settings.listen.mysql)?, Port::MySql(None)),
            (accept::listen(settings.listen.canal)?, Port::Canal),
        ];
        let http = listen_http(&settings.listen)?;
        let mysql_address = listeners[0].0.local_addr()?;
        let opened = (0..settings.sources.len())
            .map(|index| OpenSource::open(&data_dir, settings, index, has_servers))
            .collect::<Result<Vec<_>, _>>()?;
        let sources = opened.iter().map(|it| Arc::clone(&it.served)).collect();
        let mut registry = subscription_set::SubscriptionRegistry::new(Arc::clone(&data_dir));
        let relay_state = Arc::new(RelayState {
            identity: data_dir.identity().clone(),
            subscription_set: Mutex::new(Arc::new(registry.build(settings, sources, None)?)),
            is_stopping: false.into(),
            watch: Default::default(),
        });
        (relay_state.subscription_set().subscriptions.values())
            .for_each(|it| it.source.pending_latest.add(&it.stored));

        let core_count = (settings.threads)
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, Into::into));
        crate::feed::set_thread_count(core_count);
        match runtime::io_uring_refusal() {
            None => tracing::info!("{core_count} threads on the io_uring driver"),
            Some(reason) => tracing::warn!("{core_count} threads on the epoll driver: {reason}"),
        }
        let (cores, core_handles): (Vec<_>, Vec<_>) = (0..core_count)
            .map(|number| core::start((number, core_count), &relay_state))
            .collect::<io::Result<_>>()?;
        let mut supervisor = Supervisor {
            relay_state: Arc::clone(&relay_state),
            data_dir: Arc::clone(&data_dir),
            settings: settings.clone(),
            loader,
            registry,
            sinks: sinks::Sinks::new(Arc::clone(&relay_state)),
            sources: Vec::new(),
            core_handles: core_handles.clone(),
        };
        supervisor.start_sinks()?;
        for (index, source) in opened.into_iter().enumerate() {
            let ids = (index, relay_state.identity.server_id);
            (supervisor.sources).push(source.start(ids, &core_handles, fill.clone())?);
        }
        let view = (settings.cluster.clone()).map(|it| Arc::new(cluster::ClusterView::new(it)));
        let admin = Arc::new(AdminHandle {
            collector: StatusCollector::new(Arc::clone(&relay_state), view.clone()),
            supervisor: Mutex::new(Some(supervisor)),
        });
        let answering = Arc::clone(&admin);
        let control =
            control::Server::start(&settings.data_dir, move |it| answering.handle_request(it))
                .map_err(|error| StartError::Control(settings.data_dir.clone(), error))?;
        let acceptors = (listeners.into_iter())
            .map(|(listener, port)| accept::start(listener, port, core_handles.clone()))
            .collect::<io::Result<_>>()?;
        let (status, access) = (
            admin.collector.handle(),
            http_access(&settings.listen, &relay_state),
        );
        let join = |view| cluster::join(view, Arc::clone(&relay_state), Arc::clone(&admin));
        Ok(Self {
            http: (http.map(|it| HttpPort::start(it, status, access))).transpose()?,
            _cluster: view.map(join).transpose()?,
            _sampler: status_collector::start_sampler(Arc::clone(&relay_state))?,
            relay_state,
            mysql_address,
            admin,
            acceptors,
            cores,
            sources: Vec::new(),
            _control: control,
            _data_dir: data_dir,
        })
    }

    /// Logs what it has changed, or why it has changed nothing.
    pub(crate) fn reload(&self) {
        _ = self.admin.reload();
    }

    pub(crate) fn mysql_address(&self) -> SocketAddr {
        self.mysql_address
    }

    pub(crate) fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref().map(HttpPort::address)
    }

    /// For any thread. [`control::fetch_status`] gets the same from another process.
    pub(crate) fn status(&self) -> StatusHandle {
        self.admin.collector.handle()
    }

    pub(crate) fn relay_state(&self) -> &RelayState {
        &self.relay_state
    }

    /// Whether a thread has ended that should not have, so that the process must exit.
    pub(crate) fn has_failed(&self) -> bool {
        !runtime::dead_threads().is_empty()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.acceptors.clear();
        let mut supervisor = lock(&self.admin.supervisor).take();
        (self.sources).extend(supervisor.iter_mut().flat_map(|it| it.sources.drain(..)));
        self.sources.iter_mut().for_each(|it| it.acceptor = None);
        self.relay_state.is_stopping.store(true, Ordering::SeqCst);
        self.relay_state.watch.notify();
        std::thread::scope(|scope| {
            scope.spawn(|| stop::drain(&self.relay_state, &self.cores));
            // Its sinks finish their transactions meanwhile.
            drop(supervisor);
        });
        self.sources.iter_mut().for_each(RunningSource::stop_ingest);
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

fn http_access(listen: &settings::Listen, relay_state: &Arc<RelayState>) -> HttpAccess {
    let relay_state = Arc::clone(relay_state);
    let acceptor = move || relay_state.subscription_set().tls.clone();
    HttpAccess {
        tls: listen.http_tls.then(|| Arc::new(acceptor) as _),
        login: listen.http_login.clone(),
    }
}

fn listen_http(listen: &settings::Listen) -> Result<Option<TcpListener>, StartError> {
    match accept::listen(listen.http) {
        Err(error) if !listen.needs_http => {
            tracing::warn!("there is no HTTP port: {error}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
