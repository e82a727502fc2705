//! The stored form of the types that journals and keys share with the API.
//!
//! Nothing here uses the API's serialization, so renaming a variant or a field there cannot change the stored format.

use serde::{Deserialize, Serialize};
use turno_types::api::{Outcome, Reason, ReviewKind, State, Verdict};
use turno_types::money::Usage;
use turno_types::tool::Effect;

/// An enumeration whose variants have a fixed spelling in events, keys and counter names.
pub trait StoredName: Copy {
    fn to_stored_name(self) -> &'static str;

    fn from_stored_name(name: &str) -> Option<Self>;
}

macro_rules! define_stored_names {
    ($type:ident { $($variant:ident => $name:literal,)+ }) => {
        impl StoredName for $type {
            fn to_stored_name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            fn from_stored_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

define_stored_names!(State {
    Queued => "queued",
    Running => "running",
    Waiting => "waiting",
    Completed => "completed",
    Failed => "failed",
    Cancelled => "cancelled",
});

define_stored_names!(Reason {
    Approval => "approval",
    Doubt => "doubt",
    RateLimit => "rate_limit",
    Retry => "retry",
    Model => "model",
    Tool => "tool",
    Budget => "budget",
    Paused => "paused",
    Serial => "serial",
    MaxTurns => "max_turns",
    MaxTokens => "max_tokens",
    MaxCost => "max_cost",
    Refusal => "refusal",
    Context => "context",
    ModelError => "model_error",
    Crashed => "crashed",
    BadAnswer => "bad_answer",
    UnknownAgent => "unknown_agent",
    CallFailed => "call_failed",
    Unreadable => "unreadable",
});

define_stored_names!(Outcome {
    Pending => "pending",
    Ok => "ok",
    Error => "error",
    Invalid => "invalid",
    Denied => "denied",
    Rejected => "rejected",
    Expired => "expired",
    InDoubt => "in_doubt",
    Skipped => "skipped",
    Cancelled => "cancelled",
});

define_stored_names!(Verdict {
    Approve => "approve",
    Reject => "reject",
    Done => "done",
    Failed => "failed",
    Retry => "retry",
});

define_stored_names!(ReviewKind {
    Approval => "approval",
    Doubt => "doubt",
});

define_stored_names!(Effect {
    Read => "read",
    Idempotent => "idempotent",
    Write => "write",
});

#[derive(Serialize, Deserialize)]
#[serde(remote = "Usage")]
pub(crate) struct StoredUsage {
    #[serde(default)]
    input_tokens: u64,
    #[serde(default)]
    output_tokens: u64,
    #[serde(default)]
    cache_read_input_tokens: u64,
    #[serde(default)]
    cache_creation_input_tokens: u64,
}

/// For `#[serde(with)]` on a field that implements [`StoredName`].
pub(crate) mod name {
    use super::StoredName;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<T: StoredName, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(value.to_stored_name())
    }

    pub fn deserialize<'de, T: StoredName, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        super::parse_name(&String::deserialize(deserializer)?)
    }
}

/// For `#[serde(default, with)]` on an `Option` of a type that implements [`StoredName`].
pub(crate) mod optional_name {
    use super::StoredName;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<T: StoredName, S: Serializer>(value: &Option<T>, serializer: S) -> Result<S::Ok, S::Error> {
        value.map(T::to_stored_name).serialize(serializer)
    }

    pub fn deserialize<'de, T: StoredName, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
        Option::<String>::deserialize(deserializer)?.as_deref().map(super::parse_name).transpose()
    }
}

fn parse_name<T: StoredName, E: serde::de::Error>(name: &str) -> Result<T, E> {
    T::from_stored_name(name).ok_or_else(|| E::custom(format_args!("unknown variant `{name}`")))
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
