"""Compares glim and its kernels with other projects on a Hopper GPU.

The tests assert that results agree, and print ratios of speed. Pass `-s` to see those.
"""

from pathlib import Path

import pytest

# These start whole servers. On the CPU, a second glim stands in for vLLM.
SERVER_TESTS = ["test_race.py", "test_vllm_agreement.py"]


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--device") != "cuda" and collection_path.name not in SERVER_TESTS) or None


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
def seeded(request):
    if request.path.name in SERVER_TESTS:
        return
    request.getfixturevalue("ops")
    import torch

    torch.manual_seed(1)
