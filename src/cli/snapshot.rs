//! `binrelay snapshot`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::cursor_admin::{self, CursorArgs};
use super::progress::{self, Progress};
use super::tail::Fallible;
use super::{Outcome, units};
use crate::relay::control::{self, Request};
use crate::relay::{CursorAction, SnapshotAction};
use crate::status::{SnapshotState, SnapshotStatus};
use crate::store::lock;

/// How old a standby's copy of the leader's status can be.
const LEADER_STATUS_AGE_MAX: Duration = Duration::from_secs(2);
/// No relay shows the snapshot during a takeover.
const TAKEOVER_TIME_MAX: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("action").conflicts_with_all(["tables", "no_wait"]),
    after_help = "For a sink, it waits until the rows are delivered. The relay goes on if it is interrupted."
)]
pub(super) struct Args {
    #[command(flatten)]
    cursor: CursorArgs,
    /// The source's database.table [default: all of the subscription's]
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Stop reading rows until --resume. Changes keep flowing
    #[arg(long, group = "action")]
    pause: bool,
    /// Continue a paused snapshot
    #[arg(long, group = "action")]
    resume: bool,
    /// Give up the tables that are not copied yet
    #[arg(long, group = "action")]
    cancel: bool,
    /// Return as soon as the relay has the request
    #[arg(long)]
    no_wait: bool,
}

pub(super) fn run(args: Args) -> Outcome {
    let action = match args {
        Args { pause: true, .. } => SnapshotAction::Pause,
        Args { resume: true, .. } => SnapshotAction::Resume,
        Args { cancel: true, .. } => SnapshotAction::Cancel,
        _ => SnapshotAction::Copy(args.tables),
    };
    let waits = matches!(action, SnapshotAction::Copy(_)) && !args.no_wait;
    let (data_dir, command) = (
        args.cursor.data_dir()?,
        args.cursor.command(CursorAction::Snapshot(action)),
    );
    cursor_admin::print(&control::command(
        &data_dir,
        &Request::Cursor(command.clone()),
    )?)?;
    if waits && let Some(line) = wait(&data_dir, &command.subscription)? {
        _ = writeln!(io::stdout(), "{line}");
    }
    Ok(ExitCode::SUCCESS)
}

/// Waits until a sink's snapshot is done or paused, and says which.
pub(super) fn wait(data_dir: &Path, name: &str) -> Fallible<Option<String>> {
    let shown = Arc::new(Mutex::new(None::<SnapshotStatus>));
    let latest = Arc::clone(&shown);
    let bar = progress::is_enabled()
        .then(|| progress::show(move || Progress::of_snapshot("copying", lock(&latest).as_ref()?)));
    let mut reported = String::new();
    let (since, mut seen_at) = (Instant::now(), Instant::now());
    loop {
        let report = control::fetch_status(data_dir)?;
        let mut subscriptions = report.subscriptions.into_iter();
        let gone = || format!("subscription {name} was removed");
        let mut subscription = subscriptions.find(|it| it.name == name).ok_or_else(gone)?;
        // A Canal client may be the one who waits for this command.
        let Some(sink) = subscription.sink else {
            return Ok(None);
        };
        let is_stale = subscription.is_standby && since.elapsed() < LEADER_STATUS_AGE_MAX;
        let Some(snapshot) = subscription.snapshots.pop().filter(|_| !is_stale) else {
            if report.cluster.is_none() || seen_at.elapsed() > TAKEOVER_TIME_MAX {
                return Err("the snapshot was cancelled".into());
            }
            std::thread::sleep(POLL);
            continue;
        };
        seen_at = Instant::now();
        let line = match snapshot.state {
            SnapshotState::Done => {
                let (rows, tables) = (snapshot.counts.rows, snapshot.tables_done);
                format!(
                    "copied {} of {}",
                    units::counted(rows, "row"),
                    units::counted(tables, "table")
                )
            }
            SnapshotState::Paused => "the snapshot is paused; `--resume` continues it".into(),
            _ => {
                let is_stopped = sink.flow.state == crate::status::State::Stopped;
                let error =
                    (snapshot.error.clone()).or(sink.flow.last_error.filter(|it| !it.resolved));
                match error.map(|it| it.message) {
                    Some(cause) if is_stopped => {
                        return Err(format!("the sink has stopped: {cause}").into());
                    }
                    Some(cause) if cause != reported => {
                        tracing::warn!("{cause}; the relay keeps trying");
                        reported = cause;
                    }
                    _ => {}
                }
                *lock(&shown) = Some(snapshot);
                std::thread::sleep(POLL);
                continue;
            }
        };
        drop(bar);
        return Ok(Some(line));
    }
}
