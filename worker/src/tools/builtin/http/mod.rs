//! Calls an HTTP endpoint, and classifies the outcome from its response.

pub mod client;
pub mod oauth;
mod outcome;
pub mod request;
mod response;
pub mod status;

use crate::tools::call::CallContext;
use crate::tools::error::SetupError;
use crate::tools::output::{MAX_ERROR_BYTES, MAX_INSPECTED_BYTES, RawOutput};
use crate::tools::secrets::SecretRegistry;
use crate::tools::tool::{RegisteredTool, Tool};
use async_trait::async_trait;
use client::HttpClients;
use oauth::TokenCache;
use outcome::ResponseClassifier;
use request::HttpRequestTemplate;
use reqwest::Response;
use reqwest::header::AUTHORIZATION;
use response::{BodyLimits, read_response};
use std::sync::Arc;
use turno_config::ToolConfig;
use turno_config::action;
use turno_config::rules::Rule;
use turno_types::tool::ToolError;

pub struct HttpTool {
    clients: Arc<HttpClients>,
    request_template: HttpRequestTemplate,
    tokens: Option<TokenCache>,
    error_when: Option<Rule>,
    retry_when: Option<Rule>,
}

impl HttpTool {
    pub fn new(
        http: &action::HttpConfig,
        clients: Arc<HttpClients>,
        secrets: &SecretRegistry,
    ) -> Result<Self, SetupError> {
        Ok(Self {
            clients,
            request_template: HttpRequestTemplate::new(http, secrets).map_err(SetupError::InvalidRequest)?,
            tokens: http.oauth.clone().map(TokenCache::new),
            error_when: http.error_when.clone(),
            retry_when: http.retry_when.clone(),
        })
    }

    async fn classify_response(&self, response: Response, call: &CallContext) -> Result<RawOutput, ToolError> {
        let is_success = response.status().is_success();
        let has_rule = self.retry_when.is_some() || is_success && self.error_when.is_some();
        let max_inspected_bytes = call.max_output_bytes.max(MAX_INSPECTED_BYTES);
        let limits = match (has_rule, is_success) {
            (true, _) => BodyLimits::from_max_bytes(max_inspected_bytes),
            (false, true) => BodyLimits { max_bytes: call.max_output_bytes, max_object_bytes: max_inspected_bytes },
            (false, false) => BodyLimits::from_max_bytes(MAX_ERROR_BYTES),
        };
        let response = read_response(response, limits, call.deadline, Some(&call.reservation)).await;
        let classifier = ResponseClassifier {
            retry_when: self.retry_when.clone(),
            error_when: self.error_when.clone(),
            scope: call.scope.clone(),
            effect: call.effect,
            has_result_rule: call.has_result_rule,
        };
        let byte_count = response.body.text.len();
        call.reservation.process_output(byte_count, has_rule, move || classifier.classify_response(response)).await
    }
}

#[async_trait]
impl Tool for HttpTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        let clients = &*self.clients;
        let secrets = &*call.secrets;
        let client = if call.is_read_only { clients.get_read_client() } else { clients.get_write_client() }?;
        let mut request = self.request_template.build_request(&client, call, secrets)?;
        let mut used_token = None;
        if let Some(tokens) = &self.tokens {
            let token = call.await_before_send(Box::pin(tokens.get_token(clients, secrets))).await?;
            request.headers_mut().insert(AUTHORIZATION, token.header.clone());
            used_token = Some((tokens, token));
        }
        call.check_send_deadline()?;
        if !call.is_read_only {
            client::enforce_send_deadline(&mut request, call.send_deadline);
        }
        let response = call
            .await_after_send(client::send_request(&client, request, call.send_deadline, call.get_rollback_deadline()))
            .await?;
        let outcome = self.classify_response(response, call).await;
        match used_token {
            Some((tokens, token)) => tokens.record_outcome(&token, outcome),
            None => outcome,
        }
    }
}

#[async_trait]
impl RegisteredTool for HttpTool {
    /// Only fetches an OAuth token, since any request to the endpoint might have an effect.
    async fn check_health(&self, _: &ToolConfig, secrets: &SecretRegistry) -> Option<Result<String, ToolError>> {
        let token = self.tokens.as_ref()?.get_token(&self.clients, secrets).await;
        Some(token.map(|_| "the OAuth server issues a token".into()))
    }
}
