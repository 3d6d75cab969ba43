//! A Kafka Connect schema, and its JSON.

use std::fmt::Write;

use serde_json::Value as Json;

/// A type, with what Connect records about it.
#[derive(Debug, Clone, Default)]
pub(super) struct ConnectSchema {
    /// As the JSON converter calls it.
    pub kind: &'static str,
    pub is_optional: bool,
    /// Of a struct. An array has one without a name, for its items.
    pub fields: Vec<(String, Self)>,
    pub name: Option<String>,
    pub version: Option<u32>,
    pub doc: Option<&'static str>,
    pub parameters: Vec<(&'static str, String)>,
    /// As a payload would hold it.
    pub default: Option<Json>,
    /// The default that only Avro has, so that the field can be added to an existing subject.
    pub avro_default: Option<Json>,
}

impl ConnectSchema {
    pub(super) fn of(kind: &'static str, is_optional: bool) -> Self {
        Self {
            kind,
            is_optional,
            ..Self::default()
        }
    }

    pub(super) fn structure(
        fields: impl IntoIterator<Item = (String, Self)>,
        is_optional: bool,
    ) -> Self {
        Self {
            fields: fields.into_iter().collect(),
            ..Self::of("struct", is_optional)
        }
    }

    pub(super) fn array(items: Self, is_optional: bool) -> Self {
        Self {
            fields: vec![items.field("")],
            ..Self::of("array", is_optional)
        }
    }

    /// With a name, in version 1.
    pub(super) fn named(self, name: &str) -> Self {
        Self {
            name: Some(name.into()),
            version: Some(1),
            ..self
        }
    }

    pub(super) fn parameter(mut self, name: &'static str, value: impl ToString) -> Self {
        self.parameters.push((name, value.to_string()));
        self
    }

    pub(super) fn field(self, name: &str) -> (String, Self) {
        (name.into(), self)
    }

    pub(super) fn parameters_json(&self) -> String {
        let pair = |(name, value): &(&str, String)| format!(r#""{name}":{}"#, Json::from(&**value));
        format!(
            "{{{}}}",
            Vec::from_iter(self.parameters.iter().map(pair)).join(",")
        )
    }

    pub(super) fn to_json(&self) -> String {
        self.members() + "}"
    }

    /// Without the closing brace. Connect writes the members in this order.
    fn members(&self) -> String {
        let mut out = format!(r#"{{"type":"{}""#, self.kind);
        let field = |(name, it): &(String, Self)| {
            format!(r#"{},"field":{}}}"#, it.members(), Json::from(&**name))
        };
        _ = match (self.kind, &self.fields[..]) {
            ("array", [(_, items)]) => write!(out, r#","items":{}"#, items.to_json()),
            ("struct", fields) => write!(
                out,
                r#","fields":[{}]"#,
                Vec::from_iter(fields.iter().map(field)).join(",")
            ),
            _ => Ok(()),
        };
        let members = [
            ("optional", Some(self.is_optional.to_string())),
            (
                "name",
                self.name.as_deref().map(|it| Json::from(it).to_string()),
            ),
            ("version", self.version.map(|it| it.to_string())),
            ("doc", self.doc.map(|it| Json::from(it).to_string())),
            (
                "parameters",
                (!self.parameters.is_empty()).then(|| self.parameters_json()),
            ),
            ("default", self.default.as_ref().map(Json::to_string)),
        ];
        put_members(&mut out, members);
        out
    }
}

/// Appends those that have a value, each after a comma. The values are JSON.
pub(super) fn put_members<const N: usize>(out: &mut String, members: [(&str, Option<String>); N]) {
    for (name, value) in members {
        _ = value.map(|value| write!(out, r#","{name}":{value}"#));
    }
}

/// Fields of plain types, each as `name:type`, with `?` after an optional one.
pub(super) fn plain(fields: &'static str) -> impl Iterator<Item = (String, ConnectSchema)> {
    let pairs = fields.split(' ').filter_map(|field| field.split_once(':'));
    pairs.map(|(name, kind)| {
        ConnectSchema::of(kind.trim_end_matches('?'), kind.ends_with('?')).field(name)
    })
}
