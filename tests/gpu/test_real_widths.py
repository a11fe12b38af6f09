"""Random checkpoints against transformers, in prefill and in decode.

With `--device cuda` they have the released widths and run beyond 4,096 tokens. On the CPU the same code runs
on small models of awkward sizes. Pass `-s` to see the errors.
"""

import gc
import shutil
from dataclasses import dataclass

import pytest

from support.model_configs import AWKWARD_DSA, AWKWARD_FLASH, RESIZED, Config, dsa, flash, kda, text_config
from support.random_model import random_prompt, write_random_model

torch = pytest.importorskip("torch", reason="comparing with transformers needs torch")
pytest.importorskip("transformers", minversion="5.17", reason="this compares with transformers")

from support.reference import Reference, sample_on  # noqa: E402

N_TOP, N_GENERATED = 20, 256
FLOAT32_ERROR = 0.001


@dataclass(frozen=True)
class Case:
    config: Config
    n_prompt: int
    step_tokens: int


TOP_K, HALVES = {"index_topk": 136}, {"indexer_rope_interleave": False}
CASES = {
    "cuda": {
        "flash": Case(flash("KFK"), 4355, 4096),
        "dsa-shared-indexers": Case(dsa("FFS"), 4355, 4096),
        "dsa-full-indexers": Case(dsa("FFF"), 4355, 8192),
        "flash-resized": Case(flash("KFKF", RESIZED | kda(3)), 701, 300),
        "dsa-resized": Case(dsa("FSF", RESIZED | HALVES), 701, 300),
    },
    "cpu": {
        "flash": Case(flash("KFSK", AWKWARD_FLASH | TOP_K), 451, 100),
        "dsa-shared-indexers": Case(dsa("FSFS", AWKWARD_DSA | TOP_K), 451, 100),
        "dsa-full-indexers": Case(dsa("FFF", AWKWARD_DSA | TOP_K | HALVES), 451, 512),
    },
}


def pytest_generate_tests(metafunc):
    device = metafunc.config.getoption("--device")
    metafunc.parametrize("case", CASES[device].values(), ids=CASES[device])
    metafunc.parametrize("dtype", ["bfloat16"] if device == "cuda" else ["bfloat16", "float32"])


@pytest.fixture
def folder(glim, case, tmp_path):
    """The checkpoint, which can take gigabytes and so does not outlive the test."""
    write_random_model(tmp_path / "model", case.config, sample_on(glim.device))
    gc.collect()
    torch.cuda.empty_cache()
    yield tmp_path / "model"
    shutil.rmtree(tmp_path / "model")


def serve_and_score(glim, folder, case, dtype):
    """A prompt with its sampled continuation, and the best ids and log-probabilities after each token."""
    prompt = random_prompt(case.config, case.n_prompt)
    flags = ["--skip-tokenizer-init", "--dtype", dtype, "--max-model-len", 8192, "--max-num-seqs", 2]
    flags += ["--max-num-batched-tokens", case.step_tokens, "--gpu-memory-utilization", 0.3]
    with glim.serve(folder, *flags) as server:
        choice = server.post(
            "/v1/completions", prompt=prompt, max_tokens=N_GENERATED, temperature=1, seed=1, ignore_eos=True,
            echo=True, logprobs=N_TOP, return_tokens_as_token_ids=True,
        )["choices"][0]  # fmt: skip

    def token_id(text):
        return int(text.removeprefix("token_id:"))

    ids = [token_id(token) for token in choice["logprobs"]["tokens"]]
    assert ids[: len(prompt)] == prompt
    assert len(ids) == len(prompt) + N_GENERATED
    best = [
        sorted(top.items(), key=lambda x: -x[1])[:N_TOP] for top in choice["logprobs"]["top_logprobs"][1:]
    ]
    top_ids = torch.tensor([[token_id(token) for token, _ in row] for row in best])
    return ids, top_ids, torch.tensor([[logprob for _, logprob in row] for row in best])


def test_log_probabilities_match_transformers(glim, folder, case, dtype):
    ids, top_ids, served = serve_and_score(glim, folder, case, dtype)
    reference = Reference(folder, glim.device)
    exact = reference.logprobs(ids[:-1]).gather(1, top_ids)
    runs = {"glim": served}
    if dtype == "bfloat16":
        runs["BF16"] = reference.logprobs(ids[:-1], torch.bfloat16).gather(1, top_ids)
        # On a GPU glim rounds in prefill, and not while it decodes a few sequences. On the CPU it never does.
        runs["FP8 prefill"] = reference.logprobs(ids[:-1], torch.bfloat16, case.n_prompt).gather(1, top_ids)
    del reference

    n_dense = text_config(case.config)["index_topk"]
    stages = {
        "dense prefill": slice(0, n_dense),
        "sparse prefill": slice(n_dense, case.n_prompt),
        "end of prefill": slice(case.n_prompt - 256, case.n_prompt),
        "decode": slice(case.n_prompt, len(ids) - 1),
    }
    failed = []
    print("\nmean error against transformers in fp32:")
    for stage, rows in stages.items():
        errors = {run: (logprobs - exact)[rows].abs().mean().item() for run, logprobs in runs.items()}
        yardstick = "FP8 prefill" if glim.device == "cuda" else "BF16"
        limit = FLOAT32_ERROR if dtype == "float32" else 2 * errors[yardstick]
        listed = ", ".join(f"{run} {error:.6f}" for run, error in errors.items())
        print(f"  {stage:14} {rows.start:4} to {rows.stop:4}: {listed}; limit {limit:.6f}")
        if not errors["glim"] <= limit:
            failed.append(stage)
    assert not failed
