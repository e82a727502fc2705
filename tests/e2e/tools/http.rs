use super::servers::TcpProxy;
use super::{TRACEPARENT, ToolFixture, assert_contains, assert_error};
use crate::support::mock_api::Latch;
use crate::support::servers::find_free_port;
use crate::support::{MockToolServer, respond_with};
use serde_json::json;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use turno_types::tool::RetryAfter;
use turno_types::tool::ToolErrorKind::{NotSent, RateLimited, Rejected, Unauthorized, Unknown};

const READ_AND_WRITE: &str = "
    tools.write.http.url = '{url}/t'
    tools.read = { effect = 'read', http.url = '{url}/t' }";

fn start_fixture(tools: &str) -> (MockToolServer, ToolFixture) {
    let server = MockToolServer::start_server();
    let fixture = ToolFixture::with_files(&tools.replace("{url}", server.get_url()), &[("key", "k3y-{{ 1 }}")]);
    (server, fixture)
}

#[tokio::test]
async fn by_default_the_exact_input_is_posted_with_its_key_and_trace() {
    let (server, fixture) = start_fixture(READ_AND_WRITE);
    let input = r#"{"z": 12345678901234567890123, "a": 19.90}"#;
    assert_eq!(fixture.call_for_text("write", input).await, r#"{"ok":true}"#);
    let [recorded_call] = server.list_all_calls().try_into().unwrap();
    assert_eq!((recorded_call.method.as_str(), recorded_call.body.as_str()), ("POST", input));
    assert_eq!(recorded_call.get_header("content-type"), Some("application/json"));
    assert_eq!(recorded_call.get_header("idempotency-key"), Some(&*fixture.call_id.to_string()));
    assert_eq!(recorded_call.get_header("traceparent"), Some(TRACEPARENT));
}

#[tokio::test]
async fn template_values_are_escaped_for_their_position() {
    let (server, fixture) = start_fixture(
        r#"
        [tools.json.http]
        method = "put"
        url = "{url}/t/{{ input.text }}/x?a={{ input.text }}&b={{ input.empty }}"
        headers = { X-Mixed = "${file:key} {{ input.text }}" }
        query = { tag = "{{ input.tags }}", gone = "{{ input.absent | default(none) }}", n = 1 }
        json = { price = "{{ input.price }}", deep = [{ say = "${{ input.price }} $${A}", text = "{{ input.text }}" }] }
        [tools.form.http]
        url = "{url}/t"
        form = { text = "{{ input.text }}", meta = { tags = "{{ input.tags }}" } }
        [tools.get]
        http = { url = "{url}/t", method = "GET" }"#,
    );
    let input = r#"{"text": "a/b?c&d=#\"${file:key}", "empty": "", "tags": ["x y", 2], "price": 19.90}"#;
    for tool in ["json", "form", "get"] {
        fixture.call_for_text(tool, input).await;
    }
    let [json, form, get] = server.list_all_calls().try_into().unwrap();
    let text = "a%2Fb%3Fc%26d%3D%23%22%24%7Bfile%3Akey%7D";
    assert_eq!(format!("{} {}", json.method, json.uri), format!("PUT /t/{text}/x?a={text}&b=&tag=x+y&tag=2&n=1"));
    assert_eq!(json.get_header("x-mixed"), Some("k3y-{{ 1 }} a/b?c&d=#\"${file:key}"));
    assert_contains(&json.body, r#"{"price":19.90,"deep":[{"say":"$19.9"#);
    assert_contains(&json.body, r#" ${A}","text":"a/b?c&d=#\"${file:key}"}]}"#);
    assert_eq!(form.body, format!("text={text}&meta%5Btags%5D=x+y&meta%5Btags%5D=2"));
    assert_eq!(form.get_header("content-type"), Some("application/x-www-form-urlencoded"));
    assert_eq!(get.uri.to_string(), format!("/t?text={text}&empty=&tags=x+y&tags=2&price=19.90"));
    assert_eq!(get.body, "");
}

#[tokio::test]
async fn an_input_that_would_alter_the_path_or_headers_is_not_sent() {
    let (server, fixture) = start_fixture(
        "tools.path.http = { method = 'DELETE', url = '{url}/users/{{ input.x }}' }
         tools.header.http = { url = '{url}', headers.X-Note = '{{ input.x }}' }",
    );
    for x in ["", ".", "..", "../admin", "a\\..\\b", "..;"] {
        assert_error(fixture.call_tool("path", json!({ "x": x })).await, Rejected, "URL's path");
    }
    assert_error(fixture.call_tool("path", "{}").await, Rejected, "`input.x` has no value");
    assert_error(fixture.call_tool("header", json!({ "x": "a\r\nX-Other: b" })).await, Rejected, "line break");
    assert!(server.list_all_calls().is_empty());
}

#[tokio::test]
async fn each_status_has_its_error_kind_and_nothing_is_sent_twice() {
    let (server, fixture) = start_fixture(READ_AND_WRITE);
    let statuses =
        [(401, Unauthorized), (404, Rejected), (429, RateLimited), (500, Unknown), (303, Unknown), (307, Unknown)];
    for (status, kind) in statuses {
        server.set_response(
            "t",
            respond_with("because").status(status).header("retry-after", 7).header("location", "/other"),
        );
        let error = assert_error(fixture.call_tool("write", "{}").await, kind, &format!("HTTP {status}"));
        assert!(
            error.message.ends_with("because") && error.retry_after == Some(RetryAfter::Delay(Duration::from_secs(7)))
        );
    }
    server.set_response("t", respond_with("").status(429).header("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"));
    assert_eq!(assert_error(fixture.call_tool("write", "{}").await, RateLimited, "").retry_after, None);
    server.set_response("t", respond_with("").drop_connection());
    assert_error(fixture.call_tool("write", "{}").await, Unknown, "");
    assert_eq!(server.list_all_calls().len(), statuses.len() + 2);

    let closed = ToolFixture::new(&format!("tools.t.http.url = 'http://127.0.0.1:{}'", find_free_port()));
    assert_error(closed.call_tool("t", "{}").await, NotSent, "refused");
}

#[tokio::test]
async fn a_timeout_has_an_unknown_outcome_and_delays_no_other_tool() {
    let (server, fixture) =
        start_fixture("tools.slow = { timeout = '1s', http.url = '{url}/slow' }\ntools.quick.http.url = '{url}'");
    server.set_response("slow", respond_with("").wait_for_latch(&Latch::new()));
    let other = async {
        server.wait_for_calls("slow", 1).await;
        fixture.call_for_text("quick", "{}").await
    };
    let (slow, quick) = tokio::join!(fixture.call_tool("slow", "{}"), other);
    assert_error(slow, Unknown, "no response within 1s");
    assert_contains(quick, "ok");
}

#[tokio::test]
async fn a_read_follows_redirects_only_within_its_origin() {
    let (server, fixture) = start_fixture(READ_AND_WRITE);
    let other_origin = MockToolServer::start_server();
    server.set_response("t", respond_with("").status(307).header("location", "/moved"));
    assert_contains(fixture.call_for_text("read", "{}").await, "ok");
    server.set_response("t", respond_with("").status(307).header("location", other_origin.get_url()));
    assert_error(fixture.call_tool("read", "{}").await, Rejected, "not followed");
    assert!(other_origin.list_all_calls().is_empty());
}

#[tokio::test]
async fn a_write_whose_response_is_interrupted_has_still_succeeded() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let fixture =
        ToolFixture::new(&READ_AND_WRITE.replace("{url}", &format!("http://{}", listener.local_addr().unwrap())));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            serve_one_request(stream, "HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nhalf").await;
        }
    });
    assert_contains(
        fixture.call_for_text("write", "{}").await,
        "half\n[the call succeeded, and then its response was interrupted",
    );
    assert_error(fixture.call_tool("read", "{}").await, Unknown, "was interrupted");
}

