//! Task throughput, and the bytes stored for each task.

use crate::deployment::{Deployment, DeploymentOptions, Measurement};
use crate::mock_server::TaskScript;
use crate::process::{build_service_command, capture_stdout, wait_until};
use crate::{Bench, Result, print_row};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const TASK_COUNT: usize = 10_000;
const ROUND_COUNT: usize = 7;

/// The support task as one batch.
pub async fn run_support_batch(deployment: &Deployment<'_>, options: Value) -> Result<Measurement> {
    let count = deployment.bench.scale_count(TASK_COUNT);
    deployment
        .measure_tasks(count, async {
            deployment.submit_batch(&TaskScript::new_support_task(), count, options).await.map(drop)
        })
        .await
}

/// Alternates `workload` with the support task on `baseline`, after a warm-up, so that noise affects both equally.
pub async fn compare_with_baseline(
    baseline: &Deployment<'_>,
    workload: impl AsyncFn() -> Result<Measurement>,
) -> Result<String> {
    let mut rounds = Vec::new();
    for _ in 0..=ROUND_COUNT {
        rounds.push((run_support_batch(baseline, json!({})).await?, workload().await?));
    }
    let mut percentages: Vec<_> = rounds[1..]
        .iter()
        .map(|(baseline_run, run)| 100.0 * run.tasks_per_second / baseline_run.tasks_per_second)
        .collect();
    percentages.sort_by(f64::total_cmp);
    rounds[1..].sort_by(|(_, a), (_, b)| a.seconds.total_cmp(&b.seconds));
    let run = &rounds[1 + ROUND_COUNT / 2].1;
    let [minimum, percentage, maximum] = [0, ROUND_COUNT / 2, ROUND_COUNT - 1].map(|index| percentages[index]);
    Ok(format!("{run}; {percentage:.0}% of the plain rate ({minimum:.0} to {maximum:.0})"))
}

pub async fn measure_throughput(bench: &Bench) -> Result<()> {
    let baseline = Deployment::start_deployment(bench, DeploymentOptions::default()).await?;
    let count = bench.scale_count(TASK_COUNT);
    let before = read_settled_bytes(&baseline).await?;
    print_row(
        "The support task, as a batch",
        compare_with_baseline(&baseline, async || run_support_batch(&baseline, json!({})).await).await?,
    );
    let stored = (read_settled_bytes(&baseline).await? - before) / (2 * (ROUND_COUNT + 1) * count) as f64;
    print_row("Stored for each", format!("{:.1} KB", stored / 1e3));

    let submit_individually = async || {
        let prompts =
            stream::iter(baseline.generate_prompts(&TaskScript::new_support_task(), count).collect::<Vec<_>>());
        let each = prompts.map(Ok).try_for_each_concurrent(64, |prompt| {
            let sent = baseline.post_json("/v1/tasks", json!({"prompt": prompt}));
            async { sent.await.map(drop) }
        });
        baseline.measure_tasks(count, each).await
    };
    print_row("One request each, from 64 clients", compare_with_baseline(&baseline, submit_individually).await?);

    let email = "allow = 'results.search_user.exists(user, user.email == input.email)'\n\
                 rate_limit = [{ calls = 10, per = '1m', by = 'input.email' }]";
    let deployment = Deployment::start_deployment(
        bench,
        DeploymentOptions { email_policy: email.into(), exports_traces: true, ..DeploymentOptions::default() },
    )
    .await?;
    let guarded = async || run_traced_batch(&deployment, json!({"budget": 1_000_000})).await;
    print_row(
        "With a rule, a keyed limit, a budget and trace export",
        compare_with_baseline(&baseline, guarded).await?,
    );
    Ok(())
}

/// Waits for the export too, so that it cannot fall into the next run's time.
async fn run_traced_batch(deployment: &Deployment<'_>, options: Value) -> Result<Measurement> {
    let run = run_support_batch(deployment, options).await?;
    wait_for_export(deployment).await.map(|()| run)
}

async fn wait_for_export(Deployment { mock_server, .. }: &Deployment<'_>) -> Result<()> {
    wait_until("the traces", async || {
        Ok(mock_server.trace_count.load(Relaxed) >= mock_server.answer_count.load(Relaxed))
    })
    .await
}

/// Waits until the change feed has been consumed and trimmed.
async fn read_settled_bytes(deployment: &Deployment<'_>) -> Result<f64> {
    tokio::time::sleep(Duration::from_secs(4)).await;
    deployment.read_stored_bytes()
}

