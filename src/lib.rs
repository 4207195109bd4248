//! kvferry moves a request's KV cache from the ranks of a prefill engine to the ranks of a decode engine.
//!
//! Each rank says what its memory means, once, in a [`Layout`]. The library derives who sends what to whom (a
//! [`Plan`]), how to move it in few large operations, and whose acknowledgement frees which blocks. An [`Agent`] is one
//! rank's end of every transfer.

mod agent;
mod copy;
mod error;
mod layout;
mod memory;
mod named;
mod plan;
mod protocol;
mod transport;

// The reference for mappings is written against the public names, and is shared with the tests in `tests/`.
#[cfg(test)]
extern crate self as kvferry;
#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;

pub use agent::{Agent, Blocks, Config, Counters, LinkStats, Offer, Publish, Receive, Secret, Stats, Tokens};
pub use copy::After;
pub use error::{Code, Error, Result};
pub use layout::{Axis, Dtype, Group, GroupKind, Interleave, Kv, Layout, Paged, Role, Scale, State, Tensor};
pub use memory::{Buffer, SharedMemory, alloc};
pub use plan::{Description, Flow, Mode, Path, Plan, Transport};
pub use protocol::{Ending, Event, Report};
