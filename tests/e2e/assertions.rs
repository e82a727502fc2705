//! Assertions on text.

#[track_caller]
pub fn assert_contains(text: &str, expected: impl ToString) {
    let expected = expected.to_string();
    assert!(text.contains(&expected), "{expected:?} is not in:\n{text}");
}

/// Asserts that `text` contains each of `expected_parts`, in that order and without overlap.
#[track_caller]
pub fn assert_contains_in_order(text: &str, expected_parts: &[&str]) {
    let mut remainder = text;
    for part in expected_parts {
        let Some((_, after)) = remainder.split_once(part) else {
            panic!("{part:?} is missing or out of order in:\n{text}");
        };
        remainder = after;
    }
}
