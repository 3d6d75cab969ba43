//! Builds the relay's status report from its meters, cursors and logs.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use binlog::position::LogOffset;
use cdc::schema::NOW;
use crossbeam::channel::{self, RecvTimeoutError};

use super::cluster::ClusterView;
use crate::feed::{Cursor, SINK_CURSOR, canal_cursor};
use crate::runtime::{self, Worker};
use crate::server::{RelayState, ServedSource, ServedSubscription, SubscriptionSet};
use crate::status::{self, ClientKind, ClientStatus, CursorStatus, FlowStatus, Lag, LastError};
use crate::status::{LogStatus, MeterValues, SinkStatus, SourceStatus, State, StatusReport};
use crate::status::{StatusHandle, SubscriptionStatus, Waiting};
use crate::store::{LogFile, lock};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Ingest's own minimum timeout, plus a second for it to notice.
const SILENCE_MIN: Duration = Duration::from_secs(4);
/// In seconds. Shorter waits are part of normal work.
const WAIT_SHOWN_AFTER: f64 = 1.0;

pub(super) struct StatusCollector {
    pub relay_state: Arc<RelayState>,
    pub cluster: Option<Arc<ClusterView>>,
    started_at: f64,
    pub reload_error: Mutex<Option<LastError>>,
}

/// Starts the thread that takes the samples for rates and quantiles.
pub(super) fn start_sampler(relay_state: Arc<RelayState>) -> io::Result<Worker> {
    let (stop, stopped) = channel::bounded::<()>(0);
    let sample = move || {
        let mut checked = HashMap::new();
        while stopped.recv_timeout(SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let set = relay_state.subscription_set();
            set.sources.iter().for_each(|it| it.metrics.sample());
            (set.subscriptions.values()).for_each(|it| it.stored.metrics().sample());
            check_column_rules(&set, &mut checked);
        }
        Ok(())
    };
    Worker::spawn("status", || drop(stop), sample)
}

/// Shows the rules that name no column. `checked` has, by subscription, its version and the
/// revision of the schema history at the last look.
fn check_column_rules(
    subscription_set: &SubscriptionSet,
    checked: &mut HashMap<String, (Weak<ServedSubscription>, u64)>,
) {
    checked.retain(|name, _| subscription_set.subscriptions.contains_key(name));
    for (name, subscription) in &subscription_set.subscriptions {
        let schemas = &subscription.source.schemas;
        let (version, revision) = (Arc::downgrade(subscription), schemas.revision());
        let is_checked = |known: &(Weak<_>, u64)| known.0.ptr_eq(&version) && known.1 == revision;
        if schemas.is_seeded() && !checked.get(name).is_some_and(is_checked) {
            let warnings = subscription.changes.columns.unmatched(schemas, NOW);
            (subscription.stored.metrics()).set_warnings("column rules", warnings);
            checked.insert(name.clone(), (version, revision));
        }
    }
}

impl StatusCollector {
    pub(super) fn new(
        relay_state: Arc<RelayState>,
        cluster: Option<Arc<ClusterView>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            relay_state,
            started_at: status::now(),
            reload_error: Mutex::default(),
        })
    }

    pub(super) fn handle(self: &Arc<Self>) -> StatusHandle {
        let observer = Arc::clone(self);
        StatusHandle::new(move || observer.report())
    }

    pub(super) fn report(&self) -> StatusReport {
        let now = status::now();
        let subscription_set = self.relay_state.subscription_set();
        let mut report = StatusReport {
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.started_at,
            taken_at: now,
            reload_error: lock(&self.reload_error).clone(),
            ..StatusReport::default()
        };
        for source in &subscription_set.sources {
            let mut calculator = LagCalculator::new(source, now);
            report.sources.push(calculator.source());
            let own = (subscription_set.subscriptions.values())
                .filter(|it| Arc::ptr_eq(&it.source, source));
            (report.subscriptions).extend(own.map(|it| calculator.subscription(it)));
        }
        report.subscriptions.sort_by(|a, b| a.name.cmp(&b.name));
        self.cluster.iter().for_each(|it| it.add_to(&mut report));
        report.evaluate_health(self.relay_state.is_stopping(), &runtime::dead_threads());
        report
    }
}

