"""Handovers with a prefill server or a network that stalls, and the transfers that must not suffer from it."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from support.handovers import (
    FLASH,
    NEEDLE,
    SHORT,
    SIZES,
    assert_fails,
    assert_right,
    over_tcp,
    pair,
    prefill_server,
    redeem,
    through_proxy,
    ticket_for,
)
from support.layouts import holds_nothing, transfer_flags, wait_until

# Offsets in what a source sends over TCP: a challenge, a reply, a byte that names the route, and then the state.
CHALLENGE, REPLY, ROUTE, STATE = 0, 16, 136, 5000
OVER_UCX = b"\2"
N_SLOTS = 10


@pytest.fixture(scope="module")
def servers(glim):
    """Two prefill servers and a decode server."""
    if glim.device != "cpu":
        pytest.skip("test_layouts.py has the handovers for a GPU")
    with (
        pair(over_tcp(glim), "--max-num-seqs", N_SLOTS) as (first, decode),
        prefill_server(glim, extra={"kv_lease_duration": 8}) as second,
    ):
        yield first, second, decode
        wait_until(lambda: all(map(holds_nothing, (first, second, decode))))


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_frozen_server_delays_only_its_own_transfers(servers):
    """It has a ticket for each of the decode server's slots."""
    first, second, decode = servers
    tickets = [ticket_for(first, SHORT) for _ in range(N_SLOTS)]
    with ThreadPoolExecutor(N_SLOTS) as pool:
        with frozen(first):
            delayed = [pool.submit(redeem, decode, params, SHORT) for params in tickets]
            wait_until(lambda: decode.http.get("/health").json()["waiting"] == N_SLOTS)
            assert_right(redeem(decode, ticket_for(second, SHORT), SHORT), SHORT)
            assert not any(reply.done() for reply in delayed)
        for reply in delayed:
            assert_right(reply.result(), SHORT)


def test_a_server_that_stalls_in_mid_transfer_delays_only_its_own(servers):
    first, second, decode = servers
    stalled, resumed = threading.Semaphore(0), threading.Event()

    def stall(byte):
        stalled.release()
        resumed.wait()
        return byte

    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        tickets = [
            stack.enter_context(through_proxy(ticket_for(first, SHORT), STATE, stall)) for _ in range(6)
        ]
        delayed = [pool.submit(redeem, decode, params, SHORT) for params in tickets]
        try:
            assert stalled.acquire(timeout=30) and stalled.acquire(timeout=30)
            assert_right(redeem(decode, ticket_for(second, SHORT), SHORT), SHORT)
            assert not any(reply.done() for reply in delayed)
        finally:
            resumed.set()
        for reply in delayed:
            assert_right(reply.result(), SHORT)


def test_pages_wait_for_a_frozen_source_even_after_their_request_is_cancelled(servers):
    first, _, decode = servers
    params, n_fetched = ticket_for(first), decode.metric("handovers_fetched_total")
    with frozen(first):
        with pytest.raises(httpx.ReadTimeout):
            redeem(decode, params, timeout=0.5)
        decode.wait_for_log("abandoned")
        assert not holds_nothing(decode)
        assert_right(redeem(decode, None, SHORT, cache_salt="new"), SHORT, is_fetched=False)
    assert_right(redeem(decode, None, NEEDLE, cache_salt="new"), is_fetched=False)
    wait_until(lambda: holds_nothing(first) and holds_nothing(decode))
    assert decode.metric("handovers_fetched_total") + decode.metric("handovers_lost_total") == n_fetched + 1


def test_the_decode_server_outlives_a_source_that_dies_inside_ucx(glim, servers):
    """The source offers its first chunks over UCX, and is killed before they are taken."""

    routes = []

    def cut_off(byte):
        routes.append(byte)
        time.sleep(0.3)  # The offer leaves no trace to wait for. If it comes later, the test is only weaker.
        prefill.stop(signal.SIGKILL)
        return byte

    with (
        glim.serve(FLASH, *SIZES, *transfer_flags("kv_producer"), exit_status=None) as prefill,
        glim.serve(FLASH, *SIZES, *transfer_flags("kv_consumer")) as decode,
    ):
        assert_right(redeem(decode, ticket_for(prefill, SHORT), SHORT), SHORT)
        prefill.wait_for_log("use UCX")
        with through_proxy(ticket_for(prefill), ROUTE, cut_off) as params:
            assert_fails(redeem(decode, params), "cannot be fetched")
        assert routes[0] == OVER_UCX, "ROUTE is no longer the offset of the byte that names the route"
        assert_right(redeem(decode, ticket_for(servers[1])))


def test_a_flipped_bit_fails_the_handover(servers):
    first, _, decode = servers
    with through_proxy(ticket_for(first), STATE, lambda byte: bytes([byte[0] ^ 4])) as params:
        assert_fails(redeem(decode, params), "damaged on its way")


@pytest.mark.heavy
def test_silence_times_out_at_every_stage_but_waiting_in_a_queue_does_not(servers):
    """Both halves take longer than the timeout of 10 s, so they run together.

    One server's transfers run two at a time, so the last of its five waits for two pauses of 6 s.
    """
    first, second, decode = servers
    is_over = threading.Event()

    def fall_silent(byte):
        is_over.wait()
        return byte

    def pause(byte):
        time.sleep(6)
        return byte

    with ExitStack() as stack, ThreadPoolExecutor(9) as pool:
        stack.callback(is_over.set)

        def start(server, offset, interfere):
            params = stack.enter_context(through_proxy(ticket_for(server, SHORT), offset, interfere))
            return pool.submit(redeem, decode, params, SHORT)

        queued = [start(first, STATE, pause) for _ in range(5)]
        silent = [start(second, offset, fall_silent) for offset in (CHALLENGE, REPLY, ROUTE, STATE)]
        for reply in queued:
            assert_right(reply.result(), SHORT)
        for reply in silent:
            assert_fails(reply.result(), "said nothing for 10 s")
    assert_right(redeem(decode, ticket_for(second)))
