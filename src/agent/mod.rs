//! The public handle.

mod config;
mod request;
mod stats;

pub use config::{Config, Secret};
pub use request::{Blocks, Offer, Publish, Receive, Tokens};
pub use stats::{Counters, LinkStats, Stats};

use crate::error::error;
use crate::{Buffer, Event, Layout, Result};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// One rank's end of every transfer. Any thread may call it. Dropping it closes it.
pub struct Agent(std::os::fd::OwnedFd);

#[allow(unused_variables, missing_docs)]
impl Agent {
    /// `buffers` has the memory of each of the layout's tensors, in order.
    pub fn new(layout: Layout, buffers: Vec<Buffer>, config: Config) -> Result<Self> {
        Err(error!(Unavailable, "no agent in this build"))
    }
    pub fn card(&self) -> &[u8] {
        &[]
    }
    pub fn join(&self, cards: &[impl AsRef<[u8]>]) -> Result<()> {
        Ok(())
    }
    pub fn address(&self) -> &str {
        ""
    }
    pub fn identity(&self) -> &str {
        ""
    }
    pub fn offer(&self, request: &str, offer: Offer) -> Result<()> {
        Ok(())
    }
    pub fn publish(&self, request: &str, publish: Publish) -> Result<()> {
        Ok(())
    }
    pub fn receive(&self, request: &str, source: &str, receive: Receive) -> Result<()> {
        Ok(())
    }
    pub fn hold(&self, request: &str, source: &str, timeout: Duration) -> Result<()> {
        Ok(())
    }
    pub fn release(&self, request: &str, source: &str) -> Result<()> {
        Ok(())
    }
    pub fn cancel(&self, request: &str) {}
    /// Waits up to `timeout` for an event, and takes the oldest. Works after `close`, and then never waits.
    pub fn poll(&self, timeout: Duration) -> Option<Event> {
        None
    }
    pub fn stats(&self) -> Stats {
        Stats::default()
    }
    pub fn close(&self) {}
}

impl AsFd for Agent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
