//! Code shared by the database sinks: mappings, drift detection and dead letters.
//!
//! A sink keeps a [`mapping::PlanCache`] and a [`dead_letters::DeadLetters`]. For each rows event it
//! looks up the table's plan, which says where the rows go. It calls `refuse` for each row that the
//! target refuses, and `sync` before it reports that row's batch as confirmed.

pub mod added;
pub mod dead_letters;
pub mod drift;
pub mod lookup;
pub mod mapping;

use self::dead_letters::OnRefusedRow;
use self::mapping::Mapping;

/// The settings that all database sinks have. `Options` holds a mapping's sink-specific keys.
#[derive(Debug, Clone)]
pub struct DatabaseSettings<Options = ()> {
    /// The first mapping that matches a table is used.
    pub mappings: Vec<Mapping<Options>>,
    /// Used for tables that no mapping matches.
    pub fallback: Mapping<Options>,
    pub on_refused_row: OnRefusedRow,
}
