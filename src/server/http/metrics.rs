//! Renders a status report in Prometheus's text format. Clients have no series of their own, since
//! their number is unbounded over time.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::status::{
    ClientKind, CopyCounts, FlowStatus, Latency, SnapshotState, SourceStatus, State, StatusReport,
    SubscriptionStatus,
};

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const STATES: [State; 8] = [
    State::Idle,
    State::Standby,
    State::Starting,
    State::Streaming,
    State::CatchingUp,
    State::Stalled,
    State::Retrying,
    State::Stopped,
];

/// Items of one kind, each with its labels as they are written between the braces.
type Labelled<'a, T> = Vec<(String, &'a T)>;

pub(super) fn render(report: &StatusReport) -> String {
    let mut out = Exposition::default();
    let version = vec![(label("version", &report.version), report)];
    out.metric("build_info", "Always 1.", &version, |_| Some(1.0));
    let relay = vec![(String::new(), report)];
    out.metric(
        "start_time_seconds",
        "When the relay started.",
        &relay,
        |it| Some(it.started_at),
    );
    out.metric("healthy", "1 if /healthz passes.", &relay, |it| {
        flag(it.health.ok)
    });
    out.metric("ready", "1 if /readyz passes.", &relay, |it| {
        flag(it.readiness.ok)
    });
    out.metric(
        "reload_failed",
        "1 if the last reload was refused.",
        &relay,
        |it| flag(it.reload_error.is_some()),
    );
    cluster(&mut out, report);
    sources(&mut out, &report.sources);
    subscriptions(&mut out, &report.subscriptions);
    sink_problems(&mut out, report);
    snapshots(&mut out, &report.subscriptions);
    out.0
}

fn cluster(out: &mut Exposition, report: &StatusReport) {
    let help = "How many relays are in the cluster; 0 while this one is cut off.";
    let cluster = Vec::from_iter(report.cluster.iter().map(|it| (String::new(), it)));
    out.metric("cluster_relays", help, &cluster, |it| {
        count(it.relays.len() as u64)
    });
    let subscriptions: Labelled<_> = (report.subscriptions.iter())
        .filter(|_| report.cluster.is_some())
        .map(|it| (label("subscription", &it.name), it))
        .collect();
    out.metric(
        "cluster_leader",
        "1 if this relay leads the subscription.",
        &subscriptions,
        |it| flag(!it.is_standby),
    );
}

fn sources(out: &mut Exposition, sources: &[SourceStatus]) {
    let sources: Labelled<_> = (sources.iter())
        .map(|it| (label("source", &it.name), it))
        .collect();
    out.flows(
        "source",
        "its server",
        &project(&sources, |it| Some(&it.flow)),
    );
    let help = "From a batch's arrival until it is in the log.";
    out.latencies("source", help, &project(&sources, |it| Some(&it.latency)));
    let logs = project(&sources, |it| Some(&it.log));
    out.metric("log_size_bytes", "The size of the log.", &logs, |it| {
        count(it.bytes)
    });
    out.metric(
        "log_size_limit_bytes",
        "The value of retain_size.",
        &logs,
        |it| count(it.bytes_max),
    );
    out.metric("log_files", "The files in the log.", &logs, |it| {
        count(it.files)
    });
    let help = "1 while syncing, saving cursors or retention fails.";
    out.metric("log_failing", help, &logs, |it| flag(it.error.is_some()));
}

