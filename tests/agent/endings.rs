//! Promises 2 to 4: who is released when, and what an ending means.

use crate::engine::{Engine, PATIENCE, QUIET, config, eventually, every_way, transfer};
use crate::oracle::{Shape, gqa, mla, state, tp};
use crate::proxy::Proxy;
use kvferry::{Code, Ending};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::time::Duration;

fn pair(prefill: u64, decode: u64) -> (Engine, Engine, String) {
    let (prefill, decode) = (Engine::new(&gqa(2, 4, 8), &tp(prefill)), Engine::new(&gqa(2, 4, 8), &tp(decode)));
    let source = prefill.address();
    (prefill, decode, source)
}

#[test]
fn blocks_are_held_until_the_last_reader_and_a_repeated_ack_does_not_count() {
    let (mut prefill, mut decode, source) = pair(1, 2);
    prefill.offer("r", 40);
    decode.ranks[0].receive("r", &source, 0..40);
    decode.ends(1, Ending::Received);
    (0..3).for_each(|_| decode.ranks[0].agent.release("r", &source).unwrap());
    prefill.stays_quiet();
    decode.ranks[1].receive("r", &source, 0..40);
    decode.ends(1, Ending::Received);
    assert_eq!(prefill.ends(1, Ending::Released)[0].report.bytes, 40 * 2 * 2 * 4 * 16);
    decode.assert_exact();
}

#[test]
fn replicas_that_nobody_reads_are_released_under_another_id() {
    let (mut prefill, mut decode) = (Engine::new(&mla(1), &tp(4)), Engine::new(&mla(1), &tp(1)));
    prefill.offer("theirs", 40);
    decode.receive_with("ours", &prefill.address(), 0..40, |receive| receive.remote = Some("theirs".into()));
    assert_eq!(decode.ends(1, Ending::Received)[0].report.bytes, 40 * 576);
    prefill.ends(4, Ending::Released);
    decode.assert_exact();
}

#[test]
fn a_late_ack_does_not_release_the_next_use_of_its_id() {
    let (mut prefill, mut decode, source) = pair(1, 1);
    transfer(&mut prefill, &mut decode, "r", 0..40);
    decode.each(|agent| agent.release("r", &source).unwrap());
    transfer(&mut prefill, &mut decode, "later on the same link", 0..1);
    prefill.offer("r", 40);
    prefill.stays_quiet();
    decode.receive("r", &source, 0..40);
    decode.ends(1, Ending::Received);
}

#[test]
fn a_release_an_empty_range_and_a_cancel_all_count_before_the_offer() {
    let (mut prefill, mut decode, source) = pair(1, 3);
    decode.ranks[0].agent.release("r", &source).unwrap();
    decode.ranks[1].receive("r", &source, 7..7);
    decode.ends(1, Ending::Received);
    decode.ranks[2].receive("r", &source, 0..40);
    decode.ranks[2].agent.cancel("r");
    decode.ends(1, Ending::Cancelled);
    prefill.stays_quiet();
    prefill.offer("r", 40);
    prefill.ends(1, Ending::Released);
    decode.assert_exact();
}

#[test]
fn a_state_moves_with_an_empty_range() {
    let model = [mla(1), vec![state("ssm", 4, 32)]].concat();
    let (mut prefill, mut decode) = (Engine::new(&model, &tp(2)), Engine::new(&model, &tp(1)));
    assert_eq!(transfer(&mut prefill, &mut decode, "r", 50..50)[0].report.bytes, 4 * 64);
}

#[test]
fn deadlines_end_requests_and_a_receive_for_an_expired_offer_fails_at_once() {
    let (mut prefill, mut decode, source) = pair(1, 1);
    prefill.offer_with("a", 40, |offer| offer.timeout = Duration::from_millis(50));
    decode.receive_with("b", &source, 0..40, |receive| receive.timeout = Duration::from_secs(1));
    prefill.ends(1, Ending::Expired);
    decode.fails(Code::Timeout, &["has no offer \"b\""]);
    decode.receive_with("a", &source, 0..40, |receive| receive.timeout = Duration::MAX);
    decode.fails(Code::OfferEnded, &["\"a\" has expired"]);
    decode.assert_exact();
}

#[test]
fn a_hold_and_a_receive_extend_the_lease() {
    let (mut prefill, mut decode, source) = pair(2, 1);
    decode.each(|agent| agent.hold("held", &source, PATIENCE).unwrap());
    decode.receive("awaited", &source, 0..40);
    transfer(&mut prefill, &mut decode, "later on the same links", 0..1);
    prefill.offer_with("held", 40, |offer| offer.timeout = Duration::ZERO);
    prefill.ranks[0].offer_with("awaited", 40, |offer| offer.timeout = Duration::ZERO);
    prefill.stays_quiet();
    prefill.ranks[1].offer_with("awaited", 40, |_| ());
    decode.receive("held", &source, 0..40);
    decode.ends(2, Ending::Received);
    prefill.ends(4, Ending::Released);
    decode.assert_exact();
}

