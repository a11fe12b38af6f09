"""The real lm_eval, against both tiny models. It takes minutes, and needs `pip install 'lm_eval[api]' torch pillow`."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT, TINY
from support.expected import MODELS

pytest.importorskip("lm_eval")


@pytest.fixture
def evaluate(tmp_path):
    """Runs a task, and returns its metrics and its samples."""

    def run(server, model, task, *flags):
        arguments = f"model={TINY / model},base_url={server.url}/v1/completions,timeout=3600"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", arguments]
        command += ["--include_path", "tests/eval/tasks", "--tasks", task, "--batch_size", "100", *flags]
        command += ["--log_samples", "--output_path", str(tmp_path / "out")]
        offline = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
        subprocess.run(command, cwd=ROOT, env=os.environ | offline, check=True)
        [results], [samples] = tmp_path.glob("out/*/results_*.json"), tmp_path.glob("out/*/samples_*.jsonl")
        metrics = json.loads(results.read_text())["results"][task]
        return metrics, [json.loads(line) for line in samples.read_text().splitlines()]

    return run


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("model", MODELS)
def test_twenty_shot_sums_score_99_percent(glim, evaluate, model, cache):
    with glim.serve(TINY / model, "--max-model-len", "2K", "--kv-cache-dtype", cache) as server:
        metrics, samples = evaluate(server, model, "sums", "--num_fewshot", "20")
    print(f"{model} with the {cache} cache: {metrics}")
    assert len(samples) == 200
    assert metrics["exact_match,strict-match"] >= 0.99


@pytest.mark.parametrize("model", MODELS)
def test_log_likelihoods_match_transformers(glim, evaluate, model, monkeypatch):
    monkeypatch.syspath_prepend(TINY / "recipe")
    torch, recipe = pytest.importorskip("torch"), pytest.importorskip("reference")
    from tokenizers import Tokenizer

    # Both choices share a prompt, so the second of each pair also finds it in the prefix cache.
    with glim.serve(TINY / model, "--max-model-len", "2K", "--device", "cpu", "--dtype", "float32") as server:
        metrics, samples = evaluate(server, model, "sums_choice", "--num_fewshot", "8", "--limit", "8")
    reference = recipe.load(TINY / model).requires_grad_(False)
    tokenizer = Tokenizer.from_file(str(TINY / model / "tokenizer.json"))
    gaps, kinds = [], set()
    for sample in samples:
        for request, [[score, is_greedy]] in zip(sample["arguments"].values(), sample["resps"], strict=True):
            context, continuation = request.values()
            ids = tokenizer.encode(context + continuation, add_special_tokens=False).ids
            start = len(tokenizer.encode(context, add_special_tokens=False).ids)
            rows = reference(input_ids=torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(-1)
            expected = sum(row[token].item() for row, token in zip(rows, ids[start:], strict=True))
            gaps.append(abs(float(score) - expected) / len(rows))
            assert is_greedy == str(rows.argmax(-1).tolist() == ids[start:])
            kinds.add(is_greedy)
    print(f"{model}: the worst of {len(gaps)} requests is off by {max(gaps):.2g} a token")
    assert (len(gaps), kinds, metrics["acc,none"]) == (16, {"True", "False"}, 1)
    assert max(gaps) < 0.001
