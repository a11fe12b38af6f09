"""Starts glim or vLLM with one command line. glim accepts the flags that only tune vLLM, and ignores them."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from support.layouts import free_port

VLLM_COMMAND = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
START_TIMEOUT_S, STOP_TIMEOUT_S = 1800, 60
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENGINE_READY_TIMEOUT_S": str(START_TIMEOUT_S),
    # vLLM's warm-up would compile many kernels that are never used. `enable_jit_warmup` below is its other half.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
COMMON_FLAGS = [
    "--host", "127.0.0.1", "--skip-tokenizer-init", "--language-model-only", "--enable-prompt-tokens-details",
    "--max-cudagraph-capture-size", "512", "--kernel-config", json.dumps({"enable_jit_warmup": False}),
]  # fmt: skip


@dataclass(frozen=True)
class RunningServer:
    url: str
    http: httpx.Client
    log_file: Path


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    is_glim: bool
    extra_flags: Sequence[str] = ()

    def arguments(self, flags: Sequence[object], n_drafts: int = 0) -> list[str]:
        arguments = [*COMMON_FLAGS, *map(str, flags), *self.extra_flags]
        if n_drafts > 0:
            # vLLM always drafts. glim would stop once it saw that a random model's drafts are rejected.
            always = {"adaptive": False} if self.is_glim else {}
            config = {"method": "mtp", "num_speculative_tokens": n_drafts} | always
            arguments += ["--speculative-config", json.dumps(config)]
        return arguments

    @contextmanager
    def serve(self, model: Path, arguments: Sequence[str], log_file: Path) -> Iterator[RunningServer]:
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        with (
            log_file.open("wb") as log,
            httpx.Client(base_url=url, timeout=START_TIMEOUT_S, trust_env=False) as http,
        ):
            process = subprocess.Popen(
                [*self.command, "serve", str(model), "--port", str(port), *arguments],
                env=os.environ | ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            try:
                wait_until_healthy(process, http)
                yield RunningServer(url, http, log_file)
            except BaseException:
                print(
                    f"The end of {log_file}:\n{log_file.read_text(errors='replace')[-6000:]}", file=sys.stderr
                )
                raise
            finally:
                stop(process)


def wait_until_healthy(process: subprocess.Popen[bytes], http: httpx.Client) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if http.get("/health", timeout=5).is_success:
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"the server was not ready after {START_TIMEOUT_S} s")
        time.sleep(0.1)
    raise RuntimeError(f"the server exited with status {process.returncode} before it was ready")


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
