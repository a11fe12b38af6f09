"""Structured output on the tiny models, which know no JSON: all that is valid here is the grammar's doing."""

import json
import re

import pytest

from support import TINY
from support.schemas import INTEGER, STRING, record
from support.tools import CHAT_TOOLS, user

jsonschema = pytest.importorskip("jsonschema")

ROUTE = "/v1/chat/completions"
N_SAMPLES = 12
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

# Bounded, so that even a model that rambles must finish.
NAME, DIGIT = STRING | {"maxLength": 6}, INTEGER | {"minimum": 0, "maximum": 9}
CITY = record(city=NAME, big={"type": "boolean"}, ranks={"type": "array", "items": DIGIT, "maxItems": 2})
TOOLS = {
    "get_weather": record(city=NAME, unit={"enum": ["c", "f"]}),
    "add": record(a=DIGIT, b={"anyOf": [{"type": "null"}, record(c=NAME)]}),
    "get_time": {"type": "object", "properties": {}, "additionalProperties": False},
}
LISTED = [
    {"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in TOOLS.items()
]


@pytest.fixture(scope="module")
def dsa_server(glim):
    with glim.serve(TINY / "tiny-dsa", "--max-model-len", 2048, "--max-num-seqs", 8) as running:
        yield running


@pytest.fixture(params=["server", "dsa_server"])
def either(request):
    return request.getfixturevalue(request.param)


def samples(server, **fields):
    """The messages of hot draws with different seeds, each of which must have ended by itself."""
    body = {
        "messages": QUESTION,
        "n": N_SAMPLES,
        "seed": 1,
        "temperature": 1.5,
        "top_p": 1,
        "max_tokens": 700,
    }
    choices = server.post(ROUTE, **body | {"thinking_token_budget": 12} | fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} <= {"stop", "tool_calls"}
    return [choice["message"] for choice in choices]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_samples_fit_the_schema(either):
    contents = [message["content"] for message in samples(either, response_format=schema_format(CITY))]
    for content in contents:
        jsonschema.validate(json.loads(content), CITY)
    assert len(set(contents)) > 1


def test_samples_match_the_regex_or_are_among_the_choices(either):
    pattern = r"(茶|🍵){2}-[0-9]{1,3} [A-Z][a-z]{0,4}\."
    for message in samples(either, structured_outputs={"regex": pattern}):
        assert re.fullmatch(pattern, message["content"])
    choices = ["Rome", "Rome!", 'the "city"']
    assert {message["content"] for message in samples(either, structured_outputs={"choice": choices})} <= set(
        choices
    )


def test_json_object_gives_an_object(server):
    closers = [server.post("/tokenize", prompt=text)["tokens"][0] for text in '"]}']
    for message in samples(
        server, response_format={"type": "json_object"}, logit_bias=dict.fromkeys(closers, 15)
    ):
        assert isinstance(json.loads(message["content"]), dict)


def test_the_grammar_starts_at_the_token_after_the_reasoning_wherever_that_ends(server):
    """A grammar that began a token early or late would be fed a thought, or miss the opening brace."""
    schema = record(big={"type": "boolean"})
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 300}
    thought = server.post(ROUTE, **body)["choices"][0]["message"]["reasoning"]
    for budget in (0, 1, 2, 3, None):
        reply = server.post(
            ROUTE, **body, response_format=schema_format(schema), thinking_token_budget=budget
        )
        message = reply["choices"][0]["message"]
        jsonschema.validate(json.loads(message["content"]), schema)
        assert thought.startswith(message.get("reasoning") or "")
        assert (message.get("reasoning") == thought) == (budget is None)


def test_a_completion_follows_its_grammar_from_the_first_token_and_streams_the_same(server):
    body = {
        "prompt": "The capital of China is",
        "seed": 3,
        "max_tokens": 700,
        "structured_outputs": {"json": CITY},
    }
    text = server.post("/v1/completions", **body)["choices"][0]["text"]
    jsonschema.validate(json.loads(text), CITY)
    assert "".join(event["choices"][0]["text"] for event in server.stream("/v1/completions", **body)) == text


