"""Reasoning and tool calls in /v1/chat/completions, through the openai client."""

import json

import pytest

from support import TINY
from support.tools import CHAT_TOOLS, SCRIPT, run_tool, text_parts, user

ROUTE = "/v1/chat/completions"
WEATHER = {"messages": user(SCRIPT[0][0]), "tools": CHAT_TOOLS}


def essence(reply):
    (choice,) = reply.choices
    message = choice.message
    return {
        "reasoning": (getattr(message, "reasoning", None), getattr(message, "reasoning_content", None)),
        "content": message.content,
        "calls": [(call.function.name, call.function.arguments) for call in message.tool_calls or []],
        "finish": choice.finish_reason,
        "tokens": (
            reply.usage.prompt_tokens,
            reply.usage.completion_tokens,
            reply.usage.completion_tokens_details,
        ),
    }


@pytest.fixture
def ask(client):
    """Returns the reply that the client rebuilds from a stream, having checked that the plain one is the same."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    def call(**request):
        request |= {"model": "tiny", "temperature": 0}
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        streamed = state.current_completion_snapshot
        assert essence(streamed) == essence(client.chat.completions.create(**request))
        return streamed

    return call


def test_a_conversation_of_tool_loops(ask):
    messages, ids = [], []
    for question, calls, answer in SCRIPT:
        messages += user(question)
        choice = ask(messages=messages, tools=CHAT_TOOLS).choices[0]
        made = choice.message.tool_calls
        assert [(call.function.name, json.loads(call.function.arguments)) for call in made] == calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert choice.message.reasoning == f"I need the {calls[0][0]} tool."
        messages.append(choice.message)
        for call in made:
            result = run_tool(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            ids.append(call.id)
        choice = ask(messages=messages, tools=CHAT_TOOLS).choices[0]
        assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == (
            "stop",
            answer,
            None,
        )
        messages.append(choice.message)
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("stop", [None, "</tool_call>!"])
def test_a_call_is_named_once_and_finishes_apart(server, ask, stop):
    """The fault: the last chunk repeats the call, or carries its end together with the finish reason.

    A stop string that almost matches holds the call's end back until the step that ends the output.
    """
    request = {"messages": user("Add 59 and 63."), "tools": CHAT_TOOLS, "stop": stop}
    *chunks, last = [event["choices"][0] for event in server.stream(ROUTE, **request, temperature=0)]
    assert (last["delta"], last["finish_reason"]) == ({}, "tool_calls")
    assert not any(chunk["finish_reason"] for chunk in chunks)
    first, *rest = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", [])]
    assert (first["type"], first["function"]["name"]) == ("function", "add")
    assert all(
        (sorted(part), list(part["function"])) == (["function", "index"], ["arguments"]) for part in rest
    )
    assert essence(ask(**request))["calls"] == [("add", '{"a": 59, "b": 63}')]


def test_a_string_argument_is_streamed_as_it_comes(server):
    events = server.stream(
        ROUTE, messages=user("Save a note: owl 茶 fox 12 cat"), tools=CHAT_TOOLS, temperature=0
    )
    parts = [
        call["function"]["arguments"]
        for e in events
        for call in e["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert json.loads("".join(parts)) == {"body": "owl 茶 fox 12 cat"}


def test_output_cut_anywhere_is_the_same_streamed_or_not(ask):
    request = {"messages": user("Add 59 and 63."), "tools": CHAT_TOOLS[1:2]}
    length = ask(**request).usage.completion_tokens
    cuts = [essence(ask(**request, max_tokens=limit)) for limit in [1, *range(length - 15, length)]]
    assert {cut["finish"] for cut in cuts} == {"length"}
    assert (cuts[0]["content"], cuts[0]["reasoning"]) == (None, ("I", "I"))
    assert [("add", '{"a": 59')] in [cut["calls"] for cut in cuts]


@pytest.fixture(scope="module")
def strict(glim):
    """Its template reads a tool's array as structured results, and closes the reasoning when it is told to."""
    template = (TINY / "tiny-flash" / "chat_template.jinja").read_text()
    template = template.replace(
        "'<tool_response>' ~ text_of(message.content)",
        "'<tool_response>' ~ (message.content if message.content is string else message.content.0.output)",
    )
    template += "{%- if enable_thinking is defined and not enable_thinking -%}</think>{%- endif -%}"
    with glim.serve(TINY / "tiny-flash", "--chat-template", template, "--max-model-len", 256) as running:
        yield running


def test_a_tool_result_in_parts_renders_as_its_string(strict):
    """The fault: the template takes a tool's array for structured results, and the text in it disappears."""
    plain, in_parts = (
        strict.post("/tokenize", messages=[{"role": "tool", "tool_call_id": "c", "content": content}])
        for content in ["41 crates", text_parts("41 crates")]
    )
    assert plain == in_parts
    assert "41 crates" in strict.post("/detokenize", tokens=plain["tokens"])["prompt"]


def test_a_prompt_that_closes_the_reasoning_leaves_only_content(strict):
    reply = strict.post(
        ROUTE, messages=user("Hello"), chat_template_kwargs={"enable_thinking": False}, temperature=0
    )
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Hello! How can I help you?"}


