"""`glim plan` says what `glim serve` would do."""

import json
import re

import pytest

from support import TINY, shared_path
from support.expected import MODELS

DUMMY = ["--load-format", "dummy"]


def number(pattern, text):
    return float(re.search(pattern, text)[1])


@pytest.mark.parametrize("model", MODELS)
def test_the_plan_is_that_of_serve_with_the_same_flags(glim, model):
    flags = ["--device", "cpu", "--max-model-len", 640, "--kv-cache-dtype", "fp8", "--api-key", "k"]
    flags += ["--num-gpu-blocks-override", 35, "--speculative-config.method", "mtp"]
    plan = glim.run("plan", TINY / model, *flags).stdout
    shares = re.findall(r"^  \w.*$", plan, re.M)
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


def test_a_machine_with_one_memory_has_one_pool(with_kernels):
    tier = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    tier["kv_connector_extra_config"] = {"cpu_bytes_to_use": 4 << 30}
    usable = {}
    for arch in ("sm_120", "sm_121"):
        flags = ["--arch", arch, "--gpu-memory", 8, "--kv-transfer-config", json.dumps(tier)]
        usable[arch] = number(
            r"of the ([\d.]+) GB", with_kernels.run("plan", TINY / "tiny-dsa", *flags).stdout
        )
    assert usable == {"sm_120": 7.2, "sm_121": 3.8}
    assert (
        "--arch needs --gpu-memory" in with_kernels.run("plan", TINY / "tiny-dsa", "--arch", "sm_90").stderr
    )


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
            r"would have to take [\d.]+ GB of host memory, and may take",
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
