"""A few cases that are quick enough for an emulated processor."""

import pytest

from support import TINY
from support.expected import MODELS, text_cases
from support.float_models import SMALL, assert_answers, served_logprobs


@pytest.mark.parametrize(("dtype", "cache"), [("float32", "auto"), ("bfloat16", "fp8")])
@pytest.mark.parametrize("model", MODELS)
def test_the_tiny_models_answer(glim, model, dtype, cache):
    case = text_cases(model)["china"]
    with glim.serve(
        TINY / model, "--device", "cpu", "--dtype", dtype, "--kv-cache-dtype", cache, *SMALL
    ) as server:
        assert_answers(server, model, ["chat-sum", "split-characters"])
        scores = served_logprobs(server, case["prompt_ids"] + case["output_ids"])[
            len(case["prompt_ids"]) - 1 :
        ]
    best = [row[0][1] for row in case["top_logprobs"]]
    assert scores == pytest.approx(best, abs=0.001 if dtype == "float32" else 0.15)
