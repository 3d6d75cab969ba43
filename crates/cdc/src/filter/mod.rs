//! Decides what each subscription receives.

pub mod columns;
pub mod expression;
pub mod rewrite;
pub mod rows;
pub(crate) mod statement;
mod tables;

pub use tables::{
    ConsumerKind, Explainer, MatchError, Matcher, NamePattern, PatternError, RuleKind, TableFilter,
    TableRules, base_tables,
};
