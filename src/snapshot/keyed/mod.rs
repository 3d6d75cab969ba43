//! Copies a table that has a key, one chunk at a time, while its changes keep flowing.

mod reads;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use binlog::position::LogOffset;
use binlog::rows::Operation;
use cdc::change::Rows;
use cdc::snapshot::chunk::RowBuffer;
use cdc::snapshot::key::Key;
use cdc::snapshot::patch::{Cascades, ChunkPatch, KeyedChange};
use cdc::snapshot::{Chunk, ChunkMarks, CopyProgress, CopyStage, EntryBody, name_after};

use self::reads::{ChunkSize, KEYS_PER_QUERY};
use super::session::SessionContext;
use super::session::SourceSession;
use super::table::{SourceTable, has_later_rows};
use super::window::{LogWindow, Until, WatchedTables, WindowItem};
use super::worker::Context;
use super::{SnapshotResult, full_name};
use crate::feed::QueueHold;
use crate::runtime;

/// The most keys that may wait to be read again.
const PENDING_MAX: usize = 10_000;
/// The most bytes of rows that are taken from the log because SELECT cannot see them yet.
const INVISIBLE_LEN_MAX: usize = 32 << 20;
/// The pause after a round that has copied nothing, because its rows are busy or not yet visible.
const BUSY_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct KeyedCopy {
    table: SourceTable,
    progress: CopyProgress,
    size: ChunkSize,
    spare_buffers: Vec<RowBuffer>,
    /// Rounds alternate between pending keys and the key range, so that neither starves the other.
    has_read_pending: bool,
}

/// How a round has ended.
enum Outcome {
    Continue,
    /// The table is complete, or must be described again.
    Close,
}

/// The rows of one round, and the position from which the log must be replayed onto them.
struct Read {
    rows: Vec<RowBuffer>,
    from: LogOffset,
    /// The stage after this round.
    stage: CopyStage,
    /// The keys that were asked for.
    wanted: Vec<Key>,
    /// Those that have a change which is not visible yet.
    unsettled: Vec<Key>,
}

/// Replays the log onto the rows of one round.
struct Replay<'t> {
    table: &'t SourceTable,
    window: LogWindow,
    patch: ChunkPatch<'t>,
    cascades: Cascades,
    from: LogOffset,
    /// As before the round, except for `pending`.
    progress: CopyProgress,
    /// Reported at the end, since it may be of rows from before some DDL.
    error: Option<String>,
}

/// Notes a key that a partial image has given to a row. The consumer may lack its other columns,
/// and the key may lie in the range that is already read.
fn follow_key(progress: &mut CopyProgress, change: &KeyedChange<'_>) {
    if let (Some(old), Some(new)) = (&change.old_key, change.introduced_key())
        && !change.is_whole()
        && (progress.stage != CopyStage::Scanned || progress.pending.contains(old))
        && progress.pending.len() <= PENDING_MAX
    {
        progress.pending.insert(new.clone());
    }
}

impl KeyedCopy {
    pub(super) fn table_id(&self) -> u64 {
        self.table.id
    }

    /// Brings `progress` up to `to`, through any DDL. `None` if the table must start over.
    pub(super) async fn follow_keys(
        context: &Context,
        progress: Option<CopyProgress>,
        to: LogOffset,
    ) -> SnapshotResult<Option<CopyProgress>> {
        let Some(mut progress) = progress.filter(|it| context.has_log_from(it.followed_to)) else {
            return Ok(None);
        };
        let key_columns = progress.key_columns.clone();
        while progress.followed_to < to {
            let watched = WatchedTables::new(vec![progress.table.clone()])?;
            let mut window = LogWindow::open(context, &watched, progress.followed_to).await?;
            progress.followed_to = to;
            while let Some(item) = window.next(Until::Exactly(to)).await? {
                if let WindowItem::Ddl(ddl) = item {
                    progress.table = name_after(&context.source.schemas, ddl.at, progress.table);
                    (progress.followed_to, progress.visible_to) = (ddl.end, ddl.end);
                    break;
                }
                let rows = window.rows();
                if rows.operation == Operation::Update && rows.layout.table.name == progress.table {
                    for change in KeyedChange::all(rows, &key_columns) {
                        let Ok(change) = change else { return Ok(None) };
                        follow_key(&mut progress, &change);
                    }
                }
            }
        }
        Ok(Some(progress))
    }