#[test]
fn a_second_deployment_neither_takes_nor_frees_a_claimed_offer() {
    let (mut prefill, mut first, source) = pair(1, 1);
    let mut second = Engine::new(&gqa(2, 4, 8), &tp(1));
    first.each(|agent| agent.hold("r", &source, PATIENCE).unwrap());
    transfer(&mut prefill, &mut first, "later on the same link", 0..1);
    prefill.offer("r", 40);
    second.each(|agent| agent.release("r", &source).unwrap());
    second.receive("r", &source, 0..40);
    second.fails(Code::Claimed, &["\"r\"", &first.address()]);
    prefill.stays_quiet();
    first.receive("r", &source, 0..40);
    first.ends(1, Ending::Received);
    prefill.ends(1, Ending::Released);
    second.assert_exact();
}

/// The receiver reads the pool by itself, so only the sender's word can tell it that it read another request's bytes.
#[test]
fn a_read_that_outlives_its_offer_is_never_received() {
    let (proxy, mut prefill) = Proxy::before(&mla(1), "{}");
    let mut decode = Engine::new(&mla(1), &tp(1));
    prefill.offer_with("r", 40, |offer| offer.ready = Some(0));
    decode.receive("r", &prefill.address(), 0..40);
    transfer(&mut prefill, &mut decode, "later on the same link", 0..1);
    let before = decode.ranks[0].memory();
    proxy.hold_requests(true);
    prefill.publish("r", 40);
    eventually("read", || decode.ranks[0].memory() != before);
    decode.stays_quiet();
    prefill.each(|agent| agent.cancel("r"));
    proxy.hold_requests(false);
    prefill.ends(1, Ending::Cancelled);
    decode.fails(Code::OfferEnded, &["cancelled"]);
}

#[test]
fn bytes_that_come_after_a_cancel_do_not_land() {
    for mut way in every_way().into_iter().filter(|way| way.transport == kvferry::Transport::Tcp) {
        way.staging_bytes = 32 << 20;
        let (proxy, mut prefill) = Proxy::before(&mla(8), "{}");
        let mut decode = Engine::with(&mla(8), &tp(1), &way);
        transfer(&mut prefill, &mut decode, "warm", 0..1);
        proxy.hold_replies_after(300_000);
        prefill.offer("r", 600);
        decode.receive("r", &prefill.address(), 0..600);
        eventually("in the middle of a chunk", || proxy.is_holding());
        decode.each(|agent| agent.cancel("r"));
        decode.ends(1, Ending::Cancelled);
        decode.ranks[0].accept_memory();
        proxy.hold_replies(false);
        prefill.ends(1, Ending::Released);
        std::thread::sleep(QUIET);
        transfer(&mut prefill, &mut decode, "the link is still in step", 0..100);
    }
}

#[test]
fn a_cancel_at_any_moment_gives_one_ending_and_quiet_blocks() {
    let side = Shape { blocks: 400, ..tp(1) };
    for way in every_way() {
        let (mut prefill, mut decode) = (Engine::with(&mla(4), &side, &way), Engine::with(&mla(4), &side, &way));
        transfer(&mut prefill, &mut decode, "warm", 0..1);
        for delay in [0, 100, 300, 1000] {
            prefill.offer("r", 1200);
            decode.receive("r", &prefill.address(), 0..1200);
            std::thread::sleep(Duration::from_micros(delay));
            decode.each(|agent| agent.cancel("r"));
            assert!(matches!(decode.ranks[0].agent.poll(PATIENCE).unwrap().kind, Ending::Cancelled | Ending::Received));
            decode.ranks[0].accept_memory();
            prefill.ends(1, Ending::Released);
            decode.assert_exact();
        }
        transfer(&mut prefill, &mut decode, "after", 0..100);
    }
}

