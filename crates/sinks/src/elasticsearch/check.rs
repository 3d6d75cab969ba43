//! Checks the indices and their fields against the source's columns, for `binrelay check`.

use std::collections::BTreeMap;
use std::rc::Rc;

use cdc::diagnostic::{Diagnostic, abbreviate_list};
use cdc::schema::table::{ColumnSchema, TypeKind};
use jiff::tz::TimeZone;
use serde_json::Value as Json;

use super::{Elasticsearch, ElasticsearchSettings, IndexOptions, fields, mappings, server_version};
use crate::database::mapping::check::{CheckedMapping, extend_abbreviated};
use crate::full_name;
use crate::http::{HttpClient, HttpRequest, escape_segment};
use crate::keyed::check::{destinations, refusal_severity};
use crate::keyed::position::PositionKey;
use crate::reporter::Reporter;
use crate::{SinkError, SourceTable};

pub(crate) async fn check(
    settings: &ElasticsearchSettings,
    subscription: &str,
    tables: &[SourceTable],
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    let database = &settings.keyed.database;
    let indices = destinations::<Elasticsearch>(database, tables, diagnostics);
    let mut store = Elasticsearch::new(
        settings,
        TimeZone::UTC,
        Rc::new(Reporter::detached("check")),
    );
    let http = &mut store.http;
    for _ in &settings.http.urls {
        let product = server_version(http).await?;
        diagnostics.push(Diagnostic::ok(format!("{} is {product}", http.url())));
        http.close();
    }
    let (mut missing, mut problems) = (Vec::new(), Vec::new());
    for (destination, plans) in &indices {
        let name = &destination.name;
        let known = match mappings(http, &escape_segment(name)).await {
            // With this setting the sink never reads mappings, so it does not need the privilege.
            Err(SinkError::Transient(cause)) if !settings.adds_fields => {
                let text = format!("the fields of {name} were not checked: {cause}");
                problems.push(Diagnostic::warning(text));
                continue;
            }
            outcome => outcome?,
        };
        let mut written = known.clone().unwrap_or_default();
        match known {
            None => missing.push(name),
            Some(known) if known.keys().eq([name]) => {}
            Some(known) => {
                let index = write_index(http, name, known.len(), &mut problems).await?;
                written.retain(|it, _| Some(it) == index.as_ref());
            }
        }
        for plan in plans {
            let relation = plan.mapping.options.relation.iter();
            problems.extend(
                relation
                    .filter_map(|it| it.check(name, written.values()).err())
                    .map(Diagnostic::error),
            );
            let json_columns = plan.mapping.options.json_columns.iter();
            let holding_json: Vec<_> = json_columns
                .filter_map(|it| plan.find("json_columns", it, Diagnostic::warning, &mut problems))
                .collect();
            for (index, mapping) in &written {
                problems
                    .extend(missing_fields(plan, index, mapping).map(refusal_severity(database)));
                problems.extend(conflicts(plan, &holding_json, index, mapping));
            }
        }
    }
    extend_abbreviated(diagnostics, problems);
    if !missing.is_empty() {
        diagnostics.push(Diagnostic::warning(format!(
            "these indices are missing: {}; each is created with its first change, and holds no \
             older rows unless you load them",
            abbreviate_list(&missing)
        )));
    }
    let position = PositionKey::new(&settings.keyed, subscription);
    diagnostics.push(position.check(&mut store).await);
    Ok(())
}

/// Finds the write index of an alias over `count` indices.
async fn write_index(
    http: &mut HttpClient,
    alias: &str,
    count: usize,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Option<String>, SinkError> {
    let response = (http.call(HttpRequest::get(format!(
        "/{}/_alias",
        escape_segment(alias)
    ))))
    .await?;
    let by_index: BTreeMap<String, Json> = response.parse()?;
    let is_for_writes = |(_, it): &(String, Json)| {
        (it["aliases"][alias]["is_write_index"].as_bool()).unwrap_or(count == 1)
    };
    let found = by_index.into_iter().find(is_for_writes).map(|it| it.0);
    match &found {
        None => diagnostics.push(Diagnostic::error(format!(
            "the alias {alias} has no write index; set `is_write_index` on one of its indices"
        ))),
        Some(index) if count > 1 => diagnostics.push(Diagnostic::warning(format!(
            "the alias {alias} has {count} indices; a row that changes is written to {index} and \
             deleted from the others, so they must all accept writes from this account"
        ))),
        Some(_) => {}
    }
    Ok(found)
}

fn missing_fields(
    plan: &CheckedMapping<'_, IndexOptions>,
    index: &str,
    mapping: &Json,
) -> Option<String> {
    let names = plan.columns.iter().map(|(_, name)| *name);
    let missing = Vec::from_iter(names.filter(|name| fields::declared(mapping, name).is_null()));
    (mapping["dynamic"] == "strict" && !missing.is_empty()).then(|| {
        format!(
            "{index} has strict mappings without the fields {}, so it refuses the rows of {}; add \
             them with PUT /{index}/_mapping, or exclude the columns",
            abbreviate_list(&missing),
            full_name(&plan.table.name)
        )
    })
}

/// Reports fields whose types are too narrow. It is only a warning, since all actual values may
/// fit, or an ingest pipeline may convert them.
fn conflicts(
    plan: &CheckedMapping<'_, IndexOptions>,
    holding_json: &[&ColumnSchema],
    index: &str,
    mapping: &Json,
) -> Option<Diagnostic> {
    let mut found = Vec::new();
    for (column, name) in &plan.columns {
        let field = fields::declared(mapping, name);
        let field_type = field["type"].as_str().unwrap_or("object");
        let is_lenient = field["enabled"] == false || field["ignore_malformed"] == true;
        let holds_json =
            holding_json.contains(column) || column.data_type.spelling.eq_ignore_ascii_case("json");
        let kind = match holds_json {
            true => TypeKind::Json,
            false => column.data_type.kind,
        };
        if !field.is_null() && !is_lenient && !fits(kind, column.data_type.unsigned, field_type) {
            found.push(format!("`{name}` ({} as {field_type})", kind.name()));
        }
    }
    (!found.is_empty()).then(|| {
        Diagnostic::warning(format!(
            "{index} has fields that cannot hold every value of {}: {}; such rows are refused, so \
             use an index with other types, or exclude the columns",
            full_name(&plan.table.name),
            abbreviate_list(&found)
        ))
    })
}

/// Whether a field can hold every value of a column type. True for unknown field types.
fn fits(kind: TypeKind, is_unsigned: bool, field_type: &str) -> bool {
    use TypeKind::*;
    let bits = match kind {
        TinyInt => Some(8),
        SmallInt => Some(16),
        MediumInt => Some(24),
        Int => Some(32),
        BigInt => Some(64),
        Year | Bit => Some(0),
        _ => None,
    };
    let has_bits = |max: u32| bits.is_some_and(|bits| bits + u32::from(is_unsigned) <= max);
    let is_number = bits.is_some() || matches!(kind, Decimal | Float | Double);
    match field_type {
        "byte" => has_bits(8),
        "short" => has_bits(16),
        "integer" => has_bits(32),
        "long" => has_bits(64),
        "unsigned_long" | "float" | "half_float" | "scaled_float" | "double" => is_number,
        "boolean" => false,
        "date" | "date_nanos" => is_number || matches!(kind, Date | Datetime | Timestamp),
        "object" | "nested" => kind == Json,
        "text" | "keyword" => kind != Json,
        _ => true,
    }
}
