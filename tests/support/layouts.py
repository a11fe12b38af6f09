"""Starts a model on several ranks, hosts or servers, all on loopback."""

import json
import os
import socket
import string
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httpx

from .process import Glim, Server

JOINING = r"joining the leader at \S+ port (\d+)"
FIRST_PORT, PORTS_PER_WORKER = 12000, 100
PORT_OFFSETS = cycle(range(PORTS_PER_WORKER))


def free_port() -> int:
    """For a server that starts later. The port is below Linux's ephemeral range, from which any connection
    of another test could take it meanwhile, and each of pytest's workers has ports of its own."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for offset in islice(PORT_OFFSETS, PORTS_PER_WORKER):
        port = FIRST_PORT + worker % 128 * PORTS_PER_WORKER + offset
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("all of this worker's ports are in use")


def rank_flags(glim: Glim, layout: str, n_hosts: int = 1) -> list[object]:
    """For a layout such as tp4-pp2-dp2-ep. On a GPU all the ranks share it, and leave room for other servers."""
    flags: list[object] = []
    n_ranks = 1
    for word in layout.split("-"):
        name = word.rstrip(string.digits)
        size = word.removeprefix(name)
        flags += [f"-{name}", size] if size else [f"-{name}"]
        n_ranks *= int(size) if name in ("tp", "pp", "dp") else 1
    n_ranks //= n_hosts
    return flags if glim.device == "cpu" else [*flags, "--rank-devices", ",".join("0" * n_ranks)]


def transfer_flags(
    role: str, policy: str = "fail", extra: dict[str, Any] | None = None, **keys: object
) -> list[object]:
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": policy, **keys}
    return ["--kv-transfer-config", json.dumps(config | {"kv_connector_extra_config": extra or {}})]


def tier_flags(host_bytes: int, folder: Path | None = None, disk_bytes: int = 64 << 20) -> list[str]:
    """For a prefix cache in host memory, and with a folder on the disk too."""
    extra: dict[str, Any] = {"cpu_bytes_to_use": host_bytes}
    if folder:
        disk = {"type": "fs", "root_dir": str(folder), "max_bytes": disk_bytes}
        extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [disk]}
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return ["--kv-transfer-config", json.dumps(config)]


def children_of(server: Server) -> list[int]:
    pid = server.process.pid
    return [int(x) for x in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def listening_ports(pids: Sequence[int]) -> set[tuple[str, int]]:
    """The TCP addresses that these processes listen on."""
    sockets = {
        os.path.realpath(fd).rpartition("/")[2] for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()
    }
    found = set()
    for name, family in [("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)]:
        table = Path(f"/proc/{pids[0]}/net/{name}")
        for row in map(str.split, table.read_text().splitlines()[1:] if table.exists() else []):
            if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                host, port = row[1].split(":")
                words = b"".join(bytes.fromhex(host[i : i + 8])[::-1] for i in range(0, len(host), 8))
                found.add((socket.inet_ntop(family, words), int(port, 16)))
    return found


def wait_until(condition: Any, seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true in time"
        time.sleep(0.02)


def holds_nothing(server: Server) -> bool:
    state = server.http.get("/health").json()
    return bool((state["free_pages"], state["free_slots"]) == (state["pages"], state["slots"]))


@contextmanager
def two_hosts(
    glim: Glim, model: Path, *flags: object, exit_status: int | None = 0
) -> Iterator[tuple[Server, Server]]:
    """Yields the leader and the headless host. The latter must exit when the leader does."""
    flags = (*flags, "--nnodes", 2, "--master-port", free_port())
    with glim.serve(
        model, *flags, "--node-rank", 1, "--headless", ready=JOINING, exit_status=exit_status
    ) as second:
        with glim.serve(model, *flags, exit_status=exit_status) as leader:
            yield leader, second
        second.process.wait(30)


class Router(Server):
    """vllm-router, as its package has it, in front of a prefill and a decode server."""

    def __init__(self, prefill: str, decode: str, *flags: str) -> None:
        port = free_port()
        command = [
            sys.executable,
            "-m",
            "vllm_router.launch_router",
            "--policy",
            "round_robin",
            "--vllm-pd-disaggregation",
        ]
        command += [
            "--prefill",
            prefill,
            "--decode",
            decode,
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "--log-level",
            "error",
        ]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        command += ["--intra-node-data-parallel-size", "1", "--worker-startup-check-interval", "1", *flags]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=self.url, timeout=300, trust_env=False, limits=httpx.Limits(max_connections=None)
        )

    def _is_up(self) -> bool:
        assert self.process.poll() is None
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def __enter__(self) -> "Router":
        try:
            wait_until(self._is_up, 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *details: object) -> None:
        self.http.close()
        self.process.kill()
        self.process.wait()


@contextmanager
def deployed(
    glim: Glim, model: Path, layout: str, flags: Sequence[object]
) -> Iterator[tuple[Server, list[Server]]]:
    """Yields the endpoint for clients, and glim's servers. "hosts:A" spreads layout A over two, and "A>B" is prefill and decode."""
    with ExitStack() as stack:
        if layout.startswith("hosts:"):
            servers = [
                stack.enter_context(two_hosts(glim, model, *flags, *rank_flags(glim, layout[6:], 2)))[0]
            ]
        elif ">" in layout:
            servers = [
                stack.enter_context(glim.serve(model, *flags, *rank_flags(glim, side), *transfer_flags(role)))
                for side, role in zip(layout.split(">"), ["kv_producer", "kv_consumer"], strict=True)
            ]
        else:
            servers = [stack.enter_context(glim.serve(model, *flags, *rank_flags(glim, layout)))]
        yield stack.enter_context(Router(*(x.url for x in servers))) if ">" in layout else servers[0], servers
        for server in servers:
            wait_until(lambda server=server: holds_nothing(server))
