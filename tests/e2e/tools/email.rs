use super::servers::{Daemon, TcpProxy, generate_certificate};
use super::{ToolFixture, assert_contains, assert_error};
use crate::support::servers::{find_free_port, install_program};
use crate::support::wait_until;
use rustix::process::Signal;
use serde_json::{Value, json};
use std::process::Command;
use std::time::Duration;
use tempfile::TempDir;
use turno_types::tool::ToolErrorKind::{NotSent, Rejected, Unauthorized, Unknown};

const BODY: &str = "Olá!\n.\nBcc: no@example.com";

fn build_message() -> Value {
    json!({ "to": "jose@example.com", "name": "José Núñez", "subject": "Reembolso de 20 € ✓", "body": BODY })
}

struct Mailpit {
    port: u16,
    certificate: String,
    _daemon: Daemon,
    _directory: TempDir,
}

impl Mailpit {
    /// `tls` is the flag that asks for one kind of TLS, and with it for a login.
    async fn start_server(tls: Option<&str>) -> Self {
        let directory = TempDir::new().unwrap();
        let port = find_free_port();
        let certificate = generate_certificate(directory.path());
        std::fs::write(directory.path().join("users"), "shop:p@ss/word").unwrap();
        let mut command = Command::new(install_program("mailpit").join("mailpit"));
        command.current_dir(&directory).args(["--disable-version-check", "--smtp-disable-rdns", "--database=mail.db"]);
        command.args([format!("--smtp=127.0.0.1:{port}"), format!("--listen=127.0.0.1:{}", port + 1)]);
        command.arg("--smtp-allowed-recipients=@example.com$");
        if let Some(flag) = tls {
            command.args([flag, "--smtp-tls-cert=server.pem", "--smtp-tls-key=server.key", "--smtp-auth-file=users"]);
        }
        Self {
            port,
            certificate,
            _daemon: Daemon::spawn_command(&mut command, port, Signal::KILL).await,
            _directory: directory,
        }
    }

    fn create_fixture(&self, url: &str, keys: &str) -> ToolFixture {
        let tools = format!("[tools.t.email]\nfrom = 'Loja São João <shop@example.com>'\nsmtp_url = '{url}'\n{keys}");
        ToolFixture::with_files(&tools, &[("ca.pem", &self.certificate)])
    }

    async fn get_json(&self, path: &str) -> Value {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let url = format!("http://127.0.0.1:{}/api/v1/{path}", self.port + 1);
        wait_until("Mailpit's API", async || client.get(&url).send().await).await.json().await.unwrap()
    }
}

#[tokio::test]
async fn a_message_arrives_intact_over_tls_with_a_login() {
    for (scheme, flag) in [("smtp", "--smtp-require-starttls"), ("smtps", "--smtp-require-tls")] {
        let mailpit = Mailpit::start_server(Some(flag)).await;
        let url = format!("{scheme}://shop:p%40ss%2Fword@localhost:{}", mailpit.port);
        let fixture = mailpit.create_fixture(&url, "ca_file = 'ca.pem'");
        assert_contains(fixture.check_table("tools.t").await.unwrap(), "with TLS");
        fixture.call_for_text("t", build_message()).await;

        let actual = mailpit.get_json("message/latest").await;
        assert_eq!(actual["From"], json!({ "Name": "Loja São João", "Address": "shop@example.com" }));
        assert_eq!(actual["To"], json!([{ "Name": "José Núñez", "Address": "jose@example.com" }]));
        assert_eq!((&actual["Subject"], &actual["Bcc"]), (&build_message()["subject"], &json!([])));
        assert_eq!(actual["Text"].as_str().unwrap().replace("\r\n", "\n").trim_end(), BODY);
        assert_eq!(actual["MessageID"], format!("{}@example.com", fixture.call_id));

        let wrong = mailpit.create_fixture(&url.replace("word", "phrase"), "ca_file = 'ca.pem'");
        assert_error(wrong.call_tool("t", build_message()).await, Unauthorized, "check the user and password");
        assert_error(mailpit.create_fixture(&url, "").call_tool("t", build_message()).await, NotSent, "ca_file");
        assert_eq!(mailpit.get_json("messages").await["total"], 1);
    }
}

#[tokio::test]
async fn only_a_connection_lost_after_the_data_has_an_unknown_outcome() {
    let mailpit = Mailpit::start_server(None).await;
    let proxy = TcpProxy::forward_to(mailpit.port).await;
    let url = format!("smtp://127.0.0.1:{}", proxy.port);
    let fixture = mailpit.create_fixture(&url, "");
    let unknown_recipient = json!({ "to": "ana@example.org", "subject": "a", "body": "b" });
    assert_error(fixture.call_tool("t", unknown_recipient).await, Rejected, "550");
    assert_error(
        mailpit.create_fixture(&format!("{url}?tls=required"), "").call_tool("t", build_message()).await,
        NotSent,
        "STARTTLS",
    );
    proxy.state.lock().disconnect_on = Some("RCPT");
    assert_error(fixture.call_tool("t", build_message()).await, NotSent, "SMTP");
    assert_eq!(mailpit.get_json("messages").await["total"], 0);

    proxy.state.lock().disconnect_on = Some("\r\n.\r\n");
    assert_error(fixture.call_tool("t", build_message()).await, Unknown, "SMTP");
    assert_eq!(mailpit.get_json("messages").await["total"], 1);
}

#[tokio::test]
async fn a_server_that_greets_after_the_send_deadline_gets_the_message_on_a_retry() {
    let mailpit = Mailpit::start_server(None).await;
    let proxy = TcpProxy::forward_to(mailpit.port).await;
    proxy.state.lock().delay = Duration::from_millis(600);
    let fixture = mailpit.create_fixture(&format!("smtp://127.0.0.1:{}", proxy.port), "");
    let attempt = async || fixture.call_with_send_timeout("t", build_message(), Duration::from_millis(200)).await;
    assert_error(attempt().await, NotSent, "");
    wait_until("an attempt to succeed", attempt).await;
    assert_eq!(mailpit.get_json("messages").await["total"], 1);
}

#[tokio::test]
async fn the_outbox_gets_one_file_for_a_call_and_no_added_header() {
    let fixture = ToolFixture::new("tools.t.email = { from = 'shop@example.com', outbox = 'mail/out' }");
    for (to, subject) in [
        ("ana@example.com, bo@example.com", "a"),
        ("ana@example.com\r\nBcc: bo@example.com", "a"),
        ("ana", "a"),
        ("Ana <ana@example.com>", "a"),
        ("ana@example.com ", "a"),
        ("ana@example.com", "a\nBcc: bo@example.com"),
    ] {
        assert_error(
            fixture.call_tool("t", json!({ "to": to, "subject": subject, "body": "" })).await,
            Rejected,
            "must be one",
        );
    }
    let header_injection =
        json!({ "to": "ana@example.com", "name": "A\r\nBcc: bo@example.com", "subject": "a", "body": "" });
    assert_error(fixture.call_tool("t", header_injection).await, Rejected, "must be one");
    for _ in 0..2 {
        fixture.call_for_text("t", json!({ "to": "ana@example.com", "subject": "Orders", "body": "Two." })).await;
    }
    assert_eq!(std::fs::read_dir(fixture.resolve_path("mail/out")).unwrap().count(), 1);
    let saved = fixture.read_file(&format!("mail/out/{}.eml", fixture.call_id));
    for line in ["To: ana@example.com\r\n", "Subject: Orders\r\n", "\r\n\r\nTwo."] {
        assert_contains(&saved, line);
    }
}
