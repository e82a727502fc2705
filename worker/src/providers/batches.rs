//! The client of the Message Batches API. Each call is one attempt.

use super::api::{ApiClient, ApiSession};
use super::error::ApiErrorResponse;
use super::{Billing, ProviderError, ProviderErrorKind, ProviderRequest, ProviderResponse, probe, stream};
use bytes::Bytes;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use reqwest::{Method, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use std::io;
use std::pin::Pin;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::StreamReader;
use url::Url;

/// Applies only to idempotent requests.
const MAX_RESENDS: u32 = 2;
/// The limit for one result, many times the maximum output of any model.
const MAX_LINE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct MessageBatchClient<'a> {
    api: &'a ApiClient,
}

/// The body of a new Message Batch.
#[derive(Default)]
pub struct MessageBatchBody(String);

impl MessageBatchBody {
    /// `custom_id` must consist of letters, digits, `_` and `-`.
    pub fn add_request(&mut self, custom_id: &str, request: ProviderRequest) {
        let prefix = if self.0.is_empty() { r#"{"requests":["# } else { "," };
        self.0.extend([prefix, r#"{"custom_id":""#, custom_id, r#"","params":"#, &request.into_body(false), "}"]);
    }

    pub fn get_byte_count(&self) -> usize {
        self.0.len()
    }
}

#[derive(Debug, Deserialize)]
pub struct MessageBatch {
    pub id: String,
    pub created_at: Timestamp,
    processing_status: String,
    request_counts: RequestCounts,
}

#[derive(Debug, Deserialize)]
struct RequestCounts {
    processing: u32,
    succeeded: u32,
    errored: u32,
    canceled: u32,
    expired: u32,
}

impl MessageBatch {
    pub fn has_ended(&self) -> bool {
        self.processing_status == "ended"
    }

    pub fn count_requests(&self) -> u64 {
        let RequestCounts { processing, succeeded, errored, canceled, expired } = self.request_counts;
        [processing, succeeded, errored, canceled, expired].into_iter().map(u64::from).sum()
    }
}

#[derive(Deserialize)]
pub struct MessageBatchPage {
    /// Newest first.
    pub data: Vec<MessageBatch>,
    pub has_more: bool,
}

impl<'a> MessageBatchClient<'a> {
    pub(super) fn new(api: &'a ApiClient) -> Self {
        Self { api }
    }

    /// Creates a Message Batch and returns its id. The API accepts no idempotency key, so the batch may exist after an
    /// error with `Billing::Unknown`. `model` is the model of any one of its requests.
    pub async fn create_batch(
        self,
        MessageBatchBody(body): MessageBatchBody,
        model: &str,
    ) -> Result<String, ProviderError> {
        // Takes no connection permit: a worker creates one at a time, and must send it within its lease.
        let session = self.api.create_session()?;
        let url = self.build_url(&[]);
        let creation = async {
            match session.send_request(Method::POST, &url, Some(Bytes::from(body + "]}")), 0).await? {
                Ok(response) => Ok(read_json::<MessageBatch>(&session, response).await?.id),
                // The Messages API may still work on this server, so this must not open the circuit breaker.
                Err(api_error) if api_error.is_not_found() => Err(ProviderErrorKind::InvalidRequest
                    .with_message("the server at model.base_url has no Message Batches API, which --economy needs")),
                Err(api_error) if api_error.is_ambiguous() => {
                    Err(ProviderError { billing: Billing::Unknown, ..api_error.into() })
                }
                Err(api_error) => Err(probe::diagnose_batch_error(&session, model, api_error).await),
            }
        };
        creation.await.map_err(|error| session.redact_error(error))
    }

    /// Returns `None` for status 404, as do the methods below.
    pub async fn get_batch(self, id: &str) -> Result<Option<MessageBatch>, ProviderError> {
        self.fetch_json(Method::GET, self.build_url(&[id])).await
    }

    /// Requests that are in progress may still succeed.
    pub async fn cancel_batch(self, id: &str) -> Result<Option<MessageBatch>, ProviderError> {
        self.fetch_json(Method::POST, self.build_url(&[id, "cancel"])).await
    }

    /// Returns a page of the workspace's Message Batches that are older than the one with id `after`.
    pub async fn list_batches(self, after: Option<&str>) -> Result<Option<MessageBatchPage>, ProviderError> {
        let mut url = self.build_url(&[]);
        url.query_pairs_mut().append_pair("limit", "100").extend_pairs(after.map(|id| ("after_id", id)));
        self.fetch_json(Method::GET, url).await
    }

    /// Downloads from `model.base_url` and not from `results_url`, so that the API key is sent to no other host.
    pub async fn stream_results(self, id: &str) -> Result<Option<MessageBatchResultStream<'a>>, ProviderError> {
        let session = self.api.acquire_session().await?;
        let response = send_idempotent_request(&session, Method::GET, &self.build_url(&[id, "results"])).await?;
        Ok(response.map(|response| {
            let bytes = response
                .bytes_stream()
                .map_err(|error| io::Error::other(super::error::describe_transport_error(error)));
            MessageBatchResultStream { session, lines: Box::pin(StreamReader::new(bytes)) }
        }))
    }

    async fn fetch_json<T: DeserializeOwned>(self, method: Method, url: Url) -> Result<Option<T>, ProviderError> {
        let session = self.api.acquire_session().await?;
        match send_idempotent_request(&session, method, &url).await? {
            Some(response) => {
                read_json(&session, response).await.map(Some).map_err(|error| session.redact_error(error))
            }
            None => Ok(None),
        }
    }

    fn build_url(self, route: &[&str]) -> Url {
        self.api.build_url(&[&["messages", "batches"], route].concat())
    }
}

async fn send_idempotent_request(
    session: &ApiSession<'_>,
    method: Method,
    url: &Url,
) -> Result<Option<Response>, ProviderError> {
    match session.send_request(method, url, None, MAX_RESENDS).await? {
        Ok(response) => Ok(Some(response)),
        Err(api_error) if api_error.is_not_found() => Ok(None),
        Err(api_error) => Err(session.redact_error(api_error.into())),
    }
}

async fn read_json<T: DeserializeOwned>(session: &ApiSession<'_>, response: Response) -> Result<T, ProviderError> {
    serde_json::from_slice(&response.bytes().await.map_err(|error| session.classify_transport_error(error))?)
        .map_err(build_read_error)
}

fn build_read_error(error: impl std::fmt::Display) -> ProviderError {
    ProviderErrorKind::Transient
        .with_possible_cost(format!("cannot read a response of the Message Batches API: {error}"))
}

/// The result of one request in a Message Batch.
pub struct MessageBatchResult {
    pub custom_id: String,
    pub response: Result<ProviderResponse, ProviderError>,
}

/// Yields results while they are downloaded, in no particular order.
pub struct MessageBatchResultStream<'a> {
    session: ApiSession<'a>,
    lines: Pin<Box<dyn AsyncBufRead + Send>>,
}

impl MessageBatchResultStream<'_> {
    /// Skips a line without a `custom_id`, so that it does not block the other results.
    pub async fn read_result(&mut self) -> Result<Option<MessageBatchResult>, ProviderError> {
        #[derive(Deserialize)]
        struct ResultLine<'a> {
            custom_id: String,
            #[serde(borrow)]
            result: &'a RawValue,
        }

