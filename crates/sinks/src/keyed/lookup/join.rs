//! The queries for one table's lookups. The server does the joining, since it knows the collations.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use binlog::charset::Charset;
use binlog::format::FormatDescription;
use binlog::rows::{Cell, RowImage};
use binlog::table::TableName;
use cdc::change::format::plain;
use cdc::change::layout::{LayoutColumn, TableLayout};
use cdc::change::rules::ChangeRules;
use cdc::schema::baseline::quoted;
use cdc::schema::table::{ColumnSchema, TableSchema};
use cdc::schema::{NOW, SchemaHistory};
use cdc::snapshot::chunk::RowBuffer;
use cdc::snapshot::key::{Key, KeyOrder};
use cdc::snapshot::select::SelectedTable;
use foldhash::HashMap;

use super::PAGE_LEN;
use super::changes::{JoinId, key_literal, literals};
use crate::database::added;
use crate::database::lookup::{Lookup, LookupShape};
use crate::database::mapping::{MappedColumn, Mapping, MappingPlan, find_column, has_had_name};
use crate::host::SinkSource;
use crate::keyed::batch::{CellValue, Cells};
use crate::keyed::rows;
use crate::keyed::store::{EncodeError, KeyedStore, WritePlan};
use crate::{SinkError, full_name};

pub(super) const RESULT_LEN_MAX: usize = 32 << 20;
const MAIN: &str = "m";

pub(super) enum QueryError {
    TooLarge,
    Failed(SinkError),
}

impl From<SinkError> for QueryError {
    fn from(error: SinkError) -> Self {
        Self::Failed(error)
    }
}

/// A table that has lookups, as it is now.
pub(super) struct MainTable<S: KeyedStore> {
    /// It selects only what a document's address is made of.
    selected: SelectedTable,
    pub write_plan: WritePlan<S>,
    /// The source's columns of the mapping's key.
    key: Vec<LayoutColumn>,
    order: KeyOrder,
    lookups: Vec<BoundLookup<S>>,
}

struct BoundLookup<S: KeyedStore> {
    shape: LookupShape,
    joins: Vec<BoundJoin>,
    /// For the last join's table. Its names are the paths of the fields.
    write_plan: WritePlan<S>,
}

struct BoundJoin {
    selected: SelectedTable,
    /// The quoted name, and its alias.
    source: String,
    /// The qualified columns of the earlier table, and of this one.
    on: [Vec<String>; 2],
    /// The earlier table's columns, as they are compared with this one's values.
    compared: Vec<String>,
}

fn source_of(table: &TableSchema, alias: &str) -> String {
    format!(
        "{}.{} {alias}",
        quoted(&table.name.database),
        quoted(&table.name.table)
    )
}

/// A column of a join, with its qualified name.
type JoinColumn<'t> = (String, &'t ColumnSchema);

fn qualified<'t>(
    table: &'t TableSchema,
    alias: &str,
    name: &str,
) -> Result<JoinColumn<'t>, String> {
    let renamed = || table.columns.iter().position(|it| has_had_name(it, name));
    let index = table.position_of(name).or_else(renamed);
    let index = index.ok_or_else(|| {
        format!(
            "{} has no column `{name}`; fix `on` or `through_on`",
            full_name(&table.name)
        )
    })?;
    let column = &table.columns[index];
    Ok((format!("{alias}.{}", quoted(&column.name)), column))
}

/// The server converts the narrower side of a join, but refuses a literal that a column cannot hold.
fn compared_with((name, column): &JoinColumn<'_>, (_, other): &JoinColumn<'_>) -> String {
    match (column.data_type.charset, other.data_type.charset) {
        (Some(own), Some(wider @ (Charset::Utf8mb3 | Charset::Utf8mb4)))
            if ![wider, Charset::Utf8mb4, Charset::Binary].contains(&own) =>
        {
            let collation = other
                .collation
                .as_ref()
                .map(|it| format!(" COLLATE {}", quoted(it)));
            format!(
                "CONVERT({name} USING {}){}",
                wider.name(),
                collation.unwrap_or_default()
            )
        }
        _ => name.clone(),
    }
}

