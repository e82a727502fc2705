//! Runs the real workers, scheduler, planner and services on one thread and a virtual clock, with seeded faults. The
//! guarantees are checked at every commit, model request and call.
//!
//! `TURNO_SIMULATION_SEEDS=0..1000` runs other seeds, and an outage of a whole hour. A seed that fails, fails the same
//! way every time.

mod invariants;
mod model;
mod process;
mod services;
mod state;
mod tools;
mod users;

use futures_util::future::{join, join_all};
use process::ProcessRole;
use state::{CONFIG, CheckResult, RunSummary, Simulation, ensure};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use turno_core::task::Task;
use turno_store::{Commit, Store, Write};
use turno_types::api::{Reason, State};
use turno_types::money::Usd;

const SEEDS: &str = "TURNO_SIMULATION_SEEDS";
const CLUSTER: &[ProcessRole] =
    &[ProcessRole::Dispatcher, ProcessRole::Dispatcher, ProcessRole::Worker, ProcessRole::Worker, ProcessRole::Worker];
const EMBEDDED: &[ProcessRole] = &[ProcessRole::Embedded];

#[test]
fn guarantees_hold_under_random_faults() {
    let mut totals = BTreeMap::<String, usize>::new();
    for seed in get_seeds(0..4) {
        for (description, count) in simulate(seed, run_with_faults).counters {
            *totals.entry(description).or_default() += count;
        }
    }
    println!("{totals:?}");
    for description in ["crash", "freeze", "late commit", "lost message", "abandoned", "admitted", "approve", "done"] {
        assert!(totals.contains_key(description), "no seed came to `{description}`");
    }
}

#[test]
fn a_seed_replays_identically() {
    assert_eq!(simulate(u64::MAX, run_with_faults), simulate(u64::MAX, run_with_faults));
}

#[test]
fn only_a_poison_task_fails_when_it_crashes_workers() {
    for (seed, roles) in [(0, CLUSTER), (1, EMBEDDED)] {
        simulate(seed, async |simulation| {
            users::submit_batch(simulation, "plain", 15, None).await;
            start(simulation, roles);
            for (agent, group) in [("plain", "killer"), ("plain", "panicker"), ("cursed", "cursed")] {
                users::submit_task(simulation, agent, format!("{group} 0")).await;
            }
            run_with_approvers(simulation, wait_until_quiescent(simulation)).await?;
            for (id, task) in &simulation.checker.lock().tasks {
                let status = task.get_status();
                ensure!(
                    (status.reason == Some(Reason::Crashed)) == invariants::is_poison_task(task),
                    "{id} is {status:?}"
                );
            }
            Ok(())
        });
    }
}

#[test]
fn tasks_of_a_dead_worker_resume_within_its_lease_and_two_seconds() {
    for seed in get_seeds(0..3) {
        simulate(seed, async |simulation| {
            users::submit_batch(simulation, "plain", 10, None).await;
            start(simulation, &[ProcessRole::Dispatcher, ProcessRole::Worker]);
            simulation.sleep_random(200..400).await;
            let workers =
                || simulation.list_live_processes().into_iter().filter(|process| process.role == ProcessRole::Worker);
            workers().for_each(|worker| worker.killed.cancel());
            let get_worker = |task: &Task| Some(task.get_claim().cloned()?.worker);
            let dead = simulation
                .checker
                .lock()
                .tasks
                .values()
                .find_map(|task| get_worker(task))
                .ok_or("no task was claimed".to_owned())?;
            start(simulation, &[ProcessRole::Worker]);

            sleep(CONFIG.worker.lease + Duration::from_secs(2)).await;
            for (id, task) in &simulation.checker.lock().tasks {
                let is_abandoned = task.get_state() == State::Queued && task.crash_count > 0;
                ensure!(get_worker(task).as_ref() != Some(&dead) && !is_abandoned, "{id} has not resumed");
            }
            Ok(())
        });
    }
}

#[test]
fn a_long_outage_of_the_model_fails_no_task_and_costs_few_requests() {
    let seconds = if std::env::var_os(SEEDS).is_some() { 3600 } else { 300 };
    simulate(0, async |simulation| {
        users::submit_batch(simulation, "plain", 40, None).await;
        simulation.model_outage.start_for(Duration::from_secs(seconds));
        start(simulation, EMBEDDED);
        sleep(Duration::from_secs(seconds - 1)).await;
        let status = users::get_status(simulation).await;
        let requests = simulation.billing.lock().request_count;
        println!("{requests} requests in {seconds} s");
        ensure!(status.counts[&State::Failed] == 0 && status.reasons[&Reason::Model] >= 39, "{status:?}");
        let probes = seconds as usize / 8;
        ensure!((probes..probes + 50).contains(&requests), "a probe every 8 s does not make {requests} requests");
        run_with_approvers(simulation, wait_until_quiescent(simulation)).await
    });
}

fn get_seeds(default_seeds: Range<u64>) -> Range<u64> {
    let Ok(range) = std::env::var(SEEDS) else { return default_seeds };
    let bounds = range.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    bounds.expect("TURNO_SIMULATION_SEEDS is a range, such as 0..1000")
}

