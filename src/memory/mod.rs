//! Where tensors lie, and when their bytes may be touched.

mod gate;
mod pool;
mod shared;

pub(crate) use gate::Gate;
pub use pool::Buffer;
pub(crate) use pool::{Access, Extent, Keep, Pool, Region, Space};
pub(crate) use shared::{Mapping, Segment};
pub use shared::{SharedMemory, alloc};
