//! The model, system prompt and tool definitions of an agent, captured when a task starts.
//!
//! Thinking blocks are bound to the system prompt and tools that produced them, so a task that outlives a deployment
//! must keep sending the same ones.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::OnceLock;
use turno_config::rules::{Schema, SchemaError};
use turno_store::{self as store, StoreError};
use turno_types::digest::Digest;
use turno_types::json::Json;

/// Stored once, under its digest.
#[derive(Debug, Serialize, Deserialize)]
pub struct AgentSnapshot {
    pub model: String,
    /// The constant part of each request.
    #[serde(rename = "head")]
    pub request_template: Json,
    /// Each tool's original input schema.
    pub tools: BTreeMap<String, LazySchema>,
    pub output_schema: Option<LazySchema>,
}

impl AgentSnapshot {
    pub fn encode(&self) -> (Digest, Bytes) {
        let bytes = serde_json::to_vec(self).expect("a snapshot has string keys");
        (Digest::from_parts(&[&bytes]), bytes.into())
    }

    pub fn decode(bytes: &[u8]) -> store::Result<Self> {
        serde_json::from_slice(bytes).map_err(|error| StoreError::Corrupt(format!("an agent snapshot: {error}")))
    }
}

/// A schema that is compiled on first use. Most never are, because the current configuration's schema takes precedence.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct LazySchema {
    pub source: Json,
    #[serde(skip)]
    compiled: OnceLock<Result<Schema, SchemaError>>,
}

impl LazySchema {
    pub fn validate(&self, value: &Json) -> Result<(), SchemaError> {
        self.compiled
            .get_or_init(|| Schema::from_json(self.source.clone()))
            .as_ref()
            .map_err(Clone::clone)?
            .validate_value(value)
    }
}

impl From<Json> for LazySchema {
    fn from(source: Json) -> Self {
        Self { source, compiled: OnceLock::new() }
    }
}

impl std::fmt::Debug for LazySchema {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.source.fmt(f)
    }
}
