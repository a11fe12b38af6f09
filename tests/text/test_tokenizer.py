"""Encoding and decoding against the `tokenizers` library."""

import copy
import functools
import json
import random
import re
import string
import time
import unicodedata
from itertools import pairwise
from pathlib import Path

import pytest

from support import ROOT, TINY
from support.samples import random_text

tokenizers = pytest.importorskip("tokenizers")

TINY_FILE = json.loads((TINY / "tiny-flash/tokenizer.json").read_bytes())
GLM, GPT2, SMOLLM2 = "zai-org/GLM-5.3-Flash", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def download(repository):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, "tokenizer.json")).read_bytes()
    except Exception as problem:
        return type(problem).__name__


def from_hub(repository):
    text = download(repository)
    if isinstance(text, str):
        pytest.skip(f"the hub did not serve the tokenizer.json of {repository}: {text}")
    return json.loads(text)


def with_glm_settings(file):
    """The tiny tokenizer has GLM's split pattern, added tokens and ignore_merges."""
    first = len(file["model"]["vocab"])
    added = [token for token in TINY_FILE["added_tokens"] if token["content"] not in file["model"]["vocab"]]
    file["added_tokens"] += [{**token, "id": first + i} for i, token in enumerate(added)]
    file["pre_tokenizer"] = TINY_FILE["pre_tokenizer"]
    file["model"]["ignore_merges"] = True
    return file


def tiny_with_nfc():
    file = copy.deepcopy(TINY_FILE)
    file["normalizer"] = {"type": "NFC"}
    template = file["added_tokens"][-1]
    for i, (content, normalized) in enumerate(
        [("<|us", False), ("한", True), ("he quick", True), ("ck b", False)]
    ):
        file["added_tokens"].append(
            {**template, "id": template["id"] + 1 + i, "content": content, "normalized": normalized}
        )
    return file


FILES = {
    "tiny": lambda: TINY_FILE,
    "tiny with NFC": tiny_with_nfc,
    "GLM": lambda: from_hub(GLM),
    "GPT-2": lambda: from_hub(GPT2),
    "GPT-2 with GLM's settings": lambda: with_glm_settings(from_hub(GPT2)),
    "SmolLM2": lambda: from_hub(SMOLLM2),
}


def open_both(driver, folder, file):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(file))
    reference = tokenizers.Tokenizer.from_file(str(path))
    assert driver.ask(open=str(path)) == reference.get_vocab_size()
    return reference


@pytest.fixture(scope="class", params=FILES)
def reference(request, driver, tmp_path_factory):
    return open_both(driver, tmp_path_factory.mktemp("tokenizer"), FILES[request.param]())


def check_ids(driver, reference, text):
    expected = reference.encode(text, add_special_tokens=False).ids
    try:
        assert driver.ask(encode=text) == expected, text[:200]
    except driver.Refused as refusal:
        # SmolLM2 has no token for some bytes. `tokenizers` drops them, and glim says so.
        assert "no token for the byte" in str(refusal)
        assert reference.decode(expected, skip_special_tokens=False) != text


