//! Describes one version of a table, and selects its rows.

use std::fmt::Write;

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::protocol::mysql::reply::Row;
use cdc::schema::baseline::quoted;
use cdc::snapshot::PlannedTable;
use cdc::snapshot::chunk::{ChunkLayout, RowBuffer, key_columns};
use cdc::snapshot::key::{Key, KeyOrder};
use cdc::snapshot::patch::Cascades;

use super::session::SessionContext;
use super::session::{SourceSession, string, text};
use super::window::WatchedTables;
use super::worker::Context;
use super::{SnapshotResult, full_name};
use crate::client::Connection;

/// A table as it is at one position of the log. Later DDL on it ends its use.
pub(super) struct SourceTable {
    /// As in [`PlannedTable`].
    pub id: u64,
    pub name: TableName,
    pub described_at: LogOffset,
    pub layout: ChunkLayout,
    /// In lower case.
    pub engine: String,
    pub cascades: Cascades,
    pub watched: WatchedTables,
    pub order: KeyOrder,
    /// See [`CopyProgress`](cdc::snapshot::CopyProgress).
    pub key_definition: String,
    /// The quoted name, with a hint for the key's index.
    pub source: String,
    has_warned_of_json: bool,
}

/// Where a SELECT is cut off.
#[derive(Clone, Copy)]
pub(super) struct SelectLimits {
    pub rows: usize,
    /// It stops after the row that exceeds this many bytes.
    pub len: usize,
    /// If false, it stops before a row of 16 MiB or more.
    pub takes_large_rows: bool,
}

/// The start of a query's result.
pub(super) struct Selected {
    pub rows: RowBuffer,
    /// Whether the query may have more rows.
    pub is_truncated: bool,
}

pub(crate) fn quoted_name(name: &TableName) -> String {
    format!("{}.{}", quoted(&name.database), quoted(&name.table))
}

impl SourceTable {
    pub(super) async fn describe(
        context: &Context,
        session: &mut SourceSession,
        planned: &PlannedTable,
        at: LogOffset,
    ) -> SnapshotResult<Self> {
        let (name, schemas) = (&planned.name, &context.source.schemas);
        let format = context.format_at(at)?;
        let find =
            || match (schemas.describe(at, name)).and_then(|it| ChunkLayout::new(it, &format)) {
                Err(_) if schemas.is_wanted(name) => Ok(None),
                layout => Ok(Some(layout?)),
            };
        let mut layout = context.wait_for_log("the table's schema", find).await?;
        layout.key = key_columns(
            &layout.table,
            &context.job.rules,
            &schemas.future_of(at, name),
        );
        let cascades = Cascades::new(&layout, schemas, at);
        let watched = [name]
            .into_iter()
            .chain(cascades.tables())
            .cloned()
            .collect();
        let (database, table) = (string(&name.database), string(&name.table));
        let engine = format!(
            "SELECT ENGINE FROM information_schema.TABLES WHERE TABLE_SCHEMA={database} AND TABLE_NAME={table}"
        );
        let engine = session.query(&engine).await?;
        let mut table = Self {
            id: planned.id,
            name: name.clone(),
            described_at: at,
            engine: engine.first().map_or("", |row| text(row, 0)).to_lowercase(),
            watched: WatchedTables::new(watched)?,
            layout,
            cascades,
            order: KeyOrder::default(),
            key_definition: String::new(),
            source: quoted_name(name),
            has_warned_of_json: false,
        };
        let columns = session
            .query(&format!("SHOW FULL COLUMNS FROM {}", table.source))
            .await?;
        let schema = &table.layout.table;
        if let Some(unknown) = columns
            .iter()
            .find(|it| schema.position_of(text(it, 0)).is_none())
        {
            return Err(format!(
                "the server has a column `{}` that no logged statement has added; run `binrelay \
                 schema reload -c FILE {}`",
                text(unknown, 0),
                full_name(name)
            )
            .into());
        }
        if !table.layout.key.is_empty() {
            let indexes = session
                .query(&format!("SHOW INDEX FROM {}", table.source))
                .await?;
            table.choose_order(&columns, &indexes);
        }
        Ok(table)
    }

