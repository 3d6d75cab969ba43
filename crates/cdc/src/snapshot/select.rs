//! Reads one table's part of a SELECT's result, as a subscription may see it.

use std::sync::Arc;

use binlog::event::Event;
use binlog::format::FormatDescription;
use binlog::reader::ByteReader;
use binlog::rows::{RowBlock, RowImage};
use binlog::table::TableName;
use bytes::Bytes;

use super::chunk::{ChunkLayout, RowBuffer};
use crate::change::RewrittenRows;
use crate::change::layout::TableLayout;
use crate::change::rules::{ChangeRules, OnUnknownTable};
use crate::change::tables::MappedTables;
use crate::filter::rows::RowRules;
use crate::filter::statement::AllTables;
use crate::limits;
use crate::protocol::mysql::reply::next_value;
use crate::schema::{NOW, SchemaHistory};

/// A table as it is at the log's end, under an alias in a join.
pub struct SelectedTable {
    chunk: ChunkLayout,
    /// It has one table.
    tables: MappedTables,
    format: Arc<FormatDescription>,
    applies_rules: bool,
}

impl SelectedTable {
    pub fn new(
        (name, alias): (&TableName, &str),
        (schemas, rules): (&SchemaHistory, &ChangeRules),
        format: &Arc<FormatDescription>,
    ) -> Result<Self, String> {
        let mut chunk = ChunkLayout::new(schemas.describe(NOW, name)?, format)?;
        chunk.qualifier = format!("{alias}.");
        let (mut tables, map) = (MappedTables::default(), chunk.table_map(0));
        let event = Event::whole(&map, false).map_err(|it| it.to_string())?;
        let index = tables.map(event, format, &mut AllTables)?;
        let rules = ChangeRules {
            on_unknown_table: OnUnknownTable::Stop,
            ..rules.clone()
        };
        tables.resolve(index, NOW, schemas, &rules)?;
        tables
            .get(index)
            .layout()
            .ok_or("its schema is still being read from the source")?;
        Ok(Self {
            chunk,
            tables,
            format: Arc::clone(format),
            applies_rules: true,
        })
    }

    pub fn layout(&self) -> &TableLayout {
        self.tables.get(0).layout().expect("it was resolved")
    }

    /// Whether masks or conditions apply to its rows.
    pub fn has_rules(&self) -> bool {
        self.applies_rules && self.layout().row_rules.is_some()
    }

    /// Makes it give every row as it is stored. The caller must not pass on a hidden value, nor a
    /// row that [`SelectedTable::passing_rows`] leaves out.
    pub fn ignore_rules(&mut self) {
        self.applies_rules = false;
    }

    /// Other columns may then read as NULL, which saves sending them.
    pub fn select_only(&mut self, indexes: &[usize]) {
        if !self.has_rules() {
            let tested = self
                .layout()
                .row_rules
                .as_ref()
                .map_or(&[][..], |it| &it.tested);
            self.chunk.skipped = (0..self.chunk.columns.len())
                .filter(|it| !indexes.contains(it) && !tested.contains(it))
                .collect();
        }
    }

    pub fn select_list(&self) -> String {
        self.chunk.select_list()
    }

    /// Moves the values of [`SelectedTable::select_list`] from the start of `result` to `rows`.
    pub fn push(&self, rows: &mut RowBuffer, result: &mut &[u8]) -> Result<(), String> {
        let mut reader = ByteReader::new(result);
        let is_whole = (0..self.chunk.select_len()).all(|_| next_value(&mut reader).is_some());
        let own = result
            .split_off(..result.len() - reader.rest().len())
            .filter(|_| is_whole);
        rows.push(
            &self.chunk,
            own.ok_or("the server has sent too few columns")?,
        )
    }

    /// Whether `rows` must be selected again, because the types of some JSON values were guessed.
    pub fn learn_json_types(&mut self, rows: &RowBuffer) -> bool {
        !rows.guessed_json_paths.is_empty()
            && self.chunk.select_json_types(&rows.guessed_json_paths)
    }

    /// Whether each row passes the table's conditions, even if it ignores its rules.
    pub fn passing_rows(&self, rows: &RowBuffer) -> Result<Vec<bool>, String> {
        let rules = (self.layout().row_rules.as_ref()).filter(|it| !it.tested.is_empty());
        let mut passing = vec![rules.is_none(); rows.count()];
        if rules.is_some() {
            self.decode_with(rules, rows, |row, _| {
                passing[row] = true;
                Ok(())
            })?;
        }
        Ok(passing)
    }

    /// Calls `take` with the index and the image of each row that passes.
    pub fn decode(
        &self,
        rows: &RowBuffer,
        take: impl FnMut(usize, RowImage<'_>) -> Result<(), String>,
    ) -> Result<(), String> {
        let rules = self.layout().row_rules.as_ref();
        self.decode_with(rules.filter(|_| self.applies_rules), rows, take)
    }

    fn decode_with(
        &self,
        rules: Option<&RowRules>,
        rows: &RowBuffer,
        mut take: impl FnMut(usize, RowImage<'_>) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut events = Vec::new();
        self.chunk.write_inserts(rows.rows(), 0, &mut |it| {
            events.extend_from_slice(it);
            Ok::<_, String>(())
        })?;
        let (events, layout, text) = (
            Bytes::from(events),
            self.layout(),
            |it: binlog::DecodeError| it.to_string(),
        );
        let (mut block, mut rewritten) = (RowBlock::new(limits::get()), RewrittenRows::new());
        let (mut rest, mut first_row) = (&events[..], 0);
        while let Some(event) = Event::first(rest, false).map_err(text)? {
            rest = &rest[event.len()..];
            if !event.kind().is_rows() {
                continue;
            }
            let logged = &mut rewritten.logged;
            logged
                .open(&events, event, &self.format, self.chunk.columns.len())
                .map_err(text)?;
            match rules {
                None => {
                    while logged.has_more() {
                        logged
                            .advance(&layout.cell_sizes, usize::MAX)
                            .map_err(text)?;
                        let start = first_row + logged.first_row as usize;
                        (0..logged.row_count)
                            .try_for_each(|it| take(start + it, logged.row(it).1))?;
                    }
                }
                Some(rules) => {
                    rewritten.restart();
                    while rewritten.has_more() {
                        (rewritten.advance(&mut block, (rules, usize::MAX), &self.format))
                            .map_err(|it| it.to_string())?;
                        let mut numbers = (0..block.row_count).zip(&rewritten.numbers);
                        numbers.try_for_each(|(row, &number)| {
                            take(first_row + number as usize, block.row(row).1)
                        })?;
                    }
                }
            }
            first_row += rewritten.logged.first_row as usize + rewritten.logged.row_count;
        }
        Ok(())
    }
}
