//! Many peers at once, and peers that die, fall silent or restart.

use crate::engine::{Engine, Rank, config, eventually, transfer};
use crate::oracle::{Shape, gqa, mla, tp};
use crate::proxy::Proxy;
use kvferry::{Code, Config, Ending};

fn serve(prefills: &[u64], decodes: &[u64]) {
    let start = |&ranks: &u64| Engine::new(&gqa(2, 4, 16), &Shape { block: 8 * ranks, blocks: 96, ..tp(ranks) });
    let (mut prefills, mut decodes): (Vec<_>, Vec<_>) =
        (prefills.iter().map(start).collect(), decodes.iter().map(start).collect());
    for (index, (from, to)) in (0..prefills.len()).cycle().zip((0..decodes.len()).cycle()).take(12).enumerate() {
        prefills[from].offer(&format!("r{index}"), 30 + index as u64);
        // Any rank's address stands for the deployment.
        let source = prefills[from].ranks[index % prefills[from].ranks.len()].agent.address();
        decodes[to].receive(&format!("r{index}"), source, 0..30 + index as u64);
    }
    for (engines, ending) in [(&mut decodes, Ending::Received), (&mut prefills, Ending::Released)] {
        let requests = 12 / engines.len();
        for engine in engines.iter_mut() {
            engine.ends(requests * engine.ranks.len(), ending);
            engine.assert_exact();
        }
    }
}

#[test]
fn two_prefills_feed_one_decode() {
    serve(&[4, 2], &[8]);
}

#[test]
fn one_prefill_feeds_two_three_and_four_decodes() {
    (2..=4).for_each(|decodes| serve(&[4], &[8, 1, 2, 4][..decodes]));
}

#[test]
fn an_agent_sends_and_receives_at_once_even_with_itself() {
    let (mut left, mut right) = (Engine::new(&mla(1), &tp(1)), Engine::new(&mla(1), &tp(2)));
    transfer(&mut left, &mut right, "there", 0..40);
    transfer(&mut right, &mut left, "back", 0..40);
    left.offer("out", 40);
    left.receive_with("in", &left.address(), 0..40, |receive| receive.remote = Some("out".into()));
    let endings = left.events_within(2, crate::engine::PATIENCE).into_iter().map(|event| event.kind);
    assert_eq!(endings.collect::<std::collections::BTreeSet<_>>(), [Ending::Released, Ending::Received].into());
    left.assert_exact();
}

