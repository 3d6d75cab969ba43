//! A `[source.NAME]` section.

use std::time::Duration;

use cdc::url::ServerUrl;
use serde::Deserialize;

use super::ConfigError;
use super::de::{Parsed, parsed};
use super::document::Entry;
use super::keys::{Keys, keys_of};
use super::values::{self, Address, Period, Size};
use crate::feed::StartPosition;
use crate::source::SourceSettings;

const HEARTBEAT_MAX: Duration = Duration::from_secs(3600);

parsed! {
    ServerId(u32) = server_id;
    ServerName(String) = server_name;
    Heartbeat(Duration) = heartbeat;
    Threads(usize) = |text| values::number(text, 1..=64);
    Rate(u32) = |text| values::number(text, 1..=u32::MAX);
}

#[derive(Deserialize)]
struct SourceKeys {
    failover_after: Option<Period>,
    accept_loss_on: Option<ServerName>,
    server_id: Option<ServerId>,
    start: Option<Parsed<StartPosition>>,
    retain_size: Option<Size>,
    retain_age: Option<Period>,
    heartbeat: Option<Heartbeat>,
    semi_sync: Option<bool>,
    listen: Option<Address>,
    snapshot_threads: Option<Threads>,
    snapshot_rows_per_second: Option<Rate>,
}

pub(super) fn keys() -> [Keys; 2] {
    [&["url", "standby", "snapshot_url"], keys_of::<SourceKeys>()]
}

pub(super) fn source(section: &Entry<'_>) -> Result<SourceSettings, ConfigError> {
    section.check_keys(&keys())?;
    let url = section.get("url").ok_or_else(|| {
        section.error("`url` is missing; add url = \"mysql://user:password@host:3306\"")
    })?;
    let default = SourceSettings::new(section.key, server_url(&url)?);
    let keys: SourceKeys = section.read()?;
    Ok(SourceSettings {
        standby: section.read_list("standby", server_url)?,
        failover_after: (keys.failover_after).map_or(default.failover_after, |it| it.0),
        accept_loss_on: keys.accept_loss_on.map(|it| it.0),
        server_id: keys.server_id.map(|it| it.0),
        start: keys.start.map_or(default.start, |it| it.0),
        retain_size: keys.retain_size.map_or(default.retain_size, |it| it.0),
        retain_age: keys.retain_age.map_or(default.retain_age, |it| it.0),
        heartbeat: keys.heartbeat.map_or(default.heartbeat, |it| it.0),
        semi_sync: keys.semi_sync.unwrap_or(default.semi_sync),
        listen: keys.listen.map(|it| it.0),
        snapshot_url: section
            .get("snapshot_url")
            .as_ref()
            .map(server_url)
            .transpose()?,
        snapshot_threads: (keys.snapshot_threads).map_or(default.snapshot_threads, |it| it.0),
        snapshot_rate: keys.snapshot_rows_per_second.map(|it| it.0),
        ..default
    })
}

fn server_url(entry: &Entry<'_>) -> Result<ServerUrl, ConfigError> {
    let url: ServerUrl = (entry.url()?.parse()).map_err(|message: String| entry.error(message))?;
    let reread = entry.reread(server_url);
    Ok(ServerUrl { reread, ..url })
}

fn server_name(text: &str) -> Result<String, String> {
    let uuid = binlog::gtid::Uuid::parse(text.trim()).map(|uuid| uuid.to_string());
    (uuid.or_else(|| server_id(text).ok().map(|id| id.to_string()))).ok_or_else(|| {
        format!("{text:?} is not a UUID; give the standby's @@server_uuid, or for MariaDB its @@server_id")
    })
}

fn server_id(text: &str) -> Result<u32, String> {
    values::number(text, 1..=u32::MAX)
}

fn heartbeat(text: &str) -> Result<Duration, String> {
    let too_long = "a lost connection would go unnoticed for hours; give at most \"1 hour\"";
    let period = Some(values::duration(text)?).filter(|period| *period <= HEARTBEAT_MAX);
    period.ok_or_else(|| too_long.to_owned())
}
