//! Kills a child process and its descendants when the worker exits, even by SIGKILL.
//!
//! The watchdog is a shell that blocks on a pipe from the worker, which the kernel closes however the worker ends.
//! `PR_SET_PDEATHSIG` is no alternative: it needs `unsafe`, and it signals only the direct child.

use rustix::process::Pid;
use std::io::{self, PipeWriter, Write};
use std::process::Stdio;
use std::sync::Once;
use tokio::process::{Child, Command};

const SHELL_PATH: &str = "/bin/sh";

/// Reads a process id, waits for the end of input, and kills that process and its group. On Linux it also follows the
/// process tree, since programs such as `timeout` start groups of their own. It stops a process before it lists that
/// process's children, so that none is forked in between.
const SCRIPT: &str = r#"
trap '' HUP INT TERM
kill_tree() {
    kill -s STOP "$1"
    for file in /proc/"$1"/task/*/children; do
        children=
        read -r children <"$file"
        for child in $children; do kill_tree "$child"; done
    done
    kill -s KILL -- "-$1"
    kill -s KILL "$1"
}
read -r leader || exit
read -r _
kill -s STOP -- "-$leader"
kill_tree "$leader"
"#;

/// Dropping it closes the pipe, which has the same effect as the worker's exit.
pub struct Watchdog {
    process: Child,
    pipe: PipeWriter,
}

impl Watchdog {
    /// Returns `None` on a system with no shell. That is a minimal container, whose processes all end with the worker.
    pub fn spawn_process() -> io::Result<Option<Self>> {
        let (reader, pipe) = io::pipe()?;
        let mut command = Command::new(SHELL_PATH);
        command.args(["-c", SCRIPT, "turno-watchdog"]).env_clear();
        command.stdin(reader).stdout(Stdio::null()).stderr(Stdio::null());
        // A signal to the worker's process group must not reach it.
        command.process_group(0);
        match command.spawn() {
            Ok(process) => Ok(Some(Self { process, pipe })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                static WARNING: Once = Once::new();
                WARNING
                    .call_once(|| tracing::warn!("{SHELL_PATH} is missing, so a command can outlive a killed worker"));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub fn watch_process(&mut self, leader_id: Pid) -> io::Result<()> {
        self.pipe.write_all(format!("{}\n", leader_id.as_raw_nonzero()).as_bytes())
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Ends the watchdog without running its script further. A reaped leader's id can be reused by another process.
    pub fn cancel_watch(mut self) {
        _ = self.process.start_kill();
    }
}
