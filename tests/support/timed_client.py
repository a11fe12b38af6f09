"""A client that times streamed completions, on glim or on vLLM. One thread serves hundreds of streams, because it
only notes when bytes arrive and parses them once the stream has ended."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import aiohttp

# There is no seed, since vLLM samples seeded requests more slowly.
SAMPLING = {"temperature": 1, "top_p": 0.95, "ignore_eos": True}
SILENCE_TIMEOUT_S = 1800  # vLLM compiles kernels on their first use


@dataclass
class Completion:
    """Its times are those of time.perf_counter(). Read the cached properties only after it has ended."""

    sent_at: float = 0
    chunks: list[tuple[float, bytes]] = field(default_factory=list)
    has_begun: asyncio.Event = field(default_factory=asyncio.Event)

    @cached_property
    def events(self) -> list[tuple[float, Any]]:
        events, rest = [], b""
        for at, chunk in self.chunks:
            *texts, rest = (rest + chunk).split(b"\n\n")
            events += [(at, json.loads(text[6:])) for text in texts if text.startswith(b"data: {")]
        errors = [event for _, event in events if "error" in event]
        assert not errors, errors
        return events

    @cached_property
    def tokens(self) -> list[tuple[float, int]]:
        """Each token's time and id. The request must have had return_token_ids."""
        choices = [(at, choice) for at, event in self.events for choice in event["choices"]]
        return [(at, token) for at, choice in choices for token in choice.get("token_ids") or []]

    @property
    def times(self) -> list[float]:
        return [at for at, _ in self.tokens]

    @property
    def seconds(self) -> float:
        return self.chunks[-1][0] - self.sent_at

    @property
    def usage(self) -> dict[str, Any]:
        """This parses only the last event, and so does not delay the streams that are still running."""
        last = b"".join(chunk for _, chunk in self.chunks).rpartition(b"data: {")[2].partition(b"\n")[0]
        event = json.loads(b"{" + last)
        assert event.get("usage"), event
        return event["usage"]

    @property
    def n_cached(self) -> int:
        """The server must have --enable-prompt-tokens-details."""
        return (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def completion_request(prompt: list[int], max_tokens: int, **fields: Any) -> dict[str, Any]:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return SAMPLING | streaming | {"prompt": prompt, "max_tokens": max_tokens} | fields


@dataclass
class TimedClient:
    session: aiohttp.ClientSession
    vocab_size: int
    random: random.Random

    def random_tokens(self, count: int) -> list[int]:
        return self.random.choices(range(self.vocab_size), k=count)

    async def complete(
        self, prompt: list[int], max_tokens: int, into: Completion | None = None, **fields: Any
    ) -> Completion:
        """`into` lets the caller watch the completion, and keep what has arrived if it cancels this task."""
        completion = into or Completion()
        body = json.dumps(completion_request(prompt, max_tokens, **fields)).encode()
        completion.sent_at = time.perf_counter()
        try:
            async with self.session.post("/v1/completions", data=body) as reply:
                assert reply.status == 200, await reply.text()
                async for chunk in reply.content.iter_any():
                    completion.chunks.append((time.perf_counter(), chunk))
                    completion.has_begun.set()
        finally:
            completion.has_begun.set()
        n_expected = max_tokens * fields.get("n", 1)
        assert completion.usage["completion_tokens"] == n_expected, completion.usage
        return completion

    @asynccontextmanager
    async def streams(self, count: int, max_tokens: int) -> AsyncIterator[list[Completion]]:
        """Keeps so many requests decoding, from before the block begins until it ends."""
        completions = [Completion() for _ in range(count)]
        tasks = [
            asyncio.create_task(self.complete(self.random_tokens(16), max_tokens, c, return_token_ids=True))
            for c in completions
        ]
        try:
            for completion in completions:
                await completion.has_begun.wait()
            yield completions
            assert not [task.result() for task in tasks if task.done()], "a stream ran out of tokens"
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def timed_client(url: str, vocab_size: int, seed: str = "") -> AsyncIterator[TimedClient]:
    # Each request has a new connection, because a server may close an idle one just as it is used again.
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_read=SILENCE_TIMEOUT_S),
        headers={"Content-Type": "application/json"},
    ) as session:
        yield TimedClient(session, vocab_size, random.Random(seed))
