"""The JSON reader and writer against Python's."""

import json
import math
import random

import pytest

from support.samples import random_float, random_value


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def object_without_nul_keys(pairs):
    if any("\0" in key for key, _ in pairs):
        raise ValueError("glim refuses such a key")
    return dict(pairs)


def test_values_survive_every_spelling(driver):
    rng = random.Random(1)
    for _ in range(2000):
        value = random_value(rng, 3)
        text = json.dumps(value, indent=rng.choice([None, 0, "\t"]), ensure_ascii=rng.random() < 0.5)
        assert driver.ask(json=text) == compact(value)


def test_floats_are_written_as_python_writes_them(driver):
    rng = random.Random(2)
    edges = [2.0**n for n in range(-1074, 1024)] + [float(f"1e{n}") for n in range(-323, 309)]
    values = [
        0.0,
        -0.0,
        *edges,
        *(math.nextafter(x, 0) for x in edges),
        *(random_float(rng) for _ in range(20000)),
    ]
    written = driver.ask(json="[" + ",".join(f"{x:.20e}" for x in values) + "]")
    assert written[1:-1].split(",") == [repr(x) for x in values]


def test_damaged_text_is_refused_exactly_when_python_refuses_it(driver):
    rng = random.Random(3)
    n_refused = 0
    for _ in range(4000):
        text = json.dumps(random_value(rng, 3), ensure_ascii=False)
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", *"\"'\\,:[]{}.e-+0 \n/"]) + text[at + rng.randint(0, 1) :]
        try:
            expected = compact(json.loads(text, object_pairs_hook=object_without_nul_keys))
        except ValueError:
            n_refused += 1
            with pytest.raises(driver.Refused, match="invalid JSON at byte"):
                driver.ask(json=text)
        else:
            assert driver.ask(json=text) == expected
    assert 1000 < n_refused < 3000
