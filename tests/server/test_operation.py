"""What an operator sets and watches: keys, templates, parsers, the log and the metrics."""

import json
import re

import pytest

from support import TINY
from support.expected import text_cases
from support.tools import CHAT_TOOLS, text_parts, user

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", 1024, "--max-num-seqs", 2]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
NAME = 'odd "name\\\n'
KEY = {"Authorization": "Bearer first-key"}


@pytest.fixture(scope="module")
def guarded(glim):
    flags = ["--api-key", "first-key", "second-key", "--served-model-name", NAME]
    flags += ["--enable-tokenizer-info-endpoint", "--enable-prompt-tokens-details"]
    flags += ["--default-chat-template-kwargs", '{"reasoning_effort": "high"}']
    with glim.serve(FLASH, *SMALL, *flags, "--chat-template-content-format", "string") as running:
        running.http.headers.update(KEY)
        yield running


def status_with(server, method, route, headers):
    request = server.http.build_request(method, route)
    del request.headers["Authorization"]
    request.headers.update(headers)
    return server.http.send(request)


def test_only_a_whole_key_opens_the_server(guarded):
    for headers in [
        KEY,
        {"authorization": "bearer second-key"},
        {"x-api-key": "second-key", "Authorization": "x"},
    ]:
        assert status_with(guarded, "GET", "/v1/models", headers).status_code == 200
    for wrong in ["", "first-ke", "first-keyf", "first-keyfirst-key", "First-key"]:
        for headers in [{"Authorization": f"Bearer {wrong}".strip()}, {"x-api-key": wrong}]:
            assert status_with(guarded, "GET", "/v1/models", headers).status_code == 401
    assert "first-key" not in guarded.log


def test_every_route_but_the_probes_needs_the_key(guarded):
    for route in [TEXT, CHAT, "/v1/responses", "/tokenize", "/detokenize", "/tokenizer_info"]:
        assert status_with(guarded, "POST", route, {}).json()["error"]["code"] == 401
    for route in ["/v1/messages", "/v1/messages/count_tokens"]:
        reply = status_with(guarded, "POST", route, {})
        assert (reply.status_code, reply.json()["error"]["type"]) == (401, "authentication_error")
    for route in ["/health", "/ping", "/version", "/metrics"]:
        assert status_with(guarded, "GET", route, {}).status_code == 200
    assert (
        status_with(guarded, "POST", "/ping", {}).json().keys() == guarded.http.get("/health").json().keys()
    )
    guarded.wait_for_log(r"127\.0\.0\.1 POST /v1/messages 401")


def rendered(server, **request):
    return server.post("/detokenize", tokens=server.post("/tokenize", **request)["tokens"])["prompt"]


def test_the_operators_defaults_reach_the_template(guarded):
    messages = user(text_parts("a", "b"))
    assert "Effort: High<|user|>a\nb<|assistant|>" in rendered(guarded, messages=messages)
    assert "Effort: Low" in rendered(guarded, messages=messages, reasoning_effort="low")


def test_tokenizing(server, guarded):
    case = text_cases("tiny-flash")["tool-result"]
    ids = case["prompt_ids"]
    assert server.post("/tokenize", **case["request"]) == {
        "count": len(ids),
        "max_model_len": 32768,
        "tokens": ids,
    }
    assert rendered(server, prompt="<sop>茶\x00 🍵") == "<sop>茶\x00 🍵"
    assert server.post("/tokenize", prompt="")["tokens"] == []
    assert "".join(server.post("/tokenize", prompt="2+2=", return_token_strs=True)["token_strs"]) == "2+2="
    assert server.http.get("/tokenizer_info").status_code == 404
    info = guarded.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (
        "<|endoftext|>",
        (FLASH / "chat_template.jinja").read_text(),
    )


def test_cached_tokens_are_reported_and_a_salt_keeps_them_apart(guarded):
    def cached(salt):
        reply = guarded.post(TEXT, prompt=list(range(200)), max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ["a", "a", "b"]] == [0, 192, 0]


def test_the_fingerprint_names_the_build_and_the_layout(glim, server):
    version = glim.run("--version").stdout.split()[1]
    assert server.http.get("/version").json() == {"version": version}
    request = {"messages": user("Hi"), "max_tokens": 1}
    for reply in [
        server.post(CHAT, **request),
        *server.stream(CHAT, **request),
        server.post(TEXT, prompt="2+2="),
    ]:
        assert re.fullmatch(rf"glim-{version}-\S+-tp1-pp1-dp1", reply["system_fingerprint"])


def test_the_log_holds_no_prompt_answer_or_secret(guarded):
    start, secret = len(guarded.log), "owl"
    request = {"messages": user(f"Repeat: {secret}"), "cache_salt": secret, "temperature": 0}
    assert secret in guarded.post(CHAT, **request)["choices"][0]["message"]["content"]
    spoiled = [
        {"messages": [{"role": secret, "content": secret}]},
        {
            "messages": user(
                [{"type": "image_url", "image_url": {"url": f"http://{secret}.invalid/{secret}"}}]
            )
        },
        {"structured_outputs": {"regex": f"({secret}"}},
        {"structured_outputs": {"json": {"$ref": f"#/{secret}"}}},
        {"logit_bias": {secret: 1}},
    ]
    for fields in spoiled:
        assert guarded.http.post(CHAT, json=request | fields).status_code == 400
    # A history with a bad image and a broken call is accepted, and the substitutions are logged.
    broken_call = {"role": "assistant", "tool_calls": [{"function": {"name": secret, "arguments": secret}}]}
    guarded.post(CHAT, **request | {"messages": [*spoiled[1]["messages"], broken_call], "max_tokens": 1})
    assert guarded.http.post(CHAT, content=f'{{"messages": {secret}').status_code == 400
    guarded.http.get(f"/v1/models?key={secret}", headers={"Authorization": f"Bearer {secret}"})
    guarded.wait_for_log(f"(?s)(POST {CHAT} .*){{{len(spoiled) + 3}}}", start)
    guarded.wait_for_log("GET /v1/models 401", start)
    assert secret not in guarded.log[start:]