def test_a_grammar_leaves_the_models_own_answer_and_log_probabilities_alone(server):
    body = {"messages": QUESTION, "temperature": 0, "logprobs": True}
    free = server.post(ROUTE, **body)["choices"][0]
    bound = server.post(ROUTE, **body, structured_outputs={"regex": r"[A-Za-z ]+\."})["choices"][0]
    assert bound["message"] == free["message"]
    scores = [[token["logprob"] for token in choice["logprobs"]["content"]] for choice in (bound, free)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def calls_of(message):
    assert not message["content"]
    calls = [call["function"] for call in message["tool_calls"]]
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), TOOLS[call["name"]])
    return [call["name"] for call in calls]


def test_a_required_call_is_made_and_fits_its_tool(either):
    for message in samples(either, tools=LISTED, tool_choice="required", parallel_tool_calls=False):
        assert len(calls_of(message)) == 1


@pytest.mark.parametrize("name", TOOLS)
def test_a_named_tool_is_called(server, name):
    for message in samples(
        server, tools=LISTED, tool_choice={"type": "function", "function": {"name": name}}, n=6
    ):
        assert calls_of(message) == [name]


def test_required_calls_may_be_parallel(server):
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": record(city=STRING)}}]
    question = [{"role": "user", "content": "What is the weather in Paris and Rome?"}]
    (message,) = samples(server, messages=question, tools=tools, tool_choice="required", n=1, temperature=0)
    cities = [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]]
    assert cities == [{"city": "Paris"}, {"city": "Rome"}]


