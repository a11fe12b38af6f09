"""The real Claude Code and Codex, with a request that waits in the queue for longer than their idle timeouts."""

import os
import re
import subprocess
import time

import pytest

from agents.clients import blocks, program
from support import TINY
from support.connections import ENDLESS, encode, send, wait_for_state

pytestmark = pytest.mark.skipif("GLIM_AGENTS" not in os.environ, reason="tests/agents/run runs these")

# Both default to five minutes, and this is the least that Claude Code accepts.
IDLE_TIMEOUT_MS = 10_000
QUESTION = "What is the capital of France?"


def claude_code(url, _home):
    variables = dict(re.findall(r"^export (\w+)=(.*)", blocks("sh", url)[1], re.M))
    variables["CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS"] = str(IDLE_TIMEOUT_MS)
    return [program("claude_agent_sdk", "_bundled/claude"), "--bare", "--tools=", "-p", QUESTION], variables


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f"{blocks('toml', url)[0]}stream_idle_timeout_ms = {IDLE_TIMEOUT_MS}\n"
    )
    (home / ".codex/glim-models.json").write_text(blocks("json")[0])
    return [program("codex_cli_bin", "bin/codex"), "exec", "--skip-git-repo-check", QUESTION], {
        "GLIM_KEY": "KEY"
    }


@pytest.mark.parametrize("interval", [0, 2], ids=["silent", "keep-alives"])
@pytest.mark.parametrize("client", [claude_code, codex])
def test_only_a_silent_stream_is_given_up(glim, tmp_path, client, interval):
    flags = ["--served-model-name", "glm", "--max-model-len", "64K", "--max-num-seqs", 1]
    with (
        glim.serve(TINY / "tiny-flash", *flags, "--sse-keep-alive-interval", interval) as server,
        send(server, encode(ENDLESS | {"max_tokens": 60_000})),
    ):
        wait_for_state(server, lambda state: state["running"] == 1)
        command, variables = client(server.url, tmp_path)
        variables |= {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
        with subprocess.Popen(command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL) as agent:
            try:
                wait_for_state(server, lambda state: state["waiting"] > 0)
                time.sleep(2.5 * IDLE_TIMEOUT_MS / 1000)
                assert agent.poll() is None
                assert ("abandoned" in server.log) == (interval == 0), server.log
            finally:
                agent.kill()
