//! Promise 1, on the mappings that other stacks get wrong. Each test checks every byte against the reference, and
//! then the places that the fault is about against plain numbers.

use crate::engine::{Engine, Rank, transfer};
use crate::oracle::{Shape, Spec, gqa, mla, state, tp};
use kvferry::{Blocks, Code, Ending, Offer, Plan, Receive};
use std::ops::Range;

fn moved(model: &[Spec], prefill: Shape, decode: Shape, tokens: Range<u64>) -> (Engine, Engine) {
    let (mut prefill, mut decode) = (Engine::new(model, &prefill), Engine::new(model, &decode));
    transfer(&mut prefill, &mut decode, "r", tokens);
    (prefill, decode)
}

/// `len` bytes at `offset` within the block at `entry` of the request's table, for blocks of `block_bytes`.
fn at(rank: &Rank, tensor: usize, entry: usize, block_bytes: usize, offset: usize, len: usize) -> Vec<u8> {
    let group = rank.layout.groups().iter().position(|group| group.name == rank.layout.tensors()[tensor].group);
    rank.memory()[tensor][rank.tables["r"][group.unwrap()][entry] as usize * block_bytes + offset..][..len].to_vec()
}

#[test]
fn two_heads_fan_out_to_four_ranks_as_0_0_1_1_and_come_back_once_each() {
    let (model, head) = (gqa(1, 2, 8), 16);
    let (prefill, decode) = moved(&model, tp(1), tp(4), 0..40);
    for (rank, held) in decode.ranks.iter().zip([0, 0, 1, 1]) {
        assert_eq!(at(rank, 0, 0, 16 * head, 0, head), at(&prefill.ranks[0], 0, 0, 32 * head, held * head, head));
    }
    let (mut prefill, mut decode) = (Engine::new(&model, &tp(4)), Engine::new(&model, &tp(1)));
    assert_eq!(transfer(&mut prefill, &mut decode, "r", 0..40)[0].report.bytes, 40 * 2 * 2 * head as u64);
    assert_eq!(at(&decode.ranks[0], 0, 0, 32 * head, head, head), at(&prefill.ranks[2], 0, 0, 16 * head, 0, head));
}

#[test]
fn each_projection_of_a_conv_state_is_sharded_on_its_own() {
    // One pool holds all 32 channels of 3 rows on the prefill, and each decode rank's holds its 16.
    let side = |tp: u64, rank: u64| {
        let (pool, mut layout, mut buffers, mut first) =
            (kvferry::alloc(96).unwrap(), kvferry::Layout::new(), Vec::new(), 0);
        layout.state_group("state", Default::default()).unwrap();
        for (name, total) in [("q", 8), ("k", 8), ("v", 16)] {
            let (held, role) = (total / tp, |role: &str| role.parse().unwrap());
            let mut tensor = kvferry::Tensor::dense(
                name,
                "state",
                kvferry::Dtype::Uint8,
                &[(role("block"), 1), (role("head"), held), (role("dim"), 3)],
            );
            (tensor.heads, tensor.total_heads) = (Some(rank * held..(rank + 1) * held), Some(total));
            layout.tensor(tensor).unwrap();
            // SAFETY: the part lies within the pool, which the agent keeps alive.
            buffers.push(unsafe { kvferry::Buffer::host(pool.as_ptr().add(first * 3), held as usize * 3) });
            first += held as usize;
        }
        (kvferry::Agent::new(layout, buffers, Default::default()).unwrap(), pool)
    };
    let ((prefill, theirs), decode) = (side(1, 0), [side(2, 0), side(2, 1)]);
    // SAFETY: the pool has 96 bytes, and no request is live.
    (0..96).for_each(|index| unsafe { theirs.as_ptr().add(index).write(index as u8 / 3) });
    prefill.join(&[prefill.card()]).unwrap();
    prefill.offer("r", Offer::new(Blocks::new().table("state", [0]), 5)).unwrap();
    let (agent, ours) = &decode[1];
    agent.join(&[decode[0].0.card(), agent.card()]).unwrap();
    agent.receive("r", prefill.address(), Receive::new(Blocks::new().table("state", [0]), 5)).unwrap();
    assert_eq!(agent.poll(crate::engine::PATIENCE).unwrap().kind, Ending::Received);
    // SAFETY: the pool has 96 bytes, and its request has ended.
    let channels: Vec<_> = (0..16).map(|channel| unsafe { ours.as_ptr().add(channel * 3).read() }).collect();
    assert_eq!(channels, (4..8).chain(12..16).chain(24..32).collect::<Vec<_>>());
}

