//! What a task contributes to its batch as a row of a file, and when it can be run again.

use super::{Call, Task};
use crate::journal::Projection;
use crate::keys;
use crate::task::event::Event;
use turno_types::api::{Outcome, State};

/// Sent to the model when a completed task is retried without `fresh`. Stored conversations include this text, so it
/// must never change.
pub(super) const RETRY_FAILED_CALLS_PROMPT: &str = "An operator asks you to try again the tool calls that did not \
    succeed, because the cause may have been fixed. Do not repeat a call that succeeded.";

impl Task {
    /// Whether any call that is not a read has had an effect, or may have.
    pub fn may_have_written(&self) -> bool {
        self.calls.iter().any(|call| call.may_have_acted && !call.is_read())
    }

    /// Whether the task completed although a call failed, and no later turn made a successful call to that tool. A
    /// rejection is a reviewer's decision and not a failure.
    pub fn has_completed_with_failed_call(&self) -> bool {
        let calls = &self.calls[self.superseded_call_count..];
        let has_failed = |call: &&Call| {
            matches!(call.get_outcome(), Outcome::Error | Outcome::Invalid | Outcome::Denied | Outcome::Expired)
        };
        let is_corrected = |failed: &Call| {
            calls
                .iter()
                .any(|call| call.turn > failed.turn && call.tool == failed.tool && call.get_outcome() == Outcome::Ok)
        };
        self.get_state() == State::Completed && calls.iter().filter(has_failed).any(|call| !is_corrected(call))
    }

    /// Returns the event that retries a task which completed with a failed call.
    pub fn build_failed_call_retry(&self, fresh: bool, reason: Option<String>, key: Option<String>) -> Event {
        // With no write to repeat, starting over is safe, and does not rely on the model's willingness to try again.
        Event::Retried { fresh: fresh || !self.may_have_written(), reason, key }
    }

    pub(super) fn project_batch_row(&self, projection: &mut Projection) {
        // A counter, unlike an index member, outlives archival. Its group can hold several tasks, as `again` requires.
        if let Some(identity) = &self.submission.row_identity
            && (!self.is_cancelled() || self.may_have_written())
        {
            projection.add_to_counter(keys::format_row_group(identity), self.id.to_string(), 1);
        }
        if let Some(batch) = self.id.get_batch_id()
            && self.submission.is_beyond_limit
            && !self.has_started
            && !self.has_ended()
        {
            projection.add_to_counter(
                keys::format_batch_group(batch),
                keys::format_beyond_limit_counter(self.get_status()),
                1,
            );
        }
    }
}
