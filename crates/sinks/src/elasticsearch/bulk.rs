//! Writes a batch with `_bulk`, and uses `_mget` to read the documents that it updates partially.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use cdc::change::format::plain;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};
use ureq::http::Method;

use super::alias;
use super::fields::on_one_line;
use crate::SinkError;
use crate::http::{HttpClient, HttpRequest};
use crate::keyed::batch::{CellValue, Cells, KeyedRow, RowEdit};
use crate::keyed::key::split_routing;
use crate::keyed::store::RefusedRows;
use crate::reporter::Reporter;

/// A request is sent once it reaches this size.
const REQUEST_LEN: usize = 4 << 20;
/// By default, a server closes the connection on a larger request.
const ITEM_LEN_MAX: usize = 100 << 20;
const READ_BATCH_SIZE: usize = 100;
/// The delays before resending items that got HTTP 429. After the last, the driver retries.
const RETRY_DELAYS: [Duration; 6] = {
    let ms = Duration::from_millis;
    [ms(50), ms(100), ms(200), ms(400), ms(800), ms(1600)]
};
const BULK: &str = "/_bulk?filter_path=items.*.status,items.*._index,items.*.error,error";
const VERSION_CONFLICT: &str = "version_conflict_engine_exception";
/// How the [`lines`] of a deletion with a routing start.
const ROUTED_DELETE: &[u8] = br#"{"delete":{"routing""#;

/// A row's index in the batch, and its NDJSON lines.
type BulkItem = (usize, Vec<u8>);

#[derive(Deserialize)]
struct ItemResponse {
    status: u16,
    error: Option<Json>,
    #[serde(rename = "_index")]
    index: Option<String>,
}

/// The outcome of a write. Rows are identified by their index in the batch.
#[derive(Default)]
pub(super) struct BulkResult {
    pub refused: RefusedRows,
    /// The rows written to each concrete index, whose name differs from the requested one for an
    /// alias.
    pub by_index: BTreeMap<String, Vec<usize>>,
    /// The server's message if an index is read-only or forbidden. The remaining items were not
    /// sent.
    forbidden: Option<String>,
}

enum ItemResult {
    /// Has the index that was written.
    Done(Option<String>),
    Forbidden(String),
    Busy(String),
    Refused(String),
    /// A problem with the index or the cluster, which any row would hit.
    Failed(String),
}

pub(super) async fn write(
    http: &mut HttpClient,
    reporter: &Reporter,
    rows: &[KeyedRow],
    version: u64,
) -> Result<BulkResult, SinkError> {
    let (mut written, mut items, mut len) = (BulkResult::default(), Vec::new(), 0);
    let _waiting =
        reporter.waiting_for(format!("{} to accept {} documents", http.url(), rows.len()));
    for (number, chunk) in rows.chunks(READ_BATCH_SIZE).enumerate() {
        // The update API does not support external versions, so partial rows are merged here.
        let partial = chunk
            .iter()
            .filter(|row| matches!(row.edit, RowEdit::Partial(_)));
        let wanted: Vec<_> = partial
            .map(|row| (&*row.destination.name, &*row.key))
            .collect();
        let mut stored = Box::pin(alias::read(http, &wanted)).await?.into_iter();
        for (index, row) in (number * READ_BATCH_SIZE..).zip(chunk) {
            let address = (&*row.destination.name, &*row.key);
            let lines = match row.edit {
                RowEdit::Partial(_) => {
                    let cells = stored.next().unwrap_or_default();
                    if row.must_exist && cells.is_empty() {
                        continue;
                    }
                    lines(
                        address,
                        &RowEdit::Whole(cells).then(row.edit.clone()),
                        version,
                    )
                }
                _ => lines(address, &row.edit, version),
            };
            if lines.len() > ITEM_LEN_MAX {
                written
                    .refused
                    .push((index, "its document is larger than 100 MiB".into()));
                continue;
            }
            len += lines.len();
            items.push((index, lines));
            if len >= REQUEST_LEN {
                send_all(http, std::mem::take(&mut items), &mut written).await?;
                len = 0;
            }
        }
    }
    send_all(http, items, &mut written).await.map(|()| written)
}

