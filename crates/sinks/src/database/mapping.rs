//! Maps a source table to a target's name, columns and key. No I/O.

pub mod check;

use std::rc::Rc;

use binlog::rows::RowBlock;
use binlog::table::TableName;
use cdc::change::layout::{LayoutCache, LayoutColumn, TableLayout};
use cdc::change::{Change, Rows};
use cdc::filter::NamePattern;
use cdc::schema::table::ColumnSchema;

use super::DatabaseSettings;
use super::added::{self, AddedColumn};
use super::lookup::Lookup;
use crate::reporter::Reporter;
use crate::{SinkError, full_name};

/// One `[[subscription.NAME.sink.mapping]]`.
#[derive(Debug, Clone, Default)]
pub struct Mapping<Options = ()> {
    pub tables: TableSelector,
    /// `None` selects the sink's default name.
    pub target: Option<TargetName>,
    /// The source columns that form the key. Empty means the primary key.
    pub key: Vec<String>,
    /// Pairs of a source column, in lower case, and its name in the target.
    pub columns: Vec<(String, String)>,
    /// Skips the columns that `columns` does not list. The key may still use them.
    pub only_listed_columns: bool,
    /// `add_columns`, and the mark if `on_delete` keeps rows.
    pub added: Vec<AddedColumn>,
    /// Only for Elasticsearch.
    pub lookups: Vec<Lookup>,
    pub options: Options,
}

/// The source tables that a mapping applies to.
#[derive(Debug, Clone, Default)]
pub enum TableSelector {
    #[default]
    All,
    /// `database.table`, in lower case.
    Named(String),
    Matching(NamePattern),
}

/// A name in which `{database}` and `{table}` stand for the source's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TargetName(String);

impl TargetName {
    pub fn parse(text: &str) -> Result<Self, String> {
        let rest = text.replace("{database}", "").replace("{table}", "");
        if text.is_empty() || rest.contains(['{', '}']) || text.contains(char::is_control) {
            return Err(format!(
                "{text:?} is not a target's name; write a name, in which {{database}} and \
                 {{table}} may stand for the source's"
            ));
        }
        Ok(Self(text.to_owned()))
    }

    /// The name as configured, with its placeholders.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Splits at the first `separator` in the configured name, such as the dot after a schema. Call
    /// it before [`Self::of`], since source names may contain that character too.
    pub fn split_once(&self, separator: char) -> Option<(Self, Self)> {
        let (first, second) = self.0.split_once(separator)?;
        Some((Self(first.to_owned()), Self(second.to_owned())))
    }

    pub fn of(&self, source: &TableName) -> String {
        let pieces = self.0.split("{database}");
        let pieces: Vec<_> = (pieces.map(|it| it.replace("{table}", &source.table))).collect();
        pieces.join(&source.database)
    }
}

impl<Options> Mapping<Options> {
    /// The name in a target whose names have one part. The default is `database.table`.
    pub(crate) fn target_of(&self, source: &TableName) -> String {
        match &self.target {
            Some(target) => target.of(source),
            None => full_name(source),
        }
    }

    pub(crate) fn marks_deleted(&self) -> bool {
        self.added.iter().any(AddedColumn::is_deletion_mark)
    }

    /// Whether the key has an added column, which keeps the rows of merged tables apart.
    pub(crate) fn has_added_key(&self) -> bool {
        let is_key = |name: &str| self.key.iter().any(|it| it.eq_ignore_ascii_case(name));
        self.added.iter().any(|it| is_key(&it.schema.name))
    }

    /// The target name that `columns` gives a column, under its current name or a former one.
    pub(crate) fn listed_name(&self, column: &ColumnSchema) -> Option<&String> {
        let listed = self.columns.iter().find(|it| has_had_name(column, &it.0));
        listed.map(|(_, target)| target)
    }
}

/// A mapping, applied to one version of a table.
#[derive(Debug)]
pub struct MappingPlan<Options = ()> {
    pub source: TableName,
    pub mapping: Mapping<Options>,
    /// The columns to write, in the source's order.
    pub columns: Vec<MappedColumn>,
    /// In key order. Empty if the mapping gives none and the table has no primary key.
    pub key: Vec<MappedColumn>,
    /// The table's layout with the mapping's added columns, if it has any.
    pub extended: Option<TableLayout>,
}

/// A source column and its name in the target.
#[derive(Debug, Clone)]
pub struct MappedColumn {
    pub field: LayoutColumn,
    pub name: String,
}

impl<Options: Clone> DatabaseSettings<Options> {
    pub(crate) fn mapping_of(&self, name: &TableName) -> Result<&Mapping<Options>, String> {
        let name = full_name(name);
        for mapping in &self.mappings {
            let matches = match &mapping.tables {
                TableSelector::All => true,
                TableSelector::Named(named) => *named == name.to_lowercase(),
                TableSelector::Matching(pattern) => {
                    pattern.matches(&name).map_err(|it| it.to_string())?
                }
            };
            if matches {
                return Ok(mapping);
            }
        }
        Ok(&self.fallback)
    }

    /// Whether an added column tells the rows of two tables apart, if they share a target.
    pub(crate) fn separates(&self, table: &TableName, other: &TableName) -> bool {
        let mappings = self.mapping_of(table).ok().zip(self.mapping_of(other).ok());
        mappings.is_some_and(|(a, b)| added::separate((&a.added, table), (&b.added, other)))
    }
}

/// Caches the [`MappingPlan`] of each table layout that a sink has seen.
pub struct PlanCache<Options = ()> {
    pub settings: DatabaseSettings<Options>,
    known: LayoutCache<Rc<MappingPlan<Options>>>,
    reporter: Rc<Reporter>,
}

