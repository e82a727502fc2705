//! A mock Messages API that validates requests as strictly as the real one, and responds from a test's script.
//!
//! ```ignore
//! let mock = MockApi::start_server(|request| match request.get_turn_index() {
//!     0 => reply_with_thinking("Who is this?").call("search_user", r#"{"email": "a@example.com"}"#),
//!     _ if request.attempt == 0 => reply_with_error(529, "overloaded_error", "Overloaded"),
//!     _ => reply_with_text(format!("Found {}", request.list_tool_results()[0].text)),
//! });
//! ```
//!
//! An invalid request gets status 400, and fails the test when the mock is dropped.

mod account;
mod batches;
mod count_tokens;
mod history;
mod reply;
mod request;
mod rules;
mod server;
mod wire;

pub use batches::{InjectedError, MockBatch};
pub use reply::{
    MockReply, reply_empty, reply_with_block, reply_with_call, reply_with_error, reply_with_stream_error,
    reply_with_text, reply_with_thinking,
};
pub use request::{RecordedRequest, ToolResult};
pub use server::{Latch, LoopbackServer, ResponseDelay, build_disconnect_response};

use axum::extract::{ConnectInfo, Path, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use history::HistoryValidator;
use parking_lot::Mutex;
use rules::ValidationError;
use serde_json::json;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use turno_types::digest::Digest;

/// The API key that a new mock accepts.
pub const MOCK_API_KEY: &str = "sk-ant-fake-0123456789abcdef";

pub struct MockApi {
    server: LoopbackServer,
    state: Arc<Mutex<MockApiState>>,
}

struct MockApiState {
    script: Arc<dyn Fn(&RecordedRequest) -> MockReply + Send + Sync>,
    key: String,
    requests: Vec<Arc<RecordedRequest>>,
    /// How often each conversation has been sent.
    attempts: HashMap<Digest, usize>,
    validation_errors: Vec<ValidationError>,
    history: HistoryValidator,
    batches: batches::MockBatchState,
    account: account::Account,
    token_counter: count_tokens::TokenCounter,
}

/// Returns a script that responds to turn `n` of every conversation with `replies[n]`, or else with the last reply.
pub fn script_turns(replies: impl Into<Vec<MockReply>>) -> impl Fn(&RecordedRequest) -> MockReply + Send + Sync {
    let replies = replies.into();
    move |request| replies[request.get_turn_index().min(replies.len() - 1)].clone()
}

impl MockApi {
    pub fn start_server(script: impl Fn(&RecordedRequest) -> MockReply + Send + Sync + 'static) -> Self {
        let state = Arc::new(Mutex::new(MockApiState {
            script: Arc::new(script),
            key: MOCK_API_KEY.into(),
            requests: Vec::new(),
            attempts: HashMap::new(),
            validation_errors: Vec::new(),
            history: HistoryValidator::default(),
            batches: Default::default(),
            account: Default::default(),
            token_counter: Default::default(),
        }));
        let routes = batches::build_routes()
            .route("/v1/messages", post(handle_message))
            .route("/v1/messages/count_tokens", post(count_tokens::handle_request))
            .route("/v1/models/{id}", get(handle_model));
        Self { server: LoopbackServer::serve_routes(routes.with_state(state.clone())), state }
    }

    pub fn get_url(&self) -> &str {
        &self.server.url
    }

    /// Replaces the script for later requests.
    pub fn set_script(&self, script: impl Fn(&RecordedRequest) -> MockReply + Send + Sync + 'static) {
        self.state.lock().script = Arc::new(script);
    }

    /// From now on any other key gets a 401, which does not fail the test.
    pub fn set_api_key(&self, key: &str) {
        self.state.lock().key = key.into();
    }

    /// Every well-formed request for a message so far, in the order of arrival.
    pub fn list_requests(&self) -> Vec<Arc<RecordedRequest>> {
        self.state.lock().requests.clone()
    }

    /// Returns and clears the validation errors, so that they do not fail a test that expects them.
    pub fn take_validation_errors(&self) -> Vec<String> {
        self.state.lock().validation_errors.drain(..).map(|error| error.to_string()).collect()
    }
}

impl Drop for MockApi {
    fn drop(&mut self) {
        let validation_errors = self.take_validation_errors();
        assert!(
            validation_errors.is_empty() || std::thread::panicking(),
            "the mock API received invalid requests: {validation_errors:#?}"
        );
    }
}

impl MockApiState {
    fn validate_and_record(
        &mut self,
        peer: SocketAddr,
        headers: HeaderMap,
        body: String,
    ) -> Result<Arc<RecordedRequest>, ValidationError> {
        let mut request = RecordedRequest::parse(peer, headers, body)?;
        rules::validate_request(&request)?;
        self.history.validate_request(&request)?;
        let attempts = self.attempts.entry(history::hash_prefix(&request, request.get_messages().len())).or_default();
        request.attempt = std::mem::replace(attempts, *attempts + 1);
        Ok(self.requests.push_mut(request.into()).clone())
    }

    /// Returns the error for a wrong key, an unknown model or the account's state. It echoes the key, as a gateway
    /// might.
    fn find_access_error(&self, headers: &HeaderMap, model: &str) -> Option<MockReply> {
        let get_header = |name| headers.get(name)?.to_str().ok();
        let key = get_header("x-api-key")
            .or_else(|| get_header("authorization")?.strip_prefix("Bearer "))
            .unwrap_or_default();
        if key != self.key {
            Some(reply_with_error(401, "authentication_error", &format!("invalid x-api-key {key}")))
        } else if !rules::is_known_model(model) {
            Some(reply_with_error(404, "not_found_error", &format!("model: {model}")))
        } else {
            self.account.find_error(headers)
        }
    }

    /// Records `error`, which fails the test, and returns the response with status 400.
    fn reject_request(&mut self, error: ValidationError) -> Response {
        eprintln!("the mock API rejected a request: {error}");
        let reply = reply_with_error(400, "invalid_request_error", &error.to_string());
        self.validation_errors.push(error);
        wire::build_error_response(&reply)
    }

    fn find_request_error(&self, request: &RecordedRequest) -> Option<MockReply> {
        let model = request.get_model();
        let retired = (model == rules::RETIRED_MODEL)
            .then(|| reply_with_error(404, "not_found_error", &format!("model: {model}")));
        self.account
            .filter_content(&request.body)
            .or_else(|| self.find_access_error(&request.headers, model))
            .or(retired)
    }
}

/// Returns the API's own error for `request` if there is one, and otherwise the script's reply.
fn build_reply(state: &Mutex<MockApiState>, request: &RecordedRequest) -> MockReply {
    let guard = state.lock();
    let error = guard.find_request_error(request);
    let script = guard.script.clone();
    let default_region = guard.account.default_inference_geo.clone();
    drop(guard);

    let mut reply = error.unwrap_or_else(|| script(request));
    if let Some(region) = request.json["inference_geo"].as_str().or(default_region.as_deref()) {
        reply.usage["inference_geo"] = region.into();
    }
    reply
}

async fn handle_message(
    State(state): State<Arc<Mutex<MockApiState>>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    body: String,
) -> Response {
    let result = state.lock().validate_and_record(peer, headers, body);
    let request = match result {
        Ok(request) => request,
        Err(error) => return state.lock().reject_request(error),
    };
    let reply = build_reply(&state, &request);
    reply.response_delay.wait_until_elapsed().await;
    if reply.should_disconnect {
        return build_disconnect_response();
    }
    if reply.error.is_some() {
        return wire::build_error_response(&reply);
    }
    let blocks = wire::build_blocks(&request, &reply);
    state.lock().history.record_turn(&request, &blocks);
    wire::build_message_response(&request, &reply, &blocks)
}

async fn handle_model(
    State(state): State<Arc<Mutex<MockApiState>>>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Response {
    let (lifecycle, retires_at) = match id.as_str() {
        rules::RETIRED_MODEL => ("retired", Some("2026-11-30T00:00:00Z")),
        "claude-opus-4-5" => ("deprecated", Some("2027-01-22T00:00:00Z")),
        _ => ("active", None),
    };
    match state.lock().find_access_error(&headers, &id) {
        Some(error) => wire::build_error_response(&error),
        None => axum::Json(json!({ "type": "model", "id": id, "lifecycle": lifecycle, "retires_at": retires_at }))
            .into_response(),
    }
}
