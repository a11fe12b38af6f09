"""scripts/figures.py, which writes the performance page from the benchmark's reports."""

import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support import ROOT

pytestmark = pytest.mark.heavy


def run_figures(docs):
    return subprocess.run(
        [sys.executable, ROOT / "scripts/figures.py", "--docs", docs],
        capture_output=True,
        text=True,
        check=False,
    )


def bench(glim, *arguments):
    result = glim.run("bench", *arguments, "--json", "--device", "cpu")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_tables_follow_the_reports_and_name_what_a_model_lacks(glim, tmp_path):
    default = bench(glim, "toy-decode", "toy-decode@1", "toy-decode@2", "prefill:toy@9")
    deterministic = bench(glim, "toy-decode", "--deterministic")
    default["workloads"][0]["seconds"] = 0.003
    deterministic["workloads"][0]["seconds"] = 0.004
    default["workloads"][3]["seconds"] = 0.005
    for workload in default["workloads"][1:3]:
        workload["name"] = workload["name"].replace("toy", "wide")
    card = tmp_path / "figures/cpu"
    card.mkdir(parents=True)
    (card / "default.json").write_text(json.dumps(default))
    (card / "deterministic.json").write_text(json.dumps(deterministic))
    shutil.copy(ROOT / "docs/performance.md", tmp_path)

    assert run_figures(tmp_path).stderr == ""
    page = (tmp_path / "performance.md").read_text()
    model = "`toy-decode`|Flash, **4 of 45 layers**, 8 of 288 experts"
    assert re.search(re.escape(f"|{model}|Decode, 3 × ") + r"\d+\|3\.00\|", page)
    assert re.search(re.escape(f"|{model}|{default['device']}|4.00|") + r".*\|75\.0%\|", page)
    assert "`wide-decode@1`|" not in page
    assert f"|{default['device']}, at `{default['commit']}`|`toy`|\n|---|--:|\n|Prefill of 9|5.00|" in page
    assert len(ElementTree.parse(tmp_path / "throughput.svg").findall("{*}circle")) == 2

    earlier = shutil.copytree(card, card.with_name("cpu-earlier"))
    default["workloads"][0]["seconds"] = 0.007
    (earlier / "default.json").write_text(json.dumps(default))
    (earlier / "deterministic.json").unlink()
    assert run_figures(tmp_path).stderr == ""
    page = (tmp_path / "performance.md").read_text()
    assert re.search(re.escape(f"|{model}|Decode, 3 × ") + r"\d+\|3\.00\|", page)
    assert page.count(f"|{model}|Decode, 3 × ") == 1

    (card / "deterministic.json").write_text(json.dumps(deterministic | {"commit": "another"}))
    assert "one device and one commit" in run_figures(tmp_path).stderr
    assert (tmp_path / "performance.md").read_text() == page


def test_the_page_matches_the_stored_reports(tmp_path):
    if not (ROOT / "docs/figures").exists():
        pytest.skip("docs/figures holds no reports")
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    assert run_figures(docs).stderr == ""
    for name in ("performance.md", "throughput.svg"):
        assert (docs / name).read_text() == (ROOT / "docs" / name).read_text()
