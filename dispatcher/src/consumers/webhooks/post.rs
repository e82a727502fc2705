//! Sends one webhook request, signed as Standard Webhooks specifies.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{Client, StatusCode, Url, header};
use secrecy::ExposeSecret;
use sha2::Sha256;
use std::time::Duration;
use turno_config::http::{USER_AGENT, create_client_builder};
use turno_config::{ConfigError, Secret, WebhookConfig};
use turno_types::text::describe_root_cause;
use turno_types::time::Time;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Never includes the URL, which may contain a secret.
#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    #[error(transparent)]
    Secret(#[from] ConfigError),
    #[error("its `url` is not an http or https URL")]
    InvalidUrl,
    #[error("its `secret` is not base64; make one with `echo whsec_$(openssl rand -base64 32)`")]
    InvalidSecret,
    #[error("{0}")]
    Transport(String),
    #[error("it answered {0}")]
    Status(StatusCode),
}

impl From<reqwest::Error> for WebhookError {
    fn from(error: reqwest::Error) -> Self {
        Self::Transport(describe_root_cause(&error.without_url()))
    }
}

pub struct WebhookClient {
    client: Client,
    url: Secret,
    secret: Secret,
}

impl WebhookClient {
    pub fn new(config: &WebhookConfig) -> Result<Self, WebhookError> {
        let client = create_client_builder().user_agent(USER_AGENT).timeout(REQUEST_TIMEOUT).build()?;
        let webhook_client = Self { client, url: config.url.clone(), secret: config.secret.clone() };
        webhook_client.resolve_secrets().map(|_| webhook_client)
    }

    pub async fn post_event(&self, id: &str, body: String) -> Result<(), WebhookError> {
        let (url, key) = self.resolve_secrets()?;
        let timestamp = Time::from_system_clock().as_millis() / 1000;
        let request = (self.client.post(url))
            .header(header::CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", compute_signature(&key, id, timestamp, &body));
        let status = request.body(body).send().await?.status();
        if status.is_success() { Ok(()) } else { Err(WebhookError::Status(status)) }
    }

    /// Resolves the URL and the signing key for each request, so that either can be rotated.
    fn resolve_secrets(&self) -> Result<(Url, Vec<u8>), WebhookError> {
        let [url, secret] = [&self.url, &self.secret].map(|secret| secret.resolve_text());
        let url = Url::parse(url?.expose_secret()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let key = decode_signing_key(secret?.expose_secret());
        Ok((url.ok_or(WebhookError::InvalidUrl)?, key.ok_or(WebhookError::InvalidSecret)?))
    }
}

fn decode_signing_key(secret: &str) -> Option<Vec<u8>> {
    STANDARD_PAD_INDIFFERENT.decode(secret.trim().trim_prefix("whsec_")).ok().filter(|key| !key.is_empty())
}

fn compute_signature(key: &[u8], id: &str, timestamp: i64, body: &str) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("a key may have any length");
    let tag = mac.chain_update(format!("{id}.{timestamp}.")).chain_update(body).finalize();
    format!("v1,{}", STANDARD.encode(tag.into_bytes()))
}
