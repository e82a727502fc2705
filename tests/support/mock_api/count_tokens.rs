//! `POST /v1/messages/count_tokens`. It validates a request like `/v1/messages`, and does not run the script.

use super::{MockApi, MockApiState, MockReply, RecordedRequest, rules, wire};
use axum::extract::{ConnectInfo, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

const IMAGE_TOKENS: u64 = 4784;

#[derive(Default)]
pub(super) struct TokenCounter {
    request_count: usize,
    errors: VecDeque<MockReply>,
}

impl MockApi {
    pub fn get_count_tokens_request_count(&self) -> usize {
        self.state.lock().token_counter.request_count
    }

    /// Answers the next requests to `count_tokens` with `errors`, one each.
    pub fn fail_count_tokens(&self, errors: impl IntoIterator<Item = MockReply>) {
        self.state.lock().token_counter.errors.extend(errors);
    }
}

impl RecordedRequest {
    /// One token for four bytes of text, and the API's maximum for each image.
    pub fn count_prompt_tokens(&self) -> u64 {
        ["system", "tools", "messages"].iter().map(|key| count_value_tokens(&self.json[key])).sum()
    }
}

fn count_value_tokens(value: &Value) -> u64 {
    match value {
        Value::Object(_) if value["type"] == "image" => IMAGE_TOKENS,
        Value::Object(members) => members.values().map(count_value_tokens).sum(),
        Value::Array(items) => items.iter().map(count_value_tokens).sum(),
        Value::String(text) => text.len().div_ceil(4) as u64,
        _ => 0,
    }
}

pub(super) async fn handle_request(
    State(state): State<Arc<Mutex<MockApiState>>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    body: String,
) -> Response {
    let mut state = state.lock();
    state.token_counter.request_count += 1;
    let parsed = RecordedRequest::parse(peer, headers, body);
    let request = match parsed.and_then(|request| rules::check_count_request(&request).map(|()| request)) {
        Ok(request) => request,
        Err(error) => {
            return state.reject_request(error);
        }
    };
    let error = state.find_request_error(&request);
    match error.or_else(|| state.token_counter.errors.pop_front()) {
        Some(error) => wire::build_error_response(&error),
        None => axum::Json(json!({ "input_tokens": request.count_prompt_tokens() })).into_response(),
    }
}
