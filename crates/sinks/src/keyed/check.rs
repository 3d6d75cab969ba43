//! The part of `binrelay check` that the keyed sinks share.

use std::collections::BTreeMap;

use cdc::diagnostic::{Diagnostic, abbreviate_list};

use super::lookup;
use super::store::{Destination, KeyedStore};
use crate::SourceTable;
use crate::database::DatabaseSettings;
use crate::database::dead_letters::OnRefusedRow;
use crate::database::mapping::check::{
    CheckedMapping, extend_abbreviated, plans, warn_of_merged_targets,
};
use crate::full_name;

/// Groups `tables` by their destination, and reports problems with their mappings.
pub(crate) fn destinations<'a, S: KeyedStore>(
    settings: &'a DatabaseSettings<S::Options>,
    tables: &'a [SourceTable],
    diagnostics: &mut Vec<Diagnostic>,
) -> BTreeMap<Destination, Vec<CheckedMapping<'a, S::Options>>> {
    let (mut found, mut keyless, mut problems) = (BTreeMap::new(), Vec::new(), Vec::new());
    // System tables rarely produce row events.
    let written = (tables.iter())
        .filter(|it| it.name.database != "mysql" && !settings.is_only_looked_up(&it.name));
    for plan in plans(settings, written, diagnostics) {
        problems.extend(lookup::check::problems(&plan, tables));
        let is_added = |name: &&String| {
            plan.mapping
                .added
                .iter()
                .any(|it| it.schema.name.eq_ignore_ascii_case(name))
        };
        for name in S::routing_and_parent(plan.mapping)
            .into_iter()
            .flatten()
            .filter(|it| !is_added(it))
        {
            plan.find(
                "routing` or `parent",
                name,
                Diagnostic::error,
                &mut problems,
            );
        }
        let name = &plan.table.name;
        if plan.table.schema.is_some() && plan.key.is_empty() && plan.mapping.key.is_empty() {
            keyless.push(full_name(name));
        }
        match S::destination(plan.mapping, name) {
            Ok(destination) => found.entry(destination).or_insert_with(Vec::new).push(plan),
            Err(cause) => problems.push(Diagnostic::error(format!("{}: {cause}", full_name(name)))),
        }
    }
    extend_abbreviated(diagnostics, problems);
    if !keyless.is_empty() {
        diagnostics.push(refusal_severity(settings)(format!(
            "the rows of {} are refused, since there is no primary key, or a part of it is \
             excluded; give each such table a mapping with a `key`, or exclude it",
            abbreviate_list(&keyless)
        )));
    }
    let mut targets = Vec::new();
    for (destination, plans) in &found {
        for part in destination.parts() {
            targets.extend(
                plans
                    .iter()
                    .filter(|it| !it.mapping.has_added_key())
                    .map(|it| (part.clone(), &it.table.name)),
            );
        }
    }
    warn_of_merged_targets(targets, diagnostics);
    found
}

/// The severity of finding that a table's rows will be refused.
pub(crate) fn refusal_severity<Options>(
    settings: &DatabaseSettings<Options>,
) -> fn(String) -> Diagnostic {
    match settings.on_refused_row {
        OnRefusedRow::Stop => Diagnostic::error,
        OnRefusedRow::DeadLetter(_) => Diagnostic::warning,
    }
}
