"""`glim kernels` and `glim selftest`, and whole models on the emulated GPUs."""

import re

import pytest

from support import TINY
from support.emulated import emulated
from support.expected import all_cases, text_cases

SMALL = ["--max-model-len", 256, "--max-num-seqs", 1, "--max-num-batched-tokens", 96]
PLANTED = "GLIM_EMULATOR_SHUFFLES_32=1"


def listing(program, *flags):
    """{(operation, kernel): what the listing says of it}"""
    result = program.run("kernels", *flags)
    assert result.returncode == 0, result.stderr
    found, operation = {}, ""
    for name, kernel, verdict in re.findall(r"^(\w*) +(\w+/\w+) +(.*)$", result.stdout, re.M):
        operation = name or operation
        found[operation, kernel] = verdict
    return found


def test_every_kernel_is_reachable(with_kernels):
    cards = [listing(with_kernels, "--arch", arch) for arch in ("sm_90", "sm_80", "sm_121", "gfx942")]
    assert len(cards[0]) > 30
    assert [key for key in cards[0] if all("unused" in card[key] for card in cards)] == []


def test_amd_gets_the_portable_tier_and_is_told_why(with_kernels):
    """The smallest decode step has one token, the smallest verify step two, and the smallest image four."""
    for (_, kernel), verdict in listing(with_kernels, "--arch", "gfx942").items():
        assert re.match(
            r"[124]-\d+ rows" if kernel.startswith("portable/") else "unused: it needs", verdict
        ), kernel


@pytest.mark.parametrize(
    ("arch", "has_fp8", "has_clusters", "has_large_memory"),
    [
        ("sm_80", False, False, False),
        ("sm_89", True, False, False),
        ("sm_100", True, True, True),
        ("sm_120", True, True, False),
    ],
)
def test_other_nvidia_cards_get_the_tuned_kernels_that_they_can_run(
    with_kernels, arch, has_fp8, has_clusters, has_large_memory
):
    found = listing(with_kernels, "--arch", arch)
    used = {key for key, verdict in found.items() if "unused" not in verdict}
    for operation in ("linear", "mlp", "experts"):
        few = "rows" if operation == "experts" and has_clusters else "mma"
        assert {(operation, f"hopper/{name}") for name in ("stream", few, "tiles", "dequant_mma")} <= used
        assert found[operation, "hopper/wgmma"] == "unused: it needs wgmma, which only Hopper has"
    assert {("kda", "hopper/chunked"), ("select", "hopper/select"), ("attend", "hopper/mma")} <= used
    assert (("moe", "hopper/stream") in used) == (has_large_memory or not has_fp8)
    assert (("moe", "hopper/row") in used) == has_fp8
    assert (("mix", "hopper/row") in used) == has_clusters
    assert (("experts", "hopper/packed") in used) == has_large_memory


def test_a_gpu_stands_in_only_for_a_lesser_one(glim):
    gpu = emulated(glim)
    lowered = listing(gpu, "--emulate-arch", "sm_86:48")
    assert lowered["mix", "hopper/row"] == "unused: it needs clusters of blocks"
    assert "unused" not in listing(gpu)["mix", "hopper/row"]
    for program, target, cause in [
        (gpu, "sm_90", "cannot stand in for sm_90, for lack of wgmma"),
        (gpu, "sm_120:133", "must be from 1 to 132"),
        (gpu, "sm_120:", "must be from 1 to 132"),
        (gpu, "gfx942", "only an NVIDIA GPU can stand in for another"),
        (gpu, "ampere", "unknown GPU architecture 'ampere'"),
        (emulated(glim, "amd"), "sm_80", "only an NVIDIA GPU can stand in for another"),
    ]:
        result = program.run("kernels", "--emulate-arch", target)
        assert result.returncode == 1
        assert cause in result.stderr


def test_a_choice_can_be_forced_unless_it_is_impossible(with_kernels):
    forced = listing(with_kernels, "--arch", "sm_90", "--kernels", "portable,select=hopper")
    assert [key for key in forced if not key[1].startswith("portable/")] == [("select", "hopper/select")]
    for flags, cause in [
        (["--arch", "sm_121", "--kernels", "attend=hopper/wgmma"], "it needs wgmma"),
        (["--arch", "sm_70"], "unknown GPU architecture 'sm_70'; there are sm_80"),
        (["sm_90"], "takes only options"),
    ]:
        result = with_kernels.run("kernels", *flags)
        assert result.returncode != 0
        assert cause in result.stderr


def test_the_selftest_needs_a_gpu(glim):
    result = glim.run("selftest", "--device", "cpu")
    assert result.returncode == 1
    assert "no GPU to test" in result.stderr


@pytest.mark.heavy
def test_the_selftest_reports_a_planted_32_lane_assumption_and_serve_refuses(glim):
    faulty = emulated(glim, "amd", PLANTED)
    result = faulty.run("selftest")
    assert result.returncode == 1
    assert re.search(r"^an emulated AMD GPU: gfx942, 304 multiprocessors", result.stdout, re.M)
    assert re.search(r"^read_out +portable/read_out +0 +1 ", result.stdout, re.M)
    assert re.search(r"^rotate +portable/rotate +[1-9] +0 ", result.stdout, re.M)
    result = faulty.run("serve", TINY / "tiny-dsa", "--port", 0, *SMALL)
    assert result.returncode == 1
    assert "kernels give wrong results on an emulated AMD GPU" in result.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("vendor", "model"),
    [
        ("nvidia", "tiny-flash"),
        ("amd", "tiny-dsa"),
        pytest.param("nvidia", "tiny-dsa", marks=pytest.mark.extended),
        pytest.param("amd", "tiny-flash", marks=pytest.mark.extended),
    ],
)
def test_whole_models_answer_and_draft_on_the_portable_tier(glim, vendor, model):
    drafts = '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}'
    flags = [
        "--kernels",
        "portable",
        "--speculative-config",
        drafts,
        "--kv-cache-dtype",
        "fp8" if vendor == "amd" else "auto",
    ]
    with emulated(glim, vendor).serve(TINY / model, *SMALL, *flags) as server:
        assert "hopper/" not in server.log
        assert ("tests its kernels first" in server.log) == (vendor == "amd")
        for name in ("china", "needle-8"):
            case = text_cases(model)[name]
            ids = case["output_ids"][:8]
            reply = server.post(
                "/v1/completions",
                prompt=case["prompt_ids"],
                temperature=0,
                max_tokens=len(ids),
                return_token_ids=True,
                logprobs=0,
            )
            assert reply["choices"][0]["token_ids"] == ids
            best = [row[0][1] for row in case["top_logprobs"][:8]]
            assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(best, abs=0.15)
        assert re.search(
            r"spec_decode_num_accepted_tokens_total\{.*\} [1-9]", server.http.get("/metrics").text
        )


@pytest.mark.extended
def test_an_image_is_seen_on_an_emulated_gpu(glim):
    case = all_cases("tiny-flash")["picture-blue"]
    with emulated(glim).serve(TINY / "tiny-flash", *SMALL, "--enforce-eager") as server:
        reply = server.post(
            "/v1/chat/completions", **case["request"], temperature=0, return_token_ids=True, max_tokens=24
        )
    assert reply["choices"][0]["token_ids"] == case["output_ids"]
