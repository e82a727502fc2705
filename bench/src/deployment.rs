//! One installation of the release binary on an empty store, driven from outside as its users would.

use crate::mock_server::{MockServer, TaskScript};
use crate::process::{ChildProcess, build_service_command, capture_stdout, find_free_port, wait_until};
use crate::{Bench, Result};
use serde_json::{Value, json};
use std::fs::File;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

pub const TOKEN: &str = "bench-0123456789abcdef01234567";

/// The parts of a configuration that scenarios vary. Each is TOML.
#[derive(Clone, Default)]
pub struct DeploymentOptions {
    pub worker_toml: String,
    pub agent_toml: String,
    /// Each HTTP tool's name and policy, besides the support task's three.
    pub http_tools: Vec<(&'static str, String)>,
    /// The policy of `send_email`.
    pub email_policy: String,
    /// Each other tool's name and whole table.
    pub other_tools: Vec<(&'static str, String)>,
    pub extra_tables: String,
    pub exports_traces: bool,
    /// In a cluster, beyond the first.
    pub extra_worker_count: usize,
}

pub struct Deployment<'a> {
    pub bench: &'a Bench,
    pub mock_server: &'static MockServer,
    pub url: String,
    pub namespace: String,
    pub http: reqwest::Client,
    /// `serve`, or the dispatcher and then the workers.
    pub nodes: Vec<ChildProcess>,
    redis: Option<(u16, ChildProcess)>,
    mock_server_url: String,
    options: DeploymentOptions,
    next_job_number: AtomicUsize,
    directory: tempfile::TempDir,
}

pub struct Measurement {
    pub seconds: f64,
    pub tasks_per_second: f64,
    pub cpu_ms: f64,
}

impl std::fmt::Display for Measurement {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:.0} tasks/s, {:.2} ms of CPU each", self.tasks_per_second, self.cpu_ms)
    }
}

impl<'a> Deployment<'a> {
    pub async fn start_deployment(bench: &'a Bench, options: DeploymentOptions) -> Result<Self> {
        let (mock_server, mock_server_url) = MockServer::start_server()?;
        let directory = tempfile::tempdir_in(&bench.data)?;
        let port = find_free_port()?;
        let url = format!("http://127.0.0.1:{port}");
        let namespace = format!("bench{port}");
        let http = reqwest::Client::new();
        let nodes = Vec::new();
        let redis = None;
        let next_job_number = AtomicUsize::new(0);
        let mut deployment = Self {
            bench,
            mock_server,
            url,
            namespace,
            http,
            nodes,
            redis,
            mock_server_url,
            options,
            next_job_number,
            directory,
        };
        if bench.broker.is_some() {
            let port = find_free_port()?;
            deployment.redis =
                Some((port, ChildProcess::start_service("redis", deployment.directory.path(), port).await?));
        }
        std::fs::write(deployment.resolve_path("turno.toml"), deployment.format_config(port))?;
        deployment.restart_nodes().await?;
        Ok(deployment)
    }

    fn format_config(&self, port: u16) -> String {
        let DeploymentOptions {
            worker_toml: worker,
            agent_toml: agent,
            http_tools: tools,
            email_policy: email,
            other_tools: others,
            extra_tables: tables,
            ..
        } = &self.options;
        let mock_server = &self.mock_server_url;
        let read = "effect = 'read'".to_owned();
        let default_tools = [
            ("search_user", read.clone()),
            ("get_orders", read),
            ("send_email", format!("approval = 'never'\n{email}")),
        ];
        let schema =
            r#"{"type":"object","properties":{"email":{"type":"string","format":"email"}},"required":["email"]}"#;
        let http = default_tools.iter().chain(tools).map(|(name, policy)| {
            let action = format!("max_output = 2000000\nhttp.url = '{mock_server}/tools/{name}'");
            (
                *name,
                format!("description = 'Looks up or changes a record.'\ninput_schema = '{schema}'\n{action}\n{policy}"),
            )
        });
        let tools: Vec<_> = http.chain(others.clone()).collect();
        let names: Vec<_> = tools.iter().map(|(name, _)| name).collect();
        let tools: String = tools.iter().map(|(name, table)| format!("[tools.{name}]\n{table}\n")).collect();
        let backend =
            self.bench.get_amqp_url().zip(self.redis.as_ref()).map_or_else(String::new, |(amqp, (redis, _))| {
                format!(
                    "amqp_url = '{amqp}'\nredis_url = 'redis://127.0.0.1:{redis}'\nnamespace = '{}'",
                    self.namespace
                )
            });
        let system_prompt =
            "You are a customer support agent for an online shop, and work through your tools. ".repeat(12);
        format!(
            "[backend]\n{backend}\n[server]\nlisten = '127.0.0.1:{port}'\n[worker]\n{worker}\n\
             [model]\nbase_url = '{mock_server}'\napi_key = 'mock'\n\
             [users.bench]\ntoken = '{TOKEN}'\nroles = ['admin']\namqp_user = 'guest'\n\
             [agents.support]\nsystem = '{system_prompt}'\nprompt = '{{{{ text }}}}'\nmax_turns = 60\ntools = {names:?}\n{agent}\n\
             {tools}{tables}"
        )
    }

    /// Kills Turno's processes, if there are any, and starts them.
    pub async fn restart_nodes(&mut self) -> Result<()> {
        self.nodes.clear();
        let workers = 1 + self.options.extra_worker_count;
        let roles =
            if self.redis.is_some() { [vec!["dispatcher"], vec!["worker"; workers]].concat() } else { vec!["serve"] };
        for role in roles {
            self.nodes.push(ChildProcess::spawn_command(self.build_command(&[role])?.env("TURNO_LOG", "error"))?);
        }
        let expected = if self.redis.is_some() { workers } else { 1 };
        let are_all_up = |status: Value| status["workers"].as_array().is_some_and(|up| up.len() >= expected);
        wait_until("the workers", async || Ok(self.get_json("/v1/status").await.is_ok_and(are_all_up))).await
    }

