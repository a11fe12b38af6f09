"""/v1/messages, through the anthropic client."""

import json

import pytest

from support.tools import ANTHROPIC_TOOLS, CHAT_TOOLS, SCRIPT, run_tool, text_parts, user

anthropic = pytest.importorskip("anthropic")
ROUTE = "/v1/messages"
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def claude(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0, http_client=http
    ) as opened:
        yield opened


def essence(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    used = message.usage
    n_prompt = used.input_tokens + used.cache_read_input_tokens
    return blocks, message.stop_reason, message.stop_sequence, n_prompt, used.output_tokens


@pytest.fixture
def ask(claude):
    """Returns the message that the client rebuilds from a stream, having checked that the plain one is the same."""

    def call(**request):
        request = {"model": "tiny", "max_tokens": 200, "extra_body": GREEDY} | request
        with claude.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
        plain = claude.messages.create(**request)
        type(plain).model_validate(plain.to_dict())
        assert essence(streamed) == essence(plain)
        return streamed

    return call


def test_a_conversation_of_tool_loops(ask):
    messages = []
    for question, calls, answer in SCRIPT:
        messages += user(question)
        reply = ask(messages=messages, tools=ANTHROPIC_TOOLS)
        reasoning, *uses = reply.content
        assert (reasoning.thinking, bool(reasoning.signature)) == (f"I need the {calls[0][0]} tool.", True)
        assert ([(use.name, use.input) for use in uses], reply.stop_reason) == (calls, "tool_use")
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": run_tool(use.name, use.input)}
            for use in uses
        ]
        messages += [{"role": "assistant", "content": reply.content}, *user(results)]
        reply = ask(messages=messages, tools=ANTHROPIC_TOOLS)
        assert (reply.content[-1].text, reply.stop_reason) == (answer, "end_turn")
        messages.append({"role": "assistant", "content": reply.content})


def test_why_it_stopped(ask):
    reply = ask(messages=user("Count to 9"), stop_sequences=["!", " 4"])
    assert (reply.content[-1].text, reply.stop_reason, reply.stop_sequence) == (
        "1 2 3",
        "stop_sequence",
        " 4",
    )
    reply = ask(messages=user("Count to 9"), max_tokens=2)
    assert ([block.type for block in reply.content], reply.stop_reason) == (["thinking"], "max_tokens")


def test_a_cut_call_keeps_its_whole_arguments(ask):
    request = {"messages": user("Add 59 and 63."), "tools": ANTHROPIC_TOOLS}
    reply = ask(**request, max_tokens=ask(**request).usage.output_tokens - 3)
    assert (reply.content[-1].input, reply.stop_reason) == ({"a": 59}, "max_tokens")


def test_the_assistant_may_have_begun(ask):
    begun = [{"type": "thinking", "thinking": "I stop at 6.", "signature": ""}, *text_parts("1 2 3")]
    reply = ask(messages=[*user("Count to 6"), {"role": "assistant", "content": begun}])
    assert [block.text for block in reply.content] == [" 4 5 6"]


def test_thinking_can_be_disabled_whatever_the_template_does(ask):
    reply = ask(messages=user("Hello"), thinking={"type": "disabled"})
    assert [block.text for block in reply.content] == ["Hello! How can I help you?"]


def test_tool_choice(ask):
    request = {"messages": user(SCRIPT[0][0]), "tools": ANTHROPIC_TOOLS}
    for choice, names in [
        ({"type": "auto", "disable_parallel_tool_use": True}, ["get_weather"]),
        ({"type": "any"}, ["get_weather"] * 2),
        ({"type": "tool", "name": "get_time"}, ["get_time"]),
        ({"type": "none"}, []),
    ]:
        reply = ask(**request, tool_choice=choice, max_tokens=60)
        assert [block.name for block in reply.content if block.type == "tool_use"] == names


def test_an_output_format(ask):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    reply = ask(messages=user("Hello"), output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[-1].text) == {"city": "Paris"}


CACHED = {"cache_control": {"type": "ephemeral"}}
REMINDER = "The fox walked to the river."


def claude_code_request(billing, reminder):
    """The shape of what Claude Code sends in the second step of a tool loop."""
    reasoning = {"type": "thinking", "thinking": "I need the add tool.", "signature": "anything"}
    use = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 59, "b": 63}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": text_parts("122"), **CACHED}
    return {
        "model": "alias",
        "max_tokens": 32000,
        "system": [
            *text_parts(f"x-anthropic-billing-header: cc_version={billing};"),
            {"type": "text", "text": "You are a helpful assistant.", **CACHED},
        ],
        "messages": [
            {"role": "system", "content": reminder},
            *user(text_parts("Add 59 and 63.")),
            {"role": "assistant", "content": [reasoning, use]},
            *user([result]),
        ],
        "tools": [ANTHROPIC_TOOLS[1], ANTHROPIC_TOOLS[3] | {"defer_loading": True}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
    }


SAME_IN_CHAT = {
    "messages": [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "system", "content": REMINDER},
        *user("Add 59 and 63."),
        {
            "role": "assistant",
            "reasoning": "I need the add tool.",
            "tool_calls": [{"id": "toolu_1", "function": {"name": "add", "arguments": '{"a":59,"b":63}'}}],
        },
        {"role": "tool", "tool_call_id": "toolu_1", "content": "122"},
    ],
    "tools": [CHAT_TOOLS[1], {"function": CHAT_TOOLS[3]["function"] | {"defer_loading": True}}],
    "reasoning_effort": "high",
}


def test_what_claude_code_sends(server):
    n_prompt = server.post("/tokenize", **SAME_IN_CHAT)["count"]
    for billing, reminder in [("1", [{"type": "text", "text": REMINDER, **CACHED}]), ("2.long", REMINDER)]:
        request = claude_code_request(billing, reminder)
        assert server.post(f"{ROUTE}/count_tokens?beta=true", **request) == {"input_tokens": n_prompt}
        events = server.named_events(f"{ROUTE}?beta=true", **request, **GREEDY)
        kinds = [event.get("delta", {}).get("type", event["type"]) for event in events]
        assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
            "message_start",
            *["content_block_start", "thinking_delta", "signature_delta", "content_block_stop"],
            *["content_block_start", "text_delta", "content_block_stop"],
            *["message_delta", "message_stop"],
        ]
        assert "".join(event.get("delta", {}).get("text", "") for event in events) == "The answer is 122."
        used = events[-2]["usage"]
        assert used["input_tokens"] + used["cache_read_input_tokens"] == n_prompt
    assert used["input_tokens"] <= 64, "the second request's prefix differs from the first's"


def test_a_tool_reference_is_kept(server, claude):
    reference = [{"type": "tool_reference", "tool_name": "get_time"}]
    messages = user([{"type": "tool_result", "tool_use_id": "a", "content": reference}, *text_parts("Hi")])
    in_chat = [{"role": "tool", "content": [{"type": "tool_reference", "name": "get_time"}]}, *user("Hi")]
    counted = claude.messages.count_tokens(model="tiny", messages=messages)
    assert counted.input_tokens == server.post("/tokenize", messages=in_chat)["count"]


def test_a_full_context_is_reported_in_the_words_that_start_compaction(claude):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 4\d{4} tokens > 32767 maximum"):
        claude.messages.create(model="tiny", max_tokens=1, messages=user("<think>" * 40000))


def test_max_tokens_may_exceed_the_context(server):
    assert server.post(ROUTE, messages=user("Hi"), max_tokens=10**6, **GREEDY)["stop_reason"] == "end_turn"
