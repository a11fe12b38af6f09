"""A bad request gets an error that names its fault, and disturbs no other."""

import json
import random
from contextlib import contextmanager

import pytest

from support.expected import text_cases

CASES = text_cases("tiny-flash")
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {
    TEXT: {"prompt": "2+2=", "max_tokens": 2},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
}
MAX_DEPTH = 128


def user(content):
    return [{"role": "user", "content": content}]


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


# The field, its bad value, and what the message must say besides the field's name.
BAD_ANYWHERE = [
    ("model", 5, "string"),
    ("temperature", -1, "-1"),
    ("temperature", "hot", "string"),
    ("top_p", 0, "above 0"),
    ("top_p", 1.5, "1.5"),
    ("top_k", -2, "-2"),
    ("n", 0, "0"),
    ("n", 10**6, "4096"),
    ("seed", 0.5, "integer"),
    ("max_tokens", 0, "at least 1"),
    ("max_tokens", -1, "-1"),
    ("max_tokens", 2**40, str(2**40)),
    ("stop", [1], "string"),
    ("stop_token_ids", [10**6], "position 0"),
    ("stream", "yes", "string"),
    ("stream_options", {"include_usage": 1}, "include_usage"),
]
BAD_FIELDS = [
    *[(route, *bad) for route in VALID for bad in BAD_ANYWHERE],
    (TEXT, "prompt", None, ""),
    (TEXT, "prompt", 7, "integer"),
    (TEXT, "prompt", [1, -1], "position 1"),
    (TEXT, "prompt", [1, None], "position 1"),
    (TEXT, "prompt", [[1], [2**32 + 1]], "prompt[1]"),
    (TEXT, "prompt", ["a", {}], "prompt[1]"),
    (TEXT, "logprobs", 21, "20"),
    (TEXT, "suffix", "x", "not supported"),
    (CHAT, "messages", [], "empty"),
    (CHAT, "messages", "Hi", "array"),
    (CHAT, "messages", [None], "messages[0]"),
    (CHAT, "messages", [{"role": "robot", "content": ""}], "role"),
    (CHAT, "messages", user(5), "content"),
    (CHAT, "messages", user([{"type": "text"}]), "content[0]"),
    (
        CHAT,
        "messages",
        user([{"type": "image_url", "image_url": {"url": "data:,"}}]),
        "images are not supported",
    ),
    (CHAT, "messages", calling("{"), "tool_calls[0]: arguments"),
    (CHAT, "messages", calling("[]"), "tool_calls[0]: arguments"),
    (CHAT, "tools", [{"type": "function", "function": {}}], "name"),
    (CHAT, "tool_choice", "required", "no tools"),
    (CHAT, "top_logprobs", 2, "logprobs to be true"),
    (CHAT, "chat_template", "{{ 1 }}", "not supported"),
    (CHAT, "chat_template_kwargs", {"chat_template": "{{ 1 }}"}, "chat_template cannot be set"),
    (CHAT, "chat_template_kwargs", {"messages": []}, "messages cannot be set"),
]


def error_of(reply, status=400):
    assert reply.status_code == status, reply.text
    error = json.loads(reply.content.decode())["error"]
    assert (sorted(error), error["code"]) == (["code", "message", "param", "type"], status)
    return error


@contextmanager
def beside_a_good_request(server):
    case = CASES["count"]
    request = {"prompt": case["prompt_ids"], "temperature": 0, "max_tokens": 200, "stream": True}
    with server.http.stream("POST", TEXT, json=request) as reply:
        yield
        events = [line.removeprefix("data: ") for line in reply.iter_lines() if line]
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events[:-1]) == case["output_text"]


