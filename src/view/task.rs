//! Tasks and their calls.

use super::{
    DetailView, Table, format_absolute_time, format_bold, format_dim, get_outcome_style, get_state_style,
    truncate_to_terminal,
};
use indicatif::HumanCount;
use turno_types::api::{Call, Outcome, Role, Task};
use turno_types::money::{Usage, Usd};
use turno_types::text::escape_hidden;

pub fn format_details(task: &Task) -> DetailView {
    let mut details = DetailView::new(format_bold(task.id));
    details
        .add_styled_row("state", format_state(task))
        .add_optional_row("why", task.detail.as_ref())
        .add_optional_row("text", task.removed);
    details
        .add_row("agent", &task.agent)
        .add_optional_row("batch", task.batch)
        .add_optional_row("key", task.key.as_ref());
    details.add_row("created", &format!("{} by {}", format_absolute_time(task.created_at), task.submitter));
    let estimate_note = if task.cost_is_estimate { ", with an estimate for interrupted requests" } else { "" };
    details.add_row("cost", &(format_cost(task.cost, &task.usage) + estimate_note)).add_row("trace", &task.trace_id);
    details.add_quoted_row("prompt", "", &task.prompt);
    let mut replies = task.messages.iter().skip(1).filter(|message| message.role == Role::User).peekable();
    for (index, turn) in task.turns.iter().enumerate() {
        while let Some(reply) = replies.next_if(|reply| reply.time < turn.time) {
            details.add_quoted_row("reply", "", &reply.text);
        }
        let is_answer = index + 1 == task.turns.len() && task.answer.is_some();
        if !is_answer {
            details.add_quoted_row("model", "", turn.text.trim());
        }
        task.calls.iter().filter(|call| call.turn == index).for_each(|call| add_call_rows(&mut details, call));
    }
    task.calls.iter().filter(|call| call.turn >= task.turns.len()).for_each(|call| add_call_rows(&mut details, call));
    for reply in replies {
        details.add_quoted_row("reply", "", &reply.text);
    }
    details.add_quoted_row("answer", "", task.answer.as_deref().unwrap_or_default());
    details
}

fn add_call_rows(details: &mut DetailView, call: &Call) {
    details.add_row("call", &format!("{} {}", call.tool, call.input.to_compact()));
    if let Some(proposed) = &call.proposed {
        details.add_row("", &format!("edited from {}", proposed.to_compact()));
    }
    if !call.approvers.is_empty() {
        details.add_row("", &format!("approved by {}", call.approvers.join(", ")));
    }
    let result = call.request.map(|request| format!("see {request}")).or_else(|| call.result.clone());
    details.add_keyed_row("", &format!("{} ", format_outcome(call.outcome)), &result.unwrap_or_default());
}

/// With the reason, if there is one: "waiting: approval".
pub fn format_state(task: &Task) -> String {
    let text = task.reason.map_or_else(|| task.state.to_string(), |reason| format!("{}: {reason}", task.state));
    get_state_style(task.state).apply_to(text).to_string()
}

pub fn format_outcome(outcome: Outcome) -> String {
    get_outcome_style(outcome).apply_to(outcome).to_string()
}

pub fn format_cost(cost: Usd, usage: &Usage) -> String {
    let [prompt_tokens, output_tokens] = [usage.count_prompt_tokens(), usage.output_tokens].map(HumanCount);
    let cached = match usage.cache_read_input_tokens {
        0 => String::new(),
        tokens => format!(" ({} cached)", HumanCount(tokens)),
    };
    format!("{cost} for {prompt_tokens} tokens in{cached} and {output_tokens} out")
}

/// Formats a call's tool and input on one line.
pub fn format_call_input(call: &Call) -> String {
    truncate_to_terminal(&format!(
        "  → {} {}",
        format_bold(escape_hidden(&call.tool)),
        escape_hidden(call.input.to_compact().as_str())
    ))
}

/// Formats a call's outcome and result on one line.
pub fn format_call_result(call: &Call) -> String {
    let result = escape_hidden(call.result.as_deref().unwrap_or_default());
    truncate_to_terminal(&format!(
        "  ← {} {} {}",
        escape_hidden(&call.tool),
        format_outcome(call.outcome),
        format_dim(result)
    ))
}

pub fn create_table() -> Table<4> {
    Table::new(["TASK", "STATE", "COST", "PROMPT"])
}

pub fn format_row(task: &Task) -> [String; 4] {
    let words: Vec<_> = task.prompt.split_whitespace().take(30).collect();
    [task.id.to_string(), format_state(task), task.format_cost(), escape_hidden(&words.join(" ")).into()]
}
