"""The scheduler's policy, as a server's options set it."""

import pytest

from support import TINY

ROUTE = "/v1/completions"


def test_an_urgent_request_preempts_one_that_holds_the_only_slot(glim):
    flags = ["--scheduling-policy", "priority", "--max-num-seqs", 1, "--max-model-len", 4096]
    endless = {"prompt": [7], "max_tokens": 4000, "ignore_eos": True, "stream": True, "priority": 1}
    with (
        glim.serve(TINY / "tiny-dsa", *flags) as server,
        server.http.stream("POST", ROUTE, json=endless) as stream,
    ):
        events = stream.iter_lines()
        next(events)
        assert (
            server.post(ROUTE, prompt=[8], max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        )
        assert server.metric("num_preemptions_total") == 1
        server.wait_for_log("is preempted .* because a request of higher priority needs its place")
        refusal = server.http.post(ROUTE, json={"prompt": [8], "priority": "high"})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "priority")


@pytest.mark.heavy
def test_by_default_a_long_prompt_is_cut_into_many_steps_beside_a_stream(glim):
    """Two chunks would hold this prompt. No processor prefills a tenth of it within the target time."""
    if glim.device != "cpu":
        pytest.skip("a GPU prefills it in one short step")
    endless = {"prompt": [7], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with (
        glim.serve(TINY / "tiny-flash", "--max-model-len", 4096) as server,
        server.http.stream("POST", ROUTE, json=endless) as stream,
    ):
        events = stream.iter_lines()
        next(events)
        server.post(ROUTE, prompt=[8] * 40, max_tokens=1)
        before = server.metric("generation_tokens_total")
        server.post(ROUTE, prompt=[9] * 2000, max_tokens=1)
        assert server.metric("generation_tokens_total") - before > 10
