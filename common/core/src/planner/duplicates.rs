//! Finds calls that repeat an earlier call made since the last user message.

use crate::task::{Call, CallState, Task};
use std::collections::{BTreeMap, BTreeSet};
use turno_types::api::Outcome;
use turno_types::digest::Digest;

/// Maps each unstarted call that repeats an earlier one to the index of that earlier call.
///
/// The earlier call succeeded, may have acted, was rejected, or is still pending. A successful call with another input
/// makes the tool's earlier calls irrelevant, because it may have undone them. If such a call is still pending, the
/// duplicate maps to it instead, and is evaluated again once it has ended.
pub(super) fn find_duplicates(task: &Task) -> BTreeMap<u32, u32> {
    let calls = (0..).zip(&task.calls).skip(task.first_call_since_message);
    let mut tools = BTreeSet::new();
    let repeated_tools: BTreeSet<_> =
        calls.clone().map(|(_, call)| &call.tool).filter(|tool| !tools.insert(*tool)).collect();

    let mut histories = BTreeMap::<&str, ToolHistory>::new();
    let mut duplicates = BTreeMap::new();
    for (index, call) in calls.filter(|(_, call)| repeated_tools.contains(&call.tool)) {
        let history = histories.entry(&call.tool).or_default();
        let digests = call.get_input_digests();
        if is_unstarted(call)
            && let Some(&original) = history.originals.get(&digests.current)
        {
            duplicates.insert(index, history.last_pending.map_or(original, |pending| pending.max(original)));
            continue;
        }
        match call.get_outcome() {
            Outcome::Ok => history.originals.clear(),
            Outcome::Pending => history.last_pending = Some(index),
            Outcome::Rejected => {}
            // An operator has asked to send the failed calls again.
            Outcome::Error if (index as usize) < task.superseded_call_count => continue,
            _ if call.may_have_acted => {}
            _ => continue,
        }
        history.originals.extend(digests.proposed.into_iter().chain([digests.current]).map(|digest| (digest, index)));
    }
    duplicates
}

#[derive(Default)]
struct ToolHistory {
    /// The calls that a later one could repeat, by input digest.
    originals: BTreeMap<Digest, u32>,
    last_pending: Option<u32>,
}

fn is_unstarted(call: &Call) -> bool {
    matches!(call.state, CallState::Ready(_)) && !call.may_have_acted
}

/// Returns the result that the model gets for a duplicate of `original`, which has ended.
pub(super) fn describe_duplicate(original: &Call) -> String {
    let result = original.get_output().map_or("", |output| &output.text);
    match original.get_outcome() {
        Outcome::Rejected => result.into(),
        Outcome::Ok => {
            format!("This call was not sent again: an identical call already succeeded. Its result:\n{result}")
        }
        _ => format!(
            "This call was not sent again: an identical call failed and may have had an effect. Its result:\n{result}"
        ),
    }
}
