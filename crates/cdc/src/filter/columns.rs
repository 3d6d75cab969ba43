//! Decides which column lists, masks and row conditions apply to a table, and to each of its columns.

mod gh_ost;
mod problems;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeSet;
use std::iter::once;
use std::str::FromStr;

use binlog::table::TableName;
use jiff::tz::TimeZone;

pub use self::text::RuleText;
use super::rows::{Mask, MaskKey};
use super::tables::{NamePattern, RuleKind, base_tables};
use crate::schema::FutureSchema;
use crate::schema::table::{ColumnSchema, TableSchema};
use crate::sql::condition::{ColumnTest, Condition};

const INCLUDE_KEY: &str = "include_columns";

/// A column or a row must pass every rule that applies to its table.
#[derive(Debug, Clone, Default)]
pub struct ColumnRules {
    rules: Vec<ColumnRule>,
    pub mask_key: Option<MaskKey>,
    /// That of the TIMESTAMP constants in conditions. `None` is UTC.
    pub time_zone: Option<TimeZone>,
}

/// The value of `include_columns` or of `exclude_columns`.
#[derive(Debug, Clone, Default)]
pub struct ColumnLists(Vec<ColumnList>);

#[derive(Debug, Clone)]
struct ColumnRule {
    action: RuleAction,
    /// The tables, and the columns that the rule names.
    list: ColumnList,
}

#[derive(Debug, Clone)]
enum RuleAction {
    Include,
    Exclude,
    /// One for each listed column.
    Mask(Vec<Mask>),
    /// With its text.
    Rows(Condition<ColumnTest>, String),
}

#[derive(Debug, Clone)]
struct ColumnList {
    /// The table name or pattern as written.
    tables: String,
    /// The same in lower case, since a table's real name may look like a pattern.
    name: String,
    pattern: Option<NamePattern>,
    /// In lower case.
    columns: Vec<String>,
}

impl ColumnList {
    /// `name` is `db.table` in lower case. A pattern that hits its backtracking limit counts as a
    /// match.
    fn matches(&self, name: &str) -> bool {
        self.name == name || (self.pattern.as_ref()).is_some_and(|it| it.matches(name) != Ok(false))
    }

    fn has(&self, column: &str) -> bool {
        self.columns.contains(&column.to_lowercase())
    }

    /// Patterns with a backslash are compared with their case, since `\d` and `\D` differ.
    fn is_for_same_tables(&self, other: &Self) -> bool {
        self.tables == other.tables || (self.name == other.name && !self.name.contains('\\'))
    }
}

impl ColumnList {
    /// `tables` is a name, or patterns as in `include`.
    fn new<'a>(tables: &str, columns: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let tables = tables.trim();
        let columns: Vec<_> = (columns.into_iter().map(|it| it.trim().to_lowercase())).collect();
        if columns.is_empty() || columns.iter().any(String::is_empty) {
            return Err(format!("the list for {tables} lacks a column's name"));
        }
        let may_be_name = tables.contains('.') && !tables.contains(['\\', '*']);
        let pattern = if tables.contains(['\\', '*', '+', '?', '[', '(', '{', '|', '^', ',']) {
            let entries = RuleKind::Include.split(tables);
            let choices: Vec<_> = entries.map(|entry| format!("(?:{entry})")).collect();
            match NamePattern::parse(&choices.join("|")) {
                Ok(pattern) => Some(pattern),
                Err(_) if may_be_name => None,
                Err(cause) => {
                    return Err(format!(
                        r"'{tables}' is not a valid pattern ({cause}); write a name such as shop.users, or a pattern such as shop\.users_\d+"
                    ));
                }
            }
        } else if may_be_name {
            None
        } else {
            return Err(format!(
                "{tables:?} names no database; write it as db.table"
            ));
        };
        Ok(Self {
            tables: tables.to_owned(),
            name: tables.to_lowercase(),
            pattern,
            columns,
        })
    }
}

impl ColumnLists {
    /// `tables` is a name, or patterns as in `include`.
    pub fn add<'a>(
        &mut self,
        tables: &str,
        columns: impl IntoIterator<Item = &'a str>,
    ) -> Result<(), String> {
        ColumnList::new(tables, columns).map(|list| self.merge(list))
    }

    fn merge(&mut self, list: ColumnList) {
        match self.0.iter_mut().find(|it| it.is_for_same_tables(&list)) {
            Some(known) => known.columns.extend(list.columns),
            None => self.0.push(list),
        }
    }
}

