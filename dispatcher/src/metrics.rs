//! Cluster metrics for Prometheus. They are read from counters and index heads, so the cost of a scrape is independent
//! of the number of tasks. Every dispatcher reports the same values.

use crate::consumers::{self, ConsumerContext, ConsumerStatus};
use crate::index_scans::scan_group_heads;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use strum::VariantArray;
use turno_config::Config;
use turno_core::keys::{self, ReadyMember, ReviewMember, TaskStatus};
use turno_core::repository::Repository;
use turno_core::repository::heartbeat::Heartbeat;
use turno_core::telemetry::metrics::{WORKER_METRICS, encode_registry, get_token_label};
use turno_store::{IndexRange, Result};
use turno_types::api::{Reason, ReviewKind, State};
use turno_types::money::Usd;

type Counters = BTreeMap<String, i64>;

pub(crate) async fn collect_metrics(
    config: &Config,
    repository: &Repository,
    consumer_context: &ConsumerContext,
) -> Result<String> {
    let (tasks, calls, usage, requests, suspensions, heartbeats, consumer_statuses) = tokio::try_join!(
        repository.get_counters(keys::TASKS),
        repository.get_counters(keys::CALLS),
        repository.get_counters(keys::USAGE),
        repository.get_counters(keys::REVIEWS),
        repository.list_suspensions(),
        Heartbeat::load_all(repository),
        consumers::list_consumer_statuses(consumer_context),
    )?;
    let mut builder = MetricsBuilder(Registry::default());
    builder.add_tasks(config, &tasks);
    builder.add_backlog(repository, &tasks).await?;
    builder.add_reviews(repository, &requests).await?;
    builder.add_calls(&calls);
    builder.add_usage(&usage);
    builder.add_suspensions(&suspensions);
    builder.add_workers(&heartbeats);
    builder.add_consumers(&consumer_statuses);
    WORKER_METRICS.register_metrics(&mut builder.0);
    Ok(encode_registry(&builder.0))
}

struct MetricsBuilder(Registry);

