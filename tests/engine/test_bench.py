"""`glim bench` from the command line, on the toy workloads."""

import json
import statistics

import pytest


def test_json_reports_each_workload(glim):
    result = glim.run("bench", "toy-decode", "toy-prefill", "--json", "--device", glim.device)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("memory plan") == 1
    report = json.loads(result.stdout)
    assert report["synthetic"] is True
    assert report["commit"]
    decode, prefill = report["workloads"]
    assert decode["bytes"] > 0
    assert prefill["bf16_flops"] > 0
    for workload, n_tokens in (
        (decode, decode["streams"]),
        (prefill, prefill["tokens"]),
    ):
        assert len(workload["run_seconds"]) >= 5
        assert min(workload["run_seconds"]) > 0
        assert workload["seconds"] == statistics.median(workload["run_seconds"])
        assert workload["tokens_per_second"] == pytest.approx(n_tokens / workload["seconds"])
        operations = {part["operation"] for part in workload["breakdown"]}
        assert {"kda", "attend", "sample"} <= operations
        assert len(operations & {"moe", "experts"}) == 1  # most cards fuse the MoE layer for a few tokens
        if glim.device == "cpu":
            assert workload["share"] is None
        else:
            assert 0 < workload["share"] < 1


def test_http_waves_are_served_whole_and_counted_as_prompts_plus_steps(glim):
    result = glim.run("bench", "toy-http@2", "toy-decode@2", "toy-http@1", "--json", "--device", glim.device)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("memory plan") == 1
    pair, step, single = json.loads(result.stdout)["workloads"]
    assert (pair["name"], pair["phase"], pair["streams"], pair["tokens"]) == ("toy-http@2", "http", 2, 32)
    assert pair["tokens_per_second"] == pytest.approx(2 * 32 / pair["seconds"])
    assert pair["fp8_flops"] == 2 * single["fp8_flops"] > 0
    assert pair["bytes"] == pytest.approx(31 * step["bytes"], rel=0.15)


def test_a_round_of_drafts_is_timed_and_counted_as_one_step(glim):
    result = glim.run("bench", "toy-mtp", "toy-decode@1", "--json", "--device", glim.device)
    assert result.returncode == 0, result.stderr
    drafting, plain = json.loads(result.stdout)["workloads"]
    calls = {part["operation"]: part["calls"] for part in drafting["breakdown"]}
    assert (calls["accept"], calls["sample"]) == (1, 1 + 3)
    assert 1.5 < drafting["bytes"] / plain["bytes"] < 3


def test_a_sweep_times_decode_prefill_and_a_verify_step(glim):
    result = glim.run("bench", "sweep:toy@3", "prefill:toy@27", "--json", "--device", glim.device)
    assert result.returncode == 0, result.stderr
    rows = {row["name"]: row for row in json.loads(result.stdout)["workloads"]}
    assert {name: (row["phase"], row["streams"], row["drafts"]) for name, row in rows.items()} == {
        **{f"decode:toy@{n}": ("decode", n, 0) for n in (1, 2, 3)},
        **{f"prefill:toy@{n}": ("prefill", 1, 0) for n in (8, 12, 27, 40)},
        "verify:toy@1": ("decode", 1, 3),
    }
    assert rows["prefill:toy@27"]["tokens"] == 27
    assert rows["decode:toy@3"]["fp8_flops"] == 3 * rows["decode:toy@1"]["fp8_flops"] > 0
    assert rows["prefill:toy@40"]["bytes"] > 0


def test_a_chunk_follows_a_cached_context_and_its_floor_counts_only_its_own_tokens(glim):
    result = glim.run("bench", "chunk:toy@192", "prefill:toy@64", "--json", "--device", glim.device)
    assert result.returncode == 0, result.stderr
    chunk, prompt = json.loads(result.stdout)["workloads"]
    assert (chunk["name"], chunk["tokens"], chunk["cached_tokens"]) == ("chunk:toy@192", 64, 192)
    assert chunk["fp8_flops"] == prompt["fp8_flops"]
    # One MLA layer has 4 heads and latents of 512. It selects 64 tokens and the open pool of up to 3 more.
    more_pairs = sum(64 + length % 4 for length in range(193, 257)) - sum(range(1, 65))
    assert chunk["bf16_flops"] - prompt["bf16_flops"] == more_pairs * 4 * 2 * 2 * 512
    calls = [{part["operation"]: part["calls"] for part in row["breakdown"]} for row in (chunk, prompt)]
    assert calls[0]["attend"] == calls[1]["attend"] == 1


def test_a_ranks_floor_in_prefill_is_the_whole_models_divided_by_the_ranks(glim):
    result = glim.run(
        "bench", "prefill:toy@40", "prefill:toy-tp2@40", "verify:toy-tp2", "--json", "--device", glim.device
    )
    assert result.returncode == 0, result.stderr
    whole, rank, verify = json.loads(result.stdout)["workloads"]
    assert (rank["tp_size"], verify["tp_size"], verify["drafts"]) == (2, 2, 3)
    assert 2 * rank["fp8_flops"] == whole["fp8_flops"] > 0
    assert 2 * rank["bf16_flops"] == whole["bf16_flops"] > 0


def test_text_is_labelled_synthetic(glim):
    result = glim.run("bench", "toy-prefill", "--device", glim.device)
    assert result.returncode == 0, result.stderr
    assert "Synthetic" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("toy-prefill")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["deeep"], "unknown workload 'deeep'; there are deep,"),
        ([], "needs a GPU"),
        (["toy-decode@0"], "from 1 to 64 streams, not '0'"),
        (["toy-http@2x"], "not '2x'"),
        (["toy-prefill@2"], "takes no number of streams"),
        (["sweep:tyo"], "unknown benchmark model 'tyo'; there are flash-"),
        (["prefill:toy@65"], "from 1 to 64 tokens, not '65'"),
        (["chunk:toy@100"], "a multiple of 64 tokens, which is a page, not 100"),
        (["deep:toy"], "deep has a model of its own"),
    ],
)
def test_refusals_name_the_cause(glim, arguments, words):
    result = glim.run("bench", *arguments, "--device", "cpu")
    assert result.returncode == 1
    assert words in result.stderr


def test_a_draft_model_runs_its_layers_once_for_all_drafts(glim):
    result = glim.run("bench", "toy-dflash", "--json", "--device", glim.device)
    assert result.returncode == 0, result.stderr
    [drafting] = json.loads(result.stdout)["workloads"]
    calls = {part["operation"]: part["calls"] for part in drafting["breakdown"]}
    assert (calls["tap"], calls["block_attend"], calls["rescore"], calls["accept"]) == (2, 2, 7, 1)
