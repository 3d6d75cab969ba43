//! Reads a SQL target for `binrelay verify`. It writes and locks nothing.

mod form;

use std::rc::Rc;

use binlog::rows::{Cell, Operation, RowBlock};
use binlog::table::TableName;
use cdc::change::layout::{LayoutCache, TableLayout};
use cdc::change::{Change, CopyState, Rows};
use foldhash::HashMap;
use jiff::tz::TimeZone;

use self::form::ValueForm;
use super::binding::{BoundColumn, TableBinding};
use super::own_rows::is_not_marked;
use super::settings::{SqlDialect, SqlSettings};
use super::table::TargetTable;
use super::target::{Target, TargetError};
use super::value::ValueConverter;
use crate::SinkError;
use crate::database::added::AddedColumn;
use crate::database::mapping::{MappingPlan, PlanCache};
use crate::host::LocalFuture;
use crate::reporter::Reporter;
use crate::verify::ComparedTarget;
use crate::verify::value::{self, ComparedRow};

/// How much of each value of a row without a key is shown.
const SHOWN_LEN_MAX: usize = 40;

pub(crate) struct SqlTarget {
    settings: SqlSettings,
    converter: ValueConverter,
    plans: PlanCache,
    /// Kept for longer than a [`LayoutCache`] might, since binding needs the target.
    bound: HashMap<TableName, Rc<BoundTable>>,
    by_layout: LayoutCache<Rc<BoundTable>>,
    targets: HashMap<String, Selection>,
}

/// One source table's part of a [`Selection`].
struct BoundTable {
    target: String,
    plan: Rc<MappingPlan>,
    /// With the place of each in a row's cells.
    columns: Vec<(BoundColumn, usize)>,
}

/// What is compared in one target table.
#[derive(Default)]
struct Selection {
    from: String,
    columns: Vec<SelectedColumn>,
    /// The first so many columns are the key.
    key_len: usize,
}

struct SelectedColumn {
    name: String,
    form: ValueForm,
    expression: String,
}

impl Selection {
    /// Starts `row` with every value unknown.
    fn clear(&self, row: &mut ComparedRow) {
        row.key.clear();
        row.cells.clear();
        row.cells.resize(self.columns.len(), value::UNKNOWN);
    }

    /// Call it in the order of the columns.
    fn set(&self, row: &mut ComparedRow, place: usize, text: Option<&[u8]>) {
        let SelectedColumn { name, form, .. } = &self.columns[place];
        let text = text.map(|it| form.canonical(it));
        row.cells[place] = text.as_ref().map_or(value::NULL, |it| form.hash(it));
        if place < self.key_len || (self.key_len == 0 && *form != ValueForm::Json) {
            let len_max = if self.key_len == 0 {
                SHOWN_LEN_MAX
            } else {
                usize::MAX
            };
            row.key.extend(
                if row.key.is_empty() { "" } else { ", " }
                    .bytes()
                    .chain(name.bytes())
                    .chain(*b"="),
            );
            match text.as_deref().map(|it| &it[..it.len().min(len_max)]) {
                None => row.key.extend(b"NULL"),
                Some(number) if matches!(form, ValueForm::Number(_)) => row.key.extend(number),
                Some(text) => match str::from_utf8(text) {
                    Ok(text) => cdc::change::format::plain::put_string(&mut row.key, text),
                    Err(_) => row.key.extend(format!("0x{}", hex::encode(text)).bytes()),
                },
            }
        }
    }
}

impl SqlTarget {
    pub(crate) fn new(settings: &SqlSettings, zone: TimeZone, reporter: Rc<Reporter>) -> Self {
        Self {
            settings: settings.clone(),
            converter: ValueConverter::new(settings, zone),
            plans: PlanCache::new(settings.database.clone(), reporter),
            bound: HashMap::default(),
            by_layout: LayoutCache::default(),
            targets: HashMap::default(),
        }
    }

    /// Also returns whether the server rounds the digits of a time that it cannot store.
    async fn describe(
        &self,
        plan: &MappingPlan,
    ) -> Result<(Option<TargetTable>, bool), TargetError> {
        // The pauses between uses can be longer than the server lets a session idle.
        let mut target = Target::connect(&self.settings.url).await?;
        let rounds = target.flavor == SqlDialect::Postgres
            || target
                .with_mysql(async |it| Ok(!it.version.is_mariadb()))
                .await?;
        Ok((
            target
                .describe(&self.settings.target_of(&plan.mapping, &plan.source))
                .await?,
            rounds,
        ))
    }

