"""Stands between a real client and glim, and makes a tiny model follow a script.

The tiny models know none of an agent's tools. So the relay adds to each request a `tool_choice`, a limit on reasoning, and
a `const` with the scripted arguments beside the tool's own schema. The history and the reply pass through unchanged. The
constants are the same in every request, which keeps the prompt's prefix cached, so a script calls each tool in one way.
"""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx

Json = dict[str, Any]

REASONING_TOKENS, TIMEOUT_S = 4, 600
SUBAGENT_TASK, SUBAGENT_REPORT, LAST_WORDS = "Survey the folder.", "The folder is tidy.", "All done."


@dataclass
class Call:
    tool: str  # as the model knows it, with any namespace
    arguments: Json | str  # a string for a freeform tool
    max_tokens: int = 2000
    awaits_subagent: bool = False


@dataclass
class Exchange:
    route: str
    request: Json  # as the client sent it
    status: int
    reply: str
    is_subagent: bool


@dataclass
class Session:
    task: str  # the user's first words, by which the main conversation is known
    script: list[Call | None]  # None ends the agent's turn, as the end of the script does
    n_reasoning_tokens: int = REASONING_TOKENS
    keeps_all_tools: bool = False
    url: str = ""
    exchanges: list[Exchange] = field(default_factory=list)
    n_steps_taken: int = 0
    last_call_at: int | None = None  # the length of the history that the last call answered
    subagent_has_replied: threading.Event = field(default_factory=threading.Event)

    def pin_tool(self, tool: Json, namespace: str = "") -> None:
        for inner in tool.get("tools", []):
            self.pin_tool(inner, tool["name"] + "__")
        tool = tool.get("function", tool)
        for call in filter(None, self.script):
            if call.tool != namespace + tool.get("name", ""):
                continue
            if isinstance(call.arguments, str):
                tool["format"] = {
                    "type": "grammar",
                    "syntax": "regex",
                    "definition": re.escape(call.arguments),
                }
            else:
                tool["input_schema" if "input_schema" in tool else "parameters"]["const"] = call.arguments

    def drop_unused_tools(self, body: Json) -> None:
        """Claude Code's other tools would take minutes to prefill on a CPU. They are only counted."""
        used = {call.tool for call in self.script if call}
        body["tools"] = [tool for tool in body.get("tools", []) if tool["name"] in used]

    def steer(self, route: str, body: Json, is_subagent: bool) -> None:
        for tool in body.get("tools", []):
            self.pin_tool(tool)
        call = None
        if body.get("tools") and not is_subagent:
            # A client sends a turn again if a slow prefill keeps it waiting for five minutes.
            n_items = len(body.get("messages") or body["input"])
            self.n_steps_taken -= self.last_call_at == n_items
            self.last_call_at = n_items if self.n_steps_taken < len(self.script) else None
        if body.get("tools") and not is_subagent and self.n_steps_taken < len(self.script):
            call = self.script[self.n_steps_taken]
            self.n_steps_taken += 1
            assert not (call and call.awaits_subagent) or self.subagent_has_replied.wait(TIMEOUT_S)
        words = SUBAGENT_REPORT if is_subagent else LAST_WORDS
        body["max_output_tokens" if route == "/v1/responses" else "max_tokens"] = (
            call.max_tokens if call else 100 + self.n_reasoning_tokens
        )
        if route == "/v1/messages":
            body["thinking"] = {"type": "enabled", "budget_tokens": self.n_reasoning_tokens}
            body["tool_choice"] = {"type": "tool", "name": call.tool} if call else {"type": "none"}
            body.setdefault("output_config", {})["format"] = {
                "type": "json_schema",
                "schema": {"const": words},
            }
        else:
            body["thinking_token_budget"] = self.n_reasoning_tokens
            body["tool_choice"] = {"type": "function", "name": call.tool} if call else "none"
            body["structured_outputs"] = {"choice": [words]}

    def main_history(self) -> Any:
        """What the client sent in its last turn."""
        request = [x for x in self.exchanges if x.request.get("tools") and not x.is_subagent][-1].request
        return request.get("messages") or request["input"]


@contextmanager
def relayed(server_url: str, task: str, script: list[Call | None], **options: Any) -> Iterator[Session]:
    session = Session(task, script, **options)

    class Handler(BaseHTTPRequestHandler):
        def forward(self) -> None:
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            route, body = self.path.split("?")[0], json.loads(sent or "{}")
            is_subagent = SUBAGENT_TASK.encode() in sent and task.encode() not in sent
            headers = {k: v for k, v in self.headers.items() if k.lower() not in ("host", "content-length")}
            with httpx.Client(
                base_url=server_url, headers=headers, timeout=TIMEOUT_S, trust_env=False
            ) as client:
                if route == "/v1/messages":
                    counted = client.post(route + "/count_tokens", json=body)
                    session.exchanges.append(
                        Exchange("count_tokens", {}, counted.status_code, counted.text, False)
                    )
                    if not session.keeps_all_tools:
                        session.drop_unused_tools(body)
                if route in ("/v1/messages", "/v1/responses", "/v1/chat/completions"):
                    session.steer(route, body, is_subagent)
                with client.stream(self.command, self.path, json=body or None) as reply:
                    self.send_response(reply.status_code)
                    self.send_header("Content-Type", reply.headers.get("Content-Type", "text/plain"))
                    self.end_headers()
                    exchange = Exchange(route, json.loads(sent or "{}"), reply.status_code, "", is_subagent)
                    session.exchanges.append(exchange)
                    for text in reply.iter_text():
                        exchange.reply += text
                        self.wfile.write(text.encode())
            if is_subagent:
                session.subagent_has_replied.set()

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as relay:
        session.url = f"http://127.0.0.1:{relay.server_port}"
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield session
        finally:
            relay.shutdown()
