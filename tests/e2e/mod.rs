//! Tests of the real binary, on real servers, with a mock of the model's API.

pub mod assertions;
pub mod audit;
pub mod batches;
pub mod cli;
pub mod config;
pub mod dashboard;
pub mod deploy;
pub mod faults;
pub mod library;
pub mod manual;
pub mod metrics;
pub mod model;
pub mod monitoring;
pub mod openapi;
pub mod policy;
pub mod server;
pub mod tools;
pub mod traces;
pub mod turns;
