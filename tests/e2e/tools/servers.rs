//! Server processes for tools to call, and a TCP proxy that injects faults.

use crate::support::servers::capture_stdout;
use crate::support::wait_until;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

/// A child process that receives the signal when this is dropped.
pub struct Daemon(Child, Signal);

impl Daemon {
    pub async fn spawn_command(command: &mut Command, port: u16, stop_signal: Signal) -> Self {
        let mut log = tempfile::NamedTempFile::new().unwrap();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.reopen().unwrap());
        let mut daemon = Self(command.spawn().unwrap(), stop_signal);
        // The first start may have to install the program.
        crate::support::wait_until_with_timeout(Duration::from_mins(10), "the server's port", async || {
            let has_exited = daemon.0.try_wait().unwrap().is_some();
            assert!(!has_exited, "{command:?} ended: {}", std::io::read_to_string(&mut log).unwrap());
            TcpStream::connect(("127.0.0.1", port)).await
        })
        .await;
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            _ = kill_process(Pid::from_child(&self.0), self.1);
            _ = self.0.wait();
        }
    }
}

pub async fn wait_for_process_exit(pid: &str) {
    let stat = format!("/proc/{}/stat", pid.trim().parse::<u32>().unwrap());
    wait_until("the process to end", async || {
        std::fs::read_to_string(&stat).ok().is_none_or(|stat_line| stat_line.contains(") Z "))
    })
    .await;
}

/// Makes `server.pem` and `server.key` for localhost, and returns the certificate, which is its own authority.
pub fn generate_certificate(directory: &Path) -> String {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout server.key -out server.pem \
        -subj /CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    capture_stdout(Command::new("openssl").args(request.split_whitespace()).current_dir(directory));
    std::fs::read_to_string(directory.join("server.pem")).unwrap()
}

/// Forwards connections to a loopback port.
pub struct TcpProxy {
    pub port: u16,
    pub state: Arc<Mutex<ProxyState>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct ProxyState {
    /// When the client next sends this text, the proxy forwards it and then disconnects instead of forwarding the
    /// response.
    pub disconnect_on: Option<&'static str>,
    /// The delay before a connection is forwarded.
    pub delay: Duration,
    pub connection_count: usize,
}

impl TcpProxy {
    pub async fn forward_to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::<Mutex<ProxyState>>::default();
        let shared = state.clone();
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                shared.lock().connection_count += 1;
                tokio::spawn(forward_connection(client, target, shared.clone()));
            }
        });
        Self { port, state, _task: AbortOnDropHandle::new(task) }
    }
}

async fn forward_connection(mut client: TcpStream, target: u16, state: Arc<Mutex<ProxyState>>) -> std::io::Result<()> {
    let delay = state.lock().delay;
    tokio::time::sleep(delay).await;
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    let mut client_buffer = vec![0; 1 << 16];
    let mut server_buffer = vec![0; 1 << 16];
    let mut should_disconnect = false;
    loop {
        tokio::select! {
            length = client.read(&mut client_buffer) => {
                let length @ 1.. = length? else { return Ok(()) };
                let sent = String::from_utf8_lossy(&client_buffer[..length]);
                should_disconnect |= state.lock().disconnect_on.take_if(|marker| sent.contains(*marker)).is_some();
                server.write_all(&client_buffer[..length]).await?;
            }
            length = server.read(&mut server_buffer) => match length? {
                length @ 1.. if !should_disconnect => client.write_all(&server_buffer[..length]).await?,
                _ => return Ok(()),
            }
        }
    }
}
