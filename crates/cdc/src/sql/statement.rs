//! The result of parsing a statement.

use std::fmt;

use binlog::table::TableName;

use super::list::NameList;

/// A table, view, sequence, routine, trigger or event, in UTF-8 and in the case written.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ObjectName {
    pub database: String,
    pub name: String,
}

impl ObjectName {
    /// A table of the `mysql` database.
    pub(super) fn system(table: &str) -> Self {
        Self {
            database: "mysql".to_owned(),
            name: table.to_owned(),
        }
    }
}

impl From<&ObjectName> for TableName {
    fn from(object: &ObjectName) -> Self {
        Self {
            database: object.database.clone(),
            table: object.name.clone(),
        }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.name)
    }
}

/// The verb of a DDL statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Create,
    Alter,
    Drop,
    Rename,
    Truncate,
    /// ANALYZE, OPTIMIZE, REPAIR or FLUSH TABLES.
    Maintain,
}

/// The kind of object that a DDL statement acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Table,
    Index,
    View,
    Sequence,
    Trigger,
    /// A procedure, function, package or library.
    Routine,
    Event,
}

/// DDL on one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Definition {
    pub action: Action,
    pub kind: ObjectKind,
    /// The object, or for an index or trigger its table.
    pub name: ObjectName,
    pub renamed_to: Option<ObjectName>,
    /// The table that a partition is exchanged with, or converted to or from.
    pub partner: Option<ObjectName>,
    /// What it copies from or is built on: LIKE, SELECT, a MERGE table's UNION, a default's sequence.
    /// The parents of its foreign keys do not count.
    pub read: Vec<ObjectName>,
}

/// What statement-format DML does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataVerb {
    /// Also REPLACE and LOAD DATA.
    Insert,
    Update,
    Delete,
}

/// The kind of a statement, with the objects that it names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    /// BEGIN, COMMIT, ROLLBACK, XA and savepoints.
    Transaction,
    /// Names no table or database: most of FLUSH, tablespaces, ALTER INSTANCE, a lone comment.
    Instance,
    /// Changes a table of the `mysql` database without naming it: `user` for accounts, roles and
    /// grants, `servers` for foreign servers, `func` for loadable functions.
    System(ObjectName),
    Database {
        action: Action,
        name: String,
    },
    Definition(Box<Definition>),
    /// DROP, RENAME or maintenance of one or more tables, views or sequences.
    List(NameList),
    /// The one statement that belongs to a table and does not name it.
    DropTrigger {
        trigger: ObjectName,
        /// The offset at which ` IF EXISTS` would go, unless it is there.
        if_exists_at: Option<usize>,
    },
    /// Statement-format DML. A table counts as written if only the schema could tell that it is
    /// not.
    Data {
        verb: DataVerb,
        written: Vec<ObjectName>,
        read: Vec<ObjectName>,
    },
    /// `SELECT db.f()`, which stands for whatever the stored function changed.
    Call,
    Unknown,
}

impl Statement {
    pub(super) fn definition(action: Action, kind: ObjectKind, name: ObjectName) -> Self {
        Self::Definition(Box::new(Definition {
            action,
            kind,
            name,
            renamed_to: None,
            partner: None,
            read: Vec::new(),
        }))
    }

    /// The objects that the statement changes.
    pub fn written(&self) -> Vec<&ObjectName> {
        match self {
            Self::System(table) => vec![table],
            Self::Definition(definition) => std::iter::once(&definition.name)
                .chain(&definition.renamed_to)
                .chain(&definition.partner)
                .collect(),
            Self::List(list) => list.items.iter().flat_map(|item| item.names()).collect(),
            Self::Data { written, .. } => written.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Whether it writes only Amazon RDS's own tables, which RDS logs as statements whatever the
    /// `binlog_format`.
    pub(crate) fn is_rds_housekeeping(&self) -> bool {
        let is_own = |table: &ObjectName| {
            let prefix = table.name.get(..4).unwrap_or_default();
            table.database.eq_ignore_ascii_case("mysql") && prefix.eq_ignore_ascii_case("rds_")
        };
        matches!(self, Self::Data { written, .. } if written.iter().all(is_own))
    }

    /// The tables that it needs and leaves unchanged.
    pub fn read(&self) -> &[ObjectName] {
        match self {
            Self::Definition(definition) => &definition.read,
            Self::Data { read, .. } => read,
            _ => &[],
        }
    }

    /// The tables or views whose rows it uses, without one that it creates.
    pub(crate) fn existing(&self) -> impl Iterator<Item = &ObjectName> {
        let written = match self {
            Self::Data { written, .. } => &written[..],
            _ => &[],
        };
        written.iter().chain(self.read())
    }

    /// Every table that it writes or reads, once each, or `None` if they cannot be determined.
    pub fn tables(&self) -> Option<Vec<ObjectName>> {
        if matches!(self, Self::DropTrigger { .. } | Self::Call | Self::Unknown) {
            return None;
        }
        let mut seen = std::collections::HashSet::new();
        let names = self.written().into_iter().chain(self.read());
        Some(names.filter(|name| seen.insert(*name)).cloned().collect())
    }
}
