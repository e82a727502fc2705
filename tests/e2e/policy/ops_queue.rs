//! Reviews and decisions over AMQP, from a standard client.

use super::*;
use crate::support::backends::get_amqp_url;
use crate::support::servers::{ServiceProcess, install_program};
use crate::support::{respond_with, wait_until};
use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, BasicGetOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Connection, Consumer};
use serde_json::{Value, json};
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;
use turno_types::api::ReviewKind;

const REPLY_QUEUE: &str = "amq.rabbitmq.reply-to";
const POLICIES: &str = r#"
    users = { approver.amqp_user = "guest", admin.amqp_user = "root" }
    tools = { refund_order.allow = "!has(input.all)", wire.approval.role = "admin", mail.approval = "never" }
"#;

/// An AMQP client, authenticated as `guest`.
struct AmqpClient {
    namespace: String,
    channel: Channel,
    replies: Consumer,
}

impl AmqpClient {
    async fn connect(harness: &Harness) -> Self {
        let channel =
            Connection::connect(&get_amqp_url(), Default::default()).await.unwrap().create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let replies = channel.basic_consume(REPLY_QUEUE.into(), "".into(), options, Default::default()).await.unwrap();
        Self { namespace: harness.namespace.clone(), channel, replies }
    }

    async fn publish_message(
        &self,
        queue: &str,
        body: impl ToString,
        properties: BasicProperties,
    ) -> lapin::Result<()> {
        let queue = format!("{}.{queue}", self.namespace).into();
        let body = body.to_string();
        self.channel
            .basic_publish("".into(), queue, Default::default(), body.as_bytes(), properties)
            .await?
            .await
            .map(drop)
    }

    async fn request_decision(&mut self, body: impl ToString, properties: BasicProperties) -> Value {
        self.publish_message(
            "decisions",
            body,
            properties.with_reply_to(REPLY_QUEUE.into()).with_correlation_id("7".into()),
        )
        .await
        .unwrap();
        self.receive_reply().await
    }

    async fn receive_reply(&mut self) -> Value {
        let reply = timeout(Duration::from_secs(60), self.replies.next()).await.unwrap().unwrap().unwrap();
        assert_eq!(reply.properties.correlation_id(), &Some("7".into()));
        serde_json::from_slice(&reply.data).unwrap()
    }

    async fn take_message(&self, queue: &str) -> String {
        let get_message = async || {
            let queue = format!("{}.{queue}", self.namespace).into();
            self.channel.basic_get(queue, BasicGetOptions { no_ack: true }).await.unwrap()
        };
        String::from_utf8(wait_until(&format!("a message in {queue}"), get_message).await.delivery.data).unwrap()
    }

    async fn count_messages(&self, queue: &str) -> u32 {
        let queue = format!("{}.{queue}", self.namespace);
        let passive_options = QueueDeclareOptions { passive: true, ..Default::default() };
        self.channel.queue_declare(queue.into(), passive_options, Default::default()).await.unwrap().message_count()
    }
}

fn build_properties(login: &str) -> BasicProperties {
    BasicProperties::default().with_user_id(login.into())
}

fn build_approval(review: &Approval) -> Value {
    json!({ "id": review.id, "verdict": "approve" })
}

