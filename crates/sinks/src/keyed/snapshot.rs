//! Deletes the rows that the source no longer has, after a snapshot has copied a table again.
//!
//! Every row that exists is written again with a new version. So whatever has an older one is stale.

use cdc::change::{Change, SnapshotEvent};

use super::KeyedSink;
use super::store::KeyedStore;
use crate::{SinkError, full_name};

impl<S: KeyedStore> KeyedSink<S> {
    pub(super) async fn take_snapshot_event(
        &mut self,
        change: &Change<'_>,
        event: SnapshotEvent<'_>,
    ) -> Result<(), SinkError> {
        let (SnapshotEvent::BeginTable(table) | SnapshotEvent::EndTable(table)) = event else {
            return Ok(());
        };
        let name = &table.layout.table.name;
        let Some(destination) = self.destination(name).filter(|_| table.replaces_rows) else {
            return Ok(());
        };
        self.flush().await?;
        self.replay = None;
        let (is_shared, target) = (
            self.is_shared(change, name, &destination)?,
            &destination.name,
        );
        if matches!(event, SnapshotEvent::BeginTable(_)) {
            match is_shared {
                true => self.reporter.warn(&format!(
                    "other tables may share {target}, so the rows that {} no longer has stay there",
                    full_name(name)
                )),
                false => self.reporter.clear_drift(name)?,
            }
            return self.journal.begin_copy(change.token);
        }
        let Some(began) = self.journal.copy_version().filter(|_| !is_shared) else {
            return Ok(());
        };
        let _waiting =
            (self.reporter).waiting_for(format!("the deletion of stale rows of {target}"));
        let version = self.journal.begin_between()?;
        self.positions.reserve(&mut self.store, version).await;
        let left = match self.needs_scan(name) {
            true => {
                self.remove_own_rows(change, (name, &destination), (began, version))
                    .await?
            }
            false => {
                self.store
                    .delete_older(&destination, began, version)
                    .await?
            }
        };
        match left {
            None => Ok(()),
            Some(reason) => {
                let cause =
                    format!("{target} may keep rows that the source no longer has: {reason}");
                self.reporter.drifted(name, &cause)
            }
        }
    }
}
