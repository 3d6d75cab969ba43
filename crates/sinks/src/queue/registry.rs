//! A client of a schema registry with Confluent's API.

use cdc::diagnostic::Diagnostic;
use serde::Deserialize;
use serde_json::json;
use ureq::http::Method;

use crate::SinkError;
use crate::http::{HttpClient, HttpRequest, HttpSettings, escape_segment};

const CONTENT_TYPE: &str = "application/vnd.schemaregistry.v1+json";

/// The `schema_registry` setting.
#[derive(Debug, Clone)]
pub struct RegistrySettings {
    pub http: HttpSettings,
    /// False if schemas are only looked up.
    pub registers: bool,
}

/// A schema under a subject's name.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Subject {
    pub name: String,
    pub schema: String,
}

pub(super) struct Registry {
    pub http: HttpClient,
    registers: bool,
}

impl Registry {
    pub(super) fn new(settings: &RegistrySettings) -> Self {
        Self {
            http: HttpClient::new(settings.http.clone()),
            registers: settings.registers,
        }
    }

    pub(super) async fn id_of(
        &mut self,
        Subject { name, schema }: &Subject,
    ) -> Result<u32, SinkError> {
        #[derive(Deserialize)]
        struct Registered {
            id: u32,
        }
        let path = format!(
            "/subjects/{}{}",
            escape_segment(name),
            if self.registers { "/versions" } else { "" }
        );
        let body = json!({ "schema": schema }).to_string().into_bytes();
        let response = (self
            .http
            .call(HttpRequest::new(Method::POST, path).body(CONTENT_TYPE, body)))
        .await?;
        let remedy = match response.status {
            409 => {
                "lower the subject's compatibility level, or send the table to a new topic with `route`"
            }
            403 => "let the account read and write the subject",
            404 if !self.registers => "register it, or set auto_register = true",
            422 => "exclude the column that the registry names",
            _ => return Ok(response.parse::<Registered>()?.id),
        };
        let message = format!(
            "the schema registry has refused the schema for {name} ({}); {remedy}",
            response.summary()
        );
        tracing::debug!("the schema for {name} is {schema}");
        Err(SinkError::Blocked(message))
    }
}

pub(crate) async fn check(settings: &RegistrySettings) -> Diagnostic {
    let mut http = HttpClient::new(settings.http.clone());
    let response = http.call(HttpRequest::get("/subjects")).await;
    match response.and_then(|it| it.parse::<Vec<String>>()) {
        Ok(_) => Diagnostic::ok(format!(
            "connected to the schema registry at {}",
            http.url()
        )),
        Err(error) => Diagnostic::error(format!("the schema registry: {error}")),
    }
}
