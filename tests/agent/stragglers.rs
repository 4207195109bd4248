//! Promises 2 to 4, where part of a transfer is slow or late.

use crate::engine::{Engine, QUIET, Rank, config, eventually, transfer};
use crate::oracle::{Shape, gqa, mla, tp};
use crate::plain::{Plain, table};
use crate::proxy::Proxy;
use kvferry::{Code, Ending, Offer, Publish, Receive};
use std::time::Duration;

#[test]
fn a_leg_that_fails_gives_one_failure_after_which_the_other_legs_write_nothing() {
    let (model, tcp) = (gqa(4, 4, 128), config(r#"{"transport": "tcp"}"#));
    let behind = |layout| Proxy::before_one(tcp.clone(), |config| Rank::new(layout, 48, config));
    let (proxies, ranks): (Vec<_>, _) = tp(4).layouts(&model).into_iter().map(behind).unzip();
    let (mut prefill, mut decode) = (Engine::of(ranks), Engine::with(&model, &tp(1), &tcp));
    transfer(&mut prefill, &mut decode, "warm", 0..1);
    proxies.iter().for_each(|proxy| proxy.hold_replies_after(300_000));
    prefill.offer("r", 400);
    decode.receive("r", &prefill.address(), 0..400);
    eventually("all in the middle of a chunk", || proxies.iter().all(Proxy::is_holding));
    proxies[0].cut_from(0);
    decode.fails(Code::PeerLost, &["prefill rank 0"]);
    decode.ranks[0].fill("r", "the next request", 0..400);
    decode.ranks[0].accept_memory();
    proxies.iter().for_each(|proxy| proxy.hold_replies(false));
    decode.stays_quiet();
    decode.assert_exact();
}

#[test]
fn a_slow_receivers_blocks_are_whole_at_each_ending_and_a_write_that_it_never_takes_fails_the_offer() {
    const WORDS: usize = 600_000;
    let tcp = config(r#"{"transport": "tcp", "mode": "write"}"#);
    let (proxy, prefill) = Proxy::before_one(tcp.clone(), |config| Plain::new(9, WORDS, &config).numbered());
    let decode = Plain::new(8, WORDS, &tcp);
    // A block never gets the bytes that it holds already.
    let start = |request: usize| {
        prefill.agent.offer(&request.to_string(), Offer::new(table([request % 9]), 1)).unwrap();
        decode
            .agent
            .receive(&request.to_string(), prefill.agent.address(), Receive::new(table([request % 8]), 1))
            .unwrap();
    };
    (0..8).for_each(start);
    for round in 0..400 {
        if round % 20 == 0 {
            proxy.hold_replies(true);
            std::thread::sleep(Duration::from_millis(20));
            proxy.hold_replies(false);
        }
        let request: usize = decode.ends(Ending::Received).request.parse().unwrap();
        assert!(decode.block(request % 8) == prefill.block(request % 9), "request {request}");
        prefill.ends(Ending::Released);
        (request + 8 < 400).then(|| start(request + 8));
    }
    proxy.hold_replies_after(300_000);
    start(400);
    eventually("in the middle of the write", || proxy.is_holding());
    proxy.cut_from(0);
    proxy.hold_replies(false);
    [prefill, decode].iter().for_each(|rank| drop(rank.ends(Ending::Failed)));
}

#[test]
fn four_stages_are_received_once_after_all_twelve_chunks_however_late_or_repeated() {
    let mut prefill = Engine::new(&mla(4), &Shape { stages: vec![1, 2, 3], ..tp(1) });
    let mut decode = Engine::new(&mla(4), &tp(1));
    prefill.offer_with("r", 96, |offer| offer.ready = Some(0));
    decode.receive("r", &prefill.address(), 0..96);
    let mut publish = |stage: usize, chunk: u64| {
        prefill.ranks[stage].fill("r", "r", 0..32 * (chunk + 1));
        prefill.ranks[stage].agent.publish("r", Publish::new(32 * (chunk + 1))).unwrap();
    };
    (0..3).for_each(|stage| (0..3).for_each(|chunk| publish(stage, chunk)));
    std::thread::sleep(QUIET);
    [0, 1, 1].into_iter().for_each(|chunk| publish(3, chunk));
    decode.stays_quiet();
    publish(3, 2);
    assert_eq!(decode.ends(1, Ending::Received)[0].report.bytes, 4 * 96 * 576);
    decode.stays_quiet();
    decode.assert_exact();
}
