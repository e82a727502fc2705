//! Commands for getting started: `demo`, `init`, `schema` and `completions`.

use super::{Cli, CommandContext, results, submit};
use crate::demo;
use crate::error::Result;
use crate::examples::Example;
use crate::follow::{self, ApprovalMode, FollowOutcome};
use crate::view::{self, DetailView};
use clap::CommandFactory;
use std::path::PathBuf;
use turno_config::Config;
use turno_types::api::{Batch, Format, NewBatch, Task, TaskFilter};

/// Run the support example, with no set-up
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno demo

With ANTHROPIC_API_KEY set, Claude answers. Otherwise a scripted mock does.")]
pub struct DemoArgs {
    /// The directory for the demo's files [default: a new temporary directory]
    dir: Option<PathBuf>,
}

impl DemoArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let demo = demo::DemoEnvironment::prepare_directory(self.dir).await?;
        let client = context.register_client(demo.create_client()?);
        view::eprint_line(view::format_bold("A support agent works through a kitchen shop's tickets."));
        view::eprint_line(match demo.is_scripted {
            true => "No real model is answering: ANTHROPIC_API_KEY is not set, so a script replaces Claude.",
            false => "Claude is answering, on your ANTHROPIC_API_KEY.",
        });

        let tickets = demo.directory.join("tickets.csv");
        let file = submit::open_batch_file(&tickets).await?;
        let batch: Batch =
            submit::upload_batch(client, &file, &tickets, NewBatch::default()).await?.read_json().await?;
        let approval_mode = ApprovalMode::interactive_or(ApprovalMode::AutoApprove);
        let link = demo.get_inbox_url().filter(|_| approval_mode == ApprovalMode::Interactive);
        if let Some(link) = &link {
            view::eprint_line(format_args!(
                "\nDecide the approvals here, or in the dashboard:\n{}",
                view::format_bold(link)
            ));
        }
        let FollowOutcome { last_state: batch, result } = follow::follow_batch(client, batch.id, approval_mode).await?;

        let filter = TaskFilter { batch: Some(batch.id), ..Default::default() };
        let mut tasks: Vec<Task> = client.list_pages("/v1/tasks", filter).next_page().await?.unwrap_or_default();
        tasks.sort_by_key(|task| task.id);
        let results = demo.directory.join("results.csv");
        results::save_response(results::download_results(client, batch.id, Format::Csv).await?, &results).await?;

        let mut files = DetailView::new(view::format_bold(view::batch::format_counts(&batch.counts, &batch.reasons)));
        files
            .add_row("emails", &demo.directory.join("outbox").to_string_lossy())
            .add_row("results", &results.to_string_lossy());
        files.add_row("rules", &demo.directory.join("turno.toml").to_string_lossy());
        files.add_row("next", "`turno init shop` writes this example out, for you to change");
        context.print_output(
            &batch,
            format_args!("{}\n\n{files}", view::join_items(tasks.iter().map(demo::format_ticket_summary), "\n\n")),
        )?;
        if let Some(link) = link {
            view::eprint_line(format_args!(
                "\nThe dashboard stays up until you press Ctrl-C:\n{}",
                view::format_bold(link)
            ));
            // Ctrl-D ends it too.
            _ = tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink())).await;
        }
        result
    }
}

/// Write an example's files as a starting point
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno init shop\n  turno init sums --example notes")]
pub struct InitArgs {
    /// The target directory; existing files are never replaced
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The example to write
    #[arg(long, value_name = "NAME", default_value = "support")]
    example: Example,
}

impl InitArgs {
    pub fn run_command(self) -> Result {
        let names = self.example.write_files(&self.dir)?;
        let paths = names.iter().map(|name| if self.dir == *"." { name.into() } else { self.dir.join(name) });
        view::print_line(view::escape_multiline(&view::join_items(
            paths.map(|path| format!("Wrote {}", path.display())),
            "\n",
        )))?;
        view::eprint_line(view::format_dim(
            "Next, in that directory: set ANTHROPIC_API_KEY, read turno.toml, and run `turno check`.",
        ));
        Ok(())
    }
}

/// Print the JSON Schema of turno.toml, for editors
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno schema > turno.schema.json")]
pub struct SchemaArgs;

impl SchemaArgs {
    pub fn run_command(self) -> Result {
        view::print_line(format_args!("{:#}", Config::generate_json_schema()))
    }
}

/// Print a shell's completions
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno completions bash > ~/.local/share/bash-completion/completions/turno
  turno completions fish > ~/.config/fish/completions/turno.fish")]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

impl CompletionsArgs {
    pub fn run_command(self) -> Result {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "turno", &mut script);
        view::print_bytes(&script)
    }
}
