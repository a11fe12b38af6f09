"""A benchmark of how much each kind of abusive client slows the others down.

A steady stream and a series of short requests run beside the abusive clients, and then beside as many ordinary
ones. It prints the ratios of the stream's worst gap and of the short requests' latency, which should be at most 3
on a quiet machine. It asserts only that the server survives and keeps to its memory limit.

    pytest -s tests/server/test_noisy_neighbours.py

GLIM_NOISY_SECONDS sets the length of each measurement."""

import itertools
import json
import os
import re
import resource
import select
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from support import TINY
from support.connections import ENDLESS, ROUTE, SUM, encode, is_idle, read_status, send, wait_for_state
from support.image_host import ALLOW_HOST, RED
from support.images import encoded, image_part
from support.loopback import LoopbackServer
from support.paths import shared_path
from support.schemas import SLOW_REGEX, TOO_SLOW_REGEX, slow_schema
from support.tools import user

pytestmark = pytest.mark.benchmark

SECONDS = float(os.environ.get("GLIM_NOISY_SECONDS", 10))
LIMIT_MIB, MAX_SEQS, CHAT = 1024, 256, "/v1/chat/completions"


class SlowHost(LoopbackServer):
    def answer(self, exchange):
        time.sleep(3)
        exchange.reply(200, RED)


def images(count, side):
    return {"messages": user([image_part(encoded(Image.new("1", (side, side))))] * count), "max_tokens": 1}


def distinct_images(count, number):
    colours = [(number, i % 256, i // 256) for i in range(count)]
    parts = [image_part(encoded(Image.new("RGB", (112, 112), colour))) for colour in colours]
    return {"messages": user(parts), "max_tokens": 1}


def parallel_calls(count):
    calls = [{"id": str(i), "function": {"name": "f", "arguments": "{}"}} for i in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
    return {"messages": [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results], "max_tokens": 1}


def constrained(n, **structure):
    return SUM | {"n": n, "max_tokens": 64, "temperature": 1, "structured_outputs": structure}


# For each kind: how many clients there are, and the request of a client with a given number.
ABUSES = {
    "slow masks": (1, lambda *_: constrained(16, regex=SLOW_REGEX)),
    "masks that run out of time": (1, lambda *_: constrained(256, regex=TOO_SLOW_REGEX)),
    "slow grammars": (
        8,
        lambda number, _: constrained(1, json=slow_schema(number)),
    ),
    "prompt log-probabilities": (1, lambda *_: {"prompt": [5] * 2000, "n": 4096, "prompt_logprobs": 20}),
    "thousands of images": (2, lambda *_: images(3000, 224)),
    "distinct images": (2, lambda number, _: distinct_images(500, number)),
    "long prompts": (2, lambda number, _: {"prompt": [5 + number] * 100_000, "max_tokens": 1}),
    "huge images": (4, lambda *_: images(20, 10_000)),
    "a slow image host": (4, lambda _, host: {"messages": user([image_part(host.url)] * 6), "max_tokens": 1}),
    "parallel tool calls": (4, lambda *_: parallel_calls(3000)),
    "huge JSON": (4, lambda *_: SUM | {"unknown": [{}] * 1_000_000}),
}


def ordinary(n):
    """It has as many choices as the abusive request, up to 16, since those take their share of each step."""
    return {"messages": user("Count to 99"), "n": min(n, 16), "max_tokens": 64}


def repeat_request(server, data, stop, statuses):
    """Sends the request again after each reply, and disconnects once `stop` is set."""
    while not stop.is_set():
        with send(server, data) as connection:
            while not select.select([connection], [], [], 0.1)[0]:
                if stop.is_set():
                    return
            status, _ = read_status(connection)
        statuses[status] += 1
        if status != 200:
            stop.wait(0.1)


def worst_gap_of_stream(server, stop):
    """The stream starts again every thousand tokens, so that its steps do not slow down with its length."""
    request, worst = encode(ENDLESS | {"max_tokens": 1000, "stream": True}), 0.0
    while not stop.is_set():
        with send(server, request) as connection:
            arrivals, received = [], b""
            while not stop.is_set() and b"[DONE]" not in received:
                received = received[-8:] + connection.recv(1 << 16)
                assert b'"error"' not in received, received
                if b"data: " in received[8:]:
                    arrivals.append(time.monotonic())
        worst = max([worst, *(later - earlier for earlier, later in itertools.pairwise(arrivals))])
    return worst


def latencies_of_short_requests(server, stop):
    latencies = []
    while not stop.wait(0.05):
        start = time.monotonic()
        with send(server, encode(SUM)) as connection:
            status, body = read_status(connection)
        latencies.append(time.monotonic() - start)
        assert status == 200 and json.loads(body)["choices"][0]["text"] == "4", body
    return latencies


def measure(server, requests):
    """Returns the stream's worst gap, the short requests' median and worst latency, and the neighbours' statuses."""
    stop, statuses = threading.Event(), Counter()
    encodings = [encode(request, route=CHAT if "messages" in request else ROUTE) for request in requests]
    with ThreadPoolExecutor(len(requests) + 2) as pool:
        stream = pool.submit(worst_gap_of_stream, server, stop)
        short = pool.submit(latencies_of_short_requests, server, stop)
        time.sleep(0.2)
        neighbours = [pool.submit(repeat_request, server, data, stop, statuses) for data in encodings]
        time.sleep(SECONDS)
        stop.set()
    for neighbour in neighbours:
        neighbour.result()
    wait_for_state(server, is_idle)
    return [stream.result(), statistics.median(short.result()), max(short.result())], dict(statuses)


def cap_memory(server):
    """A backstop that ends the process. It counts address space, which thread stacks take gigabytes of."""
    (kibibytes,) = re.findall(r"VmData:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    cap = (int(kibibytes) << 10) + (6 << 30)
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))


@pytest.mark.parametrize("kind", ABUSES)
def test_abusive_clients_against_ordinary_ones(glim, kind):
    n_clients, make_request = ABUSES[kind]
    flags = [
        "--max-model-len",
        "256K",
        "--max-num-seqs",
        MAX_SEQS,
        "--max-request-gb",
        LIMIT_MIB / 1024,
        *ALLOW_HOST,
    ]
    if kind == "parallel tool calls":
        flags += ["--chat-template", shared_path("models/GLM-5.3-Flash/chat_template.jinja")]
    with SlowHost() as host, glim.serve(TINY / "tiny-flash", *flags) as server:
        cap_memory(server)
        requests = [make_request(number, host) for number in range(n_clients)]
        usual, _ = measure(server, [ordinary(request.get("n", 1)) for request in requests])
        peak_before = server.peak_megabytes()
        abused, statuses = measure(server, requests)
        growth = server.peak_megabytes() - peak_before
    print(
        f"\n{kind}, clients: {n_clients}, their replies by status: {statuses}; memory grew by {growth:.0f} MiB"
    )
    for name, before, after in zip(
        ["worst gap", "median latency", "worst latency"], usual, abused, strict=True
    ):
        print(
            f"  {name}: {after * 1e3:.0f} ms against {before * 1e3:.0f} ms, a ratio of {after / before:.1f}"
        )
    assert growth < LIMIT_MIB
