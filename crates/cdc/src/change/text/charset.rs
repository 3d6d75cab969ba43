//! Converts text between UTF-8 and the servers' character sets, as the servers do.
//!
//! A code that stands for no character becomes U+FFFD.

use std::sync::OnceLock;

use binlog::charset::Charset;
use encoding_rs::{CoderResult, Encoding};

use super::escape::{self, Escapes};
use super::{Output, overrides};

const UNKNOWN: char = char::REPLACEMENT_CHARACTER;

pub fn decode(bytes: &[u8], charset: Charset) -> String {
    let mut out = Vec::with_capacity(bytes.len());
    put_text(&mut out, bytes, charset, &escape::VERBATIM);
    String::from_utf8(out).unwrap_or_default()
}

/// The reverse of [`decode`]. `None` if the character set lacks one of the characters.
pub(crate) fn encode(text: &str, charset: Charset) -> Option<Vec<u8>> {
    use Charset::*;
    let is_in_bmp = text.chars().all(|it| it <= '\u{ffff}');
    let bytes = match charset {
        Utf8mb3 | Ucs2 if !is_in_bmp => return None,
        Utf8mb3 | Utf8mb4 | Binary => return Some(text.into()),
        Ucs2 | Utf16 => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        Utf16le => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        Utf32 => text
            .chars()
            .flat_map(|it| u32::from(it).to_be_bytes())
            .collect(),
        _ => (charset.name_encoding()).map_or(text.into(), |it| it.encode(text).0.into_owned()),
    };
    Some(bytes).filter(|it| decode(it, charset) == text)
}

/// Whether an ASCII character takes more than one byte.
pub(crate) fn is_wide(charset: Charset) -> bool {
    matches!(
        charset,
        Charset::Ucs2 | Charset::Utf16 | Charset::Utf16le | Charset::Utf32
    )
}

#[inline]
pub(crate) fn put_ascii(out: &mut Vec<u8>, ascii: &[u8], charset: Charset) {
    match is_wide(charset) {
        true => out.extend(encode(&String::from_utf8_lossy(ascii), charset).unwrap_or_default()),
        false => out.extend_from_slice(ascii),
    }
}

/// The length of the first character of `bytes`, which must not be empty.
#[inline]
fn char_len(bytes: &[u8], charset: Charset) -> usize {
    use Charset::*;
    let len = match (charset, bytes) {
        (Utf8mb3 | Utf8mb4, [lead, ..]) => lead.leading_ones().clamp(1, 4) as usize,
        (Utf32, _) | (Utf16, [0xD8..=0xDB, ..]) | (Utf16le, [_, 0xD8..=0xDB, ..]) => 4,
        (Ujis | Eucjpms, [0x8F, _, _, ..]) => 3,
        (Ucs2 | Utf16 | Utf16le, _) | (Ujis | Eucjpms | Gb2312, [0x80..=0xFF, _, ..]) => 2,
        _ => charset.char_len(bytes),
    };
    len.min(bytes.len())
}

/// Where each character starts.
fn char_starts(bytes: &[u8], charset: Charset) -> impl Iterator<Item = usize> {
    let next = move |&at: &usize| (at < bytes.len()).then(|| at + char_len(&bytes[at..], charset));
    std::iter::successors(Some(0), next).take_while(|&at| at < bytes.len())
}

/// As SQL's LEFT.
pub(crate) fn first_chars(bytes: &[u8], charset: Charset, count: usize) -> &[u8] {
    &bytes[..char_starts(bytes, charset)
        .nth(count)
        .unwrap_or(bytes.len())]
}

/// As SQL's RIGHT.
pub(crate) fn last_chars(bytes: &[u8], charset: Charset, count: usize) -> &[u8] {
    let start = match (count, charset) {
        (0, _) => Some(bytes.len()),
        (_, Charset::Utf8mb3 | Charset::Utf8mb4) => (0..bytes.len())
            .rev()
            .filter(|&at| bytes[at] & 0xC0 != 0x80)
            .nth(count - 1),
        _ => {
            let surplus = char_starts(bytes, charset).count().saturating_sub(count);
            char_starts(bytes, charset).nth(surplus)
        }
    };
    &bytes[start.unwrap_or(0)..]
}

