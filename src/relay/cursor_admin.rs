//! `seek`, `step`, `drop-cursor` and `clear-drift`, in a running relay or on the files of a stopped
//! one.

use std::error::Error;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use binlog::position::LogOffset;
use cdc::change::ResumeToken;
use cdc::diagnostic::abbreviate_list;
use serde::{Deserialize, Serialize};

use super::settings::{Settings, SubscriptionSettings};
use super::snapshot_admin::{self, SnapshotAction};
use super::supervisor::CommandOutput;
use crate::client::BinlogStatus;
use crate::feed::{
    Cursors, DriftMarks, PendingSeek, SINK_CURSOR, StartPosition, canal_cursor, precedes,
};
use crate::runtime;
use crate::server::ServedSubscription;
use crate::source::{LiveSettings, SourceProbe};
use crate::store::{DataDir, Log, LogWriter, StoreError};

/// The id that Canal's own clients use.
const USUAL_CLIENT: i16 = 1001;

type Outcome<T> = Result<T, Box<dyn Error>>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct CursorCommand {
    pub subscription: String,
    /// A Canal client's id.
    pub client: Option<i16>,
    pub action: CursorAction,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CursorAction {
    Seek(StartPosition),
    Step,
    DropCursor,
    /// Of these tables, or of all.
    ClearDrift(Vec<String>),
    Snapshot(SnapshotAction),
}

/// What the configuration says of a command's subscription.
pub(super) struct CommandScope {
    name: String,
    /// `None` if it has been removed, and only its cursors may be left.
    source: Option<usize>,
    has_sink: bool,
}

impl CommandScope {
    pub(super) fn of(settings: &Settings, command: &CursorCommand) -> Outcome<Self> {
        let (name, all) = (command.subscription.clone(), &settings.subscriptions);
        let found = all.iter().find(|it| it.name == name);
        if found.is_none() && !matches!(command.action, CursorAction::DropCursor) {
            let names = Vec::from_iter(all.iter().take(20).map(|it| it.name.as_str())).join(", ");
            return Err(
                format!("there is no subscription `{name}`; choose one of: {names}").into(),
            );
        }
        Ok(Self {
            name,
            source: found.map(|it| it.source),
            has_sink: found.is_some_and(|it: &SubscriptionSettings| it.sink.is_some()),
        })
    }

    /// The indexes of the sources that may have its cursors.
    pub(super) fn sources(&self, count: usize) -> Range<usize> {
        self.source.map_or(0..count, |index| index..index + 1)
    }

    /// Joins the output of all sources.
    pub(super) fn output(&self, lines: Vec<Vec<String>>) -> Outcome<CommandOutput> {
        let (lines, warnings) = (lines.concat(), Vec::new());
        match lines.is_empty() {
            true => Err(format!("subscription {} has no such cursor", self.name).into()),
            false => Ok(CommandOutput { lines, warnings }),
        }
    }
}

/// Runs a command on a stopped relay. It locks the data directory, so it fails if a relay is
/// running.
pub(crate) fn run_cursor_command_offline(
    settings: &Settings,
    command: &CursorCommand,
) -> Outcome<CommandOutput> {
    let (scope, path) = (CommandScope::of(settings, command)?, &settings.data_dir);
    if settings.cluster.is_some() && scope.source.is_some() {
        return Err(
            "a cluster's cursors are in ZooKeeper; run this where a relay is running".into(),
        );
    }
    let owner = (path.join("sources").metadata().map(|it| it.uid())).map_err(|error| {
        format!(
            "cannot use {}: {error}; run the relay first",
            path.display()
        )
    })?;
    if owner != rustix::process::geteuid().as_raw() {
        let cause = "belongs to another user, who could not read what this would write";
        return Err(format!("{} {cause}; run this as that user", path.display()).into());
    }
    settings.limits.install();
    let data_dir = DataDir::open(path)?;
    let run = |index: usize| {
        let source = &settings.sources[index];
        if let CursorAction::ClearDrift(tables) = &command.action {
            let directory = data_dir.subscription_directory(&source.name, &scope.name);
            return clear_drift(&DriftMarks::open(&directory)?, &scope.name, tables);
        }
        let log = Arc::clone(LogWriter::open(&data_dir.source_directory(&source.name))?.log());
        let configured = scope.source.map(|_| scope.name.as_str());
        let admin = CursorAdmin {
            command,
            scope: &scope,
            probe: Some(&SourceProbe::new(
                LiveSettings::new(source.clone()),
                Arc::clone(&log),
            )),
            log: &log,
            cursors: &Cursors::open(Arc::clone(&log), configured.as_slice())?,
            served: None,
        };
        admin.run(|| {})
    };
    let lines = scope.sources(settings.sources.len()).map(run);
    scope.output(lines.collect::<Outcome<_>>()?)
}

/// Clears nothing unless each of `tables` has a mark. Names ignore case, as in filters.
fn clear_drift(marks: &DriftMarks, subscription: &str, tables: &[String]) -> Outcome<Vec<String>> {
    let marked = Vec::from_iter(marks.list().into_iter().map(|it| it.table));
    if marked.is_empty() && tables.is_empty() {
        return Ok(vec![format!(
            "subscription {subscription} has no drift marks"
        )]);
    }
    let is_named = |table: &str, name: &String| match marked.contains(name) {
        true => table == name,
        false => table.to_lowercase() == name.to_lowercase(),
    };
    if let Some(unknown) = (tables.iter()).find(|name| !marked.iter().any(|it| is_named(it, name)))
    {
        let known = match marked.is_empty() {
            true => "it has none".to_owned(),
            false => format!("choose among {}", abbreviate_list(&marked)),
        };
        return Err(format!(
            "subscription {subscription} has no drift mark for {unknown}; {known}"
        )
        .into());
    }
    let cleared =
        marks.clear(|table| tables.is_empty() || tables.iter().any(|it| is_named(table, it)))?;
    let line = |table| format!("cleared the drift mark of {table} in subscription {subscription}");
    Ok(cleared.iter().map(line).collect())
}

/// A command, and the source that it applies to.
pub(super) struct CursorAdmin<'a> {
    pub command: &'a CursorCommand,
    pub scope: &'a CommandScope,
    /// `None` if the source must not be queried.
    pub probe: Option<&'a SourceProbe>,
    pub log: &'a Log,
    pub cursors: &'a Cursors,
    /// `None` in a stopped relay.
    pub served: Option<&'a ServedSubscription>,
}

