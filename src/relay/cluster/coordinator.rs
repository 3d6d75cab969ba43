//! The `cluster` thread: it polls ZooKeeper, and starts and stops this relay's terms as a leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError};

use super::candidate::Candidate;
use super::commands::{self, LeaderCommand};
use super::members::{LedSubscription, Loads, Member, Members};
use super::schemas::SchemaWriter;
use super::session::Session;
use super::state::{Located, locate};
use super::{ClusterError, ClusterSettings, ClusterView, nodes};
use crate::relay::admin::AdminHandle;
use crate::relay::{CommandOutput, CursorAction, SnapshotAction};
use crate::server::RelayState;
use crate::status::{ClientKind, StatusReport};

/// How often it looks for vacancies and commands.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often it shares and follows state.
const SHARE_INTERVAL: Duration = Duration::from_millis(500);
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
/// After this long without a leader, any relay that can lead does, and after the second any at all.
const TURN_TIME: Duration = Duration::from_secs(1);
const VACANCY_TIME_MAX: Duration = Duration::from_secs(3);
/// After a change of leaders, the relays' nodes need this long to show the new loads.
const SETTLE_TIME: Duration = Duration::from_secs(3);

pub(super) struct Coordinator {
    settings: ClusterSettings,
    relay_state: Arc<RelayState>,
    admin: Arc<AdminHandle>,
    view: Arc<ClusterView>,
    candidates: BTreeMap<String, Candidate>,
    members: Members,
    /// The subscriptions that have a leader, and when that list last changed.
    led: (Vec<String>, Instant),
    shared_at: Instant,
    /// By source.
    schema_writers: BTreeMap<String, Option<SchemaWriter>>,
    /// The errors of this round that leave the session usable.
    problems: Vec<String>,
}

impl Coordinator {
    pub(super) fn new(
        settings: ClusterSettings,
        relay_state: Arc<RelayState>,
        admin: Arc<AdminHandle>,
        view: Arc<ClusterView>,
    ) -> Self {
        Self {
            settings,
            relay_state,
            admin,
            view,
            candidates: BTreeMap::new(),
            members: Members::new(),
            led: (Vec::new(), Instant::now()),
            shared_at: Instant::now(),
            schema_writers: BTreeMap::new(),
            problems: Vec::new(),
        }
    }

    /// Runs until `stopped` is disconnected, and then hands everything over.
    pub(super) fn run(mut self, stopped: &Receiver<()>) {
        let continues_after = |pause| stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
        loop {
            let outcome = Session::open(&self.settings, &self.relay_state).and_then(|session| {
                tracing::info!("joined the cluster as {}", self.settings.address);
                self.view.set_zookeeper(Some(session.zookeeper.clone()));
                self.led = (Vec::new(), Instant::now());
                self.share(&session)?;
                while continues_after(POLL_INTERVAL) {
                    self.poll(&session)?;
                }
                self.leave(&session)
            });
            self.candidates
                .values_mut()
                .for_each(Candidate::lose_session);
            self.relay_state.watch.notify();
            self.update_sinks();
            self.schema_writers.clear();
            self.view.set_zookeeper(None);
            let Err(error) = outcome else { return };
            (self.view).update(
                Members::new(),
                Some(error.explain(&self.settings.zookeeper)),
            );
            if !continues_after(RECONNECT_DELAY) {
                return;
            }
        }
    }

    /// An error ends the session.
    fn poll(&mut self, session: &Session) -> Result<(), ClusterError> {
        if !session.is_alive() {
            let cause =
                "ZooKeeper has not confirmed this relay's session in time, so it leads nothing";
            return Err(cause.to_owned().into());
        }
        let led = session.zookeeper.children(nodes::LEADERS)?;
        let has_changed = led != self.led.0;
        if has_changed {
            self.led = (led, Instant::now());
        }
        if has_changed || self.shared_at.elapsed() >= SHARE_INTERVAL {
            self.share(session)?;
        }
        if self.relay_state.is_stopping() {
            return Ok(());
        }
        self.elect(session)?;
        self.begin_terms(session)?;
        self.serve_commands(session)
    }

