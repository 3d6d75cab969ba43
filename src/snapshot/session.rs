//! A worker's connections to the source, and the positions that they tell it.

use std::time::Duration;

use binlog::gtid::GtidSet;
use binlog::position::LogOffset;
use cdc::protocol::mysql::reply::{Row, ServerError};
use cdc::url::ServerUrl;

use super::commit_clock::CommitClock;
use super::{SnapshotResult, SnapshotSource};
use crate::client::{BinlogStatus, ClientError, Connection};
use crate::feed::StartPosition;
use crate::runtime;
use crate::source::log_in;
use crate::store::ServerIdentity;

/// With these, the server sends stored bytes, and times in UTC. A slow consumer may delay a read.
const SESSION_SETTINGS: &str = "SET NAMES utf8mb4, character_set_results=NULL, \
    time_zone='+00:00', sql_mode='ALLOW_INVALID_DATES', sql_select_limit=18446744073709551615, \
    sql_big_selects=1, sql_auto_is_null=0, sql_quote_show_create=1, autocommit=1, \
    net_write_timeout=3600, wait_timeout=28800, max_sort_length=4096";
/// Not every server has each.
const OPTIONAL_SETTINGS: [&str; 3] = [
    "max_execution_time=0",
    "max_statement_time=0",
    "information_schema_stats_expiry=0",
];
const OPEN_VIEW: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
const REPLICA_POLL: Duration = Duration::from_millis(50);

/// A table or a column that the account may not read.
pub(super) const ACCESS_ERRORS: [u16; 3] = [1044, 1142, 1143];

pub(super) fn remedy(error: &ClientError) -> &'static str {
    match error.server_code() {
        Some(code) if ACCESS_ERRORS.contains(&code) => {
            "; grant the account SELECT on it, or exclude it and run `binrelay reload`"
        }
        Some(ServerError::ACCESS_DENIED) => "; check the credentials in `url` and `snapshot_url`",
        _ => "",
    }
}

/// Whoever uses a [`SourceSession`].
pub(super) trait SessionContext {
    fn source(&self) -> &SnapshotSource;

    /// Shows `reason` in the status until the result is dropped.
    fn waiting_for(&self, reason: &str) -> Box<dyn std::any::Any>;

    fn timeline(&self) -> u32 {
        self.source().log.timeline_of(u64::MAX)
    }

    /// Fails when the log moves on to another server.
    async fn failover<T>(&self) -> SnapshotResult<T> {
        let (log, timeline) = (&self.source().log, self.timeline());
        log.watch().until(|| self.timeline() != timeline).await;
        Err("the source has failed over".to_owned().into())
    }

    /// Waits until `find` gives something. It is tried again whenever the log or its schemas change.
    async fn wait_for_log<T>(
        &self,
        reason: &str,
        mut find: impl FnMut() -> SnapshotResult<Option<T>>,
    ) -> SnapshotResult<T> {
        let (watch, mut waiting) = (self.source().log.watch(), None);
        loop {
            let version = watch.version();
            if let Some(found) = find()? {
                return Ok(found);
            }
            waiting.get_or_insert_with(|| self.waiting_for(reason));
            watch.changed_since(version).await;
        }
    }
}

/// How to find a position before which every transaction is visible to SELECT. A server logs a
/// commit first, and shows it later.
enum LowWatermark {
    /// A transaction joins the executed set only after it has become visible.
    Gtids,
    /// MariaDB gives the position of a consistent snapshot.
    SnapshotPosition,
    CommitClock(CommitClock),
}

pub(super) struct SourceSession {
    /// To the server that the log follows.
    primary: Connection,
    timeline: u32,
    /// `None` for one that has not been opened, or was dropped in the middle of a result.
    readers: Vec<Option<Connection>>,
    /// Where the readers connect to, and who must answer there.
    reader_url: ServerUrl,
    reader_identity: ServerIdentity,
    is_replica: bool,
    low_watermark: LowWatermark,
}

fn is_same_server(one: &ServerIdentity, other: &ServerIdentity) -> bool {
    (one.server_id, &one.uuid) == (other.server_id, &other.uuid)
}

async fn connect(url: &ServerUrl) -> SnapshotResult<(Connection, ServerIdentity)> {
    let (mut connection, identity) = log_in(url).await?;
    connection.query(SESSION_SETTINGS).await?;
    (connection.query("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")).await?;
    for setting in OPTIONAL_SETTINGS {
        match connection.query(&format!("SET {setting}")).await {
            Err(error) if error.server_code() == Some(ServerError::UNKNOWN_VARIABLE) => {}
            outcome => _ = outcome?,
        }
    }
    connection.allow_slow_queries();
    Ok((connection, identity))
}

