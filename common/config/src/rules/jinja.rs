//! Configures the template engine, and converts values between it and JSON.

mod money;

use super::exact_json::{ExactJson, MAX_DEPTH, find_field};
use indexmap::IndexMap;
use minijinja::machinery::{Instruction, get_compiled_template};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Output, State, UndefinedBehavior, Value};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use std::fmt;
use std::sync::{Arc, LazyLock};
use turno_types::json::Json;

/// The limit for one rendering.
const MAX_INSTRUCTIONS: u64 = 200_000;

/// Any decimal with this many significant digits round-trips through a double.
const MAX_EXACT_DIGITS: usize = 15;

pub(crate) static JINJA_ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().expect("default delimiters"));
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_debug(false);
    environment.set_formatter(write_value);
    environment.add_filter("tojson", |value: &Value| Ok::<_, Error>(to_json(value)?.to_string()));
    environment.add_filter("money", money::format_money);
    environment.add_filter("int", |state: &State, value: &Value, default, base, options| {
        minijinja::filters::int(
            state,
            &to_rounded_float(value).map_or_else(|| value.clone(), Value::from),
            default,
            base,
            options,
        )
    });
    environment
});

/// Rejects unknown filters and tests at compile time. The engine would report them only during a tool call.
pub(crate) fn check_filters_and_tests(template: &minijinja::Template) -> Result<(), Error> {
    let compiled = get_compiled_template(template);
    let mut state = JINJA_ENVIRONMENT.empty_state();
    for instruction in (0..).map_while(|index| compiled.instructions.get(index)) {
        let (name, result) = match instruction {
            Instruction::ApplyFilter(name, ..) => (name, state.apply_filter(name, &[]).map(drop)),
            Instruction::PerformTest(name, ..) => (name, state.perform_test(name, &[]).map(drop)),
            _ => continue,
        };
        if result.is_err_and(|error| matches!(error.kind(), ErrorKind::UnknownFilter | ErrorKind::UnknownTest)) {
            return Err(build_error(format!("there is no filter or test named `{name}`")));
        }
    }
    Ok(())
}

/// Escapes each interpolated value. It is stored in the context under a key that is not a valid identifier.
#[derive(Debug)]
pub(crate) struct Escaper(pub fn(&str) -> String);

impl Escaper {
    pub(crate) const CONTEXT_KEY: &str = "@escape";
}

impl Object for Escaper {}

fn write_value(output: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    let mut text = match value.as_str() {
        Some(text) => text.to_owned(),
        None => to_json(value)?.to_string(),
    };
    if let Some(escaper) = state.lookup(Escaper::CONTEXT_KEY).and_then(|escaper| escaper.downcast_object::<Escaper>()) {
        text = (escaper.0)(&text);
    }
    Ok(output.write_str(&text)?)
}

fn build_error(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Rounds a non-integer to [`MAX_EXACT_DIGITS`], so that 19.99 * 100 gives 1999 although the engine uses doubles.
fn to_rounded_float(value: &Value) -> Option<f64> {
    let float = f64::try_from(value.clone()).ok().filter(|_| value.is_number() && !value.is_integer())?;
    format!("{float:.*e}", MAX_EXACT_DIGITS - 1).parse().ok()
}

pub(crate) fn to_json(value: &Value) -> Result<Json, Error> {
    to_exact_json(value, 0).map(|json| Json::from_value(&json))
}

fn to_exact_json(value: &Value, depth: usize) -> Result<ExactJson, Error> {
    let convert_child = |value: Value| to_exact_json(&value, depth + 1);
    Ok(match value.kind() {
        ValueKind::Undefined => return Err(ErrorKind::UndefinedError.into()),
        _ if depth > 2 * MAX_DEPTH => return Err(build_error("the value is nested too deeply")),
        ValueKind::None => ExactJson::Null,
        ValueKind::Bool => ExactJson::Bool(value.is_true()),
        ValueKind::Number => {
            let digits = to_rounded_float(value).map_or_else(|| value.to_string(), |float| float.to_string());
            ExactJson::Number(RawValue::from_string(digits).map_err(|_| build_error("the number is not finite"))?)
        }
        ValueKind::Seq | ValueKind::Iterable => {
            ExactJson::Array(value.try_iter()?.map(convert_child).collect::<Result<_, _>>()?)
        }
        ValueKind::Map => {
            let members = value.try_iter()?.map(|key| Ok((key.to_string(), convert_child(value.get_item(&key)?)?)));
            ExactJson::Object(members.collect::<Result<_, Error>>()?)
        }
        _ => match value.downcast_object_ref::<ExactNumber>() {
            Some(digits) => ExactJson::Number(digits.0.clone()),
            None => ExactJson::String(value.to_string()),
        },
    })
}

pub(crate) fn to_jinja_value(json: ExactJson) -> Value {
    match json {
        ExactJson::Null => Value::from(()),
        ExactJson::Bool(bool) => bool.into(),
        ExactJson::Number(digits) => convert_number(digits),
        ExactJson::String(text) => text.into(),
        ExactJson::Time(time) => time.to_timestamp().to_string().into(),
        ExactJson::Array(items) => items.into_iter().map(to_jinja_value).collect::<Vec<_>>().into(),
        ExactJson::Object(members) => {
            Value::from_object(OrderedMap(members.into_iter().map(|(k, v)| (k, to_jinja_value(v))).collect()))
        }
    }
}

fn convert_number(digits: Box<RawValue>) -> Value {
    let text = digits.get();
    let mantissa = text.split(['e', 'E']).next().unwrap_or(text).replace(['-', '.'], "");
    let significant_digits = mantissa.trim_matches('0').len();
    let is_exact =
        |float: &f64| significant_digits == 0 || (significant_digits <= MAX_EXACT_DIGITS && float.is_normal());
    (text.parse::<i64>().ok().map(Value::from))
        .or_else(|| text.parse::<i128>().ok().map(Value::from))
        .or_else(|| text.parse().ok().filter(is_exact).map(Value::from))
        .unwrap_or_else(|| Value::from_object(ExactNumber(digits)))
}

/// A number that the engine cannot represent exactly.
#[derive(Debug)]
struct ExactNumber(Box<RawValue>);

impl Object for ExactNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0.get())
    }
}

/// A map in insertion order.
#[derive(Debug)]
pub(crate) struct OrderedMap(pub IndexMap<String, Value>);

impl Object for OrderedMap {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get(key.as_str()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.keys().map(Value::from).collect())
    }
}

/// A task's fields, as the context of a prompt template.
#[derive(Debug)]
pub(crate) struct PromptFields {
    pub values: IndexMap<String, Value>,
    /// The last name whose lookup failed, which the engine's error omits.
    pub last_missing_name: Mutex<Option<String>>,
}

impl PromptFields {
    /// The variable that holds the map of all fields.
    pub(crate) const ALL_FIELDS_NAME: &str = "fields";
}

impl Object for PromptFields {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let name = key.as_str().filter(|name| *name != Escaper::CONTEXT_KEY)?;
        let found = find_field(&self.values, name).cloned();
        let found = found.or_else(|| (name == Self::ALL_FIELDS_NAME).then(|| Value::from_dyn_object(self.clone())));
        if found.is_none() && JINJA_ENVIRONMENT.globals().all(|(global, _)| global != name) {
            *self.last_missing_name.lock() = Some(name.into());
        }
        found
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.values.keys().map(Value::from).collect())
    }
}
