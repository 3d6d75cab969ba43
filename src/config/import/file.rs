//! One of Canal's or Debezium's files, which remembers what was read from it, so that the rest can be reported.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{properties, yaml};
use crate::config::variables;

/// How many `${...}` one value may lead to, so that a cycle ends.
const REFERENCES_MAX: usize = 64;

/// Why the settings whose keys start with one of the words are left behind. The first that fits
/// counts.
const REASONS: [(&[&str], &str); 14] = [
    (
        &["server.", "spring.", "logging.", "canal.conf."],
        "they are about the adapter's own process, or how it reaches Canal",
    ),
    (
        &[
            "concurrent",
            "dbMapping.commitBatch",
            "dbMapping.readBatch",
            "esMapping.commitBatch",
            "hbaseMapping.commitBatch",
            "hbaseMapping.readBatch",
        ],
        "a sink sizes its own batches",
    ),
    (
        &[
            "dbMapping.etlCondition",
            "esMapping.etlCondition",
            "hbaseMapping.etlCondition",
        ],
        "a snapshot takes no such condition; see the subscription's `snapshot` and `rows`",
    ),
    (
        &["canal.zookeeper."],
        "a cluster shares its cursors twice a second",
    ),
    (
        &["canal.admin.", "canal.instance.global.manager."],
        "canal-admin cannot manage binrelay",
    ),
    (
        &[
            "canal.instance.memory.batch.mode",
            "canal.instance.memory.buffer.memunit",
        ],
        "a get's size always counts KiB",
    ),
    (
        &["canal.instance.get.ddl.isolation"],
        "DDL shares batches with other entries",
    ),
    (
        &[
            "canal.instance.tsdb.",
            "schema.history.",
            "database.history",
        ],
        "binrelay keeps its own history of table schemas",
    ),
    (
        &["canal.instance.mysql.slaveId", "database.server.id"],
        "binrelay chooses its own server id",
    ),
    (
        &["canal.instance.connectionCharset"],
        "each column is read in its own character set",
    ),
    (
        &[
            "canal.auto.scan.",
            "canal.file.flush.",
            "canal.instance.binlog.",
            "canal.instance.detecting.",
            "canal.instance.filter.druid.",
            "canal.instance.global.",
            "canal.instance.memory.",
            "canal.instance.network.",
            "canal.instance.parser.",
            "canal.instance.transaction.",
            "canal.withoutNetty",
        ],
        "they tune Canal's inner workings",
    ),
    (
        &["canal.mq.", "kafka.", "rocketmq.", "rabbitmq.", "pulsarmq."],
        "no sink here uses them",
    ),
    (
        &["snapshot.", "incremental.snapshot.", "signal.", "read.only"],
        "snapshots take no locks and need no signals; see `binrelay snapshot`",
    ),
    (
        &[
            "max.batch.",
            "max.queue.",
            "poll.interval.",
            "connect.",
            "errors.",
            "binlog.buffer.",
        ],
        "they tune Kafka Connect or the connector's inner workings",
    ),
];

pub(super) struct File<'a> {
    path: PathBuf,
    settings: BTreeMap<String, String>,
    /// `canal.properties`, whose settings an instance inherits.
    parent: Option<&'a File<'a>>,
    used: RefCell<BTreeSet<String>>,
    warnings: RefCell<Vec<String>>,
}

impl<'a> File<'a> {
    pub(super) fn read(path: &Path, parent: Option<&'a File<'a>>) -> Result<Self, String> {
        Self::read_with(path, parent, properties::parse)
    }

    pub(super) fn read_yaml(path: &Path) -> Result<Self, String> {
        Self::read_with(path, None, yaml::parse)
    }

    pub(super) fn read_with(
        path: &Path,
        parent: Option<&'a File<'a>>,
        parse: fn(&str) -> Result<BTreeMap<String, String>, String>,
    ) -> Result<Self, String> {
        let failure = |cause: String| format!("cannot read {}: {cause}", path.display());
        let bytes = std::fs::read(path).map_err(|error| failure(error.to_string()))?;
        Ok(Self {
            path: path.to_owned(),
            settings: parse(&properties::decode(&bytes)).map_err(failure)?,
            parent,
            used: RefCell::default(),
            warnings: RefCell::default(),
        })
    }

    pub(super) fn warn(&self, message: impl AsRef<str>) {
        let warning = format!("{}: {}", self.path.display(), message.as_ref());
        if !self.warnings.borrow().contains(&warning) {
            self.warnings.borrow_mut().push(warning);
        }
    }

    fn written(&self, key: &str) -> Option<&str> {
        self.used.borrow_mut().insert(key.to_owned());
        let inherited = self.parent.and_then(|parent| parent.written(key));
        self.settings.get(key).map(String::as_str).or(inherited)
    }