#[test]
fn close_ends_every_request_and_frees_the_port() {
    let (mut prefill, mut decode, source) = pair(1, 1);
    prefill.offer("a", 40);
    decode.receive("b", &source, 0..40);
    transfer(&mut prefill, &mut decode, "later on the same link", 0..1);
    prefill.each(kvferry::Agent::close);
    let agent = &prefill.ranks[0].agent;
    assert_eq!(agent.poll(Duration::ZERO).unwrap().kind, Ending::Cancelled);
    assert!(agent.poll(Duration::MAX).is_none() && !agent.stats().healthy);
    crate::says(agent.release("a", &source), Code::Closed, &["closed"]);
    decode.fails(Code::PeerLost, &[&source, "closed"]);
    Engine::with(&mla(1), &tp(1), &config(&format!(r#"{{"listen": "{source}"}}"#)));
}

#[test]
fn a_release_just_before_close_still_arrives() {
    let (mut prefill, decode, source) = pair(2, 1);
    prefill.offer("r", 40);
    decode.each(|agent| agent.release("r", &source).unwrap());
    drop(decode);
    prefill.ends(2, Ending::Released);
}

#[test]
fn the_descriptor_is_readable_exactly_while_events_wait_and_stats_count_them() {
    let (mut prefill, ..) = pair(1, 1);
    ["a", "b", "live"].into_iter().for_each(|request| prefill.offer(request, 1));
    let agent = &prefill.ranks[0].agent;
    let readable =
        || rustix::event::poll(&mut [PollFd::new(agent, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    assert!(!readable());
    ["a", "b", "b", "unknown"].into_iter().for_each(|request| agent.cancel(request));
    eventually("cancelled", || agent.stats().offers.live == 1);
    assert!(readable() && agent.poll(Duration::ZERO).is_some());
    assert!(readable() && agent.poll(Duration::ZERO).is_some());
    assert!(!readable());
    assert_eq!(agent.stats().offers.ended, [(Ending::Cancelled, 2)].into());
}

#[test]
fn an_id_is_safe_to_use_again_as_soon_as_both_sides_have_polled_its_ending() {
    let (mut prefill, mut decode, source) = pair(1, 1);
    let blocks = [&mut prefill, &mut decode].map(|engine| engine.ranks[0].allocate("r", 1));
    let (sender, receiver) = (&prefill.ranks[0].agent, &decode.ranks[0].agent);
    // The first round also makes the link.
    for (round, ending) in (0..2000).zip([Ending::Cancelled, Ending::Received].into_iter().cycle()) {
        let mut offer = kvferry::Offer::new(blocks[0].clone(), 1);
        offer.ready = (ending == Ending::Cancelled).then_some(0);
        sender.offer("r", offer).unwrap();
        receiver.receive("r", &source, kvferry::Receive::new(blocks[1].clone(), 1)).unwrap();
        if ending == Ending::Cancelled {
            [receiver, sender].into_iter().for_each(|agent| agent.cancel("r"));
        }
        let event = receiver.poll(PATIENCE).unwrap();
        assert_eq!(event.kind, ending, "round {round}: {event:?}");
        sender.poll(PATIENCE).unwrap();
    }
}

#[test]
fn a_release_that_waited_for_its_link_is_not_taken_for_the_ids_next_use() {
    let (proxy, mut prefill) = Proxy::before(&mla(1), "{}");
    let mut decode = Engine::new(&mla(1), &tp(1));
    proxy.hold_requests(true);
    prefill.offer("r", 40);
    decode.receive("r", &prefill.address(), 0..40);
    [&prefill, &decode].into_iter().for_each(|engine| engine.each(|agent| agent.cancel("r")));
    prefill.ends(1, Ending::Cancelled);
    decode.ends(1, Ending::Cancelled);
    prefill.offer("r", 40);
    proxy.hold_requests(false);
    prefill.stays_quiet();
    decode.receive("r", &prefill.address(), 0..40);
    decode.ends(1, Ending::Received);
}

#[test]
fn a_rank_that_tries_again_takes_its_ack_back() {
    let (mut prefill, mut decode, source) = pair(1, 1);
    decode.receive_with("r", &source, 0..40, |receive| receive.timeout = QUIET);
    decode.ends(1, Ending::Failed);
    decode.receive("r", &source, 0..40);
    transfer(&mut prefill, &mut decode, "later on the same link", 0..1);
    prefill.offer("r", 40);
    decode.ends(1, Ending::Received);
    prefill.ends(1, Ending::Released);
}

#[test]
fn one_ranks_receive_claims_the_offer_on_every_prefill_rank() {
    let (mut prefill, mut first, source) = pair(2, 2);
    let mut second = Engine::new(&gqa(2, 4, 8), &tp(2));
    prefill.offer("r", 40);
    first.ranks[0].receive("r", &source, 0..40);
    first.ends(1, Ending::Received);
    prefill.ends(1, Ending::Released);
    prefill.stays_quiet();
    for tokens in [0..40, 40..40] {
        second.ranks[1].receive("r", &source, tokens);
        second.fails(Code::Claimed, &["prefill rank 1"]);
    }
    second.each(|agent| agent.release("r", &source).unwrap());
    prefill.stays_quiet();
    first.ranks[1].receive("r", &source, 0..40);
    first.ends(1, Ending::Received);
    prefill.ends(1, Ending::Released);
}
