//! Finds out whether a client was sent an XA transaction that was prepared before its dump began.

use std::rc::Rc;

use binlog::position::LogOffset;
use cdc::filter::Matcher;
use cdc::filter::rewrite::{ColumnFilter, EventRewriter, RewriteError, SubscriptionFilter};

use super::DumpError;
use super::sender::{BinlogSender, SCHEMA_POLL};
use super::session::EarlierFilter;
use crate::feed::{LogReader, LogStep};
use crate::runtime;

impl BinlogSender<'_, '_> {
    /// For the transaction that the next event commits or rolls back.
    pub(super) async fn was_xa_sent(&self, xid: &str) -> Result<bool, DumpError> {
        let position = self.seek(self.reader.position()).await?;
        // It was prepared before the log began. The client has it from elsewhere, or will complain.
        let Some(xa) = position.executed.prepared.get(xid) else {
            return Ok(true);
        };
        let current = self.session.filter();
        if current.skipped_txns.contains(&xa.at) {
            return Ok(false);
        }
        let (mut matcher, index, columns) = match self.subscription.earlier_filter(xa.at).await? {
            Some(EarlierFilter { matcher, columns }) => (matcher, 0, columns),
            None => (
                Matcher::new(self.connection.core.matcher.borrow().filter().clone()),
                current.index,
                current
                    .columns
                    .as_ref()
                    .map(|it| ColumnFilter::new(it.rules.clone(), None)),
            ),
        };
        let mut filter = SubscriptionFilter::new(&mut matcher, index);
        let stopped =
            |error: RewriteError| DumpError::Fatal(format!("stopped at {position}: {error}"));
        let Some(mut columns) = columns else {
            return filter.keeps(xa).map_err(|it| stopped(it.into()));
        };
        columns.at = xa.at;
        filter.columns = Some(&mut columns);
        loop {
            match self.filter_again(xa.at, &mut filter).await? {
                Err(RewriteError::SchemaPending) => runtime::sleep(SCHEMA_POLL).await,
                outcome => return Ok(outcome.map_err(stopped)?.has_sent_xa(xid).unwrap_or(true)),
            }
        }
    }

    /// Whether any rows passed depends on their values, so this reads the transaction at `at`.
    async fn filter_again(
        &self,
        at: LogOffset,
        filter: &mut SubscriptionFilter<'_>,
    ) -> Result<Result<EventRewriter, RewriteError>, DumpError> {
        let (file, mut rewriter) = (self.seek(at).await?.file, EventRewriter::default());
        let mut reader = LogReader::new(Rc::clone(&self.connection.batch_cache), file, at.offset);
        while let LogStep::Events(range) = reader.next().await? {
            rewriter.begin_batch(&range.batch);
            for entry in range.entries() {
                let outcome = rewriter.rehearse(&range.batch, entry, filter);
                if outcome.is_err() || entry.txn_flags.ends_transaction() {
                    return Ok(outcome.map(|()| rewriter));
                }
            }
            let count = range.entries().len();
            reader.consume(range, count);
            runtime::yield_now().await;
        }
        Ok(Ok(rewriter))
    }
}
