"""Compares glim's kernels with other projects' on a Hopper GPU.

The tests assert that results agree, and print ratios of speed. Pass `-s` to see those.
"""

from pathlib import Path

import pytest


def pytest_ignore_collect(config):
    return config.getoption("--device") != "cuda" or None


@pytest.fixture(scope="session")
def ops(glim):
    import torch

    from peers.operations import Operations

    operations = Operations(Path(glim.command[-1]).parent / "tests/peers/libglim_operations.so")
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    torch.cuda.set_stream(torch.cuda.ExternalStream(operations.stream))
    return operations


@pytest.fixture(autouse=True)
def seeded(ops):
    import torch

    torch.manual_seed(1)
