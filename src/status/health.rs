//! Decides health by progress: a connection that is open but makes no progress is not healthy.

use cdc::diagnostic::abbreviate_list;

use super::{FlowStatus, HealthCheck, State, StatusReport};

/// Further behind than this many seconds, a source or reader is catching up.
const LAG_MAX: u64 = 10;
/// How many seconds a reader with pending work may go without progress.
const STALL_TIME: f64 = 60.0;

impl FlowStatus {
    /// Refines `Streaming` into `CatchingUp` or `Stalled`. The reader started at `since`.
    pub(crate) fn classify_reader(&mut self, since: f64, now: f64) {
        let lag = self.lag.seconds.unwrap_or(0);
        let is_still = now - self.last_progress_at.unwrap_or(since).max(since) > STALL_TIME;
        match self.state {
            State::Streaming | State::Starting if is_still && lag as f64 > STALL_TIME => {
                self.state = State::Stalled;
            }
            State::Streaming if lag > LAG_MAX => self.state = State::CatchingUp,
            _ => {}
        }
    }

    /// A source always has work, since an idle server sends heartbeats. `silence_max` is in
    /// seconds.
    pub(crate) fn classify_source(&mut self, silence_max: f64, now: f64) {
        if self.state != State::Streaming {
            self.lag = Default::default();
        } else if self
            .last_progress_at
            .is_some_and(|at| now - at > silence_max)
        {
            (self.state, self.lag) = (State::Stalled, Default::default());
        } else if self.lag.seconds > Some(LAG_MAX) {
            self.state = State::CatchingUp;
        }
    }

    fn problem(&self, now: f64) -> Option<String> {
        let cause = self.last_error.as_ref().map_or("", |it| &it.message);
        let problem = match (self.state, self.last_progress_at) {
            (State::Stopped, _) => format!("is stopped: {cause}"),
            (State::Retrying, _) => format!("is retrying: {cause}"),
            (State::Stalled, Some(at)) => format!("has not moved for {:.0} s", now - at),
            (State::Stalled, None) => "has not moved since it started".into(),
            _ => return None,
        };
        Some(match &self.waiting {
            Some(waiting) => format!("{problem}; it is waiting for {}", waiting.reason),
            None => problem,
        })
    }
}

impl StatusReport {
    fn flows(&mut self) -> impl Iterator<Item = &mut FlowStatus> {
        let of_subscriptions = self.subscriptions.iter_mut().flat_map(|it| {
            let clients = it.clients.iter_mut().map(|it| &mut it.flow);
            (clients.chain(it.sink.as_mut().map(|it| &mut it.flow))).chain([&mut it.flow])
        });
        (self.sources.iter_mut().map(|it| &mut it.flow)).chain(of_subscriptions)
    }

