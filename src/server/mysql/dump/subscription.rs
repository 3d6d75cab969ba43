//! The version of a subscription that a dump uses, and its record in the filter history.

use std::sync::Arc;

use binlog::position::LogOffset;
use cdc::filter::rewrite::{ColumnFilter, ReplicaColumnRules};
use cdc::filter::{Matcher, TableFilter};

use super::DumpError;
use super::session::{DumpClient, DumpFilter, EarlierFilter};
use crate::feed::{ReplicaSession, ResumePoint, STATE_WRITES};
use crate::runtime;
use crate::server::ServedSubscription;
use crate::server::mysql::MySqlConnection;
use crate::store::{LogPosition, StoreError};

/// The version of its subscription that a client is served under, from its start or from a reload.
pub(super) struct ActiveSubscription {
    pub served: Arc<ServedSubscription>,
    /// `None` unless the client is a replica.
    replica: Option<ReplicaSession>,
}

impl ActiveSubscription {
    /// Must return before anything from `position` on is sent.
    pub(super) async fn open(
        connection: &MySqlConnection,
        served: Arc<ServedSubscription>,
        client: DumpClient,
        position: &LogPosition,
        resume: ResumePoint,
    ) -> Result<(Self, DumpFilter), DumpError> {
        let is_filtered = check_chained_relay(connection, &served)?;
        check_resumable(&served, client, resume == ResumePoint::Inside)?;
        let (stored, at) = (Arc::clone(&served.stored), position.log_offset());
        let prepared = position.executed.prepared.clone();
        let record = move || {
            let replica = client
                .replica_id
                .map(|server_id| stored.begin_session(server_id, at, resume));
            let replica = replica.transpose()?;
            let is_earlier = |at| replica.is_some_and(|it| stored.earlier_rules(it, at).is_some());
            let has_earlier_xa = prepared.values().any(|xa| is_earlier(xa.at));
            Ok::<_, StoreError>((replica, has_earlier_xa, stored.skipped_txns()))
        };
        let (replica, has_earlier_xa, skipped_txns) = STATE_WRITES.run(record).await?;
        // The client would commit the part that it has.
        if resume == ResumePoint::Inside && skipped_txns.contains(&at) {
            return Err(DumpError::Fatal(format!(
                "the client has part of the transaction at {position}, which `binrelay step` has \
                 skipped; point it at that position, so that it drops the part"
            )));
        }
        let active = Self { served, replica };
        let first_txn = active.earlier_filter(at).await?;
        let (changes, schemas) = (&active.served.changes, &active.served.source.schemas);
        let columns = ReplicaColumnRules::new(changes.columns.clone(), changes, schemas);
        let filter = DumpFilter {
            columns: columns.map(|it| ColumnFilter::new(it, Some(&connection.core.row_indexes))),
            index: active.served.index,
            // If an earlier filter emptied an XA transaction, its commit must be emptied too.
            rewrites: is_filtered || has_earlier_xa || first_txn.is_some(),
            first_txn,
            skipped_txns,
        };
        Ok((active, filter))
    }

    /// The filter that the replica must get the transaction at `at` with, unless that is the
    /// current one.
    pub(super) async fn earlier_filter(
        &self,
        at: LogOffset,
    ) -> Result<Option<EarlierFilter>, DumpError> {
        let (stored, Some(replica)) = (Arc::clone(&self.served.stored), self.replica) else {
            return Ok(None);
        };
        let served = Arc::clone(&self.served);
        let compile = move || {
            stored.earlier_rules(replica, at).map(|rules| {
                let columns = served.changes.columns.with_texts(&rules.columns)?;
                let tables = TableFilter::compile(&[rules.tables]).map_err(|it| it.to_string())?;
                Ok::<_, String>((
                    tables,
                    ReplicaColumnRules::new(columns, &served.changes, &served.source.schemas),
                ))
            })
        };
        let filter = (runtime::spawn_blocking(compile).await.transpose()).map_err(|error| {
            DumpError::Fatal(format!(
                "the filter that began this transaction is not valid: {error}"
            ))
        })?;
        Ok(filter.map(|(tables, columns)| EarlierFilter {
            matcher: Matcher::new(Arc::new(tables)),
            columns: columns.map(|it| ColumnFilter::new(it, None)),
        }))
    }

    /// Records how far a replica was served.
    pub(super) async fn close(&self, connection: &MySqlConnection, sent_until: LogOffset) {
        let (stored, Some(replica)) = (Arc::clone(&self.served.stored), self.replica) else {
            return;
        };
        tracing::info!("{connection}: the replica has disconnected");
        let record = move || stored.end_session(replica, sent_until);
        if let Err(error) = STATE_WRITES.run(record).await {
            tracing::warn!("{connection}: {error}");
        }
    }
}

/// Rewritten rows have other lengths than the log's, so no offset inside a transaction says what a
/// client has of it. A replica asks for such an offset whenever it is cut off.
pub(super) fn check_resumable(
    subscription: &ServedSubscription,
    client: DumpClient,
    starts_inside: bool,
) -> Result<(), DumpError> {
    let remedy = match client.replica_id {
        Some(_) if !client.by_gtid => {
            "replicate by GTID, with SOURCE_AUTO_POSITION = 1 or MASTER_USE_GTID = slave_pos"
        }
        _ if starts_inside => "start where a transaction does, or use GTIDs",
        _ => return Ok(()),
    };
    subscription.changes.columns.first_key().map_or(Ok(()), |key| {
        Err(DumpError::Fatal(format!(
            "subscription {} has `{key}`, which rewrites rows, so a client cannot resume inside a transaction by \
             file and position; {remedy}",
            subscription.name
        )))
    })
}

/// Returns whether the subscription is filtered, or an error if so and the client is a relay.
pub(super) fn check_chained_relay(
    connection: &MySqlConnection,
    subscription: &ServedSubscription,
) -> Result<bool, DumpError> {
    let matcher = connection.core.matcher.borrow();
    let is_filtered = !matcher.filter().is_unfiltered(subscription.index)
        || !subscription.changes.columns.is_empty();
    if is_filtered && connection.program == "binrelay" {
        return Err(DumpError::Fatal(
            "a relay stores its source's files whole, so it cannot follow a filtered \
             subscription; give it an unfiltered one"
                .into(),
        ));
    }
    Ok(is_filtered)
}
