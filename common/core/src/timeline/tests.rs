use super::*;
use crate::task::event::{ApprovalPolicy, ApprovalRequest, CallStart, DecisionRecord, ModelError, ModelResponse};
use crate::wait_queue::WaitQueueKind;
use std::collections::BTreeSet;
use turno_types::id::IdPrefix;
use turno_types::money::Usd;
use turno_types::tool::Effect;

/// Records one entry per microsecond, so that each time equals its `seq`.
fn record_journal(events: Vec<Event>) -> (TaskId, Vec<Bytes>) {
    let id = TaskId::without_batch(IdPrefix::new(Time(1 << 50), 1));
    let mut journal = Journal::<Task>::new(id.to_log_id());
    for (seq, event) in (0..).zip(events) {
        journal.record_event(Time(seq), "ann", event).unwrap();
    }
    (id, journal.get_unsaved_entries().to_vec())
}

fn build_response(requested_at: i64, content: &str, stop_reason: &str) -> Event {
    Event::ModelResponded(Box::new(ModelResponse {
        id: "msg".into(),
        requested_at: Time(requested_at),
        max_tokens: 100,
        content: content.parse().unwrap(),
        unknown_tools: Vec::new(),
        stop_reason: stop_reason.into(),
        explanation: None,
        tokens: [10, 1, 0, 0],
        cost: Usd(7),
    }))
}

fn build_decision(review_seq: u32, verdict: Verdict) -> Event {
    let decision = DecisionRecord {
        review_seq,
        verdict,
        roles: vec!["approve".into()],
        input: None,
        reason: None,
        result: None,
        key: None,
    };
    Event::Decided { call: 0, decision: Box::new(decision) }
}

fn build_history() -> Vec<Event> {
    let effect = Effect::Write;
    let rules = String::new;
    let claimed = || Event::Claimed { number: 0 };
    let policy = ApprovalPolicy { approver_count: 1, role: "approve".into(), not_submitter: false };
    let request = ApprovalRequest {
        effect,
        reason: "".into(),
        summary: None,
        policy,
        expires_at: Time(99),
        exceeded_limits: vec![],
        rules_digest: rules(),
    };
    let start = CallStart {
        effect,
        rules_digest: rules(),
        timeout_ms: 1,
        once_hash: None,
        is_concurrency_limited: false,
        charges: Vec::new(),
    };
    let error = ModelError {
        requested_at: Time(13),
        message: "".into(),
        reason: Reason::Retry,
        retry_after: None,
        cost: Usd(0),
        cost_is_estimate: false,
    };
    let permit = WaitQueueKind::RateLimit.to_queue("shop").to_permit(1);
    vec![
        Event::Submitted(Box::default()),
        claimed(),
        build_response(1, r#"[{"type":"tool_use","id":"a","name":"refund","input":{}}]"#, "tool_use"),
        Event::ApprovalRequested { call: 0, request: Box::new(request) },
        Event::Suspended { wait: Some(Wait::Decision) },
        build_decision(3, Verdict::Approve),
        claimed(),
        Event::Suspended {
            wait: Some(Wait::Queue { permit: permit.clone(), retained_queues: Vec::new(), detail: "".into() }),
        },
        Event::Admitted(permit),
        claimed(),
        Event::CallStarted { call: 0, start: Box::new(start) },
        Event::LeaseExpired {},
        build_decision(11, Verdict::Failed),
        claimed(),
        Event::ModelRequestFailed(Box::new(error)),
        build_response(14, r#"[{"type":"text","text":"Sorry."}]"#, "end_turn"),
        Event::Completed {},
        Event::CallSucceeded { call: 0, attempt: 1, output: "late".into() },
        Event::Replied { text: "And now?".into(), key: None },
        Event::Cancelled { reason: None, key: None },
    ]
}

#[test]
fn spans_cover_every_interval_of_a_task() {
    let (id, entries) = record_journal(build_history());
    let Timeline { task, spans, .. } = Timeline::from_entries(id, &entries).unwrap();
    let format_span = |span: &Span| {
        let summary = match &span.detail {
            SpanDetail::Run(run) => format!("{} {} for {}", run.start_event_kind, run.status.to_key(), run.cost.0),
            SpanDetail::ModelRequest(request) => format!("chat {}", request.result.as_ref().unwrap().is_ok()),
            SpanDetail::Call(call) => format!("{} {} by {}", call.tool, call.outcome, call.approvers.join(",")),
            SpanDetail::Review(review) => format!("{} {}", review.kind, review.verdicts[0].1),
            SpanDetail::Wait(WaitCause::Queue { .. }) => "queue".into(),
            SpanDetail::Wait(WaitCause::Suspended { reason, .. }) => reason.to_string(),
            SpanDetail::Wait(WaitCause::LeaseExpired(_)) => "lost worker".into(),
            SpanDetail::LateResult(call) => format!("late {}", call.outcome),
        };
        let parent = spans.iter().position(|other| Some(other.id) == span.parent);
        format!("{}-{} {summary} in {parent:?}", span.start.0, span.end.unwrap().seq)
    };
    let expected = [
        "0-16 submitted completed for 14 in None",
        "0-1 queue in Some(0)",
        "1-2 chat true in Some(0)",
        "2-12 refund error by ann in Some(0)",
        "3-5 approval approve in Some(3)",
        "5-6 queue in Some(3)",
        "7-8 rate_limit in Some(3)",
        "8-9 queue in Some(3)",
        "10-11 lost worker in Some(0)",
        "11-12 doubt failed in Some(3)",
        "12-13 queue in Some(0)",
        "13-14 chat false in Some(0)",
        "14-15 chat true in Some(0)",
        "17-17 late ok in Some(3)",
        "18-19 replied cancelled for 0 in Some(0)",
        "18-19 queue in Some(14)",
    ];
    assert_eq!(spans.iter().map(format_span).collect::<Vec<_>>(), expected);
    assert_eq!(spans[3].id, task.get_call_span_id(0));
    assert_eq!(spans.iter().map(|span| span.id).collect::<BTreeSet<_>>().len(), spans.len());
}

#[test]
fn a_span_that_has_ended_never_changes() {
    let (id, entries) = record_journal(build_history());
    let format_ended_spans = |length: usize, seq: usize| {
        let spans = build_spans(id, &entries[..length]).unwrap().into_iter();
        format!("{:?}", spans.filter(|span| span.end.is_some_and(|end| end.seq < seq as u32)).collect::<Vec<_>>())
    };
    for length in 0..entries.len() {
        assert_eq!(format_ended_spans(length, length), format_ended_spans(entries.len(), length));
    }
}

#[test]
fn an_erased_task_has_no_spans() {
    let (id, entries) = record_journal(build_history());
    let erase = |entry: &Bytes| Entry { body: None, ..Entry::decode(entry).unwrap() }.encode();
    assert!(build_spans(id, &entries.iter().map(erase).collect::<Vec<_>>()).unwrap().is_empty());
}
