//! The border to a GPU. Nothing outside an implementation of [`Device`] knows the vendor.

use super::Done;
use crate::Result;
use crate::memory::{Extent, Keep, Pool};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// GPU work that must finish before a request's blocks are touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct After(pub(crate) Work);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Event(usize),
    Stream(usize),
}

impl After {
    /// The work that a `CUevent` has recorded when the call that takes this is made.
    ///
    /// # Safety
    ///
    /// `event` must be a live `CUevent` during that call.
    pub unsafe fn cuda_event(event: usize) -> Self {
        Self(Work::Event(event))
    }

    /// The work that is queued on a `CUstream` when the call that takes this is made. 0 is the default stream.
    ///
    /// # Safety
    ///
    /// `stream` must be a live `CUstream`, or 0, during that call.
    pub unsafe fn cuda_stream(stream: usize) -> Self {
        Self(Work::Stream(stream))
    }
}

/// Memory that kernels can address at `address` for as long as `keep` lives.
pub(crate) struct DeviceMapping {
    pub address: u64,
    pub keep: Keep,
}

/// GPU memory as a dma-buf, whose first byte is at `address`.
pub(crate) struct DmaBuf {
    pub file: OwnedFd,
    pub address: u64,
}

/// One GPU. Any thread may call any method, and only `make_current` changes the caller's current context.
pub(crate) trait Device: Send + Sync {
    /// Checks that `len` bytes at `address` are this GPU's memory.
    fn check(&self, address: u64, len: u64) -> Result<()>;

    /// Fills `to` from `from`, or with zeros, and returns at once. The extents have one length. Each bounded launch
    /// holds their accesses until it has finished. By `done`, which counts launches, the bytes are visible to any
    /// later kernel and to the host.
    fn copy(&self, from: Option<Extent>, to: Extent, done: Done);

    /// Returns at once, and calls `done` when `work` has finished. The caller may then destroy or reuse its handle.
    fn after(&self, work: After, done: Done) -> Result<()>;

    /// The host memory of a staging pool, as kernels reach it.
    fn pin(&self, staging: &Arc<Pool>) -> Result<Arc<Pool>>;

    /// A handle with which a peer on this host, or in this process, may be able to read the buffer at `address`.
    fn export(&self, address: u64) -> Vec<u8>;

    /// Maps the `len` bytes that a peer exported, or says why this GPU cannot reach them.
    fn import(&self, handle: &[u8], len: u64, same_process: bool) -> Result<DeviceMapping>;

    /// Its number in this process, which says nothing about where it is.
    fn ordinal(&self) -> u32;

    fn pci_address(&self) -> Result<String>;

    /// For a thread of our own, whose libraries call the driver.
    fn make_current(&self) -> Result<()>;

    /// A pool of one region, of the kind that an adapter can register.
    fn alloc(&self, len: u64) -> Result<Arc<Pool>>;

    /// Readies memory for an adapter, and exports the pages that hold it if the driver can.
    fn share_with_adapters(&self, range: Range<u64>) -> Option<DmaBuf>;

    /// In words, for when an adapter refuses them.
    fn allocator(&self, ranges: &[Range<u64>]) -> &'static str;

    /// Makes the adapters' completed writes visible to any later kernel.
    fn show_adapters_writes(&self) -> Result<()>;
}
