//! String, hexadecimal and bit literals.

use super::cursor::TokenCursor;
use super::lexer::{Token, TokenKind};

impl TokenCursor<'_> {
    /// One string, or several in a row.
    pub(super) fn string_bytes(&mut self) -> Option<Vec<u8>> {
        let mut bytes = None;
        while self.peek().is_some_and(|it| it.kind == TokenKind::String) {
            let token = self.advance()?;
            self.unquote(token, bytes.get_or_insert_default())?;
        }
        bytes
    }

    fn unquote(&self, token: Token<'_>, out: &mut Vec<u8>) -> Option<()> {
        let [quote, inner @ .., _] = token.text else {
            return None;
        };
        let charset = self.dialect().charset();
        let mut rest = inner;
        while !rest.is_empty() {
            let (meaning, len): (&[u8], usize) = match rest {
                [b'\\', escaped, ..] if self.dialect().backslash_escapes() => match escaped {
                    b'0' => (b"\0", 2),
                    b'b' => (b"\x08", 2),
                    b'n' => (b"\n", 2),
                    b'r' => (b"\r", 2),
                    b't' => (b"\t", 2),
                    b'Z' => (b"\x1a", 2),
                    b'%' | b'_' => (&rest[..2], 2),
                    _ => (&rest[1..2], 2),
                },
                [first, _, ..] if first == quote => (&rest[..1], 2),
                _ => (&rest[..charset.char_len(rest)], charset.char_len(rest)),
            };
            out.extend_from_slice(meaning);
            rest = &rest[len..];
        }
        Some(())
    }

    /// Consumes `0x41`, `x'41'`, `0b1` or `b'1'`, or nothing.
    pub(super) fn binary_literal(&mut self) -> Option<Vec<u8>> {
        let mut ahead = self.clone();
        let first = ahead.advance()?;
        let (base, digits) = match (first.kind, first.text) {
            (TokenKind::Number, [b'0', base, digits @ ..]) => (base, digits),
            (TokenKind::Word, [base]) => {
                match ahead.advance().filter(|it| it.start == first.end())?.text {
                    [b'\'', digits @ .., b'\''] => (base, digits),
                    _ => return None,
                }
            }
            _ => return None,
        };
        let (radix, digits_per_byte) = match base.to_ascii_lowercase() {
            b'x' => (16, 2),
            b'b' => (2, 8),
            _ => return None,
        };
        let byte = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
        let bytes = digits
            .rchunks(digits_per_byte)
            .rev()
            .map(byte)
            .collect::<Option<_>>()?;
        *self = ahead;
        Some(bytes)
    }
}
