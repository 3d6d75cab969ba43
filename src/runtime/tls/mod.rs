//! TLS for both ends.

mod handshake;
mod records;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use cdc::url::ServerUrl;
pub(crate) use handshake::Handshake;
pub(super) use records::RecordLayer;
use rustls::ServerConfig;
use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::UnbufferedServerConnection;
use sinks::tls::{client_config, provider};

/// A certificate chain and its key, ready to accept connections.
#[derive(Clone)]
pub(crate) struct Acceptor(Arc<ServerConfig>);

impl Acceptor {
    pub(crate) fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<_, _>>()
            .map_err(|error| format!("the certificate is not valid PEM ({error})"))?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|error| format!("the key is not an unencrypted PEM key ({error})"))?;
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| error.to_string())?;
        config.send_tls13_tickets = 0;
        config.enable_secret_extraction = true;
        Ok(Self(Arc::new(config)))
    }

    /// For connections on tokio.
    pub(crate) fn for_tokio(self) -> tokio_rustls::TlsAcceptor {
        self.0.into()
    }

    pub(crate) fn handshake(&self) -> io::Result<Handshake> {
        UnbufferedServerConnection::new(Arc::clone(&self.0))
            .map(Into::into)
            .map_err(io::Error::other)
    }
}

/// A new certificate and its key, both in PEM.
pub(crate) fn self_signed() -> Result<(String, String), rcgen::Error> {
    let key = rcgen::KeyPair::generate()?;
    let mut parameters = rcgen::CertificateParams::new(["localhost".into(), "127.0.0.1".into()])?;
    parameters
        .distinguished_name
        .push(rcgen::DnType::CommonName, "binrelay");
    Ok((parameters.self_signed(&key)?.pem(), key.serialize_pem()))
}

/// Starts the client side of a connection to `url`. May block to read CA certificates.
pub(crate) fn client_handshake(url: &ServerUrl) -> io::Result<Handshake> {
    let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
    let mut config = client_config(url)?;
    config.enable_secret_extraction = true;
    UnbufferedClientConnection::new(Arc::new(config), name)
        .map(Into::into)
        .map_err(io::Error::other)
}
