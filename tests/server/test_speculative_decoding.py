"""Speculative decoding over HTTP: the same answers as without it, under grammars too, and vLLM's metrics of acceptance."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import TINY
from support.expected import MODELS, all_cases, text_cases
from support.layouts import deployed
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
    """Reasoning tokens that are accepted in the same step as the answer's start must not reach the grammar."""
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


# ---- Prompt lookup ----

LOOKUP = {"prompt_lookup_min": 2, "prompt_lookup_max": 4, "prompt_lookup_tokens": 15}
SOURCES = {
    "ngram": drafting(15, method="ngram", adaptive=False, **LOOKUP),
    "both": drafting(2, adaptive=False, **LOOKUP),
    "adaptive": drafting(3, **LOOKUP),
}


def by_source(server, name):
    found = re.findall(
        rf'^vllm:spec_decode_{name}_by_source_total{{.*source="(\w+)"}} (\d+)$',
        server.http.get("/metrics").text,
        re.M,
    )
    return {source: int(value) for source, value in found}


def on_all_cases(*values):
    return pytest.param(*values, None, marks=pytest.mark.extended)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "sources", "layout", "names"),
    [
        ("tiny-flash", "ngram", "tp2", ["chat-sum", "tool-parallel", "needle-8"]),
        on_all_cases("tiny-flash", "ngram", "tp2"),
        on_all_cases("tiny-dsa", "both", "tp1"),
        on_all_cases("tiny-flash", "ngram", "tp1"),
        on_all_cases("tiny-flash", "both", "tp1"),
        on_all_cases("tiny-flash", "adaptive", "tp1"),
        on_all_cases("tiny-dsa", "ngram", "tp1"),
        on_all_cases("tiny-dsa", "ngram", "dp2-ep"),
        on_all_cases("tiny-flash", "both", "tp2-dp2-ep"),
        on_all_cases("tiny-flash", "ngram", "tp1>tp2"),
        on_all_cases("tiny-flash", "ngram", "pp2"),
        on_all_cases("tiny-dsa", "both", "pp2"),
    ],
)
def test_prompt_lookup_gives_the_reference_answers(glim, model, sources, layout, names):
    if glim.device != "cpu":
        pytest.skip("needs float32")
    cases = [all_cases(model)[name] for name in names or all_cases(model)]
    flags = ["--max-num-seqs", 8, "--num-gpu-blocks-override", 128, "--max-model-len", 4096]
    flags += ["--dtype", "float32", *SOURCES[sources]]
    with deployed(glim, TINY / model, layout, flags) as (front, servers), ThreadPoolExecutor(8) as pool:

        def output_ids(case):
            fields = {"max_tokens": len(case["output_ids"]), "temperature": 0, "return_token_ids": True}
            if "messages" in case["request"]:
                reply = front.post("/v1/chat/completions", **case["request"] | fields)
            else:
                reply = front.post("/v1/completions", prompt=case["prompt_ids"], **fields)
            return reply["choices"][0]["token_ids"]

        assert list(pool.map(output_ids, cases)) == [case["output_ids"] for case in cases]
        drafted, accepted = (by_source(servers[-1], name) for name in ("draft_tokens", "accepted_tokens"))
        assert sum(accepted.values()) == counters(servers[-1])["accepted_tokens"]
    assert 0 < accepted["prompt_lookup"] < drafted["prompt_lookup"]
    assert (accepted["model"] > 0) == (sources != "ngram")


def test_prompt_lookup_changes_no_sample_under_a_grammar_or_a_penalty(glim, server):
    if glim.device != "cpu":
        pytest.skip("rounding may change a draw")
    request = {"messages": user("Tell me a story."), "temperature": 1.3, "seed": 3, "n": 2}
    grammar = {"structured_outputs": {"regex": r"((red|blue) sky, ){6}"}, "thinking_token_budget": 9}
    with glim.serve(TINY / "tiny-flash", *SMALL, "--dtype", "float32", *SOURCES["ngram"]) as looking:
        for fields in (request | grammar, request | grammar | {"frequency_penalty": 0.7}):
            accepted = counters(looking)["accepted_tokens"]
            assert answer(looking, **fields) == answer(server, **fields)
            assert counters(looking)["accepted_tokens"] > accepted


def test_a_shortest_match_above_the_longest_stops_start_up(glim):
    flags = drafting(3, method="ngram", prompt_lookup_min=6, prompt_lookup_max=4)
    result = glim.run("serve", TINY / "tiny-flash", "--port", 0, *flags, timeout=60)
    assert result.returncode == 1
    assert "prompt_lookup_min is 6, which is more than prompt_lookup_max, 4" in result.stderr
