"""Each of an agent's settings reaches the library."""

import inspect
import re

import pytest

import kvferry
from kvferry import _native
from ranks import blank, joined, layout_of, numbered, transfer


def test_every_setting_of_the_library_is_a_keyword():
    layout = layout_of(blank())
    with pytest.raises(kvferry.Error) as refusal:
        _native.agent_new(layout._handle, None, 0, b'{"": 0}', _native.Handle(_native.agent_free).pointer)
    settings = set(re.findall(r"`(\w+)`", str(refusal.value)))
    assert settings == set(inspect.signature(kvferry.Agent).parameters) - {"layout"}


def test_the_transport_mode_and_path_asked_for_are_the_ones_used():
    settings = {"transport": "tcp", "mode": "write", "path": "packed"}
    report = transfer(joined(numbered(), **settings), joined(blank(), staging_bytes="1MiB", **settings)).report
    assert {name: report[name] for name in settings} == settings


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"threads": 0}, "threads is 0"),
        ({"threads": -1}, "threads is -1"),
        ({"streams": 99}, "streams is 99"),
        ({"staging_bytes": 1}, "staging_bytes is 1"),
        ({"staging_bytes": "plenty"}, "not a size"),
        ({"multiprocessors": 2**32}, "multiprocessors"),
        ({"peer_timeout": 0.001}, "peer_timeout is 1ms"),
        ({"peer_timeout": float("nan")}, "peer_timeout is nan"),
        ({"transport": "pigeon"}, "unknown transport"),
        ({"insecure": "no"}, "insecure is 'no'"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(setting, words):
    with pytest.raises(kvferry.Error, match=words) as refusal:
        joined(blank(), **setting)
    assert refusal.value.code == "config"


def test_a_secret_may_be_text_bytes_or_a_file(tmp_path):
    secret, file = "s" * 32, tmp_path / "secrets"
    file.write_text(secret + "\n")
    for same in ({"secret": secret.encode()}, {"secret_file": file}):
        assert transfer(joined(numbered(), secret=secret), joined(blank(), **same)).kind == "received"
    raw = b"\xff\0" * 16
    assert transfer(joined(numbered(), secret=raw), joined(blank(), secret=raw)).kind == "received"
    assert transfer(joined(numbered(), secret=raw), joined(blank(), secret=b"\xfe\0" * 16)).code == "secret"


def test_a_refused_secret_is_not_quoted():
    with pytest.raises(kvferry.Error) as refusal:
        joined(blank(), secret="hunter2\0")
    assert "hunter2" not in str(refusal.value)


def test_the_advertised_address_is_the_one_given_out():
    assert kvferry.Agent(layout_of(blank()), advertise="127.0.0.2:7").address == "127.0.0.2:7"


def test_a_taken_port_is_refused_with_its_address_until_it_is_closed():
    with joined(blank()) as first, pytest.raises(kvferry.Error, match=first.address):
        joined(blank(), listen=first.address)
    assert joined(blank(), listen=first.address).address == first.address


def test_join_refuses_a_card_of_another_deployment():
    ours, theirs = (kvferry.Agent(layout_of(blank()), deployment=name) for name in ("blue", "green"))
    with pytest.raises(kvferry.Error, match="green"):
        ours.join([ours.card(), theirs.card()])