impl FromIterator<Self> for ColumnLists {
    fn from_iter<T: IntoIterator<Item = Self>>(parts: T) -> Self {
        let mut lists = Self::default();
        for list in parts.into_iter().flat_map(|part| part.0) {
            lists.merge(list);
        }
        lists
    }
}

/// Parses Canal's syntax: `db.table:a/b,db.other:c`.
impl FromStr for ColumnLists {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut lists = Self::default();
        let mut rest = text;
        loop {
            rest = rest.trim_start_matches(|it: char| it == ',' || it.is_whitespace());
            if rest.is_empty() {
                return Ok(lists);
            }
            let Some((tables, after)) = split_tables(rest) else {
                let rule = rest.split(',').next().unwrap_or(rest);
                return Err(format!(
                    "{rule:?} names no columns; write it as db.table:a/b"
                ));
            };
            let columns;
            (columns, rest) = after.split_once(',').unwrap_or((after, ""));
            lists.add(tables, columns.split('/'))?;
        }
    }
}

/// Splits at the colon before a rule's columns. Brackets in a pattern may hold colons and commas.
fn split_tables(rule: &str) -> Option<(&str, &str)> {
    let mut depth = 0_usize;
    let outside = rule.find(|it| {
        match it {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && matches!(it, ':' | ',')
    });
    let (tables, rest) = rule.split_at(outside.or_else(|| rule.find([':', ',']))?);
    Some((tables, rest.strip_prefix(':')?))
}

impl ColumnRules {
    /// An exclude list is ignored beside an include list for the same name, as in Canal. The second
    /// value is a warning about the first such list.
    pub fn new(include: ColumnLists, mut exclude: ColumnLists) -> (Self, Option<String>) {
        let is_ignored =
            |list: &mut ColumnList| include.0.iter().any(|it| it.is_for_same_tables(list));
        let ignored: Vec<_> = exclude.0.extract_if(.., is_ignored).collect();
        let warning = ignored.first().map(|ColumnList { tables, .. }| {
            format!("{tables} has a list of columns to include, so its list to exclude is ignored")
        });
        let rules = |action: RuleAction, lists: ColumnLists| {
            (lists.0.into_iter()).map(move |list| ColumnRule {
                action: action.clone(),
                list,
            })
        };
        let all = rules(RuleAction::Include, include).chain(rules(RuleAction::Exclude, exclude));
        (
            Self {
                rules: all.collect(),
                ..Self::default()
            },
            warning,
        )
    }

    /// `tables` is as for [`ColumnLists::add`].
    pub fn add_masks(&mut self, tables: &str, masks: Vec<(&str, Mask)>) -> Result<(), String> {
        let list = ColumnList::new(tables, masks.iter().map(|it| it.0))?;
        let action = RuleAction::Mask(masks.into_iter().map(|it| it.1).collect());
        self.rules.push(ColumnRule { action, list });
        Ok(())
    }

    /// `tables` is as for [`ColumnLists::add`].
    pub fn add_condition(&mut self, tables: &str, text: &str) -> Result<(), String> {
        let (condition, mut columns) = (crate::sql::condition::parse(text)?, BTreeSet::new());
        condition.try_map(&mut |it| Ok::<_, String>(columns.insert(it.column.to_lowercase())))?;
        let list = ColumnList::new(tables, columns.iter().map(String::as_str))?;
        let action = RuleAction::Rows(condition, text.to_owned());
        self.rules.push(ColumnRule { action, list });
        Ok(())
    }

    pub fn has_masks(&self) -> bool {
        self.rules
            .iter()
            .any(|it| matches!(it.action, RuleAction::Mask(_)))
    }

    /// Whether it has a mask or a condition.
    pub(crate) fn rewrites_rows(&self) -> bool {
        (self.rules.iter())
            .any(|it| matches!(it.action, RuleAction::Mask(_) | RuleAction::Rows(..)))
    }

    pub fn has_conditions(&self) -> bool {
        self.rules
            .iter()
            .any(|it| matches!(it.action, RuleAction::Rows(..)))
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// The configuration key of the first rule.
    pub fn first_key(&self) -> Option<&'static str> {
        self.rules.first().map(ColumnRule::key)
    }

    /// Also excludes whatever `other` excludes.
    pub fn narrow(&mut self, other: Self) {
        self.rules.extend(other.rules);
        self.mask_key = self.mask_key.take().or(other.mask_key);
        self.time_zone = self.time_zone.take().or(other.time_zone);
    }

    /// The rules of a table under each name that it has had, was copied from, or will get.
    pub fn of<'a>(
        &'a self,
        table: &'a TableSchema,
        later: &'a FutureSchema,
    ) -> TableColumnRules<'a> {
        let mut rules = Vec::new();
        if !self.is_empty() {
            let (own, later_keys) = (keys_of(table), keys(&later.names));
            let matches =
                |rule: &ColumnRule, keys: &[String]| keys.iter().any(|it| rule.list.matches(it));
            let applies = |it: &&ColumnRule| match it.action {
                RuleAction::Include => matches(it, &own),
                _ => matches(it, &own) || matches(it, &later_keys),
            };
            rules.extend(self.rules.iter().filter(applies));
            gh_ost::adapt_rules(table, &mut rules);
        }
        let presumed_from = rules.len();
        // The log does not say which tables CREATE TABLE ... SELECT has read.
        if table.is_from_query {
            let has = |name: &String| table.position_of(name).is_some();
            let is_settled = |it: &ColumnRule| {
                (rules.iter()).any(|&own| std::ptr::eq(own, it) || own.replaces(it, &table.name))
            };
            let is_presumed = |it: &&ColumnRule| match it.action {
                _ if is_settled(it) => false,
                RuleAction::Include => false,
                RuleAction::Exclude | RuleAction::Mask(_) => it.list.columns.iter().any(has),
                RuleAction::Rows(..) => it.list.columns.iter().all(has),
            };
            rules.extend(Vec::from_iter(self.rules.iter().filter(is_presumed)));
        }
        TableColumnRules {
            all: self,
            rules,
            presumed_from,
            table,
            later,
        }
    }

    /// Whether a rule may apply to a table whose columns are not known.
    pub(crate) fn may_apply(&self, table: &TableSchema, later: &FutureSchema) -> bool {
        !self.of(table, later).is_empty()
            || (table.is_from_query
                && table.columns.is_empty()
                && self.rules.iter().any(|it| !it.includes()))
    }
}

