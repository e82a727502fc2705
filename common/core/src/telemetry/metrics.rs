//! Durations and rates, observed by the worker that does the work and counted since its process started.
//!
//! Every label is a fixed word, or the name of a configured agent or tool.

use crate::task::Task;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use std::borrow::Cow;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use turno_types::money::{Usage, Usd};
use turno_types::time::Time;

pub use prometheus_text::CONTENT_TYPE;

const WORK_SECONDS: [f64; 14] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 300.];
const WAIT_SECONDS: [f64; 14] = [0.01, 0.1, 0.5, 1., 2.5, 5., 15., 60., 300., 900., 3600., 14_400., 86_400., 259_200.];

pub static WORKER_METRICS: LazyLock<WorkerMetrics> = LazyLock::new(|| {
    let create_work_histogram = || Histogram::new(WORK_SECONDS);
    let create_wait_histogram = || Histogram::new(WAIT_SECONDS);
    WorkerMetrics {
        model: Family::new_with_constructor(create_work_histogram),
        calls: Family::new_with_constructor(create_work_histogram),
        waits: Family::new_with_constructor(create_wait_histogram),
        tasks: Family::new_with_constructor(create_wait_histogram),
        tokens: Family::default(),
        dollars: Family::default(),
        busy_slot_count: Gauge::default(),
        slot_count: Gauge::default(),
    }
});

type Labels<const N: usize> = [(&'static str, Cow<'static, str>); N];

pub struct WorkerMetrics {
    model: Family<Labels<2>, Histogram>,
    calls: Family<Labels<2>, Histogram>,
    waits: Family<Labels<1>, Histogram>,
    tasks: Family<Labels<2>, Histogram>,
    tokens: Family<Labels<2>, Counter>,
    dollars: Family<Labels<1>, Counter<f64, AtomicU64>>,
    pub busy_slot_count: Gauge,
    pub slot_count: Gauge,
}

impl WorkerMetrics {
    /// Call this just before `task` is claimed.
    pub fn record_claim(&self, task: &Task, now: Time) {
        let last_wait = task.last_wait.map(|(reason, duration)| (reason.into(), duration));
        for (reason, duration) in last_wait.into_iter().chain([("queue", now.duration_since(task.status_changed_at))]) {
            self.waits.get_or_create(&[("reason", reason.into())]).observe(duration.as_secs_f64());
        }
    }

    pub fn record_model_request(&self, agent: &str, result: &'static str, duration: Duration) {
        self.model.get_or_create(&build_labels("agent", agent, "result", result)).observe(duration.as_secs_f64());
    }

    pub fn record_usage(&self, agent: &str, usage: Usage, cost: Usd) {
        for (measure, tokens) in usage.list_counters().into_iter().filter(|(_, tokens)| *tokens > 0) {
            self.tokens
                .get_or_create(&build_labels("agent", agent, "kind", get_token_label(measure)))
                .inc_by(tokens as u64);
        }
        self.dollars.get_or_create(&[("agent", agent.to_owned().into())]).inc_by(cost.into());
    }

    pub fn record_tool_call(&self, tool: &str, result: &'static str, duration: Duration) {
        self.calls.get_or_create(&build_labels("tool", tool, "result", result)).observe(duration.as_secs_f64());
    }

    pub fn record_task_end(&self, task: &Task) {
        let labels = build_labels("agent", &task.submission.agent, "state", task.get_state().into());
        self.tasks.get_or_create(&labels).observe(task.status_changed_at.duration_since(task.opened_at).as_secs_f64());
    }

    /// Encodes the metrics of a standalone worker.
    pub fn encode_text(&self) -> String {
        let mut registry = Registry::default();
        self.register_metrics(&mut registry);
        encode_registry(&registry)
    }

    /// Registers the metrics, if this process has a worker.
    pub fn register_metrics(&self, registry: &mut Registry) {
        fn register_metric(registry: &mut Registry, name: &str, help: &str, metric: &(impl Metric + Clone)) {
            registry.register(format!("turno_{name}"), help, metric.clone());
        }
        if self.slot_count.get() == 0 {
            return;
        }
        register_metric(registry, "model_request_duration_seconds", "Duration of model requests", &self.model);
        register_metric(registry, "call_duration_seconds", "Duration of tool call attempts", &self.calls);
        register_metric(
            registry,
            "wait_duration_seconds",
            "Duration of waits, observed when the task is next claimed",
            &self.waits,
        );
        register_metric(
            registry,
            "task_duration_seconds",
            "Time from a submission, reply or retry to a final state",
            &self.tasks,
        );
        register_metric(registry, "model_tokens", "Tokens that this process has used", &self.tokens);
        register_metric(registry, "model_cost_usd", "Cost of this process's model requests", &self.dollars);
        register_metric(
            registry,
            "worker_slots",
            "Number of tasks that this process can execute concurrently",
            &self.slot_count,
        );
        register_metric(
            registry,
            "worker_busy_slots",
            "Number of tasks that this process is executing",
            &self.busy_slot_count,
        );
    }
}

/// Returns the label for a counter name of [`Usage::list_counters`].
pub fn get_token_label(measure: &str) -> &str {
    measure.trim_end_matches("_tokens").trim_end_matches("_input")
}

pub fn encode_registry(registry: &Registry) -> String {
    let mut text = String::new();
    prometheus_text::encode(&mut text, registry).expect("a string grows as needed");
    text
}

fn build_labels(name: &'static str, value: &str, second_name: &'static str, second_value: &'static str) -> Labels<2> {
    [(name, value.to_owned().into()), (second_name, second_value.into())]
}
