//! Converts a timeline's spans to OpenTelemetry's GenAI and messaging conventions.
//!
//! Customer text passes through [`SpanBuilder::set_content`] and [`SpanBuilder::set_error`] only.

use super::messages::{self, truncate_text};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Event, Link, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags, TraceId, TraceState,
};
use opentelemetry::{Array, Context, InstrumentationScope, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;
use turno_config::Config;
use turno_core::task::snapshot::AgentSnapshot;
use turno_core::task::{ReviewCause, Task};
use turno_core::timeline::{CallSpan, ModelRequestSpan, ReviewSpan, RunSpan, Span, SpanDetail, WaitCause};
use turno_core::wait_queue::WaitQueueKind;
use turno_types::api::{Outcome, State};
use turno_types::money::Usd;
use turno_types::time::Time;

pub struct FinishedSpan {
    pub span: Span,
    pub ended_at: Time,
    pub task: Arc<Task>,
    pub snapshot: Option<Arc<AgentSnapshot>>,
}

pub struct SpanConverter {
    pub includes_content: bool,
    /// The name of the broker's task queue, in a cluster.
    queue: Option<String>,
    scope: InstrumentationScope,
}

impl SpanConverter {
    pub fn from_config(config: &Config) -> Self {
        Self {
            includes_content: config.telemetry.content,
            queue: config.backend.cluster.as_ref().map(|_| format!("{}.tasks", config.backend.namespace)),
            scope: InstrumentationScope::builder("turno").with_version(env!("CARGO_PKG_VERSION")).build(),
        }
    }

    pub fn convert_span(&self, FinishedSpan { span, ended_at: end, task, snapshot }: &FinishedSpan) -> SpanData {
        let trace_id = TraceId::from_bytes(task.id.get_trace_id());
        let span_id = SpanId::from_bytes(span.id);
        let data = SpanData {
            span_context: SpanContext::new(trace_id, span_id, TraceFlags::SAMPLED, false, TraceState::NONE),
            parent_span_id: span.parent.map_or(SpanId::INVALID, SpanId::from_bytes),
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name: "".into(),
            start_time: to_system_time(span.start),
            end_time: to_system_time(*end),
            attributes: Vec::with_capacity(16),
            dropped_attributes_count: 0,
            events: SpanEvents::default(),
            links: SpanLinks::default(),
            status: Status::Unset,
            instrumentation_scope: self.scope.clone(),
        };
        let mut builder = SpanBuilder { data, converter: self, task, snapshot: snapshot.as_deref() };
        match &span.detail {
            SpanDetail::Run(run) => builder.describe_run(run),
            SpanDetail::ModelRequest(request) => builder.describe_model_request(request),
            SpanDetail::Call(call) => builder.describe_call(call),
            SpanDetail::Review(review) => builder.describe_review(review),
            SpanDetail::Wait(cause) => builder.describe_wait(cause),
            SpanDetail::LateResult(call) => builder.describe_late_result(call),
        }
        builder.data
    }
}

struct SpanBuilder<'a> {
    data: SpanData,
    converter: &'a SpanConverter,
    task: &'a Task,
    snapshot: Option<&'a AgentSnapshot>,
}

