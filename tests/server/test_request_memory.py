"""--max-request-gb covers all that a request becomes, and not only its body."""

import json
import resource
from contextlib import ExitStack

import pytest
from PIL import Image

from support import TINY
from support.connections import ENDLESS, ROUTE, SUM, encode, is_idle, read_status, send, wait_for_state
from support.growing_requests import GROWING_REQUESTS, send_growing_request
from support.image_host import ALLOW_HOST, ImageHost
from support.images import encoded, image_part
from support.schemas import slow_schema
from support.tools import user

FLASH, CHAT = TINY / "tiny-flash", "/v1/chat/completions"
LIMIT_MIB = 16


def small_images(count):
    """Each takes 0.15 MB once it has been decoded."""
    return [image_part(encoded(Image.new("1", (224, 224))))] * count


@pytest.fixture(scope="module")
def limited(glim):
    flags = [
        "--max-model-len",
        "256K",
        "--max-num-seqs",
        40,
        "--max-request-gb",
        LIMIT_MIB / 1024,
        *ALLOW_HOST,
    ]
    with glim.serve(FLASH, *flags) as running:
        yield running


def assert_refused(server, route, request, status):
    reply = server.http.post(route, json=request)
    assert (reply.status_code, "--max-request-gb" in reply.text) == (status, True), reply.text[:300]


def assert_serves(server):
    assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"


def test_thousands_of_images_stay_within_the_limit(glim):
    """It has a server of its own, whose peak no earlier request has raised."""
    request = encode({"messages": user(small_images(3000)), "max_tokens": 1}, route=CHAT)
    with glim.serve(
        FLASH, "--max-model-len", "256K", "--max-num-seqs", 2, "--max-request-gb", 64 / 1024
    ) as server:
        before = server.peak_megabytes()
        with send(server, request) as first, send(server, request) as second:
            for status, body in map(read_status, [first, second]):
                assert status in (400, 429) and "--max-request-gb" in body
        assert glim.is_sanitized or server.peak_megabytes() - before < 64


SMALL_BODIES_WITH_LARGE_CONVERSATIONS = [
    (CHAT, {"messages": user(["a"] * 60_000)}),
    (CHAT, {"messages": user([{"type": "file"}] * 10_000)}),
    (CHAT, {"messages": [{"role": "tool", "content": {"k": [{}] * 16_000}}]}),
    (
        CHAT,
        {
            "messages": [
                {
                    "role": "assistant",
                    "tool_calls": [{"function": {"name": "f", "arguments": json.dumps({"k": [{}] * 19})}}]
                    * 3000,
                }
            ]
        },
    ),
    ("/v1/responses", {"input": [{"type": "other_call"}] * 10_000}),
    ("/v1/responses/render", {"input": "Hi", "tools": [{"type": "custom", "name": "f"}] * 4096}),
]


@pytest.mark.parametrize("index", range(len(SMALL_BODIES_WITH_LARGE_CONVERSATIONS)))
def test_a_conversation_that_is_far_larger_than_its_body_stays_within_the_limit(glim, index):
    """Each has a server of its own, whose peak no earlier request has raised."""
    if glim.is_sanitized:
        pytest.skip("sanitizers have allocators of their own")
    flags = ["--max-num-seqs", 1, "--max-model-len", 256, "--max-request-gb", LIMIT_MIB / 1024]
    with glim.serve(TINY / "tiny-dsa", *flags) as server:
        assert_serves(server)
        before = server.peak_megabytes()
        assert_refused(server, *SMALL_BODIES_WITH_LARGE_CONVERSATIONS[index], 400)
        assert server.peak_megabytes() - before < LIMIT_MIB


def test_prompt_logprobs_times_n_cannot_exhaust_a_default_server(glim):
    with glim.serve(FLASH, "--max-model-len", 4096, "--max-num-seqs", 4) as server:
        if not glim.is_sanitized:
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))
        request = {"prompt": [5] * 2000, "n": 4096, "prompt_logprobs": 20, "max_tokens": 1}
        assert_refused(server, ROUTE, request, 400)
        assert_serves(server)


