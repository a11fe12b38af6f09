"""A grammar whose masks are slow to compute delays only its own sequences, and changes none of their tokens."""

import json

import pytest

from support import TINY
from support.connections import ROUTE, SUM, encode, has_reply, is_idle, send, wait_for_state
from support.schemas import SLOW_REGEX, TOO_SLOW_REGEX

FLASH = TINY / "tiny-flash"
DRAFTS = [
    "--speculative-config",
    json.dumps({"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}),
]


@pytest.fixture(scope="module")
def wide(glim):
    with glim.serve(FLASH, "--max-model-len", 256, "--max-num-seqs", 256, "--step-timeout", 20) as running:
        yield running


def test_other_requests_are_answered_while_slow_masks_are_computed(wide):
    with send(
        wide, encode(SUM | {"n": 16, "max_tokens": 1, "structured_outputs": {"regex": SLOW_REGEX}})
    ) as slow:
        wait_for_state(wide, lambda state: state["running"] + state["waiting"] == 16)
        assert wide.post(ROUTE, **SUM)["choices"][0]["text"] == "4"
        assert wide.post(ROUTE, **SUM, structured_outputs={"regex": "[0-9]"})["choices"][0]["text"] == "4"
        assert not has_reply(slow)
    wait_for_state(wide, is_idle)


@pytest.mark.heavy
def test_a_grammar_that_runs_out_of_time_fails_only_its_own_request(wide):
    request = {
        "prompt": "2+2=",
        "n": 256,
        "min_tokens": 16,
        "structured_outputs": {"regex": TOO_SLOW_REGEX},
    }
    reply = wide.http.post(ROUTE, json=request)
    assert (reply.status_code, "the grammar is too complex" in reply.text) == (500, True)
    assert wide.post(ROUTE, **SUM)["choices"][0]["text"] == "4"
    wait_for_state(wide, is_idle)


@pytest.mark.heavy
@pytest.mark.parametrize("flags", [[], DRAFTS, ["--deterministic"]], ids=["plain", "drafts", "deterministic"])
def test_a_sequence_that_a_step_did_not_wait_for_gets_the_same_tokens(glim, flags):
    """The two patterns allow the same tokens. Only one mask is slow, since the bias then chooses the newline."""
    if glim.device != "cpu" and "--deterministic" not in flags:
        pytest.skip("a GPU rounds differently after a preemption")
    with glim.serve(FLASH, "--max-model-len", 256, "--max-num-seqs", 4, *flags) as server:
        (newline,) = server.post("/tokenize", prompt="\n")["tokens"]
        request = {
            "prompt": "Count to 99",
            "seed": 5,
            "temperature": 1,
            "max_tokens": 60,
            "logit_bias": {newline: 100},
        }
        request |= {"logprobs": 1, "prompt_logprobs": 1, "return_token_ids": True}
        for start in ["", "[0-9]{8}"]:
            quick, slow = (f"{start}(\\n[a-z]{{40}}|{branch})" for branch in [".*", SLOW_REGEX])
            expected = server.post(ROUTE, **request, structured_outputs={"regex": quick})["choices"]
            n_preemptions = server.metric("num_preemptions_total")
            assert server.post(ROUTE, **request, structured_outputs={"regex": slow})["choices"] == expected
            assert server.metric("num_preemptions_total") > n_preemptions
            assert len(expected[0]["token_ids"]) > 10
        wait_for_state(server, is_idle)
