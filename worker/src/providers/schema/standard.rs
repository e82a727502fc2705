//! Normalizes any dialect of JSON Schema to draft 2020-12, and removes unknown keywords.

use super::{Object, get_subschema_layout, list_subschemas};
use serde_json::Value;
use std::collections::{HashMap, HashSet};
use turno_types::json::Json;

/// Deeper subschemas are left unconstrained, so that a long chain of references cannot overflow the stack.
const MAX_DEPTH: usize = 48;

/// The keywords whose values contain no subschema.
const LEAF_KEYWORDS: &str = "type enum const multipleOf maximum exclusiveMaximum minimum exclusiveMinimum maxLength minLength \
    pattern maxItems minItems uniqueItems maxContains minContains maxProperties minProperties required \
    dependentRequired format contentEncoding contentMediaType title description default deprecated readOnly \
    writeOnly examples";

pub struct NormalizedSchema {
    /// Each of its references is `#/$defs/NAME`.
    pub root: Object,
    pub is_recursive: bool,
}

pub fn normalize_schema(source: &Json) -> NormalizedSchema {
    let source = source.parse().unwrap_or(Value::Null);
    let mut normalizer = Normalizer {
        source: &source,
        names: HashMap::new(),
        in_progress: HashSet::new(),
        defs: Object::new(),
        is_recursive: false,
    };
    let mut root = source.clone();
    normalizer.rewrite_schema(&mut root, 0);
    let mut root = if let Value::Object(root) = root { root } else { Object::new() };
    if !normalizer.defs.is_empty() {
        root.insert("$defs".into(), normalizer.defs.into());
    }
    NormalizedSchema { root, is_recursive: normalizer.is_recursive }
}

struct Normalizer<'a> {
    source: &'a Value,
    /// The name under `$defs` of each reference visited so far.
    names: HashMap<String, String>,
    /// The references whose targets are being rewritten.
    in_progress: HashSet<String>,
    defs: Object,
    is_recursive: bool,
}

impl Normalizer<'_> {
    fn rewrite_schema(&mut self, value: &mut Value, depth: usize) {
        let Value::Object(schema) = value else { return };
        if depth > MAX_DEPTH {
            return schema.clear();
        }
        let reference = schema.shift_remove("$ref");
        upgrade_legacy_keywords(schema);
        schema.retain(|key, _| {
            key != "$defs"
                && (get_subschema_layout(key).is_some() || LEAF_KEYWORDS.split(' ').any(|keyword| keyword == key))
        });
        for child in list_subschemas(schema) {
            self.rewrite_schema(child, depth + 1);
        }
        if let Some(Value::String(reference)) = reference
            && let Some(name) = self.add_definition(reference, depth)
        {
            schema.insert("$ref".into(), format!("#/$defs/{name}").into());
        }
    }

    /// Copies the target of `reference` to `$defs`, since its original location may be moved or removed. Returns its
    /// name.
    fn add_definition(&mut self, reference: String, depth: usize) -> Option<String> {
        if let Some(name) = self.names.get(&reference) {
            self.is_recursive |= self.in_progress.contains(&reference);
            return Some(name.clone());
        }
        let mut target = self.source.pointer(reference.strip_prefix('#')?)?.clone();
        let last_segment = reference.rsplit_once('/').map_or("root", |(_, last_segment)| last_segment);
        let mut name = last_segment.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        while self.defs.contains_key(&name) {
            name = format!("{name}_{}", self.defs.len());
        }
        self.defs.insert(name.clone(), Value::Null);
        self.names.insert(reference.clone(), name.clone());
        self.in_progress.insert(reference.clone());
        self.rewrite_schema(&mut target, depth + 1);
        self.in_progress.remove(&reference);
        self.defs.insert(name.clone(), target);
        Some(name)
    }
}

/// Replaces the constructs of earlier drafts that are invalid in 2020-12.
fn upgrade_legacy_keywords(schema: &mut Object) {
    if let Some(tuple) = schema.get("items").filter(|items| items.is_array()).cloned() {
        schema.insert("prefixItems".into(), tuple);
        let additional_items = schema.shift_remove("additionalItems").unwrap_or(true.into());
        schema.insert("items".into(), additional_items);
    }
    for (exclusive, bound) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
        if schema.get(exclusive).is_some_and(Value::is_boolean)
            && schema.shift_remove(exclusive) == Some(true.into())
            && let Some(bound) = schema.shift_remove(bound)
        {
            schema.insert(exclusive.into(), bound);
        }
    }
    if schema.get("required").is_some_and(|required| !required.is_array()) {
        schema.shift_remove("required");
    }
}
