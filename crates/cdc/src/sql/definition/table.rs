//! What CREATE TABLE and ALTER TABLE share: lists of columns and keys, and table options.

use super::{CharsetChoice, ClauseParser, ForeignKey, Index, IndexClause, IndexKind, IndexPart};

const CONSTRAINTS: &[&str] = &["PRIMARY", "UNIQUE", "FOREIGN", "CHECK"];

impl ClauseParser<'_> {
    /// A column, key or constraint. `conditional` is an IF NOT EXISTS that came before it.
    pub(super) fn element(&mut self, conditional: bool) -> Option<()> {
        if self.at_index_or_constraint() {
            return self.index_or_constraint();
        }
        let name = self.column_name()?;
        let column = self.column(name, conditional)?;
        self.clauses.columns.push(column);
        Some(())
    }

    /// PERIOD and VECTOR may also be the names of columns.
    fn at_index_or_constraint(&self) -> bool {
        let second_is = |words| self.cursor.peek_second().is_some_and(|it| it.is_any(words));
        self.cursor.at_any(CONSTRAINTS)
            || self
                .cursor
                .at_any(&["CONSTRAINT", "KEY", "INDEX", "FULLTEXT", "SPATIAL"])
            || (self.cursor.at("PERIOD") && second_is(&["FOR", "IF"]))
            || (self.cursor.at("VECTOR") && second_is(&["KEY", "INDEX", "("]))
    }

    fn index_or_constraint(&mut self) -> Option<()> {
        let (mut constraint, mut if_not_exists) = (None, false);
        if self.cursor.eat("CONSTRAINT") {
            if_not_exists = self.cursor.eat_existence_test();
            if !self.cursor.at_any(CONSTRAINTS) {
                constraint = Some(self.column_name()?);
            }
        }
        let kind = match self.cursor.advance()? {
            word if word.is("CHECK") => return self.skip_clause(),
            word if word.is("PERIOD") => return self.period(),
            word if word.is("PRIMARY") => IndexKind::Primary,
            word if word.is("UNIQUE") => IndexKind::Unique,
            word if word.is("FOREIGN") => IndexKind::Foreign,
            _ => IndexKind::Plain,
        };
        self.cursor.eat_any(&["KEY", "INDEX"]);
        if_not_exists |= self.cursor.eat_existence_test();
        let own_name = if self.cursor.at_any(&["(", "USING"]) {
            None
        } else {
            Some(self.column_name()?)
        };
        // Since 8.0.16 MySQL no longer names a foreign key after its index.
        let takes_index_name = self.dialect.mariadb || self.dialect.server_version < 80_016;
        let key_name = (constraint.clone()).or(own_name.clone().filter(|_| takes_index_name));
        let name = match kind {
            IndexKind::Foreign => constraint.or(own_name),
            _ => own_name.or(constraint),
        };
        let using_hash = self.index_type();
        let index = Index {
            name: name.unwrap_or_default(),
            kind,
            parts: Vec::new(),
            using_hash,
        };
        if kind == IndexKind::Foreign {
            let start = self.cursor.clone();
            let key = self.foreign_key(key_name.unwrap_or_default());
            self.clauses.foreign_keys.extend(key);
            self.cursor = start;
        }
        self.finish_index(index, if_not_exists)
    }

    /// Reads from its list of columns on.
    fn foreign_key(&mut self, name: String) -> Option<ForeignKey> {
        self.cursor.expect("(")?;
        let parts = self.list(Self::index_part)?;
        self.cursor.expect(")")?;
        self.cursor.expect("REFERENCES")?;
        self.reference(name, parts.into_iter().filter_map(|it| it.column).collect())
    }

    fn period(&mut self) -> Option<()> {
        self.cursor.skip_past("FOR")?;
        let name = self.cursor.name()?;
        self.cursor.expect("(")?;
        let edges = self.list(Self::index_part)?;
        self.periods.push((name, edges));
        self.cursor.expect(")")
    }

    /// A period in a key stands for its end and its start. One from an earlier statement is left to
    /// fail as an unknown column.
    pub(super) fn expand_periods(&mut self) {
        for (name, edges) in &self.periods {
            let is_period = |part: &mut IndexPart| {
                part.column
                    .as_ref()
                    .is_some_and(|it| it.eq_ignore_ascii_case(name))
            };
            for clause in &mut self.clauses.indexes {
                if clause.index.parts.pop_if(is_period).is_some() {
                    clause.index.parts.extend(edges.iter().rev().cloned());
                }
            }
        }
    }

    /// Consumes `USING x` if it is there, and returns whether that is HASH.
    pub(super) fn index_type(&mut self) -> bool {
        self.cursor.eat_any(&["USING", "TYPE"])
            && self.cursor.advance().is_some_and(|it| it.is("HASH"))
    }

    /// Reads an index from its list of parts on.
    pub(super) fn finish_index(&mut self, mut index: Index, if_not_exists: bool) -> Option<()> {
        self.cursor.expect("(")?;
        index.parts = self.list(Self::index_part)?;
        self.cursor.expect(")")?;
        while !self.at_clause_end() {
            if self.cursor.at("USING") {
                index.using_hash = self.index_type();
            } else {
                self.cursor.skip_item()?;
            }
        }
        self.clauses.indexes.push(IndexClause {
            index,
            if_not_exists,
        });
        Some(())
    }

    pub(super) fn index_part(&mut self) -> Option<IndexPart> {
        let mut part = IndexPart::default();
        if self.cursor.at("(") {
            let start = self.cursor.clone();
            self.cursor.skip_item()?;
            part.inputs = self.names_since(start);
        } else {
            part.column = Some(self.cursor.name()?);
            if self.cursor.eat("(") {
                part.prefix = Some(self.number()?);
                self.cursor.expect(")")?;
            }
        }
        self.skip_clause()?;
        Some(part)
    }

    pub(super) fn skip_clause(&mut self) -> Option<()> {
        while !self.at_clause_end() {
            self.cursor.skip_item()?;
        }
        Some(())
    }

    /// The options of a table or a database, up to the end or the partitioning.
    pub(super) fn all_options(&mut self) -> Option<()> {
        self.list(Self::options).map(drop)
    }

    /// Options up to the next comma.
    pub(super) fn options(&mut self) -> Option<()> {
        while !self.at_clause_end() {
            if self.eat_charset_keyword() {
                self.clauses.charset = Some(self.charset()?);
            } else if self.cursor.eat("COLLATE") {
                self.clauses.collation = self.collation()?;
                let named = CharsetChoice::of_collation(&self.clauses.collation);
                self.clauses.charset = named.or(self.clauses.charset);
            } else if self.cursor.eat("ENGINE") {
                self.cursor.eat("=");
                let name = String::from_utf8_lossy(self.cursor.advance()?.text).to_lowercase();
                self.clauses.engine = Some(name.trim_matches(['`', '"', '\'']).to_owned());
            } else if self.cursor.eat("COMMENT") {
                self.cursor.eat("=");
                self.clauses.comment = Some(self.lossy_string()?);
            } else if self.cursor.eat_phrase(&["WITH", "SYSTEM", "VERSIONING"]) {
                self.clauses.versioning = Some(true);
            } else {
                self.cursor.eat_any(&["=", "TABLESPACE"]);
                self.cursor.skip_item()?;
            }
        }
        Some(())
    }
}
