//! Applies reloads and cursor commands to a running relay, one at a time.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::accept::CoreHandle;
use super::cursor_admin::{CommandScope, CursorAdmin, CursorCommand};
use super::settings::Settings;
use super::sinks::Sinks;
use super::sources::{OpenSource, RunningSource};
use super::subscription_set::SubscriptionRegistry;
use crate::runtime;
use crate::server::{RelayState, ServedSource, ServedSubscription, SubscriptionSet};
use crate::source::{Ingest, ProbeError};
use crate::status::State;
use crate::store::{DataDir, StoreError, lock};

const FIRST_CONTACT_TIME_MAX: Duration = Duration::from_secs(3);

/// Reads the configuration again.
pub(crate) type ConfigLoader = Box<dyn Fn() -> Result<Settings, String> + Send>;

/// What a command has done, in lines for the operator and the log.
#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct CommandOutput {
    pub lines: Vec<String>,
    pub warnings: Vec<String>,
}

pub(super) struct Supervisor {
    pub relay_state: Arc<RelayState>,
    pub data_dir: Arc<DataDir>,
    /// The settings in use.
    pub settings: Settings,
    pub loader: Option<ConfigLoader>,
    pub registry: SubscriptionRegistry,
    pub sinks: Sinks,
    pub sources: Vec<RunningSource>,
    pub core_handles: Vec<CoreHandle>,
}

impl Supervisor {
    /// Starts the sinks that are not running.
    pub(super) fn start_sinks(&mut self) -> io::Result<()> {
        (self.settings.subscriptions.iter()).try_for_each(|it| self.sinks.start(it))
    }

    pub(super) fn run_cursor_command(
        &mut self,
        command: &CursorCommand,
    ) -> Result<CommandOutput, Box<dyn Error>> {
        let subscription_set = self.relay_state.subscription_set();
        let served = subscription_set.subscriptions.get(&command.subscription);
        let scope = CommandScope::of(&self.settings, command)?;
        let sources = scope.sources(subscription_set.sources.len());
        let run = |index: usize| {
            let source = &subscription_set.sources[index];
            let admin = CursorAdmin {
                command,
                scope: &scope,
                probe: source.has_server.then_some(&source.probe),
                log: &source.log,
                cursors: &source.cursors,
                served: served.map(Arc::as_ref),
            };
            admin.run(|| self.sinks.stop(|name| name == command.subscription))
        };
        let outcome = sources.map(run).collect::<Result<Vec<_>, _>>();
        self.relay_state.watch.notify();
        self.start_sinks()?;
        scope.output(outcome?)
    }

