//! Escapes the contents of JSON strings, exactly as each format's library does.

use std::sync::Once;

use super::simd::{BEYOND_ASCII, BYTE_CLASSES, ESCAPED};
use super::{HEX, Output, Writer};

/// The replacement for each ASCII byte: up to seven bytes, and then their count.
pub struct Escapes([[u8; 8]; 128]);

/// Jackson's and MySQL's short forms; the rest is `\u00XX`.
const SHORT: &[(u8, u8)] = &[
    (b'"', b'"'),
    (b'\\', b'\\'),
    (b'\n', b'n'),
    (b'\r', b'r'),
    (b'\t', b't'),
    (0x08, b'b'),
    (0x0c, b'f'),
];

/// Leaves text as it is.
pub(crate) static VERBATIM: Escapes = Escapes::verbatim();
pub static CANAL: Escapes = Escapes::json(SHORT, HEX, 0x80);
pub(crate) static DEBEZIUM: Escapes = Escapes::json(SHORT, b"0123456789ABCDEF", 0x80);
/// For the strings inside a JSON column.
pub(crate) static MYSQL_DOCUMENT: Escapes = Escapes::json(SHORT, HEX, 0x80);
pub(crate) static CANAL_DOCUMENT: Escapes = Escapes::json(SHORT.split_at(5).0, HEX, 0x7f);
/// For a JSON column that is itself inside a string.
pub(crate) static MYSQL_DOCUMENT_QUOTED: Escapes = MYSQL_DOCUMENT.quoted();
pub(crate) static CANAL_DOCUMENT_QUOTED: Escapes = CANAL_DOCUMENT.quoted();

impl Escapes {
    const fn verbatim() -> Self {
        let mut table = [[0; 8]; 128];
        let mut byte = 0;
        while byte < 128 {
            table[byte as usize] = [byte, 0, 0, 0, 0, 0, 0, 1];
            byte += 1;
        }
        Self(table)
    }

    const fn json(mut short: &[(u8, u8)], hex: &[u8; 16], printable_end: usize) -> Self {
        let mut table = Self::verbatim().0;
        let mut byte = 0;
        while byte < 128 {
            if byte < 0x20 || byte >= printable_end {
                table[byte] = [
                    b'\\',
                    b'u',
                    b'0',
                    b'0',
                    hex[byte >> 4],
                    hex[byte & 15],
                    0,
                    6,
                ];
            }
            byte += 1;
        }
        while let [(byte, letter), rest @ ..] = short {
            table[*byte as usize] = [b'\\', *letter, 0, 0, 0, 0, 0, 2];
            short = rest;
        }
        Self(table)
    }

    /// The same, escaped once more.
    const fn quoted(&self) -> Self {
        let mut table = self.0;
        let mut byte = 0;
        while byte < 128 {
            table[byte] = match table[byte] {
                [b'\\', last @ (b'"' | b'\\'), ..] => [b'\\', b'\\', b'\\', last, 0, 0, 0, 4],
                [b'\\', a, b, c, d, e, _, len] => [b'\\', b'\\', a, b, c, d, e, len + 1],
                plain => plain,
            };
            byte += 1;
        }
        Self(table)
    }

    /// Appends `text` with its escapes. Invalid UTF-8 is repaired as in `decode_invalid`.
    #[inline(always)]
    pub fn put(&self, out: &mut impl Output, text: &[u8]) {
        out.writing(
            #[inline(always)]
            |out| {
                let found = out.put_and_classify(text);
                if found != 0 {
                    out.with_vec(|out| self.escape_copied(out, text, found));
                }
            },
        );
    }

    /// The slow path: `out` ends with a copy of `text`, which is not plain ASCII.
    #[inline(never)]
    fn escape_copied(&self, out: &mut Vec<u8>, text: &[u8], found: u8) {
        let is_verbatim = found & ESCAPED == 0 || std::ptr::eq(self, &VERBATIM);
        let is_valid = found & BEYOND_ASCII == 0 || simdutf8::basic::from_utf8(text).is_ok();
        if !(is_valid && is_verbatim) {
            out.truncate(out.len() - text.len());
            match is_valid {
                true => self.put_valid(out, text),
                false => self.put_str(out, &decode_invalid(text)),
            }
        }
    }

    pub(crate) fn put_str(&self, out: &mut Vec<u8>, text: &str) {
        self.put_valid(out, text.as_bytes());
    }

    fn put_valid(&self, out: &mut Vec<u8>, text: &[u8]) {
        out.writing(|out| {
            for piece in text.chunks(16) {
                if out.put_and_classify(piece) & ESCAPED == 0 {
                    continue;
                }
                out.remove(piece.len());
                for &byte in piece {
                    match BYTE_CLASSES[usize::from(byte)] {
                        ESCAPED => self.put_ascii(out, byte),
                        _ => out.push(byte),
                    }
                }
            }
        });
    }

    /// Appends the text in quotes.
    pub(crate) fn put_quoted(&self, out: &mut Vec<u8>, text: &str) {
        out.push(b'"');
        self.put(out, text.as_bytes());
        out.push(b'"');
    }

    #[inline]
    pub(crate) fn put_char(&self, out: &mut Vec<u8>, character: char) {
        match character {
            '\0'..='\x7f' => out.writing(|out| self.put_ascii(out, character as u8)),
            _ => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }

    #[inline(always)]
    fn put_ascii(&self, out: &mut Writer<'_>, byte: u8) {
        let escape = &self.0[usize::from(byte & 0x7f)];
        out.put_first(escape, escape[7].into());
    }
}

/// Servers accept surrogates in UTF-8, which some clients write in pairs for one character. Such a
/// pair gives that character; a lone surrogate, and any other invalid sequence, gives U+FFFD.
#[cold]
fn decode_invalid(mut bytes: &[u8]) -> String {
    static WARNED: Once = Once::new();
    let mut text = String::with_capacity(bytes.len());
    while let Some(chunk) = bytes.utf8_chunks().next() {
        text += chunk.valid();
        bytes = &bytes[chunk.valid().len()..];
        let surrogates = bytes.as_chunks().0.iter().map_while(|unit| match *unit {
            [0xED, high @ 0xA0..=0xBF, low @ 0x80..=0xBF] => {
                Some(0xD000 | u16::from(high & 0x3F) << 6 | u16::from(low & 0x3F))
            }
            _ => None,
        });
        let (character, len) = match char::decode_utf16(surrogates).next() {
            Some(Ok(character)) => (Some(character), 6),
            Some(Err(_)) => (None, 3),
            None if bytes.is_empty() => break,
            None => (None, chunk.invalid().len()),
        };
        if character.is_none() {
            WARNED.call_once(|| {
                tracing::warn!(
                    "some text is not valid UTF-8, and is given with U+FFFD for its bad parts"
                );
            });
        }
        text.push(character.unwrap_or(char::REPLACEMENT_CHARACTER));
        bytes = &bytes[len..];
    }
    text
}
