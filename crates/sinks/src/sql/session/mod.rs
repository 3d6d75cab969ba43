//! Buffers changes for one connection, and applies them in complete transactions.

mod postgres_mirror;
mod route;
mod snapshot;

use std::mem;
use std::rc::Rc;
use std::time::{Duration, Instant};

use binlog::format::{FormatDescription, ServerVersion};
use binlog::rows::RowBlock;
use binlog::table::TableName;
use cdc::change::layout::LayoutCache;
use cdc::change::statement::{CanalEventType, StatementChange, StatementRole};
use cdc::change::{Change, ChangeBody, ResumeToken, Rows};
use foldhash::HashMap;

use super::apply::{Applier, PendingRow, TxnEnd};
use super::binding::{RowChange, TableBinding};
use super::drift::DriftTracker;
use super::events::LoggedEvent;
use super::own_rows::OwnRows;
use super::parallel::ParallelWriters;
use super::position::PositionRow;
use super::postgres::cascade::{RESUME_FOREIGN_KEYS, suspend_foreign_keys};
use super::postgres::mirror::PostgresMirror;
use super::settings::{QualifiedName, SqlDialect};
use super::table::TargetTable;
use super::target::{Target, TargetError};
use super::text::Sql;
use super::writer::RowWriter;
use super::{SqlContext, mirror, stale_keys};
use crate::SinkError;
use crate::database::dead_letters::DeadLetters;
use crate::database::mapping::{MappingPlan, PlanCache};

/// Above this size, buffered rows are applied before their transaction has ended.
const BUFFERED_LEN_MAX: usize = 16 << 20;
const WRITERS_MAX: usize = 4096;
/// The minimum interval between position writes that cover only filtered-out changes. If the target
/// is also the source, each such write triggers the next.
const IDLE_SAVE_PAUSE: Duration = Duration::from_secs(1);
/// Well below the timeout after which the server closes an idle session.
const PING_PAUSE: Duration = Duration::from_secs(10);

/// `None` for a table that the sink skips.
type TableRoute = Option<(Rc<MappingPlan>, Rc<TableBinding>)>;

/// One connection to the target, and the changes buffered for it.
pub(super) struct SqlSession {
    context: Rc<SqlContext>,
    applier: Applier,
    parallel: ParallelWriters,
    plans: PlanCache,
    routes: LayoutCache<TableRoute>,
    drifts: DriftTracker,
    postgres_mirror: Option<PostgresMirror>,
    /// For each target table, the first source table that wrote to it.
    writers: HashMap<QualifiedName, TableName>,
    /// The target's version, if it is a mirror whose account may run BINLOG statements.
    version_for_events: Option<ServerVersion>,
    /// The format description that the target's session was given.
    event_format: Option<FormatDescription>,
    rows: Vec<PendingRow>,
    txn_ends: Vec<TxnEnd>,
    /// The size of all buffered rows, and of those in the unfinished transaction.
    buffered_len: usize,
    open_len: usize,
    is_in_transaction: bool,
    /// Whether the target is the source itself.
    is_source: bool,
    /// The position in the target, once this session has written one.
    saved: Option<ResumeToken>,
    saved_at: Instant,
    /// A later position that has nothing to apply before it.
    unsaved: Option<ResumeToken>,
    pinged_at: Instant,
}

