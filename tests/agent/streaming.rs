//! Offers whose tokens are published as they are computed.

use crate::engine::{Engine, eventually, every_way, transfer};
use crate::oracle::{Shape, Spec, gqa, mla, state, tp};
use crate::says;
use kvferry::{Blocks, Code, Ending, Publish};
use std::time::Duration;

fn publish(tokens: u64, blocks: Blocks, tensors: Option<&[&str]>) -> Publish {
    let mut publish = Publish::new(tokens);
    (publish.blocks, publish.tensors) = (blocks, tensors.map(|names| names.iter().map(|&name| name.into()).collect()));
    publish
}

fn changed(decode: &Engine, before: &[Vec<u8>]) -> Vec<bool> {
    decode.ranks[0].memory().iter().zip(before).map(|(now, before)| now != before).collect()
}

#[test]
fn chunks_move_as_they_are_published_and_states_and_windows_only_at_the_end() {
    let local = Spec { name: "local".into(), group: "local", window: Some(150), ..gqa(1, 2, 8).remove(0) };
    let model = [gqa(1, 2, 8), vec![local, state("ssm", 2, 8)]].concat();
    for way in every_way() {
        let (mut prefill, mut decode) =
            (Engine::with(&model, &tp(2), &way), Engine::with(&model, &Shape { block: 24, ..tp(1) }, &way));
        let before = decode.ranks[0].memory();
        prefill.offer_with("r", 200, |offer| offer.ready = Some(0));
        decode.receive("r", &prefill.address(), 5..200);
        prefill.publish("r", 70);
        prefill.publish("r", 199);
        eventually("moved the first chunks", || changed(&decode, &before)[0]);
        assert_eq!(changed(&decode, &before), [true, false, false]);
        prefill.publish("r", 200);
        decode.ends(1, Ending::Received);
        prefill.ends(2, Ending::Released);
        decode.assert_exact();
    }
}

#[test]
fn layers_are_published_one_by_one_through_a_growing_table() {
    for way in every_way() {
        let (mut prefill, mut decode) = (Engine::with(&mla(2), &tp(1), &way), Engine::with(&mla(2), &tp(1), &way));
        let (before, source, rank) = (decode.ranks[0].memory(), prefill.address(), &mut prefill.ranks[0]);
        rank.offer_with("r", 40, |offer| (offer.ready, offer.blocks) = (Some(0), Blocks::new().table("attn", [0; 0])));
        rank.fill("r", "r", 0..40);
        let first = |entries: usize| Blocks::new().table("attn", rank.tables["r"][0][..entries].to_vec());
        decode.receive("r", &source, 0..40);
        rank.agent.publish("r", publish(20, first(2), Some(&["layers.1"]))).unwrap();
        eventually("moved the second layer", || changed(&decode, &before)[1]);
        rank.agent.publish("r", publish(40, first(3), Some(&["layers.1"]))).unwrap();
        assert_eq!(changed(&decode, &before), [false, true]);
        rank.agent.publish("r", publish(40, Blocks::new(), Some(&["layers.0"]))).unwrap();
        decode.ends(1, Ending::Received);
        decode.assert_exact();
    }
}

#[test]
fn an_opaque_page_moves_only_once_it_is_full() {
    let model = [Spec { opaque: true, ..mla(1).remove(0) }];
    let (mut prefill, mut decode) = (Engine::new(&model, &tp(1)), Engine::new(&model, &tp(1)));
    let before = decode.ranks[0].memory();
    prefill.offer_with("r", 20, |offer| offer.ready = Some(15));
    decode.receive("r", &prefill.address(), 0..20);
    decode.stays_quiet();
    assert_eq!(changed(&decode, &before), [false]);
    prefill.publish("r", 16);
    eventually("moved the full page", || changed(&decode, &before)[0]);
    prefill.publish("r", 20);
    decode.ends(1, Ending::Received);
    decode.assert_exact();
}

#[test]
fn each_publish_restarts_both_timeouts() {
    let (mut prefill, mut decode) = (Engine::new(&mla(1), &tp(1)), Engine::new(&mla(1), &tp(1)));
    transfer(&mut prefill, &mut decode, "warm", 0..1);
    let timeout = Duration::from_millis(1500);
    prefill.offer_with("r", 8, |offer| (offer.ready, offer.timeout) = (Some(0), timeout));
    decode.receive_with("r", &prefill.address(), 0..8, |receive| receive.timeout = timeout);
    for tokens in 1..=8 {
        decode.stays_quiet();
        prefill.publish("r", tokens);
    }
    decode.ends(1, Ending::Received);
    prefill.ends(1, Ending::Released);
}

#[test]
fn a_publish_that_is_wrong_changes_nothing_and_one_that_is_late_does_nothing() {
    let (mut prefill, mut decode) = (Engine::new(&mla(1), &tp(1)), Engine::new(&mla(1), &tp(1)));
    prefill.offer_with("r", 40, |offer| offer.ready = Some(16));
    let (agent, table) = (&prefill.ranks[0].agent, &prefill.ranks[0].tables["r"][0]);
    let with = |table: &[i64]| Blocks::new().table("attn", table.to_vec());
    says(agent.publish("r", Publish::new(41)), Code::Argument, &["41", "40"]);
    says(agent.publish("other", Publish::new(1)), Code::Argument, &["no live offer \"other\""]);
    says(agent.publish("r", publish(40, Blocks::new(), Some(&["nope"]))), Code::Argument, &["\"nope\""]);
    says(agent.publish("r", publish(40, with(&table[..2]), None)), Code::Argument, &["2 blocks", "need 3"]);
    says(agent.publish("r", publish(20, with(&table[1..]), None)), Code::Argument, &["entry 0", "published"]);
    decode.receive("r", &prefill.address(), 0..40);
    decode.stays_quiet();
    decode.each(|agent| agent.cancel("r"));
    prefill.ends(1, Ending::Released);
    prefill.publish("r", 40);
}

#[test]
fn one_stages_publishes_keep_the_next_stages_offer_alive() {
    let mut prefill = Engine::new(&mla(2), &Shape { stages: vec![1], ..tp(1) });
    let (mut decode, timeout) = (Engine::new(&mla(2), &tp(1)), Duration::from_millis(1500));
    transfer(&mut prefill, &mut decode, "warm", 0..1);
    prefill.offer_with("r", 9, |offer| (offer.ready, offer.timeout) = (Some(0), timeout));
    decode.receive_with("r", &prefill.address(), 0..9, |receive| receive.timeout = timeout);
    prefill.ranks[0].fill("r", "r", 0..9);
    for tokens in 1..=8 {
        decode.stays_quiet();
        prefill.ranks[0].agent.publish("r", Publish::new(tokens)).unwrap();
    }
    prefill.publish("r", 9);
    decode.ends(1, Ending::Received);
    prefill.ends(2, Ending::Released);
    prefill.publish("r", 9);
}
