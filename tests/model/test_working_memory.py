"""The working memory of a step, at the released widths and the largest default step."""

import json
import re

import pytest

from support.emulated import emulated
from support.model_configs import dsa, flash

N_ROWS, SHORT, LONG = 8192, 1 << 14, 1 << 20


def working_bytes(program, folder, context):
    # No machine has such a cache, so glim states its needs and allocates nothing.
    result = program.run(
        "serve", folder, "--load-format", "dummy", "--skip-tokenizer-init", "--device", program.device,
        "--port", 0, "--num-gpu-blocks-override", 2_000_000_000, "--max-model-len", context,
        "--max-num-batched-tokens", N_ROWS, "--max-num-seqs", 4,
    )  # fmt: skip
    need = re.search(r"([\d.]+) ([MG])B of working memory", result.stderr)
    assert need, result.stderr
    return float(need[1]) * {"M": 1e6, "G": 1e9}[need[2]]


@pytest.mark.parametrize("config", [flash("KF"), dsa("FS")], ids=["flash", "dsa"])
@pytest.mark.parametrize("is_emulated", [False, True], ids=["own-kernels", "emulated-gpu"])
def test_the_indexers_scratch_does_not_grow_as_rows_times_context(glim, tmp_path, config, is_emulated):
    """Scores for every row and key would take 8.6 GB for Flash, and 34 GB without its pools. A kernel that
    asks for more than was planned stops the program, so the plan is also the peak."""
    if is_emulated and glim.device == "cuda":
        pytest.skip("the GPU itself is tested")
    (tmp_path / "config.json").write_text(json.dumps(config))
    short, long = (working_bytes(emulated(glim) if is_emulated else glim, tmp_path, n) for n in (SHORT, LONG))
    assert long - short < 0.5e9
