//! Consumes decisions from `NAMESPACE.decisions`, on every dispatcher, leader or not.

use crate::Dispatcher;
use crate::auth::Caller;
use crate::services::{Result, ServiceError};
use backon::{ConstantBuilder, Retryable};
use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::Deserialize;
use serde_json::json;
use std::sync::Arc;
use std::time::Duration;
use turno_core::repository::RetryPolicy;
use turno_store::broker::{Delivery, ExternalQueue, MessageBroker};
use turno_store::queue;
use turno_types::api::{Decided, Decision, Verdict};
use turno_types::id::ReviewId;
use turno_types::json::Json;

/// The number of decisions that are applied concurrently, and so can share an fsync.
const PREFETCH_COUNT: u16 = 128;
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct DecisionConsumer {
    queue: Box<dyn ExternalQueue>,
}

/// A [`Decision`] with its review id. `#[serde(flatten)]` would not preserve the exact text of `input`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DecisionMessage {
    id: ReviewId,
    verdict: Verdict,
    input: Option<Json>,
    reason: Option<String>,
    result: Option<Json>,
    key: Option<String>,
}

impl DecisionConsumer {
    pub async fn declare_queue(broker: impl MessageBroker) -> queue::Result<Self> {
        Ok(Self { queue: broker.open_queue("decisions", None).await? })
    }

    /// Returns once the server is stopping and the decisions in flight have been answered.
    pub async fn consume_decisions(self, dispatcher: Arc<Dispatcher>) {
        while !dispatcher.shutdown.is_cancelled() {
            if let Err(error) = self.run_subscription(&dispatcher).await {
                tracing::debug!("{} cannot be consumed: {error}", self.queue.get_name());
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn run_subscription(&self, dispatcher: &Dispatcher) -> queue::Result<()> {
        let mut subscription = self.queue.create_subscription(PREFETCH_COUNT).await?;
        let mut in_flight = FuturesUnordered::new();
        let result = loop {
            tokio::select! {
                Some(()) = in_flight.next() => {}
                delivery = subscription.receive_delivery() => match delivery {
                    Ok(delivery) => in_flight.push(self.handle_delivery(dispatcher, delivery)),
                    Err(error) => break Err(error),
                },
                () = dispatcher.shutdown.cancelled() => break Ok(()),
            }
        };
        in_flight.count().await;
        result
    }

    /// Acknowledges last, so that a crash at any point only causes a second delivery.
    async fn handle_delivery(&self, dispatcher: &Dispatcher, delivery: Box<dyn Delivery>) {
        let (reply, problem) = match (parse_decision(&*delivery), authenticate_sender(dispatcher, &*delivery)) {
            (Ok((id, decision)), Ok(caller)) => {
                let decided = apply_decision(dispatcher, &caller, id, &decision).await;
                (Json::from_value(&decided), decided.problem.filter(|_| !delivery.has_reply_address()))
            }
            (Ok((id, decision)), Err(error)) => {
                (Json::from_value(&error.to_failed_decision(id, decision.verdict)), Some(error.to_problem()))
            }
            (Err(error), _) => (Json::from_value(&json!({ "problem": error.to_problem() })), Some(error.to_problem())),
        };
        // The detail may quote an input, which does not belong in a log.
        if let Some(problem) = problem
            && let Err(error) = delivery.dead_letter(&problem.title).await
        {
            tracing::warn!("cannot dead-letter a rejected decision: {error}");
        }
        if let Err(error) = delivery.send_reply(reply.as_str().as_bytes()).await {
            tracing::warn!("cannot reply to a decision: {error}");
        }
        _ = delivery.acknowledge_delivery().await;
    }
}

fn parse_decision(delivery: &dyn Delivery) -> Result<(ReviewId, Decision)> {
    let body = delivery.get_body().strip_prefix("\u{feff}".as_bytes()).unwrap_or(delivery.get_body());
    let DecisionMessage { id, verdict, input, reason, result, key } = serde_json::from_slice(body)
        .map_err(|error| ServiceError::InvalidRequest(format!("the message is not a decision: {error}")))?;
    Ok((id, Decision { verdict, input, reason, result, key }))
}

/// The broker refuses a message whose `user_id` is not the login that sent it.
fn authenticate_sender(dispatcher: &Dispatcher, delivery: &dyn Delivery) -> Result<Caller> {
    let build_missing_user_error =
        || ServiceError::Unauthenticated("set the message's `user_id` property to your broker login".into());
    let login = delivery.get_user_id().ok_or_else(build_missing_user_error)?;
    let build_unknown_user_error =
        || ServiceError::Unauthenticated(format!("no user in the configuration has the `amqp_user` {login:?}"));
    dispatcher.users.find_by_amqp_user(login).ok_or_else(build_unknown_user_error)
}

/// Retries while the store is unavailable. Requeueing the message would exhaust the broker's delivery limit.
async fn apply_decision(dispatcher: &Dispatcher, caller: &Caller, id: ReviewId, decision: &Decision) -> Decided {
    (|| dispatcher.reviews.decide_review_with_retry_policy(RetryPolicy::Forever, caller, id, decision))
        .retry(ConstantBuilder::new().with_delay(RETRY_DELAY).without_max_times())
        .when(|error| matches!(error, ServiceError::Unavailable(_)))
        .await
        .unwrap_or_else(|error| error.to_failed_decision(id, decision.verdict))
}
