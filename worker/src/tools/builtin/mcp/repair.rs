//! Repairs an MCP server's messages before the MCP client parses them.
//!
//! The client drops a message that has a lone surrogate or invalid UTF-8, and the call would wait for its timeout.

use crate::tools::output_budget::{OutputBudget, OutputReservation};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::header::{HeaderName, HeaderValue};
use rmcp::model::ClientJsonRpcMessage;
use rmcp::transport::common::client_side_sse::BoxedSseResponse;
use rmcp::transport::streamable_http_client::{StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse};
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::ChildStdout;
use tokio_util::io::StreamReader;
use turno_types::json::replace_lone_surrogates;

/// Wraps a server's stdout. It pauses at a large message until `budget` has memory for it, and passes on a line longer
/// than `max_line_bytes` in parts, for the client to reject.
pub fn repair_stdout(
    stdout: ChildStdout,
    max_line_bytes: usize,
    budget: Arc<OutputBudget>,
) -> impl AsyncRead + Send + Unpin {
    let lines = stream::try_unfold(BufReader::new(stdout), move |mut reader| {
        let reservation = OutputReservation::new(budget.clone());
        async move {
            let mut line = Vec::new();
            if (&mut reader).take(max_line_bytes as u64).read_until(b'\n', &mut line).await? == 0 {
                return io::Result::Ok(None);
            }
            reservation.reserve_bytes(line.len()).await;
            let repaired = replace_lone_surrogates(&String::from_utf8_lossy(&line)).into_owned();
            Ok(Some((Bytes::from(repaired), reader)))
        }
    });
    StreamReader::new(lines.boxed())
}

/// An HTTP client that repairs the events of a streamed response.
#[derive(Clone)]
pub struct RepairingHttpClient(pub reqwest::Client);

type Headers = HashMap<HeaderName, HeaderValue>;
type TransportResult<T> = Result<T, StreamableHttpError<reqwest::Error>>;

impl StreamableHttpClient for RepairingHttpClient {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session_id: Option<Arc<str>>,
        auth_header: Option<String>,
        headers: Headers,
    ) -> TransportResult<StreamableHttpPostResponse> {
        Ok(match self.0.post_message(uri, message, session_id, auth_header, headers).await? {
            StreamableHttpPostResponse::Sse(events, session_id) => {
                StreamableHttpPostResponse::Sse(repair_events(events), session_id)
            }
            response => response,
        })
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session_id: Option<Arc<str>>,
        last_event_id: Option<String>,
        auth_header: Option<String>,
        headers: Headers,
    ) -> TransportResult<BoxedSseResponse> {
        self.0.get_stream(uri, session_id, last_event_id, auth_header, headers).await.map(repair_events)
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session_id: Arc<str>,
        auth_header: Option<String>,
        headers: Headers,
    ) -> TransportResult<()> {
        self.0.delete_session(uri, session_id, auth_header, headers).await
    }
}

fn repair_events(events: BoxedSseResponse) -> BoxedSseResponse {
    let repaired_events = events.map_ok(|mut event| {
        event.data = event.data.map(|data| replace_lone_surrogates(&data).into_owned());
        event
    });
    repaired_events.boxed()
}