impl SourceSession {
    /// The session in `slot`, which is opened if there is none or the settings have changed.
    pub(super) async fn reuse<'s>(
        context: &impl SessionContext,
        slot: &'s mut Option<Self>,
    ) -> SnapshotResult<&'s mut Self> {
        let mut session = match slot.take().filter(|it| it.timeline == context.timeline()) {
            Some(session) => session,
            None => Box::pin(Self::open(context)).await?,
        };
        let threads = context.source().settings.get().snapshot_threads;
        session.readers.resize_with(threads, || None);
        Ok(slot.insert(session))
    }

    async fn open(context: &impl SessionContext) -> SnapshotResult<Self> {
        let (log, schemas) = (&context.source().log, &context.source().schemas);
        let known = || Ok(log.end().and(log.server()).filter(|_| schemas.is_seeded()));
        let (timeline, server) = context.wait_for_log("the source", known).await?;
        let settings = context.source().settings.get();
        let url = settings.url_of(&server);
        let (mut primary, identity) = connect(url).await?;
        if !is_same_server(&identity, &server) {
            return Err(format!("{url} is not the server that the log follows").into());
        }
        let reader_url = settings.snapshot_url.as_ref().unwrap_or(url).clone();
        let (reader, reader_identity) = connect(&reader_url).await?;
        let is_replica = !is_same_server(&reader_identity, &server);
        let has_gtids = identity
            .variables
            .get("gtid_mode")
            .is_some_and(|it| it == "ON");
        let low_watermark = match (primary.version().is_mariadb(), is_replica) {
            (true, false) => LowWatermark::SnapshotPosition,
            (true, true) => LowWatermark::Gtids,
            _ if has_gtids => LowWatermark::Gtids,
            (false, false) => {
                let in_order = primary.variable("binlog_order_commits").await?;
                LowWatermark::CommitClock(CommitClock::new(in_order.is_some_and(|it| it == "1")))
            }
            (false, true) => {
                return Err(format!(
                    "without GTIDs, nothing tells how far the replica {reader_url} is; set \
                     gtid_mode=ON, or remove `snapshot_url`"
                )
                .into());
            }
        };
        Ok(Self {
            primary,
            timeline,
            readers: vec![Some(reader)],
            reader_url,
            reader_identity,
            is_replica,
            low_watermark,
        })
    }

    pub(super) async fn close(self) {
        for connection in self.readers.into_iter().flatten().chain([self.primary]) {
            connection.close().await;
        }
    }

    pub(super) fn reader_count(&self) -> usize {
        self.readers.len()
    }

    /// The first `count` readers, all open. A caller that leaves a result unread must take its
    /// connection out.
    pub(super) async fn readers(
        &mut self,
        count: usize,
    ) -> SnapshotResult<&mut [Option<Connection>]> {
        for slot in self.readers[..count].iter_mut().filter(|it| it.is_none()) {
            let (connection, identity) = Box::pin(connect(&self.reader_url)).await?;
            if !is_same_server(&identity, &self.reader_identity) {
                return Err(format!(
                    "{} leads to several servers, whose rows differ in age; give one server's address",
                    self.reader_url
                )
                .into());
            }
            *slot = Some(connection);
        }
        Ok(&mut self.readers[..count])
    }

    pub(super) async fn reader(&mut self) -> SnapshotResult<&mut Connection> {
        Ok(self.readers(1).await?[0].as_mut().expect("it is open"))
    }

    /// Runs a statement on the first reader.
    pub(super) async fn query(&mut self, statement: &str) -> SnapshotResult<Vec<Row>> {
        Ok(self.reader().await?.query(statement).await?)
    }

    /// The source's end, once the log has reached it. No earlier SELECT has seen a later change.
    pub(super) async fn high_watermark(
        &mut self,
        context: &impl SessionContext,
    ) -> SnapshotResult<LogOffset> {
        let end = self.primary.binlog_end().await?;
        self.locate(context, &end).await
    }

    /// A recent position whose DDL every later query sees, and whose rows a dirty read sees.
    pub(super) async fn sync_point(
        &mut self,
        context: &impl SessionContext,
    ) -> SnapshotResult<LogOffset> {
        let (end, mut waiting) = (self.primary.binlog_end().await?, None);
        while self.is_replica && !self.visible_gtids().await?.contains_all(&end.gtids) {
            let reason = format!("the replica {} to catch up", self.reader_url.address());
            waiting.get_or_insert_with(|| context.waiting_for(&reason));
            runtime::sleep(REPLICA_POLL).await;
        }
        self.locate(context, &end).await
    }

    /// A position before which every later SELECT sees all changes.
    pub(super) async fn low_watermark(
        &mut self,
        context: &impl SessionContext,
    ) -> SnapshotResult<LogOffset> {
        let log = &context.source().log;
        match &mut self.low_watermark {
            LowWatermark::CommitClock(clock) => Ok(clock.advance(log)?),
            LowWatermark::SnapshotPosition => {
                let at = self.open_exact_view(context).await?;
                self.close_view().await.map(|()| at)
            }
            LowWatermark::Gtids => {
                let found = log.seek_gtids(&self.visible_gtids().await?)?;
                let behind =
                    || format!("{} is further behind than the log reaches", self.reader_url);
                Ok(found.ok_or_else(behind)?.log_offset())
            }
        }
    }

    /// Whether every later SELECT sees the changes before `at`, which the log has.
    pub(super) async fn is_visible(
        &mut self,
        context: &impl SessionContext,
        at: LogOffset,
    ) -> SnapshotResult<bool> {
        // A transaction without a GTID is counted from before it is logged until it is visible.
        if self.has_lagging_low_watermark() {
            let rows = self
                .query("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")
                .await?;
            if rows.first().is_some_and(|it| text(it, 1) == "0") {
                return Ok(true);
            }
        }
        Ok(self.low_watermark(context).await? >= at)
    }

    pub(super) fn timeline(&self) -> u32 {
        self.timeline
    }

    /// Whether the low watermark advances only when later transactions are logged.
    pub(super) fn has_lagging_low_watermark(&self) -> bool {
        matches!(self.low_watermark, LowWatermark::CommitClock(_))
    }

    /// Opens a consistent snapshot on the first reader. Its position lies in the returned range.
    pub(super) async fn open_view(
        &mut self,
        context: &impl SessionContext,
    ) -> SnapshotResult<[LogOffset; 2]> {
        if matches!(self.low_watermark, LowWatermark::SnapshotPosition) {
            return Ok([self.open_exact_view(context).await?; 2]);
        }
        let low = self.low_watermark(context).await?;
        self.query(OPEN_VIEW).await?;
        Ok([low, self.high_watermark(context).await?])
    }

    pub(super) async fn close_view(&mut self) -> SnapshotResult<()> {
        self.query("COMMIT").await.map(drop)
    }

    /// Makes the first reader's next statement see changes that are logged and not yet visible.
    pub(super) async fn read_uncommitted_once(&mut self) -> SnapshotResult<()> {
        let statement = "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED";
        self.query(statement).await.map(drop)
    }

    async fn open_exact_view(
        &mut self,
        context: &impl SessionContext,
    ) -> SnapshotResult<LogOffset> {
        self.query(OPEN_VIEW).await?;
        let rows = self
            .query("SHOW STATUS LIKE 'Binlog\\_snapshot\\_%'")
            .await?;
        let status = |name: &str| {
            let row = rows
                .iter()
                .find(|row| text(row, 0).eq_ignore_ascii_case(name));
            row.map_or("", |row| text(row, 1))
        };
        let missing = |_| "the server does not give its snapshot's binlog position".to_owned();
        let position = BinlogStatus {
            file: status("Binlog_snapshot_file").to_owned(),
            offset: status("Binlog_snapshot_position")
                .parse()
                .map_err(missing)?,
            gtids: GtidSet::default(),
        };
        self.locate(context, &position).await
    }

    async fn visible_gtids(&mut self) -> SnapshotResult<GtidSet> {
        let reader = self.reader().await?;
        if !reader.version().is_mariadb() {
            return Ok(reader.executed_gtids().await?);
        }
        let applied = reader.variable("gtid_slave_pos").await?.unwrap_or_default();
        Ok(applied.parse().map_err(|error| format!("{error}"))?)
    }

    async fn locate(
        &self,
        context: &impl SessionContext,
        end: &BinlogStatus,
    ) -> SnapshotResult<LogOffset> {
        let position = StartPosition::Position {
            file: end.file.clone(),
            offset: end.offset,
        };
        let find = || Ok(position.find(&context.source().log, (self.timeline, end))?);
        context
            .wait_for_log("the log to catch up with the source", find)
            .await
    }

    /// Fails if the log has moved on to another server, whose rows may differ from those read here.
    pub(super) fn check_timeline(
        &self,
        context: &impl SessionContext,
        at: LogOffset,
    ) -> SnapshotResult<()> {
        match context.source().log.timeline_of(at.file) == self.timeline {
            true => Ok(()),
            false => Err("the source has failed over".to_owned().into()),
        }
    }
}

/// A row's value, or the empty string if it is NULL or missing.
pub(super) fn text(row: &Row, index: usize) -> &str {
    row.get(index)
        .and_then(Option::as_deref)
        .unwrap_or_default()
}

/// A string literal that no `sql_mode` can misread.
pub(super) fn string(text: &str) -> String {
    format!("_utf8mb3 X'{}'", hex::encode(text))
}
