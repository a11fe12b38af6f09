"""Deterministic mode at the released widths, with more rows and longer contexts than the simulation has."""

import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from support import TINY
from support.cases import generate, score, tolerances
from support.expected import MODELS, text_cases
from support.model_configs import dsa, flash

CONFIGS = {"flash": flash, "dsa": dsa}
LAYERS = {"flash": "KFK", "dsa": "FFS"}
N_REQUESTS, N_COMPARED, VOCABULARY = 200, 12, 1000
DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3, "adaptive": false}']


@pytest.fixture(autouse=True)
def on_a_gpu(glim):
    if glim.device != "cuda":
        pytest.skip("it needs --device cuda")


def make_requests():
    """The first are long enough for selection, and share their starts."""
    random = Random(1)
    shared = [random.randrange(VOCABULARY) for _ in range(2500)]
    prompts = [shared[: random.randrange(2500)] if i < N_COMPARED else [] for i in range(N_REQUESTS)]
    return [
        {
            "prompt": prompt + [random.randrange(VOCABULARY) for _ in range(random.randrange(1, 700))],
            "seed": i,
        }
        for i, prompt in enumerate(prompts)
    ]


def answers(glim, folder, flags, requests, n_at_once):
    def complete(request):
        settings = {"max_tokens": 150, "ignore_eos": True, "logprobs": 5, "return_tokens_as_token_ids": True}
        return server.post("/v1/completions", **request, **settings)["choices"][0]["logprobs"]

    limits = ["--max-model-len", 4096, "--max-num-seqs", n_at_once, "--gpu-memory-utilization", 0.2]
    with (
        glim.serve(folder, "--load-format", "dummy", "--skip-tokenizer-init", *limits, *flags) as server,
        ThreadPoolExecutor(n_at_once) as pool,
    ):
        return list(pool.map(complete, requests))[:N_COMPARED]


@pytest.mark.parametrize("family", CONFIGS)
def test_a_crowd_changes_no_bit_but_does_by_default(glim, tmp_path, family):
    config = CONFIGS[family](LAYERS[family], {"num_nextn_predict_layers": 1})
    (tmp_path / "config.json").write_text(json.dumps(config))
    requests = make_requests()

    def alone(*flags):
        return answers(glim, tmp_path, [*flags, "--no-enable-prefix-caching"], requests[:N_COMPARED], 1)

    def in_a_crowd(*flags):
        return answers(glim, tmp_path, flags, requests, N_REQUESTS)

    expected = alone("--deterministic")
    assert in_a_crowd("--deterministic") == expected
    assert in_a_crowd("--deterministic", "--max-num-batched-tokens", 1000, *DRAFTS) == expected
    assert in_a_crowd() != alone()


@pytest.mark.parametrize("model", MODELS)
def test_the_tiny_models_keep_their_answers(glim, model):
    output_tolerance, prompt_tolerance = tolerances(glim.device, model, "bfloat16")
    with glim.serve(
        TINY / model, "--deterministic", "--max-model-len", 4096, "--num-gpu-blocks-override", 512
    ) as server:
        for name, case in text_cases(model).items():
            assert generate(server, case, rounds_to_fp8=True) <= output_tolerance, name
            assert score(server, case) <= prompt_tolerance, name