TOO_LARGE = {
    "a JSON tree": (ROUTE, SUM | {"unknown": [{}] * 30_000}),
    "the pixels of one image": (
        CHAT,
        {"messages": user([image_part(encoded(Image.new("1", (3000, 3000))))])},
    ),
    "echoed log-probabilities": (
        ROUTE,
        {"prompt": [5] * 2000, "n": 8, "echo": True, "logprobs": 20, "stream": True},
    ),
    "stop strings times n": (ROUTE, SUM | {"n": 200, "stop": [str(i) * 500 for i in range(10, 74)]}),
    "sequences": (ROUTE, SUM | {"n": 4096}),
    "the compilation of a grammar": (
        ROUTE,
        SUM | {"structured_outputs": {"json": slow_schema()}},
    ),
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_request_that_could_never_fit_gets_a_400(limited, kind):
    route, request = TOO_LARGE[kind]
    assert_refused(limited, route, request | {"max_tokens": 1}, 400)
    assert_serves(limited)


def test_a_large_request_gets_a_429_while_another_holds_the_memory_and_a_small_one_is_served(limited):
    large = {"messages": user(small_images(60))}
    with ImageHost() as host:
        holding = {"messages": user([*small_images(90), host.part("/held")])}
        with send(limited, encode(holding, route="/tokenize")):
            host.wait_for("/held", 1)
            assert_refused(limited, "/tokenize", large, 429)
            assert_serves(limited)
            log_start = len(limited.log)
        limited.wait_for_log("/tokenize abandoned", log_start)
    assert limited.post("/tokenize", **large)["count"] > 60 * 64


@pytest.mark.heavy
def test_output_that_outgrows_the_limit_ends_the_largest_request_and_no_other(limited):
    with ExitStack() as stack:
        modest = stack.enter_context(send(limited, encode(ENDLESS)))
        wait_for_state(limited, lambda state: state["running"] == 1)
        status, body = read_status(
            stack.enter_context(send(limited, encode(ENDLESS | {"n": 32, "logprobs": 20})))
        )
        assert status in (400, 429) and "--max-request-gb" in body
        wait_for_state(limited, lambda state: state["running"] == 1)
        modest.close()
    wait_for_state(limited, is_idle)


@pytest.mark.heavy
def test_a_stream_frees_what_it_has_sent(limited):
    """Together, its tokens take more than the limit."""
    chunks = limited.stream(ROUTE, **ENDLESS | {"n": 32, "logprobs": 20, "max_tokens": 150})
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 32 * 150


def test_large_events_which_the_thread_pool_writes_join_up_to_the_whole_reply(limited):
    request = ENDLESS | {
        "prompt": [5, 6, 7] * 100,
        "n": 3,
        "echo": True,
        "logprobs": 20,
        "max_tokens": 20,
        "temperature": 0,
    }
    whole = limited.post(ROUTE, **request)["choices"]
    parts = [chunk["choices"][0] for chunk in limited.stream(ROUTE, **request)]
    assert max(len(json.dumps(part)) for part in parts) > 100_000
    for choice in whole:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert [token for part in own for token in part["logprobs"]["tokens"]] == choice["logprobs"]["tokens"]
        assert own[-1]["finish_reason"] == "length"


@pytest.mark.parametrize("kind", GROWING_REQUESTS)
def test_ten_times_the_input_takes_about_ten_times_the_memory(glim, kind):
    """Each kind has a server of its own, whose peak no earlier request has raised."""
    if glim.is_sanitized:
        pytest.skip("sanitizers have allocators of their own")
    with glim.serve(TINY / "tiny-dsa", "--max-num-seqs", 1, "--max-model-len", 256) as server:
        at_rest = server.peak_megabytes()
        peaks = []
        for scale in (1, 10):
            send_growing_request(server, kind, scale)
            peaks.append(server.peak_megabytes() - at_rest)
    assert peaks[1] / peaks[0] < 30
