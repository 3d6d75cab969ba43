//! Follows a server through a log in a temporary directory, as a subscription of the relay would.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use binlog::position::LogOffset;
use cdc::change::ResumeToken;
use cdc::protocol::mysql::reply::ServerError;

use super::file_progress::FileProgress;
use super::follow::{self, PrintOutcome};
use super::snapshot::TailSnapshot;
use super::{Job, POLL, bounds};
use crate::cli::run::stop_requests;
use crate::client::{BinlogStatus, ClientError, Connection};
use crate::feed::{BatchCache, ChangeReader, StartPosition, is_boundary};
use crate::relay::EmbeddedRelay;
use crate::runtime;
use crate::source::{self, IngestError, SourceSettings};
use crate::store::Log;

/// Unless the job follows, it ends where the server's binlog ended at first.
pub(super) fn print(mut source: SourceSettings, job: &mut Job) -> Result<(), Box<dyn Error>> {
    source.start = job.start.clone().unwrap_or_default();
    let latest = runtime::block_on(source::verify_start(&source))?
        .map_err(|error| format!("{}: {}", source.url, refusal(&error)))?;
    if matches!(&source.start, StartPosition::After(gtids) if !latest.gtids.contains_all(gtids)) {
        let (start, executed) = (&source.start, &latest.gtids);
        let cause = format!(
            "--start {start} names transactions that the server does not have; it has {executed}"
        );
        return Err(cause.into());
    }
    let mut backlog = Vec::new();
    if job.shows_progress && source.start != StartPosition::Latest {
        let listing = async { Connection::open(&source.url).await?.binlog_files().await };
        backlog =
            runtime::block_on(listing)?.map_err(|error| format!("{}: {error}", source.url))?;
    }
    if source.start == StartPosition::Latest {
        // The server may begin another file before ingest asks it again.
        source.start = position_of(&latest);
    }
    // Files are removed once they are printed, and never before.
    (source.retain_size, source.retain_age) = (u64::MAX, Duration::MAX);
    let stop = stop_requests()?;
    let directory = tempfile::Builder::new()
        .prefix("binrelay-tail-")
        .tempdir()?;
    let (embedded, updates) = EmbeddedRelay::start(&source, directory.path())?;
    let snapshot = job
        .has_snapshot
        .then(|| TailSnapshot::start(&embedded, job))
        .transpose()?;
    let queue = snapshot.as_ref().map(|it| &it.queue);
    let watch = async {
        while !stop.load(Ordering::Relaxed) {
            if embedded.has_failed() {
                return Err("the connection's thread has ended; see above".into());
            }
            if let Some(cause) = snapshot.as_ref().and_then(TailSnapshot::error) {
                return Err(cause.into());
            }
            runtime::sleep(POLL).await;
        }
        Ok(())
    };
    let follow = async {
        let log = &embedded.log;
        let batch_cache = BatchCache::open(Arc::clone(log), updates, 1);
        let start = reach(log, &source.start, &latest).await?;
        bounds::check_held(&source.start, log, "the server")?;
        if !job.follows && snapshot.is_some() {
            job.end.snapshot = queue.cloned();
        } else if !job.follows || job.end.is_overdue() {
            job.end.input = Some(reach(log, &StartPosition::Latest, &latest).await?);
        }
        let setup = job.selection.setup(Some(embedded.schemas.clone()));
        let mut changes = match &snapshot {
            None => ChangeReader::open(batch_cache, setup, ResumeToken::before(start)).await?,
            Some(it) => {
                let (start, snapshots) = (
                    it.wait_for_start().await,
                    (Arc::clone(&it.queue), Default::default()),
                );
                ChangeReader::open_with_snapshots(batch_cache, setup, start, snapshots).await?
            }
        };
        job.end.locate_in(log, start.file)?;
        if let Some(encoders) = job.printer.encoder_factory() {
            changes.set_encoders(encoders, job.end.known_limit());
        }
        if job.start.is_none() {
            job.end.check_ahead(changes.stream())?;
        }
        let first = log.file(start.file).map(|file| file.name.clone());
        let lengths = backlog
            .iter()
            .skip_while(|(name, _)| Some(name) != first.as_ref());
        let progress = FileProgress::start(lengths.map(|(_, len)| *len), !backlog.is_empty());
        let mut first_kept = 0;
        let mut reached = |token: ResumeToken| {
            let (at, copying) = (token.at, queue.filter(|it| it.is_active()));
            if let Some(queue) = copying.filter(|_| is_boundary(token)) {
                queue.confirm(token);
            }
            progress.reach(at.file.saturating_sub(start.file) as usize, at.offset);
            // The snapshot may read the log from before the reader's position.
            if at.file > first_kept && copying.is_none() {
                first_kept = at.file;
                log.release_before(first_kept)?;
            }
            Ok(())
        };
        while follow::print(
            &mut changes,
            log,
            &mut job.end,
            &mut reached,
            &mut *job.printer,
        )
        .await?
            == PrintOutcome::Idle
        {
            if job.end.input.is_none() && job.end.is_overdue() {
                // A quiet server sends nothing that would show the time to have passed.
                let asking = async { Connection::open(&source.url).await?.binlog_end().await };
                let now = (asking.await).map_err(|error| format!("{}: {error}", source.url))?;
                job.end.input = Some(reach(log, &StartPosition::Latest, &now).await?);
            } else if job.end.has_time() || job.end.snapshot.is_some() {
                runtime::timeout(POLL, changes.wait()).await;
            } else {
                changes.wait().await;
            }
        }
        job.end.warn_if_short(changes.stream());
        Ok(())
    };
    runtime::block_on(runtime::select(watch, follow))?
}

/// The relay's own remedy for a refused dump is about its data directory, which `tail` does not
/// have.
fn refusal(error: &IngestError) -> String {
    match error {
        IngestError::Client(ClientError::Server(refusal))
            if refusal.code == ServerError::CANNOT_READ_BINLOG =>
        {
            match refusal.message.contains("filtered subscription") {
                true => "this is a relay's login with a filter, which `tail` cannot follow; run \
                         `binrelay tail -c FILE --subscription NAME` on the relay's host, or use \
                         a login without a filter and give the filter as options"
                    .into(),
                false => format!("{refusal}; choose another --start"),
            }
        }
        _ => error.to_string(),
    }
}

pub(crate) fn position_of(end: &BinlogStatus) -> StartPosition {
    StartPosition::Position {
        file: end.file.clone(),
        offset: end.offset,
    }
}

pub(crate) async fn reach(
    log: &Log,
    start: &StartPosition,
    latest: &BinlogStatus,
) -> Result<LogOffset, Box<dyn Error>> {
    loop {
        if let Some(found) = start.find(log, (1, latest))? {
            return Ok(found);
        }
        runtime::sleep(POLL).await;
    }
}
