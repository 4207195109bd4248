//! The CUDA engine.

use super::Device;
use crate::Result;
use crate::error::error;
use std::sync::Arc;

/// Opens the GPU with `ordinal`, or else the one whose context is current on this thread. Its kernels take at most
/// `multiprocessors`, or all for 0.
pub(crate) fn open(ordinal: Option<u32>, multiprocessors: u32) -> Result<Arc<dyn Device>> {
    Err(error!(Unavailable, "this build cannot use CUDA device {ordinal:?} with {multiprocessors} multiprocessors"))
}
