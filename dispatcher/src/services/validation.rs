//! Validates the request parameters that several services share.

use super::{Result, ServiceError};
use turno_config::{AgentConfig, Config};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;
/// The size limit of a reason, name or idempotency key.
const MAX_TEXT_BYTES: usize = 16 << 10;

/// Fails if the caller acted on `expected_version` of `resource`, and another command has changed it since.
pub fn check_version(resource: impl std::fmt::Display, version: u32, expected_version: Option<u32>) -> Result<()> {
    match expected_version.filter(|expected| *expected != version) {
        Some(expected_version) => {
            Err(ServiceError::VersionMismatch { resource: resource.to_string(), version, expected_version })
        }
        None => Ok(()),
    }
}

/// Checks the size of the optional parameter `name`. Returns `None` if `text` is blank.
pub fn validate_text(name: &str, text: Option<String>) -> Result<Option<String>> {
    match text {
        Some(text) if text.len() > MAX_TEXT_BYTES => {
            Err(ServiceError::TooLarge(format!("the {name} is longer than the limit of {MAX_TEXT_BYTES} bytes")))
        }
        text => Ok(text.filter(|text| !text.trim().is_empty())),
    }
}

pub fn validate_page_size(limit: Option<usize>) -> Result<usize> {
    match limit.unwrap_or(DEFAULT_PAGE_SIZE) {
        limit @ 1..=MAX_PAGE_SIZE => Ok(limit),
        limit => Err(ServiceError::InvalidRequest(format!("limit is {limit}, and must be from 1 to {MAX_PAGE_SIZE}"))),
    }
}

pub fn to_cursor_error<E>(_: E) -> ServiceError {
    ServiceError::InvalidRequest("`after` must be the `next` of an earlier page".into())
}

/// Returns whether `actual` passes a filter parameter. An absent parameter matches every value.
pub fn matches_filter<T: PartialEq>(expected: &Option<T>, actual: &T) -> bool {
    expected.as_ref().is_none_or(|expected| expected == actual)
}

pub fn resolve_agent<'a>(config: &'a Config, name: Option<&str>) -> Result<(&'a str, &'a AgentConfig)> {
    let agents = &config.agents;
    let found = name.map_or(agents.first().filter(|_| agents.len() == 1), |name| agents.get_key_value(name));
    found.map(|(name, agent)| (name.as_str(), agent)).ok_or_else(|| {
        let problem = name.map_or("`agent` is required".into(), |name| format!("there is no agent named {name:?}"));
        ServiceError::InvalidRequest(format!(
            "{problem}; the agents are {}",
            agents.keys().cloned().collect::<Vec<_>>().join(", ")
        ))
    })
}

pub fn require_model_price(config: &Config, agent: &AgentConfig, model: Option<&str>) -> Result<()> {
    let model = model.unwrap_or(&agent.model);
    let unpriced = || {
        ServiceError::InvalidRequest(format!(
            "a budget needs the price of {model}; give it under [prices] in the configuration"
        ))
    };
    config.get_price(model).map(drop).ok_or_else(unpriced)
}

pub fn require_known_tool(config: &Config, name: &str) -> Result<()> {
    config.find_tool(None, name).map(drop).ok_or_else(|| {
        let known = config.get_tool_names().join(", ");
        ServiceError::NotFound(format!("there is no tool named {name:?}; the tools are {known}"))
    })
}
