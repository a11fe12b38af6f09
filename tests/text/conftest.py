"""Runs driver.c, which puts the text code behind a line of JSON."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support import ROOT
from support.grammars import Grammars


class Driver:
    class Refused(Exception):
        """Holds glim's error message."""

    def __init__(self, process):
        self.process = process

    def ask(self, **request):
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise self.Refused(reply["error"])
        return reply["result"]


@pytest.fixture(scope="module")
def driver():
    program = Path(os.environ.get("GLIM_BUILD", ROOT / "build")).resolve() / "tests/text/text_driver"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Driver(process)
    assert process.returncode == 0  # a sanitizer reports leaks here


@pytest.fixture(scope="module")
def grammars(driver):
    return Grammars(driver)
