//! The fault run: batches of tasks, one random fault for each, and invariants checked against the tools' requests.
//!
//! `TURNO_FAULT_TASKS` and `TURNO_FAULTS` set the task and fault counts. `tests/faults/full` runs it at full size.

use super::services::run_redis_command;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_call, reply_with_error, reply_with_text};
use crate::support::servers::ServiceProcess;
use crate::support::{ADMIN, Harness, RecordedCall, TestClient, respond_with, wait_until, wait_until_with_timeout};
use futures_util::future::join_all;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::time::sleep;
use turno_types::api::{Approval, Batch, Outcome, Page, ReviewKind, State};
use turno_types::id::ReviewId;

on_both_backends!(nothing_is_lost_or_repeated);

const CONFIG: &str = r#"
    worker.lease = "1s"
    agents.support.tools = ["find", "mail", "refund"]

    [tools.find]
    description = "Find a ticket."
    input_schema = '{ "type": "object" }'
    effect = "read"
    http = { url = "{tools}/find" }

    [tools.mail]
    description = "Send an email."
    input_schema = '{ "type": "object" }'
    approval = "never"
    timeout = "3s"
    rate_limit = [{ calls = {limit}, per = "1s" }]
    http = { url = "{tools}/mail", headers = { X-Process = "${TURNO_CONFIG}" } }

    [tools.refund]
    description = "Refund an order."
    input_schema = '{ "type": "object" }'
    timeout = "3s"
    http = { url = "{tools}/refund", headers = { X-Process = "${TURNO_CONFIG}" } }
"#;

/// How long the tool server delays its response to a write.
const WRITE_DURATION: Duration = Duration::from_millis(100);

/// Model script. A prompt is a ticket number. One ticket in five needs a refund, and one refund in five is rejected.
fn find_then_write(request: &RecordedRequest) -> MockReply {
    let ticket: usize = request.get_prompt().parse().unwrap();
    match request.get_turn_index() {
        0 => reply_with_call("find", json!({ "ticket": ticket })),
        1 => reply_with_call(if ticket.is_multiple_of(5) { "refund" } else { "mail" }, json!({ "ticket": ticket })),
        _ => reply_with_text("Done."),
    }
}

fn is_rejected(ticket: usize) -> bool {
    ticket.is_multiple_of(25)
}

fn parse_ticket(input: &str) -> usize {
    serde_json::from_str::<Value>(input).unwrap()["ticket"].as_u64().unwrap() as usize
}

#[derive(Default)]
struct Observations {
    /// How many writes reached a tool, by ticket.
    writes: BTreeMap<usize, usize>,
    approved: BTreeSet<usize>,
    unapproved_count: usize,
    /// For each in-doubt write, whether it had reached its tool.
    in_doubt_writes: BTreeMap<ReviewId, bool>,
    /// The time and the worker's configuration path, for each kill or freeze.
    worker_crashes: Vec<(Instant, String)>,
    fault_counts: BTreeMap<&'static str, usize>,
}

struct FaultRun {
    harness: Harness,
    observations: Arc<Mutex<Observations>>,
}

async fn nothing_is_lost_or_repeated(backend: BackendKind) {
    let read_count = |name, default_count| {
        std::env::var(name)
            .map_or(default_count, |text| text.parse().expect("TURNO_FAULT_TASKS and TURNO_FAULTS must be integers"))
    };
    let task_count: usize = read_count("TURNO_FAULT_TASKS", 240);
    let fault_count: usize = read_count("TURNO_FAULTS", 6);
    let limit = task_count.div_ceil(fault_count);
    let mut servers = (backend == BackendKind::Cluster)
        .then(|| (ServiceProcess::start_redis(&[]), ServiceProcess::start_rabbitmq(&[])));
    let mut builder = Harness::builder(backend, &CONFIG.replace("{limit}", &limit.to_string())).dispatcher_count(2);
    if let Some((redis, broker)) = &servers {
        builder = builder.urls(&redis.url, &broker.url);
    }
    let run = FaultRun { harness: builder.start_processes(find_then_write).await, observations: Arc::default() };
    let started_at = Instant::now();
    for tool in ["mail", "refund"] {
        let observations = run.observations.clone();
        run.harness.tools.set_script(tool, move |write| {
            let ticket = parse_ticket(&write.body);
            let observations = &mut *observations.lock();
            *observations.writes.entry(ticket).or_default() += 1;
            observations.unapproved_count +=
                usize::from(write.tool == "refund" && !observations.approved.contains(&ticket));
            respond_with("done").delay(WRITE_DURATION)
        });
    }

    let run_batches = async {
        let mut batches = Vec::new();
        for batch_index in 0..fault_count {
            let tickets = batch_index * task_count / fault_count..(batch_index + 1) * task_count / fault_count;
            batches.push(tokio::join!(run.submit_tickets(tickets), run.inject_fault(limit, servers.as_mut())).0);
        }
        let api = run.harness.create_client(ADMIN);
        let mut poison_count = 0;
        for batch in &batches {
            wait_until_with_timeout(Duration::from_mins(5), "a batch to complete", async || {
                let batch = api.get_batch(batch.id).await;
                // After 5 consecutive worker crashes a task fails as a poison task, so it needs a retry.
                if batch.counts[&State::Failed] > 0 {
                    poison_count += batch.counts[&State::Failed];
                    api.post(&format!("/v1/batches/{}/retry", batch.id), json!({})).await.assert_success();
                }
                if batch.counts[&State::Completed] == batch.total { Ok(()) } else { Err(batch) }
            })
            .await;
        }
        (batches, poison_count)
    };
    let (batches, poison_count) = tokio::select! {
        result = run_batches => result,
        () = run.decide_reviews() => unreachable!("`decide_reviews` never returns"),
    };
    println!(
        "\n{backend:?}: {task_count} tasks and {fault_count} faults in {:.0?}, {poison_count} poison tasks retried",
        started_at.elapsed()
    );
    run.assert_invariants(&batches, task_count, limit).await;
}

