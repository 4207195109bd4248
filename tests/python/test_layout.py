"""Declarations reach the library as given, or are refused at the call."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import kvferry
from ranks import AXES, SHAPE, blank, layout_of


def declared(layout: kvferry.Layout) -> dict:
    return json.loads(layout.to_json())


def test_every_option_reaches_the_json_form_and_comes_back():
    layout = kvferry.Layout(model="m")
    layout.paged_group("g", np.int64(8), window=64, interleave=(1, 2, 4), tokens_per_row=2, null_block=-1)
    layout.state_group("s", null_block=0)
    options = {"total_heads": 8, "dtype": "bf16", "format": "tiled", "optional": True}
    pool = blank((3, 2, 4, 2))[::-1]
    layout.tensor("a", pool, "block kv token head", group="g", heads=range(2, 4), scale=(0.5, 2), **options)
    layout.tensor("b", blank((3,)), "block", group="s", kv="v", scale=torch.tensor(0.25))

    form = declared(layout)
    assert form["model"] == "m"
    paged = {"block_tokens": 8, "window": 64, "interleave": {"rank": 1, "world": 2, "step": 4}, "tokens_per_row": 2}
    assert form["groups"] == [
        {"name": "g", "kind": "paged", "null_block": -1, **paged},
        {"name": "s", "kind": "state", "null_block": 0},
    ]
    a, b = form["tensors"]
    axes = [(axis["role"], axis["size"], axis["stride"]) for axis in a.pop("axes")]
    assert axes == [("block", 3, -32), ("kv", 2, 16), ("token", 4, 4), ("head", 2, 2)]
    assert a == {"name": "a", "group": "g", "heads": {"start": 2, "end": 4}, "scale": [0.5, 2], **options}
    assert (b["kv"], b["scale"], b["dtype"]) == ("v", 0.25, "int16")
    assert kvferry.Layout.from_json(layout.to_json()).to_json() == layout.to_json()


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        ("bfloat16", "bf16"),
        ("float16", "fp16"),
        ("float8_e4m3fn", "fp8_e4m3"),
        ("float8_e4m3fnuz", "fp8_e4m3fnuz"),
        ("float8_e5m2", "fp8_e5m2"),
        ("uint8", "uint8"),
    ],
)
def test_dtypes_are_inferred_from_torch_and_numpy(element, dtype):
    pools = torch.empty(SHAPE, dtype=getattr(torch, element)), np.empty(SHAPE, getattr(ml_dtypes, element, element))
    assert [tensor["dtype"] for tensor in declared(layout_of(*pools))["tensors"]] == [dtype, dtype]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dtype": "fp8_e4m3"}, "1-byte elements, but its array holds 2-byte int16"),
        ({"dtype": "fp7"}, "unknown dtype"),
        ({"axes": "block token"}, r"names 2 axes, but its array has 3, of shape \(8, 4, 6\)"),
        ({"axes": "block token width"}, "unknown axis role"),
        ({"axes": "token block dim"}, "hold 8 rows a block"),
        ({"cache": np.frombuffer(bytes(384), np.int16).reshape(SHAPE)}, "read-only"),
        ({"cache": torch.zeros(1, 4, 6).expand(SHAPE)}, "overlap"),
        ({"cache": torch.zeros(SHAPE).to_sparse()}, "strided"),
        ({"cache": np.zeros(SHAPE, object), "dtype": "int64"}, "plain numbers"),
        ({"cache": np.zeros(SHAPE, np.dtype("i2").newbyteorder())}, "byte order"),
        ({"cache": np.zeros(SHAPE, np.complex64)}, "pass dtype="),
        ({"cache": [1, 2]}, "it is a list"),
        ({"group": "other"}, "declare it first"),
        ({"heads": range(0, 4, 2)}, "no step"),
        ({"total_heads": -1}, "total_heads is -1"),
        ({"scale": float("nan")}, "finite"),
        ({"format": "a\0b"}, "NUL"),
    ],
)
def test_a_wrong_tensor_is_refused_and_changes_nothing(change, words):
    layout = layout_of()
    with pytest.raises(kvferry.Error, match=words) as refusal:
        layout.tensor(**{"name": "t0", "cache": blank(), "axes": AXES, "group": "g"} | change)
    assert refusal.value.code == "layout"
    layout.tensor("t0", blank(), AXES, group="g")
    kvferry.Agent(layout).close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"block_tokens": 0}, "block_tokens is 0"),
        ({"block_tokens": 2**64 + 4}, "block_tokens is 18446744073709551620"),
        ({"block_tokens": 4.5}, "block_tokens is 4.5"),
        ({"window": -1}, "window is -1"),
        ({"interleave": (0, 2)}, "rank, world, step"),
        ({"interleave": (2, 2, 1)}, "rank < world"),
    ],
)
def test_a_wrong_group_is_refused_by_name(options, words):
    with pytest.raises(kvferry.Error, match=f"group .g.: .*{words}") as refusal:
        kvferry.Layout().paged_group("g", **{"block_tokens": 4} | options)
    assert refusal.value.code == "layout"


def meta_ranks(tp: int, dtype=torch.bfloat16):
    for rank in range(tp):
        layout, heads = kvferry.Layout(), 4 // tp
        layout.paged_group("g", block_tokens=16)
        pool = torch.empty(2**20, 16, heads, 128, dtype=dtype, device="meta")
        held = range(rank * heads, (rank + 1) * heads)
        layout.tensor("t", pool, "block token head dim", group="g", heads=held, total_heads=4)
        yield layout


def test_plan_needs_no_memory():
    from_json = [kvferry.Layout.from_json(layout.to_json()) for layout in meta_ranks(2)]
    plan = kvferry.plan(meta_ranks(4), from_json)
    assert plan["ack_sets"] == [[0], [0], [1], [1]]
    assert [(flow["prefill"], flow["decode"]) for flow in plan["flows"]] == [(0, 0), (1, 0), (2, 1), (3, 1)]


def test_plan_refuses_what_cannot_be_mapped_with_an_error_that_crosses_processes():
    with pytest.raises(kvferry.Error) as refusal:
        kvferry.plan(meta_ranks(2), meta_ranks(1, torch.float16))
    error = pickle.loads(pickle.dumps(refusal.value))
    assert error.code == "mismatch"
    assert "bf16" in str(error)


@pytest.mark.parametrize("ranks", [kvferry.Layout(), [None], []])
def test_plan_wants_lists_of_layouts(ranks):
    with pytest.raises(kvferry.Error, match="decode"):
        kvferry.plan(meta_ranks(1), ranks)


def test_an_agent_refuses_a_layout_without_memory():
    (layout,) = meta_ranks(1)
    with pytest.raises(kvferry.Error, match="'t' has no memory: it is a meta tensor"):
        kvferry.Agent(layout)
    with pytest.raises(kvferry.Error, match="'t' has no memory: it comes from JSON"):
        kvferry.Agent(kvferry.Layout.from_json(layout.to_json()))
