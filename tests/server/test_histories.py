"""Whatever a real client puts in a history is accepted: it is rendered, or replaced by a placeholder."""

import base64
import collections.abc
import json
import re
import types
import typing

import pytest
import typing_extensions
from PIL import Image

from support import TINY, shared_path
from support.images import data_url, encoded, image_part
from support.tools import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, text_parts, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COUNT = f"{MESSAGES}/count_tokens"
PDF = base64.b64encode(b"%PDF-1.4\n\xe2\xe3").decode()
RED = encoded(Image.new("RGB", (64, 64), "red"))


def prompt_of(server, messages, **fields):
    ids = server.post("/tokenize", messages=messages, **fields)["tokens"]
    return server.post("/detokenize", tokens=ids)["prompt"]


def assistant(content=None, **fields):
    return [{"role": "assistant", "content": content, **fields}]


def calling(name, arguments):
    return assistant(tool_calls=[{"id": "a", "function": {"name": name, "arguments": arguments}}])


def result(content):
    return [{"role": "tool", "tool_call_id": "a", "content": content}]


def left_out(what):
    return f"<reminder>This {what} was left out, because you cannot read it.</reminder>"


def n_substituted(server, kind):
    text = server.http.get("/metrics").text
    return int(re.search(rf'^vllm:substitutions_total{{.*kind="{kind}"}} (\d+)$', text, re.M)[1])


def assert_responses_match_chat(server, items, messages, tools=None, chat_tools=None):
    response = server.post(RESPONSES, input=items, tools=tools, max_output_tokens=1)
    assert (
        response["usage"]["input_tokens"]
        == server.post("/tokenize", messages=messages, tools=chat_tools)["count"]
    )


@pytest.fixture(scope="module")
def text_only(glim):
    """A model without a vision encoder, under GLM-5.2's real template."""
    template = shared_path("models/GLM-5.2/chat_template.jinja")
    with glim.serve(TINY / "tiny-dsa", "--chat-template", template, "--max-model-len", 2048) as running:
        yield running


# ---- Every type that the makers' packages define ----


