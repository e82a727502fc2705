//! The configuration and model script of the review tests.

use crate::support::backends::BackendKind;
use crate::support::mock_api::{MockReply, RecordedRequest, reply_empty, reply_with_call, reply_with_text};
use crate::support::{Harness, respond_with};
use serde_json::json;

const CONFIG: &str = r#"
    [agents.support]
    tools = ["export", "refund", "mail", "wire", "ship"]

    [tools.export]
    description = "Export the orders."
    input_schema = '{ "type": "object" }'
    effect = "read"
    max_output = 4000000
    http = { url = "{tools}/export" }

    [tools.refund]
    description = "Refund an order."
    input_schema = '{ "type": "object" }'
    summary = "Refund {{ input.amount | money }} EUR on {{ input.order }}"
    once = "input.order"
    rate_limit = [{ total = 100000, of = "input.amount", per = "1h", over = "deny" }]
    http = { url = "{tools}/refund" }

    [tools.mail]
    description = "Send an email."
    input_schema = '{ "type": "object" }'
    http = { url = "{tools}/mail" }

    [tools.wire]
    description = "Wire money."
    input_schema = '{ "type": "object" }'
    approval = { approvers = 2 }
    summary = "Wire {{ input.amount | money }} EUR"
    http = { url = "{tools}/wire" }

    [tools.ship]
    description = "Ship a parcel."
    input_schema = '{ "type": "object" }'
    approval = "never"
    timeout = "2s"
    summary = "Ship a parcel to {{ input.customer }}"
    http = { url = "{tools}/ship" }
"#;

/// The number of calls that a `bulk` prompt proposes in one turn.
pub const BULK_CALL_COUNT: usize = 200;

/// Acts on the first word of the prompt, with the rest as its argument.
fn generate_reply(request: &RecordedRequest) -> MockReply {
    let prompt = request.get_prompt();
    let (command, argument) = prompt.split_once(' ').unwrap_or_default();
    let refund_input = json!({ "order": argument, "amount": 49.9 });
    match (command, request.get_turn_index()) {
        ("refund", 0) | ("ask", 1) => reply_with_call("refund", refund_input),
        ("ask", 0) => reply_with_text(format!("Shall I cancel order {argument}?")),
        ("mail", 0) => {
            reply_with_call("mail", json!({ "to": "ana@example.com", "subject": "Your order", "body": argument }))
        }
        ("wire", 0) => reply_with_call("wire", json!({ "amount": 900 })),
        ("ship", 0) => reply_with_call("ship", json!({ "customer": argument })),
        ("bulk", 0) => reply_with_call("export", "{}"),
        ("bulk", 1) => {
            (0..BULK_CALL_COUNT).fold(reply_empty(), |reply, index| reply.call("mail", json!({ "index": index })))
        }
        _ => reply_with_text("Done."),
    }
}

/// `ship` always ends in doubt, and `refund` fails for an order whose id contains `FAIL`.
pub async fn start_shop(backend: BackendKind) -> Harness {
    let harness = Harness::start_processes(backend, CONFIG, generate_reply).await;
    harness.tools.set_response("ship", respond_with("").drop_connection());
    harness.tools.set_script("refund", |call| match call.body.contains("FAIL") {
        true => respond_with("the card has expired").status(422),
        false => respond_with("refunded"),
    });
    harness
}