/// `(a,b) IN ((1,2),(3,4))`.
fn any_of<'k>(columns: &[String], keys: impl Iterator<Item = &'k Key>) -> String {
    let keys = Vec::from_iter(keys.map(|it| format!("({})", it.join(","))));
    format!("({}) IN ({})", columns.join(","), keys.join(","))
}

fn unreadable(cause: String) -> SinkError {
    SinkError::Blocked(format!("a lookup cannot use the source's rows: {cause}"))
}

fn describe(error: EncodeError) -> String {
    match error {
        EncodeError::Refused(cause) => cause,
        EncodeError::Unreadable(cause) => cause.to_string(),
    }
}

impl<S: KeyedStore> MainTable<S> {
    pub(super) fn new(
        (name, mapping): (&TableName, &Mapping<S::Options>),
        (schemas, rules): (&SchemaHistory, &ChangeRules),
        format: &Arc<FormatDescription>,
        passes: &mut dyn FnMut(&TableName) -> bool,
    ) -> Result<Self, String> {
        let mut selected = SelectedTable::new((name, MAIN), (schemas, rules), format)?;
        let write_plan = WritePlan::<S>::new(
            &Rc::new(MappingPlan::new(mapping, selected.layout())?),
            selected.layout(),
        )?;
        let (plan, names) = (&write_plan.plan, schemas.names_at(NOW));
        let is_own = |field: &LayoutColumn| plan.added(field).is_none();
        let key = Vec::from_iter(plan.key.iter().map(|it| it.field).filter(is_own));
        let address = Vec::from_iter(
            key.iter()
                .copied()
                .chain(write_plan.routing.iter().map(|it| it.field).filter(is_own)),
        );
        if key.is_empty() || address.iter().any(|it| selected.layout().is_masked(it)) {
            return Err("its documents need a key and a routing without masks".into());
        }
        selected.ignore_rules();
        selected.select_only(&Vec::from_iter(address.iter().map(|it| it.index)));
        let (mut order, mut lookups) = (KeyOrder::default(), Vec::new());
        key.iter()
            .for_each(|it| order.push(selected.layout().column(it), false));
        for lookup in &mapping.lookups {
            let (mut joins, mut earlier) = (
                Vec::new(),
                (Arc::clone(&selected.layout().table), MAIN.to_owned()),
            );
            for join in &lookup.joins {
                let found = names.iter().find(|it| join.is_of(name, it));
                let found = found.ok_or_else(|| {
                    format!(
                        "the source has no table {}; fix `table` or `through`",
                        join.table.of(name)
                    )
                })?;
                if !passes(found) {
                    return Err(super::check::outside_filter(&full_name(found)));
                }
                let alias = format!("j{}", joins.len());
                let selected = SelectedTable::new((found, &alias), (schemas, rules), format)?;
                let table = Arc::clone(&selected.layout().table);
                let own: Vec<_> = join
                    .on
                    .iter()
                    .map(|it| qualified(&table, &alias, &it.1))
                    .collect::<Result<_, _>>()?;
                let other: Vec<_> = join
                    .on
                    .iter()
                    .map(|it| qualified(&earlier.0, &earlier.1, &it.0))
                    .collect::<Result<_, _>>()?;
                joins.push(BoundJoin {
                    selected,
                    source: source_of(&table, &alias),
                    compared: Vec::from_iter(
                        other.iter().zip(&own).map(|it| compared_with(it.0, it.1)),
                    ),
                    on: [other, own].map(|side| Vec::from_iter(side.into_iter().map(|it| it.0))),
                });
                earlier = (table, alias);
            }
            lookups.push(BoundLookup::new(lookup, joins, &write_plan)?);
        }
        let mut fields = BTreeSet::from_iter(write_plan.columns.iter().map(|it| Rc::clone(&it.0)));
        if let Some((twice, _)) = lookups
            .iter()
            .flat_map(|it| it.cells(&[]))
            .find(|it| !fields.insert(Rc::clone(&it.0)))
        {
            return Err(format!(
                "two fields would be called `{twice}`; rename one with `field` or `columns`"
            ));
        }
        Ok(Self {
            selected,
            write_plan,
            key,
            order,
            lookups,
        })
    }

