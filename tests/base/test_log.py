"""The server keeps serving whatever happens to its standard error."""

import fcntl
import os
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from support import TINY
from support.layouts import free_port, wait_until


@contextmanager
def serving(glim, stderr, redirection=""):
    port = free_port()
    flags = ["--device", "cpu", "--port", str(port), "--max-model-len", "256", "--max-num-seqs", "1"]
    command = [
        "sh",
        "-c",
        f'exec "$@" {redirection}',
        "sh",
        *glim.command,
        "serve",
        TINY / "tiny-flash",
        *flags,
    ]
    with (
        subprocess.Popen(command, stderr=stderr) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):

        def is_up():
            assert process.poll() is None
            with suppress(httpx.ConnectError):
                return client.get("/health").status_code == 200

        try:
            wait_until(is_up, 60)
            yield client
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def assert_answers(client):
    reply = client.post("/v1/completions", json={"prompt": "2+2=", "temperature": 0, "max_tokens": 1})
    assert reply.json()["choices"][0]["text"] == "4"


@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-", "2>/dev/full", ""])
def test_a_closed_or_broken_standard_error_changes_nothing(glim, redirection):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as broken, serving(glim, broken, redirection) as client:
        assert_answers(client)


def test_a_log_that_nobody_reads_stops_neither_requests_nor_the_exit(glim):
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as log, open(writer, "wb", 0) as pipe, serving(glim, pipe) as client:
        assert_answers(client)
        assert b"listening on" in log.read(1 << 20)
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        for _ in range(200):
            assert client.post("/v1/completions", json={"prompt": 1}).status_code == 400
        assert_answers(client)
