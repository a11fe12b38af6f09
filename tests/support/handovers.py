"""Plays the router between a prefill and a decode server, and stands in for a bad network between them."""

import copy
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from .expected import text_cases
from .layouts import transfer_flags
from .paths import TINY
from .process import Glim, Server

Json = dict[str, Any]

FLASH = TINY / "tiny-flash"
SIZES = ["--max-model-len", 1024, "--max-num-seqs", 4, "--enable-prompt-tokens-details"]
PREFILL: Json = {
    "max_tokens": 1,
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None},
}
NEEDLES = [text_cases("tiny-flash")[name] for name in ("needle-40", "needle-8")]
NEEDLE, SHORT = NEEDLES


def body_of(case: Json) -> Json:
    return {"prompt": case["prompt_ids"], "temperature": 0, "max_tokens": 100, "return_token_ids": True}


def ticket_for(server: Server, case: Json = NEEDLE, **fields: object) -> Any:
    return server.post("/v1/completions", **body_of(case) | PREFILL | fields)["kv_transfer_params"]


def redeem(
    server: Server, params: Json | None, case: Json = NEEDLE, timeout: float = 120, **fields: object
) -> httpx.Response:
    body = body_of(case) | {"kv_transfer_params": params} | fields
    return server.http.post("/v1/completions", json=body, timeout=timeout)


def assert_right(reply: httpx.Response, case: Json = NEEDLE, *, is_fetched: bool = True) -> None:
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["token_ids"] == case["output_ids"]
    n_cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert n_cached == is_fetched * (len(case["prompt_ids"]) - 1)


def assert_fails(reply: httpx.Response, words: str, status: int = 500) -> None:
    assert (reply.status_code, words in reply.text) == (status, True), reply.text


def over_tcp(glim: Glim) -> Glim:
    """A server that this starts moves state over glim's own socket, as between hosts without RDMA."""
    return Glim(["env", "UCX_TLS=tcp", *glim.command], glim.device, glim.kernels)


@contextmanager
def prefill_server(glim: Glim, *flags: object, extra: Json | None = None) -> Iterator[Server]:
    role = transfer_flags("kv_producer", extra=extra)
    with glim.serve(FLASH, *SIZES, *flags, *role, "--shutdown-timeout", 0) as server:
        yield server


@contextmanager
def pair(
    glim: Glim,
    *flags: object,
    policy: str = "fail",
    extra: Json | None = None,
    second: Path = FLASH,
    theirs: Sequence[object] = (),
) -> Iterator[tuple[Server, Server]]:
    """A prefill and a decode server. `second` is the latter's model, and `theirs` are flags for it alone."""
    with (
        prefill_server(glim, *flags, extra=extra) as prefill,
        glim.serve(second, *SIZES, *flags, *theirs, *transfer_flags("kv_consumer", policy)) as decode,
    ):
        yield prefill, decode


@contextmanager
def through_proxy(
    params: Json,
    offset: int = 0,
    interfere: Callable[[bytes], bytes] = bytes,
    record: bytearray | None = None,
) -> Iterator[Json]:
    """Yields the same ticket with a proxy as its source.

    The proxy passes the byte at that offset of what the source sends through `interfere`, which may block.
    It appends whatever follows that byte to `record`.
    """
    params = copy.deepcopy(params)
    source = params["tickets"][0]["sources"][0]
    address = (source["host"], source["port"])
    sockets: list[socket.socket] = []
    threads: list[threading.Thread] = []

    def forward(origin: socket.socket, target: socket.socket, offset: int | None) -> None:
        with suppress(OSError):
            while offset and (data := origin.recv(min(offset, 1 << 16))):
                target.sendall(data)
                offset -= len(data)
            if offset == 0 and (data := origin.recv(1)):
                target.sendall(interfere(data))
            while data := origin.recv(1 << 16):
                if record is not None and offset is not None:
                    record.extend(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept() -> None:
        with suppress(OSError):
            while True:
                sockets.append(reader := listener.accept()[0])
                sockets.append(upstream := socket.create_connection(address))
                for arguments in [(reader, upstream, None), (upstream, reader, offset)]:
                    threads.append(threading.Thread(target=forward, args=arguments, daemon=True))
                    threads[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        source["port"] = listener.getsockname()[1]
        acceptor = threading.Thread(target=accept)
        acceptor.start()
        try:
            yield params
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()
            for connection in sockets:
                with connection, suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
