//! The sink for HBase, which uses the REST gateway.

mod check;
pub mod encoding;
mod gateway;
mod position;

use std::collections::BTreeMap;
use std::rc::Rc;

use binlog::table::TableName;
use binlog::value::Value;
use cdc::change::Checkpoint;
use cdc::change::layout::TableLayout;
use cdc::schema::table::DataType;
use jiff::tz::TimeZone;

pub(super) use self::check::check;
use self::encoding::CellEncoding;
use self::gateway::{Gateway, TableContent};
use super::SinkError;
use super::database::mapping::{MappedColumn, Mapping, MappingPlan, find_column};
use super::http::HttpSettings;
use super::keyed::batch::{CellValue, Cells, KeyedRow};
use super::keyed::position::{PositionKey, PositionLookup};
use super::keyed::store::{
    Destination, EncodeError, KeyPart, KeyedStore, RefusedRows, ScanPosition, StoredRow, WritePlan,
};
use super::keyed::{KeyedSettings, key};
use super::reporter::Reporter;

const ROW_KEY_LEN_MAX: usize = i16::MAX as usize;

/// The settings of an HBase sink.
#[derive(Debug, Clone)]
pub struct HbaseSettings {
    pub http: HttpSettings,
    pub keyed: KeyedSettings<TableOptions>,
}

/// The mapping keys that are specific to HBase.
#[derive(Debug, Clone, Default)]
pub struct TableOptions {
    /// The family of columns whose name in `columns` has no `family:` prefix.
    pub family: String,
    /// The default encoding: `Text` or `Native`.
    pub encoding: CellEncoding,
    /// Overrides the encoding of single source columns.
    pub types: Vec<(String, CellEncoding)>,
    /// Converts qualifiers to upper case, except those that `columns` gives.
    pub upper_case: bool,
    /// Pads each integer in the row key with zeros to this width.
    pub key_width: Option<usize>,
}

/// The [`KeyedStore`] for an HBase cluster.
pub(super) struct Hbase {
    gateway: Gateway,
    time_zone: TimeZone,
    reporter: Rc<Reporter>,
}

impl Hbase {
    pub(crate) fn new(
        settings: &HbaseSettings,
        time_zone: TimeZone,
        reporter: Rc<Reporter>,
    ) -> Self {
        Self {
            gateway: Gateway::new(settings.http.clone()),
            time_zone,
            reporter,
        }
    }
}

pub(super) async fn read_checkpoint(
    settings: &HbaseSettings,
    subscription: &str,
) -> Result<Option<Checkpoint>, SinkError> {
    let mut store = Hbase::new(
        settings,
        TimeZone::UTC,
        Rc::new(Reporter::detached(subscription)),
    );
    let key = PositionKey::new(&settings.keyed, subscription);
    key.read_checkpoint(&mut store, &settings.http).await
}

fn own_encoding(
    plan: &MappingPlan<TableOptions>,
    layout: &TableLayout,
    column: &MappedColumn,
) -> CellEncoding {
    let options = &plan.mapping.options;
    let is_it = |name: &str| find_column(layout, name) == Some(&column.field);
    (options.types.iter().find(|(name, _)| is_it(name))).map_or(options.encoding, |it| it.1)
}

pub fn check_table_name(name: &str) -> Result<(), String> {
    let is_word = |it: char| it.is_alphanumeric() || it == '_';
    let (namespace, table) = name.split_once(':').unwrap_or(("default", name));
    let is_valid = !namespace.is_empty()
        && namespace.chars().all(is_word)
        && table.starts_with(is_word)
        && table.chars().all(|it| is_word(it) || "-.".contains(it))
        // The gateway reserves these paths.
        && !["version", "status", "namespaces"].contains(&name);
    is_valid.then_some(()).ok_or_else(|| {
        format!(
            "{name:?} cannot be a table's name at the gateway; give a `target` as table or \
             namespace:table, of letters, digits, `_`, `-` and `.`"
        )
    })
}

impl KeyedStore for Hbase {
    type Options = TableOptions;
    type Encoding = CellEncoding;
    const POSITIONS_SETTING: &str = "position_table";

