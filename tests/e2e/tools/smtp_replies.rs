//! Transient SMTP replies and XOAUTH2, against a mock of a hosted mail service. Mailpit supports neither.

use super::{ToolFixture, assert_contains, assert_error, extract_recipe};
use crate::support::backends::BackendKind;
use crate::support::mock_api::{reply_with_call, reply_with_text, script_turns};
use crate::support::{ADMIN, Harness, MockToolServer, SUBMITTER, respond_with};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::Arc;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use turno_types::api::{Outcome, State};
use turno_types::tool::ToolErrorKind::{Deferred, RateLimited, Unauthorized};

#[derive(Default)]
struct MockState {
    /// If set, `MAIL FROM` requires an XOAUTH2 login as `help@shop.example` with this token.
    valid_token: Option<&'static str>,
    /// A command prefix, and the reply that replaces the success reply to it.
    injected_reply: Option<(&'static str, &'static str)>,
    accepted_message_count: usize,
}

/// Returns the server's URL and its state.
async fn start_mock_server() -> (String, Arc<Mutex<MockState>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("smtp://{}", listener.local_addr().unwrap());
    let state = Arc::<Mutex<MockState>>::default();
    let server_state = state.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve_session(stream, server_state.clone()));
        }
    });
    (url, state)
}

async fn serve_session(mut stream: TcpStream, state: Arc<Mutex<MockState>>) -> std::io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut lines = BufReader::new(reader).lines();
    let mut is_authenticated = false;
    let mut is_reading_content = false;
    writer.write_all(b"220 mock ESMTP\r\n").await?;
    while let Some(line) = lines.next_line().await? {
        if is_reading_content && line != "." {
            continue;
        }
        let reply = {
            let mut state = state.lock();
            let injected_reply = state.injected_reply.filter(|(prefix, _)| line.starts_with(prefix));
            is_reading_content = line == "DATA" && injected_reply.is_none();
            match line.split(' ').next().unwrap() {
                _ if let Some((_, reply)) = injected_reply => reply,
                "EHLO" => "250-mock\r\n250 AUTH LOGIN XOAUTH2",
                "AUTH" => {
                    let token = state.valid_token.unwrap();
                    let login = STANDARD.encode(format!("user=help@shop.example\x01auth=Bearer {token}\x01\x01"));
                    is_authenticated = line == format!("AUTH XOAUTH2 {login}");
                    if is_authenticated { "235 2.7.0 accepted" } else { "535 5.7.3 Authentication unsuccessful" }
                }
                "MAIL" if state.valid_token.is_some() && !is_authenticated => "530 5.7.57 Client not authenticated",
                "MAIL" | "RCPT" => "250 OK",
                "DATA" => "354 Start mail input",
                "." => {
                    state.accepted_message_count += 1;
                    "250 OK"
                }
                "QUIT" => "221 Bye",
                _ => "500 Unrecognized command",
            }
        };
        writer.write_all(format!("{reply}\r\n").as_bytes()).await?;
    }
    Ok(())
}

fn build_message() -> Value {
    json!({ "to": "ana@example.com", "subject": "a", "body": "b" })
}

#[tokio::test]
async fn a_4xx_about_one_recipient_is_not_an_outage() {
    let (url, state) = start_mock_server().await;
    let fixture = ToolFixture::new(&format!("tools.t.email = {{ from = 'help@shop.example', smtp_url = '{url}' }}"));
    for (command, reply, expected_kind) in [
        ("RCPT", "452 4.2.2 Mailbox full", Deferred),
        (".", "451 4.7.1 Greylisted", Deferred),
        ("RCPT", "421 4.3.2 Service not available", RateLimited),
        ("MAIL", "452 4.3.1 Insufficient system storage", RateLimited),
    ] {
        state.lock().injected_reply = Some((command, reply));
        assert_error(fixture.call_tool("t", build_message()).await, expected_kind, &reply[4..]);
    }
    assert_eq!(state.lock().accepted_message_count, 0);
}

#[tokio::test]
async fn a_recipient_that_is_always_deferred_ends_in_an_error_result() {
    let (url, state) = start_mock_server().await;
    state.lock().injected_reply = Some(("RCPT", "452 4.2.2 Mailbox full"));
    let config = format!(
        "agents.support.tools = ['email']
         tools.email = {{ approval = 'never', email = {{ from = 'help@shop.example', smtp_url = '{url}' }} }}"
    );
    let harness = Harness::start_processes(
        BackendKind::Embedded,
        &config,
        script_turns([reply_with_call("email", build_message()), reply_with_text("Done.")]),
    )
    .await;
    let task_id = harness.create_client(SUBMITTER).submit_task("Write to Ana").await.id;
    let [email_call] =
        harness.create_client(ADMIN).wait_for_state(task_id, State::Completed).await.calls.try_into().unwrap();
    assert_eq!(email_call.outcome, Outcome::Error);
    assert_contains(email_call.result.unwrap(), "Mailbox full");
}

#[tokio::test]
async fn the_microsoft_365_recipe_logs_in_with_xoauth2_and_replaces_a_revoked_token() {
    let (url, state) = start_mock_server().await;
    let token_server = MockToolServer::start_server();
    token_server.set_script("TENANT_ID", |recorded_call| {
        respond_with(json!({ "access_token": format!("token-{}", recorded_call.call_index) }))
    });
    let recipe = extract_recipe("## SMTP with OAuth: Microsoft 365")
        .replace("https://login.microsoftonline.com", token_server.get_url())
        .replace("${ENTRA_SECRET}", "open-sesame");
    let fixture = ToolFixture::new(&recipe.replace("smtp://smtp.office365.com", &url));

    state.lock().valid_token = Some("token-0");
    assert_contains(fixture.check_table("tools.send_email").await.unwrap(), "answers");
    fixture.call_for_text("send_email", build_message()).await;
    let [token_request] = token_server.list_all_calls().try_into().unwrap();
    assert_contains(token_request.body, "scope=https%3A%2F%2Foutlook.office365.com%2F.default");

    state.lock().valid_token = Some("token-2");
    assert_error(fixture.call_tool("send_email", build_message()).await, RateLimited, "535");
    assert_error(fixture.call_tool("send_email", build_message()).await, Unauthorized, "may send as this mailbox");
    fixture.call_for_text("send_email", build_message()).await;
    assert_eq!(state.lock().accepted_message_count, 2);

    let with_password = recipe.replace("smtp://smtp.office365.com", "smtp://user:password@127.0.0.1");
    assert_contains(ToolFixture::try_new(&with_password, &[]).err().unwrap().0, "remove one of the two");
}
