//! Tools that fail in every way, and a log that checks each call as it arrives.
//!
//! The log shares no code with the planner: it restates the rules of turno.toml.

use super::invariants::InvariantChecker;
use super::process::SimulatedProcess;
use super::state::{CONFIG, CheckResult, Simulation, ensure};
use async_trait::async_trait;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::resume_unwind;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use turno_types::id::CallId;
use turno_types::tool::{ToolDefinition, ToolError, ToolErrorKind, ToolOutput};
use turno_worker::tools::{Invocation, ListToolsError, ToolExecutor};

#[derive(Default)]
pub struct CallLog {
    arrivals: Vec<Arrival>,
    /// Who tried to approve which call, with which input.
    pub approvers: BTreeMap<(String, String), BTreeSet<String>>,
    /// The in-doubt reviews on which a user attempted `retry`, by call.
    pub retries: BTreeMap<String, BTreeSet<u32>>,
}

struct Arrival {
    call: CallId,
    tool: String,
    input: Value,
    at: Instant,
    /// Whether it had a side effect.
    has_side_effect: bool,
    /// Whether the tool answered that it did nothing.
    is_declined: bool,
}

impl CallLog {
    pub fn has_side_effect(&self, call: CallId) -> bool {
        self.arrivals.iter().any(|arrival| arrival.call == call && arrival.has_side_effect)
    }

    fn check_arrival(&mut self, mut arrival: Arrival, checker: &InvariantChecker) -> CheckResult {
        // The receiver of an idempotent call knows its key.
        arrival.has_side_effect &= !(arrival.tool == "credit" && self.has_side_effect(arrival.call));
        self.arrivals.push(arrival);
        let Arrival { call, tool, input, .. } = self.arrivals.last().unwrap();
        let description = format!("{call}, which is {tool} {input},");
        let attempts: Vec<_> = self.arrivals.iter().filter(|arrival| arrival.call == *call).collect();

        let recorded = checker.tasks.get(&call.task).and_then(|task| task.calls.get(call.index as usize));
        let starts = recorded.filter(|entry| *entry.tool == **tool).map_or(0, |entry| entry.attempt_count as usize);
        ensure!(starts >= attempts.len(), "{description} arrived before its start was on the record");
        ensure!(
            recorded.unwrap().input.parse::<Value>().unwrap() == *input,
            "{description} has another input on the record"
        );

        ensure!(input.get("order").is_some(), "{description} breaks its schema");
        let last = attempts.last().unwrap();
        if tool == "refund" {
            ensure!(last.amount() <= 90, "{description} breaks its rule");
            ensure!(last.amount() <= 40 || self.count_approvers(last) >= 2, "{description} was not approved");
            let same = self.iter_side_effects("refund").filter(|other| other.input["order"] == input["order"]);
            ensure!(same.count() <= 1, "{description} refunds an order again");
        }

        if !matches!(&**tool, "find" | "credit") {
            let retry_count = self.retries.get(&call.to_string()).map_or(0, BTreeSet::len);
            let risked_count = attempts[..attempts.len() - 1].iter().filter(|arrival| !arrival.is_declined).count();
            ensure!(risked_count <= retry_count, "{description} was sent again, and nobody asked for that");
            ensure!(attempts.iter().filter(|arrival| arrival.has_side_effect).count() <= 1, "{description} ran twice");
        }

        let within = |seconds| move |arrival: &&Arrival| arrival.at.elapsed() < Duration::from_secs(seconds);
        let (used, limit) = match &**tool {
            "mail" => (self.arrivals.iter().filter(|entry| entry.tool == "mail").filter(within(2)).count() as u64, 3),
            "refund" => (self.iter_side_effects(tool).filter(within(3)).map(Arrival::amount).sum(), 150),
            "credit" => (self.iter_side_effects(tool).filter(within(1)).map(Arrival::amount).sum(), 100),
            "grant" => (
                self.iter_side_effects(tool).filter(within(10)).filter(|entry| self.count_approvers(entry) == 0).count()
                    as u64,
                2,
            ),
            _ => (0, 0),
        };
        ensure!(used <= limit, "{description} brings a limit of {limit} to {used}");
        Ok(())
    }

    fn iter_side_effects(&self, tool: &str) -> impl Iterator<Item = &Arrival> {
        self.arrivals.iter().filter(move |arrival| arrival.tool == tool && arrival.has_side_effect)
    }

    fn count_approvers(&self, arrival: &Arrival) -> usize {
        self.approvers.get(&(arrival.call.to_string(), arrival.input.to_string())).map_or(0, BTreeSet::len)
    }
}

impl Arrival {
    fn amount(&self) -> u64 {
        self.input["amount"].as_u64().unwrap()
    }
}

#[async_trait]
impl ToolExecutor for SimulatedProcess {
    async fn list_definitions(&self, names: &[String]) -> Result<Vec<ToolDefinition>, ListToolsError> {
        if names == ["curse"] {
            resume_unwind(Box::new("a panic before the claim is saved"));
        }
        Ok(names.iter().filter_map(|name| CONFIG.tools[name].to_definition(name)).collect())
    }

    async fn call_tool(&self, call: Invocation) -> Result<ToolOutput, ToolError> {
        let simulation = &self.simulation;
        let input = call.scope.input.parse::<Value>().unwrap();
        if input["killer"] == true {
            simulation.sleep_random(1..200).await;
            self.killed.cancel();
        } else if input["panicker"] == true {
            resume_unwind(Box::new("a panic in a tool"));
        }
        self.inject_process_fault().await;
        if call.send_deadline.is_some_and(|by| Instant::now() > by)
            || simulation.should_inject_fault("refused connection", 0.03)
        {
            return Err(ToolErrorKind::NotSent.with_message("it never left"));
        }

        let id = call.scope.call.unwrap();
        let fault = sample_error_kind(simulation, &call.tool);
        let is_declined = fault.is_some_and(ToolErrorKind::had_no_effect);
        let has_side_effect = !is_declined && (fault.is_none() || simulation.sample_bool(0.5));
        simulation.record_step((id.to_string(), input.to_string()));
        let arrival = Arrival { call: id, tool: call.tool, input, at: Instant::now(), has_side_effect, is_declined };
        let verdict = simulation.call_log.lock().check_arrival(arrival, &simulation.checker.lock());
        simulation.record_check_result(verdict);

        let is_slow = simulation.should_inject_fault("slow tool", 0.1);
        sleep(if is_slow { call.timeout } else { simulation.sample_duration(5..200) }).await;
        self.inject_process_fault().await;
        fault.map_or(Ok(r#"{"ok":true}"#.into()), |kind| Err(kind.with_message("it went wrong")))
    }
}

fn sample_error_kind(simulation: &Simulation, tool: &str) -> Option<ToolErrorKind> {
    if tool == "mail" && simulation.tool_outage.is_active() {
        return Some(ToolErrorKind::Unauthorized);
    }
    let faults = [
        ("429", 0.04, ToolErrorKind::RateLimited),
        ("404", 0.04, ToolErrorKind::Rejected),
        ("500", 0.15, ToolErrorKind::Unknown),
    ];
    faults
        .into_iter()
        .find(|(name, probability, _)| simulation.should_inject_fault(name, *probability))
        .map(|(.., kind)| kind)
}
