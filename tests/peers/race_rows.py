"""The rows of the race against vLLM. Each is a model, the server's limits, and a workload that yields one time."""

import asyncio
import json
import statistics
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from support.bench_models import DSA_WIDE, FLASH_DEEP, FLASH_WIDE, BenchModel
from support.timed_client import Completion, TimedClient

Run = dict[str, Any]  # "seconds", and any details

N_WARM_UP_STEPS = 8


@dataclass(frozen=True)
class Decode:
    n_streams: int
    n_prompt: int = 1024
    n_output: int = 256
    n_runs = 3

    @property
    def description(self) -> str:
        return f"A decode step, {self.n_streams} × {self.n_prompt:,}"

    def toy(self) -> "Decode":
        return Decode(min(self.n_streams, 3), 24, 200)

    async def run(self, client: TimedClient) -> Run:
        prompts = [client.random_tokens(self.n_prompt) for _ in range(self.n_streams)]
        streams = await asyncio.gather(
            *(client.complete(prompt, self.n_output, return_token_ids=True) for prompt in prompts)
        )
        return {"seconds": step_seconds([stream.times for stream in streams])}


def step_seconds(streams: list[list[float]]) -> float:
    """The time for a token while every stream is decoding, from the times of each stream's tokens."""
    begin, end = max(times[N_WARM_UP_STEPS] for times in streams), min(times[-1] for times in streams)
    steps = []
    for times in streams:
        # Tokens may arrive together, so this counts them from one arrival to another.
        n_by_arrival = {at: n for n, at in enumerate(times) if begin <= at <= end}
        assert len(n_by_arrival) > 1, (
            "the streams never decoded all at once, so the server had too little cache"
        )
        first, last = min(n_by_arrival), max(n_by_arrival)
        steps.append((last - first) / (n_by_arrival[last] - n_by_arrival[first]))
    return statistics.median(steps)


@dataclass(frozen=True)
class Prefill:
    n_prompt: int
    n_runs = 5

    @property
    def description(self) -> str:
        return f"Prefill of {self.n_prompt:,}"

    def toy(self) -> "Prefill":
        return Prefill(min(self.n_prompt, 100))

    async def run(self, client: TimedClient) -> Run:
        completion = await client.complete(client.random_tokens(self.n_prompt), 1)
        assert completion.n_cached == 0
        return {"seconds": completion.seconds}


@dataclass(frozen=True)
class Clients:
    n_clients: int
    n_tokens: int
    n_runs = 2

    @property
    def description(self) -> str:
        return f"{self.n_clients} clients, {self.n_tokens:,} in and {self.n_tokens:,} out"

    def toy(self) -> "Clients":
        return Clients(3, 16)

    async def run(self, client: TimedClient) -> Run:
        prompts = [client.random_tokens(self.n_tokens) for _ in range(self.n_clients)]
        start = time.perf_counter()
        await asyncio.gather(*(client.complete(prompt, self.n_tokens) for prompt in prompts))
        return {"seconds": time.perf_counter() - start}


@dataclass(frozen=True)
class Sessions:
    """Each turn adds some tokens to its session's history, sends all of that, and appends what is generated."""

    description: str
    n_system: int
    lengths: list[list[tuple[int, int]]]  # for each session and turn, the tokens added and those generated
    n_runs = 1

    @property
    def longest(self) -> int:
        return self.n_system + max(sum(map(sum, session)) for session in self.lengths)

    def toy(self) -> "Sessions":
        lengths = [[(added // 500 + 2, output // 50) for added, output in s[:3]] for s in self.lengths[:2]]
        return Sessions(self.description, 128, lengths)

    async def run(self, client: TimedClient) -> Run:
        system = client.random_tokens(self.n_system)
        sessions = [[(client.random_tokens(added), output) for added, output in s] for s in self.lengths]
        completions: list[Completion] = []

        async def converse(turns: list[tuple[list[int], int]]) -> None:
            history = list(system)
            for added, n_output in turns:
                history += added
                completion = await client.complete(history, n_output, return_token_ids=True)
                assert len(completion.tokens) == n_output
                history += [token for _, token in completion.tokens]
                completions.append(completion)

        start = time.perf_counter()
        await asyncio.gather(*map(converse, sessions))
        return {
            "seconds": time.perf_counter() - start,
            "median_first_token_seconds": statistics.median(c.times[0] - c.sent_at for c in completions),
            "prompt_tokens": sum(c.usage["prompt_tokens"] for c in completions),
            "cached_tokens": sum(c.n_cached for c in completions),
        }


SHORT_SESSIONS = Sessions("Short agent trace, 16 sessions", 8000, [[(4000, 150), *[(1000, 150)] * 5]] * 16)


def bench_sessions(glim: Path) -> Sessions:
    """The sessions of `glim bench agents`."""
    command = [glim, "bench", "agents@16", "--print-sessions"]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    lengths = [[(t["added_tokens"], t["output_tokens"]) for t in session] for session in plan["trace"]]
    return Sessions("`agents`, 16 sessions", plan["system_tokens"], lengths)


@dataclass(frozen=True)
class Setup:
    """Consecutive rows with equal setups share a server."""

    model: BenchModel
    max_num_seqs: int
    max_model_len: int = 32768
    n_drafts: int = 0

    @property
    def flags(self) -> list[object]:
        limits = ["--max-model-len", self.max_model_len, "--max-num-seqs", self.max_num_seqs]
        return [*limits, "--max-num-batched-tokens", 8192, "--enable-prefix-caching"]


@dataclass(frozen=True)
class Row:
    setup: Setup
    kind: str
    work: Decode | Prefill | Clients | Sessions

    @property
    def name(self) -> str:
        return f"{self.setup.model.name}/{self.kind}"

    @property
    def description(self) -> str:
        return self.work.description + (f", {self.setup.n_drafts} MTP drafts" if self.setup.n_drafts else "")

    def toy(self) -> "Row":
        setup = replace(self.setup, model=self.setup.model.toy(), max_num_seqs=4, max_model_len=1024)
        return Row(setup, self.kind, self.work.toy())


def all_rows(glim: Path) -> list[Row]:
    agents, rows = bench_sessions(glim), []
    for model, streams in ((FLASH_DEEP, [1, 4]), (FLASH_WIDE, [16, 128]), (DSA_WIDE, [1, 4, 16, 128])):
        short = Setup(model, max(16, *streams))
        rows += [Row(short, f"decode-{n}", Decode(n)) for n in streams]
        if short.max_num_seqs >= 64:
            rows.append(Row(short, "clients-64", Clients(64, 1024)))
        rows += [Row(short, "prefill-8192", Prefill(8192)), Row(short, "agents-short", SHORT_SESSIONS)]
        long = Setup(model, 16, (agents.longest // 8192 + 1) * 8192)
        rows += [Row(long, "agents", agents), Row(replace(long, n_drafts=3), "agents-mtp", agents)]
    return rows
