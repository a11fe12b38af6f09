"""What agents rely on: a turn computes little more than what is new in it, and answers as a cold run does."""

import itertools
import json
from os.path import commonprefix

import pytest

from support import TINY
from support.expected import MODELS

PAGE = 64
DETAILS = "--enable-prompt-tokens-details"
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
QUESTIONS = [
    "What is the weather in Beijing?",
    "Count to 60",
    "What is 59+63?",
    "What is the weather in Nairobi?",
]
SALTS = (f"cold {i}" for i in itertools.count())


@pytest.fixture(scope="module", params=MODELS)
def served(glim, request):
    exact = ["--dtype", "float32"] if glim.device == "cpu" else []
    with glim.serve(
        TINY / request.param, DETAILS, *exact, "--max-model-len", 2048, "--max-num-seqs", 8
    ) as running:
        yield running


def chat(server, messages, **fields):
    options = {"temperature": 0, "max_tokens": 90, "return_token_ids": True, "logprobs": True}
    return server.post("/v1/chat/completions", messages=messages, **(options | fields))


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_matches_cold(glim, server, reply, messages, **fields):
    cold = chat(server, messages, **fields, cache_salt=next(SALTS))
    assert cached_tokens(cold) == 0
    ours, theirs = (
        [(x["token"], x["logprob"]) for x in r["choices"][0]["logprobs"]["content"]] for r in (reply, cold)
    )
    for (token, logprob), (cold_token, cold_logprob) in zip(ours, theirs, strict=glim.device == "cpu"):
        # A GPU rounds differently in steps of different sizes, which may tip a close choice.
        if glim.device != "cpu" and cold_logprob < -0.1:
            break
        assert (token, logprob) == (
            cold_token,
            pytest.approx(cold_logprob, abs=1e-3 if glim.device == "cpu" else 0.6),
        )


@pytest.mark.parametrize("keeps_reasoning", ["always", "within a tool loop", "never"])
@pytest.mark.heavy
def test_a_turn_recomputes_at_most_a_page_of_what_came_before(glim, served, keeps_reasoning):
    tools = [{"type": "function", "function": WEATHER}]
    questions = itertools.cycle(QUESTIONS)
    messages, earlier, n_tool_turns = [], [[]], 0
    for turn in range(20):
        if calls := messages and messages[-1].get("tool_calls"):
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": "foggy"} for call in calls]
            n_tool_turns += 1
        else:
            if keeps_reasoning == "within a tool loop":
                messages = [message | {"reasoning_content": None} for message in messages]
            messages.append({"role": "user", "content": next(questions)})

        reply = chat(served, messages, tools=tools, cache_salt=keeps_reasoning)
        prompt, choice = reply["prompt_token_ids"], reply["choices"][0]
        n_common = max(len(commonprefix([prompt, tokens])) for tokens in earlier)
        assert n_common - PAGE <= cached_tokens(reply) <= n_common, json.dumps(messages)
        if turn % 6 == 1:
            assert_matches_cold(glim, served, reply, messages, tools=tools)

        earlier.append(prompt + choice["token_ids"])
        answer = {
            key: choice["message"].get(key) for key in ("role", "content", "tool_calls", "reasoning_content")
        }
        messages.append(answer | ({"reasoning_content": None} if keeps_reasoning == "never" else {}))
    assert n_tool_turns > 0
    assert n_common > 6 * PAGE


def test_a_shared_system_prompt_is_reused_from_the_second_conversation(glim, served):
    system = {"role": "system", "content": "It was a snowy day in the river. " * 40}
    prompts = []
    for animal in ["lion", "swan", "hare", "goat"]:
        question = f"The brave {animal} counted 20 boats. " * 20 + "What is the capital of France?"
        messages = [system, {"role": "user", "content": question}]
        reply = chat(served, messages, max_tokens=8)
        prompts.append(reply["prompt_token_ids"])
        if len(prompts) >= 2:
            assert cached_tokens(reply) == len(commonprefix(prompts)) // PAGE * PAGE >= 4 * PAGE
            assert_matches_cold(glim, served, reply, messages, max_tokens=8)


def test_eight_samples_cost_one_prefill_and_equal_eight_requests(glim, served):
    request = {"prompt": [(11 * i) % 900 for i in range(150)], "max_tokens": 6, "temperature": 2}
    before = served.metric("prefill_tokens_total")
    reply = served.post("/v1/completions", **request, n=8, seed=40)
    assert served.metric("prefill_tokens_total") - before == 150 + 7
    assert cached_tokens(reply) == 0
    alone = [served.post("/v1/completions", **request, seed=40 + i)["choices"][0]["text"] for i in range(8)]
    assert len(set(alone)) > 1
    assert [choice["text"] for choice in reply["choices"]] == alone or glim.device != "cpu"


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("host_bytes", [0, 1 << 28])
def test_an_evicted_prefix_comes_back_only_from_a_host_tier(glim, model, host_bytes):
    tier = {
        "kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": host_bytes},
    }
    flags = (
        ["--kv-transfer-config", json.dumps(tier | {"kv_role": "kv_both"})]
        if host_bytes
        else ["--kv-offloading-size", 0]
    )
    with glim.serve(TINY / model, DETAILS, *flags, "--num-gpu-blocks-override", 4) as server:
        first, _, again = (
            server.post("/v1/completions", prompt=[token] * 200, max_tokens=4, temperature=0)
            for token in (7, 8, 7)
        )
    assert cached_tokens(again) == (192 if host_bytes else 0)
    assert again["choices"] == first["choices"] or glim.device != "cpu"


def test_prefix_caching_can_be_turned_off(glim):
    with glim.serve(
        TINY / "tiny-dsa", DETAILS, "--no-enable-prefix-caching", "--max-model-len", 256
    ) as server:
        replies = [server.post("/v1/completions", prompt=[7] * 200, max_tokens=1) for _ in range(2)]
    assert cached_tokens(replies[1]) == 0
