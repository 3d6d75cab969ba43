//! Runs a sink's lookups on the source, on a thread of their own.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use binlog::position::LogOffset;
use tokio::sync::{mpsc, oneshot};

use super::session::{SessionContext, SourceSession};
use super::{SnapshotResult, SnapshotSource};
use crate::runtime::{self, Worker};

const POLL_MIN: Duration = Duration::from_millis(1);
const POLL_MAX: Duration = Duration::from_millis(100);

/// Rows in the text protocol. `None` if they are too many.
type Rows = Option<Vec<Vec<u8>>>;

enum Request {
    WaitUntilVisible(LogOffset),
    /// With the most bytes of rows.
    Select(String, usize),
}

/// Dropping it stops the thread.
pub(crate) struct SourceQueries {
    requests: mpsc::Sender<(Request, oneshot::Sender<Result<Rows, String>>)>,
    _worker: Worker,
}

impl SourceQueries {
    pub(super) fn start(source: Arc<SnapshotSource>) -> io::Result<Self> {
        let (requests, mut received) = mpsc::channel::<(_, oneshot::Sender<_>)>(1);
        let _worker = Worker::spawn_async("lookups", async move || {
            let mut session = None;
            while let Some((request, reply)) = received.recv().await {
                let answering = Box::pin(answer(&source, &mut session, request));
                let outcome = runtime::select(answering, source.failover()).await;
                if outcome.is_err() {
                    session = None;
                }
                _ = reply.send(outcome.map_err(|it| it.to_string()));
            }
            Ok(())
        })?;
        Ok(Self { requests, _worker })
    }

    /// Returns once later queries see every transaction before `at`, and the schema history has
    /// every DDL that they see.
    pub(crate) async fn wait_until_visible(&self, at: LogOffset) -> Result<(), String> {
        self.ask(Request::WaitUntilVisible(at)).await.map(drop)
    }

    pub(crate) async fn select(&self, statement: String, len_max: usize) -> Result<Rows, String> {
        self.ask(Request::Select(statement, len_max)).await
    }

    async fn ask(&self, request: Request) -> Result<Rows, String> {
        let (reply, answer) = oneshot::channel();
        _ = self.requests.send((request, reply)).await;
        answer
            .await
            .unwrap_or_else(|_| Err("its thread has ended".into()))
    }
}

impl SessionContext for SnapshotSource {
    fn source(&self) -> &SnapshotSource {
        self
    }

    /// The sink shows its own wait.
    fn waiting_for(&self, _: &str) -> Box<dyn std::any::Any> {
        Box::new(())
    }
}

async fn answer(
    source: &SnapshotSource,
    slot: &mut Option<SourceSession>,
    request: Request,
) -> SnapshotResult<Rows> {
    let timeline = slot.as_ref().map(SourceSession::timeline);
    let session = SourceSession::reuse(source, slot).await?;
    match request {
        Request::WaitUntilVisible(at) => {
            session.sync_point(source).await?;
            let mut pause = POLL_MIN;
            while !session.is_visible(source, at).await? {
                runtime::sleep(pause).await;
                pause = POLL_MAX.min(pause * 2);
            }
            Ok(None)
        }
        Request::Select(..) if timeline != Some(session.timeline()) => {
            Err("the source has failed over".to_owned().into())
        }
        Request::Select(statement, len_max) => {
            let reader = &mut session.readers(1).await?[0];
            let mut connection = reader.take().expect("it is open");
            let (mut result, mut rows, mut len) =
                (connection.query_rows(&statement).await?, Vec::new(), 0);
            while let Some(row) = result.next().await? {
                len += row.len() + size_of::<Vec<u8>>();
                // Only closing the connection stops the rest.
                if len > len_max {
                    return Ok(None);
                }
                rows.push(row.to_vec());
            }
            *reader = Some(connection);
            Ok(Some(rows))
        }
    }
}
