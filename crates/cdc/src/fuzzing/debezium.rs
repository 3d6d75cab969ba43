//! A Debezium encoder with the options that the plain formats leave off.

use clap::ValueEnum;

use crate::change::format::FormatOptions;
use crate::change::format::debezium::options::{Converter, DebeziumOptions, Unwrap};
use crate::change::format::debezium::{Debezium, Headers, MetadataField, Records};

/// Appends every part of every record.
pub(super) struct Concatenated<'a>(pub &'a mut Vec<u8>);

impl Records for Concatenated<'_> {
    fn key(&mut self, _: &str, _: usize) -> &mut Vec<u8> {
        self.0
    }

    fn value(&mut self) -> &mut Vec<u8> {
        self.0
    }

    fn end(&mut self, headers: Headers<'_>) {
        self.0.extend_from_slice(headers.0);
    }

    fn schema_id(&mut self, _: &str, _: &str, schema: &str) -> Option<u32> {
        serde_json::from_str::<serde_json::Value>(schema).expect("an Avro schema is JSON");
        Some(1)
    }
}

fn chosen<T: ValueEnum>(choice: usize) -> T {
    let all = T::value_variants();
    all[choice % all.len()].clone()
}

pub(super) fn encoder(options: FormatOptions, converter: Converter, choice: usize) -> Debezium {
    let fields = ["op", "table", "gtid", "row", "total_order"];
    let fields =
        Vec::from_iter(fields.map(|it| MetadataField::parse(it, "__").expect("it exists")));
    let debezium = DebeziumOptions {
        key_converter: converter,
        value_converter: converter,
        decimals: chosen(choice >> 2),
        time_precision: chosen(choice >> 6),
        binary: chosen(choice >> 10),
        bigint_unsigned: chosen(choice >> 12),
        column_defaults: true,
        transaction_metadata: true,
        key_change_headers: true,
        unwrap: (choice >> 13 & 1 == 1).then(|| Unwrap {
            deletes: chosen(choice >> 14),
            headers: fields.clone(),
            fields,
        }),
        ..DebeziumOptions::default()
    };
    Debezium::new(FormatOptions {
        debezium,
        ..options
    })
}