#[test]
fn unequal_logical_blocks_of_kernel_blocks_pair_by_token_and_the_state_moves_whole() {
    let model = [gqa(1, 1, 4), vec![state("ssm", 0, 64)]].concat();
    let side = |block| Shape { block, blocks: 6, axes: "block token kv token:16 head dim".into(), ..tp(1) };
    let (prefill, decode) = moved(&model, side(1056), side(4176), 0..5000);
    let (theirs, ours) = (&prefill.ranks[0], &decode.ranks[0]);
    assert_eq!(at(ours, 0, 1, 4176 * 16, 0, 8), at(theirs, 0, 3, 1056 * 16, 1008 * 16, 8), "token 4176");
    assert_eq!(at(ours, 1, 0, 128, 0, 128), at(theirs, 1, 0, 128, 0, 128));
}

#[test]
fn two_stages_fill_their_own_attention_layers() {
    let model: Vec<_> = gqa(60, 2, 8).into_iter().filter(|spec| spec.layer % 4 == 3).collect();
    let prefill = Shape { stages: vec![30], split_kv: true, ..tp(1) };
    let flows = Plan::new(&prefill.layouts(&model), &tp(1).layouts(&model)).unwrap().describe().unwrap().flows;
    let names: Vec<_> = model.iter().map(|spec| spec.name.clone()).collect();
    let sent: Vec<_> = flows.iter().map(|flow| (flow.prefill, &flow.tensors[..])).collect();
    assert_eq!(sent, [(0, &names[..7]), (0, &names[..7]), (1, &names[7..]), (1, &names[7..])], "K and V alike");
    moved(&model, prefill, tp(1), 0..40);
}

#[test]
fn token_p_lands_on_rank_p_mod_8_at_slot_p_div_8() {
    let (model, block) = (mla(1), 64 * 576);
    let (mut prefill, mut decode) = (
        Engine::new(&model, &Shape { block: 64, ..tp(1) }),
        Engine::new(&model, &Shape { block: 64, dcp: 8, ..tp(8) }),
    );
    assert!(transfer(&mut prefill, &mut decode, "r", 0..1000).iter().all(|event| event.report.bytes == 125 * 576));
    for p in [0, 1, 7, 8, 511, 512, 999] {
        let ours = at(&decode.ranks[p % 8], 0, p / 8 / 64, block, p / 8 % 64 * 576, 576);
        assert_eq!(ours, at(&prefill.ranks[0], 0, p / 64, block, p % 64 * 576, 576), "token {p}");
    }
}

#[test]
fn a_window_is_read_by_position_and_never_from_the_unwritten_end_of_its_table() {
    let model: Vec<_> = gqa(1, 1, 8).into_iter().map(|spec| Spec { window: Some(128), ..spec }).collect();
    let side = Shape { block: 128, ..tp(1) };
    let (mut prefill, mut decode) = (Engine::new(&model, &side), Engine::new(&model, &side));
    let four_blocks = prefill.ranks[0].allocate("r", 512);
    prefill.ranks[0].fill("r", "r", 0..129);
    prefill.ranks[0].agent.offer("r", Offer::new(four_blocks, 129)).unwrap();
    decode.receive("r", &prefill.address(), 0..129);
    assert_eq!(decode.ends(1, Ending::Received)[0].report.bytes, 128 * 2 * 16);
    decode.assert_exact();
    assert_eq!(at(&decode.ranks[0], 0, 1, 128 * 16, 0, 16), at(&prefill.ranks[0], 0, 1, 128 * 16, 0, 16), "token 128");
}

#[test]
fn a_draft_layer_that_the_prefill_lacks_stays_untouched() {
    let mut with_draft = gqa(7, 2, 8);
    with_draft[6].optional = true;
    let mut prefill = Engine::new(&gqa(6, 2, 8), &Shape { stages: vec![4], split_kv: true, ..tp(1) });
    let mut decode = Engine::new(&with_draft, &Shape { split_kv: true, ..tp(1) });
    let before = decode.ranks[0].memory();
    transfer(&mut prefill, &mut decode, "r", 0..40);
    let changed: Vec<_> = decode.ranks[0].memory().iter().zip(before).map(|(after, before)| *after != before).collect();
    assert_eq!(changed, [[true; 12].as_slice(), &[false; 2]].concat());
}

