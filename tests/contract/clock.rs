//! Jumps of the wall clock, made with libfaketime in the process that has the store's clock.

use crate::support::backends::{BackendKind, get_amqp_url, on_both_backends};
use crate::support::mock_api::{reply_with_call, reply_with_text};
use crate::support::servers::{ServiceProcess, install_program};
use crate::support::{APPROVER, Harness, SUBMITTER, wait_until, wait_until_with_timeout};
use serde_json::json;
use std::time::Duration;
use tempfile::TempDir;
use turno_types::api::{Outcome, Verdict};
use turno_types::id::TaskId;

on_both_backends!(a_short_jump_changes_nothing, a_lasting_correction_applies, downtime_applies_immediately);

const CONFIG: &str = r#"
    agents.support.tools = ["pay", "refund"]
    tools.refund = { input_schema = '{ "type": "object" }', approval.expires = "72h", http = { url = "{tools}/refund" } }

    [tools.pay]
    input_schema = '{ "type": "object" }'
    approval = "never"
    rate_limit = [{ total = 100, of = "input.amount", per = "24h", over = "deny" }]
    http = { url = "{tools}/pay" }
"#;
const JUMP_DURATION: Duration = Duration::from_secs(3);

struct Scenario {
    harness: Harness,
    /// It waits for an approval.
    waiting_task: TaskId,
    _redis: Option<ServiceProcess>,
    clock_directory: TempDir,
}

impl Scenario {
    /// Has used 60 of the daily 100.
    async fn start(backend: BackendKind) -> Self {
        let clock_directory = TempDir::new().unwrap();
        let offset_path = clock_directory.path().join("offset");
        std::fs::write(&offset_path, "+0").unwrap();
        let architecture = std::env::consts::ARCH;
        let library = install_program("libfaketime")
            .join(format!("../root/usr/lib/{architecture}-linux-gnu/faketime/libfaketimeMT.so.1"));
        let environment = [
            ("LD_PRELOAD", library.to_str().unwrap()),
            ("FAKETIME_TIMESTAMP_FILE", offset_path.to_str().unwrap()),
            ("FAKETIME_NO_CACHE", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ("FAKETIME_FORCE_MONOTONIC_FIX", "0"),
        ];
        let redis =
            (backend == BackendKind::Cluster).then(|| ServiceProcess::start_redis_with_environment(&environment));
        let builder = Harness::builder(backend, CONFIG).worker_count(1);
        let builder = match &redis {
            Some(redis) => builder.urls(&redis.url, &get_amqp_url()),
            None => environment.into_iter().fold(builder, |builder, (name, value)| builder.env(name, value)),
        };
        let harness = builder
            .start_processes(|request| match request.get_turn_index() {
                0 => reply_with_call(&request.get_prompt(), json!({ "amount": 60 })),
                _ => reply_with_text("Done."),
            })
            .await;
        let waiting_task = harness.create_client(SUBMITTER).submit_task("refund").await.id;
        harness.create_client(APPROVER).wait_for_review(waiting_task).await;
        let scenario = Self { harness, waiting_task, _redis: redis, clock_directory };
        assert_eq!(scenario.try_payment().await, Outcome::Ok);
        scenario
    }

    fn set_clock_offset(&self, offset: &str) {
        let temporary_path = self.clock_directory.path().join("draft");
        std::fs::write(&temporary_path, offset).unwrap();
        std::fs::rename(temporary_path, self.clock_directory.path().join("offset")).unwrap();
    }

    async fn try_payment(&self) -> Outcome {
        let client = self.harness.create_client(SUBMITTER);
        client.wait_for_task_end(client.submit_task("pay").await.id).await.calls[0].outcome
    }

    async fn is_approval_expired(&self) -> bool {
        self.harness.create_client(SUBMITTER).get_task(self.waiting_task).await.calls[0].outcome == Outcome::Expired
    }
}

async fn a_short_jump_changes_nothing(backend: BackendKind) {
    let scenario = Scenario::start(backend).await;
    let harness = &scenario.harness;
    scenario.set_clock_offset("+73h");
    tokio::time::sleep(JUMP_DURATION).await;
    if backend == BackendKind::Cluster {
        // A process that starts during the jump takes the time of the others.
        harness.list_workers()[0].restart().await;
    }
    assert_eq!(scenario.try_payment().await, Outcome::Denied);

    // An approval that is requested while the clock is behind must not expire when it returns.
    scenario.set_clock_offset("-73h");
    tokio::time::sleep(JUMP_DURATION).await;
    let later_task = harness.create_client(SUBMITTER).submit_task("refund").await.id;
    harness.create_client(APPROVER).wait_for_review(later_task).await;
    scenario.set_clock_offset("+0");
    tokio::time::sleep(JUMP_DURATION).await;

    assert_eq!(scenario.try_payment().await, Outcome::Denied);
    let approvals = harness.create_client(APPROVER).list_reviews().await;
    assert_eq!(approvals.len(), 2);
    for approval in approvals {
        harness.create_client(APPROVER).decide_review(approval.id, Verdict::Approve).await;
    }
    harness.tools.wait_for_calls("refund", 2).await;
}

async fn a_lasting_correction_applies(backend: BackendKind) {
    let scenario = Scenario::start(backend).await;
    scenario.set_clock_offset("+73h");
    wait_until_with_timeout(Duration::from_mins(3), "the approval to expire", async || {
        scenario.is_approval_expired().await
    })
    .await;
    assert_eq!(scenario.try_payment().await, Outcome::Ok);
    assert_eq!(scenario.try_payment().await, Outcome::Denied);
}

async fn downtime_applies_immediately(backend: BackendKind) {
    let scenario = Scenario::start(backend).await;
    scenario.harness.kill_all();
    scenario.set_clock_offset("+73h");
    scenario.harness.start_all().await;
    assert_eq!(scenario.try_payment().await, Outcome::Ok);
    wait_until("the approval to expire", async || scenario.is_approval_expired().await).await;
}
