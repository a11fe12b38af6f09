"""A bad request gets an error that names its fault, and disturbs no other."""

import json
import random
import re
from contextlib import contextmanager

import pytest

from support.expected import text_cases
from support.tools import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, text_parts, user

CASES = text_cases("tiny-flash")
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, COUNT, RESPONSES = "/v1/messages", "/v1/messages/count_tokens", "/v1/responses"
VALID = {
    TEXT: {"prompt": "2+2=", "max_tokens": 2},
    CHAT: {"messages": user("Hi"), "max_tokens": 2, "tools": CHAT_TOOLS},
    MESSAGES: {"messages": user("Hi"), "max_tokens": 2, "tools": ANTHROPIC_TOOLS},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2, "tools": RESPONSES_TOOLS},
    COUNT: {"messages": user("Hi")},
    "/tokenize": {"messages": user("Hi")},
    "/detokenize": {"tokens": [1]},
}
MAX_DEPTH = 128


# The field, its bad value, and what the message must say besides the field's name.
BAD_IN_ANY_DIALECT = [
    ("model", 5, "string"),
    ("temperature", -1, "-1"),
    ("temperature", "hot", "string"),
    ("top_p", 0, "above 0"),
    ("top_p", 1.5, "1.5"),
    ("top_k", -2, "-2"),
    ("seed", 0.5, "integer"),
    ("stream", "yes", "string"),
    ("min_p", 1.5, "1.5"),
    ("presence_penalty", 2.5, "2.5"),
    ("frequency_penalty", -3, "-3"),
    ("repetition_penalty", 0, "above 0"),
    ("logit_bias", {"x": 5}, "token id"),
    ("logit_bias", {"99999999999999999999": 5}, "token id"),
    ("logit_bias", {"1": 101}, "101"),
    ("min_tokens", -1, "-1"),
    ("min_tokens", 3, ""),
    ("cache_salt", "", "empty"),
    ("cache_salt", "s" * 1025, "1024 bytes"),
    ("logit_bias", dict.fromkeys(range(1025), 1), "1024"),
]
BAD_IN_COMPLETIONS = [
    ("n", 0, "0"),
    ("n", 10**6, "4096"),
    ("max_tokens", 0, "1"),
    ("max_tokens", -1, "-1"),
    ("max_tokens", 2**40, str(2**40)),
    ("stop", [1], "string"),
    ("stop", [""], "bytes"),
    ("stop", ["s" * 1025], "1024 bytes"),
    ("stop", ["s"] * 65, "64"),
    ("stop_token_ids", [1] * 1025, "1024"),
    ("stop_token_ids", [10**6], "position 0"),
    ("stream_options", {"include_usage": 1}, "include_usage"),
    ("prompt_logprobs", 21, "20"),
    ("prompt_logprobs", 1, "streamed"),
    ("response_format", "json", "json_object"),
    ("response_format", {"type": "json_schema", "json_schema": {"name": "x"}}, "schema"),
    ("structured_outputs", {}, "regex"),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}, "only one"),
    ("structured_outputs", {"regex": 5}, "string"),
    ("structured_outputs", {"regex": "("}, ""),
    ("structured_outputs", {"json": "{"}, ""),
    ("structured_outputs", {"grammar": "root ::= x"}, "is not defined"),
    ("use_beam_search", True, "not supported"),
]
TEMPLATE_IN_A_REQUEST = [
    ("chat_template", "{{ raise_exception('ran') }}", "not supported"),
    (
        "chat_template_kwargs",
        {"chat_template": "{{ raise_exception('ran') }}"},
        "chat_template cannot be set",
    ),
    ("chat_template_kwargs", {"messages": []}, "messages cannot be set"),
]
BAD_FIELDS = [
    *[(route, *bad) for route in [TEXT, CHAT, MESSAGES, RESPONSES] for bad in BAD_IN_ANY_DIALECT],
    *[(route, *bad) for route in [TEXT, CHAT] for bad in BAD_IN_COMPLETIONS],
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
        "must be in base64",
    ),
    (CHAT, "messages", [{"role": "assistant", "tool_calls": [{"function": {}}]}], "tool_calls[0]: 'name'"),
    (CHAT, "tools", [{"type": "function", "function": {}}], "name"),
    (CHAT, "tool_choice", "always", "required"),
    (CHAT, "tool_choice", {"type": "function", "function": {"name": "g"}}, "not among the tools"),
    (CHAT, "parallel_tool_calls", 1, "boolean"),
    (CHAT, "top_logprobs", 2, "logprobs to be true"),
    (CHAT, "reasoning_effort", "hihg", "high"),
    (CHAT, "thinking_token_budget", -2, "-2"),
    (CHAT, "include_reasoning", "no", "boolean"),
    (CHAT, "modalities", ["text", "audio"], "not supported"),
    (CHAT, "web_search_options", {}, "not supported"),
    (CHAT, "function_call", {"name": "get_time"}, "not supported"),
    (MESSAGES, "mcp_servers", [{"type": "url", "name": "tools"}], "not supported"),
    (MESSAGES, "max_tokens", None, ""),
    (MESSAGES, "max_tokens", 0, "0"),
    (MESSAGES, "messages", [], "empty"),
    (MESSAGES, "messages", [{"role": "tool", "content": "x"}], "role"),
    (MESSAGES, "messages", [{"role": "user"}], "content"),
    (MESSAGES, "messages", user([{"type": "tool_result"}]), "content[0]: 'tool_use_id'"),
    (MESSAGES, "messages", user([{"type": "image", "source": {}}]), "source must be of type"),
    (MESSAGES, "system", 5, "string"),
    (MESSAGES, "stop_sequences", [""], "bytes"),
    (MESSAGES, "tools", [{"name": "f", "input_schema": []}], "input_schema"),
    (MESSAGES, "tool_choice", "auto", "object"),
    (MESSAGES, "tool_choice", {"type": "tool", "name": "g"}, "not among the tools"),
    (MESSAGES, "thinking", {"type": "deep"}, "adaptive"),
    (MESSAGES, "thinking", {"type": "enabled", "budget_tokens": -1}, "budget_tokens"),
    (MESSAGES, "output_config", {"effort": 3}, "effort"),
    (MESSAGES, "output_config", {"format": {"type": "xml"}}, "json_schema"),
    (RESPONSES, "input", None, ""),
    (RESPONSES, "input", 5, "string"),
    (RESPONSES, "input", [{"type": "compaction_trigger"}], "compaction_trigger"),
    (RESPONSES, "input", [{"type": "function_call", "name": "f"}], "input[0]: 'call_id'"),
    (RESPONSES, "max_output_tokens", 0, "0"),
    (RESPONSES, "previous_response_id", "resp_1", "not supported"),
    (RESPONSES, "background", True, "not supported"),
    (
        RESPONSES,
        "tools",
        [{"type": "namespace", "name": "n", "tools": [{"type": "custom"}]}],
        "tools[0]: name",
    ),
    (RESPONSES, "reasoning", {"effort": "some"}, "effort"),
    (RESPONSES, "text", {"format": {"type": "json_schema"}}, "schema"),
    ("/detokenize", "tokens", [-1], "position 0"),
    ("/detokenize", "tokens", None, ""),
]


