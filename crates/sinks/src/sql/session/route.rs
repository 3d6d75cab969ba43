//! Finds the target table for each version of a source table, and warns about risks.

use std::rc::Rc;

use binlog::format::FormatDescription;
use cdc::change::layout::TableLayout;
use cdc::change::{Change, CopyState, Rows, StreamError};

use super::{SqlSession, TableRoute, WRITERS_MAX};
use crate::SinkError;
use crate::database::drift::DRIFT_REMEDY;
use crate::database::mapping::MappingPlan;
use crate::database::mapping::check::merge_warning;
use crate::full_name;
use crate::sql::binding::TableBinding;
use crate::sql::drift::{self};
use crate::sql::events::{self, EventTable};
use crate::sql::settings::QualifiedName;
use crate::sql::table::TargetTable;
use crate::sql::target::TargetError;
use crate::sql::{mirror, stale_keys};

/// Why a source table has no table in the target.
pub(super) enum Unbound {
    Ignored,
    Missing(QualifiedName),
}

impl SqlSession {
    pub(super) async fn find_route(
        &mut self,
        change: &Change<'_>,
        rows: Rows<'_>,
    ) -> Result<TableRoute, SinkError> {
        let route = match self.bind(change, rows.layout, rows.copy_state).await? {
            Ok((plan, mut binding, table)) => {
                binding.copy_state = self.copy_state(rows);
                self.describe_events(rows.table_map().0).await?;
                binding.events = (self.version_for_events.zip(self.event_format.as_ref()))
                    .and_then(|(version, format)| EventTable::new(rows, &table, version, format));
                self.watch(change, (&plan, &binding), &table).await?;
                Some((plan, Rc::new(binding)))
            }
            Err(Unbound::Ignored) => None,
            Err(Unbound::Missing(name)) => {
                let cause = change.stop(format_args!(
                    "the target has no table {name} for {}; create it there, or exclude the table",
                    full_name(&rows.layout.table.name)
                ));
                return Err(SinkError::Blocked(cause.to_string()));
            }
        };
        *self.routes.insert(rows.layout, None) = route.clone();
        Ok(route)
    }

    pub(super) fn copy_state(&self, rows: Rows<'_>) -> CopyState {
        (self.postgres_mirror.as_ref()).map_or(rows.copy_state, |it| it.copy_state(rows))
    }

    pub(super) async fn bind(
        &mut self,
        change: &Change<'_>,
        layout: &TableLayout,
        copy_state: CopyState,
    ) -> Result<Result<(Rc<MappingPlan>, TableBinding, TargetTable), Unbound>, SinkError> {
        let (context, source) = (Rc::clone(&self.context), &layout.table.name);
        let is_unwanted = self.postgres_mirror.is_some() && layout.table.is_sequence();
        if is_unwanted || context.settings.is_ignored(&source.database, &source.table) {
            tracing::debug!(
                "sink {}: skipping the rows of {}",
                context.name,
                full_name(source)
            );
            return Ok(Err(Unbound::Ignored));
        }
        let plan = self.plans.of(change, layout)?;
        let name = context.settings.target_of(&plan.mapping, source);
        self.reject_loop(change, &name)?;
        self.prepare_mirrored(change, layout, copy_state).await?;
        let (target, _waiting) = (&mut self.applier.writer.target, context.waiting_on(&name));
        let found = (target.describe(&name).await).map_err(|it| {
            it.into_blocked(change.stop(format_args!("cannot use the table {name}")))
        })?;
        let Some(mut table) = found else {
            return Ok(Err(Unbound::Missing(name)));
        };
        table.dependencies.is_parent |= self
            .postgres_mirror
            .as_ref()
            .is_some_and(|it| it.is_linked(source));
        let mut binding = TableBinding::new(&plan, layout, &table, &context.converter, copy_state)
            .map_err(|cause| SinkError::Blocked(change.stop(cause).to_string()))?;
        if copy_state == CopyState::Replacing
            && target
                .describe(&stale_keys::table_name(&context))
                .await?
                .is_some()
        {
            binding.stale_keys = Some(stale_keys::binding_of(&context, &binding).into());
        }
        Ok(Ok((plan, binding, table)))
    }

    /// Sends the format description, unless that is already done or is not possible now.
    pub(super) async fn describe_events(
        &mut self,
        format: &FormatDescription,
    ) -> Result<(), SinkError> {
        let can_read =
            (self.version_for_events).is_some_and(|it| events::can_read(it, format.version));
        if !can_read || self.event_format.is_some() || self.applier.writer.is_open {
            return Ok(());
        }
        let description = events::description(format);
        match self
            .applier
            .writer
            .target
            .with_mysql(async |it| it.describe_events(&description).await)
            .await
        {
            Ok(()) => self.event_format = Some(format.clone()),
            Err(TargetError::Transient(cause)) => return Err(SinkError::Transient(cause)),
            Err(other) => {
                self.version_for_events = None;
                let cause = other.into_message();
                (self.context.reporter).warn(&format!(
                    "all rows are written as SQL, since the target refused BINLOG: {cause}"
                ));
            }
        }
        Ok(())
    }

    /// Reports conditions under which the table could silently diverge from the source.
    async fn watch(
        &mut self,
        change: &Change<'_>,
        (plan, binding): (&MappingPlan, &TableBinding),
        table: &TargetTable,
    ) -> Result<(), SinkError> {
        let (context, source, name) = (&self.context, &binding.source.name, &table.name);
        self.drifts.warn_of_excluded_parents(&binding.source);
        if table.nontransactional_engine.as_deref() == Some("MEMORY")
            && !self.applier.writer.is_open
        {
            mirror::memory::watch(&mut self.applier.writer.target, context).await?;
        }
        if self.writers.len() >= WRITERS_MAX {
            self.writers.clear();
        }
        let is_new = !self.writers.contains_key(name);
        let first = self
            .writers
            .entry(name.clone())
            .or_insert_with(|| source.clone());
        if first != source && binding.has_key && !plan.mapping.has_added_key() {
            context.reporter.warn(&merge_warning(
                &name.to_string(),
                &[full_name(first), full_name(source)],
            ));
        }
        let is_repeated = context
            .rewound_from
            .get()
            .is_some_and(|end| change.token.at < end);
        if is_new
            && is_repeated
            && !binding.has_key
            && drift::has_rows(&mut self.applier.writer.target, Some(table)).await?
        {
            let cause = change.stop(format_args!(
                "`binrelay seek` went back, and {} has no key, so the rows that {name} has already \
                 are inserted again; {DRIFT_REMEDY}",
                full_name(source)
            ));
            context.reporter.drifted(source, &cause.to_string())?;
        }
        Ok(())
    }

    pub(super) fn reject_loop(
        &self,
        change: &Change<'_>,
        name: &QualifiedName,
    ) -> Result<(), StreamError> {
        match self.is_source && self.context.is_subscribed(name) {
            true => Err(change.stop(format_args!(
                "the target's table {name} is on the source and passes the filter, so the sink \
                 would read its own writes; exclude it"
            ))),
            false => Ok(()),
        }
    }
}
