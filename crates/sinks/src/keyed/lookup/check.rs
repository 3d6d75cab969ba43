//! Checks lookups against the source's tables, for `binrelay check`. No I/O.

use cdc::diagnostic::Diagnostic;

use crate::database::mapping::check::CheckedMapping;
use crate::{SourceTable, full_name};

pub(super) fn outside_filter(table: &str) -> String {
    format!(
        "a lookup reads {table}, which the subscription does not get; add it to `tables` or `include`"
    )
}

/// `tables` are all that the subscription gets.
pub(crate) fn problems<Options>(
    plan: &CheckedMapping<'_, Options>,
    tables: &[SourceTable],
) -> Vec<Diagnostic> {
    let (main, mut problems) = (&plan.table.name, Vec::new());
    for lookup in &plan.mapping.lookups {
        let mut earlier = plan.table;
        for (index, join) in lookup.joins.iter().enumerate() {
            let Some(table) = tables.iter().find(|it| join.is_of(main, &it.name)) else {
                problems.push(outside_filter(&join.table.of(main)));
                break;
            };
            let read = lookup
                .columns
                .iter()
                .filter(|_| index + 1 == lookup.joins.len())
                .map(|it| &it.0);
            // The server joins, so only the columns that changes are found by must be delivered.
            let is_missing = |name: &&String| {
                !earlier
                    .hidden
                    .iter()
                    .any(|it| it.eq_ignore_ascii_case(name))
            };
            let joined = join
                .on
                .iter()
                .map(|it| &it.0)
                .filter(is_missing)
                .map(|it| (earlier, it));
            let own = join
                .on
                .iter()
                .map(|it| &it.1)
                .chain(read)
                .map(|it| (table, it));
            for (table, column) in joined.chain(own).filter(|it| it.0.schema.is_some()) {
                if let Err(why) = table.column(column) {
                    problems.push(format!("a lookup names `{column}` of {}, which {why}; name a column that the subscription gets", full_name(&table.name)));
                }
            }
            earlier = table;
        }
    }
    Vec::from_iter(
        problems
            .into_iter()
            .map(|it| Diagnostic::error(format!("{}: {it}", full_name(main)))),
    )
}
