//! Continues the parse of a DDL statement after its name.

use super::{
    CharsetChoice, ClauseParser, Clauses, DdlError, DdlResult, Index, IndexKind, TableBody,
};
use crate::sql::cursor::TokenCursor;
use crate::sql::{Action, ObjectKind, ParsedStatement, Statement};

impl ParsedStatement<'_> {
    /// For CREATE or ALTER DATABASE: the character set that it chooses, if any.
    pub(crate) fn database_charset(&self) -> Option<CharsetChoice> {
        let mut parser = ClauseParser::new(self.cursor.clone());
        parser.all_options().and(parser.clauses.charset)
    }

    /// For the same statements.
    pub(crate) fn database_collation(&self) -> Option<String> {
        let mut parser = ClauseParser::new(self.cursor.clone());
        parser.all_options().and(parser.clauses.collation)
    }

    /// For CREATE TABLE or CREATE SEQUENCE.
    pub(crate) fn table_body(&self) -> DdlResult<TableBody> {
        let mut parser = ClauseParser::new(self.cursor.clone());
        match &self.statement {
            Statement::Definition(it) if it.kind == ObjectKind::Sequence => parser.sequence_body(),
            _ => parser.table_body(),
        }
    }

    /// For ALTER TABLE, or the equivalent clauses for CREATE INDEX and DROP INDEX.
    pub fn alter_clauses(&self) -> DdlResult<Clauses> {
        let mut parser = ClauseParser::new(self.cursor.clone());
        let read = match &self.statement {
            Statement::Definition(it) if it.kind == ObjectKind::Index => {
                self.index_clauses(&mut parser, it.action)
            }
            _ => {
                parser.cursor.skip_lock_wait();
                parser.alter_clauses()
            }
        };
        parser.finish(read)
    }

    fn index_clauses(&self, parser: &mut ClauseParser<'_>, action: Action) -> Option<()> {
        let (name, using_hash) = (parser.cursor.name()?, parser.index_type());
        parser.cursor.expect("ON")?;
        parser.cursor.written_name()?;
        if action == Action::Drop || self.modifiers.or_replace {
            parser.clauses.dropped_indexes.push(name.clone());
        }
        let kind = match action {
            Action::Drop => return Some(()),
            _ if self.modifiers.is_unique => IndexKind::Unique,
            _ => IndexKind::Plain,
        };
        let index = Index {
            name,
            kind,
            parts: Vec::new(),
            using_hash,
        };
        parser.finish_index(index, self.modifiers.is_conditional)
    }
}

impl<'a> ClauseParser<'a> {
    fn new(cursor: TokenCursor<'a>) -> Self {
        Self {
            dialect: cursor.dialect(),
            cursor,
            clauses: Clauses::default(),
            periods: Vec::new(),
            respell: false,
        }
    }

    fn table_body(&mut self) -> DdlResult<TableBody> {
        if self.cursor.eat_like() {
            let model = self.cursor.object_name();
            return model
                .map(TableBody::Like)
                .ok_or_else(|| self.syntax_error());
        }
        let mut ahead = self.cursor.clone();
        while let Some(token) = ahead.advance() {
            if token.is_any(&["SELECT", "TABLE"])
                || (token.is("VALUES") && ahead.at_any(&["ROW", "("]))
            {
                return Err(DdlError::Query);
            }
        }
        let read = self.columns_and_options();
        self.finish(read)
            .map(|clauses| TableBody::Clauses(clauses.into()))
    }

    fn columns_and_options(&mut self) -> Option<()> {
        self.cursor.expect("(")?;
        self.list(|parser| parser.element(false))?;
        self.cursor.expect(")")?;
        self.all_options()?;
        if self.respell {
            self.clauses
                .columns
                .iter_mut()
                .for_each(|column| column.data_type.respell());
        }
        Some(())
    }

    /// A sequence is a table of one row, and its changes are logged as rows.
    fn sequence_body(&mut self) -> DdlResult<TableBody> {
        let mut value = "bigint(21)".to_owned();
        if self.cursor.skip_past("AS").is_some() {
            value = self
                .data_type()
                .ok_or_else(|| self.syntax_error())?
                .mysql_type();
            if self.cursor.eat("UNSIGNED") {
                value += " unsigned";
            }
        }
        let columns = format!(
            "(next_not_cached_value {value} NOT NULL, minimum_value {value} NOT NULL, \
             maximum_value {value} NOT NULL, start_value {value} NOT NULL, \
             increment bigint(21) NOT NULL, cache_size bigint(21) unsigned NOT NULL, \
             cycle_option tinyint(1) unsigned NOT NULL, cycle_count bigint(21) NOT NULL)"
        );
        ClauseParser::new(TokenCursor::new(columns.as_bytes(), "", self.dialect)).table_body()
    }

    fn finish(&mut self, read: Option<()>) -> DdlResult<Clauses> {
        read.ok_or_else(|| self.syntax_error())?;
        self.expand_periods();
        Ok(std::mem::take(&mut self.clauses))
    }

    fn syntax_error(&self) -> DdlError {
        DdlError::Syntax(self.cursor.consumed_end())
    }
}
