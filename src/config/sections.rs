//! The top level of the file, and the sections that hold for the whole relay.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use cdc::filter::TableRules;
use cdc::url::Secret;
use serde::Deserialize;

use super::de::NonEmpty;
use super::document::{Document, Entry};
use super::keys::{self, Keys, keys_of};
use super::limits::{LimitKeys, limits};
use super::values::{self, Address};
use super::{ConfigError, SubscriptionView, cluster, source, subscription};
use crate::relay::settings::{Listen, Settings, SourceSettings, TlsFiles};

const TOP_KEYS: Keys = &[
    "data_dir",
    "threads",
    "listen",
    "limits",
    "tls",
    "cluster",
    "source",
    "subscription",
];
const TLS_KEYS: Keys = &["certificate", "key"];
const THREADS_MAX: usize = 1024;
const BY_KEY: &str = "with source = \"NAME\"";
const BY_FLAG: &str = "with --subscription";

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListenKeys {
    mysql: Option<Address>,
    canal: Option<Address>,
    http: Option<Address>,
    require_tls: bool,
    http_tls: bool,
    http_user: Option<NonEmpty>,
    http_password: Option<NonEmpty>,
}

/// Completes "it belongs ..." for a key in the wrong section.
pub(super) fn place_of(key: &str) -> Option<&'static str> {
    let places: [(_, &[Keys]); 7] = [
        ("above the first section", &[TOP_KEYS]),
        ("under [listen]", &[keys_of::<ListenKeys>()]),
        ("under [limits]", &[keys_of::<LimitKeys>()]),
        ("under [tls]", &[TLS_KEYS]),
        ("under [source.NAME]", &source::keys()),
        ("under [subscription.NAME]", &subscription::keys()),
        ("under [cluster]", &cluster::keys()),
    ];
    let found = places.iter().find(|(_, keys)| keys.concat().contains(&key));
    found.map(|(place, _)| *place)
}

pub(super) fn settings(document: &Document<'_>) -> Result<Settings, ConfigError> {
    let parsed = document.parse()?;
    let root = document.root(&parsed);
    root.check_keys(&[TOP_KEYS])?;

    let mut listeners = Listeners::default();
    let listen = listen(&root, &mut listeners)?;
    let mut sources = Vec::new();
    for section in named(&root, "source")? {
        let source = source::source(&section)?;
        if let Some(address) = source.listen {
            let owner = format!("source.{}.listen", section.key);
            listeners.claim(&section.at("listen"), address, owner)?;
        }
        sources.push(source);
    }
    if sources.is_empty() {
        return Err(root.error("there is no source; add a [source.main] section with url = \"mysql://user:password@host:3306\""));
    }
    let (names, mut subscriptions) = (
        Vec::from_iter(sources.iter().map(|it| &*it.name)),
        Vec::new(),
    );
    for section in named(&root, "subscription")? {
        section.check_keys(&subscription::keys())?;
        let source = choose("source", source_name(&section)?.as_deref(), &names, BY_KEY)
            .map_err(|message| section.at("source").error(message))?;
        subscriptions.push(subscription::subscription(&section, source)?);
    }
    if subscriptions.is_empty() {
        root.warn(
            "there is no subscription, so no client can log in; add a [subscription.NAME] section",
        );
    }
    let threads = |text: &str| {
        values::number(text, 1..=THREADS_MAX)
            .map_err(|cause| cause + "; remove the key for one thread per core")
    };
    Ok(Settings {
        data_dir: data_dir(&root)?,
        threads: (root.get("threads").map(|it| it.parse(threads))).transpose()?,
        cluster: (root.get("cluster").map(|it| cluster::cluster(&it, &listen))).transpose()?,
        listen,
        limits: limits(&root)?,
        tls: root.get("tls").as_ref().map(tls).transpose()?,
        sources,
        subscriptions,
    })
}

pub(super) fn data_dir(root: &Entry<'_>) -> Result<PathBuf, ConfigError> {
    (root.get("data_dir")).map_or_else(|| Ok(root.beside_file("data")), |it| it.file_path())
}

fn source_name(subscription: &Entry<'_>) -> Result<Option<String>, ConfigError> {
    subscription.get("source").map(|it| it.text()).transpose()
}

pub(super) fn rules_of(
    document: &Document<'_>,
    name: Option<&str>,
) -> Result<TableRules, ConfigError> {
    let parsed = document.parse()?;
    let section = one_named(&document.root(&parsed), "subscription", name, BY_FLAG)?;
    section.check_keys(&subscription::keys())?;
    subscription::table_rules(&section)
}

pub(super) fn view_of(
    document: &Document<'_>,
    name: Option<&str>,
) -> Result<SubscriptionView, ConfigError> {
    let parsed = document.parse()?;
    let root = document.root(&parsed);
    let section = one_named(&root, "subscription", name, BY_FLAG)?;
    section.check_keys(&subscription::keys())?;
    let source = one_named(&root, "source", source_name(&section)?.as_deref(), BY_KEY)?;
    let (changes, time_zone) = subscription::change_rules(&section)?;
    Ok(SubscriptionView {
        data_dir: data_dir(&root)?,
        source: source.key.to_owned(),
        tables: subscription::table_rules(&section)?,
        changes,
        time_zone,
        limits: limits(&root)?,
    })
}

#[cfg(feature = "sql")]
pub(super) fn log_location_of(
    document: &Document<'_>,
    source: Option<&str>,
) -> Result<(PathBuf, String, crate::limits::Limits), ConfigError> {
    let parsed = document.parse()?;
    let root = document.root(&parsed);
    let source = one_named(&root, "source", source, "with --source")?;
    Ok((data_dir(&root)?, source.key.to_owned(), limits(&root)?))
}

