"""Slow preparation of one client's requests delays no other client, and stops when nobody wants the result.

Each slow request first fetches the image /started, which shows that the server is working on it."""

import signal
import struct
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from support import TINY, Glim
from support.connections import (
    ENDLESS,
    ROUTE,
    SUM,
    encode,
    has_reply,
    read_status,
    send,
    wait_for_state,
)
from support.image_host import ALLOW_HOST, ImageHost
from support.images import encoded, image_part
from support.schemas import slow_schema
from support.tools import user

FLASH, CHAT = TINY / "tiny-flash", "/v1/chat/completions"
FLAGS = ["--max-model-len", "32K", "--max-num-seqs", 4, *ALLOW_HOST]
N_SLOW = 5  # more than there are threads for small requests
# Given several messages, it runs until the limit on a template's steps, which takes seconds, and so ends in a 400.
SPIN = "{% if messages | length > 1 %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"


@pytest.fixture(scope="module")
def shared(glim, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "spinning.jinja"
    template.write_text(SPIN + (FLASH / "chat_template.jinja").read_text())
    with glim.serve(FLASH, *FLAGS, "--chat-template", template) as running:
        yield running


@pytest.fixture
def host():
    with ImageHost() as running:
        yield running


def slow_fetches(host, _):
    return {"messages": user([host.part("/started"), host.part("/held"), host.part("/finished")])}


def huge_images(host, _):
    huge = image_part(encoded(Image.new("1", (5000, 5000))))
    return {"messages": user([host.part("/started"), *[huge] * 200, host.part("/finished")])}


def slow_template(host, _):
    return {"messages": user([host.part("/started")]) + user("Spin.")}


def slow_grammar(host, number):
    schema = slow_schema(number)
    return {"messages": user([host.part("/started")]), "structured_outputs": {"json": schema}}


def start(stack, server, host, kind):
    requests = [encode(kind(host, number) | {"max_tokens": 1}, route=CHAT) for number in range(N_SLOW)]
    connections = [stack.enter_context(send(server, request)) for request in requests]
    host.wait_for("/started", N_SLOW)
    return connections


@pytest.mark.parametrize("kind", [slow_fetches, huge_images, slow_template, slow_grammar])
def test_slow_requests_delay_no_other_and_stop_when_their_clients_leave(shared, host, kind):
    log_start = len(shared.log)
    with ExitStack() as stack:
        slow = start(stack, shared, host, kind)
        assert shared.post(ROUTE, **SUM)["choices"][0]["text"] == "4"
        # These need the same kinds of work, but little of it.
        question = user([host.part("/red"), {"type": "text", "text": "What colour is this?"}])
        answer = shared.post(CHAT, messages=question, temperature=0, max_tokens=40)["choices"][0]["message"]
        assert answer["content"] == "The picture is red."
        constrained = shared.post(ROUTE, **SUM, structured_outputs={"regex": f"4|{kind.__name__}"})
        assert constrained["choices"][0]["text"] == "4"
        assert not any(map(has_reply, slow))
    # Work that had run to its end would be logged as a 400, or would have fetched the last image.
    shared.wait_for_log(rf"(?s)(POST {CHAT} abandoned.*?){{{N_SLOW}}}", log_start, timeout=60)
    assert "/finished" not in host.events
    if kind is slow_fetches:
        host.wait_for("dropped", N_SLOW)


def test_the_shutdown_deadline_stops_preparation(glim, host):
    with glim.serve(FLASH, *FLAGS, "--shutdown-timeout", 0) as server, ExitStack() as stack:
        slow = start(stack, server, host, huge_images)
        assert server.stop(signal.SIGTERM) == 0, server.log
        for status, body in map(read_status, slow):
            assert status == 503 and "shutting down" in body
    assert "/finished" not in host.events


def test_neither_the_http_thread_nor_the_engines_frees_what_a_request_has_become(glim, tmp_path):
    if glim.is_sanitized or glim.device != "cpu":
        pytest.skip("it needs glibc's allocator, and no other library's work on those threads")
    counters = tmp_path / "freed"
    counters.write_bytes(bytes(16))
    library = Path(glim.command[-1]).parent / "tests/server/libcount_frees.so"
    counted = Glim(
        ["env", f"LD_PRELOAD={library}", f"GLIM_FREED_BYTES_FILE={counters}", *glim.command], "cpu"
    )
    images = user([image_part(encoded(Image.new("1", (224, 224))))] * 60)
    tools = [{"function": {"name": "f", "parameters": {"unknown": [{}] * 8000}}}]
    # Each of these holds 5 MB or more.
    abandoned = [
        encode({"messages": images, "stream": True}, route=CHAT),
        encode({"messages": user("Hi"), "tools": tools, "stream": True}, route=CHAT),
        encode(ENDLESS | {"n": 100, "stream": True}),
    ]
    with counted.serve(FLASH, *FLAGS, "--max-num-seqs", 1) as server:

        def freed_bytes():
            return struct.unpack("2Q", counters.read_bytes())

        with send(server, encode(ENDLESS)):
            wait_for_state(server, lambda state: state["running"] == 1)
            # Nothing polls from here on, since each request frees a little on the HTTP thread.
            before = freed_bytes()
            for request in abandoned:
                start = len(server.log)
                with send(server, request) as queued:
                    assert queued.recv(12) == b"HTTP/1.1 200"
                server.wait_for_log("abandoned", start)
        scored = server.http.post(ROUTE, json={"prompt": [5] * 300, "n": 12, "prompt_logprobs": 20})
        assert len(scored.content) > 4 << 20
        assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"
        for earlier, later in zip(before, freed_bytes(), strict=True):
            assert later > 0 and later - earlier < 2 << 20


def test_only_the_last_event_of_a_response_repeats_huge_settings(shared):
    def metadata_in_events(metadata):
        events = shared.named_events("/v1/responses", input="Hi", metadata=metadata, max_output_tokens=1)
        return [event["response"].get("metadata") for event in events if "response" in event]

    small, huge = {"k": "x"}, {"k": "x" * (1 << 20)}
    assert metadata_in_events(small) == [small] * 3
    assert metadata_in_events(huge) == [None, None, huge]


def test_the_queue_limit_counts_requests_that_are_being_prepared(glim, host):
    with glim.serve(FLASH, *FLAGS, "--max-num-queued-seqs", N_SLOW) as server, ExitStack() as stack:
        held = start(stack, server, host, slow_fetches)
        reply = server.http.post(ROUTE, json=SUM)
        assert reply.status_code == 429 and "--max-num-queued-seqs" in reply.text
        host.release()
        assert [status for status, _ in map(read_status, held)] == [200] * N_SLOW
        assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"


def test_the_queue_limit_counts_the_choices_of_requests_whose_grammars_are_compiling(glim):
    schemas = [slow_schema(number) for number in range(8)]
    requests = [encode(SUM | {"n": 4096, "structured_outputs": {"json": schema}}) for schema in schemas]
    with glim.serve(FLASH, *FLAGS, "--max-num-queued-seqs", 100) as server, ExitStack() as stack:
        connections = [stack.enter_context(send(server, request)) for request in requests]
        server.wait_for_log(r"(?s)(429: the queue is full.*?){7}", timeout=60)
        assert server.http.get("/health").json()["waiting"] <= 4096
        assert [read_status(c)[0] for c in connections if has_reply(c)] == [429] * 7
