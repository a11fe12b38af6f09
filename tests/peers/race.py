#!/usr/bin/env python3
"""Times glim or vLLM on the same checkpoint files, with the same command line and the same client.

    tests/peers/race.py glim --out docs/figures/h200/race 'flash-wide/*'
    tests/peers/race.py vllm --out docs/figures/h200/race 'flash-wide/*'
    tests/peers/race.py vllm --out docs/figures/h200/race 'flash-wide/*' --moe-backend deep_gemm
    scripts/figures.py

Each row is saved as soon as it ends, beside those of earlier runs. GLIM_BUILD names glim's build folder. vLLM must be
importable by this interpreter.
"""

import argparse
import asyncio
import fnmatch
import importlib.metadata
import itertools
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pytest

sys.path[0] = str(Path(__file__).resolve().parents[1])

from peers.race_rows import Row, Run, Setup, all_rows  # noqa: E402
from peers.servers import VLLM_COMMAND, Program, RunningServer  # noqa: E402
from support import ROOT  # noqa: E402
from support.bench_models import sampler_for, write_weights  # noqa: E402
from support.model_configs import Config, text_config  # noqa: E402
from support.timed_client import timed_client  # noqa: E402

GLIM = Path(os.environ.get("GLIM_BUILD", ROOT / "build")).resolve() / "glim"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("server", choices=["glim", "vllm", "list"], help="`list` only prints the rows")
    add(
        "rows", nargs="*", default=["*"], help="names of rows, or patterns such as '*/agents'; by default all"
    )
    add("--out", type=Path, default=Path("build/race"), help="the folder for results (default: %(default)s)")
    add("--resume", action="store_true", help="skip the rows that this version of the server has there")
    add(
        "--moe-backend",
        default="auto",
        help="vLLM's experts, such as triton, deep_gemm or flashinfer_cutlass",
    )
    add("--flags", default="", help="more flags for the server, as in --flags='--target-step-ms -1'")
    add(
        "--scratch",
        type=Path,
        default=Path(tempfile.gettempdir()),
        help="where to make glim-race, which holds the logs and one checkpoint of up to 65 GB",
    )
    add(
        "--toy",
        action="store_true",
        help="try the race on the CPU, with tiny sizes and with glim in vLLM's place",
    )
    options = parser.parse_intermixed_args()
    if options.server == "glim" and options.moe_backend != "auto":
        parser.error("--moe-backend is only for vllm")
    return options


def choose_rows(patterns: list[str], is_toy: bool) -> list[Row]:
    rows = all_rows(GLIM)
    for pattern in patterns:
        if not fnmatch.filter((row.name for row in rows), pattern):
            sys.exit(f"race: no row matches {pattern!r}; `race.py list` prints them")
    chosen = [row for row in rows if any(fnmatch.fnmatch(row.name, pattern) for pattern in patterns)]
    return [row.toy() for row in chosen] if is_toy else chosen


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def version_of(program: Program) -> str:
    if program.is_glim:
        return "glim at commit `{}`".format(*re.findall(r"^commit: (.*)", output_of(GLIM, "--version"), re.M))
    vllm, torch, triton = map(importlib.metadata.version, ("vllm", "torch", "triton"))
    return f"vLLM {vllm} with PyTorch {torch} and Triton {triton}"


def draw_weights(folder: Path, config: Config, device: str) -> None:
    write_weights(folder, config, sampler_for(device))


def prepare_checkpoint(scratch: Path, setup: Setup, device: str) -> Path:
    """Keeps the checkpoint for the other server's run, until a row needs another model."""
    folder = scratch / "checkpoint" / setup.model.name
    if folder.parent.exists() and not folder.exists():
        shutil.rmtree(folder.parent)
    # A process of its own draws the weights, so that this one holds none of the GPU's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(draw_weights, folder, setup.model.config(has_mtp=setup.n_drafts > 0), device).result()
    os.sync()  # Writing the files back would otherwise compete with the first rows.
    return folder


async def time_row(row: Row, server: RunningServer) -> list[Run]:
    """Every run has new prompts. The first is not timed, since vLLM compiles kernels on their first use."""
    async with timed_client(
        server.url, text_config(row.setup.model.config())["vocab_size"], row.name
    ) as client:
        return [await row.work.run(client) for _ in range(1 + row.work.n_runs)][1:]


def read_rows(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {}


def save_row(file: Path, name: str, result: dict[str, Any]) -> None:
    unfinished = file.with_suffix(".unfinished")
    unfinished.write_text(json.dumps(read_rows(file) | {name: result}, indent=1) + "\n")
    unfinished.replace(file)


def race(options: argparse.Namespace, rows: list[Row]) -> None:
    is_glim = options.server == "glim" or options.toy
    device = "cpu" if options.toy else "cuda"
    flags = ["--moe-backend", options.moe_backend] if options.moe_backend != "auto" else []
    flags += (["--device", device] if is_glim else []) + shlex.split(options.flags)
    program = Program([str(GLIM)] if is_glim else VLLM_COMMAND, is_glim, flags)
    label = options.server if options.moe_backend == "auto" else f"vllm-{options.moe_backend}"
    file, scratch = options.out / f"{label}.json", options.scratch / "glim-race"
    for folder in (options.out, scratch):
        folder.mkdir(parents=True, exist_ok=True)
    card = "CPU" if options.toy else output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    origin = {"version": version_of(program), "device": card.splitlines()[0], "extra_flags": options.flags}
    if options.resume:
        saved = read_rows(file)
        rows = [row for row in rows if not origin.items() <= saved.get(row.name, {}).items()]

    for setup, group in itertools.groupby(rows, lambda row: row.setup):
        checkpoint = prepare_checkpoint(scratch, setup, device)
        arguments = program.arguments(setup.flags, setup.n_drafts)
        print(f"Starting {label} on {setup.model.name}, with its log in {scratch / label}.log", flush=True)
        with program.serve(checkpoint, arguments, scratch / f"{label}.log") as server:
            experts = re.findall(r"Using (\S+) Fp8 MoE backend", server.log_file.read_text(errors="replace"))
            for row in group:
                started_at = time.monotonic()
                runs = asyncio.run(time_row(row, server))
                seconds = statistics.median(run["seconds"] for run in runs)
                result = {
                    "model": setup.model.name,
                    "work": row.description,
                    "seconds": seconds,
                    "runs": runs,
                }
                result |= {"arguments": shlex.join(arguments), "moe_backends": sorted(set(experts))}
                save_row(file, row.name, origin | result)
                print(
                    f"{row.name}: {1e3 * seconds:,.2f} ms; the row took {time.monotonic() - started_at:.0f} s",
                    flush=True,
                )


def main() -> None:
    options = parse_arguments()
    rows = choose_rows(options.rows, options.toy)
    if options.server == "list":
        print("\n".join(f"{row.name:28} {row.description}" for row in rows))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit stops the server too
    try:
        race(options, rows)
    except pytest.skip.Exception as absent:
        sys.exit(f"race: {absent}")


if __name__ == "__main__":
    main()
