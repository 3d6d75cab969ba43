//! The keys and values of one version of a table.

use binlog::DecodeError;
use binlog::rows::{Operation, RowImage};
use binlog::table::{TableName, full_name};
use foldhash::HashSet;

use super::default::default_of;
use super::metadata::MetadataSource;
use super::options::{Converter, DebeziumOptions, DeleteHandling, Unwrap};
use super::records::Framing;
use super::schema::ConnectSchema;
use super::source::{RecordSource, SourceBlock, TableNameFragments};
use super::transaction::RecordOrder;
use super::value::FieldEncoder;
use super::{avro, connect};
use crate::change::Change;
use crate::change::format::FormatOptions;
use crate::change::format::fragment::{Fragment, close};
use crate::change::layout::{LayoutColumn, TableLayout};
use crate::change::text::escape::DEBEZIUM;
use crate::change::text::{Output, Writer, put_u64};

const DELETED: &str = "__deleted";
/// In Avro, the branches of a union that starts with null.
const NULL: u8 = 0;
const PRESENT: u8 = 2;

pub(super) struct TableEncoder {
    pub topic: String,
    /// `database.table`.
    pub name: String,
    members: Vec<FieldEncoder>,
    key: Vec<FieldEncoder>,
    /// What a route adds to each key.
    key_field: Fragment,
    pub key_framing: Framing,
    pub value_framing: Framing,
    pub source: TableNameFragments,
}

/// The contents of one record's value.
#[derive(Clone, Copy)]
pub(super) struct Envelope<'a> {
    pub table: &'a TableName,
    pub before: RowImage<'a>,
    pub after: RowImage<'a>,
    pub operation: Operation,
    pub source: RecordSource<'a>,
    pub order: Option<RecordOrder<'a>>,
    pub nanos: u64,
}

impl Envelope<'_> {
    #[inline(always)]
    pub(super) fn op(&self) -> u8 {
        match self.operation {
            _ if self.source.snapshot.is_some() => b'r',
            Operation::Insert => b'c',
            Operation::Update => b'u',
            Operation::Delete => b'd',
        }
    }
}

/// The encoders of some columns, and their schemas if the converter needs them.
fn fields(
    layout: &TableLayout,
    columns: &[LayoutColumn],
    options: &DebeziumOptions,
    converter: Converter,
) -> (Vec<FieldEncoder>, Vec<(String, ConnectSchema)>) {
    let (mut encoders, mut schemas) = (Vec::new(), Vec::new());
    for field in columns {
        let (mut encoder, column) = (
            FieldEncoder::new(layout, field, options, converter),
            layout.column(field),
        );
        if converter != Converter::Json {
            let mut schema = connect::column(column, encoder.form, field.codec);
            schema.default = options
                .column_defaults
                .then(|| default_of(layout, &encoder))
                .flatten();
            encoder.branches = avro::branches(&schema);
            schemas.push(schema.field(&column.name));
        }
        encoders.push(encoder);
    }
    (encoders, schemas)
}

/// Fails if two fields of a record would have one name.
fn check_names<'a>(
    names: impl Iterator<Item = &'a str>,
    converter: Converter,
) -> Result<(), String> {
    let mut seen = HashSet::default();
    let mut written = names.map(|it| {
        if converter == Converter::Avro {
            avro::name(it)
        } else {
            it.to_owned()
        }
    });
    written
        .find(|it| !seen.insert(it.clone()))
        .map_or(Ok(()), |name| {
            Err(format!(
                "two fields would be called `{name}`; rename or exclude one of them"
            ))
        })
}

