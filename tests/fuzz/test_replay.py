"""Runs each fuzzer's seeds once, and what it has found, which is kept in findings/TARGET."""

import subprocess
from pathlib import Path

from fuzz.seeds import write_seeds
from support import ROOT


def test_seeds_and_findings_do_no_harm(glim, tmp_path):
    write_seeds(tmp_path)
    program = Path(glim.command[-1]).parent / "tests/fuzz/fuzz"
    for seeds in tmp_path.iterdir():
        files = [*seeds.iterdir(), *(Path(__file__).parent / "findings" / seeds.name).glob("*")]
        result = subprocess.run(
            [program, f"--target={seeds.name}", *files],
            cwd=ROOT,
            capture_output=True,
            timeout=120,
            check=False,
        )
        assert result.returncode == 0, (seeds.name, result.stderr.decode(errors="replace"))
