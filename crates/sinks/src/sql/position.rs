//! Reads and writes the sink's row in the target's position table.
//!
//! The row holds a [`Checkpoint`], so it survives the loss of the data directory and is valid for
//! another relay. Only the session that holds the row's lock may use it to resume, or write it.

use std::rc::Rc;

use cdc::change::Checkpoint;
use cdc::change::ResumeToken;
use cdc::epoch::Epoch;

use super::SqlContext;
use super::nontransactional::NontransactionalProgress;
use super::settings::{QualifiedName, SqlDialect, SqlSettings};
use super::target::{Target, TargetError, TextRow, cell};
use super::text::{Param, Sql};
use crate::SinkError;
use crate::host::SinkLog;

const COLUMNS: [&str; 6] = [
    "pending_ddl",
    "binlog_file",
    "binlog_offset",
    "events_done",
    "file_id",
    "gtids",
];

const PROGRESS_MARK: &str = "|rows:";
/// In `file_id`, these follow the id. The first precedes [`Checkpoint::snapshot_entry`].
const ENTRY_MARK: &str = "|snapshot:";
const COPYING_MARK: &str = "|copying";

/// A locked position row.
pub(super) struct PositionRow {
    name: QualifiedName,
    subscription: Param,
    log: Rc<dyn SinkLog>,
    /// Incremented at each commit, so that a second writer fails even if the lock did not exclude
    /// it. In a cluster, its high bits are the leader's [`Epoch`].
    revision: i64,
    /// The digest of the DDL that follows the position and may have run. See `mirror`.
    pub pending: Option<String>,
    /// The value of `pending` that is in the target.
    stored_pending: Option<String>,
    /// Tracks non-transactional rows after the position. It is stored in `pending`'s column.
    pub progress: NontransactionalProgress,
    /// How many of those rows this session has processed.
    pub rows_seen: usize,
    /// False while the source logs no GTIDs, since the executed set then identifies no position.
    pub has_gtids: bool,
}

impl PositionRow {
    /// Takes the lock, and creates the table and the row if they are missing.
    pub(super) async fn open(
        target: &mut Target,
        context: &SqlContext,
    ) -> Result<(Self, Option<Checkpoint>), SinkError> {
        let (name, subscription) = (&context.settings.position_table, &*context.name);
        if context.epoch.is_some() && target.describe(name).await?.is_some() {
            let row = read_row(target, name, &Param::text(subscription)).await?;
            let revision = row.and_then(|it| cell(&it, 6).parse().ok());
            check_epoch(context, revision.unwrap_or(0))?;
            (context.locks().end_holders(target).await).map_err(|error| {
                error.into_blocked(
                    "cannot end the last leader's sessions; give every relay the same account",
                )
            })?;
        }
        if !target.lock(context.locks().main()).await? {
            return Err(SinkError::Blocked(format!(
                "another session is writing as `{subscription}` in {name}: an earlier one that \
                 has not ended yet, or another relay's; unless the two relays are meant to share \
                 this position, give one a different `position_table`"
            )));
        }
        let mut positions = Self {
            name: name.clone(),
            subscription: Param::text(subscription),
            log: Rc::clone(&context.log),
            revision: 0,
            pending: None,
            stored_pending: None,
            progress: NontransactionalProgress::default(),
            rows_seen: 0,
            has_gtids: true,
        };
        let row = positions.read_or_create(target).await.map_err(|error| {
            error.into_blocked(format_args!(
                "cannot keep the position in {name}; grant privileges on it, or choose another \
                 `position_table`"
            ))
        })?;
        positions.revision = (cell(&row, 6).parse()).map_err(|_| damaged(name, subscription))?;
        if let Some(epoch) = context.epoch {
            check_epoch(context, positions.revision)?;
            positions.enter_epoch(target, epoch).await?;
        }
        let (ddl, progress) = cell(&row, 0)
            .split_once(PROGRESS_MARK)
            .unwrap_or((cell(&row, 0), "0"));
        positions.pending = (!ddl.is_empty()).then(|| ddl.to_owned());
        positions.stored_pending = positions.pending.clone();
        positions.progress = progress.parse().map_err(|_| damaged(name, subscription))?;
        let stored = checkpoint_in(&row, name, subscription)?;
        positions.has_gtids = stored.as_ref().is_none_or(|it| !it.gtids.is_empty());
        Ok((positions, stored))
    }

