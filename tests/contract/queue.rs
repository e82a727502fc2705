//! The contract of a queue.

use super::make_task_id;
use crate::support::backends::{BackendKind, generate_namespace, get_amqp_url, on_both_backends};
use futures_util::FutureExt;
use std::time::Duration;
use tokio::time::timeout;
use turno_backends::amqp::AmqpQueue;
use turno_backends::memory::LocalQueue;
use turno_store::queue::Queue;
use turno_types::id::TaskId;

on_both_backends!(
    messages_wait_for_a_consumer_in_order,
    each_message_goes_to_one_consumer,
    cancelling_a_consumer_loses_and_repeats_nothing,
    a_cancelled_wait_loses_nothing,
);

async fn open_queue(backend: BackendKind) -> Box<dyn Queue> {
    match backend {
        BackendKind::Embedded => Box::new(LocalQueue::new()),
        BackendKind::Cluster => {
            Box::new(AmqpQueue::connect(&get_amqp_url(), &generate_namespace(), None).await.unwrap())
        }
    }
}

/// Publishes tasks one to a message, and returns them.
async fn publish_tasks(queue: &dyn Queue, count: u32) -> Vec<TaskId> {
    queue.publish_messages((0..count).map(|number| vec![make_task_id(number)]).collect()).await.unwrap();
    (0..count).map(make_task_id).collect()
}

async fn messages_wait_for_a_consumer_in_order(backend: BackendKind) {
    let queue = open_queue(backend).await;
    queue.check_health().await.unwrap();
    let messages = vec![vec![make_task_id(1), make_task_id(2)], vec![], (0..5000).map(make_task_id).collect()];
    queue.publish_messages(messages.clone()).await.unwrap();
    let mut consumer = queue.create_consumer().await.unwrap();
    for message in messages {
        assert_eq!(consumer.receive_message().await.unwrap(), message);
    }
}

async fn each_message_goes_to_one_consumer(backend: BackendKind) {
    let queue = open_queue(backend).await;
    let mut first = queue.create_consumer().await.unwrap();
    let mut second = queue.create_consumer().await.unwrap();
    let sent = publish_tasks(&*queue, 600).await;
    let mut received = [first.receive_message().await.unwrap(), second.receive_message().await.unwrap()].concat();
    while received.len() < sent.len() {
        received.extend(tokio::select! {
            message = first.receive_message() => message.unwrap(),
            message = second.receive_message() => message.unwrap(),
        });
    }
    received.extend([first.cancel_and_drain().await, second.cancel_and_drain().await].concat());
    received.sort();
    assert_eq!(received, sent);
}

async fn cancelling_a_consumer_loses_and_repeats_nothing(backend: BackendKind) {
    let queue = open_queue(backend).await;
    let sent = publish_tasks(&*queue, 150).await;
    let mut received = Vec::new();
    while received.len() < sent.len() {
        let mut consumer = queue.create_consumer().await.unwrap();
        received.extend(timeout(Duration::from_secs(20), consumer.receive_message()).await.unwrap().unwrap());
        received.extend(consumer.cancel_and_drain().await);
    }
    received.sort();
    assert_eq!(received, sent);
}

async fn a_cancelled_wait_loses_nothing(backend: BackendKind) {
    let queue = open_queue(backend).await;
    let mut consumer = queue.create_consumer().await.unwrap();
    assert!(consumer.receive_message().now_or_never().is_none());
    for sent in publish_tasks(&*queue, 20).await {
        assert_eq!(super::wait_for_value(async || consumer.receive_message().now_or_never()).await.unwrap(), [sent]);
    }
}
