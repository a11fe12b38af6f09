"""A draft model named by its Hub id, and `glim plan` with the published draft models' shapes."""

import json
import os
import re

import pytest

from support import TINY
from support.draft_models import DFLASH2, DraftModel
from support.hub import MODEL, MockHub
from support.paths import shared_path

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", 128, "--max-num-seqs", 1]
FROM_HUB = ["--speculative-config", json.dumps({"method": "dflash", "model": MODEL})]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    draft = DraftModel("dflash2", (1, 2), DFLASH2, heads=(4, 2, 64), has_mask_file=True)
    folder = draft.write(tmp_path / "draft", json.loads((FLASH / "config.json").read_text()))
    with MockHub({path.name: path.read_bytes() for path in folder.iterdir()}) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        yield running


def downloaded(hub):
    return {name for name, _ in hub.downloads}


def test_planning_reads_only_headers_and_serving_downloads_the_rest(glim, hub):
    result = glim.run("plan", FLASH, "--device", "cpu", *SMALL, *FROM_HUB)
    assert result.returncode == 0, result.stderr
    assert downloaded(hub) == {"config.json", "mask_embedding.pt"}
    with glim.serve(FLASH, *SMALL, *FROM_HUB) as server:
        assert "drafts up to 5 tokens from a block of 6, with mask_embedding.pt" in server.log
        reply = server.post("/v1/completions", prompt="The capital of France is", temperature=0)
    assert reply["choices"][0]["text"] == " Paris."
    assert "model.safetensors" in downloaded(hub)


def test_weights_that_do_not_match_their_config_are_not_downloaded(glim, hub):
    config = json.loads(hub.files["config.json"]) | {"selector_rank": 32}
    hub.files["config.json"] = json.dumps(config).encode()
    result = glim.run("serve", FLASH, "--device", "cpu", "--port", 0, *SMALL, *FROM_HUB)
    assert "predecessor_codebook has shape [960, 16]" in result.stderr
    assert "model.safetensors" not in downloaded(hub)


@pytest.mark.heavy
def test_a_plan_counts_the_draft_models_weights_and_cache(glim, tmp_path):
    """The shape is that of canada-quant/GLM-5.3-Flash-DFlash2-G, whose model card gives 1.84 billion parameters."""
    method = {
        "block_size": 8, "mask_token_id": 154856, "target_layer_ids": [5, 9, 14, 19, 24, 28, 33, 38, 42],
        "conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16,
    }  # fmt: skip
    config = {
        "architectures": ["DFlash2DraftModel"], "model_type": "qwen3", "vocab_size": 154880, "hidden_size": 4096,
        "intermediate_size": 12288, "num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 128, "num_target_layers": 45, "dflash_config": method,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))

    def plan(*flags):
        machine = ["--load-format", "dummy", "--gpu-memory", 500, "--max-num-batched-tokens", 16]
        result = glim.run("plan", shared_path("models/GLM-5.3-Flash"), *machine, *flags)
        assert result.returncode == 0, result.stderr
        weights = re.search(r"weights +([\d.]+) GB", result.stdout)
        cache = re.search(r"cache +([\d.]+) GB +for (\d+) tokens", result.stdout)
        return float(weights[1]), 1e9 * float(cache[1]) / int(cache[2])

    weights, token_bytes = plan()
    more_weights, more_token_bytes = plan("--speculative-config", json.dumps({"model": str(tmp_path)}))
    assert more_weights - weights == pytest.approx(2 * 1.84, abs=0.11)
    assert more_token_bytes - token_bytes == pytest.approx(8 * 2 * 8 * 128 * 2, rel=0.01)