/// Measures positions against one source's log as it is now.
struct LagCalculator<'a> {
    source: &'a ServedSource,
    now: f64,
    /// With their lengths.
    files: Vec<(Arc<LogFile>, u64)>,
    /// Readers at the same position share a lookup.
    lags: BTreeMap<LogOffset, Lag>,
}

impl<'a> LagCalculator<'a> {
    fn new(source: &'a ServedSource, now: f64) -> Self {
        let with_len = |file: Arc<LogFile>| (Arc::clone(&file), source.log.readable_len(&file));
        Self {
            source,
            now,
            files: source.log.files().into_iter().map(with_len).collect(),
            lags: BTreeMap::new(),
        }
    }

    fn name(&self, at: Option<LogOffset>) -> Option<String> {
        let at = at?;
        Some(format!(
            "{}:{}",
            self.source.log.file(at.file)?.name,
            at.offset
        ))
    }

    fn lag(&mut self, at: Option<LogOffset>) -> Lag {
        let Some(at) = at.filter(|at| self.source.log.file(at.file).is_some()) else {
            return Lag::default();
        };
        *self.lags.entry(at).or_insert_with(|| {
            let files = self.files.iter().filter(|(file, _)| file.number >= at.file);
            let unread = files.map(|(file, len)| {
                let from = at.max(file.at(file.body_start())).offset;
                (file, from, len.saturating_sub(from))
            });
            let next = unread.clone().find(|(_, _, len)| *len > 0);
            Lag {
                bytes: Some(unread.map(|(_, _, len)| len).sum()),
                seconds: next.map_or(Some(0), |(file, from, _)| {
                    Some((self.now as u64).saturating_sub(time_of_event(file, from)?.into()))
                }),
            }
        })
    }

    fn source(&self) -> SourceStatus {
        let (source, log) = (self.source, &self.source.log);
        let (summary, end, server) = (source.metrics.summary(), log.end(), log.server());
        let values = summary.meters.first().cloned().unwrap_or_default();
        let mut flow = FlowStatus {
            state: values.state,
            position: end.as_ref().map(ToString::to_string),
            lag: values.lag,
            totals: summary.totals,
            rates: summary.rates,
            last_progress_at: summary.last_progress_at,
            last_error: summary.last_error,
            waiting: self.waiting(&values),
        };
        let settings = source.settings.get();
        let silence_max = SILENCE_MIN.max(settings.heartbeat * 4);
        flow.classify_source(silence_max.as_secs_f64(), self.now);
        let url = source
            .url()
            .or(source.has_server.then(|| settings.url.clone()));
        SourceStatus {
            name: source.name.clone(),
            address: url.map(|url| url.address()).unwrap_or_default(),
            server_version: server.map(|(_, server)| server.version),
            flow,
            gtids: (end.map(|end| end.executed.gtids.to_string())).unwrap_or_default(),
            latency: summary.latency,
            log: LogStatus {
                bytes: self.files.iter().map(|(_, len)| len).sum(),
                files: self.files.len() as u64,
                bytes_max: settings.retain_size,
                first_file: self.files.first().map(|(file, _)| file.name.clone()),
                error: lock(&source.maintenance_error).clone(),
            },
        }
    }

    fn waiting(&self, values: &MeterValues) -> Option<Waiting> {
        // The latest is the most exact.
        let is_shown = |it: &&Arc<Waiting>| self.now - it.since >= WAIT_SHOWN_AFTER;
        values.waits.iter().rfind(is_shown).map(|it| (**it).clone())
    }

    fn reader(&mut self, values: &MeterValues) -> FlowStatus {
        let mut flow = FlowStatus {
            state: values.state,
            position: self.name(values.position),
            lag: self.lag(values.position),
            totals: values.totals,
            rates: values.rates,
            last_progress_at: values.last_progress_at,
            last_error: values.last_error.clone(),
            waiting: self.waiting(values),
        };
        flow.classify_reader(values.opened_at, self.now);
        flow
    }

    fn cursor(&mut self, name: String, cursor: &Cursor, reader: State) -> CursorStatus {
        let at = cursor.token().map(|token| token.at);
        let overtaken = cursor.check_retained().err().map(|it| it.to_string());
        // A Canal client may have left on the error, and a sink may get past it by itself.
        let blocked_txn = cursor.blocked_txn().filter(|_| reader != State::Retrying);
        let error = overtaken.or(blocked_txn.map(|it| it.cause));
        CursorStatus {
            name,
            state: (error.as_ref()).map_or(reader, |_| State::Stopped),
            position: self.name(at),
            gtids: cursor.saved_gtids().map(|gtids| gtids.to_string()),
            lag: self.lag(at),
            error,
        }
    }