    /// From now on, the conditional UPDATE of an earlier leader matches nothing.
    async fn enter_epoch(&mut self, target: &mut Target, epoch: Epoch) -> Result<(), TargetError> {
        self.revision = self.revision.max(epoch.first_count() as i64);
        let (revision, mut sql) = (Param::Int(self.revision), Sql::new(target.flavor));
        sql.put("UPDATE ")
            .put(&target.flavor.quote_table(&self.name))
            .put(" SET revision=")
            .bind(&revision);
        sql.put(" WHERE subscription=").bind(&self.subscription);
        target.execute(&sql).await.map(drop)
    }

    async fn read_or_create(&self, target: &mut Target) -> Result<TextRow, TargetError> {
        match target
            .describe(&self.name)
            .await?
            .map(|it| it.nontransactional_engine)
        {
            None => create_table(target, &self.name).await?,
            Some(Some(engine)) => {
                return Err(TargetError::Other(0, format!("{engine} cannot roll back")));
            }
            Some(None) => {}
        }
        let table = target.flavor.quote_table(&self.name);
        if let Some(row) = read_row(target, &self.name, &self.subscription).await? {
            return Ok(row);
        }
        let mut insert = Sql::new(target.flavor);
        insert
            .put("INSERT INTO ")
            .put(&table)
            .put(" (subscription,revision) VALUES (");
        target
            .execute(insert.bind(&self.subscription).put(",0)"))
            .await?;
        let row = read_row(target, &self.name, &self.subscription).await?;
        Ok(row.unwrap_or_default())
    }

    /// Writes `pending` in the open transaction, and the position too unless `token` is `None`.
    /// Call [`Self::committed`] after the commit.
    pub(super) async fn write(
        &self,
        target: &mut Target,
        token: Option<ResumeToken>,
    ) -> Result<(), SinkError> {
        let progress = token.map_or(self.progress, |_| self.progress_beyond_seen());
        self.write_row(target, pending_marker(&self.pending, progress), token)
            .await
    }

    /// Commits only `progress`. The DDL of a CREATE TABLE ... SELECT stays pending.
    pub(crate) async fn write_progress(&mut self, target: &mut Target) -> Result<(), SinkError> {
        self.write_row(
            target,
            pending_marker(&self.stored_pending, self.progress),
            None,
        )
        .await?;
        self.revision += 1;
        Ok(())
    }

    /// Call it when an operator has chosen a new position.
    pub(crate) fn clear_pending(&mut self) {
        (self.pending, self.progress) = (None, NontransactionalProgress::default());
    }

    fn progress_beyond_seen(&self) -> NontransactionalProgress {
        NontransactionalProgress {
            done: self.progress.done.saturating_sub(self.rows_seen),
            ..self.progress
        }
    }

    async fn write_row(
        &self,
        target: &mut Target,
        pending_marker: Param,
        token: Option<ResumeToken>,
    ) -> Result<(), SinkError> {
        let mut values = vec![pending_marker];
        if let Some(token) = token {
            let mut it = self.log.checkpoint(token, self.has_gtids).await?;
            if it.snapshot_entry != 0 {
                it.file_id += &format!("{ENTRY_MARK}{}", it.snapshot_entry);
            }
            it.file_id.extend(it.is_copying.then_some(COPYING_MARK));
            values.extend([
                Param::text(it.file),
                Param::UInt(it.offset),
                Param::UInt(it.event),
            ]);
            values.extend([Param::text(it.file_id), Param::text(it.gtids.to_string())]);
        }
        let (revision, name) = (Param::Int(self.revision), &self.name);
        let mut sql = Sql::new(target.flavor);
        sql.put("UPDATE ")
            .put(&target.flavor.quote_table(name))
            .put(" SET revision=revision+1");
        for (column, value) in COLUMNS.iter().zip(&values) {
            sql.put(",").put(column).put("=").bind(value);
        }
        sql.put(" WHERE subscription=").bind(&self.subscription);
        let count = target
            .execute(sql.put(" AND revision=").bind(&revision))
            .await;
        match count
            .map_err(|it| it.into_blocked(format_args!("cannot write the position in {name}")))?
        {
            1 => Ok(()),
            _ => Err(SinkError::Transient(format!(
                "someone else has changed the position in {name}"
            ))),
        }
    }

    pub(super) fn committed(&mut self, has_moved: bool) {
        self.revision += 1;
        self.stored_pending.clone_from(&self.pending);
        if has_moved {
            (self.progress, self.rows_seen) = (self.progress_beyond_seen(), 0);
        }
    }
}

fn check_epoch(context: &SqlContext, revision: i64) -> Result<(), SinkError> {
    let (stored, name) = (
        Epoch::of_count(revision as u64),
        &context.settings.position_table,
    );
    match context.epoch.filter(|own| *own < stored) {
        None => Ok(()),
        Some(own) => Err(SinkError::Transient(format!(
            "a later leader has written the position in {name}: its epoch is {stored}, and ours \
             {own}; if it is of another cluster, give one a different `position_table`"
        ))),
    }
}

