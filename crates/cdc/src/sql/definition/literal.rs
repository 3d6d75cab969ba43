//! Strings, numbers, defaults and the names of character sets.

use binlog::charset::Charset;

use super::data_type::DefaultValue;
use super::{CharsetChoice, ClauseParser};
use crate::sql::lexer::TokenKind;

const NOW: &[&str] = &["CURRENT_TIMESTAMP", "NOW", "LOCALTIME", "LOCALTIMESTAMP"];

impl ClauseParser<'_> {
    pub(super) fn at_kind(&self, kind: TokenKind) -> bool {
        self.cursor.peek().is_some_and(|token| token.kind == kind)
    }

    /// Servers cut the fraction off a length.
    pub(super) fn number(&mut self) -> Option<u32> {
        let text = str::from_utf8(self.cursor.advance()?.text).ok()?;
        text.split('.').next()?.parse().ok()
    }

    /// Text that no value depends on, so bytes that cannot be decoded are replaced.
    pub(super) fn lossy_string(&mut self) -> Option<String> {
        let bytes = self.cursor.string_bytes()?;
        Some(lossy(self.dialect.charset(), &bytes))
    }

    /// A member of an ENUM or SET. Its bytes come too if they are in the column's character set.
    pub(super) fn label(&mut self) -> Option<(String, Option<Vec<u8>>)> {
        let client = self.dialect.charset();
        let bytes = match self.cursor.binary_literal() {
            Some(bytes) => bytes,
            None if client == Charset::Binary => self.cursor.string_bytes()?,
            None => {
                let label = client
                    .decode_name(&self.cursor.string_bytes()?)?
                    .into_owned();
                return Some((label.trim_end_matches(' ').to_owned(), None));
            }
        };
        let label = match str::from_utf8(&bytes) {
            Ok(text) if text.is_ascii() => text.trim_end_matches(' ').to_owned(),
            _ => format!("0x{}", hex::encode(&bytes)),
        };
        Some((label, Some(bytes)))
    }

    /// What follows DEFAULT or ON UPDATE.
    pub(super) fn default_value(&mut self) -> Option<DefaultValue> {
        let charset = self.introducer().unwrap_or(self.dialect.charset());
        if let Some(bytes) = self.cursor.binary_literal() {
            return Some(DefaultValue::Bytes(bytes));
        }
        if let Some(bytes) = self.cursor.string_bytes() {
            return Some(DefaultValue::Literal(lossy(charset, &bytes)));
        }
        let sign = if self.cursor.eat("-") { "-" } else { "" };
        self.cursor.eat("+");
        let first = self.cursor.peek()?;
        if self.cursor.eat("CASE") {
            self.skip_case()?;
        } else if self.cursor.eat_phrase(&["NEXT", "VALUE", "FOR"])
            || self.cursor.eat_phrase(&["PREVIOUS", "VALUE", "FOR"])
        {
            self.cursor.written_name()?;
        } else {
            self.cursor.skip_item()?;
            if first.can_be_name() && self.cursor.at("(") {
                self.cursor.skip_item()?;
            }
        }
        Some(match first.kind {
            TokenKind::Number => {
                DefaultValue::Literal(format!("{sign}{}", str::from_utf8(first.text).ok()?))
            }
            _ if first.is("NULL") => DefaultValue::Null,
            _ if first.is("TRUE") => DefaultValue::Literal("1".into()),
            _ if first.is("FALSE") => DefaultValue::Literal("0".into()),
            _ if first.is_any(NOW) => DefaultValue::Now,
            _ => DefaultValue::Expression,
        })
    }

    /// Consumes the `_latin1`, `N` or `DATE` before a literal, and returns the character set it names.
    fn introducer(&mut self) -> Option<Charset> {
        let word = self.cursor.peek()?;
        let named = (word.text.strip_prefix(b"_"))
            .and_then(|name| Charset::from_name(str::from_utf8(name).ok()?));
        let precedes_string = self.cursor.peek_second()?.kind == TokenKind::String;
        if named.is_some() || (precedes_string && word.is_any(&["N", "DATE", "TIME", "TIMESTAMP"]))
        {
            self.cursor.advance();
        }
        named
    }

    fn skip_case(&mut self) -> Option<()> {
        let mut depth = 1_usize;
        while depth > 0 {
            depth =
                depth + usize::from(self.cursor.at("CASE")) - usize::from(self.cursor.at("END"));
            self.cursor.skip_item()?;
        }
        Some(())
    }

    pub(super) fn eat_charset_keyword(&mut self) -> bool {
        self.cursor.eat("CHARSET")
            || self.cursor.eat_phrase(&["CHARACTER", "SET"])
            || self.cursor.eat_phrase(&["CHAR", "SET"])
    }

    pub(super) fn charset(&mut self) -> Option<CharsetChoice> {
        self.cursor.eat("=");
        if self.cursor.eat("DEFAULT") {
            return Some(CharsetChoice::Inherited);
        }
        Charset::from_name(&self.name_or_string()?).map(CharsetChoice::Named)
    }

    /// The inner `None` is for `DEFAULT`.
    pub(super) fn collation(&mut self) -> Option<Option<String>> {
        self.cursor.eat("=");
        let name = crate::schema::collation::normalized(&self.name_or_string()?);
        Some(Some(name).filter(|it| it != "default"))
    }

    fn name_or_string(&mut self) -> Option<String> {
        if self.at_kind(TokenKind::String) {
            self.lossy_string()
        } else {
            self.cursor.name()
        }
    }
}

fn lossy(charset: Charset, bytes: &[u8]) -> String {
    charset
        .decode_name(bytes)
        .unwrap_or_else(|| String::from_utf8_lossy(bytes))
        .into_owned()
}
