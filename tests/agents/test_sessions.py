"""The real Claude Code, Codex and pydantic-ai, set up from the blocks of docs/agents.md, on both tiny models."""

import json
import os
import shlex
import subprocess
from typing import Annotated

import pytest
from PIL import Image

from agents.clients import blocks, claude_code, codex
from agents.relay import LAST_WORDS, SUBAGENT_REPORT, SUBAGENT_TASK, Call, relayed
from support import TINY

pytestmark = pytest.mark.skipif("GLIM_AGENTS" not in os.environ, reason="tests/agents/run runs these")

TASK = "Tidy this project."
NOTE = 'It\'s a "draft":\n\t茶 costs $5 <b>\\'


@pytest.fixture(scope="module", params=["tiny-flash", "tiny-dsa"])
def server(glim, request):
    _, _, _, *flags = shlex.split(blocks("sh")[0].replace("-tp 4", ""))
    with glim.serve(TINY / request.param, *flags, "--max-num-seqs", 4) as running:
        yield running


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    red = Image.new("RGB", (56, 56), "red")
    red.save(folder / "red.png")
    red.save(folder / "report.pdf")
    return folder


def assert_completed(session, result):
    assert [(x.route, x.reply) for x in session.exchanges if x.status != 200] == []
    assert session.n_steps_taken == len(session.script)
    assert result.returncode == 0 and LAST_WORDS in result.stdout
    assert any(x.is_subagent for x in session.exchanges)
    assert SUBAGENT_REPORT in json.dumps(session.main_history())


def test_claude_code(server, project):
    note = {"file_path": str(project / "note.txt"), "content": NOTE}
    script = [
        Call("Read", {"file_path": str(project / "report.pdf")}),
        Call("Write", note, max_tokens=30),
        Call("Write", note),
        Call("Edit", {"file_path": note["file_path"], "old_string": "draft", "new_string": "report"}),
        Call("Agent", {"description": "Survey", "prompt": SUBAGENT_TASK, "subagent_type": "Explore"}),
    ]
    with relayed(server.url, TASK, script) as session:
        result = claude_code(session.url, project, "-p", f"{TASK} See @red.png")
    assert_completed(session, result)
    assert (project / "note.txt").read_text() == NOTE.replace("draft", "report")
    assert sum('"stop_reason":"max_tokens"' in x.reply for x in session.exchanges) == 1
    history = json.dumps(session.main_history())
    assert '"application/pdf"' in history and '"type": "image"' in history


def test_codex(server, project):
    lines = "".join(f"+{line}\n" for line in NOTE.splitlines())
    patch = f"*** Begin Patch\n*** Add File: note.txt\n{lines}*** End Patch\n"
    script = [
        Call("exec_command", {"cmd": "cat report.pdf"}),
        Call("view_image", {"path": str(project / "red.png")}),
        Call("apply_patch", patch, max_tokens=30),
        Call("apply_patch", patch),
        Call("multi_agent_v1__spawn_agent", {"message": SUBAGENT_TASK}),
        Call("get_goal", {}, awaits_subagent=True),
    ]
    with relayed(server.url, TASK, script) as session:
        # Codex ends a turn whose reply was cut off, so the user has to tell it to go on.
        assert "max_output_tokens" in codex(session.url, project, TASK).stderr
        assert not (project / "note.txt").exists()
        result = codex(session.url, project, "resume", "--last", "Go on.")
    assert_completed(session, result)
    assert (project / "note.txt").read_text() == NOTE + "\n"
    assert sum("response.incomplete" in x.reply for x in session.exchanges) == 1
    history = json.dumps(session.main_history())
    assert all(words in history for words in ("%PDF", '"input_image"', '"custom_tool_call_output"'))
    # The relay replaces the patch tool's grammar, so Codex's own is tried here. A strict tool's cannot be dropped.
    tools = next(x.request["tools"] for x in session.exchanges if x.request.get("tools"))
    (patcher,) = [tool | {"strict": True} for tool in tools if tool.get("name") == "apply_patch"]
    request = {"input": "Hi", "tools": [patcher], "tool_choice": "required", "thinking_token_budget": 0}
    assert patcher["format"]["syntax"] == "lark"
    reply = server.http.post(
        "/v1/responses", json=request | {"max_output_tokens": 8}, headers={"x-api-key": "KEY"}
    )
    assert reply.json().get("status") == "incomplete", reply.text


@pytest.mark.parametrize("is_strict", [None, True], ids=["default", "strict"])
def test_pydantic_ai(server, is_strict):
    from pydantic import BaseModel, HttpUrl, StringConstraints
    from pydantic_ai import Agent, Tool

    Slug = Annotated[str, StringConstraints(pattern=r"^[a-z]+(-[a-z]+)*$", max_length=12)]

    class Bookmark(BaseModel):
        url: HttpUrl
        tags: set[Slug]

    fetched = []

    def fetch(url: HttpUrl, name: Slug, note: Annotated[str, StringConstraints(max_length=40)]) -> str:
        fetched.append((str(url), name, note))
        return "ok"

    def tag(tags: set[Slug]) -> str:
        fetched.append(tags)
        return "ok"

    url = "https://example.com/a%20b?c=d"
    script = [
        Call("fetch", {"url": url, "name": "my-page", "note": NOTE}),
        Call("tag", {"tags": ["a", "b-c"]}),
        Call("final_result", {"url": url, "tags": ["d"]}),
    ]
    with relayed(server.url, TASK, script) as session:
        page = {}
        exec(blocks("python", session.url)[0], page)
        agent = Agent(page["model"], tools=[Tool(fetch, strict=is_strict), Tool(tag)], output_type=Bookmark)
        output = agent.run_sync(TASK).output
    assert fetched == [(url, "my-page", NOTE), {"a", "b-c"}]
    assert output == Bookmark(url=url, tags={"d"})
