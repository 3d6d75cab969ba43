//! Adds rows of other tables to documents, and rewrites the documents when those rows change.
//!
//! A document's own fields come from the log. Its lookups are read from the source, once that shows
//! every change of the batch. They may be newer than the batch, and the later changes then rewrite
//! the document again.

mod changes;
pub(crate) mod check;
mod join;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::change::ResumeToken;
use cdc::change::rules::ChangeRules;
use cdc::schema::NOW;
use cdc::snapshot::key::Key;

pub(super) use self::changes::origin;
use self::changes::{ChangedRows, JoinId};
use self::join::{MainTable, QueryError};
use super::KeyedSink;
use super::batch::{Cells, KeyedBatch, KeyedRow, RowEdit};
use super::journal::BatchExtent;
use super::store::{KeyedStore, RefusedRows};
use crate::host::{SinkLog, SinkSource};
use crate::{SinkContext, SinkError, full_name};

/// The most documents in one query.
const PAGE_LEN: usize = 2000;

/// The table and the key of the row that a document is made of.
pub(crate) type RowOrigin = Rc<(TableName, Key)>;

/// A sink's state for its lookups.
pub(super) struct Lookups<S: KeyedStore> {
    source: Rc<dyn SinkSource>,
    log: Rc<dyn SinkLog>,
    rules: Arc<ChangeRules>,
    /// That of the schema history, for which the next two hold.
    revision: Option<u64>,
    /// By a table's full name in lower case, the joins that read it.
    readers: BTreeMap<String, Vec<JoinId>>,
    tables: BTreeMap<TableName, MainTable<S>>,
    /// What the current batch has changed.
    changed: BTreeMap<JoinId, ChangedRows>,
    /// The source must show the transactions before this.
    visible_to: LogOffset,
}

impl<S: KeyedStore> Lookups<S> {
    pub(super) fn new(context: &SinkContext) -> Self {
        Self {
            source: Rc::clone(&context.source),
            log: Rc::clone(&context.log),
            rules: Arc::clone(&context.rules),
            revision: None,
            readers: BTreeMap::new(),
            tables: BTreeMap::new(),
            changed: BTreeMap::new(),
            visible_to: LogOffset::default(),
        }
    }

    /// Notes that the batch depends on the change at `token`.
    pub(super) fn require_visible(&mut self, token: ResumeToken) {
        let end = if token.snapshot_entry == 0 {
            token.at.just_after()
        } else {
            token.at
        };
        self.visible_to = self.visible_to.max(end);
    }

    pub(super) fn depends_on_source(&self) -> bool {
        self.visible_to != LogOffset::default()
    }

    pub(super) fn close(&mut self) {
        (self.revision, self.visible_to) = Default::default();
        self.changed.clear();
    }
}

impl<S: KeyedStore> KeyedSink<S> {
    /// Fails now if a lookup does not fit the source's tables.
    pub(super) async fn open_lookups(&mut self) -> Result<(), SinkError> {
        self.wait_for_source().await?;
        for main in Vec::from_iter(
            self.lookups
                .readers
                .values()
                .flatten()
                .map(|it| it.main.clone()),
        ) {
            self.bind_table(&main)?;
        }
        Ok(())
    }

    /// Waits until the source shows the batch's changes, and its tables' schemas are known.
    pub(super) async fn wait_for_source(&mut self) -> Result<(), SinkError> {
        let _waiting = self
            .reporter
            .waiting_for("the source to show the latest changes to a lookup");
        let at = std::mem::take(&mut self.lookups.visible_to);
        self.lookups.source.wait_until_visible(at).await?;
        self.follow_schemas();
        Ok(())
    }

    /// Writes the rows with their lookups, some at a time, since those may be large.
    pub(super) async fn write_with_lookups(
        &mut self,
        rows: &mut [KeyedRow],
        version: u64,
    ) -> Result<RefusedRows, SinkError> {
        let (mut refused, mut start, mut count) = (RefusedRows::new(), 0, PAGE_LEN);
        while start < rows.len() {
            let end = rows.len().min(start + count);
            let page = &mut rows[start..end];
            let cells = match self.look_up(page).await {
                Err(QueryError::TooLarge) if page.len() > 1 => {
                    count = page.len() / 2;
                    continue;
                }
                Err(QueryError::TooLarge) => {
                    refused.push((
                        start,
                        format!(
                            "a lookup finds more than {} MiB of rows",
                            join::RESULT_LEN_MAX >> 20
                        ),
                    ));
                    start = end;
                    continue;
                }
                Err(QueryError::Failed(error)) => return Err(error),
                Ok(cells) => cells,
            };
            for (row, more) in page.iter_mut().zip(cells) {
                // A stored document that moves to another key has these fields already.
                row.edit = match std::mem::replace(&mut row.edit, RowEdit::Delete) {
                    RowEdit::Delete => RowEdit::Delete,
                    edit => edit.then(RowEdit::Partial(more)),
                };
            }
            refused.extend(
                self.store
                    .write(page, version)
                    .await?
                    .into_iter()
                    .map(|(index, why)| (start + index, why)),
            );
            page.iter_mut().for_each(|it| it.edit = RowEdit::Delete);
            start = end;
        }
        Ok(refused)
    }