impl ColumnRule {
    fn key(&self) -> &'static str {
        match self.action {
            RuleAction::Include => INCLUDE_KEY,
            RuleAction::Exclude => "exclude_columns",
            RuleAction::Mask(_) => "masks",
            RuleAction::Rows(..) => "rows",
        }
    }

    fn includes(&self) -> bool {
        matches!(self.action, RuleAction::Include)
    }

    /// Whether the values of the columns that it lists must not be seen.
    fn hides(&self) -> bool {
        matches!(self.action, RuleAction::Exclude | RuleAction::Mask(_))
    }

    /// Whether it is written for a table of this name.
    fn names(&self, name: &TableName) -> bool {
        keys([name]).iter().any(|key| self.list.matches(key))
    }

    /// Whether it overrides `other` for the table `copy`, which CREATE TABLE ... SELECT has made.
    /// A pattern does not if it may also match `other`'s table.
    fn replaces(&self, other: &Self, copy: &TableName) -> bool {
        let is_same_kind = self.key() == other.key()
            || (self.includes() && matches!(other.action, RuleAction::Exclude));
        let is_apart = || other.list.pattern.is_none() && !self.list.matches(&other.list.name);
        is_same_kind && (keys([copy]).contains(&self.list.name) || (self.names(copy) && is_apart()))
    }
}

fn keys_of(table: &TableSchema) -> Vec<String> {
    keys(once(&table.name).chain(&table.former_names))
}

/// Each name as `db.table` in lower case, and the names of the tables that it may shadow.
fn keys<'n>(names: impl IntoIterator<Item = &'n TableName>) -> Vec<String> {
    let with_bases = |name: &'n TableName| {
        let tables = once(&*name.table).chain(base_tables(&name.table));
        tables.map(|table| format!("{}.{table}", name.database).to_lowercase())
    };
    names.into_iter().flat_map(with_bases).collect()
}

