"""The tiny models' reference outputs."""

import json
from typing import Any

from .paths import TINY

MODELS = ["tiny-flash", "tiny-dsa"]
Case = dict[str, Any]


def text_cases(model: str) -> dict[str, Case]:
    """The cases of a model's expected.json that hold no picture, by name."""
    cases = json.loads((TINY / model / "expected.json").read_text())
    return {case["name"]: case for case in cases if "image_url" not in json.dumps(case["request"])}
