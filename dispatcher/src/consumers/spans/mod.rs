//! Sends each span to an OTLP collector once the entry that ends it is on disk.

mod collector;
mod convert;
mod messages;

pub(crate) use convert::parse_traceparent;

use super::{ConsumerError, FeedConsumer, retry_until_success};
use crate::blocking::run_blocking;
use crate::consumers::ConsumerContext;
use async_trait::async_trait;
use bytes::Bytes;
use collector::{ExportOutcome, OtlpClient};
use convert::{FinishedSpan, SpanConverter};
use prometheus_client::metrics::counter::Counter;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use tokio_util::task::AbortOnDropHandle;
use turno_config::{Config, ConfigError};
use turno_core::journal::ChangeRecord;
use turno_core::log_task;
use turno_core::repository::Repository;
use turno_core::telemetry::log::acquire_log_permit;
use turno_core::timeline::{SpanDetail, Timeline};
use turno_store::{self as store, StoreError};
use turno_types::id::{JournalOwner, TaskId};
use turno_types::text::escape_hidden;

const MAX_JOURNALS_PER_PAGE: usize = 128;
const MAX_SPANS_PER_REQUEST: usize = 2048;
const MAX_SPANS_PER_REQUEST_WITH_CONTENT: usize = 128;

/// The number of spans that the collector rejected, and that were dropped.
pub(crate) static REJECTED_SPANS: LazyLock<Counter> = LazyLock::new(Counter::default);

pub struct TraceExporter {
    collector: Arc<OtlpClient>,
    converter: Arc<SpanConverter>,
}

impl TraceExporter {
    /// `None` unless the `OTEL_*` variables name a collector.
    pub fn from_env(config: &Config) -> Result<Option<Self>, ConfigError> {
        Ok(OtlpClient::from_env()?.map(|collector| Self {
            collector: collector.into(),
            converter: SpanConverter::from_config(config).into(),
        }))
    }

    /// Bisects a rejected request until the invalid span is isolated, so that no other span is dropped with it.
    async fn export_spans(&self, context: &ConsumerContext, spans: Arc<[FinishedSpan]>) {
        let chunk_size =
            if self.converter.includes_content { MAX_SPANS_PER_REQUEST_WITH_CONTENT } else { MAX_SPANS_PER_REQUEST };
        let mut chunks: Vec<_> = (0..spans.len())
            .step_by(chunk_size)
            .rev()
            .map(|start| start..spans.len().min(start + chunk_size))
            .collect();
        while let Some(chunk) = chunks.pop() {
            let reason =
                match retry_until_success(context, self, || self.send_chunk(spans.clone(), chunk.clone())).await {
                    ExportOutcome::Accepted => continue,
                    ExportOutcome::PartlyAccepted { rejected_count, message } => {
                        self.record_rejection(rejected_count, &message);
                        continue;
                    }
                    ExportOutcome::Rejected(reason) => reason,
                };
            if chunk.len() > 1 {
                let middle = chunk.start.midpoint(chunk.end);
                chunks.extend([middle..chunk.end, chunk.start..middle]);
            } else {
                REJECTED_SPANS.inc();
                if acquire_log_permit("refused span").is_some() {
                    log_task!(WARN, spans[chunk.start].task.id, "a span was dropped: {reason}");
                }
            }
        }
    }

    fn record_rejection(&self, rejected_count: u64, message: &str) {
        REJECTED_SPANS.inc_by(rejected_count);
        if acquire_log_permit("rejected spans").is_some() {
            // The message may quote a span, and logs hold no customer text.
            let message =
                if self.converter.includes_content { "see the collector's log".into() } else { escape_hidden(message) };
            tracing::warn!("the collector rejected {rejected_count} spans in a partial success: {message:.300}");
        }
    }

    async fn send_chunk(
        &self,
        spans: Arc<[FinishedSpan]>,
        chunk: Range<usize>,
    ) -> Result<ExportOutcome, ConsumerError> {
        let collector = self.collector.clone();
        let converter = self.converter.clone();
        // Consumers share their thread with the scheduler, which must not wait for spans to be encoded.
        let send = async move {
            collector.send_spans(spans[chunk].iter().map(|span| converter.convert_span(span)).collect()).await
        };
        Ok(AbortOnDropHandle::new(tokio::spawn(send)).await??)
    }
}

#[async_trait]
impl FeedConsumer for TraceExporter {
    fn get_name(&self) -> &str {
        "spans"
    }

    async fn process_changes(&self, context: &ConsumerContext, records: &[ChangeRecord]) -> Result<(), ConsumerError> {
        let mut new_seq_ranges = BTreeMap::<TaskId, Range<u32>>::new();
        // A submission ends no span.
        for record in records.iter().filter(|record| record.to > 1) {
            if let JournalOwner::Task(task) = JournalOwner::from_log_id(record.log) {
                new_seq_ranges.entry(task).or_insert(record.from..record.to).end = record.to;
            }
        }
        let mut remaining_tasks = &Vec::from_iter(new_seq_ranges)[..];
        while !remaining_tasks.is_empty() {
            let logs = Vec::from_iter(
                remaining_tasks.iter().take(MAX_JOURNALS_PER_PAGE).map(|(task, _)| (task.to_log_id(), 0)),
            );
            let journals = context.repository.read_log_page(&logs).await?;
            let tasks = remaining_tasks.split_off(..journals.len()).expect("a page is a prefix");
            self.export_spans(
                context,
                collect_finished_spans(&context.repository, tasks.to_vec(), journals).await?.into(),
            )
            .await;
        }
        Ok(())
    }
}

/// Returns the spans that were ended by the entries in `new_seq_ranges`.
async fn collect_finished_spans(
    repository: &Repository,
    new_seq_ranges: Vec<(TaskId, Range<u32>)>,
    journals: Vec<store::Result<Vec<Bytes>>>,
) -> Result<Vec<FinishedSpan>, ConsumerError> {
    let build_timelines = move || {
        let timelines = new_seq_ranges.into_iter().zip(journals).filter_map(|((task, new_seqs), entries)| {
            let timeline = entries
                .and_then(|entries| Timeline::from_entries(task, &entries[..entries.len().min(new_seqs.end as usize)]));
            Some((timeline.inspect_err(|error| log_task!(ERROR, task, "{error}")).ok()?, new_seqs))
        });
        timelines.collect::<Vec<_>>()
    };
    let mut finished_spans = Vec::new();
    for (Timeline { task, spans, .. }, new_seqs) in run_blocking(build_timelines).await? {
        let task = Arc::new(task);
        let mut digest = None;
        for span in spans {
            if let SpanDetail::ModelRequest(request) = &span.detail {
                digest = request.snapshot;
            }
            if let Some(end) = span.end.filter(|end| new_seqs.contains(&end.seq)) {
                let snapshot = match &digest {
                    Some(digest) => ignore_corruption(repository.get_snapshot(digest).await)?,
                    None => None,
                };
                finished_spans.push(FinishedSpan { span, ended_at: end.time, task: task.clone(), snapshot });
            }
        }
    }
    Ok(finished_spans)
}

fn ignore_corruption<T>(result: store::Result<T>) -> store::Result<Option<T>> {
    if let Err(StoreError::Corrupt(_)) = result { Ok(None) } else { result.map(Some) }
}