    pub(super) fn lookup_plans(&self) -> impl Iterator<Item = (&WritePlan<S>, &TableLayout)> {
        self.lookups
            .iter()
            .map(|it| (&it.write_plan, it.last().selected.layout()))
    }

    fn key_of(&self, image: RowImage<'_>) -> Result<Option<Key>, String> {
        literals(
            self.selected.layout(),
            self.key.iter(),
            (image, image),
            key_literal,
        )
    }

    /// Conditions that together select the rows which are joined to the changed ones.
    pub(super) fn conditions(&self, id: &JoinId, keys: Option<&BTreeSet<Key>>) -> Vec<String> {
        let Some(keys) = keys.map(Vec::from_iter) else {
            return vec!["TRUE".into()];
        };
        let joins = &self.lookups[id.lookup].joins;
        let condition = |keys: &[&Key]| {
            let last = any_of(&joins[id.join].compared, keys.iter().copied());
            joins[..id.join]
                .iter()
                .rfold(last, |inner, BoundJoin { source, on, .. }| {
                    format!(
                        "({}) IN (SELECT {} FROM {source} WHERE {inner})",
                        on[0].join(","),
                        on[1].join(",")
                    )
                })
        };
        keys.chunks(PAGE_LEN).map(condition).collect()
    }

    /// The next rows that meet `condition`: each one's key, and its document's unless it can have none.
    pub(super) async fn documents(
        &self,
        condition: &str,
        after: Option<&Key>,
        source: &dyn SinkSource,
    ) -> Result<Vec<(Key, Option<Vec<u8>>)>, SinkError> {
        let (own, plan) = (self.selected.layout(), &self.write_plan.plan);
        let (list, from) = (self.selected.select_list(), source_of(&own.table, MAIN));
        let not_null = String::from_iter(
            self.key_columns()
                .iter()
                .map(|it| format!(" AND {it} IS NOT NULL")),
        );
        let (range, order) = (self.order.range(after, None), self.order.order_by());
        let statement = format!(
            "SELECT {list} FROM {from} WHERE {condition} AND {range}{not_null} ORDER BY {order} LIMIT {PAGE_LEN}"
        );
        let (mut buffer, mut documents) = (RowBuffer::default(), Vec::new());
        for result in source
            .select(statement, usize::MAX)
            .await?
            .unwrap_or_default()
        {
            self.selected
                .push(&mut buffer, &mut &result[..])
                .map_err(unreadable)?;
        }
        let constants = HashMap::from_iter(added::constants(&plan.mapping.added, &plan.source));
        let passing = self.selected.passing_rows(&buffer).map_err(unreadable)?;
        let decoded = self.selected.decode(&buffer, |row, image| {
            let cell = |field: &LayoutColumn| match plan.added(field) {
                Some(added) => constants
                    .get(&*added.schema.name)
                    .map_or(Cell::Absent, |it| Cell::Bytes(it.as_bytes())),
                None => image.cell(field.index),
            };
            documents.push((
                self.key_of(image)?.unwrap_or_default(),
                rows::key(&self.write_plan, plan.layout(own), cell)
                    .ok()
                    .filter(|_| passing[row]),
            ));
            Ok(())
        });
        decoded.map(|()| documents).map_err(unreadable)
    }

    fn key_columns(&self) -> Vec<String> {
        Vec::from_iter(
            self.key
                .iter()
                .map(|it| format!("{MAIN}.{}", quoted(&self.selected.layout().column(it).name))),
        )
    }

