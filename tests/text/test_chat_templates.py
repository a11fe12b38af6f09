"""GLM's chat templates, byte for byte against transformers, over random conversations."""

import random

import pytest

from support import TINY, shared_path
from support.samples import random_object, random_text

transformers = pytest.importorskip("transformers")

NAMES = ["get_weather", "add", "查询"]


def random_tool(rng):
    function = {
        "name": rng.choice(NAMES),
        "description": random_text(rng),
        "parameters": random_object(rng, 3),
    }
    function |= rng.choice([{}, {}, {"strict": True}, {"defer_loading": rng.random() < 0.5}])
    return rng.choice([function, {"type": "function", "function": function}])


def random_content(rng):
    if rng.random() < 0.6:
        return rng.choice([random_text(rng), random_text(rng), "", None])
    kinds = ["text", "text", "text", "image", "image_url", "video_url", "input_audio", "file"]
    return [{"type": kind, kind: random_text(rng)} for kind in rng.choices(kinds, k=rng.randint(0, 3))]


def random_result(rng, call_id):
    references = [{"type": "tool_reference", "name": name} for name in rng.sample(NAMES, 2)]
    content = rng.choice([random_text(rng), random_content(rng), references])
    if rng.random() < 0.2:
        return {"role": "tool", "content": [{"tool_call_id": call_id, "output": content}]}
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def random_assistant_turn(rng):
    message = {"role": "assistant", "content": random_content(rng)}
    inline = f"<think>{random_text(rng)}</think>{random_text(rng)}"
    message |= rng.choice(
        [{}, {"reasoning_content": random_text(rng)}, {"reasoning_content": None}, {"content": inline}]
    )
    if rng.random() < 0.5:
        return [message]
    ids = [rng.choice([f"call_{i}"] * 8 + ["call_0", None]) for i in range(rng.randint(1, 4))]
    message["tool_calls"] = [
        {
            "id": i,
            "type": "function",
            "function": {"name": rng.choice(NAMES), "arguments": random_object(rng)},
        }
        for i in ids
    ]
    answered = rng.sample(ids, rng.randint(0, len(ids))) + rng.choice([[], [], [], ["unknown"]])
    return [message, *(random_result(rng, i) for i in answered)]


def random_request(rng):
    messages = []
    for _ in range(rng.randint(1, 4)):
        messages.append(
            {"role": rng.choice(["user", "user", "user", "system"]), "content": random_content(rng)}
        )
        for _ in range(rng.randint(0, 2)):
            messages += random_assistant_turn(rng)
    options = {
        "tools": [random_tool(rng) for _ in range(rng.randint(0, 3))] if rng.random() < 0.85 else None,
        "add_generation_prompt": rng.random() < 0.7,
    }
    for name, values in [
        ("reasoning_effort", ["low", "medium", "high", None]),
        ("enable_thinking", [True, False]),
        ("clear_thinking", [True, False]),
    ]:
        if rng.random() < 0.5:
            options[name] = rng.choice(values)
    return messages, options


@pytest.fixture(scope="module")
def reference():
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(TINY / "tiny-flash/tokenizer.json"))


def read_template(model):
    folder = TINY / model if model.startswith("tiny") else shared_path(f"models/{model}")
    return (folder / "chat_template.jinja").read_text()


@pytest.mark.parametrize("model", ["GLM-5.2", "GLM-5.3", "GLM-5.3-Flash", "tiny-flash"])
def test_random_conversations(driver, reference, model):
    template = read_template(model)
    rng = random.Random(model)
    n_rendered = 0
    for _ in range(400):
        messages, options = random_request(rng)
        # Newer releases of transformers drop a message's null fields, and the server never passes one.
        messages = [{key: value for key, value in m.items() if value is not None} for m in messages]
        variables = {"messages": messages, **options}
        try:
            expected = reference.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options
            )
        except Exception:  # such as a reference to a tool when there are none
            with pytest.raises(driver.Refused, match=r"^line \d+: "):
                driver.ask(template=template, variables=variables)
        else:
            assert driver.ask(template=template, variables=variables) == expected
            n_rendered += 1
    assert n_rendered > 300


def test_a_long_agent_session_is_within_the_limits(driver, reference):
    """Flash's template compares every pair of results of a turn, to put them in the order of the calls."""
    template = read_template("GLM-5.3-Flash")
    messages = []
    for n_calls in [128] + [2] * 1000:
        calls = [
            {"id": f"call_{i}", "function": {"name": "read", "arguments": {"n": i}}} for i in range(n_calls)
        ]
        messages.append(
            {"role": "assistant", "content": "", "reasoning_content": "Hm. " * 200, "tool_calls": calls}
        )
        messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": call["id"] * 400} for call in calls[::-1]
        ]
    expected = reference.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert driver.ask(template=template, variables={"messages": messages}) == expected
