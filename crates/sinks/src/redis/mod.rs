//! The sink that keeps a cache in Redis fresh: it deletes or sets the keys of each changed row.

mod batch;
mod check;
mod position;
mod rows;
mod servers;
mod template;
mod unlogged;

use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use binlog::table::TableName;
use cdc::change::layout::LayoutCache;
use cdc::change::rules::ConsumerNeeds;
use cdc::change::{Change, ChangeBody, ResumeToken, Rows};
use cdc::epoch::Epoch;
use cdc::filter::NamePattern;
use cdc::url::Secret;
use jiff::tz::TimeZone;
use tokio::task::{JoinHandle, spawn_blocking};

use self::batch::KeyBatch;
pub(crate) use self::check::{check, read_checkpoint};
use self::rows::TableKeys;
use self::servers::Servers;
pub use self::servers::parse_url;
pub use self::template::KeyTemplate;
use crate::database::drift::{Cascade, DriftDetector};
use crate::host::{SinkCursor, SinkLog};
use crate::keyed::OnTruncate;
use crate::reporter::Reporter;
use crate::{Sink, SinkContext, SinkError, TICK, full_name};

/// The settings of a `redis` sink.
#[derive(Debug, Clone)]
pub struct RedisSettings {
    /// The first that leads to a master or a cluster is used.
    pub urls: Vec<Secret>,
    pub ca_file: Option<PathBuf>,
    pub rules: Vec<KeyRule>,
    /// Of the keys that are set.
    pub expiry: Option<Duration>,
    pub on_truncate: OnTruncate,
}

/// One template of `delete` or `set`.
#[derive(Debug, Clone)]
pub struct KeyRule {
    pub tables: NamePattern,
    pub template: KeyTemplate,
    pub is_set: bool,
}

impl RedisSettings {
    fn rules_of(&self, table: &TableName) -> Result<Vec<&KeyRule>, String> {
        let (name, mut rules) = (full_name(table), Vec::new());
        for rule in &self.rules {
            rules.extend(
                rule.tables
                    .matches(&name)
                    .map_err(|it| it.to_string())?
                    .then_some(rule),
            );
        }
        Ok(rules)
    }
}

pub(crate) struct RedisSink {
    settings: RedisSettings,
    subscription: String,
    time_zone: TimeZone,
    epoch: Option<Epoch>,
    log: Rc<dyn SinkLog>,
    cursor: Rc<dyn SinkCursor>,
    reporter: Rc<Reporter>,
    detector: DriftDetector,
    /// Until a new cursor has resumed from the servers' checkpoints.
    is_new: bool,
    tables: LayoutCache<(TableName, TableKeys)>,
    batch: KeyBatch,
    /// `None` while `sending` has them, so that the next batch is built meanwhile.
    servers: Option<Servers>,
    sending: Option<JoinHandle<Result<Servers, String>>>,
    /// Where the last batch ends, and whether the latest transaction had a GTID.
    sent: (Option<ResumeToken>, bool),
    /// The position in the servers, and when they were last heard from.
    saved: (Option<ResumeToken>, Instant),
}

async fn joined<T>(task: JoinHandle<Result<T, String>>) -> Result<T, SinkError> {
    task.await
        .unwrap_or_else(|it| Err(it.to_string()))
        .map_err(SinkError::Transient)
}

impl RedisSink {
    pub(crate) fn new(
        settings: RedisSettings,
        context: &SinkContext,
        reporter: Rc<Reporter>,
    ) -> Self {
        Self {
            settings,
            subscription: context.name.clone(),
            time_zone: context.time_zone.clone(),
            epoch: context.epoch,
            log: Rc::clone(&context.log),
            cursor: Rc::clone(&context.cursor),
            reporter,
            detector: DriftDetector::new(context.schemas.clone(), &context.filter),
            is_new: context.cursor.token().is_none(),
            tables: LayoutCache::default(),
            batch: KeyBatch::default(),
            servers: None,
            sending: None,
            sent: (None, true),
            saved: (None, Instant::now()),
        }
    }

    /// Waits for the batch that is being sent.
    async fn take_servers(&mut self) -> Result<Servers, SinkError> {
        match self.sending.take() {
            Some(sending) => joined(sending).await,
            None => self
                .servers
                .take()
                .ok_or_else(|| SinkError::Transient("the connection to Redis has failed".into())),
        }
    }

