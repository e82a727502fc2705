//! Turno's value types: ids, money, time, JSON, statuses and API types.
//!
//! This crate performs no I/O, and depends on no other crate of the workspace.

pub mod api;
pub mod digest;
pub mod id;
pub mod json;
pub mod money;
pub mod text;
pub mod time;
pub mod tool;