impl TableEncoder {
    pub(super) fn new(layout: &TableLayout, format: &FormatOptions) -> Result<Self, String> {
        let (name, options) = (&layout.table.name, &format.debezium);
        let route = options.route(&format.name, name)?;
        let name_of = |it: &LayoutColumn| &*layout.column(it).name;
        let names = Vec::from_iter(layout.fields.iter().map(name_of));
        let key_columns = match &options.key_of(name, &names)?[..] {
            [] => layout.key.clone(),
            chosen => chosen.iter().map(|&it| layout.fields[it]).collect(),
        };
        let (key, mut key_schemas) = fields(layout, &key_columns, options, options.key_converter);
        let (members, mut schemas) =
            fields(layout, &layout.fields, options, options.value_converter);
        for ((_, schema), encoder) in schemas
            .iter_mut()
            .zip(&members)
            .filter(|it| !it.0.1.is_optional)
        {
            schema.avro_default = default_of(layout, encoder).or_else(|| Some(avro::zero(schema)));
        }
        let added = options
            .unwrap
            .iter()
            .flat_map(Unwrap::added_schemas)
            .collect::<Vec<_>>();
        let key_field = route.key_field.as_ref();
        check_names(
            names.iter().copied().chain(added.iter().map(|it| &*it.0)),
            options.value_converter,
        )?;
        check_names(
            key_columns
                .iter()
                .map(name_of)
                .chain(key_field.map(|it| &*it.0)),
            options.key_converter,
        )?;
        key_schemas.extend(key_field.map(|it| ConnectSchema::of("string", false).field(&it.0)));
        schemas.extend(added);
        let namespace = &route.namespace;
        let is_enveloped = options.unwrap.is_none();
        let row = connect::record(schemas, format!("{namespace}.Value"), is_enveloped);
        Ok(Self {
            key_field: Fragment::build(|out| match (key_field, options.key_converter) {
                (None, _) => {}
                (Some((_, value)), Converter::Avro) => avro::put_bytes(out, value.as_bytes()),
                (Some((name, value)), _) => put_member(out, name, &value.as_str().into()),
            }),
            key_framing: match key.is_empty() {
                true => Framing::Plain,
                false => Framing::new(options.key_converter, || {
                    connect::record(key_schemas, format!("{namespace}.Key"), false)
                }),
            },
            value_framing: Framing::new(options.value_converter, || match options.unwrap {
                Some(_) => row,
                None => connect::envelope(row, namespace),
            }),
            topic: route.topic,
            name: full_name(name),
            members,
            key,
            source: TableNameFragments::new(&name.database, Some(&name.table)),
        })
    }

    /// Whether an update changes the key, which gives a delete and then an insert.
    #[inline(always)]
    pub(super) fn changes_key(&self, before: RowImage<'_>, after: RowImage<'_>) -> bool {
        self.key.iter().any(|FieldEncoder { field, .. }| {
            let old = before.cell(field.index);
            old.is_known() && !field.keeps(old, after.cell(field.index))
        })
    }

    #[inline(never)]
    pub(super) fn put_key(
        &self,
        out: &mut Vec<u8>,
        envelope: &Envelope<'_>,
    ) -> Result<(), DecodeError> {
        out.writing(|out| {
            if self.key.is_empty() {
                out.put(b"null");
                return Ok(());
            }
            self.key_framing.begin(out);
            if self.key_framing.is_avro() {
                put_avro_fields(out, &self.key, envelope.after, envelope.before)?;
                self.key_field.put(out);
                return Ok(());
            }
            put_members(out, &self.key, envelope.after, envelope.before)?;
            self.key_field.put(out);
            close(out, b'}');
            self.key_framing.end(out);
            Ok(())
        })
    }

    /// The key as Connect writes it in a header, whatever the converters.
    pub(super) fn key_text(
        &self,
        image: RowImage<'_>,
        fallback: RowImage<'_>,
    ) -> Result<Vec<u8>, DecodeError> {
        let mut out = vec![b'{'];
        (self.key.iter())
            .try_for_each(|it| it.put_in_header(&mut out, it.field.latest(fallback, image)))?;
        close(&mut out, b'}');
        Ok(out)
    }