fn subscriptions(out: &mut Exposition, subscriptions: &[SubscriptionStatus]) {
    let all = labelled(subscriptions);
    let flows = project(&all, |it| Some(&it.flow));
    out.flows("subscription", "the log", &flows);
    let help = "Rows delivered to sinks and Canal clients.";
    out.metric("subscription_rows_total", help, &flows, |it| {
        count(it.totals.rows)
    });
    let help = "From a batch's arrival in the log until it is sent, or confirmed by the sink.";
    out.latencies("subscription", help, &project(&all, |it| Some(&it.latency)));

    let help = "Rules that do not do what they say, such as one that names no column.";
    out.metric("subscription_warnings", help, &all, |it| {
        count(it.warnings.len() as u64)
    });

    out.family("subscription_clients", "gauge", "Clients that are reading.");
    for (labels, subscription) in &all {
        for (kind, name) in [
            (ClientKind::Replica, "replica"),
            (ClientKind::Binlog, "binlog"),
            (ClientKind::Canal, "canal"),
        ] {
            let clients = subscription.clients.iter().filter(|it| it.kind == kind);
            let labels = format!("{labels},{}", label("kind", name));
            out.sample("subscription_clients", &labels, clients.count() as f64);
        }
    }

    let sinks = project(&all, |it| it.sink.as_ref());
    let help = "Rows that the sink has skipped.";
    out.metric("sink_skipped_rows_total", help, &sinks, |it| {
        count(it.skipped_rows)
    });
    let help = "Rows that the sink has written as dead letters.";
    out.metric("sink_dead_lettered_rows_total", help, &sinks, |it| {
        count(it.dead_lettered_rows)
    });

    let mut cursors = Vec::new();
    for (labels, subscription) in &all {
        let own = subscription.cursors.iter();
        cursors.extend(own.map(|it| (format!("{labels},{}", label("cursor", &it.name)), it)));
    }
    let help = "How far the cursor is behind the log.";
    out.metric("cursor_lag_bytes", help, &cursors, |it| {
        count(it.lag.bytes?)
    });
    let help = "The age of the oldest event after the cursor.";
    out.metric("cursor_lag_seconds", help, &cursors, |it| {
        count(it.lag.seconds?)
    });
}

fn sink_problems(out: &mut Exposition, report: &StatusReport) {
    let sinks = project(&labelled(&report.subscriptions), |it| it.sink.as_ref());
    let help = "Tables whose copy in the target may differ from the source.";
    out.metric("sink_drifted_tables", help, &sinks, |it| {
        count(it.drifted_tables.len() as u64)
    });
    out.family("sink_table_drifted", "gauge", "1 for each such table.");
    for (labels, sink) in &sinks {
        for drifted in &sink.drifted_tables {
            let labels = format!("{labels},{}", label("table", &drifted.table));
            out.sample("sink_table_drifted", &labels, 1.0);
        }
    }
    out.family(
        "sink_waiting_seconds",
        "gauge",
        "How long the sink's current wait has lasted.",
    );
    for (labels, sink) in &sinks {
        let since = (sink.flow.waiting.as_ref()).map_or(report.taken_at, |it| it.since);
        out.sample("sink_waiting_seconds", labels, report.taken_at - since);
    }
}

fn snapshots(out: &mut Exposition, subscriptions: &[SubscriptionStatus]) {
    let (mut all, mut tables) = (Vec::new(), Vec::new());
    for (labels, subscription) in labelled(subscriptions) {
        for snapshot in &subscription.snapshots {
            let labels = format!("{labels},{}", label("cursor", &snapshot.cursor));
            // A table that is copied twice is listed twice.
            let latest =
                BTreeMap::from_iter(snapshot.tables.iter().map(|it| (&it.table, &it.counts)));
            tables.extend(
                latest
                    .into_iter()
                    .map(|(name, it)| (format!("{labels},{}", label("table", name)), it)),
            );
            all.push((labels, snapshot));
        }
    }
    out.family(
        "snapshot_state",
        "gauge",
        "1 for the state that it is in, and 0 for the others.",
    );
    for (labels, snapshot) in &all {
        for state in SnapshotState::ALL {
            let labels = format!("{labels},{}", label("state", state.name()));
            out.sample("snapshot_state", &labels, (snapshot.state == state).into());
        }
    }
    out.metric(
        "snapshot_tables_left",
        "Tables that are not read completely.",
        &all,
        |it| count(it.tables_total - it.tables_done),
    );
    for (kind, counts) in [
        ("snapshot", project(&all, |it| Some(&it.counts))),
        ("snapshot_table", tables),
    ] {
        let mut put = |name: &str, help: &str, value: fn(&CopyCounts) -> Option<f64>| {
            out.metric(&format!("{kind}_{name}"), help, &counts, value);
        };
        put("rows", "Rows read so far.", |it| count(it.rows));
        put(
            "estimated_rows",
            "The server's estimate of all rows.",
            |it| count(it.estimated_rows),
        );
        put("rows_per_second", "Rows read in a second.", |it| {
            Some(it.rows_per_second)
        });
        put("remaining_seconds", "The time left at that rate.", |it| {
            count(it.seconds_left?)
        });
    }
}

