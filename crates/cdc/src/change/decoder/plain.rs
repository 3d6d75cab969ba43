//! The fast path for a plain transaction: passes its changes straight to a consumer.

use binlog::batch::BatchEntry;
use binlog::event::EventType;
use binlog::gtid::{Gtid, GtidSet};
use binlog::gtid_event::CommitOrder;
use binlog::position::LogOffset;
use binlog::reader::ByteReader;
use binlog::rows::Operation;
use binlog::table::RowsHeader;

use super::ChangeDecoder;
use crate::change::rules::Skip;
use crate::change::splitter::FileBatch;
use crate::change::statement::CanalEventType;
use crate::change::tables::LayoutStatus;
use crate::change::{Change, ChangeBody, CopyState, ResumeToken, Rows};
use crate::snapshot::ChunkMarks;

impl ChangeDecoder {
    /// Whether [`ChangeDecoder::decode_plain`] gives the same changes as the general path.
    pub(crate) fn has_plain_path(&self) -> bool {
        self.rules().conditions.is_empty() && !self.config.needs.is_mirror && !self.is_copying()
    }

    /// Passes each change of the plain transaction at `token` to `take`, and moves `token` past
    /// those that it accepts. Returns `None` where the general path must continue, which includes
    /// every error. The executed `gtids` must include `gtid`.
    #[inline(always)]
    pub(crate) fn decode_plain(
        &mut self,
        (source, events): (&FileBatch, &[BatchEntry]),
        (gtid, gtids): (Option<Gtid>, &GtidSet),
        token: &mut ResumeToken,
        take: &mut impl FnMut(&Change<'_>) -> bool,
    ) -> Option<()> {
        let Self {
            config,
            tables,
            block,
            transaction,
            ..
        } = self;
        let (batch, [first, second, .., last]) = (&*source.batch, events) else {
            return None;
        };
        let (format, at) = (&**batch.format(), token.at);
        let begin_index = usize::from(second.kind == EventType::QUERY);
        let begin = &events[begin_index];
        (transaction.gtid, transaction.order) = (gtid, CommitOrder::of(batch.event(first)));
        transaction.thread = match begin.kind {
            EventType::QUERY => Some(ByteReader::new(batch.event(begin).body()).u32().ok()?),
            _ => None,
        };
        let (needs, rules, transaction) = (config.needs, &*config.rules, &*transaction);
        let takes_markers = needs.markers
            || needs.counts_transactions
            || (!needs.no_markers && !rules.skips(Skip::Transaction));
        let mut deliver = |body: ChangeBody<'_>, entry: &BatchEntry, next: ResumeToken| {
            let change = Change {
                body,
                file: &source.file_name,
                event_info: source.event_info(entry),
                transaction,
                gtids,
                commit_time: batch.event(last).timestamp(),
                token: next,
            };
            take(&change).then(|| *token = next)
        };
        let before = |index: usize| ResumeToken {
            event: index as u64,
            ..ResumeToken::before(at)
        };
        let (mut has_delivered, id_len) = (false, format.table_id_len());
        tables.end_statement();
        for (index, entry) in (0..).zip(&events[..events.len() - 1]).skip(begin_index + 1) {
            let event = batch.event(entry);
            if entry.kind == EventType::TABLE_MAP {
                tables.map(event, format, &mut config.tables).ok()?;
                continue;
            }
            let table_id = RowsHeader::parse(event, id_len).ok()?.table_id;
            let (table, operation) = (tables.find(table_id)?, Operation::of(event));
            let is_skipped = !rules.skip.is_empty()
                && (CanalEventType::from(operation).skipped_by()).is_some_and(|it| rules.skips(it));
            if is_skipped && (format.version.is_mariadb() || rules.columns.has_conditions()) {
                return None;
            }
            if tables.get(table).passes() && !is_skipped {
                let offset = batch.start_of(entry);
                let status =
                    tables.resolve(table, LogOffset { offset, ..at }, &config.schemas, rules);
                let layout = match status {
                    Ok(LayoutStatus::Ready) => tables
                        .get(table)
                        .layout()
                        .filter(|it| it.row_rules.is_none())?,
                    _ => return None,
                };
                (block.open(batch.bytes(), event, format, layout.cell_sizes.len())).ok()?;
                block.advance(&layout.cell_sizes, usize::MAX).ok()?;
                if block.has_more() || block.row_count == 0 || layout.is_versioned() {
                    return None;
                }
                if !std::mem::replace(&mut has_delivered, true) && takes_markers {
                    deliver(ChangeBody::Begin, begin, before(begin_index + 1))?;
                }
                let rows = Rows {
                    layout,
                    operation,
                    table_id,
                    start: before(index),
                    copy_state: CopyState::Complete,
                    marks: ChunkMarks::default(),
                    block,
                    numbers: &[],
                    tables,
                    table,
                };
                deliver(ChangeBody::Rows(rows), entry, before(index + 1))?;
            }
            if entry.txn_flags.ends_statement() {
                tables.end_statement();
            }
        }
        let end = ResumeToken::before(source.at(batch.end_of(last)));
        let xid = ByteReader::new(batch.event(last).body()).u64().ok()?;
        if has_delivered && takes_markers {
            deliver(ChangeBody::Commit(xid), last, end)?;
        }
        *token = end;
        Some(())
    }

    /// Call it before a run of [`ChangeDecoder::decode_plain`].
    pub(crate) fn begin_plain(&mut self) {
        self.transaction.xa = None;
    }
}