    fn subscription(&mut self, subscription: &ServedSubscription) -> SubscriptionStatus {
        let summary = subscription.stored.metrics().summary();
        let is_standby = !subscription.stored.role().is_active();
        let unread = if is_standby {
            State::Standby
        } else {
            State::Idle
        };
        let mut sink = (subscription.sink_kind.clone()).map(|kind| SinkStatus {
            kind,
            flow: FlowStatus {
                state: if is_standby { unread } else { State::Starting },
                ..FlowStatus::default()
            },
            skipped_rows: summary.skipped_rows,
            dead_lettered_rows: summary.dead_lettered_rows,
            drifted_tables: subscription.stored.drift().list(),
        });
        let (mut clients, mut parts) = (Vec::new(), Vec::new());
        // By the name of their cursor.
        let mut readers = BTreeMap::new();
        for values in &summary.meters {
            let flow = self.reader(values);
            parts.push((flow.state, values.position));
            let cursor = match &values.client {
                Some(peer) if peer.kind == ClientKind::Canal => Some(canal_cursor(&peer.name)),
                Some(_) => None,
                None => Some(SINK_CURSOR.to_owned()),
            };
            let worst = readers.entry(cursor).or_insert(flow.state);
            *worst = flow.state.max(*worst);
            match (&values.client, &mut sink) {
                (Some(peer), _) => clients.push(ClientStatus {
                    id: values.id,
                    kind: peer.kind,
                    name: peer.name.clone(),
                    address: peer.address.clone(),
                    connected_at: values.opened_at,
                    flow,
                }),
                (None, Some(sink)) => {
                    sink.flow = FlowStatus {
                        totals: summary.totals,
                        ..flow
                    }
                }
                (None, None) => {}
            }
        }
        let (mut cursors, mut snapshots) = (Vec::new(), Vec::new());
        for (name, cursor) in self.source.cursors.of(&subscription.name) {
            snapshots.extend(cursor.snapshots().status().map(|mut it| {
                it.waiting
                    .take_if(|it| self.now - it.since < WAIT_SHOWN_AFTER);
                it.cursor.clone_from(&name);
                it
            }));
            let reader = readers.get(&Some(name.clone())).copied();
            let status = self.cursor(name, &cursor, reader.unwrap_or(unread));
            parts.push((status.state, cursor.token().map(|token| token.at)));
            cursors.push(status);
        }
        let blocked_txn = subscription.stored.blocked_txn();
        let blocked_txn =
            blocked_txn.and_then(|(blocked_txn, replica)| replica.map(|_| blocked_txn));
        parts.extend(blocked_txn.as_ref().map(|it| (State::Stopped, Some(it.at))));
        let slowest = parts.iter().filter_map(|(_, at)| *at).min();
        let lasting_error = cursors.iter().find_map(|cursor| cursor.error.clone());
        let lasting_error = lasting_error.or(blocked_txn.map(|it| it.cause));
        let last_error = match (summary.last_error, lasting_error) {
            (Some(last), Some(lasting)) if last.message == lasting => Some(last),
            (last, lasting) => lasting.map(|message| LastError::now(&message)).or(last),
        };
        SubscriptionStatus {
            name: subscription.name.clone(),
            source: self.source.name.clone(),
            flow: FlowStatus {
                state: (parts.iter().map(|(state, _)| *state).max()).unwrap_or(unread),
                position: self.name(slowest),
                lag: self.lag(slowest),
                totals: summary.totals,
                rates: summary.rates,
                last_progress_at: summary.last_progress_at,
                last_error,
                waiting: sink.as_ref().and_then(|it| it.flow.waiting.clone()),
            },
            latency: summary.latency,
            is_standby,
            leader: None,
            sink,
            cursors,
            clients,
            snapshots,
            warnings: summary.warnings.into_values().flatten().collect(),
        }
    }
}

/// Reads the timestamp with which an event's header starts.
fn time_of_event(file: &LogFile, offset: u64) -> Option<u32> {
    let bytes = file.read_exact(&file.open().ok()?, offset, 4).ok()?;
    Some(u32::from_le_bytes(*bytes.first_chunk()?))
}
