//! The section of the `webhook` sink.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cdc::url::Secret;
use ring::hmac;
use sinks::queue::broker::ANY_TOPICS;
use sinks::settings::SinkSettings;
use sinks::webhook::WebhookSettings;
use ureq::http::uri::PathAndQuery;
use ureq::http::{HeaderName, HeaderValue};

use super::document::Entry;
use super::{ConfigError, http, queue};

const EXAMPLE: &str = "https://example.com/hooks/binlog";
const OWN_HEADERS: [&str; 7] = [
    "content-length",
    "content-type",
    "host",
    "transfer-encoding",
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
];

pub(super) fn sink(entry: &Entry<'_>, subscription: &str) -> Result<SinkSettings, ConfigError> {
    queue::check_keys(entry, &[http::KEYS, &["secret", "headers"]])?;
    let (mut headers, mut authorization) = (Vec::new(), None);
    for header in entry.table("headers")? {
        let name = header.key.to_lowercase();
        if HeaderName::try_from(&name).is_err() || OWN_HEADERS.contains(&&*name) {
            return Err(
                header.error("this is no header's name, or the sink sets it itself; remove it")
            );
        }
        let value = header.parse(|text| match HeaderValue::try_from(text) {
            Ok(_) => Ok(text.to_owned()),
            Err(_) => Err("a header cannot hold control characters; remove them".into()),
        })?;
        match name == "authorization" {
            true => authorization = Some(value),
            false => headers.push((name, Secret::new(value))),
        }
    }
    let http = http::settings_with(entry, authorization, EXAMPLE, |it| {
        Ok(split_at_path(&it.url()?).0.to_owned())
    })?;
    let url = entry.at("url");
    let text = url.url()?;
    let path = split_at_path(&text).1;
    let path = if path.starts_with('/') {
        path.to_owned()
    } else {
        format!("/{path}")
    };
    if !path.is_ascii() || path.parse::<PathAndQuery>().is_err() {
        return Err(url.error(
            "its path has a character that a URL cannot hold; write that with %, as in %20",
        ));
    }
    let settings = WebhookSettings {
        http,
        path: Secret::new(path),
        signing_key: entry
            .get("secret")
            .map(|it| it.parse(signing_key))
            .transpose()?,
        headers,
    };
    Ok(SinkSettings::Webhook(
        settings,
        queue::settings(entry, &ANY_TOPICS, Some(subscription))?,
    ))
}

fn split_at_path(url: &str) -> (&str, &str) {
    let url = url.trim();
    let start = url.find("://").map_or(0, |at| at + 3);
    url.split_at(
        url[start..]
            .find(['/', '?'])
            .map_or(url.len(), |at| start + at),
    )
}

/// Standard Webhooks' libraries read a secret as base64, with or without its prefix.
fn signing_key(text: &str) -> Result<hmac::Key, String> {
    let bytes = STANDARD
        .decode(text.trim().trim_start_matches("whsec_"))
        .ok()
        .filter(|it| it.len() >= 16);
    let form = "give at least 16 bytes in base64, as `openssl rand -base64 32` prints them";
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes.ok_or(form)?))
}
