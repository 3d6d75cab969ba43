//! A client for HBase's REST gateway.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use cdc::change::format::plain;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use ureq::http::Method;

use crate::SinkError;
use crate::http::{HttpClient, HttpRequest, HttpResponse, HttpSettings, escape_segment};
use crate::keyed::batch::{CellValue, Cells, KeyedRow};
use crate::keyed::store::{Destination, RefusedRows, StoredRow};

const ROWS_PER_PUT: usize = 2000;
const COLUMNS_PER_DELETE: usize = 16;
const CELLS_PER_SCAN: usize = 1000;
/// After a table's name, these path segments do not mean a row. Deleting `schema` drops the table.
const RESERVED_PATHS: [&str; 6] = ["exists", "regions", "scanner", "schema", ".", ".."];

#[derive(Deserialize)]
struct CellSet {
    #[serde(rename = "Row")]
    rows: Vec<RowModel>,
}

#[derive(Deserialize)]
struct RowModel {
    key: String,
    #[serde(rename = "Cell")]
    cells: Vec<CellModel>,
}

#[derive(Deserialize)]
struct CellModel {
    column: String,
    #[serde(rename = "$", default)]
    value: String,
    #[serde(default)]
    timestamp: u64,
}

/// Whether a table has rows in the given families.
#[derive(PartialEq, Eq)]
pub(super) enum TableContent {
    Empty,
    Rows,
    /// Has the reason.
    Unknown(String),
}

/// Makes table and row requests to the REST gateway.
pub(super) struct Gateway {
    pub http: HttpClient,
}

impl Gateway {
    pub(super) fn new(settings: HttpSettings) -> Self {
        Self {
            http: HttpClient::new(settings),
        }
    }

    pub(super) fn url(&self) -> &str {
        self.http.url()
    }

    pub(super) fn close(&mut self) {
        self.http.close();
    }

    pub(super) async fn ping(&mut self) -> Result<(), SinkError> {
        let response = self.http.call(HttpRequest::get("/version/cluster")).await?;
        // Some versions respond with a bare version number instead of JSON.
        match response.is_success() && response.body.first().is_some_and(u8::is_ascii_digit) {
            true => Ok(()),
            false => response.parse::<serde_json::Value>().map(drop),
        }
    }

    /// Fails with `Blocked` if the table or a family is missing.
    pub(super) async fn check(&mut self, to: &Destination) -> Result<(), SinkError> {
        #[derive(Deserialize)]
        struct Schema {
            #[serde(rename = "ColumnSchema")]
            families: Vec<Family>,
        }
        #[derive(Deserialize)]
        struct Family {
            name: String,
        }
        let (table, wanted) = (&to.name, &to.families);
        let response = (self.http.call(HttpRequest::get(path(table, "schema")))).await?;
        if response.status == 404 {
            let families = wanted.join("', '");
            return Err(SinkError::Blocked(format!(
                "HBase has no table {table}; run create '{table}', '{families}' in its shell"
            )));
        }
        let known = response.parse::<Schema>()?.families;
        match (wanted.iter()).find(|name| !known.iter().any(|it| it.name == **name)) {
            Some(family) => Err(SinkError::Blocked(format!(
                "the HBase table {table} has no column family {family}; add it, or set `family`"
            ))),
            None => Ok(()),
        }
    }

    /// One bad row fails a whole request, so a refused request is bisected to find the row.
    pub(super) async fn put(
        &mut self,
        table: &str,
        rows: &[(usize, &KeyedRow)],
        timestamp: u64,
        refused: &mut RefusedRows,
    ) -> Result<(), SinkError> {
        let mut pending: Vec<_> = rows.chunks(ROWS_PER_PUT).collect();
        while let Some(rows) = pending.pop() {
            // The keys in the body override the placeholder in the path.
            let request = HttpRequest::new(Method::PUT, path(table, "rows"));
            let request = request.body("application/json", cell_set(rows, timestamp));
            match (refusal(self.http.call(request).await?)?, rows) {
                (None, _) => {}
                (Some(message), [(index, _)]) => refused.push((*index, message)),
                (Some(_), _) => pending.extend(rows.chunks(rows.len().div_ceil(2))),
            }
        }
        Ok(())
    }

