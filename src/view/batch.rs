//! Formats batches and the cluster status.

use super::{
    DetailView, Table, format_absolute_time, format_bold, format_count, format_dim, format_relative_time,
    get_state_style, task,
};
use indicatif::{HumanCount, HumanDuration};
use std::collections::BTreeMap;
use std::time::Duration;
use turno_types::api::{
    Batch, BatchState, BudgetKind, ExhaustedBudget, Preview, Reason, SkippedRow, State, Status, SuspensionView,
};
use turno_types::text::escape_hidden;

const MAX_LISTED_SKIPPED_ROWS: usize = 20;

pub fn format_details(batch: &Batch) -> DetailView {
    let mut details = DetailView::new(format_bold(batch.id));
    details.add_row("name", &batch.name).add_row("agent", &batch.agent).add_optional_row("model", batch.model.as_ref());
    details.add_row("created", &format!("{} by {}", format_absolute_time(batch.created_at), batch.submitter));
    let modes = [(batch.dry_run, ", dry run"), (batch.economy, ", economy")];
    let modes: String = modes.into_iter().filter_map(|(is_on, mode)| is_on.then_some(mode)).collect();
    details
        .add_row("state", &format!("{}{modes}", format_state(batch)))
        .add_styled_row("progress", format_progress_bar(batch, 24));
    add_count_rows(&mut details, &batch.counts, &batch.reasons);
    let calls = batch.unsuccessful_calls.iter();
    let calls =
        calls.map(|(outcome, calls)| format!("{} {}", HumanCount((*calls).into()), task::format_outcome(*outcome)));
    if !batch.unsuccessful_calls.is_empty() {
        details.add_styled_row("calls", super::join_items(calls, ", "));
    }
    details.add_row("cost", &task::format_cost(batch.cost, &batch.usage)).add_optional_row("budget", batch.budget);
    add_skipped_rows(&mut details, batch.skipped, &batch.skipped_rows);
    details.add_optional_row("stopped", batch.exhausted_budget.map(|budget| format_exhausted_budget(batch, budget)));
    if batch.count_failed_calls() > 0 && matches!(batch.state, BatchState::Finished | BatchState::Held) {
        details.add_row(
            "retry",
            &format!("`turno retry {} --failed-calls` runs tasks with a failed call again", batch.id),
        );
    }
    details
}

/// Returns the state, with the trial limit if the batch has one: "running (limit 20, 80 rows held)".
pub fn format_state(batch: &Batch) -> String {
    match batch.limit.filter(|_| batch.held > 0) {
        Some(limit) => format!("{} (limit {limit}, {} held)", batch.state, format_count(batch.held, "row")),
        None => batch.state.to_string(),
    }
}

fn format_exhausted_budget(batch: &Batch, ExhaustedBudget { kind, amount }: ExhaustedBudget) -> String {
    match kind {
        BudgetKind::Batch => {
            format!(
                "the batch's budget of {amount} is exhausted; raise it with `turno resume {} --budget USD`",
                batch.id
            )
        }
        BudgetKind::Daily => format!(
            "the `daily_budget` of the agent {}, {amount}, is exhausted; tasks continue as earlier spending becomes 24 \
             hours old, or when the configuration raises it",
            batch.agent
        ),
    }
}

fn add_skipped_rows(details: &mut DetailView, skipped_count: u32, skipped_rows: &[SkippedRow]) {
    if skipped_count == 0 {
        return;
    }
    // `DetailView` escapes a line break inside a value, so each line is a row of its own.
    for (index, line) in format_skipped_rows(skipped_count, skipped_rows).lines().enumerate() {
        details.add_row(if index == 0 { "skipped" } else { "" }, line.trim_start());
    }
}

