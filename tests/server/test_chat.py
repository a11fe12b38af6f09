"""/v1/chat/completions, through the openai client."""

import codecs
import json
import shutil

import pytest

from support import TINY, shared_path
from support.expected import text_cases
from support.tools import text_parts

CASES = text_cases("tiny-flash")
FLASH = TINY / "tiny-flash"
ROUTE = "/v1/chat/completions"
SMALL = ["--max-model-len", 2048, "--max-num-seqs", 2, "--max-num-batched-tokens", 512]


def answer_of(case):
    return case["output_text"].partition("</think>")[2]


def joined(events, field):
    return "".join(event["choices"][0]["delta"].get(field, "") for event in events)


@pytest.fixture
def chat(client):
    def call(case, **fields):
        return client.chat.completions.create(model="tiny", temperature=0, **CASES[case]["request"], **fields)

    return call


def test_reply(chat):
    case, reply = CASES["chat-france"], chat("chat-france")
    (choice,) = reply.choices
    assert (reply.object, reply.id[:9]) == ("chat.completion", "chatcmpl-")
    assert (choice.message.role, choice.message.content) == ("assistant", answer_of(case))
    assert choice.message.reasoning == choice.message.reasoning_content == "The user asks about France."
    assert (choice.finish_reason, choice.logprobs) == ("stop", None)
    assert reply.usage.total_tokens == len(case["prompt_ids"]) + len(case["output_ids"])


def test_max_completion_tokens_beats_max_tokens(chat):
    reply = chat("count", max_tokens=9, max_completion_tokens=4)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "length")


def test_the_client_rebuilds_a_stream(client):
    case = CASES["tool-result"]
    request = {"model": "tiny", "messages": case["request"]["messages"], "temperature": 0, "n": 2}
    request |= {"extra_body": {"tools": case["request"]["tools"]}, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**request) as stream:
        reply = stream.get_final_completion()
    assert [(c.message.role, c.message.content) for c in reply.choices] == [
        ("assistant", answer_of(case))
    ] * 2
    assert reply.usage.completion_tokens == 2 * len(case["output_ids"])


def test_the_first_chunk_has_the_role_the_prompt_and_a_token(chat):
    first, *rest = chat("count", max_tokens=20, stream=True, extra_body={"return_token_ids": True})
    assert (first.object, first.prompt_token_ids) == ("chat.completion.chunk", CASES["count"]["prompt_ids"])
    assert first.choices[0].delta.role == "assistant"
    assert first.choices[0].token_ids
    assert not any(chunk.choices[0].delta.role or chunk.usage for chunk in rest)


def test_logprobs_carry_the_bytes_of_split_characters(chat):
    choice = chat("split-characters", logprobs=True, top_logprobs=3).choices[0]
    *said, _ = rows = choice.logprobs.content
    assert b"".join(bytes(row.bytes) for row in said).decode() == CASES["split-characters"]["output_text"]
    for row in rows:
        logprobs = [top.logprob for top in row.top_logprobs]
        assert (len(logprobs), logprobs) == (3, sorted(logprobs, reverse=True))
        assert (row.top_logprobs[0].bytes, logprobs[0]) == (row.bytes, row.logprob)


def test_characters_that_span_tokens_are_streamed_whole(server):
    """The fault: each token is decoded alone, so that a character's bytes become U+FFFD or broken UTF-8."""
    for name in ["split-characters", "greeting"]:
        events = server.stream(ROUTE, **CASES[name]["request"], temperature=0)
        assert joined(events, "content") == answer_of(CASES[name])


def test_a_stream_cut_inside_a_character_equals_the_plain_reply(server):
    request, texts = CASES["split-characters"]["request"] | {"temperature": 0}, []
    for limit in range(7, 15):
        texts.append(
            server.post(ROUTE, **request, max_tokens=limit)["choices"][0]["message"]["content"] or ""
        )
        events = server.stream(ROUTE, **request, max_tokens=limit)
        assert joined(events, "content") == texts[-1]
    assert any(text.endswith("\ufffd") for text in texts)


def prompt_of(server, **request):
    return server.post("/detokenize", tokens=server.post("/tokenize", **request)["tokens"])["prompt"]


def call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


