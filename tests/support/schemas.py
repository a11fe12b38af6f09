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
    """A schema whose definitions each hold a reference to the next. A long one is slow to compile."""
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): INTEGER}}
