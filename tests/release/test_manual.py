"""What the README and the manual say."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support import ROOT, TINY, Server

pytestmark = pytest.mark.heavy

README = (ROOT / "README.md").read_text()


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout


def test_the_page_of_flags_is_what_the_program_writes(glim):
    """To renew it: build/glim manual markdown > docs/flags.md"""
    assert (ROOT / "docs/flags.md").read_text() == glim.run("manual", "markdown").stdout


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), TINY / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], page.name


def test_the_readmes_demo_answers_its_question(glim, monkeypatch):
    """The demo's `make` finds the build under test up to date. test_clean_roots.py has it start from nothing."""
    monkeypatch.setenv("BUILD", str(Path(glim.command[-1]).parent))
    (demo,) = re.findall(r"^(\S+) +# builds glim and serves", README, re.M)
    (curl,) = re.findall(r"^curl .*", README, re.M)
    server = Server([str(ROOT / demo), "--port", "0"])
    try:
        reply = run(*shlex.split(curl.replace("127.0.0.1:8000", server.url)), "--silent", "--noproxy", "*")
    finally:
        server.stop()
    assert "122" in json.loads(reply)["choices"][0]["message"]["content"]


def test_the_readmes_other_commands_work(glim):
    model = TINY / "tiny-flash"
    assert re.findall(r"^build/glim (\w+) MODEL", README, re.M) == ["plan", "serve"]
    assert "concurrency" in glim.run("plan", model).stdout
    assert "122" in glim.run("chat", model, stdin="What is 59+63?\n").stdout
    # CI itself runs what these stand for.
    for target in re.findall(r"`make (\w+)`", README):
        run("make", "--dry-run", target)
