//! Templates: prompts, summaries and the parts of a tool's request.

use super::error::{TemplateCompileError, TemplateError};
use super::exact_json::ExactJson;
use super::jinja::{self, Escaper, JINJA_ENVIRONMENT, OrderedMap, PromptFields};
use super::scope::{ReferencedPaths, Scope};
use minijinja::{Environment, ErrorKind, Value};
use serde::Deserialize;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use turno_types::json::Json;

/// A compiled template. A missing value is an error, and a value is never read as a template itself.
#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", description = "A Jinja template.")]
pub struct Template(Arc<CompiledTemplate>);

struct CompiledTemplate {
    source: String,
    /// Holds the template as [`TEXT_TEMPLATE`] and, if it is a single expression, also as [`VALUE_TEMPLATE`].
    environment: Environment<'static>,
    /// The expression, if the template is a single `{{ ... }}`.
    expression: Option<String>,
    referenced_paths: ReferencedPaths,
    variable_names: Vec<String>,
}

const TEXT_TEMPLATE: &str = "text";
const VALUE_TEMPLATE: &str = "value";

impl Template {
    pub fn get_source(&self) -> &str {
        &self.0.source
    }

    /// Returns the top-level variables that the template references, except `fields`.
    pub fn get_variable_names(&self) -> &[String] {
        &self.0.variable_names
    }

    pub fn render_text(&self, scope: &Scope) -> Result<String, TemplateError> {
        self.render_context(build_context(scope.resolve_variables(&self.0.referenced_paths)?, None))
            .map_err(|error| self.convert_error(&error))
    }

    /// Passes each interpolated value through `escape`, empty ones too, and the template's own text as it is.
    pub fn render_escaped(&self, scope: &Scope, escape: fn(&str) -> String) -> Result<String, TemplateError> {
        self.render_context(build_context(scope.resolve_variables(&self.0.referenced_paths)?, Some(Escaper(escape))))
            .map_err(|error| self.convert_error(&error))
    }

    /// A template that is a single `{{ ... }}` keeps its value's type and digits. Any other gives a string.
    pub fn render_json(&self, scope: &Scope) -> Result<Json, TemplateError> {
        let Some(expression) = &self.0.expression else {
            return self.render_text(scope).map(|text| Json::from_value(&text));
        };
        let values = scope.resolve_variables(&self.0.referenced_paths)?;
        // A plain path is copied without entering the engine, which would turn 19.90 into 19.9.
        if let [(name, root)] = values.as_slice()
            && let mut path = expression.split('.')
            && path.next() == Some(name)
            && expression.chars().all(|c| c.is_alphanumeric() || "._".contains(c))
            && let Some(found) = path.try_fold(root, ExactJson::get_member)
        {
            return Ok(Json::from_value(found));
        }
        let evaluate = || {
            let rendered =
                self.0.environment.get_template(VALUE_TEMPLATE)?.render_captured(build_context(values, None))?;
            jinja::to_json(&rendered.state().lookup(VALUE_TEMPLATE).unwrap_or_default())
        };
        evaluate().map_err(|error| match error.kind() {
            ErrorKind::UndefinedError => TemplateError::Undefined { expression: expression.clone() },
            _ => self.convert_error(&error),
        })
    }

    /// Renders an agent's prompt, with a task's `fields` as the variables.
    pub fn render_fields(&self, fields: &Json) -> Result<String, TemplateError> {
        let ExactJson::Object(fields) = ExactJson::parse(fields.as_str()).map_err(TemplateError::InvalidFields)? else {
            return Err(TemplateError::FieldsNotObject);
        };
        // An empty cell is stored as null.
        let convert_field = |json| if let ExactJson::Null = json { "".into() } else { jinja::to_jinja_value(json) };
        let values = fields.into_iter().map(|(name, json)| (name, convert_field(json))).collect();
        let columns = Arc::new(PromptFields { values, last_missing_name: Default::default() });
        self.render_context(Value::from_dyn_object(columns.clone())).map_err(|error| {
            match columns.last_missing_name.lock().take() {
                Some(name) if error.to_string().contains("undefined") => {
                    TemplateError::MissingColumn { name, columns: columns.values.keys().cloned().collect() }
                }
                _ => self.convert_error(&error),
            }
        })
    }

