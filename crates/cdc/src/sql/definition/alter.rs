//! The clauses of ALTER TABLE.

use super::{CharsetChoice, ClauseParser, ColumnEdit, ColumnRef};

/// The words that open a clause which changes no column. Any other must be followed by `=`.
#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    "ALGORITHM", "ANALYZE", "AUTO_INCREMENT", "AUTOEXTEND_SIZE", "AVG_ROW_LENGTH", "CHAR",
    "CHARACTER", "CHARSET", "CHECK", "CHECKSUM", "COALESCE", "COLLATE", "COMMENT", "COMPRESSION",
    "CONNECTION", "DATA", "DEFAULT", "DELAY_KEY_WRITE", "DISABLE", "DISCARD", "ENABLE",
    "ENCRYPTION", "ENGINE", "ENGINE_ATTRIBUTE", "FORCE", "IMPORT", "INDEX",
    "INSERT_METHOD", "KEY_BLOCK_SIZE", "LOCK", "MAX_ROWS", "MIN_ROWS", "OPTIMIZE", "PACK_KEYS",
    "PAGE_CHECKSUM", "PARTITION", "PASSWORD", "REBUILD", "REMOVE", "REORGANIZE", "REPAIR",
    "ROW_FORMAT", "SECONDARY_ENGINE", "SECONDARY_ENGINE_ATTRIBUTE", "SECONDARY_LOAD",
    "SECONDARY_UNLOAD", "SEQUENCE", "STATS_AUTO_RECALC", "STATS_PERSISTENT", "STATS_SAMPLE_PAGES",
    "STORAGE", "TABLE_CHECKSUM", "TABLESPACE", "TRANSACTIONAL", "TRUNCATE", "UNION", "UPGRADE",
    "WITH", "WITHOUT",
];