def error_of(reply, status=400):
    """Checks the shape that the route's dialect gives errors."""
    assert reply.status_code == status, (reply.request.content[-300:], reply.text)
    body = json.loads(reply.content.decode())
    error = body["error"]
    if reply.url.path.startswith(MESSAGES):
        assert (body["type"], sorted(error), error["type"][-6:]) == ("error", ["message", "type"], "_error")
    else:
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


def assert_refused_by_name(server, route, field, value, words):
    error = error_of(server.http.post(route, json={"stream": True} | VALID[route] | {field: value}))
    assert error.get("param", field) == field, error
    assert field in error["message"], error
    assert words in error["message"], error


def test_bad_fields_are_named(server):
    with beside_a_good_request(server):
        for bad in BAD_FIELDS:
            assert_refused_by_name(server, *bad)


def test_a_request_cannot_bring_a_template_or_its_variables(server):
    """A template is a program, so accepting one would let a client run code on the server."""
    for route in [CHAT, MESSAGES, COUNT, RESPONSES, "/tokenize"]:
        for bad in TEMPLATE_IN_A_REQUEST:
            assert_refused_by_name(server, route, *bad)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[1], []]}, "prompt[1]: the prompt is empty"),
        (
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "cannot be combined",
        ),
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
        b'{"n":NaN}',
    ],
)
def test_bodies_that_are_not_json_objects(server, body):
    for route in VALID:
        assert "body" in error_of(server.http.post(route, content=body))["message"]


def test_a_body_from_a_file_saved_on_windows_is_read(server):
    body = json.dumps({"prompt": "2+2=", "temperature": 0}, indent=1).replace("\n", "\r\n")
    assert server.http.post(TEXT, content=body.encode("utf-8-sig")).json()["choices"][0]["text"] == "4"


def test_nesting_is_limited_even_in_a_field_that_is_ignored(server):
    """Without a limit, deeply nested input would overflow the parser's stack."""

    def post(depth):
        nest = "[" * (depth - 1) + "]" * (depth - 1)
        return server.http.post(TEXT, content=f'{{"prompt":"2+2=","max_tokens":1,"unknown":{nest}}}')

    for depth in [MAX_DEPTH + 1, 1_000_000]:
        assert str(MAX_DEPTH) in error_of(post(depth))["message"]
        assert post(MAX_DEPTH).status_code == 200


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_tools_are_limited(server, route):
    def refusal(count):
        return error_of(
            server.http.post(route, json=VALID[route] | {"tools": VALID[route]["tools"][:1] * count})
        )

    assert "at most 4096 tools" in refusal(4097)["message"]
    assert re.search("context length|too long", refusal(4096)["message"])


def test_size_is_limited(server):
    assert server.http.post(TEXT, json=VALID[TEXT] | {"unknown": "x" * (32 << 20)}).status_code == 413
    assert server.http.post(TEXT, json=VALID[TEXT] | {"unknown": "x" * (1 << 20)}).status_code == 200
    assert [
        server.http.get("/health", headers={"x": "x" * (size << 10)}).status_code for size in (65, 63)
    ] == [400, 200]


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
    use = {"type": "tool_use", "id": "a", "name": "add", "input": {"a": 1}}
    said = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, use]}
    heard = user([{"type": "tool_result", "tool_use_id": "a", "content": text_parts("2")}])
    messages = {"system": text_parts("Hi"), "messages": [said, *heard], "tool_choice": {"type": "auto"}}
    items = [
        {"type": "reasoning", "content": text_parts("Hm.")},
        {"type": "function_call", "call_id": "a", "namespace": "n", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "2"},
    ]
    namespace = {"type": "namespace", "name": "n", "tools": RESPONSES_TOOLS[3:]}
    seeds += [
        (
            MESSAGES,
            messages | {"max_tokens": 1, "tools": ANTHROPIC_TOOLS[3:], "thinking": {"type": "adaptive"}},
        ),
        (RESPONSES, {"input": items, "tools": [namespace], "max_output_tokens": 1, "tool_choice": "auto"}),
    ]
    rng, statuses = random.Random(0), []
    with beside_a_good_request(server):
        for route, request in seeds * 50:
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
