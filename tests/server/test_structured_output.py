"""Structured output on the tiny models, which know no JSON: all that is valid here is the grammar's doing."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import TINY
from support.schemas import INTEGER, STRING, chain, record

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


def test_a_keyword_that_would_be_ignored_is_a_400(server):
    schema = record(tags={"type": "array", "uniqueItems": True})
    reply = server.http.post(ROUTE, json={"messages": QUESTION, "response_format": schema_format(schema)})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "response_format")
    assert "tags: `uniqueItems` is not supported" in reply.json()["error"]["message"]


@pytest.mark.timed
def test_slow_compilations_stall_neither_plain_requests_nor_other_grammars(server):
    def timed(**fields):
        start = time.monotonic()
        server.post("/v1/completions", prompt="2+2=", max_tokens=2, **fields)
        return time.monotonic() - start

    # More of them than the server has workers.
    schemas = [chain(1000 + n, lambda next_one: {"items": next_one}) for n in range(5)]
    with ThreadPoolExecutor(len(schemas)) as pool:
        slow = [pool.submit(timed, structured_outputs={"json": schema}) for schema in schemas]
        waits = []
        while not all(request.done() for request in slow):
            waits += [timed(), timed(structured_outputs={"regex": f"4|{len(waits)}"})]
            time.sleep(0.05)
    assert max(waits) < min(request.result() for request in slow) / 2
