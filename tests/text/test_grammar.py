"""Grammars for choices, EBNF and tool calls. Regexes and schemas have files of their own."""

import itertools
import json
import random
import re

import lark
import pytest

from support.grammars import reference
from support.schemas import INTEGER, STRING, record

jsonschema = pytest.importorskip("jsonschema")


@pytest.mark.parametrize("token", ["</think>", "<tool_call>", "<|user|>"])
def test_text_never_holds_a_tag_or_a_special_token(grammars, token):
    assert not grammars.matches(f'"{token}"', schema=STRING)
    assert not grammars.matches(f'"{token}"', schema=STRING | {"maxLength": 50})
    assert not grammars.matches(token, regex=".*")


def test_choices_are_literal_and_each_can_be_reached(grammars):
    choices = ["a", "ab", '"茶" [x]*\n@1', ""]
    assert set(grammars.walks(choice=choices)) <= set(choices)
    assert all(grammars.match_each(choices, choice=choices))


@pytest.mark.parametrize(
    "text",
    ['root ::= [0-9] | "(" root "+" root ")"', 'start: DIGIT | "(" start "+" start ")"\nDIGIT: /[0-9]/'],
    ids=["EBNF", "Lark"],
)
def test_a_clients_grammar_may_be_recursive(grammars, text):
    assert grammars.match_each(["(1+(2+3))", "(1+2", "12"], ebnf=text) == [True, False, False]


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
    "pick": {"oneOf": [record(city=STRING), record(limit=INTEGER)]},
}
RAW = {"city", "unit", "code", "label"}
ARGUMENT = r"<arg_key>(\w+)</arg_key><arg_value>(.*?)</arg_value>"


def call(name, **arguments):
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def read_calls(text):
    one_call = rf"<tool_call>(\w+)((?:{ARGUMENT})*?)</tool_call>"
    assert re.fullmatch(f"(?:{one_call})+", text, re.S)
    for name, body, *_ in re.findall(one_call, text, re.S):
        pairs = re.findall(ARGUMENT, body, re.S)
        yield (
            name,
            {key: value if key in RAW and value != "null" else json.loads(value) for key, value in pairs},
        )


@pytest.mark.parametrize("parallel", [None, True])
def test_calls_name_a_tool_and_fit_its_schema(grammars, parallel):
    outputs = [list(read_calls(text)) for text in grammars.walks(40, tools=TOOLS, parallel=parallel)]
    assert {name for calls in outputs for name, _ in calls} == set(TOOLS)
    assert any(len(calls) > 1 for calls in outputs) == bool(parallel)
    for name, arguments in sum(outputs, []):
        jsonschema.validate(arguments, TOOLS[name] or {"const": {}})


def test_string_arguments_are_raw_and_tags_are_single_tokens(driver, grammars):
    tools = {"f": record(s=STRING | {"maxLength": 20})}
    texts = [call("f", s=value) for value in (' a "b"\n\t\\ 茶', "", "<arg_key>", "a" * 21)]
    assert grammars.match_each(texts, tools=tools) == [True, True, False, False]
    spelled = reference.encode("<tool_").ids + reference.encode(texts[0].removeprefix("<tool_")).ids
    assert driver.ask(grammar={"tools": tools}, match=[spelled]) == [False]


def test_a_raw_string_cannot_pass_for_an_invalid_value_of_another_type(grammars):
    tools = {"f": record(v={"type": ["string", "integer", "array"], "minimum": 0, "items": INTEGER})}
    allowed, barred = ["1", "-1 apples", "[1]", "null"], ["-1", " 1.5", '["a"]']
    found = grammars.match_each([call("f", v=value) for value in allowed + barred], tools=tools)
    assert found == [True] * len(allowed) + [False] * len(barred)


UNENFORCEABLE = {
    "uniqueItems": record(n=INTEGER, v={"type": "array", "items": INTEGER, "uniqueItems": True}),
    "pattern": record(n=INTEGER, v={"pattern": r"(a)\1", "type": ["string", "array"]}),
    "oneOf": record(n=INTEGER, v={"oneOf": [{"type": "array"}, {"type": "array"}]}),
    "$ref": record(n=INTEGER, v={"$ref": "other.json"}),
    "type": record(n=INTEGER, v={"type": "list"}),
}


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_only_a_strict_tool_is_refused_and_another_is_held_to_the_rest_of_its_schema(grammars, keyword):
    tools = {"f": UNENFORCEABLE[keyword]}
    assert grammars.match_each([call("f", n=n, v=[1]) for n in (1, "one")], tools=tools) == [True, False]
    with pytest.raises(grammars.Refused, match=f"tool f: .*`{re.escape(keyword)}`"):
        grammars.walks(0, tools=tools, strict={"f": True})


@pytest.mark.parametrize(
    "parameters",
    [STRING, {"$ref": "#"}, record(a=False), record(a={"enum": [f"{n:0100}" for n in range(25000)]})],
    ids=["not an object", "circular", "impossible", "too large"],
)
def test_a_tool_whose_schema_is_useless_takes_any_arguments_unless_it_is_strict(grammars, parameters):
    assert grammars.matches(call("f", a="b", c=1), tools={"f": parameters})
    with pytest.raises(grammars.Refused):
        grammars.walks(0, tools={"f": parameters}, strict={"f": True})