fn names_of(column: &ColumnSchema) -> impl Iterator<Item = &String> {
    once(&column.name).chain(&column.former_names)
}

/// The rules that apply to one version of a table.
pub struct TableColumnRules<'a> {
    pub(super) all: &'a ColumnRules,
    rules: Vec<&'a ColumnRule>,
    /// The rules from here on are those of tables that CREATE TABLE ... SELECT may have read.
    presumed_from: usize,
    pub(super) table: &'a TableSchema,
    later: &'a FutureSchema,
}

impl TableColumnRules<'_> {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(crate) fn excludes_any(&self) -> bool {
        self.rules.iter().any(|rule| rule.hides())
    }

    /// Whether the column is delivered. A rename never reveals a column: a renamed one is included
    /// only by an earlier name.
    pub fn passes(&self, column: &ColumnSchema) -> bool {
        self.rules.iter().all(|rule| match rule.action {
            RuleAction::Include if column.former_names.is_empty() => rule.list.has(&column.name),
            RuleAction::Include => column.former_names.iter().any(|it| rule.list.has(it)),
            RuleAction::Exclude => {
                !self.excludes(&rule.list, column) && !self.reads_excluded(&rule.list, column)
            }
            RuleAction::Mask(_) => {
                !self.reads_excluded(&rule.list, column) || self.mask_of(column) != Ok(None)
            }
            RuleAction::Rows(..) => true,
        })
    }

    /// The mask for any name that the column has had or will get.
    pub fn mask_of(&self, column: &ColumnSchema) -> Result<Option<&Mask>, String> {
        let (own, presumed) = self.rules.split_at(self.presumed_from);
        match self.mask_among(own, column)? {
            None => self.mask_among(presumed, column).map_err(|cause| {
                format!("{cause}, in a rule that names this copy from CREATE TABLE ... SELECT")
            }),
            mask => Ok(mask),
        }
    }

    fn mask_among<'r>(
        &self,
        rules: &[&'r ColumnRule],
        column: &ColumnSchema,
    ) -> Result<Option<&'r Mask>, String> {
        let names = || names_of(column).chain(self.later.column_names(self.table, column));
        let listed = rules.iter().flat_map(|rule| match &rule.action {
            RuleAction::Mask(masks) => rule.list.columns.iter().zip(masks.as_slice()),
            _ => [].iter().zip(&[][..]),
        });
        let mut masks = listed
            .filter(|(listed, _)| names().any(|it| it.to_lowercase() == **listed))
            .map(|it| it.1);
        let first = masks.next();
        match (first, masks.find(|it| Some(*it) != first)) {
            (Some(one), Some(other)) => Err(format!(
                "`{}` has the masks `{one}` and `{other}`; keep one",
                column.name
            )),
            _ => Ok(first),
        }
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Condition<ColumnTest>> {
        self.rules.iter().filter_map(|rule| match &rule.action {
            RuleAction::Rows(condition, _) => Some(condition),
            _ => None,
        })
    }

    /// The column that has this name, or else one that has had it or will get it.
    pub(super) fn position_of(&self, name: &str) -> Option<usize> {
        let is_renamed = |column: &ColumnSchema| {
            let mut names = names_of(column).chain(self.later.column_names(self.table, column));
            names.any(|it| it.to_lowercase() == name.to_lowercase())
        };
        (self.table.position_of(name)).or_else(|| self.table.columns.iter().position(is_renamed))
    }

    fn excludes(&self, list: &ColumnList, column: &ColumnSchema) -> bool {
        let later = self.later.column_names(self.table, column);
        names_of(column).chain(later).any(|name| list.has(name))
    }

    /// An expression that is not known may read any column.
    fn reads_excluded(&self, list: &ColumnList, column: &ColumnSchema) -> bool {
        let is_excluded = |name: &String| match self.table.position_of(name) {
            Some(index) => self.excludes(list, &self.table.columns[index]),
            None => list.has(name),
        };
        match self.table.inputs_of(column) {
            Some(inputs) => inputs.iter().any(is_excluded),
            None => self.table.columns.iter().any(|it| self.excludes(list, it)),
        }
    }
}
