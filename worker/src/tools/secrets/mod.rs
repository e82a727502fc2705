//! Resolves secrets for tools, and redacts them from outputs and errors.

mod sources;

pub use sources::iter_tool_secrets;

use crate::redaction::Redactor;
use indexmap::IndexSet;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use std::sync::Arc;
use std::time::{Duration, Instant};
use turno_config::{Config, Secret};
use turno_types::tool::{ToolError, ToolErrorKind};

const REDACTED: &str = "[redacted]";

/// A shorter value is probably a port or a word, and redacting it would corrupt ordinary results.
const MIN_SECRET_LENGTH: usize = 6;

/// How many values, including rotated ones, are kept for redaction.
const MAX_KNOWN_VALUES: usize = 2048;

/// How often the secrets that no call has asked for are read again.
const REFRESH_INTERVAL: Duration = Duration::from_millis(100);

pub struct SecretRegistry {
    config: Arc<Config>,
    known: Mutex<KnownSecrets>,
}

#[derive(Default)]
struct KnownSecrets {
    /// Oldest first.
    values: IndexSet<String>,
    /// The resolved texts whose values are known.
    resolved_texts: IndexSet<String>,
    refreshed_at: Option<Instant>,
    redactor: Option<Arc<Redactor>>,
}

impl SecretRegistry {
    pub fn new(config: Arc<Config>) -> Self {
        Self { config, known: Mutex::default() }
    }

    /// Returns the current value of `secret`. A missing secret is `Unauthorized`, so calls wait as for a rejected
    /// credential.
    pub fn resolve_secret(&self, secret: &Secret) -> Result<SecretString, ToolError> {
        let text = secret.resolve_text().map_err(|error| ToolErrorKind::Unauthorized.with_message(error))?;
        if !self.known.lock().resolved_texts.contains(text.expose_secret()) {
            self.register_values(sources::extract_sensitive_parts(secret));
            self.known.lock().resolved_texts.insert(text.expose_secret().into());
        }
        Ok(text)
    }

    pub fn register_values(&self, values: impl IntoIterator<Item = String>) {
        let mut known = self.known.lock();
        if known.values.len() > MAX_KNOWN_VALUES {
            // This forces a refresh, which restores the values that are still in use.
            *known = KnownSecrets { values: known.values.split_off(MAX_KNOWN_VALUES / 2), ..KnownSecrets::default() };
        }
        for value in values {
            if value.len() >= MIN_SECRET_LENGTH && known.values.insert(value) {
                known.redactor = None;
            }
        }
    }

    /// Replaces every known secret in `text`. If `is_truncated`, also replaces a trailing prefix of a secret.
    pub fn redact_text(&self, mut text: String, is_truncated: bool) -> String {
        let redactor = self.get_redactor();
        text = redactor.redact_text(text, REDACTED);
        if is_truncated {
            redactor.redact_truncated_suffix(&mut text, MIN_SECRET_LENGTH, REDACTED);
        }
        text
    }

    fn get_redactor(&self) -> Arc<Redactor> {
        loop {
            let mut known = self.known.lock();
            if known.refreshed_at.is_some_and(|time| time.elapsed() < REFRESH_INTERVAL) {
                let KnownSecrets { redactor, values, .. } = &mut *known;
                return redactor.get_or_insert_with(|| Redactor::new(values.iter().map(String::as_str)).into()).clone();
            }
            drop(known);
            self.register_values(sources::list_configured_secrets(&self.config));
            self.known.lock().refreshed_at = Some(Instant::now());
        }
    }
}