/// Returns a summary line, and a line for each of the first skipped rows.
fn format_skipped_rows(skipped_count: u32, skipped_rows: &[SkippedRow]) -> String {
    let mut lines = vec![format!("{} submitted before or repeated in the file", format_count(skipped_count, "row"))];
    let listed_rows = &skipped_rows[..skipped_rows.len().min(MAX_LISTED_SKIPPED_ROWS)];
    lines.extend(listed_rows.iter().map(|SkippedRow { row, task, duplicate_of_row }| match (task, duplicate_of_row) {
        (Some(task), _) => format!("  row {row}: {task}"),
        (None, Some(first_row)) => format!("  row {row}: the same as row {first_row}"),
        (None, None) => format!("  row {row}: another user's task"),
    }));
    let unlisted_count = skipped_count as usize - listed_rows.len();
    if unlisted_count > 0 && !listed_rows.is_empty() {
        lines.push(format!("  and {} more", HumanCount(unlisted_count as u64)));
    }
    lines.join("\n")
}

pub fn count_in_state(batch: &Batch, state: State) -> u32 {
    batch.counts.get(&state).copied().unwrap_or_default()
}

pub fn count_ended(batch: &Batch) -> u32 {
    batch.counts.iter().filter(|(state, _)| state.is_final()).map(|(_, task_count)| task_count).sum()
}

/// Returns a bar of `width` cells, followed by the ended and total counts.
pub fn format_progress_bar(batch: &Batch, width: usize) -> String {
    let ended = count_ended(batch).min(batch.total);
    let filled_width = (width * ended as usize).checked_div(batch.total as usize).unwrap_or(width);
    let ended_count = HumanCount(ended.into());
    let total = HumanCount(batch.total.into());
    format!("{}{} {ended_count} of {total}", "━".repeat(filled_width), format_dim("─".repeat(width - filled_width)))
}

/// Extrapolates from `ended_count` tasks in `elapsed`. Returns `None` unless tasks are running.
pub fn estimate_remaining_time(batch: &Batch, ended_count: u32, elapsed: Duration) -> Option<HumanDuration> {
    let is_progressing = batch.state == BatchState::Running && count_in_state(batch, State::Running) > 0;
    let open_count = batch.limit.unwrap_or(batch.total).min(batch.total).saturating_sub(count_ended(batch));
    elapsed.checked_mul(open_count)?.checked_div(ended_count).filter(|_| is_progressing).map(HumanDuration)
}

/// "5 completed, 2 waiting (approval 2)".
pub fn format_counts(counts: &BTreeMap<State, u32>, reasons: &BTreeMap<Reason, u32>) -> String {
    let format_entry = |(state, task_count): (&State, &u32)| {
        format!(
            "{} {}{}",
            HumanCount((*task_count).into()),
            get_state_style(*state).apply_to(state),
            format_reasons(*state, reasons)
        )
    };
    counts.iter().filter(|(_, task_count)| **task_count > 0).map(format_entry).collect::<Vec<_>>().join(", ")
}

fn add_count_rows(details: &mut DetailView, counts: &BTreeMap<State, u32>, reasons: &BTreeMap<Reason, u32>) {
    let width = counts.values().max().map_or(0, |max_count| HumanCount((*max_count).into()).to_string().len());
    for (index, (state, task_count)) in counts.iter().filter(|(_, task_count)| **task_count > 0).enumerate() {
        let task_count = HumanCount((*task_count).into()).to_string();
        let line = format!(
            "{task_count:>width$} {}{}",
            get_state_style(*state).apply_to(state),
            format_reasons(*state, reasons)
        );
        details.add_styled_row(if index == 0 { "tasks" } else { "" }, line);
    }
}

fn format_reasons(state: State, reasons: &BTreeMap<Reason, u32>) -> String {
    let reasons = reasons.iter().filter(|(reason, task_count)| reason.state() == state && **task_count > 0);
    let reasons: Vec<_> =
        reasons.map(|(reason, task_count)| format!("{reason} {}", HumanCount((*task_count).into()))).collect();
    if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join(", ")) }
}

pub fn create_table() -> Table<5> {
    Table::new(["BATCH", "STATE", "ENDED", "COST", "NAME"])
}

