"""Runs the real Claude Code and Codex, set up from the blocks of docs/agents.md."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

from support import ROOT

PAGE = (ROOT / "docs/agents.md").read_text()


def blocks(language, url="http://127.0.0.1:8000"):
    """The page's code blocks in one language, with the relay in place of the server."""
    found = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M)
    return [block.replace("http://127.0.0.1:8000", url) for block in found]


def program(package, path):
    return Path(find_spec(package).origin).parent / path


def run(command, project, **variables):
    """Runs a client with a new home folder, and with none of this machine's variables."""
    variables |= {"HOME": str(project.parent), "PATH": "/usr/bin:/bin"}
    result = subprocess.run(
        command,
        cwd=project,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=1500,
    )
    print(result.stdout[-1000:], result.stderr[-1000:])
    return result


def claude_code(url, project, *arguments):
    variables = dict(re.findall(r"^export (\w+)=(.*)", blocks("sh", url)[1], re.M))
    claude = program("claude_agent_sdk", "_bundled/claude")
    return run([claude, "--permission-mode", "acceptEdits", *arguments], project, **variables)


def codex(url, project, *arguments):
    home = project.parent / ".codex"
    if not home.exists():
        home.mkdir()
        (home / "config.toml").write_text(blocks("toml", url)[0])
        (home / "glim-models.json").write_text(blocks("json")[0])
    command = [program("codex_cli_bin", "bin/codex"), "exec", "--sandbox", "workspace-write"]
    return run([*command, *arguments], project, GLIM_KEY="KEY")
