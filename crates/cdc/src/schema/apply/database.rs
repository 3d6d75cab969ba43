//! CREATE, ALTER and DROP DATABASE.

use binlog::charset::Charset;

use super::DdlApplier;
use crate::schema::collation;
use crate::schema::history::{DatabaseSchema, NameLookup, TableState};
use crate::sql::definition::CharsetChoice;

impl DdlApplier<'_> {
    pub(super) fn create_database(
        &mut self,
        name: String,
        if_not_exists: bool,
        (charset, collation): (Option<Charset>, Option<String>),
    ) {
        let known = self.history.database(&name, NameLookup::Exact);
        let is_new = known.map_or(self.history.is_seeded, |it| it.is_dropped);
        if !if_not_exists || self.session.has_xid || is_new {
            self.history.set_database(DatabaseSchema {
                name,
                charset,
                collation,
                is_listed: true,
                is_dropped: false,
                defined_at: Some(self.at),
            });
        }
    }

    pub(super) fn alter_database(
        &mut self,
        name: String,
        (charset, collation): (Option<Charset>, Option<String>),
    ) {
        let known = self.history.database(&name, NameLookup::Existing);
        let database = DatabaseSchema {
            is_listed: known.is_some_and(|it| it.is_listed),
            name: known.map_or(name, |it| it.name.clone()),
            charset,
            collation,
            is_dropped: false,
            defined_at: Some(self.at),
        };
        self.history.set_database(database);
    }

    /// The character set and collation that a database's options give it.
    pub(super) fn database_defaults(
        &self,
        choice: CharsetChoice,
        named: Option<String>,
    ) -> (Option<Charset>, Option<String>) {
        let id = self.session.server_collation;
        let (charset, implied) = match choice {
            CharsetChoice::Named(it) => (Some(it), collation::default_of(it, self.session)),
            CharsetChoice::Inherited => (
                Charset::from_collation(id),
                (id != 0).then(|| collation::name_of(id)),
            ),
        };
        (charset, named.or(implied))
    }

    pub(super) fn drop_database(&mut self, name: String) {
        for table in self.history.tables_in(&name) {
            self.set(&table, TableState::Absent);
        }
        self.history.set_database(DatabaseSchema {
            name,
            charset: None,
            collation: None,
            is_listed: false,
            is_dropped: true,
            defined_at: Some(self.at),
        });
    }
}
