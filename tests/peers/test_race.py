"""The race against vLLM itself, at tiny sizes on the CPU and with a second glim in vLLM's place."""

import json
import shutil
import subprocess
import sys

import pytest

from support import ROOT, shared_path

pytest.importorskip("aiohttp")

from peers.race_rows import N_WARM_UP_STEPS, step_seconds  # noqa: E402


def test_a_step_is_timed_only_while_every_stream_decodes():
    early = [0.1 * i for i in range(N_WARM_UP_STEPS + 10)] + [100 + 2 * i for i in range(30)]
    late = [100 + 2 * i for i in range(30)] + [200 + 0.1 * i for i in range(20)]
    in_threes = [104 + 6 * (i // 3) for i in range(60)]
    assert step_seconds([early, late]) == step_seconds([in_threes]) == 2
    with pytest.raises(AssertionError, match="never decoded all at once"):
        step_seconds([early, [at + 1000 for at in late]])


@pytest.mark.extended
def test_both_halves_are_saved_by_row_and_make_a_table(glim, tmp_path):
    shared_path("models/GLM-5.3-Flash/config.json")
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    out = docs / "figures/cpu/race"

    def run(script, *arguments):
        return subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True)

    def race(*arguments):
        result = run("tests/peers/race.py", *arguments, "--toy", "--out", out, "--scratch", tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    names = [line.split()[0] for line in race("list").splitlines()]
    race("glim")
    race("vllm", "dsa-wide/prefill-8192", "dsa-wide/agents")
    resumed = race("vllm", "dsa-wide/agents*", "--resume")
    race("vllm", "dsa-wide/agents", "--moe-backend", "deep_gemm")
    ours, theirs, other = (
        json.loads((out / f"{x}.json").read_text()) for x in ("glim", "vllm", "vllm-deep_gemm")
    )
    assert list(ours) == names and len(theirs) == 4
    assert "/agents:" not in resumed and "/agents-mtp:" in resumed
    assert all(row["arguments"] == ours[name]["arguments"] for name, row in theirs.items())
    name = "dsa-wide-toy/agents"
    assert "--moe-backend deep_gemm" in other[name]["arguments"]
    (agents,), (peer_agents,) = ours[name]["runs"], theirs[name]["runs"]
    assert 0 < agents["cached_tokens"] < agents["prompt_tokens"] == peer_agents["prompt_tokens"]

    assert run("scripts/figures.py", "--docs", docs).stderr == ""
    ratios = "".join(f"|{rows[name]['seconds'] / ours[name]['seconds']:.2f}" for rows in (theirs, other))
    lines = [x for x in (docs / "performance.md").read_text().splitlines() if x.startswith("|`dsa-wide-toy`")]
    assert len(lines) == 4 and any(line.endswith(ratios + "|") for line in lines)

    ours[name]["version"] = "another"
    (out / "glim.json").write_text(json.dumps(ours))
    assert "one version" in run("scripts/figures.py", "--docs", docs).stderr
