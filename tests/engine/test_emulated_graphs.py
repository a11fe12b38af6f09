"""Piecewise graphs and steps that are planned ahead, with the GPU's own kernels on the emulator."""

import pytest

from support import TINY
from support.emulated import emulated
from support.expected import text_cases

pytestmark = pytest.mark.extended

SIZES = ["--max-model-len", 256, "--max-num-seqs", 2, "--max-num-batched-tokens", 48]
DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}']
CASES = ("china", "needle-8", "france")
N_TOKENS = 8


def answers(glim, model, *flags):
    """Three prompts share two slots, so steps mix prefill chunks with verifications."""
    prompts = [text_cases(model)[name]["prompt_ids"] for name in CASES]
    flags = [*SIZES, *DRAFTS, "--language-model-only", "--target-step-ms", -1, *flags]
    with emulated(glim).serve(TINY / model, *flags) as server:
        assert ("prefills of up to 48 tokens" in server.log) == ("--enforce-eager" not in flags)
        reply = server.post(
            "/v1/completions",
            prompt=prompts,
            temperature=0,
            max_tokens=N_TOKENS,
            return_token_ids=True,
            logprobs=0,
        )
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]]


@pytest.mark.parametrize("model", ["tiny-flash", "tiny-dsa"])
def test_mixed_steps_in_graphs_give_the_answers_of_transformers(glim, model):
    for name, (ids, logprobs) in zip(CASES, answers(glim, model), strict=True):
        case = text_cases(model)[name]
        assert ids == case["output_ids"][:N_TOKENS]
        assert logprobs == pytest.approx([row[0][1] for row in case["top_logprobs"][:N_TOKENS]], abs=0.15)


def test_deterministic_mode_gives_the_same_bits_with_graphs_and_without(glim):
    replayed = answers(glim, "tiny-flash", "--deterministic")
    assert replayed == answers(glim, "tiny-flash", "--deterministic", "--enforce-eager")