/// Returns the server's message if it refuses to delete a document.
pub(super) async fn delete(
    http: &mut HttpClient,
    index: &str,
    ids: &[&[u8]],
    version: u64,
) -> Result<Option<String>, SinkError> {
    let items = ids
        .iter()
        .map(|id| lines((index, id), &RowEdit::Delete, version));
    let mut written = BulkResult::default();
    send(http, items.enumerate().collect(), &mut written).await?;
    Ok(written.forbidden.or(written.refused.pop().map(|it| it.1)))
}

async fn send_all(
    http: &mut HttpClient,
    items: Vec<BulkItem>,
    written: &mut BulkResult,
) -> Result<(), SinkError> {
    send(http, items, written).await?;
    match written.forbidden.take() {
        Some(message) => Err(SinkError::Transient(format!("{}: {message}", http.url()))),
        None => Ok(()),
    }
}

/// Encodes one bulk item. It uses `external_gte`, since a retry has the same version and document.
///
/// A document whose routing changes is deleted and indexed in one batch, perhaps on one shard. The
/// higher version makes it survive in either order.
fn lines((index, key): (&str, &[u8]), edit: &RowEdit, version: u64) -> Vec<u8> {
    let (mut out, (id, routing)) = (Vec::new(), split_routing(key));
    let version = version + u64::from(routing.is_some() && *edit != RowEdit::Delete);
    let action = if *edit == RowEdit::Delete {
        "delete"
    } else {
        "index"
    };
    _ = write!(out, r#"{{"{action}":{{"#);
    if let Some(routing) = routing {
        out.extend_from_slice(br#""routing":"#);
        plain::put_string(&mut out, &String::from_utf8_lossy(routing));
        out.push(b',');
    }
    out.extend_from_slice(br#""_index":"#);
    plain::put_string(&mut out, index);
    out.extend_from_slice(br#","_id":"#);
    plain::put_string(&mut out, &String::from_utf8_lossy(id));
    _ = writeln!(
        out,
        r#","version":{version},"version_type":"external_gte"}}}}"#
    );
    if *edit == RowEdit::Delete {
        return out;
    }
    out.push(b'{');
    for (index, (name, cell_value)) in edit.cells().iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        plain::put_string(&mut out, name);
        out.push(b':');
        out.extend_from_slice(cell_value.json());
    }
    out.extend_from_slice(b"}\n");
    out
}

/// All items have different IDs, so retries may arrive in any order.
async fn send(
    http: &mut HttpClient,
    items: Vec<BulkItem>,
    written: &mut BulkResult,
) -> Result<(), SinkError> {
    let (mut pending, mut delays) = (vec![items], RETRY_DELAYS.iter());
    while let Some(mut items) = pending.pop().filter(|items| !items.is_empty()) {
        let body = items
            .iter()
            .map(|(_, lines)| &lines[..])
            .collect::<Vec<_>>()
            .concat();
        let request = HttpRequest::new(Method::POST, BULK).body("application/x-ndjson", body);
        let response = http.call(request).await?;
        let results = match response.status {
            413 if items.len() > 1 => {
                let later = items.split_off(items.len() / 2);
                pending.extend([later, items]);
                continue;
            }
            413 => vec![ItemResult::Refused(format!(
                "HTTP 413, too large {}",
                response.message()
            ))],
            429 => items
                .iter()
                .map(|_| ItemResult::Busy(response.message()))
                .collect(),
            _ => {
                #[derive(Deserialize)]
                struct BulkResponse {
                    items: Vec<BTreeMap<String, ItemResponse>>,
                }
                let outcomes = response.parse::<BulkResponse>()?.items.into_iter();
                outcomes
                    .flat_map(BTreeMap::into_values)
                    .map(item_result)
                    .collect()
            }
        };
        if results.len() != items.len() {
            return Err(response.invalid_response("it does not have a result for every document"));
        }
        let (mut again, mut busy_message) = (Vec::new(), String::new());
        for (item, item_result) in items.into_iter().zip(results) {
            match item_result {
                ItemResult::Done(None) => {}
                ItemResult::Done(Some(index)) => {
                    written.by_index.entry(index).or_default().push(item.0)
                }
                ItemResult::Forbidden(message) => {
                    written.forbidden = Some(message);
                    return Ok(());
                }
                ItemResult::Refused(message)
                    if item.1.starts_with(ROUTED_DELETE)
                        && message.starts_with(VERSION_CONFLICT) => {}
                ItemResult::Refused(message) => written.refused.push((item.0, message)),
                ItemResult::Failed(message) => {
                    return Err(SinkError::Transient(format!("{}: {message}", http.url())));
                }
                ItemResult::Busy(message) => {
                    again.push(item);
                    busy_message = message;
                }
            }
        }
        if !again.is_empty() {
            let busy = || {
                SinkError::Transient(format!(
                    "{} is too busy (HTTP 429): {busy_message}",
                    http.url()
                ))
            };
            tokio::time::sleep(*delays.next().ok_or_else(busy)?).await;
            pending.push(again);
        }
    }
    Ok(())
}

fn item_result(
    ItemResponse {
        status,
        error,
        index,
    }: ItemResponse,
) -> ItemResult {
    let Some(error) = error else {
        return match status {
            // Deleting a missing document gives 404 without an error.
            200..300 | 404 => ItemResult::Done(index),
            _ => ItemResult::Failed(format!("a document got the status {status}")),
        };
    };
    match status {
        429 => ItemResult::Busy(message(&error)),
        400 | 409 if is_about_document(&error) => ItemResult::Refused(message(&error)),
        403 => ItemResult::Forbidden(message(&error)),
        _ => ItemResult::Failed(message(&error)),
    }
}

/// Items also get a 400 for problems with the index or the cluster. So this accepts only errors
/// that are known to come from a document's content or version.
fn is_about_document(error: &Json) -> bool {
    let reason = error["reason"].as_str().unwrap_or_default().to_lowercase();
    // Drop the user's names, which are in brackets, so that they cannot match.
    let reason = String::from_iter(reason.split(['[', ']']).step_by(2));
    let mentions = |message: &[&str]| message.iter().any(|it| reason.contains(it));
    match error["type"].as_str().unwrap_or_default() {
        // An ingest pipeline failed on the document.
        _ if !error["header"]["processor_type"].is_null() => true,
        // This mapping comes from a template, not from the document.
        _ if mentions(&["failed to parse mapping"]) => false,
        "mapper_parsing_exception"
        | "document_parsing_exception"
        | "mapper_exception"
        | "strict_dynamic_mapping_exception"
        | VERSION_CONFLICT => true,
        "illegal_argument_exception" => mentions(&["mapper", "mapping", "field", "immense term"]),
        _ => false,
    }
}

fn message(error: &Json) -> String {
    let causes = std::iter::successors(Some(error), |it| it.get("caused_by"));
    let cause = |it: &Json| match (it["type"].as_str(), it["reason"].as_str()) {
        (Some(kind), Some(reason)) => format!("{kind}: {reason}"),
        _ => it.to_string(),
    };
    causes
        .take(3)
        .map(cause)
        .collect::<Vec<_>>()
        .join(", from ")
}

/// The result of `_mget` for one document.
pub(super) enum FetchedDocument {
    Found {
        cells: Cells,
        version: u64,
    },
    Missing,
    /// The name is an alias over several indices. Has the server's message.
    Ambiguous(String),
    /// The index is closed, or the account may not read it.
    Denied(String),
}

impl FetchedDocument {
    /// Orders the results from an alias's indices. The highest one is used.
    pub(crate) fn rank(&self) -> Option<u64> {
        match self {
            Self::Missing => None,
            Self::Found { version, .. } => Some(*version),
            Self::Ambiguous(_) | Self::Denied(_) => Some(u64::MAX),
        }
    }
}

/// Gets documents by index and ID, even before a refresh.
pub(super) async fn fetch(
    http: &mut HttpClient,
    wanted: &[(&str, &[u8])],
    with_fields: bool,
) -> Result<Vec<FetchedDocument>, SinkError> {
    #[derive(Deserialize)]
    struct Documents<'a> {
        #[serde(borrow)]
        docs: Vec<Document<'a>>,
    }
    #[derive(Deserialize)]
    struct Document<'a> {
        found: Option<bool>,
        error: Option<Json>,
        #[serde(default, rename = "_version")]
        version: u64,
        /// Kept as raw JSON, so that numbers lose no precision.
        #[serde(borrow, rename = "_source")]
        source: Option<BTreeMap<String, &'a RawValue>>,
    }
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let address = |(index, key): &(&str, &[u8])| {
        let (id, routing) = split_routing(key);
        let mut address =
            json!({ "_index": index, "_id": String::from_utf8_lossy(id), "_source": with_fields });
        routing.inspect(|it| address["routing"] = String::from_utf8_lossy(it).into());
        address
    };
    let body = json!({ "docs": wanted.iter().map(address).collect::<Vec<_>>() });
    let response = (http.call(HttpRequest::new(Method::POST, "/_mget").json(&body))).await?;
    if response.is_denied() {
        return Ok(Vec::from_iter(
            wanted
                .iter()
                .map(|_| FetchedDocument::Denied(response.summary())),
        ));
    }
    let documents = response.parse::<Documents<'_>>()?.docs;
    if documents.len() != wanted.len() {
        return Err(response.invalid_response("it does not have a result for every document"));
    }
    let cell =
        |(name, value): (String, &RawValue)| (name.into(), CellValue::Value(on_one_line(value)));
    let fetched = |(it, (index, _)): (Document<'_>, &(&str, _))| match (it.error, it.source) {
        (Some(error), _) => match error["type"].as_str().unwrap_or_default() {
            "index_not_found_exception" => Ok(FetchedDocument::Missing),
            "illegal_argument_exception" => Ok(FetchedDocument::Ambiguous(message(&error))),
            "security_exception" | "index_closed_exception" => {
                Ok(FetchedDocument::Denied(message(&error)))
            }
            _ => Err(SinkError::Transient(format!(
                "{}: {}",
                http.url(),
                message(&error)
            ))),
        },
        (None, _) if it.found == Some(false) => Ok(FetchedDocument::Missing),
        (None, None) if with_fields => Err(SinkError::Transient(format!(
            "{index} keeps no `_source`, so a partial row image cannot update it; use an index that \
             does, and set binlog_row_image=FULL on the source"
        ))),
        (None, source) => Ok(FetchedDocument::Found {
            cells: source.into_iter().flatten().map(cell).collect(),
            version: it.version,
        }),
    };
    documents.into_iter().zip(wanted).map(fetched).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_errors_about_a_document_refuse_its_row() {
        let refuses = |kind, reason| is_about_document(&json!({ "type": kind, "reason": reason }));
        let illegal = "illegal_argument_exception";
        for (kind, reason) in [
            ("mapper_parsing_exception", "failed to parse field [b]"),
            ("document_parsing_exception", "[1:9] failed to parse"),
            ("strict_dynamic_mapping_exception", "mapping set to strict"),
            ("version_conflict_engine_exception", "[1]: version conflict"),
            (illegal, "Document contains at least one immense term"),
            (illegal, "mapper [j.a] cannot be changed from type [long]"),
            (illegal, "Limit of total fields [1000] has been exceeded"),
        ] {
            assert!(refuses(kind, reason), "{reason}");
        }
        for (kind, reason) in [
            (illegal, "no write index is defined for alias [field_notes]"),
            (illegal, "pipeline with id [mapper] does not exist"),
            (
                illegal,
                "only write ops with an op_type of create are allowed",
            ),
            (
                "validation_exception",
                "this action would add [2] total shards",
            ),
            ("mapper_parsing_exception", "Failed to parse mapping [_doc]"),
            (
                "routing_missing_exception",
                "routing is required for [t]/[1]",
            ),
            ("index_closed_exception", "closed"),
        ] {
            assert!(!refuses(kind, reason), "{reason}");
        }
    }
}
