//! Reads a target whose values are JSON for `binrelay verify`.

use std::rc::Rc;

use binlog::rows::{Cell, Operation, RowBlock};
use binlog::table::TableName;
use cdc::change::layout::{LayoutCache, TableLayout};
use cdc::change::{Change, Rows};
use foldhash::HashMap;

use super::batch::CellValue;
use super::store::{Destination, EncodeError, KeyedStore, ScanPosition, WritePlan};
use super::{KeyedSettings, rows};
use crate::SinkError;
use crate::database::added::AddedColumn;
use crate::database::mapping::PlanCache;
use crate::host::LocalFuture;
use crate::reporter::Reporter;
use crate::verify::ComparedTarget;
use crate::verify::value::{self, ComparedRow, hash_json};

pub(crate) struct KeyedTarget<S: KeyedStore> {
    store: S,
    plans: PlanCache<S::Options>,
    /// With the place of each column in a row's cells, unless it is not compared.
    bound: LayoutCache<(WritePlan<S>, Vec<Option<usize>>)>,
    targets: HashMap<String, Fields>,
}

/// What is compared in one destination.
struct Fields {
    destination: Rc<Destination>,
    names: Vec<Rc<str>>,
    deletion_mark: Option<Rc<str>>,
}

impl<S: KeyedStore> KeyedTarget<S> {
    pub(crate) fn new(
        store: S,
        settings: &KeyedSettings<S::Options>,
        reporter: Rc<Reporter>,
    ) -> Self {
        Self {
            store,
            plans: PlanCache::new(settings.database.clone(), reporter),
            bound: LayoutCache::default(),
            targets: HashMap::default(),
        }
    }

    fn bind_now(&mut self, change: &Change<'_>, layout: &TableLayout) -> Result<bool, String> {
        let plan = self.plans.of(change, layout).map_err(|it| it.to_string())?;
        let write_plan = WritePlan::<S>::new(&plan, layout)?;
        let fields = self
            .targets
            .entry(write_plan.destination.name.clone())
            .or_insert_with(|| Fields {
                destination: Rc::clone(&write_plan.destination),
                names: Vec::new(),
                deletion_mark: None,
            });
        let mut places = Vec::new();
        for (column, (name, _)) in plan.columns.iter().zip(&write_plan.columns) {
            let added = plan.added(&column.field);
            if added.is_some_and(AddedColumn::is_deletion_mark) {
                fields.deletion_mark = Some(Rc::clone(name));
            }
            places.push(added.is_none_or(AddedColumn::is_constant).then(|| {
                (fields.names.iter().position(|it| it == name)).unwrap_or_else(|| {
                    fields.names.push(Rc::clone(name));
                    fields.names.len() - 1
                })
            }));
        }
        self.bound.insert(layout, (write_plan, places));
        Ok(true)
    }
}

impl<S: KeyedStore> ComparedTarget for KeyedTarget<S> {
    fn target_of(&self, source: &TableName) -> Result<Option<String>, String> {
        let destination = S::destination(self.plans.settings.mapping_of(source)?, source);
        (!self.plans.settings.is_only_looked_up(source))
            .then(|| Ok(destination?.name))
            .transpose()
    }

    fn bind<'a>(
        &'a mut self,
        change: &'a Change<'a>,
        layout: &'a TableLayout,
    ) -> LocalFuture<'a, Result<Result<bool, String>, SinkError>> {
        Box::pin(async move { Ok(self.bind_now(change, layout)) })
    }

    fn convert(
        &mut self,
        change: &Change<'_>,
        own: Rows<'_>,
        take: &mut dyn FnMut(&[ComparedRow; 2]),
    ) -> Result<(), String> {
        if self.bound.get(own.layout).is_none() {
            self.bind_now(change, own.layout)?;
        }
        let (write_plan, places) = self.bound.get(own.layout).expect("it is bound above");
        let (plan, mut block, mut images) = (
            &write_plan.plan,
            RowBlock::default(),
            <[ComparedRow; 2]>::default(),
        );
        let all = plan.rows(change, own, &mut block);
        let message = |error| match error {
            EncodeError::Refused(cause) => format!("a row cannot be compared, since {cause}"),
            EncodeError::Unreadable(cause) => change.unwritable(cause).to_string(),
        };
        for (before, after) in (0..all.count()).map(|row| all.images(row)) {
            if own.operation != Operation::Insert {
                images[0].key = rows::key(write_plan, all.layout, |it| before.cell(it.index))
                    .map_err(message)?;
            }
            let new = &mut images[1];
            new.key = rows::key(write_plan, all.layout, |it| it.latest(before, after))
                .map_err(message)?;
            new.cells.clear();
            for ((column, (_, encoding)), place) in
                plan.columns.iter().zip(&write_plan.columns).zip(places)
            {
                let (field, Some(place)) = (&column.field, *place) else {
                    continue;
                };
                new.cells
                    .resize(new.cells.len().max(place + 1), value::UNKNOWN);
                new.cells[place] = match field.latest(before, after) {
                    Cell::Absent | Cell::JsonDiffOnly => value::UNKNOWN,
                    Cell::Null => value::NULL,
                    Cell::Bytes(bytes) => {
                        let decoded = field.codec.decode(bytes).map_err(|it| message(it.into()))?;
                        let encoded = self.store.value(
                            encoding,
                            decoded,
                            &all.layout.column(field).data_type,
                        );
                        encoded.map_or(value::REFUSED, |it| hash_field(it.as_deref()))
                    }
                };
            }
            take(&images);
        }
        Ok(())
    }

    fn columns(&self, target: &str) -> Vec<String> {
        (self.targets.get(target).into_iter())
            .flat_map(|it| &it.names)
            .map(|it| it.to_string())
            .collect()
    }

    fn scan<'a>(
        &'a mut self,
        target: &'a str,
        take: &'a mut dyn FnMut(&ComparedRow),
    ) -> LocalFuture<'a, Result<Result<(), String>, SinkError>> {
        Box::pin(async move {
            let (fields, mut position) = (&self.targets[target], ScanPosition::default());
            loop {
                let page = self.store.scan(&fields.destination, &mut position).await?;
                if page.is_empty() {
                    return Ok(Ok(()));
                }
                for row in page {
                    let field = |name: &Rc<str>| match row.cells.iter().find(|it| it.0 == *name) {
                        Some((_, CellValue::Value(text))) => Some(&text[..]),
                        _ => None,
                    };
                    if fields.deletion_mark.as_ref().and_then(field) != Some(b"1") {
                        let cells = fields
                            .names
                            .iter()
                            .map(|it| hash_field(field(it)))
                            .collect();
                        take(&ComparedRow {
                            key: row.key,
                            cells,
                        });
                    }
                }
            }
        })
    }
}

/// A missing field is the same as null.
fn hash_field(json: Option<&[u8]>) -> u64 {
    json.filter(|it| *it != b"null")
        .map_or(value::NULL, hash_json)
}
