"""Small random Qwen3 and Llama checkpoints against transformers' stored outputs. Pass -s to see the errors."""

import json
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest

from support.dense_models import CASES, N_GENERATED, N_PROMPT, N_SCORED, OUTPUTS
from support.random_model import random_prompt, write_random_model

EXPECTED = json.loads(OUTPUTS.read_text())
FLAGS = ["--skip-tokenizer-init", "--max-num-batched-tokens", 61, "--max-num-seqs", 4]
FLAGS += ["--num-gpu-blocks-override", 64]


def complete(server, prompt, n_generated):
    """The generated ids, and the last log-probabilities of the prompt and them."""
    choice = server.post(
        "/v1/completions", prompt=prompt, max_tokens=n_generated, temperature=0, ignore_eos=True, echo=True,
        logprobs=0, return_token_ids=True,
    )["choices"][0]  # fmt: skip
    return choice["token_ids"], choice["logprobs"]["token_logprobs"][-N_SCORED:]


def error(a, b):
    return fmean(abs(x - y) for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_float32_gives_the_greedy_tokens_of_transformers(glim, tmp_path, name):
    """Three requests share their steps, so each is cut at other places."""
    write_random_model(tmp_path, CASES[name])
    prompt = random_prompt(CASES[name], N_PROMPT)
    with glim.serve(tmp_path, *FLAGS, "--device", "cpu", "--dtype", "float32") as server, ThreadPoolExecutor(3) as pool:
        for ids, logprobs in pool.map(lambda _: complete(server, prompt, N_GENERATED), range(3)):
            assert ids == EXPECTED[name]["output_ids"]
            assert error(logprobs, EXPECTED[name]["logprobs"]) < 0.001


@pytest.mark.parametrize("name", CASES)
def test_bf16_is_within_twice_the_error_of_transformers(glim, tmp_path, name):
    """Greedy tokens may part in BF16, so those that were decoded are checked against their own prefill."""
    write_random_model(tmp_path, CASES[name])
    prompt, expected = random_prompt(CASES[name], N_PROMPT), EXPECTED[name]
    with glim.serve(tmp_path, *FLAGS, "--dtype", "bfloat16") as server:
        _, scored = complete(server, prompt + expected["output_ids"], 0)
        ids, decoded = complete(server, prompt, N_SCORED)
        _, rescored = complete(server, prompt + ids, 0)
    errors = error(scored, expected["logprobs"]), error(decoded, rescored)
    print(f"\n{name}: prefill {errors[0]:.4f}, decode {errors[1]:.4f}; transformers {expected['bf16_error']:.4f}")
    assert max(errors) <= 2 * expected["bf16_error"]


def test_an_fp8_cache_is_refused_by_name(glim, tmp_path):
    write_random_model(tmp_path, CASES["qwen3-tied"])
    result = glim.run("serve", tmp_path, *FLAGS, "--port", 0, "--device", "cpu", "--kv-cache-dtype", "fp8")
    assert result.returncode != 0
    assert "kv_cache_dtype is fp8, but Qwen3ForCausalLM has no FP8 cache" in result.stderr
