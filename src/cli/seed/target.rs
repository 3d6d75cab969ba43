//! The server that `seed` fills: whether it can become a replica, and the statements that make it one.

use std::net::SocketAddr;

use binlog::format::ServerVersion;
use cdc::change::Checkpoint;
use cdc::url::ServerUrl;

use crate::cli::tail::Fallible;
use crate::client::{ClientError, Connection};
use crate::relay::settings::SubscriptionSettings;

/// Holds the mirror's position until the end.
pub(super) const POSITION_DATABASE: &str = "binrelay_seed";

pub(super) struct Target {
    pub url: ServerUrl,
    version: ServerVersion,
    pub uses_gtids: bool,
}

async fn uses_gtids(server: &mut Connection) -> Result<bool, ClientError> {
    Ok(server.version().is_mariadb()
        || server.variable("gtid_mode").await?.as_deref() == Some("ON"))
}

impl Target {
    /// It changes nothing.
    pub(super) async fn check(url: ServerUrl, source: &ServerUrl) -> Fallible<Self> {
        let mut source = Connection::open(source)
            .await
            .map_err(|it| format!("{source}: {it}"))?;
        let (is_mariadb, has_gtids) = (
            source.version().is_mariadb(),
            uses_gtids(&mut source).await?,
        );
        source.close().await;
        let checking = async {
            let mut server = Connection::open(&url).await?;
            let tables = "SELECT table_schema FROM information_schema.tables WHERE table_schema NOT IN \
                          ('mysql','sys','information_schema','performance_schema') LIMIT 1";
            let version = server.version();
            let status = if has_replica_words(version) {
                "SHOW REPLICA STATUS"
            } else {
                "SHOW SLAVE STATUS"
            };
            if let Some(database) = server
                .query(tables)
                .await?
                .into_iter()
                .flatten()
                .flatten()
                .next()
            {
                return Err(format!("it has tables in `{database}`; give an empty server").into());
            } else if !server.query(status).await?.is_empty() {
                return Err(
                    "it is set up as a replica; stop that, and run RESET REPLICA ALL".into(),
                );
            } else if version.is_mariadb() != is_mariadb {
                return Err(
                    "MySQL and MariaDB do not share GTIDs; give a server of the source's kind"
                        .into(),
                );
            } else if uses_gtids(&mut server).await? != has_gtids {
                return Err("its gtid_mode differs from the source's; make them the same".into());
            }
            server.close().await;
            Fallible::Ok(version)
        };
        let version = checking.await.map_err(|it| format!("{url}: {it}"))?;
        Ok(Self {
            url,
            version,
            uses_gtids: has_gtids,
        })
    }

    /// Removes the traces of the copy, and records the source's GTIDs as applied.
    pub(super) async fn set_position(&self, checkpoint: &Checkpoint) -> Fallible {
        let mut server = Connection::open(&self.url).await?;
        server.allow_slow_queries();
        let (gtids, is_mariadb) = (&checkpoint.gtids, self.version.is_mariadb());
        let mut statements = vec![format!("DROP DATABASE {POSITION_DATABASE}")];
        // Without a binlog, only MySQL has anything to reset.
        if !is_mariadb || server.variable("log_bin").await?.as_deref() == Some("1") {
            let has_new_name = !is_mariadb && self.version.number >= 80_200;
            statements.push(
                if has_new_name {
                    "RESET BINARY LOGS AND GTIDS"
                } else {
                    "RESET MASTER"
                }
                .into(),
            );
        }
        let variable = if is_mariadb {
            "gtid_slave_pos"
        } else {
            "gtid_purged"
        };
        statements.extend(
            self.uses_gtids
                .then(|| format!("SET GLOBAL {variable} = '{gtids}'")),
        );
        for (done, statement) in statements.iter().enumerate() {
            server.query(statement).await.map_err(|error| {
                format!(
                    "{}: {error}. The rows are copied; to finish, run there: {}",
                    self.url,
                    statements[done..].join("; ")
                )
            })?;
        }
        server.close().await;
        Ok(())
    }

    /// The password is left for the user to fill in.
    pub(super) fn change_source(
        &self,
        relay: SocketAddr,
        subscription: &SubscriptionSettings,
        at: &Checkpoint,
    ) -> String {
        let (verb, prefix, replica) = match has_replica_words(self.version) {
            true => ("CHANGE REPLICATION SOURCE", "SOURCE", "REPLICA"),
            false => ("CHANGE MASTER", "MASTER", "SLAVE"),
        };
        let host = match relay.ip().is_unspecified() {
            true => rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
            false => relay.ip().to_string(),
        };
        let text = |it: &str| format!("'{}'", it.replace('\\', r"\\").replace('\'', "''"));
        let mut options = vec![
            format!("HOST = {}", text(&host)),
            format!("PORT = {}", relay.port()),
            format!("USER = {}", text(&subscription.name)),
        ];
        options.extend(
            subscription
                .password
                .as_ref()
                .map(|_| "PASSWORD = '<password>'".into()),
        );
        match self.uses_gtids {
            true if self.version.is_mariadb() => options.push("USE_GTID = slave_pos".into()),
            true => options.push("AUTO_POSITION = 1".into()),
            false => options.extend([
                format!("LOG_FILE = {}", text(&at.file)),
                format!("LOG_POS = {}", at.offset),
            ]),
        }
        let options = Vec::from_iter(options.iter().map(|it| format!("{prefix}_{it}"))).join(", ");
        format!("{verb} TO {options};\nSTART {replica};")
    }
}

fn has_replica_words(version: ServerVersion) -> bool {
    !version.is_mariadb() && version.number >= 80_023
}