    /// An error means that nothing has changed.
    pub(super) fn reload(&mut self) -> Result<CommandOutput, Box<dyn Error>> {
        let no_file = "this relay has no configuration file; run it with -c to reload one";
        let mut settings = self.loader.as_ref().ok_or(no_file)?()?;
        let mut output = CommandOutput {
            lines: Vec::new(),
            warnings: keep_restart_only_settings(&self.settings, &mut settings),
        };
        let (relay_state, old) = (
            Arc::clone(&self.relay_state),
            self.relay_state.subscription_set(),
        );
        let (mut sources, mut opened) = (Vec::new(), Vec::new());
        for (index, source) in settings.sources.iter().enumerate() {
            let known = old.sources.iter().find(|it| it.name == source.name);
            if known.is_none() {
                self.registry.forget_source(&source.name);
                opened.push((
                    index,
                    OpenSource::open(&self.data_dir, &settings, index, true)?,
                ));
            }
            sources.extend(known.or(opened.last().map(|(_, it)| &it.served)).cloned());
        }
        let previous = Some((&*old, &self.settings));
        let new = Arc::new(self.registry.build(&settings, sources, previous)?);
        let (removed, added) = (missing_from(&new, &old), missing_from(&old, &new));
        // This precedes the filter history recording the log's end, so that nothing beyond it is
        // sent under the old filter.
        (removed.iter()).for_each(|it| it.is_retired.store(true, Ordering::SeqCst));
        if let Err(error) = self.activate(&added, &old) {
            self.roll_back(&added, &old);
            (removed.iter()).for_each(|it| it.is_retired.store(false, Ordering::SeqCst));
            relay_state.watch.notify();
            return Err(error.into());
        }
        for (source, settings) in new.sources.iter().zip(&settings.sources) {
            if source.settings.set(settings.clone()) {
                output.lines.push(format!("changed source {}", source.name));
            }
        }
        removed.iter().for_each(|it| it.stop_snapshots());
        *lock(&relay_state.subscription_set) = Arc::clone(&new);
        self.settings = settings;
        self.sinks.notify_reload();
        self.relay_state.watch.notify();

        let is_kept = |name: &str| {
            let listed = old.subscriptions.get(name).zip(new.subscriptions.get(name));
            listed.is_some_and(|(old, new)| Arc::ptr_eq(old, new))
        };
        let mut restarted_sinks = Vec::from_iter(new.subscriptions.values().filter(|it| {
            let summary = || it.stored.metrics().summary();
            let is_stopped = || summary().meters.iter().any(|it| it.state == State::Stopped);
            it.has_sink && is_kept(&it.name) && is_stopped()
        }));
        restarted_sinks.sort_by_key(|it| &it.name);
        (self.sinks)
            .stop(|name| !is_kept(name) || restarted_sinks.iter().any(|it| it.name == name));
        // Their readers try again, and say so if they are still stopped.
        for it in added
            .iter()
            .copied()
            .chain(restarted_sinks.iter().map(|it| &***it))
        {
            let cursors = it.source.cursors.of(&it.name);
            (cursors.iter()).for_each(|(_, cursor)| cursor.set_blocked_txn(None, cursor.seeks()));
        }
        (added.iter()).for_each(|it| it.source.pending_latest.add(&it.stored));
        output.warnings.extend(self.try_credentials());
        for gone in removed.iter().filter(|it| is_absent_from(it, &new)) {
            let cursors = &gone.source.cursors;
            output
                .warnings
                .extend(cursors.save().err().map(|it| it.to_string()));
            cursors.close_subscription(&gone.name);
            output
                .lines
                .push(format!("removed subscription {}", gone.name));
        }
        self.replace_sources(opened, &new, &mut output);
        output
            .lines
            .extend(added.iter().map(|it| match is_absent_from(it, &old) {
                true => format!("added subscription {}", it.name),
                false => format!("changed subscription {}", it.name),
            }));
        let restarted = restarted_sinks
            .iter()
            .map(|it| format!("restarted the sink of {}", it.name));
        output.lines.extend(restarted);
        if let Err(error) = self.start_sinks() {
            output.warnings.push(format!(
                "cannot start a sink's thread: {error}; reload again"
            ));
        }
        if output.lines.is_empty() {
            output
                .lines
                .push("no source or subscription has changed".into());
        }
        Ok(output)
    }

    fn activate(
        &self,
        added: &[&ServedSubscription],
        old: &SubscriptionSet,
    ) -> Result<(), StoreError> {
        added.iter().try_for_each(|it| {
            if is_absent_from(it, old) {
                it.source.cursors.open_subscription(&it.name)?;
            }
            it.record_rules()
        })
    }

    /// Undoes [`Supervisor::activate`], however far it got.
    fn roll_back(&self, added: &[&ServedSubscription], old: &SubscriptionSet) {
        for it in added {
            if is_absent_from(it, old) {
                it.source.cursors.close_subscription(&it.name);
            } else if let Err(error) = old.subscriptions[&it.name].record_rules() {
                tracing::error!("subscription {}: {error}; fix that and reload", it.name);
            }
        }
    }

    /// Stops the sources that are not in `subscription_set`, and starts the new ones.
    fn replace_sources(
        &mut self,
        opened: Vec<(usize, OpenSource)>,
        subscription_set: &SubscriptionSet,
        output: &mut CommandOutput,
    ) {
        for gone in (self.sources).extract_if(.., |it| !subscription_set.has_source(&it.served)) {
            let (name, directory) = (&gone.served.name, gone.served.log.directory().display());
            (output.lines).push(format!(
                "removed source {name}; its log stays in {directory}"
            ));
        }
        for (index, source) in opened {
            let (name, ids) = (
                source.served.name.clone(),
                (index, self.relay_state.identity.server_id),
            );
            match source.start(ids, &self.core_handles, Ingest::run) {
                Ok(running) => {
                    output.lines.push(format!("added source {name}"));
                    output
                        .warnings
                        .extend(wait_for_first_contact(&running.served));
                    self.sources.push(running);
                }
                Err(error) => (output.warnings).push(format!(
                    "cannot start source {name}: {error}; restart the relay"
                )),
            }
        }
    }

