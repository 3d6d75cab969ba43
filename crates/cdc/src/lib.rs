//! Change data capture on binlog events: the statement parser, the schema history, filters, the
//! change stream with its formats, and wire codecs. Nothing here does I/O or needs a runtime.
//!
//! This crate is internal to binrelay, and its interface may change in any release.

pub mod change;
pub mod counter;
pub mod diagnostic;
pub mod epoch;
pub mod executed;
pub mod filter;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod limits;
pub mod memory;
pub mod protocol;
pub mod reloadable;
pub mod sample;
pub mod schema;
pub mod snapshot;
pub mod sql;
pub mod url;
