//! `binrelay tail`: prints the change stream of binlog files, a relay's log or a live server.

mod args;
pub(super) mod bounds;
mod file_progress;
mod files;
mod follow;
mod live;
mod output;
mod printer;
mod snapshot;
mod stored;
mod summary;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use cdc::change::StreamConfig;
use cdc::change::rules::{ChangeRules, ConsumerNeeds};
use cdc::filter::{Matcher, TableFilter};
use cdc::schema::SchemaHistory;

pub(super) use self::args::{Args, Input};
pub(super) use self::bounds::End;
pub(super) use self::live::{position_of, reach};
#[cfg(feature = "sql")]
pub(super) use self::output::WriteError;
pub(super) use self::output::{ChangeOutput, Fallible};
pub(super) use self::stored::StoredLog;
use super::Outcome;
use crate::feed::StartPosition;

/// How soon a signal, or a change in a relay's log, is noticed.
pub(super) const POLL: Duration = Duration::from_millis(50);

/// What to print of an input, and where.
pub(super) struct Job {
    pub selection: Selection,
    pub start: Option<StartPosition>,
    /// Whether it starts at the input's end because no start was given.
    pub has_default_start: bool,
    /// Whether it prints the existing rows first.
    pub has_snapshot: bool,
    pub end: End,
    pub follows: bool,
    pub shows_progress: bool,
    pub printer: Box<dyn ChangeOutput>,
}

pub(super) struct Selection {
    /// A table must pass each.
    pub filters: Vec<Arc<TableFilter>>,
    pub rules: Arc<ChangeRules>,
    pub needs: ConsumerNeeds,
}

impl Selection {
    /// Without a history, the stream keeps its own.
    fn setup(&self, history: Option<SchemaHistory>) -> StreamConfig {
        let matcher = |filter| (Matcher::new(Arc::clone(filter)), 0);
        StreamConfig {
            tables: self.filters.iter().map(matcher).collect(),
            rules: Arc::clone(&self.rules),
            needs: self.needs,
            advances_schemas: history.is_none(),
            schemas: history.unwrap_or_default(),
        }
    }
}

pub(super) fn run(args: Args) -> Outcome {
    let (input, job) = args.resolve()?;
    run_job(input, job).map_err(|error| with_flag(error.to_string()).into())
}

pub(super) fn run_job(input: Input, mut job: Job) -> Outcome {
    let outcome = match input {
        Input::Files(paths) => files::print(&paths, &mut job),
        Input::Stored(log, ranges) => log.print(ranges, &mut job),
        Input::Server(source) => live::print(*source, &mut job),
    };
    output::ignore_lost_reader(job.printer.finish(outcome))?;
    Ok(ExitCode::SUCCESS)
}

/// An error about a limit names only the relay's key.
fn with_flag(message: String) -> String {
    let mut keys = ["json_depth", "decompressed_size"].into_iter();
    match keys.find(|key| message.contains(&format!("`{key}` in [limits]"))) {
        Some(key) => format!(
            "{message}\nfor tail, raise it with --{}",
            key.replace('_', "-")
        ),
        None => message,
    }
}
