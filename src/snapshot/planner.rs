//! Starts a snapshot: chooses its tables and their order, and queues their definitions.

use std::collections::BTreeSet;
use std::sync::Arc;

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::filter::TableFilter;
use cdc::snapshot::chunk::key_columns;
use cdc::snapshot::{Deferral, EntryBody, SnapshotReason, SnapshotStart, parents_of};

use super::definitions::DefinitionReader;
use super::session::SessionContext;
use super::session::SourceSession;
use super::window::{LogWindow, Until, WatchedTables};
use super::worker::Context;
use super::{JobFilter, SnapshotConsumer, SnapshotResult};
use crate::feed::SnapshotRequest;

const SYSTEM_DATABASES: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];

/// False for the server's own databases.
pub(crate) fn is_copyable(name: &TableName) -> bool {
    !(SYSTEM_DATABASES.iter()).any(|it| it.eq_ignore_ascii_case(&name.database))
}

/// Says which tables, views and routines a request is for.
pub(super) struct Scope {
    filter: JobFilter,
    /// What an earlier snapshot has covered, if only the rest is wanted.
    covered: Option<JobFilter>,
    /// Empty for all.
    named: BTreeSet<TableName>,
}

impl Scope {
    /// For a name without a table, whether it may have something in that database.
    pub(super) fn has(&mut self, name: &TableName) -> SnapshotResult<bool> {
        let is_database = name.table.is_empty();
        let is_named = match is_database {
            true => self.named.iter().any(|it| it.database == name.database),
            false => self.named.contains(name),
        };
        let is_covered = match &mut self.covered {
            Some(covered) if !is_database => covered.passes(name)?,
            _ => false,
        };
        Ok(is_copyable(name)
            && (is_named || self.named.is_empty())
            && !is_covered
            && self.filter.passes(name)?)
    }
}

pub(super) async fn start(
    context: &mut Context,
    session: &mut Option<SourceSession>,
    request: SnapshotRequest,
) -> SnapshotResult<()> {
    let (reason, consumer, log) = (
        request.reason,
        context.job.consumer,
        Arc::clone(&context.source.log),
    );
    let (_, server) = context
        .wait_for_log("the source", || Ok(log.end().and(log.server())))
        .await?;
    let mut start = SnapshotStart {
        reason,
        tables: Vec::new(),
        rules: context.job.covered_rules.clone(),
        server_collation: server
            .variables
            .get("collation_server")
            .cloned()
            .unwrap_or_default(),
    };
    let mut scope = Scope {
        filter: JobFilter::new(&context.job.filters, consumer),
        covered: None,
        named: request.tables.iter().cloned().collect(),
    };
    if reason == SnapshotReason::Added {
        let Some(earlier) = context.plan.rules.clone().filter(|_| start.rules.is_some()) else {
            let place = (context.hold(), context.job.queue.spool()?);
            return context.publish(place, vec![EntryBody::Start(start)], None);
        };
        let earlier = TableFilter::compile(&[earlier]).map_err(|it| it.to_string())?;
        scope.covered = Some(JobFilter::new(&[Arc::new(earlier)], consumer));
    }
    let session = SourceSession::reuse(context, session).await?;
    let mut definitions = DefinitionReader::new(reason, consumer == SnapshotConsumer::Mirror);
    // The tables and their definitions must be those of the entry's position.
    loop {
        let at = session.sync_point(context).await?;
        start.tables = tables(context, &mut scope, reason, at).await?;
        let mut bodies = vec![EntryBody::Start(start.clone())];
        let read = match (consumer, reason) {
            (SnapshotConsumer::Rows, _)
            | (
                SnapshotConsumer::Schemas | SnapshotConsumer::PostgresMirror,
                SnapshotReason::Requested,
            ) => Ok(Vec::new()),
            _ => {
                definitions
                    .read(context, session, &mut scope, &start.tables, at)
                    .await
            }
        };
        let high = session.high_watermark(context).await?;
        let mut window = LogWindow::open(context, &WatchedTables::all_ddl(context), at).await?;
        if window.finds_ddl(Until::AtLeast(high)).await? {
            continue;
        }
        bodies.extend(read?.into_iter().map(EntryBody::Define));
        let (spool, hold) = (context.job.queue.spool()?, context.hold());
        if !window.finds_ddl(Until::Exactly(hold.at)).await? {
            session.check_timeline(context, hold.at)?;
            definitions.log_warnings(&context.job.label);
            if reason.is_full() && start.tables.is_empty() {
                let cause = "no table passes the filter, or the account lacks SELECT on them";
                tracing::warn!(
                    "snapshot {}: there is nothing to copy, since {cause}",
                    context.job.label
                );
            }
            return context.publish((hold, spool), bodies, Some(&request));
        }
    }
}

/// The tables in `scope`, each after those that its foreign keys refer to.
async fn tables(
    context: &Context,
    scope: &mut Scope,
    reason: SnapshotReason,
    at: LogOffset,
) -> SnapshotResult<Vec<(TableName, Deferral)>> {
    let (schemas, mut unvisited) = (&context.source.schemas, BTreeSet::new());
    for name in schemas.names_at(at) {
        if scope.has(&name)? {
            let is_known = || schemas.describe(at, &name).is_ok() || !schemas.is_wanted(&name);
            context
                .wait_for_log("a table's schema", || Ok(is_known().then_some(())))
                .await?;
            unvisited.insert(name);
        }
    }
    let (mut ordered, mut path) = (Vec::new(), Vec::new());
    while let Some(name) = path.pop().or_else(|| unvisited.pop_first()) {
        // Copying it reports why it has no schema.
        let schema = schemas.describe(at, &name).unwrap_or_default();
        let parents = parents_of(schemas, at, &schema);
        if let Some(parent) = parents.iter().find_map(|(it, _)| unvisited.take(it)) {
            path.extend([name, parent]);
            continue;
        }
        let key = key_columns(&schema, &context.job.rules, &schemas.future_of(at, &name));
        let deferral = match reason {
            SnapshotReason::Requested => Deferral::None,
            _ if key.is_empty() => Deferral::NoKey,
            _ if parents.is_empty() => Deferral::None,
            _ => Deferral::ForeignKey,
        };
        ordered.push((name, deferral));
    }
    Ok(ordered)
}
