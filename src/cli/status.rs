//! `binrelay status`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::logging::printable;
use cdc::diagnostic::abbreviate_list;

use super::{Outcome, units};
use crate::config;
use crate::feed::{SINK_CURSOR, canal_cursor};
use crate::relay::control;
use crate::status::ClusterStatus;
use crate::status::{
    ClientKind, CopyCounts, FlowStatus, LastError, SnapshotState, SnapshotStatus, SourceStatus,
    StatusReport, SubscriptionStatus, TableCopyState,
};

const HEADINGS: [&str; 8] = [
    "NAME",
    "STATE",
    "POSITION",
    "LAG",
    "DELAY",
    "TRX/S",
    "BYTES/S",
    "LAST ERROR",
];
const NUMBER_COLUMNS: std::ops::Range<usize> = 3..7;
const TABLES_SHOWN: usize = 20;
const UNKNOWN: &str = "-";

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("relay").required(true),
    after_help = "Exits with 0 if the relay answers, whatever its health, and with 2 if not."
)]
pub(super) struct Args {
    /// The configuration file
    #[arg(short, long, value_name = "FILE", group = "relay")]
    config: Option<PathBuf>,
    /// The data directory, for a relay that runs without a file
    #[arg(long, value_name = "DIR", group = "relay")]
    data_dir: Option<PathBuf>,
    /// Print everything, as one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args) -> Outcome {
    let data_dir = match &args.config {
        Some(path) => config::load_data_dir(path)?,
        None => args.data_dir.unwrap_or_default(),
    };
    let report = control::fetch_status(&data_dir)?;
    let text = match args.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => describe(&report),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn describe(report: &StatusReport) -> String {
    let mut table = Table {
        now: report.taken_at,
        rows: vec![HEADINGS.map(Into::into)],
    };
    let mut notes = Vec::new();
    for source in &report.sources {
        table.add(format!("source {}", source.name), &source.flow);
        notes.push(about_log(source));
        notes.extend(table.about_wait(&format!("Source {}", source.name), &source.flow));
        for subscription in (report.subscriptions.iter()).filter(|it| it.source == source.name) {
            table.add_subscription(subscription);
            notes.extend(about_left_out(subscription));
            notes.extend(
                (subscription.snapshots.iter())
                    .flat_map(|it| table.about_snapshot(&subscription.name, it)),
            );
            notes.extend(table.about_problems(subscription));
        }
    }
    notes.extend(report.cluster.iter().flat_map(about_cluster));
    if let Some(error) = &report.reload_error {
        notes.push(format!("Reload, {}", table.dated(error)));
    }
    let notes: String = notes.iter().map(|it| printable(it) + "\n").collect();
    format!(
        "binrelay {}, up {}: {}, {}\n\n{}\n{notes}",
        report.version,
        units::seconds((report.taken_at - report.started_at) as u64),
        if report.health.ok {
            "healthy"
        } else {
            "NOT healthy"
        },
        if report.readiness.ok {
            "ready"
        } else {
            "NOT ready"
        },
        table.lay_out(),
    )
}

fn about_cluster(cluster: &ClusterStatus) -> Vec<String> {
    let names = |all: &[String]| match all {
        [] => "nothing".to_owned(),
        _ => abbreviate_list(all),
    };
    let relays = cluster.relays.iter().map(|it| {
        let own = if it.address == cluster.relay {
            ", this one,"
        } else {
            ""
        };
        let health = if it.is_healthy {
            "healthy"
        } else {
            "NOT healthy"
        };
        let (leads, others) = (names(&it.leads), names(&it.stands_by_for));
        format!(
            "Relay {}{own} is {health}, leads {leads}, and stands by for {others}.",
            it.address
        )
    });
    (relays.chain(
        cluster
            .error
            .iter()
            .map(|it| format!("Cluster: {}", it.message)),
    ))
    .collect()
}

fn about_log(source: &SourceStatus) -> String {
    let log = &source.log;
    let (size, limit) = (units::bytes(log.bytes), units::bytes(log.bytes_max));
    let mut line = format!("The log of {}", source.name);
    if !source.address.is_empty() {
        line += &format!(" ({})", source.address);
    }
    line += &match &log.first_file {
        Some(file) => format!(" holds {size} of at most {limit}, from {file}."),
        None => " is empty.".into(),
    };
    if let Some(error) = &log.error {
        line += &format!(" It cannot be saved: {}", error.message);
    }
    line
}

fn about_left_out(subscription: &SubscriptionStatus) -> Option<String> {
    let sink = subscription.sink.as_ref()?;
    let (skipped, dead) = (sink.skipped_rows, sink.dead_lettered_rows);
    (skipped + dead > 0).then(|| {
        let name = &subscription.name;
        format!("The sink of {name} has skipped rows: {skipped} skipped, {dead} as dead letters.")
    })
}

struct Table {
    now: f64,
    rows: Vec<[String; HEADINGS.len()]>,
}

impl Table {
    fn add_subscription(&mut self, subscription: &SubscriptionStatus) {
        let whole = &subscription.flow;
        self.add(format!("  subscription {}", subscription.name), whole);
        let mut add_part = |name: String, mut flow: FlowStatus| {
            let said = whole.last_error.as_ref().map(|it| &it.message);
            flow.last_error.take_if(|it| Some(&it.message) == said);
            self.add(format!("    {name}"), &flow);
        };
        let mut shown_cursors = vec![SINK_CURSOR.to_owned()];
        if let Some(sink) = &subscription.sink {
            add_part(format!("{} sink", sink.kind), sink.flow.clone());
        }
        if let Some(leader) = subscription
            .leader
            .as_ref()
            .filter(|_| subscription.is_standby)
        {
            add_part(format!("leader at {}", leader.relay), leader.flow.clone());
        }
        for client in &subscription.clients {
            let kind = match client.kind {
                ClientKind::Replica => "replica",
                ClientKind::Binlog => "binlog client",
                ClientKind::Canal => {
                    shown_cursors.push(canal_cursor(&client.name));
                    "Canal client"
                }
            };
            let named = format!("{kind} {}", client.name);
            add_part(
                format!("{} at {}", named.trim_end(), client.address),
                client.flow.clone(),
            );
        }
        for cursor in (subscription.cursors.iter()).filter(|it| !shown_cursors.contains(&it.name)) {
            let flow = FlowStatus {
                state: cursor.state,
                position: cursor.position.clone(),
                lag: cursor.lag,
                last_error: cursor.error.as_deref().map(LastError::now),
                ..FlowStatus::default()
            };
            add_part(format!("cursor {}", cursor.name), flow);
        }
    }

