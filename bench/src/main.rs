//! Times the release binary through its interfaces, and prints a Markdown table for each back end.

mod dashboard;
mod deployment;
mod files;
mod limits;
mod mock_server;
mod process;
mod throughput;
mod waiting;

use clap::{Parser, ValueEnum};
use process::{ChildProcess, find_free_port};
use std::path::PathBuf;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
struct Arguments {
    /// The scenarios to run; all by default
    scenarios: Vec<Scenario>,
    /// The back end to run on; both by default
    #[arg(long)]
    backend: Option<Backend>,
    /// Multiplies the number of tasks in every scenario
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// The directory for the stores. It must be on a real disk, or fsync costs nothing
    #[arg(long, default_value = "/var/tmp")]
    data: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Backend {
    Embedded,
    Cluster,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scenario {
    Throughput,
    Traces,
    Sizes,
    Tools,
    Workers,
    Idle,
    Approvals,
    Limits,
    Bystanders,
    Formats,
    Million,
}

pub struct Bench {
    binary: PathBuf,
    data: PathBuf,
    scale: f64,
    /// RabbitMQ and its port, in a cluster.
    broker: Option<(u16, ChildProcess)>,
}

impl Bench {
    fn scale_count(&self, count: usize) -> usize {
        ((count as f64 * self.scale) as usize).max(1)
    }

    fn get_amqp_url(&self) -> Option<String> {
        self.broker.as_ref().map(|(port, _)| format!("amqp://guest:guest@127.0.0.1:{port}/%2f"))
    }
}

fn print_row(workload: impl std::fmt::Display, result: impl std::fmt::Display) {
    println!("| {workload} | {result} |");
}

fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main]
async fn main() -> Result<()> {
    #[expect(deprecated, reason = "no connection here uses TLS, but the HTTP client wants a provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let Arguments { scenarios, backend, scale, data } = Arguments::parse();
    let scenarios = if scenarios.is_empty() { Scenario::value_variants() } else { &scenarios };
    let binary = std::env::current_exe()?.with_file_name("turno");
    let directory = tempfile::tempdir_in(&data)?;
    let mut has_failed = false;
    for backend in
        Backend::value_variants().iter().filter(|candidate| backend.is_none_or(|requested| requested == **candidate))
    {
        let mut bench = Bench { binary: binary.clone(), data: data.clone(), scale, broker: None };
        if *backend == Backend::Cluster {
            let port = find_free_port()?;
            bench.broker = Some((port, ChildProcess::start_service("rabbitmq", directory.path(), port).await?));
        }
        println!("\n| Work | {backend:?} |\n|---|---|");
        for scenario in scenarios {
            let outcome = match scenario {
                Scenario::Throughput => throughput::measure_throughput(&bench).await,
                Scenario::Traces => throughput::measure_trace_export(&bench).await,
                Scenario::Sizes => throughput::measure_conversation_sizes(&bench).await,
                Scenario::Tools => throughput::measure_tool_kinds(&bench).await,
                Scenario::Workers => throughput::measure_worker_scaling(&bench).await,
                Scenario::Idle => waiting::measure_idle(&bench).await,
                Scenario::Approvals => waiting::measure_approvals(&bench).await,
                Scenario::Limits => limits::measure_rate_limit(&bench).await,
                Scenario::Bystanders => limits::measure_unthrottled_tasks(&bench).await,
                Scenario::Formats => files::measure_file_formats(&bench).await,
                Scenario::Million => files::measure_large_store(&bench).await,
            };
            if let Err(error) = outcome {
                print_row(format!("{scenario:?}"), format!("failed: {error}"));
                has_failed = true;
            }
        }
    }
    if has_failed { Err("a scenario failed".into()) } else { Ok(()) }
}
