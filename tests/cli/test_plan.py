"""`glim plan` says what `glim serve` would do."""

import json
import re

import pytest

from support import ROOT, TINY, shared_path
from support.expected import MODELS

DUMMY = ["--load-format", "dummy"]


def number(pattern, text):
    return float(re.search(pattern, text)[1])


def remedies(stdout):
    """Each set of flags that is said to fit, with the context that it is said to give."""
    return {flags: int(n) for flags, n in re.findall(r"^  with (--.*), for a context of (\d+)", stdout, re.M)}


@pytest.mark.parametrize("model", MODELS)
def test_the_plan_is_that_of_serve_with_the_same_flags(glim, model):
    flags = ["--device", "cpu", "--max-model-len", 640, "--kv-cache-dtype", "fp8", "--api-key", "k"]
    flags += ["--num-gpu-blocks-override", 35, "--speculative-config.method", "mtp"]
    plan = glim.run("plan", TINY / model, *flags).stdout
    shares = re.findall(r"^  \w.*$", plan.split("speed:")[0], re.M)
    with glim.serve(TINY / model, *flags) as server:
        assert len(shares) >= 4
        assert [line for line in shares if line not in server.log] == []
    assert "concurrency: 3 requests of 640 tokens" in plan


def test_the_memory_that_it_recommends_is_just_enough(with_kernels):
    flash = shared_path("models/GLM-5.3-Flash")
    short = with_kernels.run("plan", flash, *DUMMY, "--gpu-memory", 140)
    assert short.returncode == 1
    assert "not enough memory" in short.stderr
    enough = number(r"on a GPU with ([\d.]+) GiB", short.stdout)
    for gib, status in [(enough, 0), (enough - 0.2, 1)]:
        assert with_kernels.run("plan", flash, *DUMMY, "--gpu-memory", gib).returncode == status


def test_the_experts_that_it_recommends_fit(with_kernels, tmp_path):
    config = json.loads(shared_path("models/GLM-5.3-Flash/config.json").read_text())
    plans = {}
    for kind in ("Q4_K", "IQ2_XS"):
        config["quantization_config"] = {"quant_method": "dummy", "matrices": "q8_0"}
        config["quantization_config"] |= {"experts": kind.lower(), "experts_down": kind.lower()}
        (tmp_path / "config.json").write_text(json.dumps(config))
        plans[kind] = with_kernels.run("plan", tmp_path, *DUMMY, "--gpu-memory", 128)
    assert 2.3125 < number(r"at most ([\d.]+) bits", plans["Q4_K"].stdout) < 4.5
    assert plans["IQ2_XS"].returncode == 0, plans["IQ2_XS"].stderr


@pytest.mark.parametrize(
    ("layout", "n_in_replica"), [("-dp 4", 1), ("-tp 2 -dp 2", 2), ("-tp 2 --nnodes 2", 2)]
)
def test_the_host_cache_is_sized_for_each_replica_as_in_vllm(glim, layout, n_in_replica):
    flags = [*layout.split(), "--max-model-len", 256, "--kv-offloading-size", "400MB", "--host-memory", 8]
    plan = glim.run("plan", TINY / "tiny-dsa", *flags).stdout
    assert number(r"on the host +([\d.]+) MB", plan) == pytest.approx(400 / n_in_replica, abs=1)


def test_the_host_caches_of_all_ranks_must_fit_the_host_together(glim):
    flags = ["--gpu", "h200", "-dp", 4, "--kv-offloading-size", 3, "--host-memory", 8]
    assert "needs 12.0 GiB" in glim.run("plan", TINY / "tiny-dsa", *flags).stderr


def test_a_machine_with_unified_memory_is_planned_as_one(with_kernels):
    tier = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    tier["kv_connector_extra_config"] = {"cpu_bytes_to_use": 4 << 30}
    usable = {}
    for arch in ("sm_120", "sm_121"):
        flags = ["--arch", arch, "--gpu-memory", 8, "--kv-transfer-config", json.dumps(tier)]
        usable[arch] = number(
            r"of the ([\d.]+) GB", with_kernels.run("plan", TINY / "tiny-dsa", *flags).stdout
        )
    assert usable == {"sm_120": 7.2, "sm_121": 2.3}
    assert (
        "--arch needs --gpu-memory" in with_kernels.run("plan", TINY / "tiny-dsa", "--arch", "sm_90").stderr
    )


