//! Formats a review for its approver.

use super::{DetailView, Table, format_absolute_time, format_bold, format_dim, format_relative_time};
use console::{Alignment, measure_text_width, pad_str};
use indexmap::IndexMap;
use turno_types::api::{Approval, Decided, ReviewKind, Role, Verdict};
use turno_types::json::Json;
use turno_types::text::escape_hidden;

/// If a field name is wider, the input is printed as JSON instead of one row for each field.
const MAX_NAME_WIDTH: usize = 24;

pub fn format_details(review: &Approval) -> DetailView {
    let title = match review.kind {
        ReviewKind::Approval => "Approval",
        ReviewKind::Doubt => "Doubt",
    };
    let mut details = DetailView::new(format!("{} {}", format_bold(title), format_dim(review.id)));
    details.add_optional_row("summary", review.summary.as_ref()).add_row("tool", &review.tool);
    add_input_rows(&mut details, &review.input);
    details.add_row("why", &review.why);
    if let Some(sent_at) = review.sent_at {
        details.add_row("sent", &format!("{} ({})", format_absolute_time(sent_at), format_relative_time(sent_at)));
        details.add_row("key", &format!("{} (its Idempotency-Key)", review.idempotency_key));
    }
    if review.approvers > 1 {
        let signed = format!("{} of {} {}", review.signed_by.len(), review.approvers, review.signed_by.join(", "));
        details.add_row("signed", signed.trim_end());
    }
    for (index, message) in review.messages.iter().enumerate() {
        let label = match message.role {
            Role::User if index == 0 => "ticket",
            Role::User => "reply",
            Role::Assistant => "agent",
        };
        details.add_quoted_row(label, "", &message.text);
    }
    details.add_styled_row("task", review.task);
    details.add_optional_row("expires", review.expires_at.map(format_relative_time));
    details
}

/// Adds a row for each field. Strings keep their quotes, so that their bounds are visible and `"20"` differs from `20`.
pub fn add_input_rows(details: &mut DetailView, input: &Json) {
    let fields = input.parse::<IndexMap<String, Json>>().unwrap_or_default();
    let max_width = fields.keys().map(|name| measure_text_width(&escape_hidden(name))).max();
    let Some(width) = max_width.filter(|width| *width <= MAX_NAME_WIDTH) else {
        details.add_row("input", input.to_compact().as_str());
        return;
    };
    for (index, (name, value)) in fields.iter().enumerate() {
        let label = if index == 0 { "input" } else { "" };
        let key = pad_str(&escape_hidden(name), width + 2, Alignment::Left, None).into_owned();
        match value.parse::<String>() {
            Ok(text) if text.trim().contains('\n') => details.add_quoted_row(label, &key, &text),
            Ok(text) => details.add_keyed_row(label, &key, Json::from_value(&text).as_str()),
            Err(_) => details.add_keyed_row(label, &key, value.to_compact().as_str()),
        };
    }
}

pub fn create_table() -> Table<5> {
    Table::new(["REQUEST", "KIND", "ASKED", "TOOL", "SUMMARY"])
}

pub fn format_row(review: &Approval) -> [String; 5] {
    let summary = review.summary.clone().unwrap_or_else(|| review.input.to_compact().to_string());
    let id = review.id.to_string();
    let kind = review.kind.to_string();
    [
        id,
        kind,
        format_relative_time(review.created_at),
        escape_hidden(&review.tool).into(),
        escape_hidden(&summary).into(),
    ]
}

pub fn format_decision(decided: &Decided) -> String {
    match decided.open {
        Some(open_review) => format!("Signed. {open_review} needs another signature."),
        None => format!("{}.", format_verdict(decided.verdict)),
    }
}

pub fn format_verdict(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Approve => "Approved",
        Verdict::Reject => "Rejected",
        Verdict::Done | Verdict::Failed | Verdict::Retry => "Resolved",
    }
}
