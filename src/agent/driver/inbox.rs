//! What other threads tell the progress thread.

use crate::Result;
use crate::agent::card::Deployment;
use crate::agent::ledger::Ticket;
use crate::agent::setup::{Connected, Established};
use crate::protocol::{DeploymentId, Key, LinkId, MoveId, Order, Snapshot, Terms};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// Set once the GPU work of an `after` has finished.
pub(in crate::agent) type Fence = Arc<OnceLock<Result<()>>>;

pub(in crate::agent) enum Command {
    Offer { ticket: Ticket, terms: Terms, snapshot: Snapshot, fence: Option<Fence> },
    Publish { key: Key, snapshot: Snapshot, fence: Option<Fence> },
    Receive { ticket: Ticket, order: Order, fence: Option<Fence> },
    Hold { source: Arc<str>, offer: Arc<str>, timeout: Duration },
    Release { source: Arc<str>, offer: Arc<str>, called: Instant },
    Cancel(Key),
    Close,
}

pub(in crate::agent) enum Input {
    Command(Command),
    /// A fence of this request is set.
    Fence(Key),
    /// For the other end of a link's channel, or why the channel is past use.
    Note(LinkId, Result<Vec<u8>>),
    Moved(MoveId, Result<u64>),
    Accepted(Result<Option<Box<Established>>>),
    Discovered(Arc<str>, Result<Deployment>),
    Connected(DeploymentId, Result<Connected>),
}

#[derive(Clone)]
pub(in crate::agent) struct Inbox {
    pub(super) queue: crossbeam_channel::Sender<Input>,
    pub(super) waker: Arc<mio::Waker>,
}

impl Inbox {
    /// Never waits. Once the progress thread has ended, the input is dropped.
    pub fn send(&self, input: Input) {
        if self.queue.send(input).is_ok() {
            let _ = self.waker.wake();
        }
    }
}