    /// Each of `columns` is a family or `family:qualifier`. Returns the gateway's message if it
    /// refuses.
    pub(super) async fn delete(
        &mut self,
        from: &Destination,
        key: &[u8],
        columns: &[&str],
        timestamp: u64,
    ) -> Result<Option<String>, SinkError> {
        for columns in columns.chunks(COLUMNS_PER_DELETE) {
            let is_plain = is_plain_row(key, columns);
            let rest = format!("/{timestamp}");
            let request = row_request(Method::DELETE, &from.name, key, columns, &rest, is_plain);
            let response = self.http.call(request).await?;
            // An older gateway treats the base64 columns as unknown families and deletes nothing.
            // So a success proves that the key was decoded.
            if !is_plain
                && (response.status == 404 || response.message().contains("NoSuchColumnFamily"))
            {
                self.check(from).await?;
                return Err(SinkError::Transient(format!(
                    "{} cannot address a row of {} whose key or column is not plain text; use a \
                     gateway that supports `Encoding: base64`, such as that of HBase 2.6",
                    self.http.url(),
                    from.name
                )));
            }
            if let Some(message) = refusal(response)? {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }

    pub(super) async fn read(
        &mut self,
        from: &Destination,
        key: &[u8],
    ) -> Result<StoredRow, SinkError> {
        let families: Vec<_> = from.families.iter().map(|it| &**it).collect();
        let is_plain = is_plain_row(key, &families);
        let row = |cells, version| StoredRow {
            key: key.to_vec(),
            cells,
            version,
        };
        let request = row_request(Method::GET, &from.name, key, &families, "", is_plain);
        let response = self.http.call(request).await?;
        if response.status != 404 {
            let rows = response.parse::<CellSet>()?.rows;
            let version = rows
                .iter()
                .flat_map(|it| &it.cells)
                .map(|it| it.timestamp)
                .max();
            return Ok(row(cells(&response)?, version.unwrap_or(0)));
        }
        // An older gateway finds no row by a base64 key. Detect it with a deletion that covers no
        // cell.
        if !is_plain {
            Box::pin(self.delete(from, key, &families, 1)).await?;
        }
        Ok(row(Cells::new(), 0))
    }

    /// A failed scanner looks the same as an empty one, so emptiness is confirmed with a stateless
    /// scan, which reports its failures.
    pub(super) async fn content(&mut self, table: &Destination) -> Result<TableContent, SinkError> {
        #[derive(Deserialize)]
        struct Found {
            #[serde(rename = "Row")]
            rows: Vec<IgnoredAny>,
        }
        if !self.keys(table, b"").await?.is_empty() {
            return Ok(TableContent::Rows);
        }
        let schema = HttpRequest::get(path(&table.name, "schema"));
        if self.http.call(schema).await?.status == 404 {
            return Ok(TableContent::Empty);
        }
        let mut query = format!("*?limit=1&filter={}", escape_segment("KeyOnlyFilter()"));
        query.extend((table.families.iter()).map(|it| format!("&column={}", escape_segment(it))));
        let response = (self.http.call(HttpRequest::get(path(&table.name, &query)))).await?;
        if response.is_denied() || matches!(response.status, 400 | 404) {
            let cause = format!("the gateway responds to a scan with {}", response.summary());
            return Ok(TableContent::Unknown(cause));
        }
        Ok(match response.parse::<Found>()?.rows.is_empty() {
            true => TableContent::Empty,
            false => TableContent::Rows,
        })
    }

    /// The first few keys from `start` on. Empty if the table does not exist or the scan failed.
    pub(super) async fn keys(
        &mut self,
        table: &Destination,
        start: &[u8],
    ) -> Result<Vec<Vec<u8>>, SinkError> {
        let families: Vec<_> = table
            .families
            .iter()
            .map(|it| STANDARD.encode(it))
            .collect();
        let scanner = json!({
            "batch": CELLS_PER_SCAN,
            "column": families,
            "startRow": STANDARD.encode(start),
            "filter": r#"{"type":"KeyOnlyFilter"}"#,
        });
        let request = HttpRequest::new(Method::POST, path(&table.name, "scanner")).json(&scanner);
        let response = self.http.call(request).await?;
        if response.status == 404 {
            return Ok(Vec::new());
        }
        let response = response.success()?;
        // Use only the ID, since the gateway may not know its public address.
        let id = (response.location.as_ref()).and_then(|it| it.rsplit('/').next());
        let id = id.ok_or_else(|| response.invalid_response("it names no scanner"))?;
        let scanner = path(&table.name, &format!("scanner/{}", escape_segment(id)));
        let response = self.http.call(HttpRequest::get(&scanner)).await?;
        self.http
            .call(HttpRequest::new(Method::DELETE, scanner))
            .await?;
        // The gateway finds that a table is missing only when its scanner is first read.
        if matches!(response.status, 204 | 404) {
            return Ok(Vec::new());
        }
        let rows = response.parse::<CellSet>()?.rows;
        let keys: Result<_, _> = rows.iter().map(|row| STANDARD.decode(&row.key)).collect();
        keys.map_err(|_| response.invalid_response("a key is not in base64"))
    }
}

/// Parses the cells of a response with one row.
pub(super) fn cells(response: &HttpResponse) -> Result<Cells, SinkError> {
    let rows = response.parse::<CellSet>()?.rows;
    let cell = |cell: &CellModel| {
        let name = String::from_utf8(STANDARD.decode(&cell.column).ok()?).ok()?;
        Some((
            name.into(),
            CellValue::Value(STANDARD.decode(&cell.value).ok()?),
        ))
    };
    let cells: Option<_> = rows.iter().flat_map(|row| &row.cells).map(cell).collect();
    cells.ok_or_else(|| {
        response.invalid_response("a cell is not in base64, or its name is not UTF-8")
    })
}

pub(super) fn path(table: &str, rest: &str) -> String {
    let name: Vec<_> = table.split(':').map(escape_segment).collect();
    format!("/{}/{rest}", name.join(":"))
}

/// Whether the text survives unchanged in a path through the gateway and its web server.
fn is_plain(text: &str) -> bool {
    !text.contains(|it: char| it.is_control() || r"/\%*;".contains(it))
}

fn is_plain_key(key: &[u8]) -> bool {
    str::from_utf8(key).is_ok_and(|key| {
        is_plain(key) && !RESERVED_PATHS.contains(&key) && !key.starts_with("multiget")
    })
}

fn is_plain_row(key: &[u8], columns: &[&str]) -> bool {
    is_plain_key(key) && columns.iter().all(|it| is_plain(it))
}

fn row_request(
    method: Method,
    table: &str,
    key: &[u8],
    columns: &[&str],
    rest: &str,
    is_plain: bool,
) -> HttpRequest {
    // Padded base64 never equals one of `RESERVED_PATHS`.
    let encode = |bytes: &[u8]| match is_plain {
        true => escape_segment(bytes),
        false => escape_segment(URL_SAFE.encode(bytes)),
    };
    let columns: Vec<_> = columns.iter().map(|it| encode(it.as_bytes())).collect();
    let row = format!("{}/{}{rest}", encode(key), columns.join(","));
    let request = HttpRequest::new(method, path(table, &row));
    match is_plain {
        true => request,
        false => request.header("Encoding", "base64"),
    }
}

/// Returns the gateway's message if the rows are at fault. Other failures are errors.
fn refusal(response: HttpResponse) -> Result<Option<String>, SinkError> {
    let message = response.message();
    let is_about_rows = match response.status {
        // The gateway reports any unchecked exception of its client as 400.
        400 => message.contains("IllegalArgumentException"),
        413 | 414 | 431 => true,
        503 => message.contains("exceeds limit of"),
        _ => false,
    };
    match is_about_rows {
        true => Ok(Some(format!("HTTP {}: {message}", response.status))),
        false => response.success().map(|_| None),
    }
}

fn cell_set(rows: &[(usize, &KeyedRow)], timestamp: u64) -> Vec<u8> {
    let mut out = br#"{"Row":["#.to_vec();
    for (_, row) in rows {
        out.extend_from_slice(br#"{"key":""#);
        plain::put_base64(&mut out, &row.key);
        out.extend_from_slice(br#"","Cell":["#);
        for (name, cell_value) in row.edit.cells() {
            if let CellValue::Value(value) = cell_value {
                out.extend_from_slice(br#"{"column":""#);
                plain::put_base64(&mut out, name.as_bytes());
                _ = write!(out, r#"","timestamp":{timestamp},"$":""#);
                plain::put_base64(&mut out, value);
                out.extend_from_slice(br#""},"#);
            }
        }
        out.pop_if(|last| *last == b',');
        out.extend_from_slice(b"]},");
    }
    out.pop_if(|last| *last == b',');
    out.extend_from_slice(b"]}");
    out
}