pub(super) fn source_of(
    document: &Document<'_>,
    name: &str,
) -> Result<SourceSettings, ConfigError> {
    let parsed = document.parse()?;
    source::source(&one_named(
        &document.root(&parsed),
        "source",
        Some(name),
        "",
    )?)
}

/// The `[kind.NAME]` section that [`choose`] picks.
fn one_named<'d>(
    root: &Entry<'d>,
    kind: &str,
    name: Option<&str>,
    how: &str,
) -> Result<Entry<'d>, ConfigError> {
    root.check_keys(&[TOP_KEYS])?;
    let mut entries = named(root, kind)?;
    let names: Vec<_> = entries.iter().map(|entry| entry.key).collect();
    let index = choose(kind, name, &names, how).map_err(|message| root.error(message))?;
    Ok(entries.swap_remove(index))
}

/// The `[kind.NAME]` sections.
fn named<'d>(root: &Entry<'d>, kind: &str) -> Result<Vec<Entry<'d>>, ConfigError> {
    let Some(table) = root.get(kind) else {
        return Ok(Vec::new());
    };
    let unnamed = |entry: &Entry<'_>| {
        entry.error(format!(
            "each {kind} needs a name; start its section with a line such as [{kind}.main]"
        ))
    };
    let entries = table.children().map_err(|_| unnamed(&table))?;
    let mut by_folded_name = HashMap::new();
    for entry in &entries {
        if !entry.is_table() && entry.items().iter().all(|item| !item.is_table()) {
            return Err(unnamed(entry));
        }
        values::check_name(entry.key).map_err(|message| entry.error(message))?;
        if let Some(twin) = by_folded_name.insert(entry.key.to_lowercase(), entry.key) {
            return Err(entry.error(format!("the name differs from `{twin}` only by case, which some file systems ignore; rename one")));
        }
    }
    Ok(entries)
}

/// The index of `wanted` among `names`. It may be left out where there is no choice.
fn choose(kind: &str, wanted: Option<&str>, names: &[&str], how: &str) -> Result<usize, String> {
    match (wanted, names) {
        (_, []) => Err(format!("there is no {kind}; add a [{kind}.NAME] section")),
        (None, [_]) => Ok(0),
        // So that a second source leaves the subscriptions of the first as they are.
        (None, _) if kind == "source" && names.contains(&"main") => {
            choose(kind, Some("main"), names, how)
        }
        (None, _) => Err(format!(
            "there are several {kind}s; choose one {how}: {}",
            names.join(", ")
        )),
        (Some(wanted), _) => (names.iter().position(|name| *name == wanted)).ok_or_else(|| {
            format!(
                "there is no {kind} `{wanted}`; {}",
                keys::suggest(wanted, names)
            )
        }),
    }
}

/// The addresses taken so far, each with the key that took it.
#[derive(Default)]
struct Listeners(Vec<(SocketAddr, String)>);

impl Listeners {
    fn claim(
        &mut self,
        entry: &Entry<'_>,
        address: SocketAddr,
        owner: String,
    ) -> Result<(), ConfigError> {
        let clashes = |(taken, _): &&(SocketAddr, _)| values::addresses_clash(*taken, address);
        if let Some((taken, other)) = self.0.iter().find(clashes) {
            return Err(entry.error(format!(
                "{other} already listens on {taken}; give each listener its own port"
            )));
        }
        self.0.push((address, owner));
        Ok(())
    }
}

fn listen(root: &Entry<'_>, listeners: &mut Listeners) -> Result<Listen, ConfigError> {
    let keys: ListenKeys =
        (root.get("listen")).map_or(Ok(Default::default()), |it| it.read_section())?;
    let http_login = match (keys.http_user, keys.http_password) {
        (user, Some(password)) => Some((
            user.map_or("binrelay".into(), |it| it.0),
            Secret::new(password.0),
        )),
        (None, None) => None,
        (Some(_), None) => {
            return Err(root
                .at("listen")
                .at("http_user")
                .error("it needs an `http_password`"));
        }
    };
    let mut listen = Listen {
        http_tls: keys.http_tls,
        http_login,
        needs_http: keys.http.is_some(),
        require_tls: keys.require_tls,
        ..Listen::default()
    };
    let mut ports = [
        ("mysql", keys.mysql, &mut listen.mysql),
        ("canal", keys.canal, &mut listen.canal),
        ("http", keys.http, &mut listen.http),
    ];
    // Defaults first, so that a clash is reported on a line that exists.
    ports.sort_by_key(|(_, given, _)| given.is_some());
    for (key, given, address) in ports {
        let suffix = if given.is_some() { "" } else { ", by default," };
        *address = given.map_or(*address, |it| it.0);
        listeners.claim(
            &root.at("listen").at(key),
            *address,
            format!("listen.{key}{suffix}"),
        )?;
    }
    Ok(listen)
}

fn tls(section: &Entry<'_>) -> Result<TlsFiles, ConfigError> {
    section.check_keys(&[TLS_KEYS])?;
    let file = |key| {
        let missing = format!(
            "`{key}` is missing; give both PEM files, or remove [tls] for a self-signed certificate"
        );
        section
            .get(key)
            .ok_or_else(|| section.error(missing))?
            .file_path()
    };
    Ok(TlsFiles {
        certificate: file("certificate")?,
        key: file("key")?,
    })
}
