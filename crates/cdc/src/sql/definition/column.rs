//! A column's definition: its name, type and attributes.

use binlog::charset::Charset;

use super::data_type::DefaultValue;
use super::{
    CharsetChoice, ClauseParser, ColumnClause, ColumnPosition, Index, IndexClause, IndexKind,
    IndexPart, PeriodEdge,
};
use crate::schema::collation;
use crate::sql::cursor::TokenCursor;

impl ClauseParser<'_> {
    /// Servers before 8.0 take `table.column` and `database.table.column`.
    pub(super) fn column_name(&mut self) -> Option<String> {
        self.cursor.eat(".");
        let mut name = self.cursor.name()?;
        while self.cursor.eat(".") {
            name = self.cursor.name()?;
        }
        Some(name)
    }

    /// What follows DEFAULT.
    pub(super) fn default_of(&mut self, column: &str) -> Option<DefaultValue> {
        let start = self.cursor.clone();
        let value = self.default_value()?;
        if value == DefaultValue::Expression {
            self.note_inputs(column, start);
        }
        Some(value)
    }

    fn note_inputs(&mut self, column: &str, expression: TokenCursor<'_>) {
        let names = self.names_since(expression);
        self.clauses.inputs.push((column.to_owned(), names));
    }

    /// The names from `expression` up to the parser's position, except those of functions.
    pub(super) fn names_since(&self, mut expression: TokenCursor<'_>) -> Vec<String> {
        let mut names = Vec::new();
        while expression.consumed_end() < self.cursor.consumed_end() {
            names.extend(expression.name().filter(|_| !expression.at("(")));
        }
        names
    }

    /// Parses from the column's type on. Keys declared on the column are added to the statement's.
    pub(super) fn column(&mut self, name: String, conditional: bool) -> Option<ColumnClause> {
        let is_serial = self.cursor.at("SERIAL");
        let mut column = ColumnClause {
            replaces: None,
            if_not_exists: conditional,
            name,
            data_type: self.data_type()?,
            collation: None,
            is_binary: false,
            nullable: None,
            default: None,
            auto_increment: false,
            generated: false,
            period: None,
            invisible: false,
            comment: None,
            position: None,
        };
        let mut keys = InlineKeys::default();
        if is_serial {
            make_serial(&mut column, &mut keys);
        }
        while !self.at_clause_end() {
            if !self.type_attribute(&mut column)? && !self.key_attribute(&mut column, &mut keys)? {
                self.other_attribute(&mut column)?;
            }
        }
        // MariaDB makes one key of `PRIMARY KEY UNIQUE`.
        keys.unique &= !(keys.primary && self.dialect.mariadb);
        for (declared, kind) in [
            (keys.primary, IndexKind::Primary),
            (keys.unique, IndexKind::Unique),
            (keys.foreign, IndexKind::Foreign),
        ] {
            if declared {
                let parts = vec![IndexPart {
                    column: Some(column.name.clone()),
                    ..IndexPart::default()
                }];
                let index = Index {
                    name: String::new(),
                    kind,
                    parts,
                    using_hash: false,
                };
                self.clauses.indexes.push(IndexClause {
                    index,
                    if_not_exists: conditional,
                });
            }
        }
        Some(column)
    }

    /// ALTER TABLE puts no comma before its partitioning.
    pub(super) fn at_clause_end(&self) -> bool {
        self.cursor.peek().is_none() || self.cursor.at_any(&[",", ")", ";", "PARTITION"])
    }

    fn type_attribute(&mut self, column: &mut ColumnClause) -> Option<bool> {
        let data_type = &mut column.data_type;
        let mut charset = None;
        if self.cursor.eat("UNSIGNED") {
            data_type.unsigned = true;
        } else if self.cursor.eat("ZEROFILL") {
            (data_type.unsigned, data_type.zerofill) = (true, true);
        } else if self.eat_charset_keyword() {
            if let CharsetChoice::Named(named) = self.charset()? {
                charset = Some(named);
            }
        } else if self.cursor.eat("COLLATE") {
            column.collation = self.collation()?;
            charset = column.collation.as_deref().and_then(collation::charset_of);
        } else if self.cursor.eat("BINARY") {
            column.is_binary = true;
        } else if self.cursor.eat("ASCII") {
            charset = Some(Charset::Latin1);
        } else if self.cursor.eat("UNICODE") {
            charset = Some(Charset::Ucs2);
        } else if self.cursor.eat("BYTE") {
            charset = Some(Charset::Binary);
        } else {
            return Some(false);
        }
        if data_type.kind.has_charset() {
            data_type.charset = charset.or(data_type.charset);
        }
        Some(true)
    }

    fn key_attribute(&mut self, column: &mut ColumnClause, keys: &mut InlineKeys) -> Option<bool> {
        if self.cursor.eat("UNIQUE") {
            self.cursor.eat("KEY");
            keys.unique = true;
        } else if self.cursor.eat_any(&["PRIMARY", "KEY"]) {
            keys.primary = true;
        } else if self.cursor.eat_phrase(&["SERIAL", "DEFAULT", "VALUE"]) {
            make_serial(column, keys);
        } else if self.cursor.eat("REFERENCES") {
            let name = keys.constraint.take().unwrap_or_default();
            let key = self.reference(name, vec![column.name.clone()])?;
            // MySQL ignored this form until 9.0.
            keys.foreign = self.dialect.mariadb || self.dialect.server_version >= 90_000;
            self.clauses
                .foreign_keys
                .extend(keys.foreign.then_some(key));
        } else if self.cursor.eat("CONSTRAINT") {
            if !self.cursor.at_any(&["CHECK", "REFERENCES"]) {
                keys.constraint = Some(self.cursor.name()?);
            }
        } else {
            return Some(false);
        }
        Some(true)
    }

    fn other_attribute(&mut self, column: &mut ColumnClause) -> Option<()> {
        let cursor = &mut self.cursor;
        if cursor.eat_phrase(&["NOT", "NULL"]) {
            column.nullable = Some(false);
        } else if cursor.eat("NULL") {
            column.nullable = Some(true);
        } else if cursor.eat("DEFAULT") {
            column.default = Some(self.default_of(&column.name)?);
        } else if cursor.eat("AUTO_INCREMENT") {
            (column.auto_increment, column.nullable) = (true, Some(false));
        } else if cursor.eat("COMMENT") {
            column.comment = Some(self.lossy_string()?).filter(|comment| !comment.is_empty());
        } else if cursor.eat_phrase(&["AS", "ROW"]) {
            let is_start = cursor.advance()?.is("START");
            column.period = Some(if is_start {
                PeriodEdge::Start
            } else {
                PeriodEdge::End
            });
            (column.generated, column.nullable) = (true, Some(false));
        } else if cursor.eat("AS") {
            column.generated = true;
            let start = cursor.clone();
            cursor.skip_item()?;
            self.note_inputs(&column.name, start);
        } else if cursor.at_any(&["VISIBLE", "INVISIBLE"]) {
            column.invisible = cursor.advance()?.is("INVISIBLE");
        } else if cursor.eat_phrase(&["WITH", "SYSTEM", "VERSIONING"]) {
            self.clauses.versioning.get_or_insert(true);
        } else if cursor.eat("FIRST") {
            column.position = Some(ColumnPosition::First);
        } else if cursor.eat("AFTER") {
            column.position = Some(ColumnPosition::After(self.column_name()?));
        } else if cursor.eat_any(&["COLUMN_FORMAT", "STORAGE", "="]) {
            // Their value may be the word DEFAULT.
            cursor.skip_item()?;
        } else {
            cursor.skip_item()?;
        }
        Some(())
    }
}

#[derive(Default)]
struct InlineKeys {
    primary: bool,
    unique: bool,
    foreign: bool,
    constraint: Option<String>,
}

fn make_serial(column: &mut ColumnClause, keys: &mut InlineKeys) {
    (column.auto_increment, column.nullable, keys.unique) = (true, Some(false), true);
}