    fn destination(
        mapping: &Mapping<TableOptions>,
        table: &TableName,
    ) -> Result<Destination, String> {
        let name = mapping.target_of(table);
        let usual = &*mapping.options.family;
        let listed = mapping.columns.iter().map(|(_, name)| name.split_once(':'));
        let mut families: Vec<_> = (listed.map(|it| it.map_or(usual, |it| it.0)))
            .chain((!mapping.only_listed_columns).then_some(usual))
            .map(str::to_owned)
            .collect();
        families.sort();
        families.dedup();
        check_table_name(&name).map(|()| Destination { name, families })
    }

    fn column(
        plan: &MappingPlan<TableOptions>,
        layout: &TableLayout,
        column: &MappedColumn,
    ) -> (String, CellEncoding) {
        let (options, name) = (&plan.mapping.options, &column.name);
        let is_it = |(source, _): &(String, _)| find_column(layout, source) == Some(&column.field);
        let name = match plan.mapping.columns.iter().any(is_it) {
            true if name.contains(':') => name.clone(),
            false if options.upper_case => format!("{}:{}", options.family, name.to_uppercase()),
            _ => format!("{}:{name}", options.family),
        };
        (name, own_encoding(plan, layout, column))
    }

    fn key(
        plan: &MappingPlan<TableOptions>,
        layout: &TableLayout,
        parts: &[KeyPart<'_>],
    ) -> Result<Vec<u8>, EncodeError> {
        let bytes = |part: &KeyPart<'_>| match (plan.mapping.options.key_width, part.value) {
            (Some(width), Value::Int(number)) => Ok(format!("{number:0width$}").into_bytes()),
            (Some(width), Value::UInt(number)) => Ok(format!("{number:0width$}").into_bytes()),
            (None, value) if parts.len() == 1 => own_encoding(plan, layout, part.column)
                .write(value, part.data_type, &TimeZone::UTC)?
                .ok_or_else(|| EncodeError::Refused("its key is an invalid date".into())),
            _ => key::text(part),
        };
        key::joined(
            parts.iter().map(bytes).collect::<Result<_, _>>()?,
            ROW_KEY_LEN_MAX,
        )
    }

    fn has_text_key(mapping: &Mapping<TableOptions>) -> bool {
        mapping.options.encoding == CellEncoding::Text || mapping.options.key_width.is_some()
    }

    fn value(
        &self,
        encoding: &CellEncoding,
        value: Value<'_>,
        data_type: &DataType,
    ) -> Result<Option<Vec<u8>>, EncodeError> {
        encoding.write(value, data_type, &self.time_zone)
    }

    async fn open(&mut self) -> Result<(), SinkError> {
        self.gateway.ping().await
    }

    async fn prepare(
        &mut self,
        write_plan: &WritePlan<Self>,
        _: &TableLayout,
    ) -> Result<(), SinkError> {
        self.gateway.check(&write_plan.destination).await
    }

    async fn read(&mut self, from: &Destination, key: &[u8]) -> Result<Cells, SinkError> {
        Ok(self.gateway.read(from, key).await?.cells)
    }

    async fn scan(
        &mut self,
        from: &Destination,
        position: &mut ScanPosition,
    ) -> Result<Vec<StoredRow>, SinkError> {
        let (start, mut rows) = (position.0.take().unwrap_or_default(), Vec::new());
        for key in self.gateway.keys(from, &start).await? {
            rows.push(self.gateway.read(from, &key).await?);
            position.0 = Some([key, vec![0]].concat());
        }
        Ok(rows)
    }

