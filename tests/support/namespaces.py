"""Runs glim in user, mount and network namespaces of its own, where a test can play the administrator."""

import functools
import shutil
import subprocess

import pytest

from .process import Glim

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


@functools.cache
def _are_allowed() -> bool:
    probe = [*UNSHARE, "--net", "mount", "-t", "sysfs", "none", "/sys"]
    return bool(shutil.which("ip")) and subprocess.run(probe, check=False).returncode == 0


def in_namespaces(setup: str = "true", *, own_network: bool = True) -> list[str]:
    """The start of a command line that first runs the shell commands in `setup`. It skips the test if it cannot."""
    if not _are_allowed():
        pytest.skip("this host does not allow user namespaces")
    if own_network:
        # UCX finds network devices in /sys, which shows those of the namespace that mounted it.
        setup = f"mount -t sysfs none /sys && ip link set lo up && {setup}"
    return [*UNSHARE, *(["--net"] if own_network else []), "sh", "-c", f'{setup} && exec "$@"', "sh"]


def isolated(glim: Glim, setup: str = "true", *, own_network: bool = True) -> Glim:
    return Glim([*in_namespaces(setup, own_network=own_network), *glim.command], glim.device, glim.kernels)
