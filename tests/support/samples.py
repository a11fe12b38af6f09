"""Seeded random text and JSON values, rich in what tokenizers and serialisers get wrong."""

import random
import struct
from typing import Any

FRAGMENTS = [
    *"the quick brown Fox jumps OVER naïve café Straße İstanbul ǅungla".split(),
    *"你好 世界 茶 今天天气很好。 ， こんにちは カタカナ 안녕하세요 Привет мир Γειά مرحبا שלום नमस्ते สวัสดี".split(),
    *"🍵 👩‍👩‍👧 🇫🇷 ❤️ 𠮷 ½ Ⅷ ٣٤٥ ４２ 7 42 123 1234567 3.14".split(),
    *[
        "'s",
        "'S",
        "'ſ",
        "'ll",
        "'RE",
        "n't",
        "’s",
        "e\u0301",
        "\u1112\u1161\u11ab",
        "a\u0323\u0307",
        "\u212b",
    ],
    *[" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\v", "\f", "\x1c", "\x1f", "\x85"],
    *["\xa0", "\xad", "\u180e", "\u2003", "\u200b", "\u2028", "\u3000", "\ufeff", "\ufffd", "\0", "\x7f"],
    *[
        "def f(x):\n    return x**2\n",
        "if (a && b[i] != 0) {",
        "};",
        "// note",
        "<a href='x'>&amp;",
        '"\\n"',
        "{{ x }}",
    ],
    *[
        "<|user|>",
        "<|user",
        "<|endoftext|>",
        "<think>",
        "</think>",
        "<tool_call>",
        "/nothink",
        "[gMASK]",
        "<|",
        "|>",
    ],
]


def random_text(rng: random.Random, max_fragments: int = 12) -> str:
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, max_fragments)))


def random_float(rng: random.Random) -> float:
    any_bits = struct.unpack("d", struct.pack("Q", rng.randrange(0x7FF << 52)))[0]
    short = round(rng.random(), rng.randint(0, 6)) * 10.0 ** rng.randint(-8, 20)
    return rng.choice([1, -1]) * rng.choice([any_bits, short])


def random_object(rng: random.Random, depth: int = 2) -> dict[str, Any]:
    keys = [rng.choice(["items", "type", "city", random_text(rng, 2)]) for _ in range(rng.randint(0, 4))]
    return {key.replace("\0", ""): random_value(rng, depth - 1) for key in keys}


def random_value(rng: random.Random, depth: int = 2) -> Any:
    if depth > 0 and rng.random() < 0.4:
        return rng.choice(
            [random_object(rng, depth), [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]]
        )
    integer = rng.choice([0, -1, 42, 2**63 - 1, -(2**63), 2**63, -(10**30)])
    return rng.choice(
        [None, True, False, integer, random_float(rng), random_text(rng, 4), random_text(rng, 4)]
    )
