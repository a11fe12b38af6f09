"""Serves both tiny models under compute-sanitizer, which checks every memory access of every kernel."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from support import TINY, Glim

N_GENERATED = 6


def innermost_child(pid):
    """The program that a chain of launchers ends in."""
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text(errors="replace"):
                return innermost_child(int(status.parent.name))
    return pid


@pytest.mark.parametrize("model", ["tiny-flash", "tiny-dsa"])
def test_no_kernel_strays_from_its_memory(glim, model):
    if glim.device != "cuda":
        pytest.skip("it needs --device cuda")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    assert sanitizer, "compute-sanitizer, which comes with the CUDA toolkit, is not on the PATH"
    config = json.loads((TINY / model / "config.json").read_text())
    top_k = config.get("text_config", config)["index_topk"]

    checked = Glim(
        [sanitizer, "--tool", "memcheck", "--error-exitcode", "1", *glim.command], glim.device, glim.kernels
    )
    flags = ["--max-model-len", 1024, "--max-num-seqs", 8, "--max-num-batched-tokens", 3 * top_k]
    with checked.serve(TINY / model, *flags, "--num-gpu-blocks-override", 64) as server:

        def complete(n_prompt, **settings):
            prompt = [(7 * i + n_prompt) % 900 for i in range(n_prompt)]
            reply = server.post(
                "/v1/completions", prompt=prompt, max_tokens=N_GENERATED, ignore_eos=True, **settings
            )
            assert reply["usage"]["completion_tokens"] == N_GENERATED

        complete(5, temperature=0)
        complete(3 * top_k + 35, temperature=0, echo=True, logprobs=3)
        # Prompts beside generating rows, and then a graph with padding.
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda n: complete(n, top_p=0.9, top_k=40, seed=n), [1, top_k - 2, 2 * top_k + 9]))

        # The sanitizer reports only when glim itself ends.
        os.kill(innermost_child(server.process.pid), signal.SIGTERM)
        server.process.wait(60)
        assert server.wait_for_log(r"ERROR SUMMARY: (\d+) error")[1] == "0", server.log[-8000:]
