//! The tool kinds that `turno.toml` can define.

pub mod calculator;
pub mod command;
pub mod email;
pub mod http;
pub mod mcp;
pub mod note;
pub mod sql;