    /// The fields that lookups add to each row.
    async fn look_up(&mut self, rows: &[KeyedRow]) -> Result<Vec<Cells>, QueryError> {
        let (mut cells, mut by_table) =
            (vec![Cells::new(); rows.len()], BTreeMap::<_, Vec<_>>::new());
        for (index, row) in rows
            .iter()
            .enumerate()
            .filter(|it| it.1.edit != RowEdit::Delete)
        {
            if let Some((table, key)) = row.origin.as_deref() {
                by_table.entry(table).or_default().push((index, key));
            }
        }
        for (name, wanted) in by_table {
            // The rows of a table that the source has dropped since are joined to nothing.
            if !self.schemas.exists_at(NOW, name) {
                continue;
            }
            self.open_table(name).await?;
            let (keys, lookups) = (
                Vec::from_iter(wanted.iter().map(|it| it.1)),
                &mut self.lookups,
            );
            let table = lookups.tables.get_mut(name).expect("it is open");
            for ((index, _), found) in wanted
                .iter()
                .zip(table.look_up(&keys, &*lookups.source, &self.store).await?)
            {
                cells[*index] = found;
            }
        }
        Ok(cells)
    }

    /// Rewrites the lookups of the documents that depend on the batch's changes.
    pub(super) async fn rewrite_dependents(
        &mut self,
        extent: BatchExtent,
    ) -> Result<(), SinkError> {
        let mut changed = Vec::from_iter(std::mem::take(&mut self.lookups.changed));
        changed.sort_by_key(|it| it.1.token);
        for (id, rows) in changed {
            if !self.schemas.exists_at(NOW, &id.main) {
                continue;
            }
            let _waiting = self.reporter.waiting_for(format!(
                "the lookups of {} to be rewritten",
                full_name(&id.main)
            ));
            self.open_table(&id.main).await?;
            for condition in self.lookups.tables[&id.main].conditions(&id, rows.keys.as_ref()) {
                let (mut after, mut is_last) = (None, false);
                while !is_last {
                    let (table, mut page) = (&self.lookups.tables[&id.main], KeyedBatch::default());
                    let documents = table
                        .documents(&condition, after.as_ref(), &*self.lookups.source)
                        .await?;
                    (after, is_last) = (
                        documents.last().map(|it| it.0.clone()),
                        documents.len() < PAGE_LEN,
                    );
                    for (key, document) in documents
                        .into_iter()
                        .filter_map(|(key, it)| Some((key, it?)))
                    {
                        let row = page.add(
                            rows.token,
                            &table.write_plan.destination,
                            document,
                            RowEdit::Partial(Cells::new()),
                            0,
                        );
                        (row.origin, row.must_exist) =
                            (Some(Rc::new((id.main.clone(), key))), true);
                        row.infos = vec![Rc::clone(&rows.info)];
                    }
                    if !page.rows().is_empty() {
                        self.write_rows(&mut page, extent).await?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Prepares the queries for a table that has lookups, and declares their fields.
    async fn open_table(&mut self, name: &TableName) -> Result<(), SinkError> {
        if self.lookups.tables.contains_key(name) {
            return Ok(());
        }
        let table = self.bind_table(name)?;
        for (write_plan, layout) in table.lookup_plans() {
            self.store.declare_fields(write_plan, layout).await?;
        }
        self.lookups.tables.insert(name.clone(), table);
        Ok(())
    }

    fn bind_table(&mut self, name: &TableName) -> Result<MainTable<S>, SinkError> {
        let Lookups { log, rules, .. } = &self.lookups;
        let mut passes = |name: &TableName| self.detector.passes(name);
        (self.plans.settings.mapping_of(name))
            .and_then(|mapping| {
                let format = log.latest_format().ok_or("the log is empty")?;
                MainTable::new(
                    (name, mapping),
                    (&self.schemas, rules),
                    &Arc::new(format),
                    &mut passes,
                )
            })
            .map_err(|cause| {
                SinkError::Blocked(format!("the lookups of {}: {cause}", full_name(name)))
            })
    }
}
