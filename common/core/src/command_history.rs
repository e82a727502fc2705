//! The preconditions of user commands: idempotency keys and versions.

use std::collections::VecDeque;

/// A client repeats a request within moments, so only the latest keys are needed.
const MAX_KEY_COUNT: usize = 256;

/// The user commands that a journal has recorded.
#[derive(Clone, Debug, Default)]
pub struct CommandHistory {
    /// The number of commands.
    pub version: u32,
    recent_keys: VecDeque<String>,
}

impl CommandHistory {
    pub fn record_command(&mut self, key: Option<String>) {
        self.version += 1;
        self.record_key(key);
    }

    /// Remembers `key` without advancing the version, for a command that had no effect.
    pub fn record_key(&mut self, key: Option<String>) {
        self.recent_keys.extend(key);
        if self.recent_keys.len() > MAX_KEY_COUNT {
            self.recent_keys.pop_front();
        }
    }

    /// Returns whether a command with the idempotency key `key` has been applied.
    pub fn contains_key(&self, key: Option<&str>) -> bool {
        key.is_some_and(|key| self.recent_keys.iter().any(|recent| recent == key))
    }
}
