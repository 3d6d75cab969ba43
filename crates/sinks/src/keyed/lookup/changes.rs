//! Notes which rows of the looked-up tables a batch has changed. No I/O.

use std::collections::BTreeSet;
use std::rc::Rc;

use binlog::DecodeError;
use binlog::charset::Charset;
use binlog::rows::{Cell, Operation, RowImage};
use binlog::table::TableName;
use binlog::value::Value;
use cdc::change::format::plain;
use cdc::change::layout::{LayoutColumn, TableLayout};
use cdc::change::{Change, ChangeBody, ResumeToken, Rows};
use cdc::schema::NOW;
use cdc::schema::table::DataType;
use cdc::snapshot::key::{self, Key};
use jiff::tz::TimeZone;

use super::RowOrigin;
use crate::database::dead_letters::RowInfo;
use crate::database::drift::{CascadeLink, Drift, DriftKind, backfills_rows, offset_of};
use crate::database::lookup::{Join, Lookup};
use crate::database::mapping::{MappingPlan, find_column, has_had_name};
use crate::keyed::KeyedSink;
use crate::keyed::store::KeyedStore;
use crate::{SinkError, full_name};

/// What a key takes in memory and in a query, besides its text.
const KEY_OVERHEAD_LEN: usize = 64;

/// One join of one lookup of a table.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JoinId {
    pub main: TableName,
    pub lookup: usize,
    pub join: usize,
}

/// The changed rows of one join's table.
pub(super) struct ChangedRows {
    /// Their values in the join's columns. `None` if any row may have changed.
    pub keys: Option<BTreeSet<Key>>,
    /// These two are of the first change, which is blamed if a document is refused.
    pub token: ResumeToken,
    pub info: Rc<RowInfo>,
}

/// The SQL literals of some columns. `None` if one is NULL, which joins nothing.
pub(super) fn literals<'a>(
    layout: &TableLayout,
    fields: impl Iterator<Item = &'a LayoutColumn>,
    (image, fallback): (RowImage<'_>, RowImage<'_>),
    write: fn(Value<'_>, &DataType) -> Result<String, DecodeError>,
) -> Result<Option<Key>, String> {
    let literal = |field: &LayoutColumn| match (
        field.latest(fallback, image),
        &layout.column(field).name,
    ) {
        (_, name) if layout.is_masked(field) => Err(format!(
            "a lookup finds rows by `{name}`, which is masked; remove the mask or the lookup"
        )),
        (Cell::Bytes(bytes), _) => field
            .codec
            .decode(bytes)
            .and_then(|it| write(it, &layout.column(field).data_type))
            .map(Some)
            .map_err(|it| it.to_string()),
        (Cell::Null, _) => Ok(None),
        (_, name) => Err(format!(
            "a row was logged without `{name}`, which a lookup needs; set binlog_row_image=FULL on the source"
        )),
    };
    fields.map(literal).collect()
}

/// A literal to compare with the value's own column.
pub(super) fn key_literal(value: Value<'_>, _: &DataType) -> Result<String, DecodeError> {
    key::literal(value)
}

/// A literal to compare with another table's column. A join compares an ENUM or SET by its labels.
fn join_literal(value: Value<'_>, data_type: &DataType) -> Result<String, DecodeError> {
    let (Value::Enum(_) | Value::Set(_)) = value else {
        return key::literal(value);
    };
    let mut label = Vec::new();
    plain::put_text(&mut label, value, data_type, &TimeZone::UTC)?;
    key::literal(Value::Text(&label, Charset::Utf8mb4))
}

/// `None` if the row's mapping has no lookups. `own` is the table's layout.
pub(in crate::keyed) fn origin<Options: Clone>(
    plan: &MappingPlan<Options>,
    own: &TableLayout,
    (before, after): (RowImage<'_>, RowImage<'_>),
) -> Result<Option<RowOrigin>, String> {
    if plan.mapping.lookups.is_empty() {
        return Ok(None);
    }
    let fields = plan
        .key
        .iter()
        .map(|it| &it.field)
        .filter(|it| plan.added(it).is_none());
    Ok(literals(own, fields, (after, before), key_literal)?
        .map(|key| Rc::new((plan.source.clone(), key))))
}

/// Whether a cascade goes from a main row along the lookup's own joins, so that it reaches only
/// rows of that row's document.
fn follows_joins(path: &[CascadeLink], id: &JoinId, lookup: &Lookup) -> bool {
    let is_join = |(link, join): (&CascadeLink, &Join)| {
        let is_joined_on = |(parent, child): &(String, String)| {
            (join.on.iter())
                .any(|it| it.0.eq_ignore_ascii_case(parent) && it.1.eq_ignore_ascii_case(child))
        };
        join.is_of(&id.main, &link.child) && link.columns.iter().all(is_joined_on)
    };
    path.len() == id.join + 1
        && path[0].parent == id.main
        && path.iter().zip(&lookup.joins).all(is_join)
}

impl<S: KeyedStore> KeyedSink<S> {
    /// Forgets what it has derived from the tables' schemas, if those have changed.
    pub(super) fn follow_schemas(&mut self) {
        let (lookups, revision) = (&mut self.lookups, self.schemas.revision());
        if lookups.revision.replace(revision) == Some(revision) {
            return;
        }
        lookups.tables.clear();
        lookups.readers.clear();
        for main in self.schemas.names_at(NOW) {
            let mapping = self
                .plans
                .settings
                .mapping_of(&main)
                .into_iter()
                .filter(|it| !it.lookups.is_empty() && self.detector.passes(&main));
            for (lookup, settings) in mapping.flat_map(|it| &it.lookups).enumerate() {
                for (join, joined) in settings.joins.iter().enumerate() {
                    let readers = lookups
                        .readers
                        .entry(joined.table.of(&main).to_lowercase())
                        .or_default();
                    readers.push(JoinId {
                        main: main.clone(),
                        lookup,
                        join,
                    });
                }
            }
        }
    }

