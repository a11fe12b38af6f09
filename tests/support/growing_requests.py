"""Requests of each kind at any scale, to show how the cost of preparing them grows."""

from support.tools import FUNCTIONS, user


def tools_named(count):
    return [{"type": "function", "function": FUNCTIONS[1] | {"name": f"add_{n}"}} for n in range(count)]


def tool_loops(dialect, count):
    """Turns in which the model calls a tool and gets its result."""
    turns = []
    for name in map(str, range(count)):
        if dialect == "chat":
            turns.append(
                {
                    "role": "assistant",
                    "tool_calls": [{"id": name, "function": {"name": "f", "arguments": "{}"}}],
                }
            )
            turns.append({"role": "tool", "tool_call_id": name, "content": "ok"})
        elif dialect == "messages":
            turns.append(
                {"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": "f", "input": {}}]}
            )
            turns += user([{"type": "tool_result", "tool_use_id": name, "content": "ok"}])
        else:
            turns.append({"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"})
            turns.append({"type": "function_call_output", "call_id": name, "output": "ok"})
    return [*user("Hi"), *turns]


GROWING_REQUESTS = {
    "prompt": lambda scale: {"prompt": "The capital of France is Paris. " * 4000 * scale},
    "unbroken word": lambda scale: {"prompt": "paris" * 20_000 * scale},
    "spaces": lambda scale: {"prompt": " " * 100_000 * scale + "x"},
    "tools": lambda scale: {"messages": user("Hi"), "tools": tools_named(300 * scale)},
    "messages": lambda scale: {
        "messages": [*user("Hi"), {"role": "assistant", "content": "Hello"}] * 500 * scale
    },
    "tool loops": lambda scale: {"messages": tool_loops("chat", 300 * scale)},
    "Anthropic's tool loops": lambda scale: {"messages": tool_loops("messages", 300 * scale)},
    "Codex's tool loops": lambda scale: {"input": tool_loops("responses", 300 * scale)},
}
# /v1/responses has no route that counts tokens, but it refuses a prompt that is too long only after tokenising it.
OTHER_ROUTES = {
    "Anthropic's tool loops": ("/v1/messages/count_tokens", "input_tokens"),
    "Codex's tool loops": ("/v1/responses", "maximum context length"),
}


def send_growing_request(server, kind, scale):
    route, expected_words = OTHER_ROUTES.get(kind, ("/tokenize", "count"))
    assert expected_words in server.http.post(route, json=GROWING_REQUESTS[kind](scale)).text
