"""The builds of glim whose GPU is emulated, which lie beside the program under test."""

from pathlib import Path

import pytest

from .process import Glim


def emulated(glim: Glim, vendor: str = "nvidia", environment: str = "") -> Glim:
    name, device = {"nvidia": ("glim_emulated", "cuda"), "amd": ("glim_emulated_amd", "rocm")}[vendor]
    program = Path(glim.command[-1]).parent / "tests/ops" / name
    if not program.exists():
        pytest.skip(f"{name} is not part of this build")
    return Glim([*(["env", environment] if environment else []), str(program)], device)