impl SqlSession {
    /// Connects, and returns the position at which to resume if the target has one.
    pub(super) async fn open(
        context: Rc<SqlContext>,
    ) -> Result<(Box<Self>, Option<ResumeToken>), SinkError> {
        let (settings, reporter) = (&context.settings, &context.reporter);
        let mut target = Target::connect(&settings.url).await?;
        let is_source = context.is_source(&mut target).await?;
        if is_source && settings.is_mirror {
            let cause = "the mirror's `url` is that of the source itself; give another server's";
            return Err(SinkError::Fatal(cause.into()));
        }
        let (positions, stored) = PositionRow::open(&mut target, &context).await?;
        let start = match stored {
            Some(stored) => {
                let start = context.cursor.resume_from(stored.clone()).await?;
                context.record_rewind(&stored, start);
                Some(start)
            }
            None => None,
        };
        let mut version_for_events = None;
        if settings.is_mirror {
            mirror::memory::mark_emptied(&mut target, &context).await?;
            version_for_events = target.version_for_events().await?;
        }
        let postgres_mirror = match settings.is_postgres_mirror {
            true => Some(PostgresMirror::open(&mut target, &context).await?),
            false => None,
        };
        let (policy, zone) = (
            &settings.database.on_refused_row,
            &context.converter.time_zone,
        );
        let mut session = Self {
            applier: Applier {
                writer: RowWriter::new(target, &context),
                positions,
                dead_letters: DeadLetters::new(policy.clone(), zone.clone(), Rc::clone(reporter)),
            },
            parallel: ParallelWriters::default(),
            plans: PlanCache::new(settings.database.clone(), Rc::clone(reporter)),
            routes: LayoutCache::default(),
            drifts: DriftTracker::new(Rc::clone(&context)),
            postgres_mirror,
            writers: HashMap::default(),
            version_for_events,
            event_format: None,
            rows: Vec::new(),
            txn_ends: Vec::new(),
            buffered_len: 0,
            open_len: 0,
            is_in_transaction: false,
            is_source,
            saved: None,
            saved_at: Instant::now(),
            unsaved: None,
            pinged_at: Instant::now(),
            context,
        };
        if let Some(format) = session.context.log.latest_format() {
            session.describe_events(&format).await?;
        }
        // Store it now. A batch could end exactly at the overridden position, and would then be
        // repeated.
        if let Some((token, true)) = start {
            session.applier.positions.clear_pending();
            session.save(token).await?;
            session.context.cursor.end_override().await;
        }
        if let Some((token, _)) = start {
            session.request_copies(token).await?;
        }
        Ok((Box::new(session), start.map(|(token, _)| token)))
    }

    /// Buffers a change, and returns its size in memory.
    pub(super) async fn take(&mut self, change: &Change<'_>) -> Result<usize, SinkError> {
        if change.token.snapshot_entry == 0 {
            self.applier.positions.has_gtids = change.transaction.gtid.is_some();
        }
        match change.body {
            ChangeBody::Begin => self.is_in_transaction = true,
            ChangeBody::Commit(_) => {
                if change.transaction.snapshot.is_some() {
                    Box::pin(self.write_copied_rows()).await?;
                }
                self.txn_ends.push((self.rows.len(), change.token));
                (self.is_in_transaction, self.open_len) = (false, 0);
            }
            ChangeBody::Rows(rows) => return self.take_rows(change, rows).await,
            ChangeBody::Statement(statement) => {
                Box::pin(self.take_statement(change, statement)).await?
            }
            ChangeBody::Snapshot(event) => {
                Box::pin(self.take_snapshot_event(change, event)).await?
            }
        }
        Ok(size_of::<TxnEnd>())
    }

    async fn take_rows(&mut self, change: &Change<'_>, rows: Rows<'_>) -> Result<usize, SinkError> {
        self.applier.positions.pending = None;
        let known = self.routes.get(rows.layout);
        let route = match known.filter(|it| {
            it.as_ref()
                .is_none_or(|it| it.1.copy_state == self.copy_state(rows))
        }) {
            Some(route) => route.clone(),
            None => Box::pin(self.find_route(change, rows)).await?,
        };
        let Some((plan, binding)) = route else {
            return Ok(0);
        };
        let event =
            (binding.events.is_some()).then(|| LoggedEvent::of(rows.logged(), change.event_info));
        // Non-transactional rows are never skipped, since every session must count them
        // identically.
        if rows.is_history() && event.is_none() && binding.is_transactional {
            return Ok(0);
        }
        let cascades = self.drifts.cascades_of(change, rows);
        if let Some(mirror) = &mut self.postgres_mirror {
            if mirror.may_miss_values(rows, &cascades) {
                let target = &mut self.applier.writer.target;
                Box::pin(mirror.check_rows(target, change, (rows, &cascades))).await?;
            }
        } else if !cascades.is_empty() {
            Box::pin((self.drifts).check_cascades(
                &mut self.applier.writer.target,
                change,
                cascades,
            ))
            .await?;
        }
        let mut block = RowBlock::default();
        let rows = plan.rows(change, rows, &mut block);
        if !binding.can_find(rows) {
            let (database, table) = (&plan.source.database, &plan.source.table);
            let cause = format!(
                "a change to {database}.{table} was logged without the columns that find its row \
                 in the target; set binlog_row_image=FULL on the source, or use the source's \
                 primary key as the key"
            );
            return Err(change.stop(cause).into());
        }
        let (time_zone, mut total_len) = (binding.time_zone(change.transaction), 0);
        if let Some(stale_keys) = &binding.stale_keys {
            for index in 0..rows.count() {
                let logged = event.as_ref().map(|it| it.row(rows.logged(), index));
                let row = binding.change(rows, index, &self.context.converter, logged);
                let kept = row.ok().and_then(|it| stale_keys::keep(&binding, &it));
                self.rows.extend(kept.map(|kept| PendingRow {
                    binding: Rc::clone(stale_keys),
                    change: Ok(kept),
                    info: (self.applier.dead_letters).info(change, rows, index, &plan.key),
                }));
            }
        }
        for index in 0..rows.count() {
            let logged = event.as_ref().map(|it| it.row(rows.logged(), index));
            let row = PendingRow {
                binding: Rc::clone(&binding),
                change: (binding.change(rows, index, &self.context.converter, logged)).map(|it| {
                    RowChange {
                        time_zone: time_zone.clone(),
                        ..it
                    }
                }),
                info: self
                    .applier
                    .dead_letters
                    .info(change, rows, index, &plan.key),
            };
            let len = row.size();
            self.rows.push(row);
            (self.buffered_len, self.open_len) = (self.buffered_len + len, self.open_len + len);
            total_len += len;
            if self.buffered_len >= BUFFERED_LEN_MAX {
                Box::pin(self.flush_buffered(change)).await?;
            }
        }
        Ok(total_len)
    }

