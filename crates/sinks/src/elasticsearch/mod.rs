//! The sink for Elasticsearch and OpenSearch, which uses the bulk API.

mod alias;
mod bulk;
mod check;
mod fields;
mod position;
mod scroll;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use binlog::table::TableName;
use binlog::value::Value;
use cdc::change::Checkpoint;
use cdc::change::format::plain;
use cdc::change::layout::TableLayout;
use cdc::schema::table::DataType;
use jiff::tz::TimeZone;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};
use ureq::http::Method;

pub(super) use self::check::check;
use self::fields::FieldEncoding;
use super::SinkError;
use super::database::mapping::{MappedColumn, Mapping, MappingPlan};
use super::http::{HttpClient, HttpRequest, HttpSettings, escape_segment};
use super::keyed::batch::{CellValue, Cells, KeyedRow};
use super::keyed::position::{PositionKey, PositionLookup};
use super::keyed::store::{
    Destination, EncodeError, KeyPart, KeyedStore, RefusedRows, ScanPosition, StoredRow, WritePlan,
};
use super::keyed::{KeyedSettings, key};
use super::reporter::Reporter;

const ID_LEN_MAX: usize = 512;
const INDEX_LEN_MAX: usize = 255;
/// Small enough that one request finishes within its timeout.
const DELETE_BATCH_SIZE: usize = 10_000;

/// The settings of an Elasticsearch or OpenSearch sink.
#[derive(Debug, Clone)]
pub struct ElasticsearchSettings {
    pub http: HttpSettings,
    /// Whether the sink creates indices and declares missing fields.
    pub adds_fields: bool,
    pub keyed: KeyedSettings<IndexOptions>,
}

/// The mapping keys that are specific to Elasticsearch.
#[derive(Debug, Clone, Default)]
pub struct IndexOptions {
    /// Text columns that hold JSON.
    pub json_columns: Vec<String>,
    /// The columns that choose a document's shard. Empty for its id.
    pub routing: Vec<String>,
    pub relation: Option<Relation>,
}

/// What a mapping's documents are in a `join` field.
#[derive(Debug, Clone)]
pub struct Relation {
    pub field: String,
    pub name: String,
    /// The columns that hold the parent's key. Empty if there is no parent.
    pub parent: Vec<String>,
}

impl Relation {
    /// The sink cannot declare the field, since it does not know which relation is whose parent.
    fn check<'m>(
        &self,
        index: &str,
        mut mappings: impl Iterator<Item = &'m Json>,
    ) -> Result<(), String> {
        match mappings.any(|it| fields::declared(it, &self.field)["type"] == "join") {
            true => Ok(()),
            false => Err(format!(
                "{index} has no field `{}` of the type join; create the index with one that has the relation {:?}",
                self.field, self.name
            )),
        }
    }
}

/// The [`KeyedStore`] for an Elasticsearch or OpenSearch cluster.
pub(super) struct Elasticsearch {
    http: HttpClient,
    adds_fields: bool,
    time_zone: TimeZone,
    reporter: Rc<Reporter>,
    /// The tables that this connection has written to each index or alias.
    sources: BTreeMap<String, BTreeSet<TableName>>,
    /// The last write index of each alias whose indices the account cannot list.
    write_indices: BTreeMap<String, String>,
    /// The aliases over several indices that have been warned about.
    warned_aliases: BTreeSet<String>,
    has_position_index: bool,
}

impl Elasticsearch {
    pub(crate) fn new(
        settings: &ElasticsearchSettings,
        time_zone: TimeZone,
        reporter: Rc<Reporter>,
    ) -> Self {
        Self {
            http: HttpClient::new(settings.http.clone()),
            adds_fields: settings.adds_fields,
            time_zone,
            reporter,
            sources: BTreeMap::new(),
            write_indices: BTreeMap::new(),
            warned_aliases: BTreeSet::new(),
            has_position_index: false,
        }
    }

    /// Adds fields to a mapping. Returns the server's message if it rejects them.
    async fn declare(
        &mut self,
        index: &str,
        fields: &Map<String, Json>,
    ) -> Result<Option<String>, SinkError> {
        let request = HttpRequest::new(Method::PUT, format!("/{index}/_mapping"));
        let request = request.json(&json!({ "properties": fields }));
        match self.http.call(request).await? {
            response if response.status == 400 => Ok(Some(response.message())),
            response => response.success().map(|_| None),
        }
    }

