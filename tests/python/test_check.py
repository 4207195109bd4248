"""`kvferry.check`, as an engine's own tests would call it."""

import pytest
import torch

import kvferry


def deployment(tp=1, block=16, dtype=torch.bfloat16, name="layers.0", **options):
    layouts = [kvferry.Layout() for _ in range(tp)]
    for rank, layout in enumerate(layouts):
        cache = torch.empty(1_000_000, 2, block, 12 // tp, 64, dtype=dtype, device="meta")
        heads = range(rank * 12 // tp, (rank + 1) * 12 // tp)
        layout.paged_group("attn", block_tokens=block)
        layout.tensor(name, cache, "block kv token head dim", group="attn", heads=heads, total_heads=12, **options)
    return layouts


def test_layouts_without_memory_are_moved_though_the_command_is_not_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert kvferry.check(iter(deployment(tp=12)), deployment(tp=4, block=1), tokens=[3, 100]) is None


@pytest.mark.parametrize(
    ("decode", "tokens", "code", "cause"),
    [
        (deployment(dtype=torch.float16), None, "mismatch", "bf16 on the prefill and fp16 on the decode"),
        (deployment(name="other", optional=True), None, "layout", "^prefill to decode: no byte moves"),
        (deployment(), [2**40], "layout", "from 1 to 16777216"),
        (deployment(), 5, "argument", "a list of counts"),
    ],
)
def test_a_failure_names_its_cause(decode, tokens, code, cause):
    with pytest.raises(kvferry.Error, match=cause) as raised:
        kvferry.check(deployment(), decode, tokens=tokens)
    assert raised.value.code == code
