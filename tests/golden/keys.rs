//! The names of the store's keys, indexes and counters. The journal fixtures pin the encoding of index members.

use super::assert_matches_golden;
use turno_core::keys::{self, ReviewMember, ReviewTopic, TaskStatus};
use turno_types::api::{Outcome, Reason, ReviewKind, State};
use turno_types::digest::Digest;
use turno_types::id::BatchId;

#[test]
fn store_keys_are_unchanged() {
    let batch: BatchId = "batch_01a31c5e7b2052f0c4d9e861".parse().unwrap();
    let digest = Digest([0xab; 32]);
    let status = TaskStatus { state: State::Waiting, reason: Some(Reason::Doubt) };
    let constants = [
        keys::READY,
        keys::CLAIMS,
        keys::TIMERS,
        keys::WAITING,
        keys::SERIAL_PENDING,
        keys::DEFERRED,
        keys::BATCHED_REQUESTS,
        keys::MESSAGE_BATCH_JOBS,
        keys::BATCHES,
        keys::PENDING_BATCHES,
        keys::HOLDING_BATCHES,
        keys::WORKERS,
        keys::ARCHIVED,
        keys::TASKS,
        keys::CALLS,
        keys::REVIEWS,
        keys::REVIEW_TOPICS,
        keys::USAGE,
        keys::RESERVED,
        keys::COST,
        keys::REOPENED,
        keys::LEADER,
        keys::CIRCUIT_BREAKERS,
        keys::FEED_CONSUMERS,
        keys::UNSUCCESSFUL_CALLS_PREFIX,
        keys::BY_TRACE_ID,
        keys::BY_SHORT_ID,
    ];
    let formatted = [
        hex::encode(keys::CLUSTER_LOG.0),
        hex::encode(keys::MAINTENANCE_LOG.0),
        keys::format_counter_index(keys::TASKS, &status.to_key()),
        keys::format_batch_group(batch),
        keys::format_beyond_limit_counter(status),
        keys::format_row_group("HASH"),
        keys::format_skipped_rows_index(batch),
        keys::format_batch_idempotency_key("HASH"),
        keys::format_snapshot_index(&digest),
        keys::format_snapshot_key(&digest),
        keys::format_task_key("HASH"),
        keys::format_once_key("HASH"),
        keys::format_rows_key("HASH"),
        keys::format_staging_key("AGENT"),
        keys::format_progress_key(batch),
        keys::format_job_key("parcel_01a31c5e7b2052f0c4d9e861".parse().unwrap()),
        keys::format_worker_key("WORKER"),
        keys::format_cursor_key("CONSUMER"),
        keys::format_consumer_error_key("CONSUMER"),
        keys::format_call_counter("TOOL", Outcome::InDoubt),
        ReviewMember::format_index(ReviewKind::Approval),
        ReviewMember::format_batch_index(ReviewKind::Doubt, batch),
        ReviewTopic { kind: ReviewKind::Doubt, agent: "AGENT", tool: "TOOL" }.to_key(),
        keys::format_submitter_index("USER"),
        keys::format_call_index("TOOL", Outcome::Ok),
    ];
    assert_matches_golden("store-keys.txt", &format!("{}\n{}\n", constants.join("\n"), formatted.join("\n")));
}
