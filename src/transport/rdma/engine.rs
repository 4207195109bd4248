//! The fabric's thread: takes commands, polls the adapters, and lets each link post.

use super::Shared;
use super::link::{BLOCKED, Link, Role, Verdicts};
use super::nic::Rest;
use super::rail::{Purpose, Rail};
use crate::Result;
use crate::copy::{Device, Done};
use crate::memory::Pool;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mm::{MapFlags, ProtFlags};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// With work in flight, the thread polls without a pause for this long, and then in naps that grow to the second.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// How long closing waits for aborted operations to end.
const LINGER: Duration = Duration::from_millis(250);

pub(super) type Command = Box<dyn FnOnce(&mut Engine) + Send>;

/// What the links share.
pub(super) struct Resources {
    pub rails: Vec<Rail>,
    pub device: Option<Arc<dyn Device>>,
    /// Reported at the end of the turn, after the counters.
    pub finished: Vec<(Done, Result<u64>)>,
    pub health_changed: bool,
}

impl Resources {
    /// Makes what the adapters have put in GPU memory visible to the next kernel.
    pub fn show_writes(&self, on_gpu: bool) -> Result<()> {
        self.device.as_ref().filter(|_| on_gpu).map_or(Ok(()), |device| device.show_adapters_writes())
    }
}

pub(super) struct Engine {
    links: BTreeMap<u64, Link>,
    /// The order in which they get the room in the rails' queues, and whether each took some in the last turn.
    order: Vec<(u64, bool)>,
    next_link: u64,
    resources: Resources,
    /// Addresses that a lost peer's emulated operations may still reach. They are freed after the adapters.
    quarantine: Vec<Arc<Pool>>,
    shared: Arc<Shared>,
    stop_by: Option<Instant>,
}

impl Engine {
    pub fn new(rails: Vec<Rail>, device: Option<Arc<dyn Device>>, shared: Arc<Shared>) -> Self {
        *shared.rails.lock() = rails.iter().map(|rail| rail.stats.clone()).collect();
        let resources = Resources { rails, device, finished: Vec::new(), health_changed: false };
        let (links, order, quarantine) = Default::default();
        Self { links, order, next_link: 0, resources, quarantine, shared, stop_by: None }
    }

    pub fn open_link(&mut self, role: Role, verdicts: Verdicts) -> u64 {
        self.next_link += 1;
        self.links.insert(self.next_link, Link::new(self.next_link, role, verdicts));
        self.order.push((self.next_link, false));
        self.next_link
    }

    pub fn link(&mut self, id: u64) -> Option<(&mut Link, &mut Resources)> {
        Some((self.links.get_mut(&id)?, &mut self.resources))
    }

    pub fn close_link(&mut self, id: u64) {
        let Some(staging) = self.links.remove(&id).and_then(|link| link.close(&mut self.resources)) else { return };
        let (region, flags) = (staging.regions()[0], MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE);
        let start = std::ptr::with_exposed_provenance_mut(region.address as usize);
        // SAFETY: this swaps the pages of our own mapping, whose contents nobody needs, for ones that cost nothing.
        let _ = unsafe {
            rustix::mm::mmap_anonymous(start, region.len as usize, ProtFlags::READ | ProtFlags::WRITE, flags)
        };
        self.quarantine.push(staging);
    }

    pub fn stop(&mut self) {
        self.links.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.close_link(id));
        self.stop_by = Some(Instant::now() + LINGER);
    }

    pub fn run(mut self, commands: &crossbeam_channel::Receiver<Command>) {
        let mut last_busy = Instant::now();
        loop {
            let (busy, now) = (self.turn(commands), Instant::now());
            let (working, quiet) = (self.is_working(), now - last_busy);
            if self.stop_by.is_some_and(|by| by <= now || !working) {
                return;
            }
            if busy {
                last_busy = now;
            } else if working && quiet < SPIN {
                std::thread::yield_now();
            } else {
                self.rest(if working { LONGEST_NAP.min(quiet / 4) } else { Duration::MAX }, now);
            }
        }
    }

    /// Returns whether anything happened.
    pub fn turn(&mut self, commands: &crossbeam_channel::Receiver<Command>) -> bool {
        let began = crate::clock::now();
        let commanded = commands.try_iter().take(commands.len()).map(|command| command(self)).count() > 0;
        let now = self.excuse_since(began);
        let (resources, mut landed) = (&mut self.resources, Vec::new());
        let busy = resources.rails.iter_mut().fold(false, |busy, rail| rail.poll(&mut landed) | busy);
        for (flight, result) in landed {
            if let Purpose::Probe { link, .. } | Purpose::Move { link, .. } = flight.purpose
                && let Some(link) = self.links.get_mut(&link)
            {
                link.on_end(resources, &flight, result, now);
            }
        }
        self.order.retain_mut(|(id, posted)| {
            self.links.get_mut(id).map(|link| *posted = link.advance(resources, now)).is_some()
        });
        self.order.sort_by_key(|&(_, posted)| posted);
        self.excuse_since(now);
        if busy || self.resources.health_changed {
            self.publish();
        }
        self.resources.finished.drain(..).for_each(|(done, result)| done(result));
        busy || commanded
    }

    /// Time for which the thread was blocked does not count against the pairs. Returns the time now.
    fn excuse_since(&mut self, began: Instant) -> Instant {
        let now = crate::clock::now();
        self.links.values_mut().filter(|_| now - began >= BLOCKED).for_each(|link| link.excuse(now - began));
        now
    }

    /// Whether it must be polled, and not only woken.
    pub fn is_working(&self) -> bool {
        !self.resources.rails.iter().all(Rail::is_idle) || self.links.values().any(Link::has_jobs)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.links.values().filter_map(Link::next_deadline).min()
    }

    fn publish(&mut self) {
        if std::mem::take(&mut self.resources.health_changed) {
            let health: Vec<_> = self.links.values().flat_map(Link::health).collect();
            for (index, Rail { stats, .. }) in self.resources.rails.iter_mut().enumerate() {
                let faults = || health.iter().filter(|(rail, _)| *rail == index).map(|(_, fault)| fault);
                stats.up = faults().next().is_none() || faults().any(Option::is_none);
                stats.detail = faults().flatten().next().cloned().unwrap_or_default();
            }
        }
        let mut shown = self.shared.rails.lock();
        for (shown, rail) in shown.iter_mut().zip(&self.resources.rails).filter(|(shown, rail)| **shown != rail.stats) {
            shown.clone_from(&rail.stats);
        }
    }

    fn rest(&self, mut longest: Duration, now: Instant) {
        let mut watched = vec![PollFd::new(&self.shared.bell, PollFlags::IN)];
        for rail in &self.resources.rails {
            match rail.nic.rest() {
                Rest::UntilReadable(events) => watched.push(PollFd::from_borrowed_fd(events, PollFlags::IN)),
                Rest::For(nap) if nap.is_zero() || !self.links.is_empty() => longest = longest.min(nap),
                Rest::For(_) => {}
            }
        }
        // A step that is due and has not been taken waits for room in a queue.
        let step = self.next_deadline().map(|at| at.saturating_duration_since(now).max(SPIN));
        let timeout = Timespec::try_from(step.map_or(longest, |step| step.min(longest))).ok();
        let _ = rustix::event::poll(&mut watched, timeout.as_ref());
        let _ = rustix::io::read(&self.shared.bell, &mut [0; 8]);
    }
}