    fn add(&mut self, name: String, flow: &FlowStatus) {
        let known = |text: Option<String>| text.unwrap_or_else(|| UNKNOWN.into());
        let transactions = flow.rates.transactions;
        let decimals = usize::from(transactions > 0.0 && transactions < 9.95);
        let cells = [
            name,
            flow.state.name().replace('_', " "),
            known(flow.position.clone()),
            known(flow.lag.bytes.map(units::bytes)),
            known(flow.lag.seconds.map(units::seconds)),
            format!("{transactions:.decimals$}"),
            units::bytes(flow.rates.bytes as u64),
            (flow.last_error.as_ref()).map_or_else(String::new, |error| self.dated(error)),
        ];
        self.rows.push(cells.map(|cell| printable(&cell)));
    }

    fn dated(&self, error: &LastError) -> String {
        let age = units::seconds((self.now - error.at) as u64);
        let resolved = if error.resolved { "resolved, " } else { "" };
        format!("{resolved}{age} ago: {}", error.message)
    }

    fn about_wait(&self, who: &str, flow: &FlowStatus) -> Option<String> {
        let waiting = flow.waiting.as_ref()?;
        let time = units::seconds((self.now - waiting.since) as u64);
        Some(format!(
            "{who} has been waiting {time} for {}.",
            waiting.reason
        ))
    }