@pytest.mark.extended
def test_experts_that_do_not_fit_are_planned_in_host_memory(with_kernels):
    def plan(*flags):
        return with_kernels.run(
            "plan", shared_path("models/GLM-5.3-Flash"), *DUMMY, "--gpu-memory", 140, *flags
        )

    least = number(r"in host memory, given ([\d.]+) GiB", plan().stdout)
    assert [plan("--host-memory", gib).returncode for gib in (least, 0.97 * least)] == [0, 1]

    roomy = plan("--host-memory", 512).stdout
    on_host = number(r"on the host +([\d.]+) GB", roomy)
    assert on_host + number(r"weights +([\d.]+) GB", roomy) == pytest.approx(
        number(r"([\d.]+) GB of weights", plan().stderr), abs=0.2
    )
    assert number(r"context: up to (\d+)", roomy) >= 1 << 17
    assert (
        number(r"on the host +([\d.]+) GB", plan("--host-memory", 512, "--max-model-len", 4096).stdout)
        < on_host
    )

    for flags in (["--cpu-offload-gb", 100], ["--cpu-offload-gb", 0]):
        assert re.search(
            r"would need [\d.]+ GB of host memory for experts, but only",
            plan("--host-memory", 512, *flags).stderr,
        )
    one_pool = plan("--host-memory", 512, "--arch", "sm_121")
    assert one_pool.returncode == 1
    assert "host memory" not in one_pool.stdout + one_pool.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host-experts", 9], "a layer has 8 routed experts"),
        (["--host-experts", 4, "--cpu-offload-gb", 0], "may take 0.000 GB"),
    ],
)
def test_experts_that_cannot_be_forced_to_the_host_are_refused(glim, flags, message):
    assert message in glim.run("plan", TINY / "tiny-dsa", "--device", "cpu", *flags).stderr


def test_every_documented_card_is_known_by_its_memory_and_bandwidth(glim):
    rows = re.findall(
        r"^\|`([\w-]+)`\|(\w+)\|([\d.]+)\|([\d,]+)\|", (ROOT / "docs/planning.md").read_text(), re.M
    )
    refusal = glim.run("plan", TINY / "tiny-dsa", "--gpu", "h900").stderr
    assert re.search(r"unknown GPU 'h900'; there are (.*)\. ", refusal)[1].split(", ") == [
        row[0] for row in rows
    ]
    name, arch, gib, bandwidth = next(row for row in rows if row[0] == "rtx-pro-6000")
    flags = [TINY / "tiny-dsa", "--max-model-len", 512]
    named = glim.run("plan", *flags, "--gpu", "RTX PRO 6000").stdout
    described = glim.run("plan", *flags, "--arch", arch, "--gpu-memory", gib).stdout
    assert named.split("speed:")[0] == described.split("speed:")[0].replace(arch, name)
    assert f"upper bounds at {bandwidth.replace(',', '')} GB/s" in named
    assert "upper bounds for each 1000 GB/s" in described
    assert number(r"1 stream +(\d+) tokens/s", named) == pytest.approx(
        1792 / number(r"a step reads ([\d.]+) GB", named), rel=1e-3
    )
    assert (
        "h200 is sm_90, and not sm_80" in glim.run("plan", *flags, "--gpu", "h200", "--arch", "sm_80").stderr
    )


def test_sizes_take_units(glim):
    def usable(size):
        result = glim.run("plan", TINY / "tiny-dsa", "--max-model-len", 64, "--host-memory", size)
        return result.stderr if result.returncode else number(r"of the ([\d.]+) GB", result.stdout)

    assert [usable(size) for size in ("100", "100GiB", "100G", "102400 MiB")] == [96.6] * 4
    assert [usable(size) for size in ("100GB", "100g", "0.1tb")] == [90] * 3
    for size in ("GB", "100B", "100GBs", "-1GB", "nan"):
        assert "or a size such as 96GiB" in usable(size)


