//! Child processes, for commands and MCP servers.

use super::output::BoundedBuffer;
use super::output_budget::OutputReservation;
use super::secrets::SecretRegistry;
use super::watchdog::Watchdog;
use rustix::process::{Pid, Signal, kill_process_group};
use secrecy::ExposeSecret;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use turno_config::action::ProgramConfig;
use turno_types::tool::{ToolError, ToolErrorKind};

/// A child process and its descendants. They are killed when this is dropped, or when the worker exits.
pub struct ProcessGroup {
    pub leader: Child,
    id: Option<Pid>,
    watchdog: Option<Watchdog>,
}

pub struct Pipes {
    pub stdin: ChildStdin,
    pub stdout: ChildStdout,
    pub stderr: ChildStderr,
}

/// Builds the command for `program` with its configured environment. It inherits only `PATH`, without which a script
/// cannot find its interpreter.
pub fn build_command(
    program: &ProgramConfig,
    directory: &Path,
    secrets: &SecretRegistry,
) -> Result<Command, ToolError> {
    // Given a bare name and another environment, the standard library forks, which is slow in a large process.
    let mut command = Command::new(find_program(program, directory)?);
    command.args(&program.args).current_dir(directory).env_clear();
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    for (name, value) in &program.env {
        command.env(name, secrets.resolve_secret(value)?.expose_secret());
    }
    Ok(command)
}

pub fn check_program(program: &ProgramConfig, directory: &Path) -> Result<String, ToolError> {
    find_program(program, directory).map(|path| format!("runs {}", path.display()))
}

const REMEDY: &str = "install it, make it executable, or give its path in `command`";

fn find_program(program: &ProgramConfig, directory: &Path) -> Result<PathBuf, ToolError> {
    let configured_path =
        program.env.get("PATH").and_then(|path| path.resolve_text().ok()).map(|path| path.expose_secret().into());
    which::which_in(&program.name, configured_path.or_else(|| std::env::var_os("PATH")), directory).map_err(|_| {
        ToolErrorKind::Rejected.with_message(format!("{} is not an executable program; {REMEDY}", program.name))
    })
}

impl ProcessGroup {
    pub fn spawn_command(mut command: Command) -> Result<(Self, Pipes), ToolError> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let watchdog = Watchdog::spawn_process().map_err(|error| {
            ToolErrorKind::NotSent.with_message(format!("cannot start the command's watchdog: {error}"))
        })?;
        let mut leader = command.spawn().map_err(|error| {
            let message = format!("cannot start {}: {error}", command.as_std().get_program().display());
            match error.kind() {
                ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::InvalidInput => {
                    ToolErrorKind::Rejected.with_message(format!("{message}; {REMEDY}"))
                }
                _ => ToolErrorKind::NotSent.with_message(message),
            }
        })?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (leader.stdin.take(), leader.stdout.take(), leader.stderr.take())
        else {
            unreachable!("all three are piped")
        };
        let id = leader.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let mut group = Self { leader, id, watchdog };
        if let (Some(watchdog), Some(id)) = (&mut group.watchdog, id) {
            watchdog.watch_process(id).map_err(|error| {
                ToolErrorKind::Unknown.with_message(format!("the command's watchdog failed: {error}"))
            })?;
        }
        Ok((group, Pipes { stdin, stdout, stderr }))
    }

    pub fn send_signal(&self, signal: Signal) {
        // This fails only if the group has no process left.
        _ = self.id.map(|id| kill_process_group(id, signal));
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let is_leader_running = matches!(self.leader.try_wait(), Ok(None));
        if is_leader_running && self.watchdog.as_mut().is_some_and(Watchdog::is_running) {
            // Dropping the watchdog kills the group. The parent links stay intact until then, so that it also finds
            // the descendants that left the group.
            self.send_signal(Signal::STOP);
            return;
        }
        self.send_signal(Signal::KILL);
        if let Some(watchdog) = self.watchdog.take() {
            watchdog.cancel_watch();
        }
    }
}

/// Reads `pipe` to its end, even past the capacity of `output`, so that the writer never blocks or gets SIGPIPE. Pauses
/// only while `reservation` waits for memory.
pub async fn drain_pipe(
    mut pipe: impl AsyncRead + Unpin,
    output: &mut BoundedBuffer,
    reservation: Option<&OutputReservation>,
) {
    let mut buffer = vec![0; 16 * 1024];
    while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
        output.push_chunk(&buffer[..length]);
        if let Some(reservation) = reservation {
            reservation.reserve_bytes(output.bytes.len()).await;
        }
    }
}
