//! The connections to a Redis server, or to each master of a cluster. Its methods block.
//!
//! It routes commands itself, since the sink must notice each server's restart.

use std::collections::BTreeMap;
use std::time::Duration;

use redis::{
    Client, Connection, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, TlsCertificates, Value,
    cmd,
};

use super::RedisSettings;
use super::batch::KeyBatch;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(5);
const REPLY_TIME_MAX: Duration = Duration::from_secs(30);
const SLOT_COUNT: usize = 16_384;
const SCAN_COUNT: usize = 1000;

pub(super) struct Servers {
    pub all: Vec<Server>,
    /// For each slot of a cluster, an index into `all`.
    slots: Option<Vec<u16>>,
}

/// One master.
pub(super) struct Server {
    connection: Connection,
    address: String,
    /// Differs after a restart or a failover.
    pub run_id: String,
    /// A hash tag whose slot it has, in a cluster.
    pub tag: String,
    commands: Vec<u8>,
    count: usize,
}

/// The error does not quote the URL, which may hold a password.
pub fn parse_url(url: &str) -> Result<ConnectionInfo, String> {
    url.into_connection_info().or(Err(
        "give a URL such as \"redis://user:password@host:6379/0\", or rediss:// for TLS".into(),
    ))
}

fn slot_of(key: &[u8]) -> usize {
    let tag = || {
        let rest = &key[memchr::memchr(b'{', key)? + 1..];
        Some(&rest[..memchr::memchr(b'}', rest)?]).filter(|it| !it.is_empty())
    };
    usize::from(crc16::State::<crc16::XMODEM>::calculate(
        tag().unwrap_or(key),
    )) % SLOT_COUNT
}

impl Server {
    fn open(info: ConnectionInfo, settings: &RedisSettings) -> Result<Self, String> {
        let address = info.addr().to_string();
        let read = |path: &std::path::PathBuf| {
            std::fs::read(path).map_err(|it| format!("cannot read {}: {it}", path.display()))
        };
        let root_cert = settings.ca_file.as_ref().map(read).transpose()?;
        let connect = || {
            let client = match root_cert {
                Some(_) => Client::build_with_tls(
                    info,
                    TlsCertificates {
                        client_tls: None,
                        root_cert,
                    },
                ),
                None => Client::open(info),
            };
            let connection = client?.get_connection_with_timeout(CONNECT_TIME_MAX)?;
            connection.set_read_timeout(Some(REPLY_TIME_MAX))?;
            connection
                .set_write_timeout(Some(REPLY_TIME_MAX))
                .map(|()| connection)
        };
        let connection = connect().map_err(|it| {
            let remedy = match it.to_string().contains("certificate") {
                true => "give its CA certificate in `ca_file`, and use the host name that its certificate has",
                false => "check the server, and the sink's `url`",
            };
            format!("Redis at {address}: {it}; {remedy}")
        })?;
        Ok(Self {
            connection,
            address,
            run_id: String::new(),
            tag: String::new(),
            commands: Vec::new(),
            count: 0,
        })
    }

    pub(super) fn describe(&self, cause: impl std::fmt::Display) -> String {
        format!("Redis at {}: {cause}", self.address)
    }

    pub(super) fn query<T: redis::FromRedisValue>(
        &mut self,
        name: &str,
        arguments: impl redis::ToRedisArgs,
    ) -> Result<T, String> {
        (cmd(name).arg(arguments).query(&mut self.connection))
            .map_err(|it| self.describe(format_args!("{name} has failed: {it}")))
    }

    /// Returns whether it is part of a cluster.
    fn identify(&mut self) -> Result<bool, String> {
        let info: redis::InfoDict = self.query("INFO", None::<u8>)?;
        self.run_id = info.get("run_id").unwrap_or_default();
        let is = |name, value| info.get::<String>(name).is_some_and(|it| it == value);
        let is_cluster = is("redis_mode", "cluster") || is("server_mode", "cluster");
        // After a failover, the former master may answer as a replica.
        if !is_cluster && is("role", "slave") {
            return Err(self.describe("it is a replica; add its master to the sink's `url`"));
        }
        Ok(is_cluster)
    }

    #[inline]
    fn queue(&mut self, words: &[&[u8]]) {
        let mut put = |mark: u8, number: usize, word: Option<&[u8]>| {
            self.commands.push(mark);
            self.commands
                .extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            self.commands.extend_from_slice(b"\r\n");
            if let Some(word) = word {
                self.commands.extend_from_slice(word);
                self.commands.extend_from_slice(b"\r\n");
            }
        };
        put(b'*', words.len(), None);
        words.iter().for_each(|it| put(b'$', it.len(), Some(it)));
        self.count += 1;
    }

