//! One subscription on one relay of a cluster: it follows the leader's state, and leads in turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::position::LogOffset;
use cdc::epoch::Epoch;

use super::session::Session;
use super::state::SharedState;
use super::term::StateWriter;
use super::zookeeper::Access;
use super::{ClusterError, canal_nodes, nodes};
use crate::feed::Role;
use crate::server::{RelayState, ServedSubscription};

const WARNINGS_KEY: &str = "cluster";
/// A takeover that takes longer makes the relay unhealthy.
const TAKEOVER_TIME_MAX: Duration = Duration::from_secs(10);

pub(super) struct Candidate {
    pub subscription: Arc<ServedSubscription>,
    /// The state as it was last read or written.
    last_seen: Option<SharedState>,
    /// The id of the node's change that this relay's cursors reflect.
    pub followed_change: Option<Option<i64>>,
    /// Where the slowest consumer is in this relay's log.
    pub oldest_position: Option<LogOffset>,
    lacks_prepare: bool,
    /// When the subscription was first seen without a leader.
    pub vacant_since: Option<Instant>,
    /// The epoch in which this process last led it.
    last_led: Option<Epoch>,
    is_listed_for_canal: bool,
    pub term: Option<Term>,
}

/// This relay holds the subscription's leader node.
pub(super) struct Term {
    pub since: Instant,
    writer: Arc<StateWriter>,
    /// The state of the last leader, until the log has reached all its positions.
    inherited: Option<SharedState>,
    has_begun: bool,
    /// Why it has not begun.
    obstacle: Option<String>,
    is_running_for_canal: bool,
}

impl Candidate {
    pub(super) fn new(subscription: Arc<ServedSubscription>) -> Self {
        Self {
            subscription,
            last_seen: None,
            followed_change: None,
            oldest_position: None,
            lacks_prepare: false,
            vacant_since: None,
            last_led: None,
            is_listed_for_canal: false,
            term: None,
        }
    }

    fn name(&self) -> &str {
        &self.subscription.name
    }

    pub(super) fn state_path(&self) -> String {
        nodes::child(nodes::SUBSCRIPTIONS, self.name())
    }

    /// Whether it could deliver from every shared position at once.
    pub(super) fn can_lead(&self) -> bool {
        let source = &self.subscription.source;
        let has_followed = match &self.term {
            Some(term) => term.has_begun,
            None => self.followed_change.is_some() && !self.lacks_prepare,
        };
        let cursors = source.cursors.of(self.name());
        has_followed
            && source.schemas.is_seeded()
            && cursors.iter().all(|(_, it)| it.check_retained().is_ok())
    }

    /// Moves a standby's cursors to the leader's, so that its log keeps what they need.
    pub(super) fn follow(
        &mut self,
        session: &Session,
        change: Option<i64>,
    ) -> Result<(), ClusterError> {
        (self.followed_change, self.lacks_prepare) = (None, false);
        if let Some(state) = nodes::value::<SharedState>(&session.zookeeper, &self.state_path())? {
            let (subscription, state) = (&self.subscription, self.last_seen.insert(state));
            let differs = (state.settings_digest != subscription.settings_digest).then(|| {
                "its settings differ from the leader's, so a takeover changes what it delivers"
                    .into()
            });
            (subscription.stored.metrics()).set_warnings(WARNINGS_KEY, Vec::from_iter(differs));
            // Its own state is then the newer one.
            if self.last_led != Some(state.epoch) {
                let Ok(translated) = state.translate(&subscription.source.log, false)? else {
                    return Ok(());
                };
                translated.apply_to_standby(subscription)?;
                self.oldest_position = translated.oldest_position();
                self.lacks_prepare = translated.lacks_prepare();
            }
        }
        self.followed_change = Some(change);
        Ok(())
    }

    /// Becomes the leader, unless another relay is faster.
    pub(super) fn try_to_lead(
        &mut self,
        session: &Session,
        address: &str,
        relay_state: &Arc<RelayState>,
    ) -> Result<(), ClusterError> {
        let (zookeeper, path) = (
            &session.zookeeper,
            nodes::child(nodes::LEADERS, self.name()),
        );
        if !zookeeper.create_ephemeral(&path, address.as_bytes(), Access::Relays)? {
            return Ok(());
        }
        let fenced =
            StateWriter::fence(zookeeper, self.name(), self.last_seen.clone(), relay_state);
        let (writer, found) = fenced.inspect_err(|_| _ = zookeeper.delete(&path))?;
        self.term = Some(Term {
            since: Instant::now(),
            writer: writer.into(),
            inherited: found.filter(|it| self.last_led != Some(it.epoch)),
            has_begun: false,
            obstacle: None,
            is_running_for_canal: false,
        });
        Ok(())
    }

