//! Host memory that other processes can map: a sealed memory file, which needs no name and leaves nothing behind.

use super::{Gate, Pool, Region, Space};
use crate::Result;
use crate::error::{ensure, error};
use memmap2::{Advice, MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::fs::{self, MemfdFlags, OFlags, SealFlags};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

const HUGE_PAGE: usize = 2 << 20;

/// Every live allocation, by address.
static SEGMENTS: Mutex<BTreeMap<u64, Weak<Segment>>> = Mutex::new(BTreeMap::new());

/// Allocates `bytes` of zeroed host memory that peers on this host can map, on huge pages where there are any.
pub fn alloc(bytes: usize) -> Result<SharedMemory> {
    ensure!(bytes > 0, Argument, "cannot allocate 0 bytes; ask for at least 1");
    let segment = Arc::new(Segment::new(bytes)?);
    let mut segments = SEGMENTS.lock();
    segments.retain(|_, known| known.strong_count() > 0);
    segments.insert(segment.mapping.region().address, Arc::downgrade(&segment));
    Ok(SharedMemory { segment, len: bytes })
}

/// Memory from [`alloc`]. It is freed once this, and every agent that uses it, is dropped.
#[derive(Debug)]
pub struct SharedMemory {
    segment: Arc<Segment>,
    len: usize,
}

impl SharedMemory {
    /// Its first byte, which starts a page.
    pub fn as_ptr(&self) -> *mut u8 {
        self.segment.mapping.0.as_mut_ptr()
    }

    /// The bytes that were asked for.
    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    pub(super) fn holding(address: u64, len: u64) -> Option<Arc<Segment>> {
        let segment = SEGMENTS.lock().range(..=address).rev().find_map(|(_, segment)| segment.upgrade())?;
        let region = segment.mapping.region();
        (address.checked_add(len)? <= region.address + region.len).then_some(segment)
    }
}

/// A memory file of ours, and our mapping of it.
#[derive(Debug)]
pub(crate) struct Segment {
    file: OwnedFd,
    pub mapping: Mapping,
}

impl Segment {
    pub fn new(bytes: usize) -> Result<Self> {
        let memory = rustix::system::sysinfo();
        let total = memory.totalram.saturating_add(memory.totalswap).saturating_mul(memory.mem_unit.into());
        // A memory file of any size can be made, and the process would only be killed when it is filled.
        ensure!(bytes as u64 <= total, System, "cannot allocate {bytes} bytes on a host with {total}; ask for less");
        if bytes >= HUGE_PAGE
            && let Ok(huge) =
                Self::create(bytes.next_multiple_of(HUGE_PAGE), MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
        {
            return Ok(huge);
        }
        Self::create(bytes, MemfdFlags::empty()).map_err(|cause| {
            error!(System, "cannot allocate {bytes} bytes of shared memory: {cause}; check `ulimit -n` and `ulimit -v`")
        })
    }

    fn create(bytes: usize, flags: MemfdFlags) -> io::Result<Self> {
        let file = fs::memfd_create("kvferry", flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, bytes as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(Self { mapping: Mapping::new(file.as_fd(), true)?, file })
    }

    /// Closes the file, and keeps the mapping.
    pub fn into_pool(self) -> Arc<Pool> {
        self.mapping.into_pool()
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// A descriptor that cannot be mapped for writing, unless `/proc` is missing.
    pub fn read_only(&self) -> io::Result<OwnedFd> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, fs::Mode::empty()).or_else(|_| self.file.try_clone())
    }
}

/// A shared mapping of a whole memory file.
#[derive(Debug)]
pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    /// Maps a peer's file, which must be sealed: shrinking it would kill this process at its next read.
    pub fn of_peer(file: BorrowedFd<'_>, writable: bool) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        ensure!(sealed, Protocol, "the peer shared memory that it could shrink");
        Self::new(file, writable)
            .map_err(|cause| error!(System, "cannot map the peer's memory: {cause}; check `ulimit -v`"))
    }

    fn new(file: BorrowedFd<'_>, writable: bool) -> io::Result<Self> {
        let whole = MmapOptions::new();
        let map = if writable { whole.map_raw(&file) } else { whole.map_raw_read_only(&file) }?;
        // Refused where transparent huge pages are off, which costs only speed.
        let _ = map.advise(Advice::HugePage);
        Ok(Self(map))
    }

    pub fn region(&self) -> Region {
        Region { address: self.0.as_mut_ptr().expose_provenance() as u64, len: self.0.len() as u64, space: Space::Host }
    }

    /// A pool whose one tensor is the whole mapping.
    pub fn into_pool(self) -> Arc<Pool> {
        // SAFETY: the pool keeps the mapping alive.
        unsafe { Pool::new(vec![self.region()], Gate::default(), vec![Arc::new(self)]) }
    }
}