#[test]
fn a_restarted_prefill_is_a_new_peer_and_its_old_identity_fails_at_once() {
    let (mut old, mut decode) = (Engine::new(&gqa(2, 4, 8), &tp(1)), Engine::new(&gqa(2, 4, 8), &tp(1)));
    let (address, identity) = (old.address(), old.ranks[0].agent.identity().to_owned());
    old.offer("first", 40);
    decode.receive("lost", &identity, 0..40);
    decode.receive("first", &identity, 0..40);
    decode.ends(1, Ending::Received);
    drop(old);
    decode.fails(Code::PeerLost, &[&address]);

    let configs = [config(&format!(r#"{{"listen": "{address}"}}"#)), Config::default()];
    let layouts = Shape { block: 32, ..tp(2) }.layouts(&gqa(2, 4, 8));
    let mut new =
        Engine::of(layouts.into_iter().zip(configs).map(|(layout, config)| Rank::new(layout, 48, config)).collect());
    transfer(&mut new, &mut decode, "second", 0..40);
    decode.receive("stale", &identity, 0..40);
    decode.fails(Code::PeerLost, &["restarted"]);
}

#[test]
fn a_restarted_decode_is_served_in_its_new_shape_and_what_the_old_one_claimed_fails() {
    let (mut prefill, mut old) = (Engine::new(&gqa(2, 4, 8), &tp(2)), Engine::new(&gqa(2, 4, 8), &tp(1)));
    let listen = config(&format!(r#"{{"listen": "{}"}}"#, old.address()));
    prefill.offer("claimed", 40);
    old.each(|agent| agent.hold("claimed", &prefill.address(), crate::engine::PATIENCE).unwrap());
    transfer(&mut prefill, &mut old, "later on the same links", 0..1);
    drop(old);
    prefill.ends(2, Ending::Failed);
    let mut new = Engine::with(&gqa(2, 4, 8), &Shape { block: 32, blocks: 7, ..tp(1) }, &listen);
    new.receive("claimed", &prefill.address(), 0..40);
    new.fails(Code::OfferEnded, &["\"claimed\" has failed"]);
    transfer(&mut prefill, &mut new, "second", 0..40);
}

#[test]
fn two_replicas_a_side_have_twelve_endpoints_and_each_link_reaches_its_rank() {
    let [mut prefills, mut decodes] = [4, 2].map(|ranks| [(); 2].map(|()| Engine::new(&gqa(1, 4, 8), &tp(ranks))));
    let ranks = prefills.iter().chain(&decodes).flat_map(|engine| &engine.ranks);
    assert_eq!(ranks.map(|rank| rank.agent.address()).collect::<std::collections::HashSet<_>>().len(), 12);
    for (from, to) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        transfer(&mut prefills[from], &mut decodes[to], &format!("{from} to {to}"), 0..40);
    }
    for rank in decodes.iter().flat_map(|engine| &engine.ranks) {
        let links = rank.agent.stats().links;
        let reaches =
            |link: &kvferry::LinkStats| prefills.iter().any(|to| to.ranks[link.rank].agent.address() == link.address);
        assert!(links.len() == 8 && links.iter().all(reaches), "{links:?}");
    }
}

#[test]
fn losing_one_prefill_rank_fails_the_receive_and_frees_the_others() {
    let (mut prefill, mut decode) = (Engine::new(&gqa(2, 4, 8), &tp(2)), Engine::new(&gqa(2, 4, 8), &tp(1)));
    prefill.ranks[0].offer_with("r", 40, |_| ());
    decode.receive("r", &prefill.address(), 0..40);
    transfer(&mut prefill, &mut decode, "later on the same links", 0..1);
    prefill.ranks.pop();
    decode.fails(Code::PeerLost, &["prefill rank 1"]);
    prefill.ends(1, Ending::Released);
    decode.assert_exact();
    eventually("dropped its other link", || decode.ranks[0].agent.stats().links.is_empty());
}

#[test]
fn losing_a_decode_rank_fails_the_offers_that_its_deployment_claimed_and_no_others() {
    let (mut prefill, mut decode) = (Engine::new(&gqa(2, 4, 8), &tp(1)), Engine::new(&gqa(2, 4, 8), &tp(2)));
    prefill.offer("claimed", 40);
    prefill.offer("free", 40);
    decode.ranks[0].receive("claimed", &prefill.address(), 0..40);
    decode.ends(1, Ending::Received);
    drop(decode);
    prefill.fails(Code::PeerLost, &["decode rank 0"]);
    prefill.stays_quiet();
}

#[test]
fn a_rank_may_finish_and_close_while_its_neighbour_still_reads() {
    let (mut prefill, mut decode) = (Engine::new(&mla(1), &tp(1)), Engine::new(&mla(1), &tp(2)));
    prefill.offer_with("r", 40, |offer| offer.ready = Some(0));
    decode.ranks[0].agent.release("r", &prefill.address()).unwrap();
    decode.ranks[1].receive("r", &prefill.address(), 0..40);
    transfer(&mut prefill, &mut decode, "later on the same links", 0..1);
    decode.ranks.remove(0);
    prefill.stays_quiet();
    prefill.publish("r", 40);
    decode.ends(1, Ending::Received);
    prefill.ends(1, Ending::Released);
}

#[test]
fn heartbeats_keep_an_idle_link_and_silence_ends_it() {
    let (proxy, mut prefill) = Proxy::before(&mla(1), "{}");
    let mut decode = Engine::with(&mla(1), &tp(1), &config(r#"{"peer_timeout": 1}"#));
    decode.receive("r", &prefill.address(), 0..40);
    (0..8).for_each(|_| decode.stays_quiet());
    proxy.hold_replies(true);
    decode.fails(Code::PeerLost, &["silent for 1s"]);
    proxy.hold_replies(false);
    eventually("saw the link end", || prefill.ranks[0].agent.stats().links.is_empty());
    transfer(&mut prefill, &mut decode, "afresh", 0..40);
    assert_eq!(decode.ranks[0].agent.stats().lost_links, 1);
}

#[test]
fn a_cut_data_stream_fails_the_request_and_the_next_connects_afresh() {
    for mode in ["read", "write"] {
        let (proxy, mut prefill) = Proxy::before(&mla(1), r#"{"transport": "tcp"}"#);
        let mut decode = Engine::with(&mla(1), &tp(1), &config(&format!(r#"{{"mode": "{mode}"}}"#)));
        transfer(&mut prefill, &mut decode, "warm", 0..40);
        // The first two are the discovery and the control connection.
        proxy.cut_from(2);
        prefill.offer("r", 40);
        decode.receive("r", &prefill.address(), 0..40);
        decode.fails(Code::PeerLost, &["prefill rank 0"]);
        assert_eq!(prefill.ending(), Ending::Failed);
        transfer(&mut prefill, &mut decode, "afresh", 0..40);
    }
}

#[test]
fn a_rank_is_missed_even_by_those_that_exchange_no_cache_with_it() {
    let pair = || (Engine::new(&gqa(2, 4, 8), &tp(2)), Engine::new(&gqa(2, 4, 8), &tp(2)));
    let (mut prefill, mut decode) = pair();
    prefill.offer("r", 40);
    decode.ranks[0].receive("r", &prefill.address(), 0..40);
    decode.ends(1, Ending::Received);
    prefill.ends(1, Ending::Released);
    decode.ranks.remove(0);
    prefill.fails(Code::PeerLost, &["decode rank 0"]);

    let (mut prefill, mut decode) = pair();
    decode.ranks[0].receive("r", &prefill.address(), 0..40);
    transfer(&mut prefill, &mut decode, "later on the same links", 0..1);
    prefill.ranks.pop();
    decode.fails(Code::PeerLost, &["prefill rank 1"]);
}
