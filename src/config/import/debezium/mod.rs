//! A Debezium connector's JSON, as a source and a subscription with a Kafka sink.

mod offset;
mod sink;
mod tables;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value as Json;

use super::file::File;
use super::instance::escaped_for_url;
use super::{Import, Section, toml_key};
use crate::config::values;

const PASSWORD_VARIABLE: &str = "SOURCE_PASSWORD";

pub(crate) fn import_debezium(connector: &Path, offsets: Option<&Path>) -> Result<Import, String> {
    let file = File::read_with(connector, None, parse)?;
    let needed = |keys: &[&str]| {
        let found = keys.iter().find_map(|key| file.text(key));
        found.ok_or_else(|| {
            format!(
                "{} has no {}; give the JSON of a MySQL or MariaDB connector",
                connector.display(),
                keys[0]
            )
        })
    };
    let class = needed(&["connector.class"])?;
    if !class.ends_with("MySqlConnector") && !class.ends_with("MariaDbConnector") {
        return Err(format!(
            "{} is for {class}; binrelay replaces the MySQL and MariaDB connectors",
            connector.display()
        ));
    }
    if class.ends_with("MariaDbConnector") {
        file.warn("records will have the MySQL connector's `source.connector` and schema names");
    }
    let prefix = needed(&["topic.prefix", "database.server.name"])?;
    let start = offsets
        .map(|path| offset::start(path, &prefix, &file))
        .transpose()?
        .flatten();
    file.text("tasks.max");

    let mut source = Section::default();
    source.set(
        "url",
        url(
            &file,
            &needed(&["database.hostname"])?,
            &needed(&["database.user"])?,
        ),
    );
    source.maybe("start", start.clone());
    let mut subscription = Section::default();
    subscription.set("source", "main");
    tables::add_rules(&file, &mut subscription);
    subscription.maybe("snapshot", snapshot(&file, start.is_some()));
    subscription.maybe("start", start);
    if let Some(zone) = file
        .text("database.connectionTimeZone")
        .or(file.text("database.serverTimezone"))
    {
        file.warn(format!("the connection's time zone {zone} is not needed, since TIMESTAMP values are written in UTC"));
    }

    let name = file
        .text("name")
        .filter(|it| values::check_name(it).is_ok())
        .unwrap_or("debezium".into());
    let (path, mut toml) = (
        format!("subscription.{}", toml_key(&name)),
        String::from("# Made by binrelay import-debezium.\n"),
    );
    source.write("source.main", &mut toml);
    subscription.write(&path, &mut toml);
    sink::section(&file, prefix).write(&format!("{path}.sink"), &mut toml);
    Ok(Import {
        toml,
        warnings: file.into_warnings(),
    })
}

/// Takes a connector with its `config`, or that object alone.
fn parse(text: &str) -> Result<BTreeMap<String, String>, String> {
    let json: Json =
        serde_json::from_str(text).map_err(|it| format!("{it}; give the connector's JSON"))?;
    let settings = json
        .get("config")
        .unwrap_or(&json)
        .as_object()
        .ok_or("it is not a JSON object")?;
    let name = json.as_object().and_then(|it| it.get_key_value("name"));
    let text = |value: &Json| match value {
        Json::String(text) => from_providers(text),
        Json::Null => String::new(),
        other => other.to_string(),
    };
    Ok(settings
        .iter()
        .chain(name)
        .map(|(key, value)| (key.clone(), text(value)))
        .collect())
}

/// Turns each reference to a Kafka config provider into an environment variable.
fn from_providers(text: &str) -> String {
    let mut parts = text.split("${");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |done, part| {
        let found =
            (part.split_once('}')).and_then(|(inner, after)| Some((variable_of(inner)?, after)));
        match found {
            Some((name, after)) => format!("{done}${{{name}}}{after}"),
            None => format!("{done}${{{part}"),
        }
    })
}

/// `SECRETS_DB_PASSWORD` for `file:/etc/secrets.properties:db.password`. The key alone could be
/// that of another file, or a variable of the shell.
fn variable_of(reference: &str) -> Option<String> {
    let (place, key) = reference.rsplit_once(':')?;
    if place == "env" {
        return Some(key.to_owned());
    }
    let file = place.rsplit([':', '/', '\\']).find(|it| !it.is_empty())?;
    let stem = file.split('.').find(|it| !it.is_empty())?;
    let name = format!(
        "{}_{key}",
        stem.trim_start_matches(|it: char| it.is_ascii_digit())
    );
    Some(
        name.to_uppercase()
            .replace(|it: char| !it.is_ascii_alphanumeric(), "_"),
    )
}

fn url(file: &File<'_>, host: &str, user: &str) -> String {
    let password = file
        .exact("database.password")
        .filter(|it| !it.bytes().all(|it| it == b'*'));
    let password = password.unwrap_or_else(|| {
        file.warn(format!(
            "database.password is missing or hidden; set {PASSWORD_VARIABLE} to it"
        ));
        format!("${{{PASSWORD_VARIABLE}}}")
    });
    let mode = file
        .text("database.ssl.mode")
        .map(|it| it.to_lowercase().replace('_', "-"));
    let options = match mode.as_deref() {
        None | Some("preferred") => String::new(),
        Some("disable") => "?ssl-mode=disabled".into(),
        Some("trust") => "?ssl-mode=required".into(),
        Some("verify-full") => "?ssl-mode=verify-identity".into(),
        Some(mode) => format!("?ssl-mode={mode}"),
    };
    if file.text("database.ssl.truststore").is_some() {
        file.warn(
            "database.ssl.truststore is not carried over; add ssl-ca=PEM_FILE to the source's URL",
        );
    }
    let host = if host.contains(':') && !host.starts_with(['[', '$']) {
        format!("[{host}]")
    } else {
        host.to_owned()
    };
    let port = file.text("database.port").unwrap_or("3306".into());
    format!(
        "mysql://{}:{}@{host}:{port}{options}",
        escaped_for_url(user),
        escaped_for_url(&password)
    )
}

fn snapshot(file: &File<'_>, has_offset: bool) -> Option<&'static str> {
    match (
        &*file
            .text("snapshot.mode")
            .unwrap_or("initial".into())
            .to_lowercase(),
        has_offset,
    ) {
        (
            "initial" | "never" | "no_data" | "schema_only" | "recovery" | "schema_only_recovery",
            true,
        ) => None,
        ("when_needed", true) => {
            file.warn("set snapshot = \"when_needed\" after the first start; before it, that would copy every table again");
            None
        }
        (mode @ ("initial" | "when_needed"), false) => {
            file.warn(
                "without an offset, every table is copied again; to resume instead, give --offsets",
            );
            Some(if mode == "initial" {
                "initial"
            } else {
                "when_needed"
            })
        }
        ("no_data" | "schema_only" | "never", false) => {
            file.warn("without an offset, the stream starts at the source's present end; to resume instead, give --offsets");
            None
        }
        (other, _) => {
            file.warn(format!("snapshot.mode {other:?} has no equivalent; set `snapshot`, or run `binrelay snapshot`"));
            None
        }
    }
}
