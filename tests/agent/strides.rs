//! Any strides are refused by name, or move exactly and touch nothing else.

use crate::engine::{PATIENCE, config};
use crate::support::fuzz::fuzz;
use kvferry::{Agent, Axis, Blocks, Buffer, Code, Dtype, Ending, Layout, Offer, Paged, Receive, Role, Tensor};
use std::collections::HashSet;

const ROLES: [Role; 3] = [Role::Block, Role::Token, Role::Dim];
const STRIDES: [i64; 16] = [0, 1, 2, -2, 3, 4, -6, 7, 12, -18, 20, 54, -61, 1 << 47, i64::MAX, i64::MIN];
/// Around the tensor, so that a byte outside it shows.
const MARGIN: usize = 256;

fn layout(tensor: Tensor) -> kvferry::Result<Layout> {
    let mut layout = Layout::new();
    layout.paged_group("attn", Paged::new(tensor.axes[1].size))?;
    layout.tensor(tensor).map(|()| layout)
}

/// The offset of each byte of each element from the lowest, in logical order.
fn offsets(axes: &[Axis]) -> Vec<i128> {
    let within = |inner: Vec<i128>, axis: &Axis| {
        let steps = (0..axis.size).map(|index| i128::from(index) * i128::from(axis.stride));
        steps.flat_map(|step| inner.iter().map(move |offset| step + offset)).collect()
    };
    let offsets = axes.iter().rev().fold(vec![0, 1], within);
    let lowest = *offsets.iter().min().unwrap();
    offsets.into_iter().map(|offset| offset - lowest).collect()
}

fn start(layout: &Layout, memory: &mut [u8]) -> kvferry::Result<Agent> {
    let inside = memory.len() - 2 * MARGIN;
    // With `auto`, each of a thousand agents would open the host's adapters.
    let loopback = config(r#"{"transport": "loopback"}"#);
    // SAFETY: the test closes the agent before it looks at the memory again.
    let buffer = unsafe { Buffer::host(memory.as_mut_ptr().add(MARGIN), inside) };
    let agent = Agent::new(layout.clone(), vec![buffer], loopback)?;
    agent.join(&[agent.card()]).map(|()| agent)
}

#[test]
fn strides_that_overflow_overlap_or_run_backwards_are_refused_or_exact() {
    fuzz(600, |rng| {
        let axes = ROLES.map(|role| Axis { role, size: rng.u64(1..=3), stride: rng.choice(STRIDES).unwrap() });
        let dense = Tensor::dense("t", "attn", Dtype::Bf16, &axes.map(|axis| (axis.role, axis.size)));
        let (offsets, dense) = (offsets(&axes), layout(dense).unwrap());
        let odd = match layout(Tensor::new("t", "attn", Dtype::Bf16, axes.into())) {
            Ok(layout) => layout,
            Err(error) => return (assert!(error.to_string().contains("tensor \"t\""), "{error}"), false).1,
        };
        assert_eq!(offsets.iter().collect::<HashSet<_>>().len(), offsets.len(), "{axes:?} overlap");
        let span = *offsets.iter().max().unwrap() as usize + 1;
        let mut short = vec![0; (span - 1).min(4096) + 2 * MARGIN];
        crate::says(start(&odd, &mut short), Code::Layout, &[&format!("spans {span} bytes")]);
        if span > 4096 {
            return false;
        }

        let values: Vec<_> = (1..=offsets.len() as u8).collect();
        let (mut first, mut last) =
            ([&[0; MARGIN], &values[..], &[0; MARGIN]].concat(), vec![0; values.len() + 2 * MARGIN]);
        let (mut middle, mut expected) = (vec![0xee; span + 2 * MARGIN], vec![0xee; span + 2 * MARGIN]);
        let agents =
            [start(&dense, &mut first), start(&odd, &mut middle), start(&dense, &mut last)].map(Result::unwrap);
        let (blocks, tokens) = (Blocks::new().table("attn", 0..axes[0].size as i64), axes[0].size * axes[1].size);
        for (hop, pair) in ["there", "back"].into_iter().zip(agents.windows(2)) {
            pair[0].offer(hop, Offer::new(blocks.clone(), tokens)).unwrap();
            pair[1].receive(hop, pair[0].address(), Receive::new(blocks.clone(), tokens)).unwrap();
            assert_eq!(pair[1].poll(PATIENCE).unwrap().kind, Ending::Received, "{axes:?}");
        }
        drop(agents);
        offsets.iter().zip(values).for_each(|(&offset, value)| expected[MARGIN + offset as usize] = value);
        assert!(middle == expected && last == first, "{axes:?}");
        true
    });
}
