"""What is particular to -dcp, and to steps whose tokens the ranks divide. test_layouts.py has the answers of both."""

import json
import random
import re

import numpy as np
import pytest

from support import TINY, shared_path
from support.cases import score
from support.expected import all_cases
from support.float_models import served_logprobs
from support.layouts import transfer_flags
from support.model_configs import AWKWARD, dense, dsa, flash, kda
from support.random_model import random_prompt, write_random_model

FLASH = TINY / "tiny-flash"
EXACT = ["--dtype", "float32", "--max-model-len", 2176, "--num-gpu-blocks-override", 64]
EIGHT_HEADS = AWKWARD | {"num_attention_heads": 8, "v_head_dim": 48, "index_topk": 128}


@pytest.fixture(autouse=True)
def on_the_cpu(glim):
    if glim.device != "cpu":
        pytest.skip("test_layouts.py has those for a GPU")


def unquantised(config):
    return {key: value for key, value in config.items() if key != "quantization_config"}


@pytest.mark.heavy
def test_eight_h200s_hold_three_million_tokens_of_glm_5_3(glim):
    flags = ["--load-format", "dummy", "--gpu", "h200", "-tp", 8, "-dcp", 8, "--kv-cache-dtype", "fp8"]
    plan = glim.run("plan", shared_path("models/GLM-5.3"), *flags).stdout
    assert int(re.search(r"for (\d+) tokens in", plan)[1]) >= 3_000_000


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (dsa("FS"), ["-tp", 2, "-dcp", 4], "4 does not divide --tensor-parallel-size 2"),
        (flash("KF"), ["-tp", 32, "-dcp", 32], "32 does not divide the 16 index keys of a page"),
        (dsa("FS", {"index_topk": 64}), ["-tp", 2, "-dcp", 2], "needs an index_topk of at least 128"),
        (
            dense("Llama", {"hidden_size": 96, "num_attention_heads": 4}),
            ["-tp", 2, "-dcp", 2],
            "needs latent attention",
        ),
    ],
)
def test_what_cannot_be_sharded_is_refused(glim, tmp_path, config, flags, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = glim.run("plan", tmp_path, "--load-format", "dummy", "--device", "cpu", *flags)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.heavy
def test_shards_use_every_tier_of_the_prefix_cache(glim, tmp_path):
    extra = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": 32 << 20,
        "secondary_tiers": [{"type": "fs", "root_dir": str(tmp_path), "max_bytes": 64 << 20}],
    }
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    flags = [
        "--dtype",
        "float32",
        "--max-model-len",
        256,
        "--max-num-seqs",
        2,
        "-tp",
        2,
        "--kv-transfer-config",
        json.dumps(config),
    ]

    def ask(n_shards):
        with glim.serve(FLASH, *flags, "-dcp", n_shards) as server:
            prompt = [(7 * i) % 900 for i in range(200)]
            reply = server.post("/v1/completions", prompt=prompt, max_tokens=4, temperature=0, logprobs=0)
            return server.metric("prefix_cache_disk_hits_total"), reply["choices"][0]["logprobs"][
                "token_logprobs"
            ]

    n_hits, cold = ask(2)
    assert n_hits == 0
    assert ask(2) == (192, pytest.approx(cold, abs=0.001))
    assert ask(1) == (0, pytest.approx(cold, abs=0.001)), (
        "a whole cache must not take these files for its own"
    )


@pytest.mark.heavy
@pytest.mark.parametrize("n_drafts", [0, pytest.param(2, marks=pytest.mark.extended)])
def test_ranks_that_each_sample_some_tokens_give_the_samples_of_one_rank(glim, n_drafts):
    """The batch shrinks as its sequences end, so a sequence's penalties are applied by one rank after another."""
    drafts = {"method": "mtp", "num_speculative_tokens": n_drafts, "adaptive": False}
    flags = [
        *EXACT,
        "--max-num-seqs",
        24,
        *(["--speculative-config", json.dumps(drafts)] if n_drafts else []),
    ]
    request = {
        "prompt": [5, 6, 7],
        "n": 22,
        "seed": 1,
        "temperature": 1.5,
        "frequency_penalty": -2,  # which favours repeats, so that a token that was not counted soon shows
        "max_tokens": 16,
    }
    samples = []
    for n_ranks in (1, 2):
        with glim.serve(FLASH, *flags, "-tp", n_ranks) as server:
            reply = server.post(
                "/v1/completions", **request, stop_token_ids=list(range(200, 230)), return_token_ids=True
            )
            samples.append([choice["token_ids"] for choice in reply["choices"]])
    assert len({tuple(tokens) for tokens in samples[0]}) > 16
    assert len({len(tokens) for tokens in samples[0]}) > 2
    assert samples[1] == samples[0]


