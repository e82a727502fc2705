//! The resource use of idle processes and waiting tasks, and the latency of decisions.

use crate::deployment::{Deployment, DeploymentOptions};
use crate::mock_server::TaskScript;
use crate::process::wait_until;
use crate::{Bench, Result, compute_median, print_row};
use lapin::options::BasicPublishOptions;
use lapin::{BasicProperties, Connection, ConnectionProperties};
use serde_json::json;
use std::time::{Duration, Instant};
use tokio::time::sleep;

const SAMPLE_COUNT: usize = 21;

pub async fn measure_idle(bench: &Bench) -> Result<()> {
    let mut deployment = Deployment::start_deployment(bench, DeploymentOptions::default()).await?;
    deployment.run_batch(&TaskScript::new_support_task(), 100).await?;
    sleep(Duration::from_secs(2)).await;
    let own_cpu = || deployment.nodes.iter().map(|node| node.read_cpu_seconds()).sum::<f64>();
    let before = own_cpu();
    sleep(Duration::from_secs(10)).await;
    print_row("Turno's processes, idle", format!("{:.1}% of a core", (own_cpu() - before) * 10.0));

    print_row("`turno status`", format!("{:.0} ms", measure_status_ms(&deployment).await?));
    if bench.broker.is_none() {
        deployment.nodes.clear();
        print_row("`turno status` with no server", format!("{:.0} ms", measure_status_ms(&deployment).await?));
    }
    Ok(())
}

async fn measure_status_ms(deployment: &Deployment<'_>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..SAMPLE_COUNT {
        times.push(deployment.run_cli(&["status"]).await?.0 * 1e3);
    }
    Ok(compute_median(times))
}

pub fn build_approval_options() -> DeploymentOptions {
    DeploymentOptions {
        http_tools: vec![("watched_refund", "approval = 'always'".into())],
        ..DeploymentOptions::default()
    }
}

pub async fn submit_approval_tasks(deployment: &Deployment<'_>, count: usize) -> Result<()> {
    deployment.submit_batch(&TaskScript::from_calls(&["watched_refund"]), count, json!({})).await?;
    deployment.wait_for_count("/requests/approval", count).await
}

pub async fn measure_approvals(bench: &Bench) -> Result<()> {
    let deployment = Deployment::start_deployment(bench, build_approval_options()).await?;
    let count = bench.scale_count(100_000).max(100);
    let worker_mb = || deployment.nodes.last().map_or(0.0, |worker| worker.read_memory_mb("VmRSS"));
    deployment.run_batch(&TaskScript::new_support_task(), 1000).await?;
    sleep(Duration::from_secs(3)).await;
    let idle = worker_mb();
    submit_approval_tasks(&deployment, count).await?;
    sleep(Duration::from_secs(3)).await;
    print_row(
        format!("A worker's memory with {count} tasks awaiting approval"),
        format!("{:.0} MB; idle, {idle:.0} MB", worker_mb()),
    );

    let decide_over_http = async |id: &str| {
        deployment.post_json(&format!("/v1/approvals/{id}/decision"), json!({"verdict": "approve"})).await.map(drop)
    };
    print_row(
        "From a decision over HTTP to its call",
        format!("{:.1} ms", measure_decision_ms(&deployment, decide_over_http).await?),
    );
    if let Some(url) = bench.get_amqp_url() {
        let connection = Connection::connect(&url, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        let queue = format!("{}.decisions", deployment.namespace);
        let decide_over_amqp = async |id: &str| {
            let body = json!({"id": id, "verdict": "approve"}).to_string();
            let from = BasicProperties::default().with_user_id("guest".into());
            channel
                .basic_publish("".into(), queue.as_str().into(), BasicPublishOptions::default(), body.as_bytes(), from)
                .await?;
            Ok(())
        };
        print_row(
            "From a decision over AMQP to its call",
            format!("{:.1} ms", measure_decision_ms(&deployment, decide_over_amqp).await?),
        );
    }

    let left = count - deployment.mock_server.arrivals.lock().len();
    let started_at = Instant::now();
    let mut decision_time = Duration::ZERO;
    let decide_all = async {
        let mut after = String::new();
        loop {
            let page = deployment.get_json(&format!("/v1/approvals?limit=1000{after}")).await?;
            let ids: Vec<_> = page["items"].as_array().into_iter().flatten().map(|item| &item["id"]).collect();
            deployment.post_json("/v1/approvals/decisions", json!({"ids": ids, "verdict": "approve"})).await?;
            decision_time = started_at.elapsed();
            let Some(next) = page["next"].as_str() else { return Ok(()) };
            after = format!("&after={next}");
        }
    };
    let run = deployment.measure_tasks(left, decide_all).await?;
    print_row(
        "Listing and approving all of them",
        format!("{:.1} s; all done in {:.1} s", decision_time.as_secs_f64(), run.seconds),
    );
    Ok(())
}

async fn measure_decision_ms(deployment: &Deployment<'_>, decide: impl AsyncFn(&str) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for item in deployment.get_json(&format!("/v1/approvals?limit={SAMPLE_COUNT}")).await?["items"]
        .as_array()
        .into_iter()
        .flatten()
    {
        let before = deployment.mock_server.arrivals.lock().len();
        let started_at = Instant::now();
        decide(item["id"].as_str().unwrap_or_default()).await?;
        wait_until("the call", async || Ok(deployment.mock_server.arrivals.lock().len() > before)).await?;
        times.push((deployment.mock_server.arrivals.lock()[before].1 - started_at).as_secs_f64() * 1e3);
        sleep(Duration::from_millis(50)).await;
    }
    Ok(compute_median(times))
}
