"""What the grammar of a JSON Schema allows, judged by the jsonschema package."""

import datetime
import ipaddress
import json
import os
import random
import re
import uuid
from urllib.parse import urlsplit

import pytest

from support.schemas import INTEGER, STRING, chain, record

jsonschema = pytest.importorskip("jsonschema")

N_RANDOM_SCHEMAS = int(os.environ.get("GLIM_RANDOM_SCHEMAS", "60"))
NUMBER, ARRAY, OBJECT = {"type": "number"}, {"type": "array"}, {"type": "object"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
PETS = {
    "$defs": {
        "Cat": record(kind={"const": "cat"}, lives=INTEGER),
        "Dog": record(kind={"enum": ["dog", "pup"]}),
    },
    "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    "discriminator": {"propertyName": "kind"},
}
TREE = {"properties": {"leaves": ARRAY | {"items": {"$ref": "#"}, "maxItems": 2}}, "required": ["leaves"]}
A_AND_B = OBJECT | {"properties": {"a": INTEGER, "b": INTEGER}}
URL = STRING | {"format": "uri", "minLength": 1, "maxLength": 2083}

# Each schema with values that it must allow, and values that it must not.
CASES = {
    "anything": (True, [[1, {"a": None}]], []),
    "any object": (OBJECT, [{"any": ["thing", 1.5]}], [[]]),
    "record": (
        record(name=STRING, age=INTEGER | {"minimum": -3, "maximum": 120}),
        [{"name": '茶 "x"\n', "age": 120}, {"name": "", "age": -3}],
        [{"name": "", "age": 121}, {"name": "", "age": -4}, {"name": ""}],
    ),
    "optional": (
        OBJECT | {"properties": {"a": STRING, 'quo"te@': {"type": "boolean"}}},
        [{'quo"te@': True}, {}],
        [],
    ),
    "keywords as names": (record(format=STRING, enum=INTEGER), [{"format": "", "enum": 1}], []),
    "recursion": (TREE, [{"leaves": [{"leaves": []}]}], [{"leaves": [{}]}]),
    # Numbers
    "bounds": (NUMBER | {"exclusiveMinimum": 0.5, "maximum": 2}, [0.5000001, 2, 2.0], [0.5, 2.01]),
    "below one": (NUMBER | {"minimum": -0.25, "exclusiveMaximum": 1}, [-0.25, 0, 0.999], [-0.251, 1.0]),
    "draft 4 bounds": (
        DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3},
        [2, 3],
        [1],
    ),
    "int64": (INTEGER | {"maximum": 2**63 - 1, "minimum": -1e300}, [2**63 - 1, -5], [2**63]),
    "multiple": (INTEGER | {"multipleOf": 7, "minimum": -7}, [49, -7, 0], [48, -14]),
    "implied type": ({"minimum": 3}, [4], [2]),
    # Strings
    "length": (STRING | {"minLength": 2, "maxLength": 5}, ["茶🍵", 'a\n"\\\t'], ["a", "a\nbcde"]),
    "long length": (STRING | {"maxLength": 600}, ["line\n" * 120], ["line\n" * 120 + "x"]),
    "optional group": (STRING | {"pattern": "^v[0-9](-[a-z]+)?$"}, ["v1", "v1-a"], ["v1qqqqq"]),
    "escapes in a pattern": (STRING | {"pattern": r'^a"\\.\n$'}, ['a"\\"\n'], ["a"]),
    "one anchor": (STRING | {"pattern": "^https://"}, ["https://a.b"], ["http://a.b"]),
    "no anchor": (STRING | {"pattern": r"\S", "minLength": 3}, [" a "], ["   "]),
    "pattern and length": (
        STRING | {"pattern": "^[a-z]+(-[a-z]+)*$", "maxLength": 5},
        ["ab-cd"],
        ["ab-cde", "ab-"],
    ),
    "pattern and format": (
        STRING | {"pattern": "^a@b", "format": "email", "maxLength": 7},
        ["a@b.org"],
        ["b@b.org"],
    ),
    "format and length": (
        URL,
        ["https://a.b/c?d=%20#e", "https://a.b/" + "c" * 2071, "https://a.b/" + "c%20" * 200],
        ["https://a.b/" + "c" * 2072, "https://a.b/" + "%20" * 691],
    ),
    "format that cannot fit": (STRING | {"format": "uuid", "maxLength": 3}, ["abc"], ["abcd"]),
    # Constants
    "enum and type": ({"type": ["string", "null"], "enum": ["a", None, 3]}, [None, "a"], [3]),
    "beside enum": ({"enum": ["a", "abc", 1, 7.0], "maxLength": 2, "minimum": 5}, ["a", 7], ["abc", 1]),
    "enum of containers": (
        {"enum": [[1, "a"], {"b": [None]}, 2], "maxItems": 2},
        [[1, "a"], {"b": [None]}, 2],
        [[1]],
    ),
    # References
    "beside $ref": (
        {"$ref": "#/$defs/s", "maxLength": 2, "$defs": {"s": STRING | {"minLength": 1}}},
        ["a"],
        ["", "abc"],
    ),
    "escaped $ref": ({"$ref": "#/a%20b/c~1d", "a b": {"c/d": INTEGER}}, [1], ["a"]),
    "$ref by id": (
        {
            "$id": "urn:root",
            "$defs": {"a": INTEGER | {"$anchor": "n"}},
            "prefixItems": [{"$ref": "#n"}, {"$ref": "urn:root#/$defs/a"}],
        },
        [[1, 2]],
        [[1, "a"]],
    ),
    "unused definition": (INTEGER | {"$defs": {"a": {"contains": 1}}}, [1], []),
    # Arrays
    "tuple": (
        ARRAY | {"prefixItems": [STRING, INTEGER], "items": False, "uniqueItems": False},
        [["a", 1]],
        [["a", 1, 2]],
    ),
    "draft 7 tuple": (
        DRAFT_7 | ARRAY | {"items": [STRING], "additionalItems": INTEGER},
        [["a", 1, 2]],
        [["a", "b"]],
    ),
    "counts": (
        ARRAY | {"items": {"enum": [1, "b"]}, "minItems": 2, "maxItems": 3},
        [[1, "b", 1]],
        [[1], [1] * 4],
    ),
    "large counts": (ARRAY | {"items": {"const": 1}, "maxItems": 140}, [[1] * 140, [1] * 128], [[1] * 141]),
    "impossible items": (ARRAY | {"items": False}, [[]], [[1]]),
    # Objects
    "required without a property": (
        OBJECT | {"required": ["a"], "additionalProperties": STRING},
        [{"a": ""}],
        [{}, {"a": 1}],
    ),
    "additional": (
        record(é=INTEGER) | {"additionalProperties": STRING},
        [{"é": 1, "b": "c", "éa": ""}],
        [{"é": 1, "b": 1}],
    ),
    "names": (
        OBJECT | {"additionalProperties": INTEGER, "propertyNames": {"pattern": "^k", "maxLength": 2}},
        [{"k1": 2}],
        [{"k12": 2}],
    ),
    "mixed rules for keys": (
        record(xa=NUMBER)
        | {"patternProperties": {"^x": INTEGER, "y$": {"minimum": 5}}, "additionalProperties": STRING},
        [{"xa": 1, "xy": 5, "y": 5.5, "z": ""}],
        [{"xa": 1.5}, {"xa": 1, "xy": 4}, {"xa": 1, "xy": 5.5}, {"xa": 1, "x": ""}],
    ),
    "property counts": (
        OBJECT | {"properties": dict.fromkeys("abc", INTEGER), "minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}],
        [{"b": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "impossible optional property": (
        OBJECT | {"properties": {"a": STRING | {"enum": [1]}, "b": INTEGER}},
        [{"b": 1}],
        [{"a": 1}],
    ),
    "unevaluated": (
        {"allOf": [record(a=INTEGER)], "unevaluatedProperties": STRING},
        [{"a": 1, "b": ""}],
        [{"a": 1, "b": 1}],
    ),
    # Combinations
    "allOf": (
        {"allOf": [record(a=NUMBER), record(a=INTEGER, b=STRING)]},
        [{"a": 1, "b": ""}],
        [{"a": 1.5, "b": ""}],
    ),
    "closed allOf": (
        {"allOf": [record(a=INTEGER) | {"additionalProperties": False}, A_AND_B]},
        [{"a": 1}],
        [{"a": 1, "b": 1}],
    ),
    "beside anyOf": ({"anyOf": [STRING, INTEGER], "maxLength": 1}, ["a", 10], ["ab"]),
    "tagged oneOf": (PETS, [{"kind": "cat", "lives": 9}, {"kind": "pup"}], [{"kind": "cat"}]),
    "overlapping types": ({"oneOf": [INTEGER, NUMBER]}, [1.5], [1, 1.0]),
    "overlapping enums": ({"oneOf": [{"enum": [1, 2]}, {"enum": [2.0, 3]}]}, [1, 3], [2]),
    "overlapping multiples": (INTEGER | {"oneOf": [{"multipleOf": 3}, {"multipleOf": 5}]}, [9, 10], [15, 7]),
    "overlapping patterns": (
        STRING | {"oneOf": [{"pattern": "^a"}, {"pattern": "b$"}], "maxLength": 3},
        ["ax", "xb"],
        ["ab", "ab\n"],
    ),
    "oneOf required": (
        A_AND_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}],
    ),
    "not": (STRING | {"not": {"enum": ["a", ""]}}, ["ab"], ["a", ""]),
    "if": (
        A_AND_B | {"required": ["a"], "if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        [{"a": 1, "b": 1}, {"a": 10}],
        [{"a": 1}],
    ),
    "dependencies": (A_AND_B | {"dependentRequired": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
}


def validator_of(schema):
    return jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)(schema)


def spell(value, indent=None):
    return json.dumps(value, indent=indent, ensure_ascii=False)


@pytest.mark.parametrize("name", CASES)
def test_a_schema_allows_its_examples_and_only_valid_values(grammars, name):
    schema, allowed, barred = CASES[name]
    validator = validator_of(schema)
    assert all(map(validator.is_valid, allowed)) and not any(map(validator.is_valid, barred))
    texts = [spell(value, indent) for indent in (None, 4) for value in allowed]
    assert grammars.match_each(texts, schema=schema) == [True] * len(texts)
    assert grammars.match_each([spell(value) for value in barred], schema=schema) == [False] * len(barred)
    for text in grammars.walks(12, schema=schema):
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STRING | {"maxLength": 9}, '"a\tb"'),
        (STRING, r'"\ud83c"'),
        (NUMBER, "1e999"),
        (NUMBER | {"exclusiveMaximum": 1}, "0.99999999999999999"),
        (record(a=INTEGER) | {"additionalProperties": STRING}, '{"a": 1, "a": ""}'),
        (record(a=INTEGER) | {"additionalProperties": STRING}, r'{"a": 1, "\u0061": ""}'),
        (OBJECT | {"properties": {"a": INTEGER}, "minProperties": 2}, '{"b": 1, "b": 1}'),
    ],
)
def test_text_that_would_not_be_read_as_a_valid_value_is_barred(grammars, schema, text):
    assert not grammars.matches(text, schema=schema)


@pytest.mark.parametrize(
    ("name", "read", "example"),
    [
        ("date", datetime.date.fromisoformat, "2024-02-29"),
        ("date-time", datetime.datetime.fromisoformat, "1999-12-31T23:59:59.5+08:00"),
        ("ipv4", ipaddress.IPv4Address, "10.0.255.1"),
        ("ipv6", ipaddress.IPv6Address, "2001:db8::8:1"),
        ("uuid", uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        ("uri", lambda text: urlsplit(text).scheme[0], "postgres://me:secret@db:5432/x?a=b"),
        ("uri-reference", urlsplit, "../a#b"),
    ],
)
def test_a_format_gives_strings_that_python_reads(grammars, name, read, example):
    schema = STRING | {"format": name}
    assert grammars.matches(spell(example), schema=schema)
    for text in grammars.walks(schema=schema):
        read(json.loads(text))


def random_schema(rng, depth):
    def part():
        return random_schema(rng, depth - 1)

    def parts():
        return [part() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample("abc", rng.randint(1, 2))

    types = ["string", "integer", "number", "null", "array", "object"]
    keywords = {
        "type": lambda: rng.sample(types, rng.randint(1, 3)),
        "enum": lambda: rng.sample([0, 1, 2.5, "a", "ab", None, True, [1], {"a": 1}], 4),
        "const": lambda: rng.choice([1, "a", {"a": 1}]),
        "pattern": lambda: rng.choice(["^a", "b$", r"^\w*$", r"\d"]),
        "multipleOf": lambda: rng.randint(1, 3),
        "required": names,
        "dependentRequired": lambda: {"a": names()},
    }
    for name in "minimum exclusiveMaximum minLength maxLength minItems maxItems maxProperties".split():
        keywords[name] = lambda: rng.randint(0, 2)
    if depth > 0:
        simple = "not if then else items additionalProperties unevaluatedProperties propertyNames"
        keywords |= dict.fromkeys(simple.split(), part)
        keywords |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], parts)
        keywords["properties"] = lambda: {name: part() for name in names()}
        keywords["patternProperties"] = lambda: {rng.choice(["^a", "b"]): part()}
    weights = [6 if name in ("oneOf", "not", "properties", "type") else 1 for name in keywords]
    return {name: keywords[name]() for name in rng.choices(list(keywords), weights, k=rng.randint(1, 3))}


@pytest.mark.parametrize("draft", [{}, DRAFT_7], ids=["2020-12", "draft 7"])
def test_random_schemas_allow_only_valid_values(grammars, draft):
    rng, n_compiled = random.Random(len(draft)), 0
    for _ in range(N_RANDOM_SCHEMAS):
        schema = draft | random_schema(rng, 3)
        try:
            texts = grammars.walks(6, min_ended=0, schema=schema)
        except grammars.Refused as refusal:
            assert re.search("no value|combinations|`minProperties`|too large", str(refusal)), schema
            continue
        n_compiled += 1
        for text in texts:
            assert validator_of(schema).is_valid(json.loads(text)), (schema, text)
    assert n_compiled > N_RANDOM_SCHEMAS * 0.7


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a=ARRAY | {"uniqueItems": True}), "properties: a: `uniqueItems` is not supported"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"contains": STRING}}}, "#/$defs/a: `contains` is not"),
        ({"oneOf": [STRING, STRING | {"format": "uri"}]}, "satisfies `oneOf`"),
        (DRAFT_4 | {"oneOf": [{"const": 1}, {"const": 2}]}, "satisfies `oneOf`"),  # it has no `const`
        (
            OBJECT | {"dependentRequired": {str(n): ["a"] for n in range(12)}},
            "`dependentRequired` has too many",
        ),
        ({"$ref": "other.json"}, "`$ref`"),
        ({"$ref": "#/$defs/missing"}, "`$ref`"),
        ({"anyOf": [STRING, {"$ref": "#"}]}, "`$ref` leads back to itself"),
        (record(a={"$ref": "#"}), "allows no value"),
        (STRING | {"enum": [1]}, "allows no value"),
        (OBJECT | {"minProperties": 2}, "`minProperties`"),
        ({"type": "text"}, "`type`"),
        (NUMBER | {"multipleOf": 0.01}, "`multipleOf`"),
        (STRING | {"pattern": "(?<!a)b"}, '`pattern` "(?<!a)b": lookbehind'),
        (STRING | {"pattern": 5}, "`pattern`"),
        (STRING | {"minLength": "5"}, "`minLength`"),
        ([1], "must be an object"),
        ({"enum": [f"{n:0100}" for n in range(25000)]}, "too large or too complex, mostly because of `enum`"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(grammars, schema, message):
    with pytest.raises(grammars.Refused, match=re.escape(message)):
        grammars.walks(0, schema=schema)


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"pattern": "((((a{99}){99}){99}){99}){99}"},
        chain(30, lambda next_one: {"anyOf": [next_one] * 4}),
        chain(30, lambda next_one: {"oneOf": [next_one, {"not": next_one}]}),
        chain(5000, lambda next_one: next_one),
        record(**{"k" * 20000: STRING}) | {"additionalProperties": True},
    ],
    ids=["repeated", "branching", "negated", "long chain", "long name"],
)
def test_a_monstrous_schema_compiles_or_is_refused_and_the_process_lives(grammars, schema):
    try:
        grammars.walks(0, schema=schema)
    except grammars.Refused as refusal:
        assert re.search("too (large|complex|many)|more than", str(refusal))
    assert grammars.matches("a", regex="a")