@pytest.mark.heavy
@pytest.mark.parametrize(("model", "cache"), [("tiny-flash", "auto"), ("tiny-dsa", "fp8")])
def test_prompts_that_gather_the_shards_score_as_on_one_rank(glim, model, cache):
    """The prompts arrive together, so steps have several contexts, and decode tokens that go to the shards."""
    r = random.Random(0)
    prompts = [r.choices(range(900), k=length) for length in (20, 130, 140, 150, 200)]
    flags = [*EXACT, "--kv-cache-dtype", cache, "--max-num-batched-tokens", 290, "--target-step-ms", -1]
    scores = []
    for layout in (["-tp", 1], ["-tp", 4, "-dcp", 2]):
        with glim.serve(TINY / model, *flags, *layout) as server:
            reply = server.post(
                "/v1/completions", prompt=prompts, echo=True, logprobs=0, max_tokens=3, temperature=0
            )
            scores.append(
                [x for choice in reply["choices"] for x in choice["logprobs"]["token_logprobs"][1:]]
            )
    assert np.abs(np.subtract(*scores)).mean() <= 0.001


@pytest.mark.extended
@pytest.mark.parametrize("model", ["tiny-flash", "tiny-dsa"])
def test_two_groups_of_shards_score_a_step_of_several_tiles(glim, model):
    case = all_cases(model)["needle-230"]
    assert len(case["prompt_ids"]) > 1024
    with glim.serve(TINY / model, *EXACT, "-tp", 4, "-dcp", 2, "--max-num-batched-tokens", 2048) as server:
        assert score(server, case) <= 0.001


@pytest.mark.extended
@pytest.mark.parametrize(
    "config",
    [flash("KFF", EIGHT_HEADS | kda(8, 16)), dsa("FSF", EIGHT_HEADS | {"qk_rope_head_dim": 24})],
    ids=["flash", "dsa"],
)
def test_eight_ranks_score_a_model_of_awkward_sizes_as_one_does(glim, tmp_path, config):
    """The prompt's tokens do not divide evenly among the ranks."""
    write_random_model(tmp_path, unquantised(config))
    scores = []
    for layout in (["-tp", 1], ["-tp", 8], ["-tp", 8, "-dcp", 8], ["-dp", 3, "-ep"]):
        with glim.serve(
            tmp_path, *EXACT, "--skip-tokenizer-init", "--max-num-batched-tokens", 259, *layout
        ) as server:
            scores.append(served_logprobs(server, random_prompt(config, 400)))
    assert scores[1:] == [pytest.approx(scores[0], abs=0.001)] * 3


@pytest.mark.extended
def test_a_transfer_of_too_few_fp8_keys_is_refused(glim, tmp_path):
    write_random_model(tmp_path, flash("KF", EIGHT_HEADS | kda(8, 16)))
    flags = [
        "--device",
        "cpu",
        "--port",
        0,
        "--skip-tokenizer-init",
        "-tp",
        8,
        "-dcp",
        8,
        "--kv-cache-dtype",
        "fp8",
    ]
    result = glim.run("serve", tmp_path, *EXACT, *flags, *transfer_flags("kv_consumer"))
    assert result.returncode == 1
    assert "KV transfer needs 4 of each page's FP8 index keys on every rank" in result.stderr


@pytest.mark.extended
def test_the_all_to_all_reaches_offloaded_experts(glim):
    flags = ["-dp", 2, "-ep", "--host-experts", 2, "--missed-experts", "gpu", "--max-num-batched-tokens", 128]
    with glim.serve(FLASH, *EXACT, *flags) as server:
        assert score(server, all_cases("tiny-flash")["needle-40"]) <= 0.001
        assert "for 2 of each layer's 4 experts" in server.log
