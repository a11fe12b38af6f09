"""The build for AMD, against the real HIP runtime on a machine with no AMD GPU."""

import ctypes.util
import os

import pytest

from support import TINY


@pytest.mark.parametrize("command", [["selftest"], ["serve", TINY / "tiny-flash", "--port", 0]])
def test_the_missing_gpu_is_named(glim, command):
    if "GPUs: HIP" not in glim.run("--version").stdout:
        pytest.skip("GLIM_BUILD must name what `make rocm` built")
    if not ctypes.util.find_library("amdhip64") or os.path.exists("/dev/kfd"):
        pytest.skip("this needs the HIP runtime, and no GPU for it")
    result = glim.run(*command, "--device", "rocm")
    assert result.returncode == 1
    assert "HIP finds no GPU: " in result.stderr
