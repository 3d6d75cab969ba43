//! Every version of every table, by log position.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use binlog::charset::Charset;
use binlog::position::LogOffset;
use binlog::table::TableName;

use super::Effect;
use super::lineage::Lineage;
use super::packed::{PackedName, PackedSchema};
use super::table::{TableSchema, folded};

/// The data behind a [`super::SchemaHistory`].
#[derive(Debug, Default)]
pub(super) struct SchemaVersions {
    /// By [`key`], and then one entry for each spelling of the name.
    pub(super) tables: BTreeMap<Arc<str>, Vec<TableVersions>>,
    /// The current state of each database, keyed in the same way.
    pub(super) databases: BTreeMap<String, Vec<DatabaseSchema>>,
    pub(super) changes: BTreeMap<LogOffset, Vec<PackedChange>>,
    /// Temporary tables by thread, with the positions at which they hide real tables from that
    /// thread.
    pub(super) temporary: HashMap<(u32, TableName), Vec<Range<LogOffset>>>,
    /// Whether `lower_case_table_names` is on, once the source has said.
    pub(super) folds_case: Option<bool>,
    /// Whether the source has listed its tables.
    pub(super) is_seeded: bool,
    /// The tables whose schemas must still be fetched from the source.
    pub(super) wanted: BTreeSet<TableName>,
}

/// A [`super::TableChange`] in compact form.
#[derive(Debug)]
pub(super) struct PackedChange {
    pub name: PackedName,
    pub effect: Effect,
    pub table: Option<PackedSchema>,
    pub renamed_from: Option<PackedName>,
}

/// What is known about a database.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct DatabaseSchema {
    pub name: String,
    pub charset: Option<Charset>,
    pub collation: Option<String>,
    /// Whether all its tables are known, so that any other name is free.
    pub is_listed: bool,
    pub is_dropped: bool,
    /// The last statement that made or changed it.
    pub defined_at: Option<LogOffset>,
}

/// The history of one table name. It is never empty.
#[derive(Debug)]
pub(super) struct TableVersions {
    pub name: PackedName,
    pub versions: Vec<TableVersion>,
}

/// One version of a table.
#[derive(Debug, Clone)]
pub(super) struct TableVersion {
    /// The version applies to events that start here or later.
    pub from: LogOffset,
    pub state: TableState,
    pub origin: VersionOrigin,
}

/// What is known about a table in one version.
#[derive(Debug, Clone)]
pub(super) enum TableState {
    Defined(PackedSchema),
    Absent,
    Unknown {
        reason: Arc<str>,
        lineage: Box<Lineage>,
    },
}

/// Where a version comes from. Only a statement changes a table, so the other versions also
/// describe the time before them, back to the last statement.
#[derive(Debug, Clone)]
pub(super) enum VersionOrigin {
    /// With its file and offset.
    Statement(Arc<str>),
    /// A placeholder until the source has been asked.
    Unconfirmed,
    /// Fetched from the source.
    Source,
}

/// How to treat a name that differs only in case from a known one, while the source's
/// `lower_case_table_names` is unknown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum NameLookup {
    /// The server found a table under it, so it is the known one.
    Existing,
    Exact,
}

impl TableState {
    pub(super) fn defined(table: &TableSchema) -> Self {
        Self::Defined(PackedSchema::new(table))
    }

    /// Unpacks the schema under the given name.
    pub(super) fn table(&self, name: &TableName) -> Option<TableSchema> {
        self.packed().map(|packed| packed.unpack(name))
    }

    pub(crate) fn packed(&self) -> Option<&PackedSchema> {
        match self {
            Self::Defined(table) => Some(table),
            _ => None,
        }
    }

    pub(super) fn lineage(&self, name: &TableName) -> Lineage {
        match self {
            Self::Defined(table) => Lineage::of(&table.unpack(name)),
            Self::Absent => Lineage::default(),
            Self::Unknown { lineage, .. } => Lineage::clone(lineage),
        }
    }

