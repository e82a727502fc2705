//! A mock HTTP server that serves each tool at `{tools}/NAME`, and records every request.

use crate::support::mock_api::{Latch, LoopbackServer, ResponseDelay, build_disconnect_response};
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, Method, Uri};
use axum::response::Response;
use parking_lot::Mutex;
use serde_json::Value;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub struct MockToolServer {
    server: LoopbackServer,
    state: Arc<Mutex<ToolServerState>>,
}

type Script = Arc<dyn Fn(&RecordedCall) -> MockToolResponse + Send + Sync>;

#[derive(Default)]
struct ToolServerState {
    calls: Vec<RecordedCall>,
    call_counts: HashMap<String, usize>,
    scripts: HashMap<String, Script>,
}

/// A request, recorded before it is answered.
#[derive(Clone, Debug)]
pub struct RecordedCall {
    /// The first segment of the path.
    pub tool: String,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: String,
    pub received_at: Instant,
    /// The number of earlier requests to this tool.
    pub call_index: usize,
}

impl RecordedCall {
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error} in {:?}", self.body))
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

#[derive(Clone)]
pub struct MockToolResponse {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: String,
    response_delay: ResponseDelay,
    should_disconnect: bool,
}

/// Returns a response with status 200 and `body`, which is text or a `json!` value.
pub fn respond_with(body: impl ToString) -> MockToolResponse {
    MockToolResponse {
        status: 200,
        headers: Vec::new(),
        body: body.to_string(),
        response_delay: ResponseDelay::default(),
        should_disconnect: false,
    }
}

impl MockToolResponse {
    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn delay(mut self, delay: Duration) -> Self {
        self.response_delay.delay = Some(delay);
        self
    }

    pub fn wait_for_latch(mut self, latch: &Latch) -> Self {
        self.response_delay.latch = Some(latch.clone());
        self
    }

    /// Closes the connection instead of answering.
    pub fn drop_connection(self) -> Self {
        Self { should_disconnect: true, ..self }
    }
}

impl MockToolServer {
    /// By default, every tool responds with `{"ok":true}`.
    pub fn start_server() -> Self {
        let state = Arc::<Mutex<ToolServerState>>::default();
        Self {
            server: LoopbackServer::serve_routes(Router::new().fallback(handle_call).with_state(state.clone())),
            state,
        }
    }

    pub fn get_url(&self) -> &str {
        &self.server.url
    }

    /// Sets the function that responds to later requests to `tool`.
    pub fn set_script(&self, tool: &str, script: impl Fn(&RecordedCall) -> MockToolResponse + Send + Sync + 'static) {
        self.state.lock().scripts.insert(tool.into(), Arc::new(script));
    }

    pub fn set_response(&self, tool: &str, response: MockToolResponse) {
        self.set_script(tool, move |_| response.clone());
    }

    /// In the order of arrival.
    pub fn list_all_calls(&self) -> Vec<RecordedCall> {
        self.state.lock().calls.clone()
    }

    pub fn list_calls(&self, tool: &str) -> Vec<RecordedCall> {
        self.state.lock().calls.iter().filter(|call| call.tool == tool).cloned().collect()
    }

    /// Waits until at least `count` requests have reached the tool.
    pub async fn wait_for_calls(&self, tool: &str, count: usize) -> Vec<RecordedCall> {
        super::wait_until(&format!("{count} calls of {tool}"), async || {
            let call_count = self.state.lock().call_counts.get(tool).copied().unwrap_or(0);
            if call_count >= count { Ok(self.list_calls(tool)) } else { Err(call_count) }
        })
        .await
    }
}

async fn handle_call(
    State(state): State<Arc<Mutex<ToolServerState>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let (call, script) = {
        let tool = uri.path().split('/').nth(1).unwrap_or_default().to_owned();
        let mut state = state.lock();
        let count = state.call_counts.entry(tool.clone()).or_default();
        let call_index = std::mem::replace(count, *count + 1);
        let call = RecordedCall { tool, method, uri, headers, body, received_at: Instant::now(), call_index };
        let script = state.scripts.get(&call.tool).cloned();
        (state.calls.push_mut(call).clone(), script)
    };
    let mock_response = script.map_or_else(|| respond_with(r#"{"ok":true}"#), |script| script(&call));
    mock_response.response_delay.wait_until_elapsed().await;
    if mock_response.should_disconnect {
        return build_disconnect_response();
    }
    let response = Response::builder().status(mock_response.status);
    let response =
        mock_response.headers.into_iter().fold(response, |response, (name, value)| response.header(name, value));
    response.body(mock_response.body.into()).unwrap()
}

#[tokio::test]
async fn requests_without_a_response_are_recorded() {
    let tools = MockToolServer::start_server();
    let client = super::TestClient::new(tools.get_url(), "token");
    let latch = Latch::new();
    let send_post = || super::TestClient::send_request(client.build_request(Method::POST, "/refund/7").body("{}"));

    tools.set_response("refund", respond_with("").drop_connection());
    assert!(send_post().await.unwrap_err().is_request(), "the connection closes before the status line");

    tools.set_response("refund", respond_with("later").status(429).wait_for_latch(&latch));
    let (response, ()) = tokio::join!(send_post(), async {
        assert_eq!(tools.wait_for_calls("refund", 2).await[1].call_index, 1);
        latch.release();
    });
    assert_eq!(response.map(|response| (response.status, response.to_text())).unwrap(), (429, "later".into()));
}
