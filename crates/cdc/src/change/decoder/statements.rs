//! Decodes and filters statements, their variables, and the SQL that is logged beside rows.

use binlog::event::EventType;
use binlog::query::{QueryEvent, TxnControl, default_dialect, statement_text};
use binlog::session::SessionVars;

use super::{ChangeDecoder, CurrentEvent, PendingBody, PendingChange, StopCause};
use crate::change::rules::Skip;
use crate::change::statement::{
    self, CanalEventType, ReplayContext, StatementBuilder, StatementChange, StatementContext,
    StatementRole,
};
use crate::change::{EventInfo, ResumeToken};
use crate::executed::xid_key;

/// Bounds the variables that wait for their statement.
const CONTEXT_MAX: usize = 1 << 16;

/// The SQL in a ROWS_QUERY or ANNOTATE_ROWS event.
pub(super) struct RowsQuery {
    sql: bytes::Bytes,
    kind: EventType,
    place: EventInfo,
    token: ResumeToken,
}

impl ChangeDecoder {
    pub(super) fn statement(&mut self, current: CurrentEvent<'_>) -> Result<(), StopCause> {
        let batch = &current.source.batch;
        let query = QueryEvent::parse(batch.event(current.entry))?;
        if self.config.needs.is_mirror
            && let Some(zone) = SessionVars::time_zone(&query)
        {
            zone.clone_into(&mut self.transaction.time_zone);
        }
        let statement = match query.control() {
            Some(control @ (TxnControl::Begin | TxnControl::XaStart(_))) => {
                self.transaction.thread =
                    Some(query.thread_id).filter(|_| self.transaction.snapshot.is_none());
                if let TxnControl::XaStart(xid) = control {
                    self.transaction.xa = Some(xid_key(xid));
                }
                if !self.config.tables.takes_all() {
                    self.database.extend_from_slice(query.database);
                }
                return self.open(current);
            }
            Some(TxnControl::Commit | TxnControl::XaEnd(_)) => return self.commit(current, 0),
            Some(TxnControl::XaCommit(xid)) => {
                self.transaction.xa = Some(xid_key(xid));
                let is_wanted = self.delivery.has_delivered && !self.config.needs.rows_only;
                let sql = String::from_utf8_lossy(query.raw_text).into_owned();
                is_wanted.then(|| {
                    StatementChange::new(StatementRole::XaCommit, CanalEventType::XaCommit, sql)
                })
            }
            Some(TxnControl::Rollback | TxnControl::XaRollback(_)) => None,
            None if self.is_already_delivered() => None,
            None => {
                let context_kind = match (self.is_rolled_back(), self.delivery.is_open) {
                    (true, _) => StatementContext::RolledBack,
                    (false, true) => StatementContext::InTransaction,
                    (false, false) => StatementContext::Standalone,
                };
                let mut builder = StatementBuilder {
                    config: &mut self.config,
                    at: current.at(),
                };
                builder.statement(&query, batch.format(), context_kind)?
            }
        };
        let mut context = std::mem::take(&mut self.delivery.context);
        let place = current.source.event_info(current.entry);
        let Some(mut statement) = statement else {
            return Ok(());
        };
        if !self.takes(current, place, &statement)? {
            return Ok(());
        }
        if statement.role == StatementRole::Data && self.config.needs.rows_only {
            return Err(statement::needs_rows(&statement, "this format holds only rows").into());
        }
        if self.config.needs.is_mirror {
            statement.replay = match statement.event_type {
                CanalEventType::Truncate => Some(ReplayContext::of_text(
                    &statement.sql,
                    &query,
                    batch.format(),
                )),
                _ => ReplayContext::of(&query, batch.format(), &mut self.config.tables)?,
            };
        }
        if statement.is_redacted {
            // Its variables may hold the passwords too.
            context.clear();
        }
        let mut item = self.item(current, PendingBody::Statement(Box::new(statement)));
        if !self.delivery.is_open {
            item.token = self.delivery.end;
        }
        for item in context.into_iter().chain([item]) {
            self.deliver(item);
        }
        Ok(())
    }

    pub(super) fn keep_context(&mut self, current: CurrentEvent<'_>) -> Result<(), StopCause> {
        if self.is_already_delivered() || self.config.needs.rows_only {
            return Ok(());
        }
        if self.delivery.context.len() == CONTEXT_MAX {
            return Err(format!("a statement has more than {CONTEXT_MAX} variables; set binlog_format=ROW on the source").into());
        }
        if let Some(sql) = statement::variable(current.source.batch.event(current.entry))? {
            let statement =
                StatementChange::new(StatementRole::Comment, CanalEventType::Query, sql);
            let item = self.item(current, PendingBody::Statement(Box::new(statement)));
            self.delivery.context.push(item);
        }
        Ok(())
    }

    pub(super) fn keep_rows_query(&mut self, current: CurrentEvent<'_>) {
        let is_wanted = !self.is_already_delivered()
            && !self.config.needs.rows_only
            && !self.rules().skips(Skip::StatementText);
        let batch = &current.source.batch;
        self.delivery.text = is_wanted.then(|| RowsQuery {
            sql: batch
                .bytes()
                .slice_ref(statement_text(batch.event(current.entry))),
            kind: current.entry.kind,
            place: current.source.event_info(current.entry),
            token: self.token(self.delivery.event + 1, 0),
        });
    }

    /// Called when the first of the statement's rows are about to be delivered.
    pub(super) fn deliver_rows_query(
        &mut self,
        current: CurrentEvent<'_>,
        text: RowsQuery,
    ) -> Result<(), StopCause> {
        let mut written = self.tables.of_statement().peekable();
        let Some(first) = written.peek().map(|known| &known.name) else {
            return Ok(());
        };
        let mut builder = StatementBuilder {
            config: &mut self.config,
            at: current.at(),
        };
        let has_no_secrets = |name| builder.config.rules.secrets_of(name).is_empty();
        if !written
            .all(|it| it.passes() && builder.has_all_columns(&it.name) && has_no_secrets(&it.name))
        {
            return Ok(());
        }
        // MariaDB logs no default database here, so a bare name counts as the written table's. With
        // column rules it always does, since a USE may follow BEGIN.
        let database = str::from_utf8(&self.database)
            .ok()
            .filter(|it| !it.is_empty() && builder.config.rules.columns.is_empty());
        let dialect = default_dialect(current.source.batch.format());
        if !builder.text_passes(&text.sql, database.unwrap_or(&first.database), dialect)? {
            return Ok(());
        }
        let sql = String::from_utf8_lossy(&text.sql).into_owned();
        let mut statement =
            StatementChange::new(StatementRole::Comment, CanalEventType::Query, sql);
        if text.kind == EventType::ROWS_QUERY {
            statement.table.clone_from(&first.table);
        }
        drop(written);
        if self.takes(current, text.place, &statement)? {
            self.deliver(PendingChange {
                content: PendingBody::Statement(Box::new(statement)),
                place: text.place,
                token: text.token,
            });
        }
        Ok(())
    }

    fn takes(
        &self,
        current: CurrentEvent<'_>,
        place: EventInfo,
        statement: &StatementChange,
    ) -> Result<bool, StopCause> {
        let StatementChange {
            event_type,
            database,
            table,
            ..
        } = statement;
        Ok(!statement.is_skipped(self.rules())
            && self.meets_conditions(current, || {
                current.facts(place, "ROWDATA", *event_type, database, table)
            })?)
    }
}
