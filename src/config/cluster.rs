//! The `[cluster]` section.

use std::net::IpAddr;
use std::time::Duration;

use cdc::url::Secret;
use serde::Deserialize;

use super::ConfigError;
use super::de::{NonEmpty, parsed};
use super::document::Entry;
use super::keys::{Keys, keys_of};
use super::values;
use crate::relay::cluster::{ClusterSettings, ZooKeeperSettings, ZooKeeperTls};
use crate::relay::settings::Listen;

parsed! {
    Host(String) = host;
    SessionTimeout(Duration) = session_timeout;
}

#[derive(Deserialize)]
struct ClusterKeys {
    advertise: Option<Host>,
    session_timeout: Option<SessionTimeout>,
    user: Option<NonEmpty>,
    password: Option<NonEmpty>,
}

pub(super) fn keys() -> [Keys; 2] {
    [
        &["zookeeper", "tls_ca", "tls_certificate", "tls_key"],
        keys_of::<ClusterKeys>(),
    ]
}

pub(super) fn cluster(
    section: &Entry<'_>,
    listen: &Listen,
) -> Result<ClusterSettings, ConfigError> {
    section.check_keys(&keys())?;
    let servers = section.read_list("zookeeper", Entry::text)?.join(",");
    let default =
        ZooKeeperSettings::parse(&servers).map_err(|it| section.at("zookeeper").error(it))?;
    let keys: ClusterKeys = section.read()?;
    let login = match (keys.user, keys.password) {
        (Some(user), Some(password)) => Some((user.0, Secret::new(password.0))),
        (None, None) => None,
        _ => return Err(section.error("give both `user` and `password`, or neither")),
    };
    let ip = listen.canal.ip();
    let host = match keys.advertise {
        Some(Host(host)) => host,
        None => host(&ip.to_string()).map_err(|_| {
            section
                .error("`advertise` is missing; give the host name or IPv4 address of this relay")
        })?,
    };
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    if ip.is_loopback() && !is_loopback {
        (section.at("advertise")).warn(format!(
            "Canal clients are sent to {host}, but that port listens on {ip}; set `listen.canal`"
        ));
    }
    let scheme = if listen.http_tls { "https" } else { "http" };
    Ok(ClusterSettings {
        zookeeper: ZooKeeperSettings {
            session_timeout: (keys.session_timeout).map_or(default.session_timeout, |it| it.0),
            login,
            tls: tls(section)?,
            ..default
        },
        address: format!("{host}:{}", listen.canal.port()),
        page: format!("{scheme}://{host}:{}/", listen.http.port()),
    })
}

fn tls(section: &Entry<'_>) -> Result<Option<ZooKeeperTls>, ConfigError> {
    let file = |key| section.get(key).map(|it| it.file_path()).transpose();
    match (file("tls_ca")?, file("tls_certificate")?, file("tls_key")?) {
        (None, None, None) => Ok(None),
        (Some(ca), certificate, key) if certificate.is_some() == key.is_some() => {
            let identity = certificate.zip(key);
            Ok(Some(ZooKeeperTls { ca, identity }))
        }
        _ => Err(section.error(
            "TLS needs `tls_ca`, and for a client certificate both `tls_certificate` and `tls_key`",
        )),
    }
}

/// Canal's client splits an address at its only colon.
fn host(text: &str) -> Result<String, String> {
    let text = text.trim();
    let is_name = text
        .chars()
        .all(|it| it.is_ascii_alphanumeric() || ".-_".contains(it));
    (Some(text.to_lowercase()).filter(|it| is_name && !it.is_empty() && it != "0.0.0.0")).ok_or_else(|| {
        format!("clients cannot be sent to {text:?}; give a host name or an IPv4 address, without a port")
    })
}

fn session_timeout(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(600);
    (Some(values::duration(text)?).filter(|it| allowed.contains(it)))
        .ok_or_else(|| "give a time from \"1 s\" to \"10 min\"".to_owned())
}
