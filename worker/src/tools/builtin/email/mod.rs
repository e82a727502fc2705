//! Builds a message, and sends it to an SMTP server or writes it to an outbox directory.

mod smtp;

use super::http::client::HttpClients;
use crate::tools::call::CallContext;
use crate::tools::disk;
use crate::tools::error::SetupError;
use crate::tools::output::RawOutput;
use crate::tools::secrets::SecretRegistry;
use crate::tools::tool::{RegisteredTool, Tool};
use async_trait::async_trait;
use lettre::Message;
use lettre::message::Mailbox;
use lettre::message::header::ContentType;
use serde::Deserialize;
use smtp::SmtpClient;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use turno_config::ToolConfig;
use turno_config::action::{self, EmailDelivery};
use turno_types::tool::{ToolError, ToolErrorKind};

pub struct EmailTool {
    from: Mailbox,
    route: Route,
    clients: Arc<HttpClients>,
}

enum Route {
    Smtp(Box<SmtpClient>),
    Outbox(PathBuf),
}

#[derive(Deserialize)]
struct Input {
    to: String,
    name: Option<String>,
    subject: String,
    body: String,
}

impl EmailTool {
    pub fn new(email: &action::EmailConfig, clients: Arc<HttpClients>, directory: &Path) -> Result<Self, SetupError> {
        let from = parse_sender(&email.from)?;
        let route = match &email.delivery {
            EmailDelivery::Smtp { url, ca_file, oauth } => {
                let ca_file = ca_file.as_ref().map(|ca| directory.join(ca));
                Route::Smtp(SmtpClient::new(url, ca_file, oauth.clone(), from.email.to_string())?.into())
            }
            EmailDelivery::Outbox(outbox) => Route::Outbox(directory.join(outbox)),
        };
        Ok(Self { from, route, clients })
    }

    fn build_message(&self, input: Input, id: &str) -> Result<Message, ToolError> {
        if input.subject.contains(['\r', '\n']) || input.name.iter().any(|name| name.contains(char::is_control)) {
            return Err(ToolErrorKind::Rejected.with_message("`subject` and `name` must be one line each"));
        }
        let to = input.to.parse().map_err(|_| {
            ToolErrorKind::Rejected.with_message(format!("`to` must be one bare address, and it is {:?}", input.to))
        })?;
        Message::builder()
            .from(self.from.clone())
            .to(Mailbox::new(input.name.filter(|name| !name.trim().is_empty()), to))
            .subject(input.subject)
            // The same for every attempt, so that a mail system can detect a duplicate.
            .message_id(Some(format!("<{id}@{}>", self.from.email.domain())))
            .singlepart(lettre::message::SinglePart::builder().header(ContentType::TEXT_PLAIN).body(input.body))
            .map_err(|error| ToolErrorKind::Rejected.with_message(error))
    }
}

#[async_trait]
impl Tool for EmailTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        let input: Input = call.parse_input()?;
        let confirmation = format!("Sent to {}.", input.to);
        let message = self.build_message(input, &call.idempotency_key)?;
        match &self.route {
            Route::Smtp(smtp) => smtp.send_message(&message, &self.clients, call, &call.secrets).await?,
            Route::Outbox(directory) => {
                let path = directory.join(format!("{}.eml", call.idempotency_key));
                call.run_blocking(move || write_to_outbox(&message, &path)).await?;
            }
        }
        Ok(confirmation.into())
    }
}

#[async_trait]
impl RegisteredTool for EmailTool {
    async fn check_health(&self, _: &ToolConfig, secrets: &SecretRegistry) -> Option<Result<String, ToolError>> {
        Some(match &self.route {
            Route::Smtp(smtp) => smtp.check_health(&self.clients, secrets).await,
            Route::Outbox(directory) => disk::check_writable(&directory.join("*.eml")),
        })
    }
}

fn parse_sender(text: &str) -> Result<Mailbox, SetupError> {
    let mailbox = text.trim().parse().ok().filter(|_| !text.trim().contains(char::is_control));
    mailbox.ok_or_else(|| SetupError::InvalidSender { from: text.into() })
}

/// Writes `message` atomically, so that a reader of the outbox never sees a partial file.
fn write_to_outbox(message: &Message, path: &Path) -> Result<(), ToolError> {
    let temporary_path = path.with_extension("part");
    let write = || -> io::Result<()> {
        let mut file = disk::open_file(&temporary_path, File::options().write(true).truncate(true))?;
        file.write_all(&message.formatted())?;
        file.sync_all()?;
        fs::rename(&temporary_path, path)
    };
    write()
        .inspect_err(|_| _ = fs::remove_file(&temporary_path))
        .map_err(|error| disk::convert_unwritten_error(path, error))?;
    disk::sync_parent_directory(path).map_err(disk::map_write_error(ToolErrorKind::Unknown, path))
}
