"""Lists every socket that servers listen on, in network namespaces that hold nothing but those servers."""

import os
import random
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from support import ROOT, Glim
from support.certificates import write_certificate
from support.handovers import FLASH, NEEDLES, SIZES, assert_right, redeem, ticket_for
from support.layouts import JOINING, transfer_flags, wait_until
from support.namespaces import in_namespaces

NEAR, FAR, UNASKED = "10.77.0.1", "10.77.0.2", "10.88.0.1"
ANY_ADDRESS = r"listening on http://\S+:(\d+)"
SCRIPT = """
import sys
from support import Glim
from cluster import test_listening_sockets
getattr(test_listening_sockets, sys.argv[1])(Glim([sys.argv[2]], "cpu"))
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    "scenario",
    [
        "tensor_parallel_across_hosts",
        "prefill_and_decode",
        pytest.param("a_pipeline_with_every_optional_service", marks=pytest.mark.extended),
    ],
)
def test_each_socket_is_where_it_was_asked_for_and_needs_proof(glim, scenario):
    if glim.device != "cpu":
        pytest.skip("NCCL has sockets of its own")
    command = [*in_namespaces(), sys.executable, "-c", SCRIPT, scenario, glim.command[-1]]
    subprocess.run(command, cwd=ROOT / "tests", timeout=240, check=True)


# ---- The rest runs in a network namespace of its own ----


@contextmanager
def second_host():
    """Makes another namespace at the far end of a virtual cable, and yields the start of a command that runs there.

    It has an IPC namespace of its own too, so that UCX cannot reach it through shared memory.
    """
    with subprocess.Popen(["unshare", "--net", "--ipc", "cat"], stdin=subprocess.PIPE) as holder:
        wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "cat\n")
        there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net", f"--ipc=/proc/{holder.pid}/ns/ipc"]
        commands = [
            ([], f"link add near type veth peer name far netns {holder.pid}"),
            ([], f"address add {NEAR}/24 dev near"),
            ([], "link add spare type veth peer name spare-end"),
            ([], f"address add {UNASKED}/24 dev spare"),
            *(([], f"link set {name} up") for name in ("near", "spare", "spare-end")),
            (there, f"address add {FAR}/24 dev far"),
            *((there, f"link set {name} up") for name in ("far", "lo")),
        ]
        for prefix, words in commands:
            subprocess.run([*prefix, "ip", *words.split()], check=True)
        for show in (["ip", "link", "show", "near"], [*there, "ip", "link", "show", "far"]):
            wait_until(lambda show=show: b"state UP" in subprocess.check_output(show))
        yield [*there, "unshare", "--mount", "sh", "-c", 'mount -t sysfs none /sys && exec "$@"', "sh"]


def listening(prefix=()):
    """Every TCP and UDP socket and every Unix stream socket that takes connections, as `ss` lists them."""
    rows = subprocess.check_output([*prefix, "ss", "-Hlntux"], text=True).splitlines()
    return {(row[0], row[4]) for row in map(str.split, rows) if row[0] != "u_dgr"}


def tcp(*addresses):
    return {("tcp", f"{host}:{port}") for host, port in addresses}


def assert_tells_a_stranger_nothing(address):
    with socket.create_connection(address, 30) as stranger, suppress(ConnectionResetError):
        assert len(stranger.recv(16, socket.MSG_WAITALL)) == 16
        stranger.sendall(random.Random(1).randbytes(4096))
        assert stranger.makefile("rb").read().strip(b"\0") in (b"", b"\1")


def at(server, host):
    server.http.base_url = httpx.URL(f"http://{host}:{server.port}")
    return server


def tensor_parallel_across_hosts(glim):
    with second_host() as there:
        with glim.serve(FLASH, *SIZES, "-tp", 2) as server:
            assert listening() == tcp(("127.0.0.1", server.port))

        os.environ["GLIM_CLUSTER_KEY"] = "secret"
        flags = [
            *SIZES,
            "-tp",
            2,
            "--nnodes",
            2,
            "--master-addr",
            NEAR,
            "--master-port",
            29501,
            "--port",
            8000,
        ]
        with glim.serve(FLASH, *flags, ready=r"more ranks at \S+ port (\d+)") as leader:
            assert listening() == tcp(("127.0.0.1", 8000), (NEAR, 29501))
            assert_tells_a_stranger_nothing((NEAR, 29501))
            # A host with another layout would end the leader if it had the key.
            intruder = Glim([*there, "env", "GLIM_CLUSTER_KEY=guess", *glim.command], "cpu")
            headless = [*flags, "--node-rank", 1, "--headless"]
            assert intruder.run("serve", FLASH, "--device", "cpu", *headless, "-tp", 4).returncode == 1

            with Glim([*there, *glim.command], "cpu").serve(FLASH, *headless, ready=JOINING) as second:
                leader.wait_for_log(ANY_ADDRESS)
                assert (listening(), listening(there)) == (tcp(("127.0.0.1", 8000)), set())
                leader.port = 8000
                assert_right(redeem(at(leader, "127.0.0.1"), None), is_fetched=False)
                assert leader.stop() == second.process.wait(30) == 0


def a_pipeline_with_every_optional_service(glim):
    """No request is traced, so the collector's address is never used."""
    with second_host(), tempfile.TemporaryDirectory() as folder:
        certificate, key = write_certificate(Path(folder), "server")
        flags = [*SIZES, "-pp", 2, "-tp", 2, "--ssl-certfile", certificate, "--ssl-keyfile", key]
        flags += ["--otlp-traces-endpoint", "http://127.0.0.1:4317", "--server-dev-mode"]
        flags += ["--kv-events-config.enable_kv_cache_events", "true"]
        flags += ["--kv-events-config.replay_endpoint", f"tcp://{NEAR}:5600"]
        with glim.serve(FLASH, *flags) as server:
            assert listening() == tcp(("127.0.0.1", server.port), ("127.0.0.1", 5557), (NEAR, 5600))


def prefill_and_decode(glim):
    flags = [*SIZES, "--dtype", "float32"]
    producer = ["-tp", 4, "--host", FAR, *transfer_flags("kv_producer", kv_ip=FAR, kv_port=5600)]
    consumer = ["-tp", 4, *transfer_flags("kv_consumer", kv_ip=NEAR)]
    with (
        second_host() as there,
        Glim([*there, *glim.command], "cpu").serve(FLASH, *flags, *producer, ready=ANY_ADDRESS) as prefill,
        glim.serve(FLASH, *flags, *consumer) as decode,
    ):
        sources = [(FAR, 5600 + rank) for rank in range(4)]
        for case in NEEDLES:
            params = ticket_for(at(prefill, FAR), case)
            for address in sources:
                assert_tells_a_stranger_nothing(address)
            assert_right(redeem(decode, params, case), case)
        assert listening(there) == tcp((FAR, prefill.port), *sources)
        assert listening() == tcp(("127.0.0.1", decode.port))
        prefill.wait_for_log(f"decode server at {NEAR} use TCP, since UCX cannot reach it", timeout=10)
