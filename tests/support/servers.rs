//! Dedicated servers that a test can kill, suspend and misconfigure, and the programs that tests need.

use rustix::process::{Pid, Signal, kill_process};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;

/// Installs the program `name` with `tests/services/install` if necessary, and returns its directory.
pub fn install_program(name: &str) -> PathBuf {
    capture_stdout(build_script_command("install").arg(name)).into()
}

/// Returns the first of four consecutive free ports.
pub fn find_free_port() -> u16 {
    capture_stdout(&mut build_script_command("port")).parse().unwrap()
}

/// Killed when dropped. Its methods block.
pub struct ServiceProcess {
    pub url: String,
    pub port: u16,
    /// The arguments that the next `restart` passes to the server's script.
    pub settings: Vec<String>,
    kind: &'static str,
    environment: Vec<(String, String)>,
    epmd_port: Option<u16>,
    process: Option<Child>,
    directory: TempDir,
}

impl ServiceProcess {
    /// `settings` are arguments of redis-server.
    pub fn start_redis(settings: &[&str]) -> Self {
        Self::new("redis", settings, None)
    }

    pub fn start_redis_with_environment(environment: &[(&str, &str)]) -> Self {
        let mut server = Self::start_redis(&[]);
        server.environment = environment.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        server.restart();
        server
    }

    /// `settings` are lines of rabbitmq.conf.
    pub fn start_rabbitmq(settings: &[&str]) -> Self {
        Self::new("rabbitmq", settings, None)
    }

    /// Another RabbitMQ node in this one's cluster. It uses this one's epmd, so this one must stay up.
    pub fn start_cluster_node(&self) -> Self {
        let node = Self::new("rabbitmq", &[], Some(self));
        node.run_rabbitmqctl(&["stop_app"]);
        node.run_rabbitmqctl(&["join_cluster", &format!("rabbit-{}@localhost", self.port)]);
        node.run_rabbitmqctl(&["start_app"]);
        node
    }

    fn new(kind: &'static str, settings: &[&str], first_node: Option<&Self>) -> Self {
        let port = find_free_port();
        let directory = TempDir::new().unwrap();
        let url = match kind {
            "redis" => format!("redis://127.0.0.1:{port}/0"),
            _ => format!("amqp://guest:guest@127.0.0.1:{port}/%2f"),
        };
        if let Some(first) = first_node {
            fs::copy(first.directory.path().join(".erlang.cookie"), directory.path().join(".erlang.cookie")).unwrap();
        }
        let settings = settings.iter().map(ToString::to_string).collect();
        let epmd_port = first_node.map(|first| first.port + 2);
        let mut server =
            Self { url, port, settings, kind, environment: Vec::new(), epmd_port, process: None, directory };
        server.restart();
        server
    }

    /// Kills the server if it is running, starts it with the same data and port, and waits until it accepts
    /// connections.
    pub fn restart(&mut self) {
        self.kill();
        let path = self.directory.path().join("log");
        let port = self.port.to_string();
        let log = File::create(&path).unwrap();
        let mut command = build_script_command(self.kind);
        command.arg(self.directory.path()).arg(&port).args(&self.settings).stdout(log.try_clone().unwrap()).stderr(log);
        command.envs(self.environment.clone());
        command.envs(self.epmd_port.map(|port| ("ERL_EPMD_PORT", port.to_string())));
        let pid = self.process.insert(command.spawn().unwrap()).id();
        let has_started =
            build_script_command("await").args([self.kind, &port, &pid.to_string()]).status().unwrap().success();
        assert!(has_started, "{} did not start:\n{}", self.kind, fs::read_to_string(path).unwrap());
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            _ = process.kill();
            _ = process.wait();
        }
    }

    /// `Signal::STOP` suspends the server, and `Signal::CONT` resumes it.
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().expect("it is running")), signal).unwrap();
    }

    pub fn run_rabbitmqctl(&self, arguments: &[&str]) -> String {
        capture_stdout(Command::new(self.directory.path().join("ctl")).args(arguments))
    }
}

impl Drop for ServiceProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs `command`, asserts that it succeeds, and returns its trimmed stdout.
pub fn capture_stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

fn build_script_command(name: &str) -> Command {
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/services").join(name));
    command.stdin(Stdio::null());
    command
}
