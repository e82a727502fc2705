//! Evaluating a rule.

use super::canonical::normalize_key;
use super::compile::{CEL_ENVIRONMENT, CompiledRule};
use super::error::{RuleCompileError, RuleError, truncate_message};
use super::exact_json::ExactJson;
use super::number;
use super::scope::{ReferencedPaths, Scope};
use cel::objects::Key;
use cel::{Context, ExecutionError, Value};
use indexmap::IndexSet;
use rust_decimal::Decimal;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::collections::HashMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::str::FromStr;
use std::sync::Arc;
use turno_types::json::Json;
use turno_types::time::Time;

/// A compiled CEL expression.
#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", description = "A CEL expression.")]
pub struct Rule(Arc<CompiledRule>);

pub struct KeyForms {
    pub normalized: String,
    /// The spelling under which format 1 stored the key.
    pub verbatim: String,
}

impl Rule {
    pub fn get_source(&self) -> &str {
        &self.0.source.source
    }

    pub fn evaluate_condition(&self, scope: &Scope) -> Result<bool, RuleError> {
        require_bool(self.evaluate(scope, [])?)
    }

    /// Evaluates a condition on an HTTP response, with `status` and `output` bound. `body` is `None` if it is
    /// incomplete or not text; `output` is then unbound, so that a condition on `status` alone still has a value.
    pub fn evaluate_on_response(&self, scope: &Scope, status: u16, body: Option<&str>) -> Result<bool, RuleError> {
        let status = ("status", ExactJson::parse(&status.to_string()).expect("an integer is valid JSON"));
        let output = body.map(|body| self.parse_output(body)).transpose()?;
        require_bool(self.evaluate(scope, output.map(|output| ("output", output)).into_iter().chain([status]))?)
    }

    /// Returns the value as text. Values that differ only in surrounding space or numeric spelling give the same text.
    pub fn evaluate_normalized_key(&self, scope: &Scope) -> Result<String, RuleError> {
        self.evaluate_key(scope).map(|key| key.normalized)
    }

    pub fn evaluate_key(&self, scope: &Scope) -> Result<KeyForms, RuleError> {
        let to_text = |json: ExactJson| {
            if let ExactJson::String(text) = json { text } else { Json::from_value(&json).to_string() }
        };
        match to_exact_json(&self.evaluate(scope, [])?, &IndexSet::new())? {
            ExactJson::Null => Err(RuleError::NullKey),
            value => Ok(KeyForms { normalized: to_text(normalize_key(value.clone())), verbatim: to_text(value) }),
        }
    }

    /// Returns the value in millionths, rounded up. Anything but a non-negative number is an error.
    pub fn evaluate_amount(&self, scope: &Scope) -> Result<i64, RuleError> {
        let value = self.evaluate(scope, [])?;
        let digits = number::format_number(&value)
            .ok_or_else(|| RuleError::AmountNotNumeric { type_name: value.type_of().to_string() })?;
        let amount = number::parse_decimal(&digits)?;
        if amount < Decimal::ZERO {
            return Err(RuleError::NegativeAmount { amount });
        }
        let millionths = amount.checked_mul(1_000_000.into()).and_then(|exact| exact.ceil().try_into().ok());
        millionths.ok_or(RuleError::AmountTooLarge { amount })
    }

    /// Evaluates the rule with the tool's `output` bound: as a value if it is JSON, and otherwise as a string.
    pub fn transform_output(&self, scope: &Scope, output: &str) -> Result<Json, RuleError> {
        let output = self.parse_output(output)?;
        let mut key_order = self.0.literal_keys.clone();
        collect_keys(&output, &mut key_order);
        Ok(Json::from_value(&to_exact_json(&self.evaluate(scope, [("output", output)])?, &key_order)?))
    }

    pub(crate) fn get_referenced_paths(&self) -> &ReferencedPaths {
        &self.0.referenced_paths
    }

    /// Parses only the parts of `output` that the rule reads.
    fn parse_output(&self, output: &str) -> Result<ExactJson, RuleError> {
        let paths: Vec<_> =
            self.0.referenced_paths.0.iter().filter(|path| path[0] == "output").map(|path| &path[1..]).collect();
        ExactJson::parse_output_paths(output, &paths).map_err(RuleError::InvalidOutput)
    }