class TestEachVocabulary:
    def test_mixed_language_text(self, driver, reference):
        rng = random.Random(1)
        for _ in range(1500):
            check_ids(driver, reference, random_text(rng, 30))

    def test_code(self, driver, reference):
        for path in [*ROOT.glob("src/text/**/*.c"), *ROOT.glob("tiny/recipe/*.*")]:
            check_ids(driver, reference, path.read_text())

    def test_words_of_many_kilobytes(self, driver, reference):
        rng = random.Random(4)
        words = re.findall("[a-z]+", (TINY / "README.md").read_text())
        for units in (words, "ab", "茶参考书", " ", [" " * 99, "\t"], ["-" * 70, "=", "*" * 9]):
            check_ids(driver, reference, "".join(rng.choices(units, k=5000))[: rng.randint(8000, 20000)])

    def test_characters_from_all_of_unicode(self, driver, reference):
        """Characters newer than PCRE2's tables may split differently, so these are the long-established."""
        known = [
            c for c in map(chr, range(0x30000)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co")
        ]
        rng = random.Random(2)
        for _ in range(500):
            check_ids(
                driver,
                reference,
                "".join(rng.choice(known) + rng.choice(["", "a", " ", "1"]) for _ in range(20)),
            )

    def test_every_entry_as_input(self, driver, reference):
        entries = reference.decode_batch(
            [[i] for i in range(reference.get_vocab_size())], skip_special_tokens=False
        )
        for start in range(0, len(entries), 200):
            check_ids(driver, reference, "<|endoftext|>".join(entries[start : start + 200]))

    def test_decoding_piece_by_piece(self, driver, reference):
        rng = random.Random(3)
        size = reference.get_vocab_size()
        for _ in range(1000):
            ids = reference.encode(random_text(rng)).ids
            for _ in range(rng.randint(0, 4)):  # stray bytes, added tokens, and ids with no text
                ids.insert(
                    rng.randint(0, len(ids)), rng.choice([rng.randrange(256), size + rng.randint(-36, 24)])
                )
            ids = ids[: rng.choice([None, rng.randint(0, len(ids))])]
            skip = rng.random() < 0.5
            pieces = [bytes.fromhex(piece).decode() for piece in driver.ask(decode=ids, skip_special=skip)]
            assert "".join(pieces) == reference.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("ignore_merges", [True, False])
def test_a_whole_word_that_merges_cannot_reach(driver, tmp_path, ignore_merges):
    """The fault: merging first, so that a vocabulary entry such as a space before CJK comes out in parts."""
    file = copy.deepcopy(TINY_FILE)
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(" 参考")[0][0]
    new_id = len(file["model"]["vocab"])
    file["model"]["vocab"][spelling] = new_id
    file["model"]["ignore_merges"] = ignore_merges
    file["added_tokens"] = []
    reference = open_both(driver, tmp_path, file)
    assert (driver.ask(encode=" 参考") == [new_id]) == ignore_merges
    for text in [" 参考", "a 参考。", " 参考书"]:
        check_ids(driver, reference, text)


def test_merges_spelled_as_strings(driver, tmp_path):
    file = copy.deepcopy(TINY_FILE)
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    check_ids(driver, open_both(driver, tmp_path, file), (TINY / "README.md").read_text())


def with_merges(merges):
    """A tokenizer that has only the bytes and these merges."""
    file = copy.deepcopy(TINY_FILE)
    tokens = dict.fromkeys([*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)])
    file["model"] |= {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    file["added_tokens"] = []
    return file


def test_long_words_under_merges_in_any_order(driver, tmp_path):
    rng = random.Random(5)
    for _ in range(20):
        tokens, merges = list("abc"), []
        while len(merges) < 30:
            if (pair := rng.choices(tokens, k=2)) not in merges:
                merges.append(pair)
                tokens.append("".join(pair))
        rng.shuffle(merges)
        reference = open_both(driver, tmp_path, with_merges(merges))
        for length in (2047, 2048, 2049, rng.randint(3000, 9000)):
            check_ids(driver, reference, "".join(rng.choices(tokens, k=length))[:length])


def test_a_words_last_letter_may_decide_tokens_far_before_it(driver, tmp_path):
    """No pair of letters comes twice, and later pairs merge first, so they pair up from the end."""
    letters = "a"
    while unused := [c for c in string.ascii_letters if letters[-1] + c not in letters]:
        letters += unused[-1]
    pairs = [list(pair) for pair in pairwise(letters)]
    reference = open_both(driver, tmp_path, with_merges(pairs[::-1]))
    assert reference.encode(letters).ids[0] != reference.encode(letters[:-1]).ids[0]
    assert len(letters) > 2500
    for text in (letters, letters[:-1], letters * 3, letters[:-1] * 3):
        check_ids(driver, reference, "Hi\n" + text)


def test_tokens_of_many_kilobytes(driver, tmp_path):
    reference = open_both(driver, tmp_path, with_merges([["a" * 2**n] * 2 for n in range(14)]))
    for length in (1024, 2049, 4096, 20000, 50001):
        check_ids(driver, reference, "b" * 3000 + "a" * length)


REPEATED_UNITS = ["the", " ", "\n ", "茶", "!", "1", "<|user"]


@pytest.mark.parametrize("unit", REPEATED_UNITS)
def test_a_long_run_of_one_unit(driver, tmp_path, unit):
    check_ids(driver, open_both(driver, tmp_path, TINY_FILE), unit * 20000 + "x")


@pytest.mark.benchmark
@pytest.mark.parametrize("unit", REPEATED_UNITS)
def test_time_grows_linearly_with_a_run(driver, tmp_path, unit):
    def seconds(n_bytes):
        start = time.monotonic()
        driver.ask(encode=unit * (n_bytes // len(unit.encode())) + "x")
        return time.monotonic() - start

    open_both(driver, tmp_path, TINY_FILE)
    print(f"{unit!r}: 8 times the text takes {seconds(2**20) / seconds(2**17):.1f} times as long")


SPLIT, BYTE_LEVEL = ("pre_tokenizer", "pretokenizers", 0), ("pre_tokenizer", "pretokenizers", 1)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("normalizer",), {"type": "NFKC"}, "normalizer: type 'NFKC' is not supported"),
        (("post_processor",), {"type": "TemplateProcessing"}, "'TemplateProcessing' is not supported"),
        (("decoder",), {"type": "Metaspace"}, "'Metaspace' is not supported"),
        (("pre_tokenizer",), None, "'pre_tokenizer' is missing"),
        (SPLIT, {"type": "Whitespace"}, "'Whitespace' is not supported"),
        ((*SPLIT, "behavior"), "Removed", "'Removed' is not supported"),
        ((*SPLIT, "pattern"), {"Regex": "("}, "missing closing parenthesis"),
        ((*SPLIT, "pattern"), {"Regex": r"\w+"}, r"\\w is not supported"),
        (BYTE_LEVEL, {"type": "Digits"}, "ByteLevel is missing"),
        ((*BYTE_LEVEL, "add_prefix_space"), True, "'add_prefix_space' is not supported"),
        (("model", "type"), "Unigram", "'Unigram' is not supported"),
        (("model", "byte_fallback"), True, "'byte_fallback' is not supported"),
        (("model", "dropout"), 0.1, "'dropout' is not supported"),
        (("model", "vocab"), [], "'vocab' must be an object"),
        (("model", "vocab", "a"), -1, "'a' must be at least 0"),
        (("model", "vocab", "a"), 0, "two tokens have the id 0"),
        (("model", "merges", 0), ["q", "q"], "merge 1, of 'q' and 'q', needs a token"),
        (("model", "merges", 0), 7, "merge 1 is not a pair"),
        (("added_tokens", 0, "lstrip"), True, "'lstrip', set on <.endoftext.>, is not supported"),
        (("added_tokens", 0, "id"), 2**40, "'id' must be at most"),
        (("added_tokens", 0), "x", "'id' is missing"),
    ],
)
def test_what_is_unsupported_or_broken_is_refused_by_name(driver, tmp_path, path, value, message):
    file = copy.deepcopy(TINY_FILE)
    functools.reduce(lambda part, key: part[key], path[:-1], file)[path[-1]] = value
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    with pytest.raises(driver.Refused, match="tokenizer.json: .*" + message):
        driver.ask(open=str(tmp_path / "tokenizer.json"))
