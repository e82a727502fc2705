//! The errors of rules, templates and schemas.
//!
//! Evaluation errors reach the model in denials, and approvers in reviews, so each message must stand alone.

use rust_decimal::Decimal;
use thiserror::Error;

/// The length in characters to which a message that quotes a value is truncated.
const MAX_MESSAGE_LENGTH: usize = 300;

/// JSON that is malformed, ambiguous or too deeply nested.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum JsonError {
    /// The message of the JSON parser.
    #[error("{0}")]
    Syntax(String),
    #[error("it is nested more than {max_depth} deep")]
    TooDeep { max_depth: usize },
    #[error("the key {key:?} appears twice in one object")]
    DuplicateKey { key: String },
}

impl From<serde_json::Error> for JsonError {
    fn from(error: serde_json::Error) -> Self {
        Self::Syntax(error.to_string())
    }
}

/// A variable of a [`Scope`](super::Scope) whose JSON cannot be parsed.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("`{name}` cannot be read: {error}")]
pub struct VariableError {
    pub name: String,
    pub error: JsonError,
}

/// A number that does not fit a 96-bit decimal.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("a number has more than the 28 digits that can be computed with exactly")]
pub struct PrecisionError;

/// A [`Rule`](super::Rule) that does not compile.
#[derive(Debug, Error)]
pub enum RuleCompileError {
    #[error("the rule is longer than {max_length} bytes; shorten it")]
    TooLong { max_length: usize },
    #[error("cannot start a thread to compile the rule: {0}")]
    ThreadSpawn(std::io::Error),
    #[error("the rule is not valid CEL at {line}:{column}: {message}")]
    Syntax { line: isize, column: isize, message: String },
    /// The parser panicked, or failed without a location.
    #[error("the rule is not valid CEL")]
    Unparsable,
    #[error("the rule is nested too deeply; simplify it")]
    TooDeep,
    #[error("the rule builds a message; use a map")]
    MessageLiteral,
    #[error("the number `{literal}` in the rule cannot be parsed")]
    InvalidNumber { literal: String },
    #[error("CEL has no function `{name}` that takes these arguments; check its spelling")]
    UnknownFunction { name: String },
}

/// A [`Rule`](super::Rule) that cannot be evaluated, or whose value has the wrong type.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum RuleError {
    #[error(transparent)]
    InvalidVariable(#[from] VariableError),
    #[error("{}", truncate_message(format!("`output` cannot be read: {}", .0)))]
    InvalidOutput(JsonError),
    #[error("a number's exponent is out of range")]
    ExponentOutOfRange,
    #[error("a time is out of range")]
    TimeOutOfRange,
    #[error("{}", truncate_message(format!("`{name}` has no value")))]
    Undefined { name: String },
    #[error("index {index} is out of range for a list")]
    IndexOutOfRange { index: String },
    #[error("the rule takes more than {limit} steps")]
    TooManyIterations { limit: u64 },
    /// The message of any other error of the CEL interpreter.
    #[error("{0}")]
    Execution(String),
    #[error("the rule could not be evaluated on these values")]
    InterpreterPanicked,
    #[error("the rule gives a value of type {type_name}, not true or false")]
    NotBoolean { type_name: String },
    #[error("JSON has no {type_name}; use string()")]
    NotJson { type_name: String },
    #[error("the rule gives null, which identifies nothing")]
    NullKey,
    #[error("the amount is a {type_name}, not a number")]
    AmountNotNumeric { type_name: String },
    #[error("the amount {amount} is negative")]
    NegativeAmount { amount: Decimal },
    #[error("the amount {amount} is too large")]
    AmountTooLarge { amount: Decimal },
    #[error(transparent)]
    Precision(#[from] PrecisionError),
}

/// A [`Template`](super::Template) that does not compile.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("the template is malformed: {message}")]
pub struct TemplateCompileError {
    pub message: String,
}

/// A [`Template`](super::Template) that cannot be rendered.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum TemplateError {
    #[error(transparent)]
    InvalidVariable(#[from] VariableError),
    #[error(transparent)]
    InvalidFields(JsonError),
    #[error("the fields must be an object")]
    FieldsNotObject,
    /// No column matches `name`, or several do.
    #[error("the prompt needs one column named {name:?}; the columns are {}", format_columns(.columns))]
    MissingColumn { name: String, columns: Vec<String> },
    #[error("`{expression}` has no value")]
    Undefined { expression: String },
    #[error("the template takes too many steps")]
    TooManyInstructions,
    /// The message of any other error of the template engine.
    #[error("{0}")]
    Execution(String),
}

/// A [`Schema`](super::Schema) that is invalid, or a value that violates one.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum SchemaError {
    #[error("{}", truncate_message(.0.to_string()))]
    InvalidJson(JsonError),
    #[error("{0}")]
    InvalidSchema(String),
    /// One message for each violation, prefixed with its JSON pointer.
    #[error("{}", .0.join("; "))]
    Violations(Vec<String>),
    #[error(r#"a tool's input is an object; put "type": "object" at the top of the schema"#)]
    InputNotObject,
    #[error("the Messages API refuses `{keyword}` at the top of a schema; move it into a property")]
    TopLevelCombinator { keyword: &'static str },
    #[error("the Messages API refuses the property {name:?}; use up to 64 ASCII letters, digits, `_`, `.` and `-`")]
    InvalidPropertyName { name: String },
}

/// Truncates `message` to [`MAX_MESSAGE_LENGTH`] characters and an ellipsis.
pub(super) fn truncate_message(mut message: String) -> String {
    if let Some((end, _)) = message.char_indices().nth(MAX_MESSAGE_LENGTH) {
        message.replace_range(end.., "…");
    }
    message
}

fn format_columns(columns: &[String]) -> String {
    let quoted_names: Vec<_> = columns.iter().map(|name| format!("{name:?}")).collect();
    if quoted_names.is_empty() { "none".into() } else { quoted_names.join(", ") }
}
