"""The tiny models' reference outputs."""

import json
from typing import Any

from .paths import TINY

MODELS = ["tiny-flash", "tiny-dsa"]
IMAGE_TOKEN = json.loads((TINY / "tiny-flash/config.json").read_text())["image_token_id"]
Case = dict[str, Any]


def all_cases(model: str) -> dict[str, Case]:
    """The cases of a model's expected.json, by name."""
    return {case["name"]: case for case in json.loads((TINY / model / "expected.json").read_text())}


def text_cases(model: str) -> dict[str, Case]:
    """Those that hold no image."""
    return {
        name: case
        for name, case in all_cases(model).items()
        if "image_url" not in json.dumps(case["request"])
    }


def in_wire_format(message: dict[str, Any]) -> str:
    """What the model wrote, if it was parsed into this chat message."""
    text = f"{message.get('reasoning', '')}</think>{message['content'] or ''}"
    for call in message.get("tool_calls", []):
        text += f"<tool_call>{call['function']['name']}"
        for key, value in json.loads(call["function"]["arguments"]).items():
            text += f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        text += "</tool_call>"
    return text
