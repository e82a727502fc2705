//! RabbitMQ outages, deleted queues and invalid messages.

use super::{generate_certificates, join_path, make_task_id, wait_for_value};
use crate::support::backends::{generate_namespace, get_amqp_url};
use crate::support::servers::{ServiceProcess, find_free_port};
use lapin::options::{BasicGetOptions, BasicPublishOptions, QueueDeclareOptions, QueueDeleteOptions};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use rustix::process::Signal;
use turno_backends::amqp::{AmqpQueue, QuorumQueue};
use turno_store::queue::Queue;

/// Returns a queue in a new namespace, that namespace, and a channel on a separate connection to the broker.
async fn connect_queue() -> (AmqpQueue, String, Channel) {
    let namespace = generate_namespace();
    let queue = AmqpQueue::connect(&get_amqp_url(), &namespace, None).await.unwrap();
    let connection = Connection::connect(&get_amqp_url(), ConnectionProperties::default()).await.unwrap();
    (queue, namespace, connection.create_channel().await.unwrap())
}

/// Publishes a task, retrying until the broker accepts it, and asserts that it is delivered.
async fn assert_round_trip(queue: &AmqpQueue, number: u32) {
    wait_for_value(async || queue.publish_messages(vec![vec![make_task_id(number)]]).await.ok()).await;
    assert_delivers(queue, number).await;
}

async fn assert_delivers(queue: &AmqpQueue, number: u32) {
    let mut consumer = wait_for_value(async || queue.create_consumer().await.ok()).await;
    wait_for_value(async || (consumer.receive_message().await.unwrap() == [make_task_id(number)]).then_some(())).await;
    consumer.cancel_and_drain().await;
}

async fn publish_raw_message(channel: &Channel, queue: &str, body: &[u8], properties: BasicProperties) {
    channel.basic_publish("".into(), queue.into(), BasicPublishOptions::default(), body, properties).await.unwrap();
}

#[tokio::test]
async fn processes_may_start_at_once_on_a_new_namespace() {
    let url = get_amqp_url();
    let namespace = generate_namespace();
    let start = async |index: u64| {
        tokio::time::sleep(std::time::Duration::from_millis(index * 2)).await;
        AmqpQueue::connect(&url, &namespace, None).await
    };
    let queues = futures_util::future::try_join_all((0..16).map(start)).await.unwrap();
    assert_round_trip(&queues[15], 1).await;
}

#[tokio::test]
async fn a_deleted_queue_is_declared_again() {
    let (queue, namespace, external_channel) = connect_queue().await;
    let delete = async || {
        external_channel.queue_delete(format!("{namespace}.tasks").into(), QueueDeleteOptions::default()).await.unwrap()
    };
    let mut consumer = queue.create_consumer().await.unwrap();
    delete().await;
    assert!(consumer.receive_message().await.is_err());
    queue.publish_messages(vec![vec![make_task_id(1)]]).await.unwrap();
    assert_delivers(&queue, 1).await;

    delete().await;
    let mut consumer = queue.create_consumer().await.unwrap();
    queue.publish_messages(vec![vec![make_task_id(2)]]).await.unwrap();
    assert_eq!(consumer.receive_message().await.unwrap(), [make_task_id(2)]);
}

#[tokio::test]
async fn an_invalid_message_is_dead_lettered() {
    let (queue, namespace, external_channel) = connect_queue().await;
    let valid_body = serde_json::to_vec(&[make_task_id(1)]).unwrap();
    for body in [&b"\xff not JSON"[..], b"", &valid_body] {
        publish_raw_message(&external_channel, &format!("{namespace}.tasks"), body, BasicProperties::default()).await;
    }
    assert_eq!(queue.create_consumer().await.unwrap().receive_message().await.unwrap(), [make_task_id(1)]);

    let dead_letters = QuorumQueue { max_bytes: Some(16 << 20), ..queue.get_broker().get_queue("dead") };
    let mut dead_letters = wait_for_value(async || queue.get_broker().consume_queue(&dead_letters, 1).await.ok()).await;
    assert_eq!(dead_letters.receive_delivery().await.unwrap().data, b"\xff not JSON");
}

