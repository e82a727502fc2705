//! Request values, which combine literal text, secrets and templates.

use super::error::ActionError;
use crate::Secret;
use crate::reference::{OPENING, TextSyntax, Token, split_references};
use crate::rules::Template;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

/// Split into segments once, when the configuration is loaded, so that a `${...}` in the model's input is never
/// resolved and a `{{ ... }}` in a secret is never rendered.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct TextTemplate(Vec<Segment>);

#[derive(Clone)]
pub enum Segment {
    Literal(String),
    Secret(Secret),
    Template(Template),
}

impl TextTemplate {
    pub fn as_segments(&self) -> &[Segment] {
        &self.0
    }
}

impl TryFrom<String> for TextTemplate {
    type Error = ActionError;

    fn try_from(source: String) -> Result<Self, Self::Error> {
        let mut segments = Vec::new();
        for token in split_references(&source, TextSyntax::Template)? {
            match token {
                Token::Text(text) => Segment::push_text(&mut segments, text)?,
                Token::EscapedOpening => segments.push(Segment::Literal(OPENING.into())),
                Token::Reference(reference) => segments.push(Segment::Secret(Secret::from_reference(reference))),
            }
        }
        Ok(Self(segments))
    }
}

impl Segment {
    /// Appends `text`, which contains no reference: a literal up to the first Jinja delimiter, and a template from
    /// there.
    fn push_text(segments: &mut Vec<Self>, text: &str) -> Result<(), ActionError> {
        let start = ["{{", "{%"].iter().filter_map(|opening| text.find(opening)).min();
        let (literal, template) = text.split_at(start.unwrap_or(text.len()));
        if !literal.is_empty() {
            segments.push(Self::Literal(literal.into()));
        }
        if !template.is_empty() {
            segments.push(Self::Template(template.parse()?));
        }
        Ok(())
    }

    pub(super) fn as_secret(&self) -> Option<&Secret> {
        if let Self::Secret(secret) = self { Some(secret) } else { None }
    }
}

/// A JSON value in which each string is a [`TextTemplate`].
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "serde_json::Value")]
#[schemars(with = "serde_json::Value")]
pub enum JsonTemplate {
    Literal(serde_json::Value),
    Text(TextTemplate),
    Array(Vec<JsonTemplate>),
    Object(IndexMap<String, JsonTemplate>),
}

impl TryFrom<serde_json::Value> for JsonTemplate {
    type Error = ActionError;

    fn try_from(value: serde_json::Value) -> Result<Self, ActionError> {
        use serde_json::Value;
        Ok(match value {
            Value::String(text) => Self::Text(text.try_into()?),
            Value::Array(items) => Self::Array(items.into_iter().map(Self::try_from).collect::<Result<_, _>>()?),
            Value::Object(table) => {
                let entries = table.into_iter().map(|(key, value)| Ok((key, value.try_into()?)));
                Self::Object(entries.collect::<Result<_, ActionError>>()?)
            }
            literal => Self::Literal(literal),
        })
    }
}

impl JsonTemplate {
    pub(super) fn list_text_templates(&self) -> Vec<&TextTemplate> {
        match self {
            Self::Literal(_) => Vec::new(),
            Self::Text(text) => vec![text],
            Self::Array(items) => items.iter().flat_map(Self::list_text_templates).collect(),
            Self::Object(table) => table.values().flat_map(Self::list_text_templates).collect(),
        }
    }
}
