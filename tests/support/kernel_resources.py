"""What the compiler says that each kernel needs, and the launches that a dry run would make."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .model_configs import Config
from .process import Glim


@dataclass(frozen=True)
class Kernel:
    name: str  # such as "hopper/kda_scan: kda_scan<3>"
    n_registers: int
    static_shared_bytes: int
    spilled_bytes: int  # stored by the kernel, and by the functions that it calls


@dataclass(frozen=True)
class Launch:
    symbol: str
    n_threads: int
    dynamic_shared_bytes: int
    cluster_blocks: int


def _short_names(symbols: list[str]) -> list[str]:
    names = subprocess.run(["c++filt", "--no-params", *symbols], check=True, capture_output=True, text=True)
    return names.stdout.replace("(anonymous namespace)::", "").splitlines()


def parse_report(file: str, text: str) -> dict[str, Kernel]:
    """The kernels in the output of `ptxas --verbose`, by their symbols."""
    parts = re.split(r"Compiling entry function '(\w+)'", text)
    symbols, entries = parts[1::2], parts[2::2]
    kernels = {}
    for symbol, name, entry in zip(symbols, _short_names(symbols) if symbols else [], entries, strict=True):
        (registers,) = re.findall(r"Used (\d+) registers", entry)
        shared = re.findall(r"(\d+) bytes smem", entry)
        own_spills, *others = map(int, re.findall(r"(\d+) bytes spill stores", entry))
        kernels[symbol] = Kernel(
            f"{file}: {name}", int(registers), sum(map(int, shared)), own_spills + sum(others)
        )
    return kernels


def read_reports(folder: Path) -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {}
    for path in map(Path, (folder / "reports").read_text().splitlines()):
        kernels |= parse_report(f"{path.parent.name}/{path.stem}", path.read_text())
    return kernels


def launches_of(program: Glim, *args: object) -> set[Launch]:
    result = program.run(*args)
    assert result.returncode == 0, (args, result.stderr)
    found = re.findall(r"^launch (\w+) (\d+) (\d+) (\d+)$", result.stdout, re.M)
    assert found, args
    return {Launch(symbol, *map(int, numbers)) for symbol, *numbers in found}


def planned_launches(program: Glim, folder: Path, config: Config, *flags: object) -> set[Launch]:
    """Those of every batch size, on a card that is given enough memory."""
    (folder / "config.json").write_text(json.dumps(config))
    usual = ["--load-format", "dummy", "--skip-tokenizer-init", "--gpu-memory", 1000]
    return launches_of(program, "plan", folder, *usual, *flags)
