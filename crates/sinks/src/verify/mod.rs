//! Compares a sink's target with the source while both are being written, for `binrelay verify`.
//!
//! A snapshot of its own gives the source's rows and their changes. Once it has a table, and the sink
//! has passed that position, the target's table is read. Each row must then equal a state that the
//! source's had between that position and the end of the read.

mod comparison;
mod report;
mod spool;
mod tally;
pub(crate) mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::change::layout::{LayoutCache, TableLayout};
use cdc::change::rules::ConsumerNeeds;
use cdc::change::{Change, ChangeBody, Rows, SnapshotEvent};
use cdc::filter::TableFilter;
use cdc::schema::SchemaHistory;
use foldhash::{HashMap, HashSet};
use jiff::tz::TimeZone;

use self::comparison::{Comparison, Phase};
pub use self::report::{Difference, DifferenceKind, TargetReport};
use self::spool::RecordKind;
use self::value::ComparedRow;
use crate::SinkError;
use crate::database::drift::DriftDetector;
use crate::elasticsearch::Elasticsearch;
use crate::host::LocalFuture;
use crate::keyed::verify::KeyedTarget;
use crate::reporter::Reporter;
use crate::settings::SinkSettings;

/// What a comparison needs from the command. Its methods block.
pub trait VerifyHost {
    /// Returns once the sink has delivered everything before `at`.
    fn wait_for_sink(&self, at: LogOffset) -> Result<(), SinkError>;

    /// Where the source's binlog ends now.
    fn source_end(&self) -> Result<LogOffset, SinkError>;

    /// As `file:offset`.
    fn describe(&self, at: LogOffset) -> String;

    /// Called for each row that is read from the target. It applies the rate limit.
    fn count_target_row(&self);
}

/// Reads a target's rows, and converts the source's to what the sink would have written.
pub(crate) trait ComparedTarget {
    /// The table or index that gets a source table's rows. `None` if the sink skips them.
    fn target_of(&self, source: &TableName) -> Result<Option<String>, String>;

    /// Prepares for rows with this layout, and returns whether they have a key. The inner error says
    /// why they cannot be compared.
    fn bind<'a>(
        &'a mut self,
        change: &'a Change<'a>,
        layout: &'a TableLayout,
    ) -> LocalFuture<'a, Result<Result<bool, String>, SinkError>>;

    /// Calls `take` with the images of each row, whose layout must be bound. The error is as for `bind`.
    fn convert(
        &mut self,
        change: &Change<'_>,
        rows: Rows<'_>,
        take: &mut dyn FnMut(&[ComparedRow; 2]),
    ) -> Result<(), String>;

    /// The names of the cells of a bound target's rows.
    fn columns(&self, target: &str) -> Vec<String>;

    /// Calls `take` with each row of a bound target. The inner error is as for `bind`.
    fn scan<'a>(
        &'a mut self,
        target: &'a str,
        take: &'a mut dyn FnMut(&ComparedRow),
    ) -> LocalFuture<'a, Result<Result<(), String>, SinkError>>;
}

/// What is carried from one attempt to the next.
#[derive(Default)]
pub struct VerifyState {
    /// By target. A later attempt replaces a report that has an error.
    pub reports: BTreeMap<String, TargetReport>,
    /// The tables that DDL or a cascade has changed while they were compared.
    pub unfinished: BTreeSet<TableName>,
    suspects: HashMap<String, HashSet<u64>>,
    /// How many more differences are listed.
    pub listed_max: usize,
}

/// One attempt, on the changes of one snapshot.
pub struct Verifier<'a> {
    target: Box<dyn ComparedTarget>,
    host: &'a dyn VerifyHost,
    state: &'a mut VerifyState,
    detector: DriftDetector,
    file: Rc<File>,
    /// By target, and the target of each of their tables.
    comparisons: BTreeMap<String, Comparison>,
    targets: HashMap<TableName, String>,
    bound: LayoutCache<()>,
    has_started: bool,
    /// No comparison can finish before the stream is here.
    next_due: Option<LogOffset>,
}

impl VerifyState {
    /// It lists at most so many differences in all.
    pub fn new(listed_max: usize) -> Self {
        Self {
            listed_max,
            ..Self::default()
        }
    }
}

impl<'a> Verifier<'a> {
    pub const NEEDS: ConsumerNeeds = ConsumerNeeds {
        rows_only: true,
        whole_values: false,
        markers: false,
        no_markers: true,
        counts_transactions: false,
        keyless_changes: false,
        json_edits: true,
        is_mirror: false,
        shadow_tables: false,
        snapshot_events: true,
        parents_first: false,
    };

