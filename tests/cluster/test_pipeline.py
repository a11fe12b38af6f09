"""What is particular to pipeline stages. test_layouts.py compares their answers with one rank's."""

import json
import re
from pathlib import Path

import pytest

from support import TINY, shared_path
from support.cases import score
from support.expected import all_cases
from support.float_models import SMALL, assert_answers, served_logprobs
from support.layouts import children_of
from support.model_configs import dense
from support.random_model import random_prompt, write_random_model

FLASH, DSA = TINY / "tiny-flash", TINY / "tiny-dsa"


@pytest.fixture(autouse=True)
def on_the_cpu(glim):
    if glim.device != "cpu":
        pytest.skip("test_layouts.py has those for a GPU")


def stages_in(text):
    return [
        (int(first), int(last)) for first, last in re.findall(r"stage \d+ has layers (\d+) to (\d+)", text)
    ]


def test_stages_without_pages_or_without_recurrent_state_use_every_tier_of_the_prefix_cache(glim, tmp_path):
    """With one layer each, tiny-flash's stages of linear attention have no KV cache."""
    extra = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": 32 << 20,
        "secondary_tiers": [{"type": "fs", "root_dir": str(tmp_path), "max_bytes": 64 << 20}],
    }
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    flags = ["--max-model-len", 256, "--max-num-seqs", 2, "--dtype", "float32"]
    flags += ["--enable-prompt-tokens-details", "--kv-transfer-config", json.dumps(config)]

    def ask(n_stages):
        with glim.serve(FLASH, *flags, "-pp", n_stages) as server:
            prompt = [(7 * i) % 900 for i in range(200)]
            reply = server.post("/v1/completions", prompt=prompt, max_tokens=4, temperature=0, logprobs=0)
            return server.metric("prefix_cache_disk_hits_total"), reply["choices"][0]["logprobs"][
                "token_logprobs"
            ]

    n_hits, cold = ask(4)
    assert n_hits == 0
    assert ask(4) == (192, pytest.approx(cold, abs=0.001))
    assert ask(2) == (0, pytest.approx(cold, abs=0.001)), "other stages must not take these files for theirs"


def test_the_operator_may_divide_the_layers(glim, monkeypatch):
    """The first stage has no experts to offload here, and the statistics come from both."""
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,3")
    flags = ["-pp", 2, "--host-experts", 2, "--missed-experts", "cpu", "--max-num-batched-tokens", 32]
    with glim.serve(FLASH, *SMALL, *flags) as server:
        assert stages_in(server.log) == [(0, 0), (1, 3)]
        assert_answers(server, "tiny-flash")
        assert 0 < server.metric("expert_hit_rate") < 1


def test_a_prompt_is_scored_in_chunks_that_follow_each_other_through_the_stages(glim):
    with glim.serve(FLASH, *SMALL, "-pp", 3, "--dtype", "float32", "--max-num-batched-tokens", 16) as server:
        for name in ["tool-typed", "picture-red"]:
            assert score(server, all_cases("tiny-flash")[name]) <= 0.001
        assert server.metric("encoded_images_total") == 1


@pytest.mark.parametrize(
    ("partition", "n_stages", "message"),
    [
        ("", 3, "at most 2 for this model, since each stage needs a layer, and layers that share an indexer"),
        ("2,1", 2, "starts a stage at layer 2, which would part layers that share an indexer"),
        ("1,1", 2, "must list 2 numbers of layers that add up to 3"),
        ("3", 2, "must list 2 numbers of layers that add up to 3"),
        ("1,2,", 2, "must list 2 numbers of layers that add up to 3"),
    ],
)
def test_an_impossible_division_is_refused(glim, monkeypatch, partition, n_stages, message):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", partition)
    result = glim.run("plan", DSA, "--device", "cpu", "-pp", n_stages)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.heavy
def test_the_last_stage_of_a_dense_model_has_the_tied_embedding(glim, tmp_path):
    config = dense(
        "Qwen3",
        {
            "hidden_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "tie_word_embeddings": True,
        },
    )
    write_random_model(tmp_path, config)
    flags = ["--skip-tokenizer-init", "--dtype", "float32", "--max-model-len", 256]
    scores = []
    for n_stages in (1, 2):
        with glim.serve(tmp_path, *flags, "-pp", n_stages) as server:
            scores.append(served_logprobs(server, random_prompt(config, 100)))
    assert scores[1] == pytest.approx(scores[0], abs=0.001)


@pytest.mark.heavy
def test_a_stage_reads_only_its_own_layers(glim):
    def bytes_read(server):
        pids = [server.process.pid, *children_of(server)]
        return [int(re.search(r"rchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1]) for pid in pids]

    with glim.serve(FLASH, *SMALL, "--skip-tokenizer-init") as server:
        (whole,) = bytes_read(server)
    with glim.serve(FLASH, *SMALL, "--skip-tokenizer-init", "-pp", 4) as server:
        assert max(bytes_read(server)) < 0.4 * whole
        assert sum(bytes_read(server)) > 0.9 * whole


@pytest.mark.heavy
def test_flash_in_nvfp4_is_planned_evenly_on_three_dgx_sparks(glim):
    model = shared_path("models/GLM-5.3-Flash-NVFP4-RedHatAI")
    flags = ["--load-format", "dummy", "--gpu", "gb10", "--speculative-config.method", "mtp"]
    result = glim.run("plan", model, *flags, "-pp", 3, "--nnodes", 3)
    assert result.returncode == 0, result.stderr
    assert "context: up to 1048576 tokens" in result.stdout
    layers = [layer for first, last in stages_in(result.stdout) for layer in range(first, last + 1)]
    assert layers == list(range(45))
    weights = [float(x) for x in re.findall(r"^  weights +([\d.]+) GB", result.stdout, re.M)]
    assert len(weights) == 3
    assert max(weights) - min(weights) < sum(weights) / 45, "the stages differ by less than a layer"
    assert result.stdout.count("  communication ") == 3
