//! The `conf` directory of Canal's client adapter, as subscriptions with sinks.

mod elasticsearch;
mod hbase;
mod rdb;
mod select;

use std::collections::BTreeSet;
use std::path::Path;

use toml::Value;

use super::file::File;
use super::instance::escaped_for_url;
use super::{Section, toml_key};
use crate::config::values;

const CONF: &str = "canal.conf";

/// What a subscription of the adapter takes over from the instance that it read.
pub(super) struct Upstream {
    pub destination: String,
    /// Its `source`, `start` and filters.
    pub keys: Section,
}

/// One of `outerAdapters`.
struct Outer<'a> {
    file: &'a File<'a>,
    /// What the names of its settings start with.
    prefix: String,
    name: String,
    key: Option<String>,
    destination: String,
    group: Option<String>,
}

/// One mapping file.
#[derive(Default)]
struct Converted {
    database: String,
    /// `None` mirrors the database.
    table: Option<String>,
    keys: Section,
    excluded_columns: Vec<String>,
    /// Each with the table that it reads.
    lookups: Vec<(String, Section)>,
}

/// What follows `jdbc:`.
struct Jdbc {
    scheme: String,
    address: String,
    database: Option<String>,
}

pub(super) struct Adapter<'a> {
    directory: &'a Path,
    application: &'a File<'a>,
    /// Those of the subscriptions so far.
    names: BTreeSet<String>,
    upstreams: Vec<Upstream>,
    pub toml: String,
    warnings: Vec<String>,
}

impl<'a> Adapter<'a> {
    pub(super) fn new(
        directory: &'a Path,
        application: &'a File<'a>,
        upstreams: Vec<Upstream>,
    ) -> Self {
        Self {
            directory,
            application,
            names: upstreams.iter().map(|it| it.destination.clone()).collect(),
            upstreams,
            toml: String::new(),
            warnings: Vec::new(),
        }
    }

    /// Gives the TOML, and the warnings about the mapping files.
    pub(super) fn convert(mut self) -> Result<(String, Vec<String>), String> {
        let outers = outers(self.application);
        let mut unused = Vec::new();
        for kind in ["rdb", "es", "es6", "es7", "es8", "hbase"] {
            unused.extend(
                mapping_files(&self.directory.join(kind))?
                    .into_iter()
                    .map(|it| (kind, it, true)),
            );
        }
        for outer in &outers {
            let Some(sink) = outer.sink() else {
                self.application.pass_over(&outer.prefix);
                continue;
            };
            let mut mappings = Vec::new();
            for (kind, file, is_unused) in &mut unused {
                if outer.name == *kind && outer.owns(file) {
                    *is_unused = false;
                    match outer.convert(file) {
                        Ok(converted) => mappings.push((&*file, converted)),
                        Err(cause) => file.leave_out(&cause),
                    }
                }
            }
            match mappings.first() {
                Some((file, _)) => {
                    let upstream = self.upstream(outer, file)?;
                    self.write(outer, &upstream, &sink, mappings.into_iter().map(|it| it.1));
                }
                None => outer.warn("is left out, since none of its mappings is carried over"),
            }
        }
        for (_, file, is_unused) in unused {
            if is_unused {
                file.leave_out("no adapter of application.yml that has a sink uses it");
            }
            self.warnings.extend(file.into_warnings());
        }
        Ok((self.toml, self.warnings))
    }

    /// The instance that the adapter read, or else the database that it loaded rows from.
    fn upstream(&mut self, outer: &Outer<'_>, mapping: &File<'_>) -> Result<Section, String> {
        let known = |upstreams: &[Upstream], name: &str| {
            let found = upstreams.iter().find(|it| it.destination == name);
            found.map(|it| it.keys.clone())
        };
        if let Some(keys) = known(&self.upstreams, &outer.destination) {
            return Ok(keys);
        }
        let key = mapping.text("dataSourceKey").unwrap_or_default();
        let prefix = format!("{CONF}.srcDataSources.{key}.");
        let jdbc = Jdbc::read(self.application, &format!("{prefix}url")).ok_or_else(|| {
            format!(
                "{}: the source of {:?} is not known; give the server's `conf` directory, and \
                 this one with --adapter, or add the mapping's dataSourceKey to srcDataSources",
                self.directory.display(),
                outer.destination
            )
        })?;
        outer.warn(
            "follows the database of srcDataSources from its present end, since no instance here \
             gives its position; set `start`, and let that account read the binlog",
        );
        if let Some(keys) = known(&self.upstreams, &prefix) {
            return Ok(keys);
        }
        let name = format!("adapter{}", self.upstreams.len() + 1);
        let (mut source, mut keys) = (Section::default(), Section::default());
        let login = login(self.application, &prefix);
        source.set("url", format!("mysql://{login}{}", jdbc.address));
        source.write(&format!("source.{name}"), &mut self.toml);
        keys.set("source", name);
        self.upstreams.push(Upstream {
            destination: prefix,
            keys: keys.clone(),
        });
        Ok(keys)
    }

