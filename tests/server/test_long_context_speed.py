"""Benchmarks of what a long conversation costs its neighbours. They print ratios beside their goals, and assert no time.

    pytest -s --device cuda tests/server/test_long_context_speed.py

On a GPU the model is `flash-deep` with random weights, and the conversation has 128k tokens. On the CPU both are tiny.
"""

import asyncio
import itertools
import json
import math
import statistics
import time
import timeit
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import TINY
from support.bench_models import FLASH_DEEP, write_config
from support.connections import encode, send, wait_for_state
from support.model_configs import text_config
from support.tools import user

pytest.importorskip("aiohttp")

from support.timed_client import timed_client  # noqa: E402

pytestmark = pytest.mark.benchmark

PAGE, N_STREAMS, N_SAMPLES, N_RUNS = 64, 4, 8, 5


@dataclass(frozen=True)
class Rig:
    folder: Path
    vocab_size: int
    n_long: int
    step_tokens: int
    n_stream_tokens: int  # more than a stream can generate during a benchmark
    host_gibibytes: float

    @property
    def flags(self):
        flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--language-model-only"]
        flags += [
            "--enable-prompt-tokens-details",
            "--max-num-seqs",
            16,
            "--max-num-batched-tokens",
            self.step_tokens,
        ]
        return [*flags, "--max-model-len", max(self.n_long, self.n_stream_tokens) + 2 * PAGE]

    def measure(self, server, benchmark):
        async def main():
            async with timed_client(server.url, self.vocab_size) as client:
                return await benchmark(client)

        return asyncio.run(main())


@pytest.fixture
def rig(glim, tmp_path):
    if glim.is_sanitized:
        pytest.skip("times mean nothing under sanitizers")
    is_gpu = glim.device == "cuda"
    config = (FLASH_DEEP if is_gpu else FLASH_DEEP.toy()).config()
    sizes = (128 << 10, 8192, 8192, 16) if is_gpu else (8192, 256, 8192, 0.25)
    return Rig(write_config(tmp_path, config), text_config(config)["vocab_size"], *sizes)


def gaps_within(streams, begin, end):
    """The gaps between a stream's tokens that overlap this time."""
    pairs = [pair for stream in streams for pair in itertools.pairwise(stream.times)]
    return [later - earlier for earlier, later in pairs if later > begin and earlier < end]


async def quiet_second():
    begin = time.perf_counter()
    await asyncio.sleep(1)
    return begin, time.perf_counter()


def mean_gap(streams, windows):
    return statistics.fmean(gap for window in windows for gap in gaps_within(streams, *window))


def window_of(completion):
    return completion.sent_at, completion.sent_at + completion.seconds


async def short_requests_during(client, long_prefill, pause):
    """The times to first token of requests that arrive at random moments, and end, while that task runs."""
    waits = []
    while not long_prefill.done():
        await asyncio.sleep(client.random.uniform(pause, 2 * pause))
        short = await client.complete(client.random_tokens(32), 1)
        if not long_prefill.done():
            waits.append(short.seconds)
    await long_prefill
    return waits


def describe_waits(waits, step):
    median, worst = statistics.median(waits), max(waits)
    return (
        f"median {1e3 * median:.0f} ms or {median / step:.1f} steps, worst {1e3 * worst:.0f} ms or "
        f"{worst / step:.1f} steps, of {len(waits)} requests (goal: 2 steps)"
    )


def test_neighbours_of_a_long_prefill(glim, rig):
    async def benchmark(client):
        def prefill():
            return asyncio.create_task(client.complete(client.random_tokens(rig.n_long), 1))

        await client.complete(client.random_tokens(2 * rig.step_tokens), 1)
        alone = (await prefill()).seconds
        idle_waits = await short_requests_during(client, prefill(), alone / 16)
        async with client.streams(N_STREAMS, rig.n_stream_tokens) as streams:
            before, long, after = await quiet_second(), await prefill(), await quiet_second()
            busy_waits = await short_requests_during(client, prefill(), alone / 16)

        decode_step = mean_gap(streams, [before, after])
        gaps = gaps_within(streams, *window_of(long))
        own_work = decode_step * len(gaps) / N_STREAMS
        full_step = alone / math.ceil(rig.n_long / rig.step_tokens)
        print(
            f"\nA prefill of {rig.n_long} tokens takes {alone:.2f} s alone, in steps of {1e3 * full_step:.0f} ms."
            f"\n  A short request behind it: {describe_waits(idle_waits, full_step)}"
            f"\nBeside {N_STREAMS} streams it takes {long.seconds:.2f} s, of which {own_work:.2f} s is their own work."
            f"\n  The rest is {(long.seconds - own_work) / alone:.2f} times its time alone (goal: 1.3)"
            f"\n  Their gaps: {1e3 * decode_step:.1f} ms without it; median {1e3 * statistics.median(gaps):.0f} ms and "
            f"worst {1e3 * max(gaps):.0f} ms beside it (goal on a GPU: 100 ms)"
            f"\n  A short request behind it: {describe_waits(busy_waits, statistics.fmean(gaps))}"
        )

    with glim.serve(rig.folder, *rig.flags) as server:
        rig.measure(server, benchmark)