def function(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def greedy(server, question, **fields):
    body = {"messages": user(question), "temperature": 0, "max_tokens": 300}
    return server.post(ROUTE, **body | fields)["choices"][0]


def arguments_of(choice):
    return [json.loads(call["function"]["arguments"]) for call in choice["message"].get("tool_calls") or []]


def favouring(server, text):
    return {server.post("/tokenize", prompt=text)["tokens"][0]: 100}


def test_an_optional_group_cannot_be_entered_in_its_middle(server):
    pattern = "^v[0-9](-[a-z]+)?$"
    body = {"prompt": "a", "temperature": 0, "max_tokens": 12, "logit_bias": favouring(server, "q")}
    for asked, quote in (({"regex": pattern}, ""), ({"json": STRING | {"pattern": pattern}}, '"')):
        text = server.post("/v1/completions", **body, structured_outputs=asked)["choices"][0]["text"]
        assert re.fullmatch(pattern, text.strip(quote))


def test_a_string_with_a_length_can_hold_escapes(server):
    schema = STRING | {"maxLength": 2}
    body = {"prompt": "a", "temperature": 0, "max_tokens": 12, "logit_bias": favouring(server, "\\")}
    text = server.post("/v1/completions", **body, structured_outputs={"json": schema})["choices"][0]["text"]
    assert json.loads(text) == "\\\\"


@pytest.mark.parametrize(
    "grammar", ['root ::= "(" [a-c]{2} ")"', 'start: "(" /[a-c]{2}/ ")"'], ids=["EBNF", "Lark"]
)
def test_samples_follow_the_clients_grammar(server, grammar):
    for message in samples(server, structured_outputs={"grammar": grammar}, n=3):
        assert re.fullmatch(r"\([a-c]{2}\)", message["content"])


WEATHER = "What is the weather in Paris?"
TWO_CITIES = record(city=STRING | {"enum": ["Oslo", "Rome"]})


def test_a_strict_tool_is_held_to_its_schema_though_the_model_need_not_call_it(either):
    loose, strict = ([function("get_weather", TWO_CITIES, strict=is_strict)] for is_strict in (False, True))
    assert arguments_of(greedy(either, WEATHER, tools=loose)) == [{"city": "Paris"}]
    assert arguments_of(greedy(either, WEATHER, tools=strict)) in ([{"city": "Oslo"}], [{"city": "Rome"}])
    free, held = (greedy(either, QUESTION[0]["content"], tools=tools) for tools in (loose, strict))
    assert held == free and not arguments_of(held)


def test_strict_holds_in_the_other_dialects(server):
    body = {"temperature": 0}
    tool = {"name": "get_weather", "strict": True}
    output = server.post(
        "/v1/responses", **body, input=WEATHER, tools=[tool | {"type": "function", "parameters": TWO_CITIES}]
    )["output"]
    jsonschema.validate(json.loads(output[-1]["arguments"]), TWO_CITIES)
    content = server.post(
        "/v1/messages",
        **body,
        max_tokens=300,
        messages=user(WEATHER),
        tools=[tool | {"input_schema": TWO_CITIES}],
    )["content"]
    jsonschema.validate(content[-1]["input"], TWO_CITIES)


def test_a_required_call_of_a_freeform_tool_matches_its_regex(server):
    tool = {
        "type": "custom",
        "name": "pick",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a|b{2}"},
    }
    output = server.post(
        "/v1/responses",
        input=WEATHER,
        temperature=0,
        tools=[tool],
        tool_choice={"type": "custom", "name": "pick"},
    )["output"]
    assert output[-1]["input"] in ("a", "bb")


def test_a_format_beside_tools_applies_to_the_answer_and_leaves_calls_alone(server):
    total = record(total=DIGIT)
    fields = {"tools": CHAT_TOOLS, "response_format": schema_format(total)}
    for choice in ("auto", "required"):
        assert arguments_of(greedy(server, "Add 59 and 63.", **fields, tool_choice=choice)) == [
            {"a": 59, "b": 63}
        ]
    unwilling = {token: -100 for token in favouring(server, "<tool_call>")}
    for more in ({"tool_choice": "none"}, {"logit_bias": unwilling}):
        content = greedy(server, "Add 59 and 63.", **fields, **more)["message"]["content"]
        jsonschema.validate(json.loads(content), total)


AWKWARD = {
    "lookahead": STRING | {"pattern": "^(?!a).$"},
    "tuple": {"type": "array", "items": [STRING, INTEGER]},
    "set": {"type": "array", "uniqueItems": True},
    "pattern_and_length": STRING | {"pattern": "^a+$", "maxLength": 3},
}


def test_only_a_strict_tool_can_cause_a_refusal(server):
    tools = CHAT_TOOLS + [function(name, record(value=schema)) for name, schema in AWKWARD.items()]
    assert arguments_of(greedy(server, "Add 59 and 63.", tools=tools, tool_choice="required"))
    strict = [function("f", record(value=AWKWARD["set"]), strict=True)]
    error = server.http.post(ROUTE, json={"messages": QUESTION, "tools": strict}).json()["error"]
    assert error["param"] == "tools" and "tool f: properties: value: `uniqueItems`" in error["message"]


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "add"}}])
def test_min_tokens_never_changes_a_call(server, choice):
    fields = {"tools": CHAT_TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "min_tokens": 60}
    reply = greedy(server, "Add 59 and 63.", **fields)
    assert [call["function"]["arguments"] for call in reply["message"]["tool_calls"]] == [
        '{"a": 59, "b": 63}'
    ]


def test_min_tokens_holds_for_as_long_as_the_grammar_can_go_on(server):
    body = {"prompt": "2+2=", "temperature": 0, "min_tokens": 5, "max_tokens": 30}
    for pattern, n_letters in (("4,?", 2), ("4[,!]{0,3}", 4)):
        choice = server.post("/v1/completions", **body, structured_outputs={"regex": pattern})["choices"][0]
        assert (len(choice["text"]), choice["finish_reason"]) == (n_letters, "stop")


def test_a_keyword_that_would_be_ignored_is_a_400(server):
    schema = record(tags={"type": "array", "uniqueItems": True})
    reply = server.http.post(ROUTE, json={"messages": QUESTION, "response_format": schema_format(schema)})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "response_format")
    assert "tags: `uniqueItems` is not supported" in reply.json()["error"]["message"]