    /// Logs in to each source, and says which refuse that. It also records `latest` for new
    /// subscriptions; where the source is unreachable, ingest does so later.
    pub(super) fn try_credentials(&self) -> Vec<String> {
        let sources = self
            .sources
            .iter()
            .map(|it| &it.served)
            .filter(|it| it.has_server);
        let ask = |source: &Arc<ServedSource>| match runtime::block_on(source.probe.query()).ok()? {
            Ok(state) => (source
                .pending_latest
                .resolve(state.timeline, &state.end)
                .err())
            .map(|it| it.to_string()),
            Err(ProbeError::NoAnswer) => None,
            Err(ProbeError::AccessDenied(cause)) => Some(format!(
                "source {} refuses the running relay's credentials, so its next reconnect will \
                 fail: {cause}. A relay keeps the environment that it started with; put the \
                 password in a file, write ${{file:PATH}} in its place, and reload",
                source.name
            )),
        };
        sources.filter_map(ask).collect()
    }
}

/// So that `latest` is not much later than the reload that added the source.
fn wait_for_first_contact(source: &ServedSource) -> Option<String> {
    let since = Instant::now();
    while source.log.server().is_none() || !source.pending_latest.is_empty() {
        let error = source.metrics.summary().last_error.map(|it| it.message);
        if error.is_some() || since.elapsed() > FIRST_CONTACT_TIME_MAX {
            let cause = error.unwrap_or("it has not answered yet".into());
            return Some(format!("source {}: {cause}", source.name));
        }
        std::thread::sleep(FIRST_CONTACT_TIME_MAX / 300);
    }
    None
}

/// The subscriptions of `other` that `subscription_set` has in another version or not at all, by
/// name.
fn missing_from<'a>(
    subscription_set: &SubscriptionSet,
    other: &'a SubscriptionSet,
) -> Vec<&'a ServedSubscription> {
    let is_missing = |it: &&Arc<ServedSubscription>| {
        (subscription_set.subscriptions.get(&it.name)).is_none_or(|own| !Arc::ptr_eq(own, it))
    };
    let missing = other.subscriptions.values().filter(is_missing);
    let mut missing = Vec::from_iter(missing.map(Arc::as_ref));
    missing.sort_by_key(|it| &it.name);
    missing
}

/// Whether `subscription_set` has no version of it. With another source it is another subscription.
fn is_absent_from(subscription: &ServedSubscription, subscription_set: &SubscriptionSet) -> bool {
    (subscription_set.subscriptions.get(&subscription.name))
        .is_none_or(|it| !Arc::ptr_eq(&it.source, &subscription.source))
}

/// Resets the settings in `new` that only a restart can change, and returns a warning for each.
fn keep_restart_only_settings(old: &Settings, new: &mut Settings) -> Vec<String> {
    fn keep<T: PartialEq + Clone>(key: &str, old: &T, new: &mut T) -> Option<String> {
        let is_changed = std::mem::replace(new, old.clone()) != *old;
        is_changed.then(|| format!("the change to `{key}` needs a restart"))
    }
    let mut warnings = Vec::new();
    warnings.extend([
        keep("data_dir", &old.data_dir, &mut new.data_dir),
        keep("threads", &old.threads, &mut new.threads),
        keep("listen.mysql", &old.listen.mysql, &mut new.listen.mysql),
        keep("listen.canal", &old.listen.canal, &mut new.listen.canal),
        keep("listen.http", &old.listen.http, &mut new.listen.http),
        keep(
            "listen.http_tls",
            &old.listen.http_tls,
            &mut new.listen.http_tls,
        ),
        keep(
            "listen.http_password",
            &old.listen.http_login,
            &mut new.listen.http_login,
        ),
        keep("cluster", &old.cluster, &mut new.cluster),
        keep("limits", &old.limits, &mut new.limits),
    ]);
    for source in &mut new.sources {
        if let Some(known) = old.sources.iter().find(|it| it.name == source.name) {
            let key = format!("source.{}.listen", source.name);
            warnings.push(keep(&key, &known.listen, &mut source.listen));
        }
    }
    warnings.into_iter().flatten().collect()
}
