//! Runs the `turno` binary, as a server that a test can signal or kill, or as a command.

use super::wait::WAIT_TIMEOUT;
use super::{TestClient, wait_until};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use tokio::io::AsyncWriteExt;

const LOG_TAIL_LINES: usize = 40;

/// A server process. It keeps its address and log across restarts, and is killed when dropped.
pub struct ServerProcess {
    pub role: &'static str,
    pub address: SocketAddr,
    pub config_path: PathBuf,
    log_path: PathBuf,
    command: Mutex<Command>,
    child: Mutex<Option<Child>>,
}

impl ServerProcess {
    pub(super) fn new(role: &'static str, index: usize, directory: &Path, env: &[(String, String)]) -> Self {
        let config_path = directory.join(if index == 0 { "turno.toml".into() } else { format!("{role}-{index}.toml") });
        let log_path = directory.join(format!("{role}-{index}.log"));
        let file = File::options().create(true).append(true).open(&log_path).unwrap();
        let mut command = build_turno_command(directory, env);
        command.arg(role).env("TURNO_CONFIG", &config_path);
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        Self { role, address: find_free_address(), config_path, log_path, command: command.into(), child: None.into() }
    }

    pub fn get_url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn create_client(&self, user: &str) -> TestClient {
        TestClient::new(&self.get_url(), &super::get_token(user))
    }

    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log_path).unwrap_or_default()).into()
    }

    pub fn is_running(&self) -> bool {
        self.get_pid().is_some()
    }

    pub fn get_pid(&self) -> Option<Pid> {
        let mut child = self.child.lock();
        let child = child.as_mut()?;
        child.try_wait().unwrap().is_none().then(|| Pid::from_child(child))
    }

    /// Starts the process without waiting until it is ready.
    pub fn spawn(&self) {
        assert!(!self.is_running(), "{} is running already", self.role);
        *self.child.lock() = Some(self.command.lock().spawn().unwrap());
    }

    pub async fn wait_until_ready(&self) {
        let client = self.create_client(super::ADMIN);
        wait_until(&format!("{} to be ready", self.role), async || {
            assert!(self.is_running(), "{} has exited", self.role);
            let response = client.try_get("/readyz").await.map_err(|error| error.to_string())?;
            if response.status == 200 { Ok(()) } else { Err(response.to_text()) }
        })
        .await;
    }

    /// Kills the process if it is running, starts it, and waits until it is ready.
    pub async fn restart(&self) {
        self.kill();
        self.spawn();
        self.wait_until_ready().await;
    }

    /// Sends SIGKILL and waits for the process to exit.
    pub fn kill(&self) {
        if let Some(child) = self.child.lock().as_mut() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    /// Does not wait; see [`Self::wait_for_exit`].
    pub fn send_sigterm(&self) {
        self.send_signal(Signal::TERM);
    }

    pub fn send_sigstop(&self) {
        self.send_signal(Signal::STOP);
    }

    pub fn send_sigcont(&self) {
        self.send_signal(Signal::CONT);
    }

    pub async fn wait_for_exit(&self) -> ExitStatus {
        wait_until(&format!("{} to exit", self.role), async || self.child.lock().as_mut()?.try_wait().unwrap()).await
    }

    fn send_signal(&self, signal: Signal) {
        kill_process(self.get_pid().expect("the process is running"), signal).unwrap();
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        self.kill();
        let log = self.read_log();
        if std::thread::panicking() {
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n");
            eprintln!("--- the end of {} ---\n{tail}", self.log_path.display());
        } else {
            assert!(!log.contains("panicked at"), "{} panicked", self.role);
        }
    }
}

/// Clears the environment, so that the developer's API key, proxy and collector are never used.
pub(super) fn build_turno_command(directory: &Path, env: &[(String, String)]) -> Command {
    let binary = std::env::var_os("TURNO_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_turno").into());
    let mut command = Command::new(std::path::absolute(binary).unwrap());
    let inherited = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME");
    command.current_dir(directory).env_clear().envs(inherited).envs(env.iter().cloned());
    command
}

/// Returns a free port below the ephemeral range, so that nothing takes it while its process restarts.
fn find_free_address() -> SocketAddr {
    static NEXT_OFFSET: LazyLock<AtomicU32> = LazyLock::new(|| u32::from(rand::random::<u16>()).into());
    let next_port = || 10_000 + (NEXT_OFFSET.fetch_add(1, Ordering::Relaxed) % 22_000) as u16;
    let mut addresses =
        std::iter::repeat_with(next_port).map(|port| SocketAddr::from(([127, 0, 0, 1], port))).take(1000);
    addresses.find(|address| TcpListener::bind(address).is_ok()).expect("a port is free")
}

/// The output of a command that has exited.
#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Asserts that the exit code is `expected`.
    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> Self {
        assert_eq!(self.exit_code, expected, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn parse_json<T: DeserializeOwned>(&self) -> T {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:#?}"))
    }
}

pub async fn run_command(mut command: tokio::process::Command, stdin: impl AsRef<[u8]>) -> CommandOutput {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    // A command may end without reading its input.
    let write_stdin = async move { _ = pipe.write_all(stdin.as_ref()).await };
    let result =
        tokio::time::timeout(WAIT_TIMEOUT, async { tokio::join!(write_stdin, child.wait_with_output()).1 }).await;
    let args: Vec<_> = command.as_std().get_args().collect();
    let output = result.unwrap_or_else(|_| panic!("turno {args:?} did not end")).unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    assert!(!stderr.contains("panicked at"), "turno {args:?} panicked: {stderr}");
    CommandOutput { exit_code: output.status.code().expect("no signal ended the command"), stdout, stderr }
}