def test_eight_samples_against_one(glim, rig):
    async def benchmark(client):
        for length in (rig.step_tokens // 4, rig.step_tokens, rig.n_long):
            n_runs, times = 1 if length == rig.n_long else N_RUNS, {1: [], N_SAMPLES: []}
            for n in [1, N_SAMPLES] * n_runs:
                times[n].append((await client.complete(client.random_tokens(length), 1, n=n)).seconds)
            one, eight = map(statistics.median, times.values())
            print(
                f"\nA prompt of {length} takes {1e3 * one:.0f} ms, and with n: 8 {eight / one:.2f} times that (goal: 1.2)",
                end="",
            )

    with glim.serve(rig.folder, *rig.flags) as server:
        rig.measure(server, benchmark)


def test_drafts_beside_a_long_prefill(glim, rig):
    """Random weights accept no drafts, so this uses the tiny model, whose MTP layer has learnt to count."""
    drafting = {"method": "mtp", "num_speculative_tokens": 3}
    flags = ["--max-model-len", "256K", "--max-num-seqs", 4, "--speculative-config", json.dumps(drafting)]
    flags += ["--max-num-batched-tokens", 256]

    def n_accepted():
        before = server.metric("spec_decode_num_accepted_tokens_total")
        server.post("/v1/chat/completions", messages=user("Count to 99"), temperature=0)
        return server.metric("spec_decode_num_accepted_tokens_total") - before

    # The prefill needs about ten times as many steps as the answer, and is abandoned after it.
    long = {"prompt": [7 + i % 800 for i in range(250_000)], "max_tokens": 1, "stream": True}
    with glim.serve(TINY / "tiny-flash", *flags) as server:
        alone = n_accepted()
        with send(server, encode(long)):
            wait_for_state(server, lambda state: state["running"] == 1)
            beside = n_accepted()
            is_unfinished = server.metric("num_requests_running") >= 1
    assert is_unfinished, "the prefill ended before the answer did"
    print(
        f"\n{beside:.0f} drafts were accepted beside a prefill and {alone:.0f} alone: {beside / alone:.2f} times as many (goal: 1)"
    )


def upload_rate(device, n_bytes):
    """In bytes a second, for one plain copy from pinned memory. On the CPU it is a copy within host memory."""
    if device == "cuda":
        torch = pytest.importorskip("torch", reason="measuring the upload rate needs torch")
        source = torch.ones(n_bytes, dtype=torch.uint8, pin_memory=True)
        target = source.cuda()

        def copy():
            target.copy_(source)
            torch.cuda.synchronize()
    else:
        source, target = bytearray(b"x" * n_bytes), bytearray(n_bytes)

        def copy():
            target[:] = source

    return n_bytes / min(timeit.repeat(copy, number=1, repeat=N_RUNS))


def bytes_per_token(server):
    """From the memory plan in the log."""
    size, unit, n_tokens = server.wait_for_log(r"cache +([\d.]+) ([MG]B) +for (\d+) tokens").groups()
    return float(size) * {"MB": 1e6, "GB": 1e9}[unit] / int(n_tokens)


def test_a_conversation_returns_from_host_memory(glim, rig):
    """The GPU's cache holds less than two conversations, so three evict each other. Each return is followed by the same request,
    which finds its prefix on the GPU and so takes the time of everything but the copy."""
    n_pages = 2 * rig.n_long // PAGE

    async def take_turns(client, prompts):
        turns = []
        for prompt in prompts * N_RUNS:
            before = await asyncio.to_thread(server.metric, "prefix_cache_host_hits_total")
            returned = await client.complete(prompt, 1)
            n_copied = await asyncio.to_thread(server.metric, "prefix_cache_host_hits_total") - before
            resident = await client.complete(prompt, 1)
            assert returned.n_cached == resident.n_cached == rig.n_long and n_copied > 0
            turns.append((n_copied, returned, resident))
        return turns

    async def benchmark(client):
        prompts = [client.random_tokens(rig.n_long + 1) for _ in range(3)]
        for prompt in prompts:
            await client.complete(prompt, 1)
        turns = await take_turns(client, prompts)
        n_copied = statistics.median(n for n, _, _ in turns)
        seconds = statistics.median(a.seconds for _, a, _ in turns) - statistics.median(
            b.seconds for _, _, b in turns
        )
        n_bytes = n_copied * bytes_per_token(server)
        share = f"{n_bytes / seconds / plain_rate:.0%}" if seconds > 0 else "too little time to give a share"
        print(
            f"\n{n_copied:.0f} of {rig.n_long} tokens, or {n_bytes / 1e6:.0f} MB, come back in {1e3 * seconds:.1f} ms: "
            f"{share} of a plain copy's {plain_rate / 1e9:.1f} GB/s (goal: 70%)"
        )

        async with client.streams(N_STREAMS, rig.n_stream_tokens) as streams:
            before, turns, after = (
                await quiet_second(),
                await take_turns(client, prompts),
                await quiet_second(),
            )
        _, returns, repeats = zip(*turns, strict=True)

        def loss_during(requests):
            return 1 - mean_gap(streams, [before, after]) / mean_gap(streams, map(window_of, requests))

        print(
            f"{N_STREAMS} streams lose {loss_during(returns):.1%} of their speed meanwhile (goal: 10%), "
            f"and {loss_during(repeats):.1%} to a request whose prefix is on the GPU"
        )

    plain_rate = upload_rate(glim.device, (1 << 30) if glim.device == "cuda" else (64 << 20))
    flags = ["--num-gpu-blocks-override", n_pages, "--kv-offloading-size", rig.host_gibibytes]
    with glim.serve(rig.folder, *rig.flags, *flags) as server:
        rig.measure(server, benchmark)