#[test]
fn pages_of_one_size_and_two_orders_are_never_copied_raw() {
    let model = gqa(1, 8, 128);
    let token_major = Shape { block: 64, blocks: 3, split_kv: true, ..tp(1) };
    let head_major = Shape { block: 64, blocks: 3, axes: "block head token kv dim".into(), ..tp(1) };
    let (prefill, decode) = moved(&model, token_major, head_major.clone(), 0..128);
    let value = at(&prefill.ranks[0], 1, 1, 64 * 8 * 256, (5 * 8 + 3) * 256, 256);
    assert_eq!(at(&decode.ranks[0], 0, 1, 64 * 8 * 512, (3 * 64 + 5) * 512 + 256, 256), value, "V of token 69, head 3");

    let opaque = [Spec { opaque: true, dim: 64 * 128, ..model[0].clone() }];
    let refused = Plan::new(&head_major.layouts(&opaque), &head_major.layouts(&model));
    crate::says(refused, Code::Mismatch, &["layers.0", "opaque pages on the prefill", "rows of tokens on the decode"]);
}

#[test]
fn decode_ranks_spread_over_replicas_and_every_prefill_rank_has_an_ack_set() {
    let ack_sets = |model: &[Spec], prefill, decode| {
        Plan::new(&tp(prefill).layouts(model), &tp(decode).layouts(model)).unwrap().describe().unwrap().ack_sets
    };
    assert_eq!(ack_sets(&mla(2), 4, 4), [[0], [1], [2], [3]]);
    assert_eq!(ack_sets(&mla(2), 2, 4), [[0, 2], [1, 3]]);
    assert_eq!(ack_sets(&mla(2), 4, 1), [[0]; 4]);
    assert_eq!(ack_sets(&gqa(2, 4, 8), 8, 4), [[0], [0], [1], [1], [2], [2], [3], [3]]);
    assert_eq!(ack_sets(&gqa(2, 4, 8), 4, 8), [[0, 1], [2, 3], [4, 5], [6, 7]]);
    assert_eq!(ack_sets(&gqa(2, 12, 8), 3, 4), [[0, 1], [1, 2], [2, 3]]);
}

#[test]
fn replicas_that_one_rank_acknowledges_each_send_it_some_layers() {
    let (mut prefill, mut decode) = (Engine::new(&mla(8), &tp(4)), Engine::new(&mla(8), &tp(1)));
    prefill.offer("r", 40);
    decode.receive("r", &prefill.address(), 0..40);
    assert!(prefill.ends(4, Ending::Released).iter().all(|event| event.report.bytes == 2 * 40 * 576));
    decode.ends(1, Ending::Received);
    decode.assert_exact();
}

#[test]
fn groups_may_be_named_divided_ranged_and_skipped_apart() {
    let ours =
        [gqa(1, 2, 8), vec![Spec { name: "index".into(), group: "index", ..mla(1).remove(0) }, state("ssm", 2, 8)]]
            .concat();
    let theirs: Vec<_> = ours
        .iter()
        .map(|spec| Spec { group: if spec.group == "state" { "state" } else { "all" }, ..spec.clone() })
        .collect();
    let (mut prefill, mut decode) = (Engine::new(&theirs, &tp(2)), Engine::new(&ours, &tp(1)));
    prefill.offer("r", 100);
    let rank = &mut decode.ranks[0];
    rank.allocate("r", 100);
    let tables = rank.tables["r"].clone();
    // Entries that the range does not touch are not read.
    let attn = [&[-1, 9999], &tables[0][2..]].concat();
    let blocks = Blocks::new().skip("state").table("index", tables[1].clone()).table("attn", attn);
    let tokens = kvferry::Tokens::ByGroup(vec![("attn".into(), 37..100), ("index".into(), 5..60)]);
    rank.agent.receive("r", &prefill.address(), Receive::new(blocks, tokens)).unwrap();
    for (tables, tokens) in
        [(vec![tables[0].clone(), vec![], vec![]], 37..100), (vec![vec![], tables[1].clone(), vec![]], 5..60)]
    {
        rank.tables.insert("part".into(), tables);
        rank.expect("part", crate::oracle::Content::Of("r"), tokens);
    }
    decode.ends(1, Ending::Received);
    decode.assert_exact();
}
