//! API types of the cluster status.

use super::{Reason, ReviewKind, State};
use crate::money::Usd;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;

/// A summary of the cluster's state.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    /// Tasks in the store, by state.
    pub counts: BTreeMap<State, u32>,
    /// Tasks that have been archived. `counts` leaves them out, and `cost` includes them.
    #[serde(default)]
    pub archived: u32,
    pub reasons: BTreeMap<Reason, u32>,
    pub cost: Usd,
    /// Open requests, by kind.
    pub requests: BTreeMap<ReviewKind, u32>,
    pub stops: Vec<SuspensionView>,
    pub workers: Vec<Worker>,
    pub agents: Vec<String>,
    /// Changes with every pause and resume. Pass it as `if_version` to act only on this state.
    pub version: u32,
    /// The ids of the tasks and batches that no longer run because their journals are corrupt.
    #[serde(default)]
    pub unreadable: Vec<String>,
}

/// A pause or an outage.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SuspensionView {
    /// `paused`, `model` or `tool`.
    pub reason: Reason,
    /// Null for a cluster-wide pause or a model outage.
    pub tool: Option<String>,
    pub detail: String,
    #[schema(value_type = String, format = DateTime)]
    pub since: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Worker {
    pub id: String,
    pub slots: u32,
    pub busy: u32,
}
