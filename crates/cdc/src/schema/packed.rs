//! Schemas in compact form: compressed, and shared by all tables that differ only in name.
//!
//! A source may have 100,000 tables, and a [`TableSchema`] takes about 250 bytes for each column.
//! These bytes never leave the process, so their form may change freely.

use std::cell::RefCell;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use binlog::table::TableName;
use foldhash::HashSet;
use zstd::bulk::{Compressor, Decompressor};

use super::table::TableSchema;
use crate::sql::definition::ForeignKey;

const SWEEP_LEN_MIN: usize = 1024;

/// For the whole process, so that a history that is being compacted shares with the live one.
static POOL: LazyLock<Mutex<InternPool>> = LazyLock::new(Mutex::default);

thread_local! {
    /// Creating one takes longer than unpacking a schema.
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

#[derive(Default)]
struct InternPool {
    distinct: HashSet<Arc<[u8]>>,
    /// When the pool grows beyond this, entries that nobody else holds are freed.
    sweep_len: usize,
    compressor: Compressor<'static>,
}

impl InternPool {
    fn share(&mut self, plain: &[u8]) -> Arc<[u8]> {
        let bytes = (self.compressor.compress(plain)).expect("any bytes can be compressed");
        if let Some(known) = self.distinct.get(bytes.as_slice()) {
            return Arc::clone(known);
        }
        if self.distinct.len() > self.sweep_len {
            self.distinct.retain(|it| Arc::strong_count(it) > 1);
            self.sweep_len = SWEEP_LEN_MIN.max(2 * self.distinct.len());
        }
        let bytes = Arc::<[u8]>::from(bytes);
        self.distinct.insert(Arc::clone(&bytes));
        bytes
    }
}

/// A schema without the table's name.
#[derive(Debug, Clone)]
pub(super) struct PackedSchema {
    bytes: Arc<[u8]>,
    pub lacks_a_charset: bool,
    pub lacks_inputs: bool,
    /// Whether one of its foreign keys has an action.
    pub has_cascades: bool,
}

impl PackedSchema {
    pub(super) fn new(table: &TableSchema) -> Self {
        let plain = postcard::to_allocvec(table).expect("a schema is plain data");
        let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
        Self {
            bytes: pool.share(&plain),
            lacks_a_charset: table.lacks_a_charset(),
            lacks_inputs: table.lacks_inputs(),
            has_cascades: table.foreign_keys.iter().any(ForeignKey::has_action),
        }
    }

    pub(super) fn unpack(&self, name: &TableName) -> TableSchema {
        const OURS: &str = "`Packed::new` wrote these bytes";
        let plain = DECOMPRESSOR
            .with_borrow_mut(|it| it.decompress(&self.bytes, self.plain_len()))
            .expect(OURS);
        TableSchema {
            name: name.clone(),
            ..postcard::from_bytes(&plain).expect(OURS)
        }
    }

    fn plain_len(&self) -> usize {
        let stated = zstd::zstd_safe::get_frame_content_size(&self.bytes);
        stated.ok().flatten().unwrap_or(0) as usize
    }
}

/// A table's name in one allocation: the database, a NUL, and the table.
#[derive(Debug, Clone)]
pub(super) struct PackedName(pub Arc<str>);

impl PackedName {
    pub(super) fn new(name: &TableName) -> Self {
        Self([&name.database, "\0", &name.table].concat().into())
    }

    fn parts(&self) -> (&str, &str) {
        self.0.split_once('\0').unwrap_or_default()
    }

    pub(super) fn database(&self) -> &str {
        self.parts().0
    }

    pub(super) fn is(&self, name: &TableName) -> bool {
        self.parts() == (&name.database, &name.table)
    }

    pub(super) fn unpack(&self) -> TableName {
        let (database, table) = self.parts();
        TableName {
            database: database.to_owned(),
            table: table.to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::table::{ColumnSchema, DataType, TypeKind};

    #[test]
    fn tables_that_are_alike_share_their_bytes() {
        let tables =
            [("a", "id"), ("b", "id"), ("c", "other")].map(|(table, column)| TableSchema {
                columns: vec![ColumnSchema::new(
                    column.into(),
                    DataType::plain(TypeKind::Int),
                )],
                ..TableSchema::new(TableName {
                    database: "d".into(),
                    table: table.into(),
                })
            });
        let packed = tables.each_ref().map(PackedSchema::new);
        assert!(Arc::ptr_eq(&packed[0].bytes, &packed[1].bytes));
        for (table, packed) in tables.iter().zip(&packed) {
            assert_eq!(packed.unpack(&table.name), *table);
        }
    }
}
