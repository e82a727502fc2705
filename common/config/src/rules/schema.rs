//! JSON Schemas, for a tool's input and an agent's answer.

use super::error::{SchemaError, truncate_message};
use super::exact_json::ExactJson;
use jsonschema::{ValidationError, Validator};
use serde_json::Value;
use std::fmt;
use std::sync::Arc;
use turno_types::json::{Json, replace_lone_surrogates};

/// Enough for the model to correct its input in one turn.
const MAX_REPORTED_VIOLATIONS: usize = 5;

/// A compiled JSON Schema. Formats are validated, and external references are not resolved.
#[derive(Clone)]
pub struct Schema {
    source: Json,
    validator: Arc<Validator>,
}

impl Schema {
    /// The draft is 2020-12, unless `$schema` names another.
    pub fn from_json(source: Json) -> Result<Self, SchemaError> {
        let options = jsonschema::options().offline().should_validate_formats(true);
        let validator = options
            .build(&parse_strictly(&source)?)
            .map_err(|error| SchemaError::InvalidSchema(describe_error(&error, &error)))?;
        Ok(Self { source, validator: validator.into() })
    }

    pub fn get_source(&self) -> &Json {
        &self.source
    }

    /// Also rejects duplicate keys, and nesting deeper than 64.
    pub fn validate_value(&self, value: &Json) -> Result<(), SchemaError> {
        let value = parse_strictly(value)?;
        if self.validator.is_valid(&value) {
            return Ok(());
        }
        let violations: Vec<_> = self
            .validator
            .iter_errors(&value)
            .take(MAX_REPORTED_VIOLATIONS)
            .map(|error| describe_error(&error, error.masked_with("the value")))
            .collect();
        Err(SchemaError::Violations(violations))
    }

    /// Checks that the Messages API accepts this as a tool's input schema.
    pub(crate) fn check_tool_compatibility(&self) -> Result<(), SchemaError> {
        let schema = parse_strictly(&self.source)?;
        if schema["type"] != "object" {
            return Err(SchemaError::InputNotObject);
        }
        if let Some(keyword) = ["oneOf", "anyOf", "allOf"].into_iter().find(|keyword| schema.get(keyword).is_some()) {
            return Err(SchemaError::TopLevelCombinator { keyword });
        }
        let is_valid_name = |name: &str| {
            (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        };
        match schema["properties"]
            .as_object()
            .and_then(|properties| properties.keys().find(|name| !is_valid_name(name)))
        {
            Some(name) => Err(SchemaError::InvalidPropertyName { name: name.clone() }),
            None => Ok(()),
        }
    }
}

fn parse_strictly(json: &Json) -> Result<Value, SchemaError> {
    ExactJson::parse(json.as_str()).map_err(SchemaError::InvalidJson)?;
    serde_json::from_str(&replace_lone_surrogates(json.as_str()))
        .map_err(|error| SchemaError::InvalidJson(error.into()))
}

fn describe_error(error: &ValidationError, message: impl fmt::Display) -> String {
    truncate_message(match error.instance_path().as_str() {
        "" => message.to_string(),
        path => format!("{path}: {message}"),
    })
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.source, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile_schema(source: &str) -> Result<Schema, SchemaError> {
        Schema::from_json(source.parse().unwrap())
    }

    fn validate_example(value: &str) -> Result<(), SchemaError> {
        let schema = r#"{"type": "object", "required": ["to"], "properties": {
            "to": {"type": "string", "format": "email"}, "amount": {"type": "number", "multipleOf": 0.01}}}"#;
        compile_schema(schema).unwrap().validate_value(&value.parse().unwrap())
    }

    #[test]
    fn every_amount_in_cents_is_a_multiple_of_a_cent() {
        let schema = compile_schema(r#"{"multipleOf": 0.01}"#).unwrap();
        for cents in (0..3000).chain(123_456_789_000..123_456_789_100u64) {
            let amount = format!("{}.{:02}", cents / 100, cents % 100);
            assert_eq!(schema.validate_value(&amount.parse().unwrap()), Ok(()), "{amount}");
        }
    }

    #[test]
    fn violations_omit_the_value() {
        assert_eq!(validate_example(r#"{"to": "ana@example.com", "amount": 19.99}"#), Ok(()));
        assert_eq!(validate_example("{}").unwrap_err().to_string(), r#""to" is a required property"#);
        assert_eq!(
            validate_example(&format!(r#"{{"to": "{}", "amount": 19.999}}"#, "a".repeat(9999)))
                .unwrap_err()
                .to_string(),
            r#"/to: the value is not a "email"; /amount: the value is not a multiple of 0.01"#
        );
    }

    #[test]
    fn duplicate_keys_and_deep_nesting_are_rejected() {
        let validate_member =
            |inner: String| validate_example(&format!(r#"{{"to": "ana@example.com", "x": {inner}}}"#));
        assert!(validate_member(r#"[{"a": 1, "\u0061": 2}]"#.into()).unwrap_err().to_string().contains("twice"));
        assert_eq!(validate_member("[".repeat(63) + &"]".repeat(63)), Ok(()));
        for depth in [64, 10_000] {
            assert!(
                validate_member("[".repeat(depth) + &"]".repeat(depth))
                    .unwrap_err()
                    .to_string()
                    .contains("more than 64 deep")
            );
        }
    }

    #[test]
    fn external_references_are_not_resolved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{}").unwrap();
        assert!(compile_schema(&format!(r#"{{"$ref": "file://{}"}}"#, file.path().display())).is_err());
    }
}
