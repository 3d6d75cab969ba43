//! Compiles the rules for one version of a table, and refuses those that do not suit it.

use std::sync::Arc;

use binlog::position::LogOffset;
use binlog::rows::CellSize;
use binlog::table::{TableName, full_name};
use binlog::value::ColumnCodec;
use jiff::tz::TimeZone;

use super::key_ranges::KeyRanges;
use super::mask::{CellMask, Mask};
use super::predicate::Predicate;
use super::{ColumnAction, RowRules};
use crate::change::layout::declared;
use crate::filter::columns::{ColumnRules, TableColumnRules};
use crate::schema::table::{ColumnSchema, DefaultValue, Presence, TableSchema};
use crate::schema::{SchemaHistory, storage_of};
use crate::snapshot::parents_of;
use crate::sql::condition::{ColumnTest, Condition};
use crate::sql::definition::{ForeignKey, IndexKind, ReferentialAction};

/// Who gets the rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum RowsConsumer {
    /// The change stream, whose layouts leave the excluded columns out.
    #[default]
    Changes,
    /// A client of the MySQL port, which gets events without those columns.
    Replica,
}

type Encoding = (CellSize, ColumnCodec);

impl RowRules {
    /// `None` if the rows need no rewriting. `encodings` has one item for each column.
    pub(crate) fn compile(
        rules: &TableColumnRules<'_>,
        encodings: &[Encoding],
        consumer: RowsConsumer,
    ) -> Result<Option<Self>, String> {
        let columns = actions(rules, encodings, consumer)?;
        let (condition, tested) = condition(rules, encodings)?;
        let masked = Vec::from_iter((0..columns.len()).filter(|&it| columns[it].mask.is_some()));
        let omits_any = columns.iter().any(|it| it.is_omitted);
        // A replica finds a row without a key by its stored bytes, so those stay compressed.
        let size = |(index, (size, _)): (usize, &Encoding)| match *size {
            CellSize::Compressed(len)
                if consumer == RowsConsumer::Replica
                    && !masked.contains(&index)
                    && !tested.contains(&index) =>
            {
                CellSize::Prefixed(len)
            }
            size => size,
        };
        let sizes = Vec::from_iter(encodings.iter().enumerate().map(size));
        Ok(
            (condition.is_some() || omits_any || !masked.is_empty()).then(|| Self {
                can_copy: !omits_any
                    && !masked
                        .iter()
                        .any(|&it| matches!(sizes[it], CellSize::Compressed(_))),
                sizes,
                key_ranges: condition.as_ref().and_then(KeyRanges::of).map(Arc::new),
                condition,
                tested,
                columns,
                masked,
            }),
        )
    }
}

fn actions(
    rules: &TableColumnRules<'_>,
    encodings: &[Encoding],
    consumer: RowsConsumer,
) -> Result<Vec<ColumnAction>, String> {
    let table = rules.table;
    let action = |(index, &encoding): (usize, &Encoding)| {
        let column = &table.columns[index];
        let (name, passes) = (&column.name, rules.passes(column));
        let compile = |mask: &Mask| {
            CellMask::new(mask, (table, index), encoding, rules.all.mask_key.as_ref()).map_err(
                |cause| {
                    format!(
                        "the mask `{mask}` does not suit `{name}` {}: {cause}",
                        column.data_type.server_type()
                    )
                },
            )
        };
        // The hash behind MariaDB's long unique keys is computed from the values.
        let is_hidden = match column.presence {
            Presence::Internal => {
                rules.excludes_any()
                    || !table
                        .columns
                        .iter()
                        .all(|it| it.presence == Presence::Internal || rules.passes(it))
            }
            _ => !passes,
        };
        let is_omitted = is_hidden && consumer == RowsConsumer::Replica;
        if is_omitted && is_needed_by_key(table, index) {
            return Err(format!(
                "`{name}` is excluded, but a replica needs it for a unique key; give it the mask `hash` instead"
            ));
        }
        let mask = rules.mask_of(column)?.filter(|_| passes);
        if is_omitted || (mask == Some(&Mask::Null) && consumer == RowsConsumer::Replica) {
            check_lost_reference(table, index, is_omitted)?;
        }
        Ok(ColumnAction {
            name: name.clone(),
            mask: mask.map(compile).transpose()?,
            is_omitted,
            is_required: passes && !column.generated,
        })
    };
    encodings.iter().enumerate().map(action).collect()
}

fn defaults_to_null(column: &ColumnSchema) -> bool {
    column.nullable && matches!(column.default, None | Some(DefaultValue::Null))
}

/// Fails if a replica's foreign key needs a column that the replica gets as NULL or as its default.
fn check_lost_reference(table: &TableSchema, index: usize, is_omitted: bool) -> Result<(), String> {
    let column = &table.columns[index];
    let is_needed = |key: &&ForeignKey| {
        (key.columns.iter()).any(|it| table.position_of(it) == Some(index))
            && (key.on_delete == ReferentialAction::Cascade
                || (is_omitted && !defaults_to_null(column)))
    };
    table.foreign_keys.iter().find(is_needed).map_or(Ok(()), |key| {
        Err(format!(
            "`{}` is hidden, but a replica needs it for its foreign key to {}; give both ends the mask `hash` instead",
            column.name, key.parent_table
        ))
    })
}

/// Whether rows would collide if each had the column's default.
fn is_needed_by_key(table: &TableSchema, index: usize) -> bool {
    let column = &table.columns[index];
    let mut parts = table
        .indexes
        .iter()
        .filter(|it| it.kind == IndexKind::Unique)
        .flat_map(|it| &it.parts);
    table.primary_key.contains(&index)
        || ((column.generated || !defaults_to_null(column))
            && parts.any(|it| {
                it.columns()
                    .any(|name| table.position_of(name) == Some(index))
            }))
}

