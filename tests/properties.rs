//! Property tests of the fold and the projection, and stored journals that must always replay.

use crate::e2e::monitoring::invert_write;
use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use turno_core::batch::Batch;
use turno_core::cluster::ClusterState;
use turno_core::journal::{Aggregate, EventMetadata, Journal, Projection};
use turno_core::keys;
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_store::Write;
use turno_types::api::{Outcome, State};
use turno_types::id::{BatchId, IdPrefix, JournalOwner, LogId};
use turno_types::time::Time;
use turno_types::tool::Effect;

const START_TIME: Time = Time(1_800_000_000_000_000);

/// Returns an actor and an event in its stored form. `kind` and `choice` select it, so that a failing history shrinks
/// well.
fn generate_event(task: &Task, kind: u8, choice: u16) -> (&'static str, Value) {
    let call_offset = usize::from(choice) % 3;
    let choice = usize::from(choice) / 3;
    let call = task.first_call_of_turn + call_offset;
    let pick_option = |options: &[&'static str]| options[choice % options.len()];
    let attempt = task.calls.get(call).map_or(0, |call| call.attempt_count.saturating_sub(u32::from(choice % 11 == 0)));
    let review_seq = task.calls.get(call).and_then(|call| call.get_open_review()).map_or(0, |review| review.seq);
    let effect = ["write", "idempotent", "read"][call % 3];
    let permit = json!({ "line": pick_option(&["limit/a", "limit/b", "concurrent/tool", "suspects/"]), "amount": 1 });
    let policy = json!({ "approvers": 1, "role": "approve", "not_submitter": false });
    let is_settled = task.iter_turn_calls().all(|(_, call)| call.get_output().is_some());
    let event = match kind {
        0..4 => json!({ "claimed": { "number": 0 } }),
        4..8 if is_settled && !task.has_ended() => {
            let call = |id| json!({ "type": "tool_use", "id": format!("{id}"), "name": "tool", "input": { "n": id } });
            json!({ "answered": {
                "id": "", "asked_at": 0, "max_tokens": 9, "tokens": [1, 2, 3, 4], "cost": 0.01,
                "content": (0..=call_offset).map(call).collect::<Vec<_>>(),
                "stop_reason": pick_option(&["tool_use", "tool_use", "tool_use", "end_turn", "max_tokens"]),
            } })
        }
        4..12 => json!({ "started": { "call": call, "start": {
            "effect": effect, "rules": "", "timeout_ms": 1, "once": call.to_string(), "counted": true,
            "tolls": [{ "need": permit, "lasts_ms": 1, "each_attempt": choice % 4 == 0 }],
        } } }),
        12 | 13 if attempt > 0 => {
            json!({ "returned": { "call": call, "attempt": attempt, "output": { "text": "ok" } } })
        }
        12..17 => {
            let error =
                json!({ "kind": pick_option(&["unknown", "unsent", "unknown", "refused", "failed"]), "message": "" });
            json!({ "faulted": { "call": call, "attempt": attempt, "fault": error } })
        }
        17 => json!({ "requested": { "call": call, "question": {
            "effect": effect, "why": "", "terms": policy, "expires": START_TIME, "rules": "",
        } } }),
        18..23 => {
            let verdict = pick_option(&["approve", "reject", "done", "failed", "retry"]);
            json!({ "decided": { "call": call, "ruling": { "request": review_seq, "verdict": verdict, "roles": ["approve"] } } })
        }
        23 => json!({ "refused": { "call": call, "effect": effect, "outcome": "denied", "message": "" } }),
        24 => {
            let until = json!({ "until": { "time": START_TIME, "reason": "retry", "detail": "" } });
            let queue = json!({ "line": { "need": permit, "keeping": ["limit/a"], "detail": "" } });
            let waits = [Value::Null, "people".into(), until, queue];
            json!({ "parked": { "wait": waits[choice / 4 % 4] } })
        }
        25 => json!({ "admitted": permit }),
        26 => json!({ "reserved": { "amount": 0.5, "max_tokens": 9, "daily": choice % 2 == 0 } }),
        27 | 28 => json!({ pick_option(&["abandoned", "woken", "paused", "resumed", "cancelled"]): {} }),
        29 if is_settled => json!({ "completed": {} }),
        29 => json!({ "failed": { "reason": "crashed", "detail": "" } }),
        30 => json!({ "replied": { "text": "More." } }),
        _ => json!({ "retried": { "fresh": choice % 3 == 0 } }),
    };
    (if choice % 13 == 0 { "worker:other" } else { "worker:one" }, event)
}

/// Records those of the generated events that the fold accepts, and calls `check` with the task before and after each.
fn record_history(history: &[(u8, u16)], mut check: impl FnMut(&Task, &Value, &mut Journal<Task>)) -> Journal<Task> {
    let mut task = Journal::<Task>::new(BatchId(IdPrefix::new(START_TIME, 1)).get_task_id(1).to_log_id());
    let submitted = json!({ "submitted": { "agent": "support", "prompt": "Help.", "owned_key": "key" } });
    for selection in [None].into_iter().chain(history.iter().map(Some)) {
        let (actor, stored) =
            selection.map_or(("ana", submitted.clone()), |(kind, choice)| generate_event(&task, *kind, *choice));
        let event: Event = serde_json::from_str(&stored.to_string()).unwrap();
        let previous = Task::clone(&task);
        let seq = task.get_next_seq();
        let time = Time(START_TIME.0 + i64::from(seq) * 1001);
        if previous.clone().apply_event(EventMetadata { seq, time, actor }, event.clone()).is_ok() {
            task.record_event(time, actor, event).unwrap();
            check(&previous, &stored, &mut task);
        }
    }
    task
}

/// Applies `writes` to `projection` as a store would.
fn apply_writes(projection: &mut Projection, writes: Vec<Write>) {
    for write in writes {
        match write {
            Write::Insert { index, member } => assert!(projection.members.insert((index, member))),
            Write::Remove { index, member } => assert!(projection.members.remove(&(index, member))),
            Write::Add { group, name, amount } => projection.add_to_counter(group, name, amount),
            Write::Set { key, value: Some(value) } => _ = projection.values.insert(key, value),
            Write::Set { key, value: None } => assert!(projection.values.remove(&key).is_some()),
            Write::Charge(charge) => assert!(projection.charges.insert((charge, 0))),
            Write::Refund(charge) => assert!(projection.charges.remove(&(charge, 0))),
            _ => {}
        }
    }
    projection.counters.retain(|_, amount| *amount != 0);
}

fn generate_history() -> impl Strategy<Value = Vec<(u8, u16)>> {
    prop::collection::vec((0..32u8, any::<u16>()), 0..200)
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn replay_reproduces_the_recorded_task(history in generate_history()) {
        let live = record_history(&history, |_, _, _| {});
        let replayed = Journal::<Task>::from_entries(live.get_log_id(), live.get_unsaved_entries()).unwrap();
        assert_eq!(format!("{:?}", *replayed), format!("{:?}", *live));
    }

    #[test]
    fn commits_sum_to_the_projection_for_any_grouping(history in generate_history(), group_size in 1..6usize) {
        let mut store = Projection::default();
        let mut save = |task: &mut Journal<Task>| {
            let pending = task.prepare_commit();
            apply_writes(&mut store, pending.commit.writes);
            task.confirm_commit(pending.projection);
            let mut expected = task.compute_projection();
            expected.charges = expected.charges.into_iter().map(|(charge, _)| (charge, 0)).collect();
            assert_eq!(store, expected);
        };
        let mut task = record_history(&history, |_, _, task| if task.get_unsaved_entries().len() == group_size { save(task) });
        save(&mut task);
        apply_writes(&mut store, task.build_delete_commit().writes);
        assert_eq!(store, Projection::default());
    }

    #[test]
    fn unfinished_task_is_indexed_and_final_task_holds_no_permit(history in generate_history()) {
        record_history(&history, |_, _, task| {
            let projection = task.compute_projection();
            let is_indexed = |prefix: &str| projection.members.iter().any(|(index, _)| index.starts_with(prefix));
            let has_wakeup = [keys::WAITING, keys::TIMERS].into_iter().any(is_indexed);
            assert_eq!(is_indexed(keys::READY), task.get_state() == State::Queued);
            match task.get_state() {
                State::Queued | State::Running => assert_ne!(is_indexed(keys::READY), is_indexed(keys::CLAIMS)),
                State::Waiting => assert!(!is_indexed(keys::CLAIMS) && (has_wakeup || is_indexed(keys::REVIEWS) || task.is_paused)),
                _ => assert!(!has_wakeup && !projection.counters.keys().any(|(_, name)| name.starts_with("limit/"))),
            }
        });
    }

    #[test]
    fn a_write_that_may_have_acted_is_never_ready_to_start(history in generate_history()) {
        // By call index: the attempt that may have had an effect.
        let mut unresolved_attempts = BTreeMap::new();
        record_history(&history, |_, stored, task| {
            let (kind, content) = stored.as_object().unwrap().iter().next().unwrap();
            let Some(index) = content["call"].as_u64() else { return };
            let call = &task.calls[index as usize];
            let had_no_effect = content["fault"]["kind"] == "unsent" && content["attempt"] == call.attempt_count;
            if had_no_effect || content["ruling"]["verdict"] == "retry" {
                unresolved_attempts.remove(&index);
            } else if kind == "started" && call.effect == Some(Effect::Write) {
                assert_eq!(unresolved_attempts.insert(index, call.attempt_count), None);
            }
        });
    }

    #[test]
    fn sent_messages_and_successful_outcomes_never_change(history in generate_history()) {
        // The messages that could last have been sent to the model.
        let mut sent_messages = String::new();
        record_history(&history, |previous, stored, task| {
            for (old, new) in previous.calls.iter().zip(&task.calls) {
                assert!(old.get_outcome() != Outcome::Ok || new.get_outcome() == Outcome::Ok);
            }
            if stored["retried"]["fresh"] == true {
                sent_messages.clear();
            }
            if !task.has_ended() && task.iter_turn_calls().all(|(_, call)| call.get_output().is_some()) {
                let messages = task.conversation.serialize_messages(&task.calls);
                assert!(messages.starts_with(&sent_messages));
                sent_messages = messages.strip_suffix(']').unwrap().to_owned();
            }
        });
    }
}

/// Returns the projection that the backfill turns into the current one.
fn get_projection_before_backfill(task: &Journal<Task>) -> Projection {
    let mut projection = task.compute_projection();
    let backfill_writes = [task.get_search_index_writes(), task.get_latency_corrections()].concat();
    apply_writes(&mut projection, backfill_writes.into_iter().map(invert_write).collect());
    projection
}

/// Returns a stored journal's view, projection and model messages.
fn interpret_journal(log: LogId, entries: &[Bytes]) -> Value {
    let (mut interpretation, projection) = match JournalOwner::from_log_id(log) {
        JournalOwner::Task(_) => {
            let task = Journal::<Task>::from_entries(log, entries).unwrap();
            let messages = task.conversation.serialize_messages(&task.calls);
            (json!({ "view": task.to_view(None), "messages": messages }), get_projection_before_backfill(&task))
        }
        JournalOwner::Batch(_) => {
            let batch = Journal::<Batch>::from_entries(log, entries).unwrap();
            (json!({ "view": batch.to_view(&BTreeMap::new()) }), batch.compute_projection())
        }
        JournalOwner::Cluster(_) => {
            let cluster_state = Journal::<ClusterState>::from_entries(log, entries).unwrap();
            (json!({ "view": cluster_state.to_view() }), cluster_state.compute_projection())
        }
    };
    let members = projection.members.iter().map(|(index, member)| format!("{index} has {}", hex::encode(member)));
    let amounts = projection.counters.iter().map(|((group, name), amount)| format!("{group} {name} counts {amount}"));
    let values = projection.values.iter().map(|(key, value)| format!("{key} holds {}", String::from_utf8_lossy(value)));
    let charges = projection.charges.iter().map(|(charge, _)| {
        format!("{} is charged {} for {:?} as {}", charge.meter, charge.amount, charge.ttl, hex::encode(&charge.tag))
    });
    interpretation["footprint"] = members.chain(amounts).chain(values).chain(charges).collect();
    interpretation
}

/// Returns whether `actual` equals `expected`, ignoring added object fields.
fn is_superset(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(_), Value::Object(old)) => old.iter().all(|(key, old)| is_superset(&actual[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| is_superset(new, old))
        }
        _ => actual == expected,
    }
}

/// Each line has a journal's exact bytes and its expected interpretation. Existing stores' indexes and counters were
/// built from these projections, and stored conversations are bound to these messages, so a change needs a new format.
///
/// `TURNO_BLESS=1` rewrites the expected values, which is correct only while the format is unreleased.
#[test]
fn format_1_journals_replay_unchanged() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/journals-format-1.jsonl");
    let text = std::fs::read_to_string(&path).unwrap();
    let should_update = std::env::var_os("TURNO_BLESS").is_some();
    let mut updated_text = String::new();
    for mut line in text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let bytes = |text: &Value| hex::decode(text.as_str().unwrap()).unwrap();
        let entries: Vec<_> = line["entries"].as_array().unwrap().iter().map(|entry| bytes(entry).into()).collect();
        let actual = interpret_journal(LogId(bytes(&line["log"]).try_into().unwrap()), &entries);
        assert!(
            should_update || is_superset(&actual, &line["meaning"]),
            "{actual:#}\nused to be\n{:#}",
            line["meaning"]
        );
        line["meaning"] = actual;
        updated_text += &format!("{line}\n");
    }
    assert!(!updated_text.is_empty());
    if should_update {
        std::fs::write(path, updated_text).unwrap();
    }
}
