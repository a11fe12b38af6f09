import pytest

from support.emulated import emulated


@pytest.fixture
def with_kernels(glim):
    """A build that has GPU kernels to choose from."""
    return emulated(glim) if "GPUs: none" in glim.run("--version").stdout else glim