    /// Calls `take` with each page of matching keys, until that returns false.
    pub(super) fn scan(
        &mut self,
        pattern: &str,
        mut take: impl FnMut(&mut Self, Vec<Vec<u8>>) -> Result<bool, String>,
    ) -> Result<(), String> {
        let mut cursor = "0".to_owned();
        loop {
            let keys;
            (cursor, keys) =
                self.query("SCAN", (&cursor, "MATCH", pattern, "COUNT", SCAN_COUNT))?;
            if !take(self, keys)? || cursor == "0" {
                return Ok(());
            }
        }
    }

    pub(super) fn delete(&mut self, keys: &[Vec<u8>]) -> Result<(), String> {
        keys.iter().for_each(|key| self.queue(&[b"UNLINK", key]));
        self.send().and_then(|()| self.receive())
    }

    fn send(&mut self) -> Result<(), String> {
        if self.commands.is_empty() {
            return Ok(());
        }
        let commands = std::mem::take(&mut self.commands);
        (self.connection.send_packed_command(&commands)).map_err(|it| self.describe(it))
    }

    fn receive(&mut self) -> Result<(), String> {
        for _ in 0..std::mem::take(&mut self.count) {
            (self
                .connection
                .recv_response()
                .and_then(Value::extract_error))
            .map_err(|it| self.describe(it))?;
        }
        Ok(())
    }
}

impl Servers {
    /// Tries each URL until it finds a master or a cluster.
    pub(super) fn open(settings: &RedisSettings) -> Result<Self, String> {
        let mut outcome = Err(String::new());
        for url in &settings.urls {
            outcome = outcome.or_else(|_| Self::open_through(parse_url(url.expose())?, settings));
        }
        outcome
    }

    fn open_through(info: ConnectionInfo, settings: &RedisSettings) -> Result<Self, String> {
        let mut first = Server::open(info.clone(), settings)?;
        if !first.identify()? {
            return Ok(Self {
                all: vec![first],
                slots: None,
            });
        }
        let (mut all, mut slots, mut indexes) =
            (Vec::new(), vec![u16::MAX; SLOT_COUNT], BTreeMap::new());
        for range in first.query::<Vec<Vec<Value>>>("CLUSTER", "SLOTS")? {
            let (first_slot, last_slot, master) = parse_range(&range)
                .ok_or_else(|| first.describe("its CLUSTER SLOTS is not understood"))?;
            if !indexes.contains_key(&master) {
                let mut address = info.addr().clone();
                if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
                    &mut address
                {
                    // A node that does not know its own address leaves the host empty.
                    (*host, *port) = (
                        if master.0.is_empty() {
                            host.clone()
                        } else {
                            master.0.clone()
                        },
                        master.1,
                    );
                }
                indexes.insert(master.clone(), all.len() as u16);
                all.push_mut(Server::open(info.clone().set_addr(address), settings)?)
                    .identify()?;
            }
            slots
                .get_mut(first_slot..=last_slot)
                .unwrap_or_default()
                .fill(indexes[&master]);
        }
        if slots.contains(&u16::MAX) {
            return Err(first.describe(
                "some slots of the cluster have no master; see `redis-cli --cluster check`",
            ));
        }
        for (index, server) in all.iter_mut().enumerate() {
            let mut tags = (0..).map(|it| format!(":{{{it}}}"));
            server.tag = tags
                .find(|it| usize::from(slots[slot_of(it.as_bytes())]) == index)
                .unwrap_or_default();
        }
        Ok(Self {
            all,
            slots: Some(slots),
        })
    }

    /// Sends each server its part in one pipeline. A key that has moved is an error, so that the
    /// sink asks for the slots again.
    pub(super) fn write(
        &mut self,
        batch: &KeyBatch,
        expiry: Option<Duration>,
    ) -> Result<(), String> {
        let millis = expiry.map(|it| it.as_millis().to_string());
        for (key, value) in batch.commands() {
            let server = &mut self.all[self.slots.as_ref().map_or(0, |it| it[slot_of(key)].into())];
            match (value, &millis) {
                (None, _) => server.queue(&[b"DEL", key]),
                (Some(value), None) => server.queue(&[b"SET", key, value]),
                (Some(value), Some(millis)) => {
                    server.queue(&[b"SET", key, value, b"PX", millis.as_bytes()])
                }
            }
        }
        self.all.iter_mut().try_for_each(Server::send)?;
        self.all.iter_mut().try_for_each(Server::receive)
    }
}

/// The first and last slot, and their master's host and port.
fn parse_range(range: &[Value]) -> Option<(usize, usize, (String, u16))> {
    let [
        Value::Int(first),
        Value::Int(last),
        Value::Array(master),
        ..,
    ] = range
    else {
        return None;
    };
    let [host, Value::Int(port), ..] = &master[..] else {
        return None;
    };
    let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
    Some((
        (*first).try_into().ok()?,
        (*last).try_into().ok()?,
        (host.unwrap_or_default(), (*port).try_into().ok()?),
    ))
}
