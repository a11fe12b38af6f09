"""A decode server caches what it has fetched, but only from a prefill server that proves GLIM_CLUSTER_KEY."""

import random

import pytest

from support import Glim
from support.handovers import (
    FLASH,
    SHORT,
    SIZES,
    assert_right,
    prefill_server,
    redeem,
    through_proxy,
    ticket_for,
)
from support.layouts import rank_flags, transfer_flags

PAGE = 64


def with_key(glim, key):
    """Its state moves over TCP, so that a proxy can stand in between."""
    return Glim(["env", "UCX_TLS=tcp", f"GLIM_CLUSTER_KEY={key}", *glim.command], glim.device, glim.kernels)


@pytest.fixture(scope="module")
def servers(glim):
    if glim.device != "cpu":
        pytest.skip("test_layouts.py has the handovers for a GPU")
    keyed = with_key(glim, "secret")
    with (
        prefill_server(keyed) as prefill,
        keyed.serve(FLASH, *SIZES, *transfer_flags("kv_consumer", "recompute")) as decode,
    ):
        yield prefill, decode


def tokens_not_fetched(decode, params, case=SHORT, **fields):
    before = decode.metric("prefix_cache_hits_total")
    reply = redeem(decode, params, case, **fields)
    if "output_ids" in case:
        assert_right(reply, case)
    assert reply.status_code == 200, reply.text
    return decode.metric("prefix_cache_hits_total") - before


def new_case(seed):
    return {"prompt_ids": random.Random(seed).choices(range(900), k=PAGE + 2)}


def test_a_second_request_fetches_only_what_is_not_cached(servers):
    prefill, decode = servers
    n_shared = (len(SHORT["prompt_ids"]) - 2) // PAGE * PAGE
    assert n_shared > 0
    assert tokens_not_fetched(decode, ticket_for(prefill, SHORT)) == 0
    assert tokens_not_fetched(decode, ticket_for(prefill, SHORT)) == n_shared
    # A fetch that fails after some pages were found leaves those pages sound.
    spent = ticket_for(prefill, SHORT)
    assert_right(redeem(decode, spent, SHORT), SHORT)
    assert redeem(decode, spent, SHORT).json()["choices"][0]["token_ids"] == SHORT["output_ids"]
    assert tokens_not_fetched(decode, ticket_for(prefill, SHORT)) == n_shared


def test_state_is_cached_only_under_the_salt_that_it_was_computed_with(servers):
    prefill, decode = servers
    case = new_case("salt")
    for salt, n_cached in [("a", 0), ("b", 0), ("a", PAGE)]:
        params = ticket_for(prefill, case, cache_salt=salt)
        assert tokens_not_fetched(decode, params, case, cache_salt=salt, max_tokens=1) == n_cached
    assert redeem(
        decode, ticket_for(prefill, case, cache_salt="a"), case, cache_salt="c", max_tokens=1
    ).is_success
    decode.wait_for_log("is computed here, since .* another prompt")


def test_state_that_came_through_a_relay_is_not_cached(servers):
    """The relay passes on the real source's proof, and could have changed the state after it."""
    prefill, decode = servers
    case = new_case("relay")
    with through_proxy(ticket_for(prefill, case)) as relayed:
        assert tokens_not_fetched(decode, relayed, case, max_tokens=1) == 0
    decode.wait_for_log("has not proved GLIM_CLUSTER_KEY")
    found = [tokens_not_fetched(decode, ticket_for(prefill, case), case, max_tokens=1) for _ in range(2)]
    assert found == [0, PAGE]


@pytest.mark.parametrize("key", ["", "guess"])
def test_a_source_without_the_key_may_use_the_cache_but_not_add_to_it(glim, servers, key):
    prefill, decode = servers
    case = new_case(f"stranger {key}")
    with prefill_server(with_key(glim, key)) as stranger:
        found = [
            tokens_not_fetched(decode, ticket_for(source, case), case, max_tokens=1)
            for source in [stranger, prefill, stranger]
        ]
    assert found == [0, 0, PAGE]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "layout", ["tp2", *(pytest.param(name, marks=pytest.mark.extended) for name in ["pp2", "tp2-dcp2"])]
)
def test_every_rank_of_a_decode_server_skips_the_same_pages(glim, servers, layout):
    with with_key(glim, "secret").serve(
        FLASH, *SIZES, *rank_flags(glim, layout), *transfer_flags("kv_consumer")
    ) as decode:
        first, second = (tokens_not_fetched(decode, ticket_for(servers[0], SHORT)) for _ in range(2))
    assert first == 0 < second