impl SpanBuilder<'_> {
    fn describe_run(&mut self, run: &RunSpan) {
        let task = self.task;
        self.set_operation("invoke_agent", &task.submission.agent);
        if let Some(batch) = task.id.get_batch_id() {
            self.set_attribute("turno.batch.id", batch.to_string());
        }
        self.set_attribute("turno.run.began", run.start_event_kind);
        self.set_attribute("turno.run.by", run.actor.clone());
        self.set_attribute("turno.state", <&str>::from(run.status.state));
        // Not under the standard names, which viewers sum over a trace.
        self.set_attribute("turno.run.input_tokens", run.usage.count_prompt_tokens() as i64);
        self.set_attribute("turno.run.output_tokens", run.usage.output_tokens as i64);
        self.set_attribute("turno.run.cost_usd", f64::from(run.cost));
        self.set_content("turno.task.key", || task.submission.key.clone());
        self.set_content("gen_ai.input.messages", || run.input.as_deref().map(messages::serialize_prompt));
        self.set_content("gen_ai.output.messages", || run.answer.as_deref().map(messages::serialize_answer));
        // Phoenix lists traces by these two.
        self.set_content("input.value", || run.input.as_deref().map(truncate_text));
        self.set_content("output.value", || run.answer.as_deref().map(truncate_text));
        if run.status.state == State::Completed {
            self.data.status = Status::Ok;
        }
        match run.status.reason.filter(|_| run.status.state == State::Failed) {
            Some(reason) => self.set_error(reason.into(), run.end_reason.as_deref()),
            None => self.set_content("turno.detail", || run.end_reason.as_deref().map(truncate_text)),
        }
        let traceparent =
            task.submission.traceparent.as_deref().filter(|_| self.data.parent_span_id == SpanId::INVALID);
        self.data.links.links.extend(traceparent.and_then(parse_traceparent).map(Link::with_context));
    }

    fn describe_model_request(&mut self, request: &ModelRequestSpan) {
        let task = self.task;
        let model = self.snapshot.map_or("(unknown)", |snapshot| &snapshot.model);
        self.set_operation("chat", model);
        self.data.span_kind = SpanKind::Client;
        self.set_attribute("gen_ai.provider.name", "anthropic");
        self.set_attribute("gen_ai.request.model", model.to_owned());
        self.set_content("gen_ai.input.messages", || {
            Some(messages::serialize_input(&request.new_messages, &task.calls))
        });
        match &request.result {
            Some(Ok(response)) => {
                let usage = response.get_usage();
                self.set_attribute("gen_ai.request.max_tokens", i64::from(response.max_tokens));
                self.set_attribute("gen_ai.response.id", response.id.clone());
                self.set_attribute("gen_ai.response.finish_reasons", to_string_array([response.stop_reason.clone()]));
                self.set_attribute("gen_ai.usage.input_tokens", usage.count_prompt_tokens() as i64);
                self.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens as i64);
                self.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cache_read_input_tokens as i64);
                self.set_attribute("gen_ai.usage.cache_write.input_tokens", usage.cache_creation_input_tokens as i64);
                self.set_cost(response.cost);
                self.data.status = Status::Ok;
                self.set_content("gen_ai.output.messages", || Some(messages::serialize_output(response)));
            }
            Some(Err(error)) => {
                self.set_cost(error.cost);
                self.set_error(error.reason.into(), Some(&error.message));
            }
            None => {}
        }
    }

    fn describe_call(&mut self, call: &CallSpan) {
        let tool = &*call.indexed_tool_name;
        self.set_operation("execute_tool", tool);
        self.set_attribute("gen_ai.tool.name", tool.to_owned());
        self.set_attribute("gen_ai.tool.type", "function");
        self.set_attribute("gen_ai.tool.call.id", call.tool_use_id.clone());
        self.set_call_outcome(call);
        self.set_content("turno.call.asked_for", || (*call.tool != *tool).then(|| truncate_text(&call.tool)));
        self.set_content("gen_ai.tool.call.arguments", || Some(truncate_text(call.input.as_str())));
        if let Some(effect) = call.effect {
            self.set_attribute("turno.call.effect", effect.to_string());
        }
        if !call.approvers.is_empty() {
            self.set_attribute("turno.call.approvers", to_string_array(call.approvers.clone()));
            self.set_attribute("turno.call.edited", call.is_edited);
        }
        self.set_attribute("turno.call.attempts", call.attempts.len() as i64);
        let mut running_seconds = 0.0;
        for attempt in &call.attempts {
            let end = attempt.end.unwrap_or(attempt.start);
            running_seconds += end.duration_since(attempt.start).as_secs_f64();
            if let Some(error) = &attempt.error {
                let mut attributes = vec![KeyValue::new("error.type", <&str>::from(error.kind))];
                attributes.extend(
                    self.converter
                        .includes_content
                        .then(|| KeyValue::new("turno.detail", truncate_text(&error.message))),
                );
                self.data.events.events.push(Event::new("attempt failed", to_system_time(end), attributes, 0));
            }
        }
        self.set_attribute("turno.call.running_seconds", running_seconds);
        if !matches!(call.outcome, Outcome::Ok | Outcome::Skipped | Outcome::Cancelled) {
            self.set_error(call.outcome.into(), call.output.as_ref().map(|output| &*output.text));
        }
    }

    fn describe_late_result(&mut self, call: &CallSpan) {
        self.data.name = "late result".into();
        self.set_call_outcome(call);
    }

    fn set_call_outcome(&mut self, call: &CallSpan) {
        if call.outcome == Outcome::Ok {
            self.data.status = Status::Ok;
        }
        self.set_attribute("turno.call.id", call.id.to_string());
        self.set_attribute("turno.call.outcome", <&str>::from(call.outcome));
        self.set_content("gen_ai.tool.call.result", || call.output.as_ref().map(|output| truncate_text(&output.text)));
    }

    fn describe_review(&mut self, review: &ReviewSpan) {
        self.set_wait_reason(review.kind.into());
        self.set_attribute("turno.request.id", review.id.to_string());
        if let Some((_, verdict)) = review.verdicts.last() {
            self.set_attribute("turno.request.verdict", <&str>::from(verdict));
            self.set_attribute(
                "turno.request.decided_by",
                to_string_array(review.verdicts.iter().map(|(name, _)| name.clone())),
            );
        }
        self.set_content("turno.detail", || match &review.cause {
            ReviewCause::Approval(approval) => {
                Some(truncate_text(approval.summary.as_ref().unwrap_or(&approval.reason)))
            }
            ReviewCause::UnknownOutcome(detail) => Some(truncate_text(detail)),
        });
    }

    fn describe_wait(&mut self, cause: &WaitCause) {
        match cause {
            WaitCause::Queue { .. } => {
                self.set_wait_reason("queue");
                if let Some(queue) = &self.converter.queue {
                    self.data.span_kind = SpanKind::Client;
                    self.set_attribute("messaging.system", "rabbitmq");
                    self.set_attribute("messaging.operation.name", "receive");
                    self.set_attribute("messaging.operation.type", "receive");
                    self.set_attribute("messaging.destination.name", queue.clone());
                }
            }
            WaitCause::Suspended { reason, queue, detail } => {
                self.set_wait_reason(reason.into());
                if let Some(queue) = queue {
                    self.set_attribute("turno.wait.line", queue.kind.to_string());
                    if queue.kind == WaitQueueKind::RateLimit {
                        self.set_attribute("turno.wait.limit", queue.get_limit_name().to_owned());
                    }
                }
                self.set_content("turno.detail", || detail.as_deref().map(truncate_text));
            }
            WaitCause::LeaseExpired(worker) => {
                self.set_wait_reason("lost_worker");
                self.set_attribute("turno.worker", worker.clone());
            }
        }
    }

    fn set_wait_reason(&mut self, reason: &'static str) {
        self.data.name = ["wait ", reason].concat().into();
        self.set_attribute("turno.wait.reason", reason);
        // Without it, Phoenix shows a span of an unknown kind.
        self.set_attribute("openinference.span.kind", "CHAIN");
    }

    fn set_operation(&mut self, operation: &'static str, target: &str) {
        self.data.name = [operation, " ", target].concat().into();
        self.set_attribute("gen_ai.operation.name", operation);
        self.set_attribute("gen_ai.agent.name", self.task.submission.agent.clone());
        self.set_attribute("gen_ai.conversation.id", self.task.id.to_string());
    }

    fn set_cost(&mut self, cost: Usd) {
        self.set_attribute("turno.cost_usd", f64::from(cost));
    }

    fn set_error(&mut self, kind: &'static str, detail: Option<&str>) {
        self.set_attribute("error.type", kind);
        self.data.status = Status::error(
            detail.filter(|_| self.converter.includes_content).map_or_else(|| kind.into(), truncate_text),
        );
    }

    fn set_content(&mut self, key: &'static str, text: impl FnOnce() -> Option<String>) {
        if let Some(text) = self.converter.includes_content.then(text).flatten() {
            self.set_attribute(key, text);
        }
    }

    fn set_attribute(&mut self, key: &'static str, value: impl Into<Value>) {
        self.data.attributes.push(KeyValue::new(key, value));
    }
}

/// Returns `None` for a header that W3C Trace Context requires ignoring.
pub fn parse_traceparent(traceparent: &str) -> Option<SpanContext> {
    let headers = HashMap::from([("traceparent".to_owned(), traceparent.to_owned())]);
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
    Some(context.span().span_context().clone()).filter(SpanContext::is_valid)
}

fn to_string_array(texts: impl IntoIterator<Item = String>) -> Value {
    Value::Array(Array::String(texts.into_iter().map(Into::into).collect()))
}

fn to_system_time(time: Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + time.duration_since(Time::default())
}
