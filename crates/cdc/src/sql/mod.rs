//! A lenient parser for the statements that a binlog holds.
//!
//! The server has already accepted the text, so nothing here validates it. [`parse()`] reads as far
//! as it must to find the objects that a statement names, and returns [`Statement::Unknown`] where
//! it would have to guess. The schema history continues the same [`ParsedStatement`] into the
//! clauses, with [`definition`].

pub mod condition;
pub mod credentials;
mod cursor;
mod ddl;
pub mod definition;
mod dml;
pub mod generated;
pub mod lexer;
mod list;
mod parse;
mod scan;
mod statement;
mod strings;
#[cfg(test)]
mod tests;

pub use binlog::dialect::Dialect;
pub use ddl::FirstClause;
pub use list::NameList;
pub use parse::{Modifiers, ParsedStatement, classify, parse, parse_schema_change};
pub use statement::{Action, DataVerb, Definition, ObjectKind, ObjectName, Statement};
