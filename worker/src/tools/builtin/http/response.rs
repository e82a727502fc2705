//! Reads an HTTP response into bounded text. The HTTP client decompresses it and decodes its charset.

use crate::tools::call::format_error_chain;
use crate::tools::output::{BoundedBuffer, RawOutput};
use crate::tools::output_budget::OutputReservation;
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Response, StatusCode};
use tokio::time::{Instant, timeout_at};

pub struct DecodedResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: RawOutput,
    /// Why the body ended early, if it did.
    pub read_error: Option<String>,
}

/// Limits on the decompressed body, in bytes.
#[derive(Clone, Copy)]
pub struct BodyLimits {
    pub max_bytes: usize,
    /// Applies to a body that starts like a JSON object, which may report a failure at its very end.
    pub max_object_bytes: usize,
}

impl BodyLimits {
    pub fn from_max_bytes(max_bytes: usize) -> Self {
        Self { max_bytes, max_object_bytes: max_bytes }
    }
}

/// Time spent waiting for `reservation` is added to `deadline`, since the server has not caused it.
pub async fn read_response(
    mut response: Response,
    limits: BodyLimits,
    mut deadline: Instant,
    reservation: Option<&OutputReservation>,
) -> DecodedResponse {
    let content_length = response.content_length();
    let mut buffer = BoundedBuffer::new(limits.max_object_bytes);
    let mut read_error = None;
    while !buffer.has_overflowed && read_error.is_none() {
        match timeout_at(deadline, response.chunk()).await {
            Ok(Ok(Some(chunk))) => buffer.push_chunk(&chunk),
            Ok(Ok(None)) => break,
            Ok(Err(error)) => read_error = Some(format_error_chain(&error.without_url())),
            Err(_) => read_error = Some("the tool's timeout expired".into()),
        }
        if buffer.bytes.len() > limits.max_bytes && !starts_like_object(&buffer.bytes) {
            buffer.truncate_to(limits.max_bytes);
        }
        if let Some(reservation) = reservation {
            deadline += reservation.reserve_bytes(buffer.bytes.len()).await;
        }
    }

    let headers = std::mem::take(response.headers_mut());
    let mut buffered_response = http::Response::new(std::mem::take(&mut buffer.bytes));
    buffered_response.headers_mut().extend(headers.get(CONTENT_TYPE).map(|value| (CONTENT_TYPE, value.clone())));
    let text = Response::from(buffered_response).text().await.expect("a buffered body is always readable");

    let received_byte_count = buffer.received_byte_count;
    let is_complete = !buffer.has_overflowed && read_error.is_none();
    let mut body = buffer.into_raw_output(text, || {
        let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let size = match content_length {
            Some(length) => length.to_string(),
            None if is_complete => received_byte_count.to_string(),
            None => format!("at least {received_byte_count}"),
        };
        format!("{}, {size} bytes", media_type.unwrap_or("application/octet-stream"))
    });
    body.is_truncated |= read_error.is_some();
    DecodedResponse { status: response.status(), headers, body, read_error }
}

/// A byte order mark, or half of a UTF-16 code unit, can precede the brace.
fn starts_like_object(bytes: &[u8]) -> bool {
    bytes.trim_ascii_start().iter().take(4).any(|&byte| byte == b'{')
}
