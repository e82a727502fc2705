//! The `ModelProvider` trait and its implementation for the Anthropic API. A provider sends one request and classifies
//! its errors; the task's fold interprets the stop reason.

mod api;
pub mod batches;
mod block;
mod claude;
mod error;
mod pricing;
mod probe;
mod request_template;
mod schema;
mod stream;

pub use claude::ClaudeProvider;
pub(crate) use pricing::Pricing;
pub use request_template::build_request_template;

use async_trait::async_trait;
use std::time::Duration;
use turno_types::json::Json;
use turno_types::money::Usage;

/// Sends requests to a model.
#[async_trait]
pub trait ModelProvider: Send + Sync {
    /// Sends `request` once, without retrying. `on_text` receives the response's text as it streams in.
    async fn send_request(
        &self,
        request: ProviderRequest,
        on_text: &mut (dyn for<'a> FnMut(&'a str) + Send),
    ) -> Result<ProviderResponse, ProviderError>;

    /// Returns the size of the prompt of `request` in tokens, or `None` if the server cannot count it. Not billed.
    async fn count_tokens(&self, _request: ProviderRequest) -> Result<Option<u64>, ProviderError> {
        Ok(None)
    }

    /// Returns the client of the Message Batches API, which costs half. A worker whose provider has none leaves economy
    /// requests to other workers.
    fn get_batch_client(&self) -> Option<batches::MessageBatchClient<'_>> {
        None
    }
}

pub struct ProviderRequest {
    /// The part that is constant for a task: a JSON object with the model, the system prompt, the tools and the agent's
    /// `request` parameters.
    pub request_template: Json,
    pub max_tokens: u32,
    /// The serialized JSON array of messages.
    pub messages: String,
}

#[derive(Clone, Debug)]
pub struct ProviderResponse {
    pub id: String,
    /// The array of content blocks. A truncated tool input is replaced with `{}`.
    pub content: Json,
    pub stop_reason: String,
    /// The explanation or category in `stop_details`.
    pub explanation: Option<String>,
    pub usage: Usage,
    /// How many of the cache-write tokens have a TTL of one hour.
    pub cache_write_1h_tokens: u64,
    /// The region that the API reports for the inference.
    pub inference_geo: Option<String>,
}

impl ProviderResponse {
    pub fn get_billed_usage(&self) -> BilledUsage {
        BilledUsage {
            usage: self.usage,
            cache_write_1h_tokens: self.cache_write_1h_tokens,
            inference_geo: self.inference_geo.clone(),
        }
    }
}

/// Everything that the cost of a request depends on, apart from the model's price.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BilledUsage {
    pub usage: Usage,
    /// How many of the cache-write tokens have a TTL of one hour.
    pub cache_write_1h_tokens: u64,
    pub inference_geo: Option<String>,
}

/// What the API bills for a request that produced no turn.
#[derive(Clone, Debug, PartialEq)]
pub enum Billing {
    /// The request failed before `message_start`.
    Free,
    Exact(Box<BilledUsage>),
    /// The stream failed after `message_start`. A prompt of 0 tokens means that its size was not reported.
    AtMost(Box<BilledUsage>),
    /// The request may have run to completion.
    Unknown,
}

/// A failed model request. `Display` shows `summary`, followed by `server_message`.
#[derive(Clone, Debug)]
pub struct ProviderError {
    pub kind: ProviderErrorKind,
    /// Contains no text from the request, so it may be stored in records that are never erased.
    pub summary: String,
    /// The server's error message, which may quote the request and therefore customer data.
    pub server_message: Option<String>,
    pub retry_after: Option<Duration>,
    pub billing: Billing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProviderErrorKind {
    /// The same request may succeed later.
    Transient,
    /// No request will succeed until an operator fixes the API key, the base URL, the credit balance or a spend limit.
    Account,
    /// A 403 for this request alone, as from a gateway's content filter. Other requests with the same key succeed.
    Forbidden,
    /// The conversation exceeds the model's context window.
    ContextOverflow,
    /// This request will never succeed.
    InvalidRequest,
}