    /// After `ids` were written to `index` through `alias`, deletes them from the alias's other
    /// indices. The alias is looked up each time, since it can gain an index at any moment.
    async fn delete_older_copies(
        &mut self,
        alias: &str,
        index: &str,
        ids: &[&[u8]],
        version: u64,
    ) -> Result<(), SinkError> {
        let Some(indices) = alias::indices(&mut self.http, alias).await? else {
            let first = (self.write_indices.entry(alias.into())).or_insert_with(|| index.into());
            let first = std::mem::replace(first, index.into());
            return match first == index {
                true => Ok(()),
                false => {
                    self.mark_stale_copies(alias, &first, "the account cannot list the indices")
                }
            };
        };
        if indices.len() > 1 && self.warned_aliases.insert(alias.into()) {
            self.reporter.warn(&format!(
                "the alias {alias} has {} indices; a row that changes is written to {index} and \
                 deleted from the others",
                indices.len()
            ));
        }
        for other in indices.iter().filter(|it| *it != index) {
            if let Some(message) = alias::delete_copies(&mut self.http, other, ids, version).await?
            {
                self.mark_stale_copies(alias, other, &message)?;
            }
        }
        Ok(())
    }

    fn mark_stale_copies(&self, alias: &str, index: &str, why: &str) -> Result<(), SinkError> {
        let cause = format!(
            "older documents of rows that changed may stay in {index}, behind the alias {alias}: \
             {why}; let the account read and write every index of the alias, or point it at one, \
             and run `binrelay snapshot`"
        );
        let mut tables = self.sources.get(alias).into_iter().flatten();
        tables.try_for_each(|table| self.reporter.drifted(table, &cause))
    }

    /// Makes all writes visible to queries. Returns false if the index does not exist.
    async fn refresh(&mut self, index: &str) -> Result<bool, SinkError> {
        let request = HttpRequest::new(Method::POST, format!("/{index}/_refresh"));
        let response = self
            .http
            .call(request.body("application/json", Vec::new()))
            .await?;
        if response.status == 404 {
            return Ok(false);
        }
        match response.parse::<Json>()?["_shards"]["failed"].as_u64() {
            Some(0) => Ok(true),
            _ => Err(response.to_error()),
        }
    }
}

/// The mapping of the index, or of each index behind an alias. `None` if there is none.
async fn mappings(
    http: &mut HttpClient,
    index: &str,
) -> Result<Option<BTreeMap<String, Json>>, SinkError> {
    let response = (http.call(HttpRequest::get(format!("/{index}/_mapping")))).await?;
    if response.status == 404 {
        return Ok(None);
    }
    let by_index: BTreeMap<String, Json> = response.parse()?;
    let mappings = (by_index.into_iter()).map(|(name, it)| (name, it["mappings"].clone()));
    Ok(Some(mappings.collect()))
}

pub(super) async fn read_checkpoint(
    settings: &ElasticsearchSettings,
    subscription: &str,
) -> Result<Option<Checkpoint>, SinkError> {
    let mut store = Elasticsearch::new(
        settings,
        TimeZone::UTC,
        Rc::new(Reporter::detached(subscription)),
    );
    let key = PositionKey::new(&settings.keyed, subscription);
    key.read_checkpoint(&mut store, &settings.http).await
}

/// The server's product and version.
async fn server_version(http: &mut HttpClient) -> Result<String, SinkError> {
    #[derive(Deserialize)]
    struct RootResponse {
        version: Version,
    }
    #[derive(Deserialize)]
    struct Version {
        number: String,
        distribution: Option<String>,
    }
    let response = http.call(HttpRequest::get("/")).await?;
    // An account that may write does not always have the `monitor` privilege.
    if response.status == 403 {
        return Ok("a server that hides its version from this account".into());
    }
    let Version {
        number,
        distribution,
    } = response.parse::<RootResponse>()?.version;
    let major = number
        .split('.')
        .next()
        .and_then(|it| it.parse::<u32>().ok());
    match distribution {
        Some(_) => Ok(format!("OpenSearch {number:.20}")),
        None if major >= Some(7) => Ok(format!("Elasticsearch {number:.20}")),
        None => Err(SinkError::Blocked(format!(
            "{} is Elasticsearch {number:.20}, and the sink needs version 7 or later",
            http.url()
        ))),
    }
}

