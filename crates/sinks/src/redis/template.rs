//! A key's template, such as `product:{id}`.

use std::str::FromStr;

use binlog::rows::{Cell, RowImage};
use binlog::table::TableName;
use binlog::value::Value;
use cdc::change::format::plain;
use cdc::change::layout::{LayoutColumn, TableLayout};
use jiff::tz::TimeZone;

use crate::database::mapping::find_column;

/// Text with placeholders. `{{` and `}}` stand for braces.
#[derive(Debug, Clone, PartialEq)]
pub struct KeyTemplate(Vec<Part<String>>);

#[derive(Debug, Clone, PartialEq)]
enum Part<Column> {
    Text(String),
    Column(Column),
}

/// A template for one version of a table.
pub(super) struct BoundTemplate(Vec<Part<LayoutColumn>>);

impl FromStr for KeyTemplate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = || {
            format!(
                "{text:?} is not a key; write text with columns in braces, as in \"product:{{id}}\", and double any other brace"
            )
        };
        let (mut parts, mut rest) = (Vec::new(), text);
        while let Some(at) = rest.find(['{', '}']) {
            let (before, after) = rest.split_at(at);
            parts.push(Part::Text(before.to_owned()));
            if after.starts_with("{{") || after.starts_with("}}") {
                parts.push(Part::Text(after[..1].to_owned()));
                rest = &after[2..];
                continue;
            }
            let name;
            (name, rest) = after
                .strip_prefix('{')
                .and_then(|it| it.split_once('}'))
                .ok_or_else(form)?;
            parts.push(Part::Column(
                Some(name.trim())
                    .filter(|it| !it.is_empty() && !it.contains('{'))
                    .ok_or_else(form)?
                    .to_owned(),
            ));
        }
        parts.push(Part::Text(rest.to_owned()));
        (!text.is_empty()).then_some(Self(parts)).ok_or_else(form)
    }
}

/// What `{database}` and `{table}` stand for.
fn name_part<'a>(placeholder: &str, table: &'a TableName) -> Option<&'a str> {
    match placeholder {
        "database" => Some(&table.database),
        "table" => Some(&table.table),
        _ => None,
    }
}

impl KeyTemplate {
    pub(super) fn columns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|it| match it {
            Part::Column(name) if name_part(name, &TableName::default()).is_none() => Some(&**name),
            _ => None,
        })
    }

    pub(super) fn bind(&self, layout: &TableLayout) -> Result<BoundTemplate, String> {
        let bind = |part: &Part<String>| {
            match part {
            Part::Text(text) => Ok(Part::Text(text.clone())),
            Part::Column(name) if let Some(text) = name_part(name, &layout.table.name) => Ok(Part::Text(text.to_owned())),
            Part::Column(name) => find_column(layout, name).map(|it| Part::Column(*it)).ok_or_else(|| {
                format!("a key names `{name}`, which the table lacks or the subscription excludes; fix one of them, then run `binrelay reload`")
            }),
        }
        };
        self.0
            .iter()
            .map(bind)
            .collect::<Result<_, _>>()
            .map(BoundTemplate)
    }

    /// A pattern for SCAN that matches every key of the table.
    pub(super) fn pattern(&self, table: &TableName) -> String {
        let escaped = |text: &str| {
            String::from_iter(text.chars().flat_map(|it| {
                r"*?[]\"
                    .contains(it)
                    .then_some('\\')
                    .into_iter()
                    .chain([it])
            }))
        };
        let part = |part: &Part<String>| match part {
            Part::Text(text) => escaped(text),
            Part::Column(name) => name_part(name, table).map_or("*".into(), escaped),
        };
        self.0.iter().map(part).collect()
    }
}

impl BoundTemplate {
    /// Appends the key of `image`, with what that lacks from `fallback`. Returns false if a part is NULL.
    #[inline]
    pub(super) fn put(
        &self,
        out: &mut Vec<u8>,
        layout: &TableLayout,
        image: RowImage<'_>,
        fallback: RowImage<'_>,
    ) -> Result<bool, String> {
        for part in &self.0 {
            let field = match part {
                Part::Text(text) => {
                    out.extend_from_slice(text.as_bytes());
                    continue;
                }
                Part::Column(field) => field,
            };
            let column = layout.column(field);
            let value = match field.latest(fallback, image) {
                Cell::Bytes(bytes) => field.codec.decode(bytes).map_err(|it| it.to_string())?,
                Cell::Null => return Ok(false),
                Cell::Absent | Cell::JsonDiffOnly => {
                    return Err(format!(
                        "a row was logged without `{}`, which a key needs; set binlog_row_image=FULL on the source",
                        column.name
                    ));
                }
            };
            let start = out.len();
            plain::put_text(out, value, &column.data_type, &TimeZone::UTC)
                .map_err(|it| it.to_string())?;
            if let Value::Bytes(..) = value {
                let bytes = out.split_off(start);
                plain::put_hex(out, &bytes);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_and_wildcards_stay_text() {
        let table = TableName {
            database: "d*".into(),
            table: "t".into(),
        };
        let template: KeyTemplate = "{{{ user }}}:{database}[{id}]".parse().unwrap();
        assert_eq!(Vec::from_iter(template.columns()), ["user", "id"]);
        assert_eq!(template.pattern(&table), r"{*}:d\*\[*\]");
        for bad in ["", "a{", "a}b", "{}", "{a{b}"] {
            assert!(bad.parse::<KeyTemplate>().is_err(), "{bad}");
        }
    }
}
