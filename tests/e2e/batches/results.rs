//! Output schemas, and the results files of a batch.

use super::*;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::Latch;
use crate::support::{ADMIN, SUBMITTER};
use turno_types::api::Preview;

on_both_backends!(results_are_available_in_each_format_while_a_batch_runs);

const CLASSIFIER_CONFIG: &str = r#"
    system_file = "system.md"
    request = { output_config = { effort = "low" } }
    output_schema = '{ "type": "object", "properties": { "topic": { "enum": ["billing", "=other"] } }, "required": ["topic"] }'

    [agents.reader]
    prompt = "{{ id }}|{{ state }}|{{ reason }}|{{ topic }}|{{ writes }}"
"#;

async fn results_are_available_in_each_format_while_a_batch_runs(backend: BackendKind) {
    let harness = Harness::builder(backend, &build_config(CLASSIFIER_CONFIG)).build(|request| {
        match (&*request.get_prompt(), request.get_turn_index()) {
            ("slow", _) => reply_with_text("{}").wait_for_latch(&Latch::new()),
            ("good", 0) => reply_with_call("mail", "{}"),
            ("good", _) => reply_with_text(r#"{"topic":"billing"}"#),
            ("corrected", 1) => reply_with_text(r#"{"topic":"=other"}"#),
            _ => reply_with_text(r#"{"topic":"weather"}"#),
        }
    });
    harness.write_file("system.md", "Sort the tickets.");
    harness.start_all().await;
    let api = harness.create_client(ADMIN);
    let batch = upload_file(&api, "agent=support", "id,body\n001,slow\n002,good\n003,wrong\n004,corrected\n").await;
    let get_counts =
        |batch: &Batch| [State::Running, State::Completed, State::Failed].map(|state| batch.counts[&state]);
    wait_for_batch(&api, batch.id, "finished except for one task", |batch| get_counts(batch) == [1, 2, 1]).await;
    let request = &harness.model.list_requests()[0];
    assert!(
        request.get_system_prompt().starts_with("Sort the tickets.")
            && request.json["output_config"]["effort"] == "low"
    );

    let answers: Vec<_> = api.get_batch_results(batch.id).await.into_iter().map(|task| task.answer).collect();
    assert_eq!(answers, [None, Some(r#"{"topic":"billing"}"#.into()), None, Some(r#"{"topic":"=other"}"#.into())]);
    let download =
        async |format| api.get(&format!("/v1/batches/{}/results?format={format}", batch.id)).await.assert_success();
    let table = download("csv").await.to_text();
    assert!(
        table.starts_with("\u{FEFF}id,body,task_id,state,reason,answer,topic,writes,cost,trace_id,detail\r\n"),
        "{table}"
    );
    assert!(table.contains(",'=other,"), "{table}");
    // Both tables can be submitted again, and a preview shows their cells.
    for format in ["csv", "xlsx"] {
        let preview: Preview = try_upload_file(&api, "agent=reader&preview=true", download(format).await.body)
            .await
            .assert_success()
            .parse_json();
        assert_eq!(preview.total, 4);
        assert_eq!(
            preview.prompts,
            ["001|running|||", "002|completed||billing|ok: mail {}", "003|failed|bad_answer||"]
        );
    }
    assert_eq!(harness.create_client(SUBMITTER).get(&format!("/v1/batches/{}/results", batch.id)).await.status, 404);
}