    /// Takes over the last leader's state once the log has reached it, and returns whether delivery
    /// may now start.
    pub(super) fn begin_term(&mut self, session: &Session) -> Result<bool, ClusterError> {
        let (subscription, metrics) = (&self.subscription, self.subscription.stored.metrics());
        let Some(term) = self.term.as_mut().filter(|it| !it.has_begun) else {
            return Ok(false);
        };
        let mut state = SharedState::default();
        if let Some(inherited) = &term.inherited {
            state = match inherited.translate(&subscription.source.log, false)? {
                Ok(translated) => translated,
                Err(ahead) => {
                    let warning = format!(
                        "it leads once the log has reached {ahead}, where the last leader was; if \
                         the source has lost that position, choose another with `binrelay seek`"
                    );
                    metrics.set_warnings(WARNINGS_KEY, vec![warning.clone()]);
                    term.obstacle = Some(warning);
                    return Ok(false);
                }
            };
            state.apply_to_leader(subscription)?;
            subscription.canal.forget_clients();
        }
        term.writer.adopt(state);
        let lease = term.writer.lease(session);
        term.writer.write()?;
        tracing::info!(
            "subscription {}: leading, in epoch {}",
            subscription.name,
            lease.epoch
        );
        (term.inherited, term.has_begun, self.last_led) = (None, true, Some(lease.epoch));
        metrics.set_warnings(WARNINGS_KEY, Vec::new());
        subscription.stored.set_role(Role::Leader(lease.into()));
        Ok(true)
    }

    /// Lets `edit` change cursors of a term that still waits for its log. The others
    /// stay as the last leader shared them, and so do all if `edit` fails.
    pub(super) fn edit_inherited<T>(
        &mut self,
        edit: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, ClusterError> {
        let waiting = self.term.as_mut().filter(|it| !it.has_begun);
        let Some(Term {
            writer,
            inherited: Some(inherited),
            ..
        }) = waiting
        else {
            return Ok(edit()?);
        };
        if let Ok(state) = inherited.translate(&self.subscription.source.log, true)? {
            state.apply_to_leader(&self.subscription)?;
            writer.adopt(state);
        }
        let unedited = SharedState::of(&self.subscription, &writer.state())?;
        let outcome = edit()?;
        writer.write_edits(Some(&unedited))?;
        *inherited = writer.state();
        Ok(outcome)
    }

    /// Fails if its term has long been waiting for the log, since no relay delivers meanwhile.
    pub(super) fn check_term(&self) -> Result<(), ClusterError> {
        let late = (self.term.as_ref())
            .filter(|it| !it.has_begun && it.since.elapsed() > TAKEOVER_TIME_MAX);
        (late.and_then(|it| it.obstacle.clone())).map_or(Ok(()), |it| Err(it.into()))
    }

    /// Writes a leader's state if it has changed.
    pub(super) fn share_state(&mut self) -> Result<(), ClusterError> {
        if let Some(term) = self.term.as_ref().filter(|it| it.has_begun) {
            term.writer.write()?;
            self.oldest_position = self.last_seen.insert(term.writer.state()).oldest_position();
        }
        Ok(())
    }

    /// Makes Canal's nodes show whether this relay serves the subscription, and leads it.
    pub(super) fn update_canal_nodes(
        &mut self,
        session: &Session,
        address: &str,
    ) -> Result<(), ClusterError> {
        if self.subscription.has_sink {
            self.clear_running(session)?;
            return self.unlist(session, address);
        }
        let (zookeeper, name) = (&session.zookeeper, &self.subscription.name);
        if !self.is_listed_for_canal {
            canal_nodes::add_server(zookeeper, name, address)?;
            self.is_listed_for_canal = true;
        }
        if let Some(term) =
            (self.term.as_mut()).filter(|it| it.has_begun && !it.is_running_for_canal)
        {
            term.is_running_for_canal = canal_nodes::set_running(zookeeper, name, address)?;
            let warning = (!term.is_running_for_canal).then(|| {
                "ZooKeeper sends its Canal clients to another server; stop that Canal server".into()
            });
            (self.subscription.stored.metrics())
                .set_warnings(WARNINGS_KEY, Vec::from_iter(warning));
        }
        Ok(())
    }

    pub(super) fn unlist(&mut self, session: &Session, address: &str) -> Result<(), ClusterError> {
        if std::mem::take(&mut self.is_listed_for_canal) {
            canal_nodes::remove_server(&session.zookeeper, self.name(), address)?;
        }
        Ok(())
    }

    fn clear_running(&mut self, session: &Session) -> Result<(), ClusterError> {
        if (self.term.as_mut()).is_some_and(|it| std::mem::take(&mut it.is_running_for_canal)) {
            canal_nodes::clear_running(&session.zookeeper, self.name())?;
        }
        Ok(())
    }

    /// Ends the lease, which stops its readers.
    pub(super) fn become_standby(&self) {
        let (stored, name) = (&self.subscription.stored, self.name());
        if let Some(lease) = stored.role().lease() {
            lease.revoke();
            tracing::info!("subscription {name}: standing by");
        }
        stored.set_role(Role::Standby);
        self.subscription.stop_snapshots();
    }

    /// Shares the final state, and frees the leader's nodes. Its readers must have stopped.
    pub(super) fn resign(&mut self, session: &Session) -> Result<(), ClusterError> {
        if self.term.is_some() {
            self.become_standby();
            self.share_state()?;
            self.clear_running(session)?;
            (session.zookeeper).delete(&nodes::child(nodes::LEADERS, self.name()))?;
            self.term = None;
        }
        Ok(())
    }

    /// Forgets what belonged to a session that has ended.
    pub(super) fn lose_session(&mut self) {
        self.become_standby();
        (self.term, self.followed_change, self.vacant_since) = (None, None, None);
        self.is_listed_for_canal = false;
    }
}
