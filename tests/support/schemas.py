"""Pieces of JSON Schema."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}


def record(**properties: Schema) -> Schema:
    """An object that needs all of these properties."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def chain(length: int, link: Callable[[Schema], Schema]) -> Schema:
    """A schema whose definitions each hold a reference to the next."""
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): INTEGER}}


def slow_schema(number: int = 0) -> Schema:
    """One that takes a second or more, and tens of megabytes, to compile. Each number gives another."""
    return chain(6000 + number, lambda next_one: {"items": next_one})


# The first mask takes tenths of a second under either, and later ones more. The second soon runs out of time.
SLOW_REGEX = "((.{0,150}){1,150}){1,150}"
TOO_SLOW_REGEX = "((.{0,150}.{0,150}.{0,150}){1,150}){1,150}"
