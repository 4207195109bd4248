"""The interface as SGLang would use it, by our reading of its source. SGLang itself does not run here.

Its pages hold one token, slot 0 is padding, K and V are pools of their own, each chunk is sent as it ends, and a record
with the first token goes with the last.
"""

import contextlib
import time

import numpy as np
import pytest

import kvferry
from ranks import WAIT, ending

AXES = "block token head dim"
LAYERS, HEADS, SLOTS, RECORDS, PROMPT = 3, 4, 200, 8, 90
MODEL = np.random.default_rng(0).integers(1, 2**15, (LAYERS, 2, PROMPT, HEADS, 16), np.int16)
RECORD = {"output_ids": 4711, "cached_tokens": 20}


class Rank:
    def __init__(self, rank, tp, **settings):
        self.heads = range(rank * HEADS // tp, (rank + 1) * HEADS // tp)
        self.pools = np.zeros((LAYERS, 2, SLOTS + 1, len(self.heads), 16), np.int16)
        self.records = {name: np.zeros((RECORDS, 16), np.int32) for name in RECORD}
        layout = kvferry.Layout()
        layout.paged_group("kv", block_tokens=1, null_block=0)
        layout.state_group("record")
        for half, kv in enumerate("kv"):
            for layer in range(LAYERS):
                options = {"kv": kv, "heads": self.heads, "total_heads": HEADS, "dtype": "bf16"}
                layout.tensor(f"layers.{layer}", self.pools[layer, half, :, None], AXES, group="kv", **options)
        for name, records in self.records.items():
            layout.tensor(name, records, "block dim", group="record")
        self.agent = kvferry.Agent(layout, **settings)

    def holding(self, slots, tokens):
        """What its pools hold when those tokens, and no others, are in their slots."""
        pools = np.zeros_like(self.pools)
        pools[:, :, slots[tokens]] = MODEL[:, :, tokens, self.heads.start : self.heads.stop]
        return pools

    def holds(self, slots, tokens):
        return np.array_equal(self.pools, self.holding(slots, tokens))


@contextlib.contextmanager
def engine(tp, **settings):
    """The ranks, and the slots that the scheduler gives the prompt."""
    ranks = [Rank(rank, tp, **settings) for rank in range(tp)]
    for rank in ranks:
        rank.agent.join([rank.agent.card() for rank in ranks])
    yield ranks, np.random.default_rng(tp).permutation(SLOTS)[:PROMPT].astype(np.int32) + 1
    for rank in ranks:
        rank.agent.close()


@pytest.mark.parametrize("transport", ["loopback", "tcp"])
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(4, 2), (1, 4)])
def test_chunks_arrive_as_they_end_and_the_first_token_with_the_last(transport, prefill_tp, decode_tp):
    room, cached = "7423985", 20
    with engine(prefill_tp, transport=transport) as (prefill, theirs), engine(decode_tp) as (decode, ours):
        # The decode has its slots before the prefill has seen the request. Its radix cache holds the first tokens.
        for rank in decode:
            rank.agent.receive(room, prefill[0].agent.address, {"kv": ours, "record": [5]}, range(cached, PROMPT))
        for rank in prefill:
            rank.agent.offer(room, {"kv": [], "record": [2]}, PROMPT, ready=0)

        for end in (32, 64):
            for rank in prefill:
                rank.pools[:] = rank.holding(theirs, slice(end))
                rank.agent.publish(room, end, {"kv": theirs[:end]})
            deadline = time.monotonic() + WAIT
            while not all(rank.holds(ours, slice(cached, end)) for rank in decode):
                assert time.monotonic() < deadline, f"the chunk that ends at {end} has not arrived"
                time.sleep(0.002)
            assert not any(rank.agent.poll() for rank in prefill + decode)

        for rank in prefill:
            rank.pools[:] = rank.holding(theirs, slice(PROMPT))
            for name, value in RECORD.items():
                rank.records[name][2, 0] = value
            rank.agent.publish(room, PROMPT, {"kv": theirs})
        for rank in decode:
            assert ending(rank.agent).kind == "received"
            assert rank.holds(ours, slice(cached, PROMPT))
            for name, value in RECORD.items():
                assert rank.records[name][5, 0] == value == rank.records[name].sum()
        assert [ending(rank.agent).kind for rank in prefill] == ["released"] * prefill_tp
