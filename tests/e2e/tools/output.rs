//! Redaction, truncation and `result` rules, which apply to every kind of tool.

use super::{ToolFixture, assert_contains, assert_error};
use crate::support::{MockToolServer, respond_with};
use turno_types::tool::ToolErrorKind::{Failed, Rejected, Unauthorized};

/// The tools `read` and `write`, on a mock server whose response the test sets.
struct EchoFixture(MockToolServer, ToolFixture);

impl EchoFixture {
    fn new(keys: &str, extra_config: &str) -> Self {
        let server = MockToolServer::start_server();
        let tool = |name| {
            let http = format!("http = {{ url = '{}/t', headers.X-Key = '${{file:key}}' }}", server.get_url());
            format!("[tools.{name}]\neffect = '{name}'\n{keys}\n{http}\n")
        };
        let fixture =
            ToolFixture::with_files(&[extra_config, "\n", &tool("read"), &tool("write")].concat(), &[("key", KEY)]);
        Self(server, fixture)
    }

    async fn call_with_body(&self, body: &str) -> String {
        self.0.set_response("t", respond_with(body));
        self.1.call_for_text("write", "{}").await
    }
}

const KEY: &str = "s3/cr\"et+é key";

#[tokio::test]
async fn a_secret_is_redacted_in_every_encoding() {
    let echo = EchoFixture::new("", "");
    for form in [
        KEY,
        r#"s3/cr\"et+é key"#,
        r#"s3\/cr\"et+é key"#,
        r#"s3/cr\"et+\u00e9 key"#,
        r#"s3/cr\\\"et+é key"#,
        "s3%2Fcr%22et%2B%C3%A9%20key",
        "s3%2Fcr%22et%2B%C3%A9+key",
        "czMvY3IiZXQrw6kga2V5",
    ] {
        assert_eq!(echo.call_with_body(&format!("<{form}>")).await, "<[redacted]>", "{form}");
    }
    // In base64 after `u:` and after `me:a`.
    assert_eq!(echo.call_with_body("dTpzMy9jciJldCvDqSBrZXk=").await, "dTp[redacted]k=");
    assert_eq!(echo.call_with_body("bWU6YXMzL2NyImV0K8OpIGtleQ==").await, "bWU6YX[redacted]Q==");
    echo.0.set_response("t", respond_with(KEY).status(400));
    assert_error(echo.1.call_tool("write", "{}").await, Rejected, "\n[redacted]");
}

#[tokio::test]
async fn secrets_of_other_tables_are_redacted_but_ordinary_words_are_not() {
    let echo = EchoFixture::new(
        "",
        "model.api_key = 'sk-ant-model'
         users.ops = { token = 'a-token-of-24-characters', roles = ['admin'] }
         backend = { amqp_url = 'amqp://guest:guest@localhost', redis_url = 'redis://:p%40ssword@localhost' }
         tools.mail.email = { from = 'a@example.com', smtp_url = 'smtp://token-for-both-01:token-for-both-01@localhost' }
         tools.other.http = { url = '${TURNO_NEVER_SET:-http://localhost/api}/x', headers.Authorization = 'Bearer written-out' }",
    );
    let secret = "sk-ant-model a-token-of-24-characters p@ssword written-out token-for-both-01";
    assert_eq!(echo.call_with_body(secret).await, ["[redacted]"; 5].join(" "));
    let ordinary = "a guest at http://localhost/api/orders";
    assert_eq!(echo.call_with_body(ordinary).await, ordinary);
}

#[tokio::test]
async fn a_rotated_secret_is_used_immediately_and_both_values_are_redacted() {
    let echo = EchoFixture::new("", "");
    echo.call_with_body("").await;
    std::fs::write(echo.1.resolve_path("key"), "the-new-key\n").unwrap();
    assert_eq!(echo.call_with_body(&format!("{KEY} the-new-key")).await, "[redacted] [redacted]");
    assert_eq!(echo.0.list_all_calls()[1].get_header("x-key"), Some("the-new-key"));
    std::fs::remove_file(echo.1.resolve_path("key")).unwrap();
    assert_error(echo.1.call_tool("write", "{}").await, Unauthorized, "cannot read the secret");
}

#[tokio::test]
async fn truncation_leaves_no_partial_secret() {
    let echo = EchoFixture::new("max_output = 20", "");
    assert_eq!(echo.call_with_body(&"x".repeat(20)).await, "x".repeat(20));
    let notice = "\n[the output was cut at 20 bytes]";
    assert_eq!(echo.call_with_body(&"€".repeat(1 << 20)).await, "€".repeat(6) + notice);
    assert_eq!(echo.call_with_body(&format!("0123456789{KEY}")).await, format!("0123456789[redacted]{notice}"));

    let large = "x".repeat(3 << 20);
    assert_contains(EchoFixture::new("", "").call_with_body(&large).await, "cut at 100000 bytes");
    assert!(EchoFixture::new("max_output = 4_000_000", "").call_with_body(&large).await == large);
}

#[tokio::test]
async fn result_keeps_a_part_and_never_makes_a_write_fail() {
    let echo = EchoFixture::new("max_output = 200\nresult = \"{'id': output.id}\"", "");
    let padding = "x".repeat(1000);
    assert_eq!(
        echo.call_with_body(&format!(r#"{{"card": "{padding}", "id": 9007199254740993}}"#)).await,
        r#"{"id":9007199254740993}"#
    );
    let result_text = echo.call_with_body(r#"{"card": "4242"}"#).await;
    assert!(result_text.starts_with("The call succeeded.") && !result_text.contains("4242"), "{result_text}");
    assert_error(echo.1.call_tool("read", "{}").await, Failed, "`result` failed");
}

#[tokio::test]
async fn any_bytes_become_text() {
    let echo = EchoFixture::new("", r"tools.bytes.command = ['printf', 'a\377b']");
    assert_eq!(echo.call_with_body(" \n").await, "(no output)");
    assert_eq!(echo.1.call_for_text("bytes", "{}").await, "a\u{fffd}b");
    echo.0.set_response("t", respond_with("é").header("content-type", "text/plain; charset=ISO-8859-1"));
    assert_eq!(echo.1.call_for_text("read", "{}").await, "Ã©");
}
