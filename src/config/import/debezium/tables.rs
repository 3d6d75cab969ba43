//! A connector's lists of databases, tables, columns and operations, as a subscription's rules.

use std::collections::BTreeMap;

use crate::config::import::Section;
use crate::config::import::file::File;

const SYSTEM_TABLES: &str = r"(mysql|sys|information_schema|performance_schema)\..*";

/// A list of regular expressions, without their anchors. Debezium 1 has the `older` key.
fn patterns(file: &File<'_>, key: &str, older: &str) -> Vec<String> {
    let text = file.text(key).or(file.text(older)).unwrap_or_default();
    let mut depth = 0;
    let items = text.split(|it| {
        depth += i32::from("({[".contains(it)) - i32::from(")}]".contains(it));
        it == ',' && depth == 0
    });
    let items = items.map(|it| it.trim().trim_start_matches('^').trim_end_matches('$'));
    items
        .filter(|it| !it.is_empty())
        .map(str::to_owned)
        .collect()
}

pub(super) fn add_rules(file: &File<'_>, section: &mut Section) {
    let lists = |kind: &str| {
        [("include", "whitelist"), ("exclude", "blacklist")].map(|(key, older)| {
            patterns(
                file,
                &format!("{kind}.{key}.list"),
                &format!("{kind}.{older}"),
            )
        })
    };
    let ([databases, other_databases], [tables, mut exclude]) = (lists("database"), lists("table"));
    let in_databases = |names: &[String]| format!(r"({})\..*", names.join("|"));
    let is_in_listed_database = |table: &String| {
        databases
            .iter()
            .any(|it| table.replace('\\', "").starts_with(&format!("{it}.")))
    };
    // A table must be on both lists.
    if !databases.is_empty() && !tables.iter().all(is_in_listed_database) {
        exclude.push(format!("(?!{}).*", in_databases(&databases)));
    }
    exclude.extend((!other_databases.is_empty()).then(|| in_databases(&other_databases)));
    if databases.is_empty() && tables.is_empty() && file.flag("table.ignore.builtin") != Some(false)
    {
        exclude.push(SYSTEM_TABLES.into());
    }
    let include = if tables.is_empty() && !databases.is_empty() {
        vec![in_databases(&databases)]
    } else {
        tables
    };
    section.list("include", include);
    section.list("exclude", exclude);

    let [included, excluded] = lists("column");
    if !included.is_empty() {
        file.warn("column.include.list: a table that it does not name keeps all its columns");
    }
    if !included.is_empty() || !excluded.is_empty() {
        file.warn("column lists apply to keys too: a table whose primary key is not included has records without a key");
    }
    for (ours, key, list) in [
        ("include_columns", "column.include.list", included),
        ("exclude_columns", "column.exclude.list", excluded),
    ] {
        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        for (table, column) in list.iter().filter_map(|it| column(file, key, it)) {
            by_table.entry(table).or_default().push(column);
        }
        section.maybe(ours, Some(by_table).filter(|it| !it.is_empty()));
    }
    add_masks(file, section);

    let operations = [("c", "insert"), ("u", "update"), ("d", "delete")];
    let skipped = file.texts("skipped.operations");
    if !skipped.is_empty() && !skipped.iter().any(|it| it == "t") {
        file.warn("skipped.operations lets TRUNCATE through, and binrelay has no record for it");
    }
    let mut skip: Vec<_> = (operations
        .iter()
        .filter(|it| skipped.iter().any(|name| name == it.0)))
    .map(|it| it.1.to_owned())
    .collect();
    skip.extend((file.flag("include.schema.changes") == Some(false)).then(|| "ddl".into()));
    section.list("skip", skip);
}

/// A table's name or pattern, and a column's name.
fn column(file: &File<'_>, key: &str, pattern: &str) -> Option<(String, String)> {
    let is_name =
        |it: &str| !it.is_empty() && it.chars().all(|it| it.is_alphanumeric() || it == '_');
    let parts = pattern.rsplit_once('.').filter(|it| is_name(it.1));
    if parts.is_none() {
        file.warn(format!("{key}: {pattern:?} is NOT carried over, since a column must be named exactly; add its columns before you start"));
    }
    parts.map(|(table, column)| (table.trim_end_matches('\\').to_owned(), column.to_owned()))
}

fn add_masks(file: &File<'_>, section: &mut Section) {
    let (mut masks, mut has_hash) = (BTreeMap::<_, BTreeMap<_, _>>::new(), false);
    for key in [
        file.keys_from("column.mask."),
        file.keys_from("column.truncate."),
    ]
    .concat()
    {
        let mask = match key.split('.').collect::<Vec<_>>()[1..] {
            ["mask", "with", count, "chars"] => count
                .parse()
                .ok()
                .map(|it: u16| format!("text:{}", "*".repeat(it.into()))),
            ["truncate", "to", count, "chars"] => Some(format!("first:{count}")),
            ["mask", "hash", ..] => {
                // The key holds the salt.
                file.warn("column.mask.hash becomes a keyed hash, which gives other values; set MASK_KEY to a secret");
                has_hash = true;
                Some("hash".into())
            }
            _ => None,
        };
        let Some(mask) = mask else { continue };
        for (table, column) in patterns(file, key, key)
            .iter()
            .filter_map(|it| column(file, "a column mask", it))
        {
            masks.entry(table).or_default().insert(column, mask.clone());
        }
    }
    section.maybe("masks", Some(masks).filter(|it| !it.is_empty()));
    section.maybe("mask_key", has_hash.then_some("${MASK_KEY}"));
}