def examples(annotation, is_full, depth=0):
    """Values of a type: one for each member of each union in it. `is_full` fills optional fields too."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if typing_extensions.is_typeddict(annotation):
        choices = {}
        for name, hint in typing_extensions.get_type_hints(annotation, include_extras=True).items():
            is_required = typing.get_origin(hint) is typing_extensions.Required
            if is_required or (is_full and depth < 3):
                choices[name] = examples(hint, is_full, depth + 1)
        first = {name: values[0] for name, values in choices.items() if values}
        return [first] + [
            first | {name: v}
            for name, values in choices.items()
            for v in values[1:]
            if isinstance(v, dict | list) and depth < 3
        ]
    if origin is typing.Literal:
        return [arguments[0]]
    if origin in (typing.Union, types.UnionType):
        return [
            x for member in arguments if member is not type(None) for x in examples(member, is_full, depth)
        ]
    if origin in (typing_extensions.Required, typing.Annotated):
        return examples(arguments[0], is_full, depth)
    if origin is dict or origin is collections.abc.Mapping or annotation is object:
        return [{}]
    if arguments and "PathLike" not in str(origin) and origin is not typing.IO:
        return [[x] for x in examples(arguments[0], is_full, depth)]
    return {str: ["x"], int: [1], float: [1.0], bool: [False]}.get(annotation, [])


def all_examples(annotation):
    """One example for each arrangement of the `type` fields, without and with the optional fields."""
    unique = {}
    for is_full in (False, True):
        for value in examples(annotation, is_full):
            unique.setdefault(
                (is_full, *re.findall(r'"(?:type|role)": "(\w+)"', json.dumps(value))[:3]), value
            )
    return list(unique.values())


def failures_among(server, route, requests):
    replies = [(request, server.http.post(route, json=request)) for request in requests]
    assert len(replies) > 20
    return [(request, reply.text) for request, reply in replies if reply.status_code != 200]


def test_every_block_and_tool_of_the_anthropic_package(server):
    from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam

    end = [*assistant("Yes."), *user("Hi")]
    requests = [
        {"messages": [{"role": role, "content": [block]}, *end]}
        for block in all_examples(BetaContentBlockParam)
        for role in ("user", "assistant")
    ]
    requests += [{"messages": user("Hi"), "tools": [tool]} for tool in all_examples(BetaToolUnionParam)]
    assert failures_among(server, COUNT, requests) == []


def test_every_message_item_and_tool_of_the_openai_package(server):
    from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam
    from openai.types.responses import ResponseInputItemParam, ToolParam

    end = [*assistant("Yes."), *user("Hi")]
    requests = [{"messages": [message, *end]} for message in all_examples(ChatCompletionMessageParam)]
    requests += [{"messages": end, "tools": [tool]} for tool in all_examples(ChatCompletionToolUnionParam)]
    assert failures_among(server, "/tokenize", requests) == []

    # Responses cannot count tokens without generating. A max_output_tokens beyond the context is refused only
    # after the prompt has been built, and so shows that cheaply.
    requests = [{"input": [item, *end]} for item in all_examples(ResponseInputItemParam)]
    requests += [{"input": "Hi", "tools": [tool]} for tool in all_examples(ToolParam)]
    failures = failures_among(
        server, RESPONSES, [request | {"max_output_tokens": 10**6} for request in requests]
    )
    assert [failure for failure in failures if "maximum context length" not in failure[1]] == []


# ---- Documents, search results and media ----


def test_text_documents_are_rendered_and_a_pdf_is_a_placeholder(server):
    text = base64.b64encode("Tea: 茶".encode("utf-8-sig")).decode()
    url_safe = base64.urlsafe_b64encode(b"Is >>> a prompt?").decode().rstrip("=")
    parts = {
        "<document>\nIs >>> a prompt?\n</document>": {"type": "file", "file": {"file_data": url_safe}},
        '<document title="Menu">\nTea\n</document>': {
            "type": "document", "title": "Menu", "source": {"type": "text", "data": "Tea"}},
        "<document>\nOne\n</document>": {
            "type": "document", "source": {"type": "content", "content": text_parts("One")}},
        '<document filename="a.txt">\nTea: 茶\n</document>': {
            "type": "file", "file": {"filename": "a.txt", "file_data": f"data:text/plain;base64,{text}"}},
        left_out("PDF file"): {"type": "document", "source": {"type": "base64", "data": PDF}},
        left_out("file"): {"type": "input_file", "file_id": "file-1"},
        left_out("audio"): {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
        left_out("video"): {"video_url": "data:,"},
        left_out("hologram"): {"type": "hologram"},
        "<|user|>bare": "bare",
    }  # fmt: skip
    for expected, part in parts.items():
        assert expected in prompt_of(server, user([part]))
    document = parts[left_out("PDF file")]
    counted = server.post(COUNT, messages=user([document]))["input_tokens"]
    assert counted == server.post("/tokenize", messages=user([document]))["count"]


def test_a_substitution_is_counted_each_time_and_logged_once(server):
    before = n_substituted(server, "document")
    for _ in range(2):
        server.post(COUNT, messages=user([{"type": "document", "source": {"type": "base64", "data": PDF}}]))
    assert n_substituted(server, "document") == before + 2
    server.wait_for_log("a document that is not text")
    assert server.log.count("a document that is not text") == 1


def test_a_search_result_is_rendered_and_a_server_tool_is_skipped(server):
    found = {"type": "search_result", "source": "wiki", "title": "Oslo", "content": text_parts("It rains.")}
    messages = user([{"type": "tool_result", "tool_use_id": "a", "content": [found]}])
    search = {"type": "web_search_20250305", "name": "web_search"}
    expected = result('<search_result title="Oslo" source="wiki">\nIt rains.\n</search_result>')
    counted = server.post(COUNT, messages=messages, tools=[search, ANTHROPIC_TOOLS[0]])["input_tokens"]
    assert counted == server.post("/tokenize", messages=expected, tools=CHAT_TOOLS[:1])["count"]
    assert prompt_of(server, messages) == prompt_of(server, expected)
    for route, fields in [
        (COUNT, {"messages": messages, "tool_choice": {"type": "tool", "name": "web_search"}}),
        (COUNT, {"messages": messages, "tool_choice": {"type": "any"}}),
        (RESPONSES, {"input": "Hi", "tool_choice": {"type": "web_search_preview"}}),
    ]:
        reply = server.http.post(route, json=fields | {"tools": [search]})
        assert (reply.status_code, "glim does not run tools" in reply.text) == (400, True)


def test_what_another_provider_ran_is_a_call_and_its_result(server):
    page = {"type": "web_search_result", "title": "Oslo", "encrypted_content": "x" * 99}
    blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [page]},
        *text_parts("Done."),
    ]
    call = calling("web_search", {"query": "Oslo"})
    expected = [*call, *result('{"type": "web_search_result", "title": "Oslo"}'), *assistant("Done.")]
    assert prompt_of(server, assistant(blocks)) == prompt_of(server, expected)
    item = {"type": "web_search_call", "id": "a", "action": {"query": "Oslo"}, "results": [{"title": "Oslo"}]}
    assert_responses_match_chat(server, [item], [*call, *result('[{"title": "Oslo"}]')])


def test_reasoning_is_read_once_from_any_of_its_fields(server):
    expected = prompt_of(server, assistant("Yes.", reasoning_content="Hm."))
    block = {"type": "thinking", "thinking": "Hm."}
    for message in [
        assistant([block, *text_parts("Yes.")]),
        assistant("Yes.", thinking_blocks=[block, {"type": "redacted_thinking", "data": "x"}]),
        assistant("Yes.", thinking_blocks=[block], reasoning_content="Hm."),
        assistant("Yes.", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]),
        assistant(refusal="Yes.", reasoning="Hm."),
    ]:
        assert prompt_of(server, message) == expected


def test_a_text_only_template_explains_an_image_itself(text_only):
    reminder = "<reminder>You are unable to process this image"
    for messages in [user([image_part(RED)]), [*calling("look", {}), *result([image_part(RED)])]]:
        assert reminder in prompt_of(text_only, messages)
        text_only.post(CHAT, messages=messages, max_tokens=1)
    assert n_substituted(text_only, "image") == 4


@pytest.mark.parametrize(
    "source", [encoded(Image.new("RGB", (8, 8)), "BMP"), RED[:40], "https://a.invalid/b.png"]
)
def test_only_a_bad_image_that_the_user_has_just_sent_is_an_error(server, source):
    image = [image_part(source)]
    assert server.http.post("/tokenize", json={"messages": user(image)}).status_code == 400
    for messages in [[*user(image), *assistant("Yes.")], [*calling("look", {}), *result(image)]]:
        assert left_out("image") in prompt_of(server, messages)


def test_an_image_survives_the_merging_of_developer_messages(server):
    messages = [{"role": "developer", "content": [*text_parts("See:"), image_part(RED)]}, *user("Hi")]
    assert "<|system|>See:\n<|begin_of_image|><|image|>" in prompt_of(server, messages)


def test_an_image_may_come_as_a_file(server):
    file = {"type": "file", "file": {"file_data": data_url(RED)}}
    assert prompt_of(server, user([file])) == prompt_of(server, user([image_part(RED)]))


def test_a_lone_surrogate_becomes_the_replacement_character(server):
    body = json.dumps({"messages": result("3 passed \ud83c... \udf75\ud83c🍵\ud83c\u00e9")})
    before = n_substituted(server, "lone_surrogate")
    server.http.post("/tokenize", content=json.dumps({"prompt": "a whole pair: 🍵"})).raise_for_status()
    ids = server.http.post("/tokenize", content=body).json()["tokens"]
    assert n_substituted(server, "lone_surrogate") == before + 1
    server.wait_for_log("surrogate pair was replaced")
    assert "3 passed \ufffd... \ufffd\ufffd🍵\ufffdé" in server.post("/detokenize", tokens=ids)["prompt"]


# ---- Calls ----


@pytest.mark.parametrize(
    ("sent", "rendered"),
    [
        ('{"city": "P', {"city": "P"}),
        ("{", {}),
        ('{"a": 59, "b', {"a": 59}),
        ('{"a": [1, {"b": "x,\\u00', {"a": [1, {"b": "x,"}]}),
        ('{"a": "}", "b": tr', {"a": "}"}),
        ("{'a': 1}", {"arguments": "{'a': 1}"}),
        ("[1]", {"arguments": "[1]"}),
        ("[" * 1000, {"arguments": "[" * 1000}),
    ],
    ids=range(8),
)
def test_arguments_that_are_not_an_object_are_repaired(server, sent, rendered):
    assert prompt_of(server, calling("f", sent)) == prompt_of(server, calling("f", rendered))


@pytest.mark.heavy
def test_a_reply_that_was_cut_anywhere_is_accepted_back(server):
    question = user("What is the weather in Paris?")
    chat = {"tools": CHAT_TOOLS[:1], "temperature": 0}
    responses = {"tools": RESPONSES_TOOLS[:1], "temperature": 0}
    messages = {"tools": ANTHROPIC_TOOLS[:1], "temperature": 0}
    length = server.post(CHAT, messages=question, **chat)["usage"]["completion_tokens"]
    arguments = set()
    for limit in [1, *range(length - 12, length, 2), length - 3]:
        message = server.post(CHAT, messages=question, max_tokens=limit, **chat)["choices"][0]["message"]
        arguments |= {call["function"]["arguments"] for call in message.get("tool_calls", [])}
        server.post("/tokenize", messages=[*question, message, *question], **chat)
        output = server.post(RESPONSES, input=question, max_output_tokens=limit, **responses)["output"]
        server.post(RESPONSES, input=[*question, *output, *question], max_output_tokens=1, **responses)
        content = server.post(MESSAGES, messages=question, max_tokens=limit, **messages)["content"]
        server.post(COUNT, messages=[*question, *assistant(content), *question], **messages)
    assert any(not text.endswith("}") for text in arguments)


# ---- Kinds of tool ----

GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin Patch" /.+/'}


def test_the_model_sees_a_custom_tool_and_its_history(server):
    tool = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", **GRAMMAR}}
    in_chat = {"type": "custom", "custom": {"name": "apply_patch", "format": {"grammar": GRAMMAR}}}
    call = {"name": "apply_patch", "input": "*** Begin Patch\n"}
    messages = [*assistant(tool_calls=[{"id": "a", "type": "custom", "custom": call}]), *result("Done")]
    prompt = prompt_of(server, messages, tools=[in_chat])
    assert json.dumps(GRAMMAR["definition"])[1:] in prompt
    assert "<tool_call>apply_patch<arg_key>input</arg_key><arg_value>*** Begin Patch\n</arg_value>" in prompt
    items = [
        {"type": "custom_tool_call", "call_id": "a", **call},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"},
    ]
    assert_responses_match_chat(server, items, messages, [tool], [in_chat])


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("syntax", "text"), [("lark", 'start: "<" /[a-c]{3}/ ">"'), ("regex", "<[a-c]{3}>")])
def test_a_custom_tools_grammar_binds_its_call(server, choice, syntax, text):
    tool = {
        "type": "custom",
        "name": "f",
        "format": {"type": "grammar", "syntax": syntax, "definition": text},
    }
    request = {"input": "Hi", "tools": [tool], "tool_choice": choice, "parallel_tool_calls": False}
    request |= {"logit_bias": {server.post("/tokenize", prompt="<tool_call>")["tokens"][0]: 100}}
    item = server.post(RESPONSES, **request, reasoning={"effort": "none"}, max_output_tokens=30)["output"][-1]
    assert (item["type"], item["status"]) == ("custom_tool_call", "completed")
    assert re.fullmatch("<[a-c]{3}>", item["input"])


@pytest.mark.parametrize(("syntax", "text"), [("lark", "start: missing"), ("regex", r"(a)\1")])
def test_a_custom_tools_grammar_that_cannot_be_enforced_is_counted(server, syntax, text):
    tool = {
        "type": "custom",
        "name": "f",
        "format": {"type": "grammar", "syntax": syntax, "definition": text},
    }
    before = n_substituted(server, "tool_grammar")
    server.post(RESPONSES, input="Hi", tools=[tool], max_output_tokens=1)
    assert n_substituted(server, "tool_grammar") == before + 1


@pytest.mark.parametrize(
    ("tool", "item_type", "field"),
    [
        ({"type": "custom", "name": "save_note"}, "custom_tool_call", "input"),
        ({"type": "apply_patch"}, "apply_patch_call", "operation"),
        ({"type": "local_shell"}, "local_shell_call", "action"),
        ({"type": "tool_search", "execution": "client"}, "tool_search_call", "arguments"),
    ],
)
def test_a_call_comes_back_as_the_item_of_its_tool(server, tool, item_type, field):
    from openai.types.responses import ResponseOutputItem
    from pydantic import TypeAdapter

    favoured = {"</arg_value>": 100, "</tool_call>": 100, "]": 50, '"': 40}
    bias = {server.post("/tokenize", prompt=text)["tokens"][0]: value for text, value in favoured.items()}
    request = {"input": "Hi", "tools": [tool], "tool_choice": tool, "logit_bias": bias, "temperature": 0}
    request |= {"reasoning": {"effort": "none"}, "max_output_tokens": 100}
    item = server.post(RESPONSES, **request)["output"][-1]
    assert (item["type"], item["status"]) == (item_type, "completed")
    TypeAdapter(ResponseOutputItem).validate_python(item)
    events = server.named_events(RESPONSES, **request)
    (streamed,) = [
        e["item"] for e in events if e["type"] == "response.output_item.done" and "call_id" in e["item"]
    ]
    assert streamed[field] == item[field]
    server.post(RESPONSES, input=[item], tools=[tool], max_output_tokens=1)


def test_a_custom_call_carries_the_raw_text_and_nothing_when_it_is_cut(server):
    request = {
        "input": "Save a note: owl 42",
        "tools": [{"type": "custom", "name": "save_note"}],
        "temperature": 0,
    }
    request["tools"][:0] = RESPONSES_TOOLS[:2]
    whole = server.post(RESPONSES, **request, max_output_tokens=60)
    assert (whole["output"][-1]["type"], whole["output"][-1]["input"]) == ("custom_tool_call", "owl 42")
    events = server.named_events(RESPONSES, **request)
    assert [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"] == ["owl 42"]
    cut = server.post(RESPONSES, **request, max_output_tokens=whole["usage"]["output_tokens"] - 4)["output"][
        -1
    ]
    assert (cut["status"], cut["input"]) == ("incomplete", "")

    tools = [*CHAT_TOOLS[:2], {"type": "custom", "custom": {"name": "save_note"}}]
    request = {"messages": user(request["input"]), "tools": tools, "temperature": 0}
    (call,) = server.post(CHAT, **request)["choices"][0]["message"]["tool_calls"]
    (part,) = [
        x
        for event in server.stream(CHAT, **request)
        for x in event["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert call["custom"] == part["custom"] == {"name": "save_note", "input": "owl 42"}


def test_tools_that_are_loaded_later_reach_the_model(text_only):
    definition = '{"name": "get_time", "description": "Get the time"'
    deferred = [CHAT_TOOLS[0], CHAT_TOOLS[3] | {"defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "get_time"}

    def prompt(messages, tools=deferred):
        return prompt_of(text_only, messages, tools=tools)

    assert definition not in prompt(user("Hi"))
    mixed = prompt(result([reference, *text_parts("Loaded.")]))
    assert f"<tool_response>Loaded.</tool_response><tool_response><tools>\n{definition}" in mixed
    assert "<tool_response>get_time</tool_response>" in prompt(result([reference]), tools=None)
    assert definition in prompt(user("Hi"), [*deferred, {"type": "tool_search_tool_bm25_20251119"}])
    change = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "get_time"}}
    assert definition in prompt(user([change]))
    assert definition not in prompt(user([change, change | {"type": "tool_removal"}]))

    found = {"type": "tool_search_output", "call_id": "a", "tools": RESPONSES_TOOLS[3:]}
    assert_responses_match_chat(text_only, [found], result([reference]), RESPONSES_TOOLS[:1], deferred)
    added = {"type": "additional_tools", "role": "developer", "tools": RESPONSES_TOOLS[:2]}
    assert_responses_match_chat(text_only, [added, *user("Hi")], user("Hi"), None, CHAT_TOOLS[:2])


def test_allowed_tools_narrow_the_list(server):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "add"}}]}
    narrowed = prompt_of(
        server, user("Hi"), tools=CHAT_TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}
    )
    assert narrowed == prompt_of(server, user("Hi"), tools=CHAT_TOOLS[1:2])


def test_a_result_that_is_not_text_is_rendered_as_json(server):
    resource = {"type": "resource", "resource": {"uri": "a", "text": "b"}}
    for value in [{"text": "a", "n": 1}, 7, resource]:
        assert prompt_of(server, result(value)) == prompt_of(server, result(json.dumps(value)))
