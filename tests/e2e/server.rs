//! The HTTP server under idle, slow and stalled clients.

use crate::support::backends::BackendKind;
use crate::support::mock_api::{Latch, reply_with_call, reply_with_text, script_turns};
use crate::support::{ADMIN, Harness, SUBMITTER, TestClient, wait_until};
use axum::Router;
use axum::body::Body;
use axum::routing::{get, post};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use reqwest::Method;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use turno_dispatcher::transport::server::{HttpServer, ServerLimits};
use turno_types::api::State;

const TIMEOUT: Duration = Duration::from_secs(2);
const SHORT_TIMEOUTS: ServerLimits =
    ServerLimits { max_connections: 64, header_timeout: TIMEOUT, stall_timeout: TIMEOUT };
const FEW_CONNECTIONS: ServerLimits = ServerLimits {
    max_connections: 8,
    header_timeout: Duration::from_hours(1),
    stall_timeout: Duration::from_hours(1),
};
const MAX_ACTIVE_COUNT: usize = 7;
const LARGE_BODY_BYTES: usize = 8 << 20;
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

struct TestServer {
    address: SocketAddr,
    /// Ends the responses of `/events`.
    events_latch: Latch,
    /// Cancelled when a response of `/endless` is dropped.
    endless_dropped: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

impl TestServer {
    /// Any `Authorization` header authenticates a request.
    async fn start(limits: ServerLimits) -> Self {
        let events_latch = Latch::new();
        let endless_dropped = CancellationToken::new();
        let latch = events_latch.clone();
        let send_event = async move || {
            Body::from_stream(stream::once(async move {
                latch.wait_for_release().await;
                Ok::<_, Infallible>("event")
            }))
        };
        let dropped = endless_dropped.clone();
        let send_endlessly = async move || {
            let guard = dropped.drop_guard();
            Body::from_stream(stream::repeat_with(move || {
                let _guard = &guard;
                Ok::<_, Infallible>(vec![0; 1 << 16])
            }))
        };
        let router = Router::new()
            .route("/readyz", get("ready"))
            .route("/small", get("small"))
            .route("/large", get(async || vec![0; LARGE_BODY_BYTES]))
            .route("/events", get(send_event))
            .route("/endless", get(send_endlessly))
            .route("/upload", post(async |body: Bytes| body.len().to_string()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = HttpServer::new(router, Box::new(|headers| headers.contains_key("authorization")), limits);
        let task = tokio::spawn(server.serve_connections(listener, CancellationToken::new()));
        Self { address, events_latch, endless_dropped, _task: AbortOnDropHandle::new(task) }
    }

    fn build_client(&self) -> TestClient {
        TestClient::new(&format!("http://{}", self.address), "token")
    }

    async fn send_get(&self, path: &str) -> TcpStream {
        send_text(self.address, &format!("GET {path} HTTP/1.1\r\nauthorization: any\r\n\r\n")).await
    }
}

/// The receive buffer is small, so that a client that does not read stalls the server at once.
pub async fn send_text(address: SocketAddr, text: &str) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 << 10).unwrap();
    let mut stream = socket.connect(address).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

pub async fn read_status(stream: &mut TcpStream) -> u16 {
    let mut start = [0; "HTTP/1.1 200".len()];
    timeout(TEST_TIMEOUT, stream.read_exact(&mut start)).await.expect("no response arrived").unwrap();
    str::from_utf8(start.last_chunk::<3>().unwrap()).unwrap().parse().unwrap()
}

async fn read_until_closed(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    _ = timeout(TEST_TIMEOUT, stream.read_to_end(&mut bytes)).await.expect("the server kept the connection open");
    bytes
}

#[tokio::test]
async fn silent_idle_and_stalled_clients_are_disconnected() {
    let server = TestServer::start(SHORT_TIMEOUTS).await;
    let silent = send_text(server.address, "").await;
    let idle = server.send_get("/small").await;
    let stalled_upload = send_text(server.address, "POST /upload HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf").await;
    let _stalled_download = server.send_get("/endless").await;
    let mut endless_header = send_text(server.address, "GET /small HTTP/1.1\r\nname: ").await;

    wait_until("the endless header to be refused", async || endless_header.write_all(b"a").await.is_err()).await;
    assert_eq!(read_until_closed(silent).await, b"");
    assert!(read_until_closed(idle).await.ends_with(b"small"));
    assert!(read_until_closed(stalled_upload).await.ends_with(b"the client made no progress for 2s"));
    wait_until("the stalled download to end", async || server.endless_dropped.is_cancelled()).await;
}

#[tokio::test]
async fn slow_transfers_and_idle_streams_do_not_time_out() {
    const STEP_COUNT: usize = 50;
    let step_delay = TIMEOUT / 20;
    let server = TestServer::start(SHORT_TIMEOUTS).await;
    let client = server.build_client();
    let events = client.build_request(Method::GET, "/events").send().await.unwrap();

    let chunks = stream::iter(0..STEP_COUNT).then(move |_| async move {
        sleep(step_delay).await;
        Ok::<_, Infallible>("a")
    });
    let upload = TestClient::send_request(
        client.build_request(Method::POST, "/upload").body(reqwest::Body::wrap_stream(chunks)),
    );
    let download = async {
        let mut stream = server.send_get("/large").await;
        let mut chunk = vec![0; 32 << 10];
        for _ in 0..STEP_COUNT {
            sleep(step_delay).await;
            stream.read_exact(&mut chunk).await.unwrap();
        }
        STEP_COUNT * chunk.len() + read_until_closed(stream).await.len()
    };
    let (uploaded, downloaded_bytes) = tokio::join!(upload, download);
    assert_eq!(uploaded.unwrap().assert_success().to_text(), STEP_COUNT.to_string());
    assert!(downloaded_bytes > LARGE_BODY_BYTES, "the download ended after {downloaded_bytes} bytes");
    server.events_latch.release();
    assert_eq!(events.text().await.unwrap(), "event");
}

#[tokio::test]
async fn connections_without_credentials_evict_no_authenticated_request() {
    let server = TestServer::start(FEW_CONNECTIONS).await;
    let client = server.build_client();
    let events = client.build_request(Method::GET, "/events").send().await.unwrap();
    let download = client.build_request(Method::GET, "/large").send().await.unwrap();
    let mut anonymous_streams = Vec::new();
    for request in ["", "GET /small HT", "GET /endless HTTP/1.1\r\n\r\n"].repeat(10) {
        anonymous_streams.push(send_text(server.address, request).await);
    }

    assert_eq!(client.get("/small").await.assert_success().to_text(), "small");
    assert_eq!(read_until_closed(anonymous_streams.remove(0)).await, b"");
    assert_eq!(download.bytes().await.unwrap().len(), LARGE_BODY_BYTES);
    server.events_latch.release();
    assert_eq!(events.text().await.unwrap(), "event");
}

#[tokio::test]
async fn full_server_refuses_requests_and_is_not_ready() {
    let server = TestServer::start(FEW_CONNECTIONS).await;
    let client = server.build_client();
    let mut streams = Vec::new();
    for _ in 0..MAX_ACTIVE_COUNT {
        assert_eq!(read_status(streams.push_mut(server.send_get("/events").await)).await, 200);
    }
    for path in ["/small", "/readyz"] {
        let response = client.get(path).await;
        assert_eq!(response.status, 503);
        assert!(response.to_text().contains("7 requests are in progress"), "{}", response.to_text());
    }
    server.events_latch.release();
    wait_until("the server to be ready", async || client.get("/readyz").await.status == 200).await;
}

#[tokio::test]
async fn stalled_downloads_are_evicted_for_new_requests() {
    let server = TestServer::start(FEW_CONNECTIONS).await;
    let mut streams = Vec::new();
    for _ in 0..MAX_ACTIVE_COUNT {
        assert_eq!(read_status(streams.push_mut(server.send_get("/endless").await)).await, 200);
    }
    wait_until("a request to succeed", async || server.build_client().get("/small").await.status == 200).await;
    wait_until("a download to be evicted", async || server.endless_dropped.is_cancelled()).await;
}

#[test]
fn process_without_a_free_blocking_thread_is_not_ready() {
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).enable_all().build().unwrap();
    runtime.block_on(async {
        let server = TestServer::start(FEW_CONNECTIONS).await;
        let (release, released) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv());
        let response = server.build_client().get("/readyz").await;
        assert_eq!(response.status, 503);
        assert!(response.to_text().contains("no blocking thread"), "{}", response.to_text());
        drop(release);
        server.build_client().get("/readyz").await.assert_success();
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn idle_connections_leave_descriptors_for_users_and_tools() {
    let config = r#"
        agents.support.tools = ["mail"]
        tools.mail = { input_schema = '{ "type": "object" }', approval = "never", http = { url = "{tools}/mail" } }
    "#;
    let harness = Harness::builder(BackendKind::Embedded, config)
        .build(script_turns([reply_with_call("mail", "{}"), reply_with_text("Done.")]));
    let mut command = tokio::process::Command::new("sh");
    command
        .args(["-c", r#"ulimit -n 256 && exec "$0" serve 2>serve.log"#])
        .arg(harness.build_command(ADMIN, &[]).as_std().get_program());
    let _process = command.current_dir(harness.resolve_path("")).env_clear().kill_on_drop(true).spawn().unwrap();
    let api = harness.create_client(SUBMITTER);
    wait_until("the server to start", async || api.try_get("/readyz").await).await;

    let mut idle_streams = Vec::new();
    for _ in 0..300 {
        idle_streams.push(send_text(harness.get_server().address, "").await);
    }
    api.wait_for_state(api.submit_task("Go").await.id, State::Completed).await;
    assert_eq!(harness.tools.list_calls("mail").len(), 1);
    api.get("/readyz").await.assert_success();
}