    /// Kills the store and starts it again.
    pub async fn restart_store(&mut self) -> Result<()> {
        let Some((port, redis)) = self.redis.take() else { return self.restart_nodes().await };
        drop(redis);
        self.redis = Some((port, ChildProcess::start_service("redis", self.directory.path(), port).await?));
        Ok(())
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Its standard output goes to the file `out`.
    fn build_command(&self, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(&self.bench.binary);
        command.args(args).current_dir(self.directory.path()).stdout(File::create(self.resolve_path("out"))?);
        command.envs(self.options.exports_traces.then_some(("OTEL_EXPORTER_OTLP_ENDPOINT", &self.mock_server_url)));
        Ok(command)
    }

    /// Returns the seconds that it took, and its peak memory in MB.
    pub async fn run_cli(&self, args: &[&str]) -> Result<(f64, f64)> {
        let mut command = self.build_command(args)?;
        let started_at = Instant::now();
        let exit_result =
            ChildProcess::spawn_command(command.stderr(File::create(self.resolve_path("err"))?))?.wait_for_exit().await;
        let mb = exit_result.map_err(|error| {
            format!("{error}: {}", std::fs::read_to_string(self.resolve_path("err")).unwrap_or_default())
        })?;
        Ok((started_at.elapsed().as_secs_f64(), mb))
    }

    pub async fn get_json(&self, path: &str) -> Result<Value> {
        send_request(self.http.get(format!("{}{path}", self.url))).await
    }

    pub async fn post_json(&self, path: &str, body: Value) -> Result<Value> {
        send_request(self.http.post(format!("{}{path}", self.url)).json(&body)).await
    }

    /// Every prompt is unique, so that no batch is skipped as a duplicate.
    pub fn generate_prompts(&self, script: &TaskScript, count: usize) -> impl Iterator<Item = String> {
        let first = self.next_job_number.fetch_add(count, Relaxed);
        (first..first + count).map(|job| script.format_prompt(job))
    }

    /// Returns the batch's id.
    pub async fn submit_batch(&self, script: &TaskScript, count: usize, mut options: Value) -> Result<String> {
        options["tasks"] = self.generate_prompts(script, count).map(|prompt| json!({"prompt": prompt})).collect();
        Ok(self.post_json("/v1/batches", options).await?["id"].as_str().ok_or("a batch has no id")?.into())
    }

    pub async fn run_batch(&self, script: &TaskScript, count: usize) -> Result<Measurement> {
        self.measure_tasks(count, async { self.submit_batch(script, count, json!({})).await.map(drop) }).await
    }

    /// From the start of `submit` until the model has given `count` more final answers.
    pub async fn measure_tasks(&self, count: usize, submit: impl Future<Output = Result<()>>) -> Result<Measurement> {
        let target_count = self.mock_server.answer_count.load(Relaxed) + count;
        let cpu = self.read_cpu_seconds();
        let started_at = Instant::now();
        submit.await?;
        wait_until("the answers", async || Ok(self.mock_server.answer_count.load(Relaxed) >= target_count)).await?;
        let seconds = started_at.elapsed().as_secs_f64();
        self.wait_for_count("/counts/running", 0).await?;
        Ok(Measurement {
            seconds,
            tasks_per_second: count as f64 / seconds,
            cpu_ms: (self.read_cpu_seconds() - cpu) * 1000.0 / count as f64,
        })
    }

    /// `pointer` is a JSON pointer into the cluster status.
    pub async fn wait_for_count(&self, pointer: &str, count: usize) -> Result<()> {
        let read = |status: Value| status.pointer(pointer).and_then(Value::as_u64).unwrap_or_default();
        wait_until(pointer, async || Ok(read(self.get_json("/v1/status").await?) == count as u64)).await
    }

    /// Returns the total CPU time of all processes and servers.
    pub fn read_cpu_seconds(&self) -> f64 {
        let servers = self.redis.iter().chain(&self.bench.broker).map(|(_, server)| server);
        self.nodes.iter().chain(servers).map(ChildProcess::read_cpu_seconds).sum()
    }

    /// The pages that SQLite has in use, or the memory that Redis has.
    pub fn read_stored_bytes(&self) -> Result<f64> {
        let Some((port, _)) = &self.redis else {
            let file = std::fs::read_dir(self.resolve_path("turno-data"))?.flatten().map(|entry| entry.path());
            let file = file
                .into_iter()
                .find(|path| path.extension().is_some_and(|extension| extension == "sqlite"))
                .ok_or("no database")?;
            let sql = "SELECT (page_count - freelist_count) * page_size * 1.0 FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
            return Ok(rusqlite::Connection::open(file)?.query_row(sql, [], |row| row.get(0))?);
        };
        let client = PathBuf::from(capture_stdout(build_service_command("install").arg("redis"))?).join("redis-cli");
        let info = capture_stdout(Command::new(client).args(["-p", &port.to_string(), "info", "memory"]))?;
        Ok(info.lines().find_map(|line| line.strip_prefix("used_memory:")).ok_or("no used_memory")?.trim().parse()?)
    }
}

async fn send_request(request: reqwest::RequestBuilder) -> Result<Value> {
    let response = request.bearer_auth(TOKEN).send().await?;
    match response.status().is_success() {
        true => Ok(response.json().await?),
        false => Err(response.text().await?.into()),
    }
}
