//! Applies one of the source's statements to the mirror.

use std::collections::BTreeSet;
use std::rc::Rc;

use binlog::table::TableName;
use cdc::change::Change;
use cdc::change::statement::{CanalEventType, StatementChange, StatementRole};
use cdc::schema::table::{ColumnSchema, TableSchema};

use super::PostgresMirror;
use super::alter::ColumnChanges;
use super::definition::{column_name, quote, quote_table};
use crate::SinkError;
use crate::database::added::separate;
use crate::database::drift::{self, Drift, DriftKind, offset_of};
use crate::sql::own_rows::OwnRows;
use crate::sql::settings::QualifiedName;
use crate::sql::stale_keys;
use crate::sql::target::Target;
use crate::sql::text::Sql;

impl PostgresMirror {
    /// Call it in a transaction.
    pub(in crate::sql) async fn apply(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        (statement, drifts): (&StatementChange, &[Drift]),
    ) -> Result<(), SinkError> {
        let (context, at) = (Rc::clone(&self.context), offset_of(change));
        let (schemas, after) = (&context.schemas, at.just_after());
        self.triggers = None;
        let drifts = Vec::from_iter(drifts.iter().filter(|it| context.passes(&it.table)));
        for Drift { table, kind } in &drifts {
            match kind {
                DriftKind::Dropped => self.drop_table(target, change, table).await?,
                DriftKind::Truncated => self.truncate(target, change, table).await?,
                _ => {}
            }
        }
        let mut moves = drift::renames(schemas, at, statement);
        moves.retain(|(from, to)| schemas.exists_at(at, from) || schemas.exists_at(after, to));
        self.rename(target, change, &moves).await?;

        let named = statement.table_name();
        let names = (statement.tables.iter().map(|it| &it.name))
            .chain(moves.iter().map(|(_, to)| to))
            .chain((statement.role == StatementRole::Index).then_some(&named));
        let is_altered = |name: &&TableName| context.passes(name) && schemas.exists_at(after, name);
        for name in BTreeSet::from_iter(names.filter(is_altered)) {
            let Ok(new) = schemas.describe(after, name) else {
                self.mark(target, change, name, "its new columns are not known")
                    .await?;
                continue;
            };
            let old_name = moves
                .iter()
                .find(|(_, to)| to == name)
                .map_or(name, |(from, _)| from);
            let is_new = statement.event_type == CanalEventType::Create
                && (!schemas.exists_at(at, name) || drifts.iter().any(|it| it.table == *name));
            let changes = (schemas.describe(at, old_name).ok())
                .and_then(|old| column_changes(statement, (&old, &new)));
            if is_new {
                self.replace_existing(target, &new.name).await?;
            }
            let is_created = !new.is_sequence()
                && self
                    .sync(target, change, (&new, after), changes.as_ref())
                    .await?;
            if is_created && !is_new {
                self.mark(target, change, &new.name, "the mirror did not have it")
                    .await?;
            }
        }
        for Drift { table, kind } in drifts {
            if matches!(kind, DriftKind::RowsMoved { .. } | DriftKind::Unknown)
                && schemas.exists_at(after, table)
            {
                self.mark(
                    target,
                    change,
                    table,
                    "an ALTER has changed its rows without logging them",
                )
                .await?;
            }
        }
        Ok(())
    }

    async fn truncate(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        name: &TableName,
    ) -> Result<(), SinkError> {
        let Some(table) = self.describe(target, name).await? else {
            return Ok(());
        };
        let (rows, mut sql) = (
            OwnRows::of(&self.context, change, name, &table)?,
            Sql::new(target.flavor),
        );
        if rows.are_marked() {
            rows.put_removal(&mut sql);
            rows.put_condition(&mut sql);
        } else {
            sql.put("TRUNCATE ").put(&quote_table(&table.name));
        }
        let doing = || change.stop(format_args!("cannot empty {}", table.name));
        (target.execute_without_limit(&sql).await).map_err(|it| it.into_blocked(doing()))
    }