    /// The same state, with `more` added to its lineage.
    pub(crate) fn with_lineage(mut self, name: &TableName, more: &Lineage) -> Self {
        match &mut self {
            Self::Defined(packed) if !more.is_empty() => {
                let mut table = packed.unpack(name);
                more.apply_to(&mut table);
                return Self::defined(&table);
            }
            Self::Unknown { lineage, .. } => lineage.merge(more),
            _ => {}
        }
        self
    }
}

impl TableVersions {
    /// How many versions had begun by `at`.
    pub(crate) fn begun_by(&self, at: LogOffset) -> usize {
        self.versions.partition_point(|version| version.from <= at)
    }

    /// The version at `at` and the later ones that may also describe it, and the position of the
    /// statement that ends them.
    pub(super) fn candidates(&self, at: LogOffset) -> (&[TableVersion], Option<&str>) {
        let begun = self.begun_by(at);
        let mut later = self.versions.iter().enumerate().skip(begun);
        let next = later.find_map(|(index, version)| match &version.origin {
            VersionOrigin::Statement(place) => Some((index, &**place)),
            _ => None,
        });
        let end = next.map_or(self.versions.len(), |(index, _)| index);
        (
            &self.versions[begun.saturating_sub(1)..end],
            next.map(|(_, place)| place),
        )
    }

    /// Whether the table is known to exist at `at`.
    pub(super) fn exists_at(&self, at: LogOffset) -> bool {
        (self.candidates(at).0.iter()).any(|it| !matches!(it.state, TableState::Absent))
    }

    pub(super) fn version_at(&self, at: LogOffset) -> Option<&TableVersion> {
        self.versions[..self.begun_by(at)].last()
    }
}

/// Later than any event.
pub const NOW: LogOffset = LogOffset {
    file: u64::MAX,
    offset: u64::MAX,
};

/// A key in lower case that sorts a database's tables together.
fn key(database: &str, table: &str) -> String {
    [&folded(database), "\0", &folded(table)].concat()
}

fn lower_case(name: &TableName) -> TableName {
    TableName {
        database: folded(&name.database),
        table: folded(&name.table),
    }
}

impl SchemaVersions {
    pub(super) fn versions_of(
        &self,
        name: &TableName,
        at: LogOffset,
        lookup: NameLookup,
    ) -> Option<&TableVersions> {
        let spellings = self.tables.get(&*key(&name.database, &name.table))?;
        let exact = spellings
            .iter()
            .find(|table_history| table_history.name.is(name));
        let exists = |table_history: &&TableVersions| {
            table_history
                .version_at(at)
                .is_some_and(|it| !matches!(it.state, TableState::Absent))
        };
        let since = |table_history: &&TableVersions| {
            table_history.version_at(at).map(|version| version.from)
        };
        match (self.folds_case, lookup) {
            (Some(true), _) => spellings.iter().max_by_key(since),
            (None, NameLookup::Existing) => (exact.filter(exists))
                .or_else(|| spellings.iter().filter(exists).max_by_key(since))
                .or(exact),
            _ => exact,
        }
    }

    /// The name that the table is kept under, and its latest version.
    pub(super) fn latest(
        &self,
        name: &TableName,
        lookup: NameLookup,
    ) -> (TableName, Option<TableVersion>) {
        match self.versions_of(name, NOW, lookup) {
            Some(table_history) => (
                table_history.name.unpack(),
                table_history.versions.last().cloned(),
            ),
            None if self.folds_case == Some(true) => (lower_case(name), None),
            None => (name.clone(), None),
        }
    }

