//! Posts messages to a URL, one request at a time, with Standard Webhooks signatures.

use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cdc::change::format::{MessageMeta, plain};
use cdc::diagnostic::Diagnostic;
use cdc::url::Secret;
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use ureq::http::Method;

use crate::SinkError;
use crate::http::{HttpClient, HttpRequest, HttpResponse, HttpSettings};
use crate::queue::broker::{ANY_TOPICS, Broker, BrokerRules, Message, MessageBatch, SendError};
use crate::reporter::Reporter;
use crate::settings::QueueFormat;

const DELAY_MIN: Duration = Duration::from_millis(100);
const DELAY_MAX: Duration = Duration::from_secs(30);
const RETRY_AFTER_MAX: Duration = Duration::from_secs(3600);
/// A shorter part of the path is taken to be no token.
const TOKEN_LEN_MIN: usize = 8;

/// The settings of a `webhook` sink.
#[derive(Debug, Clone)]
pub struct WebhookSettings {
    /// Its one URL ends before the path.
    pub http: HttpSettings,
    /// With the query. Either may hold a token, so messages leave it out.
    pub path: Secret,
    pub signing_key: Option<hmac::Key>,
    pub headers: Vec<(String, Secret)>,
}

pub(crate) struct Webhook {
    settings: WebhookSettings,
    format: QueueFormat,
    http: HttpClient,
    reporter: Rc<Reporter>,
    soft_len_max: usize,
}

impl WebhookSettings {
    fn request(&self, method: Method) -> HttpRequest {
        let request = HttpRequest::new(method, self.path.expose());
        (self.headers.iter()).fold(request, |request, (name, value)| {
            request.header(name, value.expose())
        })
    }

    /// Error pages often quote the path, so its tokens are removed from them.
    fn describe(&self, mut response: HttpResponse) -> String {
        let mut text = String::from_utf8_lossy(&response.body).into_owned();
        let parts = self.path.expose().split(['/', '?', '&', '=']);
        for token in parts.filter(|it| it.len() >= TOKEN_LEN_MIN) {
            text = text.replace(token, "***");
        }
        response.body = text.into_bytes();
        response.to_error().to_string()
    }
}

impl Webhook {
    pub(crate) fn new(
        settings: WebhookSettings,
        format: QueueFormat,
        reporter: Rc<Reporter>,
    ) -> Self {
        Self {
            http: HttpClient::new(settings.http.clone()),
            settings,
            format,
            reporter,
            soft_len_max: 0,
        }
    }

    /// Repeats the request, with the same body and id, until it is accepted or too large.
    async fn post(&mut self, body: Vec<u8>) -> Result<(), SendError> {
        // Not a hash of the body: two changes can look alike, and receivers drop a repeated id.
        let mut id = [0; 16];
        (SystemRandom::new().fill(&mut id))
            .map_err(|_| SendError::Other("the system gives no random numbers".into()))?;
        let id = format!("msg_{}", hex::encode(id));
        let content_type = match self.format {
            QueueFormat::CanalProtobuf => "application/x-protobuf",
            _ => "application/json",
        };
        let mut backoff = DELAY_MIN;
        loop {
            let time = (MessageMeta::now(0).nanos / 1_000_000_000).to_string();
            let mut request = (self
                .settings
                .request(Method::POST)
                .header("webhook-id", &id))
            .header("webhook-timestamp", &time);
            if let Some(key) = &self.settings.signing_key {
                let mut signer = hmac::Context::with_key(key);
                [id.as_bytes(), b".", time.as_bytes(), b".", &body]
                    .iter()
                    .for_each(|it| signer.update(it));
                request = request.header(
                    "webhook-signature",
                    &format!("v1,{}", STANDARD.encode(signer.sign())),
                );
            }
            let response = self
                .http
                .call(request.body(content_type, body.clone()))
                .await;
            let (delay, cause) = match response {
                Ok(it) if it.is_success() => return Ok(()),
                Ok(it) if it.status == 413 => return Err(SendError::TooLarge(body.len())),
                // The driver reads secrets from their files again before it reconnects.
                Ok(it) if matches!(it.status, 401 | 403) && it.retry_after.is_none() => {
                    return Err(SendError::Other(self.settings.describe(it)));
                }
                Ok(it) => (retry_after(&it), self.settings.describe(it)),
                Err(error) => (None, error.to_string()),
            };
            self.reporter.retrying(&cause);
            self.http.close();
            tokio::time::sleep(delay.unwrap_or_default().max(backoff)).await;
            backoff = DELAY_MAX.min(backoff * 2);
        }
    }