impl FaultRun {
    fn create_random_client(&self) -> TestClient {
        self.harness.list_dispatchers().choose(&mut rand::rng()).unwrap().create_client(ADMIN)
    }

    /// Submits `tickets` until a dispatcher acknowledges them. Resending identical rows creates only one batch.
    async fn submit_tickets(&self, tickets: std::ops::Range<usize>) -> Batch {
        let rows: Vec<_> = tickets.map(|ticket| json!({ "prompt": ticket.to_string() })).collect();
        wait_until("a batch to be accepted", async || {
            let request =
                self.create_random_client().build_request(Method::POST, "/v1/batches").json(&json!({ "tasks": rows }));
            TestClient::send_request(request)
                .await
                .ok()
                .filter(|response| response.status < 500)
                .map(|response| response.assert_success().parse_json())
        })
        .await
    }

    /// Simulates an approver, who decides approvals by ticket number and in-doubt writes by the recorded writes.
    async fn decide_reviews(&self) {
        loop {
            sleep(Duration::from_millis(200)).await;
            let api = self.create_random_client();
            let page = api.try_get("/v1/approvals?limit=200").await.ok().filter(|response| response.status == 200);
            let reviews = page.map_or_else(Vec::new, |page| page.parse_json::<Page<Approval>>().items);
            let decisions = reviews.iter().filter_map(|review| {
                let path = format!("/v1/approvals/{}/decision", review.id);
                let verdict = self.choose_verdict(review)?;
                Some(TestClient::send_request(
                    api.build_request(Method::POST, &path).json(&json!({ "verdict": verdict })),
                ))
            });
            join_all(decisions).await;
        }
    }