    /// The fields that the lookups add to the row with each key.
    pub(super) async fn look_up(
        &mut self,
        keys: &[&Key],
        source: &dyn SinkSource,
        store: &S,
    ) -> Result<Vec<Cells>, QueryError> {
        let (condition, mut cells) = (
            any_of(&self.key_columns(), keys.iter().copied()),
            vec![Cells::new(); keys.len()],
        );
        for index in 0..self.lookups.len() {
            let (own, joined) = self.lookups[index]
                .select(&self.selected, &condition, source)
                .await?;
            let (lookup, mut found) = (&self.lookups[index], HashMap::<_, Vec<_>>::default());
            let mut values = lookup.values(&joined, store).map_err(unreadable)?;
            let passing = self.selected.passing_rows(&own).map_err(unreadable)?;
            let grouped = self.selected.decode(&own, |row, image| {
                found
                    .entry(self.key_of(image)?.unwrap_or_default())
                    .or_default()
                    .extend(values[row].take().filter(|_| passing[row]));
                Ok(())
            });
            grouped.map_err(unreadable)?;
            for (key, cells) in keys.iter().zip(&mut cells) {
                let rows = found.get(*key).map_or(&[][..], Vec::as_slice);
                if rows.len() > 1
                    && !matches!(lookup.shape, LookupShape::Field { is_list: true, .. })
                {
                    let (table, count) = (full_name(&lookup.write_plan.plan.source), rows.len());
                    let cause = format!(
                        "{count} rows of {table} are joined to one document; join on a unique key, or set list = true"
                    );
                    return Err(unreadable(cause).into());
                }
                cells.extend(lookup.cells(rows));
            }
        }
        Ok(cells)
    }
}

impl<S: KeyedStore> BoundLookup<S> {
    fn new(
        lookup: &Lookup,
        mut joins: Vec<BoundJoin>,
        main: &WritePlan<S>,
    ) -> Result<Self, String> {
        let (last, links) = joins.split_last_mut().expect("a lookup has a table");
        let layout = last.selected.layout();
        if let Some((unknown, _)) = lookup
            .columns
            .iter()
            .find(|it| find_column(layout, &it.0).is_none())
        {
            return Err(format!(
                "a lookup reads `{unknown}`, which {} lacks or the subscription excludes",
                full_name(&layout.table.name)
            ));
        }
        let all = layout
            .fields
            .iter()
            .map(|it| &layout.column(it).name)
            .map(|it| (it.clone(), it.clone()));
        let path = |(column, field): (String, String)| match &lookup.shape {
            LookupShape::Flat => (column, field),
            LookupShape::Field {
                name,
                is_value: true,
                ..
            } => (column, name.clone()),
            LookupShape::Field { name, .. } => (column, format!("{name}.{field}")),
        };
        let mapping = Mapping {
            columns: (lookup
                .columns
                .iter()
                .cloned()
                .chain(all.filter(|_| lookup.columns.is_empty())))
            .map(path)
            .collect(),
            only_listed_columns: true,
            ..Mapping::default()
        };
        let write_plan = WritePlan::with_destination(
            &Rc::new(MappingPlan::new(&mapping, layout)?),
            layout,
            Rc::clone(&main.destination),
        )?;
        last.selected.select_only(&Vec::from_iter(
            write_plan.plan.columns.iter().map(|it| it.field.index),
        ));
        links.iter_mut().for_each(|it| it.selected.select_only(&[]));
        Ok(Self {
            shape: lookup.shape.clone(),
            joins,
            write_plan,
        })
    }

    fn last(&self) -> &BoundJoin {
        self.joins.last().expect("a lookup has a table")
    }