    /// Continues from `progress` if the key is as it was, and otherwise begins the table.
    pub(super) async fn open(
        context: &mut Context,
        session: &mut SourceSession,
        table: SourceTable,
        progress: Option<CopyProgress>,
    ) -> SnapshotResult<Option<Self>> {
        let is_valid =
            |it: &CopyProgress| it.key_definition == table.key_definition && it.table == table.name;
        let progress = match progress.filter(is_valid) {
            Some(progress) => Some(progress),
            None => Self::begin(context, session, &table).await?,
        };
        Ok(progress.map(|progress| Self {
            table,
            progress,
            size: ChunkSize::default(),
            spare_buffers: Vec::new(),
            has_read_pending: false,
        }))
    }

    /// `None` if DDL has come in between.
    async fn begin(
        context: &mut Context,
        session: &mut SourceSession,
        table: &SourceTable,
    ) -> SnapshotResult<Option<CopyProgress>> {
        let high = session.high_watermark(context).await?;
        let mut window = LogWindow::open(context, &table.watched, table.described_at).await?;
        if window.finds_ddl(Until::AtLeast(high)).await? {
            return Ok(None);
        }
        let (spool, hold) = (context.job.queue.spool()?, context.hold());
        if window.finds_ddl(Until::Exactly(hold.at)).await? {
            return Ok(None);
        }
        let Some(planned) = context.plan.with_id(table.id) else {
            return Ok(None);
        };
        let progress = CopyProgress {
            table: table.name.clone(),
            key_columns: table.key_columns(),
            key_definition: table.key_definition.clone(),
            stage: match table.is_merge_table() {
                true => CopyStage::Scanned,
                false => CopyStage::Starting(hold.at),
            },
            pending: BTreeSet::new(),
            followed_to: hold.at,
            visible_to: LogOffset::default(),
        };
        let begin = EntryBody::BeginTable {
            table: table.name.clone(),
            replaces_rows: planned.reason.replaces_rows() || planned.has_begun,
            progress: Some(progress.clone()),
        };
        context.publish((hold, spool), vec![begin], None)?;
        Ok(Some(progress))
    }

    /// Does one round. `None` if the table is complete, or must be described again.
    pub(super) async fn copy_chunk(
        mut self,
        context: &mut Context,
        session: &mut SourceSession,
    ) -> SnapshotResult<Option<Self>> {
        let pending = self.progress.pending.len();
        if pending > PENDING_MAX {
            self.scan_again("more keys were changed with partial row images than it can track");
        }
        let reads_pending = match self.progress.stage {
            CopyStage::Starting(_) => false,
            CopyStage::Scanning(_) => {
                pending > KEYS_PER_QUERY || (pending > 0 && !self.has_read_pending)
            }
            CopyStage::Scanned => true,
        };
        self.has_read_pending = reads_pending;
        let started = Instant::now();
        let read = match self.progress.stage.clone() {
            _ if reads_pending => self.read_pending(context, session).await?,
            CopyStage::Scanning(after) => self.read_range(context, session, after).await?,
            _ => Read {
                rows: Vec::new(),
                from: session.low_watermark(context).await?,
                stage: CopyStage::Scanning(None),
                wanted: Vec::new(),
                unsettled: Vec::new(),
            },
        };
        if read.rows.iter().any(|it| self.table.learn_json_types(it)) {
            return Ok(Some(self));
        }
        let count = read.rows.iter().map(RowBuffer::count).sum();
        if !reads_pending && count > 0 {
            let len = read.rows.iter().map(RowBuffer::size).sum();
            (self.size).adapt(
                count,
                len,
                started.elapsed(),
                context.job.queue.delivery_time(),
            );
        }
        let outcome = Box::pin(self.patch_and_publish(context, session, &read)).await?;
        self.keep_buffers(read.rows);
        context.limit_rate(count).await;
        if reads_pending && pending > 0 && self.progress.pending.len() >= pending {
            let _waiting = context.waiting_for("busy rows to settle");
            runtime::sleep(BUSY_PAUSE).await;
        }
        Ok(matches!(outcome, Outcome::Continue).then_some(self))
    }

    /// The rows that the consumer has stay valid, so the table does not begin again.
    fn scan_again(&mut self, cause: &str) {
        let name = full_name(&self.table.name);
        tracing::warn!("the snapshot reads {name} again from its start, since {cause}");
        if !matches!(self.progress.stage, CopyStage::Starting(_)) {
            self.progress.stage = CopyStage::Scanning(None);
        }
        self.progress.pending.clear();
    }

