"""Clients that leave, stall or pipeline, and a server that is told to stop."""

import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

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


@pytest.fixture(scope="module")
def narrow(glim):
    """A server on which a second request must wait, and a long prompt takes thousands of steps."""
    with glim.serve(TINY / "tiny-flash", *ONE_AT_A_TIME) as running:
        yield running


def leave(server, connection):
    """Closes the connection, and returns how many tokens its request had generated when it was ended."""
    start = len(server.log)
    connection.close()
    return int(server.wait_for_log(r"abandoned: \d+ prompt tokens, (\d+) generated", start, timeout=20)[1])


@pytest.mark.parametrize("stream", [False, True])
class TestAbandonedRequestsAreCancelled:
    """If the closed connection went unnoticed, the request would keep its slot and its KV cache."""

    def test_while_queued(self, narrow, stream):
        running = send(narrow, encode(ENDLESS))
        wait_for_state(narrow, lambda state: state["running"] == 1)
        queued = send(narrow, encode(ENDLESS | {"stream": stream, "n": 3}))
        wait_for_state(narrow, lambda state: state["waiting"] == 3)
        assert leave(narrow, queued) == 0
        wait_for_state(narrow, lambda state: (state["running"], state["waiting"]) == (1, 0))
        leave(narrow, running)
        wait_for_state(narrow, is_idle)

    def test_while_prefilling(self, narrow, stream):
        before = wait_for_state(narrow, is_idle)["steps"]
        connection = send(narrow, encode({"prompt": [5] * 32000, "stream": stream}))
        wait_for_state(narrow, lambda state: state["steps"] > before + 2)
        assert leave(narrow, connection) == 0
        assert wait_for_state(narrow, is_idle)["steps"] - before < 32000 // 8

    def test_while_decoding(self, narrow, stream):
        before = wait_for_state(narrow, is_idle)["steps"]
        connection = send(narrow, encode(ENDLESS | {"stream": stream}))
        wait_for_state(narrow, lambda state: state["steps"] > before + 5)
        assert 0 < leave(narrow, connection) < ENDLESS["max_tokens"]
        wait_for_state(narrow, is_idle)
        assert narrow.post(ROUTE, **SUM)["choices"][0]["text"] == "4"


def test_clients_that_leave_at_any_moment_leave_nothing_behind(server):
    def visit(i):
        data = encode(ENDLESS | {"stream": i % 2 == 0, "max_tokens": [1, 3, 30000][i % 3]})
        with send(server, data[: -7 if i % 10 == 0 else None]):
            time.sleep(i % 7 * 0.004)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(visit, range(120)))
    assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"
    wait_for_state(server, is_idle)


def test_a_request_that_arrives_behind_a_running_one_waits_its_turn(narrow):
    blocker = send(narrow, encode(ENDLESS))
    wait_for_state(narrow, lambda state: state["running"] == 1)
    with send(narrow, encode(SUM)) as connection:
        wait_for_state(narrow, lambda state: state["waiting"] == 1)
        connection.sendall(encode(SUM | {"prompt": "The capital of China is"}))
        connection.sendall(b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        leave(narrow, blocker)
        replies = connection.makefile("rb").read().decode()
    assert re.findall(r'"text":"(.*?)"', replies) == ["4", " Beijing."]
    assert replies.count("HTTP/1.1 200") == 3


def test_a_stream_over_http_1_0_ends_by_closing(server):
    with send(server, encode(SUM | {"stream": True}, "1.0")) as connection:
        reply = HTTPResponse(connection)
        reply.begin()
        assert reply.read().endswith(b"data: [DONE]\n\n")


def test_a_stalled_reader_is_not_queued_for_and_loses_nothing(glim):
    # A long name makes each chunk 100 kB, so that a short answer overfills every buffer on the way.
    name, n_tokens = "m" * 100_000, 400
    request = ENDLESS | {"max_tokens": n_tokens, "stream": True, "return_token_ids": True}
    flags = ["--served-model-name", name, "--max-model-len", 512, "--max-num-seqs", 2]
    with glim.serve(TINY / "tiny-dsa", *flags) as server, send(server, encode(request)) as connection:
        assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"
        wait_for_state(server, lambda state: state["steps"] >= n_tokens)
        reply = HTTPResponse(connection)
        reply.begin()
        *events, _ = re.findall(r"data: (.*)\n\n", reply.read().decode())
    assert sum(len(json.loads(event)["choices"][0]["token_ids"]) for event in events) == n_tokens
    assert len(events) < n_tokens / 2


def test_sigterm_lets_accepted_requests_finish_and_refuses_new_ones(glim):
    with glim.serve(TINY / "tiny-dsa", *ONE_AT_A_TIME, "--shutdown-timeout", 600) as server:
        blocker = send(server, encode(ENDLESS))
        wait_for_state(server, lambda state: state["running"] == 1)
        with blocker, send(server, encode(SUM)) as queued:
            wait_for_state(server, lambda state: state["waiting"] == 1)
            server.process.send_signal(signal.SIGTERM)
            wait_for_state(server, lambda state: "error" in state)
            assert server.http.post(ROUTE, json=SUM).status_code == 503
            blocker.close()
            assert read_json(queued)["choices"][0]["text"] == "4"
        server.process.wait(20)


@pytest.mark.parametrize(("how", "grace"), [(signal.SIGINT, 600), (signal.SIGTERM, 1)])
def test_a_signal_tells_every_unfinished_client_and_exits_cleanly(glim, how, grace):
    with glim.serve(TINY / "tiny-dsa", *ONE_AT_A_TIME, "--shutdown-timeout", grace) as server:
        streamed = send(server, encode(ENDLESS | {"stream": True}))
        wait_for_state(server, lambda state: state["running"] == 1)
        # The engine may run a request before its stream has begun, and until then it would get a plain 503.
        assert streamed.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        plain = send(server, encode(ENDLESS))
        wait_for_state(server, lambda state: state["waiting"] == 1)
        with streamed, plain, send(server, b"POST /v1/comp"), ThreadPoolExecutor(1) as pool:
            stream = pool.submit(streamed.makefile("rb").read)
            assert server.stop(how) == 0, server.log
            assert re.match(rb"(?s)HTTP/1.1 503.*shutting down", plain.makefile("rb").read())
            assert re.search(rb'data: {"error":.*shutting down.*\n\ndata: \[DONE\]', stream.result())