    /// The joins that read `table`, with their lookups.
    fn readers_of(&mut self, table: &TableName) -> Vec<(JoinId, Lookup)> {
        if !self.plans.settings.has_lookups() {
            return Vec::new();
        }
        self.follow_schemas();
        let readers = self
            .lookups
            .readers
            .get(&full_name(table).to_lowercase())
            .into_iter()
            .flatten();
        let lookup = |id: &JoinId| {
            Some(self.plans.settings.mapping_of(&id.main).ok()?.lookups[id.lookup].clone())
        };
        readers
            .filter_map(|id| Some((id.clone(), lookup(id)?)))
            .collect()
    }

    /// Notes the rows of `change` that come before `until`, if a lookup reads their table.
    pub(in crate::keyed) fn note_changed_rows(
        &mut self,
        change: &Change<'_>,
        rows: Rows<'_>,
        until: Option<ResumeToken>,
    ) -> Result<(), SinkError> {
        let (layout, name) = (rows.layout, &rows.layout.table.name);
        // A snapshot of every table writes every document anyway.
        if change
            .transaction
            .snapshot
            .is_some_and(|it| it.reason.is_full())
        {
            return Ok(());
        }
        let stop = |cause| change.stop(format_args!("{}: {cause}", full_name(name)));
        for (id, lookup) in self.readers_of(name) {
            let joined = |(_, column): &(String, String)| {
                find_column(layout, column).ok_or_else(|| format!("a lookup finds rows by `{column}`, which the table lacks or the subscription excludes"))
            };
            let fields: Vec<_> = lookup.joins[id.join]
                .on
                .iter()
                .map(joined)
                .collect::<Result<_, _>>()
                .map_err(stop)?;
            // Of a link table, and of one that is read whole, every column counts.
            let is_listed = |field: &LayoutColumn| {
                lookup
                    .columns
                    .iter()
                    .any(|it| has_had_name(layout.column(field), &it.0))
            };
            let counts = |field: &&LayoutColumn| {
                id.join + 1 < lookup.joins.len()
                    || lookup.columns.is_empty()
                    || field.is_key
                    || fields.contains(field)
                    || is_listed(field)
            };
            let watched = Vec::from_iter(layout.fields.iter().filter(counts));
            for row in
                (0..rows.count()).take_while(|&row| until.is_none_or(|it| rows.token_at(row) < it))
            {
                let (before, after) = rows.images(row);
                if rows.operation == Operation::Update
                    && watched
                        .iter()
                        .all(|it| it.keeps(before.cell(it.index), after.cell(it.index)))
                {
                    continue;
                }
                let images = [(before, Operation::Insert), (after, Operation::Delete)];
                for (image, _) in images.into_iter().filter(|it| it.1 != rows.operation) {
                    if let Some(key) = literals(
                        layout,
                        fields.iter().copied(),
                        (image, before),
                        join_literal,
                    )
                    .map_err(stop)?
                    {
                        let len = KEY_OVERHEAD_LEN + key.iter().map(String::len).sum::<usize>();
                        let info = |sink: &Self| sink.dead_letters.info(change, rows, row, &[]);
                        if let Some(keys) =
                            &mut self.note(&id, (rows.token_at(row), len), info).keys
                        {
                            keys.insert(key);
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Has every document rewritten whose lookups may have lost or gained rows that are not logged.
    /// `path` has the foreign keys of a cascade.
    pub(in crate::keyed) fn note_drift(
        &mut self,
        change: &Change<'_>,
        drift: &Drift,
        path: &[CascadeLink],
    ) {
        let token = match change.body {
            ChangeBody::Rows(rows) => rows.start,
            // A statement's own token already follows its transaction.
            _ => ResumeToken {
                event: 1,
                ..ResumeToken::before(offset_of(change))
            },
        };
        for (id, lookup) in self.readers_of(&drift.table) {
            if follows_joins(path, &id, &lookup) {
                continue;
            }
            let is_read = |column| {
                lookup.columns.is_empty()
                    || lookup.columns.iter().any(|it| has_had_name(column, &it.0))
            };
            if !matches!(&drift.kind, DriftKind::ColumnAdded(column) if !backfills_rows(column) || !is_read(column))
            {
                self.note(&id, (token, KEY_OVERHEAD_LEN), |_| {
                    RowInfo::of_change(change, &drift.table)
                })
                .keys = None;
            }
        }
    }

    fn note(
        &mut self,
        id: &JoinId,
        (token, len): (ResumeToken, usize),
        info: impl FnOnce(&Self) -> RowInfo,
    ) -> &mut ChangedRows {
        self.batch.cover(token, len);
        self.lookups.require_visible(token);
        if !self.lookups.changed.contains_key(id) {
            let (keys, info) = (Some(BTreeSet::new()), Rc::new(info(self)));
            self.lookups
                .changed
                .insert(id.clone(), ChangedRows { keys, token, info });
        }
        self.lookups
            .changed
            .get_mut(id)
            .expect("it is inserted above")
    }
}
