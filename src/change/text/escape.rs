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
        if !any_word(text, |word| word | escaped_bytes(word)) {
            out.extend_from_slice(text);
        } else if let Ok(text) = simdutf8::basic::from_utf8(text) {
            self.put_str(out, text);
        } else {
            self.put_str(out, &String::from_utf8_lossy(text));
        }
    }

    pub fn put_str(&self, out: &mut Vec<u8>, text: &str) {
        let needs_escape = |byte| matches!(byte, ..0x20 | b'"' | b'\\' | 0x7f);
        for piece in text.as_bytes().chunks(64) {
            if !any_word(piece, escaped_bytes) {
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

const ONES: u64 = u64::from_le_bytes([1; 8]);
const HIGH_BITS: u64 = ONES * 0x80;

/// Has a high bit set if any byte of `word` is one that some table escapes.
#[inline(always)]
fn escaped_bytes(word: u64) -> u64 {
    let equal = |byte: u8| (word ^ (ONES * u64::from(byte))).wrapping_sub(ONES);
    (word.wrapping_sub(ONES * 0x20) | equal(b'"') | equal(b'\\') | equal(0x7f)) & !word
}

/// Whether `flag` sets a high bit for any eight of the bytes. The last word overlaps the others.
#[inline(always)]
fn any_word(bytes: &[u8], flag: impl Fn(u64) -> u64) -> bool {
    let of = |word: &[u8; 8]| flag(u64::from_le_bytes(*word));
    let flags = match *bytes {
        [.., a, b, c, d, e, f, g, h] => {
            let last = of(&[a, b, c, d, e, f, g, h]);
            (bytes.as_chunks().0.iter()).fold(last, |flags, word| flags | of(word))
        }
        [a, b, c, d, ref rest @ ..] => {
            let [e, f, g, h] = bytes[rest.len()..].try_into().unwrap_or([a; 4]);
            of(&[a, b, c, d, e, f, g, h])
        }
        [first, .., last] => of(&[first, bytes[1], last, b' ', b' ', b' ', b' ', b' ']),
        [only] => of(&[only; 8]),
        [] => 0,
    };
    flags & HIGH_BITS != 0
}
