//! Child processes end with their worker.

use super::ToolFixture;
use super::servers::wait_for_process_exit;
use crate::support::backends::BackendKind;
use crate::support::mock_api::{reply_with_call, reply_with_text, script_turns};
use crate::support::{Harness, SUBMITTER, wait_until};

/// Records its own process id, a child's, and that of a grandchild in another process group. Each process outlasts
/// the timeout of `wait_for_process_exit`, and none reads its standard input.
const PROCESS_TREE_SCRIPT: &str = "
    trap '' TERM HUP PIPE
    echo $$ >>pids
    sleep 100 & echo $! >>pids
    timeout 100 sh -c 'echo $$ >>pids; exec sleep 100' &
    wait";

async fn assert_process_tree_ends_with_worker(config: &str) {
    let harness = Harness::start_processes(
        BackendKind::Embedded,
        config,
        script_turns([reply_with_call("pay", "{}"), reply_with_text("Done.")]),
    )
    .await;
    harness.write_file("tree.sh", PROCESS_TREE_SCRIPT);
    harness.create_client(SUBMITTER).submit_task("Pay").await;
    let read_pids =
        async || std::fs::read_to_string(harness.resolve_path("pids")).ok().filter(|pids| pids.lines().count() == 3);
    let pids = wait_until("three processes to start", read_pids).await;
    harness.kill_all();
    for pid in pids.lines() {
        wait_for_process_exit(pid).await;
    }
}

#[tokio::test]
async fn a_command_and_its_descendants_end_when_the_worker_is_killed() {
    let config = "agents.support.tools = ['pay']\ntools.pay = { approval = 'never', command = ['sh', 'tree.sh'] }";
    assert_process_tree_ends_with_worker(config).await;
}

#[tokio::test]
async fn an_mcp_server_and_its_descendants_end_when_the_worker_is_killed() {
    assert_process_tree_ends_with_worker("agents.support.tools = ['s/*']\nmcp.s.command = ['sh', 'tree.sh']").await;
}

#[tokio::test]
async fn a_cancelled_call_also_kills_descendants_in_other_process_groups() {
    let fixture = ToolFixture::with_files("tools.t.command = ['sh', 'tree.sh']", &[("tree.sh", PROCESS_TREE_SCRIPT)]);
    tokio::select! {
        result = fixture.call_tool("t", "{}") => panic!("the command ended: {result:?}"),
        () = wait_until("three processes to start", async || fixture.read_file("pids").lines().count() == 3) => {}
    }
    for pid in fixture.read_file("pids").lines() {
        wait_for_process_exit(pid).await;
    }
}
