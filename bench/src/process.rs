//! Child processes, and their CPU and memory use from `/proc`.

use crate::Result;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// Killed when it is dropped.
pub struct ChildProcess(Child);

impl ChildProcess {
    pub fn spawn_command(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdin(Stdio::null()).spawn()?))
    }

    /// Starts one of the test suite's servers, and waits until it accepts connections.
    pub async fn start_service(name: &str, directory: &Path, port: u16) -> Result<Self> {
        let process = Self::spawn_command(
            build_service_command(name).arg(directory.join(name)).arg(port.to_string()).stdout(Stdio::null()),
        )?;
        Self::spawn_command(build_service_command("await").args([
            name.into(),
            port.to_string(),
            process.0.id().to_string(),
        ]))?
        .wait_for_exit()
        .await?;
        Ok(process)
    }

    /// Returns its peak memory in MB.
    pub async fn wait_for_exit(mut self) -> Result<f64> {
        let mut peak = 0.0_f64;
        loop {
            peak = peak.max(self.read_memory_mb("VmHWM"));
            match self.0.try_wait()? {
                Some(status) if status.success() => return Ok(peak),
                Some(status) => return Err(format!("a command ended with {status}").into()),
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    }

    /// Returns the CPU time of all its threads.
    pub fn read_cpu_seconds(&self) -> f64 {
        let stat = self.read_proc_file("stat");
        let ticks = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
        ticks.filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>() / 100.0
    }

    /// `field` is `VmRSS` for now, or `VmHWM` for the peak.
    pub fn read_memory_mb(&self, field: &str) -> f64 {
        let status = self.read_proc_file("status");
        let kb = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok());
        kb.unwrap_or(0.0) / 1024.0
    }

    fn read_proc_file(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.0.id())).unwrap_or_default()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn build_service_command(script: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/services").join(script))
}

pub fn capture_stdout(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8(command.stderr(Stdio::inherit()).output()?.stdout)?.trim().into())
}

pub fn find_free_port() -> Result<u16> {
    Ok(capture_stdout(&mut build_service_command("port"))?.parse()?)
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started_at = Instant::now();
    while !condition().await? {
        if started_at.elapsed() > Duration::from_mins(15) {
            return Err(format!("timed out waiting for {description}").into());
        }
        tokio::time::sleep((started_at.elapsed() / 200).clamp(Duration::from_millis(1), Duration::from_millis(50)))
            .await;
    }
    Ok(())
}