    async fn flush_buffered(&mut self, change: &Change<'_>) -> Result<(), SinkError> {
        if change.transaction.snapshot.is_some() {
            self.write_copied_rows().await?;
        }
        self.commit_complete().await?;
        if self.buffered_len >= BUFFERED_LEN_MAX / 2 {
            (self.buffered_len, self.open_len) = (0, 0);
            self.applier.apply(&mem::take(&mut self.rows)).await?;
        }
        Ok(())
    }

    async fn take_statement(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
    ) -> Result<(), SinkError> {
        let context = Rc::clone(&self.context);
        if context.settings.is_mirror {
            let Some(ddl) = mirror::MirrorDdl::of(&context, change, statement)? else {
                return Ok(());
            };
            self.commit_complete().await?;
            if !self.rows.is_empty() || self.applier.writer.is_open {
                let cause = "DDL follows rows in one transaction, which a mirror cannot keep \
                             whole; run it on the target yourself, and match it with skip_ddl";
                return Err(change.stop(cause).into());
            }
            self.routes.clear();
            self.save_unsaved().await?;
            let _waiting = ddl.waiting(&context);
            ddl.apply(&mut self.applier, &context, change).await?;
            // After CREATE TABLE ... SELECT, the position moves with the rows.
            if !self.is_in_transaction {
                self.save(change.token).await?;
            }
            return ddl.drop_marker(&mut self.applier.writer.target).await;
        }
        if context.settings.is_postgres_mirror {
            return self.mirror_statement(change, statement).await;
        }
        if statement.event_type == CanalEventType::Truncate {
            if (context.settings).is_ignored(&statement.database, &statement.table) {
                return Ok(());
            }
            let named = statement.table_name();
            let stored = context.schemas.table_at(change.token.at, &named);
            let source = stored.as_ref().map_or(&named, |it| &it.name);
            let name = context.truncate_target(change, source)?;
            self.reject_loop(change, &name)?;
            self.commit_complete().await?;
            let _waiting = context.waiting_on(&name);
            // Use DELETE, which unlike TRUNCATE commits together with the position.
            if let Some(table) = self.applier.writer.target.describe(&name).await? {
                let own = OwnRows::of(&context, change, source, &table)?;
                (self.empty(table, &own).await).map_err(|it| {
                    it.into_blocked(change.stop(format_args!("cannot empty {name}")))
                })?;
            }
            return self.save(change.token).await;
        }
        let seen = (self.routes.values().flatten()).map(|(plan, _)| &plan.source);
        let drifts = self.drifts.detector.of_statement(change, statement, seen);
        if !drifts.is_empty() {
            self.commit_complete().await?;
            (self.drifts.check_statement(
                &mut self.applier.writer.target,
                change,
                statement,
                drifts,
            ))
            .await?;
        }
        if (context.settings).is_ignored(&statement.database, &statement.table) {
            return Ok(());
        }
        let is_drop =
            (statement.bare_sql().get(..4)).is_some_and(|it| it.eq_ignore_ascii_case("DROP"));
        if (statement.role == StatementRole::Table
            && statement.event_type != CanalEventType::Create)
            || (statement.role == StatementRole::Database && is_drop)
        {
            self.routes.clear();
            let cause = format!(
                "`{:.200}` is not applied to the target, nor its effect on rows",
                statement.bare_sql()
            );
            context.reporter.warn(&change.stop(cause).to_string());
        }
        Ok(())
    }

