//! Decides when a subscription's cursor needs a snapshot, and starts its worker.

use std::sync::Arc;

use cdc::change::ResumeToken;
use cdc::filter::{TableFilter, TableRules};
use cdc::snapshot::{SnapshotMode, SnapshotReason};

use super::ServedSubscription;
use crate::feed::{Cursor, CursorError, STATE_WRITES, StartPosition};
use crate::snapshot::SnapshotJob;
use crate::store::StoreError;

/// One cursor of a subscription. Its futures are cancel safe, and never block their thread.
#[derive(Clone)]
pub(crate) struct CursorSnapshots {
    pub subscription: Arc<ServedSubscription>,
    pub cursor: Arc<Cursor>,
    /// The text of a Canal client's own filter, and its compiled form.
    pub client_filter: Option<(String, Arc<TableFilter>)>,
}

impl CursorSnapshots {
    /// As [`Cursor::try_resume`], for a cursor that starts where its snapshot does.
    pub(crate) async fn try_resume(
        &self,
        start: &StartPosition,
    ) -> Result<Option<ResumeToken>, CursorError> {
        self.request_initial().await?;
        let (subscription, queue) = (&self.subscription, self.cursor.snapshots());
        let was_pending = queue.is_full_snapshot_pending();
        self.move_to_full_snapshot();
        let found = match self.cursor.try_resume(&subscription.stored, start).await {
            Err(CursorError::Expired { .. } | CursorError::StartRemoved { .. }) if was_pending => {
                None
            }
            Err(lost @ CursorError::Expired { .. })
                if subscription.snapshot == SnapshotMode::WhenNeeded =>
            {
                self.request_recovery(&lost).await.map(|()| None)?
            }
            found => found?.filter(|_| !was_pending),
        };
        if let Some(token) = found {
            self.truncate_adopted(token).await?;
        }
        self.start_worker().await?;
        Ok(found)
    }

    /// Call it with the consumer's position before reading, in case another relay was the leader.
    pub(crate) async fn truncate_adopted(&self, token: ResumeToken) -> Result<(), StoreError> {
        let (queue, role) = (
            Arc::clone(self.cursor.snapshots()),
            self.subscription.stored.role(),
        );
        match queue.is_adopted() {
            true => {
                (STATE_WRITES.run(move || queue.truncate_adopted(token, || role.share_state())))
                    .await
            }
            false => Ok(()),
        }
    }

    /// Requests a snapshot of every table if the cursor is new. Call it before the cursor is placed,
    /// so that a crash cannot lose the request.
    pub(crate) async fn request_initial(&self) -> Result<(), StoreError> {
        let is_due = |it: &Self| {
            let queue = it.cursor.snapshots();
            it.subscription.snapshot != SnapshotMode::Never
                && it.cursor.is_new()
                && queue.is_unused()
                && !queue.is_full_snapshot_pending()
        };
        match is_due(self) {
            true => self.reset_if(is_due, Some(SnapshotReason::Initial)).await,
            false => Ok(()),
        }
    }

    /// Withdraws that request, since the target says where to resume.
    pub(crate) async fn withdraw_initial(&self) -> Result<(), StoreError> {
        let is_due = |it: &Self| {
            (it.cursor.snapshots().request()).is_some_and(|it| it.reason == SnapshotReason::Initial)
        };
        match is_due(self) {
            true => self.reset_if(is_due, None).await,
            false => Ok(()),
        }
    }

    /// Requests a snapshot of every table that replaces what the consumer has.
    pub(crate) async fn request_recovery(&self, cause: &CursorError) -> Result<(), StoreError> {
        let is_due = |it: &Self| {
            let (queue, log) = (it.cursor.snapshots(), &it.subscription.source.log);
            queue
                .request()
                .is_none_or(|it| it.reason != SnapshotReason::Recovery)
                && queue
                    .full_snapshot_start()
                    .is_none_or(|it| !log.can_read_from(it.at))
        };
        if is_due(self) {
            let cause = cause.to_string();
            let cause = cause.split([';', '.']).next().unwrap_or_default();
            tracing::warn!(
                "snapshot {}: copying every table again, since {cause}",
                self.cursor.label()
            );
            self.reset_if(is_due, Some(SnapshotReason::Recovery))
                .await?;
        }
        Ok(())
    }