/// The series of one gauge. Adding 0 makes a series exist, so that an alert can tell "none" from "no data".
struct Series<const N: usize> {
    labels: [&'static str; N],
    family: Family<[(&'static str, String); N], Gauge<f64, AtomicU64>>,
}

impl<const N: usize> Series<N> {
    fn add(&self, values: [&str; N], amount: f64) {
        self.family
            .get_or_create(&std::array::from_fn(|index| (self.labels[index], values[index].into())))
            .inc_by(amount);
    }
}

impl MetricsBuilder {
    fn add_tasks(&mut self, config: &Config, counters: &Counters) {
        let tasks = self.register_series("tasks", "Tasks in the store", ["agent", "state", "reason"]);
        for agent in config.agents.keys() {
            State::VARIANTS.iter().for_each(|state| tasks.add([agent, state.into(), ""], 0.0));
        }
        for (name, count) in counters {
            if let Some((agent, TaskStatus { state, reason })) = TaskStatus::parse_counter_name(name) {
                tasks.add([agent, state.into(), reason.map_or("", Into::into)], *count as f64);
            }
        }
    }

    /// The queued tasks, less those that their batch holds back.
    async fn add_backlog(&mut self, repository: &Repository, tasks: &Counters) -> Result<()> {
        let get_count = |counters: &Counters, name: &str| counters.get(name).copied().unwrap_or_default();
        let is_queued = |name: &&String| {
            TaskStatus::parse_counter_name(name).is_some_and(|(_, status)| status.state == State::Queued)
        };
        let mut backlog: i64 = tasks.keys().filter(is_queued).map(|name| get_count(tasks, name)).sum();
        let mut scans = Vec::new();
        for head in scan_group_heads(repository, keys::READY, |member| &member[..16]).await? {
            let batch_id = ReadyMember::parse(&head).and_then(|ready| ready.task.get_batch_id());
            let mut last_row = 0;
            if let Some(id) = batch_id {
                let (batch, counters) =
                    tokio::try_join!(repository.get_batch(id), repository.get_counters(keys::format_batch_group(id)))?;
                let startable_count = if batch.is_open { batch.to_view(&counters).counts[&State::Queued] } else { 0 };
                backlog -= get_count(&counters, State::Queued.into()) - i64::from(startable_count);
                last_row = batch.get_last_startable_row();
                if startable_count == 0 {
                    continue;
                }
            }
            // Started tasks sort before unstarted ones, so the oldest may be at the head of either part of a partition.
            let partition_range = ReadyMember::get_partition_range(batch_id, last_row);
            let unstarted_prefix = [&ReadyMember::get_partition_prefix(batch_id)[..], &[1]].concat();
            scans.extend([
                partition_range.clone().end_before(&unstarted_prefix).scan_first(1),
                partition_range.start_after(&unstarted_prefix).scan_first(1),
            ]);
        }
        let heads = repository.store.scan_indexes(&scans).await?;
        let heads = repository
            .load_tasks(heads.iter().flatten().filter_map(|first| Some(ReadyMember::parse(first)?.task)))
            .await?;
        let since =
            heads.iter().filter(|task| task.get_state() == State::Queued).map(|task| task.status_changed_at).min();
        let age = since.map_or(Duration::ZERO, |since| repository.now().duration_since(since));
        self.add_gauge("backlog_tasks", "Queued tasks that wait only for a worker", backlog.max(0) as f64);
        self.add_gauge("oldest_queued_task_age_seconds", "Age of the oldest task in the backlog", age.as_secs_f64());
        Ok(())
    }

    async fn add_reviews(&mut self, repository: &Repository, counters: &Counters) -> Result<()> {
        let open = self.register_series("open_requests", "Open approvals and in-doubt writes", ["kind"]);
        let ages = self.register_series("oldest_open_request_age_seconds", "Age of the oldest open review", ["kind"]);
        for kind in ReviewKind::VARIANTS {
            let name = kind.into();
            let oldest =
                repository.scan_index(IndexRange::from_index(ReviewMember::format_index(*kind)).scan_first(1)).await?;
            let age = oldest
                .first()
                .and_then(|oldest| Some(repository.now().duration_since(ReviewMember::parse(oldest)?.opened_at)));
            open.add([name], counters.get(name).copied().unwrap_or_default() as f64);
            ages.add([name], age.unwrap_or_default().as_secs_f64());
        }
        Ok(())
    }

    fn add_calls(&mut self, counters: &Counters) {
        let calls = self.register_series("calls", "Calls of the tasks in the store", ["tool", "outcome"]);
        for (tool, outcome, count) in split_counters(counters) {
            calls.add([tool, outcome], count as f64);
        }
    }

    fn add_usage(&mut self, counters: &Counters) {
        let tokens = self.register_series("tokens", "Tokens used by the tasks in the store", ["agent", "kind"]);
        let cost = self.register_series("cost_usd", "What the tasks in the store have cost", ["agent"]);
        for (agent, measure, amount) in split_counters(counters) {
            match measure {
                keys::COST => cost.add([agent], Usd(amount).into()),
                _ => tokens.add([agent, get_token_label(measure)], amount as f64),
            }
        }
    }

    fn add_suspensions(&mut self, suspensions: &[turno_types::api::SuspensionView]) {
        let stops = self.register_series("stops", "Pauses and outages in force", ["reason", "tool"]);
        [Reason::Paused, Reason::Model, Reason::Tool].iter().for_each(|reason| stops.add([reason.into(), ""], 0.0));
        for suspension in suspensions {
            stops.add([suspension.reason.into(), suspension.tool.as_deref().unwrap_or_default()], 1.0);
        }
    }

    fn add_workers(&mut self, heartbeats: &BTreeMap<String, Heartbeat>) {
        let sum = |part: fn(&Heartbeat) -> u32| heartbeats.values().map(|heartbeat| f64::from(part(heartbeat))).sum();
        self.add_gauge("workers", "Workers whose lease has not expired", heartbeats.len() as f64);
        self.add_gauge("slots", "Total task slots of all workers", sum(|heartbeat| heartbeat.slot_count));
        self.add_gauge(
            "busy_slots",
            "Slots in use at each worker's last heartbeat",
            sum(|heartbeat| heartbeat.busy_slot_count),
        );
    }

    fn add_consumers(&mut self, consumer_statuses: &[ConsumerStatus]) {
        let lag =
            self.register_series("feed_lag_seconds", "The age of the oldest commit that is yet to be read", ["reader"]);
        let stalled =
            self.register_series("feed_held_up", "1 while a feed consumer's destination is failing", ["reader"]);
        for consumer in consumer_statuses {
            lag.add([&consumer.name], consumer.lag.as_secs_f64());
            stalled.add([&consumer.name], consumer.is_stalled.into());
        }
        let help = "Spans that this process dropped because the collector rejected them";
        self.0.register("turno_refused_spans", help, consumers::spans::REJECTED_SPANS.clone());
    }

    fn add_gauge(&mut self, name: &str, help: &str, value: f64) {
        self.register_series(name, help, []).add([], value);
    }

    fn register_series<const N: usize>(&mut self, name: &str, help: &str, labels: [&'static str; N]) -> Series<N> {
        let family = Family::default();
        self.0.register(format!("turno_{name}"), help, family.clone());
        Series { labels, family }
    }
}

/// Splits counters named `SCOPE/MEASURE`.
fn split_counters(counters: &Counters) -> impl Iterator<Item = (&str, &str, i64)> {
    counters.iter().filter_map(|(name, count)| name.rsplit_once('/').map(|(scope, measure)| (scope, measure, *count)))
}
