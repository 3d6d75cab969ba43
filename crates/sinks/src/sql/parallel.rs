//! Writes the rows of a snapshot's chunk on several connections.
//!
//! They commit before the checkpoint does. After a crash in between, the next session writes the
//! chunk again, which is harmless because its rows are upserts.

use std::rc::Rc;
use std::time::{Duration, Instant};

use binlog::format::FormatDescription;
use binlog::rows::Operation;
use cdc::change::CopyState;
use futures_util::future::{join_all, try_join_all};
use tokio::sync::Mutex;

use super::apply::PendingRow;
use super::binding::TableBinding;
use super::settings::SqlDialect;
use super::target::{Target, TargetError};
use super::writer::{RowWriter, suits_copy};
use super::{SqlContext, events};
use crate::SinkError;

/// Each connection gets a multiple of this, which is a full statement.
const PART_ROWS: usize = 256;
/// Below the time after which the server closes an idle session.
const IDLE_TIME_MAX: Duration = Duration::from_secs(30);
/// Without gap locks, the connections seldom wait for each other.
const MYSQL_SESSION: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
/// A single failure may be a deadlock.
const FAILURES_MAX: u32 = 3;

/// The additional connections for the copy of one table.
#[derive(Default)]
pub(super) struct ParallelWriters {
    writers: Vec<RowWriter>,
    used_at: Option<Instant>,
    failures: u32,
}

impl ParallelWriters {
    /// The table of a chunk's `rows`, if they are worth splitting and may be written in any order.
    pub(super) fn table_of(
        &self,
        context: &SqlContext,
        rows: &[PendingRow],
    ) -> Option<Rc<TableBinding>> {
        let binding = &rows.iter().rfind(|it| it.binding.is_idempotent())?.binding;
        // A table without a key on the source also brings logged changes.
        let mut changes =
            (rows.iter().filter(|it| Rc::ptr_eq(&it.binding, binding))).flat_map(|it| &it.change);
        let is_splittable = changes.all(|it| it.operation == Operation::Insert)
            && binding.has_key
            && binding.is_key_unique
            && binding.is_transactional
            && !binding.dependencies.has_triggers;
        let is_worthwhile = rows.len() >= 2 * PART_ROWS && context.settings.snapshot_threads > 1;
        (is_splittable && is_worthwhile && self.failures < FAILURES_MAX).then(|| Rc::clone(binding))
    }

    /// Commits `rows`. If it returns false, the caller must write all of them on `main`.
    pub(super) async fn try_write(
        &mut self,
        main: &mut RowWriter,
        format: Option<&FormatDescription>,
        rows: &[&PendingRow],
    ) -> bool {
        // Its transaction may have locked some of them.
        if main.is_open {
            return false;
        }
        let context = Rc::clone(&main.context);
        let written = self.write(&context, main, format, rows).await;
        let drifts = self.writers.iter_mut().flat_map(|it| it.drifts.drain(..));
        main.drifts.extend(drifts);
        written.unwrap_or_else(|error| {
            (self.writers, self.used_at) = (Vec::new(), None);
            self.failures += 1;
            if self.failures == FAILURES_MAX {
                let table = &rows[0].binding.name;
                context.reporter.warn(&format!(
                    "the rest of {table} is copied on one connection, since the others fail: {error}"
                ));
            }
            false
        })
    }

    async fn write(
        &mut self,
        context: &Rc<SqlContext>,
        main: &mut RowWriter,
        format: Option<&FormatDescription>,
        rows: &[&PendingRow],
    ) -> Result<bool, SinkError> {
        let count = context.settings.snapshot_threads;
        let idle_since = self.used_at.replace(Instant::now());
        if idle_since.is_none_or(|it| it.elapsed() > IDLE_TIME_MAX) {
            self.writers.clear();
            self.writers = try_join_all((0..count).map(|it| connect(context, format, it))).await?;
        }
        let main = Mutex::new(&mut main.target);
        let parts = rows.chunks(rows.len().div_ceil(count).next_multiple_of(PART_ROWS));
        let writes = (self.writers.iter_mut().zip(parts)).map(|(it, part)| commit(it, part, &main));
        (join_all(writes).await.into_iter()).try_fold(true, |all, it| Ok(all && it?))
    }
}

/// Writes and commits one part without waiting for the others, which may be blocked by its locks.
async fn commit(
    writer: &mut RowWriter,
    part: &[&PendingRow],
    main: &Mutex<&mut Target>,
) -> Result<bool, SinkError> {
    let mut outcome = write_part(writer, part).await;
    // Fencing: check that the main session still holds the checkpoint's lock, now that the rows are
    // locked. A delayed COMMIT then cannot overwrite what a later session writes.
    if let Ok(true) = outcome
        && let Err(error) = main.lock().await.run("SELECT 1").await
    {
        outcome = Err(error.into());
    }
    let end = match outcome {
        Ok(true) => "COMMIT",
        _ => "ROLLBACK",
    };
    writer.is_open = false;
    let ended = writer.target.run(end).await;
    outcome.and_then(|it| Ok(ended.map(|()| it)?))
}

/// Events and COPY cost a mirror much less than upserts, but fail if it has any of the rows.
async fn write_part(writer: &mut RowWriter, part: &[&PendingRow]) -> Result<bool, SinkError> {
    let binding = &part[0].binding;
    let as_event = |row: &&'_ PendingRow| -> Option<_> { row.change.as_ref().ok()?.logged.clone() };
    if binding.copy_state == CopyState::Incomplete
        && !binding.refuses_events.get()
        && let Some(rows) = part.iter().map(as_event).collect::<Option<Vec<_>>>()
    {
        writer.begin().await?;
        match writer.insert_events(binding, &rows).await {
            Ok(()) => return Ok(true),
            Err(TargetError::Transient(cause)) => return Err(SinkError::Transient(cause)),
            Err(_) => writer.target.run("ROLLBACK; BEGIN").await?,
        }
    }
    let changes = Vec::from_iter(part.iter().flat_map(|it| &it.change));
    let values = || changes.iter().map(|it| it.values.iter());
    if binding.stale_keys.is_none() && changes.len() == part.len() && suits_copy(binding, values())
    {
        writer.begin().await?;
        match writer.copy(binding, values()).await {
            Ok(()) => return Ok(true),
            Err(TargetError::Transient(cause)) => return Err(SinkError::Transient(cause)),
            Err(_) => writer.target.run("ROLLBACK; BEGIN").await?,
        }
    }
    writer.try_in_transaction(part.iter().copied()).await
}

async fn connect(
    context: &Rc<SqlContext>,
    format: Option<&FormatDescription>,
    index: usize,
) -> Result<RowWriter, TargetError> {
    let mut target = Target::connect(&context.settings.url).await?;
    if context.epoch.is_some() && !target.lock(context.locks().writer(index)).await? {
        let cause = "an earlier session has not ended yet";
        return Err(TargetError::Transient(cause.into()));
    }
    if target.flavor == SqlDialect::MySql {
        target.run(MYSQL_SESSION).await?;
    }
    if let Some(description) = format.map(events::description) {
        (target.with_mysql(async |it| it.describe_events(&description).await)).await?;
    }
    Ok(RowWriter::new(target, context))
}
