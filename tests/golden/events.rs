//! Every stored event variant keeps its kind and its field names. These files are written by hand.

use super::get_golden_path;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeSet;
use turno_core::batch::BatchEvent;
use turno_core::cluster::ClusterEvent;
use turno_core::task::event::Event;
use turno_dispatcher::audit::maintenance::MaintenanceEvent;

/// Serde's error for an unknown variant lists the known ones.
fn list_kinds<T: DeserializeOwned>() -> BTreeSet<String> {
    let message = serde_json::from_str::<T>(r#"{"?":{}}"#).err().unwrap().to_string();
    message.split('`').skip(3).step_by(2).map(String::from).collect()
}

fn assert_round_trips<T: Serialize + DeserializeOwned>(name: &str) {
    let mut kinds = BTreeSet::new();
    for line in std::fs::read_to_string(get_golden_path(name)).unwrap().lines() {
        let event: T = serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in {line}"));
        assert_eq!(serde_json::to_string(&event).unwrap(), line);
        kinds.insert(line.split('"').nth(1).unwrap().to_owned());
    }
    assert_eq!(kinds, list_kinds::<T>(), "{name} needs a line for each kind");
}

#[test]
fn every_event_variant_round_trips() {
    assert_round_trips::<Event>("task-events.jsonl");
    assert_round_trips::<BatchEvent>("batch-events.jsonl");
    assert_round_trips::<ClusterEvent>("cluster-events.jsonl");
    assert_round_trips::<MaintenanceEvent>("maintenance-events.jsonl");
}
