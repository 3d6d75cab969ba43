//! Finds the source's file that contains `start`.

use super::follow::FileHead;
use super::{IngestError, SourceSettings};
use crate::client::Connection;
use crate::client::url::ServerUrl;
use crate::feed::Start;

/// Sets the time limit for reading a file's head.
const HEARTBEAT: std::time::Duration = std::time::Duration::from_secs(3);

pub async fn first_file(
    connection: &mut Connection,
    settings: &SourceSettings,
) -> Result<String, IngestError> {
    if settings.start == Start::Latest {
        return Ok(connection.binlog_end().await?.file);
    }
    let files = connection.binlog_files().await?;
    let (Some((oldest, _)), Some((newest, newest_len))) = (files.first(), files.last()) else {
        return Err(IngestError::Start(
            "the source lists no binlog files".into(),
        ));
    };
    match &settings.start {
        Start::Latest | Start::Earliest => Ok(oldest.clone()),
        Start::Position { file, offset } | Start::AfterEvent { file, offset } => {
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
        Start::After(held) => {
            let found =
                last_file(&settings.url, &files, |head| held.contains_all(&head.gtids)).await?;
            found.ok_or_else(|| {
                IngestError::Start(format!(
                    "the source has purged transactions that follow that GTID set; its oldest \
                     file is {oldest}"
                ))
            })
        }
        Start::Time(time) => {
            // A file begun in that very second may follow transactions of the same second.
            let begun_before = |head: &FileHead| i64::from(head.format.event().timestamp()) < *time;
            Ok(last_file(&settings.url, &files, begun_before)
                .await?
                .unwrap_or_else(|| {
                    let name = &settings.name;
                    tracing::warn!("source {name}: `start` is before its oldest file, {oldest}");
                    oldest.clone()
                }))
        }
    }
}

/// The last of `files` whose head is `early_enough`, by bisection.
pub async fn last_file(
    url: &ServerUrl,
    mut files: &[(String, u64)],
    early_enough: impl Fn(&FileHead) -> bool,
) -> Result<Option<String>, IngestError> {
    let mut found = None;
    while let (before, [(name, _), after @ ..]) = files.split_at(files.len() / 2) {
        let connection = Connection::open(url).await?;
        let mut stream = connection.dump(0, (name, 4), HEARTBEAT).await?;
        if early_enough(&FileHead::read(&mut stream, name.clone()).await?) {
            (found, files) = (Some(name.clone()), after);
        } else {
            files = before;
        }
    }
    Ok(found)
}
