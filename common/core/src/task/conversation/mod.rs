//! The state of a task's conversation, and the effect of each stop reason on it.

mod image_limits;
mod request;
mod response;

pub use response::list_unknown_tools;

use super::call::{Call, ScheduledRetry};
use super::compute_backoff;
use crate::journal::{EventMetadata, InvalidTransition};
use crate::task::event::{ModelError, ModelResponse};
use response::{Block, join_text, parse_string};
use std::ops::Range;
use std::sync::Arc;
use turno_types::api::{Outcome, Reason};
use turno_types::json::Json;
use turno_types::time::Time;

/// The maximum number of times that one turn is discarded and requested again.
const MAX_DISCARDED_TURNS: u32 = 3;

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub history: Vec<Message>,
    pub next_action: NextAction,
    /// The number of turns since the prompt, the latest reply or the latest retry.
    pub turn_count: u32,
    pub has_reprompted: bool,
    /// The `max_tokens` that the current turn did not fit into.
    pub truncated_max_tokens: Option<u32>,
    pub retry: Option<ScheduledRetry>,
    /// When a model request last ended.
    pub last_response_at: Time,
    /// A length of `history`, and the token count that the API last reported for that prefix.
    reported_size: Option<(usize, u64)>,
    prompt_count: Option<PromptCount>,
    discarded_turn_count: u32,
    failure_count: u32,
}

/// The result of `count_tokens` for a request with the first `history_length` messages.
#[derive(Clone, Copy, Debug)]
struct PromptCount {
    history_length: usize,
    /// `None` if the server could not count them.
    tokens: Option<u64>,
}

/// The model's most recent text since the user's last message.
pub struct LastText {
    pub text: String,
    /// Whether every call that followed it succeeded with the input that the model proposed.
    pub is_confirmed: bool,
}

#[derive(Clone, Debug)]
pub enum Message {
    /// The prompt, or a reply.
    User(Arc<str>),
    /// A message that Turno generated for the model.
    Reprompt(Arc<str>),
    /// `calls` are indexes in the task's list of calls.
    Assistant { content: Json, calls: Range<usize> },
}

/// What to do once the calls of the latest turn have finished.
#[derive(Clone, Debug, Default)]
pub enum NextAction {
    #[default]
    CallModel,
    /// The model has finished, with this text.
    Complete(String),
    Fail(Reason, String),
}

impl Conversation {
    /// Resets the turn and retry counters, after a user's reply or retry.
    pub(super) fn reset_counters(&mut self) {
        *self =
            Self { history: std::mem::take(&mut self.history), reported_size: self.reported_size, ..Self::default() };
    }

    /// Removes every message except the prompt and the replies.
    pub(super) fn retain_user_messages(&mut self) {
        self.history.retain(|message| matches!(message, Message::User(_)));
        self.reported_size = None;
    }

    pub(super) fn apply_reprompt(&mut self, text: Arc<str>) {
        self.history.push(Message::Reprompt(text));
        self.has_reprompted = true;
        self.next_action = NextAction::CallModel;
    }

