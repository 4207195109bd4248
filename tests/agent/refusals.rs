//! What cannot be mapped exactly is refused, with both sides' values, before a byte changes.

use crate::engine::Engine;
use crate::oracle::{Shape, Spec, gqa, mla, state, tp};
use crate::says;
use kvferry::{Blocks, Code, Dtype, Ending, Kv, Layout, Paged, Plan, Role, Scale, Tensor, Tokens};

fn layout(change: impl FnOnce(&mut Paged, &mut Tensor)) -> Layout {
    let shape = [(Role::Block, 4), (Role::Kv, 2), (Role::Head, 2), (Role::Dim, 64)];
    let (mut paged, mut tensor, mut layout) =
        (Paged::new(16), Tensor::dense("t", "g", Dtype::Fp8E4m3, &shape), Layout::new());
    change(&mut paged, &mut tensor);
    layout.paged_group("g", paged).and_then(|()| layout.tensor(tensor)).map(|()| layout).unwrap()
}

#[test]
fn each_difference_is_named_with_both_values() {
    type Change = fn(&mut Paged, &mut Tensor);
    let cases: [(Change, &str); 11] = [
        (|_, t| t.dtype = Dtype::Fp8E4m3Fnuz, "dtype is fp8_e4m3 on the prefill and fp8_e4m3fnuz on the decode"),
        (|_, t| t.axes[3].size = 32, "dim size is 64 on the prefill and 32"),
        (|_, t| (t.heads, t.total_heads) = (Some(0..2), Some(4)), "total_heads is 2 on the prefill and 4"),
        (|_, t| t.format = Some("nvfp4".into()), "format is not given on the prefill and \"nvfp4\""),
        (|_, t| t.scale = Some(Scale::Whole(0.5)), "scale is not given on the prefill and 0.5"),
        (|_, t| t.name = "u".into(), "no prefill rank has a tensor of that name"),
        (|_, t| t.axes[1].size = 1, "K and V on the prefill and no separate K and V on the decode"),
        (|_, t| (t.axes[1].size, t.optional) = (1, true), "K and V on the prefill"),
        (|p, _| p.block_tokens = 32, "block_tokens is 16 on the prefill and 32"),
        (|p, _| p.tokens_per_row = 4, "tokens_per_row is 1 on the prefill and 4"),
        (
            |p, _| p.interleave = Some(kvferry::Interleave { rank: 0, world: 2, step: 16 }),
            "(1, 1) on the prefill and (2, 16)",
        ),
    ];
    for (change, words) in cases {
        says(Plan::new(&[layout(|_, _| ())], &[layout(change)]), Code::Mismatch, &["cannot map tensor", words]);
    }
    says(
        Plan::new(&[Layout::for_model("a")], &[Layout::for_model("b")]),
        Code::Mismatch,
        &["model is \"a\" on the prefill and \"b\""],
    );
}

#[test]
fn keys_and_values_are_compared_apart() {
    let both = [layout(|_, tensor| tensor.scale = Some(Scale::Halves(0.5, 0.25)))];
    let half = |kv, scale| {
        [layout(|_, tensor| (tensor.axes[1].size, tensor.kv, tensor.scale) = (1, Some(kv), Some(Scale::Whole(scale))))]
    };
    Plan::new(&both, &half(Kv::V, 0.25)).unwrap();
    says(Plan::new(&both, &half(Kv::V, 0.5)), Code::Mismatch, &["scale is 0.25 on the prefill and 0.5"]);
    says(Plan::new(&half(Kv::K, 0.5), &both), Code::Mismatch, &["only K on the prefill"]);
}

#[test]
fn a_gap_in_coverage_and_one_odd_rank_are_found() {
    let (model, whole) = (gqa(1, 4, 8), tp(1).layouts(&gqa(1, 4, 8)));
    says(
        Plan::new(&tp(4).layouts(&model)[..3], &whole),
        Code::Mismatch,
        &["layers.0", "head 3", "no prefill rank holds it"],
    );
    let interleaved = Shape { dcp: 4, ..tp(4) }.layouts(&mla(1));
    says(Plan::new(&interleaved[1..], &tp(1).layouts(&mla(1))), Code::Mismatch, &["interleave rank 0 of 4"]);
    let odd = [tp(2).layouts(&model).remove(0), tp(2).layouts(&gqa(1, 4, 16)).remove(1)];
    says(Plan::new(&odd, &whole), Code::Mismatch, &["from prefill rank 1", "dim size is 16"]);
}

#[test]
fn a_decode_of_another_model_fails_and_leaves_the_offer_to_the_right_one() {
    let mut prefill = Engine::new(&gqa(2, 4, 8), &tp(1));
    let (mut wrong, mut right) = (Engine::new(&gqa(2, 4, 16), &tp(1)), Engine::new(&gqa(2, 4, 8), &tp(1)));
    prefill.offer("r", 40);
    wrong.receive("r", &prefill.address(), 0..40);
    wrong.fails(Code::Mismatch, &["layers.0", "8", "16"]);
    wrong.assert_exact();
    right.receive("r", &prefill.address(), 0..40);
    right.ends(1, Ending::Received);
}

#[test]
fn tokens_that_the_offer_does_not_hold_are_refused() {
    let windowed = [Spec { window: Some(20), ..mla(1).remove(0) }];
    let hybrid = [mla(1), vec![state("ssm", 0, 8)]].concat();
    type Change = fn(&mut kvferry::Offer);
    type Case<'a> = (&'a [Spec], &'a [Spec], Change, std::ops::Range<u64>, &'a [&'a str]);
    let cases: [Case; 5] = [
        (&mla(1), &mla(1), |_| (), 0..41, &["ends at 41", "only 40"]),
        (&windowed, &mla(1), |_| (), 19..40, &["19..40", "holds only 20..40"]),
        (&mla(1), &mla(1), |offer| offer.tokens = Tokens::All(16..40), 0..40, &["0..40", "holds only 16..40"]),
        (&mla(1), &mla(1), |offer| offer.blocks = Blocks::new().skip("attn"), 0..40, &["skips its group \"attn\""]),
        (&hybrid, &hybrid, |_| (), 0..39, &["\"ssm\"", "exactly the 40", "ends at 39"]),
    ];
    for (theirs, ours, change, wanted, words) in cases {
        let (mut prefill, mut decode) = (Engine::new(theirs, &tp(1)), Engine::new(ours, &tp(1)));
        prefill.offer_with("r", 40, change);
        decode.receive_with("r", &prefill.address(), wanted, |receive| receive.zero_rest = true);
        decode.fails(Code::Range, words);
        prefill.ends(1, Ending::Released);
        decode.assert_exact();
    }
}

#[test]
fn no_byte_is_written_until_every_sender_has_the_right_tag() {
    for wrong in [Some(b"another".to_vec()), None] {
        let (mut prefill, mut decode) = (Engine::new(&gqa(1, 2, 8), &tp(2)), Engine::new(&gqa(1, 2, 8), &tp(1)));
        prefill.ranks[0].offer_with("r", 40, |offer| offer.tag = Some(b"prompt".into()));
        decode.receive_with("r", &prefill.address(), 0..40, |receive| {
            (receive.tag, receive.zero_rest) = (Some(b"prompt".into()), true)
        });
        decode.stays_quiet();
        prefill.ranks[1].offer_with("r", 40, |offer| offer.tag = wrong);
        decode.fails(Code::Tag, &["prefill rank 1", "prompt"]);
        decode.assert_exact();
    }
}
