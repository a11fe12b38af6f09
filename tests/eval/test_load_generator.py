"""The real `vllm bench serve`. Its client needs no GPU, but vLLM is too large to install for every run."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from support import TINY

N_PROMPTS, N_INPUT, N_OUTPUT = 24, 64, 16


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vllm is not installed")
@pytest.mark.parametrize(
    "route",
    [[], ["--backend", "openai-chat", "--endpoint", "/v1/chat/completions"]],
    ids=["completions", "chat"],
)
def test_vllm_bench_serve_runs_without_errors(glim, tmp_path, route):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", *route]
    command += ["--dataset-name", "random", "--random-input-len", N_INPUT, "--random-output-len", N_OUTPUT]
    command += ["--num-prompts", N_PROMPTS, "--max-concurrency", 8, "--ignore-eos"]
    command += ["--save-result", "--save-detailed", "--result-filename", tmp_path / "result.json"]
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "no_proxy": "127.0.0.1"}
    # Without --model it takes the name from /v1/models, and the tokenizer from the `root` there.
    with glim.serve(TINY / "tiny-flash", "--served-model-name", "alias", "--max-model-len", 512) as server:
        subprocess.run([*map(str, command), "--base-url", server.url], env=os.environ | offline, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], set(result["errors"])) == (N_PROMPTS, {""})
    assert result["output_lens"] == [N_OUTPUT] * N_PROMPTS
    assert min(result["ttfts"]) > 0
