//! Where a connector would have resumed.

use std::path::Path;

use serde_json::Value as Json;

use crate::config::import::file::File;
use crate::config::import::properties;
use crate::feed::StartPosition;

/// The value for `start`. `None` if the connector had not finished its snapshot.
pub(super) fn start(
    path: &Path,
    prefix: &str,
    connector: &File<'_>,
) -> Result<Option<String>, String> {
    let failure = |cause: &dyn std::fmt::Display| {
        format!(
            "cannot read {}: {cause}; give what Kafka Connect returns for GET /connectors/NAME/offsets",
            path.display()
        )
    };
    let text = properties::decode(&std::fs::read(path).map_err(|it| failure(&it))?);
    // A topic's dump has each record's key, which is an array, and then its value.
    let (mut offset, mut is_ours) = (Json::Null, true);
    for json in serde_json::Deserializer::from_str(&text).into_iter::<Json>() {
        let json = json.map_err(|it| failure(&it))?;
        let json = json.get("payload").unwrap_or(&json);
        match json["offsets"].as_array() {
            Some(all) => {
                offset = all
                    .iter()
                    .find(|it| it["partition"]["server"] == prefix)
                    .map_or(offset, |it| it["offset"].clone())
            }
            None if json.is_array() => is_ours = json[1]["server"] == prefix,
            None if is_ours => offset = json.clone(),
            None => {}
        }
    }
    let (Some(file), Some(position)) = (offset["file"].as_str(), offset["pos"].as_u64()) else {
        return Err(failure(&format!(
            "it has no offset for the topic prefix {prefix:?}"
        )));
    };
    let is_set = |key: &str| {
        !matches!(&offset[key], Json::Null | Json::Bool(false)) && offset[key] != "false"
    };
    if is_set("snapshot") && !is_set("snapshot_completed") {
        connector.warn("the offset is from an unfinished snapshot, so it is not used");
        return Ok(None);
    }
    if is_set("incremental_snapshot_collections") {
        connector.warn("an incremental snapshot was running; repeat it with `binrelay snapshot`");
    }
    let is_in_transaction = ["row", "event"]
        .iter()
        .any(|it| offset[it].as_u64() > Some(0));
    if is_in_transaction {
        connector.warn(
            "the offset is within the last transaction that was sent, so that one is sent again",
        );
    }
    let start = match offset["gtids"].as_str().filter(|it| !it.is_empty()) {
        Some(gtids) => gtids.to_owned(),
        None if is_in_transaction => format!("after {file}:{position}"),
        None => format!("{file}:{position}"),
    };
    Ok(Some(
        start
            .parse::<StartPosition>()
            .map_err(|it| failure(&it))?
            .to_string(),
    ))
}