        let mut line = Vec::new();
        while (&mut self.lines).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.map_err(build_read_error)? > 0 {
            if let Ok(ResultLine { custom_id, result }) = serde_json::from_slice(&line) {
                let response = parse_result(result).map_err(|error| self.session.redact_error(error));
                return Ok(Some(MessageBatchResult { custom_id, response }));
            }
            line.clear();
        }
        Ok(None)
    }
}

/// Only a request that succeeded is billed.
fn parse_result(result: &RawValue) -> Result<ProviderResponse, ProviderError> {
    #[derive(Deserialize)]
    struct ResultFields<'a> {
        #[serde(rename = "type")]
        kind: String,
        #[serde(borrow)]
        message: Option<&'a RawValue>,
        error: Option<&'a RawValue>,
    }

    let ResultFields { kind, message, error } = serde_json::from_str(result.get()).map_err(build_read_error)?;
    match (&*kind, message, error) {
        ("succeeded", Some(message), _) => stream::parse_complete_message(message.get()),
        ("errored", _, Some(error)) => Err(ApiErrorResponse::parse(error.get()).into_batch_error()),
        ("expired", ..) => {
            Err(ProviderErrorKind::Transient
                .with_message("the Message Batch expired before this request was processed"))
        }
        ("canceled", ..) => Err(ProviderErrorKind::Transient
            .with_message("the Message Batch was cancelled before this request was processed")),
        _ => Err(build_read_error(format_args!("a result of type {kind:?}"))),
    }
}
