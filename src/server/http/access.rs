//! Who may use the HTTP port, and how they connect.

use std::sync::Arc;

use base64::Engine;
use cdc::url::Secret;
use hyper::header::HeaderValue;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use crate::runtime::tls::Acceptor;

#[derive(Clone, Default)]
pub(crate) struct HttpAccess {
    /// Gives the current certificate, if the port uses TLS.
    pub tls: Option<Arc<dyn Fn() -> Acceptor + Send + Sync>>,
    /// The user and password for Basic authentication.
    pub login: Option<(String, Secret)>,
}

impl HttpAccess {
    /// Whether a request with this Authorization header may see the relay's state.
    pub(super) fn allows(&self, authorization: Option<&HeaderValue>) -> bool {
        let Some((user, password)) = &self.login else {
            return true;
        };
        let given = authorization.and_then(|it| {
            let (scheme, encoded) = it.to_str().ok()?.split_once(' ')?;
            let decoded = base64::engine::general_purpose::STANDARD.decode(encoded.trim());
            decoded
                .ok()
                .filter(|_| scheme.eq_ignore_ascii_case("basic"))
        });
        // Digests have one length, so the comparison's time tells nothing.
        let expected = digest(&SHA256, format!("{user}:{}", password.expose()).as_bytes());
        given.is_some_and(|it| {
            digest(&SHA256, &it)
                .as_ref()
                .ct_eq(expected.as_ref())
                .into()
        })
    }
}
