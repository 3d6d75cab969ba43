//! The fields of an envelope that `unwrap` adds to a row or to its headers.

use super::connect;
use super::schema::ConnectSchema;
use super::table::Envelope;
use crate::change::Change;

type Read = fn(&MetadataSource<'_>) -> serde_json::Value;

/// What a field's value is taken from.
pub(super) struct MetadataSource<'a> {
    pub change: &'a Change<'a>,
    pub envelope: &'a Envelope<'a>,
    pub prefix: &'a str,
}

/// A name without its block stands for the first of these that has it.
#[rustfmt::skip]
const FIELDS: [(&str, Read); 24] = [
    ("op", |it| char::from(it.envelope.op()).to_string().into()),
    ("ts_ms", |it| (it.envelope.nanos / 1_000_000).into()),
    ("ts_us", |it| (it.envelope.nanos / 1000).into()),
    ("ts_ns", |it| it.envelope.nanos.into()),
    ("transaction.id", |it| it.envelope.order.map(|it| it.id).into()),
    ("transaction.total_order", |it| it.envelope.order.map(|it| it.in_transaction).into()),
    ("transaction.data_collection_order", |it| it.envelope.order.map(|it| it.in_table).into()),
    ("source.version", |_| env!("CARGO_PKG_VERSION").into()),
    ("source.connector", |_| "mysql".into()),
    ("source.name", |it| it.prefix.into()),
    ("source.ts_ms", |it| (it.envelope.source.micros / 1000).into()),
    ("source.snapshot", |it| it.envelope.source.snapshot.into()),
    ("source.db", |it| it.envelope.table.database.as_str().into()),
    ("source.sequence", |_| ().into()),
    ("source.ts_us", |it| it.envelope.source.micros.into()),
    ("source.ts_ns", |it| it.envelope.source.micros.saturating_mul(1000).into()),
    ("source.table", |it| it.envelope.table.table.as_str().into()),
    ("source.server_id", |it| it.change.event_info.server_id.into()),
    ("source.gtid", |it| it.change.transaction.gtid.as_ref().map(ToString::to_string).into()),
    ("source.file", |it| it.change.file.into()),
    ("source.pos", |it| it.change.event_info.offset.into()),
    ("source.row", |it| it.envelope.source.row.into()),
    ("source.thread", |it| it.envelope.source.thread.into()),
    ("source.query", |_| ().into()),
];

/// One item of `add.fields` or `add.headers`.
#[derive(Debug, Clone)]
pub struct MetadataField {
    pub(super) name: String,
    path: &'static str,
    read: Read,
}

impl MetadataField {
    /// `text` is `field`, `block.field`, or either with `:name`.
    pub fn parse(text: &str, prefix: &str) -> Result<Self, String> {
        let (wanted, name) = text.split_once(':').unwrap_or((text, ""));
        let (wanted, name) = (wanted.trim(), name.trim());
        let is_wanted =
            |path: &str| path == wanted || path.split_once('.').is_some_and(|it| it.1 == wanted);
        let (path, read) = FIELDS
            .into_iter()
            .find(|it| is_wanted(it.0))
            .ok_or_else(|| {
                format!(
                    "an envelope has no field {wanted:?}; use one of: {}",
                    FIELDS.map(|it| it.0).join(", ")
                )
            })?;
        let name = match name {
            "" => format!("{prefix}{}", wanted.replace('.', "_")),
            given => format!("{prefix}{given}"),
        };
        Ok(Self { name, path, read })
    }

    pub(super) fn is_operation(&self) -> bool {
        self.path == "op"
    }

    pub(super) fn value(&self, source: &MetadataSource<'_>) -> serde_json::Value {
        (self.read)(source)
    }

    pub(super) fn schema(&self) -> ConnectSchema {
        let mut schema = ConnectSchema::structure(connect::metadata(), false);
        for part in self.path.split('.') {
            schema = (schema.fields.into_iter().find(|it| it.0 == part))
                .expect("it is in the envelope")
                .1;
        }
        ConnectSchema {
            is_optional: true,
            default: None,
            ..schema
        }
    }
}
