//! The number of rule evaluations grows linearly with the writes of a turn.

use super::build_config;
use serde_json::{Value, json};
use std::sync::Arc;
use turno_backends::sqlite::SqliteStore;
use turno_config::Config;
use turno_core::journal::Journal;
use turno_core::planner::policy::PolicyCache;
use turno_core::planner::{Step, plan_next_step};
use turno_core::repository::Repository;
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_core::task::snapshot::AgentSnapshot;
use turno_types::id::TaskId;
use turno_types::json::Json;

/// Plans one turn of `write_count` writes to two tools, until the task waits or calls the model.
async fn count_evaluations(approval: &str, write_count: usize) -> usize {
    let directory = tempfile::tempdir().unwrap();
    let policy = format!("{{ approval = '{approval}', allow = 'input.n >= 0' }}");
    let text =
        build_config(&format!("tools = {{ even = {policy}, odd = {policy} }}")).replace("{tools}", "http://127.0.0.1");
    std::fs::write(directory.path().join("turno.toml"), text).unwrap();
    let config = Config::from_file(&directory.path().join("turno.toml")).unwrap();
    let repository = Repository::open(Arc::new(SqliteStore::open(directory.path()).unwrap()), 0).await.unwrap();
    let tools = ["even", "odd"].map(|name| (name.into(), Json::default().into())).into();
    let snapshot = AgentSnapshot {
        model: "claude-sonnet-5-6".into(),
        request_template: Json::default(),
        tools,
        output_schema: None,
    };

    let to_block = |index: usize| {
        let name = ["even", "odd"][index % 2];
        json!({ "type": "tool_use", "id": format!("toolu_{index}"), "name": name, "input": { "n": index } })
    };
    let content: Value = (0..write_count).map(to_block).collect();
    let response = json!({
        "id": "msg", "asked_at": 0, "max_tokens": 1, "content": content, "stop_reason": "tool_use", "tokens": [0, 0, 0, 0], "cost": 0
    });
    let mut task = Journal::<Task>::new(TaskId::without_batch(repository.generate_id_prefix()).to_log_id());
    for event in [
        json!({ "submitted": { "agent": "support", "prompt": "Go" } }),
        json!({ "claimed": { "number": 0 } }),
        json!({ "pinned": { "pin": repository.save_snapshot(&snapshot).await.unwrap() } }),
        json!({ "answered": response }),
    ] {
        task.record_event(repository.now(), "worker", serde_json::from_str(&event.to_string()).unwrap()).unwrap();
    }

    let context = repository.load_task_context(&task).await.unwrap();
    let mut cache = PolicyCache::default();
    while let Step::TryCommit(event, _) =
        plan_next_step(&task, &context.to_plan_context(&repository, &config), &mut cache)
    {
        let started = if let Event::CallStarted { call, .. } = event { Some(call) } else { None };
        task.record_event(repository.now(), "worker", event).unwrap();
        if let Some(call) = started {
            task.record_event(
                repository.now(),
                "worker",
                Event::CallSucceeded { call, attempt: 1, output: "sent".into() },
            )
            .unwrap();
        }
    }
    assert!(task.calls.iter().all(|call| call.get_output().is_some() || call.get_open_review().is_some()));
    cache.miss_count
}

#[tokio::test]
async fn each_write_is_evaluated_a_bounded_number_of_times() {
    for approval in ["never", "always"] {
        let evaluation_count = count_evaluations(approval, 100).await;
        assert!((100..=300).contains(&evaluation_count), "{evaluation_count} evaluations with approval = {approval}");
    }
}
