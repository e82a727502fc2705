//! Every test that needs more than one crate, in one binary so that it links once.

mod contract;
mod e2e;
mod golden;
mod properties;
mod simulation;
pub mod support;