    fn evaluate<'a>(
        &'a self,
        scope: &Scope,
        extra_variables: impl IntoIterator<Item = (&'a str, ExactJson)>,
    ) -> Result<Value, RuleError> {
        let mut context = Context::with_env(CEL_ENVIRONMENT.clone());
        for (name, json) in scope.resolve_variables(&self.0.referenced_paths)?.into_iter().chain(extra_variables) {
            context.add_variable_from_value(name, to_cel_value(json)?);
        }
        // The input comes from a model, so an interpreter panic must deny one call, not abort the worker's task.
        match catch_unwind(AssertUnwindSafe(|| context.resolve(&self.0.expression))) {
            Ok(result) => result.map_err(convert_execution_error),
            Err(_) => Err(RuleError::InterpreterPanicked),
        }
    }
}

fn require_bool(value: Value) -> Result<bool, RuleError> {
    match value {
        Value::Bool(result) => Ok(result),
        other => Err(RuleError::NotBoolean { type_name: other.type_of().to_string() }),
    }
}

fn convert_execution_error(error: ExecutionError) -> RuleError {
    match error {
        ExecutionError::NoSuchKey(name) | ExecutionError::UndeclaredReference(name) => {
            RuleError::Undefined { name: name.to_string() }
        }
        ExecutionError::FunctionError { function, message } if function.is_empty() => {
            RuleError::Execution(truncate_message(message))
        }
        ExecutionError::IndexOutOfBounds(index) => {
            RuleError::IndexOutOfRange { index: number::format_number(&index).unwrap_or_else(|| format!("{index:?}")) }
        }
        ExecutionError::IterationBudgetExceeded { limit } => RuleError::TooManyIterations { limit },
        other => RuleError::Execution(truncate_message(other.to_string())),
    }
}

fn to_cel_value(json: ExactJson) -> Result<Value, RuleError> {
    Ok(match json {
        ExactJson::Null => Value::Null,
        ExactJson::Bool(bool) => Value::Bool(bool),
        ExactJson::Number(digits) => number::parse_number(digits.get()).ok_or(RuleError::ExponentOutOfRange)?,
        ExactJson::String(text) => text.into(),
        ExactJson::Time(time) => {
            let timestamp = chrono::DateTime::from_timestamp_micros(time.0).ok_or(RuleError::TimeOutOfRange)?;
            Value::Timestamp(timestamp.fixed_offset())
        }
        ExactJson::Array(items) => {
            Value::List(Arc::new(items.into_iter().map(to_cel_value).collect::<Result<_, _>>()?))
        }
        ExactJson::Object(members) => {
            let members = members.into_iter().map(|(name, member)| Ok((Key::from(name), to_cel_value(member)?)));
            Value::Map(cel::objects::Map { map: Arc::new(members.collect::<Result<HashMap<_, _>, RuleError>>()?) })
        }
    })
}

/// Sorts the keys of each map by `key_order`, and the remaining keys alphabetically.
fn to_exact_json(value: &Value, key_order: &IndexSet<String>) -> Result<ExactJson, RuleError> {
    Ok(match value {
        Value::Null => ExactJson::Null,
        Value::Bool(bool) => ExactJson::Bool(*bool),
        Value::String(text) => text.as_str().into(),
        Value::Timestamp(timestamp) => ExactJson::Time(Time(timestamp.timestamp_micros())),
        Value::List(items) => {
            ExactJson::Array(items.iter().map(|item| to_exact_json(item, key_order)).collect::<Result<_, _>>()?)
        }
        Value::Map(map) => {
            let members = map.map.iter().map(|(key, member)| Ok((key.to_string(), to_exact_json(member, key_order)?)));
            let mut members = members.collect::<Result<Vec<_>, RuleError>>()?;
            members.sort_by_cached_key(|(name, _)| (key_order.get_index_of(name).unwrap_or(usize::MAX), name.clone()));
            ExactJson::Object(members.into_iter().collect())
        }
        other => {
            let digits = number::format_number(other).and_then(|digits| RawValue::from_string(digits).ok());
            ExactJson::Number(digits.ok_or_else(|| RuleError::NotJson { type_name: other.type_of().to_string() })?)
        }
    })
}

fn collect_keys(json: &ExactJson, key_order: &mut IndexSet<String>) {
    match json {
        ExactJson::Array(items) => items.iter().for_each(|item| collect_keys(item, key_order)),
        ExactJson::Object(members) => {
            key_order.extend(members.keys().cloned());
            members.values().for_each(|member| collect_keys(member, key_order));
        }
        _ => {}
    }
}

impl FromStr for Rule {
    type Err = RuleCompileError;

    fn from_str(source: &str) -> Result<Self, Self::Err> {
        CompiledRule::new(source).map(|compiled| Self(compiled.into()))
    }
}

impl TryFrom<String> for Rule {
    type Error = RuleCompileError;

