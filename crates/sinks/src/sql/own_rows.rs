//! Finds and removes all rows of one source table in a target table that others may share.

use binlog::rows::Operation;
use binlog::table::TableName;
use cdc::change::Change;
use cdc::change::statement::CanalEventType;
use jiff::tz::TimeZone;

use super::SqlContext;
use super::table::{TargetColumn, TargetTable};
use super::text::{Param, Sql};
use crate::SinkError;
use crate::database::added::{self, AddedValue};

/// Pairs of a quoted column name and a value.
type Assignments = Vec<(String, Param)>;

/// The rows that one source table has in its target.
pub(super) struct OwnRows {
    table: String,
    /// The added columns that name the source table.
    constants: Assignments,
    /// The quoted column that marks deleted rows, and the values to set in such a row.
    mark: Option<(String, Assignments)>,
}

impl OwnRows {
    pub(super) fn of(
        context: &SqlContext,
        change: &Change<'_>,
        source: &TableName,
        table: &TargetTable,
    ) -> Result<Self, SinkError> {
        let (settings, flavor) = (&context.settings, table.flavor);
        let mapping = (settings.database.mapping_of(source)).map_err(|it| change.stop(it))?;
        let (mut constants, mut on_delete, mut mark) = (Vec::new(), Vec::new(), None);
        for added in &mapping.added {
            let name = context.converter.column_name(&added.schema.name);
            let column = table.column(&name).ok_or_else(|| {
                let cause = format!(
                    "the target's table {} has no column `{name}`; add it there",
                    table.name
                );
                SinkError::Blocked(change.stop(cause).to_string())
            })?;
            let quoted = flavor.quote(&column.name);
            let text = match &added.value {
                // A mirror's table has only one source.
                AddedValue::Constant(_) if settings.is_postgres_mirror => continue,
                AddedValue::Constant(template) => {
                    constants.push((quoted, Param::text(template.of(source))));
                    continue;
                }
                AddedValue::Operation => CanalEventType::from(Operation::Delete).name().into(),
                AddedValue::CommitTime if holds_instants(column) => {
                    added::commit_time_in(change, &TimeZone::UTC)
                }
                AddedValue::CommitTime => {
                    added::commit_time_in(change, &context.converter.time_zone)
                }
                AddedValue::IsDeleted => {
                    mark = Some(quoted.clone());
                    "1".into()
                }
            };
            on_delete.push((quoted, Param::text(text)));
        }
        Ok(Self {
            table: flavor.quote_table(&table.name),
            constants,
            mark: mark.map(|it| (it, on_delete)),
        })
    }

    /// Whether removing them leaves the table empty.
    pub(super) fn is_whole_table(&self) -> bool {
        self.constants.is_empty() && self.mark.is_none()
    }

    pub(super) fn are_marked(&self) -> bool {
        self.mark.is_some()
    }

    /// Writes a WHERE clause for those that are not marked as deleted.
    pub(super) fn put_condition<'p>(&'p self, sql: &mut Sql<'p>) {
        sql.put(" WHERE TRUE");
        for (column, value) in &self.constants {
            sql.put(" AND ").put(column).put("=").bind(value);
        }
        if let Some((mark, _)) = &self.mark {
            sql.put(" AND ").put(&is_not_marked(mark));
        }
    }

    /// Writes a DELETE, or the UPDATE that marks rows, without a condition.
    pub(super) fn put_removal<'p>(&'p self, sql: &mut Sql<'p>) {
        match &self.mark {
            None => sql.put("DELETE FROM ").put(&self.table),
            Some((_, values)) => (sql.put("UPDATE ").put(&self.table).put(" SET ")).list(
                ",",
                values,
                |sql, (column, value)| _ = sql.put(column).put("=").bind(value),
            ),
        };
    }
}

/// Rows from before the column was added have NULL in it.
pub(super) fn is_not_marked(column: &str) -> String {
    format!("({column} IS NULL OR {column}='0')")
}

fn holds_instants(column: &TargetColumn) -> bool {
    matches!(&*column.kind, "timestamp" | "timestamp with time zone")
}