    fn choose_verdict(&self, review: &Approval) -> Option<&'static str> {
        let ticket = parse_ticket(review.input.as_str());
        let mut observations = self.observations.lock();
        match review.kind {
            ReviewKind::Approval if is_rejected(ticket) => Some("reject"),
            ReviewKind::Approval => {
                observations.approved.insert(ticket);
                Some("approve")
            }
            ReviewKind::Doubt => {
                let has_arrived = observations.writes.contains_key(&ticket);
                observations.in_doubt_writes.insert(review.id, has_arrived);
                if has_arrived {
                    Some("done")
                } else {
                    (review.settles_at? < jiff::Timestamp::now()).then_some("retry")
                }
            }
        }
    }

    /// Injects one random fault, and recovers from it.
    async fn inject_fault(&self, batch_size: usize, servers: Option<&mut (ServiceProcess, ServiceProcess)>) {
        let harness = &self.harness;
        let sleep_randomly = |millis: std::ops::Range<u64>| sleep(Duration::from_millis(rand::random_range(millis)));
        // 70% of faults are injected while writes are in flight, which is when one could be lost or repeated.
        if rand::random_bool(0.7) {
            let count_writes = || self.observations.lock().writes.len();
            let target_count = count_writes() + rand::random_range(0..=batch_size / 2);
            wait_until_with_timeout(Duration::from_mins(5), "a batch's writes", async || {
                count_writes() >= target_count
            })
            .await;
        } else {
            sleep_randomly(0..1000).await;
        }
        let [worker, dispatcher] = [harness.list_workers(), harness.list_dispatchers()]
            .map(|processes| *processes.choose(&mut rand::rng()).unwrap());
        let record_crash =
            || self.observations.lock().worker_crashes.push((Instant::now(), worker.config_path.display().to_string()));
        let fault = match (rand::random_range(0..if servers.is_some() { 50 } else { 26 }), servers) {
            (0..14, _) => {
                record_crash();
                worker.restart().await;
                "worker killed"
            }
            (14..19, _) => {
                worker.send_sigterm();
                worker.wait_for_exit().await;
                worker.restart().await;
                "worker stopped"
            }
            (19..24, servers) => {
                // When embedded, the dispatcher is frozen too, so no lease expires.
                servers.inspect(|_| record_crash());
                worker.send_sigstop();
                sleep_randomly(1000..2500).await;
                worker.send_sigcont();
                "worker frozen"
            }
            (24..26, _) | (_, None) => {
                harness.model.set_script(|_| reply_with_error(529, "overloaded_error", "Overloaded"));
                sleep_randomly(200..1000).await;
                harness.model.set_script(find_then_write);
                "model overloaded"
            }
            (26..33, _) => {
                dispatcher.restart().await;
                "dispatcher killed"
            }
            (33..36, _) => {
                dispatcher.send_sigstop();
                sleep_randomly(500..2000).await;
                dispatcher.send_sigcont();
                "dispatcher frozen"
            }
            (36..41, Some((redis, _))) => {
                redis.restart();
                "Redis killed"
            }
            (41..44, Some((redis, _))) => {
                redis.send_signal(Signal::STOP);
                sleep_randomly(500..6000).await;
                redis.send_signal(Signal::CONT);
                "Redis stalled"
            }
            (44..46, Some((redis, _))) => {
                run_redis_command(&redis.url, "CONFIG SET maxmemory 1");
                sleep_randomly(200..1000).await;
                run_redis_command(&redis.url, "CONFIG SET maxmemory 0");
                "Redis full"
            }
            (46..48, Some((_, broker))) => {
                broker.run_rabbitmqctl(&["close_all_connections", "a fault"]);
                "RabbitMQ connections closed"
            }
            (_, Some((_, broker))) => {
                broker.restart();
                "RabbitMQ killed"
            }
        };
        *self.observations.lock().fault_counts.entry(fault).or_default() += 1;
        // Restarts any process that failed to start while Redis or RabbitMQ was unavailable.
        harness.start_all().await;
    }

    async fn assert_invariants(&self, batches: &[Batch], task_count: usize, limit: usize) {
        let mut outcomes = BTreeMap::new();
        for batch in batches {
            for task in self.harness.create_client(ADMIN).get_batch_results(batch.id).await {
                outcomes.insert(task.prompt.parse::<usize>().unwrap(), (task.state, task.calls[1].outcome));
            }
        }
        let observations = self.observations.lock();
        let calls = self.harness.tools.list_all_calls();
        let is_lost = |ticket: &usize| match is_rejected(*ticket) {
            true => outcomes.get(ticket) != Some(&(State::Completed, Outcome::Rejected)),
            false => {
                outcomes.get(ticket) != Some(&(State::Completed, Outcome::Ok))
                    || !observations.writes.contains_key(ticket)
            }
        };
        let mail_times: Vec<_> = calls.iter().filter(|call| call.tool == "mail").map(|mail| mail.received_at).collect();
        let is_excess = |window: &&[Instant]| window[limit] - window[0] < Duration::from_secs(1);
        let was_in_flight = |write: &&RecordedCall| {
            let was_interrupted = |(time, worker): &(Instant, String)| {
                write.get_header("x-process") == Some(worker)
                    && (write.received_at..write.received_at + WRITE_DURATION).contains(time)
            };
            observations.worker_crashes.iter().any(was_interrupted)
        };
        let violations = [
            ("tasks lost", (0..task_count).filter(is_lost).count()),
            ("writes repeated", observations.writes.values().map(|count| count - 1).sum()),
            ("writes unapproved", observations.unapproved_count),
            ("limits exceeded", mail_times.windows(limit + 1).filter(is_excess).count()),
        ];
        let statistics = [
            ("writes in doubt", observations.in_doubt_writes.len()),
            (
                "  of which had reached their tool",
                observations.in_doubt_writes.values().filter(|has_arrived| **has_arrived).count(),
            ),
            ("writes at a tool as their worker was killed or frozen", calls.iter().filter(was_in_flight).count()),
        ];
        println!("{:?}", observations.fault_counts);
        for last in mail_times.windows(limit + 1).filter(is_excess).map(|window| window[limit]) {
            let since_crash =
                observations.worker_crashes.iter().rfind(|(time, _)| *time < last).map(|(time, _)| last - *time);
            println!("a window was over its limit {since_crash:.1?} after a worker was killed or frozen");
        }
        violations.iter().chain(&statistics).for_each(|(label, count)| println!("{count:>6} {label}"));
        assert!(violations.iter().all(|(_, count)| *count == 0), "{violations:?}");
    }
}
