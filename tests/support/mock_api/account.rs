//! The state of the account behind the key, and of a gateway in front of the API.

use super::{MockApi, MockReply, reply_with_error};
use axum::http::HeaderMap;

#[derive(Default)]
pub(super) struct Account {
    error: Option<MockReply>,
    workspace_id: Option<String>,
    blocked_text: Option<String>,
    pub(super) default_inference_geo: Option<String>,
}

impl MockApi {
    /// Answers every route with `error`, until it is set to `None`.
    pub fn set_account_error(&self, error: Option<MockReply>) {
        self.state.lock().account.error = error;
    }

    /// Makes the key one that is not scoped to a workspace, so that every route needs `anthropic-workspace-id`.
    pub fn require_workspace_id(&self, workspace_id: &str) {
        self.state.lock().account.workspace_id = Some(workspace_id.into());
    }

    /// Answers 403 to every HTTP request whose body contains `text`, as a gateway's content filter does.
    pub fn block_text(&self, text: &str) {
        self.state.lock().account.blocked_text = Some(text.into());
    }

    /// Sets the workspace's default, which `usage.inference_geo` reports.
    pub fn set_default_inference_geo(&self, region: &str) {
        self.state.lock().account.default_inference_geo = Some(region.into());
    }
}

impl Account {
    pub(super) fn find_error(&self, headers: &HeaderMap) -> Option<MockReply> {
        let sent_workspace_id = headers.get("anthropic-workspace-id").and_then(|value| value.to_str().ok());
        if self.workspace_id.is_some() && self.workspace_id.as_deref() != sent_workspace_id {
            let message = "anthropic-workspace-id is required when authenticating with an identity-linked API key";
            return Some(reply_with_error(400, "invalid_request_error", message));
        }
        self.error.clone()
    }

    pub(super) fn filter_content(&self, body: &str) -> Option<MockReply> {
        let blocked_text = self.blocked_text.as_ref().filter(|text| body.contains(*text))?;
        Some(reply_with_error(403, "permission_error", &format!("content policy violation: {blocked_text}")))
    }
}
