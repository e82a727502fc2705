//! Runs the support example in its own directory, with a scripted model if there is no API key.

mod mock_api;
mod script;

use crate::client::{Client, EmbeddedServer, ServerTarget, WorkerMode};
use crate::error::{CliError, Result};
use crate::examples::{Example, SUPPORT_CONFIG};
use crate::node;
use crate::view::{self, DetailView};
use secrecy::{ExposeSecret, SecretString};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use turno_config::Config;
use turno_types::api::{Outcome, Task};
use turno_types::text::escape_hidden;

const DEMO_USER_CONFIG: &str = r#"
[users.demo]
token = "${file:demo.token}"
roles = ["admin"]
"#;

pub struct DemoEnvironment {
    pub directory: PathBuf,
    pub is_scripted: bool,
    config: Arc<Config>,
    token: SecretString,
}

impl DemoEnvironment {
    pub async fn prepare_directory(directory: Option<PathBuf>) -> Result<Self> {
        let directory = match directory {
            Some(directory) => directory,
            None => tempfile::TempDir::with_prefix("turno-demo-").map_err(CliError::usage)?.keep(),
        };
        Example::Support.write_files(&directory)?;

        let token = format!("{:032x}", rand::random::<u128>());
        let path = directory.join("demo.token");
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(token.as_bytes())).map_err(CliError::map_file_error("write", &path))?;
        let path = directory.join("turno.toml");
        let mut text = SUPPORT_CONFIG.to_owned() + DEMO_USER_CONFIG;
        fs::write(&path, &text).map_err(CliError::map_file_error("write", &path))?;

        // The mock's URL is not written to the file, so that no later command uses it as a model.
        let is_scripted = std::env::var_os("ANTHROPIC_API_KEY").is_none_or(|key| key.is_empty());
        if is_scripted {
            let url = mock_api::start_mock_api()
                .await
                .map_err(|error| CliError::unavailable(format!("cannot listen: {error}")))?;
            text += &format!("[model]\nbase_url = \"{url}\"\napi_key = \"no-key-is-needed\"\n");
        }
        Ok(Self { config: Config::parse(&text, &path)?.into(), directory, is_scripted, token: token.into() })
    }

    /// Ignores `TURNO_URL` and `TURNO_TOKEN`: the demo approves automatically, and must never do so on another server.
    pub fn create_client(&self) -> Result<Client> {
        Client::new(ServerTarget::Embedded(EmbeddedServer::new(self.config.clone(), WorkerMode::Enabled)), &self.token)
    }

    /// Returns a sign-in URL of the inbox, once the server runs. The token is in the fragment, which browsers do not
    /// send.
    pub fn get_inbox_url(&self) -> Option<String> {
        Some(format!("{}/inbox#token={}", node::find_server_url(&self.config)?, self.token.expose_secret()))
    }
}

/// Formats a ticket with its calls and its answer.
pub fn format_ticket_summary(task: &Task) -> DetailView {
    let fields: serde_json::Value = task.fields.parse().unwrap_or_default();
    let get_field = |name: &str| escape_hidden(fields[name].as_str().unwrap_or_default());
    let mut details = DetailView::new(format!(
        "{} {}",
        view::format_bold(get_field("subject")),
        view::format_dim(get_field("email"))
    ));
    details.add_quoted_row("ticket", "", fields["body"].as_str().unwrap_or_default());
    let calls = task.calls.iter().map(|call| match call.outcome {
        Outcome::Ok if call.approvers.is_empty() => escape_hidden(&call.tool).into_owned(),
        Outcome::Ok => {
            format!("{} ({})", escape_hidden(&call.tool), view::get_outcome_style(Outcome::Ok).apply_to("approved"))
        }
        outcome => format!("{} ({})", escape_hidden(&call.tool), view::task::format_outcome(outcome)),
    });
    details.add_styled_row("calls", view::join_items(calls, ", "));
    match &task.answer {
        Some(answer) => details.add_quoted_row("answer", "", answer),
        None => details.add_styled_row("state", view::task::format_state(task)),
    };
    details
}
