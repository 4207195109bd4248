//! Owns GPU memory. A process uses one GPU, from one thread, in its primary context.

use anyhow::{Context, Result, ensure};
use cudarc::driver::{result, sys};

/// Makes a GPU's primary context current on this thread. It is retained until the process ends.
fn select(ordinal: u32) -> Result<()> {
    // SAFETY: this only tries to load the driver's library. Without it, any other call would panic.
    let present = unsafe { sys::is_culib_present() };
    ensure!(
        present,
        "--device cuda needs the NVIDIA driver, but libcuda.so is missing; install it, or use --device cpu"
    );
    result::init().context("the NVIDIA driver does not start; check nvidia-smi, or use --device cpu")?;
    let count = result::device::get_count()?;
    ensure!(
        i64::from(ordinal) < count.into(),
        "there is no cuda:{ordinal} among the {count} visible GPUs, from cuda:0"
    );
    let device = result::device::get(ordinal as i32)?;
    // SAFETY: the device and the context come from the driver, and the context is never released.
    unsafe { result::primary_ctx::retain(device).and_then(|context| result::ctx::set_current(context)) }
        .with_context(|| format!("cannot use cuda:{ordinal}"))
}

pub fn free_bytes(ordinal: u32) -> Result<u64> {
    select(ordinal)?;
    Ok(result::mem_get_info()?.0 as u64)
}

/// Zeroed memory from `cuMemAlloc`, which has an IPC handle.
pub struct Memory {
    address: sys::CUdeviceptr,
    len: usize,
    ordinal: u32,
}

impl Memory {
    pub fn new(ordinal: u32, len: usize) -> Result<Self> {
        select(ordinal)?;
        // SAFETY: the memory is written below, before anything reads it.
        let address = unsafe { result::malloc_sync(len) };
        let address = address.with_context(|| format!("cannot allocate {len} bytes on cuda:{ordinal}"))?;
        let mut memory = Self { address, len, ordinal };
        memory.upload(&vec![0; len])?;
        Ok(memory)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Runs `edit` on a copy on the host, which then replaces the bytes.
    pub fn edit<T>(&mut self, edit: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let mut bytes = vec![0u8; self.len];
        // SAFETY: the allocation has as many bytes as the copy.
        unsafe { result::memcpy_dtoh_sync(&mut bytes, self.address) }.context("cannot read GPU memory")?;
        let outcome = edit(&mut bytes);
        self.upload(&bytes).map(|()| outcome)
    }

    /// Returns once the copy is done.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        // SAFETY: both allocations are live, distinct and at least this long.
        let started = unsafe { result::memcpy_dtod_sync(self.address, source.address, self.len.min(source.len)) };
        started.and_then(|()| result::ctx::synchronize()).context("cannot copy GPU memory")
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<()> {
        // SAFETY: the slice has as many bytes as the allocation.
        let started = unsafe { result::memcpy_htod_sync(self.address, &bytes[..self.len]) };
        // A copy from pageable memory may return before it has reached the GPU.
        started.and_then(|()| result::ctx::synchronize()).context("cannot write GPU memory")
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this came from `malloc_sync`, and any agent that used it has closed.
        let _ = unsafe { result::free_sync(self.address) };
    }
}
