//! The one error type: a code for programs, and a message for people.

use crate::named::named_enum;
use serde::{Deserialize, Deserializer, Serialize};

named_enum! {
    /// What kind of thing went wrong. The list may grow.
    pub enum Code("error code", Protocol) {
        /// A layout contradicts itself, or does not fit its memory.
        Layout = "layout",
        /// Two deployments' layouts cannot be mapped onto each other exactly.
        Mismatch = "mismatch",
        /// A setting is wrong.
        Config = "config",
        /// An argument of a call is wrong: a table, an id, an address, a card.
        Argument = "argument",
        /// The receiver wants tokens that the offer does not hold.
        Range = "range",
        /// The two sides' tags differ.
        Tag = "tag",
        /// Another deployment claimed the offer first.
        Claimed = "claimed",
        /// The offer expired, was cancelled or was released before its bytes were read.
        OfferEnded = "offer_ended",
        /// The receive's deadline passed.
        Timeout = "timeout",
        /// No agent answers at the address.
        Unreachable = "unreachable",
        /// A peer died, fell silent or restarted.
        PeerLost = "peer_lost",
        /// The two sides have no secret in common.
        Secret = "secret",
        /// The transport, mode or path asked for cannot be used.
        Unavailable = "unavailable",
        /// The peer speaks another protocol, or breaks this one.
        Protocol = "protocol",
        /// The GPU or its driver failed.
        Device = "device",
        /// The operating system refused something.
        System = "system",
        /// A stated limit was passed.
        Limit = "limit",
        /// The agent is closed.
        Closed = "closed",
    }
}

/// A failure, with a message that names the values, the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    #[serde(deserialize_with = "known_code")]
    code: Code,
    message: String,
}

/// A later release's peer may fail a request with a code that this one lacks. Its message still says why.
fn known_code<'de, D: Deserializer<'de>>(from: D) -> Result<Code, D::Error> {
    Ok(String::deserialize(from)?.parse().unwrap_or(Code::Protocol))
}

impl Error {
    pub(crate) fn new(code: Code, message: String) -> Self {
        Self { code, message }
    }

    /// What kind of thing went wrong.
    pub fn code(&self) -> Code {
        self.code
    }

    /// Says where the failure happened, in front of the message.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        Self { code: self.code, message: format!("{place}: {}", self.message) }
    }
}

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Runs `work`, and turns a panic into an error with its message. Even a bug of ours must end each request.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Error::new(Code::System, format!("kvferry hit a bug, please report it: {}", text.unwrap_or("a panic")))
    })
}

/// `error!(Code, "format", ...)` makes an [`Error`].
macro_rules! error {
    ($code:ident, $($message:tt)+) => { $crate::Error::new($crate::Code::$code, format!($($message)+)) };
}

/// `ensure!(condition, Code, "format", ...)` returns that error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
