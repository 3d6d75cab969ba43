//! What a comparison has found.

use binlog::table::TableName;
use serde::Serialize;

/// The result for one table or index of the target.
#[derive(Debug, Default, Clone, Serialize)]
pub struct TargetReport {
    pub target: String,
    /// The source tables whose rows it has.
    #[serde(serialize_with = "as_names")]
    pub tables: Vec<TableName>,
    pub source_rows: u64,
    pub target_rows: u64,
    /// Equal if the rows are. A row that changed meanwhile counts in the state that the target had.
    #[serde(serialize_with = "as_hex")]
    pub source_digest: u64,
    #[serde(serialize_with = "as_hex")]
    pub target_digest: u64,
    pub changed: u64,
    pub missing: u64,
    pub extra: u64,
    /// The rows that were checked a second time, since they changed while the target was read.
    pub rechecked: u64,
    /// The source's position that the comparison has reached.
    pub position: String,
    /// The first of the rows that differ.
    pub differences: Vec<Difference>,
    /// Why it could not be compared.
    pub error: Option<String>,
}

/// One key whose rows differ.
#[derive(Debug, Clone, Serialize)]
pub struct Difference {
    pub kind: DifferenceKind,
    pub key: String,
    /// For a changed row, the target's columns that differ.
    pub columns: Vec<String>,
}

/// How the target's row differs from the source's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DifferenceKind {
    Changed,
    Missing,
    Extra,
}

impl TargetReport {
    pub fn difference_count(&self) -> u64 {
        self.changed + self.missing + self.extra
    }
}

fn as_hex<S: serde::Serializer>(digest: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{digest:016x}"))
}

fn as_names<S: serde::Serializer>(tables: &[TableName], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(tables.iter().map(crate::full_name))
}
