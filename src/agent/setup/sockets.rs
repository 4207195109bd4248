//! The sockets that set-up threads wait on, so that `close`, or a crowd of strangers, can cut them.

use crate::Result;
use crate::agent::ledger::closed;
use crate::transport::control::broken;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

/// Past this many callers that have not proved a secret, the oldest is dropped. A member needs one round trip.
const MAX_STRANGERS: usize = 256;

#[derive(Default)]
struct State {
    closed: bool,
    next: u64,
    /// Each with whether its peer is still a stranger.
    sockets: BTreeMap<u64, (TcpStream, bool)>,
}

#[derive(Default)]
pub(in crate::agent) struct Sockets(Mutex<State>);

/// Lists a socket until it is dropped.
pub(super) struct Listed<'a>(&'a Sockets, u64);

impl Sockets {
    /// Also makes the socket block, for at most `timeout` a call.
    pub(super) fn list(&self, socket: &TcpStream, timeout: Duration, stranger: bool) -> Result<Listed<'_>> {
        let prepared = socket.set_read_timeout(Some(timeout)).and(socket.set_write_timeout(Some(timeout)));
        let copy = prepared.and(socket.set_nodelay(true)).and(socket.try_clone()).map_err(broken)?;
        let mut state = self.0.lock();
        if state.closed {
            return Err(closed());
        }
        state.next += 1;
        let number = state.next;
        state.sockets.insert(number, (copy, stranger));
        let strangers = state.sockets.values_mut().filter(|(_, stranger)| *stranger);
        for (socket, stranger) in strangers.rev().skip(MAX_STRANGERS) {
            let _ = socket.shutdown(Shutdown::Both);
            *stranger = false;
        }
        Ok(Listed(self, number))
    }

    pub fn cut_all(&self) {
        let mut state = self.0.lock();
        state.closed = true;
        state.sockets.values().for_each(|(socket, _)| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Listed<'_> {
    pub fn is_member(&self) {
        self.0.0.lock().sockets.entry(self.1).and_modify(|(_, stranger)| *stranger = false);
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.0.lock().sockets.remove(&self.1);
    }
}