    /// Starts the worker, and waits until any snapshot of every table has its position. The cursor
    /// is then at least there.
    pub(crate) async fn wait_for_full_snapshot(&self) -> Result<Option<ResumeToken>, StoreError> {
        self.start_worker().await?;
        let queue = self.cursor.snapshots();
        queue
            .watch()
            .until(|| !queue.is_full_snapshot_pending())
            .await;
        Ok(self.move_to_full_snapshot())
    }

    pub(crate) fn move_to_full_snapshot(&self) -> Option<ResumeToken> {
        (self.cursor.snapshots().full_snapshot_start()).inspect(|it| self.cursor.confirm(*it))
    }

    /// Starts the worker if there is anything to do.
    pub(crate) async fn start_worker(&self) -> Result<(), StoreError> {
        let (subscription, queue) = (&self.subscription, self.cursor.snapshots());
        if subscription.is_retired()
            || queue.is_adopted()
            || !subscription.stored.role().is_active()
        {
            return Ok(());
        }
        queue.set_rules(self.covered_rules());
        let is_running = || {
            queue.has_worker()
                && (subscription.source.snapshots).has_version(self.cursor.label(), &self.version())
        };
        if !queue.is_active() || is_running() {
            return Ok(());
        }
        let own = self.clone();
        STATE_WRITES.run(move || own.start_worker_now()).await
    }

    fn start_worker_now(&self) -> Result<(), StoreError> {
        let subscription = &self.subscription;
        let refused =
            |cause: String| StoreError::Refused(format!("cannot start a snapshot: {cause}"));
        let filter = TableFilter::compile(std::slice::from_ref(&subscription.rules));
        let own = Arc::new(filter.map_err(|it| refused(it.to_string()))?);
        let role = subscription.stored.role();
        // The lease may have ended while this waited for its thread.
        if !role.is_active() {
            return Ok(());
        }
        if role.lease().is_some() {
            self.cursor.snapshots().require_sharing();
        }
        let job = SnapshotJob {
            role,
            label: self.cursor.label().to_owned(),
            version: self.version(),
            queue: Arc::clone(self.cursor.snapshots()),
            filters: [own]
                .into_iter()
                .chain(self.client_filter.clone().map(|it| it.1))
                .collect(),
            covered_rules: self.covered_rules().cloned(),
            rules: Arc::clone(&subscription.changes),
            consumer: subscription.snapshot_consumer,
        };
        (subscription.source.snapshots.start(job)).map_err(|it| refused(it.to_string()))
    }

    /// The filter, if the tables that a reload adds to it are copied.
    fn covered_rules(&self) -> Option<&TableRules> {
        (self.subscription.snapshot != SnapshotMode::Never).then_some(&self.subscription.rules)
    }

    fn version(&self) -> String {
        let filter = self.client_filter.as_ref().map_or("", |(text, _)| text);
        format!("{} {filter}", self.subscription.index)
    }

    async fn reset_if(
        &self,
        is_due: fn(&Self) -> bool,
        reason: Option<SnapshotReason>,
    ) -> Result<(), StoreError> {
        let own = self.clone();
        let reset = move || {
            let (snapshots, cursor) = (&own.subscription.source.snapshots, &own.cursor);
            // Another connection of the same client may have been faster.
            snapshots.while_stopped(cursor.label(), || match is_due(&own) {
                true => cursor.snapshots().reset(reason),
                false => Ok(()),
            })
        };
        STATE_WRITES.run(reset).await
    }
}
