"""MTP over HTTP: the same answers as without it, under grammars too, and vLLM's metrics of acceptance."""

import json
import re

import pytest

from support import TINY
from support.expected import MODELS, text_cases
from support.tools import CHAT_TOOLS, user

SMALL = ["--max-model-len", 1024, "--max-num-seqs", 8]


def drafting(length, **more):
    return ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": length} | more)]


@pytest.fixture(scope="module")
def drafter(glim):
    exact = ["--dtype", "float32"] if glim.device == "cpu" else []
    with glim.serve(TINY / "tiny-flash", *SMALL, *exact, *drafting(5, adaptive=False)) as running:
        yield running


def counters(server):
    found = re.findall(
        r'^vllm:spec_decode_num_(\w+)_total\{.*?(?:position="(\d)")?\} (\d+)$',
        server.http.get("/metrics").text,
        re.M,
    )
    return {name + position: int(value) for name, position, value in found}


def answer(server, **fields):
    choices = server.post("/v1/chat/completions", return_token_ids=True, max_tokens=300, **fields)["choices"]
    return [(choice["token_ids"], choice["finish_reason"]) for choice in choices]


def test_the_metrics_count_rounds_drafts_and_acceptances(drafter, server):
    before = counters(drafter)
    [(ids, _)] = answer(drafter, messages=user("Count to 99"), temperature=0)
    new = {name: value - before[name] for name, value in counters(drafter).items()}
    by_place = [new[f"accepted_tokens_per_pos{i}"] for i in range(5)]
    assert by_place == sorted(by_place, reverse=True)
    assert sum(by_place) == new["accepted_tokens"] <= new["draft_tokens"] <= 5 * new["drafts"]
    assert by_place[0] >= 0.9 * new["drafts"]
    assert new["drafts"] < len(ids) / 3
    assert counters(server) == {}


@pytest.mark.parametrize("budget", [None, *range(6)])
def test_a_grammar_starts_at_its_own_token_wherever_in_a_round(drafter, server, budget):
    """The fault: the grammar is fed the reasoning that was accepted along with the answer's start."""
    request = {
        "messages": user("What is the capital of France?"),
        "temperature": 0,
        "structured_outputs": {"regex": r"The capital of [A-Z][a-z]{2,8} is [A-Z][a-z]{2,8}\."},
        "thinking_token_budget": budget,
    }
    accepted = counters(drafter)["accepted_tokens"]
    assert answer(drafter, **request) == answer(server, **request)
    assert counters(drafter)["accepted_tokens"] > accepted


def test_a_grammar_is_rewound_after_rejected_drafts(drafter, server, glim):
    request = {"messages": user("Tell me a story."), "temperature": 1.3, "seed": 3, "n": 6}
    schema = {"regex": r"[A-Z][a-z ]{20,60}\.( [0-9]{2}){3}"}
    reply = drafter.post(
        "/v1/chat/completions", **request, structured_outputs=schema, thinking_token_budget=9
    )
    for choice in reply["choices"]:
        assert re.fullmatch(schema["regex"], choice["message"]["content"])
    if glim.device == "cpu":  # elsewhere rounding may change a draw
        for constraint in ({"structured_outputs": schema}, {"tools": CHAT_TOOLS, "tool_choice": "required"}):
            fields = request | constraint | {"thinking_token_budget": 9}
            assert answer(drafter, **fields) == answer(server, **fields)


@pytest.mark.parametrize("model", MODELS)
def test_an_adaptive_length_changes_no_answer(glim, model):
    case = text_cases(model)["count"]
    with glim.serve(TINY / model, *SMALL, *drafting(7)) as server:
        assert answer(server, **case["request"], temperature=0) == [(case["output_ids"], "stop")]
        assert counters(server)["accepted_tokens"] > 0
