//! Simulated users, who submit, decide and send commands through the services of any live dispatcher.

use super::process::{ProcessRole, SimulatedProcess};
use super::state::{CheckResult, Simulation, ensure};
use serde_json::{Value, json};
use std::sync::Arc;
use turno_dispatcher::Dispatcher;
use turno_dispatcher::auth::Caller;
use turno_dispatcher::services::{self, RequestContext, SubmitBatchResponse};
use turno_types::api::{
    self, Approval, Control, ControlOptions, Decision, NewBatch, NewTask, ReviewKind, Row, Verdict,
};
use turno_types::id::BatchId;
use turno_types::json::Json;
use turno_types::money::Usd;

fn build_caller(name: &str) -> Caller {
    Caller { name: name.into(), roles: vec!["admin".into()] }
}

fn build_request_context() -> RequestContext {
    RequestContext { caller: build_caller("admin"), traceparent: None }
}

/// Returns `None` if the service refused the request or did not respond.
async fn call_service<T>(
    simulation: &Simulation,
    operation: impl AsyncFnOnce(&Dispatcher) -> services::Result<T>,
) -> Option<T> {
    simulation.sleep_random(1..20).await;
    let serving = simulation
        .list_live_processes()
        .into_iter()
        .filter_map(|process| Some((process.dispatcher.lock().clone()?, process.killed.clone())));
    let (dispatcher, killed) = simulation.sample_item(serving)?;
    let answer = killed.run_until_cancelled(operation(&dispatcher)).await?;
    if let Err(services::ServiceError::Internal(message)) = &answer {
        simulation.record_check_result(Err(format!("a service had an internal error: {message}").into()));
    }
    answer.ok()
}

/// Rows are read on another thread, whose timing no seed governs, so this must come before anything else runs.
pub async fn submit_batch(simulation: &Arc<Simulation>, group: &str, rows: usize, budget: Option<Usd>) -> BatchId {
    let row = |number| Row { prompt: Some(format!("{group} {number}")), ..Row::default() };
    let new =
        NewBatch { agent: Some("plain".into()), tasks: (0..rows).map(row).collect(), budget, ..Default::default() };
    let (dispatcher, _) = SimulatedProcess::new(simulation, ProcessRole::Embedded).create_dispatcher().await.unwrap();
    let Ok(SubmitBatchResponse::Batch(batch)) =
        dispatcher.batches.submit_batch(build_request_context(), new, None).await
    else {
        panic!("no batch")
    };
    batch.id
}

/// Tries until it is acknowledged, as a client with a key may.
pub async fn submit_task(simulation: &Simulation, agent: &str, prompt: String) {
    let fields = Some(Json::from_value(&json!({ "customer": simulation.sample_range(0..2) })));
    let new = NewTask { agent: Some(agent.into()), prompt: Some(prompt.clone()), fields, key: Some(prompt.clone()) };
    loop {
        if let Some(task) = call_service(simulation, async |dispatcher| {
            dispatcher.tasks.submit_task(&build_request_context(), new.clone()).await
        })
        .await
        {
            let checker = simulation.checker.lock();
            let stored_ids: Vec<_> =
                checker.tasks.values().filter(|task| *task.submission.prompt == prompt).map(|task| task.id).collect();
            let verdict = (stored_ids == [task.id]).then_some(());
            return simulation.record_check_result(
                verdict.ok_or_else(|| format!("{} was accepted, and the store has {stored_ids:?}", task.id).into()),
            );
        }
        simulation.sleep_random(50..300).await;
    }
}

pub async fn decide_reviews(simulation: &Simulation, name: &str) {
    loop {
        simulation.sleep_random(200..1200).await;
        let open = call_service(simulation, async |dispatcher| {
            dispatcher.reviews.list_reviews(&build_caller(name), &Default::default()).await
        })
        .await;
        for request in open.into_iter().flat_map(|page| page.items) {
            if let Some(decision) = choose_decision(simulation, name, &request)
                && call_service(simulation, async |dispatcher| {
                    dispatcher.reviews.decide_review(&build_caller(name), request.id, &decision).await
                })
                .await
                .is_some()
            {
                simulation.increment_counter(if decision.input.is_some() { "edit" } else { decision.verdict.into() });
                simulation.record_check_result(check_decision_stored(simulation, name, &request));
            }
        }
    }
}

fn check_decision_stored(simulation: &Simulation, name: &str, request: &Approval) -> CheckResult {
    let decision = (request.task, request.id.seq.into(), name.into());
    ensure!(
        simulation.checker.lock().decisions.contains(&decision),
        "the decision on {} was taken and lost",
        request.id
    );
    Ok(())
}

