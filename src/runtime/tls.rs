//! TLS settings for both ends.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};

/// A certificate chain and its key, ready to accept connections.
#[derive(Clone)]
pub struct Acceptor(Arc<ServerConfig>);

impl Acceptor {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<_, _>>()
            .map_err(|error| format!("the certificate is not valid PEM ({error})"))?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|error| format!("the key is not an unencrypted PEM key ({error})"))?;
        let mut config = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| error.to_string())?;
        config.send_tls13_tickets = 0;
        Ok(Self(Arc::new(config)))
    }

    pub fn session(&self) -> io::Result<rustls::Connection> {
        rustls::ServerConnection::new(Arc::clone(&self.0))
            .map(Into::into)
            .map_err(io::Error::other)
    }
}

/// A new certificate and its key, both in PEM.
pub fn self_signed() -> Result<(String, String), rcgen::Error> {
    let key = rcgen::KeyPair::generate()?;
    let mut parameters = rcgen::CertificateParams::new(["localhost".into(), "127.0.0.1".into()])?;
    parameters
        .distinguished_name
        .push(rcgen::DnType::CommonName, "binrelay");
    Ok((parameters.self_signed(&key)?.pem(), key.serialize_pem()))
}

/// A client session that encrypts without checking whose certificate it sees, like MySQL's
/// `PREFERRED` and `REQUIRED` modes: servers make their own certificates by default.
pub fn unverified_session(host: &str) -> io::Result<rustls::Connection> {
    let provider = ring::default_provider();
    let verifier = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
    let config = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    rustls::ClientConnection::new(Arc::new(config), name)
        .map(Into::into)
        .map_err(io::Error::other)
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

/// A signature by a key that nobody vouches for proves nothing, and checking it would refuse the
/// version 1 certificates that MySQL's manual has people make.
impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