    async fn patch_and_publish(
        &mut self,
        context: &mut Context,
        session: &mut SourceSession,
        read: &Read,
    ) -> SnapshotResult<Outcome> {
        let from = read.from.max(self.progress.visible_to);
        let invisible_to = match self.progress.stage {
            CopyStage::Starting(begin) if from >= begin => {
                self.progress.stage = read.stage.clone();
                return Ok(Outcome::Continue);
            }
            CopyStage::Starting(begin) => Some(begin),
            _ => None,
        };
        let is_last = read.stage == CopyStage::Scanned
            && !has_later_rows(context, session, self.table.id).await?;
        let high = session.high_watermark(context).await?;
        let start = from.min(self.progress.followed_to);
        let mut replay = Replay {
            table: &self.table,
            window: LogWindow::open(context, &self.table.watched, start).await?,
            patch: ChunkPatch::new(&self.table.layout, &read.rows),
            cascades: self.table.cascades.clone(),
            from,
            progress: self.progress.clone(),
            error: None,
        };
        (read.wanted.iter().chain(&read.unsettled)).try_for_each(|key| replay.patch.track(key))?;
        let hold = match replay.run(context, session, invisible_to, high).await? {
            Ok(hold) => hold,
            Err(Interruption::Ddl) => return Ok(Outcome::Close),
            Err(Interruption::EarlierDdl(end)) => {
                self.progress.visible_to = end;
                return Ok(Outcome::Continue);
            }
            Err(Interruption::TooManyInvisible) => {
                let _waiting = context.waiting_for("a large transaction to become visible");
                runtime::sleep(10 * BUSY_PAUSE).await;
                return Ok(Outcome::Continue);
            }
        };
        let Replay {
            mut patch,
            mut progress,
            cascades,
            ..
        } = replay;
        let followed = progress.pending.len();
        (read.unsettled.iter()).try_for_each(|key| patch.mark_uncertain(key))?;
        patch.apply_cascades(&cascades)?;
        if followed <= PENDING_MAX {
            patch.settle(&mut progress.pending)?;
            if progress.pending.len() > PENDING_MAX {
                self.size.limit(PENDING_MAX / 2);
                return Ok(Outcome::Continue);
            }
        }
        (progress.stage, progress.followed_to) = (read.stage.clone(), hold.at);
        if cascades.has_moved_keys {
            (progress.stage, progress.pending) = (CopyStage::Scanning(None), BTreeSet::new());
            let name = full_name(&self.table.name);
            tracing::warn!(
                "the snapshot reads {name} again from its start, since a foreign key has changed its keys"
            );
        }
        let is_complete = progress.stage == CopyStage::Scanned && progress.pending.is_empty();
        let Some(planned) = context.plan.with_id(self.table.id) else {
            return Ok(Outcome::Close);
        };
        let marks = ChunkMarks {
            starts_table: planned.row_count == 0,
            starts_snapshot: !context.plan.has_rows,
            ends_table: is_complete,
            ends_snapshot: is_complete && is_last,
        };
        let (mut spool, now) = (context.job.queue.spool()?, crate::status::now() as u32);
        let row_count =
            (self.table.layout).write_inserts(patch.rows(), now, &mut |it| spool.put(it))?;
        let mut bodies = vec![EntryBody::Rows(Chunk {
            table: self.table.name.clone(),
            row_count,
            events: spool.end_extent()?,
            marks: Some(marks),
            progress: Some(progress.clone()),
        })];
        bodies.extend(is_complete.then(|| EntryBody::EndTable {
            table: self.table.name.clone(),
            is_complete,
        }));
        context.publish((hold, spool), bodies, None)?;
        self.progress = progress;
        Ok(match is_complete {
            true => Outcome::Close,
            false => Outcome::Continue,
        })
    }
}

/// Why the rows of a round are discarded.
enum Interruption {
    /// DDL has changed the table since it was described.
    Ddl,
    /// The replay began before DDL that ends here.
    EarlierDdl(LogOffset),
    TooManyInvisible,
}