pub fn format_row(batch: &Batch) -> [String; 5] {
    let ended = format!("{} of {}", HumanCount(count_ended(batch).into()), HumanCount(batch.total.into()));
    let state = match batch.count_failed_calls() {
        0 => batch.state.to_string(),
        call_count => format!("{}, {}", batch.state, format_count(call_count, "unsuccessful call")),
    };
    [batch.id.to_string(), state, ended, batch.cost.to_string(), escape_hidden(&batch.name).into()]
}

pub fn format_preview(preview: &Preview) -> DetailView {
    let mut details = DetailView::new(format!("{} {}", format_bold("Preview"), format_dim("nothing is submitted")));
    details
        .add_row("tasks", &HumanCount(preview.total.into()).to_string())
        .add_row("columns", &preview.columns.join(", "));
    details.add_row("agent", &preview.agent).add_row("model", &preview.model);
    details.add_row(
        "cost",
        &preview.estimate.map_or("unknown: the model has no price".into(), |usd| format!("about {usd}")),
    );
    let existing = preview.existing_batch.map(|id| format!("these rows made {id}; to run them again, add --again"));
    details.add_optional_row("earlier", existing);
    add_skipped_rows(&mut details, preview.skipped, &preview.skipped_rows);
    for (row, prompt) in preview.prompt_rows.iter().zip(&preview.prompts) {
        details.add_quoted_row(&format!("row {row}"), "", prompt);
    }
    details
}

pub fn format_cluster_status(status: &Status) -> DetailView {
    let mut details = DetailView::new(format_bold("Turno"));
    let (busy, slots) = status.workers.iter().fold((0, 0), |sum, worker| (sum.0 + worker.busy, sum.1 + worker.slots));
    let workers = match status.workers.len() {
        0 => "none running".into(),
        workers => format!("{workers}, with {busy} of {} busy", format_count(slots, "slot")),
    };
    details.add_row("agents", &status.agents.join(", ")).add_row("workers", &workers);
    add_count_rows(&mut details, &status.counts, &status.reasons);
    let open_counts = status.requests.iter().filter(|(_, open_count)| **open_count > 0);
    let open_reviews: Vec<_> = open_counts.map(|(kind, open_count)| format_count(*open_count, kind.into())).collect();
    details
        .add_optional_row("to decide", (!open_reviews.is_empty()).then(|| open_reviews.join(", ")))
        .add_styled_row("cost", status.cost);
    details.add_optional_row("unreadable", (!status.unreadable.is_empty()).then(|| status.unreadable.join(", ")));
    add_suspension_rows(&mut details, &status.stops);
    details
}

pub fn add_suspension_rows(details: &mut DetailView, suspensions: &[SuspensionView]) {
    for suspension in suspensions {
        details.add_row(
            "stopped",
            &format!("{} ({})", describe_suspension(suspension), format_relative_time(suspension.since)),
        );
    }
}

/// The caller must escape the result.
pub fn describe_suspension(suspension: &SuspensionView) -> String {
    let summary = match (suspension.reason, &suspension.tool) {
        (Reason::Paused, None) => "everything is paused".into(),
        (Reason::Paused, Some(tool)) => format!("{tool} is paused"),
        (_, Some(tool)) => format!("{tool} is out of service"),
        (_, None) => "the model is out of service".into(),
    };
    if suspension.detail.is_empty() { summary } else { format!("{summary}: {}", suspension.detail) }
}

pub fn describe_submission(batch: &Batch) -> String {
    let id = batch.id;
    let task_count = format_count(batch.total, "task");
    match batch.skipped {
        _ if batch.existing && batch.state == BatchState::Cancelled => {
            format!("This was submitted before, as {id}, and cancelled. To continue it, use `turno retry`.")
        }
        _ if batch.existing => format!("This was submitted before, as {id}. To run it again, add --again."),
        0 => format!("Submitted {task_count} as {id}."),
        skipped => format!(
            "Submitted {task_count} as {id}, and skipped {}\nTo run such rows, add --again and no --key-column.",
            format_skipped_rows(skipped, &batch.skipped_rows)
        ),
    }
}
