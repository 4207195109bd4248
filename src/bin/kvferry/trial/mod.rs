//! Deployments made from layouts alone, with pools whose every byte can be checked. `bench` and `check` run on them.

mod capacity;
mod contents;
pub mod cuda;
mod geometry;
mod job;
mod pool;
mod ranks;

pub use capacity::available_bytes;
pub use job::{Job, Load, Side};
pub use pool::{Memory, Place};
pub use ranks::Ranks;

/// One process has the connections of a whole deployment. If this fails, an agent says so when it runs out.
pub fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
