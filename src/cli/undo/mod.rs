//! `binrelay undo`: prints the SQL that takes changes back. It reads its input as `tail` does.

mod hazards;
mod range;
mod reversed;
mod script;

use std::path::PathBuf;
use std::sync::Arc;

use cdc::change::rules::{ChangeRules, ConsumerNeeds, OnUnknownTable, Skip};
use cdc::filter::{TableFilter, TableRules};

use self::range::{GtidList, UndoRange};
use self::script::UndoScript;
use super::tail::{self, End, Fallible, Input, Job, Selection, StoredLog, bounds};
use super::{Outcome, progress};
use crate::config;
use crate::feed::StartPosition;

#[derive(clap::Args)]
#[command(
    after_help = "It runs nothing. Read the SQL and its warnings, and then give it to the mysql client."
)]
pub(super) struct Args {
    /// Binlog files, oldest first
    #[arg(
        value_name = "FILE",
        required_unless_present = "config",
        conflicts_with = "config"
    )]
    files: Vec<PathBuf>,
    /// Read the log of the relay with this configuration file
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The source, if the file has several
    #[arg(long, value_name = "NAME", requires = "config")]
    source: Option<String>,
    /// The first transaction: at binlog.000042:1234, at a time such as "15m ago", after a GTID set,
    /// or earliest
    #[arg(long, value_name = "WHERE", value_parser = bounds::parse, required_unless_present = "gtid")]
    from: Option<StartPosition>,
    /// Where to stop: before a position or a time, or after a GTID set [default: the end]
    #[arg(long, value_name = "WHERE", value_parser = bounds::parse)]
    until: Option<StartPosition>,
    /// Take back only these transactions
    #[arg(long, value_name = "SET")]
    gtid: Option<GtidList>,
    /// A regular expression for the whole of database.table, or several with commas between
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Like --include, for tables to exclude
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
}

pub(super) fn run(args: Args) -> Outcome {
    if args.from == Some(StartPosition::Latest) {
        return Err("--from needs a point in the past, such as \"15m ago\"".into());
    }
    let (input, start) = args.input()?;
    let from = args.from.filter(|it| *it != StartPosition::Earliest);
    let bounds = [End::new("--from", from)?, End::new("--until", args.until)?];
    let tables = TableRules {
        include: args.include,
        exclude: args.exclude,
        tables: Vec::new(),
    };
    let rules = ChangeRules {
        skip: vec![Skip::StatementText],
        include_credentials: true,
        // Rows outside the range need no names.
        on_unknown_table: OnUnknownTable::Number,
        ..ChangeRules::default()
    };
    let job = Job {
        selection: Selection {
            filters: vec![Arc::new(TableFilter::compile(&[tables])?)],
            rules: Arc::new(rules),
            needs: ConsumerNeeds::default(),
        },
        start,
        has_default_start: false,
        has_snapshot: false,
        // What follows the range is searched for changes to the same rows.
        end: End::new("--until", None)?,
        follows: false,
        shows_progress: progress::is_enabled(),
        printer: Box::new(UndoScript::new(UndoRange::new(bounds, args.gtid))?),
    };
    tail::run_job(input, job)
}

impl Args {
    /// What to read, and where to start in a relay's log.
    fn input(&self) -> Fallible<(Input, Option<StartPosition>)> {
        let Some(path) = &self.config else {
            return Ok((Input::Files(self.files.clone()), None));
        };
        let (data_dir, source, limits) = config::load_log_location(path, self.source.as_deref())?;
        limits.install();
        let log = StoredLog::open(&data_dir, &source)?.ok_or_else(|| {
            format!("source {source} has no log yet; give its binlog files instead")
        })?;
        let start = match (&self.from, &self.gtid) {
            (None, Some(gtids)) => log.last_file_start(|before| !gtids.overlaps(before)).ok_or(
                "--gtid names transactions from before the relay's log; give binlog files instead",
            )?,
            (from, _) => from.clone().unwrap_or(StartPosition::Earliest),
        };
        Ok((Input::Stored(log, None), Some(start)))
    }
}
