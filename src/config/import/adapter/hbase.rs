//! The `hbase` adapter, as an `hbase` sink.

use sinks::hbase::check_table_name;

use super::{Converted, Outer, required};
use crate::config::import::Section;
use crate::config::import::file::File;

pub(super) fn sink(outer: &Outer<'_>) -> Section {
    let quorum = outer.text("properties.hbase.zookeeper.quorum");
    let host = quorum.as_deref().and_then(|it| it.split([',', ':']).next());
    outer
        .file
        .pass_over(&format!("{}properties.", outer.prefix));
    outer.warn(
        "finds HBase through ZooKeeper, and the sink uses the REST gateway; start one, and put \
         its address into `url`",
    );
    let mut sink = Section::default();
    sink.set("type", "hbase");
    sink.set(
        "url",
        format!("http://{}:8080", host.unwrap_or("localhost").trim()),
    );
    sink
}

pub(super) fn mapping(file: &File<'_>) -> Result<Converted, String> {
    let text = |key: &str| file.text(&format!("hbaseMapping.{key}"));
    let is_native = match text("mode").map(|it| it.to_uppercase()).as_deref() {
        None | Some("STRING") => false,
        Some("NATIVE") => true,
        Some(other) => return Err(format!("the sink has no encoding for the mode {other:?}")),
    };
    let target = required(file, "hbaseMapping.hbaseTable")?;
    check_table_name(&target)?;
    let is_upper = file.flag("hbaseMapping.uppercaseQualifier").unwrap_or(true);
    let listed = text("rowKey").unwrap_or_default();
    let listed = listed.split(',').map(str::trim).filter(|it| !it.is_empty());
    let mut key: Vec<_> = listed.map(str::to_owned).collect();
    // `rowKey` is text in every mode, and a width of 1 asks for just that.
    let mut width = (is_native && key.len() == 1).then_some(1);
    let (mut columns, mut types) = (Vec::new(), toml::Table::new());
    for (column, rule) in file.entries("hbaseMapping.columns") {
        let rule = rule.unwrap_or_default();
        let (name, kind) = rule.split_once('$').unwrap_or((&rule, ""));
        if let Some(kind) = encoding(kind.trim())?.filter(|_| is_native) {
            types.insert(column.clone(), kind.into());
        }
        if let Some(rest) = name.to_uppercase().strip_prefix("ROWKEY") {
            width = (rest.split_once("LEN:")).and_then(|it| it.1.trim().parse::<u32>().ok());
            key = vec![column];
        } else if !name.trim().is_empty() {
            let (family, qualifier) = name.trim().split_at(name.trim().find(':').unwrap_or(0));
            let qualifier = if is_upper {
                qualifier.to_uppercase()
            } else {
                qualifier.to_owned()
            };
            columns.push((column, format!("{family}{qualifier}")));
        }
    }
    if key.is_empty() {
        file.warn("its row key was the table's first column, and is now the primary key; set `key` if they differ");
    }
    if file.is_on("hbaseMapping.autoCreateTable") {
        file.warn("the sink creates no table; create it in HBase's shell if it is missing");
    }
    let mut keys = Section::default();
    keys.set("target", target);
    keys.list("key", key);
    keys.maybe("key_width", width);
    keys.set("family", text("family").unwrap_or_else(|| "CF".into()));
    keys.set("encoding", if is_native { "native" } else { "string" });
    keys.set("upper_case", is_upper);
    keys.maybe("types", Some(types).filter(|it| !it.is_empty()));
    let mut converted = Converted {
        database: required(file, "hbaseMapping.database")?,
        table: Some(required(file, "hbaseMapping.table")?),
        keys,
        lookups: Vec::new(),
        excluded_columns: file.texts("hbaseMapping.excludeColumns"),
    };
    converted.set_columns(columns, false).map(|()| converted)
}

fn encoding(kind: &str) -> Result<Option<&'static str>, String> {
    Ok(Some(match &*kind.to_uppercase() {
        "" | "DEFAULT" | "BYTES" => return Ok(None),
        "STRING" => "string",
        "BOOLEAN" => "boolean",
        "BYTE" => "byte",
        "SHORT" => "short",
        "INTEGER" => "int",
        "LONG" => "long",
        "FLOAT" => "float",
        "DOUBLE" => "double",
        "BIGDECIMAL" => "decimal",
        "DATE" => "date",
        _ => return Err(format!("the sink has no encoding for the type {kind:?}")),
    }))
}
