//! A model that proposes calls at random, and bills for every request, whether or not its response arrives.

use super::process::SimulatedProcess;
use super::state::{CONFIG, CheckResult, Simulation, ensure};
use async_trait::async_trait;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::Duration;
use turno_types::json::Json;
use turno_types::money::{Usage, Usd};
use turno_worker::providers::{
    Billing, ModelProvider, ProviderError, ProviderErrorKind, ProviderRequest, ProviderResponse,
};

/// A prompt is the name of its group, and a number.
#[derive(Default)]
pub struct BillingTotals {
    pub request_count: usize,
    /// Of the group `budgeted`, which is a batch.
    pub budgeted_cost: Usd,
    by_prompt: BTreeMap<String, Usd>,
}

impl BillingTotals {
    fn add(&mut self, prompt: &str, cost: Usd) -> CheckResult {
        let own = self.by_prompt.entry(prompt.into()).or_default();
        *own = *own + cost;
        let own = *own;
        let frugal = &CONFIG.agents["frugal"];
        ensure!(!prompt.starts_with("frugal") || Some(own) <= frugal.max_cost, "{prompt} has cost {own}");
        for (group, budget) in [("frugal", frugal.daily_budget.unwrap()), ("budgeted", self.budgeted_cost)] {
            let bills = self.by_prompt.iter().filter(|(prompt, _)| prompt.starts_with(group));
            let spent = Usd(bills.map(|(_, cost)| cost.0).sum());
            ensure!(spent <= budget, "the {group} tasks have cost {spent}, and their budget is {budget}");
        }
        Ok(())
    }
}

#[async_trait]
impl ModelProvider for SimulatedProcess {
    async fn send_request(
        &self,
        request: ProviderRequest,
        _: &mut (dyn for<'a> FnMut(&'a str) + Send),
    ) -> Result<ProviderResponse, ProviderError> {
        let simulation = &self.simulation;
        self.inject_process_fault().await;
        simulation.record_step(&request.messages);
        simulation.billing.lock().request_count += 1;
        let answer = generate_response(simulation, &request);
        simulation.sleep_random(20..400).await;
        self.inject_process_fault().await;
        answer
    }
}

fn generate_response(simulation: &Simulation, request: &ProviderRequest) -> Result<ProviderResponse, ProviderError> {
    let fault = |kind: ProviderErrorKind| kind.with_message("no turn");
    if simulation.model_outage.is_active() {
        return Err(fault(ProviderErrorKind::Account));
    } else if simulation.should_inject_fault("busy model", 0.05) {
        return Err(ProviderError { retry_after: Some(Duration::from_secs(1)), ..fault(ProviderErrorKind::Transient) });
    } else if simulation.should_inject_fault("bad request", 0.02) {
        return Err(fault(ProviderErrorKind::InvalidRequest));
    }

    let messages: Vec<Value> = serde_json::from_str(&request.messages).unwrap();
    simulation.record_check_result(check_pairs(&messages));
    let prompt = messages[0]["content"].as_str().unwrap();
    let usage = Usage {
        input_tokens: (request.request_template.as_str().len() + request.messages.len()) as u64 / 4,
        output_tokens: simulation.sample_range(100..u64::from(request.max_tokens) + 1),
        ..Usage::default()
    };
    let cost = CONFIG.get_price(&CONFIG.agents["plain"].model).unwrap().compute_cost(&usage, 0);
    simulation.record_check_result(simulation.billing.lock().add(prompt, cost));
    if simulation.should_inject_fault("broken stream", 0.05) {
        return Err(ProviderError { billing: Billing::Unknown, ..fault(ProviderErrorKind::Transient) });
    }

    let turn = messages.iter().filter(|message| message["role"] == "assistant").count();
    let call = |tool: &str, input: Value| json!({ "type": "tool_use", "id": format!("toolu_{}", simulation.sample_range(0..u64::MAX)), "name": tool, "input": input });
    let any_call = |_| {
        let tool = simulation
            .sample_item(["find", "find", "mail", "mail", "refund", "refund", "credit", "credit", "grant"])
            .unwrap();
        match simulation.sample_range(0..40) {
            0 => call("teleport", json!({})),
            1 => call(tool, json!({ "amount": 1 })),
            _ => call(
                tool,
                json!({ "order": simulation.sample_range(0..25), "amount": simulation.sample_range(1..100) }),
            ),
        }
    };
    let (blocks, stop_reason) = match prompt.split(' ').next().unwrap() {
        harm @ ("killer" | "panicker") => {
            (vec![call("find", json!({ "order": 0, "amount": 0, harm: true }))], "tool_use")
        }
        _ if turn > 0 && simulation.sample_bool(0.45) => (vec![json!({ "type": "text", "text": "Done." })], "end_turn"),
        _ if simulation.should_inject_fault("cut-off turn", 0.02) => (vec![any_call(0)], "max_tokens"),
        _ => ((0..simulation.sample_range(1..4)).map(any_call).collect(), "tool_use"),
    };
    let id = "msg".into();
    let content = Json::from_value(&blocks);
    let stop_reason = stop_reason.into();
    Ok(ProviderResponse {
        id,
        content,
        stop_reason,
        explanation: None,
        usage,
        cache_write_1h_tokens: 0,
        inference_geo: None,
    })
}

/// As the API demands, the message after each turn has a result for each of its calls.
fn check_pairs(messages: &[Value]) -> CheckResult {
    let ids = |index: usize, key: &str| -> Vec<&Value> {
        let blocks = messages.get(index).and_then(|message| message["content"].as_array());
        blocks.into_iter().flatten().filter_map(|block| block.get(key)).collect()
    };
    let is_paired = (0..messages.len()).all(|index| ids(index, "id") == ids(index + 1, "tool_use_id"));
    ensure!(is_paired && messages.last().unwrap()["role"] == "user", "a malformed request: {}", json!(messages));
    Ok(())
}
