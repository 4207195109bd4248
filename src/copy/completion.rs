//! How an engine reports the end of a job that it runs in pieces.

use crate::Result;
use parking_lot::Mutex;

/// Called once when work ends, from any thread, with the number of operations that it took. It must not block.
pub(crate) type Done = Box<dyn FnOnce(Result<u64>) + Send>;

/// Sums the pieces' operations, or keeps the first error, and reports that when the last piece drops it.
pub(super) struct Completion(Mutex<(Result<u64>, Option<Done>)>);

impl Completion {
    pub fn new(done: Done) -> Self {
        Self(Mutex::new((Ok(0), Some(done))))
    }

    pub fn add(&self, piece: Result<u64>) {
        let (total, _) = &mut *self.0.lock();
        *total = total.clone().and_then(|sum| Ok(sum + piece?));
    }

    pub fn has_failed(&self) -> bool {
        self.0.lock().0.is_err()
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        let (total, done) = self.0.get_mut();
        if std::thread::panicking() {
            *total = Err(crate::error::error!(System, "kvferry hit a bug in a copy, please report it"));
        }
        if let Some(done) = done.take() {
            done(total.clone());
        }
    }
}
