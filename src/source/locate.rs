//! Finds the source's file with which a new log begins.

use std::pin::Pin;
use std::sync::Arc;

use cdc::change::{Checkpoint, file_id};
use cdc::url::ServerUrl;

use super::follow::FileHead;
use super::{IngestError, SharedSchemas, SourceSettings};
use crate::client::Connection;
use crate::feed::StartPosition;

/// Sets the time limit for reading a file's head.
const HEARTBEAT: std::time::Duration = std::time::Duration::from_secs(3);

/// Reads the positions that the targets of a source's sinks hold, each with its subscription's
/// name.
pub(crate) type SinkCheckpoints =
    Arc<dyn Fn() -> Pin<Box<dyn Future<Output = Vec<(String, Checkpoint)>>>> + Send + Sync>;

/// What a cluster has for a relay that begins a log.
#[derive(Default)]
pub(crate) struct ClusterStart {
    /// The positions that the log must have, each with its subscription's name.
    pub checkpoints: Vec<(String, Checkpoint)>,
    pub schemas: Option<SharedSchemas>,
}

pub(crate) type ReadClusterStart =
    Arc<dyn Fn() -> Pin<Box<dyn Future<Output = ClusterStart>>> + Send + Sync>;

/// The file that contains `start`.
pub(super) async fn first_file(
    connection: &mut Connection,
    settings: &SourceSettings,
) -> Result<String, IngestError> {
    if settings.start == StartPosition::Latest {
        return Ok(connection.binlog_end().await?.file);
    }
    let files = connection.binlog_files().await?;
    let (Some((oldest, _)), Some((newest, newest_len))) = (files.first(), files.last()) else {
        return Err(IngestError::Start(
            "the source lists no binlog files".into(),
        ));
    };
    match &settings.start {
        StartPosition::Latest | StartPosition::Earliest => Ok(oldest.clone()),
        StartPosition::Position { file, offset } | StartPosition::AfterEvent { file, offset } => {
            if files
                .iter()
                .any(|(name, len)| name == file && offset <= len)
            {
                return Ok(file.clone());
            }
            Err(IngestError::Start(format!(
                "the source has no {file}:{offset}, only {oldest}:4 to {newest}:{newest_len}"
            )))
        }
        StartPosition::After(held) => {
            let found =
                last_file(&settings.url, &files, |head| held.contains_all(&head.gtids)).await?;
            found.ok_or_else(|| {
                IngestError::Start(format!(
                    "the source has purged transactions that follow that GTID set; its oldest \
                     file is {oldest}"
                ))
            })
        }
        StartPosition::Time(time) => {
            // A file begun in that very second may follow transactions of the same second.
            let begun_before = |head: &FileHead| i64::from(head.format.event().timestamp()) < *time;
            Ok(last_file(&settings.url, &files, begun_before)
                .await?
                .unwrap_or_else(|| {
                    let name = &settings.name;
                    tracing::warn!(
                        "source {name}: `start` is before its oldest file, {oldest}, so the log \
                         begins there, and any changes between `start` and that file are missing"
                    );
                    oldest.clone()
                }))
        }
    }
}

/// `first`, or an earlier file that holds one of `checkpoints`.
pub(super) async fn oldest_needed_file(
    connection: &mut Connection,
    settings: &SourceSettings,
    mut first: String,
    checkpoints: Vec<(String, Checkpoint)>,
) -> Result<String, IngestError> {
    if checkpoints.is_empty() {
        return Ok(first);
    }
    let (source, url) = (&settings.name, &settings.url);
    let (files, executed) = (
        connection.binlog_files().await?,
        connection.executed_gtids().await?,
    );
    let index_of = |name: &str| files.iter().position(|(it, _)| it == name);
    for (subscription, checkpoint) in checkpoints {
        let (name, gtids) = (&checkpoint.file, &checkpoint.gtids);
        let mut found = None;
        if index_of(name).is_some()
            && file_id(&read_head(url, name).await?.format) == checkpoint.file_id
        {
            found = Some(name.clone());
        } else if !gtids.is_empty() && executed.contains_all(gtids) {
            found = last_file(url, &files, |head| gtids.contains_all(&head.gtids)).await?;
        }
        match found {
            Some(file) if index_of(&file) < index_of(&first) => {
                tracing::info!(
                    "source {source}: the new log reaches back to {file}, since subscription \
                     {subscription} is at {checkpoint}"
                );
                first = file;
            }
            Some(_) => {}
            None => tracing::error!(
                "source {source}: subscription {subscription} is at {checkpoint}, and the \
                 source no longer has the changes that follow; copy the source's rows to its \
                 consumer again, and choose where to resume with `binrelay seek`"
            ),
        }
    }
    Ok(first)
}

async fn read_head(url: &ServerUrl, name: &str) -> Result<FileHead, IngestError> {
    let connection = Connection::open(url).await?;
    let mut stream = connection.dump(0, (name, 4), HEARTBEAT).await?;
    FileHead::read(&mut stream, name.to_owned()).await
}

/// The last of `files` whose head is `early_enough`, by bisection.
pub(super) async fn last_file(
    url: &ServerUrl,
    mut files: &[(String, u64)],
    early_enough: impl Fn(&FileHead) -> bool,
) -> Result<Option<String>, IngestError> {
    let mut found = None;
    while let (before, [(name, _), after @ ..]) = files.split_at(files.len() / 2) {
        if early_enough(&read_head(url, name).await?) {
            (found, files) = (Some(name.clone()), after);
        } else {
            files = before;
        }
    }
    Ok(found)
}
