"""In float32 the CPU reproduces transformers at sizes that share nothing with the tiny models'."""

import json

import pytest

from support.other_dimensions import CASES, N_SCORED, OUTPUTS
from support.random_model import random_prompt, write_random_model

EXPECTED = json.loads(OUTPUTS.read_text())
TOLERANCE = 0.001


def mean_difference(a, b):
    return sum(abs(x - y) for x, y in zip(a, b, strict=True)) / len(a)


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(glim, tmp_path, name):
    """The long cases guard against two faults that show only beyond top-k tokens: a shared layer that does
    not reuse the selection before it, and an indexer that pairs its rotary channels against the config."""
    case, expected = CASES[name], EXPECTED[name]
    write_random_model(tmp_path, case.config)
    flags = ["--device", "cpu", "--dtype", "float32", "--max-num-batched-tokens", 61, "--max-model-len", 4096]
    with glim.serve(tmp_path, "--skip-tokenizer-init", *flags) as server:
        choice = server.post(
            "/v1/completions", prompt=random_prompt(case.config, case.n_prompt), max_tokens=case.n_generated,
            temperature=0, ignore_eos=True, echo=True, logprobs=0, return_token_ids=True,
        )["choices"][0]  # fmt: skip
    logprobs = choice["logprobs"]["token_logprobs"][case.n_prompt - N_SCORED :]
    assert mean_difference(logprobs[:N_SCORED], expected["logprobs"][:N_SCORED]) < TOLERANCE
    assert choice["token_ids"] == expected["output_ids"]
    assert mean_difference(logprobs[N_SCORED:], expected["logprobs"][N_SCORED:]) < TOLERANCE


def test_the_two_pairings_of_the_indexer_can_be_told_apart():
    halves, neighbours = (
        EXPECTED[f"indexer-rotating-{x}"]["logprobs"][:N_SCORED] for x in ("halves", "neighbours")
    )
    assert mean_difference(halves, neighbours) > 50 * TOLERANCE
