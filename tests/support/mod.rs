//! What the unit tests and the tests in this folder share.
#![allow(dead_code, reason = "each test target uses a part")]

pub mod gpu;
pub mod hosts;
pub mod oracle;
pub mod pool;
pub mod strategies;