impl Replay<'_> {
    /// Replays up to the log's end, which is at or after `high`, and holds that.
    async fn run(
        &mut self,
        context: &mut Context,
        session: &mut SourceSession,
        invisible_to: Option<LogOffset>,
        high: LogOffset,
    ) -> SnapshotResult<Result<QueueHold, Interruption>> {
        if let Some(begin) = invisible_to
            && let Err(interruption) = self.collect_invisible(session, begin).await?
        {
            return Ok(Err(interruption));
        }
        if let Err(interruption) = self.replay(Until::AtLeast(high)).await? {
            return Ok(Err(interruption));
        }
        let hold = context.hold();
        if let Err(interruption) = self.replay(Until::Exactly(hold.at)).await? {
            return Ok(Err(interruption));
        }
        session.check_timeline(context, hold.at)?;
        self.error
            .take()
            .map_or(Ok(Ok(hold)), |cause| Err(cause.into()))
    }

    async fn replay(&mut self, until: Until) -> SnapshotResult<Result<(), Interruption>> {
        while let Some(item) = self.window.next(until).await? {
            if let Err(interruption) = self.take(item, LogOffset::default()) {
                return Ok(Err(interruption));
            }
        }
        Ok(Ok(()))
    }

    /// Tracks the rows that were inserted before `begin`, and that SELECT cannot see yet. Neither
    /// the key range nor the consumer's live changes would have them.
    async fn collect_invisible(
        &mut self,
        session: &mut SourceSession,
        begin: LogOffset,
    ) -> SnapshotResult<Result<(), Interruption>> {
        let (mut count, mut len, mut has_only_inserts) = (0, 0, true);
        loop {
            let item = self.window.next(Until::AtLeast(begin)).await?;
            let is_done = item.is_none();
            if let Some(WindowItem::Rows) = item {
                let rows = self.window.rows();
                (count, len) = (count + rows.count(), len + rows.logged().event_len);
                has_only_inserts &= rows.operation == Operation::Insert;
            }
            if let Some(Err(interruption)) = item.map(|it| self.take(it, begin)) {
                return Ok(Err(interruption));
            }
            if !is_done && count < KEYS_PER_QUERY && len < INVISIBLE_LEN_MAX {
                continue;
            }
            let tracked = Vec::from_iter(self.patch.existing().map(|(key, _)| key.clone()));
            for keys in tracked.chunks(KEYS_PER_QUERY) {
                let condition = self.table.order.any_of(keys);
                let visible = self.table.select_keys(session, &condition).await?;
                visible.iter().for_each(|key| self.patch.untrack(key));
            }
            self.patch.untrack_absent();
            let left = Vec::from_iter(self.patch.existing().map(|(_, len)| len));
            if left.len() > PENDING_MAX / 2 || left.iter().sum::<usize>() > INVISIBLE_LEN_MAX {
                return Ok(Err(Interruption::TooManyInvisible));
            }
            if is_done {
                // This spares each later round a bulk load that is the log's last transaction.
                if has_only_inserts && left.is_empty() {
                    self.progress.visible_to = begin;
                }
                return Ok(Ok(()));
            }
            (count, len) = (0, 0);
        }
    }

    /// Also tracks the keys that are introduced before `tracked_to`.
    fn take(&mut self, item: WindowItem, tracked_to: LogOffset) -> Result<(), Interruption> {
        match item {
            WindowItem::Ddl(ddl) if ddl.at >= self.table.described_at => {
                return Err(Interruption::Ddl);
            }
            WindowItem::Ddl(ddl) if ddl.is_own && ddl.end > self.from => {
                return Err(Interruption::EarlierDdl(ddl.end));
            }
            WindowItem::Ddl(_) => {}
            WindowItem::Rows => {
                let rows = self.window.rows();
                if rows.start.at >= self.from {
                    self.cascades.observe(rows);
                }
                let parts = (&mut self.patch, &mut self.progress);
                if let Err(cause) = replay_rows(rows, parts, self.from, tracked_to) {
                    self.error.get_or_insert(cause);
                }
            }
        }
        Ok(())
    }
}

fn replay_rows(
    rows: Rows<'_>,
    (patch, progress): (&mut ChunkPatch<'_>, &mut CopyProgress),
    from: LogOffset,
    tracked_to: LogOffset,
) -> Result<(), String> {
    let at = rows.start.at;
    let is_followed = at >= progress.followed_to && rows.operation == Operation::Update;
    if rows.layout.table.name != progress.table || (at < from && !is_followed) {
        return Ok(());
    }
    for change in KeyedChange::all(rows, &progress.key_columns.clone()) {
        let change = change?;
        if is_followed {
            follow_key(progress, &change);
        }
        if let Some(key) = change.introduced_key().filter(|_| at < tracked_to) {
            patch.track(key)?;
        }
        if at >= from {
            patch.apply(&change)?;
        }
    }
    Ok(())
}