    fn try_from(source: String) -> Result<Self, Self::Error> {
        source.parse()
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.get_source().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INPUT: &str = r#"{"whole": 20.0, "price": 19.99, "id": 9007199254740993, "big": 9999999999999999999,
        "precise": 20.000000000000000001, "overlong": 20.00000000000000000000000000000000001, "huge": 1e400,
        "to": "Ana@Example.com", "none": null}"#;

    fn compile_rule(source: &str) -> Rule {
        source.parse().unwrap()
    }

    fn evaluate_example(source: &str) -> Result<bool, RuleError> {
        compile_rule(source).evaluate_condition(&Scope::new_example(INPUT))
    }

    fn assert_all_true(sources: &[&str]) {
        for source in sources {
            assert_eq!(evaluate_example(source), Ok(true), "{source}");
        }
    }

    #[test]
    fn arithmetic_is_decimal() {
        assert_all_true(&[
            "input.whole == 20 && 20 == 20.0 && 20u == 20.0 && input.whole in [20] && !(input.whole > 20)",
            "input.price + 1 == 20.99 && input.price * 100 == 1999 && input.price - 19.99 == 0",
            "0.1 + 0.2 <= 0.3 && 0.1 + 0.2 == 0.3 && 899 * 1.21 == 1087.79 && 0 * 1.5 == 0 && 0 + 0.5 == 0.5",
            "7 / 2 == 3.5 && 7 % 2 == 1 && input.price % 0.01 == 0 && 10 / 3 * 1.21 > 4.03 && -input.price < 0",
            "input.id == 9007199254740993 && input.id != 9007199254740992 && input.id > 9007199254740992",
            "input.big > 9223372036854775807 && input.big - 1 != input.big && input.big == double('9999999999999999999')",
            "input.precise > 20 && input.precise != 20 && 20 < input.precise && input.overlong != 20 && -input.precise < -20",
            "double(' 19.990 ') == input.price && double(input.id) == input.id && int('007') == 7",
        ]);
    }

    #[test]
    fn a_number_is_never_silently_rounded() {
        for source in
            ["input.overlong > 20", "input.huge > 20", "input.big * input.big > 0", "input.big + input.precise > 0"]
        {
            assert!(evaluate_example(source).unwrap_err().to_string().contains("exactly"), "{source}");
        }
        assert_all_true(&[
            "'é€' != '' && input.id == 9007199254740993.0 && input.precise == 20.000000000000000001",
            "-2.0 == 0 - 2 && -20.000000000000000001 < -20 && - 1.5 < .5 && input.big == 9999999999999999999u",
        ]);
    }

    #[test]
    fn every_variable_is_bound() {
        assert_all_true(&[
            "results.search.exists(r, r.exists(o, o.id == input.id && o.total == input.price))",
            "results.refund == [] && results['crm__find'] == [] && size(results) >= 2",
            "calls.map(c, c.outcome) == ['error', 'ok'] && calls.exists_one(c, c.outcome == 'ok' && c.input.q == 'ana')",
            "now - calls[0].time == duration('1m') && now > timestamp('2027-01-01T00:00:00Z')",
            "task.batch == null && task.agent == 'support' && 'submit' in task.submitter.roles",
            "task.fields.ticket_id == '007' && has(task.fields.BODY) && !has(task.fields.other)",
            "input.to.lowerAscii().endsWith('@' + 'example.com') && 'a' < 'b' && sets.contains([1, 2], [1])",
        ]);
    }

