//! Removes rows of one source table from a destination, if `add_columns` tells them from the rows
//! of other tables, or if `on_delete` keeps them with a mark.

use std::rc::Rc;

use binlog::rows::Operation;
use binlog::table::TableName;
use cdc::change::Change;
use cdc::change::layout::TableLayout;

use super::KeyedSink;
use super::batch::{CellValue, Cells, KeyedBatch, RowEdit};
use super::store::{Destination, KeyedStore, ScanPosition, StoredRow};
use crate::SinkError;
use crate::database::added::AddedColumn;
use crate::database::mapping::MappingPlan;

impl<S: KeyedStore> KeyedSink<S> {
    /// Whether the table's rows must be removed with [`KeyedSink::remove_own_rows`].
    pub(super) fn needs_scan(&self, name: &TableName) -> bool {
        let mapping = self.plans.settings.mapping_of(name);
        mapping.is_ok_and(|it| it.added.iter().any(|it| !it.is_volatile()))
    }

    /// Removes those that were last written with a version below `below`. Returns the reason if some
    /// remain.
    pub(super) async fn remove_own_rows(
        &mut self,
        change: &Change<'_>,
        (name, destination): (&TableName, &Destination),
        (below, version): (u64, u64),
    ) -> Result<Option<String>, SinkError> {
        let mapping = self.mapping(change, name)?.clone();
        let plan = MappingPlan::of_added_columns(&mapping, name);
        let (layout, none) = (plan.extended.as_ref(), TableLayout::without_columns(name));
        let (mut constants, mut on_delete, mut mark) = (Cells::new(), Cells::new(), None);
        for (column, added) in plan.columns.iter().zip(&mapping.added) {
            let (name, encoding) = S::column(&plan, layout.unwrap_or(&none), column);
            let bytes = added.cell(&plan.source, Operation::Delete, change);
            let value = added.codec().decode(&bytes).map_err(|it| change.stop(it))?;
            let encoded = (self.store.value(&encoding, value, &added.schema.data_type))
                .map_err(|_| change.stop(format_args!("the target cannot store `{name}`")))?;
            let cell = (
                Rc::from(name),
                encoded.map_or(CellValue::Null, CellValue::Value),
            );
            if added.is_deletion_mark() {
                mark = Some(cell.clone());
            }
            match AddedColumn::is_constant(added) {
                true => constants.push(cell),
                false => on_delete.push(cell),
            }
        }
        let is_removed = |row: &StoredRow| {
            row.version < below
                && constants.iter().all(|it| row.cells.contains(it))
                && !mark.as_ref().is_some_and(|it| row.cells.contains(it))
        };
        let edit = mark
            .as_ref()
            .map_or(RowEdit::Delete, |_| RowEdit::Partial(on_delete));
        let (shared, mut position) = (Rc::new(destination.clone()), ScanPosition::default());
        while let rows @ [_, ..] = &self.store.scan(destination, &mut position).await?[..] {
            let mut batch = KeyedBatch::default();
            for row in rows.iter().filter(|it| is_removed(it)) {
                batch.add(change.token, &shared, row.key.clone(), edit.clone(), 0);
            }
            if !batch.rows().is_empty()
                && let Some((_, message)) = self.store.write(batch.rows(), version).await?.pop()
            {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}