    pub(crate) fn get_referenced_paths(&self) -> &ReferencedPaths {
        &self.0.referenced_paths
    }

    fn render_context(&self, context: Value) -> Result<String, minijinja::Error> {
        self.0.environment.get_template(TEXT_TEMPLATE)?.render(context)
    }

    fn convert_error(&self, error: &minijinja::Error) -> TemplateError {
        let expression =
            error.range().filter(|_| error.name() == Some(TEXT_TEMPLATE)).and_then(|range| self.0.source.get(range));
        match (error.kind(), expression) {
            (ErrorKind::UndefinedError, Some(expression)) => TemplateError::Undefined { expression: expression.into() },
            (ErrorKind::OutOfFuel, _) => TemplateError::TooManyInstructions,
            _ => TemplateError::Execution(describe_error(error)),
        }
    }
}

fn describe_error(error: &minijinja::Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), Into::into)
}

fn build_context(values: Vec<(&str, ExactJson)>, escape: Option<Escaper>) -> Value {
    let values = values.into_iter().map(|(name, json)| (name.into(), jinja::to_jinja_value(json)));
    let escape = escape.map(|escape| (Escaper::CONTEXT_KEY.into(), Value::from_object(escape)));
    Value::from_object(OrderedMap(values.chain(escape).collect()))
}

impl FromStr for Template {
    type Err = TemplateCompileError;

    fn from_str(source: &str) -> Result<Self, Self::Err> {
        let to_compile_error = |error| TemplateCompileError { message: describe_error(&error) };
        let mut environment = JINJA_ENVIRONMENT.clone();
        environment.add_template_owned(TEXT_TEMPLATE, source.to_owned()).map_err(to_compile_error)?;

        let template = environment.get_template(TEXT_TEMPLATE).map_err(to_compile_error)?;
        jinja::check_filters_and_tests(&template).map_err(to_compile_error)?;
        let paths = template.undeclared_variables(true);
        let paths = paths.iter().filter(|path| environment.globals().all(|(global, _)| global != *path));
        let referenced_paths = ReferencedPaths(paths.map(|path| path.split('.').map(Into::into).collect()).collect());
        let variable_names = referenced_paths
            .list_root_names()
            .into_iter()
            .filter(|name| *name != PromptFields::ALL_FIELDS_NAME)
            .map(Into::into)
            .collect();

        // For `{{ a }} and {{ b }}` the inner text is not an expression, so the assignment does not compile.
        let expression = (source.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}")))
            .map(|inner| inner.trim_matches(['-', '+']).trim().to_owned())
            .filter(|inner| {
                environment
                    .add_template_owned(VALUE_TEMPLATE, format!("{{% set {VALUE_TEMPLATE} = {inner} %}}"))
                    .is_ok()
            });
        Ok(Self(Arc::new(CompiledTemplate {
            source: source.into(),
            environment,
            expression,
            referenced_paths,
            variable_names,
        })))
    }
}

impl TryFrom<String> for Template {
    type Error = TemplateCompileError;

    fn try_from(source: String) -> Result<Self, Self::Error> {
        source.parse()
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.get_source().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INPUT: &str = r#"{"price": 19.90, "id": 9223372036854775807, "long": 0.12345678901234567890123, "ok": true,
        "none": null, "tag": "<b>&", "empty": "", "cents": 19.99, "map": {"z": 1, "a": [1e400]}}"#;

    fn compile_template(source: &str) -> Template {
        source.parse().unwrap()
    }

    fn render_example(source: &str) -> Result<String, TemplateError> {
        compile_template(source).render_text(&Scope::new_example(INPUT))
    }

    fn render_prompt(source: &str, fields: &str) -> Result<String, TemplateError> {
        compile_template(source).render_fields(&fields.parse().unwrap())
    }

