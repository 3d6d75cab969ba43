//! The keys that say how to reach an HTTP server.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cdc::url::Secret;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use sinks::http::HttpSettings;

use super::ConfigError;
use super::de::NonEmpty;
use super::document::Entry;
use super::keys::Keys;
use super::values::Period;

pub(super) const KEYS: Keys = &["url", "ca_file", "user", "password", "timeout"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default, Deserialize)]
struct HttpKeys {
    user: Option<NonEmpty>,
    password: Option<String>,
    timeout: Option<Period>,
}

/// `authorization` is that header's value, if another key gives it.
pub(super) fn settings(
    sink: &Entry<'_>,
    authorization: Option<String>,
    example: &str,
) -> Result<HttpSettings, ConfigError> {
    settings_with(sink, authorization, example, Entry::url)
}

/// As [`settings`], with the part of each `url` that `read_url` gives. A `sink` that is no table is
/// itself the `url`.
pub(super) fn settings_with<'d>(
    sink: &Entry<'d>,
    authorization: Option<String>,
    example: &str,
    read_url: impl Fn(&Entry<'d>) -> Result<String, ConfigError>,
) -> Result<HttpSettings, ConfigError> {
    let (keys, listed) = match sink.is_table() {
        true => (sink.read()?, sink.get("url")),
        false => (HttpKeys::default(), Some(sink.clone())),
    };
    let (mut urls, mut logins) = (Vec::new(), Vec::new());
    for item in listed.iter().flat_map(Entry::items) {
        // Not quoted, since it may hold a password.
        let (url, login) = split_url(&read_url(&item)?).ok_or_else(|| {
            item.error(format!(
                "give one URL such as {example:?}, or an array of them"
            ))
        })?;
        urls.push(url);
        logins.extend(login.map(|login| format!("Basic {}", STANDARD.encode(login))));
    }
    if urls.is_empty() {
        return Err(sink.error(format!("`url` is missing; add url = {example:?}")));
    }
    match (keys.user, keys.password) {
        (Some(NonEmpty(user)), Some(password)) => {
            logins.push(format!(
                "Basic {}",
                STANDARD.encode(format!("{user}:{password}"))
            ));
        }
        (None, None) => {}
        _ => return Err(sink.error("give both `user` and `password`, or neither")),
    }
    logins.extend(authorization);
    logins.dedup();
    if logins.len() > 1 {
        return Err(sink.error("there is more than one login; give one, which all servers take"));
    }
    Ok(HttpSettings {
        urls,
        authorization: logins.pop().map(Secret::new),
        ca_file: super::sink::ca_file(sink, "https:")?,
        timeout: keys.timeout.map_or(DEFAULT_TIMEOUT, |it| it.0),
    })
}

/// The URL without its login or a last slash, and the login.
fn split_url(text: &str) -> Option<(String, Option<Vec<u8>>)> {
    let (scheme, rest) = text.trim().split_once("://")?;
    let scheme = Some(scheme.to_lowercase()).filter(|it| it == "http" || it == "https")?;
    let (login, place) = (rest.rsplit_once('@')).map_or((None, rest), |it| (Some(it.0), it.1));
    let url = format!("{scheme}://{}", place.trim_end_matches('/'));
    let parsed = url.parse::<ureq::http::Uri>().ok()?;
    let (host, authority) = (parsed.host()?, parsed.authority()?.as_str());
    let is_sound = !host.is_empty()
        && (authority == host || parsed.port().is_some())
        && !place.contains(['?', '#', ','])
        && login.is_none_or(|login| login.contains(':') && !login.contains("://"));
    is_sound.then(|| (url, login.map(|it| percent_decode_str(it).collect())))
}