impl ClauseParser<'_> {
    /// Stops at the partitioning, which comes last and changes no column.
    pub(super) fn alter_clauses(&mut self) -> Option<()> {
        if !self.cursor.at_end() {
            self.list(Self::alter_clause)?;
        }
        let last_words = ["PARTITION", "REMOVE"];
        (self.cursor.at_end() || self.cursor.at_any(&last_words)).then_some(())
    }

    fn alter_clause(&mut self) -> Option<()> {
        if self.cursor.eat("ADD") {
            self.add()
        } else if self.cursor.eat("DROP") {
            self.drop()
        } else if self.cursor.at_any(&["CHANGE", "MODIFY"]) {
            self.redefine()
        } else if self.cursor.eat("ALTER") {
            self.alter_column()
        } else if self.cursor.eat("RENAME") {
            self.rename()
        } else if self.cursor.eat("CONVERT") {
            self.convert()
        } else if self.cursor.eat_phrase(&["EXCHANGE", "PARTITION"]) {
            self.cursor.skip_past("TABLE")?;
            self.clauses.exchanged = Some(self.cursor.object_name()?);
            self.skip_clause()
        } else if self.cursor.eat_phrase(&["ORDER", "BY"]) {
            self.list(Self::skip_clause).map(drop)
        } else if self.cursor.at_any(OPTIONS) || self.cursor.peek_second()?.is("=") {
            self.options()
        } else {
            None
        }
    }

    fn add(&mut self) -> Option<()> {
        if self.cursor.at("PARTITION") {
            return Some(());
        }
        if self.cursor.eat_phrase(&["SYSTEM", "VERSIONING"]) {
            self.clauses.versioning = Some(true);
            return Some(());
        }
        self.cursor.eat("COLUMN");
        let conditional = self.cursor.eat_existence_test();
        if !self.cursor.eat("(") {
            return self.element(conditional);
        }
        self.list(|parser| parser.element(conditional))?;
        self.cursor.expect(")")
    }

    fn drop(&mut self) -> Option<()> {
        let cursor = &mut self.cursor;
        if cursor.eat_phrase(&["PRIMARY", "KEY"]) {
            self.clauses.dropped_indexes.push("PRIMARY".into());
        } else if cursor.eat_phrase(&["FOREIGN", "KEY"]) {
            cursor.eat_existence_test();
            let name = self.column_name()?;
            self.clauses.dropped_foreign_keys.push(name);
        } else if cursor.at_any(&["INDEX", "KEY", "CONSTRAINT"]) {
            let is_constraint = cursor.advance()?.is("CONSTRAINT");
            cursor.eat_existence_test();
            let name = self.column_name()?;
            if is_constraint {
                self.clauses.dropped_foreign_keys.push(name.clone());
            }
            self.clauses.dropped_indexes.push(name);
        } else if cursor.eat_phrase(&["SYSTEM", "VERSIONING"]) {
            self.clauses.versioning = Some(false);
        } else if !cursor.at_any(&["CHECK", "PARTITION"])
            && !cursor.eat_phrase(&["PERIOD", "FOR"])
            && !cursor.eat_phrase(&["PERIOD", "IF"])
        {
            let target = self.column_ref()?;
            self.clauses.dropped_columns.push(target);
            self.cursor.eat_any(&["RESTRICT", "CASCADE"]);
            return Some(());
        }
        self.skip_clause()
    }

    fn column_ref(&mut self) -> Option<ColumnRef> {
        self.cursor.eat("COLUMN");
        let if_exists = self.cursor.eat_existence_test();
        Some(ColumnRef {
            name: self.column_name()?,
            if_exists,
        })
    }

    fn redefine(&mut self) -> Option<()> {
        let renames = self.cursor.advance()?.is("CHANGE");
        let target = self.column_ref()?;
        let name = if renames {
            self.column_name()?
        } else {
            target.name.clone()
        };
        // IF EXISTS makes the keys declared on the column conditional too.
        let mut column = self.column(name, target.if_exists)?;
        column.replaces = Some(target);
        self.clauses.columns.push(column);
        Some(())
    }

    fn alter_column(&mut self) -> Option<()> {
        if self.cursor.at_any(&["INDEX", "KEY", "CHECK", "CONSTRAINT"]) {
            return self.skip_clause();
        }
        let target = self.column_ref()?;
        let touch = if self.cursor.eat_phrase(&["DROP", "DEFAULT"]) {
            ColumnEdit::Default(None)
        } else if self.cursor.eat_phrase(&["SET", "DEFAULT"]) {
            ColumnEdit::Default(Some(self.default_of(&target.name)?))
        } else if self.cursor.eat_phrase(&["SET", "INVISIBLE"]) {
            ColumnEdit::Invisible(true)
        } else if self.cursor.eat_phrase(&["SET", "VISIBLE"]) {
            ColumnEdit::Invisible(false)
        } else {
            return None;
        };
        self.clauses.edited_columns.push((target, touch));
        self.skip_clause()
    }

    fn rename(&mut self) -> Option<()> {
        let is_index = self.cursor.eat_any(&["INDEX", "KEY"]);
        if !is_index && !self.cursor.at("COLUMN") {
            self.cursor.eat_any(&["TO", "AS", "="]);
            // The statement has the table's new name already.
            return self.cursor.object_name().map(drop);
        }
        let target = self.column_ref()?;
        self.cursor.expect("TO")?;
        let name = self.column_name()?;
        if is_index {
            self.clauses.renamed_indexes.push((target.name, name));
        } else {
            self.clauses
                .edited_columns
                .push((target, ColumnEdit::Rename(name)));
        }
        Some(())
    }

    fn convert(&mut self) -> Option<()> {
        if self.cursor.eat("PARTITION") {
            self.cursor.skip_past("TABLE")?;
            self.clauses.split_off = Some(self.cursor.object_name()?);
        } else if self.cursor.eat("TABLE") {
            self.clauses.absorbed = Some(self.cursor.object_name()?);
            self.cursor.expect("TO")?;
        } else {
            (self.cursor.eat("TO") && self.eat_charset_keyword()).then_some(())?;
            let mut choice = self.charset()?;
            if self.cursor.eat("COLLATE") {
                self.clauses.convert_to_collation = self.collation()?;
                choice = CharsetChoice::of_collation(&self.clauses.convert_to_collation)
                    .unwrap_or(choice);
            }
            self.clauses.convert_to = Some(choice);
        }
        Some(())
    }
}
