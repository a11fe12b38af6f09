"""`glim check` against the tiny models, on correct kernels and on those of faulty_kernels.c."""

import re

import pytest

from support import TINY
from support.expected import MODELS

pytestmark = pytest.mark.heavy

SMALL = ["--max-model-len", "2K", "--max-num-seqs", 2, "--num-gpu-blocks-override", 64]


def verdicts(result):
    return re.findall(r"^  (\S+)", result.stdout, re.MULTILINE)


@pytest.fixture
def serve_with_fault(faulty_glim):
    return lambda model, fault, *flags: faulty_glim.serve(
        TINY / model, *SMALL, "--kernels", f"faulty/{fault}", *flags
    )


@pytest.mark.parametrize(("model", "cache"), [("tiny-flash", "auto"), ("tiny-dsa", "fp8")])
def test_a_healthy_server_passes(glim, model, cache):
    with glim.serve(TINY / model, *SMALL, "--kv-cache-dtype", cache, "--api-key", "secret") as server:
        result = glim.run("check", server.url, "--api-key", "secret")
    assert (result.returncode, verdicts(result), result.stderr) == (0, ["ok"] * 7, "")
    assert all(int(distance) > 4 * 128 for distance in re.findall(r"~(\d+) tokens back", result.stdout))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("fault", ["recent-window", "lost-rows", "stale-scales"])
def test_a_server_that_loses_context_fails_though_it_knows_the_capitals(glim, serve_with_fault, model, fault):
    with serve_with_fault(model, fault, "--kv-cache-dtype", "fp8") as server:
        result = glim.run("check", server.url, "--max-tokens", 64)
    assert (result.returncode, verdicts(result)[:4]) == (1, ["ok"] * 4)
    assert {"CONTEXT-BLIND", "UNFINISHED"} & set(verdicts(result)[4:])


def test_a_fault_that_changes_no_answer_is_found_against_a_sound_server(glim, serve_with_fault):
    short = ["--max-model-len", 512]
    with glim.serve(TINY / "tiny-dsa", *short, "--device", "cpu") as sound:
        assert verdicts(glim.run("check", sound.url, "--against", sound.url)) == ["ok"] * 14 + ["same"] * 7
        with serve_with_fault("tiny-dsa", "softmax-scale") as faulty:
            result = glim.run("check", sound.url, "--against", faulty.url)
    assert (result.returncode, verdicts(result)[:15]) == (0, ["ok"] * 14 + ["PARTED"])
    assert re.search(
        r"France +log-probabilities diverge at token \d+, by .*; the same \d+ tokens", result.stdout
    )
