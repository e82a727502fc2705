//! An HTTP API client for one user. Methods that return an API type assert success; the others return any status.

use super::wait::WAIT_TIMEOUT;
use super::wait_until;
use bytes::Bytes;
use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use turno_types::api::{Approval, Batch, Decided, Page, Reason, State, Status, Task, Verdict};
use turno_types::id::{BatchId, ReviewId, TaskId};

#[derive(Clone)]
pub struct TestClient {
    http: reqwest::Client,
    url: String,
    token: String,
}

#[derive(Debug)]
pub struct TestResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl TestResponse {
    pub fn to_text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// Parses the body regardless of the status, so that a `Problem` can be read too.
    #[track_caller]
    pub fn parse_json<T: DeserializeOwned>(&self) -> T {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|error| panic!("{error} in {} {}", self.status, self.to_text()))
    }

    /// Asserts a 2xx.
    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert!((200..300).contains(&self.status), "the API answered {}: {}", self.status, self.to_text());
        self
    }
}

impl TestClient {
    pub fn new(url: &str, token: &str) -> Self {
        // No connection is pooled, since it would be stale after a restart.
        let http = turno_config::http::create_client_builder().pool_max_idle_per_host(0).no_proxy().tls_certs_only([]);
        let http = http.timeout(WAIT_TIMEOUT).build().unwrap();
        Self { http, url: url.into(), token: token.into() }
    }

    /// For requests that the other methods do not cover, such as an upload or an event stream.
    pub fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token)
    }

    pub async fn send_request(request: RequestBuilder) -> reqwest::Result<TestResponse> {
        let response = request.send().await?;
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        Ok(TestResponse { status, headers, body: response.bytes().await? })
    }

    pub async fn try_get(&self, path: &str) -> reqwest::Result<TestResponse> {
        Self::send_request(self.build_request(Method::GET, path)).await
    }

    pub async fn get(&self, path: &str) -> TestResponse {
        self.try_get(path).await.unwrap()
    }

    pub async fn post(&self, path: &str, body: impl Serialize) -> TestResponse {
        Self::send_request(self.build_request(Method::POST, path).json(&body)).await.unwrap()
    }

    /// Returns the items of all pages.
    pub async fn list_all<T: DeserializeOwned>(&self, path: &str) -> Vec<T> {
        let mut items = Vec::new();
        let mut after = None;
        loop {
            let request = self.build_request(Method::GET, path).query(&[("after", after)]);
            let page: Page<T> = Self::send_request(request).await.unwrap().assert_success().parse_json();
            items.extend(page.items);
            after = page.next;
            if after.is_none() {
                return items;
            }
        }
    }

    /// Submits a task to the only configured agent.
    pub async fn submit_task(&self, prompt: &str) -> Task {
        self.post("/v1/tasks", json!({ "prompt": prompt })).await.assert_success().parse_json()
    }

    pub async fn get_task(&self, id: TaskId) -> Task {
        self.get(&format!("/v1/tasks/{id}")).await.assert_success().parse_json()
    }

    /// Waits until `predicate` holds. Panics as soon as the task reaches a final state that does not satisfy it.
    pub async fn wait_for_task(&self, id: TaskId, description: &str, predicate: impl Fn(&Task) -> bool) -> Task {
        wait_until(&format!("task {id} to be {description}"), async || {
            let task = self.get_task(id).await;
            assert!(
                predicate(&task) || !task.state.is_final(),
                "the task should be {description}, but has ended: {task:#?}"
            );
            if predicate(&task) { Ok(task) } else { Err(task) }
        })
        .await
    }

    pub async fn wait_for_state(&self, id: TaskId, state: State) -> Task {
        self.wait_for_task(id, state.into(), |task| task.state == state).await
    }

    /// Waits until the task is waiting or has failed with `reason`.
    pub async fn wait_for_reason(&self, id: TaskId, reason: Reason) -> Task {
        self.wait_for_task(id, &format!("waiting or failed with reason {reason}"), |task| task.reason == Some(reason))
            .await
    }

    /// Waits until the task is in any final state.
    pub async fn wait_for_task_end(&self, id: TaskId) -> Task {
        self.wait_for_task(id, "in a final state", |task| task.state.is_final()).await
    }

    /// Submits a batch to the only configured agent.
    pub async fn submit_batch(&self, prompts: impl IntoIterator<Item: Serialize>) -> Batch {
        let tasks: Vec<_> = prompts.into_iter().map(|prompt| json!({ "prompt": prompt })).collect();
        self.post("/v1/batches", json!({ "tasks": tasks })).await.assert_success().parse_json()
    }

    pub async fn get_batch(&self, id: BatchId) -> Batch {
        self.get(&format!("/v1/batches/{id}")).await.assert_success().parse_json()
    }

    /// Waits until every task of the batch is in a final state.
    pub async fn wait_for_batch_end(&self, id: BatchId) -> Batch {
        wait_until(&format!("batch {id} to end"), async || {
            let batch = self.get_batch(id).await;
            let final_count: u32 =
                batch.counts.iter().filter(|(state, _)| state.is_final()).map(|(_, count)| count).sum();
            if final_count == batch.total { Ok(batch) } else { Err(batch) }
        })
        .await
    }

    pub async fn get_batch_results(&self, id: BatchId) -> Vec<Task> {
        let lines = self.get(&format!("/v1/batches/{id}/results")).await.assert_success().to_text();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub async fn get_status(&self) -> Status {
        self.get("/v1/status").await.assert_success().parse_json()
    }

    /// Returns the open reviews: approval requests and in-doubt writes.
    pub async fn list_reviews(&self) -> Vec<Approval> {
        self.list_all("/v1/approvals").await
    }

    /// Waits for an open review of `task`.
    pub async fn wait_for_review(&self, task: TaskId) -> Approval {
        let path = format!("/v1/approvals?task={task}");
        wait_until(&format!("a review of task {task}"), async || self.list_all(&path).await.into_iter().next()).await
    }

    pub async fn decide_review(&self, id: ReviewId, verdict: Verdict) -> Decided {
        self.try_decide_review(id, json!({ "verdict": verdict })).await.assert_success().parse_json()
    }

    pub async fn try_decide_review(&self, id: ReviewId, decision: impl Serialize) -> TestResponse {
        self.post(&format!("/v1/approvals/{id}/decision"), decision).await
    }
}
