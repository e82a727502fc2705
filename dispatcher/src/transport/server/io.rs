//! Wraps a connection's socket and bodies. A timeout runs only while the server waits for the client, and any progress
//! restarts it, so slow transfers and quiet event streams are not affected.

use super::connections::Connection;
use axum::BoxError;
use axum::body::Body;
use bytes::Bytes;
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

struct StallTimer {
    /// Weak, since a handler may keep a request's body after the connection has closed.
    connection: Weak<Connection>,
    timeout: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl StallTimer {
    fn new(connection: &Arc<Connection>, timeout: Duration) -> Self {
        Self { connection: Arc::downgrade(connection), timeout, deadline: None }
    }

    /// Passes on the result of polling the client, or fails once that has been pending for the whole timeout.
    fn watch_poll<T>(&mut self, context: &mut Context, poll: Poll<T>) -> Poll<io::Result<T>> {
        self.set_stalled(poll.is_pending());
        if let Some(deadline) = &mut self.deadline {
            ready!(deadline.as_mut().poll(context));
            let message = format!("the client made no progress for {:?}", self.timeout);
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, message)));
        }
        poll.map(Ok)
    }

    fn set_stalled(&mut self, is_stalled: bool) {
        if is_stalled != self.deadline.is_some() {
            self.deadline = is_stalled.then(|| Box::pin(sleep(self.timeout)));
            self.connection.upgrade().inspect(|connection| connection.set_stalled(is_stalled));
        }
    }
}

impl Drop for StallTimer {
    fn drop(&mut self) {
        self.set_stalled(false);
    }
}

pub struct Socket {
    stream: TcpStream,
    connection: Arc<Connection>,
    write_timer: StallTimer,
}

impl Socket {
    pub fn new(stream: TcpStream, connection: Arc<Connection>, stall_timeout: Duration) -> Self {
        _ = stream.set_nodelay(true);
        // Linux otherwise buffers megabytes, and reports progress only once a third of them has been sent.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(64 << 10);
        Self { stream, write_timer: StallTimer::new(&connection, stall_timeout), connection }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.write_timer.watch_poll(context, poll).map(Result::flatten)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Hyper calls this once its own buffer is empty.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.connection.record_flush();
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

pub struct RequestBody {
    body: Incoming,
    read_timer: StallTimer,
}

impl RequestBody {
    pub fn new(body: Incoming, connection: &Arc<Connection>, stall_timeout: Duration) -> Self {
        Self { body, read_timer: StallTimer::new(connection, stall_timeout) }
    }
}

impl HttpBody for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let poll = Pin::new(&mut self.body).poll_frame(context);
        let frame = ready!(self.read_timer.watch_poll(context, poll))?;
        Poll::Ready(frame.map(|frame| Ok(frame?)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Hyper drops it when the last frame is in its write buffer.
pub struct ResponseBody {
    body: Body,
    connection: Arc<Connection>,
}

impl ResponseBody {
    pub fn new(body: Body, connection: Arc<Connection>) -> Self {
        Self { body, connection }
    }
}

impl HttpBody for ResponseBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.connection.record_response_buffered();
    }
}
