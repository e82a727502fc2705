//! Access tokens from the client credentials grant (RFC 6749, section 4.4).

use super::client::{self, HttpClients};
use super::request;
use super::response::{BodyLimits, read_response};
use super::status::convert_error_response;
use crate::tools::call::with_immediate_retry;
use crate::tools::secrets::SecretRegistry;
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;
use turno_config::action::{ClientAuth, OAuthConfig};
use turno_types::json::Json;
use turno_types::tool::{Effect, ToolError, ToolErrorKind};

const MAX_RESPONSE_BYTES: usize = 64 * 1024;

pub struct TokenCache {
    oauth: OAuthConfig,
    /// Locked while a token is fetched, so that concurrent calls share one request.
    current: Mutex<Option<AccessToken>>,
}

#[derive(Clone)]
pub struct AccessToken {
    pub access_token: SecretString,
    pub header: HeaderValue,
    /// Whether the endpoint has ever accepted the token.
    was_accepted: Arc<AtomicBool>,
    renew_at: Instant,
}

impl TokenCache {
    pub fn new(oauth: OAuthConfig) -> Self {
        Self { oauth, current: Mutex::default() }
    }

    pub async fn get_token(&self, clients: &HttpClients, secrets: &SecretRegistry) -> Result<AccessToken, ToolError> {
        let mut current = self.current.lock().await;
        if let Some(token) = current.as_ref().filter(|token| Instant::now() < token.renew_at) {
            return Ok(token.clone());
        }
        let token = self.fetch_token(clients, secrets).await.map_err(|error| ToolError {
            // Whatever the outcome of the token request, the call itself was not sent.
            kind: match error.kind {
                ToolErrorKind::Rejected | ToolErrorKind::Unauthorized => ToolErrorKind::Unauthorized,
                _ => ToolErrorKind::NotSent,
            },
            message: format!("no OAuth token; check the keys of `oauth`: {}", error.message),
            ..error
        })?;
        Ok(current.insert(token).clone())
    }

    /// Records whether the receiver accepted `token`. A token can be revoked before it expires, so the rejection of one
    /// that has worked is retried immediately with a new one; only the rejection of a new token stays `Unauthorized`.
    pub fn record_outcome<T>(&self, token: &AccessToken, outcome: Result<T, ToolError>) -> Result<T, ToolError> {
        match outcome {
            Err(error) if error.kind == ToolErrorKind::Unauthorized => {
                self.invalidate_token(token);
                let was_revoked = token.was_accepted.load(Relaxed);
                Err(if was_revoked {
                    with_immediate_retry(ToolError { kind: ToolErrorKind::RateLimited, ..error })
                } else {
                    error
                })
            }
            Ok(_) | Err(ToolError { kind: ToolErrorKind::Failed, .. }) => {
                token.was_accepted.store(true, Relaxed);
                outcome
            }
            Err(_) => outcome,
        }
    }

    fn invalidate_token(&self, rejected_token: &AccessToken) {
        // If the lock is held, its holder is fetching a new token, or will be rejected too and invalidate this one.
        if let Ok(mut current) = self.current.try_lock() {
            current.take_if(|token| token.header == rejected_token.header);
        }
    }

    async fn fetch_token(&self, clients: &HttpClients, secrets: &SecretRegistry) -> Result<AccessToken, ToolError> {
        #[derive(Deserialize)]
        struct Grant {
            access_token: String,
            /// Some servers quote it.
            expires_in: Option<Json>,
        }
        let OAuthConfig { token_url, client_id, client_secret, scope, audience, client_auth } = &self.oauth;
        let id = secrets.resolve_secret(client_id)?;
        let secret = secrets.resolve_secret(client_secret)?;
        let id = id.expose_secret();
        let secret = secret.expose_secret();
        let mut form = vec![("grant_type", "client_credentials")];
        form.extend(scope.as_deref().map(|scope| ("scope", scope)));
        form.extend(audience.as_deref().map(|audience| ("audience", audience)));
        let mut request =
            clients.get_write_client()?.post(request::parse_url(secrets.resolve_secret(token_url)?.expose_secret())?);
        match client_auth {
            ClientAuth::Body => form.extend([("client_id", id), ("client_secret", secret)]),
            ClientAuth::Basic => {
                let encode_text = |text: &str| String::from_iter(url::form_urlencoded::byte_serialize(text.as_bytes()));
                request = request.basic_auth(encode_text(id), Some(encode_text(secret)));
            }
        }

        let requested_at = Instant::now();
        let response = request.header(ACCEPT, "application/json").form(&form).send().await;
        let response = response.map_err(|error| client::classify_transport_error(&error.without_url()))?;
        let deadline = requested_at + Duration::from_secs(30);
        let response = read_response(response, BodyLimits::from_max_bytes(MAX_RESPONSE_BYTES), deadline, None).await;
        if !response.status.is_success() {
            return Err(convert_error_response(response, Effect::Read));
        }
        let body = response.body.text;
        let build_missing_token_error = |_| ToolErrorKind::Unknown.with_message("the response has no `access_token`");
        let Grant { access_token, expires_in } = serde_json::from_str(&body).map_err(build_missing_token_error)?;
        let seconds = expires_in.and_then(|seconds| seconds.as_str().trim_matches('"').parse::<u32>().ok());
        let renew_at = requested_at + Duration::from_secs(seconds.unwrap_or(3600).into()).mul_f64(0.9);
        let header = request::parse_header_value(&AUTHORIZATION, &format!("Bearer {access_token}"))?;
        secrets.register_values([access_token.clone()]);
        Ok(AccessToken { access_token: access_token.into(), header, was_accepted: Arc::default(), renew_at })
    }
}
