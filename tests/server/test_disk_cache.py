"""The prefix cache's disk tier across restarts of a real server."""

import shutil
import signal
import time

import pytest

from support import TINY
from support.layouts import tier_flags

FLASH = TINY / "tiny-flash"
PROMPT = [(7 * i) % 900 for i in range(200)]
CACHED = 192
SMALL = ["--enable-prompt-tokens-details", "--max-model-len", 256, "--max-num-seqs", 2, "--device", "cpu"]


def tiers(folder):
    return tier_flags(32 << 20, folder)


def ask(server, **fields):
    """The cached tokens, and the answer with its log-probabilities."""
    reply = server.post("/v1/completions", prompt=PROMPT, max_tokens=4, temperature=0, logprobs=2, **fields)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def wait_for_records(folder, kind, count):
    record_bytes = 88
    deadline = time.monotonic() + 60
    while (folder / f"glim-kv-cache/rank0-{kind}.index").stat().st_size < count * record_bytes:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_prefix_survives_a_kill_bit_for_bit_and_damage_costs_only_a_recompute(glim, tmp_path):
    flags = [*SMALL, "--deterministic", *tiers(tmp_path)]
    with glim.serve(FLASH, *flags, exit_status=-signal.SIGKILL) as server:
        n_cached, cold = ask(server)
        assert n_cached == 0
        wait_for_records(tmp_path, "pages", 3)
        wait_for_records(tmp_path, "snapshots", 1)
        server.stop(signal.SIGKILL)

    with glim.serve(FLASH, *flags) as server:
        assert ask(server) == (CACHED, cold)
        assert server.metric("prefix_cache_disk_hits_total") == CACHED
        assert ask(server, cache_salt="another tenant") == (0, cold)

    with (tmp_path / "glim-kv-cache/rank0-pages.data").open("r+b") as pages:
        pages.write(b"harm")
    with glim.serve(FLASH, *flags) as server:
        assert ask(server) == (0, cold)
        server.wait_for_log("cannot be read from the disk cache.*damaged")
    with glim.serve(FLASH, *flags) as server:
        assert ask(server) == (CACHED, cold)

    for number, other in enumerate([[], ["--deterministic", "--kv-cache-dtype", "fp8"]]):
        copy = shutil.copytree(tmp_path / "glim-kv-cache", tmp_path / str(number) / "glim-kv-cache").parent
        with glim.serve(FLASH, *SMALL, *other, *tiers(copy)) as server:
            assert ask(server)[0] == 0


@pytest.mark.heavy
def test_each_rank_keeps_its_own_part(glim, tmp_path):
    flags = [*SMALL, "-tp", 2, "-dp", 2, *tiers(tmp_path)]
    answers = []
    for _ in range(2):
        with glim.serve(FLASH, *flags) as server:
            answers.append(ask(server))
    assert answers == [(0, answers[0][1]), (CACHED, answers[0][1])]

    for file in tmp_path.glob("glim-kv-cache/rank[13]-*"):
        file.unlink()
    with glim.serve(FLASH, *flags) as server:
        assert ask(server) == answers[0]
