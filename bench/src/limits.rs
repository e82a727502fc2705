//! Rate limits, as the tool's own server sees them.

use crate::deployment::{Deployment, DeploymentOptions};
use crate::mock_server::TaskScript;
use crate::process::wait_until;
use crate::throughput::{compare_with_baseline, run_support_batch};
use crate::{Bench, Result, print_row};
use serde_json::json;
use std::time::{Duration, Instant};

const MINUTE: Duration = Duration::from_mins(1);

pub async fn measure_unthrottled_tasks(bench: &Bench) -> Result<()> {
    let policy = "approval = 'never'\nrate_limit = [{ calls = 1, per = '1h' }]";
    let keyed = "rate_limit = [{ calls = 1, per = '1h', by = 'input.size == 1 ? -1 : input.job' }]";
    let options = DeploymentOptions {
        http_tools: vec![("scarce", policy.into())],
        email_policy: keyed.into(),
        ..DeploymentOptions::default()
    };
    let baseline = Deployment::start_deployment(bench, options.clone()).await?;
    let deployment = Deployment::start_deployment(bench, options).await?;
    let waiting = bench.scale_count(10_000);
    for tool in ["scarce", "send_email"] {
        deployment
            .submit_batch(&TaskScript { result_bytes: 1, ..TaskScript::from_calls(&[tool]) }, waiting + 1, json!({}))
            .await?;
    }
    deployment.wait_for_count("/reasons/rate_limit", 2 * waiting).await?;
    deployment.wait_for_count("/counts/completed", 2).await?;
    let workload =
        format!("The support task beside {waiting} that wait for another tool, and {waiting} for another key");
    print_row(
        workload,
        compare_with_baseline(&baseline, async || run_support_batch(&deployment, json!({})).await).await?,
    );
    Ok(())
}

/// Takes a little over two minutes at any scale, since the limit is one of calls a minute.
pub async fn measure_rate_limit(bench: &Bench) -> Result<()> {
    let count = bench.scale_count(15_000);
    let allowance = bench.scale_count(5000);
    let waiting = count - allowance;
    let policy = format!("approval = 'never'\nrate_limit = [{{ calls = {allowance}, per = '1m' }}]");
    let options = DeploymentOptions {
        http_tools: vec![("watched", policy)],
        extra_worker_count: 2,
        ..DeploymentOptions::default()
    };
    let mut deployment = Deployment::start_deployment(bench, options).await?;
    let batch = deployment.submit_batch(&TaskScript::from_calls(&["watched"]), count, json!({})).await?;
    deployment.wait_for_count("/reasons/rate_limit", waiting).await?;
    deployment.wait_for_count("/counts/running", 0).await?;
    deployment.restart_store().await?;
    deployment.restart_nodes().await?;
    wait_until("the calls", async || Ok(deployment.mock_server.arrivals.lock().len() >= count)).await?;
    let mut arrivals = deployment.mock_server.arrivals.lock().clone();
    arrivals.sort_by_key(|(_, time)| *time);
    let times: Vec<Instant> = arrivals.iter().map(|(_, time)| *time).collect();
    let in_window = |(first, time): (usize, &Instant)| times.partition_point(|later| *later < *time + MINUTE) - first;
    let maximum = times.iter().enumerate().map(in_window).max().unwrap_or_default();
    print_row(
        "The most calls in any minute, across a restart of the store and the workers",
        format!("{maximum} of {allowance}"),
    );
    let cycles = times.iter().zip(&times[allowance..]).map(|(earlier, later)| (*later - *earlier).as_secs_f64());
    print_row(
        "Use of the allowance under a backlog",
        format!("{:.1}%", 100.0 * 60.0 * waiting as f64 / cycles.sum::<f64>()),
    );

    // The tasks that are admitted together reach the tool in any order, so order is judged by the minute.
    let mut job_numbers: Vec<_> = arrivals[allowance..].iter().map(|(job, _)| *job).collect();
    let served = job_numbers.clone();
    job_numbers.sort_unstable();
    let max_displacement =
        served.iter().zip(&job_numbers).map(|(job, due)| job.abs_diff(*due)).max().unwrap_or_default();
    let mut wake_ups = 0;
    for row in (1..=count).step_by(count.div_ceil(200)) {
        let task = format!("{}_{row}", batch.replace("batch", "task"));
        let events = deployment
            .http
            .get(format!("{}/v1/tasks/{task}/events", deployment.url))
            .bearer_auth(crate::deployment::TOKEN);
        wake_ups =
            wake_ups.max(events.send().await?.text().await?.matches(r#""kind":"claimed""#).count().saturating_sub(1));
    }
    print_row(
        format!("{waiting} tasks in one wait queue"),
        format!("at most {max_displacement} positions out of order, and {wake_ups} wake-up each"),
    );
    Ok(())
}
