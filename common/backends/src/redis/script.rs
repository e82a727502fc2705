//! Builds and invokes the scripts that read the store's clock, which `clock.lua` describes.

use super::connection::RedisConnectionManager;
use super::keys::KeyKind;
use parking_lot::Mutex;
use redis::{FromRedisValue, Script, ScriptInvocation};
use std::sync::{Arc, LazyLock};
use turno_store::Result;
use turno_store::clock::{ClockAnchor, STEP_CONFIRMATION, STEP_TOLERANCE, read_monotonic_clock};
use turno_types::time::Time;

static TICK_SCRIPT: LazyLock<Script> = LazyLock::new(|| build_script("#!lua", &[include_str!("tick.lua")]));

/// If `shebang` has no flags, a server that cannot accept writes rejects the script before running it.
pub fn build_script(shebang: &str, sources: &[&str]) -> Script {
    let tolerance = STEP_TOLERANCE.as_micros();
    let confirmation = STEP_CONFIRMATION.as_micros();
    let constants = format!("local STEP_TOLERANCE, STEP_CONFIRMATION = {tolerance}, {confirmation}");
    Script::new(&[shebang, &constants, include_str!("clock.lua"), &sources.concat()].join("\n"))
}

pub struct ScriptRunner {
    connection: Arc<RedisConnectionManager>,
    anchor: Mutex<Option<ClockAnchor>>,
}

impl ScriptRunner {
    pub fn new(connection: Arc<RedisConnectionManager>) -> Self {
        Self { connection, anchor: Mutex::default() }
    }

    /// Invokes a script of [`build_script`], with the clock's key and argument after its own.
    pub async fn invoke_script<T: FromRedisValue>(&self, mut invocation: ScriptInvocation<'_>) -> Result<T> {
        let anchor = *self.anchor.lock();
        let expected_time = anchor.map(|anchor| anchor.extrapolate_time(read_monotonic_clock()).0.to_string());
        invocation.key(self.connection.keyspace.build_clock_key()).arg(expected_time.unwrap_or_default());
        self.connection.invoke_script(&invocation).await
    }

    pub async fn read_time(&self) -> Result<Time> {
        let keyspace = &self.connection.keyspace;
        let mut invocation = TICK_SCRIPT.key(keyspace.build_meter_expiries_key());
        invocation.arg(keyspace.build_key(KeyKind::Expirations, "")).arg(keyspace.build_key(KeyKind::Amounts, ""));
        let sent_at = read_monotonic_clock();
        let time = Time(self.invoke_script(invocation).await?);
        let received_at = read_monotonic_clock();
        // An anchor's error is up to its round-trip time, and must not be mistaken for a clock step.
        if received_at.saturating_sub(sent_at) < STEP_TOLERANCE / 2 {
            *self.anchor.lock() = Some(ClockAnchor { time, monotonic: received_at });
        }
        Ok(time)
    }
}
