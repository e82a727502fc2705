//! Runs each recipe in docs/rules.md: its configuration, and then the calls of its table as one task.

use super::*;
use crate::e2e::manual::find_code_blocks;
use crate::support::{respond_with, wait_until};
use serde_json::json;
use turno_types::api::Verdict;

const PAGE: &str = include_str!("../../../docs/rules.md");

#[tokio::test]
async fn every_recipe_matches_its_table() {
    let mut recipes = PAGE.split_once("## Recipes").unwrap().1.split("\n### ");
    let introduction = recipes.next().unwrap();
    let [fields, user, orders] = find_code_blocks(introduction, "json").collect::<Vec<_>>().try_into().unwrap();

    for recipe in recipes {
        let rows = recipe.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` | "));
        let (calls, expected): (Vec<_>, Vec<_>) =
            rows.map(|(call, rest)| (call, rest.split([' ', ',']).next().unwrap())).unzip();
        assert!(!calls.is_empty(), "{recipe}");
        let mut policies = find_code_blocks(recipe, "toml").next().unwrap().to_owned();
        for read_table in
            ["[tools.search_user]", "[tools.get_orders]"].iter().filter(|read_table| !recipe.contains(*read_table))
        {
            policies += &format!("{read_table}\neffect = 'read'\n");
        }
        let harness = start_harness(BackendKind::Embedded, &policies).await;
        harness.tools.set_response("search_user", respond_with(user));
        harness.tools.set_response("get_orders", respond_with(orders));
        let api = harness.create_client(ADMIN);
        let task = json!({ "prompt": calls.join("\n"), "fields": fields.parse::<serde_json::Value>().unwrap() });
        let id =
            harness.create_client(SUBMITTER).post("/v1/tasks", task).await.assert_success().parse_json::<Task>().id;

        let task = wait_until("the recipe's calls", async || {
            for review in api.list_reviews().await {
                api.decide_review(review.id, Verdict::Reject).await;
            }
            Some(api.get_task(id).await).filter(|task| task.state.is_final() || task.reason == Some(Reason::RateLimit))
        });
        let format_outcome = |outcome| match outcome {
            Outcome::Ok => "Runs",
            Outcome::Denied => "Denied",
            Outcome::Rejected => "Asks",
            Outcome::Skipped => "Skipped",
            Outcome::Pending => "Waits",
            other => other.into(),
        };
        assert_eq!(
            list_outcomes(&task.await).into_iter().map(format_outcome).collect::<Vec<_>>(),
            expected,
            "{recipe}"
        );
    }
}