    #[test]
    fn values_are_printed_as_they_are() {
        for (source, expected) in [
            ("{{ input.id }} {{ input.long }}", "9223372036854775807 0.12345678901234567890123"),
            ("{{ input.ok }} {{ input.none }} {{ input.tag }}\n", "true null <b>&\n"),
            ("{{ input.map }} {{ input.map | tojson }}", r#"{"z":1,"a":[1e400]} {"z":1,"a":[1e400]}"#),
            ("{{ task.fields.ticket_id }} {{ task.fields.body }}", "007 {{ 1 + 1 }}"),
            ("{{ results.search[0][0].id }} {{ now }}", "9007199254740993 2027-01-15T08:00:00Z"),
            ("{{ input.cents * 100 }} {{ (input.cents * 100) | int }}", "1999 1999"),
            ("{{ input.absent | default('none') }}", "none"),
        ] {
            assert_eq!(render_example(source).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn an_unknown_filter_or_test_is_found_before_any_rendering() {
        for source in ["{% if false %}{{ input.a | currency }}{% endif %}", "{{ input.a is currency }}"] {
            assert!(source.parse::<Template>().unwrap_err().to_string().contains("`currency`"), "{source}");
        }
    }

    #[test]
    fn a_missing_value_is_an_error() {
        assert_eq!(render_example("a {{ input.absent }}").unwrap_err().to_string(), "`input.absent` has no value");
        for source in ["{% if input.absent %}{% endif %}", "{{ [input.absent] }}", "{{ call.id }}"] {
            assert!(render_example(source).is_err(), "{source}");
        }
        assert!(compile_template("{{ input.absent }}").render_json(&Scope::new_example(INPUT)).is_err());
    }

    #[test]
    fn instruction_count_is_bounded() {
        let source = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert_eq!(render_example(source).unwrap_err().to_string(), "the template takes too many steps");
    }

    #[test]
    fn a_single_expression_keeps_its_type() {
        for (source, expected) in [
            ("{{ input.price }}", "19.90"),
            ("{{input['long']}}", "0.12345678901234567890123"),
            ("{{ [input.id, input.none, {'a': -1}] }}", r#"[9223372036854775807,null,{"a":-1}]"#),
            ("{{ input.ok }}{{ input.ok }}", r#""truetrue""#),
            ("plain", r#""plain""#),
        ] {
            assert_eq!(compile_template(source).render_json(&Scope::new_example(INPUT)).unwrap().as_str(), expected);
        }
    }

    #[test]
    fn every_value_is_escaped_and_nothing_else() {
        let escaped = compile_template("a/{{ input.tag }}/{{ input.empty }}/{{ input.tag | safe }}")
            .render_escaped(&Scope::new_example(INPUT), |text| format!("({text})"));
        assert_eq!(escaped.unwrap(), "a/(<b>&)/()/(<b>&)");
    }

    #[test]
    fn column_lookup_ignores_case_and_spacing() {
        let fields = r#"{" Ticket  ID": "007", "E-Mail": "a@b.c", "note": null}"#;
        assert_eq!(render_prompt("{{ ticket_id }} {{ fields['e-mail'] }}{{ note }}", fields).unwrap(), "007 a@b.c");
        assert_eq!(
            compile_template("{{ b.c }}{{ fields.x }}{% for i in range(a) %}{{ i }}{% endfor %}").get_variable_names(),
            ["a", "b"]
        );
    }

    #[test]
    fn a_missing_or_ambiguous_column_is_named() {
        let fields = r#"{"Body": "a", "BODY": "b"}"#;
        assert_eq!(render_prompt("{{ BODY }}", fields).unwrap(), "b");
        for source in ["{{ body }}", "{{ body | upper }}", "{{ fields['body'] }}", "{{ body ~ BODY }}"] {
            let expected = r#"the prompt needs one column named "body"; the columns are "Body", "BODY""#;
            assert_eq!(render_prompt(source, fields).unwrap_err().to_string(), expected, "{source}");
        }
    }
}