    /// Sets `health`, `readiness` and which errors are resolved from the rest.
    pub(crate) fn evaluate_health(&mut self, is_stopping: bool, dead_threads: &[String]) {
        for flow in self.flows() {
            if let Some(error) = &mut flow.last_error {
                error.resolved = flow.state < State::Retrying;
            }
        }
        let now = self.taken_at;
        let dead = |name| format!("thread {name} has died; see the log, and restart the relay");
        let mut unhealthy = Vec::from_iter(dead_threads.iter().map(dead));
        let mut unready = unhealthy.clone();
        let errors = self.cluster.iter().flat_map(|it| &it.error);
        unhealthy.extend(errors.map(|it| format!("cluster: {}", it.message)));
        for source in &self.sources {
            let about = |what: String| format!("source {} {what}", source.name);
            let problem = match source.flow.state {
                State::Starting => Some("has not been heard from yet".into()),
                _ => source.flow.problem(now),
            };
            let unsaved = (source.log.error.as_ref())
                .map(|error| format!("cannot keep its log: {}", error.message));
            let behind = (source.flow.lag.seconds)
                .filter(|_| source.flow.state == State::CatchingUp)
                .map(|seconds| format!("is {seconds} s behind its server"));
            unhealthy.extend(problem.clone().into_iter().chain(unsaved).map(about));
            unready.extend(problem.or(behind).map(about));
        }
        for subscription in &self.subscriptions {
            // A slow client does not make the relay unhealthy, but a client that the relay cannot
            // serve does.
            let problem = match &subscription.sink {
                Some(sink) if sink.flow.state >= subscription.flow.state => sink.flow.problem(now),
                _ if subscription.flow.state == State::Stopped => subscription.flow.problem(now),
                _ => None,
            };
            let name = &subscription.name;
            let drifted = subscription.sink.iter().flat_map(|it| &it.drifted_tables);
            let drifted = Vec::from_iter(drifted.map(|it| &it.table));
            let drift = (!drifted.is_empty()).then(|| {
                format!(
                    "may have drifted in {}; `binrelay status` says why, and `binrelay \
                     snapshot` copies a table again",
                    abbreviate_list(&drifted)
                )
            });
            let errors = subscription
                .snapshots
                .iter()
                .filter_map(|it| it.error.as_ref());
            let snapshots = errors.map(|it| format!("is retrying its snapshot: {}", it.message));
            // The leader reports those.
            let of_leader = drift
                .into_iter()
                .chain(snapshots)
                .filter(|_| !subscription.is_standby);
            let problems = problem.into_iter().chain(of_leader);
            unhealthy.extend(problems.map(|what| format!("subscription {name} {what}")));
        }
        unready.extend(is_stopping.then(|| "the relay is stopping".into()));
        [self.health, self.readiness] = [unhealthy, unready].map(|reasons| HealthCheck {
            ok: reasons.is_empty(),
            reasons,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Lag, SinkStatus, SourceStatus, SubscriptionStatus};
    use super::*;

    const NOW: f64 = 1000.0;

    fn flow(lag: u64, moved_at: f64) -> FlowStatus {
        FlowStatus {
            state: State::Streaming,
            lag: Lag {
                bytes: None,
                seconds: Some(lag),
            },
            last_progress_at: Some(moved_at),
            ..FlowStatus::default()
        }
    }

    fn verdicts(mut source: FlowStatus, mut sink: FlowStatus) -> (bool, bool) {
        source.classify_source(6.0, NOW);
        sink.classify_reader(0.0, NOW);
        let mut report = StatusReport {
            taken_at: NOW,
            sources: vec![SourceStatus {
                flow: source,
                ..SourceStatus::default()
            }],
            subscriptions: vec![SubscriptionStatus {
                flow: sink.clone(),
                sink: Some(SinkStatus {
                    flow: sink,
                    ..SinkStatus::default()
                }),
                ..SubscriptionStatus::default()
            }],
            ..StatusReport::default()
        };
        report.evaluate_health(false, &[]);
        let json = serde_json::to_string(&report).unwrap();
        assert_eq!(serde_json::from_str::<StatusReport>(&json).unwrap(), report);
        (report.health.ok, report.readiness.ok)
    }

    #[test]
    fn a_dead_thread_fails_both_probes() {
        let mut report = StatusReport::default();
        report.evaluate_health(false, &["keeper".into()]);
        assert_eq!((report.health.ok, report.readiness.ok), (false, false));
        assert!(report.health.reasons[0].contains("thread keeper has died"));
    }

    #[test]
    fn verdicts_follow_progress() {
        let heard = || flow(0, NOW - 1.0);
        // An idle database, and then its first change for a long time.
        assert_eq!(verdicts(heard(), flow(0, 0.0)), (true, true));
        assert_eq!(verdicts(heard(), flow(1, 0.0)), (true, true));
        // A sink that is far behind, moving and not.
        assert_eq!(verdicts(heard(), flow(500, NOW)), (true, true));
        assert_eq!(verdicts(heard(), flow(500, 0.0)), (false, true));
        // A source that is behind, silent, and not yet reached.
        assert_eq!(verdicts(flow(500, NOW), heard()), (true, false));
        assert_eq!(verdicts(flow(0, NOW - 7.0), heard()), (false, false));
        assert_eq!(verdicts(FlowStatus::default(), heard()), (false, false));
    }
}
