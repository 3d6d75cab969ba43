//! The interface of a target that stores rows by key.

use std::rc::Rc;

use binlog::DecodeError;
use binlog::table::TableName;
use binlog::value::Value;
use cdc::change::layout::TableLayout;
use cdc::schema::table::DataType;
use serde::{Deserialize, Serialize};

use super::batch::{CellValue, Cells, KeyedRow};
use super::position::{PositionKey, PositionLookup};
use crate::SinkError;
use crate::database::mapping::{MappedColumn, Mapping, MappingPlan, find_column};

/// Where a table's rows are stored. It is part of the stored position.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Destination {
    /// An index or a table.
    pub name: String,
    /// HBase's column families. The sink does not touch a row's other families.
    pub families: Vec<String>,
}

impl Destination {
    /// Names each space in which a key identifies one row: the index, or each column family.
    pub fn parts(&self) -> Vec<String> {
        let family = |it| format!("the family {it} of {}", self.name);
        match self.families.is_empty() {
            true => vec![self.name.clone()],
            false => self.families.iter().map(family).collect(),
        }
    }
}

/// How one version of a table is written to the target.
pub(crate) struct WritePlan<S: KeyedStore> {
    pub plan: Rc<MappingPlan<S::Options>>,
    pub destination: Rc<Destination>,
    /// For each of the plan's columns, its full name in the target and its encoding.
    pub columns: Vec<(Rc<str>, S::Encoding)>,
    /// The columns that choose a row's shard, and those that are its parent's key.
    pub routing: Vec<MappedColumn>,
    pub parent: Vec<MappedColumn>,
}

impl<S: KeyedStore> WritePlan<S> {
    /// `layout` is the table's own.
    pub(crate) fn new(
        plan: &Rc<MappingPlan<S::Options>>,
        layout: &TableLayout,
    ) -> Result<Self, String> {
        Self::with_destination(
            plan,
            layout,
            Rc::new(S::destination(&plan.mapping, &plan.source)?),
        )
    }

    pub(super) fn with_destination(
        plan: &Rc<MappingPlan<S::Options>>,
        layout: &TableLayout,
        destination: Rc<Destination>,
    ) -> Result<Self, String> {
        let find = |name: &String| {
            let field = find_column(plan.layout(layout), name).ok_or_else(|| {
                format!("`routing` or `parent` names `{name}`, which the table lacks or the subscription excludes")
            });
            field.map(|&field| MappedColumn {
                field,
                name: name.clone(),
            })
        };
        let [routing, parent] = S::routing_and_parent(&plan.mapping)
            .map(|it| it.iter().map(find).collect::<Result<_, _>>());
        let columns = (plan.columns.iter()).map(|it| S::column(plan, plan.layout(layout), it));
        let columns: Vec<_> = (columns.map(|(name, it)| (Rc::<str>::from(name), it))).collect();
        let mut names = foldhash::HashSet::default();
        if let Some((twice, _)) = columns.iter().find(|(name, _)| !names.insert(name)) {
            return Err(format!(
                "two columns would be written as `{twice}`; rename one in `columns`"
            ));
        }
        Ok(Self {
            plan: Rc::clone(plan),
            destination,
            columns,
            routing: routing?,
            parent: parent?,
        })
    }
}

/// One column of a row's key.
pub struct KeyPart<'a> {
    pub column: &'a MappedColumn,
    pub data_type: &'a DataType,
    pub value: Value<'a>,
}

/// Why a row cannot be encoded for the target.
#[derive(Debug)]
pub enum EncodeError {
    Refused(String),
    Unreadable(DecodeError),
}

impl From<DecodeError> for EncodeError {
    fn from(cause: DecodeError) -> Self {
        Self::Unreadable(cause)
    }
}

/// A row as [`KeyedStore::scan`] finds it.
pub struct StoredRow {
    pub key: Vec<u8>,
    pub cells: Cells,
    /// The version that it was last written with.
    pub version: u64,
}

/// Where a scan continues. `None` at its start.
#[derive(Default)]
pub struct ScanPosition(pub Option<Vec<u8>>);

