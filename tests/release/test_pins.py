"""packaging/pins.txt against the build's list of packages, without the new roots that a release is tested in."""

import subprocess
from pathlib import Path

import pytest

from support import ROOT


def test_every_package_of_the_build_is_pinned_in_the_order_that_a_release_lists():
    if "VERSION_CODENAME=bookworm" not in Path("/etc/os-release").read_text():
        pytest.skip("the pins are Debian 12's")
    versions = subprocess.run([ROOT / "scripts/pins", "versions"], check=True, capture_output=True, text=True)
    pins = (ROOT / "packaging/pins.txt").read_text().splitlines()
    pinned = [pin.partition("=")[0] for pin in pins if not pin.startswith(("#", "llvm", "nvcc"))]
    assert [line.partition("=")[0] for line in versions.stdout.split()] == pinned