#[tokio::test]
async fn a_write_whose_json_object_is_incomplete_is_in_doubt() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let fixture =
        ToolFixture::new(&READ_AND_WRITE.replace("{url}", &format!("http://{}", listener.local_addr().unwrap())));
    let response = "HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{\"errors\":[";
    let server = async { serve_one_request(listener.accept().await.unwrap().0, response).await };
    assert_error(tokio::join!(fixture.call_tool("write", "{}"), server).0, Unknown, "was interrupted");
}

#[tokio::test]
async fn a_write_reuses_only_a_recently_used_connection() {
    let server = MockToolServer::start_server();
    let proxy = TcpProxy::forward_to(server.get_url().rsplit(':').next().unwrap().parse().unwrap()).await;
    let fixture = ToolFixture::new(&format!("tools.t.http.url = 'http://127.0.0.1:{}'", proxy.port));
    fixture.call_for_text("t", "{}").await;
    tokio::time::sleep(Duration::from_millis(1100)).await;
    fixture.call_for_text("t", "{}").await;
    assert_eq!(proxy.state.lock().connection_count, 2);
}

#[tokio::test]
async fn a_connection_established_after_the_deadline_serves_only_the_next_attempt() {
    // While its queue of one is full, the listener leaves further connections waiting.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let listener = socket.listen(0).unwrap();
    let _first = TcpStream::connect(address).await.unwrap();
    let fixture = ToolFixture::new(&format!("tools.t.http.url = 'http://{address}'"));
    crate::support::wait_until("an attempt that gets as far as connecting", async || {
        let result = fixture.call_with_send_timeout("t", r#"{"attempt":1}"#, Duration::from_millis(200)).await;
        assert_error(result, NotSent, "").message.contains("not accepted a connection")
    })
    .await;

    listener.accept().await.unwrap();
    let (late, _) = listener.accept().await.unwrap();
    let again = fixture.call_with_send_timeout("t", r#"{"attempt":2}"#, Duration::from_secs(20));
    let (output, request) = tokio::join!(again, serve_one_request(late, "HTTP/1.1 204 No Content\r\n\r\n"));
    assert_eq!(&*output.unwrap().text, "(no output)");
    assert_contains(request, r#"{"attempt":2}"#);
}

/// Reads one request with a JSON object in it, writes `response` and closes the connection.
async fn serve_one_request(mut stream: TcpStream, response: &str) -> String {
    let mut request = Vec::new();
    while !request.ends_with(b"}") {
        assert_ne!(stream.read_buf(&mut request).await.unwrap(), 0);
    }
    stream.write_all(response.as_bytes()).await.unwrap();
    String::from_utf8(request).unwrap()
}
