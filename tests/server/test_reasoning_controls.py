"""Effort levels, switches for reasoning, and chat_template_kwargs."""

import re

import pytest

from support import TINY, shared_path
from support.tools import user

LEVELS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
DISABLED = {"thinking": {"type": "disabled"}}


def prompt_of(server, **fields):
    ids = server.post("/tokenize", messages=user("Hi"), **fields)["tokens"]
    return server.post("/detokenize", tokens=ids)["prompt"]


def shown_efforts(server, field_of=lambda level: {"reasoning_effort": level}):
    shown = (re.search(r"Effort: (\w+)", prompt_of(server, **field_of(level))) for level in LEVELS)
    return [match and match[1] for match in shown]


def serve(glim, template):
    return glim.serve(TINY / "tiny-flash", "--chat-template", template, "--max-model-len", 64)


def test_less_effort_never_gives_more_under_flash(glim):
    with serve(glim, shared_path("models/GLM-5.3-Flash/chat_template.jinja")) as server:
        expected = ["Low", "Low", "Low", "High", "High", "Max", "Max"]
        assert shown_efforts(server) == expected
        assert shown_efforts(server, lambda level: {"reasoning": {"effort": level}}) == expected
        assert shown_efforts(server, lambda x: {"chat_template_kwargs": {"reasoning_effort": x}}) == expected
        assert "Effort: Max" in prompt_of(server)


def test_glm_5_2_has_two_levels_and_a_switch(glim):
    with serve(glim, shared_path("models/GLM-5.2/chat_template.jinja")) as server:
        assert shown_efforts(server) == [None, "High", "High", "High", "High", "Max", "Max"]
        switched_off = prompt_of(server, chat_template_kwargs={"enable_thinking": False})
        assert switched_off.endswith("<think></think>")
        assert prompt_of(server, **DISABLED) == prompt_of(server, reasoning_effort="none") == switched_off


def test_a_template_that_refuses_unknown_levels_and_reads_its_own_kwargs(glim):
    template = (
        "{% if reasoning_effort is defined and reasoning_effort not in ['low', 'medium'] %}"
        "{{ raise_exception('no') }}{% endif %}Effort: {{ reasoning_effort }} {{ thinking }} {{ extra | default(0) }}"
    )
    with serve(glim, template) as server:
        assert shown_efforts(server) == 3 * ["low"] + 4 * ["medium"]
        kwargs = {"thinking": False, "extra": {"a": [1]}}
        assert prompt_of(server, chat_template_kwargs=kwargs).endswith("False {'a': [1]}")


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", {"messages": user("Hello"), "reasoning_effort": "none"}),
        ("/v1/chat/completions", {"messages": user("Hello"), "reasoning_effort": "high", **DISABLED}),
        ("/v1/chat/completions", {"messages": user("Hello"), "reasoning": {"enabled": False}}),
        ("/v1/messages", {"messages": user("Hello"), "max_tokens": 40, **DISABLED}),
        ("/v1/responses", {"input": "Hello", "reasoning": {"effort": "none"}}),
    ],
)
def test_no_reasoning_is_generated_where_the_template_has_no_switch(server, route, fields):
    reply = server.post(route, **fields, temperature=0)
    if "choices" in reply:
        assert sorted(reply["choices"][0]["message"]) == ["content", "role"]
    else:
        assert [block["type"] for block in reply.get("content") or reply["output"]] in (["text"], ["message"])
