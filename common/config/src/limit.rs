//! Rate limits: a tool's own, and those of `[limits.NAME]`.

use super::ConfigError;
use super::document::{ConfigLocation, describe_unknown_name};
use super::values::{ConfigDuration, PositiveCount, TextOrTable, check_referenced_paths};
use crate::rules::{Rule, Scope};
use indexmap::IndexMap;
use std::time::Duration;
use turno_types::digest::Digest;

/// Redis adds millionths as doubles, which are exact up to this total.
const MAX_TOTAL: f64 = 9e9;

#[derive(Clone, Debug)]
pub struct RateLimitConfig {
    /// The key of the counter. It contains no `/`, and does not depend on `capacity`.
    pub name: String,
    /// A description for messages: "60 calls per 1m on refund_order".
    pub label: String,
    pub is_shared: bool,
    /// A number of calls or, with `of`, a total in millionths.
    pub capacity: i64,
    pub of: Option<Rule>,
    pub per: Duration,
    pub by: Option<Rule>,
    pub over: OnExceeded,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum OnExceeded {
    #[default]
    Wait,
    Deny,
    Ask,
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RawRateLimitConfig {
    /// The maximum number of calls in any window.
    calls: Option<PositiveCount>,
    /// The maximum sum of `of` in any window.
    total: Option<f64>,
    /// The amount of one call.
    of: Option<Rule>,
    /// The length of the window.
    per: ConfigDuration,
    /// The limit applies separately to each value of this expression.
    by: Option<Rule>,
    /// What happens to a call that exceeds the limit.
    #[serde(default)]
    over: OnExceeded,
}

impl RawRateLimitConfig {
    pub(crate) fn compile_shared_limit(
        self,
        name: &str,
        tool_names: &[String],
        location: &ConfigLocation,
    ) -> Result<RateLimitConfig, ConfigError> {
        Ok(RateLimitConfig { name: name.into(), is_shared: true, ..self.compile_limit(name, tool_names, location)? })
    }

    fn compile_limit(
        self,
        owner: &str,
        tool_names: &[String],
        location: &ConfigLocation,
    ) -> Result<RateLimitConfig, ConfigError> {
        let Self { calls, total, of, per, by, over } = self;
        let (capacity, amount) = match (calls, total, &of) {
            (Some(PositiveCount(calls)), None, None) => {
                (calls.into(), format!("{calls} call{}", if calls == 1 { "" } else { "s" }))
            }
            (None, Some(total), Some(of)) => {
                let remedy = format_args!("`total` must be a number from 0.000001 to {MAX_TOTAL}");
                location.get_key("total").require_condition((1e-6..=MAX_TOTAL).contains(&total), remedy)?;
                ((total * 1e6).round() as i64, format!("{total} of {}", of.get_source()))
            }
            _ => {
                return Err(location
                    .build_error("a limit counts calls or adds amounts; give `calls`, or both `total` and `of`"));
            }
        };
        for (key, rule) in [("of", &of), ("by", &by)] {
            rule.iter().try_for_each(|rule| {
                check_referenced_paths(
                    rule.get_referenced_paths(),
                    Scope::VARIABLE_NAMES,
                    tool_names,
                    &location.get_key(key),
                )
            })?;
        }
        let by_label = by.as_ref().map(|by| format!(" for each {}", by.get_source())).unwrap_or_default();
        let [amount_source, key_source] =
            [&of, &by].map(|rule| rule.as_ref().map_or("", Rule::get_source).trim().as_bytes());
        let digest = Digest::from_parts(&[&per.0.as_millis().to_be_bytes(), amount_source, key_source]);
        Ok(RateLimitConfig {
            name: format!("{owner}.{}", hex::encode(digest.get_prefix::<6>())),
            label: format!("{amount} per {per}{by_label} on {owner}"),
            is_shared: false,
            capacity,
            of,
            per: per.0,
            by,
            over,
        })
    }
}

/// Returns a tool's limits, narrowest scope first. Each has a distinct counter, so that a call is charged to it once.
pub(super) fn compile_tool_limits(
    tool: &str,
    entries: Vec<TextOrTable<RawRateLimitConfig>>,
    shared: &IndexMap<String, RateLimitConfig>,
    tool_names: &[String],
    location: &ConfigLocation,
) -> Result<Vec<RateLimitConfig>, ConfigError> {
    let mut limits = IndexMap::<String, RateLimitConfig>::new();
    for (index, entry) in entries.into_iter().enumerate() {
        let location = location.get_item(index);
        let mut limit = match entry {
            TextOrTable::Table(raw_limit) => raw_limit.compile_limit(tool, tool_names, &location)?,
            TextOrTable::Text(name) => (shared.get(&name).cloned()).ok_or_else(|| {
                location.build_error(describe_unknown_name("limit", &name, shared.keys().map(String::as_str)))
            })?,
        };
        if limits.get(&limit.name).is_some_and(|existing| existing.over != limit.over) {
            limit.name = format!("{}.{}", limit.name, limit.over);
        }
        // Of two limits that differ only in capacity, the smaller implies the other.
        if limits.get(&limit.name).is_none_or(|existing| limit.capacity < existing.capacity) {
            limits.insert(limit.name.clone(), limit);
        }
    }
    let mut limits: Vec<_> = limits.into_values().collect();
    limits.sort_by_key(|limit| (limit.by.is_none(), limit.is_shared));
    Ok(limits)
}
