"""Where the tests' inputs are."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TINY = ROOT / "tiny"


def shared_path(name: str) -> Path:
    """A path in the `shared` folder beside the checkout. Skips the test if it is absent."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path
