//! Hands the library's log to a callback.
//!
//! The callback has a thread of its own behind a bounded queue. So one that blocks, as on Python's interpreter lock,
//! never holds up a transfer, a heartbeat or a `close`.

use crate::status::{Result, failure, guard, kvferry_status};
use crate::text::c_string;
use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

/// Something failed.
pub const KVFERRY_LOG_ERROR: u32 = 1;
/// Something needs a look.
pub const KVFERRY_LOG_WARN: u32 = 2;
/// Agents, links and their choices.
pub const KVFERRY_LOG_INFO: u32 = 3;
/// Single requests.
pub const KVFERRY_LOG_DEBUG: u32 = 4;
/// Everything.
pub const KVFERRY_LOG_TRACE: u32 = 5;

const QUEUE_LINES: usize = 4096;

/// Takes one line of the log, with its `KVFERRY_LOG_` level. The text is valid during the call.
pub type kvferry_log_callback = Option<unsafe extern "C" fn(context: *mut c_void, level: u32, message: *const c_char)>;

static LOGGER: Logger = Logger(Mutex::new(None));

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

struct Logger(Mutex<Option<Courier>>);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let line = (record.level(), record.args().to_string());
        if let Some(courier) = &*self.0.lock()
            && courier.queue.try_send(line).is_err()
        {
            courier.dropped.fetch_add(1, Relaxed);
        }
    }

    fn flush(&self) {}
}

/// The thread that runs one callback.
struct Courier {
    queue: SyncSender<(Level, String)>,
    dropped: Arc<AtomicU64>,
    thread: JoinHandle<()>,
    process: u32,
}

impl Courier {
    fn start(deliver: impl Fn(Level, &str) + Send + 'static) -> Result<Self> {
        let (queue, lines) = sync_channel(QUEUE_LINES);
        let dropped = Arc::<AtomicU64>::default();
        let counter = dropped.clone();
        let thread =
            thread::Builder::new().name("kvferry-log".into()).spawn(move || Self::run(lines, &counter, deliver));
        let thread = thread.map_err(|cause| failure!(System, "cannot start the log's thread: {cause}"))?;
        Ok(Self { queue, dropped, thread, process: std::process::id() })
    }

    fn run(lines: Receiver<(Level, String)>, dropped: &AtomicU64, deliver: impl Fn(Level, &str)) {
        IN_CALLBACK.set(true);
        for (level, message) in lines {
            deliver(level, &message);
            if let count @ 1.. = dropped.swap(0, Relaxed) {
                deliver(Level::Warn, &format!("dropped {count} log lines; use a quicker callback or a quieter level"));
            }
        }
    }

    /// Waits until the queued lines are delivered, except in a forked child, which has no such thread.
    fn finish(self) {
        if self.process != std::process::id() {
            return std::mem::forget(self);
        }
        drop(self.queue);
        // A panic of that thread has been printed, and leaves nothing to wait for.
        let _ = self.thread.join();
    }
}

/// Sends the log, up to a `KVFERRY_LOG_` level, to `callback`, or nowhere if that is NULL. The callback runs on a
/// thread of its own, one line at a time, and may make any call but this one. Lines that it is too slow for are dropped
/// and counted. When this returns, the callback that it replaced has had its last call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_set_log(
    callback: kvferry_log_callback,
    context: *mut c_void,
    level: u32,
) -> kvferry_status {
    guard(|| {
        if IN_CALLBACK.get() {
            return Err(failure!(Argument, "the log cannot be set from its own callback; set it from another thread"));
        }
        let filter = match level {
            _ if callback.is_none() => LevelFilter::Off,
            KVFERRY_LOG_ERROR => LevelFilter::Error,
            KVFERRY_LOG_WARN => LevelFilter::Warn,
            KVFERRY_LOG_INFO => LevelFilter::Info,
            KVFERRY_LOG_DEBUG => LevelFilter::Debug,
            KVFERRY_LOG_TRACE => LevelFilter::Trace,
            _ => {
                return Err(failure!(Argument, "level is {level}; use KVFERRY_LOG_ERROR (1) to KVFERRY_LOG_TRACE (5)"));
            }
        };
        let context = context.expose_provenance();
        let courier = callback.map(|callback| {
            Courier::start(move |level, message| {
                let (context, message) = (std::ptr::with_exposed_provenance_mut(context), c_string(message));
                // SAFETY: the caller keeps both valid until a later call replaces them, which waits for this thread.
                unsafe { callback(context, level as u32, message.as_ptr()) }
            })
        });
        let courier = courier.transpose()?;
        // Refused only when an earlier call has set this same logger.
        let _ = log::set_logger(&LOGGER);
        let replaced = {
            let mut current = LOGGER.0.lock();
            log::set_max_level(filter);
            std::mem::replace(&mut *current, courier)
        };
        if let Some(replaced) = replaced {
            replaced.finish();
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::CStr;

    static LINES: Mutex<Vec<(u32, String)>> = Mutex::new(Vec::new());

    unsafe extern "C" fn collect(_: *mut c_void, level: u32, message: *const c_char) {
        // SAFETY: the text is valid during the call.
        LINES.lock().push((level, unsafe { CStr::from_ptr(message) }.to_str().unwrap().into()));
    }

    #[test]
    fn a_stuck_callback_loses_counted_lines_and_holds_nobody_up() {
        // SAFETY: `collect` uses no context.
        let set_log = |callback| unsafe { kvferry_set_log(callback, std::ptr::null_mut(), KVFERRY_LOG_INFO) };
        assert_eq!(set_log(Some(collect)), kvferry_status::KvferryOk);
        let stuck = LINES.lock();
        tracing::debug!("too quiet");
        (0..2 * QUEUE_LINES).for_each(|rank| tracing::info!(rank, "linked"));
        drop(stuck);
        assert_eq!(set_log(None), kvferry_status::KvferryOk);

        let lines = LINES.lock();
        assert_eq!(lines[0], (KVFERRY_LOG_INFO, "linked rank=0".into()));
        let dropped = 2 * QUEUE_LINES - (lines.len() - 1);
        assert!(lines[1].0 == KVFERRY_LOG_WARN && lines[1].1.starts_with(&format!("dropped {dropped} ")));
    }
}
