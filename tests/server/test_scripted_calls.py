"""Output that the trained tiny models never write, from a scripted model and through the whole server."""

import contextlib
import json

import pytest

from support.scripted_model import write_scripted_model
from support.tools import user

ROUTE = "/v1/chat/completions"
PARAMETERS = {"type": "object", "properties": {"q": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
CALL = "<tool_call>f<arg_key>q</arg_key><arg_value>7</arg_value></tool_call>"


@pytest.fixture
def scripted(glim, server, tmp_path):
    """Starts a server whose model answers every chat with the given output."""
    with contextlib.ExitStack() as servers:

        def start(output):
            ids = server.post("/tokenize", prompt="<think>" + output)["tokens"]
            model = write_scripted_model(tmp_path / "model", ids)
            return servers.enter_context(glim.serve(model, "--max-model-len", 1024, "--max-num-seqs", 4))

        yield start


def ask(server, **fields):
    """The reasoning, content, arguments, finish reason and length of a reply, which its stream must match."""
    request = {"messages": user("Go"), "tools": TOOLS, "temperature": 0, "max_tokens": 500} | fields
    reply = server.post(ROUTE, **request)
    choice = reply["choices"][0]
    message = choice["message"]
    arguments = [call["function"]["arguments"] for call in message.get("tool_calls") or []]
    *events, last = server.stream(ROUTE, **request, stream_options={"include_usage": True})
    chunks = [chunk for event in events for chunk in event["choices"] if chunk["index"] == 0]
    parts = [
        call["function"]["arguments"] for chunk in chunks for call in chunk["delta"].get("tool_calls", [])
    ]
    assert "".join(parts) == "".join(arguments)
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    assert last["usage"]["completion_tokens"] == reply["usage"]["completion_tokens"]
    return {
        "reasoning": message.get("reasoning"),
        "content": message["content"],
        "arguments": arguments,
        "finish": choice["finish_reason"],
        "n_tokens": reply["usage"]["completion_tokens"],
    }


def test_an_unclosed_value_is_repaired_with_or_without_parallel_calls(scripted):
    server = scripted("</think><tool_call>f<arg_key>q</arg_key><arg_value>7</tool_call><|observation|>")
    for is_parallel in (True, False):
        reply = ask(server, parallel_tool_calls=is_parallel)
        assert (reply["arguments"], reply["finish"]) == (['{"q": "7"}'], "tool_calls")


def test_a_model_that_calls_for_ever_is_stopped_after_one_call(scripted):
    server = scripted("</think>" + CALL + "<tool_call>")
    reply = ask(server, parallel_tool_calls=False, n=2)
    assert (reply["arguments"], reply["content"], reply["finish"]) == (['{"q": "7"}'], None, "tool_calls")
    assert reply["n_tokens"] == 2 * (1 + 9 + 3)  # </think>, the call, and the next one up to its first key

    message = server.post(
        "/v1/messages",
        messages=user("Go"),
        max_tokens=500,
        tools=[{"name": "f", "input_schema": PARAMETERS}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
    )
    assert [block["input"] for block in message["content"] if block["type"] == "tool_use"] == [{"q": "7"}]
    assert message["stop_reason"] == "tool_use"
    response = server.post(
        "/v1/responses",
        input="Go",
        tools=[{"type": "function"} | TOOLS[0]["function"]],
        parallel_tool_calls=False,
    )
    calls = [json.loads(item["arguments"]) for item in response["output"] if item["type"] == "function_call"]
    assert (calls, response["status"]) == ([{"q": "7"}], "completed")
    assert 'finished_reason="stop"} 6\n' in server.http.get("/metrics").text


def test_a_mention_of_a_call_does_not_lift_the_thinking_budget(scripted):
    """The reasoning repeats its last token for ever, so only the budget can close it."""
    server = scripted("A<tool_call>, ZZ")
    reply = ask(server, thinking_token_budget=8, max_tokens=9, logprobs=True)
    assert reply["reasoning"].startswith("A<tool_call>, Z") and reply["content"] == ""


def test_the_budget_waits_for_a_call_and_then_closes_reasoning_that_goes_on(scripted):
    server = scripted("A" + CALL + "ZZ")
    for budget in (2, 3, 7, 10):
        reply = ask(server, thinking_token_budget=budget, max_tokens=12)
        assert (reply["reasoning"], reply["content"], reply["arguments"]) == ("A" + CALL + "Z", "", [])


def test_a_call_that_ends_the_reasoning_is_not_cut_by_the_budget(scripted):
    server = scripted("A" + CALL + "<|observation|>")
    for budget in (2, 3, 7, 10):
        reply = ask(server, thinking_token_budget=budget)
        assert (reply["reasoning"], reply["arguments"], reply["finish"]) == (
            "A",
            ['{"q": "7"}'],
            "tool_calls",
        )
