//! The end-to-end test harness: the real binary, a mock model API and a mock tool server that records its calls.
//!
//! ```ignore
//! let config = r#"
//!     agents.support.tools = ["refund"]
//!     [tools.refund]
//!     description = "Refund an order."
//!     input_schema = '{ "type": "object" }'
//!     http = { url = "{tools}/refund" }
//! "#;
//! let script = script_turns([reply_with_call("refund", "{}"), reply_with_text("Done.")]);
//! let harness = Harness::start_processes(backend, config, script).await;
//! let task = harness.create_client(SUBMITTER).submit_task("Refund me").await;
//! let review = harness.create_client(APPROVER).wait_for_review(task.id).await;
//! harness.create_client(APPROVER).decide_review(review.id, Verdict::Approve).await;
//! harness.create_client(SUBMITTER).wait_for_state(task.id, State::Completed).await;
//! assert_eq!(harness.tools.list_calls("refund").len(), 1);
//! ```
//!
//! When a test fails, the end of each process's log is printed.

pub mod backends;
pub mod cleanup;
mod client;
pub mod collector;
pub mod mock_api;
mod process;
pub mod servers;
mod tools;
mod wait;

pub use client::{TestClient, TestResponse};
pub use process::{CommandOutput, ServerProcess, run_command};
pub use tools::{MockToolResponse, MockToolServer, RecordedCall, respond_with};
pub use wait::{wait_until, wait_until_with_timeout};

use crate::support::backends::BackendKind;
use crate::support::mock_api::{MockApi, MockReply, RecordedRequest};
use std::path::PathBuf;
use tempfile::TempDir;
use toml::{Table, Value, toml};

pub const ADMIN: &str = "admin";
pub const SUBMITTER: &str = "submitter";
pub const APPROVER: &str = "approver";
pub const SECOND_APPROVER: &str = "second_approver";
pub const VIEWER: &str = "viewer";

/// Returns the token of `user`. It also applies to a user that a test's configuration adds without a token.
pub fn get_token(user: &str) -> String {
    format!("{user}-token-0123456789abcdefghij")
}

pub struct Harness {
    /// Declared first, so that they are dropped before `directory`.
    processes: Vec<ServerProcess>,
    pub model: MockApi,
    pub tools: MockToolServer,
    pub namespace: String,
    options: HarnessBuilder,
    directory: TempDir,
}

/// The options of a [`Harness`].
pub struct HarnessBuilder {
    backend: BackendKind,
    config: String,
    urls: Option<(String, String)>,
    dispatcher_count: usize,
    worker_count: usize,
    env: Vec<(String, String)>,
}

impl HarnessBuilder {
    /// Uses these Redis and RabbitMQ servers instead of the shared ones.
    pub fn urls(self, redis: &str, amqp: &str) -> Self {
        Self { urls: Some((redis.into(), amqp.into())), ..self }
    }

    /// Applies to the cluster back end. The default is 1.
    pub fn dispatcher_count(self, dispatcher_count: usize) -> Self {
        Self { dispatcher_count, ..self }
    }

    /// Applies to the cluster back end. The default is 2.
    pub fn worker_count(self, worker_count: usize) -> Self {
        Self { worker_count, ..self }
    }

    /// Sets an environment variable for every process and command. They inherit only `PATH` and `HOME`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub async fn start_processes(
        self,
        script: impl Fn(&RecordedRequest) -> MockReply + Send + Sync + 'static,
    ) -> Harness {
        let harness = self.build(script);
        harness.start_all().await;
        harness
    }

    /// Starts no process: for commands that need no server, or to write files before [`Harness::start_all`].
    pub fn build(self, script: impl Fn(&RecordedRequest) -> MockReply + Send + Sync + 'static) -> Harness {
        let directory = tempfile::tempdir().unwrap();
        let roles = match self.backend {
            BackendKind::Embedded => vec!["serve"],
            BackendKind::Cluster => {
                [vec!["dispatcher"; self.dispatcher_count], vec!["worker"; self.worker_count]].concat()
            }
        };
        let processes = roles.into_iter().enumerate();
        let harness = Harness {
            processes: processes
                .map(|(index, role)| ServerProcess::new(role, index, directory.path(), &self.env))
                .collect(),
            model: MockApi::start_server(script),
            tools: MockToolServer::start_server(),
            namespace: backends::generate_namespace(),
            options: self,
            directory,
        };
        harness.write_config(&harness.options.config);
        harness
    }
}