    fn select(
        &mut self,
        (plan, layout): (Rc<MappingPlan>, &TableLayout),
        (table, rounds): (&TargetTable, bool),
    ) -> Result<bool, String> {
        let binding =
            TableBinding::new(&plan, layout, table, &self.converter, CopyState::Incomplete)?;
        let target = self
            .settings
            .target_of(&plan.mapping, &plan.source)
            .to_string();
        let selection = self.targets.entry(target.clone()).or_default();
        let (is_first, key) = (
            selection.columns.is_empty(),
            if binding.has_key {
                &binding.lookup_columns[..]
            } else {
                &[]
            },
        );
        let others = (binding.columns.iter())
            .filter(|it| !it.is_generated && !key.iter().any(|part| part.field == it.field))
            .filter(|it| plan.added(&it.field).is_none_or(AddedColumn::is_constant));
        let mut columns = Vec::new();
        for bound in key.iter().chain(others) {
            let column = table
                .columns
                .iter()
                .find(|it| table.flavor.quote(&it.name) == bound.name);
            let column = column.expect("a binding's columns are the table's");
            let place = (selection
                .columns
                .iter()
                .position(|it| it.name == column.name))
            .unwrap_or_else(|| {
                let (form, expression) = ValueForm::of(
                    (table.flavor, rounds),
                    (column, &bound.name),
                    bound.syntax.encoding,
                );
                selection.columns.push(SelectedColumn {
                    name: column.name.clone(),
                    form,
                    expression,
                });
                selection.columns.len() - 1
            });
            columns.push((bound.clone(), place));
        }
        let in_place = columns
            .iter()
            .enumerate()
            .take_while(|(at, (_, place))| at == place)
            .count();
        if !is_first
            && (key.len() != selection.key_len
                || in_place < key.len()
                || (key.is_empty() && columns.len() < selection.columns.len()))
        {
            return Err("the tables that are merged into it differ in their keys".into());
        }
        columns.sort_by_key(|(_, place)| *place);
        let condition = binding
            .deletion_mark
            .as_ref()
            .map(|it| format!(" WHERE {}", is_not_marked(it)));
        (selection.from, selection.key_len) = (
            binding.table.clone() + &condition.unwrap_or_default(),
            key.len(),
        );
        let bound = Rc::new(BoundTable {
            target,
            plan,
            columns,
        });
        self.bound
            .insert(layout.table.name.clone(), Rc::clone(&bound));
        self.by_layout.insert(layout, bound);
        Ok(binding.has_key)
    }
}

impl ComparedTarget for SqlTarget {
    fn target_of(&self, source: &TableName) -> Result<Option<String>, String> {
        let mapping = self.settings.database.mapping_of(source)?;
        let is_written = !self.settings.is_ignored(&source.database, &source.table);
        Ok(is_written.then(|| self.settings.target_of(mapping, source).to_string()))
    }

    fn bind<'a>(
        &'a mut self,
        change: &'a Change<'a>,
        layout: &'a TableLayout,
    ) -> LocalFuture<'a, Result<Result<bool, String>, SinkError>> {
        Box::pin(async move {
            let plan = self.plans.of(change, layout)?;
            Ok(match self.describe(&plan).await {
                Err(TargetError::Transient(cause)) => return Err(SinkError::Transient(cause)),
                Err(refused) => Err(refused.into_message()),
                Ok((None, _)) => Err("the target does not have it".into()),
                Ok((Some(table), rounds)) => self.select((plan, layout), (&table, rounds)),
            })
        })
    }

    fn convert(
        &mut self,
        change: &Change<'_>,
        own: Rows<'_>,
        take: &mut dyn FnMut(&[ComparedRow; 2]),
    ) -> Result<(), String> {
        let bound =
            (self.by_layout.get(own.layout)).unwrap_or_else(|| &self.bound[&own.layout.table.name]);
        let (selection, mut block, mut images) = (
            &self.targets[&bound.target],
            RowBlock::default(),
            <[ComparedRow; 2]>::default(),
        );
        let rows = bound.plan.rows(change, own, &mut block);
        let has_image = [
            own.operation != Operation::Insert,
            own.operation != Operation::Delete,
        ];
        for (before, after) in (0..rows.count()).map(|row| rows.images(row)) {
            for (side, row) in images
                .iter_mut()
                .enumerate()
                .filter(|(side, _)| has_image[*side])
            {
                selection.clear(row);
                for (column, place) in &bound.columns {
                    let index = column.field.index;
                    let image = if side == 0 || after.cell(index) == Cell::Absent {
                        before
                    } else {
                        after
                    };
                    let data_type = &rows.layout.column(&column.field).data_type;
                    match self
                        .converter
                        .operand(column, data_type, image, rows.logged().data)
                        .as_ref()
                        .map(form::text_of)
                    {
                        Ok(Some(text)) => selection.set(row, *place, text.as_deref()),
                        Ok(None) if *place < selection.key_len || selection.key_len == 0 => {
                            return Err("a change was logged without the columns that find its row; set binlog_row_image=FULL".into());
                        }
                        Ok(None) => {}
                        Err(_) => row.cells[*place] = value::REFUSED,
                    }
                }
            }
            take(&images);
        }
        Ok(())
    }

    fn columns(&self, target: &str) -> Vec<String> {
        (self.targets.get(target).into_iter())
            .flat_map(|it| &it.columns)
            .map(|it| it.name.clone())
            .collect()
    }

    fn scan<'a>(
        &'a mut self,
        target: &'a str,
        take: &'a mut dyn FnMut(&ComparedRow),
    ) -> LocalFuture<'a, Result<Result<(), String>, SinkError>> {
        Box::pin(async move {
            let (selection, mut row) = (&self.targets[target], ComparedRow::default());
            let list = Vec::from_iter(selection.columns.iter().map(|it| &*it.expression)).join(",");
            let mut take_values = |values: &mut dyn Iterator<Item = Option<&[u8]>>| {
                selection.clear(&mut row);
                (values.take(selection.columns.len()).enumerate())
                    .for_each(|(place, text)| selection.set(&mut row, place, text));
                take(&row);
            };
            let mut connection = Target::connect(&self.settings.url).await?;
            match connection
                .scan(
                    &format!("SELECT {list} FROM {}", selection.from),
                    &mut take_values,
                )
                .await
            {
                Err(TargetError::Transient(cause)) => Err(SinkError::Transient(cause)),
                outcome => Ok(outcome.map_err(TargetError::into_message)),
            }
        })
    }
}
