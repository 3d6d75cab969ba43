//! Converts Canal's `conf` directory, or a Debezium connector, to a configuration file, with a warning
//! for everything that is not converted.

mod adapter;
mod debezium;
mod file;
mod instance;
mod patterns;
mod positions;
mod properties;
mod queue;
mod yaml;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use adapter::{Adapter, Upstream};
pub(crate) use debezium::import_debezium;
use file::File;
use instance::Instance;
use queue::Queue;
use toml::Value;

use super::values;
use crate::feed::StartPosition;
use crate::relay::settings::Listen;
use crate::server::Password;

const APPLICATION: &str = "application.yml";
const TIME_ZONE_WARNING: &str = "Canal writes TIMESTAMP values in its JVM's time zone; unless that \
                                 is UTC, set `time_zone` in each subscription";

pub(crate) struct Import {
    pub toml: String,
    pub warnings: Vec<String>,
}

/// Keys and values, in the order that they are printed in.
#[derive(Clone, Default)]
struct Section(Vec<(&'static str, Value)>);

/// The instances on one server.
struct Source {
    key: String,
    name: String,
    url: String,
    standby: Vec<String>,
    starts: Vec<StartPosition>,
}

/// `directory` is the server's or the client adapter's; with the first, `adapter` may give the
/// second.
pub(crate) fn import(directory: &Path, adapter: Option<&Path>) -> Result<Import, String> {
    let is_adapters = directory.join(APPLICATION).is_file();
    let mut import = Import {
        toml: String::from("# Made by binrelay import-canal.\n"),
        warnings: Vec::new(),
    };
    let upstreams = match is_adapters && !directory.join("canal.properties").exists() {
        true if adapter.is_none() => Vec::new(),
        _ => server(directory, &mut import)?,
    };
    let Some(directory) = adapter.or(is_adapters.then_some(directory)) else {
        return Ok(import);
    };
    let application = File::read_yaml(&directory.join(APPLICATION))
        .map_err(|cause| format!("{cause}; give the adapter's `conf` directory"))?;
    let is_alone = upstreams.is_empty();
    let (toml, warnings) = Adapter::new(directory, &application, upstreams).convert()?;
    if is_alone {
        application.warn(TIME_ZONE_WARNING);
    }
    import
        .warnings
        .extend([application.into_warnings(), warnings].concat());
    if is_alone && toml.is_empty() {
        let (directory, warnings) = (directory.display(), import.warnings.join("\nwarning: "));
        return Err(format!(
            "{directory} has no mapping that can be carried over\nwarning: {warnings}"
        ));
    }
    import.toml += &toml;
    Ok(import)
}

fn server(directory: &Path, import: &mut Import) -> Result<Vec<Upstream>, String> {
    let global = File::read(&directory.join("canal.properties"), None)
        .map_err(|cause| format!("{cause}; give Canal's `conf` directory"))?;
    let queue = Queue::of(&global);
    let login = queue.map_or_else(|| login(&global), |_| Section::default());
    let (mut sources, mut subscriptions, mut warnings) = (Vec::new(), String::new(), Vec::new());
    let mut upstreams = Vec::new();
    for name in destinations(directory, &global)? {
        let file = File::read(
            &directory.join(&name).join("instance.properties"),
            Some(&global),
        )?;
        let clients = match has_cursors_in_zookeeper(&name, &file) {
            true => positions::clients_in_zookeeper(&file, &name)?,
            false => positions::clients(&cursor_file(directory, &name, &file))?,
        };
        if let Some(instance) = Instance::read(&file, &clients) {
            let source = join(&mut sources, &instance, &file);
            upstreams.push(upstream(&name, &source, &instance));
            let sink = queue.map(|queue| queue.sink(&file, instance.by_gtid));
            let path = format!("subscription.{}", toml_key(&name));
            subscription(source, &login, instance, sink.is_some()).write(&path, &mut subscriptions);
            sink.inspect(|sink| sink.write(&format!("{path}.sink"), &mut subscriptions));
        }
        warnings.extend(file.into_warnings());
    }
    if sources.is_empty() {
        let directory = directory.display();
        return Err(format!(
            "{directory} has no instance with a canal.instance.master.address; each is a \
             directory in it with an instance.properties"
        ));
    }
    let toml = &mut import.toml;
    if queue.is_none() {
        listen(&global, !login.0.is_empty()).write("listen", toml);
    }
    if let Some(servers) = global.text("canal.zkServers") {
        cluster(&global, servers).write("cluster", toml);
    }
    for source in sources {
        (source.section(&global)).write(&format!("source.{}", source.name), toml);
    }
    *toml += &subscriptions;
    global.warn(TIME_ZONE_WARNING);
    import.warnings = [global.into_warnings(), warnings].concat();
    Ok(upstreams)
}

/// The adapter's mappings choose the tables, within what the instance excludes.
fn upstream(name: &str, source: &str, instance: &Instance) -> Upstream {
    let mut keys = Section::default();
    keys.set("source", source);
    keys.0.extend(instance.filters.0.iter().cloned());
    keys.take("include");
    // Canal's Java client, which the adapter uses, always has this id.
    let start = instance
        .client_starts
        .get(&1001)
        .or(instance.start.as_ref());
    keys.maybe("start", start.map(StartPosition::to_string));
    Upstream {
        destination: name.to_owned(),
        keys,
    }
}

/// Those that are listed, and unless Canal was told not to scan, every other.
fn destinations(directory: &Path, global: &File<'_>) -> Result<BTreeSet<String>, String> {
    let listed = global.text("canal.destinations").unwrap_or_default();
    let listed = listed.split(',').map(str::trim).filter(|it| !it.is_empty());
    let mut names: BTreeSet<_> = listed.map(str::to_owned).collect();
    let has_file = |name: &str| directory.join(name).join("instance.properties").is_file();
    let scans = global.is_on("canal.auto.scan");
    let entries = directory
        .read_dir()
        .and_then(Iterator::collect::<Result<Vec<_>, _>>);
    for entry in entries.map_err(|error| format!("cannot read {}: {error}", directory.display()))? {
        let name = entry.file_name().to_string_lossy().into_owned();
        match has_file(&name) && !names.contains(&name) {
            true if scans => _ = names.insert(name),
            true => global.warn(format!(
                "{name:?} is left out, since it is not in canal.destinations"
            )),
            false => {}
        }
    }
    names.retain(|name| {
        let found = match has_file(name) {
            true => values::check_name(name),
            false => Err("it has no instance.properties".into()),
        };
        let complain = |cause: &_| global.warn(format!("{name:?} is left out, since {cause}"));
        found.inspect_err(complain).is_ok()
    });
    Ok(names)
}

fn cluster(global: &File<'_>, servers: String) -> Section {
    let mut section = Section::default();
    // Canal separates the ensembles of several sites with semicolons, and starts with the first.
    section.set("zookeeper", servers.split(';').next().unwrap_or_default());
    let host = (global.text("canal.register.ip")).or_else(|| global.text("canal.ip"));
    if host.is_none() {
        global.warn("set `advertise` in [cluster] to each relay's own host");
    }
    section.maybe("advertise", host);
    section
}

fn has_cursors_in_zookeeper(name: &str, file: &File<'_>) -> bool {
    let layouts = [name, "global"].map(|it| file.text(&format!("canal.instance.{it}.spring.xml")));
    (layouts.into_iter().flatten().next()).is_some_and(|it| it.ends_with("default-instance.xml"))
}

fn cursor_file(directory: &Path, name: &str, file: &File<'_>) -> PathBuf {
    // Canal runs in `bin`, beside `conf`, so a path that starts with `..` is the same from both.
    let (own, data) = (
        file.text("canal.conf.dir"),
        file.text("canal.file.data.dir"),
    );
    let data = data.filter(|data| Some(data) != own.as_ref() && data != "../conf");
    let path = data.map_or(directory.to_owned(), |data| directory.join(data));
    let path = path.join(name).join("meta.dat");
    if !path.exists() {
        let path = path.display();
        file.warn(format!(
            "there is no {path}, so no client's position is carried over"
        ));
    }
    path
}

fn login(global: &File<'_>) -> Section {
    let mut section = Section::default();
    // Canal checks nothing without a user, and only the user without a password.
    if let (Some(user), Some(hash)) = (global.text("canal.user"), global.text("canal.passwd")) {
        if let Err(cause) = Password::from_hash(&hash) {
            global.warn(format!(
                "canal.passwd: {cause}. The relay will not start until then"
            ));
        }
        section.set("canal_user", user);
        section.set("password_hash", hash);
    }
    section
}

fn listen(global: &File<'_>, has_password: bool) -> Section {
    let default = Listen::default().canal;
    let ip = (global.text("canal.ip")).map_or(Ok(Ipv4Addr::UNSPECIFIED.into()), |it| it.parse());
    let ip = match ip {
        Ok(ip) if has_password || IpAddr::is_loopback(&ip) => ip,
        Ok(_) => {
            global.warn(
                "Canal took clients from anywhere without a password, and binrelay takes those \
                 from this machine only; for others, set `password` and `listen.canal`",
            );
            default.ip()
        }
        Err(_) => {
            global.warn("canal.ip is not an IP address, and is left out; set `listen.canal`");
            default.ip()
        }
    };
    let port = global.number("canal.port").unwrap_or(default.port());
    let mut section = Section::default();
    section.set("canal", SocketAddr::new(ip, port).to_string());
    section
}

/// Gives the name of the instance's source, which is new unless another instance reads that server.
fn join(sources: &mut Vec<Source>, instance: &Instance, file: &File<'_>) -> String {
    let key = server_key(&instance.address);
    let index = sources.iter().position(|source| source.key == key);
    let index = index.unwrap_or_else(|| {
        sources.push(Source {
            key,
            name: match sources.len() {
                0 => "main".into(),
                count => format!("source{}", count + 1),
            },
            url: instance.url.clone(),
            standby: Vec::new(),
            starts: Vec::new(),
        });
        sources.len() - 1
    });
    let source = &mut sources[index];
    let login = |url: &str| url.rsplit_once('@').map(|(login, _)| login.to_owned());
    if login(&source.url) != login(&instance.url) {
        file.warn(format!(
            "its database account is left out, since it shares source `{}` with an instance that \
             has another; that account must be able to read this instance's tables",
            source.name
        ));
    }
    let standby = (instance.standby.clone()).filter(|url| !source.standby.contains(url));
    source.standby.extend(standby);
    source.starts.extend(instance.start.clone());
    source.name.clone()
}

/// The same for two spellings of one address.
fn server_key(address: &str) -> String {
    address.to_lowercase().replace("localhost:", "127.0.0.1:")
}

impl Source {
    fn section(&self, global: &File<'_>) -> Section {
        let (mut section, start) = (Section::default(), positions::first(&self.starts));
        if start == Some(StartPosition::Earliest) {
            global.warn(format!(
                "the positions on source `{}` cannot be compared, so its log starts with the \
                 oldest binlog file; a later `start` saves time and space",
                self.name
            ));
        }
        section.set("url", self.url.as_str());
        section.list("standby", self.standby.clone());
        section.maybe("start", start.map(|start| start.to_string()));
        section
    }
}

fn subscription(source: String, login: &Section, instance: Instance, has_sink: bool) -> Section {
    let mut section = Section::default();
    section.set("source", source);
    section
        .0
        .extend(login.0.iter().cloned().chain(instance.filters.0));
    section.maybe("start", instance.start.map(|start| start.to_string()));
    if !has_sink {
        let starts = (instance.client_starts.iter())
            .map(|(id, start)| (id.to_string(), Value::from(start.to_string())));
        let starts = toml::Table::from_iter(starts);
        section.maybe("client_starts", Some(starts).filter(|it| !it.is_empty()));
        section.maybe("canal_gtids", instance.by_gtid.then_some(true));
    }
    section
}

impl Section {
    fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.0.push((key, value.into()));
    }

    fn maybe(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        self.0.extend(value.map(|value| (key, value.into())));
    }

    fn list(&mut self, key: &'static str, items: Vec<String>) {
        self.maybe(key, Some(items).filter(|items| !items.is_empty()));
    }

    fn take(&mut self, key: &str) -> Option<Value> {
        let index = self.0.iter().position(|it| it.0 == key)?;
        Some(self.0.remove(index).1)
    }

    fn write(&self, path: &str, out: &mut String) {
        _ = writeln!(out, "\n[{path}]");
        for (key, value) in &self.0 {
            _ = writeln!(out, "{key} = {value}");
        }
    }
}

fn toml_key(name: &str) -> String {
    match name.contains(|c: char| !c.is_ascii() || c == '.') {
        true => Value::from(name).to_string(),
        false => name.to_owned(),
    }
}
