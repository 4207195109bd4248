//! Starts the threads that peers cause.

use std::io;

/// A thread's stack, and room for what it and the others then allocate.
const HEADROOM: usize = 8 << 20;

/// Fails while the process is nearly out of address space, where a failed allocation would abort it instead.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    drop(memmap2::MmapMut::map_anon(HEADROOM)?);
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
