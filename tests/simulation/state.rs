//! The state that the processes of one run share: the RNG, the clock, the servers and the checkers.

use super::invariants::InvariantChecker;
use super::model::BillingTotals;
use super::process::{ProcessRole, SimulatedProcess};
use super::tools::CallLog;
use parking_lot::Mutex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;
use tempfile::TempDir;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use turno_backends::memory::LocalQueue;
use turno_backends::sqlite::SqliteStore;
use turno_config::Config;
use turno_types::time::Time;

/// For the checks. Processes use their simulation's own copy.
pub static CONFIG: LazyLock<Config> = LazyLock::new(|| parse_config(Path::new(".")));

fn parse_config(directory: &Path) -> Config {
    Config::parse(include_str!("turno.toml"), &directory.join("turno.toml")).unwrap_or_else(|error| panic!("{error}"))
}

const START_TIME: Time = Time(1_800_000_000_000_000);

/// A violated invariant.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Violation(String);

impl From<String> for Violation {
    fn from(message: String) -> Self {
        Self(message)
    }
}

pub type CheckResult = Result<(), Violation>;

pub struct Simulation {
    pub config: Arc<Config>,
    pub store: SqliteStore,
    pub queue: LocalQueue,
    pub store_outage: Outage,
    pub broker_outage: Outage,
    pub model_outage: Outage,
    pub tool_outage: Outage,
    pub processes: Mutex<Vec<Weak<SimulatedProcess>>>,
    pub checker: Mutex<InvariantChecker>,
    pub call_log: Mutex<CallLog>,
    pub billing: Mutex<BillingTotals>,
    pub summary: Mutex<RunSummary>,
    /// Ends the run at the first violated invariant.
    pub invariant_violated: CancellationToken,
    has_faults_enabled: AtomicBool,
    rng: Mutex<Xoshiro256PlusPlus>,
    started_at: Instant,
    /// Dispatchers keep files, which one run must not leave for the next.
    _directory: TempDir,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunSummary {
    /// Commits, model requests and calls.
    pub step_count: usize,
    /// Of every step and its time.
    pub digest: u64,
    /// How often each fault was injected, and each kind of event was recorded.
    pub counters: BTreeMap<String, usize>,
    pub violation: Option<String>,
}

impl Simulation {
    pub fn new(seed: u64) -> Arc<Self> {
        let started_at = Instant::now();
        let directory = TempDir::new().unwrap();
        Arc::new(Self {
            config: parse_config(directory.path()).into(),
            _directory: directory,
            store: SqliteStore::open_in_memory(move || START_TIME + started_at.elapsed()),
            queue: LocalQueue::new(),
            store_outage: Outage::default(),
            broker_outage: Outage::default(),
            model_outage: Outage::default(),
            tool_outage: Outage::default(),
            processes: Mutex::default(),
            checker: Mutex::default(),
            call_log: Mutex::default(),
            billing: Mutex::default(),
            summary: Mutex::default(),
            invariant_violated: CancellationToken::new(),
            has_faults_enabled: false.into(),
            rng: Xoshiro256PlusPlus::seed_from_u64(seed).into(),
            started_at,
        })
    }

    pub fn now(&self) -> Time {
        START_TIME + self.started_at.elapsed()
    }

    pub fn sample_range(&self, range: Range<u64>) -> u64 {
        self.rng.lock().random_range(range)
    }

    pub fn sample_bool(&self, probability: f64) -> bool {
        self.rng.lock().random_bool(probability)
    }

    pub fn sample_item<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items: Vec<_> = items.into_iter().collect();
        (!items.is_empty()).then(|| items.swap_remove(self.sample_range(0..items.len() as u64) as usize))
    }

    pub fn sample_duration(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.sample_range(range))
    }

    pub async fn sleep_random(&self, millis: Range<u64>) {
        sleep(self.sample_duration(millis)).await;
    }

    pub fn set_faults_enabled(&self, has_faults_enabled: bool) {
        self.has_faults_enabled.store(has_faults_enabled, Ordering::Relaxed);
    }

    pub fn has_faults_enabled(&self) -> bool {
        self.has_faults_enabled.load(Ordering::Relaxed)
    }

    /// Always false while faults are disabled.
    pub fn should_inject_fault(&self, fault: &str, probability: f64) -> bool {
        let is_injected = self.has_faults_enabled() && self.sample_bool(probability);
        if is_injected {
            self.increment_counter(fault);
        }
        is_injected
    }

    pub fn increment_counter(&self, description: &str) {
        *self.summary.lock().counters.entry(description.into()).or_default() += 1;
    }

    pub fn record_step(&self, description: impl Hash) {
        let mut summary = self.summary.lock();
        let mut hasher = DefaultHasher::new();
        (summary.digest, self.now(), description).hash(&mut hasher);
        summary.step_count += 1;
        summary.digest = hasher.finish();
    }

    /// It does not panic, since a worker would treat that as a failure of its task and continue.
    pub fn record_check_result(&self, verdict: CheckResult) {
        if let Err(message) = verdict {
            let mut summary = self.summary.lock();
            let when = format!("step {}, after {:?}", summary.step_count, self.started_at.elapsed());
            summary.violation.get_or_insert(format!("{when}: {message}"));
            self.invariant_violated.cancel();
        }
    }

    pub fn is_embedded(&self) -> bool {
        self.processes.lock().iter().filter_map(Weak::upgrade).all(|process| process.role == ProcessRole::Embedded)
    }

    pub fn list_live_processes(&self) -> Vec<Arc<SimulatedProcess>> {
        let mut processes = self.processes.lock();
        processes.retain(|process| process.upgrade().is_some_and(|process| !process.killed.is_cancelled()));
        processes.iter().filter_map(Weak::upgrade).collect()
    }
}

/// A condition that is active until a deadline.
#[derive(Default)]
pub struct Outage(Mutex<Option<Instant>>);

impl Outage {
    pub fn start_for(&self, duration: Duration) {
        *self.0.lock() = Some(Instant::now() + duration);
    }

    pub fn get_deadline(&self) -> Option<Instant> {
        self.0.lock().filter(|until| *until > Instant::now())
    }

    pub fn is_active(&self) -> bool {
        self.get_deadline().is_some()
    }
}

/// Returns the message as an error unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)+).into());
        }
    };
}
pub(super) use ensure;
