//! The server's half of the handshake. The user name is the name of a subscription.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use binlog::format::ServerVersion;
use cdc::protocol::mysql::handshake::{
    self, AuthPlugin, Greeting, HandshakeResponse, Nonce, capability,
};
use cdc::protocol::mysql::reply::{self, ServerError};

use super::MySqlConnection;
use super::query::UserVariables;
use crate::client::wire::PacketStream;
use crate::server::{Core, Password, ServedSource, ServedSubscription};
use crate::{limits, runtime};

const OFFERED: u32 =
    capability::COMMON | capability::SSL | capability::CONNECT_WITH_DB | capability::LONG_AUTH_DATA;
const FIRST_CONTACT_TIME_MAX: std::time::Duration = std::time::Duration::from_secs(3);

/// Authenticates the client. `None` if it was refused, and has been told why.
pub(super) async fn accept(
    core: Rc<Core>,
    wire: &mut PacketStream,
    peer: SocketAddr,
    greeting_source: &Arc<ServedSource>,
) -> io::Result<Option<MySqlConnection>> {
    let outcome = match handshake(&core, wire, peer, greeting_source).await {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            let message = format!("{error}; see `login_packet_size` in [limits]");
            Err(ServerError::new(ServerError::BAD_HANDSHAKE, message))
        }
        outcome => outcome?,
    };
    match outcome {
        Ok((subscription, program)) => {
            wire.send(&reply::OK).await?;
            Ok(Some(MySqlConnection {
                batch_cache: core.batch_cache(&subscription.source),
                core,
                subscription,
                peer,
                program,
                variables: UserVariables::default(),
                database: None,
                tls_version: wire.socket.tls_version(),
                view: None,
                has_asked_time: false,
                is_registered: false,
            }))
        }
        Err(refusal) => wire.send(&refusal.encode()).await.map(|()| None),
    }
}