impl<Options: Clone> PlanCache<Options> {
    pub(crate) fn new(settings: DatabaseSettings<Options>, reporter: Rc<Reporter>) -> Self {
        Self {
            settings,
            known: LayoutCache::default(),
            reporter,
        }
    }

    /// Fails with `Fatal` if the mapping does not fit the table. Warns about listed columns that
    /// the table does not have.
    pub(crate) fn of(
        &mut self,
        change: &Change<'_>,
        layout: &TableLayout,
    ) -> Result<Rc<MappingPlan<Options>>, SinkError> {
        if let Some(plan) = self.known.get(layout) {
            return Ok(Rc::clone(plan));
        }
        let TableName { database, table } = &layout.table.name;
        let plan = (self.settings.mapping_of(&layout.table.name))
            .and_then(|mapping| MappingPlan::new(mapping, layout))
            .map_err(|cause| change.stop(format_args!("{database}.{table}: {cause}")))?;
        for (listed, _) in &plan.mapping.columns {
            if find_column(layout, listed).is_none() {
                self.reporter.warn(&format!(
                    "the mapping of {database}.{table} names the column `{listed}`, which the \
                     table lacks or the subscription excludes"
                ));
            }
        }
        let plan = Rc::new(plan);
        self.known.insert(layout, Rc::clone(&plan));
        Ok(plan)
    }
}

impl<Options: Clone> MappingPlan<Options> {
    /// For a table of which only the name is known.
    pub(crate) fn of_added_columns(mapping: &Mapping<Options>, name: &TableName) -> Self {
        let layout = added::extend_layout(&TableLayout::without_columns(name), &mapping.added);
        let mapped = |field: &LayoutColumn| MappedColumn {
            field: *field,
            name: layout.column(field).name.clone(),
        };
        Self {
            source: name.clone(),
            mapping: mapping.clone(),
            columns: layout.fields.iter().map(mapped).collect(),
            key: Vec::new(),
            extended: Some(layout),
        }
    }

    /// The layout that its columns refer to. `own` is the table's.
    pub(crate) fn layout<'a>(&'a self, own: &'a TableLayout) -> &'a TableLayout {
        self.extended.as_ref().unwrap_or(own)
    }

    /// The rows for [`MappingPlan::layout`].
    pub(crate) fn rows<'a>(
        &'a self,
        change: &Change<'_>,
        own: Rows<'a>,
        block: &'a mut RowBlock,
    ) -> Rows<'a> {
        match &self.extended {
            Some(layout) => added::extend_rows((layout, &self.mapping.added), (change, own), block),
            None => own,
        }
    }

    /// `None` for a column of the source.
    pub(crate) fn added(&self, field: &LayoutColumn) -> Option<&AddedColumn> {
        let (added, width) = (
            &self.mapping.added,
            self.extended.as_ref()?.table.columns.len(),
        );
        added.get(field.index.checked_sub(width - added.len())?)
    }

    pub(crate) fn new(mapping: &Mapping<Options>, own: &TableLayout) -> Result<Self, String> {
        let extended =
            (!mapping.added.is_empty()).then(|| added::extend_layout(own, &mapping.added));
        let layout = extended.as_ref().unwrap_or(own);
        let listed: Vec<_> = (mapping.columns.iter())
            .filter_map(|(source, target)| Some((find_column(layout, source)?, target)))
            .collect();
        let listed_name =
            |field: &LayoutColumn| listed.iter().find(|it| it.0 == field).map(|it| it.1);
        let mapped = |field: &LayoutColumn| MappedColumn {
            field: *field,
            name: (listed_name(field).unwrap_or(&layout.column(field).name)).clone(),
        };
        let is_written = |it: &&LayoutColumn| {
            !mapping.only_listed_columns
                || listed_name(it).is_some()
                || it.index >= own.table.columns.len()
        };
        let columns: Vec<_> = layout
            .fields
            .iter()
            .filter(is_written)
            .map(mapped)
            .collect();
        let mut names = foldhash::HashSet::default();
        if let Some(twice) = columns.iter().find(|column| !names.insert(&column.name)) {
            return Err(format!(
                "two columns would be written as `{}`; rename one in the mapping's `columns`",
                twice.name
            ));
        }
        let key_part = |name: &String| {
            find_column(layout, name).map(mapped).ok_or_else(|| {
                format!(
                    "the mapping's `key` names `{name}`, which the table lacks or the \
                     subscription excludes; fix one of them, then run `binrelay reload`"
                )
            })
        };
        let key = match mapping.key.is_empty() {
            true => layout.key.iter().map(mapped).collect(),
            false => mapping.key.iter().map(key_part).collect::<Result<_, _>>()?,
        };
        Ok(Self {
            source: layout.table.name.clone(),
            mapping: mapping.clone(),
            columns,
            key,
            extended,
        })
    }
}

/// Ignores case. A renamed column is found by its former name, unless another column now has it.
pub(crate) fn find_column<'l>(layout: &'l TableLayout, name: &str) -> Option<&'l LayoutColumn> {
    let name = name.to_lowercase();
    let is_it = |other: &String| other.to_lowercase() == name;
    let fields = || layout.fields.iter();
    (fields().find(|it| is_it(&layout.column(it).name)))
        .or_else(|| fields().find(|it| layout.column(it).former_names.iter().any(is_it)))
}

/// Whether `name` is the column's current name or a former one. Ignores case.
pub(crate) fn has_had_name(column: &ColumnSchema, name: &str) -> bool {
    let mut names = [&column.name].into_iter().chain(&column.former_names);
    names.any(|it| it.to_lowercase() == name.to_lowercase())
}
