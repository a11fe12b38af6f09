"""What many clients together, or a greedy one, can take from the server."""

import json
import select
import socket
from contextlib import ExitStack
from http.client import HTTPResponse
from pathlib import Path

import pytest

from support import TINY
from support.connections import (
    ENDLESS,
    ONE_AT_A_TIME,
    ROUTE,
    SUM,
    encode,
    is_idle,
    read_json,
    send,
    wait_for_state,
)
from support.layouts import wait_until

N_BUSY, N_SPARE, REQUEST_MIB = 3, 64, 8


@pytest.fixture(scope="module")
def cramped(glim):
    limits = ["--max-connections", N_BUSY, "--max-request-gb", REQUEST_MIB / 1024]
    with glim.serve(TINY / "tiny-dsa", *ONE_AT_A_TIME, *limits, "--disable-uvicorn-access-log") as running:
        yield running


def assert_serves(server):
    wait_for_state(server, is_idle)
    assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"


def has_been_read(connection):
    """Whether the server has read all that was sent, according to the kernel's queues at both ends."""
    port = f":{connection.getsockname()[1]:04X}"
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return all(row[4] == "00000000:00000000" for row in rows if port in (row[1][-5:], row[2][-5:]))


def assert_turned_away(connection, flag):
    with HTTPResponse(connection) as reply:
        reply.begin()
        assert (reply.status, flag in json.load(reply)["error"]["message"]) == (429, True)


def test_a_full_queue_refuses_with_429_until_it_has_room(glim):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with glim.serve(TINY / "tiny-dsa", *ONE_AT_A_TIME, "--max-num-queued-seqs", 1) as server:
        blocker = send(server, encode(ENDLESS))
        wait_for_state(server, lambda state: state["running"] == 1)
        with blocker, send(server, encode(SUM)) as queued:
            wait_for_state(server, lambda state: state["waiting"] == 1)
            for route, kind in [("chat/completions", "RateLimitError"), ("messages", "rate_limit_error")]:
                reply = server.http.post(f"/v1/{route}", json=chat)
                assert (reply.status_code, reply.json()["error"]["type"]) == (429, kind)
                assert "--max-num-queued-seqs" in reply.json()["error"]["message"]
            assert server.post("/tokenize", prompt="2+2=")["count"] > 0
            blocker.close()
            assert read_json(queued)["choices"][0]["text"] == "4"
        assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"


def test_a_request_with_more_choices_than_the_queue_holds_is_served_while_the_queue_has_room(glim):
    with glim.serve(TINY / "tiny-dsa", *ONE_AT_A_TIME, "--max-num-queued-seqs", 2) as server:
        assert [choice["text"] for choice in server.post(ROUTE, **SUM, n=5)["choices"]] == ["4"] * 5
        with send(server, encode(ENDLESS | {"n": 5})):
            wait_for_state(server, lambda state: (state["running"], state["waiting"]) == (1, 4))
            assert server.http.post(ROUTE, json=SUM).status_code == 429
        assert_serves(server)


def test_too_many_requests_under_way_refuse_the_next_but_no_probe(cramped):
    with ExitStack() as stack:
        for _ in range(N_BUSY):
            stack.enter_context(send(cramped, encode(ENDLESS)))
        wait_for_state(cramped, lambda state: state["running"] + state["waiting"] == N_BUSY)
        for route, kind in [(ROUTE, "RateLimitError"), ("/v1/messages", "rate_limit_error")]:
            reply = cramped.http.post(route, json=SUM)
            assert (reply.status_code, reply.json()["error"]["type"]) == (429, kind)
            assert "--max-connections" in reply.text
    assert_serves(cramped)


def test_connections_that_send_no_whole_request_lose_their_places_oldest_first(cramped):
    with ExitStack() as stack:
        blocker = stack.enter_context(send(cramped, encode(ENDLESS)))
        wait_for_state(cramped, lambda state: state["running"] == 1)
        request = encode(SUM)
        slow = [stack.enter_context(send(cramped, request[: i % 2 * 20])) for i in range(200)]
        n_kept = N_BUSY + N_SPARE - 1
        for connection in slow[:-n_kept]:
            assert_turned_away(connection, "--max-connections")
        slow[-n_kept].sendall(request[(len(slow) - n_kept) % 2 * 20 :])
        assert not select.select([blocker], [], [], 0)[0]
        blocker.close()
        assert read_json(slow[-n_kept])["choices"][0]["text"] == "4"
    assert_serves(cramped)


def test_bodies_share_a_budget_and_the_largest_that_is_unfinished_gives_way(cramped):
    small, large = (encode(SUM | {"unknown": "x" * (size << 20)}) for size in (3, 6))
    for _ in range(2):
        with send(cramped, large[:-1]) as greedy, send(cramped, b"") as modest:
            wait_until(lambda: has_been_read(greedy))
            modest.sendall(small)
            assert read_json(modest)["choices"][0]["text"] == "4"
            assert_turned_away(greedy, "--max-request-gb")


def test_a_client_that_asks_on_and_on_without_reading_is_not_read_from(cramped):
    """Otherwise the server would buffer all that arrives while a reply is waiting to be sent."""
    requests = b"GET /metrics HTTP/1.1\r\n\r\n" * 1000
    with send(cramped, b"") as connection, pytest.raises(TimeoutError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        connection.settimeout(1)
        for _ in range((64 << 20) // len(requests)):
            connection.sendall(requests)
    assert_serves(cramped)


def test_requests_that_may_fill_a_huge_context_take_memory_only_for_their_tokens(glim):
    """Zeroing room for a million tokens for each request would make that memory resident."""
    if glim.is_sanitized:
        pytest.skip("sanitizers have allocators of their own")
    flags = ["--max-model-len", "1M", "--max-num-seqs", 1, "--max-num-batched-tokens", 8]
    with glim.serve(TINY / "tiny-dsa", *flags) as server:
        before = server.peak_megabytes()
        for _ in range(4):
            with send(server, encode(ENDLESS | {"max_tokens": 1_000_000, "n": 200})):
                wait_for_state(server, lambda state: state["waiting"] == 199)
            wait_for_state(server, is_idle)
        assert server.peak_megabytes() - before < 100
