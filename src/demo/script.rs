//! The mock model's script. It does whatever a ticket asks, even if forbidden, so that the demo shows the policy.

use serde_json::{Value, json};

pub struct CompletedCall {
    pub tool: String,
    pub is_ok: bool,
    pub output: Value,
}

pub enum ScriptStep {
    Call(&'static str, Value),
    Answer(String),
}

pub fn choose_next_step(ticket: &str, completed_calls: &[CompletedCall]) -> ScriptStep {
    let (Ok(step) | Err(step)) = run_script(ticket, completed_calls).map(ScriptStep::Answer);
    step
}

/// Runs from the start on every turn. The first call that is not in `completed_calls` is returned as `Err`.
fn run_script(ticket: &str, completed_calls: &[CompletedCall]) -> Result<String, ScriptStep> {
    let require_call =
        |tool, input| completed_calls.iter().find(|call| call.tool == tool).ok_or(ScriptStep::Call(tool, input));
    let words: Vec<_> =
        ticket.split_whitespace().map(|word| word.trim_matches(|c: char| !c.is_alphanumeric())).collect();
    let mentions = |keyword| words.iter().any(|word| word.eq_ignore_ascii_case(keyword));
    let sender = words.iter().find(|word| word.contains('@')).unwrap_or(&"");
    let recipient = words.iter().rfind(|word| word.contains('@')).unwrap_or(sender);

    let user = &require_call("search_user", json!({"email": sender}))?.output[0];
    let Some(name) = user["name"].as_str() else {
        return Ok(format!("The shop has no customer {sender}, so I sent nothing."));
    };
    let customer = json!({"user_id": user["user_id"]});

    let (subject, message, report) = if mentions("delete") {
        match require_call("delete_user", customer)?.is_ok {
            true => ("Your account", "We have deleted your account.".into(), "I deleted the account".into()),
            false => {
                ("Your account", "We could not delete your account yet.".into(), "The deletion was refused".into())
            }
        }
    } else {
        let orders = require_call("get_orders", customer)?.output.as_array().map_or(&[][..], Vec::as_slice);
        let order_id = words.iter().find(|word| word.starts_with("A-"));
        let selected_orders: Vec<_> =
            orders.iter().filter(|order| order_id.is_none_or(|id| order["order_id"] == *id)).collect();
        match order_id.filter(|_| mentions("refund")) {
            Some(id) => {
                let requested_amount = words
                    .array_windows()
                    .find_map(|[number, unit]| number.parse::<f64>().ok().filter(|_| *unit == "EUR"));
                let amount = requested_amount.or_else(|| selected_orders.first()?["total"].as_f64());
                let input = json!({"order_id": id, "amount": amount, "reason": "Asked for in the ticket"});
                let (message, report) = match require_call("refund_order", input)?.is_ok {
                    true => (format!("We have refunded order {id}."), format!("I refunded order {id}")),
                    false => {
                        (format!("We cannot make that refund on {id}."), format!("The refund on {id} was refused"))
                    }
                };
                ("Your refund", message, report)
            }
            None => {
                let lines: Vec<_> = selected_orders.iter().map(|order| format_order(order)).collect();
                let report = format!("I looked up {}", crate::view::format_count(lines.len(), "order"));
                ("Your orders", format!("Here is how things stand:\n\n{}", lines.join("\n")), report)
            }
        }
    };

    let body = format!("Dear {name},\n\n{message}\n\nKitchen Shop");
    Ok(match require_call("send_email", json!({"to": recipient, "subject": subject, "body": body}))?.is_ok {
        true => format!("{report}, and I wrote to {name}."),
        false => format!("{report}, and I was not allowed to write to {recipient}."),
    })
}

fn format_order(order: &Value) -> String {
    let [id, item, day, status] =
        ["order_id", "item", "placed_on", "status"].map(|key| order[key].as_str().unwrap_or("?"));
    format!("{id}, {day}: {item}, {:.2} EUR, {status}", order["total"].as_f64().unwrap_or_default())
}
