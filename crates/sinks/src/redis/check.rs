//! What `binrelay check` and the relay's start read from Redis.

use cdc::change::Checkpoint;
use cdc::diagnostic::{Diagnostic, abbreviate_list};
use tokio::task::spawn_blocking;

use super::servers::Servers;
use super::{RedisSettings, joined, position};
use crate::database::mapping::check::extend_abbreviated;
use crate::{SinkError, SourceTable, full_name};

pub(super) fn without_keys(tables: &str) -> String {
    format!(
        "neither `delete` nor `set` has a key for {tables}, so the changes there have no effect; add one, or narrow the filter"
    )
}

pub(crate) async fn check(
    settings: &RedisSettings,
    tables: &[SourceTable],
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    let (mut problems, mut unused) = (Vec::new(), Vec::new());
    for table in tables.iter().filter(|it| it.name.database != "mysql") {
        let (name, rules) = (
            full_name(&table.name),
            settings.rules_of(&table.name).map_err(SinkError::Fatal)?,
        );
        for column in rules
            .iter()
            .flat_map(|it| it.template.columns())
            .filter(|_| table.schema.is_some())
        {
            if let Err(why) = table.column(column) {
                problems.push(Diagnostic::error(format!("a key of {name} names `{column}`, which {why}; name a column that the subscription gets")));
            }
        }
        unused.extend(rules.is_empty().then_some(name));
    }
    problems.extend(
        (!unused.is_empty()).then(|| Diagnostic::warning(without_keys(&abbreviate_list(&unused)))),
    );
    extend_abbreviated(diagnostics, problems);
    let servers = Servers::open(settings).map_err(SinkError::Transient)?;
    diagnostics.extend(
        servers
            .all
            .iter()
            .map(|it| Diagnostic::ok(it.describe("connected"))),
    );
    Ok(())
}

/// The earliest of the servers' checkpoints.
pub(crate) async fn read_checkpoint(
    settings: &RedisSettings,
    subscription: &str,
) -> Result<Option<Checkpoint>, SinkError> {
    let (settings, subscription) = (settings.clone(), subscription.to_owned());
    let found = joined(spawn_blocking(move || {
        position::read(&mut Servers::open(&settings)?, &subscription)
    }))
    .await?;
    Ok(found
        .into_iter()
        .map(|it| it.0)
        .min_by_key(|it| (it.file.len(), it.file.clone(), it.offset)))
}