@pytest.mark.heavy
def test_the_flags_that_it_names_make_the_model_fit(glim):
    given = [shared_path("models/GLM-5.3-Flash"), *DUMMY, "--gpu-memory", 98, "-tp", 4]
    given += ["--max-model-len", "1M", "--max-num-seqs", 8, "--max-num-batched-tokens", 512]
    short = glim.run("plan", *given)
    named = remedies(short.stdout)
    assert short.returncode == 1
    assert {
        "--kv-cache-dtype fp8",
        "--decode-context-parallel-size 4",
        "--tensor-parallel-size 8",
        "--pipeline-parallel-size 2",
    } <= named.keys()
    (shorter,) = (flags for flags in named if flags.startswith("--max-model-len"))
    assert f"a context of {named[shorter]} tokens would fit" in short.stderr
    for flags in (shorter, "--kv-cache-dtype fp8"):
        assert (
            number(r"context: up to (\d+)", glim.run("plan", *given, *flags.split()).stdout) == named[flags]
        )


def test_flags_that_fit_only_together_are_named_together(glim):
    def plan(*flags):
        return glim.run(
            "plan", TINY / "tiny-dsa", "--max-model-len", 2048, "--max-num-batched-tokens", 512, *flags
        )

    def least_gib(*flags):
        return number(r"needs ([\d.]+) MB", plan("--gpu-memory", 0.1, *flags).stderr) * 1e6 / 2**30

    wide, narrow = least_gib(), least_gib("--kv-cache-dtype", "fp8")
    assert narrow < wide
    size = (0.5 + (wide + narrow) / 2) / 0.95  # the driver keeps half a GiB
    named = remedies(plan("--gpu-memory", size).stdout)
    (together,) = (flags.split() for flags in named if "--gpu-memory-utilization" in flags)
    assert len(together) > 2
    assert plan("--gpu-memory", size, *together).returncode == 0
    assert plan("--gpu-memory", size, *together[:-2]).returncode == 1
    assert plan("--gpu-memory", size, *together[-2:]).returncode == 1


@pytest.mark.heavy
def test_expert_parallel_ranks_read_only_their_own_experts(glim):
    """One token's 8 experts in each of 42 layers have 3 matrices of 4096 x 2048 bytes, over all ranks."""

    def plan(*flags):
        flash = shared_path("models/GLM-5.3-Flash")
        small = ["--max-num-seqs", 1, "--max-num-batched-tokens", 64, "--language-model-only"]
        text = glim.run("plan", flash, *DUMMY, *small, "--gpu", "h200", "--gpu-memory", "1TB", *flags).stdout
        return number(r"a step reads ([\d.]+) GB", text), number(r"prefill +(\d+)", text)

    (alone, one_prefill), (spread, eight_prefills) = plan(), plan("-dp", 8, "-ep")
    assert alone - spread == pytest.approx(7 / 8 * 8 * 42 * 3 * 4096 * 2048 / 1e9, abs=0.02)
    assert eight_prefills == pytest.approx(8 * one_prefill, rel=1e-3)
    assert plan("-tp", 4, "-ep") == pytest.approx(plan("-tp", 4), rel=1e-3)


def test_stages_and_context_shards_divide_what_a_rank_holds_and_reads(glim):
    def plan(*flags):
        small = ["--num-gpu-blocks-override", 640, "--max-model-len", 512, "--max-num-batched-tokens", 512]
        return glim.run("plan", TINY / "tiny-flash", *small, "--gpu", "h200", *flags).stdout

    def step_gb(text):
        return number(r"a step reads ([\d.]+) GB", text)

    whole, staged, split, sharded = plan(), plan("-pp", 2), plan("-tp", 2), plan("-tp", 2, "-dcp", 2)
    assert re.findall(r"^stage (\d) has layers", staged, re.M) == ["0", "1"]
    assert step_gb(staged) == pytest.approx(step_gb(whole), rel=1e-3)
    assert "with each KV cache sharded over 2" in sharded
    assert number(r"cache +([\d.]+) MB", sharded) == pytest.approx(
        number(r"cache +([\d.]+) MB", split) / 2, abs=0.1
    )
    assert step_gb(sharded) < step_gb(split)