def scrape(server):
    parser = pytest.importorskip("prometheus_client.parser")
    reply = server.http.get("/metrics")
    assert reply.headers["content-type"].startswith("text/plain")
    values = {}
    for family in parser.text_string_to_metric_families(reply.text):
        assert family.type != "unknown", family.name
        for name, labels, value, *_ in family.samples:
            assert (labels.pop("model_name"), labels.pop("engine")) == (NAME, "0")
            values[" ".join([name.removeprefix("vllm:"), *labels.values()])] = value
    return values


def test_metrics_follow_the_requests(guarded):
    before = scrape(guarded)
    guarded.post(TEXT, prompt=[1] * 30, max_tokens=7, ignore_eos=True, n=2)
    after = scrape(guarded)
    grown = {name: value - before[name] for name, value in after.items()}
    expected = {
        "prompt_tokens_total": 60,
        "generation_tokens_total": 14,
        "prefix_cache_queries_total": 60,
        "prefix_cache_hits_total": 29,  # The second sample forks, and computes only the last token.
        "num_preemptions_total": 0,
        "request_success_total length": 2,
        "request_success_total stop": 0,
        "inter_token_latency_seconds_count": 12,
        "request_prompt_tokens_bucket 20.0": 0,
        "request_prompt_tokens_bucket 50.0": 2,
        "request_prompt_tokens_bucket +Inf": 2,
        "request_generation_tokens_sum": 14,
    }
    assert {name: grown[name] for name in expected} == expected
    phases = ["request_queue_time", "request_prefill_time", "request_decode_time"]
    for name in [*phases, "time_to_first_token", "e2e_request_latency", "request_time_per_output_token"]:
        assert (grown[f"{name}_seconds_count"], grown[f"{name}_seconds_sum"] > 0) == (2, True), name
    assert sum(grown[f"{name}_seconds_sum"] for name in phases) < grown["e2e_request_latency_seconds_sum"]
    assert after[f"cache_config_info 64 True {guarded.http.get('/health').json()['pages']}"] == 1

    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "gpu_cache_usage_perc"]
    assert [after[name] for name in gauges] == [0, 0, 0, 0]
    endless = {"prompt": [1], "max_tokens": 1000, "ignore_eos": True, "n": 3, "stream": True}
    with guarded.http.stream("POST", TEXT, json=endless) as reply:
        lines = reply.iter_lines()
        while json.loads(next(filter(None, lines)).removeprefix("data: "))["choices"][0]["index"] == 0:
            pass
        while (busy := scrape(guarded))["num_requests_waiting"] == 0:
            pass
    assert (busy[gauges[0]], busy[gauges[1]], 0 < busy[gauges[2]] == busy[gauges[3]] < 1) == (2, 1, True)


def test_parsers_can_be_turned_off(glim):
    case = text_cases("tiny-flash")["tool-typed"]
    flags = ["--reasoning-parser", "none", "--tool-call-parser", "none", "--disable-uvicorn-access-log"]
    with glim.serve(FLASH, *SMALL, *flags) as server:
        message = server.post(CHAT, **case["request"], temperature=0)["choices"][0]["message"]
        assert message == {"role": "assistant", "content": case["output_text"]}
        forced = server.http.post(CHAT, json=case["request"] | {"tool_choice": "required"})
        assert (forced.status_code, "no parser" in forced.text) == (400, True)
    assert "POST" not in server.log


def test_a_template_of_another_family_gets_strings_and_no_call_parser(glim):
    template = (
        "{# </think> #}[gMASK]<sop><|system|>Reasoning Effort: Max"
        "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|assistant|>"
    )
    with glim.serve(FLASH, *SMALL, "--chat-template", template) as server:
        assert rendered(server, messages=user(text_parts("a", "b"))).endswith("<|user|>a\nb<|assistant|>")
        request = {"messages": user("Hello"), "tools": CHAT_TOOLS, "temperature": 0}
        assert "no parser" in server.http.post(CHAT, json=request | {"tool_choice": "required"}).text
        # The model would start its reasoning itself, which a budget cannot wait for.
        message = server.post(CHAT, **request, thinking_token_budget=50)["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == ("A greeting.", "Hello! How can I help you?")


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--tool-call-parser", "hermes", "glm47"),
        ("--reasoning-parser", "glm", "glm45"),
        ("--chat-template", "no-such-file.jinja", "no-such-file.jinja"),
        ("--api-key", "", "empty"),
    ],
)
def test_bad_settings_stop_start_up(glim, flag, value, words):
    result = glim.run("serve", FLASH, "--port", 0, *SMALL, flag, value, timeout=30)
    assert (result.returncode != 0, flag in result.stderr, words in result.stderr) == (True, True, True), (
        result.stderr
    )