#[tokio::test]
async fn approvals_and_in_doubt_writes_are_published_and_decided() {
    let harness = start_harness(BackendKind::Cluster, POLICIES).await;
    let mut client = AmqpClient::connect(&harness).await;
    assert_eq!((client.count_messages("approvals").await, client.count_messages("decisions").await), (0, 0));

    let review = run_until_review(&harness, "refund_order {\"to\": \"a\u{202e}b\"}").await;
    let message = client.take_message("approvals").await;
    assert_contains(&message, r#""input":{"to":"a\u202eb"}"#);
    assert_eq!(serde_json::from_str::<Value>(&message).unwrap(), serde_json::to_value(&review).unwrap());
    let edit = format!(r#"{{"id":"{}","verdict":"approve","input":{{"z":9007199254740993123.10,"a":1}}}}"#, review.id);
    let expected_reply = json!({ "id": review.id, "verdict": "approve", "open": null, "problem": null });
    assert_eq!(client.request_decision(&edit, build_properties("guest")).await, expected_reply);
    assert_eq!(wait_for_completion(&harness, review.task).await.calls[0].approvers, [APPROVER]);
    assert_eq!(list_request_bodies(&harness, "refund_order"), [r#"{"z":9007199254740993123.10,"a":1}"#]);
    assert_eq!(client.request_decision(&edit, build_properties("guest")).await["problem"]["status"], 409);

    harness.tools.set_response("mail", respond_with("").drop_connection());
    submit_turns(&harness, "mail").await;
    let in_doubt_review: Approval = serde_json::from_str(&client.take_message("approvals").await).unwrap();
    assert_eq!(in_doubt_review.kind, ReviewKind::Doubt);
    client
        .publish_message(
            "decisions",
            json!({ "id": in_doubt_review.id, "verdict": "done", "result": "sent" }),
            build_properties("guest"),
        )
        .await
        .unwrap();
    assert_eq!(wait_for_completion(&harness, in_doubt_review.task).await.calls[0].result.as_deref(), Some("sent"));
}

#[tokio::test]
async fn invalid_message_decides_nothing_and_blocks_nothing() {
    let harness = start_harness(BackendKind::Cluster, POLICIES).await;
    let mut client = AmqpClient::connect(&harness).await;
    let review = run_until_review(&harness, "refund_order").await;
    let wire_review = run_until_review(&harness, "wire").await;
    let build_with_field =
        |key: &str, value: Value| json!({ "id": review.id, "verdict": "approve", key: value }).to_string();
    for (body, properties, status) in [
        ("not JSON".into(), build_properties("guest"), 400),
        (build_approval(&review).to_string(), BasicProperties::default(), 401),
        (build_with_field("user", json!(ADMIN)), build_properties("guest"), 400),
        (build_with_field("input", json!({ "all": true })), build_properties("guest"), 400),
        (build_approval(&wire_review).to_string(), build_properties("guest"), 403),
        (String::new(), build_properties("guest"), 400),
    ] {
        assert_eq!(client.request_decision(&body, properties).await["problem"]["status"], status, "{body}");
    }
    client.publish_message("decisions", build_approval(&wire_review), build_properties("guest")).await.unwrap();
    for expected_body in [
        "not JSON".into(),
        build_approval(&review).to_string(),
        build_with_field("user", json!(ADMIN)),
        build_approval(&wire_review).to_string(),
    ] {
        assert_eq!(client.take_message("dead").await, expected_body);
    }
    let impersonation = AmqpClient::connect(&harness)
        .await
        .publish_message("decisions", build_approval(&wire_review), build_properties("root"))
        .await;
    assert_contains(&impersonation.unwrap_err().to_string(), "user_id");
    assert_eq!(harness.create_client(APPROVER).list_reviews().await.len(), 2);

    client
        .publish_message(
            "decisions",
            build_approval(&review),
            build_properties("guest").with_reply_to("nowhere".into()),
        )
        .await
        .unwrap();
    wait_for_completion(&harness, review.task).await;

    harness.write_config(&build_config(&POLICIES.replace("guest", "ops")));
    harness.get_server().restart().await;
    assert_contains(
        &client.request_decision(build_approval(&wire_review), build_properties("guest")).await["problem"]["detail"]
            .to_string(),
        "no user",
    );
}

#[tokio::test]
async fn decisions_survive_dispatcher_and_store_crashes() {
    let mut redis = ServiceProcess::start_redis(&[]);
    let builder = Harness::builder(BackendKind::Cluster, &build_config(POLICIES)).urls(&redis.url, &get_amqp_url());
    let harness = builder.dispatcher_count(2).start_processes(call_listed_tools).await;
    let client = AmqpClient::connect(&harness).await;
    let api = harness.create_client(ADMIN);
    let batch = api.submit_batch(["refund_order"; 150]).await.id;
    let reviews =
        wait_until("every review", async || Some(api.list_reviews().await).filter(|reviews| reviews.len() == 150))
            .await;
    wait_until("every review to be published", async || client.count_messages("approvals").await >= 150).await;

    redis.kill();
    let sends = reviews
        .iter()
        .map(|review| client.publish_message("decisions", build_approval(review), build_properties("guest")));
    futures_util::future::try_join_all(sends).await.unwrap();
    harness.list_dispatchers()[1].kill();
    redis.restart();
    harness.get_server().wait_until_ready().await;
    assert_eq!(api.wait_for_batch_end(batch).await.counts[&State::Completed], 150);
    assert_eq!(harness.tools.list_all_calls().len(), 150);
    harness.kill_all();
    crate::support::cleanup::remove_namespace(&harness.namespace);
}

#[tokio::test]
async fn with_no_consumer_the_queue_is_bounded_and_nothing_is_lost() {
    let harness = start_harness(BackendKind::Cluster, POLICIES).await;
    let client = AmqpClient::connect(&harness).await;
    let review = run_until_review(&harness, "refund_order").await;
    wait_until("the review to be published", async || client.count_messages("approvals").await == 1).await;
    let filler = "x".repeat(8 << 20);
    for _ in 0..9 {
        client.publish_message("approvals", &filler, BasicProperties::default()).await.unwrap();
    }
    assert_eq!(client.count_messages("approvals").await, 8);
    assert_eq!(harness.create_client(APPROVER).list_reviews().await[0].id, review.id);
}

#[tokio::test]
async fn example_consumer_approves_small_refunds() {
    let mut consumer = tokio::process::Command::new(install_program("pika").join("python"));
    let harness = start_harness(BackendKind::Cluster, POLICIES).await;
    let large_review = run_until_review(&harness, r#"refund_order {"amount":50.01}"#).await;
    let small_review = run_until_review(&harness, r#"refund_order {"amount":49.99}"#).await;
    consumer.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ops-consumer/consumer.py"));
    consumer.env("AMQP_URL", get_amqp_url()).env("TURNO_NAMESPACE", &harness.namespace);
    let mut consumer = consumer.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();

    let mut lines = BufReader::new(consumer.stdout.take().unwrap()).lines();
    for expected in [format!("{} is left to a person", large_review.id), format!("{} is approved", small_review.id)] {
        assert_eq!(timeout(Duration::from_secs(60), lines.next_line()).await.unwrap().unwrap(), Some(expected));
    }
    wait_for_completion(&harness, small_review.task).await;
    assert_eq!(list_request_bodies(&harness, "refund_order"), [r#"{"amount":49.99}"#]);
}
