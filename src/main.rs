//! The `turno` binary. It has no business logic: every command is a client of the HTTP API, or starts a node.

mod cli;
mod client;
mod demo;
mod error;
mod examples;
mod follow;
mod view;

use clap::Parser;
use error::{CliError, ExitReason, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use turno::node;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    view::configure_colors();
    let Err(error) = run_cli(cli) else { return ExitCode::SUCCESS };
    view::print_error(&error);
    ExitCode::from(error.exit_reason as u8)
}

fn run_cli(cli: cli::Cli) -> Result {
    init_logging(if cli.is_service() { "info" } else { "error" })?;
    turno_config::http::install_tls_provider();
    // If this fails, the old limit still holds.
    let file_limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: file_limit.maximum, ..file_limit });

    let runtime = tokio::runtime::Runtime::new().map_err(CliError::failed)?;
    let result = runtime.block_on(async { cli.run_command(install_signal_handler().map_err(CliError::failed)?).await });
    // A thread may still be waiting for a line from the terminal.
    runtime.shutdown_background();
    result
}

fn init_logging(default_filter: &str) -> Result {
    let filter = std::env::var("TURNO_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = EnvFilter::try_new(filter.as_deref().unwrap_or(default_filter))
        .map_err(|error| CliError::usage(format!("TURNO_LOG is not a filter such as turno=debug: {error}")))?;
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).log_internal_errors(false);
    // Only Turno's own targets are logged: libraries log payloads, such as query parameters and tool output.
    let own_targets = filter_fn(|metadata| metadata.target().starts_with("turno"));
    match std::env::var("TURNO_LOG_FORMAT").as_deref() {
        Ok("json") => logs.json().flatten_event(true).finish().with(own_targets).init(),
        Ok("text" | "") | Err(_) => {
            logs.with_target(false).with_ansi(console::colors_enabled_stderr()).finish().with(own_targets).init()
        }
        Ok(other) => return Err(CliError::usage(format!("TURNO_LOG_FORMAT is {other:?}; it can be text or json"))),
    }
    Ok(())
}

/// The first SIGTERM or SIGINT cancels the token, and so begins a drain. A SIGINT after that ends the process at once.
fn install_signal_handler() -> std::io::Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let shutdown = CancellationToken::new();
    let trigger = shutdown.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        trigger.cancel();
        interrupt.recv().await;
        std::process::exit(ExitReason::Interrupted as i32);
    });
    Ok(shutdown)
}