    /// The schemas are those of the stream whose changes it will take.
    pub fn new(
        (name, settings, zone): (&str, &SinkSettings, TimeZone),
        (schemas, filter): (SchemaHistory, Arc<TableFilter>),
        host: &'a dyn VerifyHost,
        state: &'a mut VerifyState,
    ) -> Result<Self, SinkError> {
        let reporter = Rc::new(Reporter::detached(name));
        let target: Box<dyn ComparedTarget> = match settings {
            #[cfg(feature = "sql")]
            SinkSettings::Sql(settings) => Box::new(crate::sql::compare::SqlTarget::new(
                settings, zone, reporter,
            )),
            SinkSettings::Elasticsearch(settings) => {
                let store = Elasticsearch::new(settings, zone, Rc::clone(&reporter));
                Box::new(KeyedTarget::new(store, &settings.keyed, reporter))
            }
            _ => {
                return Err(SinkError::Fatal(format!(
                    "subscription {name} has no SQL or Elasticsearch sink to verify"
                )));
            }
        };
        state.unfinished.clear();
        Ok(Self {
            target,
            host,
            state,
            detector: DriftDetector::new(schemas, &(filter, 0)),
            file: Rc::new(tempfile::tempfile().map_err(spool_error)?),
            comparisons: BTreeMap::new(),
            targets: HashMap::default(),
            bound: LayoutCache::default(),
            has_started: false,
            next_due: None,
        })
    }

    pub fn is_done(&self) -> bool {
        self.has_started && self.comparisons.is_empty()
    }

