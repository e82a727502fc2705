//! A client of the OTLP collector that the standard `OTEL_*` variables configure.
//!
//! The exporter is called directly, since the SDK's batch processor drops spans when it is full.

use async_trait::async_trait;
use axum::http::{Request, Response, StatusCode};
use bytes::Bytes;
use opentelemetry::{Key, KeyValue};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{RetryPolicy, SpanExporter, WithHttpConfig};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTracePartialSuccess, ExportTraceServiceResponse};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter as _};
use parking_lot::Mutex;
use prost::Message;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use turno_config::ConfigError;
use turno_types::text::describe_root_cause;

/// Within the default limit of common collectors.
const MAX_REQUEST_BYTES: usize = 4 << 20;

pub struct OtlpClient {
    exporter: SpanExporter,
    http: Arc<RecordingHttpClient>,
}

/// A failure that is not caused by the spans, so the request should be retried.
#[derive(Debug, thiserror::Error)]
pub enum CollectorError {
    #[error("the collector is unreachable: {0}")]
    Unreachable(String),
    #[error("the collector answers {0}")]
    Status(StatusCode),
    /// The collector rejected a request with no spans.
    #[error("{0}")]
    Misconfigured(String),
}

pub enum ExportOutcome {
    Accepted,
    /// The collector kept the other spans, and does not say which it rejected. OTLP forbids sending them again.
    PartlyAccepted {
        rejected_count: u64,
        message: String,
    },
    /// Sending the same spans again would not help.
    Rejected(String),
}

impl OtlpClient {
    pub fn from_env() -> Result<Option<Self>, ConfigError> {
        let is_disabled =
            read_env_variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let is_otlp = |names: String| names.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp"));
        let is_enabled = !is_disabled && read_env_variable("OTEL_TRACES_EXPORTER").is_none_or(is_otlp);
        let Some((name, endpoint)) = read_otlp_setting("ENDPOINT").filter(|_| is_enabled) else { return Ok(None) };
        let url = reqwest::Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| ConfigError(format!("{name} must be a URL such as http://localhost:4318")))?;
        if let Some((name, protocol)) =
            read_otlp_setting("PROTOCOL").filter(|(_, protocol)| protocol != "http/protobuf")
        {
            return Err(ConfigError(format!(
                "{name} is {protocol:?}, and Turno sends spans only as http/protobuf; set it so, with the collector's \
                 HTTP port (usually 4318), or set OTEL_TRACES_EXPORTER=none"
            )));
        }
        let timeout = read_otlp_setting("TIMEOUT").map_or(Ok(10_000), |(name, millis)| {
            millis
                .parse()
                .map_err(|_| ConfigError(format!("{name} is {millis:?}; it must be a number of milliseconds")))
        })?;

        let mut client = turno_config::http::create_client_builder().no_decompression();
        if timeout > 0 {
            client = client.timeout(Duration::from_millis(timeout));
        }
        if url.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        let to_config_error =
            |error: &dyn Error| ConfigError(format!("spans cannot be exported: {}", describe_root_cause(error)));
        let http = Arc::new(RecordingHttpClient {
            client: client.build().map_err(|error| to_config_error(&error))?,
            last_response: None.into(),
        });
        let mut exporter = SpanExporter::builder()
            .with_http()
            .with_shared_http_client(http.clone())
            .with_retry_policy(RetryPolicy::disabled())
            .with_max_request_body_size(MAX_REQUEST_BYTES)
            .build()
            .map_err(|error| to_config_error(&error))?;
        exporter.set_resource(&build_resource());
        Ok(Some(Self { exporter, http }))
    }

    /// Must not be called concurrently, because the HTTP client records only the last response.
    pub async fn send_spans(&self, spans: Vec<SpanData>) -> Result<ExportOutcome, CollectorError> {
        let outcome = self.export_spans(spans).await?;
        // If an empty request is also rejected, the endpoint is not a working collector and the spans are not the
        // cause.
        if let ExportOutcome::Rejected(_) = outcome
            && let ExportOutcome::Rejected(reason) = self.export_spans(Vec::new()).await?
        {
            return Err(CollectorError::Misconfigured(reason));
        }
        Ok(outcome)
    }

    async fn export_spans(&self, spans: Vec<SpanData>) -> Result<ExportOutcome, CollectorError> {
        *self.http.last_response.lock() = None;
        let span_count = spans.len() as i64;
        let result = self.exporter.export(spans).await;
        let Some(response) = self.http.last_response.lock().take().transpose()? else {
            return Ok(ExportOutcome::Rejected(format!("it is larger than {MAX_REQUEST_BYTES} bytes")));
        };
        if result.is_ok() {
            let decoded = ExportTraceServiceResponse::decode(response.into_body()).unwrap_or_default();
            let ExportTracePartialSuccess { rejected_spans, error_message } =
                decoded.partial_success.unwrap_or_default();
            return Ok(match rejected_spans.clamp(0, span_count) as u64 {
                0 => ExportOutcome::Accepted,
                rejected_count => ExportOutcome::PartlyAccepted { rejected_count, message: error_message },
            });
        }
        let status = response.status();
        let error = CollectorError::Status(status);
        if matches!(status.as_u16(), 400 | 413 | 422) {
            Ok(ExportOutcome::Rejected(error.to_string()))
        } else {
            Err(error)
        }
    }
}

/// Records the result of the last request, which the exporter reports only as a string.
#[derive(Debug)]
struct RecordingHttpClient {
    client: reqwest::Client,
    last_response: Mutex<Option<Result<Response<Bytes>, CollectorError>>>,
}

#[async_trait]
impl HttpClient for RecordingHttpClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let response = self.client.send_bytes(request).await;
        let to_collector_error = |error: &HttpError| CollectorError::Unreachable(describe_root_cause(&**error));
        *self.last_response.lock() = Some(response.as_ref().cloned().map_err(to_collector_error));
        response
    }
}

fn build_resource() -> Resource {
    let builder = Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let name = Resource::builder().build().get(&Key::new("service.name"));
    match name.filter(|name| !name.as_str().starts_with("unknown_service")) {
        Some(_) => builder.build(),
        None => builder.with_service_name("turno").build(),
    }
}

/// Returns the name and value of the variable for traces, or else of the one for all signals.
fn read_otlp_setting(suffix: &str) -> Option<(String, String)> {
    let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"), format!("OTEL_EXPORTER_OTLP_{suffix}")];
    names.into_iter().find_map(|name| read_env_variable(&name).map(|value| (name, value)))
}

fn read_env_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
