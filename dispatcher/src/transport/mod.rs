//! The interfaces through which users reach the services. None of them checks a permission.

pub mod amqp;
pub mod dashboard;
pub mod http;
pub mod server;
