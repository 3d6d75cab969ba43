//! An HTTP and HTTPS client for sinks. It makes one request at a time, with a timeout and a limit
//! on the response size.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cdc::url::Secret;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use ureq::http::{self, Method};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::SinkError;
use crate::tls;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);
/// A response may contain a whole row.
const RESPONSE_LEN_MAX: u64 = 256 << 20;
const QUOTED_CHARS_MAX: usize = 500;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');

/// Where an HTTP target is, and how to connect to it.
#[derive(Debug, Clone)]
pub struct HttpSettings {
    /// At least one URL, without credentials or a trailing slash. The next is used after a failure.
    pub urls: Vec<String>,
    /// The value of the `Authorization` header.
    pub authorization: Option<Secret>,
    /// `None` trusts the system's CA certificates.
    pub ca_file: Option<PathBuf>,
    pub timeout: Duration,
}

/// A request whose path is relative to the current server's URL.
pub struct HttpRequest {
    method: Method,
    path: String,
    headers: Vec<(String, String)>,
    body: Option<Vec<u8>>,
}

impl HttpRequest {
    pub fn new(method: Method, path: impl Into<String>) -> Self {
        Self {
            method,
            path: path.into(),
            headers: vec![("Accept".into(), "application/json".into())],
            body: None,
        }
    }

    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn body(mut self, kind: &'static str, body: Vec<u8>) -> Self {
        self.body = Some(body);
        self.header("Content-Type", kind)
    }

    pub fn json(self, body: &serde_json::Value) -> Self {
        self.body("application/json", body.to_string().into_bytes())
    }
}

/// A complete response, with any status.
pub struct HttpResponse {
    pub status: u16,
    pub location: Option<String>,
    pub retry_after: Option<String>,
    pub body: Vec<u8>,
    url: String,
}

impl HttpResponse {
    pub(crate) fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Whether the server, or a proxy in front of it, denies this request to this account.
    pub(crate) fn is_denied(&self) -> bool {
        matches!(self.status, 403 | 405 | 501)
    }

    pub fn summary(&self) -> String {
        format!("HTTP {} {}", self.status, self.message())
            .trim_end()
            .to_owned()
    }

    /// The start of the body, on one line and without any Java stack trace.
    pub fn message(&self) -> String {
        let start = &self.body[..self.body.len().min(4 * QUOTED_CHARS_MAX)];
        let text = String::from_utf8_lossy(start);
        let lines = text.lines().take_while(|line| !line.starts_with("\tat "));
        let text = lines.map(str::trim).collect::<Vec<_>>().join(" ");
        format!("{:.QUOTED_CHARS_MAX$}", text.trim())
    }

    /// A transient error, for a response that is about the server and not about a row.
    pub(super) fn to_error(&self) -> SinkError {
        let (url, status) = (&self.url, self.status);
        SinkError::Transient(match status {
            401 => format!(
                "{url} refused the credentials (HTTP 401); check the sink's \
                            credentials"
            ),
            _ => format!("{url} answered HTTP {status}: {}", self.message()),
        })
    }

    pub(super) fn success(self) -> Result<Self, SinkError> {
        match self.is_success() {
            true => Ok(self),
            false => Err(self.to_error()),
        }
    }

    /// Parses the JSON body. Fails unless the status is a success.
    pub(super) fn parse<'a, T: serde::Deserialize<'a>>(&'a self) -> Result<T, SinkError> {
        if !self.is_success() {
            return Err(self.to_error());
        }
        serde_json::from_slice(&self.body)
            .map_err(|error| self.invalid_response(&error.to_string()))
    }

    pub(super) fn invalid_response(&self, cause: &str) -> SinkError {
        SinkError::Transient(format!(
            "the reply of {} is not understood ({cause}); check the sink's `url`",
            self.url
        ))
    }
}

/// Percent-encodes one segment of a path.
pub(crate) fn escape_segment(name: impl AsRef<[u8]>) -> String {
    percent_encode(name.as_ref(), ESCAPED).to_string()
}

/// A client that fails over between the configured URLs.
pub struct HttpClient {
    settings: HttpSettings,
    current: usize,
    agent: Option<ureq::Agent>,
}

impl HttpClient {
    pub fn new(settings: HttpSettings) -> Self {
        Self {
            settings,
            current: 0,
            agent: None,
        }
    }

    pub fn url(&self) -> &str {
        &self.settings.urls[self.current]
    }

    /// Closes the connection. The next request goes to the next server.
    pub fn close(&mut self) {
        self.agent = None;
        self.current = (self.current + 1) % self.settings.urls.len();
    }

    /// Returns the response whatever its status.
    pub(super) async fn call(&mut self, request: HttpRequest) -> Result<HttpResponse, SinkError> {
        let url = self.url().to_owned();
        let failure = |cause: String| SinkError::Transient(format!("cannot use {url}: {cause}"));
        let agent = (self.agent.take()).map_or_else(|| agent(&self.settings), Ok);
        let agent = (self
            .agent
            .insert(agent.map_err(|it| failure(it.to_string()))?))
        .clone();
        let (base, authorization) = (url.clone(), self.settings.authorization.clone());
        // ureq blocks, and an unresponsive server must not delay shutdown.
        let call = move || exchange(&agent, base, request, authorization.as_ref());
        let response = tokio::task::spawn_blocking(call).await;
        let response = response.map_err(|error| failure(error.to_string()))?;
        response.map_err(|error| {
            let cause = error.to_string();
            failure(match cause.contains("certificate") {
                true => format!(
                    "{cause}; give its CA certificate in `ca_file`, and use the host \
                                 name that its certificate has"
                ),
                false => cause,
            })
        })
    }
}

fn agent(settings: &HttpSettings) -> std::io::Result<ureq::Agent> {
    let mut authorities = Vec::new();
    if settings.urls.iter().any(|url| url.starts_with("https:")) {
        let found = tls::certificates(settings.ca_file.as_deref())?;
        authorities.extend(found.iter().map(|it| Certificate::from_der(it).to_owned()));
    }
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::from(authorities))
        .unversioned_rustls_crypto_provider(Arc::new(tls::provider()));
    // Rows and credentials must go only to the configured servers, so ignore redirects and proxy
    // variables.
    let config = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(None)
        .user_agent(concat!("binrelay/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(CONNECT_TIME_MAX.min(settings.timeout)))
        .timeout_global(Some(settings.timeout))
        .tls_config(tls.build());
    Ok(config.build().new_agent())
}

fn exchange(
    agent: &ureq::Agent,
    url: String,
    request: HttpRequest,
    authorization: Option<&Secret>,
) -> Result<HttpResponse, ureq::Error> {
    let mut head = http::Request::builder()
        .method(request.method)
        .uri(format!("{url}{}", request.path));
    let authorization_header = authorization.map(|it| ("Authorization", it.expose()));
    for (name, value) in request
        .headers
        .iter()
        .map(|it| (&*it.0, &*it.1))
        .chain(authorization_header)
    {
        head = head.header(name, value);
    }
    let mut response = match request.body {
        Some(body) => agent.run(head.body(body)?)?,
        None => agent.run(head.body(())?)?,
    };
    let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
    Ok(HttpResponse {
        status: response.status().as_u16(),
        location: header("Location"),
        retry_after: header("Retry-After"),
        body: (response.body_mut().with_config().limit(RESPONSE_LEN_MAX)).read_to_vec()?,
        url,
    })
}
