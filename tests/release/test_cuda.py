"""The build for NVIDIA, with the real CUDA runtime on a machine that has no driver."""

import contextlib
import ctypes

import pytest


def test_the_missing_driver_is_named(glim):
    if "GPUs: CUDA" not in glim.run("--version").stdout:
        pytest.skip("GLIM_BUILD must name a build with CUDA")
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("this machine has a driver")
    result = glim.run("selftest", "--device", "cuda")
    assert result.returncode == 1
    assert "no NVIDIA driver is installed" in result.stderr