    /// The schema history has neither the directions of an index, nor collations.
    fn choose_order(&mut self, columns: &[Row], indexes: &[Row]) {
        // The columns of SHOW INDEX. The last is `Visible` in MySQL, and `Ignored` in MariaDB.
        const NON_UNIQUE: usize = 1;
        const KEY_NAME: usize = 2;
        const COLUMN_NAME: usize = 4;
        const DIRECTION: usize = 5;
        const INDEX_TYPE: usize = 10;
        const USABILITY: usize = 13;
        let (schema, key) = (&self.layout.table, &self.layout.key);
        let is_key = |parts: &&[Row]| {
            let positions = parts
                .iter()
                .map(|it| schema.position_of(text(it, COLUMN_NAME)));
            text(&parts[0], NON_UNIQUE) == "0"
                && positions.take(key.len()).eq(key.iter().copied().map(Some))
        };
        let mut all = indexes.chunk_by(|a, b| text(a, KEY_NAME) == text(b, KEY_NAME));
        let parts = all.find(is_key).unwrap_or_default();
        for (place, column) in key.iter().map(|&it| &schema.columns[it]).enumerate() {
            let is_descending = parts
                .get(place)
                .is_some_and(|it| text(it, DIRECTION) == "D");
            self.order.push(column, is_descending);
            let shown = columns.iter().find(|it| text(it, 0) == column.name);
            let [ty, collation] = [1, 2].map(|index| shown.map_or("", |it| text(it, index)));
            // A wider number or a longer string keeps the order.
            let ty = match column.data_type.kind.name() {
                "enum" | "set" | "binary" | "decimal" | "time" | "datetime" | "timestamp" => ty,
                kind if kind.ends_with("int") => "int",
                kind => kind,
            };
            _ = write!(
                self.key_definition,
                "{} {ty} {collation} {is_descending},",
                quoted(&column.name)
            );
        }
        let unusable = if self.layout.is_mariadb() {
            "YES"
        } else {
            "NO"
        };
        let is_usable =
            |it: &&Row| text(it, INDEX_TYPE) == "BTREE" && text(it, USABILITY) != unusable;
        if let Some(first) = parts.first().filter(is_usable) {
            _ = write!(
                self.source,
                " FORCE INDEX ({})",
                quoted(text(first, KEY_NAME))
            );
        }
    }

    pub(super) fn key_columns(&self) -> Vec<String> {
        let columns = self
            .layout
            .key
            .iter()
            .map(|&it| &self.layout.table.columns[it]);
        columns.map(|it| it.name.clone()).collect()
    }

    /// Whether its rows are those of other tables, which are copied by themselves.
    pub(super) fn is_merge_table(&self) -> bool {
        self.engine == "mrg_myisam"
    }

    /// Reads rows in key order into `rows`, which must be empty.
    pub(super) async fn select(
        &self,
        slot: &mut Option<Connection>,
        condition: &str,
        limits: SelectLimits,
        mut rows: RowBuffer,
    ) -> SnapshotResult<Selected> {
        let (list, order) = (self.layout.select_list(), self.order.order_by());
        let (source, limit) = (&self.source, limits.rows + 1);
        let statement =
            format!("SELECT {list} FROM {source} WHERE {condition} ORDER BY {order} LIMIT {limit}");
        let mut connection = slot.take().expect("the caller has opened it");
        let mut result = connection.query_rows(&statement).await?;
        result.stops_at_large_row = !limits.takes_large_rows;
        let mut is_truncated = false;
        while let Some(row) = result.next().await? {
            is_truncated = rows.count() == limits.rows;
            if !is_truncated {
                rows.push(&self.layout, row)?;
            }
            if rows.size() > limits.len {
                break;
            }
        }
        // The rest may be of any size, and only closing the connection stops it.
        match result.has_ended {
            true => *slot = Some(connection),
            false => is_truncated = true,
        }
        Ok(Selected { rows, is_truncated })
    }

    /// The keys that a query returns. `rest` follows WHERE.
    pub(super) async fn select_keys(
        &self,
        session: &mut SourceSession,
        rest: &str,
    ) -> SnapshotResult<Vec<Key>> {
        let (list, source) = (self.layout.key_list(), &self.source);
        let statement = format!("SELECT {list} FROM {source} WHERE {rest}");
        let mut result = session.reader().await?.query_rows(&statement).await?;
        let mut keys = Vec::new();
        while let Some(row) = result.next().await? {
            keys.push(self.layout.read_key(row)?);
        }
        Ok(keys)
    }

    /// Whether `rows` must be read again, because the types of some JSON values were not selected.
    pub(super) fn learn_json_types(&mut self, rows: &RowBuffer) -> bool {
        let Some((column, path)) = rows.guessed_json_paths.first() else {
            return false;
        };
        let is_learned = self.layout.select_json_types(&rows.guessed_json_paths);
        if !is_learned && !std::mem::replace(&mut self.has_warned_of_json, true) {
            tracing::warn!(
                "{}: `{}` has times or numbers at too many JSON paths to ask for their types, so \
                 at those such as {path} a time may be copied as a string, and a number as another type",
                full_name(&self.name),
                self.layout.table.columns[*column].name
            );
        }
        is_learned
    }
}

/// Whether a table that is planned after `id` has a row. It decides which row is marked as the last.
pub(super) async fn has_later_rows(
    context: &Context,
    session: &mut SourceSession,
    id: u64,
) -> SnapshotResult<bool> {
    if (context.plan.with_id(id)).is_none_or(|it| !it.reason.is_full()) {
        return Ok(true);
    }
    let mut later = Vec::from_iter(context.plan.tables().iter().filter(|it| it.id != id));
    later.sort_by_key(|it| it.id);
    let reader = session.reader().await?;
    for table in later {
        match reader
            .query(&format!(
                "SELECT 1 FROM {} LIMIT 1",
                quoted_name(&table.name)
            ))
            .await
        {
            Ok(rows) if rows.is_empty() => {}
            Err(error) if error.server_code().is_none() => return Err(error.into()),
            _ => return Ok(true),
        }
    }
    Ok(false)
}