#[inline(always)]
pub fn put_text(out: &mut impl Output, bytes: &[u8], charset: Charset, escapes: &Escapes) {
    match charset {
        Charset::Utf8mb4 | Charset::Utf8mb3 => escapes.put(out, bytes),
        _ => out.writing(|out| out.with_vec(|out| convert(out, bytes, charset, escapes))),
    }
}

/// One character for each byte, from U+0000 to U+00FF.
pub(crate) fn put_bytes_as_text(out: &mut Vec<u8>, bytes: &[u8], escapes: &Escapes) {
    for piece in bytes.chunks(256) {
        if piece.is_ascii() {
            escapes.put(out, piece);
        } else {
            piece
                .iter()
                .for_each(|&byte| escapes.put_char(out, byte.into()));
        }
    }
}

#[inline(never)]
fn convert(out: &mut Vec<u8>, bytes: &[u8], charset: Charset, escapes: &Escapes) {
    use Charset::*;
    let mut put = |character| escapes.put_char(out, character);
    match charset {
        Ucs2 | Utf16 | Utf16le => {
            let unit = if charset == Utf16le {
                u16::from_le_bytes
            } else {
                u16::from_be_bytes
            };
            let units = bytes.as_chunks().0.iter().copied().map(unit);
            char::decode_utf16(units).for_each(|it| put(it.unwrap_or(UNKNOWN)));
        }
        Utf32 => {
            for &code in bytes.as_chunks().0 {
                put(char::from_u32(u32::from_be_bytes(code)).unwrap_or(UNKNOWN));
            }
        }
        _ if charset != Swe7 && bytes.is_ascii() => escapes.put(out, bytes),
        Binary => put_bytes_as_text(out, bytes, escapes),
        _ => match charset.name_encoding().filter(|it| !it.is_single_byte()) {
            Some(encoding) => convert_multi_byte(out, bytes, charset, encoding, escapes),
            None => {
                let page = code_page(charset);
                bytes.iter().for_each(|&byte| put(page[usize::from(byte)]));
            }
        },
    }
}

fn code_page(charset: Charset) -> &'static [char; 256] {
    static PAGES: [OnceLock<Box<[char; 256]>>; 64] = [const { OnceLock::new() }; 64];
    let character = |code: usize| {
        let standard = || charset.decode_name(&[code as u8])?.chars().next();
        code_override(charset, code as u32)
            .or_else(standard)
            .unwrap_or(UNKNOWN)
    };
    PAGES[charset as usize].get_or_init(|| Box::new(std::array::from_fn(character)))
}

fn convert_multi_byte(
    out: &mut Vec<u8>,
    bytes: &[u8],
    charset: Charset,
    encoding: &'static Encoding,
    escapes: &Escapes,
) {
    let (mut done, mut at) = (0, 0);
    while at < bytes.len() && !overrides::of(charset).is_empty() {
        let len = char_len(&bytes[at..], charset);
        let code = (bytes[at..at + len].iter()).fold(0, |code, &byte| code << 8 | u32::from(byte));
        if let Some(character) = code_override(charset, code) {
            put_standard(out, &bytes[done..at], encoding, escapes);
            escapes.put_char(out, character);
            done = at + len;
        }
        at += len;
    }
    put_standard(out, &bytes[done..], encoding, escapes);
}

fn put_standard(
    out: &mut Vec<u8>,
    mut bytes: &[u8],
    encoding: &'static Encoding,
    escapes: &Escapes,
) {
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let mut buffer = [0; 512];
    loop {
        let (result, read, written, _) = decoder.decode_to_utf8(bytes, &mut buffer, true);
        escapes.put(out, &buffer[..written]);
        bytes = &bytes[read..];
        if result == CoderResult::InputEmpty {
            return;
        }
    }
}

fn code_override(charset: Charset, code: u32) -> Option<char> {
    // The last ten rows of each of EUC-JP's two planes are for private use.
    if let (Charset::Ujis | Charset::Eucjpms, [0, plane, row @ 0xF5..=0xFE, cell @ 0xA1..=0xFE]) =
        (charset, code.to_be_bytes())
    {
        let row = u32::from(row - 0xF5) + if plane == 0 { 0 } else { 10 };
        return char::from_u32(0xE000 + row * 94 + u32::from(cell - 0xA1));
    }
    let runs = overrides::of(charset);
    let (first, len, point) = *runs[..runs.partition_point(|run| run.0 <= code)].last()?;
    char::from_u32(point + Some(code - first).filter(|offset| *offset < len)?)
}