def test_bad_fields_are_named(server):
    with beside_a_good_request(server):
        for route, field, value, words in BAD_FIELDS:
            error = error_of(server.http.post(route, json={"stream": True} | VALID[route] | {field: value}))
            assert error["param"] == field, error
            assert field in error["message"], error
            assert words in error["message"], error


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[1], []]}, "prompt[1]: the prompt is empty"),
        ({"stop": [""]}, "stop string"),
        ({"prompt": [1] * 32767}, "This model's maximum context length is 32768 tokens"),
        ({"prompt": ["a", "b"], "n": 4096}, "limit of 4096"),
        ({"prompt": [1] * 30000, "n": 4096}, "limit of 8388608"),
    ],
)
def test_requests_that_cannot_run(server, fields, words):
    assert words in error_of(server.http.post(TEXT, json=VALID[TEXT] | fields))["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt":"a"} x',
        b'{"prompt":"\xff"}',
        b'{"prompt":"\\ud800"}',
        b'{"n":NaN}',
    ],
)
def test_bodies_that_are_not_json_objects(server, body):
    for route in VALID:
        assert "body" in error_of(server.http.post(route, content=body))["message"]


def test_nesting_is_limited_even_in_a_field_that_is_ignored(server):
    """The fault: a parser recurses as deep as its input says, and overflows its stack."""

    def post(depth):
        nest = "[" * (depth - 1) + "]" * (depth - 1)
        return server.http.post(TEXT, content=f'{{"prompt":"2+2=","max_tokens":1,"unknown":{nest}}}')

    for depth in [MAX_DEPTH + 1, 1_000_000]:
        assert str(MAX_DEPTH) in error_of(post(depth))["message"]
        assert post(MAX_DEPTH).status_code == 200


def test_size_is_limited(server):
    assert server.http.post(TEXT, json=VALID[TEXT] | {"unknown": "x" * (32 << 20)}).status_code == 413
    assert server.http.post(TEXT, json=VALID[TEXT] | {"unknown": "x" * (1 << 20)}).status_code == 200


def test_wrong_routes_and_methods(server):
    assert "/v2/none" in error_of(server.http.get("/v2/none"), 404)["message"]
    for method, route, allowed in [
        ("GET", TEXT, "POST"),
        ("OPTIONS", CHAT, "POST"),
        ("POST", "/health", "GET, HEAD"),
    ]:
        reply = server.http.request(method, route)
        error_of(reply, 405)
        assert reply.headers["allow"] == allowed
    assert server.http.head("/health").status_code == server.http.get("/health?probe=1").status_code == 200


def test_a_request_cannot_forge_a_line_of_the_log(server):
    start = len(server.log)
    error_of(server.http.post(TEXT, json=VALID[TEXT] | {"model": "x\nglim: forged"}), 404)
    assert "POST" in server.wait_for_log(r".*forged", start)[0]


ODD_VALUES = [None, True, -1, 0, 3, 0.5, 1e308, 2**63, "", "\x00", "茶", [], [[]], [None], {}, {"type": 1}]


def with_one_value_replaced(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = with_one_value_replaced(value[key], rng)
    return copy


def with_bytes_replaced(body, rng):
    at = rng.randrange(len(body))
    return body[:at] + rng.randbytes(rng.randrange(3)) + body[at + rng.randrange(1, 4) :]


def test_mutated_requests_are_answered_or_refused(server):
    common = {"stop": ["x"], "top_k": 5, "top_p": 0.9, "seed": 1, "n": 1, "stream": False, "max_tokens": 1}
    chat = CASES["tool-result"]["request"] | {"max_completion_tokens": 1, "logprobs": True, "top_logprobs": 1}
    chat |= {
        "tools": [{"function": {"name": "f", "parameters": {}}}],
        "chat_template_kwargs": {"clear_thinking": True},
    }
    seeds = [(TEXT, common | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 2}), (CHAT, common | chat)]
    rng, statuses = random.Random(0), []
    with beside_a_good_request(server):
        for route, request in seeds * 75:
            for body in [
                json.dumps(with_one_value_replaced(request, rng)).encode(),
                with_bytes_replaced(json.dumps(request).encode(), rng),
            ]:
                reply = server.http.post(route, content=body)
                statuses.append(reply.status_code)
                if reply.status_code != 200:
                    error_of(reply)
    assert statuses.count(200) > 20
    assert statuses.count(400) > 150
