"""The Jinja language against jinja2, in the environment that transformers gives it."""

import random

import pytest

from support.samples import random_text, random_value

chat_template_utils = pytest.importorskip("transformers.utils.chat_template_utils")

VARIABLES = {
    "n": 7,
    "s": " Hello, wörld 茶\u3000",
    "xs": [3, 1, 2, 1],
    "words": ["b", "A", "a", "C"],
    "d": {"z": 1.0, "items": "key", "a": [None, True, "it's"]},
    "people": [
        {"name": "bo", "age": 9, "pet": {"kind": "owl"}},
        {"name": "Al", "age": 9},
        {"name": "cy", "age": 4},
    ],
    "nothing": None,
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, true + 1
1_000, 1e3, 1.5E-7, 0.1 + 0.2, -0.0, +n, 1e22, 'a' "b", '\x41\u00e9\U0001F375\101\q\'\n', "}}", {'a': {'b': 1}}
(), (1,), [1, [2, (3,)],], {1: 'a', 'k': none, 1: 'b'}, [missing], ['it\'s', 'a"b\'', '\t\x00\x7f\xa0é\u200b\\']
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0, true == 1, 'a' >= 'B', [1, 2] < [1, 3], [1] == (1,), d == dict(d), missing == other
0 or '' or 'x', 1 and [] and 2, not 1 == 2, n if n > 9, 'a' if false else 'b' if true else 'c', missing or none
1 in xs, 'wö' in s, '' in s, 'z' in d, 5 not in xs, 1 in missing, missing in xs, 'a' ~ 1 ~ none ~ missing ~ [1]
xs + [4], 'ab' * 2, 2 * [0], 'a' * -1, (1,) + (2,)
xs[0], xs[-1], xs[9], xs[-9], xs.1, d.a.2.0, s[8], s[-2], s[99], d['items'], d.z, d.nope, nothing.x, n[0], d[0]
xs[1:], xs[:-1], xs[::-1], xs[5:], xs[-9:9:2], xs[2:0:-1], s[1:9], s[::-2], s[9:2], xs[none:1]
d.items is callable, d.items()|list, d.keys()|list, d.values()|list, d.get('z'), d.get('q'), d.get('q', 5), d.pop
s.strip(), s.lstrip(), s.rstrip(), s.strip(' H茶\u3000'), s.split(), s.split('l'), s.split('l', 1), s.split(None, 1)
s.rsplit('l', 1), s.rsplit(none, 1), ''.split(), ''.split('x'), 'a\r\nb\n\nc\n'.splitlines(), 'a\nb'.splitlines(true)
s.upper(), s.lower(), "it's a-b".title(), "it's a-b"|title, 'éCOLE'.capitalize(), s.find('茶'), s.find('?'), s.count('l')
s.startswith(' H'), s.endswith(('x', '\u3000')), ''.endswith('x'), s.removeprefix(' He'), s.removesuffix('x')
s.replace('l', 'LL'), s.replace('l', '', 2), 'a茶'.replace('', '-'), 11|replace(1, 2), '-'.join(words)
'{} {{{}}} {k}'.format(1, 'b', k=[2]), '{1}{0}'.format('a', 'b')
s|length, xs|count, d|length, missing|length, s|trim, 'xax'|trim('x'), none|string, missing|string, 5|upper, s|safe ~ 1
missing|default('x'), none|default('x'), ''|d('x', true), missing|default, -3|abs, -2.5|abs, -n|abs
'12'|int, ' 3.9 '|int, 'x'|int, 'x'|int(5), 3.9|int, none|int, true|int, '1e2'|float, 'x'|float, 2|float
'a\n\nb\n'|indent, 'a\n\nb'|indent(2, true), 'a\n\nb'|indent('> ', blank=true), ''|indent(first=true)
xs|first, xs|last, []|first, s|last, d|first, d|list, 'ab'|list, xs|reverse|list, s|reverse, d|items|list
xs|join, xs|join(', '), people|join('/', attribute='name'), xs|sum, people|sum(attribute='age', start=1)
xs|min, xs|max, words|max, words|min(case_sensitive=true), people|max(attribute='age'), []|max
xs|sort, words|sort, words|sort(reverse=true), words|sort(case_sensitive=true), people|sort(attribute='age,name')
people|sort(attribute='name', case_sensitive=true), words|unique|list, words|unique(case_sensitive=true)|list
people|unique(attribute='age')|list, d|dictsort, {'a': 2, 'b': 1}|dictsort(by='value'), d|dictsort(reverse=true)
words|map('upper')|list, words|map('replace', 'a', 'x')|join, people|map(attribute='pet', default='-')|list
people[:1]|map(attribute='pet.kind')|list, [[1, 2]]|map(attribute='1')|list, none|map('upper')|list
xs|select('odd')|list, xs|reject('>', 1)|list, [0, 1, '']|select|list, 'yes' if []|select else 'no'
people|selectattr('age', 'equalto', 9)|list, people|rejectattr('pet')|list, people|selectattr('pet', 'defined')|first
d|tojson, d|tojson(indent=2), d|tojson(sort_keys=true, separators=(',', ':')), [[], {}]|tojson(indent=0)
'<é🍵\x7f\n>'|tojson, '<é🍵\x7f\n>'|tojson(ensure_ascii=true), {1: (2,), none: 1e16, false: 1}|tojson
n is divisibleby 7, n is not even, n is in([7]), n is ge 7, false is sameas false, 0 is sameas false, n is ne(1)
range(3)|list, range(2, 9, 3)|list, range(3, 0, -1)|list, range(3, 3)|list, dict(a=1), namespace({'a': 1}, b=2)
strftime_now('%Y') | int > 2000
""".strip().splitlines()

TEMPLATES = [
    "{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle(1, 2) }}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in missing %}a{% else %}c{% endfor %}",
    "{% for x in xs %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in xs %}{% break %}{% else %}e{% endfor %}",
    "{% for x in xs %}{% for y in [] %}{% else %}{% break %}{% endfor %}{{ x }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a }}{{ c }}{% endfor %}{% for k in d %}{{ k }}{% endfor %}{{ a }}",
    "{% for x in xs %}{% for y in 'ab' %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for x in xs %}{{ n }}{{ m }}{% set n = x %}{% set m = x %}{{ n }}{% endfor %}{{ n }}",
    "{% if n %}{% set y = 1 %}{% endif %}{{ y }}{% set a, b = 1, 2 %}{{ b }}{% set n = n + 1 %}{{ n }}",
    "{% set ns = namespace(t=0) %}{% for x in xs %}{% set ns.t = ns.t + x %}{% endfor %}{{ ns.t }}{{ ns['t'] }}",
    "{% set b | upper | trim %} a{{ n }}{% set n = 0 %} {% endset %}{{ b }}{{ n }}",
    "{% filter replace('a', 'b') | upper %}aa{% endfilter %}{% generation %}g{% endgeneration %}",
    "{% macro m(a, b=a ~ '!', c=n) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m()|length }}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(50) }}",
    "{% macro m() %}{{ x }}{{ late }}{% endmacro %}{% set late = 1 %}{% for x in xs %}{{ m() }}{% endfor %}",
    "{% for x in xs %}{% macro m() %}{{ x }}{% endmacro %}{% for x in 'a' %}{{ m() }}{% endfor %}{% endfor %}",
    "a\r\nb\rc\0{ {\n\n",
    "",
]

FAILURES = [
    ("{{ missing.x }}", "'missing' is undefined"),
    ("{{ 'a' + d.nope }}", "'nope' is undefined"),
    ("{{ 'a' + 1 }}", "cannot apply '.' to a string and an integer"),
    ("{{ 1 < 'a' }}", "cannot order"),
    ("{{ 1 // 0 }}", "division by zero"),
    ("{{ 1 in 'a' }}", "expected a string"),
    ("{{ xs.append(1) }}", "'append' is undefined"),
    ("{{ xs|select|length }}", "not a generator"),
    ("{{ missing|tojson }}", "'missing' is undefined"),
    ("{{ range(100001) }}", "more than 100000"),
    ("{{ raise_exception('no %s') }}", "no %s$"),
    ("{{ s|replace('a') }}", "needs the argument 'new'"),
    ("{{ s|trim(what=1) }}", "no argument named 'what'"),
    ("{{ s|nonsense }}", "filter 'nonsense'"),
    ("{{ s is nonsense }}", "test 'nonsense'"),
    ("{% for x in nothing %}{% endfor %}", "iterable, not none"),
    ("{% set a, b = xs %}", "too many values"),
    ("{% set d.z = 2 %}", "namespace"),
    ("{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}", "too many arguments"),
    ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recurses"),
    ("{% include 'other' %}", "tag 'include'"),
    ("{% break %}", "inside a loop"),
    ("{% if n %}\n\n", "'if' is not closed"),
    ("{% if n %}{% endfor %}", "expected 'endif'"),
    ("{% endif %}", "no open block"),
    ("{{ 1 2 }}", "expected the end of the tag"),
    ("{{ (1 }}", r"expected '\)'"),
    ("{{ 'a }}", "string is not closed"),
    ("{{ a\n\n", "tag is not closed"),
    ("{# a", "comment is not closed"),
    ("{{ a ? b }}", r"unexpected character '\?'"),
]


def reference(source, variables=VARIABLES):
    return chat_template_utils._compile_jinja_template(source).render(**variables)


def check(driver, source, variables=VARIABLES):
    """Both give the same text, or both refuse. Returns whether there was text."""
    try:
        expected = reference(source, variables)
    except Exception:
        with pytest.raises(driver.Refused):
            print(source, driver.ask(template=source, variables=variables))
        return False
    assert driver.ask(template=source, variables=variables) == expected, source
    return True


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("source", ["{{ " + line + " }}" for line in EXPRESSIONS] + TEMPLATES)
def test_language(driver, source):
    assert driver.ask(template=source, variables=VARIABLES) == reference(source)


def test_every_kind_under_every_test(driver):
    tests = "defined undefined none boolean true false integer float number string mapping iterable sequence callable"
    for subject in [
        "missing",
        "none",
        "true",
        "0",
        "0.5",
        "s",
        "xs",
        "(1,)",
        "d",
        "xs|select",
        "namespace()",
        "range",
    ]:
        assert check(driver, "".join(f"{{{{ ({subject}) is {test} }}}} " for test in tests.split()))


@pytest.mark.parametrize(("source", "message"), FAILURES)
def test_errors_give_the_line_and_the_cause(driver, source, message):
    source = "one {# two\n #}\n" + source
    assert not check(driver, source)
    with pytest.raises(driver.Refused, match="^line 3: .*" + message):
        driver.ask(template=source, variables=VARIABLES)


def test_white_space_around_tags(driver):
    rng = random.Random(1)

    def gap():
        return "".join(rng.choices(["a", " ", "  ", "\t", "\n", "\n", "\r\n", "\u3000"], k=rng.randint(0, 3)))

    def tag(inside, brackets="{%%}", closers=("", "", "-", "+")):
        return f"{gap()}{brackets[:2]}{rng.choice(['', '', '-', '+'])} {inside} {rng.choice(closers)}{brackets[2:]}"

    for _ in range(1000):
        parts = [tag("n", "{{}}", ("", "-")), tag("note", "{##}"), tag("if n") + tag("endif")]
        parts.append(tag("raw", closers=("", "-")) + gap() + "{{ n }}" + tag("endraw"))
        assert check(driver, "".join(rng.choices(parts, k=3)) + gap())


def test_precedence(driver):
    rng = random.Random(2)
    operators = ["+", "-", "*", "/", "//", "~", "==", "<", ">=", "!=", "and", "or", "and not", "in", "not in"]

    def operand(depth):
        atom = (
            f"({chain(depth - 1)})"
            if depth and rng.random() < 0.2
            else rng.choice(["0", "2", "n", "1.5", "true"])
        )
        return rng.choice(["", "", "", "-"]) + atom + rng.choice([""] * 8 + ["|abs", "|string", " is eq(2)"])

    def chain(depth):
        text = operand(depth) + "".join(
            f" {rng.choice(operators)} {operand(depth)}" for _ in range(rng.randint(0, 3))
        )
        return text + (f" if {operand(depth)} else {operand(depth)}" if rng.random() < 0.2 else "")

    assert sum(check(driver, "{{ " + chain(2) + " }}") for _ in range(1500)) > 500


def test_printing_and_string_methods_on_random_values(driver):
    rng = random.Random(3)
    source = """{{ v }} {{ v|tojson }} {{ v|tojson(indent=1, ensure_ascii=true, sort_keys=true) }}
        {{ s.strip(), s.split(), s.splitlines(), s|length, s[a:b], s[a:b:-2], s[a], s.rsplit(' ', a) }}"""
    for _ in range(1000):
        variables = {
            "v": random_value(rng, 3),
            "s": random_text(rng),
            "a": rng.randint(-9, 9),
            "b": rng.randint(-9, 9),
        }
        assert check(driver, source, variables)


def test_a_template_cut_anywhere_is_refused_or_rendered_as_jinja2_does(driver):
    for source in TEMPLATES:
        for end in range(len(source)):
            check(driver, source[:end])
