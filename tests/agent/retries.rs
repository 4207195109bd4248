//! A router's second attempt at a request, under the same id.

use crate::engine::{Engine, eventually};
use crate::oracle::{gqa, tp};
use kvferry::{Code, Ending};
use std::time::Duration;

fn engine(ranks: u64) -> Engine {
    Engine::new(&gqa(1, 4, 8), &tp(ranks))
}

fn receive(decode: &mut Engine, prefill: &Engine, tag: &str, timeout: Duration) {
    decode.receive_with("r", &prefill.address(), 0..20, |receive| {
        receive.tag = Some(tag.into());
        receive.timeout = timeout;
    });
}

fn offer(prefill: &mut Engine, tag: &str) {
    prefill.offer_with("r", 20, |offer| offer.tag = Some(tag.into()));
}

/// Every prefill rank has then heard all that the decode has said.
fn settle(prefill: &mut Engine, decode: &mut Engine) {
    crate::engine::transfer(prefill, decode, "marker", 0..1);
}

fn assert_received(prefill: &mut Engine, decode: &mut Engine) {
    decode.ends(decode.ranks.len(), Ending::Received);
    prefill.ends(prefill.ranks.len(), Ending::Released);
    decode.assert_exact();
}

/// The first attempt's receives end before or after their links are up, and nothing is offered.
fn give_up(prefill: &mut Engine, decode: &mut Engine, timeout: Duration) {
    receive(decode, prefill, "attempt 1", timeout);
    decode.ends(decode.ranks.len(), Ending::Failed);
    settle(prefill, decode);
}

#[test]
fn a_retry_with_a_new_tag_is_received_by_any_decode_in_either_order() {
    for case in 0..16 {
        let [same_decode, offer_first, linked, wide] = [1, 2, 4, 8].map(|bit| case & bit != 0);
        let (mut prefill, mut first) = if wide { (engine(4), engine(2)) } else { (engine(1), engine(1)) };
        give_up(&mut prefill, &mut first, Duration::from_millis(if linked { 150 } else { 0 }));
        let mut second = if same_decode { first } else { engine(2) };
        if offer_first {
            offer(&mut prefill, "attempt 2");
        }
        receive(&mut second, &prefill, "attempt 2", Duration::from_secs(20));
        if !offer_first {
            second.stays_quiet();
            offer(&mut prefill, "attempt 2");
        }
        assert_received(&mut prefill, &mut second);
    }
}

#[test]
fn a_retry_with_a_new_tag_waits_for_its_offer_though_the_last_one_has_ended() {
    let (mut prefill, mut decode) = (engine(2), engine(1));
    offer(&mut prefill, "attempt 1");
    prefill.each(|agent| agent.cancel("r"));
    prefill.ends(2, Ending::Cancelled);
    receive(&mut decode, &prefill, "attempt 2", Duration::from_secs(20));
    eventually("linked", || decode.ranks[0].agent.stats().links.len() == 2);
    decode.stays_quiet();
    offer(&mut prefill, "attempt 2");
    assert_received(&mut prefill, &mut decode);
}

#[test]
fn a_retry_with_a_new_tag_takes_the_place_of_an_attempt_that_still_waits() {
    for offer_first in [true, false] {
        let (mut prefill, mut first, mut second) = (engine(4), engine(2), engine(1));
        receive(&mut first, &prefill, "attempt 1", Duration::from_secs(20));
        settle(&mut prefill, &mut first);
        if offer_first {
            offer(&mut prefill, "attempt 2");
        }
        receive(&mut second, &prefill, "attempt 2", Duration::from_secs(20));
        assert!(first.ends(2, Ending::Failed).iter().all(|event| event.error.as_ref().unwrap().code() == Code::Tag));
        if !offer_first {
            offer(&mut prefill, "attempt 2");
        }
        assert_received(&mut prefill, &mut second);
    }
}

#[test]
fn a_retry_with_the_same_tag_is_told_what_it_needs() {
    let (mut prefill, mut first, mut second) = (engine(1), engine(1), engine(1));
    give_up(&mut prefill, &mut first, Duration::from_millis(150));
    offer(&mut prefill, "attempt 1");
    prefill.ends(1, Ending::Released);
    receive(&mut second, &prefill, "attempt 1", Duration::from_secs(20));
    second.fails(Code::OfferEnded, &["a retry needs a new id or a new tag"]);
}
