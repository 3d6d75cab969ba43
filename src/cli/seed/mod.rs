//! `binrelay seed`: makes a mirror with a temporary relay, and leaves it as a replica's starting point.

mod target;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cdc::change::Checkpoint;
use cdc::change::rules::ChangeRules;
use cdc::filter::{ConsumerKind, Matcher, TableFilter};
use sinks::settings::SinkSettings;

use self::target::{POSITION_DATABASE, Target};
use super::progress::{self, Progress};
use super::run::stop_requests;
use super::tail::{Fallible, StoredLog, position_of};
use super::{Outcome, units};
use crate::feed::StartPosition;
use crate::relay::Relay;
use crate::relay::settings::{Listen, Settings, SubscriptionSettings};
use crate::status::{SnapshotState, State, SubscriptionStatus};
use crate::{config, runtime, source};

const POLL: Duration = Duration::from_millis(100);
/// It gives up on an error that has lasted this long, and on XA transactions that stay prepared.
const OBSTACLE_TIME_MAX: Duration = Duration::from_secs(30);
const TIME_TO_READ_POSITION: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(
    after_help = "It deletes that server's binlog, and prints the statement that starts replication."
)]
pub(super) struct Args {
    /// The relay's configuration file
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    subscription: String,
    /// The empty server: mysql://user:password@host:3306
    url: String,
}

pub(super) fn run(args: Args) -> Outcome {
    let (settings, name) = (config::load(&args.config)?, &args.subscription);
    let subscription = settings.subscription(name)?;
    if let Some(key) =
        (subscription.sink.as_ref().map(|_| "sink")).or(subscription.changes.first_stream_filter())
    {
        return Err(format!("subscription {name} has `{key}`, so no replica can follow it").into());
    }
    let (stop, directory) = (
        stop_requests()?,
        tempfile::Builder::new()
            .prefix("binrelay-seed-")
            .tempdir()?,
    );
    let (mut temporary, url) =
        temporary_settings(&settings, subscription, &args.url, directory.path())?;
    let source = &mut temporary.sources[0];
    let latest = runtime::block_on(source::verify_start(source))?
        .map_err(|it| format!("{}: {it}", source.url))?;
    source.start = position_of(&latest);
    let target = runtime::block_on(Target::check(url, &source.url))??;
    if let Some(key) = subscription
        .changes
        .columns
        .first_key()
        .filter(|_| !target.uses_gtids)
    {
        return Err(format!("subscription {name} has `{key}`, so its replicas need GTIDs; set gtid_mode=ON on the source").into());
    }
    let (checkpoint, rows) = copy(&temporary, &stop).map_err(|cause| {
        format!("{cause}\nThe server is not seeded. Drop its databases before you try again.")
    })?;
    runtime::block_on(target.set_position(&checkpoint))??;
    let filter = TableFilter::compile(std::slice::from_ref(&subscription.rules))?;
    if Matcher::new(Arc::new(filter)).passes(0, ConsumerKind::Replica, "mysql", "user")? {
        tracing::warn!(
            "accounts are not copied, so a statement that alters one stops the replica; create them there, or \
             exclude 'mysql\\..*' from the subscription"
        );
    }
    let listen = settings.sources[subscription.source]
        .listen
        .unwrap_or(settings.listen.mysql);
    let statement = target.change_source(listen, subscription, &checkpoint);
    let rows = units::counted(rows, "row");
    writeln!(
        io::stdout(),
        "-- Seeded from {rows} of the source, up to {checkpoint}. Run this on {}:\n{statement}",
        target.url
    )?;
    Ok(ExitCode::SUCCESS)
}

