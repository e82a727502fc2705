//! A mock OTLP collector that records the spans that it accepts.

use super::wait_until;
use crate::support::mock_api::LoopbackServer;
use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
pub use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::sync::Arc;
use turno_types::id::TaskId;

pub struct MockCollector {
    server: LoopbackServer,
    state: Arc<Mutex<CollectorState>>,
}

type Script = Box<dyn Fn(&[Span]) -> u16 + Send>;

#[derive(Default)]
struct CollectorState {
    script: Option<Script>,
    spans: Vec<Span>,
    /// The headers of the latest request.
    headers: HeaderMap,
    resource: Value,
}

impl MockCollector {
    pub fn start_server() -> Self {
        let state = Arc::<Mutex<CollectorState>>::default();
        let handler_state = state.clone();
        let handle_export = async move |headers: HeaderMap, body: Bytes| {
            let mut state = handler_state.lock();
            let mut spans = Vec::new();
            for resource_spans in ExportTraceServiceRequest::decode(body).unwrap().resource_spans {
                state.resource = convert_attributes(&resource_spans.resource.unwrap().attributes);
                spans.extend(resource_spans.scope_spans.into_iter().flat_map(|scope| scope.spans));
            }
            let status = state.script.as_ref().map_or(200, |script| script(&spans));
            state.spans.extend(spans.into_iter().filter(|_| status == 200));
            state.headers = headers;
            StatusCode::from_u16(status).unwrap()
        };
        Self { server: LoopbackServer::serve_routes(Router::new().route("/v1/traces", post(handle_export))), state }
    }

    pub fn get_url(&self) -> &str {
        &self.server.url
    }

    /// Sets the function that returns the HTTP status of each later request.
    pub fn set_script(&self, script: impl Fn(&[Span]) -> u16 + Send + 'static) {
        self.state.lock().script = Some(Box::new(script));
    }

    pub fn get_headers(&self) -> HeaderMap {
        self.state.lock().headers.clone()
    }

    pub fn get_resource(&self) -> Value {
        self.state.lock().resource.clone()
    }

    /// Returns the task's spans, deduplicated and sorted by start time. Panics if duplicates differ.
    pub fn list_spans(&self, task: TaskId) -> Vec<Span> {
        let mut unique = BTreeMap::new();
        let trace_id = task.get_trace_id();
        for span in self.state.lock().spans.iter().filter(|span| span.trace_id == trace_id) {
            assert_eq!(unique.entry(span.span_id.clone()).or_insert_with(|| span.clone()), span);
        }
        let mut spans: Vec<_> = unique.into_values().collect();
        spans.sort_by_key(|span| span.start_time_unix_nano);
        spans
    }

    /// Waits until `task` has at least `count` spans whose names start with `name_prefix`, and returns them.
    pub async fn wait_for_spans(&self, task: TaskId, name_prefix: &str, count: usize) -> Vec<Span> {
        wait_until(&format!("{count} spans named {name_prefix}"), async || {
            let (matching, others): (Vec<_>, _) =
                self.list_spans(task).into_iter().partition(|span| span.name.starts_with(name_prefix));
            if matching.len() >= count {
                Ok(matching)
            } else {
                Err(Vec::from_iter(others.into_iter().map(|span| span.name)))
            }
        })
        .await
    }
}

/// Converts OTLP attributes to a JSON object.
pub fn convert_attributes(pairs: &[KeyValue]) -> Value {
    fn convert_value(value: &AnyValue) -> Value {
        match value.value.clone().unwrap() {
            any_value::Value::StringValue(text) => text.into(),
            any_value::Value::BoolValue(flag) => flag.into(),
            any_value::Value::IntValue(number) => number.into(),
            any_value::Value::DoubleValue(number) => number.into(),
            any_value::Value::ArrayValue(list) => list.values.iter().map(convert_value).collect(),
            other => panic!("no attribute should be {other:?}"),
        }
    }
    Map::from_iter(pairs.iter().map(|pair| (pair.key.clone(), convert_value(pair.value.as_ref().unwrap())))).into()
}