impl CursorAdmin<'_> {
    /// Calls `stop_sink` before it moves a sink's cursor. What it reports is on disk.
    pub(super) fn run(&self, stop_sink: impl FnOnce()) -> Outcome<Vec<String>> {
        let name = &self.scope.name;
        if self.scope.has_sink && self.command.client.is_some() {
            return Err(
                format!("subscription {name} has a sink and no clients; omit --client").into(),
            );
        }
        match &self.command.action {
            CursorAction::Seek(start) => self.seek(start, stop_sink).map(|line| vec![line]),
            CursorAction::Step => self.step(stop_sink),
            CursorAction::DropCursor => self.drop_cursor(),
            CursorAction::ClearDrift(tables) => {
                let served = self.served.ok_or("the relay is not running")?;
                clear_drift(served.stored.drift(), name, tables)
            }
            CursorAction::Snapshot(action) => {
                let served = self.served.ok_or("the relay is not running")?;
                let existing = |cursor: &String| self.cursors.existing(name, cursor);
                let cursors = self.candidates().iter().filter_map(existing).collect();
                snapshot_admin::run(action, served, cursors, stop_sink)
            }
        }
    }

    /// The names of the cursors that the command could mean.
    fn candidates(&self) -> Vec<String> {
        let mut names = self.cursors.names(&self.scope.name);
        match self.command.client {
            _ if self.scope.has_sink => vec![SINK_CURSOR.to_owned()],
            Some(id) => vec![canal_cursor(id)],
            None => {
                // One that a former sink has left can only be dropped.
                if !matches!(self.command.action, CursorAction::DropCursor) {
                    names.remove(SINK_CURSOR);
                }
                names.into_iter().collect()
            }
        }
    }

    fn only(&self, mut names: Vec<String>) -> Outcome<Option<String>> {
        if names.len() <= 1 {
            return Ok(names.pop());
        }
        let (name, names) = (&self.scope.name, names.join(", "));
        Err(
            format!("subscription {name} has the cursors {names}; choose one with --client ID")
                .into(),
        )
    }

    fn position_text(&self, at: LogOffset) -> String {
        let file = self.log.file(at.file);
        file.map_or("a file that is gone".into(), |it| {
            format!("{}:{}", it.name, at.offset)
        })
    }

    fn seek(&self, start: &StartPosition, stop_sink: impl FnOnce()) -> Outcome<String> {
        let name = self.only(self.candidates())?;
        let is_guess = name.is_none();
        let name = name.unwrap_or_else(|| canal_cursor(USUAL_CLIENT));
        let (goal, is_asked) = self.resolve_seek(start)?;
        let found = goal.find(self.log).map_err(|error| match error {
            StoreError::Removed(missing) => format!(
                "the log does not have {missing}; seek to \"earliest\" or to a later \
                     point"
            )
            .into(),
            error => Box::<dyn Error>::from(error),
        })?;
        let cursor = self.cursors.cursor(&self.scope.name, &name);
        snapshot_admin::check_move(&cursor, None)?;
        stop_sink();
        if cursor.snapshots().is_active() {
            // Its entries are delivered, and must not come again.
            let reset = || cursor.snapshots().reset(None);
            match self.served {
                Some(served) => (served.source.snapshots).while_stopped(cursor.label(), reset)?,
                None => reset()?,
            }
        }
        let from = cursor.token().map(|token| self.position_text(token.at));
        cursor.seek(
            found.map(ResumeToken::before).ok_or(goal),
            self.scope.has_sink,
        );
        self.save()?;
        let cursor = format!("cursor {}/{name}", self.scope.name);
        let mut line = match (from, found.map(|at| self.position_text(at))) {
            (Some(from), Some(to)) => format!("moved {cursor} from {from} to {to}"),
            (None, Some(to)) => format!("set {cursor} to {to}"),
            (_, None) => format!("set {cursor} to {start}, which the log has not reached yet"),
        };
        let is_open_ended = matches!(start, StartPosition::Latest | StartPosition::Time(_));
        let is_at_end = found == self.log.end().map(|end| end.log_offset());
        if !is_asked && is_open_ended && is_at_end {
            line += ": the end of the log, since the source does not answer";
        }
        if is_guess {
            line += "; clients of the MySQL port have no cursor, and choose their own position";
        }
        Ok(line)
    }

    /// Also says whether the source has answered. Refuses a position that the source does not have.
    fn resolve_seek(&self, start: &StartPosition) -> Outcome<(PendingSeek, bool)> {
        let empty = "the log is empty; run the relay until it has reached its source";
        let end = self.log.end().ok_or(empty)?;
        let answer = match self.probe.filter(|_| *start != StartPosition::Earliest) {
            Some(probe) => runtime::block_on(probe.query())?.ok(),
            None => None,
        };
        let answer = answer.map(|state| (state.timeline, state.end.clone()));
        let is_asked = answer.is_some();
        let own = BinlogStatus {
            file: end.file.name.clone(),
            offset: end.offset,
            gtids: end.executed.gtids.clone(),
        };
        let (timeline, latest) = answer.unwrap_or((end.file.timeline, own));
        let whose = match is_asked {
            true => "the source",
            false => "the source does not answer, and the log",
        };
        match start {
            StartPosition::After(gtids) => {
                let mut known = end.executed.gtids;
                known.add_all(&latest.gtids);
                if !known.contains_all(gtids) {
                    return Err(format!(
                        "{whose} does not have all of those GTIDs; it has \
                             '{known}'"
                    )
                    .into());
                }
            }
            StartPosition::Position { file, offset }
            | StartPosition::AfterEvent { file, offset } => {
                if precedes(&latest.file, file) || (*file == latest.file && *offset > latest.offset)
                {
                    return Err(format!("{whose} ends at {}:{}", latest.file, latest.offset).into());
                }
                let stored = self.log.files();
                let stored = (stored.iter()).find(|it| it.timeline == timeline && it.name == *file);
                if let Some(len) = stored
                    .and_then(|it| it.sealed_len())
                    .filter(|len| len < offset)
                {
                    return Err(format!("{file} ends at {len}").into());
                }
            }
            StartPosition::Latest | StartPosition::Earliest | StartPosition::Time(_) => {}
        }
        let goal = PendingSeek {
            start: start.clone(),
            timeline,
            latest,
        };
        Ok((goal, is_asked))
    }

    fn step(&self, stop_sink: impl FnOnce()) -> Outcome<Vec<String>> {
        let owner = &self.scope.name;
        let unknown = "only a running relay knows where a subscription is stopped; start it";
        let served = self.served.ok_or(unknown)?;
        let stopped = || {
            let blocked_txn = |name: String| {
                let cursor = self.cursors.existing(owner, &name)?;
                Some((name, cursor.blocked_txn()?, cursor))
            };
            Vec::from_iter(self.candidates().into_iter().filter_map(blocked_txn))
        };
        if !stopped().is_empty() {
            // A sink that is retrying could pass the transaction meanwhile.
            stop_sink();
        }
        let over = |(start, end): (LogOffset, LogOffset)| {
            format!(
                "the transaction from {} to {}",
                self.position_text(start),
                end.offset
            )
        };
        let mut lines = Vec::new();
        for (name, blocked_txn, cursor) in stopped() {
            let extent = blocked_txn.extent(self.log)?;
            snapshot_admin::check_move(&cursor, Some(ResumeToken::before(extent.1)))?;
            cursor.seek(Ok(ResumeToken::before(extent.1)), self.scope.has_sink);
            lines.push(format!(
                "stepped cursor {owner}/{name} over {}",
                over(extent)
            ));
        }
        self.save()?;
        if let Some((blocked_txn, _)) = served
            .stored
            .blocked_txn()
            .filter(|_| self.command.client.is_none())
        {
            let extent = blocked_txn.extent(self.log)?;
            served.stored.skip_transaction(extent.0)?;
            lines.push(format!(
                "the MySQL port now empties {} for {owner}; on each replica, run STOP REPLICA; START REPLICA",
                over(extent)
            ));
        }
        if lines.is_empty() {
            return Err(format!(
                "subscription {owner} is not stopped at a transaction; a Canal client must first \
                 acknowledge all before it. See `binrelay status`, or use `binrelay seek`"
            )
            .into());
        }
        Ok(lines)
    }

    fn drop_cursor(&self) -> Outcome<Vec<String>> {
        let owner = &self.scope.name;
        if self.scope.has_sink {
            return Err(format!(
                "the sink of {owner} needs its cursor; move it with `binrelay seek`, or first \
                 remove the sink from the configuration"
            )
            .into());
        }
        let (known, mut names) = (self.cursors.names(owner), self.candidates());
        names.retain(|name| known.contains(name));
        if self.scope.source.is_some() {
            let leftover = names.iter().find(|name| *name == SINK_CURSOR).cloned();
            names = Vec::from_iter(leftover.map_or_else(|| self.only(names), |it| Ok(Some(it)))?);
        }
        let drop_one = |name: &String| {
            let remove_now = || self.cursors.remove(owner, name);
            let remove = || match self.served {
                Some(served) => {
                    (served.source.snapshots).while_stopped(&format!("{owner}/{name}"), remove_now)
                }
                None => remove_now(),
            };
            let id = name.split_once('-').and_then(|(_, id)| id.parse().ok());
            match self.served.zip(id) {
                Some((served, id)) => {
                    (served.canal.remove_client(id, remove)).ok_or_else(|| {
                        format!("Canal client {id} of {owner} is connected; stop it first")
                    })??
                }
                None => remove()?,
            }
            Ok(format!("dropped cursor {owner}/{name}"))
        };
        names.iter().map(drop_one).collect()
    }

    fn save(&self) -> Outcome<()> {
        self.cursors.save().map_err(|error| match self.served {
            Some(_) => format!("the cursor has moved, but is not saved yet: {error}").into(),
            None => error.into(),
        })
    }
}