    async fn drop_table(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        name: &TableName,
    ) -> Result<(), SinkError> {
        self.unmark(target, name).await?;
        if self.context.cursor.planned_copy(name, change.token) == Some(true) {
            stale_keys::drop_table(target, &self.context).await?;
        }
        match self.describe(target, name).await? {
            Some(table) => {
                run(
                    target,
                    change,
                    &format!("DROP TABLE {}", quote_table(&table.name)),
                )
                .await
            }
            None => Ok(()),
        }
    }

    /// Through other names, since tables may swap theirs.
    async fn rename(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        moves: &[(TableName, TableName)],
    ) -> Result<(), SinkError> {
        let (context, mut moved) = (Rc::clone(&self.context), Vec::new());
        let (settings, added) = (&context.settings, &context.settings.database.fallback.added);
        for (number, (from, to)) in moves
            .iter()
            .enumerate()
            .filter(|(_, it)| context.passes(&it.0))
        {
            if !context.passes(to) {
                self.drop_table(target, change, from).await?;
            } else if let Some(table) = self.describe(target, from).await? {
                let is_outdated =
                    self.unmark(target, from).await? || separate((added, from), (added, to));
                let temporary = format!("{}_{number}", context.helper_table("renaming").table);
                run(
                    target,
                    change,
                    &format!(
                        "ALTER TABLE {} RENAME TO {temporary}",
                        quote_table(&table.name)
                    ),
                )
                .await?;
                moved.push((
                    QualifiedName {
                        table: temporary,
                        ..table.name
                    },
                    to,
                    is_outdated,
                ));
            }
        }
        // What the mirror has under a new name is not the source's.
        for (_, to) in moves.iter().filter(|(_, to)| context.passes(to)) {
            self.replace_existing(target, to).await?;
            if let Some(table) = self.describe(target, to).await? {
                run(
                    target,
                    change,
                    &format!("DROP TABLE {}", quote_table(&table.name)),
                )
                .await?;
            }
        }
        for (mut temporary, to, is_outdated) in moved {
            let name = settings.target_of(&settings.database.fallback, to);
            if name.schema != temporary.schema {
                super::alter::create_schema(target, &name).await?;
                let schema = quote(name.schema.as_deref().unwrap_or_default());
                run(
                    target,
                    change,
                    &format!(
                        "ALTER TABLE {} SET SCHEMA {schema}",
                        quote_table(&temporary)
                    ),
                )
                .await?;
                temporary.schema.clone_from(&name.schema);
            }
            run(
                target,
                change,
                &format!(
                    "ALTER TABLE {} RENAME TO {}",
                    quote_table(&temporary),
                    quote(&name.table)
                ),
            )
            .await?;
            if is_outdated {
                self.mark(target, change, to, "it was renamed").await?;
            }
        }
        Ok(())
    }
}

async fn run(target: &mut Target, change: &Change<'_>, text: &str) -> Result<(), SinkError> {
    let doing = || change.stop(format_args!("the target refused `{text}`"));
    (target.run_without_limit(text).await).map_err(|it| it.into_blocked(doing()))
}

/// `None` for a statement other than an ALTER TABLE whose clauses are understood.
fn column_changes(
    statement: &StatementChange,
    (old, new): (&TableSchema, &TableSchema),
) -> Option<ColumnChanges> {
    let name = |index: usize| column_name(&old.columns[index].name).into_owned();
    let origin = |(origin, column): (Option<(usize, bool)>, &ColumnSchema)| {
        // A label may have got another spelling.
        let keeps_labels = |index: usize| {
            let labels = &column.data_type.labels;
            labels.is_empty()
                || old.columns[index]
                    .data_type
                    .labels
                    .iter()
                    .all(|it| labels.contains(it))
        };
        origin.map(|(index, keeps_values)| (name(index), keeps_values && keeps_labels(index)))
    };
    let origins = drift::column_origins(statement, (old, new))?;
    Some(ColumnChanges {
        old_names: (0..old.columns.len()).map(name).collect(),
        origins: origins.into_iter().zip(&new.columns).map(origin).collect(),
    })
}