    /// The value with its spaces, as text for binrelay's file: `${NAME}` is left for the
    /// environment to fill, and any other `${` is escaped. `None` if it is missing or empty.
    pub(super) fn exact(&self, key: &str) -> Option<String> {
        let (mut rest, mut text) = (self.written(key)?.to_owned(), String::new());
        for _ in 0..REFERENCES_MAX {
            let Some((before, (inner, after))) = (rest.split_once("${"))
                .and_then(|(before, it)| Some((before, it.split_once('}')?)))
            else {
                break;
            };
            text += before;
            let (name, default) = inner
                .split_once(':')
                .map_or((inner, None), |it| (it.0, Some(it.1)));
            let found = self.written(name).filter(|_| name != key);
            match (found, default) {
                (None, None) if variables::is_name(name) => {
                    self.warn(format!(
                        "{key} takes a part from the environment; set that variable"
                    ));
                    text += &format!("${{{name}}}");
                }
                (None, None) => text += &format!("$${{{inner}}}"),
                (None, Some(_)) if variables::is_name(name) => {
                    self.warn(format!(
                        "{key} has its default, whatever the variable {name} holds"
                    ));
                }
                _ => {}
            }
            rest = [found.or(default).unwrap_or_default(), after].concat();
        }
        Some(text + &rest.replace("${", "$${")).filter(|text| !text.is_empty())
    }

    /// As [`File::exact`], without spaces around it.
    pub(super) fn text(&self, key: &str) -> Option<String> {
        Some(self.exact(key)?.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub(super) fn flag(&self, key: &str) -> Option<bool> {
        match self.text(key)?.to_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Some(true),
            "false" | "off" | "no" | "0" => Some(false),
            _ => {
                self.warn(format!("{key} is neither true nor false, and is left out"));
                None
            }
        }
    }

    pub(super) fn is_on(&self, key: &str) -> bool {
        self.flag(key) == Some(true)
    }

    pub(super) fn number<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        let parsed = self.text(key)?.parse();
        let complain = |_: &_| self.warn(format!("{key} is not a valid number, and is left out"));
        parsed.inspect_err(complain).ok()
    }

    pub(super) fn keys_from(&self, prefix: &str) -> Vec<&String> {
        let later = self.settings.range(prefix.to_owned()..).map(|it| it.0);
        later.take_while(|key| key.starts_with(prefix)).collect()
    }

    /// The names of a list's items, as in `list[0]`.
    pub(super) fn items(&self, list: &str) -> Vec<String> {
        let names = (0..).map(|index| format!("{list}[{index}]"));
        names
            .take_while(|name| !self.keys_from(name).is_empty())
            .collect()
    }

    /// A list's items, which may also be in one value with commas between.
    pub(super) fn texts(&self, list: &str) -> Vec<String> {
        let joined = self.text(list).unwrap_or_default();
        let joined = joined
            .split(',')
            .map(|it| it.trim().to_owned())
            .filter(|it| !it.is_empty());
        joined
            .chain(self.items(list).iter().filter_map(|it| self.text(it)))
            .collect()
    }

    /// The keys of a map, with their values.
    pub(super) fn entries(&self, map: &str) -> Vec<(String, Option<String>)> {
        let prefix = format!("{map}.");
        let entry = |key: &String| (key[prefix.len()..].to_owned(), self.text(key));
        self.keys_from(&prefix).into_iter().map(entry).collect()
    }

    /// Suppresses the warnings for the settings that start with `prefix`.
    pub(super) fn pass_over(&self, prefix: &str) {
        (self.used.borrow_mut()).extend(self.keys_from(prefix).into_iter().cloned());
    }

    pub(super) fn leave_out(&self, cause: &str) {
        self.pass_over("");
        self.warn(format!("it is left out, since {cause}"));
    }

    /// The warnings so far, and one for each reason why settings were not read. No value is quoted,
    /// since it may be a password.
    pub(super) fn into_warnings(self) -> Vec<String> {
        let mut left = BTreeMap::<_, Vec<&str>>::new();
        for (key, value) in &self.settings {
            if !value.trim().is_empty() && !self.used.borrow().contains(key) {
                let fits = |starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
                let reason = REASONS.iter().find(|(starts, _)| fits(starts));
                let reason = reason.map_or("binrelay has no such setting", |(_, reason)| reason);
                left.entry(reason).or_default().push(key);
            }
        }
        for (reason, keys) in left {
            let keys = keys.join(", ").escape_debug().to_string();
            self.warn(format!("not carried over, since {reason}: {keys}"));
        }
        self.warnings.into_inner()
    }
}
