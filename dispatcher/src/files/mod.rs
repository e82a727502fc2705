//! Reads the files that users submit, and writes their results. It never accesses the store.

pub mod export;
pub mod import;
