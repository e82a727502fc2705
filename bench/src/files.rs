//! File import and export, and operations on a large store.

use crate::deployment::{Deployment, DeploymentOptions};
use crate::mock_server::TaskScript;
use crate::throughput::{compare_with_baseline, run_support_batch};
use crate::{Bench, Result, dashboard, print_row, waiting};
use serde_json::{Value, json};
use std::io::{BufWriter, Write};

/// Returns the file's name.
fn write_tickets(deployment: &Deployment, format: &str, count: usize) -> Result<String> {
    let name = format!("tickets.{format}");
    let script = TaskScript::from_calls(&[]);
    let rows = deployment
        .generate_prompts(&script, count)
        .enumerate()
        .map(|(row, text)| [format!("{row:07}"), format!("user{row}@example.com"), text]);
    let header = ["id", "email", "text"].map(String::from);
    if format == "xlsx" {
        let mut book = rust_xlsxwriter::Workbook::new();
        book.add_worksheet().write_row_matrix(0, 0, [header].into_iter().chain(rows))?;
        book.save(deployment.resolve_path(&name))?;
        return Ok(name);
    }
    let mut file = BufWriter::new(std::fs::File::create(deployment.resolve_path(&name))?);
    let to_object = |[id, email, text]: [String; 3]| json!({"id": id, "email": email, "text": text});
    match format {
        "json" => serde_json::to_writer(&mut file, &rows.map(to_object).collect::<Value>())?,
        "jsonl" => rows.map(to_object).try_for_each(|row| writeln!(file, "{row}"))?,
        _ => [header]
            .into_iter()
            .chain(rows)
            .try_for_each(|row| writeln!(file, "{}", row.join(if format == "csv" { "," } else { "\t" })))?,
    }
    file.flush()?;
    Ok(name)
}

/// Holds all rows but one, so that the workers use no CPU. Returns the batch, the seconds and the client's MB.
async fn submit_file(deployment: &Deployment<'_>, format: &str, count: usize) -> Result<(String, f64, f64)> {
    let (seconds, mb) =
        deployment.run_cli(&["submit", &write_tickets(deployment, format, count)?, "--limit", "1", "--json"]).await?;
    let batch: Value = serde_json::from_slice(&std::fs::read(deployment.resolve_path("out"))?)?;
    Ok((batch["id"].as_str().ok_or("a batch has no id")?.into(), seconds, mb))
}

async fn finish_batch(deployment: &Deployment<'_>, batch: &str, count: usize) -> Result<()> {
    deployment
        .measure_tasks(count - 1, async {
            deployment.post_json(&format!("/v1/batches/{batch}/resume"), json!({})).await.map(drop)
        })
        .await
        .map(drop)
}

pub async fn measure_file_formats(bench: &Bench) -> Result<()> {
    let counts = [bench.scale_count(3000), bench.scale_count(30_000)];
    let mut table = Vec::<Vec<(String, f64)>>::new();
    for count in counts {
        let deployment = Deployment::start_deployment(bench, DeploymentOptions::default()).await?;
        let mut column = Vec::new();
        let (batch, ..) = submit_file(&deployment, "csv", count).await?;
        deployment.wait_for_count("/counts/completed", 1).await?;
        finish_batch(&deployment, &batch, count).await?;
        for format in ["csv", "jsonl", "xlsx"] {
            let args = ["results", &batch, "--output", &format!("results.{format}")];
            column.push((format!("`results` as {format}"), deployment.run_cli(&args).await?.0));
        }
        column.push(("`audit export`".into(), deployment.run_cli(&["audit", "export"]).await?.0));
        std::fs::rename(deployment.resolve_path("out"), deployment.resolve_path("audit.jsonl"))?;
        column.push((
            "`audit verify` of a file".into(),
            deployment.run_cli(&["audit", "verify", "audit.jsonl"]).await?.0,
        ));
        column.push(("`audit verify` of the store".into(), deployment.run_cli(&["audit", "verify"]).await?.0));
        for format in ["csv", "tsv", "jsonl", "json", "xlsx"] {
            column.push((format!("`submit` of {format}"), submit_file(&deployment, format, count).await?.1));
        }
        table.push(column);
    }
    for ((workload, small), (_, large)) in table[0].iter().zip(&table[1]) {
        print_row(
            format!("{workload}, {} and {} tasks", counts[0], counts[1]),
            format!("{small:.2} s and {large:.2} s"),
        );
    }
    Ok(())
}

pub async fn measure_large_store(bench: &Bench) -> Result<()> {
    for count in [10_000, 100_000].map(|count| bench.scale_count(count).max(2)) {
        measure_large_batch(&Deployment::start_deployment(bench, DeploymentOptions::default()).await?, count).await?;
    }
    let deployment = Deployment::start_deployment(bench, waiting::build_approval_options()).await?;
    let count = bench.scale_count(1_000_000).max(2);
    measure_large_batch(&deployment, count).await?;
    let empty = Deployment::start_deployment(bench, waiting::build_approval_options()).await?;
    let on_full = compare_with_baseline(&empty, async || run_support_batch(&deployment, json!({})).await).await?;
    print_row(format!("The support task beside {count} finished ones"), on_full);
    drop(empty);

    let (seconds, mb) = deployment.run_cli(&["audit", "verify"]).await?;
    let memory = format!("client {mb:.0} MB, server {:.0} MB", deployment.nodes[0].read_memory_mb("VmHWM"));
    print_row("`audit verify` of that store", format!("{seconds:.1} s; {memory}"));
    waiting::submit_approval_tasks(&deployment, bench.scale_count(50_000)).await?;
    dashboard::measure_pages(&deployment).await
}

/// Leaves the store with `count` finished tasks.
async fn measure_large_batch(deployment: &Deployment<'_>, count: usize) -> Result<()> {
    let (batch, submit_s, submit_mb) = submit_file(deployment, "csv", count).await?;
    let (status_s, _) = deployment.run_cli(&["status", &batch]).await?;
    deployment.wait_for_count("/counts/completed", 1).await?;
    finish_batch(deployment, &batch, count).await?;
    let (results_s, results_mb) = deployment.run_cli(&["results", &batch, "--output", "results.csv"]).await?;
    let memory = format!(
        "client {:.0} MB, server {:.0} MB",
        submit_mb.max(results_mb),
        deployment.nodes[0].read_memory_mb("VmHWM")
    );

    let second_deployment = Deployment::start_deployment(deployment.bench, DeploymentOptions::default()).await?;
    let (cancel_s, _) =
        second_deployment.run_cli(&["cancel", &submit_file(&second_deployment, "csv", count).await?.0]).await?;
    let times = format!("{submit_s:.2}, {status_s:.2}, {cancel_s:.2} and {results_s:.2} s");
    print_row(format!("`submit`, `status`, `cancel` and `results` of {count} rows"), format!("{times}; {memory}"));
    Ok(())
}
