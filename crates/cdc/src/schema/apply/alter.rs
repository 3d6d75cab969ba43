//! ALTER TABLE and RENAME TABLE.

use binlog::table::TableName;

use super::DdlApplier;
use crate::schema::history::{NameLookup, TableState};
use crate::schema::lineage::{self, Lineage};
use crate::schema::packed::PackedName;
use crate::schema::{Effect, define};
use crate::sql::definition::{CharsetChoice, Clauses, DdlError, DdlResult, TableBody};
use crate::sql::{Definition, ObjectKind};

const NO_CREATE: &str = "and the log does not hold its CREATE TABLE";

impl DdlApplier<'_> {
    /// Resolves what depends on the session. In MySQL, and in MariaDB before 10.9, the DEFAULT in
    /// CONVERT TO is that of the session's database and not the table's.
    pub(super) fn resolved(&self, clauses: DdlResult<Clauses>) -> DdlResult<Clauses> {
        if self.session.has_failed {
            return Err(DdlError::Failed);
        }
        let mut clauses = clauses?;
        let means_session = !self.session.mariadb || self.session.server_version < 100_900;
        if clauses.convert_to == Some(CharsetChoice::Inherited) && means_session {
            let (charset, collation) = match self.database {
                "" => self.database_defaults(CharsetChoice::Inherited, None),
                name => self.history.database_defaults(name),
            };
            clauses.convert_to_collation = clauses.convert_to_collation.or(collation);
            clauses.convert_to = Some(CharsetChoice::Named(charset.ok_or(DdlError::NoCharset)?));
        }
        Ok(clauses)
    }

    pub(super) fn alter(&mut self, statement: &Definition, clauses: DdlResult<Clauses>) {
        let written = TableName::from(&statement.name);
        let renamed_to = statement.renamed_to.as_ref().map(TableName::from);
        if self.is_temporary(&written) {
            return self.rename_temporary(written, renamed_to);
        }
        let (name, latest) = self.history.latest(&written, NameLookup::Existing);
        let old = latest.map_or(TableState::Absent, |version| version.state);
        let altered = |table| {
            let clauses = clauses.as_ref().map_err(Clone::clone)?;
            let defaults = self.history.database_defaults(&name.database);
            define::altered(&table, clauses, defaults, self.session)
        };
        let lineage = || {
            let mut lineage = old.lineage(&name);
            clauses.iter().for_each(|clauses| lineage.follow(clauses));
            lineage
        };
        let state = match &old {
            TableState::Defined(table) => altered(table.unpack(&name)).map_or_else(
                |cause| self.not_understood(&cause, lineage()),
                |table| TableState::defined(&table),
            ),
            TableState::Unknown { reason, .. } => TableState::Unknown {
                reason: reason.clone(),
                lineage: lineage().into(),
            },
            TableState::Absent => self.unknown(&format!("altered it, {NO_CREATE}"), lineage()),
        };
        let clauses = clauses.ok();
        let state = match clauses
            .as_ref()
            .and_then(|it| it.exchanged.as_ref().or(it.absorbed.as_ref()))
        {
            Some(partner) => state.with_lineage(&name, &self.lineage_from(&partner.into())),
            None => state,
        };
        match renamed_to {
            Some(to) => self.relocate(name, &to, state),
            None => {
                if statement.kind != ObjectKind::Index {
                    self.report(&name, Effect::Altered, &state);
                }
                self.set(&name, state);
            }
        }
        let Some(clauses) = &clauses else { return };
        if let Some(partner) = &clauses.exchanged {
            self.take_partition(&partner.into(), &written);
        }
        if let Some(partition) = &clauses.split_off {
            self.create(
                partition.into(),
                false,
                Ok(TableBody::Like(statement.name.clone())),
            );
        }
        if let Some(partition) = &clauses.absorbed {
            self.drop_table(&partition.into(), NameLookup::Existing);
        }
    }

    /// `name` gets the rows of a partition of `partitioned`.
    fn take_partition(&mut self, name: &TableName, partitioned: &TableName) {
        let (name, latest) = self.history.latest(name, NameLookup::Existing);
        let state = match latest.map_or(TableState::Absent, |version| version.state) {
            TableState::Absent => self.unknown(
                &format!("moved rows to it, {NO_CREATE}"),
                Lineage::default(),
            ),
            state => state,
        };
        self.set_unconfirmed(
            &name,
            state.with_lineage(&name, &self.lineage_from(partitioned)),
        );
    }

    pub(super) fn rename(&mut self, from: TableName, to: TableName, if_exists: bool) {
        if self.is_temporary(&from) {
            return self.rename_temporary(from, Some(to));
        }
        let (from, latest) = self.history.latest(&from, NameLookup::Existing);
        match latest.map_or(TableState::Absent, |version| version.state) {
            TableState::Absent
                if if_exists
                    && self
                        .history
                        .latest(&to, NameLookup::Exact)
                        .1
                        .is_some_and(|it| it.state.packed().is_some()) => {}
            TableState::Absent => {
                let state = self.unknown(&format!("renamed it, {NO_CREATE}"), Lineage::default());
                self.relocate(from, &to, state);
            }
            state => self.relocate(from, &to, state),
        }
    }

    fn relocate(&mut self, from: TableName, to: &TableName, mut state: TableState) {
        let (to, _) = self.history.latest(to, NameLookup::Exact);
        match &mut state {
            TableState::Defined(packed) => {
                let mut table = packed.unpack(&to);
                lineage::remember(&mut table.former_names, from.clone());
                state = TableState::defined(&table);
            }
            TableState::Unknown { lineage, .. } => {
                lineage::remember(&mut lineage.tables, from.clone())
            }
            TableState::Absent => {}
        }
        self.set(&from, TableState::Absent);
        self.report(&to, Effect::Altered, &state);
        if let Some(change) = self.changes.last_mut() {
            change.renamed_from = Some(PackedName::new(&from));
        }
        self.set(&to, state);
    }

    fn rename_temporary(&mut self, from: TableName, to: Option<TableName>) {
        if let Some(to) = to {
            self.drop_temporary(from);
            self.create_temporary(to);
        }
    }
}
