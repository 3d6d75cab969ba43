//! Reads the configuration file into [`Settings`].

mod brokers;
mod cluster;
mod database;
mod de;
mod debezium;
mod digests;
mod document;
mod http;
mod import;
mod keyed;
mod keys;
mod limits;
mod lookup;
mod queue;
#[cfg(feature = "redis")]
mod redis;
mod sections;
mod sink;
mod source;
#[cfg(feature = "sql")]
mod sql;
mod subscription;
#[cfg(test)]
mod tests;
mod values;
mod variables;
mod webhook;

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use cdc::change::rules::ChangeRules;
use cdc::filter::TableRules;
use cdc::reloadable::Reloadable;
use cdc::url::ServerUrl;
use document::Document;
pub(crate) use import::{Import, import, import_debezium};
use jiff::tz::TimeZone;
pub(crate) use values::{duration, size};
use variables::Variables;

use crate::limits::Limits;
use crate::relay::settings::{Listen, Settings, SourceSettings, SubscriptionSettings};

/// What is wrong with the configuration, where, and how to fix it. Never holds a password.
#[derive(Debug, thiserror::Error)]
pub(crate) struct ConfigError {
    file: Option<PathBuf>,
    line: Option<usize>,
    message: String,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{}, line {line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, _) => {}
        }
        f.write_str(&self.message)
    }
}

/// Reads and checks the file, and logs a warning for whatever looks unintended.
pub(crate) fn load(path: &Path) -> Result<Settings, ConfigError> {
    let document = Document::read(path, &variables::from_environment)?;
    let settings = sections::settings(&document);
    for warning in document.into_warnings() {
        tracing::warn!("{warning}");
    }
    settings
}

/// What it takes to read a subscription's changes from the data directory. It holds no password.
pub(crate) struct SubscriptionView {
    pub data_dir: PathBuf,
    /// The source's name.
    pub source: String,
    pub tables: TableRules,
    pub changes: ChangeRules,
    pub time_zone: Option<TimeZone>,
    pub limits: Limits,
}

/// Reads just that much, so no password's variable need be set. The name is optional if there is
/// only one subscription.
pub(crate) fn load_subscription(
    path: &Path,
    name: Option<&str>,
) -> Result<SubscriptionView, ConfigError> {
    let document = Document::read(path, &variables::from_environment)?;
    let view = sections::view_of(&document, name);
    for warning in document.into_warnings() {
        tracing::warn!("{warning}");
    }
    view
}

/// The data directory, the source's name and the limits. No password's variable need be set.
#[cfg(feature = "sql")]
pub(crate) fn load_log_location(
    path: &Path,
    source: Option<&str>,
) -> Result<(PathBuf, String, Limits), ConfigError> {
    sections::log_location_of(&Document::read(path, &variables::from_environment)?, source)
}

/// Reads just one source, so no other password's variable need be set.
pub(crate) fn load_source(path: &Path, name: &str) -> Result<SourceSettings, ConfigError> {
    sections::source_of(&Document::read(path, &variables::from_environment)?, name)
}

/// Reads just one subscription's table rules, so no password's variable need be set.
/// The name is optional if there is only one.
pub(crate) fn load_rules(
    path: &Path,
    subscription: Option<&str>,
) -> Result<TableRules, ConfigError> {
    sections::rules_of(
        &Document::read(path, &variables::from_environment)?,
        subscription,
    )
}

/// Reads just `data_dir`, so no password's variable need be set and the rest may be wrong.
pub(crate) fn load_data_dir(path: &Path) -> Result<PathBuf, ConfigError> {
    let document = Document::read(path, &variables::from_environment)?;
    let parsed = document.parse()?;
    sections::data_dir(&document.root(&parsed))
}

/// The subscription `default`, which mirrors the source to `url`. `rules` are keys with their
/// patterns.
pub(crate) fn mirror(
    url: &str,
    rules: [(&str, Vec<String>); 2],
    overwrites: bool,
) -> Result<SubscriptionSettings, ConfigError> {
    let sink = toml::Table::from_iter(
        [
            ("type".into(), "sql".into()),
            ("url".into(), url.into()),
            ("mirror".into(), true.into()),
        ]
        .into_iter()
        .chain(overwrites.then(|| ("on_conflict".into(), "overwrite".into()))),
    );
    let snapshot = if overwrites { "when_needed" } else { "initial" };
    let mut keys = toml::Table::from_iter([
        ("snapshot".into(), snapshot.into()),
        ("sink".into(), sink.into()),
    ]);
    keys.extend(rules.map(|(key, patterns)| (key.into(), patterns.into())));
    let text = toml::Table::from_iter([("default".into(), keys.into())]).to_string();
    let without_place = |error| ConfigError {
        file: None,
        line: None,
        ..error
    };
    let read = || {
        let document = Document::new(Path::new(""), text.as_bytes(), &variables::from_environment)?;
        let parsed = document.parse()?;
        let settings = subscription::subscription(&document.root(&parsed).at("default"), 0);
        drop(parsed);
        (document.into_warnings().into_iter())
            .for_each(|it| tracing::warn!("{}", without_place(it)));
        settings
    };
    read().map_err(without_place)
}

/// The source `main` with one unfiltered subscription, `default`, for loopback clients.
pub(crate) fn for_url(
    url: &str,
    data_dir: PathBuf,
    listen: Option<SocketAddr>,
) -> Result<Settings, ConfigError> {
    let template = url.to_owned();
    let reread = Reloadable::new(move || {
        let variables = Variables {
            lookup: &variables::from_environment,
            directory: Path::new(""),
        };
        variables.expand_url(&template)?.parse::<ServerUrl>()
    });
    let url = (reread.get())
        .map(|parsed| ServerUrl {
            reread: variables::names_file(url).then_some(reread),
            ..parsed
        })
        .map_err(<ConfigError as serde::de::Error>::custom)?;
    let defaults = Listen::default();
    Ok(Settings {
        data_dir,
        threads: None,
        listen: Listen {
            mysql: listen.unwrap_or(defaults.mysql),
            ..defaults
        },
        tls: None,
        cluster: None,
        limits: Default::default(),
        sources: vec![SourceSettings::new("main", url)],
        subscriptions: vec![SubscriptionSettings {
            name: "default".to_owned(),
            ..SubscriptionSettings::default()
        }],
    })
}
