"""Options and fixtures for every test that runs the glim program."""

import os
import shlex
from pathlib import Path

import pytest

from support import ROOT, Glim


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where glim runs its models")
    parser.addoption("--kernels", help="the kernels that every server is made to use, such as portable")
    parser.addoption("--emulate-arch", help="the GPU architecture that every server is made to emulate")
    parser.addoption(
        "--command-prefix", default="", help="words to put before glim's command, such as compute-sanitizer"
    )


@pytest.fixture(scope="session")
def glim(pytestconfig: pytest.Config) -> Glim:
    """The program in the folder that GLIM_BUILD names, or in build/."""
    program = Path(os.environ.get("GLIM_BUILD", ROOT / "build")).resolve() / "glim"
    if not program.exists():
        pytest.fail(f"{program} is not built", pytrace=False)
    prefix = shlex.split(pytestconfig.getoption("--command-prefix"))
    options = (pytestconfig.getoption(name) for name in ("--device", "--kernels", "--emulate-arch"))
    return Glim([*prefix, str(program)], *options)


@pytest.fixture(scope="session")
def faulty_glim(glim: Glim) -> Glim:
    """The program with the kernels of cli/faulty_kernels.c."""
    return Glim([str(Path(glim.command[-1]).parent / "tests/cli/faulty_glim")], "cpu")
