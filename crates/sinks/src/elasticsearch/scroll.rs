//! Lists the documents of an index.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use ureq::http::Method;

use super::bulk;
use super::fields::on_one_line;
use crate::SinkError;
use crate::http::{HttpClient, HttpRequest, escape_segment};
use crate::keyed::batch::CellValue;
use crate::keyed::key::with_routing;
use crate::keyed::store::{ScanPosition, StoredRow};

const ID_PAGE_SIZE: usize = 5000;
const DOCUMENT_PAGE_SIZE: usize = 1000;
const SCROLL_TIME: &str = "5m";

#[derive(Deserialize)]
struct Page {
    _scroll_id: Option<String>,
    _shards: Shards,
    hits: Hits,
}

#[derive(Deserialize)]
struct Shards {
    total: u64,
    successful: u64,
}

#[derive(Deserialize)]
struct Hits {
    hits: Vec<Hit>,
}

#[derive(Deserialize)]
struct Hit {
    _index: String,
    _id: String,
    _routing: Option<String>,
    _version: u64,
    _source: Option<BTreeMap<String, Box<RawValue>>>,
}

impl Hit {
    fn key(&self) -> Vec<u8> {
        with_routing(
            self._id.clone().into(),
            self._routing.as_deref().map(str::as_bytes),
        )
    }
}

/// Empty at the end. The inner error is the server's refusal. The index must be refreshed.
async fn next_page(
    http: &mut HttpClient,
    (index, with_fields): (&str, bool),
    position: &mut ScanPosition,
) -> Result<Result<Vec<Hit>, String>, SinkError> {
    let scroll = |method| HttpRequest::new(method, "/_search/scroll");
    let request = match &position.0 {
        Some(id) => scroll(Method::POST)
            .json(&json!({ "scroll": SCROLL_TIME, "scroll_id": String::from_utf8_lossy(id) })),
        None => {
            let path = format!("/{}/_search?scroll={SCROLL_TIME}", escape_segment(index));
            let size = if with_fields {
                DOCUMENT_PAGE_SIZE
            } else {
                ID_PAGE_SIZE
            };
            let query =
                json!({ "size": size, "_source": with_fields, "version": true, "sort": ["_doc"] });
            HttpRequest::new(Method::POST, path).json(&query)
        }
    };
    let response = http.call(request).await?;
    if response.status == 403 {
        return Ok(Err(response.message()));
    }
    let page: Page = response.parse()?;
    if page._shards.successful < page._shards.total {
        return Err(SinkError::Transient(format!(
            "some shards of {index} do not answer"
        )));
    }
    if page.hits.hits.is_empty() {
        // The scroll ends by itself if this fails.
        _ = http
            .call(scroll(Method::DELETE).json(&json!({ "scroll_id": page._scroll_id })))
            .await;
    }
    position.0 = Some(page._scroll_id.unwrap_or_default().into());
    Ok(Ok(page.hits.hits))
}

/// The next documents with their fields. Empty at the end.
pub(super) async fn documents(
    http: &mut HttpClient,
    index: &str,
    position: &mut ScanPosition,
) -> Result<Vec<StoredRow>, SinkError> {
    let hits = next_page(http, (index, true), position)
        .await?
        .map_err(|message| {
            SinkError::Blocked(format!(
                "cannot list {index}: {message}; let the account read it"
            ))
        })?;
    let cell = |(name, value): (String, Box<RawValue>)| {
        (name.into(), CellValue::Value(on_one_line(&value)))
    };
    let row = |hit: Hit| StoredRow {
        key: hit.key(),
        cells: hit._source.into_iter().flatten().map(cell).collect(),
        version: hit._version,
    };
    Ok(hits.into_iter().map(row).collect())
}

/// No query can select by version, so it lists every document. Returns the server's message if some
/// may remain.
pub(super) async fn delete_older(
    http: &mut HttpClient,
    index: &str,
    below: u64,
    version: u64,
) -> Result<Option<String>, SinkError> {
    let mut position = ScanPosition::default();
    loop {
        let mut page = match next_page(http, (index, false), &mut position).await? {
            Ok(page) if !page.is_empty() => page,
            last => return Ok(last.err()),
        };
        page.retain(|it| it._version < below);
        for hits in page.chunk_by(|a, b| a._index == b._index) {
            let keys = Vec::from_iter(hits.iter().map(Hit::key));
            let ids = Vec::from_iter(keys.iter().map(Vec::as_slice));
            if let Some(message) = bulk::delete(http, &hits[0]._index, &ids, version).await? {
                return Ok(Some(message));
            }
        }
    }
}
