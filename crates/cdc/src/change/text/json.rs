//! Writes a binary JSON document as text.

use std::io::Write;

use binlog::DecodeError;
use binlog::reader::ByteReader;
use binlog::value::decimal::Decimal;
use binlog::value::json::{Container, Json, TraversalBudget};
use binlog::value::temporal::{self, Time};

use super::escape::{self, Escapes};
use super::{
    Output, Writer, float, put_base64, put_date, put_datetime, put_decimal, put_i64, put_time,
    put_u64,
};
use crate::limits;

/// The bytes that fill one line of the server's base64.
const BASE64_LINE: usize = 57;

/// Whose formatting to follow. Canal keeps MySQL's spaces. Debezium has no spaces, no exponents,
/// and no trailing zeros in a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JsonStyle {
    Canal,
    Debezium,
}

/// Appends the document. With `QUOTED`, it is escaped to stand inside a JSON string.
#[inline(always)]
pub(crate) fn put_document<const QUOTED: bool>(
    out: &mut impl Output,
    document: &[u8],
    style: JsonStyle,
) -> Result<(), DecodeError> {
    let escapes = match (style, QUOTED) {
        (JsonStyle::Canal, false) => &escape::CANAL_DOCUMENT,
        (JsonStyle::Canal, true) => &escape::CANAL_DOCUMENT_QUOTED,
        (JsonStyle::Debezium, false) => &escape::MYSQL_DOCUMENT,
        (JsonStyle::Debezium, true) => &escape::MYSQL_DOCUMENT_QUOTED,
    };
    let mut writer = DocumentWriter::<QUOTED> {
        style,
        escapes,
        budget: TraversalBudget::of(document),
    };
    let value = Json::document(document)?;
    out.writing(
        #[inline(always)]
        |out| match value {
            Json::Container(it) => out.with_vec(|out| writer.container(out, it, 0)),
            _ => out.with_vec(|out| writer.scalar(out, value)),
        },
    )
}

struct DocumentWriter<const QUOTED: bool> {
    style: JsonStyle,
    escapes: &'static Escapes,
    budget: TraversalBudget,
}

impl<const QUOTED: bool> DocumentWriter<QUOTED> {
    const QUOTE: &[u8] = if QUOTED { b"\\\"" } else { b"\"" };

    #[inline(always)]
    fn value(
        &mut self,
        out: &mut Writer<'_>,
        value: Json<'_>,
        depth: usize,
    ) -> Result<(), DecodeError> {
        self.budget.spend(value.own_len())?;
        match value {
            Json::Null => out.put(b"null"),
            Json::Bool(true) => out.put(b"true"),
            Json::Bool(false) => out.put(b"false"),
            Json::Int(number) => put_i64(out, number),
            Json::UInt(number) => put_u64(out, number),
            Json::Double(number) => out.with_vec(|out| self.double(out, number)),
            Json::String(text) => self.string(out, text),
            Json::Opaque(kind, bytes) => out.with_vec(|out| self.opaque(out, kind, bytes))?,
            Json::Container(it) => out.with_vec(|out| self.container(out, it, depth))?,
        }
        Ok(())
    }

    #[inline(never)]
    fn scalar(&mut self, out: &mut Vec<u8>, value: Json<'_>) -> Result<(), DecodeError> {
        out.writing(|out| self.value(out, value, 0))
    }

    #[inline(never)]
    fn container(
        &mut self,
        out: &mut Vec<u8>,
        container: Container<'_>,
        depth: usize,
    ) -> Result<(), DecodeError> {
        limits::get().check_json_depth(depth)?;
        out.writing(
            #[inline(always)]
            |out| {
                container.specialized(
                    #[inline(always)]
                    |container| self.members(out, container, depth),
                )
            },
        )
    }

    #[inline(always)]
    fn members(
        &mut self,
        out: &mut Writer<'_>,
        container: Container<'_>,
        depth: usize,
    ) -> Result<(), DecodeError> {
        let separator_len = 1 + usize::from(self.style == JsonStyle::Canal);
        out.push(if container.is_object { b'{' } else { b'[' });
        for index in 0..container.count {
            if index > 0 {
                out.put_first(b", ", separator_len);
            }
            if container.is_object {
                let key = container.key(index)?;
                self.budget.spend(key.len())?;
                self.string(out, key);
                out.put_first(b": ", separator_len);
            }
            self.value(out, container.value(index)?, depth + 1)?;
        }
        out.push(if container.is_object { b'}' } else { b']' });
        Ok(())
    }

    #[inline(always)]
    fn string(&self, out: &mut Writer<'_>, text: &[u8]) {
        out.put(Self::QUOTE);
        self.escapes.put(out, text);
        out.put(Self::QUOTE);
    }

    #[inline(never)]
    fn double(&self, out: &mut Vec<u8>, number: f64) {
        if self.style == JsonStyle::Debezium && number.is_finite() && float::is_scientific(number) {
            // A double has at most this many digits after the point.
            _ = write!(out, "{number:.1074}");
            Self::trim_fraction(out);
        } else {
            float::put_f64(out, number);
        }
    }

    fn trim_fraction(out: &mut Vec<u8>) {
        while out.pop_if(|last| *last == b'0').is_some() {}
        out.pop_if(|last| *last == b'.');
    }

    #[inline(never)]
    fn opaque(&self, out: &mut Vec<u8>, column_type: u8, bytes: &[u8]) -> Result<(), DecodeError> {
        const TIMESTAMP: u8 = 7;
        const DATE: u8 = 10;
        const TIME: u8 = 11;
        const DATETIME: u8 = 12;
        const DECIMAL: u8 = 246;
        let mut reader = ByteReader::new(bytes);
        if column_type == DECIMAL {
            let (precision, scale) = (reader.u8()?, reader.u8()?);
            Decimal::stored_len(precision, scale)?;
            put_decimal(out, &Decimal::decode(reader.rest(), precision, scale)?);
            return Ok(());
        }
        out.extend_from_slice(Self::QUOTE);
        let mut packed = || reader.array().map(i64::from_le_bytes);
        match column_type {
            DATE => put_date(out, temporal::unpack_datetime(packed()?).0),
            TIME => self.time(out, temporal::unpack_time(packed()?), put_time),
            DATETIME | TIMESTAMP => {
                let (date, time) = temporal::unpack_datetime(packed()?);
                self.time(out, time, |out, time| put_datetime(out, (date, time), b' '));
            }
            _ => {
                _ = write!(out, "base64:type{column_type}:");
                for (index, line) in bytes.chunks(BASE64_LINE).enumerate() {
                    if index > 0 {
                        self.escapes.put_char(out, '\n');
                    }
                    put_base64(out, line);
                }
            }
        }
        out.extend_from_slice(Self::QUOTE);
        Ok(())
    }

    fn time(&self, out: &mut Vec<u8>, time: Time, put: impl FnOnce(&mut Vec<u8>, Time)) {
        put(out, time);
        if self.style == JsonStyle::Debezium {
            Self::trim_fraction(out);
        }
    }
}
