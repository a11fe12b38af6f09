"""The tokenizer on a real GLM vocabulary: GLM-4.5's, which the `splintr` package carries and implements."""

import json
import random

import pytest

from support import ROOT, TINY
from support.samples import random_text

splintr = pytest.importorskip("splintr")

pytestmark = pytest.mark.heavy
N_ORDINARY_TOKENS = 151_329


def byte_level_alphabet():
    """The printable characters with which byte-level BPE files spell each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: byte for byte in printable} | {byte: 256 + i for i, byte in enumerate(others)}


@pytest.fixture(scope="module")
def reference(driver, tmp_path_factory):
    """Opens the vocabulary in glim. As in GLM's own file, every split of a token into two tokens is a merge."""
    tokenizer, alphabet = splintr.Tokenizer.from_pretrained("glm4"), byte_level_alphabet()
    vocab = {
        tokenizer.decode_token_bytes(i).decode("latin-1").translate(alphabet): i
        for i in range(N_ORDINARY_TOKENS)
    }
    merges = []
    for token in vocab:
        splits = [
            (token[:i], token[i:]) for i in range(1, len(token)) if token[:i] in vocab and token[i:] in vocab
        ]
        merges += sorted(splits, key=lambda pair: (vocab[pair[0]], vocab[pair[1]]))
    file = json.loads((TINY / "tiny-flash/tokenizer.json").read_bytes()) | {"added_tokens": []}
    file["model"] |= {"vocab": vocab, "merges": merges}
    path = tmp_path_factory.mktemp("glm") / "tokenizer.json"
    path.write_text(json.dumps(file))
    assert driver.ask(open=str(path)) == N_ORDINARY_TOKENS
    return tokenizer


def assert_same_ids_and_text(driver, reference, text):
    ids = driver.ask(encode=text)
    assert ids == reference.encode_ordinary(text), text[:200]
    assert bytes.fromhex("".join(driver.ask(decode=ids, skip_special=False))).decode() == text


def test_mixed_language_text(driver, reference):
    rng = random.Random(1)
    for _ in range(1000):
        assert_same_ids_and_text(driver, reference, random_text(rng, 30))


def test_code_and_prose(driver, reference):
    for path in [*ROOT.glob("src/weights/*.c"), *ROOT.glob("tests/weights/*.py"), *ROOT.glob("*.md")]:
        assert_same_ids_and_text(driver, reference, path.read_text())


def test_random_runs_of_the_vocabularys_own_tokens(driver, reference):
    rng = random.Random(2)
    for _ in range(500):
        ids = [rng.randrange(N_ORDINARY_TOKENS) for _ in range(40)]
        text = b"".join(map(reference.decode_token_bytes, ids)).decode(errors="ignore")
        assert_same_ids_and_text(driver, reference, text)
