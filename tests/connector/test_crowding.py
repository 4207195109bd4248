"""Streams between engines whose pools are too small for all of their requests."""

import random
import secrets

import pytest

from kvferry.vllm import _prefill
from weightless import models
from weightless.engine import FOR_PREFILL, drain, prompt, run_until, streaming_ticket

MODEL = models.LLAMA_12_HEADS
# One prompt of 600 tokens fits.
SMALL = {"blocks": 70, "block_size": 16, "settings": {"lease": 1, "queue_timeout": 10}}


class Streamed:
    """A request as a router serves it: the decode is called early, and again if the prefill's ticket differs."""

    def __init__(self, prefill, decode, ticket, tokens):
        self._prefill, self._decode, self._tokens = prefill, decode, tokens
        self._ticket, self._prefilling = ticket | {"kvferry_offer": secrets.token_hex(16)}, None

    def call_prefill(self):
        asked = FOR_PREFILL | {"kvferry_offer": self._ticket["kvferry_offer"]}
        self._prefilling = self._prefill.add(self._tokens, asked, max_tokens=1)

    def call_decode(self):
        self._decoding = self._decode.add(self._tokens, self._ticket)

    def is_answered(self):
        reply = self._prefill.finished.get(self._prefilling)
        if reply and reply.kv_transfer_params != self._ticket:
            self._decode.abort(self._decoding)
            self._ticket = reply.kv_transfer_params
            self.call_decode()
        return bool(reply) and self._decoding in self._decode.finished

    def began_at(self):
        return self._decode.began_at.get(self._decoding)


def serve(prefill, decode, lengths, decode_order):
    """The prefill gets the requests in their own order. Returns where the decode began each."""
    ticket = streaming_ticket(prefill, decode)
    requests = [Streamed(prefill, decode, ticket, prompt(length)) for length in lengths]
    for at in decode_order:
        requests[at].call_decode()
    decode.step()
    for request in requests:
        request.call_prefill()
    run_until(lambda: sum(request.is_answered() for request in requests) == len(requests), prefill, decode)
    drain(prefill, decode)
    return [request.began_at() for request in requests]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="sync"),
        pytest.param({"async_scheduling": True}, id="async"),
        pytest.param({"scheduler_reserve_full_isl": False}, id="preempted"),
    ],
)
def test_large_requests_that_come_in_opposite_orders_are_both_served(pair, options):
    prefill, decode = pair(MODEL, options, **SMALL)
    assert serve(prefill, decode, [600, 600], [1, 0]) == [[599], [599]]
    assert decode.endings("receive") == ["offer_ended", "received", "received"]


def test_a_stream_behind_the_one_that_lacks_blocks_is_given_up_too(pair):
    assert serve(*pair(MODEL, **SMALL), [600, 600, 500], [2, 0, 1]) == [[599], [599], [499]]


def test_a_stream_that_waits_for_a_busy_prefill_is_kept(pair, monkeypatch):
    monkeypatch.setattr(_prefill, "_STALL_SECONDS", 0)
    prefill, decode = pair(MODEL, block_size=16)
    assert serve(prefill, decode, [600, 600], [1, 0]) == [[599], [599]]
    assert decode.endings("receive") == ["received", "received"]


@pytest.mark.parametrize("model", [MODEL, models.WINDOWS, models.LFM2], ids=["attention", "windows", "hybrid"])
@pytest.mark.parametrize("overlap", [{}, {"async_scheduling": True}], ids=["sync", "async"])
@pytest.mark.slow
def test_crowded_engines_with_aborts_read_only_right_bytes_and_end_empty(pair, model, overlap):
    options = {
        "max_num_batched_tokens": 96,
        "scheduler_reserve_full_isl": False,
        "blocks": 48,
        "max_model_len": 320,
        **overlap,
    }
    prefill, decode = pair(model, {"block_size": 16}, {"block_size": 32, "tp": 2, "policy": "recompute"}, **options)
    stream, luck, prefilling, decoding = streaming_ticket(prefill, decode), random.Random(1), {}, []

    def advance():
        for request in prefilling.keys() & prefill.finished.keys():
            tokens, guess, early = prefilling.pop(request)
            if (ticket := prefill.finished[request].kv_transfer_params) != guess:
                decode.abort(early)
                decoding.append(decode.add(tokens, ticket, max_tokens=20))
        if decoding and luck.random() < 0.1:
            decode.abort(luck.choice(decoding[-4:]))
        return len(prefilling) < 4

    for serial in range(100):
        tokens, guess, early, params = prompt(luck.randrange(1, 300), luck.randrange(8)), None, "", FOR_PREFILL
        if luck.random() < 0.5:
            offer = {"kvferry_offer": f"crowded-engines-{serial}"}
            guess, params = stream | offer, FOR_PREFILL | offer
            decoding.append(early := decode.add(tokens, guess, max_tokens=20))
        request = prefill.add(tokens, params, max_tokens=1)
        prefilling[request] = tokens, guess, early
        prefill.step()
        if luck.random() < 0.1 and request not in prefill.finished:
            prefill.abort(request)
            del prefilling[request]
        run_until(advance, prefill, decode)
    run_until(lambda: advance() and not prefilling, prefill, decode)
    drain(prefill, decode)
    assert decode.endings("receive").count("received") > 40
