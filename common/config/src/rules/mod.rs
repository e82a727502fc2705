//! The languages embedded in a configuration: CEL rules, Jinja templates and JSON Schemas.

mod canonical;
mod compile;
mod error;
mod exact_json;
mod jinja;
mod number;
mod rule;
mod schema;
mod scope;
mod template;

pub use canonical::digest_canonical_json;
pub use error::{
    JsonError, PrecisionError, RuleCompileError, RuleError, SchemaError, TemplateCompileError, TemplateError,
    VariableError,
};
pub use exact_json::{find_field, normalize_field_name};
pub use rule::Rule;
pub use schema::Schema;
pub(crate) use scope::ReferencedPaths;
pub use scope::{PreviousCall, Scope, Submitter, TaskAttributes};
pub use template::Template;