    /// Removes the `own` rows without cascading, since the source can truncate a parent only with checks
    /// off.
    async fn empty(&mut self, mut table: TargetTable, own: &OwnRows) -> Result<(), TargetError> {
        self.applier.writer.target.check_foreign_keys(false).await?;
        self.applier.writer.begin().await?;
        let target = &mut self.applier.writer.target;
        let name = target.flavor.quote_table(&table.name);
        table.children.retain(|key| key.table != table.name);
        let is_suspended = target.flavor == SqlDialect::Postgres
            && !own.are_marked()
            && suspend_foreign_keys(target, (&name, &table.children), true, |sql| {
                own.put_condition(sql)
            })
            .await?;
        let mut removal = Sql::new(target.flavor);
        own.put_removal(&mut removal);
        if !own.is_whole_table() {
            own.put_condition(&mut removal);
        }
        target.execute(&removal).await?;
        match is_suspended {
            true => target.run(RESUME_FOREIGN_KEYS).await,
            false => Ok(()),
        }
    }

    /// Commits everything that is buffered. `end` must be a transaction boundary.
    pub(super) async fn send(&mut self, end: ResumeToken) -> Result<(), SinkError> {
        if let Some(last) = self.txn_ends.last_mut() {
            last.1 = end;
            return self.commit_complete().await;
        }
        self.unsaved = Some(end).filter(|_| self.saved != Some(end));
        // Save when the file changes, since retention may remove the previous one once this is
        // confirmed.
        if self.saved.is_none_or(|saved| saved.at.file != end.at.file) || self.is_save_due() {
            self.save_unsaved().await?;
        }
        Ok(())
    }

    /// Commits the complete transactions, and keeps the rows of an unfinished one.
    pub(crate) async fn commit_complete(&mut self) -> Result<(), SinkError> {
        let txn_ends = mem::take(&mut self.txn_ends);
        let Some(&(count, end)) = txn_ends.last() else {
            return Ok(());
        };
        self.applier.commit(&self.rows[..count], &txn_ends).await?;
        self.rows.drain(..count);
        self.buffered_len = self.open_len;
        self.record_saved(end);
        if let Some(mirror) = &mut self.postgres_mirror
            && mirror
                .find_new_marks(&mut self.applier.writer.target)
                .await?
        {
            self.request_copies(end).await?;
        }
        Ok(())
    }

    async fn save(&mut self, token: ResumeToken) -> Result<(), SinkError> {
        self.applier.save(Some(token)).await?;
        self.record_saved(token);
        Ok(())
    }

    async fn save_unsaved(&mut self) -> Result<(), SinkError> {
        match self.unsaved {
            Some(token) => self.save(token).await,
            None => Ok(()),
        }
    }

    fn record_saved(&mut self, token: ResumeToken) {
        let now = Instant::now();
        (self.saved, self.unsaved, self.saved_at, self.pinged_at) = (Some(token), None, now, now);
    }

    fn is_save_due(&self) -> bool {
        self.unsaved.is_some()
            && !self.is_in_transaction
            && self.txn_ends.is_empty()
            && self.saved_at.elapsed() >= IDLE_SAVE_PAUSE
    }

    pub(crate) fn needs_maintenance(&self) -> bool {
        self.is_save_due() || self.pinged_at.elapsed() >= PING_PAUSE
    }

    pub(crate) async fn maintain(&mut self) -> Result<(), SinkError> {
        if self.is_save_due() {
            return self.save_unsaved().await;
        }
        self.pinged_at = Instant::now();
        Ok(self.applier.writer.target.run("SELECT 1").await?)
    }
}
