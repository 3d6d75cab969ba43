//! A blocking ZooKeeper client, whose every request has a time limit.

use std::path::PathBuf;
use std::time::Duration;

use cdc::url::Secret;
use smol::Timer;
use smol::future::FutureExt;
pub(crate) use zookeeper_client::Error as ZooKeeperError;
use zookeeper_client::{Acl, Acls, AuthId, Client, CreateMode, Permission};

pub(crate) type ZooKeeperResult<T> = Result<T, ZooKeeperError>;

/// Below ZooKeeper's default `jute.maxbuffer`, over which it closes the connection.
pub(super) const DATA_LEN_MAX: usize = 1_000_000;

/// How to reach a ZooKeeper ensemble.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ZooKeeperSettings {
    /// Each is `host:port`.
    pub servers: Vec<String>,
    /// The node below which all paths lie, or empty.
    pub chroot: String,
    pub session_timeout: Duration,
    /// The user and password of the digest scheme.
    pub login: Option<(String, Secret)>,
    pub tls: Option<ZooKeeperTls>,
}

/// PEM files.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ZooKeeperTls {
    pub ca: PathBuf,
    /// The client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl ZooKeeperSettings {
    /// Reads a connection string, `host:port,host:port/chroot`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let (hosts, chroot) = text.split_at(text.find('/').unwrap_or(text.len()));
        let with_port = |host: &str| match host.rsplit_once(':') {
            _ if host.contains(['@', ' ']) => None,
            None => Some(format!("{host}:2181")),
            Some((name, port)) => {
                (!name.is_empty() && port.parse::<u16>().is_ok()).then(|| host.to_owned())
            }
        };
        let hosts = hosts.split(',').map(str::trim).filter(|it| !it.is_empty());
        let servers: Option<Vec<_>> = hosts.map(with_port).collect();
        let example =
            "give ZooKeeper's servers as in \"zk1:2181,zk2:2181\", and optionally a /chroot";
        Ok(Self {
            servers: servers.filter(|it| !it.is_empty()).ok_or(example)?,
            chroot: chroot.trim().trim_end_matches('/').to_owned(),
            session_timeout: Duration::from_secs(5),
            login: None,
            tls: None,
        })
    }

    /// Describes `error`, with its remedy.
    pub(crate) fn explain(&self, error: &ZooKeeperError) -> String {
        let remedy = match error {
            ZooKeeperError::NoAuth | ZooKeeperError::AuthFailed => {
                "give every relay the same `user` and `password` in [cluster]"
            }
            _ => "check its servers, and the addresses and TLS settings in [cluster]",
        };
        format!("ZooKeeper at {}: {error}; {remedy}", self.servers.join(","))
    }
}

/// Who may use a node besides the relays. Without a login, everyone may do anything.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Relays,
    ClientsRead,
    /// Canal's clients add their own nodes below it.
    ClientsCreate,
}

/// One session. It ends when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct ZooKeeper {
    client: Client,
    has_login: bool,
}

impl ZooKeeper {
    pub(crate) fn connect(settings: &ZooKeeperSettings) -> ZooKeeperResult<Self> {
        let mut connector = Client::connector()
            .with_session_timeout(settings.session_timeout)
            .with_fail_eagerly();
        if let Some((user, password)) = &settings.login {
            let login = format!("{user}:{}", password.expose());
            connector = connector.with_auth("digest", login.as_bytes());
        }
        let mut scheme = "tcp";
        if let Some(files) = &settings.tls {
            (connector, scheme) = (with_tls(connector, files)?, "tcp+tls");
        }
        let servers = Vec::from_iter(settings.servers.iter().map(|it| format!("{scheme}://{it}")));
        let cluster = servers.join(",") + &settings.chroot;
        Ok(Self {
            client: within(settings.session_timeout, connector.connect(&cluster))?,
            has_login: settings.login.is_some(),
        })
    }

    /// As the server has granted it.
    pub(super) fn session_timeout(&self) -> Duration {
        self.client.session_timeout()
    }

    pub(super) fn create_chroot(&self) -> ZooKeeperResult<()> {
        let path = self.client.path().to_owned();
        let client = (self.client.clone().chroot("/")).unwrap_or_else(|same| same);
        match self.wait(client.check_stat(&path))? {
            Some(_) => Ok(()),
            None => Self { client, ..*self }.create_path(&path, Access::ClientsRead),
        }
    }

    /// Creates whatever is missing of a persistent node and its ancestors.
    pub(super) fn create_path(&self, path: &str, access: Access) -> ZooKeeperResult<()> {
        let acls = self.acls(access);
        let options = CreateMode::Persistent.with_acls(Acls::new(&acls));
        self.wait(self.client.mkdir(path, &options))
    }

    /// With a login, closes a node that a relay without one may have created.
    pub(super) fn restrict(&self, path: &str) -> ZooKeeperResult<()> {
        if self.has_login {
            let acls = self.acls(Access::Relays);
            if_exists(self.wait(self.client.set_acl(path, &acls, None)))?;
        }
        Ok(())
    }