#[tokio::test]
async fn another_queue_redelivers_until_acknowledged_and_takes_replies() {
    let (queue, _, external_channel) = connect_queue().await;
    let broker = queue.get_broker();
    let decisions = queue.get_broker().get_queue("decisions");
    let mut subscription = broker.consume_queue(&decisions, 1).await.unwrap();
    let replies =
        external_channel.queue_declare("".into(), QueueDeclareOptions::exclusive(), Default::default()).await.unwrap();
    let properties = BasicProperties::default().with_reply_to(replies.name().clone()).with_correlation_id("7".into());
    publish_raw_message(&external_channel, &decisions.name, b"{}", properties).await;
    subscription.receive_delivery().await.unwrap();
    drop(subscription);

    let delivery = broker.consume_queue(&decisions, 1).await.unwrap().receive_delivery().await.unwrap();
    broker.send_reply(&delivery, b"true").await.unwrap();
    let reply = external_channel.basic_get(replies.name().clone(), BasicGetOptions::default()).await.unwrap().unwrap();
    assert_eq!((&reply.data[..], reply.properties.correlation_id()), (&b"true"[..], &Some("7".into())));
}

#[tokio::test]
async fn the_first_broker_that_answers_is_used_and_no_error_shows_the_password() {
    let unreachable_url = format!("amqp://user:hunter2,x@127.0.0.1:{}", find_free_port());
    for (url, expected_text) in
        [(unreachable_url.clone(), "127.0.0.1:"), (unreachable_url.replace("amqp", "http"), "malformed")]
    {
        let error = AmqpQueue::connect(&url, "turno", None).await.err().unwrap().to_string();
        assert!(error.contains(expected_text) && !error.contains("hunter2"), "{error}");
    }
    assert_round_trip(
        &AmqpQueue::connect(&format!("{unreachable_url}, {}", get_amqp_url()), &generate_namespace(), None)
            .await
            .unwrap(),
        1,
    )
    .await;
}

/// One test, because a broker takes seconds to start.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_tls_connection_recovers_from_a_disconnect_an_alarm_a_stall_and_a_crash() {
    let directory = generate_certificates();
    let port = find_free_port();
    let mut server = ServiceProcess::start_rabbitmq(&[
        &format!("listeners.ssl.1 = 127.0.0.1:{port}"),
        &format!("ssl_options.certfile = {}", join_path(&directory, "server.pem")),
        &format!("ssl_options.keyfile = {}", join_path(&directory, "server.key")),
        "ssl_options.verify = verify_none",
    ]);
    let url = format!("amqps://guest:guest@127.0.0.1:{port}/%2f");
    let ca_path = directory.path().join("ca.pem");
    // The TLS port opens a moment after the plain one.
    let queue = wait_for_value(async || AmqpQueue::connect(&url, "turno", Some(&ca_path)).await.ok()).await;
    let error = AmqpQueue::connect(&url, "turno", None).await.err().unwrap().to_string();
    assert!(error.contains("certificate"), "{error}");

    let mut consumer = queue.create_consumer().await.unwrap();
    server.run_rabbitmqctl(&["close_all_connections", "a test"]);
    assert!(consumer.receive_message().await.is_err());
    assert_round_trip(&queue, 1).await;

    queue.publish_messages(vec![vec![make_task_id(2)]]).await.unwrap();
    server.run_rabbitmqctl(&["set_vm_memory_high_watermark", "absolute", "1"]);
    let error = wait_for_value(async || queue.check_health().await.err()).await;
    assert!(error.to_string().contains("alarm"), "{error}");
    assert!(queue.publish_messages(vec![vec![make_task_id(0)]]).await.is_err());
    assert_delivers(&queue, 2).await;
    server.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"]);
    assert_round_trip(&queue, 3).await;

    server.send_signal(Signal::STOP);
    assert!(queue.publish_messages(vec![vec![make_task_id(0)]]).await.is_err());
    server.send_signal(Signal::CONT);
    assert_round_trip(&queue, 4).await;

    queue.publish_messages(vec![vec![make_task_id(5)]]).await.unwrap();
    server.kill();
    assert!(queue.check_health().await.is_err());
    server.restart();
    assert_delivers(&queue, 5).await;
    assert_round_trip(&queue, 6).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_confirmed_message_survives_the_loss_of_one_node_of_three() {
    let first = ServiceProcess::start_rabbitmq(&[]);
    let mut failing_node = first.start_cluster_node();
    let third = first.start_cluster_node();
    let urls = [&*failing_node.url, &first.url, &third.url].join(",");
    let queue = AmqpQueue::connect(&urls, "turno", None).await.unwrap();
    assert_round_trip(&queue, 1).await;
    queue.publish_messages(vec![vec![make_task_id(2)]]).await.unwrap();
    failing_node.kill();
    assert_delivers(&queue, 2).await;
    assert_round_trip(&queue, 3).await;
}
