//! The conversation between a prefill rank and a decode rank.

mod event;

pub use event::{Ending, Event, Report};
