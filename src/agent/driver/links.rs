//! The sockets of the links that are up: reading, writing, heartbeats and silence.

use crate::agent::setup::Established;
use crate::error::error;
use crate::plan::Path;
use crate::protocol::{LinkId, Message, Pairing};
use crate::transport::Conduit;
use crate::transport::control::{Control, broken};
use crate::{Error, Result};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A peer hears from us this many times within its patience.
const BEATS: u32 = 5;
/// The reads that one link gets before the others have their turn.
const READS_A_TURN: usize = 16;

struct Link {
    established: Established,
    heard: Instant,
    beat: Instant,
}

pub(super) struct Links {
    registry: Registry,
    timeout: Duration,
    links: BTreeMap<LinkId, Link>,
    next_id: LinkId,
    unread: BTreeSet<LinkId>,
    unwritten: BTreeSet<LinkId>,
    next_check: Option<Instant>,
}

impl Links {
    /// A link's id is also its token. The first is `first_id`.
    pub fn new(registry: Registry, timeout: Duration, first_id: LinkId) -> Self {
        let (links, unread, unwritten) = Default::default();
        Self { registry, timeout, links, next_id: first_id, unread, unwritten, next_check: None }
    }

    pub fn add(&mut self, established: Established, now: Instant) -> Result<(LinkId, Arc<Pairing>)> {
        let (id, socket, pairing) = (self.next_id, established.control.socket(), established.pairing.clone());
        socket.set_nonblocking(true).map_err(broken)?;
        let both = Interest::READABLE | Interest::WRITABLE;
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), Token(id), both).map_err(broken)?;
        self.links.insert(id, Link { established, heard: now, beat: now });
        // Set-up may have read past its own last message.
        self.unread.insert(id);
        (self.next_id, self.next_check) = (id + 1, Some(now));
        Ok((id, pairing))
    }

    /// Tells the peer why, if it still listens.
    pub fn remove(&mut self, id: LinkId, why: &Error) -> Option<Arc<Pairing>> {
        let (link, why) = (self.take(id)?, why.clone());
        let pairing = link.pairing.clone();
        if link.conduit.is_some() {
            // Unmapping a pool takes time, and a GPU's driver may first wait for the engine's kernels.
            let _ = std::thread::Builder::new().name("kvferry-unlink".into()).spawn(move || hang_up(link, &why));
        } else {
            hang_up(link, &why);
        }
        Some(pairing)
    }

    fn take(&mut self, id: LinkId) -> Option<Established> {
        let link = self.links.remove(&id)?.established;
        let _ = self.registry.deregister(&mut SourceFd(&link.control.socket().as_raw_fd()));
        self.unread.remove(&id);
        self.unwritten.remove(&id);
        Some(link)
    }

    /// Waits up to `patience` for the receivers that have mapped the pool to let go of it.
    pub fn remove_all(&mut self, why: &Error, patience: Duration) {
        let (ids, deadline): (Vec<_>, _) = (self.links.keys().copied().collect(), Instant::now() + patience);
        let ended: Vec<_> = ids.into_iter().filter_map(|id| self.take(id)).map(|link| hang_up(link, why)).collect();
        for (pairing, mut control) in ended {
            let mapped = pairing.sending() && pairing.parts.iter().any(|part| part.way.path == Path::Mapped);
            while mapped && Instant::now() < deadline && control.fill().is_ok() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    pub fn pairings(&self) -> impl Iterator<Item = &Pairing> {
        self.links.values().map(|link| &*link.established.pairing)
    }

    pub fn conduit(&self, id: LinkId) -> Option<&Conduit> {
        self.links.get(&id)?.established.conduit.as_ref()
    }

    pub fn on_readable(&mut self, id: LinkId) {
        self.unread.insert(id);
    }

    /// The messages that have arrived, in order for each link. An error is a link's last.
    pub fn read(&mut self, now: Instant) -> Vec<(LinkId, Result<Message>)> {
        let mut messages = Vec::new();
        self.unread.retain(|&id| {
            let Some(Link { established: Established { control, .. }, heard, .. }) = self.links.get_mut(&id) else {
                return false;
            };
            let mut more = Ok(true);
            for _ in 0..READS_A_TURN {
                more = control.fill();
                if more != Ok(true) {
                    break;
                }
                *heard = now;
            }
            // What came before the end still counts, and may say why.
            while let Some(message) = control.pop().transpose() {
                let last = message.is_err();
                messages.push((id, message));
                if last {
                    return false;
                }
            }
            more.unwrap_or_else(|error| {
                messages.push((id, Err(error)));
                false
            })
        });
        messages
    }

    pub fn send(&mut self, id: LinkId, message: &Message) {
        if let Some(link) = self.links.get_mut(&id) {
            link.established.control.push(Ok(message));
            self.unwritten.insert(id);
        }
    }

    /// Returns the links that are past saving. A broken socket is left to `read`, which first takes what it holds.
    pub fn flush(&mut self) -> Vec<(LinkId, Error)> {
        let mut lost = Vec::new();
        self.unwritten.retain(|&id| match self.links.get_mut(&id).map(|link| link.established.control.flush()) {
            Some(Ok(written)) => !written,
            Some(Err(error)) if error.code() != crate::Code::PeerLost => {
                lost.push((id, error));
                false
            }
            _ => false,
        });
        lost
    }

    pub fn is_flushed(&self) -> bool {
        self.unwritten.is_empty()
    }

    /// Sends the heartbeats that are due, and returns the links that have been silent too long.
    pub fn on_time(&mut self, now: Instant) -> Vec<(LinkId, Error)> {
        let mut silent = Vec::new();
        if self.next_check.is_none_or(|at| now < at) {
            return silent;
        }
        for (&id, link) in &mut self.links {
            if link.heard + self.timeout <= now {
                silent.push((id, error!(PeerLost, "it has been silent for {:?} (`peer_timeout`)", self.timeout)));
            }
            let interval = link.established.patience.clamp(Duration::from_millis(100), Duration::from_secs(60)) / BEATS;
            // Beats that are nearly due go too, so that all links share one wake-up.
            if link.beat <= now + interval / 2 {
                link.beat = now + interval;
                link.established.control.push(Ok(&Message::Heartbeat));
                self.unwritten.insert(id);
            }
        }
        self.next_check = self.links.values().map(|link| link.beat.min(link.heard + self.timeout)).min();
        silent
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        if self.unread.is_empty() { self.next_check } else { Some(now) }
    }
}

/// The link's mappings are dropped before its peer sees the end.
fn hang_up(Established { mut control, pairing, conduit, .. }: Established, why: &Error) -> (Arc<Pairing>, Control) {
    drop(conduit);
    control.refuse(why);
    // A forked child may hold a copy of the descriptor, and the peer must see the end all the same.
    let _ = control.socket().shutdown(std::net::Shutdown::Write);
    (pairing, control)
}