    /// Adds a version. `name` must come from [`SchemaVersions::latest`].
    pub(super) fn push(
        &mut self,
        name: &TableName,
        from: LogOffset,
        state: TableState,
        origin: VersionOrigin,
    ) {
        let version = TableVersion {
            from,
            state,
            origin,
        };
        let is_incomplete = match &version.state {
            TableState::Defined(table) => table.lacks_a_charset || table.lacks_inputs,
            TableState::Absent => false,
            TableState::Unknown { .. } => true,
        };
        if is_incomplete && !matches!(version.origin, VersionOrigin::Source) {
            self.wanted.insert(name.clone());
        } else {
            self.wanted.remove(name);
        }
        let (packed, key) = (PackedName::new(name), key(&name.database, &name.table));
        let key = if *packed.0 == key {
            Arc::clone(&packed.0)
        } else {
            key.into()
        };
        let spellings = (self.tables.entry(key)).or_insert_with(|| Vec::with_capacity(1));
        match spellings
            .iter_mut()
            .find(|table_history| table_history.name.is(name))
        {
            Some(table_history) => {
                // Most tables never get a third version.
                if table_history.versions.len() == 1 {
                    table_history.versions.reserve_exact(1);
                }
                table_history.versions.push(version);
            }
            None => spellings.push(TableVersions {
                name: packed,
                versions: vec![version],
            }),
        }
    }

    pub(super) fn database(&self, name: &str, lookup: NameLookup) -> Option<&DatabaseSchema> {
        let spellings = self.databases.get(&folded(name))?;
        let folds = self.folds_case.unwrap_or(lookup == NameLookup::Existing);
        spellings
            .iter()
            .find(|it| it.name == name)
            .or(spellings.last().filter(|_| folds))
    }

    /// Its character set and collation, as far as they are known.
    pub(super) fn database_defaults(&self, name: &str) -> (Option<Charset>, Option<String>) {
        let database = self.database(name, NameLookup::Existing);
        database.map_or((None, None), |it| (it.charset, it.collation.clone()))
    }

    pub(super) fn set_database(&mut self, database: DatabaseSchema) {
        let spellings = self.databases.entry(folded(&database.name)).or_default();
        spellings.retain(|it| it.name != database.name && self.folds_case != Some(true));
        spellings.push(database);
    }

    pub(super) fn is_temporary(&self, at: LogOffset, thread: u32, name: &TableName) -> bool {
        let spans = self.temporary.get(&(thread, name.clone()));
        spans.is_some_and(|spans| spans.iter().rev().any(|span| span.contains(&at)))
    }

    /// The tables that a database has now.
    pub(super) fn tables_in(&self, database: &str) -> Vec<TableName> {
        let first: Arc<str> = key(database, "").into();
        let is_other_spelling = |name: &str| match self.folds_case {
            Some(folds) => !folds && name != database,
            None => name != database && self.database(name, NameLookup::Exact).is_some(),
        };
        (self.tables.range(first.clone()..))
            .take_while(|(key, _)| key.starts_with(&*first))
            .flat_map(|(_, spellings)| spellings)
            .filter(|table_history| {
                table_history
                    .version_at(NOW)
                    .is_some_and(|it| !matches!(it.state, TableState::Absent))
            })
            .filter(|table_history| !is_other_spelling(table_history.name.database()))
            .map(|table_history| table_history.name.unpack())
            .collect()
    }

    /// Frees what no event from `start` on needs.
    pub(super) fn forget_before(&mut self, start: LogOffset) {
        self.changes = self.changes.split_off(&start);
        self.temporary.retain(|_, spans| {
            spans.retain(|span| span.end > start);
            !spans.is_empty()
        });
        self.databases.retain(|_, spellings| {
            spellings.retain(|it| !it.is_dropped || it.defined_at >= Some(start));
            !spellings.is_empty()
        });
        self.tables.retain(|_, spellings| {
            spellings.retain_mut(|table_history| {
                let begun = table_history.begun_by(start);
                let is_gone = table_history
                    .version_at(start)
                    .is_some_and(|it| matches!(it.state, TableState::Absent));
                table_history.versions.drain(
                    ..if is_gone {
                        begun
                    } else {
                        begun.saturating_sub(1)
                    },
                );
                !table_history.versions.is_empty()
            });
            !spellings.is_empty()
        });
    }
}