    /// A line for the whole, and one for each of the next few tables.
    fn about_snapshot(&self, subscription: &str, snapshot: &SnapshotStatus) -> Vec<String> {
        let progress = |counts: &CopyCounts| {
            let mut text = match counts.estimated_rows > counts.rows {
                true => format!("{} of about {} rows", counts.rows, counts.estimated_rows),
                false => units::counted(counts.rows, "row"),
            };
            if counts.rows_per_second > 0.0 {
                text += &format!(", {:.0} rows/s", counts.rows_per_second);
            }
            text.extend(
                (counts.seconds_left.filter(|it| *it > 0))
                    .map(|it| format!(", {} left", units::seconds(it))),
            );
            text
        };
        let mut lines = vec![format!(
            "The snapshot of {subscription}/{} is {}: {} of {}, {}.",
            snapshot.cursor,
            snapshot.state.name(),
            snapshot.tables_done,
            units::counted(snapshot.tables_total, "table"),
            progress(&snapshot.counts)
        )];
        if snapshot.state != SnapshotState::Done {
            let skipped = snapshot
                .tables
                .iter()
                .take_while(|it| it.state == TableCopyState::Done)
                .count();
            let first = skipped.min(snapshot.tables.len().saturating_sub(TABLES_SHOWN));
            lines.extend(
                snapshot.tables[first..]
                    .iter()
                    .take(TABLES_SHOWN)
                    .map(|it| {
                        let state = format!("{:?}", it.state).to_lowercase();
                        format!("  {} is {state}: {}", it.table, progress(&it.counts))
                    }),
            );
        }
        lines.extend(
            (snapshot.waiting.iter()).map(|it| format!("  It is waiting for {}.", it.reason)),
        );
        lines.extend((snapshot.error.iter()).map(|it| format!("  {}", self.dated(it))));
        lines
    }

    /// Its sink's wait and drift marks, and its warnings.
    fn about_problems(&self, subscription: &SubscriptionStatus) -> Vec<String> {
        let (name, mut notes) = (&subscription.name, Vec::new());
        if let Some(sink) = &subscription.sink {
            notes.extend(self.about_wait(&format!("The sink of {name}"), &sink.flow));
            notes.extend(sink.drifted_tables.iter().map(|it| {
                let age = units::seconds((self.now - it.at) as u64);
                format!(
                    "The copy of {} in {name} may have drifted, {age} ago: {}",
                    it.table, it.cause
                )
            }));
            if !sink.drifted_tables.is_empty() {
                notes.push(format!(
                    "Once the copy is right, run `binrelay clear-drift` for {name}."
                ));
            }
        }
        notes.extend((subscription.warnings.iter()).map(|it| format!("Subscription {name}: {it}")));
        notes
    }

    fn lay_out(&self) -> String {
        let width = |column: usize| {
            self.rows
                .iter()
                .map(|row| row[column].chars().count())
                .max()
        };
        // A client chooses its own name, of any length.
        let widths: [_; HEADINGS.len()] = std::array::from_fn(|it| width(it).unwrap_or(0).min(64));
        let mut text = String::new();
        for row in &self.rows {
            let cells = row.iter().zip(widths).enumerate();
            let line: String = cells
                .map(
                    |(column, (cell, width))| match NUMBER_COLUMNS.contains(&column) {
                        true => format!("{cell:>width$}  "),
                        false => format!("{cell:<width$}  "),
                    },
                )
                .collect();
            text += line.trim_end();
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::{ClientStatus, CursorStatus, State};

    #[test]
    fn each_reader_has_one_line_whatever_it_calls_itself() {
        let cursor = |id| CursorStatus {
            name: canal_cursor(id),
            state: State::Idle,
            ..CursorStatus::default()
        };
        let client = |kind, name: &str| ClientStatus {
            kind,
            name: name.into(),
            address: "h:1".into(),
            ..ClientStatus::default()
        };
        let text = describe(&StatusReport {
            sources: vec![SourceStatus::default()],
            subscriptions: vec![SubscriptionStatus {
                clients: vec![
                    client(ClientKind::Canal, "1"),
                    client(ClientKind::Binlog, "a\n\x1b"),
                ],
                cursors: vec![cursor("1"), cursor("2")],
                ..SubscriptionStatus::default()
            }],
            ..StatusReport::default()
        });
        let readers = text
            .lines()
            .filter_map(|line| line.strip_prefix("    ")?.split("  ").next());
        assert_eq!(
            Vec::from_iter(readers),
            [
                "Canal client 1 at h:1",
                r"binlog client a\n\u{1b} at h:1",
                "cursor canal-2"
            ]
        );
    }
}
