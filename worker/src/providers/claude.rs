//! The client of the Messages API.

use super::api::{ApiClient, ApiSession};
use super::batches::MessageBatchClient;
use super::error::read_body_prefix;
use super::stream::ResponseAssembler;
use super::{Billing, ModelProvider, ProviderError, ProviderErrorKind, ProviderRequest, ProviderResponse, probe};
use async_trait::async_trait;
use indexmap::IndexMap;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Response};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::fmt::Write;
use std::time::Duration;
use tokio::time::timeout;
use turno_config::{self as config, ConfigError};
use turno_types::json::Json;
use url::Url;

/// How long to wait for the end of the body after `message_stop`.
const BODY_DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
/// These requests have no side effect, so resending is safe. The pool may hold two stale connections in a row.
const MAX_RESENDS: u32 = 2;
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// The keys of a request template that `count_tokens` accepts. It rejects the others, such as `metadata`.
const COUNT_PARAMETERS: [&str; 7] =
    ["model", "system", "tools", "tool_choice", "thinking", "output_config", "cache_control"];

/// The [`ModelProvider`] for the Anthropic API and compatible servers.
pub struct ClaudeProvider {
    api: ApiClient,
    messages_url: Url,
}

#[async_trait]
impl ModelProvider for ClaudeProvider {
    async fn send_request(
        &self,
        request: ProviderRequest,
        on_text: &mut (dyn for<'a> FnMut(&'a str) + Send),
    ) -> Result<ProviderResponse, ProviderError> {
        let session = self.api.acquire_session().await?;
        self.stream_message(&session, request, on_text).await.map_err(|error| session.redact_error(error))
    }

    async fn count_tokens(&self, request: ProviderRequest) -> Result<Option<u64>, ProviderError> {
        let session = self.api.acquire_session().await?;
        let token_count = request_token_count(&session, request).await;
        token_count.map_err(|error| ProviderError { billing: Billing::Free, ..session.redact_error(error) })
    }

    fn get_batch_client(&self) -> Option<MessageBatchClient<'_>> {
        Some(MessageBatchClient::new(&self.api))
    }
}

impl ClaudeProvider {
    /// Validates `config` and resolves its secrets. Sends no request.
    pub fn new(config: &config::ModelConfig) -> Result<Self, ConfigError> {
        let provider = Self::new_without_key_check(config)?;
        provider.api.check_secrets().map(|()| provider)
    }

    /// Does not require an API key, for a worker that is started for a manual tool call. If it claims another task and
    /// has no key, that task waits.
    pub fn new_without_key_check(config: &config::ModelConfig) -> Result<Self, ConfigError> {
        let api = ApiClient::new(config)?;
        Ok(Self { messages_url: api.build_url(&["messages"]), api })
    }

    /// Checks the credentials and that `model` exists, which is not billed. Returns a description of its availability.
    pub async fn check_model(&self, model: &str) -> Result<String, ProviderError> {
        let session = self.api.create_session()?;
        match timeout(CHECK_TIMEOUT, self.fetch_model_description(&session, model)).await {
            Ok(Ok(description)) => Ok(session.redact_secrets(description)),
            Ok(Err(error)) => Err(session.redact_error(error)),
            Err(_) => Err(ProviderErrorKind::Transient
                .with_message(format!("the model's API did not answer within {CHECK_TIMEOUT:?}"))),
        }
    }

    /// Validates an agent's request parameters with `count_tokens`, which is not billed. Returns the API's error if it
    /// accepts a minimal request for the same model and rejects one with `request_template`.
    pub async fn find_request_error(&self, request_template: Json) -> Option<String> {
        let session = self.api.create_session().ok()?;
        let model = parse_model_name(&request_template);
        let validation = async {
            let api_error = probe::send_count(&session, probe::build_request(request_template)).await.ok()?.err()?;
            probe::send_minimal_count(&session, &model).await.ok()?.ok()?;
            api_error.is_unrecognized_bad_request().then(|| session.redact_error(api_error.into()).to_string())
        };
        timeout(CHECK_TIMEOUT, validation).await.ok()?
    }

    async fn stream_message(
        &self,
        session: &ApiSession<'_>,
        request: ProviderRequest,
        on_text: &mut (dyn FnMut(&str) + Send),
    ) -> Result<ProviderResponse, ProviderError> {
        let request_template = request.request_template.clone();
        let mut assembler = ResponseAssembler::new(request.max_tokens);
        let result = session
            .send_request(Method::POST, &self.messages_url, Some(request.into_body(true).into()), MAX_RESENDS)
            .await;
        let mut response = match result.map_err(|error| assembler.attach_billing(error))? {
            Ok(response) => response,
            Err(api_error) => {
                let model = parse_model_name(&request_template);
                return Err(Box::pin(probe::diagnose_message_error(session, &model, api_error)).await);
            }
        };
        let content_type =
            response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if !content_type.get(..17).is_some_and(|content_type| content_type.eq_ignore_ascii_case("text/event-stream")) {
            let message = format!(
                "the response has content type {content_type:?} instead of text/event-stream; check model.base_url"
            );
            return Err(ProviderErrorKind::Account.with_message(message));
        }
        // The headers are slices of the connection's read buffer, so keeping them would force its reallocation.
        drop(std::mem::take(response.headers_mut()));

        while !assembler.is_complete()
            && let Some(chunk) = response
                .chunk()
                .await
                .map_err(|error| assembler.attach_billing(session.classify_transport_error(error)))?
        {
            assembler.push_chunk(&chunk, on_text)?;
        }
        // A connection returns to the pool only if its body was read to the end. The response is valid either way.
        let _ = timeout(BODY_DRAIN_TIMEOUT, async { while let Ok(Some(_)) = response.chunk().await {} }).await;
        assembler.into_response()
    }

