"""/v1/responses, through the openai client."""

import json

import pytest

from support.tools import CHAT_TOOLS, RESPONSES_TOOLS, SCRIPT, run_tool, user

ROUTE = "/v1/responses"


def essence(response):
    items = [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]
    used = response.usage
    return items, response.status, used.input_tokens, used.output_tokens, used.output_tokens_details


def text_of(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


@pytest.fixture
def ask(client):
    """Returns a stream's last response, having checked it against the stream's own parts and the plain one."""

    def call(**request):
        request |= {"model": "tiny", "temperature": 0, "store": False}
        with client.responses.stream(**request) as stream:
            rebuilt = list(stream)[-1].response
        events = list(client.responses.create(**request, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert rebuilt.output_text == events[-1].response.output_text
        for event in events:
            type(event).model_validate(event.to_dict())
        streamed = events[-1].response
        assert [
            event.item for event in events if event.type == "response.output_item.done"
        ] == streamed.output
        for item in streamed.output:
            deltas = [
                event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id
            ]
            assert "".join(deltas) == text_of(item)
        assert essence(streamed) == essence(client.responses.create(**request))
        return streamed

    return call


def test_a_conversation_of_tool_loops(ask):
    items = []
    for question, calls, answer in SCRIPT:
        items += user(question)
        reasoning, *made = ask(input=items, tools=RESPONSES_TOOLS).output
        assert text_of(reasoning) == f"I need the {calls[0][0]} tool."
        assert [(call.name, json.loads(call.arguments)) for call in made] == calls
        items += [reasoning, *made]
        for call in made:
            result = run_tool(call.name, json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        response = ask(input=items, tools=RESPONSES_TOOLS)
        assert (response.output_text, response.status) == (answer, "completed")
        items += response.output


def test_a_response_that_is_cut_says_so(ask):
    response = ask(input="Count to 20", max_output_tokens=12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.output_tokens, response.max_output_tokens) == (12, 12)


def test_a_text_format(ask):
    schema = {
        "type": "object",
        "properties": {"n": {"const": 7}},
        "required": ["n"],
        "additionalProperties": False,
    }
    response = ask(input="Hello", text={"format": {"type": "json_schema", "name": "n", "schema": schema}})
    assert json.loads(response.output_text) == {"n": 7}


CLOCK = {"type": "namespace", "name": "clock", "description": "Clocks", "tools": [RESPONSES_TOOLS[3]]}


def test_a_call_names_its_namespace(ask):
    choice = {"type": "function", "name": "clock__get_time"}
    call = ask(input="What time is it?", tools=[CLOCK], tool_choice=choice).output[-1]
    assert (call.namespace, call.name, call.arguments) == ("clock", "get_time", "{}")


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def test_what_codex_sends(server):
    reasoning = [{"type": "reasoning_text", "text": "I need the add tool."}]
    request = {
        "model": "alias",
        "instructions": "You are a helpful assistant.",
        "input": [
            message("developer", "Be brief."),
            message("user", "Add 59 and 63."),
            {"type": "reasoning", "summary": [], "content": reasoning, "encrypted_content": None},
            {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a":59,"b":63}'},
            {"type": "function_call_output", "call_id": "c", "output": "122"},
        ],
        "tools": [RESPONSES_TOOLS[1] | {"strict": False}, CLOCK, {"type": "web_search"}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-session",
    }
    events = server.named_events(ROUTE, **request, temperature=0)
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["content"][0]["text"] for item in done] == ["I have the result.", "The answer is 122."]

    call = {"id": "c", "function": {"name": "add", "arguments": '{"a":59,"b":63}'}}
    in_chat = [
        {"role": "system", "content": "You are a helpful assistant.\n\nBe brief."},
        *user("Add 59 and 63."),
        {"role": "assistant", "reasoning": "I need the add tool.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "122"},
    ]
    tools = [CHAT_TOOLS[1], {"function": CHAT_TOOLS[3]["function"] | {"name": "clock__get_time"}}]
    n_prompt = server.post("/tokenize", messages=in_chat, tools=tools)["count"]
    assert events[-1]["response"]["usage"]["input_tokens"] == n_prompt
