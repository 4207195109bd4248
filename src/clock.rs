//! The time, which a simulation can replace on its own thread.

use std::time::Instant;

#[cfg(test)]
thread_local! {
    pub(crate) static VIRTUAL: std::cell::Cell<Option<Instant>> = const { std::cell::Cell::new(None) };
}

pub(crate) fn now() -> Instant {
    #[cfg(test)]
    if let Some(now) = VIRTUAL.get() {
        return now;
    }
    Instant::now()
}