/// Adds the intended decision to the call log first, because it may apply even if its response is lost.
fn choose_decision(simulation: &Simulation, name: &str, request: &Approval) -> Option<Decision> {
    let call = request.idempotency_key;
    let mut call_log = simulation.call_log.lock();
    let build_decision = |verdict, input| Some(Decision { verdict, input, reason: None, result: None, key: None });
    match request.kind {
        ReviewKind::Doubt if call_log.has_side_effect(call) => build_decision(Verdict::Done, None),
        // Before `settles_at`, absence from the call log proves nothing.
        ReviewKind::Doubt if simulation.now().to_timestamp() <= request.settles_at? => None,
        ReviewKind::Doubt if simulation.sample_bool(0.4) => build_decision(Verdict::Failed, None),
        ReviewKind::Doubt => {
            call_log.retries.entry(call.to_string()).or_default().insert(request.id.seq);
            build_decision(Verdict::Retry, None)
        }
        ReviewKind::Approval if simulation.sample_bool(0.3) => None,
        ReviewKind::Approval if simulation.sample_bool(0.1) => build_decision(Verdict::Reject, None),
        ReviewKind::Approval => {
            let mut input = request.input.parse::<Value>().unwrap();
            let edits = simulation.sample_bool(0.2);
            if edits {
                input["amount"] = simulation.sample_range(1..100).into();
            }
            call_log.approvers.entry((call.to_string(), input.to_string())).or_default().insert(name.into());
            build_decision(Verdict::Approve, edits.then(|| Json::from_value(&input)))
        }
    }
}

/// Sends one random command.
pub async fn send_random_command(simulation: &Simulation, batches: &[BatchId]) {
    use Control::{Cancel, Pause, Resume, Retry};
    let admin = build_caller("admin");
    let options = ControlOptions { fresh: simulation.sample_bool(0.3), ..Default::default() };
    let task = simulation.sample_item(simulation.checker.lock().tasks.keys().copied()).unwrap();
    let batch = *simulation.sample_item(batches).unwrap();
    let control_task = async |command| {
        call_service(simulation, async |dispatcher| {
            dispatcher.tasks.control_task(&admin, task, command, options.clone()).await
        })
        .await
    };
    let control_batch = async |command| {
        call_service(simulation, async |dispatcher| {
            dispatcher.batches.control_batch(&admin, batch, command, options.clone()).await
        })
        .await
    };
    let (stop, go) = if simulation.sample_bool(0.5) { (Pause, Resume) } else { (Cancel, Retry) };
    match simulation.sample_range(0..20) {
        0 => {
            control_batch(stop).await;
            simulation.sleep_random(0..1500).await;
            control_batch(go).await;
        }
        1 | 2 => {
            let tool = simulation.sample_bool(0.7).then_some("mail");
            set_pause(simulation, tool, true).await;
            simulation.sleep_random(0..1000).await;
            set_pause(simulation, tool, false).await;
        }
        3 | 4 => {
            let reply = api::Reply { text: "And another thing.".into(), key: None, if_version: None };
            call_service(simulation, async |dispatcher| dispatcher.tasks.reply_to_task(&admin, task, reply).await)
                .await;
        }
        5..8 => _ = control_task(Retry).await,
        _ => {
            control_task(stop).await;
            simulation.sleep_random(0..400).await;
            if simulation.sample_bool(0.7) {
                control_task(go).await;
            }
        }
    }
}

async fn set_pause(simulation: &Simulation, tool: Option<&str>, paused: bool) -> Option<api::Status> {
    let options = ControlOptions { tool: tool.map(String::from), ..Default::default() };
    call_service(simulation, async |dispatcher| {
        dispatcher.cluster.set_paused(&build_caller("admin"), paused, options).await
    })
    .await
}

/// Lifts every pause, and gives each batch a budget that it cannot exhaust.
pub async fn resume_all(simulation: &Simulation, batches: &[BatchId]) {
    let admin = build_caller("admin");
    let large_budget = Usd::try_from(1000.0).unwrap();
    for tool in [None, Some("mail")] {
        while set_pause(simulation, tool, false).await.is_none() {}
    }
    simulation.billing.lock().budgeted_cost = large_budget;
    for batch in batches {
        let options = || ControlOptions { budget: Some(large_budget), ..Default::default() };
        while simulation.checker.lock().batches[&batch.to_log_id()].cancelled_at.is_none()
            && call_service(simulation, async |dispatcher| {
                dispatcher.batches.control_batch(&admin, *batch, Control::Resume, options()).await
            })
            .await
            .is_none()
        {}
    }
    let paused = || simulation.checker.lock().tasks.values().find(|task| task.is_paused).map(|task| task.id);
    while let Some(task) = paused() {
        call_service(simulation, async |dispatcher| {
            dispatcher.tasks.control_task(&admin, task, Control::Resume, Default::default()).await
        })
        .await;
    }
}

pub async fn get_status(simulation: &Simulation) -> api::Status {
    call_service(simulation, async |dispatcher| dispatcher.cluster.get_cluster_status(&build_caller("admin")).await)
        .await
        .expect("a dispatcher answers")
}
