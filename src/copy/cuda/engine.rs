//! The thread that keeps the stream fed and watches events. Copies take turns, a slice each.

use super::driver::Owned;
use super::launcher::{Launcher, Slot};
use super::table::Table;
use crate::Result;
use crate::copy::Completion;
use crate::copy::Done;
use crate::memory::{Access, Extent};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use cudarc::driver::sys::CUevent;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// Enough launches in flight that the next is always queued, and few enough that a new copy soon has its turn.
pub(super) const SLOTS: usize = 3;
/// The engine's own work may run for long, so it is not worth a whole core to see it end.
const FENCE_INTERVAL: Duration = Duration::from_micros(50);

pub(super) enum Task {
    Copy {
        from: Option<Extent>,
        to: Extent,
        done: Done,
    },
    /// Calls `done` when the event has finished.
    Fence(Owned<CUevent>, Done),
}

struct Job {
    from: Option<Extent>,
    to: Extent,
    completion: Completion,
}

struct Launch {
    slot: Slot,
    accesses: Vec<Access>,
    job: Arc<Job>,
}

pub(super) struct Engine {
    /// `None` where it only watches events.
    launcher: Option<Launcher>,
    free: Vec<Slot>,
    /// Each with the first byte that is not launched.
    jobs: VecDeque<(Arc<Job>, u64)>,
    launches: VecDeque<Launch>,
    fences: Vec<(Owned<CUevent>, Done)>,
}

impl Engine {
    pub fn new(launcher: Option<Launcher>, free: Vec<Slot>) -> Self {
        Self { launcher, free, jobs: VecDeque::new(), launches: VecDeque::new(), fences: Vec::new() }
    }

    /// Returns once `tasks` is closed and no copy is left.
    ///
    /// # Safety
    ///
    /// The context must be current.
    pub unsafe fn run(mut self, tasks: &Receiver<Task>) {
        loop {
            let next = match (self.launches.is_empty(), self.fences.is_empty()) {
                (false, _) => tasks.try_recv().map_err(|_| RecvTimeoutError::Timeout),
                (true, false) => tasks.recv_timeout(FENCE_INTERVAL),
                (true, true) => tasks.recv().map_err(RecvTimeoutError::from),
            };
            match next {
                Ok(Task::Copy { from, to, done }) => {
                    self.jobs.push_back((Arc::new(Job { from, to, completion: Completion::new(done) }), 0))
                }
                Ok(Task::Fence(event, done)) => self.fences.push((event, done)),
                Err(RecvTimeoutError::Timeout) => std::thread::yield_now(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.reap();
            // SAFETY: the caller's promise.
            unsafe { self.feed() };
        }
    }

    fn reap(&mut self) {
        while let Some(result) = self.launches.front().and_then(|launch| launch.slot.event.finished())
            && let Some(Launch { slot, accesses, job }) = self.launches.pop_front()
        {
            drop(accesses);
            job.completion.add(result.map(|()| 1));
            self.free.push(slot);
        }
        for (event, done) in std::mem::take(&mut self.fences) {
            match event.finished() {
                Some(result) => done(result.map(|()| 0)),
                None => self.fences.push((event, done)),
            }
        }
    }

    unsafe fn feed(&mut self) {
        while let Some((launcher, slot)) = self.launcher.as_ref().zip(self.free.last())
            && let Some((job, start)) = self.jobs.pop_front()
        {
            if start == job.to.len() || job.completion.has_failed() {
                continue;
            }
            // SAFETY: the caller's promise, and the slot is free.
            match unsafe { job.launch(launcher, start, slot) } {
                Err(error) => job.completion.add(Err(error)),
                Ok((accesses, end)) => {
                    self.jobs.extend((end < job.to.len()).then(|| (job.clone(), end)));
                    self.launches.extend(self.free.pop().map(|slot| Launch { slot, accesses, job }));
                }
            }
        }
    }
}

impl Job {
    /// Returns the accesses to hold until the launch has finished, and where its slice ends.
    unsafe fn launch(&self, launcher: &Launcher, start: u64, slot: &Slot) -> Result<(Vec<Access>, u64)> {
        let table = Table::new(self.from.as_ref(), &self.to, start..self.to.len().min(start + launcher.slice_bytes))?;
        let accesses = self.from.iter().chain([&self.to]).map(Extent::enter).collect::<Result<_>>()?;
        // SAFETY: the table names only bytes of the job's extents, which the accesses keep valid.
        unsafe { launcher.launch(&table, slot)? };
        Ok((accesses, start + table.covered))
    }
}
