"""One GGUF file, served by glim over HTTP and timed by llama.cpp's own benchmark. GLIM_LLAMA_BENCH names that."""

import json
import os
import subprocess
import time
from random import Random
from statistics import median

import pytest

from support.gguf_models import SyntheticFlash

N_LAYERS, N_PROMPT, CONTEXT, N_GENERATED, N_RUNS = 8, 8192, 4096, 256, 5


@pytest.fixture(autouse=True)
def seeded():
    """In place of the one that needs PyTorch."""


def their_rate(path, *flags):
    """At the best of the settings."""
    command = [os.environ["GLIM_LLAMA_BENCH"], "-m", path, "-ngl", 99, "-r", N_RUNS, "-o", "json", *flags]
    results = json.loads(subprocess.run([*map(str, command)], stdout=subprocess.PIPE, check=True).stdout)
    assert all("CUDA" in result["backends"] for result in results)
    return max(median(result["samples_ts"]) for result in results)


def our_seconds(server, n_prompt, n_generated):
    random, times = Random(0), []
    for _ in range(N_RUNS + 1):
        prompt = [random.randrange(150_000) for _ in range(n_prompt)]
        start = time.perf_counter()
        reply = server.post(
            "/v1/completions", prompt=prompt, max_tokens=n_generated, ignore_eos=True, temperature=1
        )
        times.append(time.perf_counter() - start)
        assert reply["usage"]["completion_tokens"] == n_generated
    return median(times[1:])


@pytest.mark.skipif("GLIM_LLAMA_BENCH" not in os.environ, reason="GLIM_LLAMA_BENCH is not set")
def test_decode_and_prefill(glim, tmp_path):
    path = SyntheticFlash(N_LAYERS).write(tmp_path / "flash.gguf")
    with glim.serve(
        path, "--skip-tokenizer-init", "--no-enable-prefix-caching", "--max-num-seqs", 1
    ) as server:
        prefill = N_PROMPT / our_seconds(server, N_PROMPT, 1)
        decode = N_GENERATED / (
            our_seconds(server, CONTEXT, 1 + N_GENERATED) - our_seconds(server, CONTEXT, 1)
        )
    print(f"\nglim: decode {decode:.0f} tokens/s, prefill {prefill:.0f}")
    their_decode = their_rate(path, "-p", 0, "-n", N_GENERATED, "-d", CONTEXT)
    their_prefill = their_rate(path, "-p", N_PROMPT, "-n", 0, "-b", N_PROMPT, "-ub", "2048,8192")
    path.unlink()
    print(f"llama.cpp: decode {their_decode:.0f} tokens/s, prefill {their_prefill:.0f}")
    print(
        f"decode: {decode / their_decode:.2f}x (goal 1.5x); prefill: {prefill / their_prefill:.2f}x (goal 3x)"
    )