    /// A subscription has one target for each table, and is a mirror or has mappings.
    fn write(
        &mut self,
        outer: &Outer<'_>,
        upstream: &Section,
        sink: &Section,
        mappings: impl Iterator<Item = Converted>,
    ) {
        let mut groups: Vec<Vec<Converted>> = Vec::new();
        for new in mappings {
            let goes_with = |old: &Converted| {
                old.table.is_some() == new.table.is_some()
                    && !old.name().eq_ignore_ascii_case(&new.name())
            };
            match groups.iter_mut().find(|group| group.iter().all(goes_with)) {
                Some(group) => group.push(new),
                None => groups.push(vec![new]),
            }
        }
        for group in groups {
            let path = format!("subscription.{}", toml_key(&self.new_name(outer)));
            let (mut keys, mut sink) = (upstream.clone(), sink.clone());
            let is_mirror = group[0].table.is_none();
            if is_mirror {
                let pattern =
                    |it: &Converted| format!(r"{}\..*", regex_syntax::escape(&it.database));
                keys.list("include", group.iter().map(pattern).collect());
                rdb::make_mirror(&mut sink);
            } else {
                let mut tables: Vec<_> = group.iter().map(Converted::name).collect();
                for (table, _) in group.iter().flat_map(|it| &it.lookups) {
                    tables.extend(Some(table.clone()).filter(|it| !tables.contains(it)));
                }
                keys.list("tables", tables);
            }
            exclude_columns(&mut keys, &group);
            keys.write(&path, &mut self.toml);
            sink.write(&format!("{path}.sink"), &mut self.toml);
            for mut mapping in group.into_iter().filter(|_| !is_mirror) {
                let table = ("table", Value::from(mapping.name()));
                mapping.keys.0.insert(0, table);
                (mapping.keys).write(&format!("[{path}.sink.mapping]"), &mut self.toml);
                for (_, lookup) in &mapping.lookups {
                    lookup.write(&format!("[{path}.sink.mapping.lookup]"), &mut self.toml);
                }
            }
        }
    }

    fn new_name(&mut self, outer: &Outer<'_>) -> String {
        let wish = format!(
            "{}-{}",
            outer.destination,
            outer.key.as_ref().unwrap_or(&outer.name)
        );
        let is_safe = values::check_name(&format!("{wish}-000")).is_ok();
        let stem = if is_safe { wish } else { outer.name.clone() };
        let mut names = std::iter::once(stem.clone()).chain((2..).map(|it| format!("{stem}-{it}")));
        names
            .find(|name| self.names.insert(name.clone()))
            .unwrap_or_default()
    }
}

/// Adds to the instance's own lists, which are in Canal's spelling too.
fn exclude_columns(keys: &mut Section, group: &[Converted]) {
    let inherited = keys.take("exclude_columns");
    let own = (group.iter().filter(|it| !it.excluded_columns.is_empty()))
        .map(|it| format!("{}:{}", it.name(), it.excluded_columns.join("/")));
    let inherited = inherited
        .iter()
        .filter_map(Value::as_str)
        .map(str::to_owned);
    keys.list("exclude_columns", inherited.chain(own).collect());
}

fn outers<'a>(file: &'a File<'a>) -> Vec<Outer<'a>> {
    let mut found = Vec::new();
    for instance in file.items(&format!("{CONF}.canalAdapters")) {
        let destination = file
            .text(&format!("{instance}.instance"))
            .unwrap_or_default();
        for group in file.items(&format!("{instance}.groups")) {
            let id = file.text(&format!("{group}.groupId"));
            for outer in file.items(&format!("{group}.outerAdapters")) {
                found.push(Outer {
                    file,
                    name: (file.text(&format!("{outer}.name")).unwrap_or_default()).to_lowercase(),
                    key: file.text(&format!("{outer}.key")),
                    prefix: format!("{outer}."),
                    destination: destination.clone(),
                    group: id.clone(),
                });
            }
        }
    }
    found
}