async fn handshake(
    core: &Core,
    wire: &mut PacketStream,
    peer: SocketAddr,
    greeting_source: &Arc<ServedSource>,
) -> io::Result<Result<(Arc<ServedSubscription>, String), ServerError>> {
    wait_for_first_contact(greeting_source).await;
    let version = match served_version(greeting_source) {
        Ok(version) => version,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let greeting = greeting(version, core.subscription_set().needs_tls)?;
    wire.send(&greeting.encode()).await?;
    let mut payload = wire.receive(limits::get().login_packet_size).await?;
    if HandshakeResponse::is_ssl_request(&payload) {
        let handshake = core.subscription_set().tls.handshake()?;
        wire.start_tls(handshake).await?;
        payload = wire.receive(limits::get().login_packet_size).await?;
    }
    if core.subscription_set().require_tls && !wire.socket.is_encrypted() {
        let message = "binrelay requires TLS; connect with SOURCE_SSL=1 or --ssl-mode=REQUIRED";
        return Ok(Err(ServerError::new(
            ServerError::INSECURE_TRANSPORT,
            message,
        )));
    }
    let mut response = match HandshakeResponse::parse(&payload, OFFERED) {
        Ok(response) => response,
        Err(error) => return Ok(Err(ServerError::new(ServerError::BAD_HANDSHAKE, error.0))),
    };
    let subscription = core
        .subscription_set()
        .subscriptions
        .get(&response.user)
        .cloned();
    let subscription = subscription.as_ref();
    let password = subscription.and_then(|subscription| subscription.password.as_ref());
    let plugin = Some(response.plugin.unwrap_or(greeting.plugin))
        .filter(|plugin| password.is_none_or(|password| password.supports(*plugin)))
        .unwrap_or(AuthPlugin::Native);
    // A client with another plugin has sent no usable proof, and waits for an auth switch.
    let has_sent_proof = response.plugin == Some(greeting.plugin) && plugin == greeting.plugin;
    if !has_sent_proof && response.capabilities & capability::PLUGIN_AUTH != 0 {
        wire.send(&plugin.switch_request(&greeting.nonce)).await?;
        response.proof = wire.receive(limits::get().login_packet_size).await?;
    }

    let is_correct = |it: &Password| it.accepts_mysql(plugin, &greeting.nonce, &response.proof);
    let refusal = subscription.map_or(Some("there is no such subscription"), |subscription| {
        subscription.authorize(peer, is_correct).err()
    });
    let (None, Some(subscription)) = (refusal, subscription) else {
        // The client is not told which, so that it cannot discover subscription names.
        let (user, cause) = (&response.user, refusal.unwrap_or_default());
        tracing::warn!("authentication failed for {user:?} from {peer}: {cause}");
        let message = format!(
            "Access denied for user '{user}'; connect with a subscription's name and password"
        );
        return Ok(Err(ServerError::new(ServerError::ACCESS_DENIED, message)));
    };
    if let Some(key) = subscription.changes.first_stream_filter() {
        let message = format!(
            "Subscription '{}' has `{key}`, which the MySQL port cannot apply; use a \
             subscription without it",
            subscription.name
        );
        tracing::warn!("refused a connection from {peer}: {message}");
        return Ok(Err(ServerError::new(ServerError::ACCESS_DENIED, message)));
    }
    wait_for_first_contact(&subscription.source).await;
    if let Err(refusal) = check_source(&subscription.source, &greeting) {
        return Ok(Err(refusal));
    }
    if plugin == AuthPlugin::CachingSha2 && response.proof.len() > 1 {
        wire.queue(&[handshake::AUTH_MORE_DATA, handshake::SHA2_ACCEPTED]);
    }
    Ok(Ok((Arc::clone(subscription), response.program)))
}

/// A refused replica retries only after a minute, so a relay that has just started lets it wait.
async fn wait_for_first_contact(source: &ServedSource) {
    let first_file = source.log.watch().until(|| source.log.end().is_some());
    runtime::timeout(FIRST_CONTACT_TIME_MAX, first_file).await;
}

/// The source's version, which decides what clients ask and expect.
pub(super) fn served_version(source: &ServedSource) -> Result<String, ServerError> {
    match (source.log.server(), source.log.end()) {
        (Some((_, server)), Some(_)) if server.version.ends_with("-binrelay") => Ok(server.version),
        (Some((_, server)), Some(_)) => Ok(format!("{}-binrelay", server.version)),
        // Replicas retry after this error code.
        _ => Err(ServerError::new(
            ServerError::TOO_MANY_CONNECTIONS,
            format!(
                "binrelay has not reached its source `{}` yet; see its log",
                source.name
            ),
        )),
    }
}

/// The greeting precedes the user name, so it may have announced another source's version.
fn check_source(source: &ServedSource, greeting: &Greeting) -> Result<(), ServerError> {
    let version = ServerVersion::parse(&served_version(source)?);
    if version.flavor == ServerVersion::parse(&greeting.version).flavor {
        return Ok(());
    }
    let message = format!(
        "this port announces version {}, and source `{1}` is another kind of server; set `listen` in \
         [source.{1}] and connect there",
        greeting.version, source.name
    );
    Err(ServerError::new(ServerError::NOT_SUPPORTED, message))
}

fn greeting(version: String, needs_tls: bool) -> io::Result<Greeting> {
    static CONNECTIONS: AtomicU32 = AtomicU32::new(1);
    let mut random = Nonce::default();
    getrandom::fill(&mut random)?;
    let parsed = ServerVersion::parse(&version);
    let has_sha2 = !parsed.is_mariadb() && parsed.number >= 80_000;
    // The tools that came with older servers take TLS if it is offered, and then fail on TLS 1.2.
    let offers_tls = needs_tls || parsed.number >= 50_728;
    Ok(Greeting {
        version,
        connection_id: CONNECTIONS.fetch_add(1, Ordering::Relaxed),
        // Clients treat the nonce as text.
        nonce: random.map(|byte| b'0' + byte % 64),
        capabilities: if offers_tls {
            OFFERED
        } else {
            OFFERED & !capability::SSL
        },
        plugin: if has_sha2 {
            AuthPlugin::CachingSha2
        } else {
            AuthPlugin::Native
        },
    })
}
