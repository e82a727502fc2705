//! Golden files of everything that stores, clients and dashboards depend on.
//!
//! `TURNO_BLESS=1` rewrites the generated ones. Review the difference: a changed line is a breaking change.

mod events;
mod interfaces;
mod keys;
mod upgrade;

use std::path::{Path, PathBuf};

fn get_golden_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/files").join(name)
}

#[track_caller]
fn assert_matches_golden(name: &str, actual: &str) {
    let path = get_golden_path(name);
    if std::env::var_os("TURNO_BLESS").is_some() {
        std::fs::write(&path, actual).unwrap();
    }
    let expected = std::fs::read_to_string(&path).unwrap();
    for (index, (actual_line, expected_line)) in actual.lines().zip(expected.lines()).enumerate() {
        assert_eq!(actual_line, expected_line, "line {} of {name}", index + 1);
    }
    assert_eq!(actual.lines().count(), expected.lines().count(), "the line count of {name}");
}
