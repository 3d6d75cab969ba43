//! Where Canal would have resumed: by an instance's settings, and by its clients' cursors.

use std::cmp::Ordering;
use std::io;
use std::path::Path;

use serde::Deserialize;

use super::file::File;
use super::properties;
use crate::feed::StartPosition;
use crate::relay::cluster::{ZooKeeper, ZooKeeperSettings, destination_path};

/// What Canal steps back by when it finds a position by time on another server.
const FALLBACK_SECONDS: i64 = 60;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Meta {
    #[serde(default)]
    client_datas: Vec<Client>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Client {
    pub client_identity: Identity,
    cursor: Option<Cursor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Identity {
    pub client_id: i16,
    pub filter: Option<String>,
}

#[derive(Deserialize)]
struct Cursor {
    /// Has a `sourceAddress`, whose form depends on Canal's version.
    #[serde(default)]
    identity: serde_json::Value,
    /// Canal's spelling.
    postion: Position,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Position {
    gtid: Option<String>,
    journal_name: Option<String>,
    position: Option<u64>,
    /// In milliseconds.
    timestamp: Option<i64>,
}

/// Empty if there is no such file. One that cannot be read is an error, or its clients would jump.
pub(super) fn clients(path: &Path) -> Result<Vec<Client>, String> {
    let failure = |cause: String| {
        format!(
            "cannot read {}: {cause}; stop Canal before importing, or move the file elsewhere to \
             import without its cursors",
            path.display()
        )
    };
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        outcome => outcome.map_err(|error| failure(error.to_string()))?,
    };
    let meta = serde_json::from_str::<Meta>(&properties::decode(&bytes));
    Ok(meta
        .map_err(|error| failure(error.to_string()))?
        .client_datas)
}

/// As [`clients`], for a destination whose cursors are in ZooKeeper.
pub(super) fn clients_in_zookeeper(
    file: &File<'_>,
    destination: &str,
) -> Result<Vec<Client>, String> {
    let Some(servers) = file.text("canal.zkServers") else {
        file.warn(
            "its cursors are in ZooKeeper, but canal.zkServers is empty, so none is carried over",
        );
        return Ok(Vec::new());
    };
    let read = || -> Result<_, Box<dyn std::error::Error>> {
        let settings = ZooKeeperSettings::parse(servers.split(';').next().unwrap_or_default())?;
        let (zookeeper, path) = (
            ZooKeeper::connect(&settings)?,
            destination_path(destination),
        );
        let mut clients = Vec::new();
        for client_id in (zookeeper.children(&path)?.iter()).filter_map(|it| it.parse().ok()) {
            let get = |node| zookeeper.get(&format!("{path}/{client_id}/{node}"));
            let filter = get("filter")?
                .map(|it| String::from_utf8(it.0))
                .transpose()?;
            clients.push(Client {
                client_identity: Identity { client_id, filter },
                cursor: get("cursor")?
                    .map(|it| serde_json::from_slice(&it.0))
                    .transpose()?,
            });
        }
        if clients.iter().all(|it| it.cursor.is_none()) {
            file.warn(format!(
                "ZooKeeper at {servers} has no cursor below {path}, so none is carried over"
            ));
        }
        Ok(clients)
    };
    read().map_err(|error| {
        format!(
            "cannot read the cursors of {destination} from ZooKeeper at {servers}: {error}; import \
             where it can be reached, or empty canal.zkServers to import without them"
        )
    })
}

impl Client {
    /// `address` is the host and port of the instance's source.
    pub(super) fn start(
        &self,
        file: &File<'_>,
        address: &str,
        by_gtid: bool,
    ) -> Option<StartPosition> {
        let (id, Cursor { identity, postion }) =
            (self.client_identity.client_id, self.cursor.as_ref()?);
        let gtids = postion.gtid.as_deref().filter(|_| by_gtid);
        if let Some(start @ StartPosition::After(_)) = gtids.and_then(|text| text.parse().ok()) {
            return Some(start);
        }
        let origin = &identity["sourceAddress"];
        let origin = (origin["address"].as_str().zip(origin["port"].as_u64()))
            .map(|(host, port)| super::server_key(&format!("{host}:{port}")));
        let standby = file.text("canal.instance.standby.address");
        if let Some(origin) = origin.filter(|origin| *origin != super::server_key(address)) {
            let is_elsewhere = standby.is_some_and(|it| super::server_key(&it) == origin)
                || origin.rsplit(':').next() != address.rsplit(':').next();
            if let Some(millis) = postion.timestamp.filter(|_| is_elsewhere) {
                file.warn(format!(
                    "client {id}'s position is on {origin}, another server, so it starts by time, \
                     {FALLBACK_SECONDS} seconds early"
                ));
                return Some(StartPosition::Time(millis / 1000 - FALLBACK_SECONDS));
            }
            file.warn(format!(
                "client {id}'s position is on {origin}; make sure that this is {address}"
            ));
        }
        let place = (postion.journal_name.as_ref().zip(postion.position))
            .and_then(|(name, offset)| format!("after {name}:{offset}").parse().ok());
        if place.is_none() {
            file.warn(format!(
                "client {id} has no usable position; give it one in `client_starts`"
            ));
        }
        place
    }
}

/// Canal's order of preference: GTIDs, a file and an offset, a time, a file.
pub(super) fn configured(file: &File<'_>, by_gtid: bool) -> Option<StartPosition> {
    let key = |name| format!("canal.instance.master.{name}");
    let parse = |name, text: String| {
        let complain = |error: &_| file.warn(format!("{} is left out: {error}", key(name)));
        text.parse::<StartPosition>().inspect_err(complain).ok()
    };
    if by_gtid && let Some(gtids) = file.text(&key("gtid")) {
        return parse("gtid", gtids);
    }
    let name = file.text(&key("journal.name"));
    let offset = name
        .as_ref()
        .and_then(|_| file.number::<u64>(&key("position")));
    if let Some((name, offset @ 1..)) = name.as_ref().zip(offset) {
        return parse("position", format!("{name}:{offset}"));
    }
    match file.number::<i64>(&key("timestamp")) {
        Some(millis @ 1..) => Some(StartPosition::Time(millis / 1000)),
        _ => parse("journal.name", name?),
    }
}

/// One that is at or before all of `starts`, which are not `latest`. Where they cannot be compared,
/// that is `earliest`.
pub(super) fn first<'a>(
    starts: impl IntoIterator<Item = &'a StartPosition>,
) -> Option<StartPosition> {
    let earlier = |first: StartPosition, other: StartPosition| match compare(&first, &other) {
        Some(Ordering::Greater) => other,
        Some(_) => first,
        None => StartPosition::Earliest,
    };
    starts.into_iter().cloned().reduce(earlier)
}

fn compare(left: &StartPosition, right: &StartPosition) -> Option<Ordering> {
    // File numbers outgrow their padding.
    let place = |start: &StartPosition| match start {
        StartPosition::Position { file, offset } | StartPosition::AfterEvent { file, offset } => {
            Some((file.len(), file.clone(), *offset))
        }
        _ => None,
    };
    match (left, right) {
        (StartPosition::Time(left), StartPosition::Time(right)) => Some(left.cmp(right)),
        (StartPosition::After(left), StartPosition::After(right)) if right.contains_all(left) => {
            Some(Ordering::Less)
        }
        (StartPosition::After(left), StartPosition::After(right)) => {
            left.contains_all(right).then_some(Ordering::Greater)
        }
        _ => Some(place(left)?.cmp(&place(right)?)),
    }
}
