//! The context of a tool call, with its send deadline and its timeout.

use super::Invocation;
use super::output;
use super::output_budget::OutputReservation;
use super::secrets::SecretRegistry;
use indexmap::IndexMap;
use secrecy::SecretString;
use serde::de::DeserializeOwned;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};
use turno_config::rules::Scope;
use turno_config::{Action, Secret, ToolConfig};
use turno_types::json::replace_lone_surrogates;
use turno_types::tool::{Effect, RetryAfter, ToolError, ToolErrorKind};

/// The input, identity and deadlines of one tool call.
pub struct CallContext {
    /// The name that the model knows.
    pub tool_name: String,
    /// The input, the task's attributes and its previous calls, as rules see them.
    pub scope: Scope,
    /// The call's id, which is the same for every attempt.
    pub idempotency_key: String,
    /// The W3C trace context to pass to other services.
    pub traceparent: String,
    /// The configured `effect`.
    pub effect: Effect,
    /// When the configured `timeout` expires.
    pub deadline: Instant,
    pub(crate) is_read_only: bool,
    /// Whether a `result` rule selects what the model may see of the output.
    pub(crate) has_result_rule: bool,
    pub(crate) reservation: OutputReservation,
    /// How many bytes of output to buffer.
    pub(crate) max_output_bytes: usize,
    pub(crate) send_deadline: Option<Instant>,
    pub(crate) secrets: Arc<SecretRegistry>,
    /// The `env` table of a custom tool.
    env: Option<IndexMap<String, Secret>>,
    timeout: Duration,
}

impl CallContext {
    pub(crate) fn new(
        invocation: Invocation,
        config: &ToolConfig,
        reservation: OutputReservation,
        secrets: Arc<SecretRegistry>,
    ) -> Self {
        let Invocation { tool, effect, scope, traceparent, timeout, send_deadline } = invocation;
        Self {
            tool_name: tool,
            idempotency_key: scope.call.map(|id| id.to_string()).unwrap_or_default(),
            scope,
            traceparent,
            effect,
            deadline: Instant::now() + timeout,
            is_read_only: effect == Effect::Read,
            has_result_rule: config.result.is_some(),
            reservation,
            max_output_bytes: output::get_buffer_capacity(config),
            send_deadline,
            secrets,
            env: if let Action::Custom { env } = &config.action { Some(env.clone()) } else { None },
            timeout,
        }
    }

    /// Returns the current value of `name` in the `env` table of a custom tool. What the value reads through `${...}`
    /// is redacted from the outputs and errors of all tools.
    pub fn resolve_secret(&self, name: &str) -> Result<SecretString, ToolError> {
        let secret = self.env.as_ref().and_then(|env| env.get(name)).ok_or_else(|| {
            ToolErrorKind::Rejected.with_message(format!("`env.{name}` is not set in [tools.{}]", self.tool_name))
        })?;
        self.secrets.resolve_secret(secret)
    }

    /// Deserializes the input, including an approver's edits. Fails as `Rejected`.
    pub fn parse_input<T: DeserializeOwned>(&self) -> Result<T, ToolError> {
        serde_json::from_str(&replace_lone_surrogates(self.scope.input.as_str()))
            .map_err(|error| ToolErrorKind::Rejected.with_message(format!("the input is invalid: {error}")))
    }

    /// Awaits a `step` that precedes sending, such as connecting. A timeout is `NotSent`.
    pub(crate) async fn await_before_send<T>(
        &self,
        step: impl Future<Output = Result<T, ToolError>>,
    ) -> Result<T, ToolError> {
        let build_error =
            || ToolErrorKind::NotSent.with_message(format!("the request could not be sent within {:?}", self.timeout));
        timeout_at(self.deadline, step).await.map_err(|_| build_error())?
    }

    /// Fails as `NotSent` if the send deadline has passed. Call it immediately before the first side effect.
    pub fn check_send_deadline(&self) -> Result<(), ToolError> {
        check_deadline(self.send_deadline)
    }

    /// Awaits a `step` that may have an effect. A timeout is `Unknown`.
    pub(crate) async fn await_after_send<T>(
        &self,
        step: impl Future<Output = Result<T, ToolError>>,
    ) -> Result<T, ToolError> {
        timeout_at(self.deadline, step).await.map_err(|_| self.build_timeout_error())?
    }

    /// Like [`Self::await_after_send`], for a step that also reserves memory for the output. A read's timeout excludes that
    /// wait. A write's does not, since a person may resolve it once its timeout has expired.
    pub(crate) async fn await_output<T>(
        &self,
        step: impl Future<Output = Result<T, ToolError>>,
    ) -> Result<T, ToolError> {
        if !self.is_read_only {
            return self.await_after_send(step).await;
        }
        let timer = self.reservation.sleep_excluding_wait(self.deadline - Instant::now());
        tokio::select! {
            biased;
            result = step => result,
            () = timer => Err(self.build_timeout_error()),
        }
    }

    fn build_timeout_error(&self) -> ToolError {
        ToolErrorKind::Unknown.with_message(format!("no response within {:?}", self.timeout))
    }

    /// Returns the deadline for work that can be rolled back. It precedes `deadline`, to leave time to report the
    /// rollback.
    pub(crate) fn get_rollback_deadline(&self) -> Instant {
        self.deadline - (self.timeout / 5).min(Duration::from_millis(250))
    }

    /// Runs disk work off the async threads.
    pub(crate) async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ToolError> + Send + 'static,
    ) -> Result<T, ToolError> {
        let start_deadline = self.send_deadline.map_or(self.deadline, |deadline| deadline.min(self.deadline));
        let job = tokio::task::spawn_blocking(move || check_deadline(Some(start_deadline)).and_then(|()| work()));
        self.await_after_send(async { job.await.map_err(|error| ToolErrorKind::Unknown.with_message(error))? }).await
    }
}

pub fn check_deadline(send_deadline: Option<Instant>) -> Result<(), ToolError> {
    if send_deadline.is_some_and(|deadline| Instant::now() > deadline) { Err(build_deadline_error()) } else { Ok(()) }
}

fn build_deadline_error() -> ToolError {
    with_immediate_retry(ToolErrorKind::NotSent.with_message("request not sent: its send deadline passed"))
}

/// Marks an `error` whose cause has already passed.
pub fn with_immediate_retry(error: ToolError) -> ToolError {
    ToolError { retry_after: Some(RetryAfter::Immediate), ..error }
}

/// Formats `error` with its sources, where libraries usually put the useful detail.
pub fn format_error_chain(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
