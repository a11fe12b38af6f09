"""Random walks through grammars on the tiny vocabulary, judged by jsonschema and re."""

import json
import re

import pytest
from tokenizers import Tokenizer

from support import TINY
from support.schemas import INTEGER, STRING, chain, record

jsonschema = pytest.importorskip("jsonschema")

TOKENIZER = TINY / "tiny-flash/tokenizer.json"
reference = Tokenizer.from_file(str(TOKENIZER))


@pytest.fixture(scope="module", autouse=True)
def vocabulary(driver):
    driver.ask(open=str(TOKENIZER))


def walks(driver, **grammar):
    ended = [ids for ids in driver.ask(grammar=grammar, walks=40) if ids is not None]
    assert len(ended) >= 15
    return [reference.decode(ids, skip_special_tokens=False) for ids in ended]


def matches(driver, text, **grammar):
    return driver.ask(grammar=grammar, match=reference.encode(text).ids)


PETS = {
    "$defs": {
        "Cat": record(kind={"const": "cat"}, lives=INTEGER),
        "Dog": record(kind={"enum": ["dog", "pup"]}),
    },
    "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    "discriminator": {"propertyName": "kind"},
}
TREE = {
    "properties": {"leaves": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}},
    "required": ["leaves"],
}

# Each with a value that it must allow.
SCHEMAS = [
    (True, [1, {"a": None}]),
    ({"type": "object"}, {"any": ["thing", 1.5]}),
    ({"type": "array"}, [1, "two"]),
    (record(name=STRING, age=INTEGER | {"minimum": -3, "maximum": 120}), {"name": '茶 "x"\n', "age": 120}),
    ({"type": "object", "properties": {"a": STRING, 'quo"te': {"type": "boolean"}}}, {'quo"te': True}),
    ({"type": "number", "exclusiveMinimum": 0.5, "maximum": 2}, 0.75),
    (INTEGER | {"multipleOf": 7}, 49),
    (STRING | {"minLength": 2, "maxLength": 5}, "茶🍵"),
    (STRING | {"pattern": "^[一-龥]+.{2}$"}, "你好!?"),
    (STRING | {"pattern": r"^\S{1,4}@[^@]+$", "format": "email"}, "a@b"),
    (STRING | {"format": "date"}, "2024-02-11"),
    ({"type": ["string", "null"], "enum": ["a", None, 3]}, None),
    ({"const": "x", "enum": ["x"], "type": "string"}, "x"),
    ({"minimum": 3}, 4),
    ({"type": "integer", "anyOf": [{"type": "string"}, {"type": "number", "maximum": 4}]}, 4),
    ({"allOf": [{"$ref": "#/parts/n"}], "description": "", "parts": {"n": INTEGER}}, 5),
    ({"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "uniqueItems": False}, ["a", 1]),
    ({"type": "array", "items": {"enum": [1, "b"]}, "minItems": 2, "maxItems": 3}, [1, "b", 1]),
    (
        {"type": "object", "additionalProperties": INTEGER, "propertyNames": {"pattern": "^k[0-9]$"}},
        {"k1": 2},
    ),
    ({"type": "object", "patternProperties": {"^x": INTEGER}, "maxProperties": 2}, {"x": 1}),
    (record(a=INTEGER) | {"additionalProperties": STRING}, {"a": 1, "b": "c"}),
    (record(format=STRING, enum=INTEGER, title=STRING), {"format": "", "enum": 1, "title": ""}),
    (PETS, {"kind": "cat", "lives": 9}),
    (TREE, {"leaves": [{"leaves": []}]}),
]


@pytest.mark.parametrize(("schema", "example"), SCHEMAS)
def test_a_schema_allows_its_example_and_only_valid_values(driver, schema, example):
    for indent in (None, 4):
        assert matches(driver, json.dumps(example, indent=indent, ensure_ascii=False), schema=schema)
    for text in walks(driver, schema=schema):
        jsonschema.validate(json.loads(text), schema)


def test_a_bounded_string_holds_no_control_character(driver):
    assert not matches(driver, '"a\tb"', schema=STRING | {"maxLength": 9})


@pytest.mark.parametrize("token", ["</think>", "<tool_call>", "<|user|>"])
def test_text_never_holds_a_tag_or_a_special_token(driver, token):
    assert not matches(driver, f'"{token}"', schema=STRING)
    assert not matches(driver, f'"{token}"', schema=STRING | {"pattern": "[^x]*"})
    assert not matches(driver, token, regex=".*")


@pytest.mark.parametrize(
    "pattern", [r"[0-9]{3}-[a-f]+", r"(yes|no), \w+\.", r"茶|🍵{2}", r"[^a]{1,4}", r"a?"]
)
def test_a_regex_allows_only_whole_matches(driver, pattern):
    for text in walks(driver, regex=pattern):
        assert re.fullmatch(pattern, text)


def test_nothing_follows_a_match(driver):
    assert matches(driver, "ab", regex="[a-z]+")
    assert not matches(driver, "ab\x01", regex="[a-z]+")


def test_choices_are_literal_and_each_can_be_reached(driver):
    choices = ["a", "ab", '"茶" [x]*\n', ""]
    assert set(walks(driver, choice=choices)) <= set(choices)
    assert all(matches(driver, choice, choice=choices) for choice in choices)


# ---- Tool calls ----

TOOLS = {
    "get_time": None,
    "get": record(city=STRING, unit={"enum": ["c", "f"]}, code=STRING | {"pattern": "^[A-Z]{2}$"}),
    "plan": {
        "$defs": {"Step": record(n=INTEGER, note=STRING)},
        "properties": {
            "steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}, "maxItems": 2},
            "limit": {"anyOf": [INTEGER | {"minimum": 1}, {"type": "null"}]},
            "label": {"type": ["string", "null"], "maxLength": 3},
        },
        "required": ["steps"],
    },
}
RAW = {"city", "unit", "code", "label"}
ARGUMENT = r"<arg_key>(\w+)</arg_key><arg_value>(.*?)</arg_value>"


def read_calls(text):
    call = rf"<tool_call>(\w+)((?:{ARGUMENT})*?)</tool_call>"
    assert re.fullmatch(f"(?:{call})+", text, re.S)
    for name, body, *_ in re.findall(call, text, re.S):
        pairs = re.findall(ARGUMENT, body, re.S)
        yield (
            name,
            {key: value if key in RAW and value != "null" else json.loads(value) for key, value in pairs},
        )


@pytest.mark.parametrize("parallel", [None, True])
def test_calls_name_a_tool_and_fit_its_schema(driver, parallel):
    outputs = [list(read_calls(text)) for text in walks(driver, tools=TOOLS, parallel=parallel)]
    assert {name for calls in outputs for name, _ in calls} == set(TOOLS)
    assert any(len(calls) > 1 for calls in outputs) == bool(parallel)
    for name, arguments in sum(outputs, []):
        jsonschema.validate(arguments, TOOLS[name] or {"const": {}})


def test_string_arguments_are_raw_and_tags_are_single_tokens(driver):
    tools = {"f": record(s=STRING)}
    call = "<tool_call>f<arg_key>s</arg_key><arg_value>{}</arg_value></tool_call>"
    assert matches(driver, call.format(' a "b"\n\t\\ 茶'), tools=tools)
    assert matches(driver, call.format(""), tools=tools)
    assert not matches(driver, call.format("<arg_key>"), tools=tools)
    spelled = reference.encode("<tool_").ids + reference.encode(call.removeprefix("<tool_")).ids
    assert not driver.ask(grammar={"tools": tools}, match=spelled)


# ---- Refusals ----


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ({"schema": record(a={"type": "array", "uniqueItems": True})}, "properties: a: `uniqueItems` is not"),
        ({"schema": {"items": {"not": STRING}}}, "items: `not` is not supported"),
        ({"schema": {"if": STRING, "then": False}}, "`if`"),
        ({"schema": {"allOf": [INTEGER, {"minimum": 1}]}}, "`allOf`"),
        ({"schema": {"oneOf": [INTEGER, {"type": "number"}]}}, "`oneOf`"),
        ({"schema": {"oneOf": [{"enum": [1, 2]}, {"enum": [2.0]}]}}, "`oneOf`"),
        ({"schema": {"anyOf": [STRING], "maxLength": 3}}, "`maxLength` is not supported beside `anyOf`"),
        ({"schema": {"$ref": "other.json"}}, "`$ref`"),
        ({"schema": {"$ref": "#/$defs/missing"}}, "`$ref`"),
        ({"schema": {"$ref": "#"}}, "allows no value"),
        ({"schema": {"type": "object", "required": ["a"]}}, "`required`"),
        ({"schema": record(a=STRING) | {"patternProperties": {"a": INTEGER}}}, "`patternProperties`"),
        ({"schema": {"type": "object", "minProperties": 2}}, "`minProperties`"),
        ({"schema": {"type": "text"}}, "`type`"),
        ({"schema": {"type": "string", "enum": [1]}}, "allows no value"),
        ({"schema": {"type": "number", "multipleOf": 0.5}}, "multipleOf"),
        ({"schema": STRING | {"pattern": "a+", "maxLength": 3}}, "maxLength"),
        ({"schema": STRING | {"pattern": 'a"b'}}, "pattern"),
        ({"schema": STRING | {"pattern": "(?=a)b"}}, "Lookahead"),
        ({"schema": STRING | {"pattern": 5}}, "pattern"),
        ({"schema": STRING | {"minLength": "5"}}, "minLength"),
        ({"schema": [1]}, "must be an object"),
        ({"schema": {"enum": [str(n) for n in range(50000)]}}, "too large"),
        ({"regex": "(a"}, "not closed"),
        ({"regex": r"(a)\1"}, "Backreference"),
        ({"regex": "a^b"}, "'^'"),
        ({"choice": []}, "at least one"),
        ({"choice": ["a", 1]}, "must be a string"),
        ({"tools": {}}, "no tool"),
        ({"tools": {"f": record(a={"contains": STRING})}}, "tool f: properties: a: `contains`"),
        ({"tools": {"f": {"anyOf": [record(a=STRING)]}}}, "`anyOf` is not supported at the top"),
        ({"tools": {"f": STRING}}, "of type object"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(driver, grammar, message):
    with pytest.raises(driver.Refused, match=re.escape(message)):
        driver.ask(grammar=grammar, walks=0)


@pytest.mark.parametrize(
    "grammar",
    [
        {"regex": "(" * 100000 + "a" + ")" * 100000},
        {"schema": STRING | {"pattern": "((((a{99}){99}){99}){99}){99}"}},
        {"schema": chain(30, lambda next_one: {"anyOf": [next_one] * 4})},
    ],
    ids=["nested", "repeated", "branching"],
)
def test_a_monstrous_grammar_compiles_or_is_refused_and_the_process_lives(driver, grammar):
    try:
        driver.ask(grammar=grammar, walks=0)
    except driver.Refused as refusal:
        assert re.search("too (large|complex)|[Nn]est", str(refusal))
    assert matches(driver, "a", regex="a")


def test_compiling_is_cut_off_when_its_budget_is_spent(driver):
    with pytest.raises(driver.Refused, match="too complex: it needs too much"):
        driver.ask(
            grammar={"schema": record(**{"k" * 100000: STRING}) | {"additionalProperties": True}}, walks=0
        )
