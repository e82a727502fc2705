//! The Message Batches API. Each request is checked like a single one and answered by the same script.
//!
//! A batch is in progress while any of its replies waits for a latch or a delay. An error reply becomes `errored`, and
//! a disconnect becomes `expired`. Results are in reverse order.

use super::rules::{ValidationError, require};
use super::{
    Latch, MockApi, MockApiState, MockReply, RecordedRequest, build_disconnect_response, build_reply, reply_with_error,
    reply_with_text, wire,
};
use axum::body::Body;
use axum::extract::{ConnectInfo, Path, Query, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

type StateExtractor = State<Arc<Mutex<MockApiState>>>;

/// An error to inject into a request to create a batch.
pub enum InjectedError {
    /// No batch is created, and the response is this error or disconnect.
    Rejected(MockReply),
    /// The batch is created, but the response is this error or disconnect, after its delay.
    Unconfirmed(MockReply),
}

#[derive(Clone)]
pub struct MockBatch {
    pub id: String,
    pub request_count: usize,
    pub is_cancelled: bool,
    created_at: Timestamp,
    cancel_latch: Latch,
    /// The type and JSON line of each result, once the batch has ended.
    results: Option<Vec<(&'static str, String)>>,
}

#[derive(Default)]
pub(super) struct MockBatchState {
    created_batches: Vec<MockBatch>,
    errors: VecDeque<InjectedError>,
    interrupted_download_count: usize,
    missing_download_count: usize,
}

impl MockApi {
    /// Oldest first.
    pub fn list_batches(&self) -> Vec<MockBatch> {
        self.state.lock().batches.created_batches.clone()
    }

    /// Applies `errors` to the next requests to create a batch, one each.
    pub fn inject_errors(&self, errors: impl IntoIterator<Item = InjectedError>) {
        self.state.lock().batches.errors.extend(errors);
    }

    /// Disconnects in the middle of the next `count` downloads of results.
    pub fn interrupt_downloads(&self, count: usize) {
        self.state.lock().batches.interrupted_download_count = count;
    }

    /// Answers the next `count` downloads of results with 404.
    pub fn hide_results(&self, count: usize) {
        self.state.lock().batches.missing_download_count = count;
    }

    /// Deletes all batches, as if the key were replaced with one of another workspace.
    pub fn clear_batches(&self) {
        self.state.lock().batches.created_batches.clear();
    }

    /// Creates a batch as another client of the workspace would. It ends when `latch` is released.
    pub fn create_foreign_batch(&self, request_count: usize, latch: &Latch) {
        let build_item = |index| Item {
            custom_id: format!("theirs_{index}"),
            request: None,
            reply: reply_with_text("").wait_for_latch(latch),
        };
        start_batch(&self.state, (1..=request_count).map(build_item).collect());
    }
}

pub(super) fn build_routes() -> Router<Arc<Mutex<MockApiState>>> {
    Router::new()
        .route("/v1/messages/batches", post(handle_create).get(handle_list))
        .route("/v1/messages/batches/{id}", get(handle_get))
        .route("/v1/messages/batches/{id}/cancel", post(handle_cancel))
        .route("/v1/messages/batches/{id}/results", get(handle_results))
}

struct Item {
    custom_id: String,
    request: Option<Arc<RecordedRequest>>,
    reply: MockReply,
}

async fn handle_create(
    State(state): StateExtractor,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    body: String,
) -> Response {
    if let Some(error) = find_access_error_response(&state.lock(), &headers) {
        return error;
    }
    if let Some(error) = state.lock().account.filter_content(&body) {
        return wire::build_error_response(&error);
    }
    let injected_error = state.lock().batches.errors.pop_front();
    if let Some(InjectedError::Rejected(reply)) = injected_error {
        return build_failure_response(reply).await;
    }
    let batch = match parse_items(&state, peer, &headers, &body) {
        Ok(items) => start_batch(&state, items),
        Err(error) => return state.lock().reject_request(error),
    };
    match injected_error {
        Some(InjectedError::Unconfirmed(reply)) => build_failure_response(reply).await,
        _ => Json(batch).into_response(),
    }
}

async fn build_failure_response(reply: MockReply) -> Response {
    reply.response_delay.wait_until_elapsed().await;
    if reply.should_disconnect { build_disconnect_response() } else { wire::build_error_response(&reply) }
}

fn parse_items(
    state: &Mutex<MockApiState>,
    peer: SocketAddr,
    headers: &HeaderMap,
    body: &str,
) -> Result<Vec<Item>, ValidationError> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct CreateRequest {
        requests: Vec<Entry>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Entry {
        custom_id: String,
        params: Box<RawValue>,
    }

    let CreateRequest { requests } = serde_json::from_str(body)?;
    require!((1..=100_000).contains(&requests.len()), "requests: must have from 1 to 100,000 items");
    let mut seen = HashSet::new();
    let build_item = |Entry { custom_id, params }| {
        let has_valid_characters = custom_id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        require!(
            has_valid_characters && (1..=64).contains(&custom_id.len()),
            "custom_id: {custom_id:?} is not allowed"
        );
        require!(seen.insert(custom_id.clone()), "custom_id: {custom_id} is not unique");
        let request = state.lock().validate_and_record(peer, headers.clone(), params.get().into())?;
        require!(request.json["stream"] != true, "params.stream: a batch cannot stream");
        Ok(Item { custom_id, reply: build_reply(state, &request), request: Some(request) })
    };
    requests.into_iter().map(build_item).collect()
}

fn start_batch(state: &Arc<Mutex<MockApiState>>, items: Vec<Item>) -> Value {
    let id = format!("msgbatch_{:024}", rand::random::<u64>());
    let cancel_latch = Latch::new();
    let request_count = items.len();
    let created_at = Timestamp::now();
    let batch = MockBatch { id, request_count, is_cancelled: false, created_at, cancel_latch, results: None };
    let json = state.lock().batches.created_batches.push_mut(batch.clone()).to_json();
    let state = state.clone();
    tokio::spawn(async move {
        let lines = join_all(items.iter().rev().map(|item| process_item(&state, item, &batch.cancel_latch))).await;
        if let Some(batch) = state.lock().batches.created_batches.iter_mut().find(|stored| stored.id == batch.id) {
            batch.results = Some(lines);
        }
    });
    json
}

async fn process_item(state: &Mutex<MockApiState>, item: &Item, cancel_latch: &Latch) -> (&'static str, String) {
    let Item { custom_id, request, reply } = item;
    let is_processed = tokio::select! {
        biased;
        () = reply.response_delay.wait_until_elapsed() => true,
        () = cancel_latch.wait_for_release() => false,
    };
    let (kind, extra_members) = match (request, &reply.error) {
        _ if !is_processed => ("canceled", String::new()),
        (_, Some((_, body))) => ("errored", format!(r#","error":{body}"#)),
        (Some(request), None) if !reply.should_disconnect => {
            let blocks = wire::build_blocks(request, reply);
            state.lock().history.record_turn(request, &blocks);
            let message =
                axum::body::to_bytes(wire::build_message_response(request, reply, &blocks).into_body(), usize::MAX)
                    .await;
            ("succeeded", format!(r#","message":{}"#, str::from_utf8(&message.unwrap()).unwrap()))
        }
        _ => ("expired", String::new()),
    };
    (kind, format!("{{\"custom_id\":\"{custom_id}\",\"result\":{{\"type\":\"{kind}\"{extra_members}}}}}\n"))
}

impl MockBatch {
    fn to_json(&self) -> Value {
        let count_results =
            |kind| self.results.iter().flatten().filter(|(result_kind, _)| *result_kind == kind).count();
        let status = match (&self.results, self.is_cancelled) {
            (Some(_), _) => "ended",
            (None, true) => "canceling",
            (None, false) => "in_progress",
        };
        json!({
            "id": self.id,
            "type": "message_batch",
            "processing_status": status,
            "request_counts": {
                "processing": if self.results.is_some() { 0 } else { self.request_count },
                "succeeded": count_results("succeeded"),
                "errored": count_results("errored"),
                "canceled": count_results("canceled"),
                "expired": count_results("expired"),
            },
            "created_at": self.created_at,
            "expires_at": self.created_at + SignedDuration::from_hours(24),
        })
    }
}

#[derive(Deserialize)]
struct Paging {
    limit: Option<usize>,
    after_id: Option<String>,
}

/// Returns at most two batches per page regardless of `limit`, so that a client must paginate.
async fn handle_list(State(state): StateExtractor, Query(paging): Query<Paging>, headers: HeaderMap) -> Response {
    let mut state = state.lock();
    if let Some(error) = find_access_error_response(&state, &headers) {
        return error;
    }
    let created_batches = &state.batches.created_batches;
    let limit = paging.limit.unwrap_or(20);
    let end = paging
        .after_id
        .map_or(Some(created_batches.len()), |id| created_batches.iter().position(|batch| batch.id == id));
    let Some(end) = end.filter(|_| (1..=1000).contains(&limit)) else {
        return state.reject_request(ValidationError("limit or after_id: not allowed".into()));
    };
    let data: Vec<_> = created_batches[..end].iter().rev().take(limit.min(2)).map(MockBatch::to_json).collect();
    let [first, last] = [data.first(), data.last()].map(|batch| batch.map(|batch| &batch["id"]));
    Json(json!({ "data": data, "has_more": end > data.len(), "first_id": first, "last_id": last })).into_response()
}

async fn handle_get(State(state): StateExtractor, Path(id): Path<String>, headers: HeaderMap) -> Response {
    with_batch(&state, &headers, &id, |state, index| {
        Json(state.batches.created_batches[index].to_json()).into_response()
    })
}

async fn handle_cancel(State(state): StateExtractor, Path(id): Path<String>, headers: HeaderMap) -> Response {
    with_batch(&state, &headers, &id, |state, index| {
        let batch = &mut state.batches.created_batches[index];
        batch.is_cancelled = true;
        batch.cancel_latch.release();
        Json(batch.to_json()).into_response()
    })
}

async fn handle_results(State(state): StateExtractor, Path(id): Path<String>, headers: HeaderMap) -> Response {
    with_batch(&state, &headers, &id, |state, index| {
        if state.batches.missing_download_count > 0 {
            state.batches.missing_download_count -= 1;
            return wire::build_error_response(&reply_with_error(404, "not_found_error", &format!("results: {id}")));
        }
        let Some(lines) = &state.batches.created_batches[index].results else {
            return state.reject_request(ValidationError(format!("{id} has no results yet")));
        };
        let mut bytes: Vec<u8> = lines.iter().flat_map(|(_, line)| line.bytes()).collect();
        let Some(remaining_count) = state.batches.interrupted_download_count.checked_sub(1) else {
            return bytes.into_response();
        };
        state.batches.interrupted_download_count = remaining_count;
        bytes.truncate(bytes.len() * 2 / 3);
        let disconnect = async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Err(std::io::Error::from(std::io::ErrorKind::ConnectionReset))
        };
        Response::new(Body::from_stream(stream::iter([Ok(bytes)]).chain(stream::once(disconnect))))
    })
}

fn with_batch(
    state: &Mutex<MockApiState>,
    headers: &HeaderMap,
    id: &str,
    respond: impl FnOnce(&mut MockApiState, usize) -> Response,
) -> Response {
    let mut state = state.lock();
    match (
        find_access_error_response(&state, headers),
        state.batches.created_batches.iter().position(|batch| batch.id == id),
    ) {
        (Some(error), _) => error,
        (None, Some(index)) => respond(&mut state, index),
        (None, None) => wire::build_error_response(&reply_with_error(404, "not_found_error", &format!("batch: {id}"))),
    }
}

fn find_access_error_response(state: &MockApiState, headers: &HeaderMap) -> Option<Response> {
    assert!(headers.contains_key("anthropic-version"), "anthropic-version: header is required");
    state.find_access_error(headers, "").map(|error| wire::build_error_response(&error))
}