    /// Adds the calls that the turn proposes to `calls`, and returns its text.
    pub(super) fn apply_response(
        &mut self,
        metadata: EventMetadata,
        response: &ModelResponse,
        calls: &mut Vec<Call>,
    ) -> Result<String, InvalidTransition> {
        let blocks: Vec<Block> =
            response.content.parse().map_err(|_| InvalidTransition("`content` is not an array of blocks"))?;
        let filter_blocks = |kind: &'static str| blocks.iter().filter(move |block| block.kind == kind);
        let text = join_text(&blocks);
        let has_calls = filter_blocks("tool_use").next().is_some();
        let add_explanation = |summary: &str| {
            response.explanation.as_ref().map_or(summary.into(), |explanation| format!("{summary}: {explanation}"))
        };
        self.retry = None;
        self.failure_count = 0;
        self.last_response_at = metadata.time;

        let (is_kept, next_action) = match response.stop_reason.as_str() {
            "tool_use" if has_calls => (true, NextAction::CallModel),
            "pause_turn" | "compaction" => (!blocks.is_empty(), NextAction::CallModel),
            // The API rejects a request that contains an empty assistant message.
            "end_turn" | "stop_sequence" | "tool_use" => {
                (has_calls || !text.trim().is_empty(), NextAction::Complete(text.clone()))
            }
            "max_tokens" => {
                self.truncated_max_tokens = Some(response.max_tokens);
                self.discard_turn(
                    Reason::MaxTokens,
                    format!("the model's turn did not fit into {} tokens", response.max_tokens),
                );
                return Ok(text);
            }
            "schema_enforcement_failed" | "server_timeout" => {
                self.discard_turn(Reason::ModelError, format!("the model kept stopping with {}", response.stop_reason));
                return Ok(text);
            }
            "refusal" => (false, NextAction::Fail(Reason::Refusal, add_explanation("the model declined"))),
            "model_context_window_exceeded" => {
                (false, NextAction::Fail(Reason::Context, "the conversation outgrew the model's context window".into()))
            }
            other => (
                false,
                NextAction::Fail(Reason::ModelError, add_explanation(&format!("the model stopped with {other}"))),
            ),
        };
        self.next_action = next_action;
        self.turn_count += 1;
        self.discarded_turn_count = 0;
        self.truncated_max_tokens = None;
        if is_kept {
            let first_index = calls.len();
            for block in filter_blocks("tool_use") {
                let input = block.input.map(Json::from).unwrap_or_default();
                let mut call =
                    Call::new_proposal(metadata, parse_string(block.id).into(), parse_string(block.name).into(), input);
                call.is_unknown_tool = response.unknown_tools.iter().any(|name| *name == *call.tool);
                if response.stop_reason != "tool_use" {
                    call.end_unsuccessfully(
                        metadata,
                        Outcome::Skipped,
                        "The turn ended without asking for this call to be run.",
                    );
                }
                calls.push(call);
            }
            self.history
                .push(Message::Assistant { content: response.content.clone(), calls: first_index..calls.len() });
            let usage = response.get_usage();
            self.reported_size = Some((self.history.len(), usage.count_prompt_tokens() + usage.output_tokens));
        }
        Ok(text)
    }

    pub(super) fn apply_error(&mut self, metadata: EventMetadata, error: ModelError) {
        let ModelError { reason, message: detail, .. } = error;
        self.failure_count += 1;
        self.last_response_at = metadata.time;
        if matches!(reason, Reason::Retry | Reason::Model) {
            self.retry = Some(ScheduledRetry {
                time: metadata.time + compute_backoff(metadata, self.failure_count, error.retry_after),
                reason,
                detail,
            });
        } else {
            self.next_action = NextAction::Fail(reason, detail);
        }
    }

    pub(super) fn set_prompt_count(&mut self, tokens: Option<u64>) {
        self.prompt_count = Some(PromptCount { history_length: self.history.len(), tokens });
        self.retry = None;
    }

    fn get_prompt_count(&self) -> Option<PromptCount> {
        self.prompt_count.filter(|count| count.history_length == self.history.len())
    }

    /// Whether `count_tokens` has been asked about the next request.
    pub fn is_prompt_counted(&self) -> bool {
        self.get_prompt_count().is_some()
    }

    /// If the previous attempt at the next request failed: `Model` for an account-wide error, otherwise `Retry`.
    pub fn get_retry_reason(&self) -> Option<Reason> {
        self.retry.as_ref().map(|retry| retry.reason)
    }

    pub fn find_last_text(&self, calls: &[Call]) -> Option<LastText> {
        let mut is_confirmed = true;
        for message in self.history.iter().rev().take_while(|message| !matches!(message, Message::User(_))) {
            let Message::Assistant { content, calls: indexes } = message else { continue };
            let is_ok = |call: &Call| call.get_outcome() == Outcome::Ok && call.proposed_input.is_none();
            is_confirmed &= calls[indexes.clone()].iter().all(is_ok);
            let text = join_text(&content.parse::<Vec<Block>>().ok()?);
            if !text.trim().is_empty() {
                return Some(LastText { text, is_confirmed });
            }
        }
        None
    }

    fn discard_turn(&mut self, reason: Reason, detail: String) {
        self.discarded_turn_count += 1;
        self.next_action = if self.discarded_turn_count > MAX_DISCARDED_TURNS {
            NextAction::Fail(reason, detail)
        } else {
            NextAction::CallModel
        };
    }

    /// Returns whether the last message is the model's.
    pub(super) fn awaits_results(&self) -> bool {
        matches!(self.history.last(), Some(Message::Assistant { .. }))
    }

    /// Returns the prompt or the latest reply.
    pub fn get_last_user_message(&self) -> &str {
        let latest = self
            .history
            .iter()
            .rev()
            .find_map(|message| if let Message::User(text) = message { Some(text) } else { None });
        latest.map_or("", |text| text)
    }
}
