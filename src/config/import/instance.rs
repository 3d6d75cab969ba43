//! One of Canal's instances, as a subscription and the server that it reads.

use std::collections::BTreeMap;

use cdc::filter::RuleKind;
use cdc::filter::columns::ColumnLists;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use toml::Value;

use super::file::File;
use super::positions::{self, Client};
use super::{Section, patterns};
use crate::feed::StartPosition;

const URL_ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');

/// Each of Canal's `filter.*` switches, with what it skips.
const SKIPS: [(&str, &[&str]); 7] = [
    ("dml.insert", &["insert"]),
    ("dml.update", &["update"]),
    ("dml.delete", &["delete"]),
    ("rows", &["insert", "update", "delete"]),
    ("query.ddl", &["ddl"]),
    ("query.dml", &["statement-text"]),
    ("transaction.entry", &["transaction"]),
];

pub(super) struct Instance {
    /// Host and port.
    pub address: String,
    pub url: String,
    pub standby: Option<String>,
    pub by_gtid: bool,
    /// The earliest of all. `None`: the source's end.
    pub start: Option<StartPosition>,
    pub client_starts: BTreeMap<i16, StartPosition>,
    pub filters: Section,
}

impl Instance {
    /// `None`, with a warning, if it names no server.
    pub(super) fn read(file: &File<'_>, clients: &[Client]) -> Option<Self> {
        let Some(address) = file.text("canal.instance.master.address") else {
            file.warn("the instance is left out, since it has no canal.instance.master.address");
            return None;
        };
        let by_gtid = file.is_on("canal.instance.gtidon");
        let client_starts: BTreeMap<_, _> = (clients.iter())
            .filter_map(|it| {
                Some((
                    it.client_identity.client_id,
                    it.start(file, &address, by_gtid)?,
                ))
            })
            .collect();
        let configured = positions::configured(file, by_gtid);
        if configured.is_some() && !client_starts.is_empty() {
            file.warn("the clients' cursors replace the start position here, as in Canal");
        }
        Some(Self {
            url: url(file, "master", &address),
            standby: (file.text("canal.instance.standby.address"))
                .map(|address| url(file, "standby", &address)),
            address,
            by_gtid,
            start: positions::first(client_starts.values()).or(configured),
            client_starts,
            filters: filters(file, clients),
        })
    }
}

fn url(file: &File<'_>, role: &str, address: &str) -> String {
    let user = file.text("canal.instance.dbUsername").unwrap_or_else(|| {
        file.warn("canal.instance.dbUsername is missing; put the account into `url`");
        "canal".into()
    });
    let mut password = file.exact("canal.instance.dbPassword").unwrap_or_default();
    if file.is_on("canal.instance.enableDruid") {
        file.warn("canal.instance.dbPassword is encrypted; set SOURCE_PASSWORD to the password");
        password = "${SOURCE_PASSWORD}".into();
    }
    let key = format!("canal.instance.{role}.sslMode");
    let options = match file.text(&key).map(|mode| mode.to_uppercase()).as_deref() {
        None | Some("PREFERRED") => "",
        Some("DISABLED") => "?ssl-mode=disabled",
        Some("REQUIRED") => "?ssl-mode=required",
        Some(_) => {
            file.warn(format!(
                "{key} becomes `required`, which checks no certificate; to verify it, put \
                 ssl-mode=verify-ca and ssl-ca=PEM_FILE into the URL"
            ));
            "?ssl-mode=required"
        }
    };
    let [user, password] = [user, password].map(|text| escaped_for_url(&text));
    format!("mysql://{user}:{password}@{address}{options}")
}

/// Leaves the environment variables in `text` as they are.
pub(super) fn escaped_for_url(mut text: &str) -> String {
    let escape = |text| utf8_percent_encode(text, URL_ESCAPED).to_string();
    let mut url = String::new();
    while let Some((before, after)) = text.split_once("${") {
        url += &escape(before);
        text = match after.split_once('}').filter(|_| !before.ends_with('$')) {
            Some((name, rest)) => {
                url += &format!("${{{name}}}");
                rest
            }
            None => {
                url += &escape("{");
                after
            }
        };
    }
    url + &escape(text)
}

fn filters(file: &File<'_>, clients: &[Client]) -> Section {
    let mut section = Section::default();
    let checked = |kind: RuleKind, lists: Vec<String>| {
        let mut entries = Vec::new();
        for list in &lists {
            patterns::differences(kind, list)
                .iter()
                .for_each(|it| file.warn(it));
            entries.extend(kind.split(list).map(str::to_owned));
        }
        entries
    };
    section.list(
        "include",
        checked(RuleKind::Include, white_lists(file, clients)),
    );
    let black_list = file.exact("canal.instance.filter.black.regex");
    let mut exclude = checked(RuleKind::Exclude, Vec::from_iter(black_list));
    if file.is_on("canal.instance.filter.query.dcl") {
        exclude.push(r"mysql\.user".into());
    }
    section.list("exclude", exclude);

    for (key, ours) in [
        ("field", "include_columns"),
        ("black.field", "exclude_columns"),
    ] {
        let lists = file.text(&format!("canal.instance.filter.{key}"));
        if let Some(Err(error)) = lists.as_deref().map(str::parse::<ColumnLists>) {
            file.warn(format!(
                "{ours}: {error}. The relay will not start until it is fixed"
            ));
        }
        section.maybe(ours, lists);
    }
    let mut skip = Vec::new();
    for (switch, words) in SKIPS {
        if file.is_on(&format!("canal.instance.filter.{switch}")) {
            skip.extend(words.iter().map(|&word| word.to_owned()));
        }
    }
    skip.sort();
    skip.dedup();
    section.list("skip", skip);
    if file.is_on("canal.instance.filter.table.error") {
        section.set("on_unknown_table", Value::from("skip"));
    }
    section
}

/// A filter that a client subscribed with has replaced the instance's own.
fn white_lists(file: &File<'_>, clients: &[Client]) -> Vec<String> {
    let own = Vec::from_iter(file.exact("canal.instance.filter.regex"));
    let subscribed = clients.iter().flat_map(|it| &it.client_identity.filter);
    let mut subscribed: Vec<_> = (subscribed.filter(|filter| !filter.is_empty()))
        .map(|filter| filter.replace("${", "$${"))
        .collect();
    subscribed.sort();
    subscribed.dedup();
    match subscribed.len() {
        0 => return own,
        1 if subscribed == own => {}
        1 => file.warn("the filter in meta.dat replaces canal.instance.filter.regex, as in Canal"),
        _ => file.warn(
            "its clients have different filters, of which Canal used one for all; \
             `include` has them all, and each client now gets what it subscribes to",
        ),
    }
    subscribed
}
