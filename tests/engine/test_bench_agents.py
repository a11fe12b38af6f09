"""`glim bench agents`, on the toy model."""

import itertools
import json
import math

import pytest

PAGE = 64


def bench(glim, *arguments):
    result = glim.run("bench", *arguments, "--device", glim.device)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def runs(glim):
    return json.loads(bench(glim, "agents:toy@3", "agents-mtp:toy@1", "--json"))["workloads"]


def test_each_turn_resends_its_history_and_finds_it_cached(runs):
    for run in runs:
        for session in run["trace"]:
            assert len(session) == 8
            assert session[0]["prompt_tokens"] == run["system_tokens"] + session[0]["added_tokens"]
            for before, turn in itertools.pairwise(session):
                history = before["prompt_tokens"] + before["output_tokens"]
                assert turn["prompt_tokens"] == history + turn["added_tokens"]
                assert history - 2 * PAGE < turn["cached_tokens"] < history
    first_turns = sorted(session[0]["cached_tokens"] for session in runs[0]["trace"])
    assert first_turns == [0, runs[0]["system_tokens"], runs[0]["system_tokens"]]


def test_the_summary_follows_from_the_trace(runs):
    """The count of recomputed tokens comes from the scheduler, and the trace from the requests' own events."""
    run = runs[0]
    turns = [turn for session in run["trace"] for turn in session]
    assert (run["name"], run["phase"], run["sessions"], run["turns"]) == ("agents:toy@3", "agents", 3, 24)
    assert run["turns_per_second"] == pytest.approx(24 / run["seconds"])
    waits = sorted(turn["first_token_seconds"] for turn in turns)
    assert run["first_token_seconds"] == {"median": waits[11], "p99": waits[math.ceil(0.99 * 24) - 1]}
    assert 0 < run["token_gap_seconds"]["median"] <= run["token_gap_seconds"]["p99"] < run["seconds"]
    assert run["prefilled_tokens"] == sum(turn["prompt_tokens"] - turn["cached_tokens"] for turn in turns)
    assert run["recomputed_tokens"] == sum(
        before["prompt_tokens"] + before["output_tokens"] - 1 - turn["cached_tokens"]
        for session in run["trace"]
        for before, turn in itertools.pairwise(session)
    )


def test_a_smaller_run_has_the_same_sessions_and_an_empty_cache(runs):
    plain, drafting = ([(t["added_tokens"], t["output_tokens"]) for t in run["trace"][0]] for run in runs)
    assert plain == drafting and len(set(plain)) > 4
    assert runs[1]["trace"][0][0]["cached_tokens"] == 0


def test_drafting_goes_on_although_most_drafts_are_rejected(runs):
    """A step verifies three drafts, or fewer near the end of a turn or a page."""
    plain, drafting = runs
    n_steps = drafting["output_tokens"] - drafting["turns"] - drafting["accepted_draft_tokens"]
    assert 1.5 * n_steps < drafting["draft_tokens"] <= 3 * n_steps
    assert plain["draft_tokens"] == 0


def test_the_printed_sessions_are_those_that_run(glim, runs):
    printed = json.loads(bench(glim, "agents:toy@3", "--print-sessions"))
    lengths = [
        [{key: turn[key] for key in ("added_tokens", "output_tokens")} for turn in session]
        for session in runs[0]["trace"]
    ]
    assert printed == {"system_tokens": runs[0]["system_tokens"], "trace": lengths}
    assert "takes one agents workload" in glim.run("bench", "deep", "--print-sessions").stderr


def test_text_has_a_row_for_each_run_and_the_seed_changes_the_sessions(glim, runs):
    text = bench(glim, "agents:toy@1", "--seed", 5)
    heading, row = text.splitlines()[-2:]
    assert "Synthetic" in text and "turns/s" in heading
    assert row.split()[0] == "agents:toy@1" and len(row.split()) == 7
    assert f" {runs[1]['prompt_tokens']} prompt tokens" not in text


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("agents", "needs a GPU"),
        ("agents:toy@0", "from 1 to 64 sessions"),
        ("agents:x", "unknown benchmark model"),
    ],
)
def test_refusals_name_the_cause(glim, word, message):
    result = glim.run("bench", word, "--device", "cpu")
    assert result.returncode == 1
    assert message in result.stderr
