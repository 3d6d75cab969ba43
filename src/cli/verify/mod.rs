//! `binrelay verify`: compares a sink's target with the source.

mod attempt;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use binlog::table::{TableName, full_name};
use sinks::verify::{DifferenceKind, TargetReport, VerifyState};

use self::attempt::Subject;
use super::logging::printable;
use super::tail::Fallible;
use super::{Outcome, snapshot, units};
use crate::config;
use crate::relay::control::{self, Request};
use crate::relay::{CursorAction, CursorCommand, SnapshotAction};
use crate::status::{SnapshotState, SubscriptionStatus};

/// A table that DDL or a cascade changes while it is compared needs another.
const ATTEMPTS_MAX: usize = 4;

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 0 if they are equal, 1 if they differ, and 2 on an error."
)]
pub(super) struct Args {
    /// The relay's configuration file
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    subscription: String,
    /// Have the running sink copy the tables that differ again, and clear their drift marks
    #[arg(long)]
    repair: bool,
    /// Print the counts, digests and positions as JSON
    #[arg(long)]
    json: bool,
    /// How many of the keys that differ to print
    #[arg(long, value_name = "N", default_value = "100000")]
    max_keys: usize,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    subscription: &'a str,
    equal: bool,
    targets: Vec<TargetReport>,
    /// With `--repair`, the targets that differed, as they were before it.
    repaired: Vec<TargetReport>,
}

pub(super) fn run(args: Args) -> Outcome {
    let (settings, name) = (config::load(&args.config)?, &args.subscription);
    settings.limits.install();
    let subscription = settings.subscription(name)?;
    let subject = Subject {
        data_dir: &settings.data_dir,
        source: &settings.sources[subscription.source],
        sink: (subscription.sink.as_ref())
            .ok_or_else(|| format!("subscription {name} has no sink to verify"))?,
        subscription,
    };
    let mut snapshots = status_of(&subject).into_iter().flat_map(|it| it.snapshots);
    if snapshots.any(|it| it.state != SnapshotState::Done) {
        return Err(format!(
            "a snapshot of {name} is under way; run this once `binrelay status` shows it as done"
        )
        .into());
    }
    let mut state = VerifyState::new(args.max_keys);
    compare(&subject, Vec::new(), &mut state)?;
    let mut repaired = Vec::new();
    if args.repair {
        repaired.extend(
            state
                .reports
                .values()
                .filter(|it| it.difference_count() > 0)
                .cloned(),
        );
        repair(&subject, &repaired, &mut state)?;
    }
    let targets = Vec::from_iter(state.reports.into_values());
    let report = Report {
        subscription: name,
        equal: targets.iter().all(is_equal),
        targets,
        repaired,
    };
    // The exit code says it too, even if standard output is closed.
    _ = match args.json {
        true => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?),
        false => print(&report),
    };
    match report
        .targets
        .iter()
        .find_map(|it| Some((&it.target, it.error.as_ref()?)))
    {
        Some((target, cause)) => Err(format!("{target} was not compared: {cause}").into()),
        None => Ok(ExitCode::from(u8::from(!report.equal))),
    }
}

fn is_equal(report: &TargetReport) -> bool {
    report.difference_count() == 0 && report.error.is_none()
}

/// `None` if the relay is not running.
fn status_of(subject: &Subject<'_>) -> Option<SubscriptionStatus> {
    let mut all = control::fetch_status(subject.data_dir)
        .ok()?
        .subscriptions
        .into_iter();
    all.find(|it| it.name == subject.subscription.name)
}

fn compare(subject: &Subject<'_>, mut tables: Vec<TableName>, state: &mut VerifyState) -> Fallible {
    for _ in 0..ATTEMPTS_MAX {
        // A table that was dropped gets no new report.
        state
            .reports
            .retain(|_, it| !it.tables.iter().any(|it| tables.contains(it)));
        subject.compare(tables, state)?;
        tables = state.unfinished.iter().cloned().collect();
        if tables.is_empty() {
            break;
        }
    }
    Ok(())
}

/// Has the tables of the `differing` targets copied, and compares them again.
fn repair(subject: &Subject<'_>, differing: &[TargetReport], state: &mut VerifyState) -> Fallible {
    let name = &subject.subscription.name;
    let send = |action| {
        let command = CursorCommand {
            subscription: name.clone(),
            client: None,
            action,
        };
        control::command(subject.data_dir, &Request::Cursor(command))
    };
    let tables = Vec::from_iter(differing.iter().flat_map(|it| it.tables.clone()));
    if !tables.is_empty() {
        send(CursorAction::Snapshot(SnapshotAction::Copy(
            tables.iter().map(full_name).collect(),
        )))?;
        snapshot::wait(subject.data_dir, name)?;
        compare(subject, tables, state)?;
    }
    let equal = Vec::from_iter(
        state
            .reports
            .values()
            .filter(|it| is_equal(it))
            .flat_map(|it| &it.tables)
            .map(full_name),
    );
    let marks = status_of(subject)
        .and_then(|it| it.sink)
        .into_iter()
        .flat_map(|it| it.drifted_tables);
    let cleared = Vec::from_iter(marks.map(|it| it.table).filter(|it| equal.contains(it)));
    if !cleared.is_empty() {
        send(CursorAction::ClearDrift(cleared))?;
    }
    Ok(())
}

fn print(report: &Report<'_>) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    let outcomes = report.repaired.iter().map(|it| (it, "; copied again"));
    for (target, end) in outcomes.chain(report.targets.iter().map(|it| (it, ""))) {
        let name = &target.target;
        for difference in &target.differences {
            let line = match difference.kind {
                DifferenceKind::Changed => format!(
                    "changed  {name}  {}  ({})",
                    difference.key,
                    difference.columns.join(", ")
                ),
                DifferenceKind::Missing => format!("missing  {name}  {}", difference.key),
                DifferenceKind::Extra => format!("extra    {name}  {}", difference.key),
            };
            writeln!(out, "{}", printable(&line))?;
        }
        let (
            rows,
            TargetReport {
                changed,
                missing,
                extra,
                ..
            },
        ) = (units::counted(target.source_rows, "row"), target);
        let line = match &target.error {
            Some(cause) => format!("{name}: not compared: {cause}"),
            None if is_equal(target) => format!("{name}: {rows}, equal"),
            None => {
                format!("{name}: {rows}, {changed} changed, {missing} missing, {extra} extra{end}")
            }
        };
        writeln!(out, "{}", printable(&line))?;
    }
    if report.targets.is_empty() {
        writeln!(out, "the subscription has no tables")?;
    }
    out.flush()
}
