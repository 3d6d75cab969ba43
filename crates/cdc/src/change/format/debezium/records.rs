//! Where records are written to, their headers, and what surrounds their keys and values.

use std::cell::Cell;

use super::avro;
use super::options::Converter;
use super::schema::ConnectSchema;
use crate::change::format::fragment::Fragment;
use crate::change::text::Output;

const NULL_LEN: u32 = u32::MAX;

/// Receives records part by part. A key or value of `null` means that there is none.
pub trait Records {
    /// Starts a record of the change's `row`, and returns the buffer to append its key to.
    fn key(&mut self, topic: &str, row: usize) -> &mut Vec<u8>;
    /// Ends the key, and returns the buffer to append the value to.
    fn value(&mut self) -> &mut Vec<u8>;
    fn end(&mut self, headers: Headers<'_>);

    /// The registry's id for an Avro schema of the topic. `part` is `key` or `value`. After `None`,
    /// the records of the change are incomplete.
    fn schema_id(&mut self, _topic: &str, _part: &str, _schema: &str) -> Option<u32> {
        None
    }
}

/// A record's headers, each as a name and a value that may be null, with their lengths.
#[derive(Debug, Clone, Copy, Default)]
pub struct Headers<'a>(pub &'a [u8]);

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a str, Option<&'a [u8]>);

    fn next(&mut self) -> Option<Self::Item> {
        let mut part = || match u32::from_le_bytes(*self.0.split_off(..4)?.first_chunk()?) {
            NULL_LEN => Some(None),
            len => self.0.split_off(..len as usize).map(Some),
        };
        Some((str::from_utf8(part()??).ok()?, part()?))
    }
}

pub(super) fn put_header(out: &mut Vec<u8>, name: &str, value: Option<&[u8]>) {
    for part in [Some(name.as_bytes()), value] {
        out.extend(part.map_or(NULL_LEN, |it| it.len() as u32).to_le_bytes());
        out.extend_from_slice(part.unwrap_or_default());
    }
}

/// Writes one `{"topic","key","value"}` object per line.
pub struct Lines<'a>(pub &'a mut Vec<u8>);

impl Records for Lines<'_> {
    #[inline]
    fn key(&mut self, topic: &str, _: usize) -> &mut Vec<u8> {
        self.0.writing(|out| {
            out.put(br#"{"topic":""#);
            out.put(topic.as_bytes());
            out.put(br#"","key":"#);
        });
        self.0
    }

    #[inline]
    fn value(&mut self) -> &mut Vec<u8> {
        self.0.extend_from_slice(br#","value":"#);
        self.0
    }

    #[inline]
    fn end(&mut self, _: Headers<'_>) {
        self.0.extend_from_slice(b"}\n");
    }
}

/// What a converter puts around the keys or the values of one schema.
pub(super) enum Framing {
    Plain,
    /// With the text that precedes the payload.
    Wrapped(Fragment),
    Avro(Box<AvroFraming>),
}

pub(super) struct AvroFraming {
    schema: ConnectSchema,
    text: String,
    id: Cell<Option<u32>>,
}

impl Framing {
    pub(super) fn new(converter: Converter, schema: impl FnOnce() -> ConnectSchema) -> Self {
        match converter {
            Converter::Json => Self::Plain,
            Converter::JsonWithSchema => Self::Wrapped(Fragment::build(|out| {
                out.extend(format!(r#"{{"schema":{},"payload":"#, schema().to_json()).bytes());
            })),
            Converter::Avro => {
                let schema = schema();
                let (text, id) = (avro::schema_text(&schema), Cell::new(None));
                Self::Avro(Box::new(AvroFraming { schema, text, id }))
            }
        }
    }

    #[inline(always)]
    pub(super) fn is_avro(&self) -> bool {
        matches!(self, Self::Avro(_))
    }

    /// Whether it can be used, which for Avro takes the schema's id.
    #[inline]
    pub(super) fn is_ready(&self, topic: &str, part: &str, records: &mut impl Records) -> bool {
        let Self::Avro(it) = self else { return true };
        it.id
            .update(|id| id.or_else(|| records.schema_id(topic, part, &it.text)));
        it.id.get().is_some()
    }

    #[inline(always)]
    pub(super) fn begin(&self, out: &mut impl Output) {
        match self {
            Self::Plain => {}
            Self::Wrapped(wrapper) => wrapper.put(out),
            Self::Avro(it) => out.writing(|out| {
                out.push(0);
                out.put(&it.id.get().unwrap_or_default().to_be_bytes());
            }),
        }
    }

    #[inline(always)]
    pub(super) fn end(&self, out: &mut impl Output) {
        if let Self::Wrapped(_) = self {
            out.writing(|out| out.push(b'}'));
        }
    }

    /// Appends the payload that `write` gives as JSON, whatever the converter.
    fn put_json(&self, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        self.begin(out);
        let start = out.len();
        write(out);
        if let Self::Avro(it) = self {
            let payload = serde_json::from_slice(&out[start..]).expect("the encoder writes JSON");
            out.truncate(start);
            avro::put_json(out, &it.schema, &payload);
        }
        self.end(out);
    }
}

/// A topic whose records are not rows, and all have the same schemas.
pub(super) struct FixedTopic {
    pub name: String,
    pub key: Framing,
    pub value: Framing,
}

impl FixedTopic {
    pub(super) fn write(
        &self,
        records: &mut impl Records,
        headers: &[u8],
        key: impl FnOnce(&mut Vec<u8>),
        value: impl FnOnce(&mut Vec<u8>),
    ) {
        if self.key.is_ready(&self.name, "key", records)
            && self.value.is_ready(&self.name, "value", records)
        {
            self.key.put_json(records.key(&self.name, 0), key);
            self.value.put_json(records.value(), value);
            records.end(Headers(headers));
        }
    }
}