/// A relay in `directory` whose only subscription mirrors what `subscription` may see to `url`.
fn temporary_settings(
    settings: &Settings,
    subscription: &SubscriptionSettings,
    url: &str,
    directory: &Path,
) -> Fallible<(Settings, cdc::url::ServerUrl)> {
    let mut mirror = config::mirror(
        url,
        [("include", Vec::new()), ("exclude", Vec::new())],
        false,
    )?;
    let sink = match &mut mirror.sink {
        Some(SinkSettings::Sql(sink)) if sink.is_mirror => sink,
        _ => return Err("a replica is a MySQL or MariaDB server; give a mysql:// URL".into()),
    };
    sink.position_table.schema = Some(POSITION_DATABASE.into());
    let server = sink.url.server.clone();
    let mut source = settings.sources[subscription.source].for_temporary_log();
    source.lineages = StoredLog::lineages(&settings.data_dir, &source.name, &subscription.changes);
    (source.start, source.retain_size, source.retain_age) =
        (StartPosition::Latest, u64::MAX, Duration::MAX);
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let temporary = Settings {
        data_dir: directory.to_owned(),
        threads: Some(1),
        listen: Listen {
            mysql: any_port,
            canal: any_port,
            http: any_port,
            ..Listen::default()
        },
        limits: settings.limits.clone(),
        tls: None,
        cluster: None,
        sources: vec![source],
        subscriptions: vec![SubscriptionSettings {
            name: subscription.name.clone(),
            rules: subscription.rules.clone(),
            // A replica gets these rows unchanged too.
            changes: Arc::new(ChangeRules {
                include_credentials: true,
                ..ChangeRules::clone(&subscription.changes)
            }),
            reloadable_sink: None,
            ..mirror
        }],
    };
    Ok((temporary, server))
}

/// Returns the position at which the mirror has stopped, and how many rows were read.
fn copy(settings: &Settings, stop: &AtomicBool) -> Fallible<(Checkpoint, u64)> {
    let subscription = &settings.subscriptions[0];
    let sink = subscription.sink.as_ref().ok_or("there is no sink")?;
    let mut relay = Relay::start(settings, None)?;
    let status = wait(&relay, stop, |it| {
        it.snapshots
            .iter()
            .any(|it| it.state == SnapshotState::Done)
    })?;
    let (rows, since, mut has_warned) = (status.snapshots[0].counts.rows, Instant::now(), false);
    loop {
        let log = Arc::clone(&relay.relay_state().subscription_set().sources[0].log);
        drop(relay);
        let checkpoint = sinks::read_checkpoint(sink, &subscription.name, TIME_TO_READ_POSITION)?;
        let checkpoint = checkpoint.ok_or("the server has lost the position of its copy")?;
        let token = log
            .find_checkpoint(&checkpoint)?
            .filter(|it| crate::feed::is_boundary(*it));
        let place = token.and_then(|it| Some((log.file(it.at.file)?, it.at.offset)));
        // A mirror applies an XA transaction at its commit, and a replica needs its prepare.
        let prepared = place
            .map(|(file, offset)| log.seek_offset(&file, offset))
            .transpose()?;
        if prepared.is_some_and(|it| it.0.executed.prepared.is_empty()) && !checkpoint.is_copying {
            return Ok((checkpoint, rows));
        }
        if since.elapsed() > OBSTACLE_TIME_MAX {
            return Err(
                "the source always has a prepared XA transaction; end those that XA RECOVER lists"
                    .into(),
            );
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("waiting for a prepared XA transaction of the source to end");
        }
        drop(log);
        relay = Relay::start(settings, None)?;
        let started = Instant::now();
        wait(&relay, stop, |_| started.elapsed() > 5 * POLL)?;
    }
}

/// Waits for `is_done`, and fails if the mirror stops, keeps failing or differs from the source.
fn wait(
    relay: &Relay,
    stop: &AtomicBool,
    is_done: impl Fn(&SubscriptionStatus) -> bool,
) -> Fallible<SubscriptionStatus> {
    let (status, mut healthy_at) = (relay.status(), Instant::now());
    let _bar = progress::is_enabled().then(|| {
        progress::show(move || {
            Progress::of_snapshot(
                "copying",
                status.report().subscriptions.first()?.snapshots.first()?,
            )
        })
    });
    loop {
        let mut report = relay.status().report();
        let status = report
            .subscriptions
            .pop()
            .ok_or("the subscription has gone")?;
        if report.health.ok {
            healthy_at = Instant::now();
        }
        let has_drifted = status
            .sink
            .as_ref()
            .is_some_and(|it| !it.drifted_tables.is_empty());
        if status.flow.state == State::Stopped
            || has_drifted
            || relay.has_failed()
            || healthy_at.elapsed() > OBSTACLE_TIME_MAX
        {
            return Err(report.health.reasons.join("\n").into());
        }
        if stop.load(Ordering::Relaxed) {
            return Err("interrupted".into());
        }
        if is_done(&status) {
            return Ok(status);
        }
        std::thread::sleep(POLL);
    }
}