# A conversation as a client might send it, and as a template must receive it.
SENT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": text_parts("Add ", "1 and 2.")},
        {"role": "developer", "content": text_parts("No", "lists.")},
        {
            "role": "assistant",
            "content": None,
            "reasoning": "Hm.",
            "tool_calls": [call("add", '{"b":1e3,"a":"茶"}')],
        },
        {"role": "tool", "tool_call_id": "add", "content": text_parts("41", "crates")},
        {"role": "assistant", "tool_calls": [call("now", "")]},
        {"role": "tool", "tool_call_id": "now", "content": "noon"},
        {"role": "assistant", "content": "Done.", "reasoning_content": "So.", "tool_calls": []},
        {"role": "user", "content": "Thanks."},
    ],
    "tools": [
        {
            "function": {"parameters": {"z": 1, "a": 2}, "description": "Adds", "name": "add"},
            "type": "function",
        },
        {"type": "function", "function": {"name": "now"}},
    ],
}
NORMALISED = {
    "messages": [
        {"role": "system", "content": "Be brief.\n\nNo\nlists."},
        SENT["messages"][1],
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hm.",
            "tool_calls": [call("add", {"b": 1e3, "a": "茶"})],
        },
        {"role": "tool", "tool_call_id": "add", "content": "41\ncrates"},
        {"role": "assistant", "content": "", "tool_calls": [call("now", {})]},
        SENT["messages"][6],
        {"role": "assistant", "content": "Done.", "reasoning_content": "So."},
        SENT["messages"][8],
    ],
    "tools": [
        {
            "type": "function",
            "function": {"name": "add", "description": "Adds", "parameters": {"z": 1, "a": 2}},
        },
        {"type": "function", "function": {"name": "now", "description": None, "parameters": None}},
    ],
}


def render(template, **variables):
    """With Jinja2, set up as transformers does it."""
    sandbox = pytest.importorskip("jinja2.sandbox")
    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, ensure_ascii=False: json.dumps(value, ensure_ascii=ensure_ascii)
    return jinja.from_string(template).render({"add_generation_prompt": True} | NORMALISED | variables)


# Fields of a request, and the template's variables that they set.
OPTIONS = [
    ({}, {}),
    ({"reasoning_effort": "high"}, {"reasoning_effort": "high", "enable_thinking": True}),
    ({"reasoning_effort": "none"}, {"reasoning_effort": "low", "enable_thinking": False}),
    (
        {
            "reasoning_effort": "low",
            "chat_template_kwargs": {"enable_thinking": False, "clear_thinking": False},
        },
        {"reasoning_effort": "low", "enable_thinking": False, "clear_thinking": False},
    ),
    ({"add_generation_prompt": False}, {"add_generation_prompt": False}),
]


def test_conversations_are_normalised_before_rendering(server):
    template = (FLASH / "chat_template.jinja").read_text()
    for fields, variables in OPTIONS:
        assert prompt_of(server, **SENT, **fields) == render(template, **variables)


@pytest.fixture
def bare_checkpoint(tmp_path):
    """tiny-flash without its chat template."""
    for path in FLASH.iterdir():
        if path.name == "tokenizer_config.json":
            shutil.copyfile(path, tmp_path / path.name)
        elif path.name != "chat_template.jinja":
            (tmp_path / path.name).symlink_to(path)
    return tmp_path


@pytest.mark.parametrize("release", ["GLM-5.2", "GLM-5.3-Flash"])
def test_a_real_template_in_the_tokenizer_config(glim, bare_checkpoint, release):
    template = shared_path(f"models/{release}/chat_template.jinja").read_text()
    (bare_checkpoint / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with glim.serve(bare_checkpoint, *SMALL) as server:
        for fields, variables in OPTIONS[2:4]:
            assert prompt_of(server, **SENT, **fields) == render(template, **variables)


def test_a_snapshot_of_links_to_files_saved_on_windows_renders_the_same_prompt(glim, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "My Models" / "snapshot 1"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, path in enumerate(FLASH.iterdir()):
        data = path.read_bytes()
        is_text = path.suffix != ".safetensors"
        (blobs / str(number)).write_bytes(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") if is_text else data)
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    with glim.serve(snapshot, *SMALL) as server:
        assert prompt_of(server, **SENT) == render((FLASH / "chat_template.jinja").read_text())
        assert server.post("/v1/completions", prompt="2+2=", temperature=0)["choices"][0]["text"] == "4"


def test_without_a_template_only_chat_is_refused(glim, bare_checkpoint):
    with glim.serve(bare_checkpoint, *SMALL) as server:
        reply = server.http.post(ROUTE, json=CASES["greeting"]["request"])
        assert (reply.status_code, "no chat template" in reply.text) == (400, True)
        assert server.post("/v1/completions", prompt="2+2=", temperature=0)["choices"][0]["text"] == "4"


def test_a_template_that_does_not_compile_stops_start_up(glim, bare_checkpoint):
    (bare_checkpoint / "chat_template.jinja").write_text("{% if messages %}")
    result = glim.run("serve", bare_checkpoint, "--port", 0)
    assert (result.returncode, "chat template" in result.stderr) == (1, True)