fn labelled(subscriptions: &[SubscriptionStatus]) -> Labelled<'_, SubscriptionStatus> {
    let labels = |it: &SubscriptionStatus| {
        [label("source", &it.source), label("subscription", &it.name)].join(",")
    };
    subscriptions.iter().map(|it| (labels(it), it)).collect()
}

fn project<'a, T, P>(all: &Labelled<'a, T>, part: fn(&T) -> Option<&P>) -> Labelled<'a, P> {
    (all.iter())
        .filter_map(|(labels, it)| Some((labels.clone(), part(it)?)))
        .collect()
}

fn flag(is_set: bool) -> Option<f64> {
    Some(is_set.into())
}

fn count(value: u64) -> Option<f64> {
    Some(value as f64)
}

fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"");
    format!("{name}=\"{}\"", value.replace('\n', r"\n"))
}

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        _ = writeln!(self.0, "# HELP binrelay_{name} {help}");
        _ = writeln!(self.0, "# TYPE binrelay_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: f64) {
        _ = match labels {
            "" => writeln!(self.0, "binrelay_{name} {value}"),
            _ => writeln!(self.0, "binrelay_{name}{{{labels}}} {value}"),
        };
    }

    /// A counter if the name ends in `_total`, or else a gauge. Unknown values have no sample.
    fn metric<T>(
        &mut self,
        name: &str,
        help: &str,
        all: &Labelled<T>,
        value: fn(&T) -> Option<f64>,
    ) {
        let kind = match name.ends_with("_total") {
            true => "counter",
            false => "gauge",
        };
        self.family(name, kind, help);
        for (labels, it) in all {
            if let Some(value) = value(it) {
                self.sample(name, labels, value);
            }
        }
    }

    fn flows(&mut self, kind: &str, ahead: &str, flows: &Labelled<FlowStatus>) {
        let name = format!("{kind}_state");
        self.family(
            &name,
            "gauge",
            "1 for the state that it is in, and 0 for the others.",
        );
        for (labels, flow) in flows {
            for state in STATES {
                let labels = format!("{labels},{}", label("state", state.name()));
                self.sample(&name, &labels, (flow.state == state).into());
            }
        }
        let mut put = |name: &str, help: &str, value: fn(&FlowStatus) -> Option<f64>| {
            self.metric(&format!("{kind}_{name}"), help, flows, value);
        };
        let help = format!("How far it is behind {ahead}.");
        put("lag_bytes", &help, |it| count(it.lag.bytes?));
        let help = "The age of the oldest event that is still to come.";
        put("lag_seconds", help, |it| count(it.lag.seconds?));
        put("bytes_total", "Bytes passed on.", |it| {
            count(it.totals.bytes)
        });
        let help = "Transactions passed on.";
        put("transactions_total", help, |it| {
            count(it.totals.transactions)
        });
        put("last_progress_time_seconds", "When it last moved.", |it| {
            it.last_progress_at
        });
        let help = "When it last failed.";
        put("last_error_time_seconds", help, |it| {
            Some(it.last_error.as_ref()?.at)
        });
    }

    fn latencies(&mut self, kind: &str, help: &str, latencies: &Labelled<Latency>) {
        let name = format!("{kind}_latency_seconds");
        self.family(&name, "summary", help);
        for (labels, latency) in latencies {
            let values = (latency.recent).map_or([f64::NAN; 5], |it| {
                [it.p50, it.p90, it.p99, it.p999, it.max]
            });
            for (quantile, value) in ["0.5", "0.9", "0.99", "0.999", "1"].iter().zip(values) {
                self.sample(
                    &name,
                    &format!("{labels},{}", label("quantile", quantile)),
                    value,
                );
            }
            self.sample(&format!("{name}_sum"), labels, latency.sum);
            self.sample(&format!("{name}_count"), labels, latency.count as f64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_inside_their_labels_and_what_is_unknown_has_no_sample() {
        let text = render(&StatusReport {
            sources: vec![SourceStatus {
                name: "a\"} 1\n\\".into(),
                ..SourceStatus::default()
            }],
            ..StatusReport::default()
        });
        assert!(text.contains(r#"binrelay_log_files{source="a\"} 1\n\\"} 0"#));
        assert!(!text.contains("binrelay_source_lag_bytes{"));
    }
}
