"""What prompt lookup costs while it finds no match. It prints a ratio beside its goal, and asserts no time.

    pytest -s --device cuda tests/server/test_lookup_speed.py

On a GPU the model is `flash-deep` with random weights, whose sampled output never repeats its prompt.
"""

import asyncio
import itertools
import json
import statistics

import pytest

from support.bench_models import FLASH_DEEP, write_config
from support.model_configs import text_config

pytest.importorskip("aiohttp")

from support.timed_client import timed_client  # noqa: E402

pytestmark = pytest.mark.benchmark

STREAMS, N_GENERATED = (1, 8), 128
LOOKUP = ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 15})]


async def step_seconds(url, vocab_size, n_prompt):
    """For each number of streams, the median gap between two tokens."""
    medians = []
    async with timed_client(url, vocab_size) as client:
        for n_streams in STREAMS:
            prompts = [client.random_tokens(n_prompt) for _ in range(n_streams)]
            done = await asyncio.gather(
                *(client.complete(p, N_GENERATED, return_token_ids=True) for p in prompts)
            )
            medians.append(statistics.median(b - a for c in done for a, b in itertools.pairwise(c.times)))
    return medians


def test_lookup_without_a_match(glim, tmp_path):
    if glim.is_sanitized:
        pytest.skip("times mean nothing under sanitizers")
    model, n_prompt = (FLASH_DEEP, 2048) if glim.device == "cuda" else (FLASH_DEEP.toy(), 128)
    config = model.config()
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--language-model-only"]
    flags += ["--max-num-seqs", max(STREAMS), "--max-model-len", n_prompt + N_GENERATED]
    times = []
    for drafting in ([], LOOKUP):
        with glim.serve(write_config(tmp_path, config), *flags, *drafting) as server:
            times.append(asyncio.run(step_seconds(server.url, text_config(config)["vocab_size"], n_prompt)))
            assert not drafting or server.metric("spec_decode_num_draft_tokens_total") == 0
    for n_streams, plain, looking in zip(STREAMS, *times, strict=True):
        print(
            f"\n{n_streams} streams: a step takes {1e3 * plain:.3f} ms, and {1e3 * looking:.3f} ms with prompt lookup: "
            f"{looking / plain - 1:+.1%} (goal: under 2%)"
        )