    /// Appends a message as an item of the body's array.
    fn put_item(&self, out: &mut Vec<u8>, message: Message<'_>) {
        if self.format == QueueFormat::CanalJson {
            return out.extend_from_slice(message.value.unwrap_or_default());
        }
        out.extend_from_slice(br#"{"topic":"#);
        plain::put_string(out, &message.topic.name);
        for (name, part) in [(r#","key":"#, message.key), (r#","value":"#, message.value)] {
            out.extend_from_slice(name.as_bytes());
            match part {
                Some(bytes) if self.format == QueueFormat::DebeziumAvro => {
                    plain::put_string(out, &STANDARD.encode(bytes))
                }
                _ => out.extend_from_slice(part.unwrap_or(b"null")),
            }
        }
        if !message.headers.0.is_empty() {
            let headers = message
                .headers
                .map(|(name, value)| (name, value.map(String::from_utf8_lossy)));
            out.extend_from_slice(br#","headers":"#);
            out.extend(serde_json::Value::from_iter(headers).to_string().bytes());
        }
        out.push(b'}');
    }
}

/// From a number of seconds, or a date.
fn retry_after(response: &HttpResponse) -> Option<Duration> {
    let text = response.retry_after.as_deref()?.trim();
    let until_date = || {
        let date = jiff::fmt::rfc2822::parse(text).ok()?.timestamp();
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    };
    Some(
        text.parse()
            .ok()
            .map(Duration::from_secs)
            .or_else(until_date)?
            .min(RETRY_AFTER_MAX),
    )
}

impl Broker for Webhook {
    const RULES: BrokerRules = BrokerRules {
        topics: ANY_TOPICS,
        wraps_partitions: true,
        takes_tombstones: true,
    };
    const MESSAGE_LEN_MAX: usize = 1 << 30;

    async fn open(&mut self, soft_len_max: usize) -> Result<(), SinkError> {
        self.soft_len_max = soft_len_max;
        Ok(())
    }

    async fn partitions(&mut self, _: &str) -> Result<u32, SinkError> {
        Ok(1)
    }

    async fn send(&mut self, batch: &Rc<MessageBatch>) -> Result<(), SendError> {
        let (mut body, mut item) = (Vec::new(), Vec::new());
        for message in batch.messages() {
            if self.format == QueueFormat::CanalProtobuf {
                self.post(message.value.unwrap_or_default().to_vec())
                    .await?;
                continue;
            }
            item.clear();
            self.put_item(&mut item, message);
            if !body.is_empty() && body.len() + item.len() + 2 > self.soft_len_max {
                body.push(b']');
                self.post(std::mem::take(&mut body)).await?;
            }
            body.push(if body.is_empty() { b'[' } else { b',' });
            body.extend_from_slice(&item);
        }
        if body.is_empty() {
            return Ok(());
        }
        body.push(b']');
        self.post(body).await
    }

    fn unconfirmed(&mut self) -> Result<usize, SendError> {
        Ok(0)
    }

    fn close(&mut self) {
        self.http.close();
    }
}

/// Only a POST could tell more, and that would deliver something.
pub(crate) async fn check(
    settings: &WebhookSettings,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), SinkError> {
    let mut http = HttpClient::new(settings.http.clone());
    let response = http.call(settings.request(Method::HEAD)).await?;
    diagnostics.push(Diagnostic::ok(format!(
        "{} answers HEAD with HTTP {}",
        http.url(),
        response.status
    )));
    Ok(())
}
