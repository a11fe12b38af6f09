"""Regexes, as whole outputs and as a schema's `pattern`, against PCRE2 and Python's re."""

import itertools
import json
import random
import re

import pytest

ATOMS = ["a", "b", "-", "茶", ".", "[ab]", "[^a]", r"[\-b]", r"\d", r"\n", '"', r"[^\s茶]"]
ALPHABET = 'ab-1茶\n"'
SHORT_TEXTS = ["".join(letters) for n in range(3) for letters in itertools.product(ALPHABET, repeat=n)]


def random_regex(rng, depth, is_plain=False):
    def part():
        return random_regex(rng, depth - 1, is_plain)

    kind = rng.choice("atom concat concat either repeat repeat look".split()) if depth else "atom"
    if kind == "concat":
        return part() + part()
    if kind == "either":
        return f"({part()}|{part() if rng.random() < 0.8 or is_plain else ''})"
    if kind == "repeat":
        return f"({part()})" + rng.choice(["?", "*", "+", "{2}", "{0,2}", "{2,}", "{1,3}", "+?"])
    if kind == "look" and not is_plain:
        return rng.choice([f"(?={part()})", f"(?!{part()})", "^", "$", ""]) + part()
    return rng.choice(ATOMS)


def near_misses(rng, texts):
    """Each text with a character removed, and with one added."""
    for text in texts:
        at = rng.randint(0, len(text))
        yield text[:at] + text[at + 1 :]
        yield text[:at] + rng.choice(ALPHABET) + text[at:]


def is_unambiguous(text):
    """glim leaves out the characters about which regex dialects disagree."""
    return set(text) <= set(ALPHABET)


def compare(driver, grammars, rng, reference_pattern, spell=str, read=str, **grammar):
    """Every walk must match, and on other texts glim and PCRE2 must agree. Returns whether any matched."""
    try:
        walked = [read(text) for text in grammars.walks(4, min_ended=0, **grammar) if len(text) < 40]
    except grammars.Refused as refusal:
        assert re.search("matches no text|allows no value", str(refusal)), grammar
        assert True not in driver.ask(pcre2=reference_pattern, texts=SHORT_TEXTS), grammar
        return False
    assert False not in driver.ask(pcre2=reference_pattern, texts=walked), (grammar, walked)
    texts = SHORT_TEXTS + ["".join(rng.choices("aab-", k=rng.randint(3, 6))) for _ in range(20)]
    texts += filter(is_unambiguous, near_misses(rng, walked))
    found = grammars.match_each([spell(text) for text in texts], **grammar)
    for text, is_found, is_expected in zip(
        texts, found, driver.ask(pcre2=reference_pattern, texts=texts), strict=True
    ):
        assert is_expected in (is_found, None), (grammar, text)
    return any(found)


def test_random_regexes_match_what_pcre2_matches(driver, grammars):
    rng = random.Random(1)
    patterns = [random_regex(rng, 4) for _ in range(150)]
    assert sum(compare(driver, grammars, rng, f"^(?:{pattern})$", regex=pattern) for pattern in patterns) > 90


def test_random_patterns_with_lengths_match_what_pcre2_finds_in_a_json_string(driver, grammars):
    rng, n_matched = random.Random(2), 0
    for _ in range(60):
        pattern = rng.choice(["^{}", "{}$", "^{}$"]).format(random_regex(rng, 3))
        shortest, longest = rng.randint(0, 2), rng.randint(2, 5)
        n_matched += compare(
            driver,
            grammars,
            rng,
            rf"^(?=[\s\S]{{{shortest},{longest}}}$)[\s\S]*?(?:{pattern})",
            spell=lambda text: json.dumps(text, ensure_ascii=False),
            read=json.loads,
            schema={"type": "string", "pattern": pattern, "minLength": shortest, "maxLength": longest},
        )
    assert n_matched > 30


def test_random_regexes_in_a_clients_grammar_match_what_pcre2_matches(driver, grammars):
    """These go through XGrammar's own regex engine, and so test glim's patch of it."""
    rng = random.Random(3)
    patterns = ["a(-b+)?", "(ab*|-){2,}"] + [random_regex(rng, 4, is_plain=True) for _ in range(40)]
    for pattern in patterns:
        compare(
            driver,
            grammars,
            rng,
            f"(?s)^(?:{pattern})$",
            ebnf=f"root ::= Regex({json.dumps(pattern, ensure_ascii=False)})",
        )


@pytest.mark.parametrize(
    ("pattern", "allowed", "barred"),
    [
        (r"^v[0-9](-[a-z]+)?$", ["v1", "v1-rc"], ["v1qqqqq", "v1-"]),
        (r"(yes|no), \w+\.", ["no, a_1."], ["no, é.", "no, ab\x01"]),
        (r"茶|🍵{2}|\u00e9\x41", ["茶", "🍵🍵", "éA"], ["🍵"]),
        (r"(?i)é[^k]", ["Éx"], ["éK"]),
        (r"a.(?s:.)", ["ab\n"], ["a\nb"]),
        (r"\p{Lu}\P{L}", ["É!"], ["é!", "Éa"]),
        (r"[\s\S]\D\W", ["é茶，"], ["a٣!", "aaé"]),  # noqa: RUF001
        (r"[]a-]{x}}", ["]{x}}", "-{x}}"], ["b{x}}"]),
        (r"(?=.*\d)(?!.*--)[a-z\d-]{3,8}", ["a-1"], ["abc", "a--1"]),
        (r"[a-z ]{2,3000}", ["ab " * 1000], ["a", "ab " * 1000 + "c"]),
        (r"[ab]*a[ab]{14}", ["b" + "a" * 15], ["ab" + "a" * 14]),  # its DFA has 2^15 states
    ],
)
def test_a_regex_allows_only_whole_matches(grammars, pattern, allowed, barred):
    assert grammars.match_each(allowed + barred, regex=pattern) == [True] * len(allowed) + [False] * len(
        barred
    )
    for text in grammars.walks(8, min_ended=0, regex=pattern):
        assert "\\p" in pattern or re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", "not closed"),
        ("a)", "closes no group"),
        ("[a", "not closed"),
        ("[z-a]", "backwards"),
        ("a{3,2}", "exceeds"),
        ("a*+", "follows another"),
        (r"(a)\1", "back-references"),
        ("(?<=a)b", "lookbehind"),
        (r"a\b", "word boundaries"),
        ("[[:alpha:]]", "POSIX"),
        (r"\p{Klingon}", "general category"),
        ("a^b", "matches no text"),
        ("(?=[ab]*a[ab]{14}$).*", "too complex"),
        ("(" * 100000 + "a" + ")" * 100000, "nested too deeply"),
        ("a?" * 100000, "too large or too complex"),
    ],
    ids=lambda value: value[:20],
)
def test_a_regex_that_cannot_be_enforced_is_refused(grammars, pattern, message):
    with pytest.raises(grammars.Refused, match=message):
        grammars.walks(0, regex=pattern)
