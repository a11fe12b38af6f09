"""`--report` prints one piece of Markdown for an issue."""

import re

import pytest

from support import ROOT
from support.emulated import emulated


def sections(report):
    return dict(re.findall(r"^#### ([^\n]+)\n\n```text\n(.*?)^```$", report, re.M | re.S))


@pytest.mark.heavy
def test_the_report_has_the_machine_and_the_benchmark_and_nothing_private(glim):
    result = glim.run("selftest", "--report", "--device", "cpu")
    found = sections(result.stdout)
    assert (result.returncode, result.stderr, list(found)) == (0, "", ["Build and machine", "Benchmark"])
    assert found["Build and machine"].startswith(glim.run("--version").stdout)
    assert re.findall(r"^(toy-\w+) +[\d.]+ ", found["Benchmark"], re.M) == ["toy-decode", "toy-prefill"]
    assert str(ROOT) not in result.stdout


def test_a_part_that_fails_is_reported(glim):
    result = glim.run("bench", "deep", "--report", "--device", "cpu")
    assert result.returncode == 1
    assert "error: the workload deep needs a GPU" in sections(result.stdout)["Benchmark"]


@pytest.mark.extended
def test_a_gpu_without_cublaslt_reports_both_parts(glim):
    result = emulated(glim, "amd").run("bench", "toy-decode", "--report", timeout=1800)
    found = sections(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "Passed" in found["Self-test"]
    assert "There are no floors" in found["Benchmark"]
    assert re.search(r"^toy-decode +[\d.]+ ", found["Benchmark"], re.M)