/// The index of each row that the target refused, with the target's message.
pub type RefusedRows = Vec<(usize, String)>;

/// A client for a target that stores rows by key.
pub(crate) trait KeyedStore: Sized {
    /// The mapping keys that are specific to this target.
    type Options: Clone + Default;
    type Encoding;
    /// The configuration key that says where positions are stored.
    const POSITIONS_SETTING: &str;
    /// False if versions must stay close to the clock.
    const HAS_EPOCH_IN_VERSION: bool = false;

    fn destination(
        mapping: &Mapping<Self::Options>,
        table: &TableName,
    ) -> Result<Destination, String>;

    /// The column's full name in the target, and its encoding.
    fn column(
        plan: &MappingPlan<Self::Options>,
        layout: &TableLayout,
        column: &MappedColumn,
    ) -> (String, Self::Encoding);

    /// Encodes a key. Different parts must give different keys within a table.
    fn key(
        plan: &MappingPlan<Self::Options>,
        layout: &TableLayout,
        parts: &[KeyPart<'_>],
    ) -> Result<Vec<u8>, EncodeError>;

    /// The names of the columns in [`WritePlan::routing`] and [`WritePlan::parent`].
    fn routing_and_parent(_: &Mapping<Self::Options>) -> [&[String]; 2] {
        [&[], &[]]
    }

    /// The cell that relates a row to the `parent` with this key, or makes it a parent.
    fn relation(
        _: &Mapping<Self::Options>,
        _parent: Option<&[u8]>,
    ) -> Option<(Rc<str>, CellValue)> {
        None
    }

    /// Whether a single-column key is stored as text, independent of the width of its type.
    fn has_text_key(mapping: &Mapping<Self::Options>) -> bool;

    /// Encodes a value. `None` means that the target can only store it as NULL.
    fn value(
        &self,
        encoding: &Self::Encoding,
        value: Value<'_>,
        data_type: &DataType,
    ) -> Result<Option<Vec<u8>>, EncodeError>;

    /// Checks that the server responds and accepts the credentials.
    async fn open(&mut self) -> Result<(), SinkError>;

    /// Called before the first row that uses a plan.
    async fn prepare(
        &mut self,
        write_plan: &WritePlan<Self>,
        layout: &TableLayout,
    ) -> Result<(), SinkError>;

    /// The same for the plan of a lookup, whose names are paths.
    async fn declare_fields(
        &mut self,
        _: &WritePlan<Self>,
        _: &TableLayout,
    ) -> Result<(), SinkError> {
        Ok(())
    }

    /// Reads the row with this key. A missing row has no cells.
    async fn read(&mut self, from: &Destination, key: &[u8]) -> Result<Cells, SinkError>;

    /// Reads the next rows, including all that were written before the scan began. Empty at the end.
    async fn scan(
        &mut self,
        from: &Destination,
        position: &mut ScanPosition,
    ) -> Result<Vec<StoredRow>, SinkError>;

    /// Writes rows with distinct keys. It may use `version` and the next one, which are higher than
    /// all earlier versions.
    async fn write(&mut self, rows: &[KeyedRow], version: u64) -> Result<RefusedRows, SinkError>;

    /// False only if the destination is certainly empty.
    async fn has_rows(&mut self, destination: &Destination) -> Result<bool, SinkError>;

    /// Deletes every row. Returns the reason if it cannot verify that none remain.
    async fn empty(
        &mut self,
        destination: &Destination,
        version: u64,
    ) -> Result<Option<String>, SinkError>;

    /// Deletes what was written with a version below `below`, using `version`. Returns the reason if
    /// some may remain.
    async fn delete_older(
        &mut self,
        destination: &Destination,
        below: u64,
        version: u64,
    ) -> Result<Option<String>, SinkError>;

    /// Must not create anything.
    async fn read_position(&mut self, key: &PositionKey) -> Result<PositionLookup, SinkError>;

    /// Must have no effect after a write with a higher version.
    async fn write_position(
        &mut self,
        key: &PositionKey,
        json: Vec<u8>,
        version: u64,
    ) -> Result<(), SinkError>;

    fn close(&mut self);
}
