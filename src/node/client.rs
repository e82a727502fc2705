//! Typed access to a node. It uses the HTTP API, so that permissions and the audit log apply as for any client.

use reqwest::RequestBuilder;
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use std::time::Duration;
use turno_config::ConfigError;
use turno_types::api::{Approval, Decided, Decision, NewTask, Problem, Task, Verdict};
use turno_types::id::{ReviewId, TaskId};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Submits tasks and decides their reviews as one user. Created by [`Node::create_client`](super::Node::create_client).
#[derive(Clone)]
pub struct NodeClient {
    http: reqwest::Client,
    url: String,
    token: SecretString,
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("the node serves no API, because `runs_dispatcher` is false")]
    NoDispatcher,
    #[error("there is no owner token, because the configuration has [users]; pass a user's token to `create_client`")]
    NoOwnerToken,
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The API returned an error response.
    #[error("HTTP {}: {}", .0.status, .0.detail)]
    Api(Problem),
    #[error(transparent)]
    Transport(#[from] reqwest::Error),
}

impl NodeClient {
    pub(super) fn new(url: String, token: SecretString) -> Result<Self, ClientError> {
        // The node is local and serves plain HTTP, and a proxy would see the token.
        let builder = turno_config::http::create_client_builder().no_proxy().tls_certs_only([]);
        // A request on a pooled connection that the server has closed would have an unknown outcome.
        let http = builder.pool_max_idle_per_host(0).timeout(REQUEST_TIMEOUT).build()?;
        Ok(Self { http, url, token })
    }

    /// Submits `prompt` to the only configured agent.
    pub async fn submit_prompt(&self, prompt: &str) -> Result<Task, ClientError> {
        self.submit_task(&NewTask { prompt: Some(prompt.into()), ..NewTask::default() }).await
    }

    pub async fn submit_task(&self, task: &NewTask) -> Result<Task, ClientError> {
        self.send_request(self.http.post(format!("{}/v1/tasks", self.url)).json(task)).await
    }

    pub async fn get_task(&self, id: TaskId) -> Result<Task, ClientError> {
        self.send_request(self.http.get(format!("{}/v1/tasks/{id}", self.url))).await
    }

    /// Waits until the task is completed, failed or cancelled. There is no timeout, even while a review is open.
    pub async fn wait_for_task(&self, id: TaskId) -> Result<Task, ClientError> {
        loop {
            let task = self.get_task(id).await?;
            if task.state.is_final() {
                return Ok(task);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits until the task has an open review, which is an approval request or an in-doubt write. Returns `None` if
    /// the task ends without one.
    pub async fn wait_for_review(&self, id: TaskId) -> Result<Option<Approval>, ClientError> {
        loop {
            let task = self.get_task(id).await?;
            if let Some(review_id) = task.calls.iter().find_map(|call| call.request) {
                match self.send_request(self.http.get(format!("{}/v1/approvals/{review_id}", self.url))).await {
                    // The review was closed between the two requests.
                    Err(ClientError::Api(Problem { status: 409, .. })) => {}
                    result => return result.map(Some),
                }
            }
            if task.state.is_final() {
                return Ok(None);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Decides a review with a `verdict` alone.
    pub async fn decide_review(&self, id: ReviewId, verdict: Verdict) -> Result<Decided, ClientError> {
        self.submit_decision(id, &Decision { verdict, input: None, reason: None, result: None, key: None }).await
    }

    /// Decides a review, optionally with an edited input, a reason or a result.
    pub async fn submit_decision(&self, id: ReviewId, decision: &Decision) -> Result<Decided, ClientError> {
        self.send_request(self.http.post(format!("{}/v1/approvals/{id}/decision", self.url)).json(decision)).await
    }

    async fn send_request<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, ClientError> {
        let response = request.bearer_auth(self.token.expose_secret()).send().await?;
        if response.status().is_success() {
            Ok(response.json().await?)
        } else {
            Err(ClientError::Api(response.json().await?))
        }
    }
}
