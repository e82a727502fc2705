//! A task's server-sent events.

use super::{ApiResponse, Client, build_protocol_error};
use crate::error::Result;
use bytes::Bytes;
use reqwest::{Method, RequestBuilder};
use sse_core::{SseDecoder, SseEvent};
use std::num::NonZeroUsize;
use turno_types::api::TaskUpdate;
use turno_types::id::TaskId;

/// An event holds a whole task, and so may be as large as a request to the model.
const MAX_EVENT_BYTES: NonZeroUsize = NonZeroUsize::new(256 << 20).unwrap();

pub struct TaskEventStream {
    response: ApiResponse,
    decoder: SseDecoder,
    buffer: Bytes,
}

impl Client {
    /// Skips the journal entries up to and including the sequence number `after`.
    pub async fn stream_task_events(&self, task: TaskId, after: Option<u32>) -> Result<TaskEventStream> {
        let resume = |request: RequestBuilder| {
            Ok(after.iter().fold(request, |request, seq| request.header("last-event-id", *seq)))
        };
        let mut response = self.send_request(Method::GET, &format!("/v1/tasks/{task}/events"), resume).await?;
        // The stream is resumable, so it must not delay the shutdown of an embedded server.
        response.connection.shared_lock = None;
        Ok(TaskEventStream { response, decoder: SseDecoder::with_limit(MAX_EVENT_BYTES), buffer: Bytes::new() })
    }
}

impl TaskEventStream {
    /// `None` when the stream ends or breaks. Safe to cancel.
    pub async fn next_update(&mut self) -> Result<Option<TaskUpdate>> {
        loop {
            while let Some(event) = self.decoder.next(&mut self.buffer) {
                let url = &self.response.connection.url;
                let SseEvent::Message(event) = event.map_err(|error| build_protocol_error(url, error))? else {
                    continue;
                };
                let update = match &*event.event {
                    "journal" => serde_json::from_str(&event.data).map(TaskUpdate::Journal),
                    "text" => serde_json::from_str(&event.data).map(TaskUpdate::Text),
                    "task" => serde_json::from_str(&event.data).map(TaskUpdate::Task),
                    _ => continue,
                };
                return update.map(Some).map_err(|error| build_protocol_error(url, error));
            }
            let Ok(Some(chunk)) = self.response.read_chunk().await else { return Ok(None) };
            self.buffer = chunk;
        }
    }
}