    async fn fetch_model_description(&self, session: &ApiSession<'_>, model: &str) -> Result<String, ProviderError> {
        let description = match session
            .send_request(Method::GET, &self.api.build_url(&["models", model]), None, MAX_RESENDS)
            .await?
        {
            Ok(response) => describe_model(response).await?,
            Err(api_error) if api_error.is_unknown_model(model) => {
                return Err(ProviderErrorKind::InvalidRequest
                    .with_message(format!("the API knows no model {model}; check the agent's `model`")));
            }
            // An unrecognized 400 that a second route repeats is account-wide.
            Err(api_error) if api_error.is_unrecognized_bad_request() => {
                match probe::diagnose_message_error(session, model, api_error).await {
                    error if error.kind == ProviderErrorKind::Account => return Err(error),
                    _ => None,
                }
            }
            Err(api_error) if api_error.is_unsupported_route() && !api_error.is_account_wide() => None,
            Err(api_error) => return Err(api_error.into()),
        };
        if let Some(description) = description {
            // The Models API does not check the credit balance.
            return match probe::send_minimal_count(session, model).await? {
                Err(api_error) if api_error.is_account_wide() => Err(api_error.into()),
                _ => Ok(description),
            };
        }
        // A gateway without the Models API looks like a wrong base URL. An empty request distinguishes them, and is not
        // billed.
        match session.send_request(Method::POST, &self.messages_url, Some("{}".into()), MAX_RESENDS).await? {
            Err(api_error)
                if matches!(api_error.classify_error(), ProviderErrorKind::Account | ProviderErrorKind::Forbidden) =>
            {
                Err(api_error.into())
            }
            _ => Ok(format!("the server answers but does not describe its models, so {model} was not checked")),
        }
    }
}

/// Returns `None` if `response` is not an entry of the Models API, and an error if the model is retired.
async fn describe_model(response: Response) -> Result<Option<String>, ProviderError> {
    #[derive(Deserialize)]
    struct ModelInfo {
        id: String,
        lifecycle: Option<String>,
        retires_at: Option<String>,
    }

    let Ok(ModelInfo { id, lifecycle, retires_at }) = serde_json::from_slice(&read_body_prefix(response).await) else {
        return Ok(None);
    };
    let availability = match lifecycle.as_deref() {
        Some("retired") => {
            return Err(
                ProviderErrorKind::InvalidRequest.with_message(format!("{id} is retired; change the agent's `model`"))
            );
        }
        Some("deprecated") => "deprecated",
        _ => "available",
    };
    let retirement = retires_at.map(|time| format!(", and retires at {time}")).unwrap_or_default();
    Ok(Some(format!("{id} is {availability}{retirement}")))
}

async fn request_token_count(session: &ApiSession<'_>, request: ProviderRequest) -> Result<Option<u64>, ProviderError> {
    #[derive(Deserialize)]
    struct TokenCount {
        input_tokens: std::num::NonZeroU32,
    }

    match probe::send_count(session, request).await? {
        Ok(response) => {
            let body = response.bytes().await.map_err(|error| session.classify_transport_error(error))?;
            Ok(serde_json::from_slice(&body).ok().map(|TokenCount { input_tokens }| input_tokens.get().into()))
        }
        Err(api_error)
            if api_error.is_account_wide() || api_error.classify_error() == ProviderErrorKind::ContextOverflow =>
        {
            Err(api_error.into())
        }
        Err(api_error)
            if api_error.classify_error() == ProviderErrorKind::Transient && !api_error.is_unsupported_route() =>
        {
            Err(api_error.into())
        }
        Err(_) => Ok(None),
    }
}

fn parse_model_name(request_template: &Json) -> String {
    #[derive(Deserialize)]
    struct TemplateFields {
        model: String,
    }

    request_template.parse().map(|TemplateFields { model }| model).unwrap_or_default()
}

impl ProviderRequest {
    /// Concatenates the JSON texts, so that nothing is parsed or escaped again.
    pub(super) fn into_body(self, is_streamed: bool) -> String {
        let Self { request_template, max_tokens, messages } = self;
        let members = request_template.as_str().trim().strip_circumfix('{', '}').unwrap_or_default().trim();
        let separator = if members.is_empty() { "" } else { "," };
        let stream = if is_streamed { r#""stream":true,"# } else { "" };
        let mut body = String::with_capacity(members.len() + messages.len() + 64);
        let _ = write!(body, r#"{{{members}{separator}"max_tokens":{max_tokens},{stream}"messages":{messages}}}"#);
        body
    }

    pub(super) fn into_count_body(self) -> String {
        let mut parameters: IndexMap<String, &RawValue> = self.request_template.parse().unwrap_or_default();
        parameters.retain(|key, _| COUNT_PARAMETERS.contains(&key.as_str()));
        let members: String = parameters.iter().map(|(key, value)| format!(r#""{key}":{value},"#)).collect();
        format!(r#"{{{members}"messages":{}}}"#, self.messages)
    }
}