/// Encodes what may have been applied after the position.
fn pending_marker(ddl: &Option<String>, progress: NontransactionalProgress) -> Param {
    match (
        ddl.as_deref(),
        progress == NontransactionalProgress::default(),
    ) {
        (ddl, true) => ddl.map_or(Param::Null, Param::text),
        (ddl, false) => Param::text(format!(
            "{}{PROGRESS_MARK}{progress}",
            ddl.unwrap_or_default()
        )),
    }
}

async fn create_table(target: &mut Target, name: &QualifiedName) -> Result<(), TargetError> {
    let (flavor, mut options, mut long_text) = (target.flavor, "", "TEXT");
    if flavor == SqlDialect::MySql {
        (options, long_text) = (
            " ENGINE=InnoDB CHARSET=utf8mb4 COLLATE=utf8mb4_bin",
            "LONGTEXT",
        );
        let database = flavor.quote(name.schema.as_deref().unwrap_or_default());
        // Ignore a refusal, since an account may own a database without the privilege to create
        // one.
        let created = target
            .run(&format!("CREATE DATABASE IF NOT EXISTS {database}"))
            .await;
        if let Err(transient @ TargetError::Transient(_)) = created {
            return Err(transient);
        }
    }
    let table = flavor.quote_table(name);
    let text = format!(
        "CREATE TABLE IF NOT EXISTS {table} (subscription VARCHAR(64) PRIMARY KEY, \
         binlog_file TEXT, binlog_offset BIGINT, events_done BIGINT, file_id TEXT, \
         gtids {long_text}, pending_ddl TEXT, revision BIGINT NOT NULL){options}"
    );
    target.run(&text).await
}

/// Reads the subscription's position without taking the lock or creating anything.
pub(crate) async fn read_checkpoint(
    settings: &SqlSettings,
    subscription: &str,
) -> Result<Option<Checkpoint>, SinkError> {
    let (mut target, name) = (
        Target::connect(&settings.url).await?,
        &settings.position_table,
    );
    if target.describe(name).await?.is_none() {
        return Ok(None);
    }
    match read_row(&mut target, name, &Param::text(subscription)).await? {
        Some(row) => checkpoint_in(&row, name, subscription),
        None => Ok(None),
    }
}

/// Returns [`COLUMNS`] followed by the revision.
async fn read_row(
    target: &mut Target,
    name: &QualifiedName,
    subscription: &Param,
) -> Result<Option<TextRow>, TargetError> {
    let suffix = match target.flavor {
        SqlDialect::Postgres => "::text",
        SqlDialect::MySql => "",
    };
    let mut select = Sql::new(target.flavor);
    select
        .put("SELECT ")
        .list(",", COLUMNS.iter().chain(&["revision"]), |sql, column| {
            sql.put(column).put(suffix);
        });
    select
        .put(" FROM ")
        .put(&target.flavor.quote_table(name))
        .put(" WHERE subscription=")
        .bind(subscription);
    Ok(target.query(&select).await?.pop())
}

fn checkpoint_in(
    row: &TextRow,
    name: &QualifiedName,
    subscription: &str,
) -> Result<Option<Checkpoint>, SinkError> {
    let copying = cell(row, 4).strip_suffix(COPYING_MARK);
    let file_id = copying.unwrap_or(cell(row, 4));
    let (file_id, entry) = file_id.split_once(ENTRY_MARK).unwrap_or((file_id, "0"));
    let parse = || {
        Some(Checkpoint {
            file: cell(row, 1).to_owned(),
            offset: cell(row, 2).parse().ok()?,
            event: cell(row, 3).parse().ok()?,
            row: 0,
            file_id: file_id.to_owned(),
            snapshot_entry: entry.parse().ok()?,
            is_copying: copying.is_some(),
            gtids: cell(row, 5).parse().ok()?,
            partial_gtid: Default::default(),
        })
    };
    match cell(row, 1) {
        "" => Ok(None),
        _ => parse().map(Some).ok_or_else(|| damaged(name, subscription)),
    }
}

fn damaged(name: &QualifiedName, subscription: &str) -> SinkError {
    SinkError::Fatal(format!(
        "the row `{subscription}` of {name} is damaged; delete it, and choose where to resume \
         with `binrelay seek`"
    ))
}

pub(super) fn digest(bytes: &[u8]) -> i64 {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    (hash.as_ref().iter().take(8)).fold(0, |sum, &byte| sum << 8 | i64::from(byte)) & i64::MAX
}