    /// False if the node exists.
    pub(super) fn create_ephemeral(
        &self,
        path: &str,
        data: &[u8],
        access: Access,
    ) -> ZooKeeperResult<bool> {
        let acls = self.acls(access);
        let options = CreateMode::Ephemeral.with_acls(Acls::new(&acls));
        match self.wait(self.client.create(path, data, &options)) {
            Err(ZooKeeperError::NodeExists) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// The node's data and version. `None` if it does not exist.
    pub(crate) fn get(&self, path: &str) -> ZooKeeperResult<Option<(Vec<u8>, i32)>> {
        let found = if_exists(self.wait(self.client.get_data(path)))?;
        Ok(found.map(|(data, stat)| (data, stat.version)))
    }

    /// The id of each node's last change, in one round trip.
    pub(super) fn last_changes(&self, paths: &[String]) -> ZooKeeperResult<Vec<Option<i64>>> {
        let requests = Vec::from_iter(paths.iter().map(|it| self.client.check_stat(it)));
        let changes = requests
            .into_iter()
            .map(|it| Ok(self.wait(it)?.map(|it| it.mzxid)));
        changes.collect()
    }

    /// Sorted. A missing node has none.
    pub(crate) fn children(&self, path: &str) -> ZooKeeperResult<Vec<String>> {
        let mut names = if_exists(self.wait(self.client.list_children(path)))?.unwrap_or_default();
        names.sort();
        Ok(names)
    }

    /// Fails unless the node has `version`, if that is given. Returns its new version.
    pub(super) fn set(
        &self,
        path: &str,
        data: &[u8],
        version: Option<i32>,
    ) -> ZooKeeperResult<i32> {
        Ok(self
            .wait(self.client.set_data(path, data, version))?
            .version)
    }

    pub(super) fn delete(&self, path: &str) -> ZooKeeperResult<()> {
        if_exists(self.wait(self.client.delete(path, None))).map(drop)
    }

    fn acls(&self, access: Access) -> Vec<Acl> {
        let of_anyone = match access {
            _ if !self.has_login => return vec![Acl::new(Permission::ALL, AuthId::anyone())],
            Access::Relays => None,
            Access::ClientsRead => Some(Permission::READ),
            Access::ClientsCreate => Some(Permission::READ | Permission::CREATE),
        };
        let of_anyone = of_anyone.map(|it| Acl::new(it, AuthId::anyone()));
        (of_anyone.into_iter())
            .chain([Acl::new(Permission::ALL, AuthId::authed())])
            .collect()
    }

    fn wait<T>(&self, request: impl Future<Output = ZooKeeperResult<T>>) -> ZooKeeperResult<T> {
        within(self.session_timeout() / 2, request)
    }
}

fn within<T>(
    limit: Duration,
    request: impl Future<Output = ZooKeeperResult<T>>,
) -> ZooKeeperResult<T> {
    smol::block_on(request.or(async {
        Timer::after(limit).await;
        Err(ZooKeeperError::Timeout)
    }))
}

fn if_exists<T>(outcome: ZooKeeperResult<T>) -> ZooKeeperResult<Option<T>> {
    match outcome {
        Err(ZooKeeperError::NoNode) => Ok(None),
        outcome => outcome.map(Some),
    }
}

type Connector = zookeeper_client::Connector;

#[cfg(feature = "zookeeper-tls")]
fn with_tls(connector: Connector, files: &ZooKeeperTls) -> ZooKeeperResult<Connector> {
    let read = |path: &PathBuf| {
        let unreadable = |it| ZooKeeperError::UnexpectedError(format!("{}: {it}", path.display()));
        std::fs::read_to_string(path).map_err(unreadable)
    };
    let mut options = zookeeper_client::TlsOptions::new().with_pem_ca(&read(&files.ca)?)?;
    if let Some((certificate, key)) = &files.identity {
        options = options.with_pem_identity(&read(certificate)?, &read(key)?)?;
    }
    Ok(connector.with_tls(options))
}

#[cfg(not(feature = "zookeeper-tls"))]
fn with_tls(_: Connector, _: &ZooKeeperTls) -> ZooKeeperResult<Connector> {
    let cause = "this build has no TLS for it, which needs `--features zookeeper-tls`";
    Err(ZooKeeperError::UnexpectedError(cause.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_is_read_as_users_type_it() {
        let settings = ZooKeeperSettings::parse(" zk1 , [::1]:2182,/prod/cdc/").unwrap();
        assert_eq!(settings.servers, ["zk1:2181", "[::1]:2182"]);
        assert_eq!(settings.chroot, "/prod/cdc");
        for bad in ["", "/prod", "zk1:port", "zk://zk1:2181", "user@zk1"] {
            assert!(ZooKeeperSettings::parse(bad).is_err(), "{bad}");
        }
    }
}
