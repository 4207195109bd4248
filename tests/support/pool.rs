//! The memory of one tensor, of any kind.

use super::gpu;
use cudarc::driver::sys;
use kvferry::{Buffer, SharedMemory};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Kind {
    /// From `kvferry::alloc`.
    Shared,
    Ordinary,
    Gpu,
    /// From a memory pool, so without an IPC handle.
    GpuUnshareable,
    /// On GPU 1, where the others are on GPU 0.
    SecondGpu,
}

/// A tensor starts this far into its allocation, as it does in an engine's.
const OFFSET: usize = 48;

pub struct Pool {
    kind: Kind,
    pub address: u64,
    len: usize,
    _host: (Option<SharedMemory>, Vec<u8>),
}

impl Pool {
    pub fn new(kind: Kind, len: usize) -> Self {
        let (mut shared, mut ordinary, mut device) = (None, Vec::new(), 0);
        let start = match kind {
            Kind::Shared => shared.insert(kvferry::alloc(OFFSET + len).unwrap()).as_ptr().expose_provenance() as u64,
            Kind::Ordinary => {
                ordinary.resize(OFFSET + len, 0);
                ordinary.as_mut_ptr().expose_provenance() as u64
            }
            // SAFETY: each call writes only `device`.
            Kind::Gpu | Kind::GpuUnshareable | Kind::SecondGpu => unsafe {
                gpu::bind_to((kind == Kind::SecondGpu).into());
                match kind {
                    Kind::Gpu | Kind::SecondGpu => sys::cuMemAlloc_v2(&mut device, OFFSET + len),
                    _ => sys::cuMemAllocAsync(&mut device, OFFSET + len, std::ptr::null_mut()),
                }
                .result()
                .unwrap();
                device
            },
        };
        Self { kind, address: start + OFFSET as u64, len, _host: (shared, ordinary) }
    }

    fn on_host(&self) -> Option<*mut u8> {
        matches!(self.kind, Kind::Shared | Kind::Ordinary)
            .then(|| std::ptr::with_exposed_provenance_mut(self.address as usize))
    }

    /// # Safety
    ///
    /// The pool must outlive whatever is given the buffer.
    pub unsafe fn buffer(&self) -> Buffer {
        // SAFETY: the caller's promise. The bytes are reached only through raw pointers.
        unsafe {
            self.on_host().map_or_else(
                || Buffer::cuda(self.address, self.len, (self.kind == Kind::SecondGpu).into()),
                |start| Buffer::host(start, self.len),
            )
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the bytes lie within the pool.
        unsafe {
            match self.on_host() {
                Some(start) => start.add(offset).copy_from(bytes.as_ptr(), bytes.len()),
                None => {
                    sys::cuMemcpyHtoD_v2(self.address + offset as u64, bytes.as_ptr().cast(), bytes.len())
                        .result()
                        .unwrap();
                    // That call may return once the bytes are staged.
                    sys::cuStreamSynchronize(std::ptr::null_mut()).result().unwrap();
                }
            }
        }
    }

    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: both have `len` bytes.
        unsafe {
            match self.on_host() {
                Some(start) => start.copy_to(bytes.as_mut_ptr(), self.len),
                None => sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), self.address, self.len).result().unwrap(),
            }
        }
        bytes
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.on_host().is_none() {
            // SAFETY: this is the allocation that `new` made.
            unsafe { sys::cuMemFree_v2(self.address - OFFSET as u64) };
        }
    }
}
