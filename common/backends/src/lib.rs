//! The stores and queues: SQLite, Redis, RabbitMQ and an in-process channel.
//!
//! This crate holds no product rule, and only the `turno` crate depends on it.

pub mod amqp;
pub mod memory;
pub mod redis;
pub mod sqlite;
