//! The contents of JSON strings, as each format's library spells them.

use super::HEX;

/// What stands for each ASCII byte: up to seven bytes, and their number.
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
pub static VERBATIM: Escapes = Escapes::verbatim();
pub static CANAL: Escapes = Escapes::json(SHORT, HEX, 0x80);
pub static DEBEZIUM: Escapes = Escapes::json(SHORT, b"0123456789ABCDEF", 0x80);
/// For the strings inside a JSON column.
pub static MYSQL_DOCUMENT: Escapes = Escapes::json(SHORT, HEX, 0x80);
pub static CANAL_DOCUMENT: Escapes = Escapes::json(SHORT.split_at(5).0, HEX, 0x7f);
/// For a JSON column that is itself inside a string.
pub static MYSQL_DOCUMENT_QUOTED: Escapes = MYSQL_DOCUMENT.quoted();
pub static CANAL_DOCUMENT_QUOTED: Escapes = CANAL_DOCUMENT.quoted();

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

    /// Appends UTF-8, with U+FFFD for any bytes that are not.
    #[inline]
    pub fn put(&self, out: &mut Vec<u8>, text: &[u8]) {
        if !any_byte(text, |byte| (byte as i8) < 0x20 || is_special(byte)) {
            out.extend_from_slice(text);
        } else if let Ok(text) = simdutf8::basic::from_utf8(text) {
            self.put_str(out, text);
        } else {
            self.put_str(out, &String::from_utf8_lossy(text));
        }
    }

    pub fn put_str(&self, out: &mut Vec<u8>, text: &str) {
        let needs_escape = |byte| byte < 0x20 || is_special(byte);
        for piece in text.as_bytes().chunks(64) {
            if !any_byte(piece, needs_escape) {
                out.extend_from_slice(piece);
                continue;
            }
            for run in piece.split_inclusive(|&byte| needs_escape(byte)) {
                match run {
                    [plain @ .., last @ ..0x80] => {
                        out.extend_from_slice(plain);
                        self.put_ascii(out, *last);
                    }
                    plain => out.extend_from_slice(plain),
                }
            }
        }
    }

    /// Appends the text in quotes.
    pub fn put_quoted(&self, out: &mut Vec<u8>, text: &str) {
        out.push(b'"');
        self.put(out, text.as_bytes());
        out.push(b'"');
    }

    #[inline]
    pub fn put_char(&self, out: &mut Vec<u8>, character: char) {
        match character {
            '\0'..='\x7f' => self.put_ascii(out, character as u8),
            _ => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }

    #[inline]
    fn put_ascii(&self, out: &mut Vec<u8>, byte: u8) {
        let escape = &self.0[usize::from(byte & 0x7f)];
        let end = out.len() + usize::from(escape[7]);
        out.extend_from_slice(escape);
        out.truncate(end);
    }
}

#[inline(always)]
fn is_special(byte: u8) -> bool {
    (byte == b'"') | (byte == b'\\') | (byte == 0x7f)
}

/// Tests 16 bytes at a time without branches, a form that the compiler turns into vector code.
#[inline(always)]
fn any_byte(bytes: &[u8], test: impl Fn(u8) -> bool) -> bool {
    let any = |chunk: &[u8; 16]| {
        chunk
            .iter()
            .fold(0, |any, &byte| any | u8::from(test(byte)))
            != 0
    };
    if let Some(last) = bytes.last_chunk() {
        return bytes.as_chunks().0.iter().any(any) || any(last);
    }
    let both_ends =
        |first: u64, last: u64| (u128::from(first) << 64 | u128::from(last)).to_le_bytes();
    if let (Some(first), Some(last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        return any(&both_ends(
            u64::from_le_bytes(*first),
            u64::from_le_bytes(*last),
        ));
    }
    bytes.iter().any(|&byte| test(byte))
}
