//! What another server needs to run a statement as the source did.

use binlog::format::FormatDescription;
use binlog::query::QueryEvent;
use binlog::session::SessionVars;

use crate::change::TableSelection;
use crate::filter::statement::{StatementVerdict, SubscriptionFilter};
use crate::limits;

/// A statement's original text and session state.
#[derive(Debug, Clone)]
pub struct ReplayContext {
    /// In the session's character set, and without the tables of a list that the filter excludes.
    pub text: Vec<u8>,
    pub session: SessionVars,
    /// The event's status variables, each with its code.
    pub variables: Vec<(u8, Vec<u8>)>,
    /// The error that the statement ended with on the source, or zero.
    pub error_code: u16,
    /// For a snapshot's definition, session variables by name, with their values as SQL.
    pub named_variables: Vec<(String, String)>,
}

impl ReplayContext {
    /// For a statement in UTF-8 that replaces `query`, and needs nothing else from its session.
    pub(crate) fn of_text(text: &str, query: &QueryEvent<'_>, format: &FormatDescription) -> Self {
        Self {
            text: text.into(),
            session: SessionVars {
                client_collation: 0,
                ..SessionVars::of(query, format)
            },
            variables: Vec::new(),
            named_variables: Vec::new(),
            error_code: query.error_code,
        }
    }

    /// `None` if a replica would not receive the statement. Fails if it mixes included and excluded
    /// tables.
    pub fn of(
        query: &QueryEvent<'_>,
        format: &FormatDescription,
        tables: &mut TableSelection,
    ) -> Result<Option<Self>, String> {
        let mut text = query
            .text(limits::get())
            .map_err(|it| it.to_string())?
            .into_owned();
        let database = String::from_utf8_lossy(query.database);
        for (matcher, index) in tables.filters() {
            let subscription = *index;
            let mut filter = SubscriptionFilter::new(matcher, subscription);
            match filter.statement_verdict(&text, &database, query.dialect(format)) {
                StatementVerdict::Keep => {}
                StatementVerdict::Drop => return Ok(None),
                StatementVerdict::Rewrite(shorter) => text = shorter,
                StatementVerdict::Stop(cause) => {
                    return Err(format!("{cause}, by matching the statement with skip_ddl"));
                }
            }
        }
        Ok(Some(Self {
            text,
            session: SessionVars::of(query, format),
            variables: SessionVars::variables(query),
            named_variables: Vec::new(),
            error_code: query.error_code,
        }))
    }
}
