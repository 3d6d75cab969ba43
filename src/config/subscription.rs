//! A `[subscription.NAME]` section, without its sink.

use binlog::gtid::Uuid;
use cdc::change::rules::{self, Booleans, ChangeRules, DdlPattern, OnUnknownTable, Skip};
use cdc::filter::columns::{ColumnLists, ColumnRules};
use cdc::filter::expression::Expression;
use cdc::filter::rows::{Mask, MaskKey};
use cdc::filter::{RuleKind, TableRules};
use cdc::snapshot::SnapshotMode;
use jiff::tz::TimeZone;
use serde::Deserialize;
use sinks::settings::SinkSettings;

use super::de::{FlagValue, NonEmpty, Parsed, parsed};
use super::document::Entry;
use super::keys::{Keys, keys_of};
use super::{ConfigError, digests, sink};
use crate::feed::StartPosition;
use crate::relay::settings::{ConfigDigests, SubscriptionSettings};
use crate::server::Password;
use crate::server::canal::{DestinationSettings, parse_client_id};

parsed! {
    PasswordHash(Password) = Password::from_hash;
    Condition(Expression) = |text| Expression::compile(text).map_err(|bad| bad.to_string());
    SourceUuid(Uuid) = rules::parse_source_uuid;
    Zone(TimeZone) = rules::parse_time_zone;
}

/// The keys that say how clients log in, and where they start.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ClientKeys {
    password: Option<NonEmpty>,
    password_hash: Option<PasswordHash>,
    allow_remote_without_password: bool,
    canal_user: Option<NonEmpty>,
    canal_gtids: bool,
    start: Option<Parsed<StartPosition>>,
    snapshot: SnapshotMode,
}

/// The keys that shape the change stream.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ChangeKeys {
    r#where: Option<Condition>,
    skip: Vec<FlagValue<Skip>>,
    skip_ddl: Vec<Parsed<DdlPattern>>,
    include_gtid_sources: Vec<SourceUuid>,
    exclude_gtid_sources: Vec<SourceUuid>,
    include_credentials: bool,
    booleans: Option<FlagValue<Booleans>>,
    on_unknown_table: Option<FlagValue<OnUnknownTable>>,
    time_zone: Option<Zone>,
    mask_key: Option<NonEmpty>,
}

pub(super) fn keys() -> [Keys; 4] {
    [
        &["source", "client_starts", "sink"],
        keys_of::<ClientKeys>(),
        &[
            "include",
            "exclude",
            "tables",
            "include_columns",
            "exclude_columns",
            "masks",
            "rows",
        ],
        keys_of::<ChangeKeys>(),
    ]
}

/// `source` is the index of its source. The section's keys must have been checked.
pub(super) fn subscription(
    section: &Entry<'_>,
    source: usize,
) -> Result<SubscriptionSettings, ConfigError> {
    let keys: ClientKeys = section.read()?;
    let password = match (keys.password, keys.password_hash) {
        (Some(_), Some(_)) => {
            let hash = section.at("password_hash");
            return Err(hash.error("there is a `password` too; remove one of them"));
        }
        (Some(text), None) => Some(Password::from_text(text.0)),
        (None, hash) => hash.map(|it| it.0),
    };
    let start = |entry: Entry<'_>| {
        let id = parse_client_id(entry.key).map_err(|message| entry.error(message))?;
        Ok((id, entry.parse(str::parse)?))
    };
    let starts = section.table("client_starts")?.into_iter().map(start);
    let (changes, time_zone) = change_rules(section)?;
    if keys.snapshot != SnapshotMode::Never {
        for unused in ["start", "client_starts"]
            .iter()
            .filter_map(|key| section.get(key))
        {
            unused
                .warn("a new cursor starts with its snapshot instead; remove this, or `snapshot`");
        }
        if changes.skip.contains(&Skip::Insert) {
            section
                .at("skip")
                .warn("a snapshot's rows are inserts, so they are skipped too");
        }
    }
    Ok(SubscriptionSettings {
        snapshot: keys.snapshot,
        name: section.key.to_owned(),
        source,
        password,
        allow_remote_without_password: keys.allow_remote_without_password,
        canal: DestinationSettings {
            user: keys.canal_user.map(|it| it.0),
            gtids: keys.canal_gtids,
            starts: starts.collect::<Result<_, ConfigError>>()?,
        },
        rules: table_rules(section)?,
        changes: changes.into(),
        time_zone,
        start: keys.start.map(|it| it.0).unwrap_or_default(),
        digests: digests::of(section)?,
        sink: sink::of(section)?,
        reloadable_sink: section.get("sink").and(section.reread(sink_with_digests)),
        sink_kind: (section
            .get("sink")
            .and_then(|it| it.get("type")?.text().ok()))
        .map(|kind| kind.trim().to_lowercase()),
    })
}

