//! Statuses, the text beside them, and the guard that keeps panics from crossing the border.

use crate::text::c_string;
use kvferry::Code;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// How a call or a request went. The list may grow.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum kvferry_status {
    /// Success.
    KvferryOk = 0,
    /// A bug in kvferry.
    KvferryErrorInternal = 1,
    /// A layout contradicts itself, or does not fit its memory.
    KvferryErrorLayout = 2,
    /// Two deployments' layouts cannot be mapped onto each other exactly.
    KvferryErrorMismatch = 3,
    /// A setting is wrong.
    KvferryErrorConfig = 4,
    /// An argument of a call is wrong: a table, an id, an address, a card.
    KvferryErrorArgument = 5,
    /// The receiver wants tokens that the offer does not hold.
    KvferryErrorRange = 6,
    /// The two sides' tags differ.
    KvferryErrorTag = 7,
    /// Another deployment claimed the offer first.
    KvferryErrorClaimed = 8,
    /// The offer expired, was cancelled or was released before its bytes were read.
    KvferryErrorOfferEnded = 9,
    /// The receive's deadline passed.
    KvferryErrorTimeout = 10,
    /// No agent answers at the address.
    KvferryErrorUnreachable = 11,
    /// A peer died, fell silent or restarted.
    KvferryErrorPeerLost = 12,
    /// The two sides have no secret in common.
    KvferryErrorSecret = 13,
    /// The transport, mode or path asked for cannot be used.
    KvferryErrorUnavailable = 14,
    /// The peer speaks another protocol, or breaks this one.
    KvferryErrorProtocol = 15,
    /// The GPU or its driver failed.
    KvferryErrorDevice = 16,
    /// The operating system refused something.
    KvferryErrorSystem = 17,
    /// A stated limit was passed.
    KvferryErrorLimit = 18,
    /// The agent is closed.
    KvferryErrorClosed = 19,
}

impl From<Code> for kvferry_status {
    fn from(code: Code) -> Self {
        match code {
            Code::Layout => Self::KvferryErrorLayout,
            Code::Mismatch => Self::KvferryErrorMismatch,
            Code::Config => Self::KvferryErrorConfig,
            Code::Argument => Self::KvferryErrorArgument,
            Code::Range => Self::KvferryErrorRange,
            Code::Tag => Self::KvferryErrorTag,
            Code::Claimed => Self::KvferryErrorClaimed,
            Code::OfferEnded => Self::KvferryErrorOfferEnded,
            Code::Timeout => Self::KvferryErrorTimeout,
            Code::Unreachable => Self::KvferryErrorUnreachable,
            Code::PeerLost => Self::KvferryErrorPeerLost,
            Code::Secret => Self::KvferryErrorSecret,
            Code::Unavailable => Self::KvferryErrorUnavailable,
            Code::Protocol => Self::KvferryErrorProtocol,
            Code::Device => Self::KvferryErrorDevice,
            Code::System => Self::KvferryErrorSystem,
            Code::Limit => Self::KvferryErrorLimit,
            Code::Closed => Self::KvferryErrorClosed,
            _ => Self::KvferryErrorInternal,
        }
    }
}

/// Why a call failed. It has no code when the cause is a bug.
#[derive(Debug)]
pub struct Failure {
    pub code: Option<Code>,
    pub message: String,
}

impl From<kvferry::Error> for Failure {
    fn from(error: kvferry::Error) -> Self {
        Self { code: Some(error.code()), message: error.to_string() }
    }
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// `failure!(Code, "format", ...)` makes a [`Failure`].
macro_rules! failure {
    ($code:ident, $($message:tt)+) => {
        $crate::status::Failure { code: Some(kvferry::Code::$code), message: format!($($message)+) }
    };
}

pub(crate) use failure;

#[derive(Default)]
struct LastError {
    code: CString,
    message: CString,
}

thread_local! {
    static LAST_ERROR: RefCell<LastError> = RefCell::default();
}

/// Runs the body of an exported function.
pub fn guard(body: impl FnOnce() -> Result<()>) -> kvferry_status {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        let message = format!("kvferry panicked: {}; please report this bug", text.unwrap_or("no message"));
        Err(Failure { code: None, message })
    });
    let Err(Failure { code, message }) = result else { return kvferry_status::KvferryOk };
    let error = LastError { code: c_string(code.map_or("internal", Code::as_str)), message: c_string(&message) };
    // The slot is gone only while the thread exits, and the status still tells.
    let _ = LAST_ERROR.try_with(|last| last.replace(error));
    code.map_or(kvferry_status::KvferryErrorInternal, Into::into)
}

/// Runs the body of a `_free` function.
pub fn free<T: ?Sized>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

/// The name of the status of this thread's last failed call, such as "layout". Valid until its next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_error_code() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().code.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The values, the cause and the fix of this thread's last failed call. Valid until its next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_error_message() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().message.as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_keeps_its_message() {
        let block = std::hint::black_box(7);
        assert_eq!(guard(|| panic!("lost block {block}")), kvferry_status::KvferryErrorInternal);
        LAST_ERROR.with_borrow(|last| {
            assert_eq!(last.code, c"internal");
            assert!(last.message.to_str().unwrap().contains("lost block 7"));
        });
    }

    #[test]
    fn every_code_has_a_status_of_its_name() {
        let refusal = "".parse::<Code>().unwrap_err().to_string();
        for name in refusal.rsplit_once(": ").unwrap().1.split(", ") {
            let code: Code = name.parse().unwrap();
            assert_eq!(format!("{:?}", kvferry_status::from(code)), format!("KvferryError{code:?}"));
        }
    }
}