fn simulate(seed: u64, scenario: impl AsyncFnOnce(&Arc<Simulation>) -> CheckResult) -> RunSummary {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let simulation = runtime.block_on(async {
        let simulation = Simulation::new(seed);
        // Otherwise the first process would draw it at random.
        let key = Write::Set { key: "blinding-key".into(), value: Some("key".into()) };
        simulation.store.apply_commit(Arc::new(Commit { guards: Vec::new(), writes: vec![key] })).await.unwrap();
        simulation.record_check_result(
            simulation.invariant_violated.run_until_cancelled(scenario(&simulation)).await.unwrap_or(Ok(())),
        );
        simulation
    });
    let summary = simulation.summary.lock().clone();
    if let Some(violation) = &summary.violation {
        let checker = simulation.checker.lock();
        let named =
            checker.event_logs.iter().filter(|(id, _)| violation.contains(id.to_string().split_once('_').unwrap().1));
        let event_logs: Vec<_> = named.map(|(id, event_log)| format!("{id}\n{}", event_log.join("\n"))).collect();
        panic!("seed {seed}, {violation}\n{}", event_logs.join("\n"));
    }
    summary
}

fn start(simulation: &Arc<Simulation>, roles: &[ProcessRole]) {
    for role in roles {
        tokio::spawn(process::supervise_process(simulation.clone(), *role));
    }
}

/// Two users decide reviews until `work` completes.
async fn run_with_approvers<T>(simulation: &Simulation, work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        done = work => done,
        _ = join(users::decide_reviews(simulation, "first"), users::decide_reviews(simulation, "second")) => unreachable!("approvers loop forever"),
    }
}

async fn run_with_faults(simulation: &Arc<Simulation>) -> CheckResult {
    let budget = Usd::try_from(0.1).unwrap();
    simulation.billing.lock().budgeted_cost = budget;
    let batches = [
        users::submit_batch(simulation, "plain", 12, None).await,
        users::submit_batch(simulation, "budgeted", 8, Some(budget)).await,
    ];
    simulation.set_faults_enabled(true);
    start(simulation, if simulation.sample_bool(0.25) { EMBEDDED } else { CLUSTER });

    let submit = async |(agent, group, count)| {
        for number in 0..count {
            simulation.sleep_random(0..40_000 / count).await;
            users::submit_task(simulation, agent, format!("{group} {number}")).await;
        }
    };
    let groups = [
        ("plain", "single", 12),
        ("frugal", "frugal", 8),
        ("orderly", "orderly", 6),
        ("plain", "panicker", 1),
        ("cursed", "cursed", 1),
        ("plain", "killer", simulation.sample_range(0..2)),
    ];
    let send_commands = async {
        while simulation.has_faults_enabled() {
            simulation.sleep_random(0..1000).await;
            users::send_random_command(simulation, &batches).await;
        }
    };
    run_with_approvers(simulation, async {
        tokio::join!(join_all(groups.map(submit)), send_commands, inject_outages(simulation));
        // A late commit may yet pause something.
        sleep(Duration::from_secs(3)).await;
        users::resume_all(simulation, &batches).await;
        wait_until_quiescent(simulation).await
    })
    .await
}

/// Injects faults at random times, in addition to those injected between steps.
async fn inject_outages(simulation: &Simulation) {
    let end = Instant::now() + Duration::from_secs(40);
    while Instant::now() < end {
        simulation.sleep_random(0..4000).await;
        let (Some(process), duration) =
            (simulation.sample_item(simulation.list_live_processes()), simulation.sample_duration(100..4000))
        else {
            continue;
        };
        match simulation.sample_range(0..9) {
            0 => process.killed.cancel(),
            1 | 2 => process.terminated.cancel(),
            3 => process.freeze.start_for(duration),
            4 => process.store_partition.start_for(duration),
            5 => simulation.store_outage.start_for(duration),
            6 => simulation.broker_outage.start_for(duration),
            7 => simulation.model_outage.start_for(duration),
            _ => simulation.tool_outage.start_for(duration),
        }
    }
    simulation.set_faults_enabled(false);
}

/// With no more faults, every task must reach a stable state.
async fn wait_until_quiescent(simulation: &Simulation) -> CheckResult {
    let deadline = Instant::now() + Duration::from_mins(3);
    let mut quiescent_seconds = 0;
    // Long enough for the feed to be read after its longest pause, and for heartbeats to be fresh.
    while quiescent_seconds < 12 {
        sleep(Duration::from_secs(1)).await;
        quiescent_seconds += 1;
        if let Some(task) = simulation.checker.lock().find_unsettled_task() {
            ensure!(Instant::now() < deadline, "{} is stuck: {:?}, {:?}", task.id, task.get_status(), task.get_wait());
            quiescent_seconds = 0;
        }
    }
    let workers = users::get_status(simulation).await.workers;
    ensure!(workers.iter().all(|worker| worker.busy == 0), "no task runs, and slots are taken: {workers:?}");
    invariants::check_final_state(simulation).await
}