    pub fn take<'c>(
        &'c mut self,
        change: &'c Change<'c>,
    ) -> LocalFuture<'c, Result<(), SinkError>> {
        Box::pin(async move {
            match change.body {
                ChangeBody::Rows(rows) => self.take_rows(change, rows).await?,
                ChangeBody::Snapshot(event) => self.take_snapshot_event(change, event).await?,
                ChangeBody::Statement(statement) => {
                    let drifts = self
                        .detector
                        .of_statement(change, statement, self.targets.keys());
                    let altered = statement.tables.iter().map(|it| &it.name);
                    for name in drifts.iter().map(|it| &it.table).chain(altered) {
                        let cause =
                            format!("`{:.100}` ran while it was compared", statement.bare_sql());
                        self.try_again(name, cause);
                    }
                }
                ChangeBody::Begin | ChangeBody::Commit(_) => {}
            }
            Ok(())
        })
    }

    async fn take_snapshot_event(
        &mut self,
        change: &Change<'_>,
        event: SnapshotEvent<'_>,
    ) -> Result<(), SinkError> {
        match event {
            SnapshotEvent::Start(start) => {
                self.has_started = true;
                for (name, _) in &start.tables {
                    let Some(target) = self.target.target_of(name).map_err(SinkError::Fatal)?
                    else {
                        continue;
                    };
                    let new = || Comparison::new(target.clone(), &self.file);
                    let comparison = self.comparisons.entry(target.clone()).or_insert_with(new);
                    comparison.suspects = self
                        .state
                        .suspects
                        .remove(&target)
                        .or(comparison.suspects.take());
                    comparison.report.tables.push(name.clone());
                    comparison.unbegun.insert(name.clone());
                    comparison.unended.insert(name.clone());
                    self.targets.insert(name.clone(), target);
                }
            }
            SnapshotEvent::BeginTable(table) => {
                let name = &table.layout.table.name;
                match self.comparison_of(name).map(|it| it.unbegun.remove(name)) {
                    Some(true) => {
                        // The sink may still have to create or alter it.
                        self.host.wait_for_sink(change.token.at)?;
                        self.bind(change, table.layout).await?;
                    }
                    _ => self.try_again(
                        name,
                        "the order of its rows changed while it was compared".into(),
                    ),
                }
            }
            SnapshotEvent::EndTable(table) => {
                let name = &table.layout.table.name;
                let is_last =
                    |it: &mut Comparison| it.unended.remove(name) && it.unended.is_empty();
                if self.comparison_of(name).is_some_and(is_last) {
                    self.scan(&self.targets[name].clone(), change.token.at)
                        .await?;
                }
            }
            SnapshotEvent::Define(..) => {}
        }
        Ok(())
    }

    async fn take_rows(&mut self, change: &Change<'_>, rows: Rows<'_>) -> Result<(), SinkError> {
        for cascade in self.detector.of_rows(change, rows) {
            let child = &cascade.drift.table;
            if let Some(comparison) = self.comparison_of(child) {
                comparison.has_cascaded |= !comparison.unbegun.contains(child);
            }
        }
        let name = &rows.layout.table.name;
        // The snapshot includes the earlier changes.
        if self
            .comparison_of(name)
            .is_none_or(|it| it.unbegun.contains(name))
        {
            return Ok(());
        }
        if self.bound.get(rows.layout).is_none() {
            self.bind(change, rows.layout).await?;
        }
        let target = &self.targets[name];
        if let Some(comparison) = self.comparisons.get_mut(target)
            && let Err(cause) = (self.target).convert(change, rows, &mut |images| {
                comparison.add_change(rows.operation, images)
            })
        {
            self.give_up(&target.clone(), cause);
        }
        Ok(())
    }

    async fn bind(&mut self, change: &Change<'_>, layout: &TableLayout) -> Result<(), SinkError> {
        let name = &layout.table.name;
        match self.target.bind(change, layout).await? {
            Ok(has_key) => {
                self.bound.insert(layout, ());
                self.comparison_of(name)
                    .into_iter()
                    .for_each(|it| it.has_key = has_key);
            }
            Err(cause) => self.give_up(&self.targets[name].clone(), cause),
        }
        Ok(())
    }

    fn comparison_of(&mut self, name: &TableName) -> Option<&mut Comparison> {
        self.comparisons.get_mut(self.targets.get(name)?)
    }

    /// Reads the target, whose rows the comparison has up to `at`.
    async fn scan(&mut self, target: &str, at: LogOffset) -> Result<(), SinkError> {
        let (Some(comparison), host) = (self.comparisons.get_mut(target), self.host) else {
            return Ok(());
        };
        host.wait_for_sink(at)?;
        let mut take = |row: &ComparedRow| {
            host.count_target_row();
            comparison.add(RecordKind::Found, row);
        };
        if let Err(cause) = self.target.scan(target, &mut take).await? {
            self.give_up(target, cause);
            return Ok(());
        }
        let until = host.source_end()?;
        comparison.mark_scanned(until);
        self.next_due = self.next_due.or(Some(until));
        Ok(())
    }

    /// Whether [`Verifier::reach`] has anything to do.
    pub fn is_due(&self, at: LogOffset) -> bool {
        self.next_due.is_some_and(|due| due <= at)
    }

    /// Call it between transactions, once it has taken every change before `at`.
    pub fn reach(&mut self, at: LogOffset) -> LocalFuture<'_, Result<(), SinkError>> {
        Box::pin(async move {
            let is_due =
                |it: &&Comparison| matches!(it.phase, Phase::Scanned(until) if until <= at);
            let due = self
                .comparisons
                .values()
                .filter(is_due)
                .map(|it| it.report.target.clone());
            for target in Vec::from_iter(due) {
                self.evaluate(&target, at).await?;
            }
            let ends = self.comparisons.values().filter_map(|it| match it.phase {
                Phase::Scanned(until) => Some(until),
                Phase::Reading => None,
            });
            self.next_due = ends.min();
            Ok(())
        })
    }

    async fn evaluate(&mut self, target: &str, at: LogOffset) -> Result<(), SinkError> {
        let Some(mut comparison) = self.comparisons.remove(target) else {
            return Ok(());
        };
        let evaluated = comparison.evaluate(&self.target.columns(target), self.state.listed_max);
        if !evaluated.map_err(spool_error)? {
            self.comparisons.insert(target.to_owned(), comparison);
            return self.scan(target, at).await;
        }
        let mut report = comparison.report;
        report.position = self.host.describe(at);
        if comparison.has_cascaded && comparison.suspects.is_none() && report.difference_count() > 0
        {
            self.state.unfinished.extend(report.tables.iter().cloned());
            self.state
                .suspects
                .insert(target.to_owned(), comparison.found);
            report.error = Some("a foreign key cascaded to it while it was compared".into());
        } else {
            self.state.listed_max -= report.differences.len().min(self.state.listed_max);
        }
        self.state.reports.insert(target.to_owned(), report);
        Ok(())
    }

    /// Call it when the snapshot has no tables left. It may have lost some to DDL.
    pub fn end_snapshot(&mut self) {
        let unended = self
            .comparisons
            .values()
            .filter_map(|it| it.unended.first().cloned());
        for name in Vec::from_iter(unended) {
            self.try_again(
                &name,
                "it was renamed or dropped while it was compared".into(),
            );
        }
    }

    /// Leaves the table to the next attempt, unless its comparison is over.
    fn try_again(&mut self, name: &TableName, cause: String) {
        match self.targets.get(name).cloned() {
            Some(target) => {
                let tables = self
                    .comparisons
                    .get(&target)
                    .into_iter()
                    .flat_map(|it| &it.report.tables);
                self.state.unfinished.extend(tables.cloned());
                self.give_up(&target, cause);
            }
            // It may have got the rows of one that was not compared yet.
            None if !self.state.unfinished.is_empty() => {
                _ = self.state.unfinished.insert(name.clone())
            }
            None => {}
        }
    }

    fn give_up(&mut self, target: &str, cause: String) {
        if let Some(Comparison { report, .. }) = self.comparisons.remove(target) {
            let report = TargetReport {
                target: report.target,
                tables: report.tables,
                error: Some(cause),
                ..TargetReport::default()
            };
            self.state.reports.insert(target.to_owned(), report);
        }
    }
}

fn spool_error(error: std::io::Error) -> SinkError {
    SinkError::Fatal(format!(
        "cannot use a temporary file: {error}; point TMPDIR at a directory with room"
    ))
}
