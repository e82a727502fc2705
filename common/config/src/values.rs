//! Value types that several tables use, and their validation.

use super::document::{ConfigLocation, describe_unknown_name};
use super::{ConfigError, Secret};
use crate::rules::{ReferencedPaths, Schema};
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use std::fmt;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::time::Duration;
use turno_types::json::Json;

/// The Messages API's bound on a tool's name.
pub(crate) const MAX_NAME_LENGTH: usize = 128;

/// The variants omit the value, which may be a secret under the wrong key.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ValueError {
    #[error(r#"this must be a duration with a unit, such as "500ms", "30s", "1m", "72h" or "7d""#)]
    InvalidDuration,
    #[error("this duration must be from 1ms to 3650d")]
    DurationOutOfRange,
    #[error("this must be a whole number from 1 to {}", u32::MAX)]
    CountOutOfRange,
    #[error(r#"this must be an IP address and a port, as in "127.0.0.1:7420""#)]
    InvalidAddress,
}

pub(crate) fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// Restricts names to characters that are safe in requests, URLs and store keys.
pub(crate) fn check_name(name: &str, location: &ConfigLocation) -> Result<(), ConfigError> {
    location.require_condition(
        (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.chars().all(is_name_character),
        format_args!("{name:?} cannot be a name; use up to {MAX_NAME_LENGTH} ASCII letters, digits, `_` and `-`"),
    )
}

/// Checks only a literal `url`. One with references is validated when it is resolved.
pub(crate) fn check_url(url: &Secret, schemes: [&str; 2], location: &ConfigLocation) -> Result<(), ConfigError> {
    let is_valid = |text| url::Url::parse(text).is_ok_and(|url| schemes.contains(&url.scheme()) && url.has_host());
    let [plain, secure] = schemes;
    location.require_condition(
        url.as_literal().is_none_or(is_valid),
        format_args!("this must be a URL: {plain}://HOST or {secure}://HOST"),
    )
}

/// Checks that `paths` reference only `variable_names`, and only the results of `tool_names`.
pub(crate) fn check_referenced_paths(
    paths: &ReferencedPaths,
    variable_names: &[&str],
    tool_names: &[String],
    location: &ConfigLocation,
) -> Result<(), ConfigError> {
    let tool_names: Vec<_> = tool_names.iter().map(String::as_str).collect();
    let levels: [(&[&str], &str, &[&str]); 5] = [
        (&[], "name", variable_names),
        (&["call"], "part of `call`", &["id"]),
        (&["task"], "part of `task`", &["id", "agent", "batch", "fields", "submitter"]),
        (&["task", "submitter"], "part of `task.submitter`", &["name", "roles"]),
        (&["results"], "tool", &tool_names),
    ];
    for (path, kind, known_names) in levels {
        let is_wildcard_tool = |name: &str| {
            name.split_once("__").is_some_and(|(server, _)| known_names.contains(&&*format!("{server}/*")))
        };
        if let Some(name) =
            paths.iter_child_names(path).find(|name| !known_names.contains(name) && !is_wildcard_tool(name))
        {
            return Err(location.build_error(describe_unknown_name(kind, name, known_names.iter().copied())));
        }
    }
    Ok(())
}

/// A duration, such as "500ms", "30s", "1h30m" or "7d".
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(with = "String")]
pub(crate) struct ConfigDuration(pub Duration);

impl TryFrom<toml::Value> for ConfigDuration {
    type Error = ValueError;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let span = value.as_str().and_then(|text| text.trim().to_lowercase().parse::<jiff::Span>().ok());
        let duration = span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok());
        let duration = duration.ok_or(ValueError::InvalidDuration)?;
        let allowed = Duration::from_millis(1)..=Duration::from_hours(3650 * 24);
        let duration = Duration::try_from(duration).ok().filter(|duration| allowed.contains(duration));
        duration.map(Self).ok_or(ValueError::DurationOutOfRange)
    }
}

impl fmt::Display for ConfigDuration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#}", jiff::SignedDuration::try_from(self.0).unwrap_or(jiff::SignedDuration::MAX))
    }
}

pub(crate) fn deserialize_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    ConfigDuration::deserialize(deserializer).map(|duration| duration.0)
}

/// A whole number, 1 or more.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "i64")]
#[schemars(with = "std::num::NonZeroU32")]
pub(crate) struct PositiveCount(pub u32);

impl TryFrom<i64> for PositiveCount {
    type Error = ValueError;

    fn try_from(number: i64) -> Result<Self, ValueError> {
        let count = u32::try_from(number).ok().filter(|count| *count > 0);
        count.map(Self).ok_or(ValueError::CountOutOfRange)
    }
}

pub(crate) fn deserialize_count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    PositiveCount::deserialize(deserializer).map(|count| count.0)
}

pub(crate) fn deserialize_address<'de, D: Deserializer<'de>, T: From<SocketAddr>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let address = String::deserialize(deserializer)?.trim().replace("localhost:", "127.0.0.1:").parse::<SocketAddr>();
    address.map(T::from).map_err(|_| de::Error::custom(ValueError::InvalidAddress))
}

/// A string or a table. Unlike an untagged enum, it preserves the table's errors and their spans.
#[derive(JsonSchema)]
#[schemars(untagged, inline)]
pub(crate) enum TextOrTable<T, S = String> {
    Text(S),
    Table(T),
}

impl<'de, T: Deserialize<'de>, S: Deserialize<'de>> Deserialize<'de> for TextOrTable<T, S> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrTableVisitor<T, S>(PhantomData<(T, S)>);

        impl<'de, T: Deserialize<'de>, S: Deserialize<'de>> Visitor<'de> for TextOrTableVisitor<T, S> {
            type Value = TextOrTable<T, S>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("text in quotes, or a table")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                S::deserialize(de::value::StrDeserializer::new(text)).map(TextOrTable::Text)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(TextOrTable::Table)
            }
        }

        deserializer.deserialize_any(TextOrTableVisitor(PhantomData))
    }
}

pub(crate) type JsonObject = serde_json::Map<String, serde_json::Value>;

impl TextOrTable<JsonObject> {
    pub(crate) fn compile_schema(self, location: &ConfigLocation) -> Result<Schema, ConfigError> {
        let json = match self {
            Self::Text(text) => {
                text.parse().map_err(|error| location.build_error(format!("the schema is not JSON: {error}")))?
            }
            Self::Table(table) => Json::from_value(&table),
        };
        Schema::from_json(json.to_compact())
            .map_err(|error| location.build_error(format!("this is not a JSON Schema: {error}")))
    }
}