pub fn check_index_name(name: &str) -> Result<(), String> {
    let is_valid = (1..=INDEX_LEN_MAX).contains(&name.len())
        && !name.starts_with(['_', '-', '+', '.'])
        && !name.contains(|it: char| r#"\/*?"<>|, #:"#.contains(it) || it.is_control());
    is_valid.then_some(()).ok_or_else(|| {
        format!(
            "{name:?} cannot be an index's name; give a `target` without spaces or any of \
             \\/*?\"<>|,#: that starts with a letter or a digit"
        )
    })
}

impl KeyedStore for Elasticsearch {
    type Options = IndexOptions;
    type Encoding = FieldEncoding;
    const HAS_EPOCH_IN_VERSION: bool = true;
    const POSITIONS_SETTING: &str = "position_index";

    fn destination(
        mapping: &Mapping<IndexOptions>,
        table: &TableName,
    ) -> Result<Destination, String> {
        let name = mapping.target_of(table);
        let (name, families) = (name.to_lowercase(), Vec::new());
        check_index_name(&name).map(|()| Destination { name, families })
    }

    fn column(
        plan: &MappingPlan<IndexOptions>,
        layout: &TableLayout,
        column: &MappedColumn,
    ) -> (String, FieldEncoding) {
        (column.name.clone(), FieldEncoding::of(plan, layout, column))
    }

    fn key(
        _: &MappingPlan<IndexOptions>,
        _: &TableLayout,
        parts: &[KeyPart<'_>],
    ) -> Result<Vec<u8>, EncodeError> {
        let text = |part: &KeyPart<'_>| {
            let text = key::text(part)?;
            let mut hex = Vec::new();
            Ok(match part.value {
                Value::Bytes(..) => {
                    plain::put_hex(&mut hex, &text);
                    hex
                }
                _ => text,
            })
        };
        key::joined(
            parts.iter().map(text).collect::<Result<_, EncodeError>>()?,
            ID_LEN_MAX,
        )
    }

    fn routing_and_parent(mapping: &Mapping<IndexOptions>) -> [&[String]; 2] {
        let IndexOptions {
            routing, relation, ..
        } = &mapping.options;
        let parent = relation.as_ref().map_or(&[][..], |it| &it.parent);
        [if routing.is_empty() { parent } else { routing }, parent]
    }

    fn relation(
        mapping: &Mapping<IndexOptions>,
        parent: Option<&[u8]>,
    ) -> Option<(Rc<str>, CellValue)> {
        let Relation { field, name, .. } = mapping.options.relation.as_ref()?;
        let value = match parent {
            Some(id) => json!({ "name": name, "parent": String::from_utf8_lossy(id) }),
            None => json!({ "name": name }),
        };
        Some((
            field.as_str().into(),
            CellValue::Value(value.to_string().into()),
        ))
    }

    fn has_text_key(_: &Mapping<IndexOptions>) -> bool {
        true
    }

    fn value(
        &self,
        encoding: &FieldEncoding,
        value: Value<'_>,
        data_type: &DataType,
    ) -> Result<Option<Vec<u8>>, EncodeError> {
        encoding.write(value, data_type, &self.time_zone, &self.reporter)
    }

    async fn open(&mut self) -> Result<(), SinkError> {
        server_version(&mut self.http).await.map(drop)
    }

    async fn prepare(
        &mut self,
        write_plan: &WritePlan<Self>,
        layout: &TableLayout,
    ) -> Result<(), SinkError> {
        let sources = self.sources.entry(write_plan.destination.name.clone());
        sources.or_default().insert(write_plan.plan.source.clone());
        if let Some(relation) = &write_plan.plan.mapping.options.relation {
            let name = &write_plan.destination.name;
            // An account that may not read mappings gets the server's own refusal later.
            if let Ok(known) = mappings(&mut self.http, &escape_segment(name)).await {
                relation
                    .check(name, known.iter().flat_map(BTreeMap::values))
                    .map_err(SinkError::Blocked)?;
            }
        }
        self.declare_fields(write_plan, layout).await
    }

    async fn declare_fields(
        &mut self,
        write_plan: &WritePlan<Self>,
        layout: &TableLayout,
    ) -> Result<(), SinkError> {
        if !self.adds_fields {
            return Ok(());
        }
        let (name, index) = (
            &write_plan.destination.name,
            escape_segment(&write_plan.destination.name),
        );
        let mut known = mappings(&mut self.http, &index).await?;
        if known.is_none() {
            // Create it without mappings, so that the user's templates take precedence.
            let request = HttpRequest::new(Method::PUT, format!("/{index}")).json(&json!({}));
            let response = self.http.call(request).await?;
            if !response.message().contains("resource_already_exists") {
                response.success()?;
            }
            known = mappings(&mut self.http, &index).await?;
        }
        let known = Vec::from_iter(known.unwrap_or_default().into_values());
        let missing = fields::missing(write_plan, layout, &known);
        if missing.is_empty() || self.declare(&index, &missing).await?.is_none() {
            return Ok(());
        }
        // Declare them one by one, so that one rejected field does not leave the rest to dynamic
        // mapping.
        for (field, mapping) in missing {
            let alone = |mapping| Map::from_iter([(field.clone(), mapping)]);
            let is_unsigned = mapping["type"] == "unsigned_long";
            let Some(cause) = self.declare(&index, &alone(mapping)).await? else {
                continue;
            };
            let signed = alone(json!({ "type": "long" }));
            let warning = match is_unsigned && self.declare(&index, &signed).await?.is_none() {
                true => format!("{name} has `{field}` as a long, and refuses values from 2^63 on"),
                false => format!("{name} will guess the type of `{field}`"),
            };
            self.reporter.warn(&format!("{warning}: {cause}"));
        }
        Ok(())
    }

    async fn read(&mut self, from: &Destination, key: &[u8]) -> Result<Cells, SinkError> {
        let found = Box::pin(alias::read(&mut self.http, &[(&from.name, key)])).await?;
        Ok(found.into_iter().next().unwrap_or_default())
    }

    async fn scan(
        &mut self,
        from: &Destination,
        position: &mut ScanPosition,
    ) -> Result<Vec<StoredRow>, SinkError> {
        match position.0.is_some() || self.refresh(&escape_segment(&from.name)).await? {
            true => scroll::documents(&mut self.http, &from.name, position).await,
            false => Ok(Vec::new()),
        }
    }

    async fn write(&mut self, rows: &[KeyedRow], version: u64) -> Result<RefusedRows, SinkError> {
        let written = Box::pin(bulk::write(&mut self.http, &self.reporter, rows, version)).await?;
        let mut aliased = BTreeMap::<_, Vec<_>>::new();
        for (index, numbers) in &written.by_index {
            for row in numbers.iter().map(|&number| &rows[number]) {
                if row.destination.name != *index {
                    let ids = aliased.entry((&row.destination.name, index)).or_default();
                    ids.push(&*row.key);
                }
            }
        }
        for ((alias, index), ids) in aliased {
            Box::pin(self.delete_older_copies(alias, index, &ids, version)).await?;
        }
        Ok(written.refused)
    }

    async fn has_rows(&mut self, destination: &Destination) -> Result<bool, SinkError> {
        let index = escape_segment(&destination.name);
        if !self.refresh(&index).await? {
            return Ok(false);
        }
        let response = (self.http.call(HttpRequest::get(format!("/{index}/_count")))).await?;
        let counted = response.parse::<Json>()?;
        // An unassigned shard is not always counted as failed.
        let shards = &counted["_shards"];
        match counted["count"].as_u64() {
            Some(count) if shards["successful"] == shards["total"] => Ok(count > 0),
            _ => Err(response.to_error()),
        }
    }

    /// The server gives each deletion the document's version plus one.
    async fn empty(
        &mut self,
        destination: &Destination,
        _: u64,
    ) -> Result<Option<String>, SinkError> {
        let path = format!("/{}/_delete_by_query", escape_segment(&destination.name));
        let query = json!({ "query": { "match_all": {} }, "max_docs": DELETE_BATCH_SIZE });
        while self.has_rows(destination).await? {
            let response = (self
                .http
                .call(HttpRequest::new(Method::POST, &path).json(&query)))
            .await?;
            if response.parse::<Json>()?["deleted"].as_u64().unwrap_or(0) == 0 {
                return Err(response.to_error());
            }
        }
        Ok(None)
    }

    async fn delete_older(
        &mut self,
        destination: &Destination,
        below: u64,
        version: u64,
    ) -> Result<Option<String>, SinkError> {
        match self.refresh(&escape_segment(&destination.name)).await? {
            true => scroll::delete_older(&mut self.http, &destination.name, below, version).await,
            false => Ok(None),
        }
    }

    async fn read_position(&mut self, key: &PositionKey) -> Result<PositionLookup, SinkError> {
        let found = position::read(&mut self.http, key).await?;
        self.has_position_index = matches!(found, PositionLookup::Found(_));
        Ok(found)
    }

    async fn write_position(
        &mut self,
        key: &PositionKey,
        json: Vec<u8>,
        version: u64,
    ) -> Result<(), SinkError> {
        if !self.has_position_index {
            position::create_index(&mut self.http, key).await?;
            self.has_position_index = true;
        }
        position::write(&mut self.http, key, json, version).await
    }

    fn close(&mut self) {
        self.sources.clear();
        self.has_position_index = false;
        self.http.close();
    }
}