    /// A delete hides every cell up to its timestamp, so puts use the later timestamp. They are
    /// sent first, so that a row that is deleted and reinserted is never missing.
    async fn write(&mut self, rows: &[KeyedRow], version: u64) -> Result<RefusedRows, SinkError> {
        let url = self.gateway.url();
        let _waiting = (self.reporter).waiting_for(format!("{url} to accept {} rows", rows.len()));
        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        for (index, row) in rows.iter().enumerate() {
            if (row.edit.cells().iter())
                .any(|(_, cell_value)| matches!(cell_value, CellValue::Value(_)))
            {
                by_table
                    .entry(&row.destination.name)
                    .or_default()
                    .push((index, row));
            }
        }
        let mut refused = RefusedRows::new();
        for (table, rows) in by_table {
            Box::pin(self.gateway.put(table, &rows, version + 1, &mut refused)).await?;
        }
        let refused_indexes: foldhash::HashSet<_> =
            refused.iter().map(|(index, _)| *index).collect();
        for (index, row) in rows
            .iter()
            .enumerate()
            .filter(|it| !refused_indexes.contains(&it.0))
        {
            let nulls = row
                .edit
                .cells()
                .iter()
                .filter(|(_, cell_value)| *cell_value == CellValue::Null);
            let columns: Vec<_> = match row.was_deleted {
                true => row.destination.families.iter().map(|it| &**it).collect(),
                false => nulls.map(|(name, _)| &**name).collect(),
            };
            let deletion = self
                .gateway
                .delete(&row.destination, &row.key, &columns, version);
            refused.extend(Box::pin(deletion).await?.map(|message| (index, message)));
        }
        Ok(refused)
    }

    async fn has_rows(&mut self, destination: &Destination) -> Result<bool, SinkError> {
        Ok(self.gateway.content(destination).await? != TableContent::Empty)
    }

    async fn empty(
        &mut self,
        destination: &Destination,
        version: u64,
    ) -> Result<Option<String>, SinkError> {
        let families: Vec<_> = destination.families.iter().map(|it| &**it).collect();
        let undeletable = |cause: &str| {
            let table = &destination.name;
            SinkError::Fatal(format!(
                "a row of {table} cannot be deleted: {cause}; truncate the table, then run `binrelay reload`"
            ))
        };
        let mut start = Vec::new();
        loop {
            let keys = self.gateway.keys(destination, &start).await?;
            if keys.first() == Some(&start) {
                return Err(undeletable("it has cells with timestamps in the future"));
            }
            for key in &keys {
                let deletion = self.gateway.delete(destination, key, &families, version);
                Box::pin(deletion)
                    .await?
                    .map_or(Ok(()), |message| Err(undeletable(&message)))?;
            }
            match keys.into_iter().next_back() {
                Some(last) => start = last,
                None => break,
            }
        }
        match self.gateway.content(destination).await? {
            TableContent::Empty => Ok(None),
            TableContent::Unknown(cause) => Ok(Some(cause)),
            // A scanner failed before it reached the remaining rows, or they cannot be deleted.
            TableContent::Rows => Err(SinkError::Transient(format!(
                "{} still has rows after each that a scan found was deleted; see the gateway's log \
                 for a failed scan, or truncate the table",
                destination.name
            ))),
        }
    }

    /// A delete hides only the cells up to its timestamp, so it is sent for every row.
    async fn delete_older(
        &mut self,
        destination: &Destination,
        below: u64,
        _: u64,
    ) -> Result<Option<String>, SinkError> {
        let families: Vec<_> = destination.families.iter().map(|it| &**it).collect();
        let mut start = Vec::new();
        loop {
            let keys = self.gateway.keys(destination, &start).await?;
            for key in &keys {
                let deletion = self.gateway.delete(destination, key, &families, below);
                if let Some(message) = Box::pin(deletion).await? {
                    return Ok(Some(message));
                }
            }
            match keys.into_iter().next_back() {
                Some(last) => start = [last, vec![0]].concat(),
                None => return Ok(None),
            }
        }
    }

    async fn read_position(&mut self, key: &PositionKey) -> Result<PositionLookup, SinkError> {
        position::read(&mut self.gateway.http, key).await
    }

    async fn write_position(
        &mut self,
        key: &PositionKey,
        json: Vec<u8>,
        version: u64,
    ) -> Result<(), SinkError> {
        position::write(&mut self.gateway.http, key, &json, version).await
    }

    fn close(&mut self) {
        self.gateway.close();
    }
}