    /// Runs `work` on another thread, since a silent server must not delay a stop.
    async fn with_servers<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Servers, &str) -> Result<T, String> + Send + 'static,
    ) -> Result<T, SinkError> {
        let (mut servers, subscription) = (self.take_servers().await?, self.subscription.clone());
        let (outcome, servers) = joined(spawn_blocking(move || {
            Ok((work(&mut servers, &subscription)?, servers))
        }))
        .await?;
        self.servers = Some(servers);
        Ok(outcome)
    }

    async fn start_batch(&mut self) -> Result<(), SinkError> {
        let (mut servers, expiry) = (self.take_servers().await?, self.settings.expiry);
        let batch = std::mem::take(&mut self.batch);
        match batch.count() {
            0 => self.servers = Some(servers),
            _ => {
                self.sending = Some(spawn_blocking(move || {
                    servers.write(&batch, expiry).map(|()| servers)
                }))
            }
        }
        Ok(())
    }

    /// Stores the end of the last batch. If that has not moved, it still finds a server that has gone.
    async fn save_position(&mut self) -> Result<(), SinkError> {
        let token = self.sent.0.or(self.cursor.token());
        match token.filter(|_| token != self.saved.0) {
            Some(token) => {
                let checkpoint = self.log.checkpoint(token, self.sent.1).await?;
                self.with_servers(move |servers, name| position::write(servers, name, &checkpoint))
                    .await?;
            }
            None => {
                self.with_servers(|servers, _| {
                    servers
                        .all
                        .iter_mut()
                        .try_for_each(|it| it.query("PING", None::<u8>))
                })
                .await?
            }
        }
        self.saved = (token, Instant::now());
        Ok(())
    }

    /// Moves the cursor back to the earliest checkpoint of a server that may have lost commands.
    /// Returns that, if it has moved.
    async fn rewind(&mut self) -> Result<Option<ResumeToken>, SinkError> {
        let mut moved_to = None;
        for (checkpoint, has_restarted) in self.with_servers(position::read).await? {
            if !(has_restarted || self.is_new) || self.cursor.has_override() {
                continue;
            }
            let (place, was_copying) = (checkpoint.to_string(), checkpoint.is_copying);
            let (token, is_overridden) = self.cursor.resume_from(checkpoint).await?;
            if is_overridden {
                return Err(SinkError::Transient(format!(
                    "the log no longer has Redis's position, {place}, so the sink starts with a snapshot"
                )));
            }
            if has_restarted && was_copying {
                self.reporter.warn(
                    "Redis has restarted with the data that it had during a snapshot, and may lack \
                     copied rows; run `binrelay snapshot` again",
                );
            }
            // A checkpoint is the start of its transaction, which may take many batches.
            let is_later = |it: ResumeToken| {
                token.at < it.at || (has_restarted && it.snapshot_entry == 0 && token < it)
            };
            if self.cursor.token().is_some_and(is_later) {
                self.reporter.warn(&format!(
                    "Redis may lack the changes after {place}, so they are sent again"
                ));
                self.cursor.move_to(token);
                self.cursor.wait_until_saved().await;
                moved_to = Some(token);
            }
        }
        self.is_new = false;
        Ok(moved_to)
    }

    fn take_rows(&mut self, change: &Change<'_>, rows: Rows<'_>) -> Result<(), SinkError> {
        let (layout, name) = (rows.layout, &rows.layout.table.name);
        let stop = |cause| change.stop(format_args!("{}: {cause}", full_name(name)));
        if self.tables.get(layout).is_none() {
            let rules = self.settings.rules_of(name).map_err(stop)?;
            if rules.is_empty() {
                (self.reporter).warn(&check::without_keys(&full_name(name)));
            }
            self.tables.insert(
                layout,
                (name.clone(), TableKeys::new(&rules, layout).map_err(stop)?),
            );
        }
        for Cascade { drift, .. } in self.detector.of_rows(change, rows) {
            self.mark_drift(change, &drift)?;
        }
        let ((_, keys), count) = (
            self.tables.get(layout).expect("it is inserted above"),
            self.batch.count(),
        );
        let written = keys.write(rows, &self.time_zone, &mut self.batch);
        Ok(written
            .inspect_err(|_| self.batch.truncate(count))
            .map_err(stop)?)
    }
}

impl Sink for RedisSink {
    /// The commands are a copy of the batch.
    const COPIES: usize = 2;

    fn needs(&self) -> ConsumerNeeds {
        ConsumerNeeds {
            rows_only: true,
            no_markers: true,
            snapshot_events: true,
            // The copy would not name the keys of rows that were deleted before it.
            keyless_changes: true,
            ..ConsumerNeeds::default()
        }
    }

    async fn open(&mut self) -> Result<Option<ResumeToken>, SinkError> {
        let settings = self.settings.clone();
        self.servers = Some(joined(spawn_blocking(move || Servers::open(&settings))).await?);
        // A late deletion does no harm.
        if let Some(epoch) = self
            .epoch
            .filter(|_| self.settings.rules.iter().any(|it| it.is_set))
            && let Err(cause) = self
                .with_servers(move |servers, name| Ok(position::fence(servers, name, epoch)))
                .await?
        {
            self.reporter.warn(&format!("{cause}; without CLIENT SETNAME, LIST and KILL, a leader that was cut off may overwrite newer values"));
        }
        let moved_to = Box::pin(self.rewind()).await?;
        Box::pin(self.save_position()).await?;
        Ok(moved_to)
    }

    async fn take(&mut self, change: &Change<'_>) -> Result<usize, SinkError> {
        let len = self.batch.len();
        if change.token.snapshot_entry == 0 {
            self.sent.1 = change.transaction.gtid.is_some();
        }
        match change.body {
            ChangeBody::Rows(rows) => self.take_rows(change, rows)?,
            ChangeBody::Statement(statement) => {
                Box::pin(self.take_statement(change, statement)).await?
            }
            ChangeBody::Snapshot(event) => {
                Box::pin(self.take_snapshot_event(change, event)).await?
            }
            ChangeBody::Begin | ChangeBody::Commit(_) => {}
        }
        Ok(self.batch.len().saturating_sub(len))
    }

    async fn send(&mut self, end: ResumeToken) -> Result<(), SinkError> {
        self.start_batch().await?;
        self.sent.0 = Some(end);
        Ok(())
    }

    async fn unconfirmed(&mut self) -> Result<usize, SinkError> {
        if self.saved.1.elapsed() >= TICK {
            Box::pin(self.save_position()).await?;
        } else if self.sending.as_ref().is_some_and(JoinHandle::is_finished) {
            self.servers = Some(self.take_servers().await?);
        }
        Ok(self.sending.is_some().into())
    }

    async fn wait(&self) {
        tokio::time::sleep(if self.sending.is_some() {
            Duration::from_millis(1)
        } else {
            TICK
        })
        .await;
    }

    async fn close(&mut self) {
        // A batch that is still under way could overwrite the values of the next connection.
        _ = self.take_servers().await;
        (self.batch, self.sent.0, self.saved.0) = Default::default();
    }
}