pub async fn measure_trace_export(bench: &Bench) -> Result<()> {
    let baseline = Deployment::start_deployment(bench, DeploymentOptions::default()).await?;
    let deployment =
        Deployment::start_deployment(bench, DeploymentOptions { exports_traces: true, ..DeploymentOptions::default() })
            .await?;
    print_row(
        "With trace export",
        compare_with_baseline(&baseline, async || run_traced_batch(&deployment, json!({})).await).await?,
    );

    let mock_server = deployment.mock_server;
    mock_server.is_collector_down.store(true, Relaxed);
    print_row(
        "With the collector down",
        compare_with_baseline(&baseline, async || run_support_batch(&deployment, json!({})).await).await?,
    );
    let count = bench.scale_count(100_000);
    deployment
        .run_batch(
            &TaskScript::new_support_task(),
            count.saturating_sub((ROUND_COUNT + 1) * bench.scale_count(TASK_COUNT)).max(1),
        )
        .await?;
    let started_at = Instant::now();
    let mut peak = 0.0_f64;
    mock_server.is_collector_down.store(false, Relaxed);
    let watch = async {
        loop {
            peak = peak.max(deployment.nodes[0].read_memory_mb("VmRSS"));
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::select! { done = wait_for_export(&deployment) => done?, () = watch => {} }
    print_row(
        format!("The traces of {count} tasks, once it is back"),
        format!("{:.1} s, in {peak:.0} MB", started_at.elapsed().as_secs_f64()),
    );
    Ok(())
}

pub async fn measure_conversation_sizes(bench: &Bench) -> Result<()> {
    for (turns, result_bytes, count) in [(5, 1000, 3000), (50, 1000, 300), (5, 1_000_000, 40), (50, 1_000_000, 1)] {
        let deployment = Deployment::start_deployment(bench, DeploymentOptions::default()).await?;
        let count = bench.scale_count(count);
        deployment.run_batch(&TaskScript::new_support_task(), 10).await?;
        let before = deployment.read_stored_bytes()?;
        let sent = deployment.mock_server.model_bytes.load(Relaxed);
        let run = deployment
            .run_batch(&TaskScript { result_bytes, ..TaskScript::from_calls(&vec!["get_orders"; turns - 1]) }, count)
            .await?;
        let sent = (deployment.mock_server.model_bytes.load(Relaxed) - sent) as f64 / 1e6;
        let stored = (read_settled_bytes(&deployment).await? - before) / (count * (turns - 1)) as f64 / 1e3;
        let result = format!(
            "{stored:.1} KB stored for each call; {:.1} ms for each MB sent to the model",
            run.seconds * 1e3 / sent
        );
        print_row(format!("{turns} turns with results of {} KB", result_bytes / 1000), result);
    }
    Ok(())
}

pub async fn measure_tool_kinds(bench: &Bench) -> Result<()> {
    let described = "description = 'Echoes.'\ninput_schema = '{\"type\":\"object\"}'\neffect = 'read'";
    let others = [
        ("sql", format!("{described}\nsql = {{ url = 'sqlite:empty.db', query = 'SELECT :text AS text' }}")),
        ("command", format!("{described}\ncommand = ['cat']")),
        ("mcp", "effect = 'read'\nmcp = { server = 'everything', tool = 'echo' }".into()),
        ("email", "approval = 'never'\nemail = { from = 'shop@example.com', outbox = 'outbox' }".into()),
        ("note", "approval = 'never'\nnote = { path = 'notes.txt' }".into()),
        ("calculator", "calculator = {}".into()),
    ];
    let server = capture_stdout(build_service_command("install").arg("mcp-everything"))?;
    let tables = format!("[mcp.everything]\ncommand = ['{server}/mcp-server-everything', 'stdio']");
    let deployment = Deployment::start_deployment(
        bench,
        DeploymentOptions { other_tools: others.to_vec(), extra_tables: tables, ..DeploymentOptions::default() },
    )
    .await?;
    std::fs::write(deployment.resolve_path("empty.db"), "")?;
    for tool in ["get_orders"].into_iter().chain(others.map(|(name, _)| name)) {
        let mut rates = Vec::new();
        for (result_bytes, count) in [(200, 20), (200, 1000), (2000, 1000)] {
            rates.push(
                deployment
                    .run_batch(
                        &TaskScript { result_bytes, ..TaskScript::from_calls(&[tool]) },
                        bench.scale_count(count),
                    )
                    .await?
                    .tasks_per_second,
            );
        }
        if deployment.get_json(&format!("/v1/tasks?tool={tool}&limit=1")).await?["items"][0]["calls"][0]["outcome"]
            != "ok"
        {
            return Err(format!("calls to {tool} do not succeed").into());
        }
        let kind = if tool == "get_orders" { "http" } else { tool };
        print_row(
            format!("One `{kind}` call of 200 B, and of 2 KB"),
            format!("{:.0} and {:.0} tasks/s", rates[1], rates[2]),
        );
    }
    Ok(())
}

pub async fn measure_worker_scaling(bench: &Bench) -> Result<()> {
    // An embedded store has one worker.
    for workers in [1, 2, 4].into_iter().filter(|_| bench.broker.is_some()) {
        let options = DeploymentOptions {
            worker_toml: "concurrency = 16".into(),
            extra_worker_count: workers - 1,
            ..DeploymentOptions::default()
        };
        let deployment = Deployment::start_deployment(bench, options).await?;
        let script = TaskScript { model_latency_ms: 100, ..TaskScript::new_support_task() };
        let run = deployment.run_batch(&script, bench.scale_count(16 * 16 * workers)).await?;
        let ideal = 16.0 * workers as f64 / 0.4;
        let result = format!(
            "{:.0} tasks/s; {:.0}% of what the model allows",
            run.tasks_per_second,
            100.0 * run.tasks_per_second / ideal
        );
        print_row(format!("{workers} × 16 slots, with 100 ms for each turn"), result);
    }
    Ok(())
}