    #[test]
    fn evaluation_errors_name_their_cause() {
        for (source, expected) in [
            ("input.absent != 1", "`absent` has no value"),
            ("results.refund[0] == 1", "index 0 is out of range for a list"),
            ("input.to > 20", "cannot compare string and int"),
            ("input.none <= 20", "cannot compare null_type and int"),
            ("1 / 0 == 1", "cannot divide 1 and 0 exactly"),
            ("double('NaN') > 1", "\"NaN\" is not a number"),
            ("input.id", "the rule gives a value of type int, not true or false"),
            ("lists.range(999).all(a, lists.range(999).all(b, true)) || true", "the rule takes more than 100000 steps"),
        ] {
            assert_eq!(evaluate_example(source).unwrap_err().to_string(), expected);
        }
        let duplicate_key_scope = Scope::new_example(r#"{"a": 1, "a": 2}"#);
        assert!(
            compile_rule("input.a == 1")
                .evaluate_condition(&duplicate_key_scope)
                .unwrap_err()
                .to_string()
                .contains("twice")
        );
        assert_eq!(
            compile_rule("task.agent == 'support'").evaluate_condition(&duplicate_key_scope),
            Ok(true),
            "unreferenced variables are not parsed"
        );
    }

    #[test]
    fn invalid_rules_do_not_compile() {
        let too_deep = ["(".repeat(500) + "1" + &")".repeat(500), "1+".repeat(4000) + "1", "a.".repeat(4000) + "a"];
        let malformed = ["", "input.a >", "input.a = 1", "input.a.startswith('x')", "A{b: 1}", "'é", "a and b"];
        for source in malformed.into_iter().chain(too_deep.iter().map(String::as_str)) {
            assert!(source.parse::<Rule>().is_err(), "{source}");
        }
    }

    #[test]
    fn the_deepest_rule_fits_a_default_stack() {
        assert_eq!(evaluate_example(&format!("{}1 == 31", "1 + ".repeat(30))), Ok(true));
        assert_eq!(evaluate_example(&format!("{}true{}", "[1].all(a, ".repeat(15), ")".repeat(15))), Ok(true));
        assert_eq!(evaluate_example(&format!("{}true", "input.to == task.id || ".repeat(300))), Ok(true));
    }

    #[test]
    fn equal_values_give_one_key() {
        let key = |source| compile_rule(source).evaluate_normalized_key(&Scope::new_example(INPUT));
        for source in ["20", "input.whole", "'20'", "2e1", "19.5 + 0.5"] {
            assert_eq!(key(source).unwrap(), "20");
        }
        assert_eq!(key("{'b': input.big, 'a': [1.0]}").unwrap(), r#"{"a":[1],"b":9999999999999999999}"#);
        assert!(key("input.none").is_err());
    }

    #[test]
    fn amounts_are_millionths_rounded_up() {
        let amount = |source| compile_rule(source).evaluate_amount(&Scope::new_example(INPUT)).ok();
        assert_eq!(["input.price", "input.precise", "0"].map(amount), [19_990_000, 20_000_001, 0].map(Some));
        assert_eq!(["-0.0000001", "'5'", "input.none", "input.big", "input.huge"].map(amount), [None; 5]);
    }

    #[test]
    fn lone_surrogates_are_read_as_replacement_characters() {
        let json = r#"{"id": 7, "preview": "Thanks \ud83d", "\udc00": 1}"#;
        let mut scope = Scope::new_example(json);
        Arc::get_mut(&mut scope.task).unwrap().fields = json.parse().unwrap();
        scope.previous_calls[1].input = json.parse().unwrap();
        scope.previous_calls[1].result = Some(json.into());
        for path in ["input", "task.fields", "results.search[0]", "calls[1].input"] {
            let source = format!("{path}.id == 7 && {path}.preview == 'Thanks \u{fffd}'");
            assert_eq!(compile_rule(&source).evaluate_condition(&scope), Ok(true), "{source}");
        }
        assert_eq!(
            compile_rule("output.preview").transform_output(&scope, json).unwrap().as_str(),
            "\"Thanks \u{fffd}\""
        );
        let schema = crate::rules::Schema::from_json(r#"{"required": ["preview"]}"#.parse().unwrap()).unwrap();
        assert_eq!(schema.validate_value(&scope.input), Ok(()));
    }

    #[test]
    fn only_the_members_of_output_that_a_rule_reads_are_parsed() {
        let output = r#"{"user": {"id": 1, "name": "a", "unparsable": {"k": 1, "k": 2}}, "tags": {"x": 1, "y": 2}}"#;
        let transform = |source| {
            compile_rule(source).transform_output(&Scope::new_example(INPUT), output).map(|json| json.to_string())
        };
        let source = "[output.user.id, has(output.user.name), has(output.user.age), size(output.tags), output.tags.x]";
        assert_eq!(transform(source).unwrap(), "[1,true,false,2,1]");
        assert!(transform("size(output.user)").unwrap_err().to_string().contains("twice"));
    }

    #[test]
    fn transform_preserves_key_order_and_digits() {
        let transform = |source, output| {
            compile_rule(source).transform_output(&Scope::new_example(INPUT), output).unwrap().to_string()
        };
        let output = r#"{"card": "4242", "id": 123456789012345678901234567890123, "user": {"y": 1.5, "x": null}}"#;
        let expected = r#"{"who":{"y":1.5,"x":null},"id":123456789012345678901234567890123}"#;
        assert_eq!(transform("{'who': output.user, 'id': output.id}", output), expected);
        assert_eq!(transform("output.trim()", " not JSON "), r#""not JSON""#);
    }
}
