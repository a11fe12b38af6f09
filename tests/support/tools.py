"""The tools that the tiny models know, in each dialect, and a conversation that uses them all."""

from typing import Any

Json = dict[str, Any]


def _tool(name: str, description: str, **types: str) -> Json:
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {
        "name": name,
        "description": description,
        "parameters": {"type": "object", "properties": properties},
    }


FUNCTIONS = [
    _tool("get_weather", "Get the weather in a city", city="string"),
    _tool("add", "Add two numbers", a="integer", b="integer"),
    _tool("save_note", "Save a note", body="string"),
    _tool("get_time", "Get the time"),
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
ANTHROPIC_TOOLS = [
    {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    for function in FUNCTIONS
]

# What the user says, the calls that the model must make, and what it must say of their results.
SCRIPT = [
    (
        "What is the weather in Beijing and Nairobi?",
        [("get_weather", {"city": "Beijing"}), ("get_weather", {"city": "Nairobi"})],
        "It is foggy in Beijing. It is sunny in Nairobi.",
    ),
    ("Add 59 and 63.", [("add", {"a": 59, "b": 63})], "The answer is 122."),
    ("What time is it?", [("get_time", {})], "It is 09:41."),
    ("Save a note: 4821", [("save_note", {"body": "4821"})], "The note is saved."),
]


def run_tool(name: str, arguments: Json) -> str:
    if name == "get_weather":
        return {"Beijing": "foggy", "Nairobi": "sunny"}[arguments["city"]]
    if name == "add":
        return str(arguments["a"] + arguments["b"])
    return {"get_time": "09:41", "save_note": "ok"}[name]


def user(content: object) -> list[Json]:
    return [{"role": "user", "content": content}]


def text_parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]
