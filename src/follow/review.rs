//! Prompts for a decision on each open review, at the terminal.

use crate::client::Client;
use crate::error::{CliError, ExitReason, Result};
use crate::view::{self, DetailView};
use indexmap::IndexMap;
use std::collections::HashSet;
use std::io::{self, IsTerminal};
use turno_types::api::{Approval, ApprovalFilter, Decided, Decision, ReviewKind, Verdict};
use turno_types::id::ReviewId;
use turno_types::json::Json;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ApprovalMode {
    Interactive,
    /// Approves every call, and prints that it did. Only for the demo, whose tools affect only its own files.
    AutoApprove,
    Disabled,
}

impl ApprovalMode {
    pub fn interactive_or(fallback: Self) -> Self {
        if is_interactive() { Self::Interactive } else { fallback }
    }
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub struct ReviewPrompter<'a> {
    client: &'a Client,
    approval_mode: ApprovalMode,
    filter: ApprovalFilter,
    /// Reviews that were shown and remain open: skipped, or awaiting another approver.
    shown_ids: HashSet<ReviewId>,
}

#[derive(Debug, PartialEq)]
enum Choice<'a> {
    Decide(Verdict, Option<&'a str>),
    Edit,
    Skip,
    Quit,
}

impl<'a> ReviewPrompter<'a> {
    pub fn new(client: &'a Client, approval_mode: ApprovalMode, filter: ApprovalFilter) -> Self {
        Self { client, approval_mode, filter, shown_ids: HashSet::new() }
    }

    pub fn is_enabled(&self) -> bool {
        self.approval_mode != ApprovalMode::Disabled
    }

    pub fn has_skipped_reviews(&self) -> bool {
        !self.shown_ids.is_empty()
    }

    /// Prompts for each review not shown yet. Returns whether there was any.
    pub async fn prompt_new_reviews(&mut self) -> Result<bool> {
        let mut pages = self.client.list_pages("/v1/approvals", self.filter.clone());
        let mut has_prompted = false;
        while self.is_enabled()
            && let Some(reviews) = ignore_rejection(pages.next_page::<Approval>().await)?
        {
            for id in reviews.iter().map(|review| review.id) {
                if self.is_enabled() && !self.shown_ids.contains(&id) {
                    has_prompted = true;
                    self.prompt_review(id).await?;
                }
            }
        }
        Ok(has_prompted)
    }

    pub async fn print_unprompted_reviews(&self) -> Result {
        let reviews = self.client.list_pages("/v1/approvals", &self.filter).next_page::<Approval>().await;
        for review in ignore_rejection(reviews)?.iter().flatten().filter(|review| !self.shown_ids.contains(&review.id))
        {
            view::eprint_line(format_args!("\n{}\n", view::approval::format_details(review)));
        }
        Ok(())
    }

    async fn prompt_review(&mut self, id: ReviewId) -> Result {
        self.shown_ids.insert(id);
        // The list may be stale after the previous prompt: another approver may have decided this review.
        let path = format!("/v1/approvals/{id}");
        let Some(review) = propagate_unavailable(self.client.get_json::<Approval>(&path, &()).await)?.ok() else {
            return Ok(());
        };
        view::eprint_line(format_args!("\n{}", view::approval::format_details(&review)));

        while let Some(decision) = self.prompt_decision(&review).await? {
            match propagate_unavailable(self.client.post_json::<Decided>(&format!("{path}/decision"), &decision).await)?
            {
                Ok(decided) => {
                    self.shown_ids.remove(&id);
                    self.shown_ids.extend(decided.open);
                    view::eprint_line(format_args!("  {}\n", view::approval::format_decision(&decided)));
                    break;
                }
                Err(rejection) if self.approval_mode == ApprovalMode::AutoApprove => return Err(rejection),
                Err(rejection) => view::eprint_line(view::wrap_with_indent("  ", "  ", &rejection.message)),
            }
            if propagate_unavailable(self.client.get_json::<Approval>(&path, &()).await)?.is_err() {
                break;
            }
            if decision.input.is_some() {
                print_input("Without that edit", &review.input);
            }
        }
        Ok(())
    }

