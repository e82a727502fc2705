//! A call's input as fields, for display and editing.

use super::format::escape_hidden_characters;
use indexmap::IndexMap;
use turno_types::json::Json;

pub struct InputField {
    pub name: String,
    /// A string's own text, or else JSON.
    pub value: String,
    pub is_text: bool,
    /// The original `"name":value` text, sent if the field is not edited. Empty if the input lacks the field.
    pub raw_member: String,
}

#[derive(serde::Deserialize, Default)]
#[serde(default)]
struct Schema {
    properties: IndexMap<String, serde_json::Value>,
}

impl InputField {
    fn new(name: String, json: &Json) -> Self {
        let text = json.parse::<String>().ok().filter(|text| !text.is_empty());
        let json = json.to_compact();
        let raw_member = format!("{}:{json}", Json::from_value(&name));
        Self { name, is_text: text.is_some(), value: text.unwrap_or_else(|| json.to_string()), raw_member }
    }

    /// A string with hidden characters is edited as JSON, where their escapes stand for the same value.
    fn into_editable(self) -> Self {
        if !self.is_text || escape_hidden_characters(&self.value) == self.value.replace("\r\n", "\n") {
            return self;
        }
        Self { value: Json::from_value(&self.value).to_string(), is_text: false, ..self }
    }

    pub fn to_json_key(&self) -> Json {
        Json::from_value(&self.name)
    }
}

pub trait ToFields {
    fn to_fields(&self) -> Vec<InputField>;

    /// `a: 1, b: two`
    fn format_summary(&self) -> String {
        self.to_fields().iter().map(|field| format!("{}: {}", field.name, field.value)).collect::<Vec<_>>().join(", ")
    }
}

impl ToFields for Json {
    fn to_fields(&self) -> Vec<InputField> {
        match self.parse::<IndexMap<String, Json>>() {
            Ok(members) => members.into_iter().map(|(name, json)| InputField::new(name, &json)).collect(),
            Err(_) => vec![InputField::new("(value)".into(), self)],
        }
    }
}

/// Returns the fields of `input`, and an empty field for each other property of `schema`.
pub fn list_editable_fields(input: &Json, schema: Option<&Json>) -> Vec<InputField> {
    let mut fields: Vec<_> = input.to_fields().into_iter().map(InputField::into_editable).collect();
    let schema: Schema = schema.and_then(|schema| schema.parse().ok()).unwrap_or_default();
    for (name, property) in schema.properties {
        if fields.iter().all(|field| field.name != name) {
            let is_text = property["type"] == "string";
            fields.push(InputField { name, value: String::new(), is_text, raw_member: String::new() });
        }
    }
    fields
}

/// Returns a tool's result as records, if it is an object or an array of objects of at most 8 KiB.
pub fn parse_records(result: &str) -> Option<Vec<Vec<InputField>>> {
    const MAX_BYTES: usize = 8 << 10;
    let json: Json = result.parse().ok().filter(|_| result.len() <= MAX_BYTES)?;
    let items = json.parse::<Vec<Json>>().unwrap_or_else(|_| vec![json.clone()]);
    let is_record = |item: &Json| item.parse::<IndexMap<String, Json>>().is_ok_and(|members| !members.is_empty());
    (!items.is_empty() && items.iter().all(is_record)).then(|| items.iter().map(ToFields::to_fields).collect())
}

/// An input with `to`, `subject` and `body`. Every other field is listed as a header, so that none is hidden.
pub struct EmailInput {
    pub headers: Vec<InputField>,
    pub body: InputField,
}

impl EmailInput {
    pub fn from_input(input: &Json) -> Option<Self> {
        let mut headers = input.to_fields();
        let body = headers.remove(headers.iter().position(|field| field.name == "body" && field.is_text)?);
        let has_header = |name| headers.iter().any(|field| field.name == name);
        (has_header("to") && has_header("subject")).then_some(Self { headers, body })
    }

    pub fn get_header(&self, name: &str) -> &str {
        self.headers.iter().find(|field| field.name == name).map_or("", |field| &field.value)
    }
}
