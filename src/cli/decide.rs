//! `approve`, `reject` and `resolve`.

use super::args::{self, IdOrStdin, TargetId, WaitArgs};
use super::{CommandContext, input};
use crate::client::{Client, MAX_PAGE_SIZE};
use crate::error::{CliError, Result};
use crate::view;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use indexmap::IndexSet;
use turno_types::api::{Decided, Decision, Decisions, Verdict};
use turno_types::id::ReviewId;
use turno_types::json::Json;

/// A longer list would scroll the first errors off the screen.
const MAX_LISTED_ERRORS: usize = 20;

/// Approve tool calls
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno approve REQUEST --wait
  turno approve REQUEST --input '{\"order_id\": \"A-109\", \"amount\": 20, \"reason\": \"cracked\"}'
  turno approvals --tool send_email --ids | turno approve -")]
pub struct ApproveArgs {
    #[command(flatten)]
    decision_args: DecisionArgs,
    /// Replace the call's input; the schema and the rules apply to it again
    #[arg(long, value_name = "JSON", value_parser = args::parse_json)]
    input: Option<Json>,
}

/// Reject tool calls; the model receives the rejection
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno reject REQUEST --reason \"The warranty has run out.\"")]
pub struct RejectArgs {
    #[command(flatten)]
    decision_args: DecisionArgs,
}

#[derive(clap::Args)]
struct DecisionArgs {
    /// Ids of requests, or - for those on standard input
    #[arg(required = true, value_name = "REQUEST")]
    ids: Vec<IdOrStdin<ReviewId>>,
    /// The reason, for the audit log; the model receives the reason for a rejection
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    wait: WaitArgs,
}

/// Record the outcome of an in-doubt write
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno resolve REQUEST done --result '{\"refund_id\": \"re_81\"}'
  turno resolve REQUEST retry --reason \"The shop has no such refund.\"")]
pub struct ResolveArgs {
    /// The id of the in-doubt write's request
    request: ReviewId,
    /// The outcome, according to the receiving system
    #[arg(value_parser = PossibleValuesParser::new([
        PossibleValue::new("done").help("The write took effect"),
        PossibleValue::new("failed").help("The write had no effect, and the model receives an error"),
        PossibleValue::new("retry").help("Send it again, with the same idempotency key"),
    ]).try_map(|word| word.parse::<Verdict>()))]
    verdict: Verdict,
    /// With done: the tool's result, as JSON or text
    #[arg(long)]
    result: Option<String>,
    /// The reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    wait: WaitArgs,
}

impl ApproveArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        self.decision_args.submit_decision(context, Verdict::Approve, self.input, None).await
    }
}

impl RejectArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        self.decision_args.submit_decision(context, Verdict::Reject, None, None).await
    }
}

impl ResolveArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let decision_args =
            DecisionArgs { ids: vec![IdOrStdin::Id(self.request)], reason: self.reason, wait: self.wait };
        let result = self.result.map(|text| text.parse().unwrap_or_else(|_| Json::from_value(&text)));
        decision_args.submit_decision(context, self.verdict, None, result).await
    }
}

impl DecisionArgs {
    async fn submit_decision(
        self,
        context: &CommandContext,
        verdict: Verdict,
        input: Option<Json>,
        result: Option<Json>,
    ) -> Result {
        let is_single = matches!(self.ids[..], [IdOrStdin::Id(_)]);
        if input.is_some() && !is_single {
            return Err(CliError::usage("--input edits one call, so give one id"));
        }
        let ids = input::read_ids(self.ids).await?;
        let client = context.get_client(self.wait.to_worker_mode())?;
        let decision = Decision { verdict, input, reason: self.reason, result, key: None };
        // With --wait, stdout is reserved for the results of the tasks.
        let print_result = |json: String, text: String| {
            if !self.wait.wait {
                return view::print_line(if context.is_json_output { json } else { text });
            }
            view::eprint_line(text);
            Ok(())
        };

        let (accepted, rejected) = if is_single {
            let decided: Decided = client.post_json(&format!("/v1/approvals/{}/decision", ids[0]), &decision).await?;
            print_result(view::format_json(&decided), view::approval::format_decision(&decided))?;
            (vec![decided], Vec::new())
        } else {
            let results = post_decisions(client, &ids, decision).await?;
            print_result(view::format_json(&results), format_summary(&results, verdict))?;
            results.into_iter().partition(|decided| decided.problem.is_none())
        };

        let follow_result = if self.wait.wait {
            context.follow_targets(select_targets(&accepted)).await
        } else {
            if accepted.iter().any(|decided| decided.open.is_none()) {
                context.warn_if_idle().await;
            }
            Ok(())
        };
        report_rejected(&rejected).and(follow_result)
    }
}

async fn post_decisions(client: &Client, ids: &[ReviewId], decision: Decision) -> Result<Vec<Decided>> {
    let mut results = Vec::with_capacity(ids.len());
    for ids in ids.chunks(MAX_PAGE_SIZE) {
        let decisions =
            Decisions { ids: ids.to_vec(), verdict: decision.verdict, reason: decision.reason.clone(), key: None };
        let decided = client.post_json::<Vec<Decided>>("/v1/approvals/decisions", &decisions).await;
        results.extend(decided.inspect_err(|_| {
            if !results.is_empty() {
                view::eprint_line(format_summary(&results, decision.verdict));
            }
        })?);
    }
    Ok(results)
}

fn format_summary(results: &[Decided], verdict: Verdict) -> String {
    let accepted = results.iter().filter(|decided| decided.problem.is_none());
    let pending_count = accepted.clone().filter(|decided| decided.open.is_some()).count();
    let closed = format!(
        "{} {}",
        view::approval::format_verdict(verdict),
        view::format_count(accepted.count() - pending_count, "request")
    );
    match pending_count {
        0 => format!("{closed}."),
        _ => format!(
            "{closed}, and signed {} for somebody else to sign too.",
            view::format_count(pending_count, "request")
        ),
    }
}

fn report_rejected(rejected: &[Decided]) -> Result {
    if rejected.is_empty() {
        return Ok(());
    }
    let listed = rejected
        .iter()
        .take(MAX_LISTED_ERRORS)
        .filter_map(|decided| Some((decided.id, &decided.problem.as_ref()?.detail)));
    let lines = view::join_items(listed.map(|(id, detail)| format!("  {id}: {detail}")), "\n");
    let more = if rejected.len() > MAX_LISTED_ERRORS { "\n  … and more; --json lists each one" } else { "" };
    Err(CliError::usage(format!(
        "{} could not be decided:\n{lines}{more}",
        view::format_count(rejected.len(), "request")
    )))
}

/// Returns the task if there is only one, and otherwise the batches of the tasks.
fn select_targets(accepted: &[Decided]) -> IndexSet<TargetId> {
    let is_one_task = accepted.iter().all(|decided| decided.id.task == accepted[0].id.task);
    let tasks = accepted.iter().map(|decided| decided.id.task);
    tasks
        .map(|task| task.get_batch_id().filter(|_| !is_one_task).map_or(TargetId::Task(task), TargetId::Batch))
        .collect()
}
