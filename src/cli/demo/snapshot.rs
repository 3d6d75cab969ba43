//! The demo's subscriber that starts with a snapshot.

use std::cell::RefCell;
use std::error::Error;
use std::sync::Arc;

use cdc::change::{ChangeBody, StreamConfig};
use cdc::filter::{Matcher, TableFilter};
use cdc::snapshot::SnapshotReason;

use super::Received;
use crate::feed::{BatchCache, ChangeReader, ChangeStep};
use crate::server::ServedSubscription;
use crate::snapshot::{SnapshotConsumer, SnapshotJob};

/// Counts the existing rows and the live inserts, which arrive in one stream.
pub(super) async fn follow(
    subscription: &ServedSubscription,
    tally: &RefCell<Received>,
) -> Result<(), Box<dyn Error>> {
    let (source, rules) = (&subscription.source, &subscription.rules);
    let cursor = source.cursors.cursor(&subscription.name, "demo");
    let queue = Arc::clone(cursor.snapshots());
    let filter = Arc::new(TableFilter::compile(std::slice::from_ref(rules))?);
    queue.reset(Some(SnapshotReason::Initial))?;
    source.snapshots.start_sample(SnapshotJob {
        role: Default::default(),
        label: cursor.label().to_owned(),
        version: String::new(),
        queue: Arc::clone(&queue),
        filters: vec![Arc::clone(&filter)],
        covered_rules: None,
        rules: Arc::clone(&subscription.changes),
        consumer: SnapshotConsumer::Rows,
    })?;
    queue
        .watch()
        .until(|| !queue.is_full_snapshot_pending())
        .await;
    let config = StreamConfig {
        tables: [(Matcher::new(filter), 0)].into_iter().collect(),
        rules: Arc::clone(&subscription.changes),
        needs: Default::default(),
        schemas: source.schemas.clone(),
        advances_schemas: false,
    };
    let batch_cache = BatchCache::open(Arc::clone(&source.log), source.subscriber.subscribe(), 1);
    let start = queue.full_snapshot_start().unwrap_or_default();
    let snapshots = (Arc::clone(&queue), rules.clone());
    let mut changes =
        ChangeReader::open_with_snapshots(batch_cache, config, start, snapshots).await?;
    loop {
        match changes.advance().await? {
            ChangeStep::Idle => {
                cursor.confirm(changes.token());
                changes.wait().await;
            }
            ChangeStep::Pause | ChangeStep::Encoded => {}
            ChangeStep::Change => {
                let change = changes.change();
                if let ChangeBody::Rows(rows) = change.body {
                    let mut tally = tally.borrow_mut();
                    match change.transaction.snapshot {
                        None => tally.count(&rows.layout.table.name, rows.count()),
                        Some(_) => tally.existing_rows += rows.count(),
                    }
                }
            }
        }
    }
}