fn sink_with_digests(
    section: &Entry<'_>,
) -> Result<(Option<SinkSettings>, ConfigDigests), ConfigError> {
    // First, so that a file which changes in between counts as changed the next time.
    let digests = digests::of(section)?;
    Ok((sink::of(section)?, digests))
}

pub(super) fn table_rules(section: &Entry<'_>) -> Result<TableRules, ConfigError> {
    let list = |kind: RuleKind| section.read_list(&kind.to_string(), |item| rule(item, kind));
    Ok(TableRules {
        include: list(RuleKind::Include)?,
        exclude: list(RuleKind::Exclude)?,
        tables: list(RuleKind::Tables)?,
    })
}

fn rule(item: &Entry<'_>, kind: RuleKind) -> Result<String, ConfigError> {
    let text = item.text()?;
    // With no entry left everything would pass, and a variable is easily left blank by accident.
    if kind != RuleKind::Exclude && kind.split(&text).next().is_none() && text != item.template()? {
        return Err(item.error(
            "its environment variable is empty; set it, or write '.*' to include every table",
        ));
    }
    (kind.check(&text)).map_err(|error| item.error(error.to_string()))?;
    kind.hints(&text).iter().for_each(|hint| item.warn(hint));
    Ok(text)
}

/// The rules of the change stream, and its time zone.
pub(super) fn change_rules(
    section: &Entry<'_>,
) -> Result<(ChangeRules, Option<TimeZone>), ConfigError> {
    let lists = |key| (section.get(key)).map_or(Ok(ColumnLists::default()), |it| column_lists(&it));
    let (mut columns, overlap) =
        ColumnRules::new(lists("include_columns")?, lists("exclude_columns")?);
    if let (Some(entry), Some(overlap)) = (section.get("exclude_columns"), overlap) {
        entry.warn(overlap);
    }
    let keys: ChangeKeys = section.read()?;
    let time_zone = keys.time_zone.map(|it| it.0);
    columns.time_zone.clone_from(&time_zone);
    columns.mask_key = keys.mask_key.map(|it| MaskKey::new(&it.0));
    for table in section.table("masks")? {
        add_masks(&mut columns, &table)?;
    }
    for table in section.table("rows")? {
        if table.is_table() {
            return Err(table.error(
                r#"put the table's name in quotes, as in { "shop.users" = "tenant_id = 7" }"#,
            ));
        }
        table.parse(|text| columns.add_condition(table.key, text))?;
    }
    let uuids = |list: Vec<SourceUuid>| list.into_iter().map(|it| it.0).collect();
    let rules = ChangeRules {
        columns,
        conditions: Vec::from_iter(keys.r#where.map(|it| it.0)),
        skip: keys.skip.into_iter().map(|it| it.0).collect(),
        skip_ddl: keys.skip_ddl.into_iter().map(|it| it.0).collect(),
        include_gtid_sources: uuids(keys.include_gtid_sources),
        exclude_gtid_sources: uuids(keys.exclude_gtid_sources),
        include_credentials: keys.include_credentials,
        booleans: keys.booleans.map(|it| it.0),
        on_unknown_table: keys.on_unknown_table.map(|it| it.0).unwrap_or_default(),
    };
    Ok((rules, time_zone))
}

fn add_masks(rules: &mut ColumnRules, table: &Entry<'_>) -> Result<(), ConfigError> {
    let form = r#"put the table's name in quotes and give each column a mask, as in { "shop.users" = { email = "hash" } }"#;
    let (columns, mut masks) = (table.children().map_err(|_| table.error(form))?, Vec::new());
    for column in &columns {
        if column.is_table() {
            return Err(table.error(form));
        }
        let mask = column.parse(str::parse)?;
        if matches!(mask, Mask::Hash(_)) && rules.mask_key.is_none() {
            return Err(column.error("a hash needs a secret; set `mask_key` in the subscription"));
        }
        masks.push((column.key, mask));
    }
    rules
        .add_masks(table.key, masks)
        .map_err(|message| table.error(message))
}

/// A table of lists, or text in Canal's spelling.
fn column_lists(entry: &Entry<'_>) -> Result<ColumnLists, ConfigError> {
    if !entry.is_table() {
        let lists: Vec<Parsed<ColumnLists>> = entry.read()?;
        return Ok(lists.into_iter().map(|it| it.0).collect());
    }
    let mut lists = ColumnLists::default();
    for table in entry.children()? {
        if table.is_table() {
            return Err(
                table.error(r#"put the table's name in quotes, as in { "shop.users" = ["ssn"] }"#)
            );
        }
        let columns: Vec<String> = table.read()?;
        (lists.add(table.key, columns.iter().map(String::as_str)))
            .map_err(|message| table.error(message))?;
    }
    Ok(lists)
}
