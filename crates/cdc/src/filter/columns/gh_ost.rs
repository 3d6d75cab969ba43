//! gh-ost's own tables, which are named after the table that it alters but have other columns.

use std::sync::LazyLock;

use super::{ColumnList, ColumnRule, RuleAction};
use crate::filter::tables::base_tables;
use crate::schema::table::TableSchema;

const CHECKPOINT_ID: &str = "gh_ost_chk_id";

/// A checkpoint holds key values of the altered table, which that table's rules may hide.
static CHECKPOINT_RULE: LazyLock<ColumnRule> = LazyLock::new(|| ColumnRule {
    action: RuleAction::Include,
    list: ColumnList {
        tables: "gh-ost's checkpoint table".into(),
        name: String::new(),
        pattern: None,
        columns: vec![CHECKPOINT_ID.into()],
    },
});

/// Removes or replaces the `rules` that `table` has only through its name.
pub(super) fn adapt_rules(table: &TableSchema, rules: &mut Vec<&ColumnRule>) {
    let name = &table.name.table;
    if rules.is_empty() || base_tables(name).is_empty() {
        return;
    }
    let columns = Vec::from_iter(table.columns.iter().map(|it| &*it.name));
    match columns[..] {
        // The changelog has none of the table's values.
        ["id", "last_update", "hint", "value"] if name.ends_with("_ghc") => {
            rules.retain(|it| matches!(it.action, RuleAction::Exclude));
        }
        // The empty table that blocks the cut-over.
        ["id"] if name.ends_with("_del") => rules.retain(|it| !it.includes()),
        [CHECKPOINT_ID, ..] if name.ends_with("_ghk") => *rules = vec![&CHECKPOINT_RULE],
        _ => {}
    }
}
