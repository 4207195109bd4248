//! The promises, through the public interface, between agents of one process.

mod endings;
mod engine;
mod mapping;
mod members;
mod mistakes;
#[path = "../support/oracle.rs"]
mod oracle;
mod peers;
mod proxy;
mod refusals;
mod streaming;
mod ways;

#[track_caller]
fn says<T: std::fmt::Debug>(result: kvferry::Result<T>, code: kvferry::Code, words: &[&str]) {
    let error = result.expect_err("it must be refused");
    assert!(
        error.code() == code && words.iter().all(|word| error.to_string().contains(word)),
        "{error:?} lacks {code} {words:?}"
    );
}