    /// Calls `act` for each subscription. Only ZooKeeper's errors end the round.
    fn for_each(
        &mut self,
        mut act: impl FnMut(&mut Candidate) -> Result<(), ClusterError>,
    ) -> Result<(), ClusterError> {
        for (name, candidate) in &mut self.candidates {
            match act(candidate) {
                Err(ClusterError::Other(cause)) => {
                    self.problems.push(format!("subscription {name}: {cause}"))
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Exchanges state with the other relays, and evens out the loads.
    fn share(&mut self, session: &Session) -> Result<(), ClusterError> {
        self.shared_at = Instant::now();
        self.follow_reload(session)?;
        let paths = Vec::from_iter(self.candidates.values().map(Candidate::state_path));
        let mut changes = session.zookeeper.last_changes(&paths)?.into_iter();
        self.for_each(|it| match changes.next().flatten() {
            _ if it.term.is_some() => it.share_state().and_then(|()| it.check_term()),
            change if it.followed_change == Some(change) => Ok(()),
            change => it.follow(session, change),
        })?;
        self.share_schemas(session)?;
        let report = self.admin.collector.report();
        self.exchange_members(session, &report)?;
        let problem = std::mem::take(&mut self.problems).into_iter().next();
        self.view.update(self.members.clone(), problem);
        self.rebalance(session, &report)
    }

    fn follow_reload(&mut self, session: &Session) -> Result<(), ClusterError> {
        let set = self.relay_state.subscription_set();
        let is_removed = |name: &String, it: &mut Candidate| {
            let current = set.subscriptions.get(name);
            current.is_none_or(|new| !Arc::ptr_eq(&new.stored, &it.subscription.stored))
        };
        for (_, mut removed) in Vec::from_iter(self.candidates.extract_if(.., is_removed)) {
            removed.resign(session)?;
            removed.unlist(session, &self.settings.address)?;
        }
        for (name, subscription) in &set.subscriptions {
            let new = || Candidate::new(Arc::clone(subscription));
            let candidate = self.candidates.entry(name.clone()).or_insert_with(new);
            if !Arc::ptr_eq(&candidate.subscription, subscription) {
                (candidate.subscription, candidate.followed_change) =
                    (Arc::clone(subscription), None);
            }
        }
        Ok(())
    }

    /// The leader of a source's slowest subscription shares the schemas at its position.
    fn share_schemas(&mut self, session: &Session) -> Result<(), ClusterError> {
        for source in &self.relay_state.subscription_set().sources {
            let own = (self.candidates.values())
                .filter(|it| Arc::ptr_eq(&it.subscription.source, source));
            let Some(end) = source.log.end().map(|it| it.log_offset()) else {
                continue;
            };
            // Nothing retains the start of a subscription without cursors.
            let oldest = |it: &Candidate| {
                it.oldest_position
                    .filter(|at| source.log.file(at.file).is_some())
            };
            let slowest = own.map(|it| (oldest(it).unwrap_or(end), it.term.is_some()));
            let writer = self.schema_writers.entry(source.name.clone()).or_default();
            match slowest.min_by_key(|(oldest, _)| *oldest) {
                Some((oldest, true)) => {
                    match SchemaWriter::update(writer, &session.zookeeper, source, oldest) {
                        Err(ClusterError::Other(cause)) => {
                            tracing::warn!(
                                "relays that join get no schemas of {}: {cause}",
                                source.name
                            );
                        }
                        outcome => outcome?,
                    }
                }
                _ => *writer = None,
            }
        }
        Ok(())
    }

    fn exchange_members(
        &mut self,
        session: &Session,
        report: &StatusReport,
    ) -> Result<(), ClusterError> {
        let mut own = Member {
            page: self.settings.page.clone(),
            is_healthy: report.health.ok,
            ..Member::default()
        };
        for status in &report.subscriptions {
            let Some(candidate) = self.candidates.get(&status.name) else {
                continue;
            };
            if candidate.can_lead() && !self.relay_state.is_stopping() {
                own.can_lead.insert(status.name.clone());
            }
            if candidate.term.is_some() {
                let led = LedSubscription {
                    has_sink: status.sink.is_some(),
                    flow: status.flow.clone(),
                    snapshots: status.snapshots.clone(),
                };
                own.leads.insert(status.name.clone(), led);
            }
        }
        session.set_data(nodes::encode(nodes::RELAYS, &own)?);
        self.members = Members::from([(self.settings.address.clone(), own)]);
        for address in session.zookeeper.children(nodes::RELAYS)? {
            if address != self.settings.address {
                let member =
                    nodes::value(&session.zookeeper, &nodes::child(nodes::RELAYS, &address))?;
                self.members.insert(address, member.unwrap_or_default());
            }
        }
        Ok(())
    }

    fn elect(&mut self, session: &Session) -> Result<(), ClusterError> {
        let (address, relay_state) = (self.settings.address.clone(), Arc::clone(&self.relay_state));
        let (led, mut members) = (
            std::mem::take(&mut self.led.0),
            std::mem::take(&mut self.members),
        );
        // A relay's node may still list what it has just handed over.
        for member in members.values_mut() {
            member
                .leads
                .retain(|name, _| led.binary_search(name).is_ok());
        }
        let mut loads = Loads::of(&members);
        let outcome = self.for_each(|it| {
            let (name, has_sink) = (&it.subscription.name, it.subscription.has_sink);
            if it.term.is_some() || led.binary_search(name).is_ok() {
                it.vacant_since = None;
                return Ok(());
            }
            let vacant_for = it.vacant_since.get_or_insert_with(Instant::now).elapsed();
            let is_own_turn = match loads.assign(name, has_sink) {
                Some(chosen) if chosen == address => true,
                Some(_) => vacant_for >= TURN_TIME && it.can_lead(),
                None => vacant_for >= VACANCY_TIME_MAX,
            };
            match is_own_turn {
                true => it.try_to_lead(session, &address, &relay_state),
                false => Ok(()),
            }
        });
        (self.led.0, self.members) = (led, members);
        outcome
    }

    fn begin_terms(&mut self, session: &Session) -> Result<(), ClusterError> {
        let (address, mut has_begun) = (self.settings.address.clone(), false);
        self.for_each(|it| {
            has_begun |= it.begin_term(session)?;
            it.update_canal_nodes(session, &address)
        })?;
        if has_begun {
            self.update_sinks();
        }
        Ok(())
    }

    /// Hands over what another relay has more room for. It leaves connected Canal clients alone,
    /// since they pause for seconds when their server changes.
    fn rebalance(&mut self, session: &Session, report: &StatusReport) -> Result<(), ClusterError> {
        if self.led.1.elapsed() < SETTLE_TIME || self.relay_state.is_stopping() {
            return Ok(());
        }
        let (mut loads, mut moved) = (Loads::of(&self.members), Vec::new());
        for status in &report.subscriptions {
            let term = (self.candidates.get(&status.name)).and_then(|it| it.term.as_ref());
            let has_canal_client = status.clients.iter().any(|it| it.kind == ClientKind::Canal);
            if term.is_some_and(|it| it.since.elapsed() >= SETTLE_TIME)
                && !has_canal_client
                && loads.moves(&status.name, status.sink.is_some(), &self.settings.address)
            {
                moved.push(&status.name);
            }
        }
        let is_moved = |name: &str| moved.iter().any(|it| *it == name);
        if moved.is_empty() {
            return Ok(());
        }
        // The sinks finish their transactions first, so that nothing is repeated.
        self.admin.with_supervisor(|supervisor| {
            supervisor.sinks.stop(is_moved);
            let moved = self.candidates.iter().filter(|(name, _)| is_moved(name));
            moved.for_each(|(_, it)| it.become_standby());
        });
        self.relay_state.watch.notify();
        for (_, candidate) in self
            .candidates
            .iter_mut()
            .filter(|(name, _)| is_moved(name))
        {
            candidate.resign(session)?;
        }
        Ok(())
    }

    fn serve_commands(&mut self, session: &Session) -> Result<(), ClusterError> {
        let leading = self.candidates.iter().filter(|(_, it)| it.term.is_some());
        let names = Vec::from_iter(leading.map(|(name, _)| name.clone()));
        let leads = |name: &str| names.iter().any(|it| it == name);
        commands::serve(&session.zookeeper, leads, |name, command| {
            (self.run_command(session, name, command))
                .map_err(|it| it.explain(&self.settings.zookeeper))
        })
    }

    fn run_command(
        &mut self,
        session: &Session,
        name: &str,
        command: LeaderCommand,
    ) -> Result<CommandOutput, ClusterError> {
        let unknown = || format!("there is no subscription {name}");
        let candidate = self.candidates.get_mut(name).ok_or_else(unknown)?;
        let output = match command {
            LeaderCommand::Cursor(command) => {
                candidate.begin_term(session)?;
                // These are the ways on from a position that the log will never reach.
                let is_edit = matches!(
                    command.action,
                    CursorAction::Seek(_)
                        | CursorAction::DropCursor
                        | CursorAction::Snapshot(SnapshotAction::Cancel)
                );
                if !is_edit && !candidate.subscription.stored.role().is_active() {
                    return Err(
                        format!("the leader of {name} is still taking over; try again").into(),
                    );
                }
                let run = || self.admin.command(|it| it.run_cursor_command(&command));
                let output = candidate.edit_inherited(run);
                candidate.begin_term(session)?;
                self.admin.with_supervisor(|it| it.start_sinks());
                output?
            }
            LeaderCommand::SkipTransaction(checkpoint) => {
                let subscription = &candidate.subscription;
                let Located::At(at) = locate(&subscription.source.log, &checkpoint)? else {
                    return Err(format!("the leader's log does not have {checkpoint}").into());
                };
                subscription.stored.skip_transaction(at)?;
                CommandOutput::default()
            }
        };
        candidate.share_state().map(|()| output)
    }

    /// Runs the sinks of exactly the subscriptions that this relay leads.
    fn update_sinks(&self) {
        let set = self.relay_state.subscription_set();
        let is_standby = |name: &str| {
            (set.subscriptions.get(name)).is_none_or(|it| !it.stored.role().is_active())
        };
        let started = self.admin.with_supervisor(|supervisor| {
            supervisor.sinks.stop(is_standby);
            supervisor.start_sinks()
        });
        if let Some(Err(error)) = started {
            tracing::error!("cannot start a sink's thread: {error}; run `binrelay reload`");
        }
    }

    /// Removes its nodes itself, since the process may end before the session is closed.
    fn leave(&mut self, session: &Session) -> Result<(), ClusterError> {
        self.for_each(Candidate::share_state)?;
        self.schema_writers.clear();
        self.share_schemas(session)?;
        let address = self.settings.address.clone();
        self.for_each(|it| {
            it.resign(session)
                .and_then(|()| it.unlist(session, &address))
        })?;
        Ok((session.zookeeper).delete(&nodes::child(nodes::RELAYS, &address))?)
    }
}
