"""With `n` above 1 the choices share one ticket, and no other request is taken for one of them."""

import time
from types import SimpleNamespace

import pytest
from vllm import SamplingParams
from vllm.v1.engine.parallel_sampling import ParentRequest

from weightless import models
from weightless.engine import FOR_PREFILL, drain, prompt

MODEL = models.LLAMA_12_HEADS


@pytest.fixture
def engines(pair):
    return pair(MODEL, block_size=16)


def choices(name, n):
    parent = ParentRequest(SimpleNamespace(request_id=name, external_req_id=name, params=SamplingParams(n=n)))
    return [parent.get_child_info(index)[0] for index in range(n)]


def test_choices_share_one_ticket_and_one_load(engines):
    prefill, decode = engines
    tokens, names, now = prompt(100), choices("parent", 3), time.time()
    for name in names:
        prefill.add(tokens, FOR_PREFILL, name=name, max_tokens=1, arrival_time=now)
    tickets = [prefill.result(name).kv_transfer_params for name in names]
    assert len({ticket["kvferry_offer"] for ticket in tickets}) == 1
    for name in names:
        decode.add(tokens, tickets[0], name=name)
    drain(prefill, decode)
    assert [decode.began_at[name] for name in names] == [[99], [96], [96]]
    assert decode.endings("receive") == ["received"]


def test_a_choice_that_comes_after_the_first_has_finished_loads_nothing(engines):
    prefill, decode = engines
    ticket = prefill.ticket(tokens := prompt(100))
    for name in choices("parent", 2):
        assert str(decode.result(decode.add(tokens, ticket, name=name)).finish_reason) == "length"
    assert decode.endings("receive") == ["received"]


def test_a_choice_on_another_replica_leaves_the_offer_to_the_first(engines, start):
    (prefill, decode), other = engines, start(MODEL, "kv_consumer", replica=1)
    ticket, (first, second) = prefill.ticket(tokens := prompt(100)), choices("cmpl-parent", 2)
    other.result(other.add(tokens, ticket, name=second))
    decode.add(tokens, ticket, name=first)
    drain(prefill, decode)
    assert (decode.began_at[first], other.began_at[second]) == ([99], [0])


def test_requests_whose_ids_look_like_choices_each_load(engines):
    prefill, decode = engines
    prompts = {name: prompt(100) for name in ("0_order", "1_order", "7_alone")}
    tickets = {name: prefill.ticket(tokens, name=name) for name, tokens in prompts.items()}
    for name, tokens in prompts.items():
        decode.add(tokens, tickets[name], name=name)
    drain(prefill, decode)
    assert decode.began_at == {name: [99] for name in prompts}