/// All the table's conditions as one, and the columns that it reads.
fn condition(
    rules: &TableColumnRules<'_>,
    encodings: &[Encoding],
) -> Result<(Option<Condition<Predicate>>, Vec<usize>), String> {
    let (mut tested, zone) = (
        Vec::new(),
        &rules.all.time_zone.clone().unwrap_or(TimeZone::UTC),
    );
    let mut bind = |test: &ColumnTest| {
        let index = rules.position_of(&test.column).ok_or_else(|| {
            format!("`rows` names `{}`, and the table has no such column; correct the rule, or narrow its pattern", test.column)
        })?;
        if !tested.contains(&index) {
            tested.push(index);
        }
        let column = &rules.table.columns[index];
        Predicate::new(test, (index, column), encodings[index].1, zone).map_err(|cause| {
            format!(
                "`rows` cannot test `{}` {}: {cause}",
                column.name,
                column.data_type.server_type()
            )
        })
    };
    let mut all = rules
        .conditions()
        .map(|it| it.try_map(&mut bind))
        .collect::<Result<Vec<_>, _>>()?;
    Ok((
        if all.len() > 1 {
            Some(Condition::All(all))
        } else {
            all.pop()
        },
        tested,
    ))
}

/// How the table's rows would be logged. `None` if a character set is not known.
fn declared_encodings(table: &TableSchema) -> Option<Vec<Encoding>> {
    let types = table.columns.iter().map(|it| &it.data_type);
    let encodings = types.map(|ty| storage_of(ty)?.encoding(declared(ty, false)).ok());
    encodings
        .collect::<Option<_>>()
        .filter(|_| !table.lacks_a_charset())
}

impl TableColumnRules<'_> {
    /// Finds what would stop the table's rows, before there are any.
    pub fn check(&self, consumer: RowsConsumer) -> Result<(), String> {
        declared_encodings(self.table).map_or(Ok(()), |it| {
            RowRules::compile(self, &it, consumer).map(drop)
        })
    }

    /// Both ends of a foreign key need the same mask, or the child reveals the parent's values.
    pub fn check_foreign_keys(&self, schemas: &SchemaHistory, at: LogOffset) -> Result<(), String> {
        if !self.all.has_masks() {
            return Ok(());
        }
        for (name, key) in parents_of(schemas, at, self.table) {
            let (parent, later) = (schemas.describe(at, &name)?, schemas.future_of(at, &name));
            let of_parent = self.all.of(&parent, &later);
            for (place, column) in key.columns.iter().enumerate() {
                let theirs = match key.parent_columns.get(place) {
                    Some(name) => of_parent.position_of(name),
                    None => parent.primary_key.get(place).copied(),
                };
                let Some((own, theirs)) = self.table.position_of(column).zip(theirs) else {
                    continue;
                };
                let masks = (self.resolved_mask(own), of_parent.resolved_mask(theirs));
                if masks.0 != masks.1
                    && masks.0 != Some(Mask::Null)
                    && self.passes(&self.table.columns[own])
                {
                    let [own, other] = [masks.0, masks.1]
                        .map(|it| it.map_or("no mask".into(), |it| format!("`{it}`")));
                    return Err(format!(
                        "`{column}` has {own}, and refers to `{}` of {}, which has {other}; give both the same mask",
                        parent.columns[theirs].name,
                        full_name(&name)
                    ));
                }
            }
        }
        Ok(())
    }

    fn resolved_mask(&self, index: usize) -> Option<Mask> {
        Some(
            self.mask_of(&self.table.columns[index])
                .ok()??
                .resolved(self.table, index),
        )
    }

    /// Copies hold the hashes of the `earlier` table, and later changes must find them.
    fn check_hashes_stay(&self, earlier: &TableColumnRules<'_>) -> Result<(), String> {
        for (was, column) in earlier.table.columns.iter().enumerate() {
            let now = self
                .position_of(&column.name)
                .and_then(|it| self.resolved_mask(it));
            if let (Some(old @ Mask::Hash(digits)), Some(new @ Mask::Hash(_))) =
                (earlier.resolved_mask(was), now)
                && old != new
            {
                let kept =
                    digits.map_or(String::new(), |_| format!("write its mask as `{old}`, or "));
                return Err(format!(
                    "the new type of `{}` changes its hashes; {kept}copy the table again from after this statement",
                    column.name
                ));
            }
        }
        Ok(())
    }
}

/// Fails if the statement at `at` leaves the table in a form that its masks or exclusions do not suit.
pub fn check_ddl(
    rules: &ColumnRules,
    (schemas, at): (&SchemaHistory, LogOffset),
    name: &TableName,
    consumer: RowsConsumer,
) -> Result<(), String> {
    let after = at.just_after();
    let Some(table) = (!rules.is_empty())
        .then(|| schemas.table_at(after, name))
        .flatten()
    else {
        return Ok(());
    };
    let later = schemas.future_of(after, name);
    let of_table = rules.of(&table, &later);
    let check = || {
        if let Some(encodings) = declared_encodings(&table) {
            actions(&of_table, &encodings, consumer)?;
        }
        if let Some(earlier) = schemas.table_at(at, name) {
            of_table.check_hashes_stay(&rules.of(&earlier, &schemas.future_of(at, name)))?;
        }
        of_table.check_foreign_keys(schemas, after)
    };
    check().map_err(|cause| format!("after this statement on {}, {cause}", full_name(name)))
}