    #[inline(always)]
    pub(super) fn put_envelope(
        &self,
        out: &mut Writer<'_>,
        envelope: &Envelope<'_>,
        (change, source): (&Change<'_>, &mut SourceBlock),
        clock: &Fragment<80>,
    ) -> Result<(), DecodeError> {
        let (before, after, operation) = (envelope.before, envelope.after, envelope.operation);
        self.value_framing.begin(out);
        out.put(br#"{"before":"#);
        match operation {
            Operation::Insert => out.put(b"null"),
            _ => put_object(out, &self.members, before, before)?,
        }
        out.put(br#","after":"#);
        match operation {
            Operation::Delete => out.put(b"null"),
            _ => put_object(out, &self.members, after, before)?,
        }
        out.push(b',');
        source.put(out, change, envelope.source);
        match envelope.order {
            None => out.put(br#","transaction":null,"op":""#),
            Some(order) => out.with_vec(|out| put_order(out, order)),
        }
        out.push(envelope.op());
        clock.put(out);
        self.value_framing.end(out);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn put_avro_envelope(
        &self,
        out: &mut Vec<u8>,
        envelope: &Envelope<'_>,
        (change, source): (&Change<'_>, &mut SourceBlock),
        clock: &Fragment<80>,
    ) -> Result<(), DecodeError> {
        out.writing(
            #[inline(always)]
            |out| {
                self.value_framing.begin(out);
                for (image, lacking) in [
                    (envelope.before, Operation::Insert),
                    (envelope.after, Operation::Delete),
                ] {
                    if envelope.operation == lacking {
                        out.push(NULL);
                    } else {
                        out.push(PRESENT);
                        put_avro_fields(out, &self.members, image, envelope.before)?;
                    }
                }
                source.put_avro(out, change, envelope.source);
                out.push(envelope.order.map_or(NULL, |_| PRESENT));
                if let Some(order) = envelope.order {
                    avro::put_bytes(out, order.id.as_bytes());
                    avro::put_long(out, order.in_transaction as i64);
                    avro::put_long(out, order.in_table as i64);
                }
                avro::put_bytes(out, &[envelope.op()]);
                clock.put(out);
                Ok(())
            },
        )
    }

    /// The row itself, with the fields that `unwrap` adds.
    #[inline(never)]
    pub(super) fn put_unwrapped(
        &self,
        out: &mut Vec<u8>,
        unwrap: &Unwrap,
        source: &MetadataSource<'_>,
    ) -> Result<(), DecodeError> {
        let Envelope {
            before,
            after,
            operation,
            ..
        } = *source.envelope;
        let is_deleted = unwrap
            .rewrites()
            .then(|| (DELETED, (operation == Operation::Delete).to_string().into()));
        let added = is_deleted
            .into_iter()
            .chain(unwrap.fields.iter().map(|it| (&*it.name, it.value(source))));
        self.value_framing.begin(out);
        if self.value_framing.is_avro() {
            out.writing(|out| put_avro_fields(out, &self.members, after, before))?;
            added.for_each(|(_, value)| avro::put_json(out, &ConnectSchema::of("", true), &value));
            return Ok(());
        }
        out.writing(|out| put_members(out, &self.members, after, before))?;
        added.for_each(|(name, value)| put_member(out, name, &value));
        close(out, b'}');
        self.value_framing.end(out);
        Ok(())
    }
}

impl Unwrap {
    fn rewrites(&self) -> bool {
        matches!(
            self.deletes,
            DeleteHandling::Rewrite | DeleteHandling::RewriteWithTombstone
        )
    }

    fn added_schemas(&self) -> impl Iterator<Item = (String, ConnectSchema)> {
        let is_deleted = self
            .rewrites()
            .then(|| ConnectSchema::of("string", true).field(DELETED));
        is_deleted
            .into_iter()
            .chain(self.fields.iter().map(|it| it.schema().field(&it.name)))
    }
}

/// Appends a brace and the members, each with a comma. What `image` lacks is taken from `fallback`.
#[inline(always)]
fn put_members(
    out: &mut Writer<'_>,
    members: &[FieldEncoder],
    image: RowImage<'_>,
    fallback: RowImage<'_>,
) -> Result<(), DecodeError> {
    out.push(b'{');
    for member in members {
        member.put(out, member.field.latest(fallback, image))?;
    }
    Ok(())
}

#[inline(always)]
fn put_object(
    out: &mut Writer<'_>,
    members: &[FieldEncoder],
    image: RowImage<'_>,
    fallback: RowImage<'_>,
) -> Result<(), DecodeError> {
    put_members(out, members, image, fallback)?;
    close(out, b'}');
    Ok(())
}

#[inline(always)]
fn put_avro_fields(
    out: &mut Writer<'_>,
    members: &[FieldEncoder],
    image: RowImage<'_>,
    fallback: RowImage<'_>,
) -> Result<(), DecodeError> {
    for member in members {
        member.put_avro(out, member.field.latest(fallback, image))?;
    }
    Ok(())
}

fn put_member(out: &mut Vec<u8>, name: &str, value: &serde_json::Value) {
    DEBEZIUM.put_quoted(out, name);
    out.push(b':');
    // Serializing a value cannot fail.
    _ = serde_json::to_writer(&mut *out, value);
    out.push(b',');
}

/// Up to the value of `op`.
fn put_order(out: &mut Vec<u8>, order: RecordOrder<'_>) {
    out.extend_from_slice(br#","transaction":{"id":"#);
    DEBEZIUM.put_quoted(out, order.id);
    out.extend_from_slice(br#","total_order":"#);
    put_u64(out, order.in_transaction);
    out.extend_from_slice(br#","data_collection_order":"#);
    put_u64(out, order.in_table);
    out.extend_from_slice(br#"},"op":""#);
}

/// What follows the value of `op`.
pub(super) fn put_clock(out: &mut Vec<u8>, nanos: u64, is_avro: bool) {
    let times = [
        (r#"","ts_ms":"#, nanos / 1_000_000),
        (r#","ts_us":"#, nanos / 1000),
        (r#","ts_ns":"#, nanos),
    ];
    for (name, time) in times {
        if is_avro {
            out.push(PRESENT);
            avro::put_long(out, time as i64);
        } else {
            out.extend_from_slice(name.as_bytes());
            put_u64(out, time);
        }
    }
    out.extend((!is_avro).then_some(b'}'));
}
