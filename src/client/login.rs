//! The client's half of the handshake.

use binlog::reader::ByteReader;
use cdc::protocol::mysql::ProtocolError;
use cdc::protocol::mysql::handshake::{
    self, AuthPlugin, Greeting, HandshakeResponse, Nonce, capability,
};
use cdc::url::{ServerUrl, SslMode};

use super::wire::PacketStream;
use super::{ClientError, read_reply};
use crate::runtime;
use crate::runtime::tls;

/// MySQL also names this at random for an account that does not exist, and says that access is
/// denied only once it is answered.
const SHA256_PLUGIN: &[u8] = b"sha256_password";
const SHA256_SEND_KEY: u8 = 1;

/// Logs in, and returns the server's version.
pub(super) async fn log_in(
    wire: &mut PacketStream,
    url: &ServerUrl,
    ssl_mode: SslMode,
    program: &str,
) -> Result<String, ClientError> {
    let greeting = Greeting::parse(&read_reply(wire).await?)?;
    let mut capabilities = capability::COMMON & (greeting.capabilities | capability::LONG_PASSWORD);
    if ssl_mode != SslMode::Disabled && greeting.capabilities & capability::SSL != 0 {
        capabilities |= capability::SSL;
        wire.send(&HandshakeResponse::ssl_request(capabilities))
            .await?;
        let url = ServerUrl {
            ssl_mode,
            ..url.clone()
        };
        let handshake = runtime::spawn_blocking(move || tls::client_handshake(&url)).await;
        let handshake = handshake.map_err(ClientError::Tls)?;
        wire.start_tls(handshake).await.map_err(ClientError::Tls)?;
    } else if !matches!(ssl_mode, SslMode::Disabled | SslMode::Preferred) {
        return Err(ClientError::Unsupported(
            "the server does not offer TLS; give it a certificate, or remove ssl-mode \
             from the URL"
                .into(),
        ));
    }

    let password = url.password.expose();
    let mut nonce = greeting.nonce;
    let login = HandshakeResponse {
        capabilities,
        user: url.user.clone(),
        proof: greeting.plugin.proof(&nonce, password),
        plugin: Some(greeting.plugin),
        program: program.into(),
    };
    wire.send(&login.encode()).await?;
    loop {
        match &read_reply(wire).await?[..] {
            [0, ..] => return Ok(greeting.version),
            [handshake::AUTH_MORE_DATA, handshake::SHA2_ACCEPTED] => {}
            [handshake::AUTH_MORE_DATA, handshake::SHA2_NEEDS_PASSWORD] => {
                send_password(wire, password, &nonce, handshake::SHA2_SEND_KEY).await?;
            }
            [handshake::AUTH_SWITCH, request @ ..] => {
                let mut request = ByteReader::new(request);
                let name = request.until_nul();
                if name == SHA256_PLUGIN {
                    nonce = request.array().map_err(ProtocolError::from)?;
                    send_password(wire, password, &nonce, SHA256_SEND_KEY).await?;
                    continue;
                }
                let plugin = AuthPlugin::named(name).ok_or_else(|| unsupported_plugin(name))?;
                nonce = request.array().map_err(ProtocolError::from)?;
                wire.send(&plugin.proof(&nonce, password)).await?;
            }
            _ => return Err(ProtocolError("an unknown step in the login".into()).into()),
        }
    }
}

/// An account's first `caching_sha2_password` login needs the password itself: inside TLS, or
/// else encrypted with the server's RSA key.
async fn send_password(
    wire: &mut PacketStream,
    password: &str,
    nonce: &Nonce,
    key_request: u8,
) -> Result<(), ClientError> {
    let mut secret: Vec<u8> = password.bytes().chain([0]).collect();
    if !wire.socket.is_encrypted() && !password.is_empty() {
        wire.send(&[key_request]).await?;
        let key = read_reply(wire).await?;
        secret
            .iter_mut()
            .zip(nonce.iter().cycle())
            .for_each(|(byte, mask)| *byte ^= mask);
        secret = mysql_common::crypto::encrypt(&secret, key.get(1..).unwrap_or_default()).map_err(
            |error| {
                ClientError::Unsupported(format!(
                    "the password cannot be encrypted with the server's RSA key ({error}); \
                     connect with TLS"
                ))
            },
        )?;
    }
    Ok(wire.send(&secret).await?)
}

fn unsupported_plugin(name: &[u8]) -> ClientError {
    let name = if name.is_empty() {
        b"mysql_old_password"
    } else {
        name
    };
    ClientError::Unsupported(format!(
        "the account uses the authentication plugin `{}`; change it to caching_sha2_password or \
         mysql_native_password",
        name.escape_ascii()
    ))
}
