//! Model requests and tool call attempts, counted by minute and result across the cluster.
//!
//! Workers buffer the counts and write them once a second, outside the commits of tasks. A worker that is killed, or
//! whose write fails, loses at most that second.

use parking_lot::Mutex;
use std::collections::BTreeMap;

/// The lengths of the two windows that are reported, in minutes. Each includes the current minute.
pub const SHORT_WINDOW_MINUTES: i64 = 5;
pub const LONG_WINDOW_MINUTES: i64 = 60;

const FAILED: &str = "failed";
const SUCCEEDED: &str = "succeeded";

/// The attempts of one worker that are not yet in the store, by `RESULT/TOOL`.
#[derive(Default)]
pub struct AttemptBuffer(Mutex<BTreeMap<String, i64>>);

impl AttemptBuffer {
    pub fn record_model_request(&self, is_success: bool) {
        self.record_tool_call("", is_success);
    }

    pub fn record_tool_call(&self, tool: &str, is_success: bool) {
        let result = if is_success { SUCCEEDED } else { FAILED };
        *self.0.lock().entry([result, "/", tool].concat()).or_default() += 1;
    }

    pub(crate) fn take_counts(&self) -> BTreeMap<String, i64> {
        std::mem::take(&mut *self.0.lock())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttemptCounts {
    pub total: i64,
    pub failed: i64,
}

/// The attempts of the model, or of one tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ErrorRate {
    pub short_window: AttemptCounts,
    pub long_window: AttemptCounts,
}

#[derive(Debug, Default)]
pub struct ErrorRates {
    pub model: ErrorRate,
    /// The tools that were called in the long window.
    pub tools: BTreeMap<String, ErrorRate>,
}

impl ErrorRates {
    pub(crate) fn add_counter(&mut self, name: &str, count: i64, current_minute: i64) {
        let mut parts = name.splitn(3, '/');
        let (Some(Ok(minute)), Some(result), Some(tool)) =
            (parts.next().map(str::parse::<i64>), parts.next(), parts.next())
        else {
            return;
        };
        let age_minutes = current_minute - minute;
        if age_minutes >= LONG_WINDOW_MINUTES {
            return;
        }
        let rate = if tool.is_empty() { &mut self.model } else { self.tools.entry(tool.into()).or_default() };
        let add_count = |counts: &mut AttemptCounts| {
            counts.total += count;
            counts.failed += if result == FAILED { count } else { 0 };
        };
        add_count(&mut rate.long_window);
        if age_minutes < SHORT_WINDOW_MINUTES {
            add_count(&mut rate.short_window);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_assigned_to_windows_by_age() {
        let mut rates = ErrorRates::default();
        for name in ["100/failed/", "96/succeeded/", "95/failed/", "41/failed/mail", "40/failed/refund"] {
            rates.add_counter(name, 2, 100);
        }
        assert_eq!(rates.model.short_window, AttemptCounts { total: 4, failed: 2 });
        assert_eq!(rates.model.long_window, AttemptCounts { total: 6, failed: 4 });
        let mail = ErrorRate { long_window: AttemptCounts { total: 2, failed: 2 }, ..ErrorRate::default() };
        assert_eq!(rates.tools, [("mail".into(), mail)].into());
    }
}
