"""A subscriber to KV events, which keeps an index of a server's prefix cache as a router does."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import zmq

from .process import TIMEOUT_S, Server

PAGE = 64
PAGES, SNAPSHOTS = 0, 1  # the KV cache groups
ANY_PORT = "tcp://127.0.0.1:*"
END_OF_REPLAY = b"\xff" * 8

# Turns a batch into its time, its events as dictionaries, and its data-parallel rank.
Decoder = Callable[[bytes], Any]


def events_flags(**keys: object) -> list[str]:
    config = {"enable_kv_cache_events": True, "endpoint": ANY_PORT, "replay_endpoint": ANY_PORT}
    return ["--kv-events-config", json.dumps(config | keys)]


def endpoint_of(server: Server, purpose: str, rank: int = 0) -> str:
    return server.wait_for_log(rf"KV events of data-parallel rank {rank} are {purpose} at (\S+)")[1]


@contextmanager
def zmq_socket(kind: int) -> Iterator[Any]:
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.RCVTIMEO, int(1000 * TIMEOUT_S))
        yield socket


def replay(socket: Any, first: int) -> list[list[bytes]]:
    """The topic, the number and the payload of each batch that a DEALER socket is sent again."""
    socket.send_multipart([b"", first.to_bytes(8, "big")])
    messages = []
    while (frames := socket.recv_multipart()) != [b"", b"", END_OF_REPLAY, b""]:
        assert frames[0] == b""
        messages.append(frames[1:])
    return messages


class Index:
    """Knows blocks by what they contain, as a router must, and the server's hashes only from the events."""

    def __init__(self, socket: Any, rank: int, decode: Decoder) -> None:
        self.socket, self.rank, self.decode = socket, rank, decode
        self.n_batches = 0
        self.events: list[dict[str, Any]] = []
        self.hashes: dict[tuple[Any, ...], int] = {}  # by the parent's hash, the tokens and the extra keys
        self.blocks: set[tuple[str, int, int]] = set()  # the medium, the group and the hash

    def catch_up(self) -> None:
        for _, number, payload in replay(self.socket, self.n_batches):
            _, events, rank = self.decode(payload)
            assert (int.from_bytes(number, "big"), rank) == (self.n_batches, self.rank)
            self.n_batches += 1
            self.events += events
            for event in events:
                self.apply(event)

    def apply(self, event: dict[str, Any]) -> None:
        if event["type"] == "AllBlocksCleared":
            self.blocks.clear()
            return
        blocks = {(event["medium"], event["group_idx"], block) for block in event["block_hashes"]}
        if event["type"] == "BlockRemoved":
            assert blocks <= self.blocks
            self.blocks -= blocks
            return
        assert event["type"] == "BlockStored" and not blocks & self.blocks
        if (event["medium"], event["group_idx"]) == ("GPU", PAGES):
            self.learn_pages(event)
        self.blocks |= blocks

    def learn_pages(self, event: dict[str, Any]) -> None:
        parent = event["parent_block_hash"]
        assert parent is None or ("GPU", PAGES, parent) in self.blocks
        assert (event["block_size"], len(event["token_ids"])) == (PAGE, PAGE * len(event["block_hashes"]))
        for i, block in enumerate(event["block_hashes"]):
            ahead = event["lookahead_token_ids"][i] if event.get("lookahead_token_ids") else []
            tokens = (*event["token_ids"][i * PAGE : (i + 1) * PAGE], *ahead)
            extra = tuple(key if isinstance(key, str) else tuple(key) for key in event["extra_keys"][i] or [])
            assert self.hashes.setdefault((parent, tokens, extra), block) == block
            parent = block

    def has(self, group: int, block: int | None, media: Sequence[str]) -> bool:
        return any((medium, group, block) in self.blocks for medium in media)

    def cached_tokens(
        self,
        prompt: Sequence[int],
        *,
        salt: str | None = None,
        is_hybrid: bool = True,
        lookahead: int = 0,
        media: Sequence[str] = ("GPU", "CPU", "STORAGE"),
    ) -> int:
        """How many of a text prompt's tokens the server should find in its cache."""
        self.catch_up()
        block, n_cached = None, 0
        for end in range(PAGE, len(prompt), PAGE):
            extra = (salt,) if salt and end == PAGE else ()
            block = self.hashes.get((block, tuple(prompt[end - PAGE : end + lookahead]), extra))
            if not self.has(PAGES, block, media):
                break
            if not is_hybrid or self.has(SNAPSHOTS, block, media):
                n_cached = end
        return n_cached


@contextmanager
def index_of(server: Server, rank: int = 0, decode: Decoder = msgspec.msgpack.decode) -> Iterator[Index]:
    """It reads the replay socket, which has every batch that was published before a reply was sent."""
    with zmq_socket(zmq.DEALER) as socket:
        socket.connect(endpoint_of(server, "replayed", rank))
        yield Index(socket, rank, decode)