def test_the_parser_believes_the_prompt_and_not_the_options(ask):
    """The fault: the parser heeds enable_thinking, the template does not, and the reasoning lands in the content."""
    reply = ask(messages=user("Hello"), extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == ("A greeting.", "Hello! How can I help you?")


def test_reasoning_is_counted_even_if_it_is_hidden(server, ask):
    reply = ask(messages=user("Hello"), extra_body={"include_reasoning": False})
    assert (essence(reply)["reasoning"], essence(reply)["content"]) == (
        (None, None),
        "Hello! How can I help you?",
    )
    n_tokens = server.post("/tokenize", prompt="A greeting.")["count"]
    assert reply.usage.completion_tokens_details.reasoning_tokens == n_tokens


def test_a_thinking_budget_ends_the_reasoning(ask):
    reply = ask(messages=user("What is the capital of France?"), extra_body={"thinking_token_budget": 2})
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    assert reply.choices[0].message.content


def test_a_budget_opens_no_reasoning_in_a_turn_that_is_continued(ask):
    begun, fields = user("What is the capital of"), {"continue_final_message": True}
    plain = ask(messages=begun, max_tokens=1, extra_body=fields)
    budgeted = ask(messages=begun, max_tokens=1, extra_body=fields | {"thinking_token_budget": 5})
    assert essence(budgeted) == essence(plain)


def test_the_last_message_can_be_continued(ask):
    begun = {"role": "assistant", "reasoning": "I stop at 6.", "content": "1 2 3"}
    reply = ask(messages=[*user("Count to 6"), begun], extra_body={"continue_final_message": True})
    assert (essence(reply)["reasoning"], essence(reply)["content"]) == ((None, None), " 4 5 6")


def test_without_parallel_calls_there_is_one(ask):
    reply = essence(ask(**WEATHER, parallel_tool_calls=False))
    assert (reply["calls"], reply["finish"]) == ([("get_weather", '{"city": "Beijing"}')], "tool_calls")


def test_tool_choice_none_makes_no_call(ask):
    reply = essence(ask(**WEATHER, tool_choice="none", max_tokens=30))
    assert (reply["calls"], "<tool_call>" in (reply["content"] or "")) == ([], False)


def test_a_forced_call_is_of_the_named_tool(ask):
    reply = essence(ask(**WEATHER, tool_choice={"type": "function", "function": {"name": "get_time"}}))
    assert (reply["calls"], reply["finish"]) == ([("get_time", "{}")], "tool_calls")


@pytest.fixture
def calls_at_once(server):
    """Fields with which the model opens a call whenever it may, and so without closing its reasoning."""
    (call,) = server.post("/tokenize", prompt="<tool_call>")["tokens"]
    return WEATHER | {"logit_bias": {str(call): 100}, "max_tokens": 12}


def test_a_budget_does_not_close_reasoning_that_a_call_has_ended(ask, calls_at_once):
    reply = ask(**calls_at_once, logprobs=True, extra_body={"thinking_token_budget": 3})
    assert {entry.token for entry in reply.choices[0].logprobs.content} == {"<tool_call>"}


def test_a_forced_call_that_ends_the_reasoning_follows_its_grammar(ask, calls_at_once):
    reply = essence(ask(**calls_at_once, tool_choice={"type": "function", "function": {"name": "get_time"}}))
    assert reply["reasoning"] == (None, None)
    assert (reply["calls"], reply["finish"]) == ([("get_time", "{}")], "tool_calls")


@pytest.mark.parametrize("is_strict", [False, True], ids=["format", "strict"])
def test_reasoning_is_not_forced_into_a_call_that_is_optional(ask, calls_at_once, is_strict):
    tools = [tool | {"function": tool["function"] | {"strict": is_strict}} for tool in CHAT_TOOLS]
    fields = {"thinking_token_budget": 3, "structured_outputs": None if is_strict else {"choice": ["no"]}}
    reply = ask(**calls_at_once | {"tools": tools}, logprobs=True, extra_body=fields)
    tokens = [entry.token for entry in reply.choices[0].logprobs.content]
    assert tokens.index("<tool_call>") == tokens.index("</think>") + 1


def test_a_call_of_an_unlisted_tool_is_forwarded(ask):
    """The tiny model calls this tool by the name that it was trained on."""
    tools = [{"function": CHAT_TOOLS[1]["function"] | {"name": "sum"}}]
    reply = essence(ask(messages=user("Add 59 and 63."), tools=tools))
    assert (reply["calls"], reply["finish"]) == ([("add", '{"a": 59, "b": 63}')], "tool_calls")


def test_a_call_that_a_stop_cuts_between_arguments_is_not_whole(server, ask):
    (key_end,) = server.post("/tokenize", prompt="</arg_key>")["tokens"]
    request = {"messages": user("Add 59 and 63."), "tools": CHAT_TOOLS}
    reply = essence(ask(**request, stop="<arg_key>b"))
    assert (reply["calls"], reply["finish"]) == ([("add", '{"a": 59')], "stop")
    reply = essence(ask(**request, extra_body={"stop_token_ids": [key_end]}))
    assert (reply["calls"], reply["finish"]) == ([("add", "{")], "stop")