impl Harness {
    /// `config` is TOML that is merged over the harness's defaults. `{tools}` is replaced with the tool server's URL.
    pub async fn start_processes(
        backend: BackendKind,
        config: &str,
        script: impl Fn(&RecordedRequest) -> MockReply + Send + Sync + 'static,
    ) -> Self {
        Self::builder(backend, config).start_processes(script).await
    }

    pub fn builder(backend: BackendKind, config: &str) -> HarnessBuilder {
        HarnessBuilder {
            backend,
            config: config.into(),
            urls: None,
            dispatcher_count: 1,
            worker_count: 2,
            env: Vec::new(),
        }
    }

    pub fn create_client(&self, user: &str) -> TestClient {
        self.get_server().create_client(user)
    }

    /// Runs a command in the harness's directory, and waits for it to exit.
    pub async fn run_cli(&self, user: &str, args: &[&str]) -> CommandOutput {
        run_command(self.build_command(user, args), "").await
    }

    /// Returns a command to spawn, or to pass to [`run_command`] with stdin.
    pub fn build_command(&self, user: &str, args: &[&str]) -> tokio::process::Command {
        let mut command =
            tokio::process::Command::from(process::build_turno_command(self.directory.path(), &self.options.env));
        command.args(args).env("TURNO_TOKEN", get_token(user)).kill_on_drop(true);
        if self.get_server().is_running() {
            command.env("TURNO_URL", self.get_server().get_url());
        }
        command
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.resolve_path(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// Returns the process that [`Self::create_client`] connects to: `serve`, or the first dispatcher.
    pub fn get_server(&self) -> &ServerProcess {
        &self.processes[0]
    }

    /// With the embedded back end, returns the `serve` process.
    pub fn list_dispatchers(&self) -> Vec<&ServerProcess> {
        self.processes.iter().filter(|process| process.role != "worker").collect()
    }

    /// With the embedded back end, returns the `serve` process.
    pub fn list_workers(&self) -> Vec<&ServerProcess> {
        self.processes.iter().filter(|process| process.role != "dispatcher").collect()
    }

    /// Starts each process that is not running, and waits until all are ready.
    pub async fn start_all(&self) {
        self.processes.iter().filter(|process| !process.is_running()).for_each(ServerProcess::spawn);
        for process in &self.processes {
            process.wait_until_ready().await;
        }
    }

    pub fn kill_all(&self) {
        self.processes.iter().for_each(ServerProcess::kill);
    }

    pub async fn restart_all(&self) {
        self.kill_all();
        self.start_all().await;
    }

    pub fn read_logs(&self) -> String {
        self.processes.iter().map(ServerProcess::read_log).collect()
    }

    /// Replaces the test's part of the configuration. A process reads it when it next starts.
    pub fn write_config(&self, config: &str) {
        let url = self.model.get_url();
        let key = mock_api::MOCK_API_KEY;
        let namespace = self.namespace.as_str();
        let mut merged_config = toml! {
            [backend]
            namespace = namespace
            [worker]
            lease = "3s"
            [model]
            base_url = url
            api_key = key
            [users]
            admin = { roles = ["admin"] }
            submitter = { roles = ["submit"] }
            approver = { roles = ["approve"] }
            second_approver = { roles = ["approve"] }
            viewer = { roles = ["view"] }
        };
        if self.options.backend == BackendKind::Cluster {
            let (redis, amqp) =
                self.options.urls.clone().unwrap_or_else(|| (backends::get_redis_url(), backends::get_amqp_url()));
            merge_tables(&mut merged_config, toml! { backend = { redis_url = redis, amqp_url = amqp } });
        }
        let config = config.replace("{tools}", self.tools.get_url());
        merge_tables(
            &mut merged_config,
            config.parse().unwrap_or_else(|error| panic!("the test's configuration is not TOML: {error}")),
        );
        for (name, user) in merged_config["users"].as_table_mut().unwrap() {
            user.as_table_mut().unwrap().entry("token").or_insert(get_token(name).into());
        }
        for process in &self.processes {
            let mut process_config = merged_config.clone();
            let address = process.address.to_string();
            let section = if process.role == "worker" { "worker" } else { "server" };
            merge_tables(&mut process_config, Table::from_iter([(section.into(), toml! { listen = address }.into())]));
            std::fs::write(&process.config_path, process_config.to_string()).unwrap();
        }
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        self.kill_all();
        // A test's dedicated servers are deleted with it, and may be stopped deliberately.
        if self.options.backend == BackendKind::Cluster && self.options.urls.is_none() {
            cleanup::remove_namespace(&self.namespace);
        }
    }
}

fn merge_tables(base: &mut Table, overrides: Table) {
    for (key, value) in overrides {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(overrides)) => merge_tables(base, overrides),
            (_, value) => _ = base.insert(key, value),
        }
    }
}
