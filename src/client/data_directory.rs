//! Connects to an embedded store. One process at a time, the host, locks the data directory and serves the API. Any
//! other process is a guest, and sends its requests to the host.

use crate::error::{CliError, Result};
use crate::node::{self, Node, NodeError, NodeOptions};
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Mutex;
use turno_config::Config;

/// Whether a node that a command starts for itself also runs tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WorkerMode {
    Enabled,
    /// Only manual tool calls, which need no API key.
    ToolsOnly,
    Disabled,
}

pub struct EmbeddedServer {
    config: Arc<Config>,
    worker_mode: WorkerMode,
    hosted_node: Mutex<Option<Node>>,
}

/// Where to send one request.
pub struct ServerConnection {
    pub url: String,
    /// A guest holds this shared lock during a request, and the host locks it exclusively before it stops. A request
    /// therefore either gets a response or finds the port closed, and is resent only in the second case.
    pub shared_lock: Option<File>,
}

impl EmbeddedServer {
    pub fn new(config: Arc<Config>, worker_mode: WorkerMode) -> Self {
        Self { config, worker_mode, hosted_node: Mutex::default() }
    }

    /// Returns `None` while another process holds the data directory and has not published its URL.
    pub async fn acquire_connection(&self) -> Result<Option<ServerConnection>> {
        let mut hosted_node = self.hosted_node.lock().await;
        if hosted_node.is_none() {
            match self.start_node().await {
                Ok(node) => *hosted_node = Some(node),
                Err(NodeError::Locked) => {
                    let shared_lock = Some(self.lock_guest_file(File::lock_shared).await?);
                    return Ok(node::find_server_url(&self.config).map(|url| ServerConnection { url, shared_lock }));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(hosted_node.as_ref().and_then(Node::get_url).map(|url| ServerConnection { url, shared_lock: None }))
    }

    /// How long a process may hold the data directory with its port closed, as it does while it drains.
    pub fn get_connect_timeout(&self) -> Duration {
        self.config.worker.drain + Duration::from_secs(5)
    }

    /// Whether this process is the host, and runs no tasks.
    pub async fn is_idle(&self) -> bool {
        self.worker_mode == WorkerMode::Disabled && self.hosted_node.lock().await.is_some()
    }

    /// Stops the node and releases the data directory. The next request acquires it again if it is free.
    pub async fn stop_node(&self) {
        let mut hosted_node = self.hosted_node.lock().await;
        if hosted_node.is_some() {
            let _exclusive_lock = self.lock_guest_file(File::lock).await;
            if let Some(node) = hosted_node.take() {
                node.stop_services().await;
            }
        }
    }

    async fn start_node(&self) -> std::result::Result<Node, NodeError> {
        let runs_worker = self.worker_mode != WorkerMode::Disabled;
        let allows_missing_api_key = self.worker_mode == WorkerMode::ToolsOnly;
        // Check the lock first: a worker requires its API key at startup, and a guest needs none.
        if runs_worker && let Err(NodeError::Locked) = node::connect_backend(&self.config).await {
            return Err(NodeError::Locked);
        }
        let options =
            NodeOptions { runs_dispatcher: true, runs_worker, allows_missing_api_key, uses_ephemeral_port: true };
        Node::builder().config(self.config.clone()).options(options).start().await
    }

    async fn lock_guest_file(&self, acquire: fn(&File) -> io::Result<()>) -> Result<File> {
        let path = self.config.backend.data_dir.join("guests.lock");
        let file = File::options().create(true).append(true).read(true).open(&path);
        let file = file.map_err(CliError::map_file_error("open", &path))?;
        let locked = tokio::task::spawn_blocking(move || acquire(&file).map(|()| file)).await;
        locked.map_err(io::Error::from).flatten().map_err(CliError::map_file_error("lock", &path))
    }
}
