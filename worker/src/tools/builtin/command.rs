//! Runs a program with the input on its standard input.

use crate::tools::call::CallContext;
use crate::tools::output::{BoundedBuffer, MAX_ERROR_BYTES, RawOutput};
use crate::tools::process::{self, Pipes, ProcessGroup, drain_pipe};
use crate::tools::secrets::SecretRegistry;
use crate::tools::tool::{RegisteredTool, Tool};
use async_trait::async_trait;
use futures_util::future::maybe_done;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use turno_config::ToolConfig;
use turno_config::action::ProgramConfig;
use turno_types::tool::{ToolError, ToolErrorKind};

/// How long the pipes may stay open after the program has exited. Its background processes may never close them.
const PIPE_CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

pub struct CommandTool {
    program: ProgramConfig,
    working_directory: PathBuf,
}

impl CommandTool {
    pub fn new(program: ProgramConfig, working_directory: PathBuf) -> Self {
        Self { program, working_directory }
    }
}

#[async_trait]
impl Tool for CommandTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        let mut command = process::build_command(&self.program, &self.working_directory, &call.secrets)?;
        command.env("IDEMPOTENCY_KEY", &call.idempotency_key).env("TRACEPARENT", &call.traceparent);
        call.check_send_deadline()?;
        let (mut group, Pipes { mut stdin, stdout, stderr }) = ProcessGroup::spawn_command(command)?;

        let mut output = BoundedBuffer::new(call.max_output_bytes);
        let mut error_output = BoundedBuffer::new(MAX_ERROR_BYTES);
        let status = {
            // A program is free not to read its input.
            let write_input =
                async move { _ = stdin.write_all(format!("{}\n", call.scope.input.to_compact()).as_bytes()).await };
            let pipes = async {
                tokio::join!(
                    write_input,
                    drain_pipe(stdout, &mut output, Some(&call.reservation)),
                    drain_pipe(stderr, &mut error_output, None)
                )
            };
            let mut pipes = pin!(maybe_done(pipes));
            let exit = async {
                tokio::select! {
                    status = group.leader.wait() => status,
                    () = &mut pipes => group.leader.wait().await,
                }
            };
            let status = call
                .await_output(async { exit.await.map_err(|error| ToolErrorKind::Unknown.with_message(error)) })
                .await?;
            tokio::select! {
                () = pipes => {}
                () = call.reservation.sleep_excluding_wait(PIPE_CLOSE_TIMEOUT) => {}
            }
            status
        };
        drop(group);
        if status.success() {
            return Ok(output.into());
        }
        let kind = if status.code().is_some() { ToolErrorKind::Failed } else { ToolErrorKind::Unknown };
        let details =
            RawOutput::from(if error_output.bytes.is_empty() { output } else { error_output }).into_error_text();
        Err(kind.with_message(format!("{} ended with {status}\n{details}", self.program.name).trim_end()))
    }
}

#[async_trait]
impl RegisteredTool for CommandTool {
    async fn check_health(&self, _: &ToolConfig, _: &SecretRegistry) -> Option<Result<String, ToolError>> {
        Some(process::check_program(&self.program, &self.working_directory))
    }
}
