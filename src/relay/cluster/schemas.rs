//! What a relay needs from the cluster to begin a log: where to begin, and the schemas there.

use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::position::LogOffset;
use cdc::change::Checkpoint;

use super::state::SharedState;
use super::zookeeper::{Access, ZooKeeper, ZooKeeperSettings};
use super::{ClusterError, nodes};
use crate::runtime::{self, BlockingPool};
use crate::server::ServedSource;
use crate::source::{ClusterStart, ReadClusterStart, SharedSchemas};
use crate::store::state_file::StateFile;

/// How long a new log waits for ZooKeeper. Any longer would delay replicas.
const READ_TIME_MAX: Duration = Duration::from_secs(10);
const READ_RETRY_DELAY: Duration = Duration::from_millis(250);
/// Writing them costs as much as there are tables.
const WRITE_INTERVAL_MIN: Duration = Duration::from_secs(2);

impl StateFile for SharedSchemas {
    const KIND: &str = "cluster-schemas";
    const VERSION: u32 = 1;
}

/// The schemas that this relay last shared for a source.
pub(super) struct SchemaWriter {
    at: LogOffset,
    revision: u64,
    written_at: Instant,
}

impl SchemaWriter {
    /// Shares the schemas at `oldest`, unless `last` serves a relay that starts in that file.
    pub(super) fn update(
        last: &mut Option<Self>,
        zookeeper: &ZooKeeper,
        source: &ServedSource,
        oldest: LogOffset,
    ) -> Result<(), ClusterError> {
        let revision = source.schemas.revision();
        let is_current = |it: &Self| {
            (it.at.file == oldest.file && it.at <= oldest && it.revision == revision)
                || it.written_at.elapsed() < WRITE_INTERVAL_MIN
        };
        if !source.schemas.is_seeded() || last.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let Some(checkpoint) = source.log.checkpoint_before(oldest)? else {
            return Ok(());
        };
        *last = Some(Self {
            at: oldest,
            revision,
            written_at: Instant::now(),
        });
        let schemas = SharedSchemas {
            checkpoint,
            entries: source.schemas.entries_at(oldest),
            lineages: source.schemas.lineages(),
        };
        let path = nodes::child(nodes::SCHEMAS, &source.name);
        zookeeper.create_path(&path, Access::Relays)?;
        zookeeper.set(&path, &nodes::encode(&path, &schemas)?, None)?;
        Ok(())
    }
}

pub(in crate::relay) fn start_reader(
    settings: &ZooKeeperSettings,
    source: &str,
    subscriptions: &[&str],
) -> ReadClusterStart {
    static POOL: BlockingPool = BlockingPool::new("cluster-read", 4);
    let subscriptions = Vec::from_iter(subscriptions.iter().map(|it| it.to_string()));
    let request = Arc::new((settings.clone(), source.to_owned(), subscriptions));
    Arc::new(move || {
        let request = Arc::clone(&request);
        Box::pin(async move {
            let since = Instant::now();
            loop {
                let own = Arc::clone(&request);
                match POOL.run(move || read_start(&own.0, &own.1, &own.2)).await {
                    Ok(start) => return start,
                    Err(_) if since.elapsed() < READ_TIME_MAX => {
                        runtime::sleep(READ_RETRY_DELAY).await
                    }
                    Err(error) => {
                        tracing::warn!(
                            "source {}: the new log begins without the cluster's positions and \
                             schemas, so this relay may be unable to take over: {}",
                            request.1,
                            error.explain(&request.0)
                        );
                        return ClusterStart::default();
                    }
                }
            }
        })
    })
}

fn read_start(
    settings: &ZooKeeperSettings,
    source: &str,
    subscriptions: &[String],
) -> Result<ClusterStart, ClusterError> {
    let zookeeper = ZooKeeper::connect(settings)?;
    let schemas: Option<SharedSchemas> =
        nodes::value(&zookeeper, &nodes::child(nodes::SCHEMAS, source))?;
    let mut checkpoints: Vec<(String, Checkpoint)> = Vec::new();
    for name in subscriptions {
        let state: Option<SharedState> =
            nodes::value(&zookeeper, &nodes::child(nodes::SUBSCRIPTIONS, name))?;
        let needed = state.into_iter().flat_map(SharedState::needed_checkpoints);
        for checkpoint in needed.chain(schemas.iter().map(|it| it.checkpoint.clone())) {
            let is_same_file = |it: &Checkpoint| {
                (&it.file, &it.file_id) == (&checkpoint.file, &checkpoint.file_id)
            };
            // Each costs a request to the source, and a log begins with a whole file.
            match checkpoints.iter_mut().find(|it| is_same_file(&it.1)) {
                Some(known) if known.1.offset <= checkpoint.offset => {}
                Some(known) => *known = (name.clone(), checkpoint),
                None => checkpoints.push((name.clone(), checkpoint)),
            }
        }
    }
    Ok(ClusterStart {
        checkpoints,
        schemas,
    })
}
