//! Gates make memory quiet.
//!
//! Whoever touches a request's blocks holds a [`Pass`] while it does, and only for work that ends by itself: a bounded
//! copy, a kernel, a call that does not block. Closing the gate stops new passes, so the wait for the last one never
//! depends on a peer.

use parking_lot::Mutex;
use std::sync::Arc;

type Notice = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    closed: bool,
    inside: usize,
    notices: Vec<Notice>,
}

#[derive(Clone, Default)]
pub(crate) struct Gate(Arc<Mutex<State>>);

pub(crate) struct Pass(Gate);

impl Gate {
    pub fn enter(&self) -> Option<Pass> {
        let mut state = self.0.lock();
        (!state.closed).then(|| {
            state.inside += 1;
            Pass(self.clone())
        })
    }

    /// Lets nobody else in, and calls `quiet` once everybody has left.
    pub fn close(&self, quiet: impl FnOnce() + Send + 'static) {
        let mut state = self.0.lock();
        state.closed = true;
        if state.inside > 0 {
            return state.notices.push(Box::new(quiet));
        }
        drop(state);
        quiet();
    }

    pub fn close_and_wait(&self) {
        let (notify, quiet) = crossbeam_channel::bounded::<()>(0);
        self.close(move || drop(notify));
        let _ = quiet.recv();
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.inside -= 1;
        let notices = if state.inside == 0 { std::mem::take(&mut state.notices) } else { Vec::new() };
        drop(state);
        notices.into_iter().for_each(|quiet| quiet());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_gate_is_quiet_only_after_the_last_pass() {
        let (gate, (notify, quiet)) = (Gate::default(), crossbeam_channel::unbounded());
        let (first, second) = (gate.enter().unwrap(), gate.enter().unwrap());
        gate.close(move || notify.send(()).unwrap());
        assert!(gate.enter().is_none());
        drop(first);
        assert!(quiet.is_empty());
        drop(second);
        assert_eq!(quiet.len(), 1);
    }
}
