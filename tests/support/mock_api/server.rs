//! Utilities that the mock API and the mock tool server share.

use axum::Router;
use axum::body::Body;
use axum::extract::DefaultBodyLimit;
use axum::response::Response;
use axum::serve::ListenerExt;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpSocket;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// Serves on a free loopback port until it is dropped.
pub struct LoopbackServer {
    pub url: String,
    _task: AbortOnDropHandle<()>,
}

impl LoopbackServer {
    pub fn serve_routes(routes: Router) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", socket.local_addr().unwrap());
        let listener = socket.listen(4096).unwrap().tap_io(|stream| _ = stream.set_nodelay(true));
        let service =
            routes.layer(DefaultBodyLimit::max(128 << 20)).into_make_service_with_connect_info::<SocketAddr>();
        let task = tokio::spawn(async { axum::serve(listener, service).await.unwrap() });
        Self { url, _task: AbortOnDropHandle::new(task) }
    }
}

/// Returns a response whose body fails immediately, so that the server disconnects before it sends the status line.
pub fn build_disconnect_response() -> Response {
    let failure = Err::<String, _>(io::Error::from(io::ErrorKind::ConnectionReset));
    Response::new(Body::from_stream(futures_util::stream::iter([failure])))
}

/// Blocks responses until the test releases it. It then stays released, and so do its clones.
#[derive(Clone, Default)]
pub struct Latch(CancellationToken);

impl Latch {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn release(&self) {
        self.0.cancel();
    }

    pub async fn wait_for_release(&self) {
        self.0.cancelled().await;
    }
}

/// What a response waits for: first the latch, then the delay.
#[derive(Clone, Default)]
pub struct ResponseDelay {
    pub latch: Option<Latch>,
    pub delay: Option<Duration>,
}

impl ResponseDelay {
    pub async fn wait_until_elapsed(&self) {
        if let Some(latch) = &self.latch {
            latch.wait_for_release().await;
        }
        if let Some(delay) = self.delay {
            tokio::time::sleep(delay).await;
        }
    }
}
