"""Small random Qwen3 and Llama checkpoints against transformers' stored outputs. Pass -s to see the errors."""

import json
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest

from support import TINY
from support.dense_models import CASES, N_GENERATED, N_PROMPT, N_SCORED, OUTPUTS
from support.random_model import random_prompt, write_random_model

EXPECTED = json.loads(OUTPUTS.read_text())
FLAGS = ["--skip-tokenizer-init", "--max-num-batched-tokens", 61, "--max-num-seqs", 4]
FLAGS += ["--num-gpu-blocks-override", 64]


def complete(server, prompt, n_generated):
    """Returns the generated ids, and the last log-probabilities of the prompt followed by those ids."""
    choice = server.post(
        "/v1/completions", prompt=prompt, max_tokens=n_generated, temperature=0, ignore_eos=True, echo=True,
        logprobs=0, return_token_ids=True,
    )["choices"][0]  # fmt: skip
    return choice["token_ids"], choice["logprobs"]["token_logprobs"][-N_SCORED:]


def error(a, b):
    return fmean(abs(x - y) for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_float32_gives_the_greedy_tokens_of_transformers(glim, tmp_path, name):
    """Three requests share their steps, so each is chunked differently."""
    write_random_model(tmp_path, CASES[name])
    prompt = random_prompt(CASES[name], N_PROMPT)
    with (
        glim.serve(tmp_path, *FLAGS, "--device", "cpu", "--dtype", "float32") as server,
        ThreadPoolExecutor(3) as pool,
    ):
        for ids, logprobs in pool.map(lambda _: complete(server, prompt, N_GENERATED), range(3)):
            assert ids == EXPECTED[name]["output_ids"]
            assert error(logprobs, EXPECTED[name]["logprobs"]) < 0.001


def test_prompt_lookup_needs_no_mtp_layer(glim, tmp_path):
    config = CASES["qwen3-tied"]
    write_random_model(tmp_path, config)
    lookup = '{"method": "ngram", "num_speculative_tokens": 15, "prompt_lookup_min": 1, "adaptive": false}'
    with glim.serve(tmp_path, *FLAGS, "--device", "cpu", "--dtype", "float32", "-sc", lookup) as server:
        ids, logprobs = complete(server, random_prompt(config, N_PROMPT), N_GENERATED)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
    assert ids == EXPECTED["qwen3-tied"]["output_ids"]
    assert error(logprobs, EXPECTED["qwen3-tied"]["logprobs"]) < 0.001


@pytest.mark.parametrize("name", CASES)
def test_bf16_is_within_twice_the_error_of_transformers(glim, tmp_path, name):
    """Greedy tokens may diverge in BF16, so the decoded ones are compared with a prefill of the same tokens."""
    write_random_model(tmp_path, CASES[name])
    prompt, expected = random_prompt(CASES[name], N_PROMPT), EXPECTED[name]
    with glim.serve(tmp_path, *FLAGS, "--dtype", "bfloat16") as server:
        _, scored = complete(server, prompt + expected["output_ids"], 0)
        ids, decoded = complete(server, prompt, N_SCORED)
        _, rescored = complete(server, prompt + ids, 0)
    errors = error(scored, expected["logprobs"]), error(decoded, rescored)
    print(
        f"\n{name}: prefill {errors[0]:.4f}, decode {errors[1]:.4f}; transformers {expected['bf16_error']:.4f}"
    )
    assert max(errors) <= 2 * expected["bf16_error"]


def test_a_plain_prompt_starts_with_the_token_that_llama_3_puts_first(glim, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    reference = tokenizers.Tokenizer.from_file(str(TINY / "tiny-dsa/tokenizer.json"))
    first = ("<sop>", reference.token_to_id("<sop>"))
    template = tokenizers.processors.TemplateProcessing(single="<sop> $A", special_tokens=[first])
    reference.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), template])
    write_random_model(tmp_path, CASES["llama3-scaled"])
    reference.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<sop>{{ messages[0].content }}")

    text = "The capital of France is"
    started, bare = (reference.encode(text, add_special_tokens=x).ids for x in (True, False))
    assert started == [first[1], *bare]
    with glim.serve(tmp_path, "--num-gpu-blocks-override", 4) as server:
        reply = server.post("/v1/completions", prompt=text, max_tokens=1, return_token_ids=True)
        assert reply["choices"][0]["prompt_token_ids"] == started
        assert server.post("/tokenize", prompt=text)["tokens"] == started
        assert server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == bare
        assert server.post("/tokenize", messages=[{"role": "user", "content": text}])["tokens"] == started


def test_an_fp8_cache_is_refused_by_name(glim, tmp_path):
    write_random_model(tmp_path, CASES["qwen3-tied"])
    result = glim.run("serve", tmp_path, *FLAGS, "--port", 0, "--device", "cpu", "--kv-cache-dtype", "fp8")
    assert result.returncode != 0
    assert "kv_cache_dtype is fp8, but Qwen3ForCausalLM has no FP8 cache" in result.stderr