    /// The rows of the main table and of each join's, side by side, in the order of the last one's key.
    async fn select(
        &mut self,
        main: &SelectedTable,
        condition: &str,
        source: &dyn SinkSource,
    ) -> Result<(RowBuffer, Vec<RowBuffer>), QueryError> {
        loop {
            let (mut list, mut from) = (main.select_list(), source_of(&main.layout().table, MAIN));
            for BoundJoin {
                selected,
                source,
                on,
                ..
            } in &self.joins
            {
                list += &format!(",{}", selected.select_list());
                from += &format!(
                    " JOIN {source} ON ({})=({})",
                    on[0].join(","),
                    on[1].join(",")
                );
            }
            let (table, alias) = (&self.last().selected.layout().table, self.joins.len() - 1);
            let key = table
                .primary_key
                .iter()
                .map(|&it| format!("j{alias}.{}", quoted(&table.columns[it].name)));
            let is_list = matches!(self.shape, LookupShape::Field { is_list: true, .. });
            let order = Vec::from_iter(key.filter(|_| is_list).chain(["NULL".into()])).join(",");
            let statement = format!("SELECT {list} FROM {from} WHERE {condition} ORDER BY {order}");
            let (mut own, mut joined) = (
                RowBuffer::default(),
                Vec::from_iter(self.joins.iter().map(|_| RowBuffer::default())),
            );
            for result in source
                .select(statement, RESULT_LEN_MAX)
                .await?
                .ok_or(QueryError::TooLarge)?
            {
                let mut rest = &result[..];
                main.push(&mut own, &mut rest).map_err(unreadable)?;
                for (join, rows) in self.joins.iter().zip(&mut joined) {
                    join.selected.push(rows, &mut rest).map_err(unreadable)?;
                }
            }
            if !self
                .joins
                .iter_mut()
                .zip(&joined)
                .any(|(join, rows)| join.selected.learn_json_types(rows))
            {
                return Ok((own, joined));
            }
        }
    }

    /// For each row of a result, the values of the last table, if the row passes every table's rules.
    fn values(
        &self,
        joined: &[RowBuffer],
        store: &S,
    ) -> Result<Vec<Option<Vec<CellValue>>>, String> {
        let (last, rows) = (&self.last().selected, &joined[joined.len() - 1]);
        let mut values = vec![None; rows.count()];
        last.decode(rows, |row, image| {
            let value = |(column, (_, encoding)): (&MappedColumn, &(_, S::Encoding))| {
                let Cell::Bytes(bytes) = image.cell(column.field.index) else {
                    return Ok(CellValue::Null);
                };
                let encoded = store.value(
                    encoding,
                    column.field.codec.decode(bytes)?,
                    &last.layout().column(&column.field).data_type,
                )?;
                Ok(encoded.map_or(CellValue::Null, CellValue::Value))
            };
            let columns = self
                .write_plan
                .plan
                .columns
                .iter()
                .zip(&self.write_plan.columns);
            values[row] = Some(
                columns
                    .map(value)
                    .collect::<Result<_, EncodeError>>()
                    .map_err(describe)?,
            );
            Ok(())
        })?;
        for (link, rows) in self.joins[..joined.len() - 1]
            .iter()
            .zip(joined)
            .filter(|it| it.0.selected.has_rules())
        {
            let mut passing = vec![None; rows.count()];
            link.selected.decode(rows, |row, _| {
                passing[row] = values[row].take();
                Ok(())
            })?;
            values = passing;
        }
        Ok(values)
    }

    /// The fields of a document that is joined to `rows`.
    fn cells(&self, rows: &[Vec<CellValue>]) -> Cells {
        let paths = || self.write_plan.columns.iter().map(|it| &it.0);
        let LookupShape::Field {
            name,
            is_list,
            is_value,
        } = &self.shape
        else {
            let values = rows
                .iter()
                .flatten()
                .cloned()
                .chain(std::iter::repeat(CellValue::Null));
            return paths().cloned().zip(values).collect();
        };
        let item = |row: &Vec<CellValue>| {
            let mut out = Vec::new();
            for (path, value) in paths().zip(row) {
                if !is_value {
                    out.push(if out.is_empty() { b'{' } else { b',' });
                    plain::put_string(&mut out, &path[name.len() + 1..]);
                    out.push(b':');
                }
                out.extend_from_slice(value.json());
            }
            out.extend((!is_value).then_some(b'}'));
            out
        };
        let items = Vec::from_iter(rows.iter().map(item)).join(&b',');
        let value = match is_list {
            true => CellValue::Value([b"[", &items[..], b"]"].concat()),
            false if items.is_empty() => CellValue::Null,
            false => CellValue::Value(items),
        };
        vec![(name.as_str().into(), value)]
    }
}