    async fn prompt_decision(&mut self, review: &Approval) -> Result<Option<Decision>> {
        let build_decision = |verdict, input, reason: Option<&str>| {
            Ok(Some(Decision { verdict, input, reason: reason.map(Into::into), result: None, key: None }))
        };
        if self.approval_mode == ApprovalMode::AutoApprove {
            view::eprint_line("  There is no terminal to ask at, so the user `demo` approves.");
            return build_decision(Verdict::Approve, None, None);
        }
        // Release the data directory during the prompt, so that `turno serve` can start.
        if self.client.is_idle().await {
            self.client.stop_embedded_node().await;
        }

        let (question, keys) = match review.kind {
            ReviewKind::Approval => ("Approve?", "[y]es, [n]o and a reason, [e]dit, [s]kip, [q]uit:"),
            ReviewKind::Doubt => ("Did it happen?", "[d]one, [f]ailed, [r]etry, [s]kip, [q]uit:"),
        };
        let mut edited = None;
        loop {
            let line = prompt_line(&format!("  {} {} ", view::format_bold(question), view::format_dim(keys))).await?;
            match line.as_deref().map_or(Some(Choice::Quit), |line| parse_choice(review.kind, line)) {
                Some(Choice::Decide(Verdict::Approve, reason)) => {
                    return build_decision(Verdict::Approve, edited, reason);
                }
                Some(Choice::Decide(verdict, reason)) => return build_decision(verdict, None, reason),
                Some(Choice::Edit) => match edit_input(edited.as_ref().unwrap_or(&review.input)).await {
                    Ok(input) => print_input("Edited", edited.insert(input)),
                    Err(error) => {
                        view::eprint_line(view::wrap_with_indent(
                            "  ",
                            "  ",
                            &format!("The edit was dropped: {error}"),
                        ));
                        print_input("Without that edit", edited.as_ref().unwrap_or(&review.input));
                    }
                },
                Some(Choice::Skip) => return Ok(None),
                Some(Choice::Quit) => {
                    self.approval_mode = ApprovalMode::Disabled;
                    return Ok(None);
                }
                None => {}
            }
        }
    }
}

/// Prints `input`, so that the last input on the screen is always the one that an approval applies to.
fn print_input(title: &str, input: &Json) {
    let mut details = DetailView::new(view::format_bold(title));
    view::approval::add_input_rows(&mut details, input);
    view::eprint_line(details);
}

/// Returns `Unavailable` as the outer error, and a rejection by the server as the inner one.
fn propagate_unavailable<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.exit_reason == ExitReason::Unavailable => Err(error),
        result => Ok(result),
    }
}

/// Treats a rejection as an empty list: a user with only the `submit` role cannot list reviews.
fn ignore_rejection<T>(page: Result<Option<T>>) -> Result<Option<T>> {
    Ok(propagate_unavailable(page)?.unwrap_or_default())
}

/// Rejects text after a yes: "yes but only 20" must not approve the whole amount.
fn parse_choice(kind: ReviewKind, line: &str) -> Option<Choice<'_>> {
    let (word, rest) = line.split_once([' ', ',', ':']).unwrap_or((line, ""));
    let reason = Some(rest.trim()).filter(|reason| !reason.is_empty());
    Some(match (kind, word.to_lowercase().as_str(), reason) {
        (ReviewKind::Approval, "y" | "yes", None) => Choice::Decide(Verdict::Approve, None),
        (ReviewKind::Approval, "n" | "no", _) => Choice::Decide(Verdict::Reject, reason),
        (ReviewKind::Approval, "e" | "edit", None) => Choice::Edit,
        (ReviewKind::Doubt, "d" | "done", _) => Choice::Decide(Verdict::Done, reason),
        (ReviewKind::Doubt, "f" | "failed", _) => Choice::Decide(Verdict::Failed, reason),
        (ReviewKind::Doubt, "r" | "retry", None) => Choice::Decide(Verdict::Retry, None),
        (_, "s" | "skip", None) => Choice::Skip,
        (_, "q" | "quit", None) => Choice::Quit,
        _ => return None,
    })
}

pub async fn prompt_confirmation(question: &str) -> Result<bool> {
    let line = prompt_line(&format!("{} {} ", view::format_bold(question), view::format_dim("[y/N]"))).await?;
    Ok(line.is_some_and(|line| matches!(line.to_lowercase().as_str(), "y" | "yes")))
}

/// `None` at the end of input.
async fn prompt_line(prompt: &str) -> Result<Option<String>> {
    view::eprint_text(prompt);
    let line = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose()).await;
    let line = line.map_err(io::Error::from).flatten();
    let line = line.map_err(|error| CliError::usage(format!("cannot read the terminal: {error}")))?;
    if line.is_none() {
        view::eprint_line("");
    }
    Ok(line.map(|line| line.trim().to_owned()))
}

async fn edit_input(input: &Json) -> io::Result<Json> {
    let fields: IndexMap<String, Json> = input.parse()?;
    let file = tempfile::Builder::new().prefix("turno-input-").suffix(".json").tempfile()?;
    std::fs::write(&file, view::escape_multiline(&serde_json::to_string_pretty(&fields)?) + "\n")?;
    // Through a shell, because these variables may hold arguments too.
    let editor = ["-c", r#"${VISUAL:-${EDITOR:-vi}} "$1""#, "sh"];
    let status = tokio::process::Command::new("sh").args(editor).arg(file.path()).status().await?;
    if !status.success() {
        return Err(io::Error::other(format!("the editor ended with {status}")));
    }
    Ok(std::fs::read_to_string(&file)?.parse::<Json>()?.to_compact())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_yes_approves() {
        let approval = |line| parse_choice(ReviewKind::Approval, line);
        assert_eq!(approval("Yes"), Some(Choice::Decide(Verdict::Approve, None)));
        assert_eq!(approval("no, too much"), Some(Choice::Decide(Verdict::Reject, Some("too much"))));
        for line in ["", "yy", "yes but only 20", "d", "r"] {
            assert_eq!(approval(line), None, "{line}");
        }
        assert_eq!(parse_choice(ReviewKind::Doubt, "y"), None);
    }
}
