"""Benchmarks of what serving costs the host, mostly in CPU time, which a busy machine does not inflate.

They print their figures and assert no time. Run them with: pytest -s tests/server/test_overhead.py"""

import ctypes
import json
import selectors
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import pytest

from support import TINY
from support.growing_requests import GROWING_REQUESTS, send_growing_request
from support.tools import CHAT_TOOLS, user

pytestmark = pytest.mark.benchmark

N_CLIENTS, N_TOKENS = 256, 48


@pytest.fixture(scope="module")
def wide(glim):
    if glim.is_sanitized:
        pytest.skip("times mean nothing under sanitizers")
    with glim.serve(TINY / "tiny-dsa", "--max-num-seqs", N_CLIENTS, "--max-model-len", 256) as running:
        yield running


def cpu_seconds(server):
    """The CPU time of the HTTP thread, which is the process's first, and of all threads, including those that have ended."""
    pid = server.process.pid
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    http_nanoseconds = int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0])
    return http_nanoseconds / 1e9, time.clock_gettime(clock.value)


def test_the_http_threads_cost_for_256_streams(wide):
    request = {"messages": user("Count to 99"), "temperature": 0, "max_tokens": N_TOKENS, "stream": True}
    body = json.dumps(request)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    received = {}
    with ExitStack() as stack:
        waiting = stack.enter_context(selectors.DefaultSelector())
        before, total_before = cpu_seconds(wide)
        for _ in range(N_CLIENTS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", wide.port)))
            connection.sendall((head + body).encode())
            waiting.register(connection, selectors.EVENT_READ)
            received[connection] = b""
        while waiting.get_map():
            ready = waiting.select(120)
            assert ready
            for key, _ in ready:
                data = key.fileobj.recv(1 << 16)
                assert data
                received[key.fileobj] += data
                if received[key.fileobj].endswith(b"\r\n0\r\n\r\n"):
                    waiting.unregister(key.fileobj)
        after, total_after = cpu_seconds(wide)
    assert all(b'"finish_reason":"length"' in text for text in received.values())
    n_chunks = sum(text.count(b"data: {") for text in received.values())
    microseconds = (after - before) * 1e6 / (N_CLIENTS * N_TOKENS)
    print(
        f"\n{microseconds:.1f} us a token, connections included; {n_chunks} chunks of {N_CLIENTS * N_TOKENS} tokens"
    )
    print(
        f"the HTTP thread took {(after - before) / (total_after - total_before):.1%} of the server's CPU time"
    )


def megabyte_of_conversation():
    page = (TINY / "recipe" / "corpus.py").read_text()
    messages = user("Read the files.")
    while len(json.dumps(messages)) < 1 << 20:
        call = {"id": str(len(messages)), "function": {"name": "save_note", "arguments": '{"body": "next"}'}}
        messages.append({"role": "assistant", "reasoning": page[:400], "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": page[len(messages) :][:4000]})
    return messages


def test_the_cost_of_a_megabyte_of_conversation(wide):
    messages = megabyte_of_conversation()
    runs = []
    for _ in range(3):
        before = cpu_seconds(wide)
        count = wide.post("/tokenize", messages=messages, tools=CHAT_TOOLS)["count"]
        runs.append([(end - start) * 1e3 for start, end in zip(before, cpu_seconds(wide), strict=True)])
    on_http_thread, in_all = min(runs, key=lambda run: run[1])
    print(
        f"\n{count} tokens from {len(messages)} messages: {in_all:.0f} ms, {on_http_thread:.1f} on the HTTP thread"
    )
    print(f"the HTTP thread took {on_http_thread / in_all:.1%} of that")


def longest_pause_of_a_stream(server, body):
    """In seconds, while `body` is tokenised."""

    def tokenise():
        start = time.monotonic()
        assert server.http.post("/tokenize", content=body).status_code == 200
        return start, time.monotonic()

    request = {"prompt": "1 2 3", "temperature": 0, "ignore_eos": True, "max_tokens": 250, "stream": True}
    with ThreadPoolExecutor(1) as pool, server.http.stream("POST", "/v1/completions", json=request) as reply:
        chunks, arrivals = reply.iter_raw(), []
        next(chunks)
        tokenising = pool.submit(tokenise)
        while not tokenising.done() and next(chunks, None):
            arrivals.append(time.monotonic())
        start, end = tokenising.result()
    moments = [start, *(arrival for arrival in arrivals if start < arrival < end), end]
    return max(later - earlier for earlier, later in pairwise(moments))


def test_the_pause_of_a_stream_while_a_megabyte_of_conversation_is_rendered(wide):
    """This needs the clock. A busy machine may spoil some runs, but a stall would show in all."""
    body = json.dumps({"messages": megabyte_of_conversation(), "tools": CHAT_TOOLS}).encode()
    _, before = cpu_seconds(wide)
    assert wide.http.post("/tokenize", content=body).status_code == 200
    work = cpu_seconds(wide)[1] - before
    pause = min(longest_pause_of_a_stream(wide, body) for _ in range(10))
    print(
        f"\nthe stream paused for at most {pause * 1e3:.0f} ms, which is {pause / work:.2f} of the {work * 1e3:.0f} ms of work"
    )


@pytest.mark.parametrize("kind", GROWING_REQUESTS)
def test_the_cost_of_ten_times_the_input(glim, kind):
    """Each kind has a server of its own, whose peak memory no earlier request has raised."""
    with glim.serve(TINY / "tiny-dsa", "--max-num-seqs", 1, "--max-model-len", 256) as server:
        at_rest = server.peak_megabytes()

        def cost(scale):
            _, before = cpu_seconds(server)
            send_growing_request(server, kind, scale)
            return cpu_seconds(server)[1] - before, server.peak_megabytes() - at_rest

        usual, tenfold = (
            [min(column) for column in zip(*(cost(scale) for _ in range(3)), strict=True)]
            for scale in (1, 10)
        )
    ratios = [more / less for less, more in zip(usual, tenfold, strict=True)]
    print(
        f"\n{kind}: {usual[0] * 1e3:.1f} ms and {usual[1]:.1f} MB; then {ratios[0]:.1f} and {ratios[1]:.1f} times those"
    )
