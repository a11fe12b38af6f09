"""Sends the tiny models' cases to a server, and measures its errors."""

from statistics import fmean

import pytest

from .expected import IMAGE_TOKEN, in_wire_format


def tolerances(device, model, dtype):
    """For the mean error of the best five tokens, and for any one prompt token (tiny/README.md)."""
    if dtype == "float32":
        return 0.001, 0.001
    if device == "cuda":  # which rounds activations to FP8 in steps with many rows
        return {"tiny-flash": 0.2, "tiny-dsa": 0.6}[model], 0.6
    return 0.15, 0.6


def logprob_beyond_the_listed(server, case, index, token, row):
    """Rounding activations to FP8 can push one of the best five out of the best twenty. That token is scored
    by a request of its own, and counts as no more likely than the last that was listed."""
    if case["name"].startswith("picture"):  # which token ids cannot carry
        pytest.fail(f"{case['name']}: token {token} is not among the alternatives at {index}")
    prompt = [*case["prompt_ids"], *case["output_ids"][:index], token]
    reply = server.post("/v1/completions", prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    return min(reply["choices"][0]["logprobs"]["token_logprobs"][-1], *row.values())


def alternatives(server, case):
    """Sends the case's own request, checks its ids and text, and returns each token's twenty best."""
    request = case["request"] | {
        "temperature": 0,
        "max_tokens": len(case["output_ids"]) + 8,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    if "messages" in request:
        reply = server.post("/v1/chat/completions", **request, logprobs=True, top_logprobs=20)
        choice, *others = reply["choices"]
        assert all(other["token_ids"] == case["output_ids"] for other in others), case["name"]
        prompt_ids, text = reply["prompt_token_ids"], in_wire_format(choice["message"])
        rows = [
            {x["token"]: x["logprob"] for x in row["top_logprobs"]} for row in choice["logprobs"]["content"]
        ]
    else:
        choice = server.post("/v1/completions", **request, logprobs=20)["choices"][0]
        prompt_ids, text, rows = (
            choice["prompt_token_ids"],
            choice["text"],
            choice["logprobs"]["top_logprobs"],
        )

    # transformers keeps the stop string, and the API leaves it out.
    expected_text = case["output_text"].removesuffix(request.get("stop", [""])[0])
    assert prompt_ids == case["prompt_ids"], case["name"]
    assert (text, choice["token_ids"]) == (expected_text, case["output_ids"]), case["name"]
    assert choice["finish_reason"] == ("tool_calls" if "<tool_call>" in text else "stop"), case["name"]
    return rows


def generate(server, case, *, rounds_to_fp8):
    """The error of the case's alternatives."""
    rows, errors = alternatives(server, case), []
    for index, (row, best) in enumerate(zip(rows, case["top_logprobs"], strict=True)):
        for token, logprob in best:
            ours = row.get(f"token_id:{token}")
            if ours is None:
                assert rounds_to_fp8, (
                    f"{case['name']}: token {token} is not among the alternatives at {index}"
                )
                ours = logprob_beyond_the_listed(server, case, index, token, row)
            errors.append(abs(ours - logprob))
    return fmean(errors)


def score(server, case):
    """Returns the largest error among the log-probabilities of the case's prompt.

    Image placeholders are left out. The model is never trained to predict them, so their log-probabilities are
    arbitrary, and a near tie in the router can move one by more than the tolerance.
    """
    if case["name"].startswith("picture"):
        listed = server.post("/v1/chat/completions", **case["request"], prompt_logprobs=0, max_tokens=1)[
            "prompt_logprobs"
        ]
        first, *rest = (
            row and row[str(token)]["logprob"] for row, token in zip(listed, case["prompt_ids"], strict=True)
        )
    else:
        reply = server.post("/v1/completions", prompt=case["prompt_ids"], echo=True, logprobs=0, max_tokens=0)
        first, *rest = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None
    scores = zip(case["prompt_ids"][1:], rest, case["prompt_logprobs"], strict=True)
    return max(abs(ours - theirs) for token, ours, theirs in scores if token != IMAGE_TOKEN)
