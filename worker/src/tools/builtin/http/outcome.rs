//! Decides the outcome of a call from its response: `retry_when`, then the status, then the body of a 2xx.

use super::response::DecodedResponse;
use super::status::{convert_error_response, parse_retry_after};
use crate::tools::output::{MAX_ERROR_BYTES, RawOutput};
use indexmap::IndexMap;
use serde_json::Value;
use serde_json::value::RawValue;
use turno_config::rules::{Rule, RuleError, Scope};
use turno_types::json::replace_lone_surrogates;
use turno_types::tool::{Effect, ToolError, ToolErrorKind};

pub struct ResponseClassifier {
    pub retry_when: Option<Rule>,
    pub error_when: Option<Rule>,
    pub scope: Scope,
    pub effect: Effect,
    /// If set, a failure's message quotes only the error members: the rule may exist to hide the rest from the model.
    pub has_result_rule: bool,
}

/// What the body of a 2xx response reports. Each text is the reason, for the error message.
enum BodyVerdict {
    Success,
    Failure(String),
    Inconclusive(String),
}

type Members<'a> = IndexMap<String, &'a RawValue>;

impl ResponseClassifier {
    pub fn classify_response(&self, response: DecodedResponse) -> Result<RawOutput, ToolError> {
        if self.retry_when.as_ref().is_some_and(|rule| self.evaluate_rule(rule, &response) == Ok(true)) {
            let error = self.build_error(ToolErrorKind::RateLimited, "`retry_when` holds", &response);
            return Err(ToolError { retry_after: parse_retry_after(&response.headers), ..error });
        }
        if !response.status.is_success() {
            return Err(convert_error_response(response, self.effect));
        }
        let verdict = match &self.error_when {
            Some(rule) => self.apply_error_rule(rule, &response),
            None => self.apply_default_check(&response),
        };
        match (verdict, &response.read_error) {
            (BodyVerdict::Failure(reason), _) => Err(self.build_error(ToolErrorKind::Failed, &reason, &response)),
            (BodyVerdict::Success, None) => Ok(response.body),
            (BodyVerdict::Success, Some(error)) if self.effect != Effect::Read => {
                let notice = format!("the call succeeded, and then its response was interrupted: {error}");
                Ok(RawOutput { truncation_notice: Some(notice), ..response.body })
            }
            (_, Some(error)) => {
                Err(ToolErrorKind::Unknown.with_message(format!("the response was interrupted: {error}")))
            }
            (BodyVerdict::Inconclusive(reason), None) => {
                let kind = match self.effect {
                    Effect::Read => ToolErrorKind::Failed,
                    // Resending the same idempotency key would replay the same response.
                    Effect::Idempotent => ToolErrorKind::Indeterminate,
                    Effect::Write => ToolErrorKind::Unknown,
                };
                Err(self.build_error(kind, &reason, &response))
            }
        }
    }

    fn evaluate_rule(&self, rule: &Rule, response: &DecodedResponse) -> Result<bool, RuleError> {
        let complete_body = (!response.body.is_truncated).then_some(&*response.body.text);
        rule.evaluate_on_response(&self.scope, response.status.as_u16(), complete_body)
    }

    fn apply_error_rule(&self, rule: &Rule, response: &DecodedResponse) -> BodyVerdict {
        match self.evaluate_rule(rule, response) {
            Ok(false) => BodyVerdict::Success,
            Ok(true) => BodyVerdict::Failure("the body reports a failure (`error_when` holds)".into()),
            Err(error) => {
                let notice =
                    response.body.truncation_notice.as_ref().map(|notice| format!(" ({notice})")).unwrap_or_default();
                BodyVerdict::Inconclusive(format!("`error_when` could not be evaluated: {error}{notice}"))
            }
        }
    }

    fn apply_default_check(&self, response: &DecodedResponse) -> BodyVerdict {
        let text = response.body.text.trim_start();
        let could_be_object = text.starts_with('{') || text.is_empty() && response.read_error.is_some();
        if !could_be_object {
            return BodyVerdict::Success;
        }
        let json = replace_lone_surrogates(text);
        let Ok(members) = serde_json::from_str::<Members>(&json) else {
            // A read has no effect to be in doubt about, and the model is told that its output is truncated.
            if response.body.is_truncated && self.effect != Effect::Read {
                return BodyVerdict::Inconclusive("the body is too large to check for a reported failure".into());
            }
            return BodyVerdict::Success;
        };
        if members.get("errors").is_some_and(|errors| is_non_empty(errors)) {
            if members.get("data").is_some_and(|data| contains_non_null_value(data)) {
                return BodyVerdict::Inconclusive("the body has both `errors` and `data`".into());
            }
            return BodyVerdict::Failure("the body has `errors`".into());
        }
        let is_false = |name: &&str| members.get(*name).is_some_and(|value| value.get() == "false");
        match ["ok", "success"].into_iter().find(is_false) {
            Some(name) => BodyVerdict::Failure(format!("`{name}` is false")),
            None => BodyVerdict::Success,
        }
    }

    fn build_error(&self, kind: ToolErrorKind, reason: &str, response: &DecodedResponse) -> ToolError {
        let text = &response.body.text;
        let details = if self.has_result_rule {
            extract_error_members(text).unwrap_or_default()
        } else if text.len() > MAX_ERROR_BYTES {
            // Truncating the message could remove errors that follow the data.
            extract_error_members(text).unwrap_or_else(|| text.clone())
        } else {
            text.clone()
        };
        kind.with_message(format!("HTTP {}, but {reason}\n{details}", response.status).trim_end())
    }
}

/// Some APIs give `errors` as a flag or a count, for which `false` and 0 are the empty values.
fn is_non_empty(value: &RawValue) -> bool {
    match value.get().as_bytes() {
        [b'[' | b'{' | b'"', content @ .., _] => !content.trim_ascii().is_empty(),
        b"null" | b"false" => false,
        _ => value.get().parse() != Ok(0.0),
    }
}

fn contains_non_null_value(data: &RawValue) -> bool {
    let json = data.get();
    let values = match json.as_bytes() {
        [b'{', ..] => serde_json::from_str::<Members>(json).unwrap_or_default().into_values().collect(),
        [b'[', ..] => serde_json::from_str(json).unwrap_or_default(),
        _ => vec![data],
    };
    values.iter().any(|value: &&RawValue| value.get() != "null")
}

/// One line for the top-level `message`, and one for each member, at any depth, whose name contains `error`.
fn extract_error_members(text: &str) -> Option<String> {
    let root: Value = serde_json::from_str(&replace_lone_surrogates(text)).ok()?;
    let mut lines = Vec::from_iter(root.get("message").map(|message| format!("message: {message}")));
    collect_error_members(&root, &mut lines);
    (!lines.is_empty()).then(|| lines.join("\n"))
}

fn collect_error_members(value: &Value, lines: &mut Vec<String>) {
    for item in value.as_array().into_iter().flatten() {
        collect_error_members(item, lines);
    }
    for (name, member) in value.as_object().into_iter().flatten() {
        if name.to_ascii_lowercase().contains("error") {
            lines.push(format!("{name}: {member}"));
        } else {
            collect_error_members(member, lines);
        }
    }
}