def test_among_free_text_only_strict_tools_are_held_to_their_schemas(grammars):
    grammar = {"text": True, "tools": dict.fromkeys("fg", record(n=INTEGER)), "strict": {"f": True}}
    good = call("f", n=1)
    allowed = ["", "<think>Hm.</think>No call.", f"First {good} then.", call("g", m="one")]
    barred = [call("f", n="one"), call("h"), good.removeprefix("<tool_call>"), good * 2]
    assert grammars.match_each(allowed + barred, **grammar) == [True] * len(allowed) + [False] * len(barred)
    assert grammars.matches(f"{good}\n{good}", **grammar, parallel=True)


EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "@@ " /.+/ LF line*
    | "删除 " NAME LF -> removal
line: ("+" | "-") /.+/? LF
NAME: /[a-z^]+(\.[a-z]+)?/
%import common.LF
"""
# XGrammar makes one automaton of the first, and must keep the rules of the second.
RECURSIVE_EDITS = EDITS.replace("edit+", "edits") + "edits: edit edits?\n"


def is_sentence(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


@pytest.mark.parametrize("text", [EDITS, RECURSIVE_EDITS], ids=["regular", "recursive"])
@pytest.mark.parametrize("free_text", [{}, {"text": True}], ids=["required", "auto"])
def test_a_custom_tools_input_is_a_sentence_of_its_lark_grammar(grammars, text, free_text):
    """The lark package judges a valid input, and copies of it that lack a character or have another."""
    valid, rng = 'BEGIN\n@@ "a\\b"\n+x\n-\n删除 a^.c\nEND\n', random.Random(0)
    inputs = [valid]
    for at in range(len(valid)):
        inputs += [valid[:at] + valid[at + 1 :], valid[:at] + rng.choice("a+\n @") + valid[at:]]
    parser = lark.Lark(text, lexer="dynamic_complete")
    expected = [is_sentence(parser, x) for x in inputs]
    grammar = {"tools": {"edit": record(input=STRING), "f": None}, "lark": {"edit": text}, **free_text}
    assert expected[0] and expected.count(False) > 20
    assert grammars.match_each([call("edit", input=x) for x in inputs], **grammar) == expected
    several = call("edit", input=valid) + call("f") + call("edit", input=valid)
    barred = [call("edit"), call("edit", input=valid.replace("+x", "+<arg_key>"))]
    assert grammars.match_each([several, *barred], **grammar, parallel=True) == [True, False, False]


@pytest.mark.parametrize(
    "rule",
    [
        '"a"i "b"?',
        '/[^a]/ ("b" | )',
        "/^a+$/ /b/",
        '"a".."b"~2',
        r"/\w\s?\d*/",
        '/A/i "{"',
        '/a|b/ "é"*',
        '""',
    ],
)
def test_a_lark_grammar_means_the_same_as_one_automaton_and_as_rules(grammars, rule):
    texts = ["".join(x) for n in range(4) for x in itertools.product("abA1 é{", repeat=n)]
    as_rules = grammars.match_each(texts, ebnf=f'start: {rule} | "(" start')
    assert any(as_rules) and grammars.match_each(texts, ebnf=f"start: {rule}") == as_rules


@pytest.mark.parametrize("text", ["start: missing", "start: %json {}", "start: /(a)\\1/", 'root ::= "a"'])
def test_a_lark_grammar_that_cannot_be_enforced_frees_only_its_own_tool(grammars, text):
    grammar = {"tools": dict.fromkeys("fg", record(input=STRING)), "lark": {"f": text, "g": 'start: "a"'}}
    calls = [call("f", input="b"), call("g", input="a"), call("g", input="b")]
    assert grammars.match_each(calls, **grammar) == [True, True, False]
    with pytest.raises(grammars.Refused, match="tool f: "):
        grammars.walks(0, **grammar, strict={"f": True})


@pytest.mark.parametrize("answer", [{"schema": INTEGER}, {"regex": "[0-9]+"}, {"ebnf": "root ::= [0-9]+"}])
def test_an_output_with_a_format_and_tools_is_the_one_or_the_other(grammars, answer):
    texts = ["12", call("f", n=1), "twelve", "12" + call("f", n=1)]
    assert grammars.match_each(texts, tools={"f": record(n=INTEGER)}, **answer) == [True, True, False, False]


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ({"choice": []}, "at least one"),
        ({"choice": ["a", 1]}, "must be a string"),
        ({"tools": {}}, "no tool"),
        ({"ebnf": ""}, "must not be empty"),
        ({"ebnf": "root ::= x"}, 'Rule "x" is not defined'),
        ({"ebnf": "start: %json {}"}, "%json is not supported"),
    ],
)
def test_a_bad_grammar_is_refused(grammars, grammar, message):
    with pytest.raises(grammars.Refused, match=re.escape(message)):
        grammars.walks(0, **grammar)


def test_compiling_is_cut_off_when_its_budget_is_spent(grammars):
    with pytest.raises(grammars.Refused, match="too complex: it needs too much"):
        grammars.walks(0, ebnf=f"root ::= [{'a' * 2000000}]")