fn mapping_files(directory: &Path) -> Result<Vec<File<'static>>, String> {
    if !directory.is_dir() {
        return Ok(Vec::new());
    }
    let entries = (directory.read_dir()).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries =
        entries.map_err(|error| format!("cannot read {}: {error}", directory.display()))?;
    let paths: BTreeSet<_> = entries.iter().map(|entry| entry.path()).collect();
    let is_mapping = |path: &&std::path::PathBuf| path.extension().is_some_and(|it| it == "yml");
    (paths
        .iter()
        .filter(is_mapping)
        .map(|path| File::read_yaml(path)))
    .collect()
}

/// `user:password@` for a URL, from the settings `username` and `password`.
fn login(file: &File<'_>, prefix: &str) -> String {
    let [user, password] = ["username", "password"]
        .map(|key| escaped_for_url(&file.exact(&format!("{prefix}{key}")).unwrap_or_default()));
    if user.is_empty() {
        file.warn(format!(
            "{prefix}username is missing; put the account into `url`"
        ));
    }
    format!(
        "{}:{password}@",
        if user.is_empty() { "canal" } else { &user }
    )
}

impl Outer<'_> {
    fn text(&self, key: &str) -> Option<String> {
        self.file.text(&format!("{}{key}", self.prefix))
    }

    fn warn(&self, message: &str) {
        let name = self.key.as_ref().unwrap_or(&self.name);
        (self.file).warn(format!(
            "the adapter {name:?} of {:?} {message}",
            self.destination
        ));
    }

    /// `None`, with a warning, if binrelay has no sink for it.
    fn sink(&self) -> Option<Section> {
        let sink = match &*self.name {
            "rdb" => rdb::sink(self),
            "es" | "es6" | "es7" | "es8" => elasticsearch::sink(self),
            "hbase" => Ok(hbase::sink(self)),
            "logger" => Err("`binrelay tail` prints changes instead".into()),
            other => Err(format!("there is no sink for {other:?}")),
        };
        sink.inspect_err(|cause| self.warn(&format!("is left out, since {cause}")))
            .ok()
    }

    fn owns(&self, mapping: &File<'_>) -> bool {
        let (key, group) = (mapping.text("outerAdapterKey"), mapping.text("groupId"));
        mapping.text("dataSourceKey");
        mapping
            .text("destination")
            .is_none_or(|it| it == self.destination)
            && match (key, &self.key) {
                (Some(key), Some(own)) => key.eq_ignore_ascii_case(own),
                (None, None) => group.is_none() || group == self.group,
                _ => false,
            }
    }

    /// The error completes "it is left out, since ...".
    fn convert(&self, mapping: &File<'_>) -> Result<Converted, String> {
        match &*self.name {
            "rdb" => rdb::mapping(self, mapping),
            "hbase" => hbase::mapping(mapping),
            _ => elasticsearch::mapping(self.file, mapping),
        }
    }
}

impl Converted {
    fn name(&self) -> String {
        format!(
            "{}.{}",
            self.database,
            self.table.as_deref().unwrap_or_default()
        )
    }

    /// Each pair is a source column and its name in the target.
    fn set_columns(&mut self, pairs: Vec<(String, String)>, are_all: bool) -> Result<(), String> {
        let mut columns = toml::Table::new();
        for (source, target) in pairs {
            let clashes = |(known, name): (&String, &Value)| {
                known.eq_ignore_ascii_case(&source) || name.as_str() == Some(&target)
            };
            if columns.iter().any(clashes) {
                return Err(format!("it writes {source:?} or {target:?} twice"));
            }
            columns.insert(source, target.into());
        }
        if are_all && columns.is_empty() {
            return Err("it names no column to write".into());
        }
        self.keys
            .maybe("columns", Some(columns).filter(|it| !it.is_empty()));
        self.keys
            .maybe("only_listed_columns", are_all.then_some(true));
        Ok(())
    }
}

impl Jdbc {
    fn read(file: &File<'_>, key: &str) -> Option<Self> {
        let url = file.text(key)?;
        let (scheme, rest) = url.strip_prefix("jdbc:")?.split_once("://")?;
        let (place, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (address, database) = place.split_once('/').unwrap_or((place, ""));
        let options = options.to_lowercase();
        if ["ssl=true", "sslmode", "currentschema"]
            .iter()
            .any(|it| options.contains(it))
        {
            file.warn(format!(
                "the options of {key} are not carried over; set TLS and the schema anew"
            ));
        }
        Some(Self {
            scheme: scheme.to_lowercase(),
            address: address.split(',').next()?.to_owned(),
            database: Some(database.to_owned()).filter(|it| !it.is_empty()),
        })
    }
}

fn required(file: &File<'_>, key: &str) -> Result<String, String> {
    file.text(key).ok_or_else(|| format!("{key} is missing"))
}
