//! The settings of a lookup, which adds rows of another table to a mapping's documents.

use binlog::table::TableName;

use super::DatabaseSettings;
use super::mapping::TargetName;
use crate::full_name;

/// One `[[subscription.NAME.sink.mapping.lookup]]`.
#[derive(Debug, Clone)]
pub struct Lookup {
    /// The link table, if there is one, and then the table whose rows are added.
    pub joins: Vec<Join>,
    pub shape: LookupShape,
    /// Each column and its field. Empty for all of them, under their own names.
    pub columns: Vec<(String, String)>,
}

/// A table, and how it is joined to the one before it.
#[derive(Debug, Clone)]
pub struct Join {
    /// `database.table`.
    pub table: TargetName,
    /// A column of the earlier table, and the one of this table that equals it.
    pub on: Vec<(String, String)>,
}

/// How the rows appear in a document.
#[derive(Debug, Clone)]
pub enum LookupShape {
    /// The columns of one row are fields of the document itself.
    Flat,
    Field {
        name: String,
        is_list: bool,
        /// Whether a row is its only column's value instead of an object.
        is_value: bool,
    },
}

impl Join {
    /// Whether it names `table` in a lookup of `main`.
    pub(crate) fn is_of(&self, main: &TableName, table: &TableName) -> bool {
        self.table.of(main).to_lowercase() == full_name(table).to_lowercase()
    }
}

impl<Options: Clone> DatabaseSettings<Options> {
    pub(crate) fn has_lookups(&self) -> bool {
        self.mappings.iter().any(|it| !it.lookups.is_empty())
    }

    /// Whether a lookup reads the table and no mapping matches it. It then has no target.
    pub(crate) fn is_only_looked_up(&self, name: &TableName) -> bool {
        let mut joins = (self.mappings.iter())
            .flat_map(|it| &it.lookups)
            .flat_map(|it| &it.joins);
        joins.any(|it| it.is_of(name, name))
            && self
                .mapping_of(name)
                .is_ok_and(|it| std::ptr::eq(it, &self.fallback))
    }
}
