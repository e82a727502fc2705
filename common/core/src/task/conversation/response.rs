//! Parses the content blocks of a stored Messages API response.

use crate::task::snapshot::AgentSnapshot;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;
use turno_types::json::Json;

#[derive(Deserialize)]
pub(super) struct Block<'a> {
    #[serde(rename = "type", borrow)]
    pub kind: Cow<'a, str>,
    // Raw, because a block of an unknown type may use these names for anything.
    text: Option<&'a RawValue>,
    pub id: Option<&'a RawValue>,
    pub name: Option<&'a RawValue>,
    pub input: Option<&'a RawValue>,
}

pub(super) fn parse_string(raw: Option<&RawValue>) -> String {
    raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

pub(super) fn join_text(blocks: &[Block]) -> String {
    blocks.iter().filter(|block| block.kind == "text").map(|block| parse_string(block.text)).collect()
}

/// Returns the tools that `content` calls and that `snapshot` does not offer.
pub fn list_unknown_tools(content: &Json, snapshot: &AgentSnapshot) -> Vec<String> {
    let calls = content.parse::<Vec<Block>>().into_iter().flatten().filter(|block| block.kind == "tool_use");
    calls.map(|call| parse_string(call.name)).filter(|name| !snapshot.tools.contains_key(name)).collect()
}
