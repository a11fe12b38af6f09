"""Each NVIDIA card's kernels against its limits, from the compiler's reports and a dry run's launches."""

import math
import os
import re
from pathlib import Path

import pytest

from support import ROOT, Glim
from support.kernel_resources import launches_of, planned_launches, read_reports
from support.model_configs import dense, dsa, flash

COMPILED = os.environ.get("GLIM_REPORTS", "").split()
pytestmark = pytest.mark.skipif(not COMPILED, reason="`scripts/test resources` runs these")

# The code that a release has for each architecture. Then its limits, from the CUDA Programming Guide and the tuning
# guides and not from glim's own table: KiB of shared memory in a block, and blocks in a cluster.
ARCHITECTURES = {
    80: (80, 163, 1), 86: (80, 99, 1), 89: (89, 99, 1), 90: (90, 227, 16),
    100: (100, 227, 16), 103: (100, 227, 16), 120: (120, 99, 8), 121: (121, 99, 8),
}  # fmt: skip
BLOCK_THREADS, BLOCK_REGISTERS = 1024, 65536

CARDS = re.findall(r'\{"(\S+)", +NVIDIA\((\d+)\)', (ROOT / "src/ops/gpu_capabilities.c").read_text())
FORMATS = re.findall(r'(?:FAMILY|MEMBER)\(X,.*"(\w+)"', (ROOT / "src/weights/formats.h").read_text())

REAL = {"vocab_size": 154880, "num_nextn_predict_layers": 1}
FLASH, DSA = flash("KF", REAL | {"n_routed_experts": 288}), dsa("FS", REAL | {"n_routed_experts": 256})
MTP = ["--spec-method", "mtp", "--spec-tokens", 3]
SETTINGS = [
    MTP,
    ["-tp", 2, "--kv-cache-dtype", "fp8"],
    ["-tp", 4],
    ["--deterministic"],
    ["-tp", 8, "--kv-cache-dtype", "fp8", *MTP],
    ["-tp", 8, "-dcp", 8],
    ["-dp", 8, "-ep"],
    ["--spec-method", "ngram", "--spec-tokens", 15],
]
DENSE = [
    dense(
        "Qwen3", {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    ),
    dense("Llama", {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}),
]

# The spills that remain, in bytes for each thread, by the architecture of the code. They are faults, and the test
# reports them as expected failures. Any other spill, or a larger one, fails it.
KNOWN_SPILLS = {
    "hopper/fused_moe_decode: router_and_shared": {90: 4},
    "hopper/quant_large_m_wgmma: quant_large_m<narrow_block>": {90: 20},
    "hopper/quant_large_m_wgmma: quant_large_m<wide_block>": {90: 16},
    "hopper/quant_rows: quant_rows<2>": {90: 32, 100: 28, 120: 24, 121: 24},
    "hopper/small_m_dense: stream_linear<true>": {90: 12, 100: 20},
    "hopper/small_m_experts: direct_down<true>": {90: 4, 100: 8},
    "hopper/small_m_experts: direct_gated<true>": {90: 8, 100: 4},
    "hopper/small_m_experts: grouped_gated<true>": {90: 12},
    "hopper/small_m_experts: separate_down<true, false>": {90: 4, 100: 4},
    "hopper/small_m_experts: separate_down<true, true>": {90: 12},
    "hopper/small_m_moe: chosen_gated<true>": {90: 12, 100: 12},
    "portable/sample: over_chunks<&count_chunks, 4>": {80: 8, 89: 8},
    "portable/sample: over_chunks<&sift_chunks, 3>": {80: 12, 89: 12, 90: 12},
    "portable/sample: over_chunks<&survey_chunk, 4>": {80: 4, 89: 4, 90: 4, 100: 8, 120: 4, 121: 4},
}  # fmt: skip


def in_format(config, name):
    formats = {key: name for key in ("experts", "experts_down", "matrices")}
    return config | {"quantization_config": {"quant_method": "dummy"} | formats}


@pytest.fixture(scope="module")
def folder(glim):
    return Path(glim.command[-1]).parent / "tests/ops/resources"


@pytest.fixture(scope="module", params=ARCHITECTURES, ids="sm_{}".format)
def arch(request):
    if str(ARCHITECTURES[request.param][0]) not in COMPILED:
        pytest.skip("its code was not compiled")
    return request.param


@pytest.fixture(scope="module")
def kernels(folder, arch):
    return read_reports(folder / f"sm_{ARCHITECTURES[arch][0]}")


@pytest.fixture(scope="module")
def program(folder):
    return Glim([str(folder / "glim_launches")], "cuda")


@pytest.fixture(scope="module")
def plan(program, arch, tmp_path_factory):
    model_folder = tmp_path_factory.mktemp("model")
    return lambda config, *flags: planned_launches(
        program, model_folder, config, "--arch", f"sm_{arch}", *flags
    )


@pytest.fixture(scope="module")
def chosen(program, plan, arch):
    """The launches that glim chooses by itself. Every kernel among them counts as hot."""
    cards = [name for name, number in CARDS if int(number) == arch]  # whose numbers of SMs differ
    assert cards and FORMATS
    return set().union(
        *(launches_of(program, "kernels", "--gpu", card) for card in cards),
        *(plan(model, *flags) for model in (FLASH, DSA) for flags in SETTINGS),
        *(plan(model) for model in DENSE),
        *(plan(in_format(DSA, name)) for name in ["bf16", *FORMATS]),
        plan(in_format(FLASH, "q4_k"), "--deterministic"),
    )


@pytest.fixture(scope="module")
def forced(plan):
    return set().union(
        *(plan(model, "--kernels", "portable") for model in (FLASH, DSA, in_format(DSA, "q4_k")))
    )


def registers_of(kernel, launch):
    """As cuda_occupancy.h counts them: 8 at a time for each thread, and for a multiple of 4 warps."""
    return 8 * math.ceil(kernel.n_registers / 8) * 128 * math.ceil(launch.n_threads / 128)


def test_every_launch_fits(arch, kernels, chosen, forced):
    launches = chosen | forced
    _, shared_kib, cluster_blocks = ARCHITECTURES[arch]
    assert {x.symbol for x in launches} - kernels.keys() == set(), "the release has no code for these"
    excesses = set()
    for launch in launches:
        kernel = kernels[launch.symbol]
        for what, need, limit in [
            ("bytes of shared memory", kernel.static_shared_bytes + launch.dynamic_shared_bytes, shared_kib << 10),
            ("registers", registers_of(kernel, launch), BLOCK_REGISTERS),
            ("threads", launch.n_threads, BLOCK_THREADS),
            ("blocks in a cluster", launch.cluster_blocks, cluster_blocks),
        ]:  # fmt: skip
            if need > limit:
                excesses.add(f"{kernel.name} needs {need} {what}, and there are {limit}")
    assert not excesses, "\n".join(sorted(excesses))


def test_no_hot_kernel_spills(arch, kernels, chosen):
    spills = {k.name: k.spilled_bytes for k in (kernels[x.symbol] for x in chosen) if k.spilled_bytes}
    known = {name: by_code.get(ARCHITECTURES[arch][0], 0) for name, by_code in KNOWN_SPILLS.items()}
    assert {name: n_bytes for name, n_bytes in spills.items() if n_bytes > known.get(name, 0)} == {}
    if spills:
        pytest.xfail("; ".join(f"{name} spills {n_bytes} bytes" for name, n_bytes in sorted(spills.items())))
